"""Arrays of origins, which say where each byte came from.

An origin below 256 is a constant byte. Every byte that the host gives, or that an operation makes, has a
number of its own.
"""

from dataclasses import dataclass

import numpy as np

from npu_sim.ethosu.lifting.terms import fits, require_liftable
from npu_sim.fixedpoint import packing
from npu_sim.ir import DType, Shape, TensorType

CONSTANTS = 256


def constant_values(origins: np.ndarray, dtype: DType) -> np.ndarray:
    """A constant byte's origin is its value."""
    held = origins.astype(np.uint8)
    return packing.join_bytes(held) if dtype is DType.INT48 else held.view(dtype.numpy)[..., 0]


@dataclass(frozen=True, eq=False)
class SymbolicArray:
    """Held as runs of consecutive origins, since a large network's feature maps would take gigabytes."""

    type: TensorType
    starts: np.ndarray
    """The first origin of each run. No run has two makers, or a maker and constants."""
    lengths: np.ndarray

    @classmethod
    def of(cls, origins: np.ndarray, dtype: DType) -> "SymbolicArray":
        """`origins` has the bytes of an element on one more axis."""
        flat = origins.ravel()
        starts_run = np.ones(flat.size + 1, bool)
        np.not_equal(flat[1:], flat[:-1] + 1, out=starts_run[1:-1])
        edges = np.flatnonzero(starts_run).astype(np.int32)
        return cls(TensorType(origins.shape[:-1], dtype), flat[edges[:-1]], np.diff(edges))

    @classmethod
    def consecutive(cls, first: int, type_: TensorType) -> "SymbolicArray":
        return cls(type_, np.array([first], np.int32), np.array([type_.nbytes], np.int32))

    @classmethod
    def of_constant(cls, values: np.ndarray, dtype: DType) -> "SymbolicArray":
        held = np.array(np.asarray(values)[..., None], dtype.numpy, order="C").view(np.uint8)
        return cls.of(held[..., : dtype.itemsize].astype(np.int32), dtype)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def origins(self) -> np.ndarray:
        """A new int32 array, as `of` takes it."""
        origins = np.arange(self.type.nbytes, dtype=np.int32)
        steps = self.starts - (self.lengths.cumsum(dtype=np.int32) - self.lengths)
        origins += steps if len(steps) == 1 else steps.repeat(self.lengths)
        return origins.reshape(*self.shape, self.dtype.itemsize)

    @property
    def is_constant(self) -> bool:
        return bool(self.starts.max(initial=0) < CONSTANTS)

    @property
    def values(self) -> np.ndarray:
        """Of a constant."""
        return constant_values(self.origins, self.dtype)

    def has_bytes_of(self, other: "SymbolicArray") -> bool:
        """In the same order, whatever the types are."""
        return np.array_equal(self.starts, other.starts) and np.array_equal(self.lengths, other.lengths)


class Origins:
    """Hands out origins. A maker is an operation, a tensor from the host, or the run before."""

    def __init__(self) -> None:
        self._firsts = np.array([CONSTANTS + 1])

    def fresh(self, type_: TensorType) -> SymbolicArray:
        """The result of a new maker."""
        first = int(self._firsts[-1])
        end = first + type_.nbytes
        require_liftable(fits(DType.INT32, end + 1), "the feature maps are too large")
        self._firsts = np.append(self._firsts, end + 1)  # The gap ends a run.
        return SymbolicArray.consecutive(first, type_)

    def makers(self, *arrays: SymbolicArray) -> frozenset[int]:
        """What made the arrays' bytes."""
        starts = (each.starts[each.starts >= CONSTANTS] for each in arrays)
        found = (np.unique(np.searchsorted(self._firsts, each, "right") - 1) for each in starts)
        return frozenset(maker for makers in found for maker in makers.tolist())
