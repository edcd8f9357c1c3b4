"""Walks a program and its sub-programs, and keeps what each layer used and when."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_sim.ir import Layer
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Branch, Compute, Dma, Handover, HostCall, Loop, Program
from npu_sim.machine.timing.charges import charges
from npu_sim.machine.timing.costs import job_start_cycles
from npu_sim.machine.timing.host import dispatch_cycles, host_cycles
from npu_sim.machine.timing.pipeline import Cause
from npu_sim.machine.timing.runs import Counts
from npu_sim.machine.timing.schedule import Slot, schedule
from npu_sim.target.schema import Target

_DECIDES = "the host tests the condition"


class Interval(NamedTuple):
    """Those of one engine do not overlap."""

    engine: str
    """One of "compute", "dma" and "host"."""
    layer: Layer
    start: int
    end: int
    bound: str


class Residence(NamedTuple):
    """An allocation, with the cycles between which it is in use."""

    name: str
    memory: str
    region: str
    base: int
    size: int
    start: int
    end: int


@dataclass
class Tally:
    causes: Counter[str] = field(default_factory=Counter)
    on_npu: bool = False
    has_begun: bool = False
    host_cycles: int = 0
    macs: int = 0
    read: Counter[Memory] = field(default_factory=Counter)
    written: Counter[Memory] = field(default_factory=Counter)
    sram_bytes: int = 0
    reasons: dict[str, None] = field(default_factory=dict)
    note: str = ""


class Ledger:
    """A sub-program is walked once, and charged as often as it runs. The timeline draws its first run."""

    def __init__(self, program: Program, target: Target, loop_count: int | None = None) -> None:
        self.tallies: dict[Layer, Tally] = defaultdict(Tally)
        self.timeline: list[Interval] = []
        self.residences: list[Residence] = []
        self.notes: list[str] = []
        self.jobs = 0
        """How often the driver starts the NPU: at first, and again whenever the host has had control."""
        self.counts = Counts(program, target, loop_count)
        self._target = target
        self._npu_running = False
        self._engines_free: Counter[str] = Counter()
        self._times = 1
        """How often the program that is being walked runs."""
        self._undrawn: Counter[str] = Counter()
        """The cycles of later runs that the timeline still lacks, for "compute" and for "host"."""
        self._enter(program, origin=0, note="", outer_bytes=0)

    def _enter(self, program: Program, origin: int, note: str, outer_bytes: int) -> int:
        """Account for a program that starts at `origin` on the timeline, and return when it ends.

        `outer_bytes` is the SRAM that its callers hold, which includes its own.
        """
        spans: list[tuple[int, int]] = []
        stretch: list[Slot] = []
        stretch_start = 0
        slots = schedule(program.commands, self._target)
        for slot, in_use in zip(slots, _sram_in_use(program), strict=False):
            command = slot.command
            if isinstance(command, Compute | Dma) or (isinstance(command, Handover) and command.inline):
                origin += self._start_job(command.layer)
            if isinstance(command, Compute | Dma):
                self._record(slot, origin)
                stretch.append(slot)
            start, end = origin + slot.issued, origin + slot.end
            if isinstance(command, Handover):
                self._charge(stretch, stretch_start)
                stretch, stretch_start = [], slot.end
                end = self._hand_over(command, start, note, max(in_use, outer_bytes))
                origin = end - slot.end
            if isinstance(command, Compute | Dma | HostCall):
                tally = self._tally_in_order(command)
                tally.sram_bytes, tally.note = max(tally.sram_bytes, in_use, outer_bytes), note
            spans.append((start, end))
        self._charge(stretch, stretch_start)
        self._place(program, spans)
        return max((end for _, end in spans), default=origin)

    def _hand_over(self, command: Handover, now: int, note: str, in_use: int) -> int:
        if isinstance(command, HostCall):
            return self._on_host(command.layer, host_cycles(command.nodes, self._target), command.reason, now)
        if decides := isinstance(command, Branch | Loop):
            note = self.counts.note(command)
            self.notes.append(note)
        outer_times = self._times
        for program in command.programs:
            self._times = self.counts.runs[program] if decides else outer_times
            if self._times and decides and not command.inline:
                now = self._on_host(command.layer, dispatch_cycles(self._target), _DECIDES, now)
                tally = self.tallies[command.layer]
                tally.sram_bytes, tally.note = max(tally.sram_bytes, in_use), note
            if self._times:
                self._npu_running = command.inline
                now = self._enter(program, now, note, in_use)
        self._times, self._npu_running = outer_times, command.inline
        return self._draw_later_turns(command.layer, now) if outer_times == 1 else now

    def _on_host(self, layer: Layer, cycles: int, reason: str, now: int) -> int:
        tally = self.tallies[layer]
        tally.host_cycles += self._times * cycles
        tally.reasons[reason] = None
        self._undrawn["host"] += (self._times - 1) * cycles
        self.timeline.append(Interval("host", layer, now, now + cycles, "host"))
        self._npu_running = False
        return now + cycles

    def _draw_later_turns(self, layer: Layer, now: int) -> int:
        for engine, cycles in (+self._undrawn).items():
            self.timeline.append(Interval(engine, layer, now, now + cycles, "later turns"))
            now += cycles
        self._undrawn.clear()
        return now

    def _add_cycles(self, layer: Layer, cause: Cause, cycles: int) -> None:
        self.tallies[layer].causes[cause] += self._times * cycles
        self._undrawn["compute"] += (self._times - 1) * cycles

    def _tally_in_order(self, command: Compute | Dma | HostCall) -> Tally:
        """A layer's place is that of its first operation, since its weights may be fetched much earlier."""
        tally = self.tallies[command.layer]
        if not (tally.has_begun or isinstance(command, Dma)):
            tally.has_begun = True
            self.tallies[command.layer] = self.tallies.pop(command.layer)
        return tally

    def _start_job(self, layer: Layer) -> int:
        if self._npu_running:
            return 0
        self._npu_running = True
        self.jobs += self._times
        cycles = job_start_cycles(self._target)
        self._add_cycles(layer, Cause.COMMANDS, cycles)
        return cycles

    def _record(self, slot: Slot, origin: int) -> None:
        command, cost, tally = slot.command, slot.cost, self.tallies[slot.command.layer]
        tally.on_npu = True
        if isinstance(command, Compute):
            tally.macs += self._times * (command.work.macs // (1 + command.work.sparse))
        if cost:
            for total, moved in ((tally.read, cost.read), (tally.written, cost.written)):
                total.update({memory: self._times * count for memory, count in moved.items()})
            engine = "compute" if isinstance(command, Compute) else "dma"
            start = max(origin + slot.start - cost.fill, self._engines_free[engine])
            self._engines_free[engine] = end = origin + slot.end
            bound = max(cost.causes, key=cost.causes.__getitem__)
            self.timeline.append(Interval(engine, command.layer, start, end, str(bound)))

    def _charge(self, slots: Sequence[Slot], start: int) -> None:
        for layer, cause, cycles in charges(slots, start):
            self._add_cycles(layer, cause, cycles)

    def _place(self, program: Program, spans: Sequence[tuple[int, int]]) -> None:
        for each in program.allocations:
            if used := spans[max(each.first, 0) : each.last + 1]:
                start, end = min(start for start, _ in used), max(end for _, end in used)
                region = each.region
                self.residences.append(
                    Residence(each.name, str(region.memory), region.name, each.base, each.size, start, end)
                )


def _sram_in_use(program: Program) -> list[int]:
    """For each command. Without allocations nothing is known but the whole program's need."""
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
