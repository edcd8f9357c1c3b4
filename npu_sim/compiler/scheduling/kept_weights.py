"""Chooses the weights that stay on chip from one inference to the next.

The weights that do least work for each byte are kept first, since fetching them is hardest to hide. The
amounts that are tried depend on no memory's size, so a larger memory has every choice that a smaller one has.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from npu_sim.compiler.hierarchy import Hierarchy, Usage, fits
from npu_sim.compiler.tasks import NpuTask, Workload
from npu_sim.ir.sizes import round_up
from npu_sim.machine.memory import Memory
from npu_sim.target.memory import Role

_OCTAVES = 8
"""Amounts go down to this many halvings of all the weights."""


class Kept(NamedTuple):
    """The weights of a task's first `channels` output channels lie in `memory`."""

    memory: Memory
    channels: int


class KeptWeights(NamedTuple):
    by_task: Mapping[NpuTask, Kept]
    usage: Usage


def choices_to_keep(workload: Workload, hierarchy: Hierarchy, room: Usage) -> Iterator[KeptWeights]:
    """Each different choice that fits `room`, from the most weights kept down to none."""
    tasks = [task for task in workload.tasks if isinstance(task, NpuTask) and task.weights]
    tasks.sort(key=lambda task: math.prod(task.operations[0].result.shape[:-1]))
    total = sum(task.weights.size(range(task.weights.channels)) for task in tasks if task.weights)
    amounts = [int(total * 2 ** (-step / 2)) for step in range(2 * _OCTAVES + 1)] + [0]
    seen = []
    for shares in itertools.product(amounts, repeat=len(hierarchy.keepers)):
        kept = _filled(tasks, dict(zip(hierarchy.keepers, shares, strict=True)), hierarchy)
        if kept not in seen and fits(kept.usage, room):
            seen.append(kept)
            yield kept


def relaxed(choices: Sequence[KeptWeights], hierarchy: Hierarchy) -> KeptWeights:
    """Every weight that any choice keeps, as near as any has it, and taking no room. No choice is faster."""
    nearest_last = sorted(
        (each for choice in choices for each in choice.by_task.items()),
        key=lambda each: -hierarchy.keepers.index(each[1].memory),
    )
    by_task = {task: Kept(kept.memory, task.weights.channels) for task, kept in nearest_last if task.weights}
    return KeptWeights(by_task, hierarchy.nothing)


def _filled(tasks: list[NpuTask], shares: Mapping[Memory, int], hierarchy: Hierarchy) -> KeptWeights:
    """Fill each memory's share in turn. Of weights that do not fit whole, the first channels may be kept."""
    by_task: dict[NpuTask, Kept] = {}
    taken = dict.fromkeys(hierarchy.on_chip, 0)
    for (memory, share), task in itertools.product(shares.items(), tasks):
        weights = task.weights
        assert weights is not None
        if memory is hierarchy.array_buffer:
            is_usable, is_in_place = hierarchy.loads_itself(task), False
        else:
            routes = hierarchy.options(memory, task.engine, Role.WEIGHTS)
            is_usable, is_in_place = bool(routes), (memory,) in routes and not hierarchy.loads_itself(task)
        counts = [
            weights.channels,
            *(reversed(range(0, weights.channels, weights.group)) if is_in_place else ()),
        ]
        channels = next((n for n in counts if n and taken[memory] + weights.size(range(n)) <= share), 0)
        if is_usable and channels and task not in by_task:
            by_task[task] = Kept(memory, channels)
            taken[memory] += weights.size(range(channels))
    return KeptWeights(
        by_task, tuple(round_up(n, hierarchy.bank_bytes[memory]) for memory, n in taken.items())
    )
