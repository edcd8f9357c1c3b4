"""Puts a tensor of the source model together from the tiles of a trace.

A command stream holds addresses, not coordinates, and a rolling buffer or a brick layout hides even those.
So tiles are placed by value. The first element that is still missing must be the first element of some tile,
and the few ways in which Vela lays a tile over a tensor are tried there.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from npu_sim.ethosu.departures.departure import ROUNDING_LSB
from npu_sim.ethosu.departures.trace import Tile
from npu_sim.ir import Shape

Strides = tuple[int, ...]


@dataclass(frozen=True)
class Assembly:
    values: np.ndarray
    """Flat. Elements that the stream never computes are the expected ones."""
    tiles: tuple[Tile, ...]


class _Piece(NamedTuple):
    tile: Tile
    values: np.ndarray


class _Placed(NamedTuple):
    piece: _Piece
    strides: Strides
    differing: int


class Matcher:
    def __init__(self, tiles: Sequence[Tile]) -> None:
        self._pieces = [piece for tile in tiles for piece in _pieces(tile) if piece.values.size]
        self._firsts = np.array([piece.values[0, 0, 0] for piece in self._pieces], np.int64)
        self._series: dict[Hashable, list[_Piece]] = {}
        for piece in self._pieces:
            self._series.setdefault(piece.tile.series, []).append(piece)
        self._claimed: set[Tile] = set()

    def claim(self, assembly: Assembly) -> None:
        """These results belong to one tensor, so no other is computed by them."""
        self._claimed.update(tile for tile in assembly.tiles if tile.is_result)

    def find(self, expected: np.ndarray, is_moved: bool) -> Assembly | None:
        """The stream's version of a tensor, if it has one within the rounding error.

        A tensor whose values are only moved equals any tiles exactly. One that is computed needs results
        of its own.
        """
        canvas = _Canvas(expected)
        while not canvas.is_full:
            near = np.flatnonzero(np.abs(self._firsts - canvas.next_value) <= ROUNDING_LSB)
            pieces = [self._pieces[index] for index in near.tolist()]
            usable = pieces if is_moved else [piece for piece in pieces if self._is_free(piece.tile)]
            if not (placed := canvas.best(usable, 0 if is_moved else ROUNDING_LSB)):
                return canvas.assembly() if not is_moved and self._skips_the_rest(canvas) else None
            canvas.place(placed.piece, placed.strides)
        return canvas.assembly()

    def candidates(self, expected: np.ndarray, is_moved: bool) -> Iterator[Assembly]:
        """What a wrong tensor may be: each series of tiles that fills it, in the order of the stream."""
        for pieces in self._series.values():
            left = [
                piece
                for piece in pieces
                if (self._is_free(piece.tile) if piece.tile.is_result else is_moved)
                and _same_width(piece.values, expected)
            ]
            canvas = _Canvas(expected)
            while not canvas.is_full and (placed := canvas.best(left, ROUNDING_LSB) or canvas.next_of(left)):
                canvas.place(placed.piece, placed.strides)
            if canvas.is_full:
                yield canvas.assembly()

    def _is_free(self, tile: Tile) -> bool:
        return tile.is_result and tile not in self._claimed

    def _skips_the_rest(self, canvas: "_Canvas") -> bool:
        """A cascade leaves out the last rows of a layer if the next layer's stride never reaches them."""
        if canvas.filled_share < 0.5:
            return False
        siblings = self._series[next(reversed(canvas.tiles)).series]
        return canvas.next_of([piece for piece in siblings if self._is_free(piece.tile)]) is None


class _Canvas:
    """A tensor that is being filled in, from its first element on."""

    def __init__(self, expected: np.ndarray) -> None:
        self._shape, self._expected = expected.shape, expected.astype(np.int64).ravel()
        self._values, self._missing = self._expected.copy(), np.ones(expected.size, bool)
        self._next = 0
        self.tiles: dict[Tile, None] = {}

    @property
    def is_full(self) -> bool:
        return self._next == len(self._expected)

    @property
    def next_value(self) -> int:
        return int(self._expected[self._next])

    @property
    def filled_share(self) -> float:
        return self._next / len(self._expected)

    def best(self, pieces: Sequence[_Piece], tolerance: int) -> _Placed | None:
        """The largest piece that matches at the first missing element; of those, the closest."""
        best = None
        for piece in sorted(pieces, key=lambda piece: -piece.values.size):
            if best and (piece.values.size < best.piece.values.size or not best.differing):
                break
            for strides in self._fits(piece):
                differing = self._differing(piece.values, strides, tolerance)
                if differing is not None and (best is None or differing < best.differing):
                    best = _Placed(piece, strides, differing)
        return best

    def next_of(self, pieces: Sequence[_Piece]) -> _Placed | None:
        """The first piece that has room at the first missing element, whatever its values are."""
        for piece in pieces:
            for strides in self._fits(piece):
                if self._window(self._missing, piece.values.shape, strides).all():
                    return _Placed(piece, strides, 0)
        return None

    def place(self, piece: _Piece, strides: Strides) -> None:
        self._window(self._values, piece.values.shape, strides)[...] = piece.values
        self._window(self._missing, piece.values.shape, strides)[...] = False
        self.tiles[piece.tile] = None
        rest = self._missing[self._next :]
        self._next += int(rest.argmax()) if rest.any() else len(rest)

    def assembly(self) -> Assembly:
        return Assembly(self._values, tuple(self.tiles))

    def _fits(self, piece: _Piece) -> Iterator[Strides]:
        if piece.tile not in self.tiles:
            for strides in dict.fromkeys(_layouts(piece, self._shape)):
                if self._next + _reach(piece.values.shape, strides) < len(self._expected):
                    yield strides

    def _differing(self, values: np.ndarray, strides: Strides, tolerance: int) -> int | None:
        last = self._expected[self._next + _reach(values.shape, strides)]
        if abs(int(last) - int(values[-1, -1, -1])) > tolerance:
            return None
        errors = np.abs(self._window(self._expected, values.shape, strides) - values)
        return int(np.count_nonzero(errors)) if errors.max() <= tolerance else None

    def _window(self, flat: np.ndarray, shape: Shape, strides: Strides) -> np.ndarray:
        return as_strided(flat[self._next :], shape, [stride * flat.itemsize for stride in strides])


def _pieces(tile: Tile) -> Iterator[_Piece]:
    """A stripe that is read starts with rows that the stripe before it has covered already."""
    yield _Piece(tile, tile.values)
    work = tile.command.work
    halo = (work.kernel[0] - 1) * work.dilation[0] + 1 - work.stride[0]
    if not tile.is_result and halo > 0:
        yield _Piece(tile, tile.values[halo:])


def _layouts(piece: _Piece, shape: Shape) -> Iterator[Strides]:
    """A tile's strides in the tensor: as a box, as whole pixels, as a run, and as it lies in memory."""
    _, width, depth = piece.values.shape
    *_, columns, channels = (1, 1, *shape)
    if depth <= channels:
        if width <= columns:
            yield columns * channels, channels, 1
        yield width * channels, channels, 1
    yield width * depth, depth, 1
    view = piece.tile.view
    if view.brick_stride is None and min(view.strides) >= 0:
        yield tuple(stride // view.dtype.itemsize for stride in view.strides[1:])


def _reach(shape: Shape, strides: Strides) -> int:
    return sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def _same_width(first: np.ndarray, second: np.ndarray) -> bool:
    """Sums are held in int64 here, whatever their width in the model is."""
    return min(first.itemsize, 4) == min(second.itemsize, 4)
