"""Lower bounds on a whole stage's cycles, with which the planner prunes candidates without emitting them.

Each follows from a rule of `machine/timing/queues.py`. A bound that is too low only costs planning time. One
that is too high could hide the best plan at some sizes of memory, so none may be a mere estimate.
"""

from collections import Counter
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from npu_sim.compiler.hierarchy import Hierarchy, Route, Routing
from npu_sim.compiler.scheduling.tile_bounds import TileBounds, TransferBound
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Streams
from npu_sim.compiler.tiling.bands import ArrayBuffer, BankSplit
from npu_sim.compiler.tiling.buffering import BufferingScheme
from npu_sim.compiler.tiling.cascades import ROW_AXIS, STRIPE_ROWS, Cascade, CascadeMember, stripe
from npu_sim.compiler.tiling.tiles import TaskTile, Tiling
from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.bus import MemoryDemand, latency, memory_spec
from npu_sim.machine.timing.cost_cache import cost_model
from npu_sim.machine.timing.pipeline import issue_cycles
from npu_sim.machine.timing.traffic import Traffic
from npu_sim.target.engine import MAIN_ENGINE

Moves = tuple[tuple[Route, int], ...]
"""Transfers, each as the memories that it passes in turn and its bytes."""


class _ComputeBound(NamedTuple):
    """Lower bounds on the steady-state cycles of all of a tiling's operations, and of the last one."""

    total: float
    last: float


class _MemberBound(NamedTuple):
    """Lower bounds on one member of a cascade."""

    total: float
    longest: float
    """The cycles of the longest stripe, from its issue to its end."""
    loading: float
    """The cycles to load the weights into their slot."""


class _Hop(NamedTuple):
    """One transfer of a buffered stream: the outer of its two memories, and its least fill and drain."""

    outer: Memory
    fill: float
    drain: float

    @property
    def delay(self) -> float:
        return self.fill + self.drain


class _Stream(NamedTuple):
    """A buffered stream. Its hop at its home and its hop at its engine are the same, unless it is relayed."""

    bound: TransferBound
    writes: bool
    far: _Hop
    near: _Hop
    is_relayed: bool


class StageBounds:
    def __init__(self, hierarchy: Hierarchy) -> None:
        self._target = target = hierarchy.target
        self._tiles, control = TileBounds(target), target.npu.control
        self._external_rate = memory_spec(Memory.EXTERNAL, target).bytes_per_cycle
        self._specs = {memory: memory_spec(memory, target) for memory in map(Memory, target.memories)}
        # Several DMA engines work side by side, so their times do not add up.
        self._dma_engines = len(hierarchy.dma_engines)
        carriers = [target.engines[name] for name in hierarchy.dma_engines]
        self._dma_start = control.dma_cycles + min(each.start_cycles for each in carriers)
        self._dma_channels = max(each.count for each in carriers)
        has_own_window = any(each.reads_in_flight for each in carriers) or self._dma_channels > 1
        self._dma_buffer_bytes = None if has_own_window else target.npu.bus.dma_buffer_bytes
        self._operation_issue = issue_cycles(target, control.operation_bytes)
        self._dma_issue = issue_cycles(target, control.dma_bytes)
        self._hops = cache(self._hops_of)
        self._dma_cycles = cache(self._steady_dma_cycles)
        self._computing = cache(self._compute_bound)
        self.of_group = cache(self._of_group)
        self._scheme = cache(self._of_scheme)
        self._kinds = cache(self._kinds_of_stripes)
        self._chain = cache(self._least_of_chain)
        self.of_cascade = cache(self._of_cascade)
        self._operation_delay = cache(self._least_operation_delay)
        self._stripes: dict[tuple[NpuTask, tuple[int, ...]], TaskTile] = {}
        self._member = cache(self._cycles_of_member)
        self._costed = cache(lambda cascade: self._member(cascade.member, cascade.stripes))

    def of_traffic(self, task: NpuTask, routing: Routing, prefetched: int, prefetches: Moves) -> float:
        """A bandwidth bound for all candidates of a task that prefetches these weights for later ones."""
        read, written = self._needed_bytes(task, routing.external, prefetched)
        sizes = {s: sum(self._needed_bytes(task, frozenset({s}), prefetched)) for s in routing.buffered}
        on_chip = self._on_chip_cycles(_moves(routing, sizes) + prefetches)
        return max(self._bus_cycles(max(read + _fetched(prefetches), written)), on_chip)

    def _on_chip_cycles(self, moves: Moves) -> float:
        """The time for which these transfers occupy the busiest on-chip memory."""
        if len(self._specs) <= 2:
            return 0  # With only two memories, this seldom prunes enough to repay its time.
        busy: Counter[tuple[Memory, bool]] = Counter()
        for route, nbytes in moves:
            for source, destination in pairwise(route):
                busy[source, False] += nbytes
                busy[destination, self._specs[destination].duplex] += nbytes
        cycles = (
            n / self._specs[at].bytes_per_cycle for (at, _), n in busy.items() if at is not Memory.EXTERNAL
        )
        return max(cycles, default=0)

    def of_self_loading(self, tiling: Tiling, routing: Routing) -> float:
        """A quick bound for an array that loads its own input. Weights may stay, so they are left out."""
        control = self._target.npu.control
        start = control.operation_cycles + latency(routing.routes[0][-1], self._target)
        rounds = tiling.count // control.operations_in_flight
        return max(rounds * start, self._tiles.least_for_task(tiling.task))

    def of_sampled_self_loading(
        self, tiling: Tiling, routing: Routing, buffer: ArrayBuffer, split: BankSplit
    ) -> float:
        """A tighter one, from sample tiles that each find their weights in the banks if those hold them."""
        total, runs_alone = 0, self._target.npu.control.operations_in_flight == 1
        for tile, count in self._tiles.samples(tiling):
            first, *streamed = self._tiles.computes(tile, routing.ends, routing.buffered - {WEIGHTS})
            cost = cost_model(self._target).of_chain([buffer.stated(first, first, split), *streamed])
            total += count * (cost.steady + runs_alone * (cost.fill + cost.drain))
        return total

    def _hops_of(self, route: Route, writes: bool) -> list[_Hop]:
        """From the stream's home to its engine."""
        hops = []
        for outer, inner in pairwise(route):
            source, destination = (inner, outer) if writes else (outer, inner)
            fill = self._dma_start + latency(source, self._target)
            hops.append(_Hop(outer, fill, latency(destination, self._target, writes=True)))
        return hops

    def _delay(self, routing: Routing, stream: int) -> float:
        """The least time from a stream's home to its engine, or back. Each hop waits for the one before."""
        return sum(hop.delay for hop in self._hops(routing.routes[stream], stream == OUTPUT))

    def _of_group(self, task: NpuTask, routing: Routing, prefetched: int, double: bool) -> float:
        """A bound for every tiling that takes these routes."""
        buffered, fetched = routing.buffered, routing.buffered & routing.external
        first = [s for s in buffered - {OUTPUT, WEIGHTS} if self._tiles.is_read_first(task, s)]
        first += [WEIGHTS] if WEIGHTS in buffered and not prefetched else []
        before = max((self._delay(routing, stream) for stream in first), default=0)
        after = self._delay(routing, OUTPUT)
        computing = self._tiles.least_for_task(task)
        loaded, _ = self._needed_bytes(task, fetched, prefetched)
        cycles = max(before + computing, self._bus_cycles(loaded)) + after
        if not double:
            # Single buffering overlaps no last hop with compute, except for weights after prefetched ones.
            in_turn = frozenset(stream for stream in fetched if len(routing.routes[stream]) == 2)
            nbytes = self._needed_bytes(task, in_turn - {WEIGHTS} if prefetched else in_turn, prefetched)
            cycles = max(cycles, computing + self._bus_cycles(max(nbytes)))
        return cycles + self._operation_delay(task, routing.direct)

    def _needed_bytes(self, task: NpuTask, streams: Streams, prefetched: int) -> tuple[int, int]:
        """The bytes of these streams that the stage must read, and write."""
        nbytes = {stream: self._tiles.needed_bytes(task, stream) for stream in streams}
        if prefetched and task.weights and WEIGHTS in nbytes:
            nbytes[WEIGHTS] = max(nbytes[WEIGHTS] - task.weights.size(range(prefetched)), 0)
        written = nbytes.pop(OUTPUT, 0)
        return sum(nbytes.values()), written

    def of_scheme(
        self, routing: Routing, head: Memory | None, prefetches: Moves, scheme: BufferingScheme, costed: bool
    ) -> float:
        """One scheme's bound. If `costed`, sample tiles go through the timing model: tighter, but slower.

        `head` is the memory that has the weights of the tiling's prefetched channels.
        """
        cycles, fetched = self._scheme(scheme, routing, head, costed)
        return max(cycles, self._bus_cycles(fetched + _fetched(prefetches))) if prefetches else cycles

    def _of_scheme(
        self, scheme: BufferingScheme, routing: Routing, head: Memory | None, costed: bool
    ) -> tuple[float, float]:
        """A scheme's bound without prefetches, and the bytes that it reads from external memory."""
        tiling, control = scheme.tiling, self._target.npu.control
        computing = self._computing(tiling, routing, head) if costed else self._computing(tiling)
        streams = {}
        for stream in routing.buffered:
            hops, bound = (
                self._hops(routing.routes[stream], stream == OUTPUT),
                self._tiles.transfers_of(tiling, stream),
            )
            streams[stream] = _Stream(bound, stream == OUTPUT, hops[0], hops[-1], len(hops) > 1)
        loads = [each for each in streams.values() if not each.writes]
        operation = self._operation_delay(tiling.task, finishes=not tiling.terms)

        # A command is read while the one before it runs, unless the queues drained in between.
        transfers = sum(each.bound.transfers for each in streams.values())
        gap = min([operation, *(hop.delay for each in streams.values() for hop in (each.far, each.near))])
        issuing = (tiling.count - 1) * min(self._operation_issue, gap)
        issuing += max(transfers - 1, 0) * min(self._dma_issue, gap)

        cycles = max(
            self._as_pipeline(loads, streams.get(OUTPUT), computing) + operation,
            self._through_slots(scheme, streams, operation) + computing.total / (1 + scheme.double),
            issuing,
            self._on_chip_cycles(
                _moves(routing, {at: int(each.bound.nbytes) for at, each in streams.items()})
            ),
        )
        fetched = _external_bytes(loads) + tiling.count * control.operation_bytes
        return max(cycles, self._bus_cycles(fetched)), fetched

    def _as_pipeline(self, loads: list[_Stream], saves: _Stream | None, computing: _ComputeBound) -> float:
        """However well transfers overlap operations, the first loads and the last save are exposed."""
        before = after = arriving = saving = 0.0
        fill = min((each.far.fill for each in loads), default=0)
        drain = min((each.far.drain for each in loads), default=0)
        if any(each.bound.first_bytes for each in loads):
            first = sum(each.bound.first_bytes for each in loads if each.far.outer is Memory.EXTERNAL)
            before = max(fill, self._bus_cycles(first)) + drain
        if saves:
            last = TransferBound(1, saves.bound.last_bytes)
            after = (
                saves.far.delay + self._dma_cycles(last, True, saves.far.outer) + self._relaying(saves, last)
            )
            saving = self._dma_cycles(saves.bound, True, saves.far.outer)
        if count := sum(each.bound.transfers for each in loads):
            # The last tile is computed after all loads, and at most `in_flight` loads overlap.
            in_flight = self._target.npu.control.dmas_in_flight * self._dma_engines
            own = [self._dma_cycles(each.bound, False, each.far.outer) for each in loads]
            steady = sum(own) if self._dma_engines == 1 else max(own)
            arriving = max(
                steady + fill + drain,
                steady / in_flight + ceil_div(count, in_flight) * (fill + drain),
                self._bus_cycles(_external_bytes(loads)) + drain,
            )
        # No command is issued while a relayed stream's second hop waits for its first.
        blocked = (
            each.bound.transfers * hop.delay + self._dma_cycles(each.bound, each.writes, hop.outer)
            for each in filter(None, [*loads, saves])
            for hop in [each.near if each.writes else each.far]
            if each.is_relayed
        )
        return max(max(before + computing.total, arriving + computing.last) + after, saving, *blocked)

    def _relaying(self, stream: _Stream, transfer: TransferBound) -> float:
        """The time of one transfer's hop at its engine, if that is not its only one."""
        if not stream.is_relayed:
            return 0
        return stream.near.delay + self._dma_cycles(transfer, stream.writes, stream.near.outer)

    def _through_slots(self, scheme: BufferingScheme, streams: dict[int, _Stream], operation: float) -> float:
        """The cycles besides compute that slot reuse serialises: a slot is loaded, used and stored in turn.

        Double buffering alternates between two slots, which at best halves this.
        """
        if scheme.tiling.prefetched and (weights := streams.get(WEIGHTS)) and weights.bound.transfers:
            # The slot is free while the prefetched weights are in use, so its first load may be hidden.
            hidden = scheme.tiling.usage(WEIGHTS).slot_bytes
            rest = TransferBound(weights.bound.transfers - 1, max(weights.bound.nbytes - hidden, 0))
            streams = streams | {WEIGHTS: weights._replace(bound=rest)}
        own = {at: self._dma_cycles(each.bound, each.writes, each.near.outer) for at, each in streams.items()}
        loading, saving = sum(own.values()) - own.get(OUTPUT, 0), own.get(OUTPUT, 0)
        bounds = [0.0]
        for at, (each, writes, _, hop, _) in streams.items():
            filling, draining = each.transfers * hop.fill, each.transfers * (hop.drain + operation)
            if scheme.double or self._dma_engines > 1:
                bounds.append((filling + own[at] + draining) / (1 + scheme.double))
            else:
                on_bus = self._bus_cycles(each.nbytes) if hop.outer is Memory.EXTERNAL else 0
                bounds.append(max(filling + (saving if writes else loading), on_bus) + draining)
                bounds.append(loading + saving + each.transfers * operation)
        return max(bounds)

    def _compute_bound(
        self, tiling: Tiling, routing: Routing | None = None, head: Memory | None = None
    ) -> _ComputeBound:
        total = steady = 0.0
        for tile, count in self._tiles.samples(tiling):
            if routing is None:
                steady = self._tiles.least_steady(tile)
            else:
                ends = routing.ends
                if head and tile.box[-1].start < tiling.prefetched:
                    ends = frozenset((dict(ends) | {WEIGHTS: head}).items())
                steady = self._tiles.cost(tile, ends, routing.buffered - {WEIGHTS}).steady
            total += count * steady
        return _ComputeBound(total, steady)

    def _steady_dma_cycles(self, stream: TransferBound, writes: bool, memory: Memory) -> float:
        """The steady-state cycles of a stream's DMAs. The cost is convex in size, so equal sizes bound it."""
        if not (stream.transfers and stream.nbytes):
            return 0
        spec, buffer_bytes = memory_spec(memory, self._target), self._dma_buffer_bytes
        nbytes = max(stream.nbytes, stream.runs * spec.beat_bytes) / stream.transfers
        requests = max(stream.runs / stream.transfers, nbytes / spec.burst_bytes, 1)
        cycles = MemoryDemand(self._target, self._dma_channels).add(memory, Traffic(nbytes, requests), writes)
        if buffer_bytes and not writes:
            cycles = max(cycles, (nbytes / buffer_bytes - 1) * latency(memory, self._target))
        return stream.transfers * cycles

    def _least_operation_delay(
        self, task: NpuTask, direct: Streams = frozenset(), finishes: bool = True
    ) -> float:
        """The least fill and drain of an operation whose `direct` maps lie in external memory.

        Other engines have start-up times of their own.
        """
        if task.engine != MAIN_ENGINE:
            return 0

        def least(is_external: bool, writes: bool) -> float:
            memories = [Memory.EXTERNAL] if is_external else list(self._specs)
            return min(latency(memory, self._target, writes) for memory in memories)

        reading = max((least(stream in direct, writes=False) for stream in task.maps), default=0)
        writing = least(OUTPUT in direct, writes=True) if finishes else 0
        return self._target.npu.control.operation_cycles + reading + writing

    def _bus_cycles(self, nbytes: float) -> float:
        return nbytes / self._external_rate

    def of_chain(self, finest: Cascade) -> float:
        """A bound for every cascade of these tasks. `finest` has one-row stripes, so it skips most rows."""
        computing, fetched, written = self._chain(finest)
        return max(computing, self._bus_cycles(max(fetched, written)))

    def _least_of_chain(self, finest: Cascade) -> tuple[float, int, int]:
        """The cycles of the operations, and the bytes read from and written to external memory."""
        computing, fetched, written = self._chain(finest.tail) if finest.tail else (0, 0, 0)
        member, rows = finest.member, len(finest.stripes)
        task, external = member.task, member.routing.external
        computing += self._tiles.least_for_task(task) * rows / task.output.shape[ROW_AXIS]
        computing += ceil_div(rows, max(STRIPE_ROWS)) * self._operation_delay(task, member.routing.direct)
        fetched += self._tiles.needed_bytes(task, WEIGHTS) if WEIGHTS in external and rows else 0
        return computing, fetched, written + (task.output.type.nbytes if OUTPUT in external else 0)

    def _of_cascade(self, cascade: Cascade) -> float:
        """Each stripe waits for the results of the one before, so their times add up."""
        member, task = cascade.member, cascade.member.task
        own = sum(
            count * self._tiles.least_steady(tile) for tile, count in self._kinds(task, cascade.stripes)
        )
        own += len(cascade.stripes) * self._operation_delay(task, member.routing.direct)
        return own + (self.of_cascade(cascade.tail) if cascade.tail else 0)

    def of_costed_cascade(self, cascade: Cascade) -> float:
        """A tighter but slower bound than `of_cascade`, from the timing model's cost of each stripe."""
        total = longest = fetched = 0.0
        in_flight = self._target.npu.control.operations_in_flight
        for each in cascade:
            own = self._costed(each)
            # Weights are fetched just before their first use, hidden only by the stripes then in flight.
            total += own.total + max(own.loading - in_flight * longest, 0)
            longest = max(longest, own.longest)
            if each.stripes and WEIGHTS in each.member.routing.external:
                fetched += each.member.slot_sizes.get(WEIGHTS, 0)
        return max(total, self._bus_cycles(fetched))

    def _cycles_of_member(self, member: CascadeMember, stripes: tuple[range, ...]) -> _MemberBound:
        total = longest = loading = 0.0
        for tile, count in self._kinds(member.task, stripes):
            cost = self._tiles.cost(tile, member.routing.ends, member.routing.buffered - {WEIGHTS})
            total += count * (cost.refill + cost.steady + cost.drain)
            longest = max(longest, cost.issue + cost.fill + cost.steady + cost.drain)
        if stripes and (nbytes := member.slot_sizes.get(WEIGHTS, 0)):
            hops = self._hops(member.routing.routes[WEIGHTS], False)
            loading = sum(
                hop.delay + self._dma_cycles(TransferBound(1, nbytes), False, hop.outer) for hop in hops
            )
        return _MemberBound(total, longest, loading)

    def _kinds_of_stripes(self, task: NpuTask, stripes: tuple[range, ...]) -> list[tuple[TaskTile, int]]:
        """Group stripes by their numbers of output and input rows. Returns a sample and a count for each."""
        deps = task.dependences_along(ROW_AXIS)
        kinds = [(len(rows), *[len(dep.under(rows)) for dep in deps]) for rows in stripes]
        for kind, rows in zip(kinds, stripes, strict=True):
            if (task, kind) not in self._stripes:
                self._stripes[task, kind] = stripe(task, rows)
        return [(self._stripes[task, kind], count) for kind, count in Counter(kinds).items()]


def _moves(routing: Routing, sizes: dict[int, int]) -> Moves:
    return tuple((routing.routes[at][:: -1 if at == OUTPUT else 1], nbytes) for at, nbytes in sizes.items())


def _fetched(moves: Moves) -> int:
    return sum(nbytes for route, nbytes in moves if route[0] is Memory.EXTERNAL)


def _external_bytes(loads: list[_Stream]) -> float:
    return sum(each.bound.nbytes for each in loads if each.far.outer is Memory.EXTERNAL)
