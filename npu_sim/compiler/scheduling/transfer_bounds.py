"""Lower bounds on what a stage's DMA transfers take, given its routes and its tiling.

As in `stage_bounds`, each follows from a rule of `machine/timing/queues.py`, and none is an estimate.
"""

import math
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from npu_sim.compiler.hierarchy import Hierarchy, Route, Routing
from npu_sim.compiler.scheduling.tile_bounds import TileBounds, TransferBound
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS
from npu_sim.compiler.tiling.tiles import Tiling
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.bus import MemoryDemand, latency, memory_spec
from npu_sim.machine.timing.traffic import Traffic


class Hop(NamedTuple):
    """One transfer of a buffered stream: the outer of its two memories, and its least fill and drain."""

    outer: Memory
    fill: float
    drain: float


class StreamTransfers(NamedTuple):
    """What a tiling makes of one buffered stream. Its two hops are the same, unless it is relayed."""

    bound: TransferBound
    far: Hop
    """The hop at its home, as `near` is the one at its engine."""
    near: Hop
    far_cycles: float
    """The steady state of all its transfers on that hop."""
    near_cycles: float
    blocking: float
    """No command is issued while a relayed stream's second hop waits for its first."""
    reused: TransferBound
    """The transfers that must wait for their slot, as `reusing` is their steady state at the engine."""
    reusing: float


class Delays(NamedTuple):
    """The least fill and drain of any of a routing's loads, at their homes and at their engines."""

    far_fill: float
    far_drain: float
    near_fill: float
    near_drain: float
    shortest: float
    """The least fill and drain together, of any load or store."""


class TransferTimes(NamedTuple):
    first_loads: float
    all_loads: float
    last_save: float
    slowest_stream: float
    queued: float
    """How long they keep the DMA from prefetching."""
    fetched: float
    """The bytes that they read from external memory."""


class TransferBounds:
    def __init__(self, hierarchy: Hierarchy, tiles: TileBounds) -> None:
        self._target, self._tiles = hierarchy.target, tiles
        target = hierarchy.target
        self._external_rate = memory_spec(Memory.EXTERNAL, target).bytes_per_cycle
        self.has_one_queue = len(hierarchy.dma_engines) == 1
        """Several DMA engines work side by side, so their times do not add up."""
        carriers = [target.engines[name] for name in hierarchy.dma_engines]
        self._start = target.npu.control.dma_cycles + min(each.start_cycles for each in carriers)
        self._channels = max(each.count for each in carriers)
        has_own_window = any(each.reads_in_flight for each in carriers) or self._channels > 1
        self.buffer_bytes = None if has_own_window else target.npu.bus.dma_buffer_bytes
        self._hops = cache(self._hops_of)
        self.delay = cache(self._delay)
        self.delays = cache(self._delays)
        self.stream = cache(self._stream)
        self.steady = cache(self._steady)

    def bus_cycles(self, nbytes: float) -> float:
        return nbytes / self._external_rate

    def _hops_of(self, route: Route, writes: bool) -> list[Hop]:
        """From the stream's home to its engine."""
        hops = []
        for outer, inner in pairwise(route):
            source, destination = (inner, outer) if writes else (outer, inner)
            fill = self._start + latency(source, self._target)
            hops.append(Hop(outer, fill, latency(destination, self._target, writes=True)))
        return hops

    def _delay(self, route: Route, writes: bool) -> float:
        """The least time from a stream's home to its engine, or back. Each hop waits for the one before."""
        return sum(hop.fill + hop.drain for hop in self._hops(route, writes))

    def _delays(self, routing: Routing) -> Delays:
        hops = {stream: self._hops(routing.routes[stream], stream == OUTPUT) for stream in routing.buffered}
        loads = [(*own[0][1:], *own[-1][1:]) for stream, own in hops.items() if stream != OUTPUT]
        far_fill, far_drain, near_fill, near_drain = map(min, zip(*loads or [(0.0,) * 4], strict=True))
        ends = (hop.fill + hop.drain for own in hops.values() for hop in (own[0], own[-1]))
        return Delays(far_fill, far_drain, near_fill, near_drain, min(ends, default=math.inf))

    def loading(self, route: Route, nbytes: int) -> float:
        """The least time for one transfer to take a route."""
        moving = (self.steady(TransferBound(1, nbytes), False, hop.outer) for hop in self._hops(route, False))
        return self.delay(route, False) + sum(moving)

    def _steady(self, stream: TransferBound, writes: bool, memory: Memory) -> float:
        """The steady-state cycles of a stream's DMAs. The cost is convex in size, so equal sizes bound it."""
        if not (stream.transfers and stream.nbytes):
            return 0
        spec = memory_spec(memory, self._target)
        nbytes = max(stream.nbytes, stream.runs * spec.beat_bytes) / stream.transfers
        requests = max(stream.runs / stream.transfers, nbytes / spec.burst_bytes, 1)
        cycles = MemoryDemand(self._target, self._channels).add(memory, Traffic(nbytes, requests), writes)
        if self.buffer_bytes and not writes:
            cycles = max(cycles, (nbytes / self.buffer_bytes - 1) * latency(memory, self._target))
        return stream.transfers * cycles

    def _stream(self, tiling: Tiling, stream: int, route: Route) -> StreamTransfers:
        writes, bound = stream == OUTPUT, self._tiles.transfers_of(tiling, stream)
        hops = self._hops(route, writes)
        far, near, blocking = hops[0], hops[-1], 0.0
        far_cycles = near_cycles = self.steady(bound, writes, far.outer)
        if near is not far:
            near_cycles = self.steady(bound, writes, near.outer)
            first, cycles = (near, near_cycles) if writes else (far, far_cycles)
            blocking = bound.transfers * (first.fill + first.drain) + cycles
        reused, reusing = bound, near_cycles
        if stream == WEIGHTS and tiling.prefetched and bound.transfers:
            # The slot is free while the prefetched weights are in use, so its first load may be hidden.
            hidden = tiling.usage(WEIGHTS).slot_bytes
            reused = TransferBound(bound.transfers - 1, max(bound.nbytes - hidden, 0))
            reusing = self.steady(reused, False, near.outer)
        return StreamTransfers(bound, far, near, far_cycles, near_cycles, blocking, reused, reusing)

    def as_pipeline(
        self, loads: list[StreamTransfers], saves: StreamTransfers | None, delays: Delays, rounds: int
    ) -> TransferTimes:
        """However well transfers overlap operations, the first loads and the last save are exposed.

        The loads come in at least so many `rounds`, each after the one before has arrived.
        """
        fill, drain = delays.far_fill, delays.far_drain
        before = after = arriving = saving = queued = first = fetched = steady = slowest = 0.0
        loads_any = loads_first = False
        for each in loads:
            bound = each.bound
            loads_any, loads_first = loads_any or bound.transfers > 0, loads_first or bound.first_bytes > 0
            if each.far.outer is Memory.EXTERNAL:
                first, fetched = first + bound.first_bytes, fetched + bound.nbytes
            steady = steady + each.far_cycles if self.has_one_queue else max(steady, each.far_cycles)
            slowest = max(slowest, each.blocking)
        if loads_first:
            before = max(fill, self.bus_cycles(first)) + drain
        if saves:
            last = TransferBound(1, saves.bound.last_bytes)
            for hop in (saves.far,) if saves.near is saves.far else (saves.far, saves.near):
                after += hop.fill + hop.drain + self.steady(last, True, hop.outer)
            saving, slowest = saves.far_cycles, max(slowest, saves.far_cycles, saves.blocking)
        if loads_any:
            # The last tile is computed after all loads.
            later = max(rounds - 1, 0)
            queued = fill + steady + later * (fill + drain)
            arriving = max(queued, self.bus_cycles(fetched)) + drain
            if saves and self.has_one_queue:
                # A save may hide the fill of the loads behind it, but it has a fill of its own.
                queued = max(queued, steady + saving + later * (min(fill, saves.near.fill) + drain))
        return TransferTimes(before, arriving, after, slowest, queued, fetched)

    def through_slots(
        self, loads: list[StreamTransfers], saves: StreamTransfers | None, double: bool, operation: float
    ) -> float:
        """The cycles besides compute that slot reuse serialises: a slot is loaded, used and stored in turn.

        Double buffering alternates between two slots, which at best halves this. `operation` is the least
        fill and drain of one.
        """
        loading, saving, cycles = sum([each.reusing for each in loads]), saves.reusing if saves else 0, 0.0
        for each in [*loads, saves] if saves else loads:
            transfers, hop = each.reused.transfers, each.near
            filling, draining = transfers * hop.fill, transfers * (hop.drain + operation)
            if double or not self.has_one_queue:
                cycles = max(cycles, (filling + each.reusing + draining) / (1 + double))
            else:
                on_bus = self.bus_cycles(each.reused.nbytes) if hop.outer is Memory.EXTERNAL else 0
                moving = max(filling + (saving if each is saves else loading), on_bus)
                cycles = max(cycles, moving + draining, loading + saving + transfers * operation)
        return cycles

    def behind_saves(
        self,
        loads: list[StreamTransfers],
        saves: StreamTransfers,
        delays: Delays,
        tiles: int,
        operation: float,
    ) -> float:
        """The same for two slots and one queue, where each tile has a save.

        A tile's save is issued once it is computed, and all loads of the tile after next come behind.
        """
        loading, rounds = 0.0, 0
        for each in loads:
            loading, rounds = loading + each.reusing, max(rounds, each.reused.transfers)
        waiting = max(saves.reusing + tiles * saves.near.fill, rounds * delays.near_fill)
        return (loading + waiting + rounds * delays.near_drain + tiles * operation) / 2
