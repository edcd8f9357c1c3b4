"""Float convolution. Products are exact in float64, and are added in the plain operators' order."""

from collections.abc import Callable

from llvmlite import ir

from npu_sim.kernels.calls import FloatGemmCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import read_call
from npu_sim.kernels.native.vectors import Value, VectorEmitter, vector_code


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    tile, tile_rows = vector_code(isa, FloatGemmCall, _emit_tile), isa.narrow_tile_rows

    def floatgemm(address: int, first: int, samples: int) -> int:
        call = read_call(FloatGemmCall, address)
        for row in range(0, samples * call.row_count, tile_rows):
            for panel in range(call.panel_count - 1, -1, -1):  # As in `gemm`, the last may spill.
                tile(call, (row, panel))
        return 0

    return floatgemm


def _emit_tile(v: VectorEmitter, call: FloatGemmCall, first_row: Value, panel: Value) -> None:
    builder, doubles, size = v.builder, ir.VectorType(ir.DoubleType(), v.lanes), 8 * v.lanes
    sources = v.row_addresses(call.source, call.rows, first_row, v.isa.narrow_tile_rows)
    biases = v.offset(call.panels, panel, call.panel_bytes)
    totals = [doubles(None)] * len(sources)
    with v.summing(call.tap_count, totals) as tap:
        start = v.entry(call.taps, tap)
        weights = v.offset(v.offset(biases, size), builder.mul(tap, call.depth), size)
        sums = [doubles(None)] * len(sources)
        with v.summing(call.depth, sums) as channel:
            weight, place = v.load(v.offset(weights, channel, size), doubles), v.offset(start, channel, 8)
            for row, source in enumerate(sources):
                value = v.load(v.offset(source, place), ir.DoubleType())
                sums[row] = v.lanewise("fmuladd", v.splat(value, doubles), weight, sums[row])
        totals[:] = map(builder.fadd, totals, sums)
    for row, total in enumerate(totals):
        element = v.offset(builder.mul(v.offset(first_row, row), call.row_length), panel, v.lanes)
        v.store(v.offset(call.output, element, 8), builder.fadd(total, v.load(biases, doubles)))
