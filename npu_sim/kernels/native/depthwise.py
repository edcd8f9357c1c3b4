"""Depthwise convolution. The bytes of four taps are interleaved, so that a dot product takes all four.

Interleaving spreads a register of channels over four vectors of sums in just the order that packing
undoes. The panels are stored in that order.
"""

from collections.abc import Callable, Sequence

import numpy as np

from npu_sim.kernels.calls import DepthwiseCall, DotProduct
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import pointer, read_call
from npu_sim.kernels.native.output_stage import finish
from npu_sim.kernels.native.vectors import Value, VectorEmitter, vector_code


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    tile, tile_rows = vector_code(isa, DotProduct, _emit_tile), isa.depthwise_rows

    def depthwise(address: int, first: int, samples: int) -> int:
        call = read_call(DepthwiseCall, address)
        spans = pointer(call.spans, np.int32)
        for row in range(0, samples * call.product.row_count, tile_rows):
            for span in range(call.span_count):
                tile(call.product, (row, spans[2 * span], spans[2 * span + 1]))
        return 0

    return depthwise


def _emit_tile(v: VectorEmitter, call: DotProduct, first_row: Value, start: Value, panel: Value) -> None:
    rows, lane_taps = v.isa.depthwise_rows, v.isa.lane_taps
    sources = v.row_addresses(v.offset(call.source, start), call.rows, first_row, rows)
    biases = v.offset(call.panels, panel, call.panel_bytes)
    weights = v.offset(biases, 4, v.size)
    sums = v.load_ints(biases, 4) * rows
    with v.summing(call.quad_count, sums) as quad:
        taps = [v.entry(v.offset(call.taps, quad, 4 * lane_taps), tap) for tap in range(lane_taps)]
        quad_weights = v.load_ints(v.offset(weights, quad, 4 * v.size), 4)
        for row, source in enumerate(sources):
            quads = _interleave(v, [v.load(v.offset(source, tap), v.bytes) for tap in taps])
            for at in range(4):
                sums[4 * row + at] = v.dot(sums[4 * row + at], quads[at], quad_weights[at])

    def place(row: int, itemsize: int) -> Value:
        element = v.offset(start, v.offset(first_row, row), call.row_length)
        return v.offset(call.output, element, itemsize)

    def store_sums() -> None:
        for row in range(rows):
            for block in range(v.lanes):
                value, lane = sums[4 * row + block % 4], block // 4 * 4
                v.store(v.offset(place(row, 4), block, 16), v.shuffle(value, value, range(lane, lane + 4)))

    def store_bytes(first: int, packed: Value) -> None:
        v.store(place(first // 4, 1), packed)

    finish(v, call.stage, sums, 4, v.offset(weights, call.quad_count, 4 * v.size), store_sums, store_bytes)


def _interleave(v: VectorEmitter, taps: Sequence[Value]) -> list[Value]:
    """Two taps are widened to int16, which puts the channels in the same order as four taps of bytes."""
    if len(taps) == 2:
        halves = v.interleave(taps[0], taps[1], v.bytes)
        return [words for half in halves for words in v.interleave(half, v.bytes(None), v.bytes)]
    pairs = zip(v.interleave(taps[0], taps[1], v.bytes), v.interleave(taps[2], taps[3], v.bytes), strict=True)
    return [quads for first, second in pairs for quads in v.interleave(first, second, v.shorts)]
