"""Puts a tensor of the source model together from the tiles of a trace.

A command stream holds addresses, not coordinates, and a rolling buffer or a brick layout hides even those.
So tiles are placed by value. The first element that is still missing must be the first element of some tile,
and the few ways in which Vela lays a tile over a tensor are tried there.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from npu_sim.ethosu.departures.departure import ROUNDING_LSB
from npu_sim.ethosu.departures.trace import TracedTile
from npu_sim.ir import Shape

DISTINCTIVE_SIZE = 16
"""Fewer values than this may match by chance."""
# A cascade leaves out the last rows of a layer if the next layer's stride never reaches them.
_COMPUTED_SHARE = 0.75

Strides = tuple[int, ...]


class _TileLayout(Enum):
    """How a tile may lie in a tensor."""

    BOX = auto()
    """Some rows, columns and channels."""
    PIXELS = auto()
    """Some channels of consecutive positions, where Vela has reshaped the height and width."""
    RUN = auto()
    """Consecutive elements, where it has reshaped all axes."""
    STORED = auto()
    """With the strides that it has in memory, which may transpose or interleave it."""


# The values of a wrong tile cannot tell its layout, so each of these is tried.
_LAYOUT_ORDERS = (tuple(_TileLayout), tuple(reversed(_TileLayout)))


@dataclass(frozen=True)
class AssembledTensor:
    values: np.ndarray
    """Flat. Elements that the stream never computes are the expected ones."""
    tiles: tuple[TracedTile, ...]


class _Piece(NamedTuple):
    tile: TracedTile
    values: np.ndarray


class _Placed(NamedTuple):
    piece: _Piece
    strides: Strides
    differing: int


class Matcher:
    def __init__(self, tiles: Sequence[TracedTile]) -> None:
        self._pieces = [piece for piece in _pieces(tiles) if piece.values.size]
        self._firsts = np.array([piece.values[0, 0, 0] for piece in self._pieces], np.int64)
        self._series: dict[Hashable, list[_Piece]] = {}
        for piece in self._pieces:
            self._series.setdefault(piece.tile.series, []).append(piece)
        self._claimed_stage: dict[int, int] = {}

    def claim(self, assembly: AssembledTensor) -> None:
        """Reserve these tiles, and their operations' earlier stages, so that no later tensor matches them."""
        for tile in filter(self._is_free, assembly.tiles):
            self._claimed_stage[tile.time] = tile.stage

    def find(self, expected: np.ndarray, is_moved: bool) -> AssembledTensor | None:
        """The stream's version of a tensor, if it has one within the rounding error.

        A tensor whose values are only moved equals any tiles exactly. One that is computed needs results
        of its own.
        """
        canvas = self._fill(expected, is_moved, 0)
        if not (canvas.is_full or is_moved):
            canvas = self._fill(expected, is_moved, ROUNDING_LSB)
        is_found = canvas.is_full or (not is_moved and self._skips_the_rest(canvas))
        return canvas.assembly() if is_found else None

    def candidates(self, expected: np.ndarray, since: int) -> Iterator[AssembledTensor]:
        """Guesses at a wrong tensor: the tiles that match, with the gaps filled from one layer's tiles.

        Results come first, then what operations read, each in the order of the stream from time `since`.
        """
        series = [
            [
                piece
                for piece in pieces
                if piece.tile.time >= since
                and (self._is_free(piece.tile) or not piece.tile.is_result)
                and _same_width(piece.values, expected)
            ]
            for pieces in self._series.values()
        ]
        for pieces in sorted(filter(None, series), key=lambda p: (not p[0].tile.is_result, p[0].tile.time)):
            seen: list[np.ndarray] = []
            for layouts in _LAYOUT_ORDERS:
                assembly = self._fill_gaps(_Canvas(expected, layouts), pieces)
                if assembly and not any(np.array_equal(assembly.values, other) for other in seen):
                    seen.append(assembly.values)
                    yield assembly

    def _fill_gaps(self, canvas: "_Canvas", series: list[_Piece]) -> AssembledTensor | None:
        while not canvas.is_full:
            near = self._near(canvas, ROUNDING_LSB) if series[0].tile.is_result else []
            others = [p for p in near if self._is_free(p.tile) and p.values.size >= DISTINCTIVE_SIZE]
            if not (placed := canvas.best(series + others, ROUNDING_LSB) or canvas.next_of(series)):
                break
            canvas.place(placed.piece, placed.strides)
        return canvas.assembly() if canvas.filled_share >= _COMPUTED_SHARE and canvas.has_changed else None

    def _near(self, canvas: "_Canvas", tolerance: int) -> list[_Piece]:
        indices = np.flatnonzero(np.abs(self._firsts - canvas.next_value) <= tolerance)
        return [self._pieces[index] for index in indices.tolist()]

    def _fill(self, expected: np.ndarray, is_moved: bool, tolerance: int) -> "_Canvas":
        canvas = _Canvas(expected)
        while not canvas.is_full:
            pieces = self._near(canvas, tolerance)
            usable = pieces if is_moved else [piece for piece in pieces if self._is_free(piece.tile)]
            if not (placed := canvas.best(usable, tolerance)):
                break
            canvas.place(placed.piece, placed.strides)
        return canvas

    def _is_free(self, tile: TracedTile) -> bool:
        return tile.is_result and tile.stage < self._claimed_stage.get(tile.time, math.inf)

    def _skips_the_rest(self, canvas: "_Canvas") -> bool:
        if canvas.filled_share < _COMPUTED_SHARE:
            return False
        siblings = self._series[next(reversed(canvas.tiles)).series]
        return canvas.next_of([piece for piece in siblings if self._is_free(piece.tile)]) is None


class _Canvas:
    """A tensor that is being filled in, from its first element on."""

    def __init__(self, expected: np.ndarray, layouts: Sequence[_TileLayout] = _LAYOUT_ORDERS[0]) -> None:
        self._layouts = layouts
        self._shape, self._expected = expected.shape, expected.astype(np.int64).ravel()
        self._values, self._missing = self._expected.copy(), np.ones(expected.size, bool)
        self._next = 0
        self.tiles: dict[TracedTile, None] = {}

    @property
    def is_full(self) -> bool:
        return self._next == len(self._expected)

    @property
    def has_changed(self) -> bool:
        return not np.array_equal(self._values, self._expected)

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

    def assembly(self) -> AssembledTensor:
        return AssembledTensor(self._values, tuple(self.tiles))

    def _fits(self, piece: _Piece) -> Iterator[Strides]:
        if piece.tile not in self.tiles:
            for strides in dict.fromkeys(_strides(layout, piece, self._shape) for layout in self._layouts):
                if strides and self._next + _reach(piece.values.shape, strides) < len(self._expected):
                    yield strides

    def _differing(self, values: np.ndarray, strides: Strides, tolerance: int) -> int | None:
        last = self._expected[self._next + _reach(values.shape, strides)]
        if abs(int(last) - int(values[-1, -1, -1])) > tolerance:
            return None
        errors = np.abs(self._window(self._expected, values.shape, strides) - values)
        return int(np.count_nonzero(errors)) if errors.max() <= tolerance else None

    def _window(self, flat: np.ndarray, shape: Shape, strides: Strides) -> np.ndarray:
        return as_strided(flat[self._next :], shape, [stride * flat.itemsize for stride in strides])


def _pieces(tiles: Sequence[TracedTile]) -> Iterator[_Piece]:
    """The tiles without overlap: drops a stripe that a depth slice reads again, and each stripe's halo."""
    last_read: dict[Hashable, np.ndarray] = {}
    for tile in tiles:
        before = None if tile.is_result else last_read.get(tile.series)
        last_read[tile.series] = values = tile.values
        if before is None:
            yield _Piece(tile, values)
        elif not np.array_equal(before, values):
            work = tile.command.work
            halo = (work.kernel[0] - 1) * work.dilation[0] + 1 - work.stride[0]
            overlaps = halo > 0 and np.array_equal(before[-halo:], values[:halo])
            yield _Piece(tile, values[halo:] if overlaps else values)


def _strides(layout: _TileLayout, piece: _Piece, shape: Shape) -> Strides | None:
    """In elements of a tensor of this shape, or None if the piece cannot lie in it that way."""
    _, width, depth = piece.values.shape
    *_, columns, channels = (1, 1, *shape)
    view = piece.tile.view
    match layout:
        case _TileLayout.BOX if width <= columns and depth <= channels:
            return columns * channels, channels, 1
        case _TileLayout.PIXELS if depth <= channels:
            return width * channels, channels, 1
        case _TileLayout.RUN:
            return width * depth, depth, 1
        case _TileLayout.STORED if view.brick_stride is None and min(view.strides) >= 0:
            return tuple(stride // view.dtype.itemsize for stride in view.strides[1:])
    return None


def _reach(shape: Shape, strides: Strides) -> int:
    return sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def _same_width(first: np.ndarray, second: np.ndarray) -> bool:
    """Sums are held in int64 here, whatever their width in the model is."""
    return min(first.itemsize, 4) == min(second.itemsize, 4)
