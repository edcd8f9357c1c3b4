"""Plays commands through the two queues, without values.

Every time here is a sum, a maximum or a minimum of whole costs and earlier times. That is why a
cheaper command can never make a program slower, and why cycles add up across empty queues.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_sim.machine.program import Branch, Command, Compute, Dma, Handover, HostCall, Program, Queue, Wait
from npu_sim.target.schema import Target
from npu_sim.timing.costs import Cost, cost_model
from npu_sim.timing.host import host_cycles


class Slot(NamedTuple):
    """When a command ran. A wait or a handover has no cost."""

    command: Command
    start: int
    end: int
    cost: Cost | None = None


def count_cycles(commands: Sequence[Command], target: Target) -> int:
    """The NPU's cycles from empty queues until both drain. Host operators take none of them."""
    return max((slot.end for slot in schedule(commands, target)), default=0)


def schedule(commands: Sequence[Command], target: Target) -> Iterator[Slot]:
    model, control = cost_model(target), target.npu.control
    dmas: list[int] = []
    operations: list[int] = []
    now = sram_free = external_free = 0
    for command in commands:
        if isinstance(command, Wait):
            ends = dmas if command.queue is Queue.DMA else operations
            if len(ends) > command.outstanding:
                now = max(now, ends[-1 - command.outstanding])
            yield Slot(command, now, now)
        elif isinstance(command, Dma | Compute):
            ends, depth = (
                (dmas, control.dmas_in_flight)
                if isinstance(command, Dma)
                else (operations, control.operations_in_flight)
            )
            if len(ends) >= depth:
                now = max(now, ends[-depth])
            cost = model.of(command)
            start = max(now, ends[-1]) if ends else now
            end = start + cost.cycles
            if cost.sram:
                sram_free = max(sram_free, start) + cost.sram
                end = max(end, sram_free)
            if cost.external:
                external_free = max(external_free, start) + cost.external
                end = max(end, external_free)
            ends.append(end)
            yield Slot(command, start, end, cost)
        else:
            start = max([now, *dmas[-1:], *operations[-1:]])
            now = start + sum(
                count_cycles(each.commands, target) for each in counted_programs(command, target)
            )
            yield Slot(command, start, now)


def counted_programs(command: Handover, target: Target) -> tuple[Program, ...]:
    """What a handover is charged for: the dearer side of a branch, and one iteration of a loop."""
    if isinstance(command, Branch):
        return (max(command.programs, key=lambda side: _cycles_with_host(side, target)),)
    return command.programs


def _cycles_with_host(program: Program, target: Target) -> int:
    calls = [command for command in program.all_commands() if isinstance(command, HostCall)]
    return count_cycles(program.commands, target) + sum(host_cycles(call.nodes, target) for call in calls)
