"""Transposes that move the last axis, a square at a time."""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from npu_sim.kernels.calls import TRANSPOSE_EDGE, TransposeCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import read_call
from npu_sim.kernels.native.vectors import Value, VectorEmitter, vector_code


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    transpose_samples = vector_code(isa, TransposeCall, _emit_any)

    def transpose(address: int, first: int, samples: int) -> int:
        return transpose_samples(read_call(TransposeCall, address), (samples,))

    return transpose


def _emit_any(v: VectorEmitter, call: TransposeCall, samples: Value) -> None:
    v.for_itemsize(call.itemsize, partial(_emit_squares, v, call, samples))


def _emit_squares(v: VectorEmitter, call: TransposeCall, samples: Value, element: ir.IntType) -> None:
    """Zipping each row with the one half a square below it, three times over, transposes eight rows."""
    edge, half = TRANSPOSE_EDGE, TRANSPOSE_EDGE // 2
    zipped = [lane + side for lane in range(edge) for side in (0, edge)]
    with v.summing(samples, []) as sample, v.summing(call.corner_count, []) as corner:
        source, output = (
            v.offset(
                v.offset(base, sample, call.sample_bytes), v.entry(v.offset(call.corners, corner, 8), at)
            )
            for at, base in enumerate((call.source, call.output))
        )
        kind = ir.VectorType(element, edge)
        rows = [v.load(v.offset(source, row, call.source_pitch), kind) for row in range(edge)]
        for _ in range(half.bit_length()):
            rows = [
                v.shuffle(rows[at], rows[at + half], order)
                for at in range(half)
                for order in (zipped[:edge], zipped[edge:])
            ]
        for row, values in enumerate(rows):
            v.store(v.offset(output, row, call.output_pitch), values)
