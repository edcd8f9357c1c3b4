"""Shortens a long table of layers: a block that repeats is shown once, and each repeat as one row."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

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


def folded(
    items: Sequence[Item],
    row: Callable[[Item], Row],
    likeness: Callable[[Item], Hashable],
    summary: Callable[[Sequence[Item]], Row],
) -> tuple[list[Row], list[str]]:
    """The rows, and a note if any were folded. A row starts with the layer's index, name and kind.

    Blocks repeat if their items have the same `likeness`. `summary` gives the other cells of a repeat's row.
    """
    numbers: dict[Hashable, int] = {}
    keys = np.array([numbers.setdefault(likeness(item), len(numbers)) for item in items])
    whole, rows, done = [row(item) for item in items], list[Row](), 0
    for start, period, count in _runs(keys, 0) if len(items) > LONG_TABLE else ():
        rows += whole[done : start + period]
        done, first = start + period * count, _span(whole[start : start + period])
        for at in range(start + period, done, period):
            block = slice(at, at + period)
            rows.append((_span(whole[block]), f"like {first}", f"{period} layers", *summary(items[block])))
    return rows + whole[done:], ["Repeated blocks are folded; --json lists every layer."] if done else []


def _span(rows: Sequence[Row]) -> str:
    return f"{rows[0][0]}-{rows[-1][0]}"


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
