"""Simulates each engine's queue, to find when each command starts and ends.

Every time here is a sum or a maximum of whole costs and earlier times, and no order depends on a time. That
is why a cheaper command never makes a program slower, and why cycles add up across empty queues.
"""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import NamedTuple

from npu_sim.machine.program import (
    Branch,
    Command,
    Compute,
    Dma,
    Program,
    Queue,
    SynchronousCall,
    Wait,
)
from npu_sim.machine.timing.bus import BusResource
from npu_sim.machine.timing.cost_cache import CostModel
from npu_sim.machine.timing.host import host_costs
from npu_sim.machine.timing.pipeline import Cost
from npu_sim.target.schema import Target


class CommandTiming(NamedTuple):
    """When a command was issued, entered and left its steady state, and had written everything."""

    command: Command
    issued: int
    start: int
    done: int
    end: int
    cost: Cost | None = None
    """None for a wait, a synchronous call, and all of a chain but its first operation."""


_Timing = tuple[Command, int, int, int, int, Cost | None]
"""The fields of a `CommandTiming`. A plain tuple is much quicker to make."""
_END = itemgetter(CommandTiming._fields.index("end"))
_ENDS = attrgetter("ends")


def count_cycles(commands: Sequence[Command], target: Target, model: CostModel | None = None) -> int:
    """The NPU's cycles from empty queues until both drain. Host operators take none of them.

    A loop counts as one iteration here, which is enough to compare plans. An estimate counts all of them.
    """
    return max(map(_END, _simulate(commands, target, model)), default=0)


def simulate_queues(
    commands: Sequence[Command], target: Target, model: CostModel | None = None
) -> list[CommandTiming]:
    """The timing of each command, in order. `model` is the target's, with another cache."""
    return list(map(CommandTiming._make, _simulate(commands, target, model)))


def _simulate(commands: Sequence[Command], target: Target, model: CostModel | None) -> list[_Timing]:
    simulator = _QueueSimulator(target, model or CostModel(target))
    chain: list[Compute] = []
    for command in commands:
        if isinstance(command, Compute):
            chain.append(command)
            if command.work.chained:
                continue
        if chain:
            simulator.compute(chain)
            chain = []
        if isinstance(command, Wait):
            simulator.wait(command)
        elif isinstance(command, Dma):
            simulator.copy(command)
        elif isinstance(command, SynchronousCall):
            simulator.call(command)
    if chain:
        simulator.compute(chain)
    return simulator.timings


def own_cycles(program: Program, target: Target) -> int:
    """The cycles of one run, including the host's but not those of sub-programs."""
    timings = simulate_queues(program.commands, target)
    in_calls = sum(
        timing.end - timing.start for timing in timings if isinstance(timing.command, SynchronousCall)
    )
    on_host = sum(cost.cycles for cost in host_costs(program.commands, target).values())
    return max((timing.end for timing in timings), default=0) - in_calls + on_host


class _Queue:
    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.ends: list[int] = []
        """The end times of the commands that no wait has retired yet."""
        self.steady_until = self.last_result = 0
        self.chain_lengths: deque[int] = deque(maxlen=depth - 1)
        """How many of its commands each of the latest jobs has."""

    def drain_to(self, outstanding: int) -> int:
        """Retire all but `outstanding` commands, and return when the last retired one ends."""
        finished = len(self.ends) - outstanding
        if finished <= 0:
            return 0
        end = self.ends[finished - 1]
        del self.ends[:finished]
        return end


class _QueueSimulator:
    def __init__(self, target: Target, model: CostModel) -> None:
        self.timings: list[_Timing] = []
        self._target, self._model = target, model
        self._queues: dict[Queue, _Queue] = {}
        self._now = self._last_idle = 0
        self._last_issue: int | None = None
        self._free: dict[BusResource, int] = {}
        self._records_free: dict[_Queue, int] = {}
        """When each engine's reader of scale records has passed the padding behind the latest of them."""

    def wait(self, command: Wait) -> None:
        queue = self._queues.get(command.queue)
        self._now = now = max(self._now, queue.drain_to(command.outstanding) if queue else 0)
        if not any(map(_ENDS, self._queues.values())):
            self._become_idle(now)
        self.timings.append((command, now, now, now, now, None))

    def call(self, command: SynchronousCall) -> None:
        start = max([self._now, *(queue.drain_to(0) for queue in self._queues.values())])
        cycles = [count_cycles(program.commands, self._target) for program in command.programs]
        end = start + (max(cycles) if isinstance(command, Branch) else sum(cycles))
        self._become_idle(end)
        self.timings.append((command, start, start, end, end, None))

    def copy(self, command: Dma) -> None:
        cost, queue = self._model.of_dma(command), self._queue_of(command)
        start = self._issue(cost, queue.drain_to(queue.depth - 1), queue.steady_until)
        queue.steady_until = done = max(start + cost.steady, self._share_memories(cost, start))
        end = max([done + cost.drain, *queue.ends[-1:]])
        queue.ends.append(end)
        self.timings.append((command, self._now, start, done, end, cost))

    def compute(self, chain: list[Compute]) -> None:
        cost, members = self._model.of_chain(chain), [self._queue_of(command) for command in chain]
        # A chain takes one place in each of its engines' queues, but a wait counts each of its operations.
        queues = dict.fromkeys(members)
        has_room = idle = last_result = 0
        for queue in queues:
            has_room = max(has_room, queue.drain_to(sum(queue.chain_lengths)))
            idle, last_result = max(idle, queue.steady_until), max(last_result, queue.last_result)
            queue.chain_lengths.append(members.count(queue))
        start = self._issue(cost, has_room, idle)
        memories_done = self._share_memories(cost, start)
        # All but the first few slices need the previous operation's results.
        if (free := chain[0].work.block_dependency) < cost.slices:
            start = max(start, last_result + cost.refill - cost.steady * free // cost.slices)
        done = max(start + cost.steady, memories_done)
        if cost.records or cost.record_padding:
            has_records = max(start, self._records_free.get(members[0], 0)) + cost.records
            done, self._records_free[members[0]] = max(done, has_records), has_records + cost.record_padding
        end = max(done + cost.drain, last_result + max(cost.output, 1))
        for position, (command, queue) in enumerate(zip(chain, members, strict=True)):
            queue.steady_until, queue.last_result = done, end
            queue.ends.append(end)
            self.timings.append((command, self._now, start, done, end, None if position else cost))
        if self._target.npu.control.blocking_issue:
            self._now = max(self._now, idle)

    def _become_idle(self, now: int) -> None:
        self._now, self._last_issue, self._last_idle = now, None, now
        self._records_free.clear()

    def _queue_of(self, command: Compute | Dma) -> _Queue:
        if (name := command.queue) not in self._queues:
            control = self._target.npu.control
            depth = control.dmas_in_flight if isinstance(command, Dma) else control.operations_in_flight
            self._queues[name] = _Queue(depth)
        return self._queues[name]

    def _issue(self, cost: Cost, has_room: int, idle: int) -> int:
        """Returns the earliest start of the steady state. After a drain, the command is already fetched."""
        read = 0 if self._last_issue is None else self._last_issue + cost.issue
        self._now = self._last_issue = max(self._now, read, has_room)
        return max(self._now + cost.fill, idle)

    def _share_memories(self, cost: Cost, start: int) -> int:
        """Memories serve commands in the program's order. Returns when they have served this one."""
        done, free, idle = 0, self._free, self._last_idle
        # This is the planner's innermost loop, where comparisons are much quicker than `max`.
        for resource, cycles in cost.busy:
            turn, earliest = free.get(resource, 0), start - resource.burst_credit
            if turn < earliest:
                turn = earliest
            free[resource] = end = (turn if turn > idle else idle) + cycles
            if end > done:
                done = end
        return done
