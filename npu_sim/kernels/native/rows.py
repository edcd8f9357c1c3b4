"""Reductions along the last axis."""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from npu_sim.kernels.calls import RowReduction, RowsCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import read_call
from npu_sim.kernels.native.vectors import I32, I64, Value, VectorEmitter, vector_code


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    reduce_rows = vector_code(isa, RowsCall, _emit_any)

    def rows(address: int, first: int, samples: int) -> int:
        call = read_call(RowsCall, address)
        return reduce_rows(call, (samples * call.row_count,))

    return rows


def _emit_any(v: VectorEmitter, call: RowsCall, count: Value) -> None:
    def for_each_type(reduction: RowReduction) -> Callable[[], None]:
        return partial(v.for_itemsize, call.itemsize, partial(_emit_rows, v, call, count, reduction))

    v.switch(call.reduction, {reduction: for_each_type(reduction) for reduction in RowReduction})


def _emit_rows(
    v: VectorEmitter, call: RowsCall, count: Value, reduction: RowReduction, element: ir.IntType
) -> None:
    builder, size = v.builder, element.width // 8
    name, kind, neutral, result = {
        RowReduction.SUM: ("add", v.wide, 0, I64),
        RowReduction.MAXIMUM: ("smax", v.ints, -(1 << 31), element),
        RowReduction.MINIMUM: ("smin", v.ints, (1 << 31) - 1, element),
        RowReduction.ARGMAX: ("smax", v.wide, -(1 << 63), I32),
    }[reduction]
    combine = builder.add if name == "add" else partial(v.lanewise, name)
    vectors, nothing = v.vectors_for(call.length), v.splat(neutral, kind)
    in_last = v.first_lanes(v.offset(call.length, v.offset(vectors, -1), -v.lanes))
    with v.summing(count, []) as row:
        # Each vector is combined one pass late, so that the last can be masked first.
        pending = [nothing, nothing]
        with v.summing(vectors, pending) as index:
            start = builder.mul(index, I64(v.lanes))
            values = v.load_held(v.offset(call.source, v.offset(start, row, call.length), size), element)
            values = builder.sext(values, kind)
            if reduction is RowReduction.ARGMAX:
                values = _ranked(v, values, start)
            pending[:] = combine(*pending), values
        total = v.reduced(name, combine(pending[0], builder.select(in_last, pending[1], nothing)))
        total = builder.trunc(builder.not_(total) if reduction is RowReduction.ARGMAX else total, result)
        v.store(v.offset(call.output, row, result.width // 8), total)


def _ranked(v: VectorEmitter, values: Value, start: Value) -> Value:
    """Each value above its inverted index, so that the greatest is the first of the greatest values."""
    indices = v.builder.add(v.ints(list(range(v.lanes))), v.splat(start, v.ints))
    inverted = v.builder.zext(v.builder.not_(indices), v.wide)
    return v.builder.or_(v.builder.shl(values, v.splat(32, v.wide)), inverted)
