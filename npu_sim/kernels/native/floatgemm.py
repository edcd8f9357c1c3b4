"""Float convolution. Products are exact in float64, and are added in the plain operators' order."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import named_values, read_step
from npu_sim.kernels.native.vectors import Value, Vectors, vectors_for
from npu_sim.kernels.steps import FLOAT_ROWS, FloatGemm


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    @intrinsic
    def tile(typing: Any, step: Any, row: Any, panel: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            _emit_tile(
                vectors_for(builder, isa), named_values(builder, FloatGemm, arguments[0]), *arguments[1:]
            )

        return types.void(step, types.int64, types.int64), emit

    def floatgemm(address: int, first: int, samples: int) -> int:
        step = read_step(FloatGemm, address)
        for row in range(0, samples * step.row_count, FLOAT_ROWS):
            for panel in range(step.panel_count - 1, -1, -1):  # As in `gemm`, the last may spill.
                tile(step, row, panel)
        return 0

    return floatgemm


def _emit_tile(v: Vectors, step: FloatGemm, first_row: Value, panel: Value) -> None:
    builder, doubles, table = (
        v.builder,
        ir.VectorType(ir.DoubleType(), v.lanes),
        v.offset(step.rows, first_row, 4),
    )
    sources = [v.offset(step.source, v.entry(table, row)) for row in range(FLOAT_ROWS)]
    biases, size = v.offset(step.panels, panel, step.panel_bytes), 8 * v.lanes
    totals = [doubles(None)] * FLOAT_ROWS
    with v.summing(step.tap_count, totals) as tap:
        start, weights = (
            v.entry(step.taps, tap),
            v.offset(biases, v.offset(step.depth.type(1), tap, step.depth), size),
        )
        sums = [doubles(None)] * FLOAT_ROWS
        with v.summing(step.depth, sums) as channel:
            weight, place = v.load(v.offset(weights, channel, size), doubles), v.offset(start, channel, 4)
            for row, source in enumerate(sources):
                value = builder.fpext(v.load(v.offset(source, place), ir.FloatType()), ir.DoubleType())
                sums[row] = v.lanewise("fmuladd", v.splat(value, doubles), weight, sums[row])
        totals[:] = map(builder.fadd, totals, sums)
    for row, total in enumerate(totals):
        element = v.offset(builder.mul(v.offset(first_row, row), step.row_length), panel, v.lanes)
        v.store(v.offset(step.output, element, 8), builder.fadd(total, v.load(biases, doubles)))
