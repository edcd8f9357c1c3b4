"""A first-fit allocator: buffers whose live ranges overlap get disjoint addresses."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_ATTEMPTS = 200
_Conflicts = Callable[[int], list[int]]


class LiveRange(NamedTuple):
    size: int
    lifetime: range


def peak_usage(ranges: Sequence[LiveRange]) -> tuple[int, int]:
    """The peak of live bytes, which is a lower bound for any allocation, and the moment of that peak."""
    alive: defaultdict[int, int] = defaultdict(int)
    for live in ranges:
        for moment in live.lifetime:
            alive[moment] += live.size
    return max(((size, moment) for moment, size in alive.items()), default=(0, 0))


def allocate(ranges: Sequence[LiveRange], search: bool) -> list[int]:
    """An address for each live range.

    Each goes at the lowest free address, largest first. With `search`, hill climbing then perturbs that order
    until the allocation needs no more than the peak usage, or the attempts run out.
    """
    goal, conflicts = peak_usage(ranges)[0], _conflict_finder(ranges)
    order = sorted(range(len(ranges)), key=lambda index: -ranges[index].size)
    addresses = _first_fit(ranges, conflicts, order, [0] * len(ranges), stale=set(order))
    top, rng = high_water_mark(ranges, addresses), random.Random(0)
    for _ in range(_ATTEMPTS if search else 0):
        if top <= goal:
            break
        # Pick a buffer that ends too high, and move two of its neighbours in time earlier in the order.
        high = ranges[rng.choice([i for i in order if addresses[i] + ranges[i].size > goal])].lifetime
        near = [
            i
            for i in order
            if ranges[i].lifetime.start <= high.stop and high.start <= ranges[i].lifetime.stop
        ]
        trial, stale = list(order), set[int]()
        for index in rng.choices(near, k=2):
            position = trial.index(index)
            trial.insert(rng.randint(0, position), trial.pop(position))
            stale.update([index], conflicts(index))
        placed = _first_fit(ranges, conflicts, trial, list(addresses), stale)
        if (trial_top := high_water_mark(ranges, placed)) <= top:
            order, addresses, top = trial, placed, trial_top
    return addresses


def high_water_mark(ranges: Sequence[LiveRange], addresses: Sequence[int]) -> int:
    return max((address + live.size for live, address in zip(ranges, addresses, strict=True)), default=0)


def _conflict_finder(ranges: Sequence[LiveRange]) -> _Conflicts:
    """A function that lists the live ranges that overlap a given one in time."""
    starts, stops = np.array([(live.lifetime.start, live.lifetime.stop) for live in ranges]).reshape(-1, 2).T
    return lambda i: np.flatnonzero(np.maximum(starts, starts[i]) < np.minimum(stops, stops[i])).tolist()


def _first_fit(
    ranges: Sequence[LiveRange],
    conflicts: _Conflicts,
    order: list[int],
    addresses: list[int],
    stale: set[int],
) -> list[int]:
    """Update `addresses` for `order`. Only a `stale` buffer can move, which makes its conflicts stale too."""
    spans: dict[int, tuple[int, int]] = {}
    for index in order:
        size = ranges[index].size
        if index in stale:
            address, others = 0, conflicts(index)
            for start, stop in sorted(filter(None, map(spans.get, others))):
                if address + size <= start:
                    break
                address = max(address, stop)
            if address != addresses[index]:
                addresses[index] = address
                stale.update(others)
        spans[index] = addresses[index], addresses[index] + size
    return addresses
