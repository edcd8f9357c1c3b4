"""The bus traffic of an operation or a DMA: its bytes and requests, from the tensors' layouts.

Neighbouring blocks read their common border again. Each block of output channels reads the input again, but
for slices that are still in the buffer. Weights and scale records are read for each block of pixels.
Records that only pad the last micro-block delay nothing but the next operation's records. An unaligned run
of bytes takes an extra beat.
"""

import math
from typing import NamedTuple

from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.memory import ALIGNMENT, BRICK_CHANNELS, Memory, View
from npu_sim.machine.timing import block_geometry
from npu_sim.machine.timing.block_geometry import parts
from npu_sim.machine.work import Work, WorkKind
from npu_sim.target.array import Buffers
from npu_sim.target.memory import MemorySpec


class Layout(NamedTuple):
    """A view without its address, of which only the alignment affects timing."""

    memory: Memory
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    bricked: bool
    alignment: int

    @classmethod
    def of(cls, view: View) -> "Layout":
        bricked, alignment = view.brick_stride is not None, math.gcd(view.base, ALIGNMENT)
        return cls(view.region.memory, view.shape, view.strides, view.dtype.itemsize, bricked, alignment)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape without the axes along which the view is broadcast."""
        return tuple(extent if stride else 1 for extent, stride in zip(self.shape, self.strides, strict=True))

    def in_memory_order(self) -> "Layout":
        axes = sorted(
            zip(self.shape, self.strides, strict=True), key=lambda axis: (axis[0] > 1, -abs(axis[1]))
        )
        return self._replace(shape=tuple(axis[0] for axis in axes), strides=tuple(axis[1] for axis in axes))


class Traffic(NamedTuple):
    nbytes: float
    """The bytes on the bus, rounded up to whole beats."""
    requests: float

    def times(self, count: float) -> "Traffic":
        return Traffic(self.nbytes * count, self.requests * count)


def runs(count: float, length: float, spec: MemorySpec, alignment: int = ALIGNMENT) -> Traffic:
    """The traffic of contiguous runs. One that may start inside a beat takes part of one more, on average."""
    if not length:
        return Traffic(0, 0)
    slack = max(min(spec.beat_bytes, ALIGNMENT) - alignment, 0)
    padded = round_up(math.ceil(length), alignment if slack else spec.beat_bytes) + slack
    return Traffic(count * padded, count * math.ceil(length / spec.burst_bytes))


def copied(layout: Layout, spec: MemorySpec) -> Traffic:
    """A view that is read or written once, in runs as long as its strides allow."""
    if layout.bricked:
        return in_blocks(layout, spec, 1, layout.shape[-1])
    length, count, alignment = layout.itemsize, 1, layout.alignment
    for extent, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if count == 1 and abs(stride) == length:
            length *= extent
        elif extent != 1 and stride:
            count *= extent
            alignment = math.gcd(alignment, stride)
    return runs(count, length, spec, alignment)


def in_atoms(layout: Layout, spec: MemorySpec, atom_bytes: int) -> Traffic:
    """A feature map that lies in planes of atoms, and is moved a row at a time. A lone pixel is one run."""
    *outer, width, depth = (1, 1, *layout.stored_shape)
    rows, planes = math.prod(outer), ceil_div(depth * layout.itemsize, atom_bytes)
    if rows * width == 1:
        return runs(1, planes * atom_bytes, spec)
    return runs(rows * planes, width * atom_bytes, spec)


def in_blocks(layout: Layout, spec: MemorySpec, across: int, channels: int, overlap: float = 0) -> Traffic:
    """A feature map whose rows are each taken in `across` pieces, `channels` at a time.

    The pieces share `overlap` columns in all.
    """
    *outer, width, depth = (1, 1, *layout.shape)
    rows, columns = math.prod(outer), max(width + overlap, 0)
    across = max(min(across, math.ceil(columns)), 1)
    if layout.bricked:
        length = columns / across * BRICK_CHANNELS * layout.itemsize
        return runs(rows * across * ceil_div(depth, BRICK_CHANNELS), length, spec)
    *outer_strides, pixel_stride, channel_stride = (0, 0, *map(abs, layout.strides))
    if channel_stride != layout.itemsize and depth > 1:
        return runs(rows * columns * (depth if channel_stride else 1), layout.itemsize, spec, layout.itemsize)
    whole_pixels = channels >= depth and pixel_stride == depth * layout.itemsize
    starts = zip((*outer, across if whole_pixels else width), (*outer_strides, pixel_stride), strict=True)
    alignment = math.gcd(layout.alignment, *[stride for count, stride in starts if count > 1])
    if whole_pixels:
        return runs(rows * across, columns / across * pixel_stride, spec, alignment)
    nbytes = requests = 0.0
    for size, count in parts(depth, channels):
        piece = runs(rows * columns * count, size * layout.itemsize, spec, alignment)
        nbytes, requests = nbytes + piece.nbytes, requests + piece.requests
    return Traffic(nbytes, requests)


def windowed(layout: Layout, spec: MemorySpec, work: Work, buffers: Buffers) -> Traffic:
    """A windowed input's traffic. Neighbouring blocks read their halo again, and deeper ones all of it."""
    (_, rows), (across, columns) = (_halo_reads(work, axis, buffers) for axis in (0, 1))
    height = layout.shape[-3] if len(layout.shape) > 2 else 1
    once = in_blocks(layout, spec, across, block_geometry.slice_channels(work, buffers), columns)
    # A 3-D input is read again for each plane of taps.
    planes = max(work.repeats / max(math.prod(layout.shape[:-3]), 1), 1) if len(layout.shape) > 4 else 1
    return once.times(planes * max(1 + rows / max(height, 1), 0) * input_passes(work, buffers))


def input_buffer_cycles(work: Work, buffers: Buffers) -> float:
    """The time to put every slice into the input buffer, halos and padding included."""
    if not (each := block_geometry.pixel_load_cycles(work, buffers)):
        return 0
    rows, columns = (_reads(work, axis, buffers)[1] for axis in (0, 1))
    return each * rows * columns * work.repeats * input_passes(work, buffers)


def input_passes(work: Work, buffers: Buffers) -> float:
    """How often the input is read: once for each block of output channels, less the slices still buffered."""
    if work.kind is not WorkKind.CONVOLUTION:
        return 1
    slices, kept = block_geometry.slices_per_block(work, buffers), buffers.input_slices_kept
    if kept is None:
        kept = min(buffers.input_bytes // block_geometry.slice_bytes(work, buffers), slices)
    else:
        kept = slices if slices <= kept else 0
    return 1 + (block_geometry.block_counts(work)[2] - 1) * (slices - kept) / slices


def _halo_reads(work: Work, axis: int, buffers: Buffers) -> tuple[int, int]:
    """In how many pieces an axis of the input is read, and how many elements they overlap by in all."""
    pieces, total = _reads(work, axis, buffers)
    once = block_geometry.input_extent(work, axis, work.output[axis], work.kernel[axis])
    return pieces, max(total - once, 0)


def _reads(work: Work, axis: int, buffers: Buffers) -> tuple[int, int]:
    """In how many pieces an axis of the input is read, and their total length."""
    pieces = total = 0
    sub_kernels = block_geometry.sub_kernels(work, axis, buffers)
    for outputs, blocks in parts(work.output[axis], work.block[axis]):
        for taps, count in sub_kernels:
            pieces += blocks * count
            total += blocks * count * block_geometry.input_extent(work, axis, outputs, taps)
    return pieces, total
