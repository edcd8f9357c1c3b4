"""The graph that the planner searches: every sequence of stages that it considers for a workload.

A search state is a point between two stages, with the tensors that are in SRAM there. An edge leads from one
state to another through a task or a cascade. The graph depends on neither the SRAM's size nor any speed, so a
plan that is found in one SRAM is a candidate in every larger one.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from npu_sim.compiler.buffers import Resident, TensorAccess, TensorBuffer
from npu_sim.compiler.scheduling.candidates import CandidateGenerator, CandidateSet
from npu_sim.compiler.tasks import NpuTask, Task, UntiledTask, Workload
from npu_sim.compiler.tiling.cascades import chained_inputs
from npu_sim.ir import ops
from npu_sim.machine.memory import Memory

_MAX_CASCADE_LENGTH = 12
_FREELY_PLACED = 3
"""At each point, this many of the largest live tensors may be resident or spilled in any combination."""


class SearchState(NamedTuple):
    position: int
    resident: Resident
    has_prefetch: bool = False
    """The next task's prefetched weights are in SRAM too."""


@dataclass(eq=False, slots=True)
class Edge:
    start: SearchState
    end: SearchState
    resident: Resident
    """The buffers in SRAM while the stage runs. They and any prefetched weights take `held_bytes`."""
    held_bytes: int
    candidates: CandidateSet
    overwrites: dict[TensorBuffer, TensorBuffer] = field(default_factory=dict)


class SearchGraph:
    """`edges` are in topological order."""

    def __init__(self, workload: Workload, generator: CandidateGenerator) -> None:
        self._workload, self._generator = workload, generator
        self._tasks, self._chained = workload.tasks, chained_inputs(workload)
        self._spill_classes = _spill_classes(workload)
        self._bytes, self._overwrites = cache(_bytes), cache(_overwrites)
        self._placements = cache(self._list_placements)
        self.start = SearchState(0, _unpinned(workload.inputs))
        self.edges: list[Edge] = []
        reached: list[dict[SearchState, None]] = [{self.start: None}, *({} for _ in workload.tasks)]
        for states in reached[:-1]:
            for state in states:
                for edge in self._edges_from(state):
                    reached[edge.end.position][edge.end] = None
                    self.edges.append(edge)
        self.ends = list(reached[-1])

    def _edges_from(self, start: SearchState) -> Iterator[Edge]:
        tasks, first = self._tasks, start.position
        for resident, end in self._placements(start.resident, first):
            yield from self._task_edges(start, resident, end)
        if start.has_prefetch:
            return
        for last in range(first + 1, first + _MAX_CASCADE_LENGTH):
            if last not in self._chained:
                break
            chain = tuple(task for task in tasks[first : last + 1] if isinstance(task, NpuTask))
            chained = tuple(self._chained[position] for position in range(first + 1, last + 1))
            for resident, end in self._placements(start.resident, last):
                candidates = self._generator.for_cascade(chain, chained, _used(resident, *chain))
                yield Edge(start, end, resident, self._bytes(resident), candidates)

    def _list_placements(self, before: Resident, last: int) -> list[tuple[Resident, SearchState]]:
        """What is resident during a stage that ends with task `last`, and the state after it.

        The task's results either stay in SRAM or are spilled.
        """
        writes, lifetimes = self._tasks[last].writes, self._workload.lifetimes
        made = _unpinned(writes)
        placements = []
        for resident in [before | made, before] if made and self._workload.can_spill else [before | made]:
            end = SearchState(last + 1, frozenset([b for b in resident if last + 1 in lifetimes[b]]))
            if _spills_in_order(end.resident, self._spill_classes[end.position]):
                placements.append((resident, end))
        return placements

    def _task_edges(self, start: SearchState, resident: Resident, end: SearchState) -> Iterator[Edge]:
        task = self._tasks[start.position]
        used = _used(resident, task)
        if isinstance(task, UntiledTask):
            candidates = self._generator.for_untiled_task(task, used)
            yield Edge(start, end, resident, self._bytes(resident), candidates)
            return
        overwrites = self._overwrites(task, used, used & end.resident)
        held = self._bytes(resident.difference(overwrites)) + start.has_prefetch * _prefetch_bytes(task)
        following = self._tasks[end.position] if end.position < len(self._tasks) else None
        for prefetch in [None, following] if _prefetch_bytes(following) else [None]:
            candidates = self._generator.for_task(task, used, start.has_prefetch, prefetch)
            after = SearchState(end.position, end.resident, has_prefetch=prefetch is not None)
            yield Edge(start, after, resident, held + _prefetch_bytes(prefetch), candidates, overwrites)


def _spill_classes(workload: Workload) -> list[list[set[TensorBuffer]]]:
    """For each position, the live buffers besides the largest, grouped by lifetime, shortest first.

    With n live tensors there are 2^n resident sets, too many to follow. A long-lived tensor holds its
    SRAM longest for the traffic that it saves, so the smaller tensors are spilled in order of their
    lifetimes. Lifetimes within the same power of two form one class, which is spilled together.
    """
    live: list[list[TensorBuffer]] = [[] for _ in range(len(workload.tasks) + 1)]
    if workload.can_spill:
        for buffer in sorted(workload.lifetimes, key=lambda buffer: -buffer.size):
            for position in workload.lifetimes[buffer][1:]:
                live[position].append(buffer)

    def rank(buffer: TensorBuffer) -> int:
        return len(workload.lifetimes[buffer]).bit_length()

    ordered = (sorted(buffers[_FREELY_PLACED:], key=rank) for buffers in live)
    return [[set(group) for _, group in itertools.groupby(buffers, rank)] for buffers in ordered]


def _spills_in_order(resident: Resident, classes: list[set[TensorBuffer]]) -> bool:
    """Whether the first few classes are wholly resident, and the rest wholly spilled."""
    return all(map(resident.isdisjoint, itertools.dropwhile(resident.issuperset, classes)))


def _unpinned(accesses: Iterable[TensorAccess]) -> Resident:
    return frozenset(access.buffer for access in accesses if not access.buffer.pinned)


def _bytes(buffers: Resident) -> int:
    return sum(buffer.size for buffer in buffers)


def _used(resident: Resident, *tasks: Task) -> Resident:
    accesses = itertools.chain.from_iterable((*task.reads, *task.writes) for task in tasks)
    return resident.intersection(access.buffer for access in accesses)


def _prefetch_bytes(task: Task | None) -> int:
    if isinstance(task, NpuTask) and task.weights and task.weights.memory is Memory.EXTERNAL:
        return task.weights.prefetch_buffer.size
    return 0


def _overwrites(task: NpuTask, resident: Resident, survivors: Resident) -> dict[TensorBuffer, TensorBuffer]:
    """An elementwise result is computed in place over an input of the same layout that is then dead."""
    output = task.output
    if not isinstance(task.operator, ops.Elementwise | ops.Identity) or output.buffer not in resident:
        return {}
    for buffer in dict.fromkeys(access.buffer for access in task.reads):
        in_step = all(
            access.fills_buffer and (access.shape, access.strides) == (output.shape, output.strides)
            for access in task.reads
            if access.buffer is buffer
        )
        if in_step and buffer in resident - survivors and buffer.size == output.buffer.size:
            return {output.buffer: buffer}
    return {}
