"""Convolution as a matrix product whose left rows are read in place, through tables of offsets."""

from collections.abc import Callable
from functools import partial

from npu_sim.kernels.calls import DotProduct, GemmCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import read_call
from npu_sim.kernels.native.output_stage import finish
from npu_sim.kernels.native.vectors import I32, Value, VectorEmitter, vector_code


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    tile = vector_code(isa, GemmCall, _emit_any_tile)

    def gemm(address: int, first: int, samples: int) -> int:
        call = read_call(GemmCall, address)
        band, rows = 0, samples * call.product.row_count
        while band < rows:
            # The last panel may spill into the start of the next row, so it goes before the first.
            for panel in range(call.panel_count - 1, -1, -1):
                row, end = band, min(band + call.band_rows, rows)
                while row < end:
                    tile(call, (row, panel))
                    row += call.tile_rows
            band += call.band_rows
        return 0

    return gemm


def _emit_any_tile(v: VectorEmitter, call: GemmCall, row: Value, panel: Value) -> None:
    shapes = {
        columns: partial(_emit_tile, v, call.product, columns, rows, row, panel)
        for columns, rows in v.isa.tiles
    }
    v.switch(call.vectors, shapes)


def _emit_tile(
    v: VectorEmitter, call: DotProduct, columns: int, rows: int, first_row: Value, panel: Value
) -> None:
    sources = v.row_addresses(call.source, call.rows, first_row, rows)
    biases = v.offset(call.panels, panel, call.panel_bytes)
    weights = v.offset(biases, columns, v.size)
    sums = v.load_ints(biases, columns) * rows
    with v.summing(call.quad_count, sums) as quad:
        tap = v.entry(call.taps, quad)
        quad_weights = v.load_ints(v.offset(weights, quad, columns * v.size), columns)
        for row, source in enumerate(sources):
            activations = v.splat(v.load(v.offset(source, tap), I32), v.ints)
            for at, column_weights in enumerate(quad_weights, row * columns):
                sums[at] = v.dot(sums[at], activations, column_weights)

    corner = v.offset(v.builder.mul(first_row, call.row_length), panel, columns * v.lanes)

    def place(at: int, itemsize: int) -> Value:
        row, column = divmod(at, columns)
        element = v.offset(v.offset(corner, row, call.row_length), column, v.lanes)
        return v.offset(call.output, element, itemsize)

    def store_sums() -> None:
        for at, value in enumerate(sums):
            v.store(place(at, 4), value)

    def store_bytes(first: int, packed: Value) -> None:
        """Undo the interleaving of `pack`, then store at once the vectors that are neighbours in a row."""
        words = v.builder.bitcast(packed, v.ints)
        ordered = v.shuffle(words, words, [word for at in range(4) for word in range(at, v.lanes, 4)])
        together = columns if 4 % columns == 0 else 1
        for at in range(0, 4, together):
            part = range(at * v.lanes // 4, (at + together) * v.lanes // 4)
            v.store(place(first + at, 1), v.shuffle(ordered, ordered, part))

    factors = v.offset(weights, call.quad_count, columns * v.size)
    finish(v, call.stage, sums, columns, factors, store_sums, store_bytes)
