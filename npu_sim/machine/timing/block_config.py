"""Chooses an operation's block configuration: the block of outputs that is accumulated at a time.

The choice depends on the NPU alone. If it depended on a memory's speed, a faster memory could lead to a worse
choice.
"""

import functools
import math
from collections.abc import Callable

from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.caching import IdentityCache
from npu_sim.machine.timing import block_geometry, stripes, systolic
from npu_sim.machine.timing.block_geometry import input_extent
from npu_sim.machine.timing.mac_array import (
    array_time,
    micro_block_time,
    micro_blocks,
    output_cycles,
    weight_orders,
)
from npu_sim.machine.work import Work, WorkKind
from npu_sim.target.array import Dataflow, Npu
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.fields import Box
from npu_sim.target.schema import Target


def with_best_block(work: Work, target: Target) -> Work:
    """`work` with the block and the order of weights that promise the fewest cycles."""
    array, (height, width, depth) = target.npu.array, (max(extent, 1) for extent in work.output)
    if work.engine != MAIN_ENGINE:
        return work.but(block=(height, width, depth))
    if array.dataflow is Dataflow.STRIPES:
        rows = min(ceil_div(array.stripe_pixels, width), height)
        block = rows, min(array.stripe_pixels, width), min(stripes.group_kernels(work, array), depth)
        return work.but(block=block)
    return _search_for(target.npu)(work)


def nominal_cycles(part: Work, nbytes: float, npu: Npu) -> float:
    """Ranks the ways to share an operation among cores: by one core's part, and the bytes that all read."""
    moving = nbytes * npu.block_search.macs_per_byte / (npu.macs_per_cycle * npu.count)
    return max(sum(array_time(part, npu)), output_cycles(part, npu)) + npu.block_search.traffic_share * moving


@IdentityCache
def _search_for(npu: Npu) -> Callable[[Work], Work]:
    return functools.lru_cache(1 << 16)(lambda work: _BlockSearch(work, npu).best())


class _BlockSearch:
    """Ranks block shapes with a simplified, faster version of the timing model."""

    def __init__(self, work: Work, npu: Npu) -> None:
        self._npu = npu
        self._work, self._micro = work, (1, 1, npu.array.columns)
        self._step = self._feed = 0.0
        if npu.array.dataflow is Dataflow.BLOCKS and work.kind not in block_geometry.BYPASSES_ARRAY:
            self._choose_order()
        self._taps = [block_geometry.max_taps(work, axis, npu.buffers) for axis in (0, 1)]

    def best(self) -> Work:
        """If no candidate fits the buffers, the block is one micro-block."""
        block, *rivals = self._candidates() or [self._micro]
        return self._work.but(block=min(block, *rivals, key=self._ranking()) if rivals else block)

    def _choose_order(self) -> None:
        choices = [
            (work, micro, *micro_block_time(work, micro, self._npu))
            for work in weight_orders(self._work, self._npu.array)
            for micro in micro_blocks(work, self._npu.array)
        ]
        self._work, self._micro, self._step, self._feed = min(choices, key=lambda choice: _cycles(*choice))

    def _candidates(self) -> list[Box]:
        """For some depths and widths, the tallest block that fits half of each buffer."""
        work, buffers, micro, search = self._work, self._npu.buffers, self._micro, self._npu.block_search
        sums = buffers.accumulator_bytes * 8 // (2 * work.accumulator_bits)
        height, width, depth = [max(extent, 1) for extent in work.output]
        most_rows, most_columns, most_channels = buffers.max_block
        widths = [
            (wide, input_extent(work, 1, wide, self._taps[1]), round_up(wide, micro[1]))
            for wide in _widths(width, search.widths, most_columns, micro[1])
        ]
        window, blocks = (self._taps[0] - 1) * work.dilation[0] + 1, []
        sliced = work.kind in block_geometry.SUMS_CHANNELS and block_geometry.slice_channels(work, buffers)
        for deep in _depths(depth, search.depths, most_channels, micro[2]):
            pixels = buffers.input_bytes // 2 // block_geometry.pixel_bytes(work, sliced or deep, buffers)
            for wide, columns, padded in widths:
                fitting = (pixels // columns * work.upscale - window) // work.stride[0] + 1
                tallest = min(fitting, sums // (padded * deep), most_rows)
                if tallest >= micro[0] or tallest >= height:
                    blocks.append((_balanced_size(height, tallest, micro[0]), wide, deep))
        return blocks

    def _ranking(self) -> Callable[[Box], float]:
        """The cycles that a block promises. What all blocks share is worked out only once."""
        work, npu, (height, width, depth) = self._work, self._npu, self._work.output
        if npu.array.dataflow is not Dataflow.BLOCKS and work.kind not in block_geometry.BYPASSES_ARRAY:
            # Each block fills and drains a systolic array again, which outweighs all else.
            return lambda block: (
                max(math.prod(map(ceil_div, work.output, block)), 1)
                * (systolic.block_cycles(work, block, npu.array) + 1)
            )
        slices, output = block_geometry.slices_per_block(work, npu.buffers), output_cycles(work, npu)
        output /= max(work.repeats, 1)
        pixel_cycles = block_geometry.pixel_load_cycles(work, npu.buffers)
        slice_cycles, fetch_cycles = npu.control.slice_cycles, npu.bus.slice_fetch_cycles
        search, macs_per_cycle = npu.block_search, npu.macs_per_cycle
        steps_down, steps_across, loads = map(ceil_div, work.output, self._micro)
        stepping, feed = steps_down * steps_across * self._step, self._feed
        weights = (
            depth * math.prod(work.kernel) * work.input_depth if work.kind is WorkKind.CONVOLUTION else None
        )

        def cost(block: Box) -> float:
            down, across, deep = (
                ceil_div(height, block[0]),
                ceil_div(width, block[1]),
                ceil_div(depth, block[2]),
            )
            blocks = down * across * deep or 1
            computing = loads * max(stepping, down * across * feed) + blocks * slices * slice_cycles
            pixels = down * input_extent(work, 0, block[0], work.kernel[0])
            pixels *= across * input_extent(work, 1, block[1], work.kernel[1])
            nbytes, loading = pixels * work.input_depth * work.input_bits // 8, pixels * pixel_cycles
            if weights is not None:
                # The two halves of the input buffer keep two slices for the next block of channels.
                passes = deep if slices > 2 else 1
                nbytes, loading = nbytes * passes + down * across * weights, loading * passes
            moving = nbytes * search.macs_per_byte / macs_per_cycle
            return (
                max(computing, output, moving + blocks * slices * fetch_cycles, loading)
                + min(computing, output) / blocks
                + search.traffic_share * moving
            )

        return cost


@functools.lru_cache(1 << 12)
def _depths(depth: int, usual: tuple[int, ...], most: int, unit: int) -> list[int]:
    return sorted({min(round_up(each, unit), depth, most) for each in (*usual, depth)})


@functools.lru_cache(1 << 12)
def _widths(width: int, usual: tuple[int, ...], most: int, unit: int) -> list[int]:
    return sorted({_balanced_size(width, min(each, most), unit) for each in (*usual, width)})


def _cycles(work: Work, micro: Box, step: float, feed: float) -> float:
    down, across, deep = map(ceil_div, work.output, micro)
    return deep * max(down * across * step, feed)


def _balanced_size(extent: int, largest: int, unit: int) -> int:
    """The size, in whole units, that cuts `extent` into the fewest and most equal pieces up to `largest`."""
    if extent <= largest:
        return extent
    pieces = ceil_div(extent, max(largest // unit, 1) * unit)
    return round_up(ceil_div(extent, pieces), unit)
