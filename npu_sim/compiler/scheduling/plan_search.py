"""Plans and links one workload within a budget for each memory, or says what it would need."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from npu_sim.compiler.allocation.allocator import LiveRange, peak_usage
from npu_sim.compiler.allocation.linker import link
from npu_sim.compiler.buffers import Resident, views_of
from npu_sim.compiler.collection import without_collection
from npu_sim.compiler.hierarchy import Usage, fits, minus, plus
from npu_sim.compiler.scheduling.candidates import CandidateGenerator
from npu_sim.compiler.scheduling.kept_weights import KeptWeights, choices_to_keep, relaxed
from npu_sim.compiler.scheduling.planner import Planner, StagePlan
from npu_sim.compiler.tasks import Workload
from npu_sim.compiler.tiling.buffering import Scratch
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Program

UNLIMITED = 1 << 62


class LinkedPlan(NamedTuple):
    cycles: float
    program: Program


class Need(NamedTuple):
    """Bytes of one memory that are sure to do, and the buffers that fill it at the peak."""

    nbytes: int
    buffers: dict[str, int]

    @classmethod
    def of(cls, program: Program, memory: Memory) -> "Need":
        held = [allocation for allocation in program.allocations if allocation.region.memory is memory]
        _, moment = peak_usage([LiveRange(each.size, range(each.first, each.last + 1)) for each in held])
        alive = sorted(
            (each for each in held if each.first <= moment <= each.last), key=lambda each: -each.size
        )
        return cls(program.bytes_in(memory), {each.name: each.size for each in alive})


class PlanSearch:
    """A branch's or loop's body has memory only while it runs, and only a share, so it keeps no weights."""

    def __init__(self, workload: Workload, generator: CandidateGenerator, is_body: bool) -> None:
        self._workload, self._generator, self._hierarchy = workload, generator, generator.hierarchy
        self._is_body = is_body
        self._tightest = cache(self._tightest_in)

    @without_collection()
    def within(self, room: Usage, to_beat: float = math.inf) -> LinkedPlan | None:
        """The fastest program that fits, over every choice of weights to keep, if it beats those cycles."""
        hierarchy, best = self._hierarchy, None
        choices = [KeptWeights({}, hierarchy.nothing)]
        if hierarchy.keepers and not self._is_body:
            choices = list(choices_to_keep(self._workload, hierarchy, room))
        for index, kept in enumerate(choices):
            if best and kept.by_task and hierarchy.keeping_is_faster:
                bound = self._planner_for(relaxed(choices[index:], hierarchy), room)
                if not bound.fastest(room, to_beat=best.cycles):
                    break
            planner = self._planner_for(kept, room)
            best = self._fitting(planner, room, kept.usage, best.cycles if best else to_beat) or best
        if best or to_beat < math.inf or len(hierarchy.homes) < 2:
            return best
        # Gaps between buffers may have used up the room that the narrower search relied on.
        return self._fitting(self._planner, room, hierarchy.nothing, to_beat)

    @cached_property
    def _planner(self) -> Planner:
        """It keeps no weights, and serves every size of every memory."""
        return Planner(self._workload, self._generator)

    def _planner_for(self, kept: KeptWeights, room: Usage) -> Planner:
        if len(self._hierarchy.homes) > 1:
            return Planner(self._workload, self._generator, kept, minus(room, kept.usage))
        return Planner(self._workload, self._generator, kept) if kept.by_task else self._planner

    def _fitting(self, planner: Planner, room: Usage, kept: Usage, to_beat: float) -> LinkedPlan | None:
        """The planner counts neither the gaps between buffers nor state and constants on chip.

        So its plan may not fit once it is linked. Then the plans for smaller budgets are tried in turn,
        skipping none. They are the same whatever `room` is, so a larger memory never ends on a slower one.
        """
        budget, fallback, can_spill = minus(room, kept), None, self._workload.can_spill
        while plan := planner.fastest(budget, to_beat=fallback.cycles if fallback else to_beat):
            linked = self._link(plan)
            fixed = self._fixed(linked.program)
            needed = tuple(map(max, self._used(linked.program), plus(plan.peak, fixed)))
            if fits(needed, room):
                return linked
            left = minus(room, fixed)
            budget = tuple(
                min(plan.peak[at] - 1, left[at]) if needed[at] > room[at] else budget[at]
                for at in range(len(room))
            )
            if can_spill and fallback is None:
                # With every tensor spilled, no buffer outlives its stage, so no memory can fragment.
                spilled = planner.fastest(left, spill_all=True, to_beat=to_beat)
                fallback = self._link(spilled) if spilled else None
        if not can_spill and not any(kept):
            fallback = self._tightest(0, (UNLIMITED, *room[1:]))
        is_good = fallback and fallback.cycles < to_beat and fits(self._used(fallback.program), room)
        return fallback if is_good else None

    def need(self, index: int, room: Usage, measure: Callable[[Sequence[int]], int]) -> Need:
        """What the memory at `index` needs, if possible while the others keep within `room`.

        `measure` gives the bytes that it takes to hold buffers of some sizes at once.
        """
        memory = self._hierarchy.on_chip[index]
        others = (*room[:index], UNLIMITED, *room[index + 1 :])
        if not self._workload.can_spill:
            linked = self._tightest(index, others) or self._tightest(index, (UNLIMITED,) * len(room))
            if linked:
                return Need.of(linked.program, memory)
        return self._need_of_tasks(memory, others, measure)

    def _need_of_tasks(self, memory: Memory, room: Usage, measure: Callable[[Sequence[int]], int]) -> Need:
        """The most that any one task needs, when every tensor lies in the outermost memory."""

        def rank(buffers: list[Scratch]) -> tuple[bool, int]:
            usage = self._hierarchy.usage((each.memory, each.size) for each in buffers)
            return not fits(usage, room), measure([each.size for each in buffers if each.memory is memory])

        peak = Need(0, {})
        for task in self._workload.tasks:
            least = min(self._generator.least_buffers(task, self._outermost), key=rank)
            if (nbytes := rank(least)[1]) > peak.nbytes:
                peak = Need(nbytes, {each.name: each.size for each in least if each.memory is memory})
        return peak

    @cached_property
    def _outermost(self) -> Resident:
        buffers = () if self._workload.can_spill else self._workload.lifetimes
        return frozenset(buffer.region_in(self._hierarchy.state_memory) for buffer in buffers)

    def _tightest_in(self, index: int, room: Usage) -> LinkedPlan | None:
        least = self._planner.min_bytes(index, room)
        plan = None if least is None else self._planner.fastest((*room[:index], least, *room[index + 1 :]))
        return self._link(plan) if plan else None

    def _used(self, program: Program) -> Usage:
        return tuple(map(program.bytes_in, self._hierarchy.on_chip))

    def _fixed(self, program: Program) -> Usage:
        return self._hierarchy.usage_of(region for region in program.regions if region.contents is not None)

    def _link(self, plan: StagePlan) -> LinkedPlan:
        inputs, outputs = (
            views_of(each, plan.resident) for each in (self._workload.inputs, self._workload.outputs)
        )
        return LinkedPlan(plan.cycles, link(plan.stages, inputs, outputs, self._hierarchy.bank_bytes))
