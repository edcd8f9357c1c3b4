"""Access patterns: which positions of its inputs an operator reads for a box of its result.

Tiles and their halos, partial sums, batching, the terms of a sum and the timed window all derive from these.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from npu_sim.ir.sizes import ceil_div
from npu_sim.ir.tensor import Shape

Box = tuple[range, ...]


class AxisKind(Enum):
    IDENTICAL = auto()
    """Result position p reads input position p, or p // divisor where several results share one input."""
    BROADCAST = auto()
    """The axis has one element, which every result reads."""
    WINDOWED = auto()
    """Each result reads the taps of a sliding kernel."""
    MAPPED = auto()
    """The axis is shifted, reversed or resampled."""
    REDUCED = auto()
    """Each result combines all positions of the axis."""
    WHOLE = auto()
    """A result may read any position of the axis."""


@dataclass(frozen=True)
class AxisDependence:
    """How one axis of an input is read.

    Position p on the result's `axis` reads the positions from (p * step + first) // divisor to
    (p * step + last) // divisor. Without `axis`, it reads all of them.
    """

    kind: AxisKind
    extent: int
    axis: int | None = None
    step: int = 1
    first: int = 0
    last: int = 0
    divisor: int = 1
    taps: range = range(1)
    """Each kernel tap's offset from p * step. A tap reads nothing unless `divisor` divides its position."""
    repeats_edge: bool = False
    """Positions outside the input read its edge, not padding."""

    def span(self, box: Box) -> range:
        return range(self.extent) if self.axis is None else self.under(box[self.axis])

    def under(self, outputs: range) -> range:
        """The input positions that these positions of the result read."""
        low, high = outputs[0] * self.step, outputs[-1] * self.step
        if high < low:
            low, high = high, low
        # The planner spends much time here, and comparisons are quicker than `min` and `max`.
        start, stop = (low + self.first) // self.divisor, (high + self.last) // self.divisor + 1
        if 0 <= start < stop <= self.extent:
            return range(start, stop)
        start = min(max(start, 0), self.extent - self.repeats_edge)
        return range(start, max(min(stop, self.extent), start + self.repeats_edge))

    def widest(self, tile: Shape) -> int:
        """The longest span that a tile of this shape reads, wherever it lies."""
        if self.axis is None:
            return self.extent
        distance = (tile[self.axis] - 1) * abs(self.step) + self.last - self.first
        return max(min(ceil_div(distance, self.divisor) + 1, self.extent), 0)


Axes = tuple[AxisDependence, ...]
AccessPattern = list[Axes]
"""For each input, the dependence of each of its axes."""


def identical(extent: int, axis: int, divisor: int = 1) -> AxisDependence:
    return AxisDependence(AxisKind.IDENTICAL, extent, axis, divisor=divisor)


def reduced(extent: int) -> AxisDependence:
    return AxisDependence(AxisKind.REDUCED, extent)


def whole(extent: int) -> AxisDependence:
    return AxisDependence(AxisKind.WHOLE, extent)


def aligned(shape: Shape, exceptions: dict[int, AxisDependence] | None = None) -> Axes:
    """Each axis follows the same axis of the result, or broadcasts if it has one element."""
    axes = (
        AxisDependence(AxisKind.BROADCAST, 1) if n == 1 else identical(n, at) for at, n in enumerate(shape)
    )
    return tuple((exceptions or {}).get(at, each) for at, each in enumerate(axes))


def shifted(shape: Shape, offsets: Sequence[int]) -> Axes:
    """The input lies at `offsets` within the result."""
    pairs = enumerate(zip(shape, offsets, strict=True))
    return tuple(AxisDependence(AxisKind.MAPPED, n, axis, first=-by, last=-by) for axis, (n, by) in pairs)


def windowed_axes(axes: Axes) -> Axes:
    return tuple(each for each in axes if each.kind is AxisKind.WINDOWED)


def reduced_axes(pattern: AccessPattern) -> dict[int, int]:
    """The reduced axis of each input that has one, by the input's position."""
    return {
        position: axis
        for position, axes in enumerate(pattern)
        for axis, each in enumerate(axes)
        if each.kind is AxisKind.REDUCED
    }


def granules(pattern: AccessPattern, result: Shape) -> Shape:
    """For each axis of the result, the number that a tile's extent must be a multiple of.

    An axis that no input follows cannot be cut, and results that share an input element stay together.
    """
    followed = {
        each.axis: each.divisor if each.kind is AxisKind.IDENTICAL else 1
        for axes in reversed(pattern)
        for each in axes
    }
    return tuple(followed.get(axis, extent) for axis, extent in enumerate(result))


def tile_padding(box: Box, source: Box, axes: Axes) -> tuple[int, ...]:
    """How far the tile `box` reads before and after `source`, on each windowed or shifted axis."""
    edges: list[int] = []
    for span, each in zip(source, axes, strict=True):
        if each.axis is not None and each.kind is not AxisKind.IDENTICAL:
            start = box[each.axis][0] * each.step + each.first
            stop = box[each.axis][-1] * each.step + each.last + 1
            missing = stop - start - len(range(span.start, min(span.stop, stop)))
            before = min(max(span.start - start, 0), missing)
            edges += [before, missing - before]
    return tuple(edges)
