"""Attributes each simulated cycle to exactly one layer and one cause.

Where activities overlap, the cycle goes to the first of: an operation's steady state, the drain of the one
before, a DMA that stalls the next, command fetch, and the next operation's pipeline fill. Where
engines run side by side, it goes to the operation that was issued first.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from npu_sim.ir import Layer
from npu_sim.machine.program import Compute, Dma
from npu_sim.machine.timing.pipeline import Cause
from npu_sim.machine.timing.queues import CommandTiming

Charge = tuple[Layer, Cause, int]


def attribute_cycles(timings: Sequence[CommandTiming], now: int) -> Iterator[Charge]:
    """The commands must start from empty queues at `now`, with no synchronous call among them."""
    dmas = deque(
        sorted((each for each in timings if isinstance(each.command, Dma)), key=lambda each: each.end)
    )
    previous: CommandTiming | None = None
    for chain in _chains(timings):
        timing = chain[0]
        if previous and (drained := min(previous.end, timing.start)) > now:
            yield previous.command.layer, Cause.DRAIN, drained - now
            now = drained
        yield from _waits(dmas, now, timing.issued, timing.command.layer)
        yield from _split_over_chain(chain, timing.start - max(now, timing.issued))
        now = max(now, timing.done)
        previous = previous if previous and previous.end > timing.end else timing
    if previous:
        yield previous.command.layer, Cause.DRAIN, previous.end - now
        now = previous.end
    if dmas:
        yield from _waits(dmas, now, dmas[-1].end, dmas[-1].command.layer)


def _chains(timings: Sequence[CommandTiming]) -> list[list[CommandTiming]]:
    chains: list[list[CommandTiming]] = []
    for timing in timings:
        if isinstance(timing.command, Compute):
            if timing.cost:
                chains.append([])
            chains[-1].append(timing)
    return chains


def _waits(dmas: deque[CommandTiming], now: int, until: int, waiter: Layer) -> Iterator[Charge]:
    """Attribute a stall to the DMAs that end during it, and what remains to command fetch."""
    while dmas and dmas[0].end <= until:
        dma = dmas.popleft()
        if dma.end > now:
            yield dma.command.layer, Cause.COMMANDS, max(dma.issued - now, 0)
            yield dma.command.layer, Cause.DMA, dma.end - max(dma.issued, now)
            now = dma.end
    if until > now:
        yield waiter, Cause.COMMANDS, until - now


def _split_over_chain(chain: list[CommandTiming], fill: int) -> Iterator[Charge]:
    """A chain's MAC array cycles go to its first operation. The other cycles are shared equally.

    A negative `fill` is the part of the steady state that another engine's operation hid.
    """
    timing = chain[0]
    assert timing.cost
    causes = Counter(timing.cost.causes)
    causes.update(
        {Cause.FILL: max(fill, 0), Cause.CONTENTION: timing.done - timing.start - timing.cost.steady}
    )
    hidden = max(-fill, 0)
    for cause in sorted(causes, key=lambda cause: cause is not Cause.CONTENTION):
        taken = min(hidden, causes[cause])
        causes[cause], hidden = causes[cause] - taken, hidden - taken
    for cause, cycles in causes.items():
        spare = max(cycles - timing.cost.array, 0) if cause in timing.cost.causes else cycles
        share = spare // len(chain)
        yield timing.command.layer, cause, cycles - share * (len(chain) - 1)
        yield from ((follower.command.layer, cause, share) for follower in chain[1:])
