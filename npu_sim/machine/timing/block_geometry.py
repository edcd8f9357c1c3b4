"""Block geometry: how an output divides into blocks, and their input into slices and sub-kernels."""

import functools
import math

from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.memory import BRICK_CHANNELS
from npu_sim.machine.work import Work, WorkKind
from npu_sim.target.array import Buffers

Parts = tuple[tuple[int, int], ...]
"""Sizes, each with how often it occurs."""

SUMS_CHANNELS = (WorkKind.CONVOLUTION, WorkKind.REDUCE)
BYPASSES_ARRAY = (WorkKind.ELEMENTWISE, WorkKind.RESIZE)


@functools.lru_cache(1 << 12)
def parts(extent: int, size: int) -> Parts:
    """`extent` cut into pieces of `size`, of which the last may be shorter."""
    whole, rest = divmod(extent, size)
    return tuple((piece, count) for piece, count in ((size, whole), (rest, 1)) if piece and count)


def block_counts(work: Work) -> tuple[int, int, int]:
    down, across, deep = map(ceil_div, work.output, work.block)
    return down or 1, across or 1, deep or 1


def sub_kernels(work: Work, axis: int, buffers: Buffers) -> Parts:
    """The taps of the pieces into which a large kernel is cut along an axis."""
    return parts(work.kernel[axis] or 1, max_taps(work, axis, buffers))


def max_taps(work: Work, axis: int, buffers: Buffers) -> int:
    """The taps of the largest sub-kernel along an axis."""
    taps, span = work.kernel[axis] or 1, buffers.max_sub_kernel
    return min(span // work.dilation[axis] or 1, taps) if span and taps > 1 else taps


def input_extent(work: Work, axis: int, outputs: int, taps: int) -> int:
    """How many input rows (axis 0) or columns (axis 1) lie under that many outputs and taps."""
    return ceil_div((outputs - 1) * work.stride[axis] + (taps - 1) * work.dilation[axis] + 1, work.upscale)


def slice_channels(work: Work, buffers: Buffers) -> int:
    """A block's input is fetched in slices, each of this many channels and for one sub-kernel."""
    if work.kind not in SUMS_CHANNELS:
        return min(work.block[2], work.output[2]) or 1
    deep = buffers.input_slice_bytes * 8 // work.input_bits
    return min(buffers.part_kernel_channels if work.part_kernel else deep, work.input_depth) or 1


def slices_per_block(work: Work, buffers: Buffers) -> int:
    pieces = math.prod([ceil_div(work.kernel[axis] or 1, max_taps(work, axis, buffers)) for axis in (0, 1)])
    if work.kind not in SUMS_CHANNELS:
        return pieces
    return pieces * (ceil_div(work.input_depth, slice_channels(work, buffers)) or 1)


def slice_bytes(work: Work, buffers: Buffers) -> int:
    """The bytes that one slice takes in the input buffer."""
    height, width = (
        input_extent(work, axis, min(work.block[axis], work.output[axis]), max_taps(work, axis, buffers))
        for axis in (0, 1)
    )
    return max(height * width, 1) * pixel_bytes(work, slice_channels(work, buffers), buffers)


def pixel_bytes(work: Work, channels: int, buffers: Buffers) -> int:
    """The bytes of that many channels of one pixel in the input buffer."""
    return round_up(ceil_div(channels * work.input_bits, 8), buffers.input_word_bytes)


def pixel_load_cycles(work: Work, buffers: Buffers) -> float:
    """The time to put all slices of one pixel into the input buffer. A part of a brick takes a whole turn."""
    if work.kind in BYPASSES_ARRAY or not buffers.input_pixel_cycles:
        return 0
    depth = work.input_depth if work.kind in SUMS_CHANNELS else work.output[2]
    slices = parts(depth, slice_channels(work, buffers))
    return sum([count * brick_turns(size, work) for size, count in slices]) * buffers.input_pixel_cycles


def brick_turns(channels: int, work: Work) -> int:
    """The input buffer takes 16 bytes of a pixel at a time."""
    return ceil_div(channels * work.input_bits, 8 * BRICK_CHANNELS)
