"""Gives addresses to blocks of known lifetime, so that those alive together never overlap."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_ATTEMPTS = 200


class Block(NamedTuple):
    size: int
    lifetime: range


def busiest_moment(blocks: Sequence[Block]) -> tuple[int, int]:
    """The most bytes alive at once, which no allocation can beat, and when."""
    alive: defaultdict[int, int] = defaultdict(int)
    for block in blocks:
        for moment in block.lifetime:
            alive[moment] += block.size
    return max(((size, moment) for moment, size in alive.items()), default=(0, 0))


def allocate(blocks: Sequence[Block], search: bool) -> list[int]:
    """An address for each block.

    Each goes at the lowest free address, largest first. With `search`, while that needs more than the
    busiest moment does, blocks that end up too high are moved earlier in the order.
    """
    goal = busiest_moment(blocks)[0]
    order = sorted(range(len(blocks)), key=lambda index: -blocks[index].size)
    addresses = _first_fit(blocks, order)
    top, shuffler = _top(blocks, addresses), random.Random(0)
    for _ in range(_ATTEMPTS if search else 0):
        if top <= goal:
            break
        trial = _promoted(blocks, order, addresses, goal, shuffler)
        placed = _first_fit(blocks, trial)
        if _top(blocks, placed) <= top:
            order, addresses, top = trial, placed, _top(blocks, placed)
    return addresses


def _promoted(
    blocks: Sequence[Block], order: list[int], addresses: list[int], goal: int, shuffler: random.Random
) -> list[int]:
    """The order with a block that lies too high, or one of its neighbours in time, placed sooner."""
    lifetime = blocks[shuffler.choice([i for i in order if addresses[i] + blocks[i].size > goal])].lifetime
    near = range(lifetime.start - 1, lifetime.stop + 1)
    neighbours = [
        i for i in order if blocks[i].lifetime.start < near.stop and near.start < blocks[i].lifetime.stop
    ]
    trial = list(order)
    for index in shuffler.choices(neighbours, k=2):
        position = trial.index(index)
        trial.insert(shuffler.randint(0, position), trial.pop(position))
    return trial


def _first_fit(blocks: Sequence[Block], order: Sequence[int]) -> list[int]:
    addresses = [0] * len(blocks)
    taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for index in order:
        size, lifetime = blocks[index]
        address = 0
        for start, stop in sorted({span for moment in lifetime for span in taken[moment]}):
            if address + size <= start:
                break
            address = max(address, stop)
        addresses[index] = address
        for moment in lifetime:
            taken[moment].append((address, address + size))
    return addresses


def _top(blocks: Sequence[Block], addresses: Sequence[int]) -> int:
    return max((address + block.size for block, address in zip(blocks, addresses, strict=True)), default=0)
