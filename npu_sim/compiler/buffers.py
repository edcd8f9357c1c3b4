"""Storage before it has an address.

Commands are first written against one small region for each buffer; `linker` then packs those into
the target's memories.
"""

import math
from dataclasses import dataclass, field

from npu_sim.ir import DType, Shape, TensorType
from npu_sim.machine.memory import Memory, Region, View, dense_strides

ALIGNMENT = 16

Box = tuple[range, ...]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def extents(box: Box) -> Shape:
    return tuple(map(len, box))


@dataclass(eq=False)
class Buffer:
    """The bytes of a tensor. Unless `pinned` to a memory, the planner puts them in SRAM or spills them."""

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
        return self.pinned or (Memory.SRAM if self in resident else Memory.EXTERNAL)

    def region(self, resident: "Resident") -> Region:
        memory = self.memory(resident)
        if memory not in self._regions:
            self._regions[memory] = Region(self.name, memory, self.size, self.contents, self.persistent)
        return self._regions[memory]


Resident = frozenset[Buffer]
"""The unpinned buffers that are in SRAM."""


@dataclass(frozen=True)
class Access:
    """A tensor as part of a buffer, so that a reshape or a slice moves nothing."""

    buffer: Buffer
    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, buffer: Buffer, type_: TensorType) -> "Access":
        return cls(buffer, type_.shape, type_.dtype, dense_strides(type_.shape, type_.dtype.itemsize))

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def fills_buffer(self) -> bool:
        return self == Access.dense(self.buffer, self.type) and self.type.nbytes == self.buffer.nbytes

    def sliced(self, box: Box) -> "Access":
        offset = self.offset + sum(
            span.start * stride for span, stride in zip(box, self.strides, strict=True)
        )
        return Access(self.buffer, extents(box), self.dtype, self.strides, offset)

    def reshaped(self, shape: Shape) -> "Access | None":
        """None if the elements do not lie end to end, and so must be copied first."""
        if shape == self.shape:
            return self
        expected = dense_strides(self.shape, self.dtype.itemsize)
        if any(
            n > 1 and own != dense for n, own, dense in zip(self.shape, self.strides, expected, strict=True)
        ):
            return None
        assert math.prod(shape) == math.prod(self.shape)
        return Access(self.buffer, shape, self.dtype, dense_strides(shape, self.dtype.itemsize), self.offset)

    def view(self, resident: Resident, box: Box | None = None) -> View:
        part = self if box is None else self.sliced(box)
        return View(self.buffer.region(resident), part.offset, part.shape, self.dtype, self.strides)
