"""Packs a matrix of activations as the weights of the word GEMM."""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from npu_sim.kernels.calls import WORD_VECTORS, PackCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import read_call
from npu_sim.kernels.native.vectors import I8, I16, I64, Value, VectorEmitter, vector_code


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    pack_batches = vector_code(isa, PackCall, _emit_any)

    def pack(address: int, first: int, samples: int) -> int:
        call = read_call(PackCall, address)
        return pack_batches(call, (samples * call.batches,))

    return pack


def _emit_any(v: VectorEmitter, call: PackCall, batches: Value) -> None:
    v.switch(call.itemsize, {kind.width // 8: partial(_emit, v, call, batches, kind) for kind in (I8, I16)})


def _emit(v: VectorEmitter, call: PackCall, batches: Value, element: ir.IntType) -> None:
    """An odd depth ends in a row of zeros. Columns beyond the width hold whatever follows in memory."""
    builder, size, step = v.builder, element.width // 8, WORD_VECTORS * v.size
    pairs, zero = builder.lshr(v.offset(call.depth, 1), I64(1)), v.splat(call.zero, v.ints)

    def joined(even: Value, odd: Value) -> Value:
        return builder.or_(builder.and_(even, v.splat(0xFFFF, v.ints)), builder.shl(odd, v.splat(16, v.ints)))

    with v.summing(batches, []) as batch, v.summing(call.panel_count, []) as panel:
        biases = v.offset(call.panels, v.offset(panel, batch, call.panel_count), call.panel_bytes)
        for at in range(2 * WORD_VECTORS):
            v.store(v.offset(biases, at, v.size), v.ints(None))
        with v.summing(pairs, []) as pair:
            row = v.offset(builder.mul(batch, call.depth), pair, 2)
            has_odd = builder.icmp_signed("<", v.offset(I64(1), pair, 2), call.depth)
            rows = row, builder.add(row, builder.zext(has_odd, I64))
            for column in range(WORD_VECTORS):
                start = v.offset(I64(column * v.lanes), panel, WORD_VECTORS * v.lanes)
                places = (v.offset(call.source, v.offset(start, each, call.width), size) for each in rows)
                even, odd = (builder.sub(v.load_held(place, element), zero) for place in places)
                both = even, builder.select(has_odd, odd, v.ints(None))
                output = v.offset(v.offset(biases, v.offset(pair, 2), step), column, v.size)
                if element == I8:
                    v.store(output, joined(*both))
                else:
                    v.store(output, joined(*(builder.ashr(each, v.splat(8, v.ints)) for each in both)))
                    low = joined(*(builder.and_(each, v.splat(255, v.ints)) for each in both))
                    v.store(v.offset(output, pairs, step), low)
