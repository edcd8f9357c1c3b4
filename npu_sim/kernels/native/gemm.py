"""Convolution as a matrix product whose left rows are read in place, through tables of offsets."""

from collections.abc import Callable
from functools import partial

from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import read_step
from npu_sim.kernels.native.output_stage import finish
from npu_sim.kernels.native.vectors import I32, Value, Vectors, vector_code
from npu_sim.kernels.steps import Gemm, Product


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    tile = vector_code(isa, Gemm, _emit_any_tile)

    def gemm(address: int, first: int, samples: int) -> int:
        step = read_step(Gemm, address)
        band, rows = 0, samples * step.product.row_count
        while band < rows:
            # The last panel may spill into the start of the next row, so it goes before the first.
            for panel in range(step.panel_count - 1, -1, -1):
                row, end = band, min(band + step.band_rows, rows)
                while row < end:
                    tile(step, (row, panel))
                    row += step.tile_rows
            band += step.band_rows
        return 0

    return gemm


def _emit_any_tile(v: Vectors, step: Gemm, row: Value, panel: Value) -> None:
    shapes = {
        columns: partial(_emit_tile, v, step.product, columns, rows, row, panel)
        for columns, rows in v.isa.tiles
    }
    v.switch(step.vectors, shapes)


def _emit_tile(v: Vectors, step: Product, columns: int, rows: int, first_row: Value, panel: Value) -> None:
    sources = v.row_addresses(step.source, step.rows, first_row, rows)
    biases = v.offset(step.panels, panel, step.panel_bytes)
    weights = v.offset(biases, columns, v.size)
    sums = v.load_ints(biases, columns) * rows
    with v.summing(step.quad_count, sums) as quad:
        tap = v.entry(step.taps, quad)
        quad_weights = v.load_ints(v.offset(weights, quad, columns * v.size), columns)
        for row, source in enumerate(sources):
            activations = v.splat(v.load(v.offset(source, tap), I32), v.ints)
            for at, column_weights in enumerate(quad_weights, row * columns):
                sums[at] = v.dot(sums[at], activations, column_weights)

    corner = v.offset(v.builder.mul(first_row, step.row_length), panel, columns * v.lanes)

    def place(at: int, itemsize: int) -> Value:
        row, column = divmod(at, columns)
        element = v.offset(v.offset(corner, row, step.row_length), column, v.lanes)
        return v.offset(step.output, element, itemsize)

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

    factors = v.offset(weights, step.quad_count, columns * v.size)
    finish(v, step.stage, sums, columns, factors, store_sums, store_bytes)
