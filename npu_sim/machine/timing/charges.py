"""Charges each cycle of a schedule to one layer and one cause.

Where several things overlap, the cycle goes to the first of: an operation's steady run, the drain of
the one before, a DMA that holds up the next, the reading of commands, and the next one's fill.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from npu_sim.ir import Layer
from npu_sim.machine.program import Compute, Dma
from npu_sim.machine.timing.pipeline import Cause
from npu_sim.machine.timing.schedule import Slot

Charge = tuple[Layer, Cause, int]


def charges(slots: Sequence[Slot], now: int) -> Iterator[Charge]:
    """For commands that start from empty queues at `now`, with no handover among them."""
    dmas = deque(slot for slot in slots if isinstance(slot.command, Dma))
    previous: Slot | None = None
    for chain in _chains(slots):
        slot = chain[0]
        if previous and (drained := min(previous.end, slot.start)) > now:
            yield previous.command.layer, Cause.DRAIN, drained - now
            now = drained
        yield from _waits(dmas, now, slot.issued, slot.command.layer)
        yield from _shared(chain, slot.start - max(now, slot.issued))
        now, previous = slot.done, slot
    if previous:
        yield previous.command.layer, Cause.DRAIN, previous.end - now
        now = previous.end
    if dmas:
        yield from _waits(dmas, now, dmas[-1].end, dmas[-1].command.layer)


def _chains(slots: Sequence[Slot]) -> list[list[Slot]]:
    chains: list[list[Slot]] = []
    for slot in slots:
        if isinstance(slot.command, Compute):
            if slot.cost:
                chains.append([])
            chains[-1].append(slot)
    return chains


def _waits(dmas: deque[Slot], now: int, until: int, waiter: Layer) -> Iterator[Charge]:
    """A DMA that outlasts the wait was not what held it up."""
    while dmas and dmas[0].end <= until:
        dma = dmas.popleft()
        if dma.end > now:
            yield dma.command.layer, Cause.COMMANDS, max(dma.issued - now, 0)
            yield dma.command.layer, Cause.DMA, dma.end - max(dma.issued, now)
            now = dma.end
    if until > now:
        yield waiter, Cause.COMMANDS, until - now


def _shared(chain: list[Slot], fill: int) -> Iterator[Charge]:
    """The array's cycles are those of a chain's first operation. The rest are shared equally."""
    slot = chain[0]
    assert slot.cost
    causes = Counter(slot.cost.causes)
    causes.update({Cause.FILL: fill, Cause.CONTENTION: slot.done - slot.start - slot.cost.body})
    for cause, cycles in causes.items():
        spare = max(cycles - slot.cost.array, 0) if cause in slot.cost.causes else cycles
        share = spare // len(chain)
        yield slot.command.layer, cause, cycles - share * (len(chain) - 1)
        yield from ((follower.command.layer, cause, share) for follower in chain[1:])
