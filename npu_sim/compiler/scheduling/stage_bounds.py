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
from npu_sim.compiler.scheduling.transfer_bounds import TransferBounds
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Streams
from npu_sim.compiler.tiling.bands import ArrayBuffer, BankSplit
from npu_sim.compiler.tiling.buffering import BufferingScheme
from npu_sim.compiler.tiling.tiles import Tiling
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.bus import latency, memory_spec
from npu_sim.machine.timing.cost_cache import CostModel
from npu_sim.machine.timing.pipeline import issue_cycles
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


class StageBounds:
    def __init__(self, hierarchy: Hierarchy) -> None:
        self._hierarchy = hierarchy
        self._target = target = hierarchy.target
        self.tiles, control = TileBounds(target), target.npu.control
        self.transfers = TransferBounds(hierarchy, self.tiles)
        self._specs = {memory: memory_spec(memory, target) for memory in map(Memory, target.memories)}
        # With only two memories, a bound on the SRAM's traffic seldom prunes enough to repay its time.
        self._has_several_on_chip = len(self._specs) > 2
        self._operation_issue = issue_cycles(target, control.operation_bytes)
        self._dma_issue = issue_cycles(target, control.dma_bytes)
        self.of_prefetches = cache(self._of_prefetches)
        self.of_groups = cache(self._of_groups)
        self._scheme = cache(self._of_scheme)
        self._needed_bytes = cache(self._sum_needed_bytes)
        self.operation_delay = cache(self._least_operation_delay)
        self._latencies = cache(self._least_latency)
        self._tables = cache(self._table_cycles)

    def _of_prefetches(self, moves: Moves, spread: tuple[bool, ...]) -> PrefetchBound:
        whole = [move for move, is_spread in zip(moves, spread, strict=True) if not is_spread]
        transfers = self.transfers
        queued = sum(transfers.steady(TransferBound(1, nbytes), False, route[0]) for route, nbytes in whole)
        longest = max((transfers.loading(*move) for move in whole), default=0)
        return PrefetchBound(
            moves, spread, _fetched(moves), queued if transfers.has_one_queue else 0, longest
        )

    def of_traffic(
        self, task: NpuTask, routing: Routing, prefetched: int, prefetches: PrefetchBound
    ) -> float:
        """A bandwidth bound for all candidates of a task that prefetches these weights for later ones."""
        read, written = self._needed_bytes(task, routing.external, prefetched)
        cycles = max(self.transfers.bus_cycles(max(read + prefetches.fetched, written)), prefetches.longest)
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

    def _table_cycles(self, task: NpuTask) -> float:
        """A lone operation waits for its table. In a chain, the first tile may stop short of its user."""
        if task.streamed or not task.table_loads:
            return 0
        return self.tiles.copying(self._hierarchy.carried(task.table_loads[0]))

    def _of_groups(self, task: NpuTask, routing: Routing, prefetched: int) -> list[GroupBound]:
        """For single buffers and, if any stream is buffered, for double ones."""
        transfers, routes, fetched = self.transfers, routing.routes, routing.buffered & routing.external
        before, after, loading = self._tables(task), transfers.delay(routes[OUTPUT], True), {}
        for stream in routing.buffered - {OUTPUT}:
            loading[stream] = self._reading(task, routing, stream, prefetched)
            if not prefetched if stream == WEIGHTS else self.tiles.is_read_first(task, stream):
                before = max(before, transfers.delay(routes[stream], False))
        reading, delay = max(loading.values(), default=0), self.operation_delay(task, routing.direct)
        moving = max(transfers.bus_cycles(self._needed_bytes(task, fetched, prefetched)[0]), reading) + after
        # Single buffering overlaps no last hop with compute, except for weights after prefetched ones.
        in_turn = frozenset([s for s in fetched if len(routes[s]) == 2 and not (prefetched and s == WEIGHTS)])
        on_bus = transfers.bus_cycles(max(self._needed_bytes(task, in_turn, prefetched)))
        single = max([before + after, on_bus, *[loading.get(stream, 0) for stream in in_turn]])
        computing = self.tiles.least_for_task(task)
        return [
            GroupBound(exposed, delay, max(exposed + computing, moving) + delay, reading)
            for exposed in ((single, before + after) if routing.buffered else (single,))
        ]

    def _reading(self, task: NpuTask, routing: Routing, stream: int, prefetched: int) -> float:
        """The DMA needs a round trip for each fill of its buffer. Transfers of one stream never overlap."""
        if not self.transfers.buffer_bytes or task.streamed:
            return 0
        nbytes, _ = self._needed_bytes(task, frozenset({stream}), prefetched)
        return nbytes / self.transfers.buffer_bytes * latency(routing.routes[stream][0], self._target)

    def _sum_needed_bytes(self, task: NpuTask, streams: Streams, prefetched: int) -> tuple[int, int]:
        """The bytes of these streams that the stage must read, and write."""
        nbytes = {stream: self.tiles.needed_bytes(task, stream) for stream in streams}
        if prefetched and task.weights and WEIGHTS in nbytes:
            nbytes[WEIGHTS] = max(nbytes[WEIGHTS] - task.weights.size(range(prefetched)), 0)
        written = nbytes.pop(OUTPUT, 0)
        return sum(nbytes.values()), written

    def of_counts(self, scheme: BufferingScheme, routing: Routing) -> float:
        """The quickest bound on a scheme, from how many operations and loads of weights it has."""
        tiling, task = scheme.tiling, scheme.tiling.task
        delay = self.operation_delay(task, frozenset(), not tiling.terms)
        # An operation is read while the one before it runs, or else after that one has drained.
        issuing = (tiling.count - 1) * min(self._operation_issue, delay)
        if len(route := routing.routes.get(WEIGHTS, ())) != 2:
            return issuing
        loads, each = tiling.usage(WEIGHTS).transfers, self.transfers.delay(route, False)
        if scheme.double:
            return max(issuing, loads * each)
        # Only the load that follows prefetched weights can overlap an operation.
        in_turn = max(loads - (tiling.prefetched > 0), 0)
        return max(issuing, in_turn * (each + delay) + self.tiles.least_for_task(task))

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
            bound.least,
            self.transfers.bus_cycles(bound.fetched + prefetches.fetched),
            bound.queued + prefetches.queued,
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
            # This one needs no block search. Any one tile may take all of the task's cycles.
            any_tiles = self.tiles.least_for_task(tiling.task)
            yield given(ComputeBound(any_tiles, 0, any_tiles), bound.delay)
        computing = self.tiles.with_ideal_memories(tiling)
        ends = computing.fill + computing.drain
        yield max(group.exposed + computing.total + group.delay + ends, given(computing, bound.delay + ends))
        computing = self.tiles.with_memories(tiling, routing, head)
        yield given(computing, max(bound.delay, computing.fill + computing.drain))

    def _of_scheme(self, scheme: BufferingScheme, routing: Routing) -> _SchemeBound:
        tiling, double, control = scheme.tiling, scheme.double, self._target.npu.control
        transfers, count = self.transfers, tiling.count
        # A chain whose tiles keep partial sums mostly stops short of its later operands.
        is_each_awaited = not (tiling.terms and tiling.task.streamed)
        direct = routing.direct if is_each_awaited else frozenset()
        operation = self.operation_delay(tiling.task, direct, not tiling.terms)
        loads, saves, commands, rounds, lag = [], None, 0, 0, control.operations_in_flight + 1
        for at in routing.buffered:
            stream = transfers.stream(tiling, at, routing.routes[at])
            own = stream.bound.transfers
            commands += own
            if at == OUTPUT:
                saves = stream
            else:
                loads.append(stream)
                # The next tile's loads are issued after this one's have arrived, if its operation waits.
                rounds = max(rounds, own) if is_each_awaited else 0
            # The last tile's transfer waits for a slot, if the tiles before it have used every one.
            if is_each_awaited and 1 + double < own == count - (at == WEIGHTS and tiling.prefetched > 0):
                lag = 1 + double

        # A command is read while the one before it runs, unless the queues drained in between.
        delays = transfers.delays(routing)
        gap = min(operation, delays.shortest)
        issuing = (count - 1) * min(self._operation_issue, gap)
        issuing += max(commands - 1, 0) * min(self._dma_issue, gap)
        before, arriving, after, moving, queued, fetched = transfers.as_pipeline(loads, saves, delays, rounds)
        least = max(issuing, moving + operation)
        if self._has_several_on_chip:
            sizes = {at: int(self.tiles.transfers_of(tiling, at).nbytes) for at in routing.buffered}
            least = max(least, self._on_chip_cycles(_moves(routing, sizes)))
        serialised = transfers.through_slots(loads, saves, double, operation)
        if saves and double and transfers.has_one_queue and not tiling.terms:
            serialised = max(serialised, transfers.behind_saves(loads, saves, delays, count, operation))
        exposed = max(before, self._tables(tiling.task)) + after
        fetched += count * control.operation_bytes
        return _SchemeBound(exposed, arriving + after, serialised, operation, least, fetched, queued, lag)

    def _least_operation_delay(
        self, task: NpuTask, direct: Streams = frozenset(), finishes: bool = True
    ) -> float:
        """The least fill and drain of an operation whose `direct` maps lie in external memory.

        Other engines have start-up times of their own.
        """
        if task.engine != MAIN_ENGINE:
            return 0
        reading = max([self._latencies(stream in direct, False) for stream in task.maps], default=0)
        writing = self._latencies(OUTPUT in direct, True) if finishes else 0
        return self._target.npu.control.operation_cycles + reading + writing

    def _least_latency(self, is_external: bool, writes: bool) -> float:
        memories = [Memory.EXTERNAL] if is_external else list(self._specs)
        return min(latency(memory, self._target, writes) for memory in memories)


def _moves(routing: Routing, sizes: dict[int, int]) -> Moves:
    return tuple((routing.routes[at][:: -1 if at == OUTPUT else 1], nbytes) for at, nbytes in sizes.items())


def _fetched(moves: Moves) -> int:
    return sum(nbytes for route, nbytes in moves if route[0] is Memory.EXTERNAL)
