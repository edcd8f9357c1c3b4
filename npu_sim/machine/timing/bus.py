"""The cycles of memory traffic, limited by bandwidth, outstanding requests and the reader's buffer size."""

from collections import defaultdict
from typing import NamedTuple

from npu_sim.machine.caching import IdentityCache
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


class Port:
    """A memory as the NPU sees it. Each pair has the value for reads, then that for writes."""

    __slots__ = ("latency", "outstanding", "pending", "rate", "spec", "waiting")

    def __init__(self, memory: Memory, target: Target) -> None:
        memories, bus = target.memory, target.npu.bus
        spec: MemorySpec = memories.on_chip.get(memory, memories.sram)
        if memory is Memory.EXTERNAL:
            spec = memories.external or spec
        if spec.clock_mhz is not None or spec.ports != 1:
            spec = _on_npu_clock(spec, target.npu.clock_mhz)
        self.spec, credit = spec, round(spec.rate_window_cycles / 2)
        # A port that is open for only part of the time stretches the latency by its duty cycle.
        own = [cycles / spec.open_share for cycles in (spec.read_latency_cycles, spec.write_latency_cycles)]
        self.latency = [0 if memory in INTERNAL else cycles + bus.latency_cycles for cycles in own]
        self.waiting = [cycles + bus.turnaround_cycles for cycles in own]
        self.outstanding = spec.pending_reads, spec.pending_writes
        rates = "rate", "write rate" if spec.duplex else "rate"
        self.rate = [BusResource(memory, name, credit) for name in rates]
        self.pending = [BusResource(memory, name) for name in ("pending reads", "pending writes")]


class Ports(dict[Memory, Port]):
    def __init__(self, target: Target) -> None:
        self._target = target

    def __missing__(self, memory: Memory) -> Port:
        return self.setdefault(memory, Port(memory, self._target))


ports_of = IdentityCache(Ports)


def memory_spec(memory: Memory, target: Target) -> MemorySpec:
    """A memory in cycles of the NPU's clock, with `bytes_per_cycle` for all of its ports together."""
    return ports_of(target)[memory].spec


def _on_npu_clock(spec: MemorySpec, npu_mhz: float) -> MemorySpec:
    period = npu_mhz / (spec.clock_mhz or npu_mhz)
    durations = ("rate_window_cycles", "read_latency_cycles", "write_latency_cycles")
    scaled = {name: getattr(spec, name) * period for name in durations}
    return spec.model_copy(update={**scaled, "bytes_per_cycle": spec.ports * spec.bytes_per_cycle / period})


def latency(memory: Memory, target: Target, writes: bool = False) -> float:
    """The cycles from a request until its first beat is in use."""
    return ports_of(target)[memory].latency[writes]


class MemoryDemand:
    """Accumulates one command's bytes, and the cycles for which it occupies each bus resource.

    Each of the `cores` that share the command has a reader of its own, and can use a port of its own.
    """

    def __init__(self, target: Target, cores: int = 1) -> None:
        self.busy: dict[BusResource, float] = defaultdict(float)
        self.read: dict[Memory, float] = defaultdict(float)
        self.written: dict[Memory, float] = defaultdict(float)
        self.ports, self._cores = ports_of(target), cores

    def add(
        self, memory: Memory, traffic: Traffic, writes: bool = False, buffer_bytes: float | None = None
    ) -> float:
        """Returns the cycles that the traffic would take alone, after the first request's latency."""
        nbytes, requests = traffic
        if memory in INTERNAL or not nbytes:
            return 0
        port = self.ports[memory]
        spec, rate = port.spec, port.rate[writes]
        (self.written if writes else self.read)[memory] += nbytes
        held, credit = nbytes / spec.bytes_per_cycle, rate.burst_credit
        self.busy[rate] += held
        cycles = held - credit
        if spec.ports > self._cores:
            cycles = (cycles + credit) * spec.ports / self._cores - credit
        beats = nbytes / spec.beat_bytes / spec.open_share
        if outstanding := port.outstanding[writes]:
            held = (requests * port.waiting[writes] + beats) / outstanding
            self.busy[port.pending[writes]] += held
            cycles = max(cycles, held)
        if buffer_bytes:
            round_trip = port.latency[False] + beats / requests
            cycles = max(cycles, (nbytes / (buffer_bytes * self._cores) - 1) * round_trip)
        return cycles if cycles >= 0 else 0
