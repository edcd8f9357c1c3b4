"""The cycles of memory traffic, limited by bandwidth, outstanding requests and the reader's buffer size."""

import functools
from collections import defaultdict
from typing import NamedTuple

from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.traffic import Traffic
from npu_sim.target.memory import MemorySpec
from npu_sim.target.schema import Target

INTERNAL = (Memory.TABLE, Memory.STREAM)
"""These lie inside the engines, so they have no latency and cause no traffic."""


class BusResource(NamedTuple):
    """What commands contend for at a memory: its bandwidth, or its outstanding read or write requests."""

    memory: Memory
    name: str
    burst_credit: int = 0
    """Bandwidth is capped per window, and a command may use half a window's allowance at once."""


def memory_spec(memory: Memory, target: Target) -> MemorySpec:
    """A memory in cycles of the NPU's clock, with `bytes_per_cycle` for all of its ports together."""
    memories = target.memory
    spec: MemorySpec = memories.sram
    if memory is Memory.EXTERNAL:
        spec = memories.external or spec
    elif memory is not Memory.SRAM:
        spec = memories.on_chip.get(memory, spec)
    return spec if spec.clock_mhz is None and spec.ports == 1 else _on_npu_clock(spec, target.npu.clock_mhz)


@functools.lru_cache(64)
def _on_npu_clock(spec: MemorySpec, npu_mhz: float) -> MemorySpec:
    period = npu_mhz / (spec.clock_mhz or npu_mhz)
    durations = ("rate_window_cycles", "read_latency_cycles", "write_latency_cycles")
    scaled = {name: getattr(spec, name) * period for name in durations}
    return spec.model_copy(update={**scaled, "bytes_per_cycle": spec.ports * spec.bytes_per_cycle / period})


def latency(memory: Memory, target: Target, writes: bool = False) -> float:
    """The cycles from a request until its first beat is in use."""
    if memory in INTERNAL:
        return 0
    return _own_latency(memory_spec(memory, target), writes) + target.npu.bus.latency_cycles


def _own_latency(spec: MemorySpec, writes: bool) -> float:
    """A port that is open for only part of the time stretches the latency by its duty cycle."""
    return (spec.write_latency_cycles if writes else spec.read_latency_cycles) / spec.open_share


class MemoryDemand:
    """Accumulates one command's bytes, and the cycles for which it occupies each bus resource.

    Each of the `cores` that share the command has a reader of its own, and can use a port of its own.
    """

    def __init__(self, target: Target, cores: int = 1) -> None:
        self.busy: dict[BusResource, float] = defaultdict(float)
        self.read: dict[Memory, float] = defaultdict(float)
        self.written: dict[Memory, float] = defaultdict(float)
        self._target, self._cores = target, cores

    def add(
        self, memory: Memory, traffic: Traffic, writes: bool = False, buffer_bytes: float | None = None
    ) -> float:
        """Returns the cycles that the traffic would take alone, after the first request's latency."""
        if memory in INTERNAL or not traffic.nbytes:
            return 0
        spec = memory_spec(memory, self._target)
        (self.written if writes else self.read)[memory] += traffic.nbytes
        name = "write rate" if writes and spec.duplex else "rate"
        rate = BusResource(memory, name, burst_credit=round(spec.rate_window_cycles / 2))
        cycles = self._hold(rate, traffic.nbytes / spec.bytes_per_cycle)
        if spec.ports > self._cores:
            cycles = (cycles + rate.burst_credit) * spec.ports / self._cores - rate.burst_credit
        beats = traffic.nbytes / spec.beat_bytes / spec.open_share
        if outstanding := spec.pending_writes if writes else spec.pending_reads:
            waiting = _own_latency(spec, writes) + self._target.npu.bus.turnaround_cycles
            pending = BusResource(memory, "pending writes" if writes else "pending reads")
            cycles = max(cycles, self._hold(pending, (traffic.requests * waiting + beats) / outstanding))
        if buffer_bytes:
            round_trip = latency(memory, self._target) + beats / traffic.requests
            cycles = max(cycles, (traffic.nbytes / (buffer_bytes * self._cores) - 1) * round_trip)
        return max(cycles, 0)

    def _hold(self, resource: BusResource, cycles: float) -> float:
        self.busy[resource] += cycles
        return cycles - resource.burst_credit
