"""The graph that the planner searches: every sequence of stages that it considers for a workload.

A search state is a point between two stages, with the tensors that are on chip there. An edge leads from one
state to another through a task or a cascade. The graph depends on neither a memory's size nor any speed, so a
plan that is found in one memory is a candidate in every larger one.

The exception is a target with several memories for tensors, whose combinations are too many to price. There a
tensor is not tried beyond the first memory that has room for all that is in use during its life.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from npu_sim.compiler.buffers import Resident, TensorAccess, TensorBuffer
from npu_sim.compiler.hierarchy import Usage, fits, plus
from npu_sim.compiler.scheduling.candidates import CandidateGenerator, CandidateSet, Head
from npu_sim.compiler.scheduling.kept_weights import KeptWeights
from npu_sim.compiler.tasks import NpuTask, Task, UntiledTask, Workload
from npu_sim.compiler.tiling.cascades import chained_inputs
from npu_sim.ir import ops
from npu_sim.machine.memory import Memory, Region

_MAX_CASCADE_LENGTH = 12
_FREELY_PLACED = 3
"""At each point, this many of the largest live tensors may lie in any combination of memories."""


class SearchState(NamedTuple):
    position: int
    resident: Resident
    prefetched: tuple[Head, ...] = ()
    """The weights of coming tasks that are on chip too, in the order of those tasks."""


@dataclass(eq=False, slots=True)
class Edge:
    start: SearchState
    end: SearchState
    resident: Resident
    """The buffers on chip while the stage runs. They and any prefetched weights take `held`."""
    held: Usage
    candidates: CandidateSet
    overwrites: dict[Region, Region] = field(default_factory=dict)


class SearchGraph:
    """`edges` are in topological order. With `room`, tensors stop at the first memory that has enough."""

    def __init__(
        self,
        workload: Workload,
        generator: CandidateGenerator,
        kept: KeptWeights | None = None,
        room: Usage | None = None,
    ) -> None:
        self._workload, self._generator, self._hierarchy = workload, generator, generator.hierarchy
        hierarchy = self._hierarchy
        self._tasks, self._kept = workload.tasks, kept or KeptWeights({}, hierarchy.nothing)
        self._positions = {task: position for position, task in enumerate(self._tasks)}
        self._chained = {at: s for at, s in chained_inputs(workload).items() if self._can_cascade(at, s)}
        self._levels = [*hierarchy.homes, *([Memory.EXTERNAL] if workload.can_spill else [])]
        self._buffers = {b.region_in(memory): b for b in workload.lifetimes for memory in hierarchy.homes}
        self._spill_classes = _spill_classes(workload, len(self._levels) > 1)
        self._ample = self._first_ample_levels(room) if room else [len(self._levels)] * len(self._tasks)
        self._usage, self._overwrites = cache(hierarchy.usage_of), cache(_overwrites)
        self._placements = cache(self._list_placements)
        self._prefetches = cache(self._list_prefetches)
        inputs = _unpinned(workload.inputs)
        self.start = SearchState(0, frozenset(each.region_in(hierarchy.state_memory) for each in inputs))
        self.edges: list[Edge] = []
        reached: list[dict[SearchState, None]] = [{self.start: None}, *({} for _ in workload.tasks)]
        for states in reached[:-1]:
            for state in states:
                for edge in self._edges_from(state):
                    reached[edge.end.position][edge.end] = None
                    self.edges.append(edge)
        self.ends = list(reached[-1])

    def _first_ample_levels(self, room: Usage) -> list[int]:
        """For each task, the nearest level with room for live tensors, operands and coming weights."""
        hierarchy = self._hierarchy
        depth = max(spec.prefetch_layers for spec in hierarchy.specs.values())
        in_use = [{each.buffer for each in (*task.reads, *task.writes)} for task in self._tasks]
        for buffer, lifetime in self._workload.lifetimes.items():
            for buffers in in_use[lifetime.start : lifetime.stop]:
                buffers.add(buffer)

        def is_ample(memory: Memory, position: int) -> bool:
            sizes = [buffer.size for buffer in in_use[position]]
            for task in self._tasks[position : position + depth + 1]:
                if isinstance(task, NpuTask) and task.weights and hierarchy.passes_weights(memory):
                    sizes.append(task.weights.size(range(task.weights.channels)))
            return fits(hierarchy.usage((memory, size) for size in sizes), room)

        return [
            next(
                (level for level, home in enumerate(hierarchy.homes) if is_ample(home, position)),
                len(self._levels),
            )
            for position in range(len(self._tasks))
        ]

    def _can_cascade(self, position: int, stream: int) -> bool:
        """Whether this task and the one before it can. A member reads all its weights from one memory."""
        pair = [task for task in self._tasks[position - 1 : position + 1] if isinstance(task, NpuTask)]
        if any(self._hierarchy.loads_itself(task) or self._kept_head(task) for task in pair):
            return False
        return self._hierarchy.between(pair[0], pair[1], stream) is not None

    def _weights_home(self, task: NpuTask) -> Memory | None:
        """The memory that keeps all of a task's weights, if one does."""
        kept = self._kept.by_task.get(task)
        return kept.memory if kept and task.weights and kept.channels == task.weights.channels else None

    def _kept_head(self, task: NpuTask) -> Head | None:
        kept = self._kept.by_task.get(task)
        return self._generator.kept_head(task, kept) if kept and not self._weights_home(task) else None

    def _edges_from(self, start: SearchState) -> Iterator[Edge]:
        tasks, first = self._tasks, start.position
        for resident, end in self._placements(start.resident, first):
            yield from self._task_edges(start, resident, end)
        if start.prefetched:
            return
        for last in range(first + 1, first + _MAX_CASCADE_LENGTH):
            if last not in self._chained:
                break
            chain = tuple(task for task in tasks[first : last + 1] if isinstance(task, NpuTask))
            chained = tuple(self._chained[position] for position in range(first + 1, last + 1))
            homes = tuple(map(self._weights_home, chain))
            for resident, end in self._placements(start.resident, last):
                candidates = self._generator.for_cascade(chain, chained, _used(resident, *chain), homes)
                yield Edge(start, end, resident, self._usage(resident), candidates)

    def _list_placements(self, before: Resident, last: int) -> list[tuple[Resident, SearchState]]:
        """What is resident during a stage that ends with task `last`, and the state after it.

        The task's results stay in one of the on-chip memories, or are spilled. The nearest comes first.
        """
        made, lifetimes = _unpinned(self._tasks[last].writes), self._workload.lifetimes
        placements = []
        end = max((lifetimes[each].stop for each in made), default=0)
        for memory in self._levels[: max(self._ample[last:end]) + 1] if made else [Memory.EXTERNAL]:
            resident = before.union(each.region_in(memory) for each in made if memory is not Memory.EXTERNAL)
            alive = frozenset([each for each in resident if last + 1 in lifetimes[self._buffers[each]]])
            if self._spills_in_order(alive, self._spill_classes[last + 1]):
                placements.append((resident, SearchState(last + 1, alive)))
        return placements

    def _spills_in_order(self, resident: Resident, classes: list[set[TensorBuffer]]) -> bool:
        """Whether each class lies in one memory, and none lies nearer than the class before it."""
        levels = [{self._levels.index(each.memory(resident)) for each in members} for members in classes]
        return all(len(each) == 1 for each in levels) and levels == sorted(levels, key=min)

    def _task_edges(self, start: SearchState, resident: Resident, end: SearchState) -> Iterator[Edge]:
        task, generator, hierarchy = self._tasks[start.position], self._generator, self._hierarchy
        used, waiting = (
            _used(resident, task),
            tuple(each for each in start.prefetched if each.task is not task),
        )
        overwrites = (
            {} if isinstance(task, UntiledTask) else self._overwrites(task, used, used & end.resident)
        )
        held = self._usage(resident.difference(overwrites).union(each.region for each in start.prefetched))
        if isinstance(task, UntiledTask) or hierarchy.loads_itself(task):
            if isinstance(task, UntiledTask):
                candidates = generator.for_untiled_task(task, used)
            else:
                room = hierarchy.sizes[0] - self._kept.usage[0]
                candidates = generator.for_self_loading_task(task, used, self._kept.by_task.get(task), room)
            yield Edge(start, end._replace(prefetched=waiting), resident, held, candidates)
            return
        head = start.prefetched[0] if waiting != start.prefetched else self._kept_head(task)
        for heads in self._prefetches(start.position, waiting[-1].task if waiting else task):
            transfers = tuple(each.prefetch for each in heads if each.prefetch)
            candidates = generator.for_task(task, used, self._weights_home(task), head, transfers)
            slots = self._usage(frozenset(region for each in transfers for region in each.regions[1:]))
            after = SearchState(end.position, end.resident, waiting + heads)
            yield Edge(start, after, resident, plus(held, slots), candidates, overwrites)

    def _list_prefetches(self, position: int, served: Task) -> list[tuple[Head, ...]]:
        """What a stage may prefetch, when `served` is the last task that has its weights already.

        That is nothing, or the next task's first channels. A memory that looks further ahead may instead take
        whole weights: those of the first task that lacks them, or of all within its `prefetch_layers`.
        """
        first, specs = self._positions[served] + 1, self._hierarchy.specs
        choices: list[tuple[Head, ...]] = [()]
        if first == position + 1 and (head := self._prefetchable(first, whole=False)):
            choices.append((head,))
        depth = max(spec.prefetch_layers for spec in specs.values())
        ahead = tuple(
            head
            for at in range(first, position + depth + 1)
            if depth > 1 and (head := self._prefetchable(at, whole=True))
            if specs[head.region.memory].prefetch_layers >= max(at - position, 2)
        )
        return list(dict.fromkeys([*choices, ahead[:1], ahead]))

    def _prefetchable(self, position: int, whole: bool) -> Head | None:
        task = self._tasks[position] if position < len(self._tasks) else None
        if not (isinstance(task, NpuTask) and task.weights) or self._kept_head(task):
            return None
        channels = task.weights.channels if whole else len(task.weights.prefetched)
        return self._generator.prefetched_head(
            task, self._weights_home(task) or task.weights.memory, channels
        )


def _spill_classes(workload: Workload, has_choice: bool) -> list[list[set[TensorBuffer]]]:
    """For each position, the live buffers besides the largest, grouped by lifetime, shortest first.

    With n live tensors there are 2^n resident sets or more, too many to follow. A long-lived tensor holds its
    room longest for the traffic that it saves, so the smaller tensors move outwards in order of their
    lifetimes. Lifetimes within the same power of two form one class, which moves together.
    """
    live: list[list[TensorBuffer]] = [[] for _ in range(len(workload.tasks) + 1)]
    if has_choice:
        for buffer in sorted(workload.lifetimes, key=lambda buffer: -buffer.size):
            for position in workload.lifetimes[buffer][1:]:
                live[position].append(buffer)

    def rank(buffer: TensorBuffer) -> int:
        return len(workload.lifetimes[buffer]).bit_length()

    ordered = (sorted(buffers[_FREELY_PLACED:], key=rank) for buffers in live)
    return [[set(group) for _, group in itertools.groupby(buffers, rank)] for buffers in ordered]


def _unpinned(accesses: Iterable[TensorAccess]) -> list[TensorBuffer]:
    return [access.buffer for access in accesses if not access.buffer.pinned]


def _used(resident: Resident, *tasks: Task) -> Resident:
    accesses = itertools.chain.from_iterable((*task.reads, *task.writes) for task in tasks)
    return resident.intersection(access.buffer.region(resident) for access in accesses)


def _overwrites(task: NpuTask, resident: Resident, survivors: Resident) -> dict[Region, Region]:
    """An elementwise result is computed in place over an input of the same layout that is then dead."""
    output, new = task.output, task.output.buffer.region(resident)
    is_elementwise = all(
        isinstance(each.operator, ops.Elementwise | ops.Identity) for each in task.operations
    )
    if not is_elementwise or new not in resident:
        return {}
    for buffer in dict.fromkeys(access.buffer for access in task.reads):
        in_step = all(
            access.fills_buffer and (access.shape, access.strides) == (output.shape, output.strides)
            for access in task.reads
            if access.buffer is buffer
        )
        old = buffer.region(resident)
        if in_step and old in resident - survivors and (old.memory, old.size) == (new.memory, new.size):
            return {new: old}
    return {}
