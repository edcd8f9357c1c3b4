"""Estimates a program's latency, traffic, memory and energy, in total and by layer."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import Field

from npu_sim.ir import Layer
from npu_sim.machine.energy.area import area_mm2, area_parts, largest_first
from npu_sim.machine.energy.pricing import EnergyModel
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Program
from npu_sim.machine.timing.accounting import Interval, LayerTotals, Ledger, TimedAllocation
from npu_sim.machine.work import WorkKind
from npu_sim.serialization import Serializable
from npu_sim.target.placement import holding
from npu_sim.target.schema import Target
from npu_sim.target.validation import HOST_PREFIX, describe_validation, latency_range

FORMAT_VERSION = 1
_NOT_IN_JSON = Field(exclude=True)
_SAME_CLOCK = 0.1
"""Vendors give Vela a round figure for the clock, which may be off by this share."""


@dataclass(frozen=True)
class LayerEstimate:
    index: int
    name: str
    kind: str
    runs_on: str
    """One of "npu", "host" and "npu+host"."""
    cycles: int
    """The NPU's cycles. Those of all layers add up to `npu_cycles`."""
    causes: dict[str, int]
    """The cycles by what they waited for. They add up to `cycles`."""
    bound: str
    """The largest cause, or "host"."""
    latency_ms: float
    host_ms: float
    macs: int
    mac_use: float
    """The share of the array's peak rate, from 0 to 1."""
    bytes_moved: dict[str, int]
    """Read and written over the bus, for "sram", "external" and any other memory."""
    sram_bytes: int
    rough: bool
    """Whether the latency includes the host's, which is only a rough figure."""
    reason: str
    """Why it runs on the host."""
    note: str
    """How a branch or a loop was counted."""
    energy_uj: float | None = None
    """None without coefficients, and for a layer on a host whose power is not known."""
    energy_causes: dict[str, float] | None = None
    """In microjoules, largest first."""

    @property
    def layer(self) -> Layer:
        return Layer(self.index, self.name, self.kind)


@dataclass(frozen=True)
class Estimate(Serializable):
    version: int = field(default=FORMAT_VERSION, init=False, repr=False)
    target: str
    compiler: str
    """Who made the program: "vela", "npu-sim" or "cpu"."""
    vela_version: str | None
    clock_mhz: float
    npu_cycles: int
    latency_ms: float
    """The NPU's time, `host_ms` and `driver_ms`."""
    host_ms: float
    driver_ms: float
    latency_range_ms: tuple[float, float] | None = field(default=None, kw_only=True)
    """From the extremes of the errors that were measured for such a result. None if too few were."""
    unmeasured: dict[str, float] = field(default_factory=dict, kw_only=True)
    """The share of the latency, from 0 to 1, of each kind of work that no measurement covers."""
    arena_bytes: int = field(default=0, kw_only=True)
    """What the firmware must reserve: tensors, state and the runtime's own share. `memory_bytes` has it."""
    arena_parts: dict[str, int] = field(default_factory=dict, kw_only=True)
    """Of "tensors", with state, and of the "runtime": its records, kernel scratch and its planner's gaps."""
    sram_bytes: int
    external_bytes: int
    memory_bytes: dict[str, int]
    """What the program needs of each memory, these two among them."""
    macs: int
    mac_use: float
    causes: dict[str, int]
    bytes_moved: dict[str, int]
    bytes_read: dict[str, int]
    bytes_written: dict[str, int]
    validation: str
    """How far this target's timing was compared with measurements, as a sentence."""
    notes: tuple[str, ...]
    unbounded_loops: tuple[str, ...]
    """The loops whose trip count is not known. With any, a run may take longer than the latency."""
    untimed_layers: tuple[str, ...] = field(default=(), kw_only=True)
    """The custom operators. The figures count their calls and tensors, but not their kernels."""
    layers: tuple[LayerEstimate, ...] = field(repr=False)
    timeline: Annotated[tuple[Interval, ...], _NOT_IN_JSON] = field(repr=False)
    """In cycles of the NPU's clock since the start, host time included."""
    allocations: Annotated[tuple[TimedAllocation, ...], _NOT_IN_JSON] = field(repr=False)
    energy_uj: float | None = None
    """Of one inference. None if the target has no `[energy]` table, or only a host of unknown power works."""
    energy_causes: dict[str, float] | None = None
    """In microjoules, largest first: each engine, buffer and memory, leakage and the host."""
    energy_is_partial: bool = False
    """Layers run on a host whose power is not known, so `energy_uj` is a lower bound."""
    energy_note: str = ""
    """What the energy rests on and what it leaves out, as a sentence."""
    area_mm2: float | None = None
    """Of the engines and on-chip memories. None if the target has no `[area]` table."""
    area_parts: dict[str, float] | None = None

    @property
    def is_lower_bound(self) -> bool:
        """Whether a run may take any longer time, so that it can pass no budget."""
        return bool(self.unbounded_loops or self.untimed_layers)

    @property
    def cycles_per_ms(self) -> float:
        return 1000 * self.clock_mhz


def estimate_program(
    program: Program,
    target: Target,
    compiler: str = "npu-sim",
    vela_version: str | None = None,
    loop_count: int | None = None,
    densified: Collection[Layer] = (),
) -> Estimate:
    """`densified` are the depthwise layers that the program runs as dense convolutions."""
    given, target = target, holding(target, program.bytes_in(Memory.EXTERNAL))
    ledger = Ledger(program, target, loop_count)
    for layer in ledger.by_layer.keys() & densified:
        ledger.by_layer[layer].work.add(WorkKind.DEPTHWISE)
    layers = tuple(_row(layer, totals, target) for layer, totals in ledger.by_layer.items())
    cycles, macs = sum(row.cycles for row in layers), sum(row.macs for row in layers)
    read = [totals.read for totals in ledger.by_layer.values()]
    written = [totals.written for totals in ledger.by_layer.values()]
    host_ms = sum(row.host_ms for row in layers)
    driver_ms = ledger.jobs * target.host.driver_overhead_us / 1000
    latency_ms = _milliseconds(cycles, target) + host_ms + driver_ms
    unmeasured = {
        name: _milliseconds(count, target) / (latency_ms or 1)
        for name, count in _unmeasured_cycles(ledger, target).most_common()
    }
    span = latency_range(target, compiler, latency_ms - host_ms, host_ms, sum(unmeasured.values()))
    timed = Estimate(
        target=target.name,
        compiler=compiler,
        vela_version=vela_version,
        clock_mhz=target.npu.clock_mhz,
        npu_cycles=cycles,
        latency_ms=latency_ms,
        host_ms=host_ms,
        driver_ms=driver_ms,
        latency_range_ms=None if ledger.counts.unbounded else span,
        unmeasured=unmeasured,
        arena_bytes=sum(program.arena_parts.values()),
        arena_parts=program.arena_parts,
        sram_bytes=program.sram_bytes,
        external_bytes=program.bytes_in(Memory.EXTERNAL),
        memory_bytes={str(memory): program.bytes_in(memory) for memory in _memories(target)},
        macs=macs,
        mac_use=_mac_use(sum(totals.array_macs for totals in ledger.by_layer.values()), cycles, target),
        causes=dict(sum((Counter(row.causes) for row in layers), Counter()).most_common()),
        bytes_moved=_by_memory([*read, *written], target),
        bytes_read=_by_memory(read, target),
        bytes_written=_by_memory(written, target),
        validation=describe_validation(target, compiler, host_ms / (latency_ms or 1), unmeasured),
        notes=(*_placement_notes(target, given), *ledger.notes),
        unbounded_loops=tuple(str(loop.layer) for loop in ledger.counts.unbounded),
        layers=layers,
        timeline=tuple(ledger.timeline),
        allocations=tuple(ledger.allocations),
        area_mm2=area_mm2(target),
        area_parts=area_parts(target),
    )
    return _with_energy(timed, ledger, target)


def _placement_notes(target: Target, given: Target) -> Iterator[str]:
    memory, first_choice = target.memory, given.memory.external
    if target is not given and memory.external and first_choice:
        yield (
            f"The weights are timed in {memory.external.label}, since they exceed the "
            f"{first_choice.size_bytes:,} bytes of {first_choice.label}."
        )
    if memory.sram.name not in ("", "sram"):
        yield f"The arena is in {memory.sram.name}, so the figures for SRAM are that memory's."
    if target.vela.memory_of("arena") == "Dram" and not (memory.external and memory.external.writable):
        yield "Vela's memory mode has the arena in Dram, but it is counted and timed in the target's SRAM."
    clock_mhz = float(target.vela.system.get("core_clock", 0)) / 1e6
    if abs(clock_mhz / target.npu.clock_mhz - 1) > _SAME_CLOCK and clock_mhz:
        yield (
            f"Vela's settings assume {clock_mhz:g} MHz, but the times are for {target.npu.clock_mhz:g} MHz. "
            "Set npu.clock_mhz to that of your board."
        )


def _with_energy(timed: Estimate, ledger: Ledger, target: Target) -> Estimate:
    """The driver's time belongs to no layer, so its energy is in the total alone."""
    if target.energy is None:
        return timed
    model, knows_host = EnergyModel(target, target.energy), target.energy.host_mw is not None
    total, layers = defaultdict(float, model.of_time(timed.driver_ms, timed.driver_ms)), []
    for row, totals in zip(timed.layers, ledger.by_layer.values(), strict=True):
        causes = model.of_layer(totals, row.latency_ms, row.host_ms)
        for cause, microjoules in causes.items():
            total[cause] += microjoules
        is_known = knows_host or row.runs_on != "host"
        layers.append(replace(row, energy_uj=sum(causes.values()), energy_causes=causes) if is_known else row)
    timed = replace(timed, layers=tuple(layers), energy_note=model.note(timed.host_ms, timed.driver_ms))
    is_partial = bool(timed.host_ms) and not knows_host
    if is_partial and not timed.npu_cycles:
        return timed
    return replace(
        timed, energy_uj=sum(total.values()), energy_causes=largest_first(total), energy_is_partial=is_partial
    )


def _unmeasured_cycles(ledger: Ledger, target: Target) -> Counter[str]:
    """The cycles of the layers that hold work which no measurement covers, on the NPU or the host."""
    cycles: Counter[str] = Counter()
    names = target.validation.unmeasured if target.validation else ()
    for totals in ledger.by_layer.values():
        if name := next((name for name in names if name in totals.work), None):
            cycles[name] += totals.causes.total()
        cycles.update({HOST_PREFIX + kernel: count for kernel, count in totals.host_unmeasured.items()})
    return +cycles


def _row(layer: Layer, totals: LayerTotals, target: Target) -> LayerEstimate:
    cycles = totals.causes.total()
    causes = {str(cause): count for cause, count in (+totals.causes).most_common()}
    return LayerEstimate(
        index=layer.index,
        name=layer.name,
        kind=layer.kind,
        runs_on=_runs_on(totals),
        cycles=cycles,
        causes=causes,
        bound="host" if totals.host_cycles > cycles else next(iter(causes), "overlapped"),
        latency_ms=_milliseconds(cycles + totals.host_cycles, target),
        host_ms=_milliseconds(totals.host_cycles, target),
        macs=totals.macs,
        mac_use=_mac_use(totals.array_macs, cycles, target),
        bytes_moved=_by_memory([totals.read, totals.written], target),
        sram_bytes=totals.sram_bytes,
        rough=bool(totals.host_cycles),
        reason="; ".join(totals.reasons),
        note=totals.note,
    )


def _runs_on(totals: LayerTotals) -> str:
    if not totals.host_cycles:
        return "npu"
    return "npu+host" if totals.on_npu else "host"


def _by_memory(counts: Sequence[Counter[Memory]], target: Target) -> dict[str, int]:
    return {str(memory): sum(each[memory] for each in counts) for memory in _memories(target)}


def _memories(target: Target) -> list[Memory]:
    return list(dict.fromkeys((Memory.SRAM, Memory.EXTERNAL, *map(Memory, target.memories))))


def _milliseconds(cycles: int, target: Target) -> float:
    return cycles / (target.npu.clock_mhz * 1000)


def _mac_use(macs: int, cycles: int, target: Target) -> float:
    return macs / (cycles * target.macs_per_cycle) if cycles else 0.0
