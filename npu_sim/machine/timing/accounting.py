"""Accounts for a whole program, sub-programs included: totals for each layer, and a timeline."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_sim.ir import Layer, WorkClass
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Branch, Compute, Dma, HostCall, Loop, Program, SynchronousCall
from npu_sim.machine.timing.attribution import attribute_cycles
from npu_sim.machine.timing.cost_cache import job_start_cycles
from npu_sim.machine.timing.host import HostCost, dispatch_cycles, host_costs
from npu_sim.machine.timing.pipeline import Cause, Cost
from npu_sim.machine.timing.queues import CommandTiming, simulate_queues
from npu_sim.machine.timing.run_counts import RunCounts
from npu_sim.machine.timing.stripes import weights_per_multiplier
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.schema import Target

_DECIDES = "the host tests the condition"
_LAYER_TRAITS = {
    "transpose": re.compile(r"^transpose$|permute", re.IGNORECASE),
    "resize": re.compile(r"resize|upsample", re.IGNORECASE),
    "matmul": re.compile(r"BATCH_MATMUL|^MATMUL$|\bbmm"),
}
"""A compiler may build these layers from other kinds of command, so the layer's own kind counts first."""


class Interval(NamedTuple):
    """A span of the timeline in which an engine works for a layer. Those of one engine do not overlap."""

    engine: str
    """The engine's queue, which is "compute" for the main array, or "host"."""
    layer: Layer
    start: int
    end: int
    bound: str


class TimedAllocation(NamedTuple):
    """An allocation, with the cycles between which it is in use."""

    name: str
    memory: str
    region: str
    base: int
    size: int
    start: int
    end: int


@dataclass
class LayerTotals:
    causes: Counter[str] = field(default_factory=Counter)
    on_npu: bool = False
    has_begun: bool = False
    host_cycles: int = 0
    host_unmeasured: Counter[str] = field(default_factory=Counter)
    """The host's cycles in kernels whose rates are assumed."""
    macs: int = 0
    array_macs: int = 0
    """The multiplier cycles of the main array that `macs` take."""
    read: Counter[Memory] = field(default_factory=Counter)
    written: Counter[Memory] = field(default_factory=Counter)
    sram_bytes: int = 0
    reasons: dict[str, None] = field(default_factory=dict)
    note: str = ""
    work: set[str] = field(default_factory=set)
    """The kinds of work that it holds, and the engines that do them."""
    operations: list[tuple[Compute, int]] = field(default_factory=list)
    """Each with how often it runs."""


class Ledger:
    """A sub-program is simulated once and multiplied by its run count. The timeline shows its first run."""

    def __init__(self, program: Program, target: Target, loop_count: int | None = None) -> None:
        self.by_layer: dict[Layer, LayerTotals] = defaultdict(LayerTotals)
        self.timeline: list[Interval] = []
        self.allocations: list[TimedAllocation] = []
        self.notes: list[str] = []
        self.jobs = 0
        """How often the driver starts the NPU: at first, and again whenever the host has had control."""
        self.counts = RunCounts(program, target, loop_count)
        self._target = target
        self._npu_running = False
        self._engines_free: Counter[str] = Counter()
        self._job_cost: Cost | None = None
        self._host_costs: dict[HostCall, HostCost] = {}
        self._executions = 1
        """How often the program that is being walked runs."""
        self._later_cycles: Counter[str] = Counter()
        """The cycles of later runs that the timeline still lacks, for "compute" and for "host"."""
        self._enter(program, origin=0, note="", outer_bytes=0)

    def _enter(self, program: Program, origin: int, note: str, outer_bytes: int) -> int:
        """Account for a program that starts at `origin` on the timeline, and return when it ends.

        `outer_bytes` is the SRAM that its callers hold, which includes its own.
        """
        spans: list[tuple[int, int]] = []
        pending: list[CommandTiming] = []
        pending_start = 0
        timings = simulate_queues(program.commands, self._target)
        self._host_costs |= host_costs(program.commands, self._target)
        for timing, in_use in zip(timings, _sram_in_use(program), strict=False):
            command = timing.command
            if isinstance(command, Compute | Dma) or (
                isinstance(command, SynchronousCall) and command.inline
            ):
                origin += self._start_job(command.layer)
            if isinstance(command, Compute | Dma):
                self._record(timing, origin)
                pending.append(timing)
            start, end = origin + timing.issued, origin + timing.end
            if isinstance(command, SynchronousCall):
                self._charge(pending, pending_start)
                pending, pending_start = [], timing.end
                end = self._call(command, start, note, max(in_use, outer_bytes))
                origin = end - timing.end
            if isinstance(command, Compute | Dma | HostCall):
                totals = self._totals_in_order(command)
                totals.sram_bytes, totals.note = max(totals.sram_bytes, in_use, outer_bytes), note
            spans.append((start, end))
        self._charge(pending, pending_start)
        self._time_allocations(program, spans)
        return max((end for _, end in spans), default=origin)

    def _call(self, command: SynchronousCall, now: int, note: str, in_use: int) -> int:
        if isinstance(command, HostCall):
            cost = self._host_costs[command]
            assumed = {name: self._executions * cycles for name, cycles in cost.unmeasured.items()}
            self.by_layer[command.layer].host_unmeasured.update(assumed)
            return self._on_host(command.layer, cost.cycles, command.reason, now)
        if decides := isinstance(command, Branch | Loop):
            note = self.counts.note(command)
            self.notes.append(note)
        outer_executions = self._executions
        for program in command.programs:
            self._executions = self.counts.runs[program] if decides else outer_executions
            if self._executions and decides and not command.inline:
                now = self._on_host(command.layer, dispatch_cycles(self._target), _DECIDES, now)
                totals = self.by_layer[command.layer]
                totals.sram_bytes, totals.note = max(totals.sram_bytes, in_use), note
            if self._executions:
                self._npu_running = command.inline
                now = self._enter(program, now, note, in_use)
        self._executions, self._npu_running = outer_executions, command.inline
        return self._append_later_iterations(command.layer, now) if outer_executions == 1 else now

    def _on_host(self, layer: Layer, cycles: int, reason: str, now: int) -> int:
        totals = self.by_layer[layer]
        totals.host_cycles += self._executions * cycles
        totals.reasons[reason] = None
        self._later_cycles["host"] += (self._executions - 1) * cycles
        if cycles:
            self.timeline.append(Interval("host", layer, now, now + cycles, "host"))
        self._npu_running = False
        return now + cycles

    def _append_later_iterations(self, layer: Layer, now: int) -> int:
        for engine, cycles in (+self._later_cycles).items():
            self.timeline.append(Interval(engine, layer, now, now + cycles, "later turns"))
            now += cycles
        self._later_cycles.clear()
        return now

    def _add_cycles(self, layer: Layer, cause: Cause, cycles: int) -> None:
        self.by_layer[layer].causes[cause] += self._executions * cycles
        self._later_cycles["compute"] += (self._executions - 1) * cycles

    def _totals_in_order(self, command: Compute | Dma | HostCall) -> LayerTotals:
        """Layers are ordered by their first operation, since their weights may be prefetched much earlier."""
        totals = self.by_layer[command.layer]
        if not (totals.has_begun or isinstance(command, Dma)):
            totals.has_begun = True
            self.by_layer[command.layer] = self.by_layer.pop(command.layer)
        return totals

    def _start_job(self, layer: Layer) -> int:
        if self._npu_running:
            return 0
        self._npu_running = True
        self.jobs += self._executions
        cycles = job_start_cycles(self._target)
        self._add_cycles(layer, Cause.COMMANDS, cycles)
        return cycles

    def _record(self, timing: CommandTiming, origin: int) -> None:
        command, cost, totals = timing.command, timing.cost, self.by_layer[timing.command.layer]
        assert isinstance(command, Compute | Dma)
        totals.on_npu = True
        if isinstance(command, Compute):
            work = command.work
            totals.operations.append((command, self._executions))
            totals.macs += self._executions * (work.macs // (1 + work.sparse))
            totals.work |= {work.kind, work.engine, *_traits(command)}
            if work.engine == MAIN_ENGINE:
                packing = weights_per_multiplier(work, self._target.npu.array)
                totals.array_macs += self._executions * (work.macs // packing)
        if cost:
            for total, moved in ((totals.read, cost.read), (totals.written, cost.written)):
                total.update({memory: self._executions * count for memory, count in moved.items()})
            self._job_cost = cost
        # A chain has one interval on each of its engines.
        engine, end, cost = str(command.queue), origin + timing.end, self._job_cost
        if cost and (timing.cost or self._engines_free[engine] < end):
            start = max(origin + timing.start - cost.fill, self._engines_free[engine])
            self._engines_free[engine] = end
            bound = max(cost.causes, key=cost.causes.__getitem__)
            self.timeline.append(Interval(engine, command.layer, start, end, str(bound)))

    def _charge(self, timings: Sequence[CommandTiming], start: int) -> None:
        for layer, cause, cycles in attribute_cycles(timings, start):
            self._add_cycles(layer, cause, cycles)

    def _time_allocations(self, program: Program, spans: Sequence[tuple[int, int]]) -> None:
        for each in program.allocations:
            if used := spans[max(each.first, 0) : each.last + 1]:
                start, end = min(start for start, _ in used), max(end for _, end in used)
                place = each.name, str(each.region.memory), each.region.name, each.base, each.size
                self.allocations.append(TimedAllocation(*place, start, end))


def _traits(command: Compute) -> list[str]:
    """The kinds of work that a measurement of the command's `WorkKind` need not cover."""
    work, own = command.work, command.operator.work
    if named := [name for name, kinds in _LAYER_TRAITS.items() if kinds.search(command.layer.kind)]:
        return named
    traits = {
        "int16": work.input_bits == 16,
        "transpose": work.reorders or own is WorkClass.REORDER,
        "resize": work.upscale > 1 or own in (WorkClass.NEAREST_RESIZE, WorkClass.BILINEAR_RESIZE),
        "matmul": own is WorkClass.MATMUL or (bool(work.macs) and len(command.operands) > 1),
    }
    return [name for name, holds in traits.items() if holds]


def _sram_in_use(program: Program) -> list[int]:
    """The live SRAM bytes at each command. Without allocations, that is the whole program's need."""
    count = len(program.commands)
    if not program.allocations:
        return [program.sram_bytes] * count
    changes = [0] * (count + 1)
    for each in program.allocations:
        if each.region.memory is Memory.SRAM:
            changes[min(max(each.first, 0), count)] += each.size
            changes[min(each.last + 1, count)] -= each.size
    # Buffers that are worked on in place overlap, so their sum can exceed the memory that holds them.
    whole = program.sram_bytes
    return [min(size, whole) for size in itertools.accumulate(changes)]
