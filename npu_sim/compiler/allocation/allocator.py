"""Gives addresses to blocks of known lifetime, so that those alive together never overlap."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_ATTEMPTS = 200


class LiveRange(NamedTuple):
    size: int
    lifetime: range


def peak_usage(ranges: Sequence[LiveRange]) -> tuple[int, int]:
    """The most bytes alive at once, which no allocation can beat, and when."""
    alive: defaultdict[int, int] = defaultdict(int)
    for live in ranges:
        for moment in live.lifetime:
            alive[moment] += live.size
    return max(((size, moment) for moment, size in alive.items()), default=(0, 0))


def allocate(ranges: Sequence[LiveRange], search: bool) -> list[int]:
    """An address for each block.

    Each goes at the lowest free address, largest first. With `search`, while that needs more than the
    busiest moment does, blocks that end up too high are moved earlier in the order.
    """
    goal = peak_usage(ranges)[0]
    order = sorted(range(len(ranges)), key=lambda index: -ranges[index].size)
    addresses = _first_fit(ranges, order)
    top, shuffler = _high_water_mark(ranges, addresses), random.Random(0)
    for _ in range(_ATTEMPTS if search else 0):
        if top <= goal:
            break
        trial = _promoted(ranges, order, addresses, goal, shuffler)
        placed = _first_fit(ranges, trial)
        if _high_water_mark(ranges, placed) <= top:
            order, addresses, top = trial, placed, _high_water_mark(ranges, placed)
    return addresses


def _promoted(
    ranges: Sequence[LiveRange], order: list[int], addresses: list[int], goal: int, shuffler: random.Random
) -> list[int]:
    """The order with a block that lies too high, or one of its neighbours in time, placed sooner."""
    lifetime = ranges[shuffler.choice([i for i in order if addresses[i] + ranges[i].size > goal])].lifetime
    near = range(lifetime.start - 1, lifetime.stop + 1)
    neighbours = [
        i for i in order if ranges[i].lifetime.start < near.stop and near.start < ranges[i].lifetime.stop
    ]
    trial = list(order)
    for index in shuffler.choices(neighbours, k=2):
        position = trial.index(index)
        trial.insert(shuffler.randint(0, position), trial.pop(position))
    return trial


def _first_fit(ranges: Sequence[LiveRange], order: Sequence[int]) -> list[int]:
    addresses = [0] * len(ranges)
    taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for index in order:
        size, lifetime = ranges[index]
        address = 0
        for start, stop in sorted({span for moment in lifetime for span in taken[moment]}):
            if address + size <= start:
                break
            address = max(address, stop)
        addresses[index] = address
        for moment in lifetime:
            taken[moment].append((address, address + size))
    return addresses


def _high_water_mark(ranges: Sequence[LiveRange], addresses: Sequence[int]) -> int:
    return max((address + live.size for live, address in zip(ranges, addresses, strict=True)), default=0)
