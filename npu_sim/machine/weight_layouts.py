"""The layouts in which particular kinds of MAC array read weights of [kernel, *taps, input channel]."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.errors import ProgramError
from npu_sim.ir import DType, Shape
from npu_sim.ir.sizes import ceil_div

SPARSE_GROUP = 4
"""Two of this many consecutive input channels have a weight that is not zero, at most."""
_KEPT = 2


@dataclass(frozen=True)
class StripedWeights:
    """By group of kernels, block of input channels, tap, kernel and channel, with nothing padded."""

    shape: Shape
    dtype: DType
    group_kernels: int
    block_channels: int

    @property
    def nbytes(self) -> int:
        return self.dtype.packed_size(math.prod(self.shape))

    def encode(self, values: np.ndarray) -> bytes:
        return self.dtype.pack(np.concatenate([block.ravel() for block in self._blocks(values)]))

    def decode(self, chunks: Sequence[bytes]) -> np.ndarray:
        _require_bytes(chunks[0], self.nbytes, self.shape)
        stored, at = self.dtype.unpack(chunks[0], math.prod(self.shape)), 0
        values = np.empty(self.shape, stored.dtype)
        for block in self._blocks(values):
            block[...] = stored[at : at + block.size].reshape(block.shape)
            at += block.size
        return values

    def _blocks(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Views of [*taps, kernel, channel], in the order of memory."""
        by_tap = np.moveaxis(values, 0, -2)
        for kernel in range(0, self.shape[0], self.group_kernels):
            group = by_tap[..., kernel : kernel + self.group_kernels, :]
            for channel in range(0, self.shape[-1], self.block_channels):
                yield group[..., channel : channel + self.block_channels]


@dataclass(frozen=True)
class SparseWeights:
    """2:4 sparsity: two weights of every group of four channels, and then a 2-bit position for each."""

    shape: Shape
    dtype: DType

    @staticmethod
    def can_hold(values: np.ndarray) -> bool:
        """With fewer channels than one group, the pattern would hold by padding alone and save nothing."""
        return values.shape[-1] >= SPARSE_GROUP and bool(
            (np.count_nonzero(_groups(values), 1) <= _KEPT).all()
        )

    @property
    def nbytes(self) -> int:
        return self._value_bytes + DType.INT4.packed_size(self._group_count)

    def encode(self, values: np.ndarray) -> bytes:
        groups = _groups(values)
        positions = np.sort(np.argsort(groups == 0, axis=1, kind="stable")[:, :_KEPT], axis=1)
        nibbles = ((positions[:, 0] | positions[:, 1] << 2) ^ 8) - 8
        return self.dtype.pack(np.take_along_axis(groups, positions, 1)) + DType.INT4.pack(
            nibbles.astype(np.int8)
        )

    def decode(self, chunks: Sequence[bytes]) -> np.ndarray:
        _require_bytes(chunks[0], self.nbytes, self.shape)
        count = self._group_count
        kept = self.dtype.unpack(chunks[0], _KEPT * count).reshape(count, _KEPT)
        nibbles = DType.INT4.unpack(chunks[0][self._value_bytes :], count)
        groups = np.zeros((count, SPARSE_GROUP), kept.dtype)
        np.put_along_axis(groups, np.stack([nibbles & 3, nibbles >> 2 & 3], 1), kept, 1)
        return np.ascontiguousarray(groups.reshape(*self.shape[:-1], -1)[..., : self.shape[-1]])

    @property
    def _group_count(self) -> int:
        return math.prod(self.shape[:-1]) * ceil_div(self.shape[-1], SPARSE_GROUP)

    @property
    def _value_bytes(self) -> int:
        return self.dtype.packed_size(_KEPT * self._group_count)


def _groups(values: np.ndarray) -> np.ndarray:
    """One row for each group of channels. Zeros fill the last group of each tap."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % SPARSE_GROUP)]
    return np.pad(values, padding).reshape(-1, SPARSE_GROUP)


def _require_bytes(data: bytes, needed: int, shape: Shape) -> None:
    if len(data) < needed:
        raise ProgramError(f"{len(data)} bytes are too few for weights {list(shape)}, which take {needed}")
