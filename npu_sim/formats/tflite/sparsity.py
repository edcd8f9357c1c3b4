"""Expands a sparse constant, which TFLite stores as a tree with one dense or compressed level per axis."""

import math
from typing import Any, NamedTuple

import numpy as np

from npu_sim.errors import ModelError
from npu_sim.ir import Shape

_DENSE = 0


class SparseLevel(NamedTuple):
    dense_size: int
    segments: np.ndarray | None
    """Where the children of each node start in `indices`; None for a dense level."""
    indices: np.ndarray


class Sparsity(NamedTuple):
    order: tuple[int, ...]
    """The axis of each level. An axis past the tensor's rank runs within a block."""
    blocked_axes: tuple[int, ...]
    levels: tuple[SparseLevel, ...]

    @classmethod
    def of(cls, table: Any) -> "Sparsity":
        """From the schema's SparsityParameters."""

        def numbers(vector: Any) -> np.ndarray:
            return np.array(() if vector is None else vector, np.int64)

        def level(each: Any) -> SparseLevel:
            parts = (each.arraySegments, each.arrayIndices)
            segments, indices = (numbers(part and part.values) for part in parts)
            return SparseLevel(each.denseSize, None if each.format == _DENSE else segments, indices)

        order, blocked = (tuple(numbers(each).tolist()) for each in (table.traversalOrder, table.blockMap))
        return cls(order, blocked, tuple(map(level, table.dimMetadata or ())))

    def positions(self, shape: Shape, place: str) -> np.ndarray:
        """The flat position in the dense tensor of each stored value."""
        damaged = ModelError(f"{place} is sparse, but its index does not fit its shape {list(shape)}")
        rank, blocked = len(shape), self.blocked_axes
        if (
            sorted(self.order) != list(range(rank + len(blocked)))
            or len(self.levels) != len(self.order)
            or len(set(blocked) & set(range(rank))) != len(blocked)
        ):
            raise damaged
        extents, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
        for inner, axis in enumerate(blocked, rank):
            block = self.levels[self.order.index(inner)].dense_size
            if block < 1 or shape[axis] % block:
                raise damaged
            extents.append(block)
            strides.append(strides[axis])
            extents[axis], strides[axis] = shape[axis] // block, strides[axis] * block
        positions = np.zeros(1, np.int64)
        for axis, (_, segments, indices) in zip(self.order, self.levels, strict=True):
            extent = extents[axis]
            if segments is None:
                positions = (positions[:, None] + np.arange(extent) * strides[axis]).ravel()
                continue
            counts = np.diff(segments)
            if len(segments) != len(positions) + 1 or segments[0] or segments[-1] != len(indices):
                raise damaged
            if ((counts < 0) | (counts > extent)).any() or ((indices < 0) | (indices >= extent)).any():
                raise damaged
            positions = np.repeat(positions, counts) + indices * strides[axis]
        return positions
