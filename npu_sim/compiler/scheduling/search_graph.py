"""The graph that the planner searches: every sequence of stages that it considers for a workload.

A search state is a point between two stages, with the tensors that are on chip there. An edge leads from one
state to another through a task or a cascade. The graph depends on neither a memory's size nor any speed, so a
plan that is found in one memory is a candidate in every larger one.

The exception is a target with several memories for tensors, whose combinations are too many to price. There a
tensor is not tried beyond the first memory that has room for all that is in use during its life.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from npu_sim.compiler.buffers import Resident, TensorAccess, TensorBuffer
from npu_sim.compiler.hierarchy import Usage, fits, minus, plus
from npu_sim.compiler.scheduling.candidate_set import CandidateSet, StageSite
from npu_sim.compiler.scheduling.candidates import CandidateGenerator, Head
from npu_sim.compiler.scheduling.kept_weights import KeptWeights
from npu_sim.compiler.tasks import NpuTask, Task, UntiledTask, Workload
from npu_sim.compiler.tiling.cascades import chained_inputs
from npu_sim.ir import ops
from npu_sim.machine.memory import Memory, Region

_MAX_CASCADE_LENGTH = 12
_FREELY_PLACED = 3
"""At each point, this many of the largest live tensors may lie in any combination of memories."""
_LEAST_SPILL = 0.25
"""Tensors that together take less than this share of a resident one stay with it, as they free little."""
_SMALL_TENSOR_BYTES = 512
"""A tensor below this size frees too little room to be worth those combinations."""
_SMALL_TENSOR_OCTAVES = 4
"""Small tensors move together if their lifetimes lie within this many powers of two."""


@dataclass(eq=False, slots=True)
class SearchState:
    number: int
    position: int
    resident: Resident
    usage: Usage
    """Of `resident`."""
    prefetched: tuple[Head, ...]
    """The weights of coming tasks that are on chip too, in the order of those tasks."""


@dataclass(eq=False, slots=True)
class Edge:
    start: SearchState
    end: SearchState
    site: StageSite
    held: Usage
    """What the resident tensors and prefetched weights take while the stage runs."""
    candidates: CandidateSet
    overwrites: Mapping[Region, Region]


class _Placement(NamedTuple):
    """What is on chip during a stage and after it, once its results have a memory."""

    memory: Memory
    during: Resident
    usage_during: Usage
    after: Resident
    usage_after: Usage


class _TaskRun(NamedTuple):
    """The part of a task's edge that does not depend on the tensors which merely pass by."""

    site: StageSite
    candidates: CandidateSet
    overwrites: Mapping[Region, Region]
    extra: Usage
    """What it holds besides the resident tensors, less a result that is computed in place."""
    prefetched: tuple[Head, ...]
    """At its end."""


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
        self._depth = max(spec.prefetch_layers for spec in hierarchy.specs.values())
        """How many tasks ahead weights may be prefetched."""
        self._positions = {task: position for position, task in enumerate(self._tasks)}
        self._chained = {at: s for at, s in chained_inputs(workload).items() if self._can_cascade(at, s)}
        self._levels = [*hierarchy.homes, *([Memory.EXTERNAL] if workload.can_spill else [])]
        self._in_homes = cache(lambda buffer: [buffer.region_in(memory) for memory in hierarchy.homes])
        self._operands = [self._regions(_unpinned((*task.reads, *task.writes))) for task in self._tasks]
        self._live_buffers = live = _live_buffers(workload)
        self._live = list(map(self._regions, live))
        has_choice = len(self._levels) > 1
        self._spill_classes = [
            [self._by_home(members) for members in _spill_classes(buffers, workload)] if has_choice else []
            for buffers in live
        ]
        self._ample = self._first_ample_levels(room) if room else [len(self._levels)] * len(self._tasks)
        self._usage, self._results = cache(hierarchy.usage_of), cache(self._list_results)
        self._placements, self._runs = cache(self._list_placements), cache(self._list_runs)
        self._prefetches = cache(self._list_prefetches)
        self.states: list[SearchState] = []
        self._reached: list[dict[tuple[Resident, tuple[Head, ...]], SearchState]] = [{} for _ in live]
        inputs = frozenset(each.region_in(hierarchy.state_memory) for each in _unpinned(workload.inputs))
        self.start = self._state(0, inputs, self._usage(inputs), ())
        self.edges: list[Edge] = []
        for states in self._reached[:-1]:
            for state in states.values():
                self.edges += self._task_edges(state)
                if state.position + 1 in self._chained and not state.prefetched:
                    self.edges += self._cascade_edges(state)
        self.by_position = [list(states.values()) for states in self._reached]
        self.ends = self.by_position[-1]

    def _regions(self, buffers: Iterable[TensorBuffer]) -> Resident:
        """Every region on chip in which these buffers could lie."""
        return frozenset(itertools.chain.from_iterable(map(self._in_homes, buffers)))

    def _by_home(self, buffers: list[TensorBuffer]) -> list[Resident]:
        """Their regions in each on-chip memory, nearest first."""
        return list(map(frozenset, zip(*map(self._in_homes, buffers), strict=True)))

    def _state(self, position: int, resident: Resident, usage: Usage, heads: tuple[Head, ...]) -> SearchState:
        reached = self._reached[position]
        if (state := reached.get((resident, heads))) is None:
            state = reached[resident, heads] = SearchState(len(self.states), position, resident, usage, heads)
            self.states.append(state)
        return state

    def _first_ample_levels(self, room: Usage) -> list[int]:
        """For each task, the nearest level with room for live tensors, operands and coming weights."""
        hierarchy = self._hierarchy
        in_use = [{each.buffer for each in (*task.reads, *task.writes)} for task in self._tasks]
        for buffer, lifetime in self._workload.lifetimes.items():
            for buffers in in_use[lifetime.start : lifetime.stop]:
                buffers.add(buffer)

        def is_ample(memory: Memory, position: int) -> bool:
            sizes = [buffer.size for buffer in in_use[position]]
            for task in self._tasks[position : position + self._depth + 1]:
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

    def _task_edges(self, start: SearchState) -> Iterator[Edge]:
        position, operands = start.position, self._operands[start.position]
        for _, during, held, after, usage in self._placements(start.resident, start.usage, position):
            for site, candidates, overwrites, extra, heads in self._runs(
                position, during & operands, start.prefetched
            ):
                end = self._state(position + 1, after, usage, heads)
                yield Edge(start, end, site, plus(held, extra), candidates, overwrites)

    def _cascade_edges(self, start: SearchState) -> Iterator[Edge]:
        cascades, first = self._generator.cascades, start.position
        chain, tasks, operands = None, tuple[NpuTask, ...](), frozenset[Region]()
        for last in range(first, first + _MAX_CASCADE_LENGTH):
            if chain and last not in self._chained:
                break
            task, chained = self._tasks[last], self._chained[last] if chain else None
            assert isinstance(task, NpuTask)
            used = start.resident & self._operands[last]
            chain = cascades.extended(chain, task, chained, used, self._weights_home(task))
            tasks, operands = (*tasks, task), operands | self._operands[last]
            if last > first:
                for memory, during, held, after, usage in self._placements(start.resident, start.usage, last):
                    site, end = StageSite(tasks, during & operands), self._state(last + 1, after, usage, ())
                    yield Edge(start, end, site, held, cascades.for_chain(chain, memory, site), {})

    def _list_results(self, position: int) -> list[tuple[Memory, Resident]]:
        """A task's results stay in one of the on-chip memories, or are spilled. The nearest comes first."""
        made, lifetimes = _unpinned(self._tasks[position].writes), self._workload.lifetimes
        end = max((lifetimes[each].stop for each in made), default=0)
        return [
            (memory, frozenset(each.region_in(memory) for each in made if memory is not Memory.EXTERNAL))
            for memory in (self._levels[: max(self._ample[position:end]) + 1] if made else [Memory.EXTERNAL])
        ]

    def _list_placements(self, before: Resident, usage: Usage, last: int) -> list[_Placement]:
        """Those of a stage that ends with task `last`."""
        placements, live, classes = [], self._live[last + 1], self._spill_classes[last + 1]
        for memory, made in self._results(last):
            during = before | made
            if _spills_in_order(after := during & live, classes) and self._frees_enough(after, last + 1):
                held = plus(usage, self._usage(made - before))
                placements.append(
                    _Placement(memory, during, held, after, minus(held, self._usage(during - live)))
                )
        return placements

    def _frees_enough(self, resident: Resident, position: int) -> bool:
        """Whether the spilled tensors that are smaller than the largest resident one count beside it."""
        if len(self._hierarchy.homes) > 1:
            # There a tensor with ample room is never spilled, so it could pin the others on chip.
            return True
        largest = spilled = 0
        for buffer in self._live_buffers[position]:
            if not resident.isdisjoint(self._in_homes(buffer)):
                largest = largest or buffer.nbytes
            elif largest:
                spilled += buffer.nbytes
        return not 0 < spilled < _LEAST_SPILL * largest

    def _list_runs(self, position: int, used: Resident, prefetched: tuple[Head, ...]) -> list[_TaskRun]:
        """`used` are the task's own tensors that are on chip."""
        task, generator, hierarchy = self._tasks[position], self._generator, self._hierarchy
        held = self._usage(frozenset([each.region for each in prefetched]))
        if isinstance(task, UntiledTask):
            candidates = generator.for_untiled_task(task, used)
            return [_TaskRun(candidates.site, candidates, {}, held, prefetched)]
        waiting = tuple([each for each in prefetched if each.task is not task])
        if overwrites := _overwrites(task, used, self._live[position + 1]):
            held = minus(held, hierarchy.usage_of(overwrites))
        if hierarchy.loads_itself(task):
            room = hierarchy.sizes[0] - self._kept.usage[0]
            candidates = generator.for_self_loading_task(task, used, self._kept.by_task.get(task), room)
            return [_TaskRun(candidates.site, candidates, overwrites, held, waiting)]
        head, runs = prefetched[0] if waiting != prefetched else self._kept_head(task), []
        choices = self._prefetches(position, waiting[-1].task if waiting else task)
        if self._depth == 1 and self._can_use_spilled(task, used):
            # Its room for prefetched weights is better spent on its feature maps.
            choices = [] if prefetched else [()]
        for heads in choices:
            transfers = tuple([each.prefetch for each in heads if each.prefetch])
            slots = self._usage(frozenset([region for each in transfers for region in each.regions[1:]]))
            site = StageSite((task,), used, head.region if head else None, transfers)
            candidates = generator.for_task(site, self._weights_home(task), head.channels if head else 0)
            runs.append(_TaskRun(site, candidates, overwrites, plus(held, slots), waiting + heads))
        return runs

    def _can_use_spilled(self, task: NpuTask, used: Resident) -> bool:
        """Whether one of a task's feature maps is spilled, and its engine can use that in place."""
        return any(
            access.buffer.memory(used) is Memory.EXTERNAL
            and not access.buffer.pinned
            and self._hierarchy.is_usable_in_place(task, stream, Memory.EXTERNAL)
            for stream, access in task.streams.items()
        )

    def _list_prefetches(self, position: int, served: Task) -> list[tuple[Head, ...]]:
        """What a stage may prefetch, when `served` is the last task that has its weights already.

        That is nothing, or the next task's first channels. A memory that looks further ahead may instead take
        whole weights: those of the first task that lacks them, or of all within its `prefetch_layers`.
        """
        first, specs = self._positions[served] + 1, self._hierarchy.specs
        choices: list[tuple[Head, ...]] = [()]
        if first == position + 1 and (head := self._prefetchable(first, whole=False)):
            choices.append((head,))
        ahead = tuple(
            head
            for at in range(first, position + self._depth + 1)
            if self._depth > 1 and (head := self._prefetchable(at, whole=True))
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


def _live_buffers(workload: Workload) -> list[list[TensorBuffer]]:
    """For each position, the buffers that outlast the task before it, largest first."""
    live: list[list[TensorBuffer]] = [[] for _ in range(len(workload.tasks) + 1)]
    for buffer in sorted(workload.lifetimes, key=lambda buffer: -buffer.size):
        for position in workload.lifetimes[buffer][1:]:
            live[position].append(buffer)
    return live


def _spill_classes(live: list[TensorBuffer], workload: Workload) -> list[list[TensorBuffer]]:
    """The live buffers besides the largest, grouped by lifetime, shortest first.

    With n live tensors there are 2^n resident sets or more, too many to follow. A long-lived tensor holds its
    room longest for the traffic that it saves, so the smaller tensors move outwards in order of their
    lifetimes. Lifetimes within the same power of two form one class, which moves together.
    """
    free = sum(buffer.nbytes >= _SMALL_TENSOR_BYTES for buffer in live[:_FREELY_PLACED])
    classes: dict[int, list[TensorBuffer]] = {}
    for buffer in live[free:]:
        rank = len(workload.lifetimes[buffer]).bit_length()
        if buffer.nbytes < _SMALL_TENSOR_BYTES:
            rank -= (rank - 1) % _SMALL_TENSOR_OCTAVES
        classes.setdefault(rank, []).append(buffer)
    return [classes[rank] for rank in sorted(classes)]


def _spills_in_order(resident: Resident, classes: list[list[Resident]]) -> bool:
    """Whether each class lies in one memory, and none lies nearer than the class before it.

    A class is given as its regions in each on-chip memory, nearest first.
    """
    nearest = 0
    for homes in classes:
        for level, regions in enumerate(homes):
            if not regions.isdisjoint(resident):
                if level < nearest or not regions <= resident:
                    return False
                nearest = level
                break
        else:
            nearest = len(homes)
    return True


def _unpinned(accesses: Iterable[TensorAccess]) -> list[TensorBuffer]:
    return [access.buffer for access in accesses if not access.buffer.pinned]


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
