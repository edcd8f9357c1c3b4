"""A first-fit allocator: buffers whose live ranges overlap get disjoint addresses."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from operator import add
from typing import NamedTuple

_PATIENCE = 200
"""Hill climbing ends after this many attempts in a row that gain nothing."""
_MANY_CONFLICTS = 4096
"""Beyond this many in all, each attempt takes long, so there are fewer in proportion."""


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

    Each goes at the lowest free address, largest first. With `search`, other orders are then tried, and hill
    climbing perturbs the best, until the allocation needs no more than the peak usage or stops improving.
    """
    sizes, lifetimes = [live.size for live in ranges], [live.lifetime for live in ranges]
    first_fit, everything = partial(_first_fit, sizes, conflicts := _conflicts(lifetimes)), range(len(sizes))
    order = sorted(everything, key=lambda index: -sizes[index])
    addresses = first_fit(order, [0] * len(sizes), set(order), math.inf) or []
    if not search:
        return addresses
    top, goal = max(map(add, addresses, sizes), default=0), peak_usage(ranges)[0]

    def attempt(trial: list[int], stale: set[int], limit: int) -> bool:
        """Adopt an order unless it needs more than `limit`. Returns True if it needs less than before."""
        nonlocal order, addresses, top
        before = top
        if placed := first_fit(trial, list(addresses), stale, limit):
            order, addresses, top = trial, placed, max(map(add, placed, sizes))
        return top < before

    for rank in (lambda i: -len(lifetimes[i]) * sizes[i], lambda i: -len(lifetimes[i])):
        if top > goal:
            attempt(sorted(order, key=rank), set(order), top - 1)
    rng, failures = random.Random(0), 0
    patience = _PATIENCE * _MANY_CONFLICTS / max(sum(map(len, conflicts)), _MANY_CONFLICTS)
    while top > goal and failures < patience:
        # Pick a buffer that ends too high, and move two of its neighbours in time earlier in the order.
        high = lifetimes[rng.choice([i for i in order if addresses[i] + sizes[i] > goal])]
        near = [i for i in order if lifetimes[i].start <= high.stop and high.start <= lifetimes[i].stop]
        trial, stale = list(order), set[int]()
        for index in rng.choices(near, k=2):
            position = trial.index(index)
            trial.insert(rng.randint(0, position), trial.pop(position))
            stale.update([index], conflicts[index])
        failures = 0 if attempt(trial, stale, top) else failures + 1
    return addresses


def _conflicts(lifetimes: list[range]) -> list[list[int]]:
    """For each buffer, the others that are live at the same time."""
    conflicts: list[list[int]] = [[] for _ in lifetimes]
    alive: list[int] = []
    for index in sorted(
        filter(lifetimes.__getitem__, range(len(lifetimes))), key=lambda i: lifetimes[i].start
    ):
        alive = [other for other in alive if lifetimes[other].stop > lifetimes[index].start]
        conflicts[index] += alive
        for other in alive:
            conflicts[other].append(index)
        alive.append(index)
    return conflicts


def _first_fit(
    sizes: list[int],
    conflicts: list[list[int]],
    order: list[int],
    addresses: list[int],
    stale: set[int],
    limit: float,
) -> list[int] | None:
    """Update `addresses` for `order`, or give None once a buffer ends above `limit`.

    Only a `stale` buffer can move, which makes its conflicts stale too.
    """
    spans: dict[int, tuple[int, int]] = {}
    for index in order:
        size = sizes[index]
        if index in stale:
            address = 0
            for start, stop in sorted(filter(None, map(spans.get, conflicts[index]))):
                if address + size <= start:
                    break
                if stop > address:
                    address = stop
            if address + size > limit:
                return None
            if address != addresses[index]:
                addresses[index] = address
                stale.update(conflicts[index])
        spans[index] = addresses[index], addresses[index] + size
    return addresses
