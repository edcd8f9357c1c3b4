"""How long traffic takes: by a memory's rate, and by its latency where little may be in flight."""

from collections import defaultdict
from typing import NamedTuple

from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.traffic import Traffic
from npu_sim.target.schema import Store, Target


class Resource(NamedTuple):
    """What commands compete for at a memory: its rate, or its places for pending reads or writes."""

    memory: Memory
    name: str
    advance: int = 0
    """A cap holds over a window. On average half has passed, perhaps unused, when a command starts."""


def store_of(memory: Memory, target: Target) -> Store:
    external = target.memory.external
    return external if external and memory is Memory.EXTERNAL else target.memory.sram


def latency(memory: Memory, target: Target, writes: bool = False) -> float:
    """From a request until its first beat is in use. Table RAM lies inside the NPU."""
    if memory is Memory.TABLE:
        return 0
    return _own_latency(store_of(memory, target), writes) + target.npu.bus.latency_cycles


def _own_latency(store: Store, writes: bool) -> float:
    return (store.write_latency_cycles if writes else store.read_latency_cycles) / store.open_share


class Demand:
    """Gathers what one command asks of the memories."""

    def __init__(self, target: Target) -> None:
        self.busy: dict[Resource, float] = defaultdict(float)
        self.read: dict[Memory, float] = defaultdict(float)
        self.written: dict[Memory, float] = defaultdict(float)
        self._target = target

    def add(
        self, memory: Memory, traffic: Traffic, writes: bool = False, buffer_bytes: float | None = None
    ) -> float:
        """Returns the cycles that the traffic would take alone, after the first request's latency."""
        if memory is Memory.TABLE or not traffic.nbytes:
            return 0
        store = store_of(memory, self._target)
        (self.written if writes else self.read)[memory] += traffic.nbytes
        name = "write rate" if writes and store.duplex else "rate"
        rate = Resource(memory, name, advance=round(store.rate_window_cycles / 2))
        cycles = self._hold(rate, traffic.nbytes / store.bytes_per_cycle)
        beats = traffic.nbytes / store.beat_bytes / store.open_share
        if places := store.pending_writes if writes else store.pending_reads:
            waiting = _own_latency(store, writes) + self._target.npu.bus.turnaround_cycles
            pending = Resource(memory, "pending writes" if writes else "pending reads")
            cycles = max(cycles, self._hold(pending, (traffic.requests * waiting + beats) / places))
        if buffer_bytes:
            round_trip = latency(memory, self._target) + beats / traffic.requests
            cycles = max(cycles, (traffic.nbytes / buffer_bytes - 1) * round_trip)
        return max(cycles, 0)

    def _hold(self, resource: Resource, cycles: float) -> float:
        self.busy[resource] += cycles
        return cycles - resource.advance
