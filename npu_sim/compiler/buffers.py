"""Tensor buffers before address allocation, and the strided accesses that tasks make to them.

Commands are first emitted against one small region for each buffer. `allocation.linker` then packs those
regions into the target's memories.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter, mul

from npu_sim.ir import DType, Shape, TensorType
from npu_sim.ir.access import Box
from npu_sim.ir.sizes import round_up
from npu_sim.machine.memory import ALIGNMENT, BRICK_CHANNELS, Memory, Region, View, Wrap, dense_strides

_START = attrgetter("start")


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def in_whole_bricks(channels: int) -> int:
    return round_up(channels, BRICK_CHANNELS)


def brick_strides(shape: Shape, itemsize: int) -> tuple[tuple[int, ...], int]:
    """The strides of [N, H, W, C] stored as [N, H, C / 16, W, 16], and the distance between bricks."""
    _, height, width, channels = shape
    pixel, row = BRICK_CHANNELS * itemsize, width * in_whole_bricks(channels) * itemsize
    return (height * row, row, pixel, itemsize), width * pixel


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def extents(box: Box) -> Shape:
    return tuple(map(len, box))


def cut_axis(extent: int, step: int, first: int = 0) -> list[range]:
    """Spans of `step` positions, after a span of `first` positions if that is not zero."""
    starts = [0] * bool(first) + list(range(first, extent, step))
    return list(map(range, starts, [*starts[1:], max(extent, first)]))


@dataclass(eq=False)
class TensorBuffer:
    """The bytes of a tensor. Unless `pinned` to a memory, the planner keeps them on chip or spills them."""

    name: str
    nbytes: int
    pinned: Memory | None = None
    contents: bytes | None = None
    persistent: bool = False
    _regions: dict[Memory, Region] = field(default_factory=dict, repr=False)

    @property
    def size(self) -> int:
        return aligned(self.nbytes)

    def memory(self, resident: "Resident") -> Memory:
        return self.region(resident).memory

    def region(self, resident: "Resident") -> Region:
        for region in self._regions.values():
            if region in resident:
                return region
        return self.region_in(self.pinned or Memory.EXTERNAL)

    def region_in(self, memory: Memory) -> Region:
        if memory not in self._regions:
            self._regions[memory] = Region(self.name, memory, self.size, self.contents, self.persistent)
        return self._regions[memory]


Resident = frozenset[Region]
"""The unpinned buffers that are on chip, each as its region in the memory that has it."""


@dataclass(frozen=True)
class TensorAccess:
    """A tensor as a strided view of a buffer, so that a reshape or a slice moves no data."""

    buffer: TensorBuffer
    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    offset: int = 0
    brick_stride: int | None = None

    @classmethod
    def dense(cls, buffer: TensorBuffer, type_: TensorType) -> "TensorAccess":
        return cls(buffer, type_.shape, type_.dtype, dense_strides(type_.shape, type_.dtype.itemsize))

    @classmethod
    def bricked(cls, name: str, type_: TensorType) -> "TensorAccess":
        strides, brick_stride = brick_strides(type_.shape, type_.dtype.itemsize)
        buffer = TensorBuffer(name, type_.shape[0] * strides[0])
        return cls(buffer, type_.shape, type_.dtype, strides, brick_stride=brick_stride)

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def fills_buffer(self) -> bool:
        is_dense = (
            self == TensorAccess.dense(self.buffer, self.type) and self.type.nbytes == self.buffer.nbytes
        )
        return is_dense or self.brick_stride is not None

    def tile_bytes(self, shape: Shape | list[int]) -> int:
        """The size of a tile's copy. It is padded to whole bricks if the tensor has the brick layout."""
        padded = (*shape[:-1], in_whole_bricks(shape[-1])) if self.brick_stride else shape
        return math.prod(padded) * self.dtype.itemsize

    def tile_view(self, region: Region, shape: Shape) -> View:
        """The view of a tile's copy at the start of `region`."""
        if self.brick_stride is None:
            return View.dense(region, 0, shape, self.dtype)
        return View(region, 0, shape, self.dtype, *brick_strides(shape, self.dtype.itemsize))

    def sliced(self, box: Box) -> "TensorAccess":
        return TensorAccess(self.buffer, extents(box), self.dtype, self.strides, self._offset_of(box))

    def _offset_of(self, box: Box) -> int:
        """That of a box's first element. Axes beyond those of the box start at 0."""
        return self.offset + sum(map(mul, map(_START, box), self.strides))

    def reshaped(self, shape: Shape) -> "TensorAccess | None":
        """None if the elements do not lie end to end, and so must be copied first."""
        if shape == self.shape:
            return self
        expected = dense_strides(self.shape, self.dtype.itemsize)
        if any(
            n > 1 and own != dense for n, own, dense in zip(self.shape, self.strides, expected, strict=True)
        ):
            return None
        assert math.prod(shape) == math.prod(self.shape)
        return TensorAccess(
            self.buffer, shape, self.dtype, dense_strides(shape, self.dtype.itemsize), self.offset
        )

    def view(self, resident: Resident, box: Box | None = None) -> View:
        return self.view_in(self.buffer.region(resident), whole(self.shape) if box is None else box)

    def view_in(self, region: Region, box: Box) -> View:
        shape = extents(box)
        if self.brick_stride is None:
            return View(region, self._offset_of(box), shape, self.dtype, self.strides)
        brick, channel = divmod(box[-1].start, BRICK_CHANNELS)
        start = self._offset_of(box[:-1]) + brick * self.brick_stride
        base, rest_of_brick = start + channel * self.dtype.itemsize, BRICK_CHANNELS - channel
        wraps: tuple[Wrap, ...] = ()
        # A box that starts inside a brick and runs past its end needs a second base address.
        if channel and shape[-1] > rest_of_brick:
            first, rest = (*shape[:-1], rest_of_brick), (*shape[:-1], shape[-1] - rest_of_brick)
            next_brick = start + self.brick_stride
            wraps = Wrap((0, 0, 0, 0), first, base), Wrap((0, 0, 0, rest_of_brick), rest, next_brick)
        return View(region, base, shape, self.dtype, self.strides, self.brick_stride, wraps)


def views_of(accesses: Iterable[TensorAccess], resident: Resident = frozenset()) -> tuple[View, ...]:
    return tuple(access.view(resident) for access in accesses)
