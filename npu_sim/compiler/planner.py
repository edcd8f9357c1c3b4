"""Finds the fastest plan that fits, as a shortest path.

A junction is a point between two stages, with the tensors that are in SRAM there. A move leads from
one to another through a task or a cascade. Moves start with optimistic cycles; those on the best
path are priced by the timing model, until the best path has only priced moves.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_sim import ops
from npu_sim.compiler.buffers import Buffer, Resident
from npu_sim.compiler.cascades import chained_inputs
from npu_sim.compiler.options import Options
from npu_sim.compiler.stages import Option, Stage
from npu_sim.compiler.tasks import Job, NpuTask, Task, WholeTask
from npu_sim.machine.memory import Memory

_CYCLES = operator.attrgetter("cycles")
_LONGEST_CASCADE = 12
_TILES_ALWAYS_TRIED = 512
_SMALL_JOB = 8
"""With so few tasks there is time to try spills and cascades even where SRAM is ample."""
_JUNCTIONS_KEPT = 24
"""At each point, when a graph has so many live tensors that not every choice can be followed."""


class Junction(NamedTuple):
    position: int
    resident: Resident
    has_head: bool = False
    """The next task's first weights are in SRAM too."""


@dataclass(eq=False)
class Move:
    start: Junction
    end: Junction
    resident: Resident
    """While the stage runs."""
    held_bytes: int
    options: list[Option]
    overwrites: dict[Buffer, Buffer] = field(default_factory=dict)

    @property
    def best(self) -> Option:
        return min(self.options, key=_CYCLES)


class Plan(NamedTuple):
    stages: list[Stage]
    resident: Resident
    """Every buffer that was put in SRAM."""


class Planner:
    def __init__(self, job: Job, options: Options) -> None:
        self._job, self._options = job, options
        self._chained = chained_inputs(job)
        self._ample_bytes = [self._own_needs(position) for position in range(len(job.tasks))]
        for buffer, lifetime in job.lifetimes.items():
            for position in lifetime[: len(job.tasks) - lifetime.start]:
                self._ample_bytes[position] += buffer.size
        inputs = frozenset(access.buffer for access in job.inputs if not access.buffer.pinned)
        self._start = Junction(0, inputs)

    def fastest(self, budget: int, spill_all: bool = False) -> Plan | None:
        """With `spill_all`, nothing stays in SRAM from one stage to the next."""
        moves = self._moves(budget, spill_all)
        while path := self._shortest_path(moves):
            unpriced = [move for move in path if move.best.commands is None]
            if not unpriced:
                resident = self._start.resident.union(*(move.resident for move in path))
                return Plan([self._stage(move) for move in path], resident)
            for move in unpriced:
                self._options.refine(move.best)
        return None if self._job.tasks else Plan([], self._start.resident)

    def least_budget(self) -> int:
        """The least SRAM with which some plan exists."""
        peaks = {self._start: 0}
        for move in self._moves(budget=None):
            needs = move.held_bytes + min(option.scratch_bytes for option in move.options)
            peak = max(peaks[move.start], needs)
            peaks[move.end] = min(peaks.get(move.end, peak), peak)
        return min(peak for junction, peak in peaks.items() if junction.position == len(self._job.tasks))

    def _shortest_path(self, moves: list[Move]) -> list[Move]:
        cycles: dict[Junction, float] = {self._start: 0}
        reached_by: dict[Junction, Move] = {}
        for move in moves:
            total = cycles[move.start] + move.best.cycles
            if total < cycles.get(move.end, math.inf):
                cycles[move.end], reached_by[move.end] = total, move
        ends = [junction for junction in cycles if junction.position == len(self._job.tasks)]
        junction, path = min(ends, key=cycles.__getitem__, default=self._start), []
        while junction in reached_by:
            path.append(reached_by[junction])
            junction = path[-1].start
        return path[::-1]

    def _moves(self, budget: int | None, spill_all: bool = False) -> list[Move]:
        """Those that fit, or all without a `budget`, from junctions that can be reached, in their order."""
        tries_all = spill_all or len(self._job.tasks) <= _SMALL_JOB
        tight = [tries_all or needed > (budget or 0) for needed in self._ample_bytes]
        reached: list[dict[Junction, float]] = [{} for _ in range(len(tight) + 1)]
        reached[0][self._start] = 0
        moves = []
        for junctions in reached[:-1]:
            for junction in _worth_following(junctions):
                for move in self._moves_from(junction, tight):
                    if budget is not None:
                        move.options = _fitting(move.options, budget - move.held_bytes)
                    if move.options and not (spill_all and (move.end.resident or move.end.has_head)):
                        ends, total = reached[move.end.position], junctions[junction] + move.best.cycles
                        ends[move.end] = min(ends.get(move.end, math.inf), total)
                        moves.append(move)
        return moves

    def _moves_from(self, start: Junction, tight: list[bool]) -> Iterator[Move]:
        """Spills and cascades cost cycles, so they are tried only for tensors alive where SRAM is tight."""
        tasks, first = self._job.tasks, start.position
        for resident in self._placements(start, tasks[first], tight):
            yield from self._task_moves(start, resident)
        if start.has_head:
            return
        for last in range(first + 1, first + _LONGEST_CASCADE):
            if last not in self._chained or not (tight[last - 1] or tight[last]):
                break
            chain = tuple(task for task in tasks[first : last + 1] if isinstance(task, NpuTask))
            chained = tuple(self._chained[position] for position in range(first + 1, last + 1))
            for resident in self._placements(start, chain[-1], tight):
                options = self._options.for_cascade(chain, chained, _used(resident, *chain))
                yield Move(start, self._after(last, resident), resident, _bytes(resident), options)

    def _placements(self, start: Junction, task: Task, tight: list[bool]) -> Iterator[Resident]:
        """What is resident during a stage that ends with `task`: with its results, or with them spilled."""
        made = frozenset(access.buffer for access in task.writes if not access.buffer.pinned)
        yield start.resident | made
        lifetimes = (self._job.lifetimes[buffer] for buffer in made)
        if self._job.can_spill and any(any(tight[lifetime.start : lifetime.stop]) for lifetime in lifetimes):
            yield start.resident

    def _task_moves(self, start: Junction, resident: Resident) -> Iterator[Move]:
        task, end = self._job.tasks[start.position], self._after(start.position, resident)
        if isinstance(task, WholeTask):
            options = self._options.for_whole_task(task, _used(resident, task))
            yield Move(start, end, resident, _bytes(resident), options)
            return
        overwrites = _overwrites(task, resident, end.resident)
        held = _bytes(resident - overwrites.keys()) + start.has_head * _head_bytes(task)
        following = self._job.tasks[end.position] if end.position < len(self._job.tasks) else None
        for prefetch in [None, following] if _head_bytes(following) else [None]:
            options = self._options.for_task(task, _used(resident, task), start.has_head, prefetch)
            after = end._replace(has_head=prefetch is not None)
            yield Move(start, after, resident, held + _head_bytes(prefetch), options, overwrites)

    def _after(self, position: int, resident: Resident) -> Junction:
        lifetimes = self._job.lifetimes
        return Junction(position + 1, frozenset(b for b in resident if position + 1 in lifetimes[b]))

    def _own_needs(self, position: int) -> int:
        """With this much SRAM besides every live tensor, no option for a task is out of reach."""
        task, *following = self._job.tasks[position : position + 2]
        if isinstance(task, WholeTask):
            return task.sram_bytes
        pinned = sum(access.type.nbytes for access in (*task.reads, task.output) if access.buffer.pinned)
        weights = task.weights.size(range(task.weights.channels)) if task.weights else 0
        return 2 * pinned + weights + _head_bytes(task) + sum(map(_head_bytes, following))

    def _stage(self, move: Move) -> Stage:
        task, commands = self._job.tasks[move.start.position], move.best.commands
        assert commands is not None
        overwrites = {
            new.region(move.resident): old.region(move.resident) for new, old in move.overwrites.items()
        }
        return Stage(commands, overwrites, task.arena if isinstance(task, WholeTask) else None)


def _fitting(options: list[Option], room: int) -> list[Option]:
    """Finer cuts than needed only shorten a pipeline's ends, which stops paying at a few hundred tiles."""
    fitting = [option for option in options if option.scratch_bytes <= room]
    most_tiles = max(_TILES_ALWAYS_TRIED, 4 * min((option.tiles for option in fitting), default=0))
    return [option for option in fitting if option.tiles <= most_tiles]


def _worth_following(junctions: dict[Junction, float]) -> list[Junction]:
    """The quickest so far, and the emptiest, from which the most remains possible."""
    if len(junctions) <= _JUNCTIONS_KEPT:
        return list(junctions)
    quickest = sorted(junctions, key=junctions.__getitem__)[: _JUNCTIONS_KEPT - 1]
    return list(dict.fromkeys([*quickest, min(junctions, key=lambda j: (j.has_head, _bytes(j.resident)))]))


def _bytes(buffers: Resident) -> int:
    return sum(buffer.size for buffer in buffers)


def _used(resident: Resident, *tasks: Task) -> Resident:
    accesses = itertools.chain.from_iterable((*task.reads, *task.writes) for task in tasks)
    return resident.intersection(access.buffer for access in accesses)


def _head_bytes(task: Task | None) -> int:
    if isinstance(task, NpuTask) and task.weights and task.weights.memory is Memory.EXTERNAL:
        return task.weights.head_buffer.size
    return 0


def _overwrites(task: NpuTask, resident: Resident, survivors: Resident) -> dict[Buffer, Buffer]:
    """An elementwise result can replace an input of the same layout that nothing reads later."""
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
