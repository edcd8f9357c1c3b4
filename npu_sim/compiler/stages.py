"""A stage: the commands of one task or one cascade, from empty queues to empty queues.

Nothing overlaps the end of a stage, so the cycles of a program are exactly the sum of its stages'.
"""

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


@dataclass(eq=False)
class Option:
    """One way to run a stage. Its commands are written only if it might be the fastest."""

    scratch_bytes: int
    """SRAM for its own buffers, besides the resident tensors."""
    cycles: float
    """An optimistic figure, until `commands` is set and it is the timing model's."""
    write: Callable[[], list[Command]]
    commands: list[Command] | None = None
    tiles: int = 1
    second_look: Callable[[], float] | None = None
    """Gives another optimistic figure, which may rule the option out before it is written."""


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
