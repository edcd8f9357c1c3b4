"""Charges every cycle of a schedule to one layer and one cause."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_sim.ir import Layer
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Branch, Compute, Dma, Handover, HostCall, Loop, Program
from npu_sim.target.schema import Target
from npu_sim.timing.host import host_cycles
from npu_sim.timing.schedule import Slot, counted_programs, schedule

_NOTES = {Branch: "the dearer branch is counted", Loop: "one iteration is counted"}


class Interval(NamedTuple):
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
    host_cycles: int = 0
    macs: int = 0
    sram_traffic: int = 0
    external_traffic: int = 0
    sram_bytes: int = 0
    reasons: dict[str, None] = field(default_factory=dict)
    note: str = ""


class Ledger:
    def __init__(self, program: Program, target: Target) -> None:
        self.tallies: dict[Layer, Tally] = defaultdict(Tally)
        self.timeline: list[Interval] = []
        self.residences: list[Residence] = []
        self.notes: list[str] = []
        self.jobs = 0
        """How often the driver starts the NPU: at first, and again after each host operator."""
        self._target = target
        self._npu_running = False
        self._enter(program, 0, "")

    def _enter(self, program: Program, origin: int, note: str) -> int:
        """Account for a program that starts at `origin` on the timeline, and return when it ends."""
        spans: list[tuple[int, int]] = []
        stretch: list[Slot] = []
        in_use = _sram_in_use(program)
        for position, slot in enumerate(schedule(program.commands, self._target)):
            command, start, end = slot.command, origin + slot.start, origin + slot.end
            if isinstance(command, Handover):
                self._charge(stretch)
                stretch = []
                end = self._hand_over(command, start, note)
                origin = end - slot.end
            elif slot.cost:
                self._record(slot, origin, note)
                stretch.append(slot)
            if isinstance(command, Compute | Dma | HostCall):
                tally = self.tallies[command.layer]
                tally.sram_bytes = max(tally.sram_bytes, in_use[position])
            spans.append((start, end))
        self._charge(stretch)
        self._place(program, spans)
        return max((end for _, end in spans), default=origin)

    def _hand_over(self, command: Handover, now: int, note: str) -> int:
        if isinstance(command, HostCall):
            tally, cycles = self.tallies[command.layer], host_cycles(command.nodes, self._target)
            tally.host_cycles += cycles
            tally.reasons[command.reason] = None
            tally.note = note
            self.timeline.append(Interval("host", command.layer, now, now + cycles, "host"))
            self._npu_running = False
            return now + cycles
        if type(command) in _NOTES:
            note = f"{command.layer}: {_NOTES[type(command)]}"
            self.notes.append(note)
        for program in counted_programs(command, self._target):
            now = self._enter(program, now, note)
        return now

    def _record(self, slot: Slot, origin: int, note: str) -> None:
        command, tally = slot.command, self.tallies[slot.command.layer]
        assert slot.cost
        self.jobs += not self._npu_running
        self._npu_running = tally.on_npu = True
        tally.note = note
        tally.sram_traffic += slot.cost.moved[0]
        tally.external_traffic += slot.cost.moved[1]
        if isinstance(command, Compute):
            tally.macs += command.work.macs
        engine = "compute" if isinstance(command, Compute) else "dma"
        self.timeline.append(
            Interval(engine, command.layer, origin + slot.start, origin + slot.end, slot.cost.cause)
        )

    def _charge(self, slots: Sequence[Slot]) -> None:
        """A cycle belongs to the operation that runs in it; failing that, to the DMA that is awaited."""
        operations = [slot for slot in slots if isinstance(slot.command, Compute)]
        dmas = [slot for slot in slots if isinstance(slot.command, Dma)][::-1]
        now = min((slot.start for slot in slots), default=0)
        for slot in operations:
            assert slot.cost
            now = self._charge_dmas(dmas, now, slot.start)
            causes, left = self.tallies[slot.command.layer].causes, slot.end - now
            for cause, cycles in (
                (slot.cost.cause, slot.cost.cycles - slot.cost.overhead),
                ("overhead", slot.cost.overhead),
            ):
                causes[cause] += min(cycles, left)
                left -= min(cycles, left)
            causes["contention"] += left
            now = slot.end
        self._charge_dmas(dmas, now, dmas[0].end if dmas else now)

    def _charge_dmas(self, dmas: list[Slot], now: int, until: int) -> int:
        while now < until:
            while dmas[-1].end <= now:
                dmas.pop()
            reached = min(dmas[-1].end, until)
            self.tallies[dmas[-1].command.layer].causes["dma"] += reached - now
            now = reached
        return now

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
