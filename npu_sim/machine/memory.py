"""Byte-addressed regions, and the ways in which a command addresses them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from operator import mul
from typing import Any, NamedTuple, Self

from npu_sim.ir import DType, Shape, TensorType
from npu_sim.machine.caching import cached_property

BRICK_CHANNELS = 16
ALIGNMENT = 16
"""Compilers start every tensor at a multiple of this many bytes."""


class OpenName(StrEnum):
    """A name from a target file. The members are the usual names, and iteration yields only those.

    Any other name is interned on first use, so that names always compare with `is`.
    """

    @classmethod
    def _missing_(cls, value: object) -> Any:
        if not isinstance(value, str):
            return None
        name = str.__new__(cls, value)
        name._name_ = name._value_ = str(value)
        return cls._value2member_map_.setdefault(str(value), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.value,)


class Memory(OpenName):
    """A key of `Target.memories`, such as `Memory("l2")`, or one of the three that no target declares."""

    SRAM = "sram"
    EXTERNAL = "external"
    """DRAM or flash."""
    TABLE = "table"
    """Table RAM inside the NPU."""
    STREAM = "stream"
    """The values that one engine passes straight to the next. They take no room and cause no traffic."""
    HOST = "host"
    """Values that the emulator passes between host operators and segments. Other regions reserve room."""


@dataclass(frozen=True, eq=False)
class Region:
    """Scratch memory, unless it has `contents`: then it is read-only, or state if `persistent`."""

    name: str
    memory: Memory
    size: int
    contents: bytes | None = None
    persistent: bool = False
    may_read_unwritten: bool = False
    """Commands may carry along bytes that nothing has written, as another compiler's padding does."""

    @property
    def writable(self) -> bool:
        return self.contents is None or self.persistent

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Wrap:
    """A box of a view that starts again at an address of its own, as where a rolling buffer wraps."""

    start: tuple[int, ...]
    shape: Shape
    base: int


class Piece(NamedTuple):
    """The part `where` of a view, as one plainly strided array. Bricks add an axis to its shape."""

    where: tuple[slice, ...]
    base: int
    shape: Shape
    strides: tuple[int, ...]

    def bounds(self, itemsize: int) -> tuple[int, int]:
        """The first address, and the one after the last."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        low = self.base + sum(reach for reach in reaches if reach < 0)
        return low, self.base + sum(reach for reach in reaches if reach > 0) + itemsize


@dataclass(frozen=True)
class View:
    """An array in a region. Strides are signed bytes; an extent of 1 broadcasts."""

    region: Region
    base: int
    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    brick_stride: int | None = None
    """If set, the last axis is cut into bricks of 16 channels that lie this many bytes apart."""
    wraps: tuple[Wrap, ...] = ()
    """If given, these boxes cover the view, and their bases replace `base`."""
    holds: str = ""
    """The buffer that these bytes should belong to, if known. The audit checks it."""

    @classmethod
    def dense(cls, region: Region, base: int, shape: Shape, dtype: DType, holds: str = "") -> "View":
        return cls(region, base, shape, dtype, dense_strides(shape, dtype.itemsize), holds=holds)

    @classmethod
    def of_bytes(cls, region: Region, base: int, length: int, holds: str = "") -> "View":
        return cls(region, base, (length,), DType.UINT8, (1,), holds=holds)

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        return tuple(piece for box in self._boxes for piece in self._pieces_of(box) if all(piece.shape))

    def address_of(self, position: Sequence[int]) -> int:
        for box in self._boxes:
            inside = [at - start for at, start in zip(position, box.start, strict=True)]
            if all(0 <= at < extent for at, extent in zip(inside, box.shape, strict=True)):
                base = box.base
                if self.brick_stride is not None:
                    brick, inside[-1] = divmod(inside[-1], BRICK_CHANNELS)
                    base += brick * self.brick_stride
                return base + sum(at * stride for at, stride in zip(inside, self.strides, strict=True))
        raise IndexError(f"{list(position)} is outside {list(self.shape)}")

    @property
    def _boxes(self) -> tuple[Wrap, ...]:
        return self.wraps or (Wrap((0,) * len(self.shape), self.shape, self.base),)

    def _pieces_of(self, box: Wrap) -> list[Piece]:
        where = tuple(slice(at, at + extent) for at, extent in zip(box.start, box.shape, strict=True))
        if self.brick_stride is None:
            return [Piece(where, box.base, box.shape, self.strides)]
        bricks, rest = divmod(box.shape[-1], BRICK_CHANNELS)
        split = box.start[-1] + bricks * BRICK_CHANNELS
        return [
            Piece(
                (*where[:-1], slice(where[-1].start, split)),
                box.base,
                (*box.shape[:-1], bricks, BRICK_CHANNELS),
                (*self.strides[:-1], self.brick_stride, self.strides[-1]),
            ),
            Piece(
                (*where[:-1], slice(split, where[-1].stop)),
                box.base + bricks * self.brick_stride,
                (*box.shape[:-1], rest),
                self.strides,
            ),
        ]

    def __str__(self) -> str:
        return f"{self.region.name}+{self.base:#x} {self.type}"


def dense_strides(shape: Shape, itemsize: int) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[::-1], mul, initial=itemsize))[-2::-1]
