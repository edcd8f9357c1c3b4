"""Chooses an operation's block configuration: the block of outputs that is accumulated at a time.

The choice depends on the NPU alone. If it depended on a memory's speed, a faster memory could lead to a worse
choice.
"""

import functools
import math
from collections.abc import Callable, Iterator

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
        self._output = output_cycles(work, npu)
        self._taps = [block_geometry.max_taps(work, axis, npu.buffers) for axis in (0, 1)]
        self._slices = block_geometry.slices_per_block(self._work, npu.buffers)
        self._pixel_cycles = block_geometry.pixel_load_cycles(self._work, npu.buffers)

    def best(self) -> Work:
        """If no candidate fits the buffers, the block is one micro-block."""
        block = min(self._candidates(), key=self._cost, default=self._micro)
        return self._work.but(block=block)

    def _choose_order(self) -> None:
        choices = [
            (work, micro, *micro_block_time(work, micro, self._npu))
            for work in weight_orders(self._work, self._npu.array)
            for micro in micro_blocks(work, self._npu.array)
        ]
        self._work, self._micro, self._step, self._feed = min(choices, key=lambda choice: _cycles(*choice))

    def _candidates(self) -> Iterator[Box]:
        """For some depths and widths, the tallest block that fits half of each buffer."""
        work, buffers, micro, search = self._work, self._npu.buffers, self._micro, self._npu.block_search
        sums = buffers.accumulator_bytes * 8 // (2 * work.accumulator_bits)
        height, width, depth = (max(extent, 1) for extent in work.output)
        depths = {
            min(round_up(each, micro[2]), depth, buffers.max_block[2]) for each in (*search.depths, depth)
        }
        widths = {
            _balanced_size(width, min(each, buffers.max_block[1]), micro[1])
            for each in (*search.widths, width)
        }
        for deep in sorted(depths):
            channels = (
                block_geometry.slice_channels(work, buffers)
                if work.kind in block_geometry.SUMS_CHANNELS
                else deep
            )
            pixels = buffers.input_bytes // 2 // block_geometry.pixel_bytes(work, channels, buffers)
            for wide in sorted(widths):
                rows = pixels // input_extent(work, 1, wide, self._taps[1]) * work.upscale
                fitting = (rows - (self._taps[0] - 1) * work.dilation[0] - 1) // work.stride[0] + 1
                tallest = min(fitting, sums // (round_up(wide, micro[1]) * deep), buffers.max_block[0])
                if tallest >= min(micro[0], height):
                    yield _balanced_size(height, tallest, micro[0]), wide, deep

    def _cost(self, block: Box) -> float:
        work, (height, width, depth) = self._work, self._work.output
        down, across, deep = ceil_div(height, block[0]), ceil_div(width, block[1]), ceil_div(depth, block[2])
        blocks = max(down * across * deep, 1)
        if self._npu.array.dataflow is not Dataflow.BLOCKS and work.kind not in block_geometry.BYPASSES_ARRAY:
            # Each block fills and drains a systolic array again, which outweighs all else.
            return blocks * (systolic.block_cycles(work, block, self._npu.array) + 1)
        computing = _cycles(work, self._micro, self._step, self._feed, down * across)
        computing += blocks * self._slices * self._npu.control.slice_cycles
        rows = down * input_extent(work, 0, block[0], work.kernel[0])
        columns = across * input_extent(work, 1, block[1], work.kernel[1])
        nbytes = rows * columns * work.input_depth * work.input_bits // 8
        loading = rows * columns * self._pixel_cycles
        if work.kind is WorkKind.CONVOLUTION:
            # The two halves of the input buffer keep two slices for the next block of channels.
            passes = deep if self._slices > 2 else 1
            nbytes, loading = nbytes * passes, loading * passes
            nbytes += down * across * depth * math.prod(work.kernel) * work.input_depth
        moving = nbytes * self._npu.block_search.macs_per_byte / self._npu.macs_per_cycle
        fetching = blocks * self._slices * self._npu.bus.slice_fetch_cycles
        output = self._output / max(work.repeats, 1)
        return (
            max(computing, output, moving + fetching, loading)
            + min(computing, output) / blocks
            + self._npu.block_search.traffic_share * moving
        )


def _cycles(work: Work, micro: Box, step: float, feed: float, pixel_blocks: int = 1) -> float:
    down, across, deep = map(ceil_div, work.output, micro)
    return deep * max(down * across * step, pixel_blocks * feed)


def _balanced_size(extent: int, largest: int, unit: int) -> int:
    """The size, in whole units, that cuts `extent` into the fewest and most equal pieces up to `largest`."""
    if extent <= largest:
        return extent
    pieces = ceil_div(extent, max(largest // unit, 1) * unit)
    return round_up(ceil_div(extent, pieces), unit)
