"""Generates the candidates for a cascade, one for each stripe height and route of its weights, with bounds.

Chains that begin alike share their prefixes, and those that end alike share their tails. So a longer chain
costs one more step, and a repeated block of twins none. As in `stage_bounds`, no bound may be an estimate.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from npu_sim.compiler.buffers import Resident
from npu_sim.compiler.codegen.npu_commands import StageWriter
from npu_sim.compiler.forms import Twins
from npu_sim.compiler.hierarchy import Hierarchy, Routing, Usage, plus
from npu_sim.compiler.scheduling.candidate_set import (
    NO_BOUNDS,
    CandidateGroup,
    CandidateSet,
    StageCandidate,
    StageSite,
)
from npu_sim.compiler.scheduling.stage_bounds import StageBounds
from npu_sim.compiler.scheduling.tile_bounds import least_needy
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask
from npu_sim.compiler.tiling.cascades import ROW_AXIS, STRIPE_ROWS, CascadeMember, Stripes, stripe, stripes_of
from npu_sim.compiler.tiling.tiles import TaskTile
from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Command

_TIMED_EFFORT = 3
"""A cascade's one bound takes the timing model, as a task's third does."""


@dataclass(eq=False, slots=True)
class Chain:
    """The first tasks of a cascade, linked from the latest back, with the memories of what they read."""

    before: "Chain | None"
    task: NpuTask
    chained: int | None
    """The input that comes from the task before."""
    homes: dict[int, Memory]
    computing: float
    """A lower bound on the cycles of all their operations."""
    fetched: int
    """The bytes of their weights in external memory."""
    table_bytes: int
    height: int
    """That of the tallest result."""
    spilled_height: float
    """That of the first task's result, if it reads a tensor that the planner has spilled."""
    candidates: dict[tuple[Memory, Memory | None], CandidateSet] = field(default_factory=dict)
    """For the cascade that ends here, by the memory of its result and the one to which that is pinned."""


@dataclass(eq=False, slots=True)
class _Striping:
    """The stripes of a cascade's last tasks, linked from the earliest on. No memory has a say in them."""

    task: NpuTask
    chained: int | None
    stripes: Stripes
    tail: "_Striping | None"
    own_least: float
    """A quick lower bound on the first task's stripes. Each waits for the one before, so they add up."""
    starts_in_order: bool
    """No task has a stripe before the first of the task before it, as one that begins in padding may."""
    ideal: float | None = None
    """A tighter bound on all the tasks' stripes, once it has been worked out."""

    @property
    def least(self) -> float:
        """The tightest bound on all of them that is known so far."""
        return self.ideal or self.own_least + (self.tail.least if self.tail else 0)


@dataclass(eq=False, slots=True)
class _Cascade:
    """A cascade's last members, linked from the earliest on."""

    member: CascadeMember
    striping: _Striping
    tail: "_Cascade | None"
    scratch: Usage
    bound: "_MemberBound | None" = None


class _MemberBound(NamedTuple):
    """Lower bounds on one member of a cascade."""

    total: float
    longest: float
    """The cycles of the longest stripe, from its issue to its end."""
    loading: float
    """The cycles to load the weights into their slot."""
    fetched: int


class CascadeGenerator:
    def __init__(self, hierarchy: Hierarchy, bounds: StageBounds, twins: Twins, writer: StageWriter) -> None:
        self._hierarchy, self._bounds, self._tiles, self._twins = hierarchy, bounds, bounds.tiles, twins
        self._writer = writer
        self.extended = cache(self._extended)
        self._chain = cache(self._link_chain)
        self._striping = cache(self._link_striping)
        self._cascade = cache(self._link_cascade)
        self._member = cache(CascadeMember)
        self._routing = cache(self._route_member)
        self._between = cache(hierarchy.between)
        self._reads_all_rows = cache(_reads_all_rows)
        self._scratch = cache(lambda member: hierarchy.usage(member.buffers))
        self._kinds = cache(self._kinds_of_stripes)
        self._least_needy = cache(least_needy)
        self._samples: dict[Hashable, TaskTile] = {}
        self._ideal_stripes = cache(self._sum_ideal_stripes)
        self._member_bound = cache(self._cycles_of_member)

    def _extended(
        self,
        before: Chain | None,
        task: NpuTask,
        chained: int | None,
        resident: Resident,
        weights_home: Memory | None,
    ) -> Chain:
        """The chain with one more task. A tensor within it is not resident, but in a rolling buffer."""
        twin = self._twins.first(task)
        homes = {stream: access.buffer.memory(resident) for stream, access in task.streams.items()}
        if before and chained is not None:
            rolling = self._between(before.task, twin, chained)
            assert rolling is not None
            homes[chained] = rolling
        if task.weights:
            homes[WEIGHTS] = weights_home or task.weights.memory
        reads_spilled = not before and any(
            homes[stream] is Memory.EXTERNAL and not access.buffer.pinned
            for stream, access in task.maps.items()
        )
        return self._chain(before, twin, chained, tuple(homes.items()), reads_spilled)

    def _link_chain(
        self,
        before: Chain | None,
        task: NpuTask,
        chained: int | None,
        homes: tuple[tuple[int, Memory], ...],
        reads_spilled: bool,
    ) -> Chain:
        height = task.output.shape[ROW_AXIS]
        computing = self._tiles.least_for_task(task)
        computing += ceil_div(height, max(STRIPE_ROWS)) * self._bounds.operation_delay(task)
        fetched = self._tiles.needed_bytes(task, WEIGHTS) if (WEIGHTS, Memory.EXTERNAL) in homes else 0
        tables = sum(load.destination.region.size for load in task.table_loads)
        spilled_height = before.spilled_height if before else height if reads_spilled else math.inf
        if before and chained is not None:
            tables, height = tables + before.table_bytes, max(height, before.height)
            # Rows that no task reads are never computed, so the bound then starts afresh.
            if self._reads_all_rows(task, chained):
                computing, fetched = computing + before.computing, fetched + before.fetched
        return Chain(before, task, chained, dict(homes), computing, fetched, tables, height, spilled_height)

    def for_chain(self, chain: Chain, result: Memory, site: StageSite) -> CandidateSet:
        """`result` is where the last task's result lies, unless that is pinned."""
        pinned = site.tasks[-1].output.buffer.pinned
        if (key := (result, pinned)) not in chain.candidates:
            is_spilled, result = result is Memory.EXTERNAL and not pinned, pinned or result
            written = chain.task.output.type.nbytes if result is Memory.EXTERNAL else 0
            bound = max(chain.computing, self._bounds.transfers.bus_cycles(max(chain.fetched, written)))
            group = CandidateGroup(bound, partial(self._list_heights, chain, result, is_spilled))
            has_room = chain.table_bytes <= self._hierarchy.target.support.table_ram_bytes
            chain.candidates[key] = CandidateSet(site, [group] if has_room else [])
        return chain.candidates[key]

    def _list_heights(self, chain: Chain, result: Memory, is_spilled: bool) -> Iterator[CandidateGroup]:
        """Stripes that are taller than every tensor would only repeat a candidate.

        A cascade that keeps whole tensors of some height on chip gains little by spilling one more.
        """
        spilled_height = min(
            chain.spilled_height, chain.task.output.shape[ROW_AXIS] if is_spilled else math.inf
        )
        for rows in STRIPE_ROWS:
            if rows < min(2 * chain.height, spilled_height):
                striping = self._striping_of(chain, rows)
                members = partial(self._list_routes, chain, result, rows)
                bounds = NO_BOUNDS if striping.ideal else map(self._with_ideal_memories, [striping])
                yield CandidateGroup(striping.least, members, bounds)

    def _striping_of(self, last: Chain, rows: int) -> _Striping:
        striping, chain = self._striping(last.task, last.chained, None, rows), last.before
        while chain:
            striping, chain = self._striping(chain.task, chain.chained, striping, rows), chain.before
        return striping

    def _link_striping(
        self, task: NpuTask, chained: int | None, tail: _Striping | None, rows: int
    ) -> _Striping:
        if tail and tail.chained is not None:
            consumer = tail.task.access_pattern[tail.chained][ROW_AXIS]
            stripes = stripes_of(task, rows, consumer, tail.stripes)
            in_order = tail.starts_in_order and bool(tail.stripes and consumer.under(tail.stripes[0]))
        else:
            stripes, in_order = stripes_of(task, rows, None, ()), True
        makes_all_rows = sum(map(len, stripes)) == task.output.shape[ROW_AXIS]
        least = self._tiles.least_for_task(task) if makes_all_rows else 0
        least += len(stripes) * self._bounds.operation_delay(task)
        return _Striping(task, chained, stripes, tail, least, in_order)

    def _with_ideal_memories(self, striping: _Striping) -> float:
        if striping.ideal is None:
            rest = self._with_ideal_memories(striping.tail) if striping.tail else 0
            striping.ideal = self._ideal_stripes(striping.task, striping.stripes) + rest
        return striping.ideal

    def _sum_ideal_stripes(self, task: NpuTask, stripes: Stripes) -> float:
        cycles = sum(
            [count * sum(self._tiles.ideal_cost(tile)) for tile, count in self._kinds(task, stripes)]
        )
        return cycles + len(stripes) * self._bounds.operation_delay(task)

    def _list_routes(self, last: Chain, result: Memory, rows: int) -> Iterator[StageCandidate]:
        direct, buffered = (self._cascade_of(last, result, rows, each) for each in (False, True))
        for cascade in dict.fromkeys([direct, buffered]) if direct and buffered else ():
            yield StageCandidate(
                cascade.scratch,
                partial(self._write, cascade),
                map(self._with_memories, [cascade]),
                effort=_TIMED_EFFORT,
            )

    def _cascade_of(self, last: Chain, result: Memory, rows: int, buffers_weights: bool) -> _Cascade | None:
        """None if some stream has no route."""
        cascade, chain = None, last
        while routing := self._routing(chain, result, buffers_weights):
            cascade = self._cascade(chain.task, chain.chained, routing, cascade, rows)
            if chain.before is None or chain.chained is None:
                return cascade
            result = chain.homes[chain.chained]
            chain = chain.before
        return None

    def _route_member(self, chain: Chain, result: Memory, buffers_weights: bool) -> Routing | None:
        homes = chain.homes | {OUTPUT: result}
        return self._hierarchy.routing(chain.task, homes, {WEIGHTS} if buffers_weights else ())

    def _link_cascade(
        self, task: NpuTask, chained: int | None, routing: Routing, tail: _Cascade | None, rows: int
    ) -> _Cascade:
        member = self._member(task, rows, chained, routing)
        striping = self._striping(task, chained, tail.striping if tail else None, rows)
        scratch = self._scratch(member)
        return _Cascade(member, striping, tail, plus(scratch, tail.scratch) if tail else scratch)

    def _write(self, first: _Cascade, site: StageSite, _: bool) -> list[Command]:
        members = [
            self._member(task, each.member.rows, each.member.chained, each.member.routing)
            for task, each in zip(site.tasks, _from(first), strict=True)
        ]
        return self._writer.cascade(members, site.resident)

    def _with_memories(self, first: _Cascade) -> float:
        """The tightest bound, from the timing model's cost of each stripe."""
        total = longest = fetched = queued = 0.0
        in_flight = self._hierarchy.target.npu.control.operations_in_flight
        for each in _from(first):
            own = each.bound = each.bound or self._member_bound(each.member, each.striping.stripes)
            if own.loading and first.striping.starts_in_order:
                # Weights are fetched just before their first use, hidden only by the stripes then in flight.
                # They are fetched only once the weights before them have arrived.
                queued += own.loading
                total = max(total + max(own.loading - in_flight * longest, 0), queued)
            total += own.total
            longest, fetched = max(longest, own.longest), fetched + own.fetched
        return max(total, self._bounds.transfers.bus_cycles(fetched))

    def _cycles_of_member(self, member: CascadeMember, stripes: Stripes) -> _MemberBound:
        total = longest = 0.0
        routing, nbytes = member.routing, member.slot_sizes.get(WEIGHTS, 0) if stripes else 0
        for tile, count in self._kinds(member.task, stripes):
            cost = self._tiles.cost(tile, routing.ends, routing.buffered - {WEIGHTS})
            total += count * (cost.refill + cost.steady + cost.drain)
            longest = max(longest, cost.issue + cost.fill + cost.steady + cost.drain)
        loading = self._bounds.transfers.loading(routing.routes[WEIGHTS], nbytes) if nbytes else 0
        return _MemberBound(total, longest, loading, nbytes if WEIGHTS in routing.external else 0)

    def _kinds_of_stripes(self, task: NpuTask, stripes: Stripes) -> list[tuple[TaskTile, int]]:
        """For each kind of stripe, one that reads least, and how many are of that kind."""
        deps, kinds = task.dependences_along(ROW_AXIS), []
        for rows, count in self._least_needy(deps, None, stripes):
            if (key := (task, len(rows), *[len(dep.under(rows)) for dep in deps])) not in self._samples:
                self._samples[key] = stripe(task, rows)
            kinds.append((self._samples[key], count))
        return kinds


def _from(first: _Cascade) -> Iterator[_Cascade]:
    cascade: _Cascade | None = first
    while cascade:
        yield cascade
        cascade = cascade.tail


def _reads_all_rows(task: NpuTask, stream: int) -> bool:
    dep, rows = task.access_pattern[stream][ROW_AXIS], range(task.output.shape[ROW_AXIS])
    return len({at for row in rows for at in dep.under(range(row, row + 1))}) == dep.extent
