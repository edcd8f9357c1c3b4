"""Shortens a long table of layers: a block that repeats is shown once, and each repeat as one row."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

LONG_TABLE = 80
"""A table of up to this many rows is shown whole."""
_SHORTEST_BLOCK, _LONGEST_BLOCK = 4, 500
_FEWEST_FOLDED = 16

Item = TypeVar("Item")
Row = Sequence[object]


class _Run(NamedTuple):
    start: int
    period: int
    copies: int

    @property
    def folded(self) -> int:
        return (self.copies - 1) * self.period


@dataclass(frozen=True)
class Stretch(Generic[Item]):
    """Consecutive rows of a table."""

    items: Sequence[Item]
    like: Sequence[Item] = ()
    """The block that they repeat, if they are folded."""


def stretches(items: Sequence[Item], likeness: Callable[[Item], Hashable]) -> list[Stretch[Item]]:
    """Every item once, in order. Blocks of a long table repeat if their items have the same `likeness`."""
    numbers: dict[Hashable, int] = {}
    keys = np.array([numbers.setdefault(likeness(item), len(numbers)) for item in items])
    found, done = list[Stretch[Item]](), 0
    for start, period, count in _runs(keys, 0) if len(items) > LONG_TABLE else ():
        found.append(Stretch(items[done : start + period]))
        done, first = start + period * count, items[start : start + period]
        found += [Stretch(items[at : at + period], first) for at in range(start + period, done, period)]
    return [*found, Stretch(items[done:])]


def folded(
    items: Sequence[Item],
    row: Callable[[Item], Row],
    likeness: Callable[[Item], Hashable],
    summary: Callable[[Sequence[Item]], Row],
) -> tuple[list[Row], list[str]]:
    """The rows, and a note if any were folded. A row starts with the layer's index, name and kind.

    `summary` gives the other cells of a repeat's row.
    """

    def span(block: Sequence[Item]) -> str:
        return f"{row(block[0])[0]}-{row(block[-1])[0]}"

    rows = list[Row]()
    for each in stretches(items, likeness):
        if each.like:
            size = f"{len(each.items)} layers"
            rows.append((span(each.items), f"like {span(each.like)}", size, *summary(each.items)))
        else:
            rows += map(row, each.items)
    return rows, ["Repeated blocks are folded; --json lists every layer."] if len(rows) < len(items) else []


def _runs(keys: np.ndarray, offset: int) -> Iterator[_Run]:
    """The run that folds most rows, and then those on either side of it, in order."""
    periods = range(_SHORTEST_BLOCK, min(len(keys) // 2, _LONGEST_BLOCK) + 1)
    best = max((_longest_run(keys, period) for period in periods), key=lambda run: run.folded, default=None)
    if best and best.folded >= _FEWEST_FOLDED:
        end = best.start + best.period * best.copies
        yield from _runs(keys[: best.start], offset)
        yield best._replace(start=offset + best.start)
        yield from _runs(keys[end:], offset + end)


def _longest_run(keys: np.ndarray, period: int) -> _Run:
    breaks = np.flatnonzero(np.r_[True, keys[period:] != keys[:-period], True])
    longest = int(np.diff(breaks).argmax())
    matches = int(breaks[longest + 1] - breaks[longest]) - 1
    return _Run(int(breaks[longest]), period, matches // period + 1)
