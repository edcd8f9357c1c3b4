"""A stage: the commands of one task or one cascade, from empty queues to empty queues.

Nothing overlaps the end of a stage, so the cycles of a program are exactly the sum of its stages'.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from npu_sim.machine.memory import Region
from npu_sim.machine.program import Command, Compute, Dma, Queue, Wait


@dataclass(frozen=True)
class Stage:
    commands: list[Command]
    overwrites: Mapping[Region, Region] = field(default_factory=dict)
    """Outputs that take the place of an input."""
    reserved: Region | None = None
    """Room that no command addresses, for sub-programs."""


@dataclass(eq=False, slots=True)
class Option:
    """One way to run a stage. Its commands are written only if it might be the fastest."""

    scratch_bytes: int
    """SRAM for its own buffers, besides the resident tensors."""
    cycles: float
    """A lower bound, until `commands` is set and it is the timing model's figure."""
    write: Callable[[], list[Command]]
    tighter_bounds: list[Callable[[], float]] = field(default_factory=list)
    """Those not yet tried, cheapest first. Each may rule the option out before it is written."""
    commands: list[Command] | None = None


@dataclass(eq=False, slots=True)
class Family:
    """Options of one kind, which are listed only if one of them might be on the fastest path."""

    floor: float
    """A lower bound on the cycles of each."""
    list_options: Callable[[], list[Option]]
    options: list[Option] | None = None

    def expand(self) -> list[Option]:
        if self.options is None:
            self.options = self.list_options()
        return self.options


@dataclass(eq=False, slots=True)
class Candidates:
    """All the options for one stage."""

    families: list[Family]

    def cycles(self, room: int) -> float:
        """A lower bound on the stage's cycles with `room` bytes of scratch."""
        least = math.inf
        for family in self.families:
            if family.options is None:
                least = min(least, family.floor)
            else:
                for option in family.options:
                    if option.cycles < least and option.scratch_bytes <= room:
                        least = option.cycles
        return least

    def least_scratch_bytes(self) -> float:
        """Zero until the options are listed."""
        if any(family.options is None for family in self.families):
            return 0
        return min(
            (each.scratch_bytes for family in self.families for each in family.expand()), default=math.inf
        )


def with_waits(commands: Iterable[Dma | Compute]) -> list[Command]:
    """Add the waits that keep the two queues off each other's buffers, and drain both at the end."""
    issued = dict.fromkeys(Queue, 0)
    finished = dict.fromkeys(Queue, 0)
    last_write: dict[Queue, dict[Region, int]] = {queue: {} for queue in Queue}
    last_use: dict[Queue, dict[Region, int]] = {queue: {} for queue in Queue}
    result: list[Command] = []
    for command in commands:
        own, other = (Queue.DMA, Queue.COMPUTE) if isinstance(command, Dma) else (Queue.COMPUTE, Queue.DMA)
        reads, writes = [view.region for view in command.reads], [view.region for view in command.writes]
        needed = max(
            [last_write[other].get(region, 0) for region in reads]
            + [last_use[other].get(region, 0) for region in writes],
            default=0,
        )
        if needed > finished[other]:
            result.append(Wait(command.layer, other, issued[other] - needed))
            finished[other] = needed
        issued[own] += 1
        last_use[own].update(dict.fromkeys(reads + writes, issued[own]))
        last_write[own].update(dict.fromkeys(writes, issued[own]))
        result.append(command)
    return result + [Wait(result[-1].layer, queue) for queue in Queue if issued[queue] > finished[queue]]
