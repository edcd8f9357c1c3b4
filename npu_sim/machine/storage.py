"""The byte arrays that stand for a target's memories."""

from collections.abc import Iterable, Mapping

import numpy as np

from npu_sim.fixedpoint import packing
from npu_sim.ir import DType
from npu_sim.machine.memory import Piece, Region, View

# Scratch starts as a pattern that is unlikely to pass for a result.
_POISON = 0xA5


class Access:
    """Reads and writes one view. Its windows on the region's bytes are worked out only once."""

    def __init__(self, view: View, memory: np.ndarray) -> None:
        self._view, self._packed = view, view.dtype is DType.INT48
        self._windows = [(piece, self._window(memory, piece)) for piece in view.pieces]
        is_whole = not view.wraps and view.brick_stride is None and view.pieces and not self._packed
        self._whole = self._windows[0][1] if is_whole else None

    def read(self) -> np.ndarray:
        """The view's values. The array may share memory with the region."""
        if self._whole is not None:
            return self._whole
        values = np.empty(self._view.shape, self._view.dtype.numpy)
        for piece, window in self._windows:
            part = values[*piece.where, ...]
            part[...] = (packing.join_bytes(window) if self._packed else window).reshape(part.shape)
        return values

    def write(self, values: np.ndarray) -> None:
        for piece, window in self._windows:
            part = np.asarray(values[piece.where]).reshape(piece.shape)
            window[...] = packing.split_bytes(part, self._view.dtype.itemsize) if self._packed else part

    def _window(self, memory: np.ndarray, piece: Piece) -> np.ndarray:
        if self._packed:
            return byte_window(memory, piece, self._view.dtype.itemsize)
        return np.ndarray(piece.shape, self._view.dtype.numpy, memory.data, piece.base, piece.strides)


class Storage:
    def __init__(self, regions: Iterable[Region]) -> None:
        self.arrays: Mapping[Region, np.ndarray] = {region: _initial_bytes(region) for region in regions}

    def reset(self) -> None:
        for region, memory in self.arrays.items():
            if region.persistent:
                memory[...] = _initial_bytes(region)

    def access(self, view: View) -> Access:
        return Access(view, self.arrays[view.region])

    def read(self, view: View) -> np.ndarray:
        return self.access(view).read()

    def write(self, view: View, values: np.ndarray) -> None:
        self.access(view).write(values)


def byte_window(cells: np.ndarray, piece: Piece, itemsize: int) -> np.ndarray:
    """The cells, one for each byte of a region, that a piece covers. An element's bytes are the last axis."""
    strides = [stride * cells.itemsize for stride in (*piece.strides, 1)]
    return np.ndarray((*piece.shape, itemsize), cells.dtype, cells.data, piece.base * cells.itemsize, strides)


def _initial_bytes(region: Region) -> np.ndarray:
    if region.contents is None:
        return np.full(region.size, _POISON, np.uint8)
    contents = np.frombuffer(region.contents, np.uint8)
    return contents.copy() if region.persistent else contents
