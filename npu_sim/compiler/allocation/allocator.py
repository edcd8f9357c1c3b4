"""A first-fit allocator: buffers whose live ranges overlap get disjoint addresses."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import add
from typing import NamedTuple

import numpy as np

_ATTEMPTS = 200
_Conflicts = Callable[[int], list[int]]
"""Lists the buffers that are live at the same time as a given one."""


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
    sizes, goal = [live.size for live in ranges], peak_usage(ranges)[0]
    starts, stops = np.array([(live.lifetime.start, live.lifetime.stop) for live in ranges]).reshape(-1, 2).T

    def conflicts(index: int) -> list[int]:
        return (np.maximum(starts, starts[index]) < np.minimum(stops, stops[index])).nonzero()[0].tolist()

    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    addresses = _first_fit(sizes, conflicts, order, [0] * len(sizes), stale=set(order))
    top, rng = max(map(add, addresses, sizes), default=0), random.Random(0)
    for _ in range(_ATTEMPTS if search else 0):
        if top <= goal:
            break
        # Pick a buffer that ends too high, and move two of its neighbours in time earlier in the order.
        high = rng.choice([i for i in order if addresses[i] + sizes[i] > goal])
        is_near = (starts <= stops[high]) & (starts[high] <= stops)
        trial, stale = list(order), set[int]()
        for index in rng.choices([i for i in order if is_near[i]], k=2):
            position = trial.index(index)
            trial.insert(rng.randint(0, position), trial.pop(position))
            stale.update([index], conflicts(index))
        placed = _first_fit(sizes, conflicts, trial, list(addresses), stale)
        if (trial_top := max(map(add, placed, sizes))) <= top:
            order, addresses, top = trial, placed, trial_top
    return addresses


def _first_fit(
    sizes: list[int], conflicts: _Conflicts, order: list[int], addresses: list[int], stale: set[int]
) -> list[int]:
    """Update `addresses` for `order`. Only a `stale` buffer can move, which makes its conflicts stale too."""
    spans: dict[int, tuple[int, int]] = {}
    for index in order:
        if index in stale:
            address, others = 0, conflicts(index)
            for start, stop in sorted(filter(None, map(spans.get, others))):
                if address + sizes[index] <= start:
                    break
                address = max(address, stop)
            if address != addresses[index]:
                addresses[index] = address
                stale.update(others)
        spans[index] = addresses[index], addresses[index] + sizes[index]
    return addresses
