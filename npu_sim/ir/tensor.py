"""Tensors: their types, their quantisation parameters, and their origin in the user's file."""

import math
from dataclasses import dataclass

import numpy as np

from npu_sim.ir.dtypes import DType
from npu_sim.ir.memory_plan import MemoryPlan

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Quantization:
    """real = scale * (value - zero_point). It describes a tensor; operators carry their own constants."""

    scale: float
    zero_point: int = 0


@dataclass(frozen=True)
class Origin:
    """The tensor of the user's file that a graph tensor stands for, in the file's layout and type.

    The file's tensor is `value.transpose(axes).reshape(shape) + offset`.
    """

    name: str
    shape: Shape
    dtype: DType
    axes: tuple[int, ...] | None = None
    offset: int = 0
    """128 where the file's uint8 is held as int8."""
    index: int | None = None
    """The tensor's number, in formats whose names need not be unique."""

    def to_file(self, value: np.ndarray) -> np.ndarray:
        laid_out = (value if self.axes is None else value.transpose(self.axes)).reshape(self.shape)
        shifted = laid_out.astype(np.int64) + self.offset if self.offset else laid_out
        return shifted.astype(self.dtype.numpy)

    def from_file(self, value: np.ndarray, held: TensorType) -> np.ndarray:
        axes = self.axes or tuple(range(held.rank))
        shifted = value.astype(np.int64) - self.offset if self.offset else value
        permuted = shifted.reshape([held.shape[axis] for axis in axes])
        return permuted.transpose(np.argsort(axes)).astype(held.dtype.numpy)


@dataclass(eq=False)
class Tensor:
    """A value that is assigned once. Tensors are compared by identity; a name is unique in its graph."""

    name: str
    type: TensorType
    data: np.ndarray | None = None
    """Set for a constant, which no node produces."""
    quantization: Quantization | None = None
    origin: Origin | None = None
    plan: MemoryPlan | None = None
    """Set if the tensor comes from a file whose memory plan already includes it."""
    dim_order: tuple[int, ...] | None = None
    """Set for an input or output that a board does not hold row-major: its axes, the outermost first."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"
