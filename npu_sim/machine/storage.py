"""The byte arrays that stand for a target's memories."""

from collections.abc import Iterable

import numpy as np

from npu_sim.fixedpoint import packing
from npu_sim.ir import DType
from npu_sim.machine.memory import Piece, Region, View

# Scratch starts as a pattern that is unlikely to pass for a result.
_POISON = 0xA5


class Storage:
    def __init__(self, regions: Iterable[Region]) -> None:
        self.arrays = {region: _initial_bytes(region) for region in regions}

    def reset(self) -> None:
        self.arrays |= {region: _initial_bytes(region) for region in self.arrays if region.persistent}

    def read(self, view: View) -> np.ndarray:
        """The view's values. The array may share memory with the region."""
        if not view.wraps and view.brick_stride is None and view.pieces:
            return self._load(view, view.pieces[0])
        values = np.empty(view.shape, view.dtype.numpy)
        for piece in view.pieces:
            values[piece.where] = self._load(view, piece).reshape(values[piece.where].shape)
        return values

    def write(self, view: View, values: np.ndarray) -> None:
        for piece in view.pieces:
            part = np.asarray(values[piece.where]).reshape(piece.shape)
            self._window(view, piece)[...] = (
                packing.split_bytes(part, view.dtype.itemsize) if view.dtype is DType.INT48 else part
            )

    def _load(self, view: View, piece: Piece) -> np.ndarray:
        window = self._window(view, piece)
        return packing.join_bytes(window) if view.dtype is DType.INT48 else window

    def _window(self, view: View, piece: Piece) -> np.ndarray:
        memory = self.arrays[view.region]
        if view.dtype is DType.INT48:
            return byte_window(memory, piece, view.dtype.itemsize)
        return np.ndarray(piece.shape, view.dtype.numpy, memory.data, piece.base, piece.strides)


def byte_window(cells: np.ndarray, piece: Piece, itemsize: int) -> np.ndarray:
    """The cells, one for each byte of a region, that a piece covers. An element's bytes are the last axis."""
    strides = [stride * cells.itemsize for stride in (*piece.strides, 1)]
    return np.ndarray((*piece.shape, itemsize), cells.dtype, cells.data, piece.base * cells.itemsize, strides)


def _initial_bytes(region: Region) -> np.ndarray:
    if region.contents is None:
        return np.full(region.size, _POISON, np.uint8)
    contents = np.frombuffer(region.contents, np.uint8)
    return contents.copy() if region.persistent else contents
