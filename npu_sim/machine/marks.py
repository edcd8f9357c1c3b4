"""Shadow memory: one boolean for each byte of a program's regions, read and written through views."""

from collections.abc import Callable, Iterable

import numpy as np

from npu_sim.machine.memory import Piece, Region, View
from npu_sim.machine.storage import byte_window


class Marks:
    """The marks of a view have its shape and one more axis, for the bytes of an element."""

    def __init__(self, regions: Iterable[Region], initial: Callable[[Region], bool]) -> None:
        self.arrays = {region: np.full(region.size, initial(region)) for region in regions}
        self._windows: dict[View, list[tuple[Piece, np.ndarray]]] = {}

    def all(self, view: View) -> bool:
        return all(window.all() for _, window in self._windows_of(view))

    def any(self, view: View) -> bool:
        return any(window.any() for _, window in self._windows_of(view))

    def fill(self, views: Iterable[View], mark: bool) -> None:
        for view in views:
            for _, window in self._windows_of(view):
                window[...] = mark

    def read(self, view: View) -> np.ndarray:
        marks = np.empty((*view.shape, view.dtype.itemsize), bool)
        for piece, window in self._windows_of(view):
            marks[piece.where] = window.reshape(marks[piece.where].shape)
        return marks

    def write(self, view: View, marks: np.ndarray) -> None:
        for piece, window in self._windows_of(view):
            window[...] = marks[piece.where].reshape(window.shape)

    def _windows_of(self, view: View) -> list[tuple[Piece, np.ndarray]]:
        windows = self._windows.get(view)
        if windows is None:
            cells, itemsize = self.arrays[view.region], view.dtype.itemsize
            windows = [(piece, byte_window(cells, piece, itemsize)) for piece in view.pieces]
            self._windows[view] = windows
        return windows
