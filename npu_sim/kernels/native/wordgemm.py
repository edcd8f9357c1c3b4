"""Matrix products of int16 by int16. Sums are made in int32, in passes too short to overflow it."""

from collections.abc import Callable

from npu_sim.kernels.calls import WORD_VECTORS, WordGemmCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import read_call
from npu_sim.kernels.native.vectors import I32, I64, Value, VectorEmitter, vector_code


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    tile, tile_rows = vector_code(isa, WordGemmCall, _emit_tile), isa.narrow_tile_rows

    def wordgemm(address: int, first: int, samples: int) -> int:
        call = read_call(WordGemmCall, address)
        rows = call.row_count if call.batches else samples * call.row_count
        band, batch = 0, 0
        while batch < max(samples * call.batches, 1):
            # A tile may spill into later rows, and the last panel into the start of the next row.
            end, panel = min(band + call.band_rows, (batch + 1) * rows), call.panel_count
            while panel:
                row, panel = band, panel - 1
                while row < end:
                    tile(call, (row, panel, batch))
                    row += tile_rows
            band, batch = end, batch + (end == (batch + 1) * rows)
        return 0

    return wordgemm


def _emit_tile(v: VectorEmitter, call: WordGemmCall, first_row: Value, panel: Value, batch: Value) -> None:
    builder, rows, columns = v.builder, v.isa.narrow_tile_rows, WORD_VECTORS
    sources = v.row_addresses(call.source, call.rows, first_row, rows)
    biases = v.offset(call.panels, v.offset(panel, batch, call.panel_count), call.panel_bytes)
    weights = v.offset(biases, 2 * columns, v.size)
    corner = v.offset(builder.mul(first_row, call.row_length), panel, columns * v.lanes)

    def place(at: int, itemsize: int) -> Value:
        element = v.offset(v.offset(corner, at // columns, call.row_length), at % columns, v.lanes)
        return v.offset(call.output, element, itemsize)

    def bias(at: int) -> Value:
        return v.load(v.offset(biases, at % columns, 2 * v.size), v.wide)

    def one_pass(start: Value, count: Value) -> list[Value]:
        sums = [v.ints(None)] * (rows * columns)
        with v.summing(count, sums) as index:
            pair = builder.add(start, index)
            tap = v.entry(call.taps, pair)
            pair_weights = v.load_ints(v.offset(weights, pair, columns * v.size), columns)
            for row, source in enumerate(sources):
                activations = v.splat(v.load(v.offset(source, tap), I32), v.ints)
                for at, column_weights in enumerate(pair_weights, row * columns):
                    sums[at] = v.dot_words(sums[at], activations, column_weights)
        return sums

    def narrow() -> None:
        """A result of int32 takes one pass, and has no bias."""
        for at, sums in enumerate(one_pass(I64(0), v.entry(call.passes, 0))):
            v.store(place(at, 4), sums)

    def wide() -> None:
        state = [I64(0), *[v.wide(None)] * (rows * columns)]
        with v.summing(call.pass_count, state) as number:
            count, shift = (v.entry(v.offset(call.passes, number, 8), at) for at in (0, 1))
            totals = [
                builder.add(builder.shl(total, v.splat(shift, v.wide)), builder.sext(sums, v.wide))
                for total, sums in zip(state[1:], one_pass(state[0], count), strict=True)
            ]
            state[:] = builder.add(state[0], count), *totals
        for at, total in enumerate(state[1:]):
            v.store(place(at, 8), builder.add(total, bias(at)))

    v.switch(call.itemsize, {4: narrow, 8: wide})
