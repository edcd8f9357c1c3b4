"""How an operation's output falls into blocks, and what each block needs of its input."""

import math

from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.work import Work, WorkKind
from npu_sim.target.schema import Buffers

Parts = tuple[tuple[int, int], ...]
"""Sizes, each with how often it occurs."""

SUMS_CHANNELS = (WorkKind.CONVOLUTION, WorkKind.REDUCE)
BYPASSES_ARRAY = (WorkKind.ELEMENTWISE, WorkKind.RESIZE)
_PART_KERNEL_CHANNELS = 16


def parts(extent: int, size: int) -> Parts:
    """`extent` cut into pieces of `size`, of which the last may be shorter."""
    whole, rest = divmod(extent, size)
    return tuple((piece, count) for piece, count in ((size, whole), (rest, 1)) if piece and count)


def block_counts(work: Work) -> tuple[int, int, int]:
    down, across, deep = (ceil_div(*pair) or 1 for pair in zip(work.output, work.block, strict=True))
    return down, across, deep


def sub_kernels(work: Work, axis: int, buffers: Buffers) -> Parts:
    """The taps of the pieces into which a large kernel is cut along an axis."""
    taps = work.kernel[axis] or 1
    return parts(
        taps, max(buffers.max_sub_kernel // work.dilation[axis], 1) if buffers.max_sub_kernel else taps
    )


def input_extent(work: Work, axis: int, outputs: int, taps: int) -> int:
    """How many input rows (axis 0) or columns (axis 1) lie under that many outputs and taps."""
    return ceil_div((outputs - 1) * work.stride[axis] + (taps - 1) * work.dilation[axis] + 1, work.upscale)


def slice_channels(work: Work, buffers: Buffers) -> int:
    """A block's input is fetched in slices, each of this many channels and for one sub-kernel."""
    if work.kind not in SUMS_CHANNELS:
        return min(work.block[2], work.output[2]) or 1
    channels = _PART_KERNEL_CHANNELS if work.part_kernel else buffers.input_slice_bytes * 8 // work.input_bits
    return min(channels, work.input_depth) or 1


def slices_per_block(work: Work, buffers: Buffers) -> int:
    pieces = math.prod(sum(count for _, count in sub_kernels(work, axis, buffers)) for axis in (0, 1))
    return pieces * (
        ceil_div(work.input_depth, slice_channels(work, buffers)) or 1 if work.kind in SUMS_CHANNELS else 1
    )


def slice_bytes(work: Work, buffers: Buffers) -> int:
    """The room that one slice takes in the input buffer."""
    height, width = (
        input_extent(
            work, axis, min(work.block[axis], work.output[axis]), sub_kernels(work, axis, buffers)[0][0]
        )
        for axis in (0, 1)
    )
    return max(height * width, 1) * round_up(ceil_div(slice_channels(work, buffers) * work.input_bits, 8), 8)
