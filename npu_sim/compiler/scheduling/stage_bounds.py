"""Lower bounds on a whole stage's cycles, with which the planner prunes candidates without emitting them.

Each follows from a rule of `machine/timing/queues.py`. A bound that is too low only costs planning time. One
that is too high could hide the best plan at some sizes of memory, so none may be a mere estimate.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from npu_sim.compiler.hierarchy import Hierarchy, Route, Routing
from npu_sim.compiler.scheduling.tile_bounds import ComputeBound, TileBounds, TransferBound
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Streams
from npu_sim.compiler.tiling.bands import ArrayBuffer, BankSplit
from npu_sim.compiler.tiling.buffering import BufferingScheme
from npu_sim.compiler.tiling.tiles import Tiling
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.bus import MemoryDemand, latency, memory_spec
from npu_sim.machine.timing.cost_cache import CostModel
from npu_sim.machine.timing.pipeline import issue_cycles
from npu_sim.machine.timing.traffic import Traffic
from npu_sim.target.engine import MAIN_ENGINE

Moves = tuple[tuple[Route, int], ...]
"""Transfers, each as the memories that it passes in turn and its bytes."""


class GroupBound(NamedTuple):
    """A bound for every tiling that takes the same routes, in terms of the cycles of its operations."""

    exposed: float
    """The transfers that no operation hides."""
    delay: float
    """The least fill and drain of an operation."""
    least: float
    """The bound, whatever the operations take."""
    loading: float
    """Until the DMA has read all that the operations need."""


class _SchemeBound(NamedTuple):
    """A bound for one scheme, in terms of the cycles of its operations."""

    exposed: float
    """The transfers before the first operation and after the last."""
    around_last: float
    """All loads, and the last store."""
    serialised: float
    """What the reuse of slots adds to the operations, or to half of them if it has two."""
    delay: float
    least: float
    fetched: float
    """The bytes that it reads from external memory."""
    queued: float
    """How long its transfers keep the DMA from prefetching."""
    lag: int
    """How many operations may be unfinished when a prefetch is issued, the last tile's included."""


class PrefetchBound(NamedTuple):
    """What a stage's prefetches for later tasks add to its bounds."""

    moves: Moves
    spread: tuple[bool, ...]
    """Which of them go in pieces."""
    fetched: int
    """Their bytes in external memory."""
    queued: float
    """The steady state of those that go whole, in the one DMA queue behind the last tile's loads."""
    longest: float
    """The slowest of those, from its issue to its end."""


class _TransferTimes(NamedTuple):
    """Lower bounds on the cycles of a scheme's transfers."""

    first_loads: float
    all_loads: float
    last_save: float
    slowest_stream: float
    queued: float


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
        self._hierarchy = hierarchy
        self._target = target = hierarchy.target
        self.tiles, control = TileBounds(target), target.npu.control
        self._external_rate = memory_spec(Memory.EXTERNAL, target).bytes_per_cycle
        self._specs = {memory: memory_spec(memory, target) for memory in map(Memory, target.memories)}
        # With only two memories, a bound on the SRAM's traffic seldom prunes enough to repay its time.
        self._has_several_on_chip = len(self._specs) > 2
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
        self.of_prefetches = cache(self._of_prefetches)
        self.of_group = cache(self._of_group)
        self._scheme = cache(self._of_scheme)
        self._needed_bytes = cache(self._sum_needed_bytes)
        self.operation_delay = cache(self._least_operation_delay)
        self._tables = cache(self._table_cycles)

    def _of_prefetches(self, moves: Moves, spread: tuple[bool, ...]) -> PrefetchBound:
        whole = [move for move, is_spread in zip(moves, spread, strict=True) if not is_spread]
        queued = sum(self._dma_cycles(TransferBound(1, nbytes), False, route[0]) for route, nbytes in whole)
        longest = max((self.loading_cycles(*move) for move in whole), default=0)
        return PrefetchBound(moves, spread, _fetched(moves), queued if self._dma_engines == 1 else 0, longest)

    def of_traffic(
        self, task: NpuTask, routing: Routing, prefetched: int, prefetches: PrefetchBound
    ) -> float:
        """A bandwidth bound for all candidates of a task that prefetches these weights for later ones."""
        read, written = self._needed_bytes(task, routing.external, prefetched)
        cycles = max(self.bus_cycles(max(read + prefetches.fetched, written)), prefetches.longest)
        if not self._has_several_on_chip:
            return cycles
        sizes = {s: sum(self._needed_bytes(task, frozenset({s}), prefetched)) for s in routing.buffered}
        return max(cycles, self._on_chip_cycles(_moves(routing, sizes) + prefetches.moves))

    def _on_chip_cycles(self, moves: Moves) -> float:
        """The time for which these transfers occupy the busiest on-chip memory."""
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
        return max(rounds * start, self.tiles.least_for_task(tiling.task))

    def of_sampled_self_loading(
        self, tiling: Tiling, routing: Routing, buffer: ArrayBuffer, split: BankSplit
    ) -> Iterator[float]:
        """A tighter one, from sample tiles that each find their weights in the banks if those hold them."""
        total, runs_alone = 0, self._target.npu.control.operations_in_flight == 1
        for tile, count in self.tiles.samples(tiling):
            first, *streamed = self.tiles.computes(tile, routing.ends, routing.buffered - {WEIGHTS})
            cost = CostModel(self._target).of_chain([buffer.stated(first, first, split), *streamed])
            total += count * (cost.steady + runs_alone * (cost.fill + cost.drain))
        yield total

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

    def loading_cycles(self, route: Route, nbytes: int) -> float:
        """The least time for one transfer to take a route."""
        hops = self._hops(route, False)
        return sum(hop.delay + self._dma_cycles(TransferBound(1, nbytes), False, hop.outer) for hop in hops)

    def _table_cycles(self, task: NpuTask) -> float:
        """A lone operation waits for its table. In a chain, the first tile may stop short of its user."""
        if task.streamed or not task.table_loads:
            return 0
        return self.tiles.copying(self._hierarchy.carried(task.table_loads[0]))

    def _of_group(self, task: NpuTask, routing: Routing, prefetched: int, double: bool) -> GroupBound:
        buffered, fetched = routing.buffered, routing.buffered & routing.external
        first = [s for s in buffered - {OUTPUT, WEIGHTS} if self.tiles.is_read_first(task, s)]
        first += [WEIGHTS] if WEIGHTS in buffered and not prefetched else []
        before = max([self._tables(task), *[self._delay(routing, stream) for stream in first]])
        after, delay = self._delay(routing, OUTPUT), self.operation_delay(task, routing.direct)
        exposed, loaded = before + after, self._needed_bytes(task, fetched, prefetched)[0]
        loading = {s: self._reading(task, routing, s, prefetched) for s in buffered - {OUTPUT}}
        if not double:
            # Single buffering overlaps no last hop with compute, except for weights after prefetched ones.
            in_turn = {
                s for s in fetched if len(routing.routes[s]) == 2 and not (prefetched and s == WEIGHTS)
            }
            nbytes = self._needed_bytes(task, frozenset(in_turn), prefetched)
            exposed = max([exposed, self.bus_cycles(max(nbytes)), *[loading.get(s, 0) for s in in_turn]])
        reading = max(loading.values(), default=0)
        least = max(exposed + self.tiles.least_for_task(task), max(self.bus_cycles(loaded), reading) + after)
        return GroupBound(exposed, delay, least + delay, reading)

    def _reading(self, task: NpuTask, routing: Routing, stream: int, prefetched: int) -> float:
        """The DMA needs a round trip for each fill of its buffer. Transfers of one stream never overlap."""
        if not self._dma_buffer_bytes or task.streamed:
            return 0
        nbytes, _ = self._needed_bytes(task, frozenset({stream}), prefetched)
        return nbytes / self._dma_buffer_bytes * latency(routing.routes[stream][0], self._target)

    def _sum_needed_bytes(self, task: NpuTask, streams: Streams, prefetched: int) -> tuple[int, int]:
        """The bytes of these streams that the stage must read, and write."""
        nbytes = {stream: self.tiles.needed_bytes(task, stream) for stream in streams}
        if prefetched and task.weights and WEIGHTS in nbytes:
            nbytes[WEIGHTS] = max(nbytes[WEIGHTS] - task.weights.size(range(prefetched)), 0)
        written = nbytes.pop(OUTPUT, 0)
        return sum(nbytes.values()), written

    def of_issuing(self, tiling: Tiling) -> float:
        """An operation is read while the one before it runs, or else after that one has drained."""
        delay = self.operation_delay(tiling.task, finishes=not tiling.terms)
        return (tiling.count - 1) * min(self._operation_issue, delay)

    def of_scheme(
        self,
        scheme: BufferingScheme,
        routing: Routing,
        head: Memory | None,
        prefetches: PrefetchBound,
        group: GroupBound,
    ) -> Iterator[float]:
        """Ever tighter and slower bounds. `head` has the weights of the prefetched channels."""
        tiling = scheme.tiling
        bound = self._scheme(scheme, routing)
        least = max(
            bound.least, self.bus_cycles(bound.fetched + prefetches.fetched), bound.queued + prefetches.queued
        )

        def given(computing: ComputeBound, ends: float) -> float:
            return max(
                least,
                bound.exposed + computing.total + ends,
                bound.around_last + computing.last + bound.delay,
                bound.serialised + computing.total / (1 + scheme.double),
                computing.total - bound.lag * computing.longest + prefetches.longest,
            )

        if scheme.slots:
            any_tiles = self.tiles.least_for_task(tiling.task)
            yield given(ComputeBound(any_tiles, 0, any_tiles), bound.delay)
        computing = self.tiles.with_ideal_memories(tiling)
        ends = computing.fill + computing.drain
        yield max(group.exposed + computing.total + group.delay + ends, given(computing, bound.delay + ends))
        computing = self.tiles.with_memories(tiling, routing, head)
        yield given(computing, max(bound.delay, computing.fill + computing.drain))

    def _of_scheme(self, scheme: BufferingScheme, routing: Routing) -> _SchemeBound:
        tiling, control = scheme.tiling, self._target.npu.control
        streams = {}
        for stream in routing.buffered:
            hops, bound = (
                self._hops(routing.routes[stream], stream == OUTPUT),
                self.tiles.transfers_of(tiling, stream),
            )
            streams[stream] = _Stream(bound, stream == OUTPUT, hops[0], hops[-1], len(hops) > 1)
        loads = [each for each in streams.values() if not each.writes]
        # A chain whose tiles keep partial sums mostly stops short of its later operands.
        is_each_awaited = not (tiling.terms and tiling.task.streamed)
        direct = routing.direct if is_each_awaited else frozenset()
        operation = self.operation_delay(tiling.task, direct, finishes=not tiling.terms)

        # A command is read while the one before it runs, unless the queues drained in between.
        transfers = sum(each.bound.transfers for each in streams.values())
        gap = min([operation, *(hop.delay for each in streams.values() for hop in (each.far, each.near))])
        issuing = (tiling.count - 1) * min(self._operation_issue, gap)
        issuing += max(transfers - 1, 0) * min(self._dma_issue, gap)

        # The next tile's loads are issued after this one's have arrived, if its operation waits for them all.
        rounds = max((each.bound.transfers for each in loads), default=0) if is_each_awaited else 0
        before, arriving, after, moving, queued = self._as_pipeline(loads, streams.get(OUTPUT), rounds)
        lag = control.operations_in_flight + 1
        # The last tile's transfer waits for a slot, if the tiles before it have used every one.
        in_turn = (
            each.bound.transfers == tiling.count - (at == WEIGHTS and tiling.prefetched > 0)
            for at, each in streams.items()
            if each.bound.transfers > 1 + scheme.double
        )
        if is_each_awaited and any(in_turn):
            lag = 1 + scheme.double
        fetched = _external_bytes(loads) + tiling.count * control.operation_bytes
        least = max(issuing, moving + operation)
        if self._has_several_on_chip:
            sizes = {at: int(each.bound.nbytes) for at, each in streams.items()}
            least = max(least, self._on_chip_cycles(_moves(routing, sizes)))
        exposed = max(before, self._tables(tiling.task)) + after
        serialised = self._through_slots(scheme, streams, operation)
        return _SchemeBound(exposed, arriving + after, serialised, operation, least, fetched, queued, lag)

    def _as_pipeline(self, loads: list[_Stream], saves: _Stream | None, rounds: int) -> _TransferTimes:
        """However well transfers overlap operations, the first loads and the last save are exposed.

        The loads come in at least so many `rounds`, each after the one before has arrived.
        """
        before = after = arriving = saving = queued = 0.0
        fill = min((each.far.fill for each in loads), default=0)
        drain = min((each.far.drain for each in loads), default=0)
        if any(each.bound.first_bytes for each in loads):
            first = sum(each.bound.first_bytes for each in loads if each.far.outer is Memory.EXTERNAL)
            before = max(fill, self.bus_cycles(first)) + drain
        if saves:
            last = TransferBound(1, saves.bound.last_bytes)
            after = (
                saves.far.delay + self._dma_cycles(last, True, saves.far.outer) + self._relaying(saves, last)
            )
            saving = self._dma_cycles(saves.bound, True, saves.far.outer)
        if any(each.bound.transfers for each in loads):
            # The last tile is computed after all loads.
            own = [self._dma_cycles(each.bound, False, each.far.outer) for each in loads]
            steady, later = sum(own) if self._dma_engines == 1 else max(own), max(rounds - 1, 0)
            queued = fill + steady + later * (fill + drain)
            arriving = max(queued, self.bus_cycles(_external_bytes(loads))) + drain
            if saves and self._dma_engines == 1:
                # A save may hide the fill of the loads behind it, but it has a fill of its own.
                queued = max(queued, steady + saving + later * (min(fill, saves.near.fill) + drain))
        # No command is issued while a relayed stream's second hop waits for its first.
        blocked = (
            each.bound.transfers * hop.delay + self._dma_cycles(each.bound, each.writes, hop.outer)
            for each in filter(None, [*loads, saves])
            for hop in [each.near if each.writes else each.far]
            if each.is_relayed
        )
        return _TransferTimes(before, arriving, after, max([saving, *blocked]), queued)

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
                on_bus = self.bus_cycles(each.nbytes) if hop.outer is Memory.EXTERNAL else 0
                bounds.append(max(filling + (saving if writes else loading), on_bus) + draining)
                bounds.append(loading + saving + each.transfers * operation)
        saves, count = streams.get(OUTPUT), scheme.tiling.count
        if saves and scheme.double and self._dma_engines == 1 and not scheme.tiling.terms:
            # A tile's save is issued once it is computed, and all loads of the tile after next come behind.
            loads = [each for each in streams.values() if not each.writes]
            rounds = max((each.bound.transfers for each in loads), default=0)
            fill = min((each.near.fill for each in loads), default=0)
            drain = min((each.near.drain for each in loads), default=0)
            waiting = max(saving + count * saves.near.fill, rounds * fill) + rounds * drain
            bounds.append((loading + waiting + count * operation) / 2)
        return max(bounds)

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

    def bus_cycles(self, nbytes: float) -> float:
        return nbytes / self._external_rate


def _moves(routing: Routing, sizes: dict[int, int]) -> Moves:
    return tuple((routing.routes[at][:: -1 if at == OUTPUT else 1], nbytes) for at, nbytes in sizes.items())


def _fetched(moves: Moves) -> int:
    return sum(nbytes for route, nbytes in moves if route[0] is Memory.EXTERNAL)


def _external_bytes(loads: list[_Stream]) -> float:
    return sum(each.bound.nbytes for each in loads if each.far.outer is Memory.EXTERNAL)
