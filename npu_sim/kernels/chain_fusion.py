"""Joins the chain calls that feed one another, and drops the loads and stores between them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from npu_sim.kernels.builder import ScratchBuffer, Slot
from npu_sim.kernels.calls import Address, ChainCall, KernelCall
from npu_sim.kernels.chains import WHOLE, Register
from npu_sim.kernels.instructions import Instruction, Load, Store

_MOST_INSTRUCTIONS = 128
"""This bounds the registers and scalars that a block touches."""


def flatten(call: KernelCall | tuple) -> Iterator[Any]:
    """The arguments in the order in which native code reads them."""
    for item in call:
        if isinstance(item, tuple) and not isinstance(item, Slot):
            yield from flatten(item)
        else:
            yield item


@dataclass(eq=False)
class _OpenChain:
    """A chain that has been put off, so that later ones may still join it. Open chains are independent."""

    length: int
    instructions: list[Instruction]
    stored: set[ScratchBuffer] = field(init=False)
    mentioned: set[ScratchBuffer] = field(init=False)

    def __post_init__(self) -> None:
        self.stored = {each.destination for each in self.instructions if isinstance(each, Store)}
        self.mentioned = _buffers(self.instructions)

    def can_feed(self, later: "_OpenChain") -> bool:
        """Whether `later` reads each element that this one stores at the very position where it is made."""
        whole = {(each.destination, each.itemsize) for each in self.instructions if isinstance(each, Store)}
        readers = (each for each in later.instructions if _buffers([each]) & self.stored)
        return self.length == later.length and all(
            isinstance(each, Load) and each.run_length == WHOLE and (each.source, each.itemsize) in whole
            for each in readers
        )

    def take_in(self, earlier: "_OpenChain") -> None:
        self.instructions[:0] = earlier.instructions
        self.stored |= earlier.stored
        self.mentioned |= earlier.mentioned


def fuse_chains(calls: Sequence[KernelCall]) -> list[KernelCall]:
    ordered: list[KernelCall | _OpenChain] = []
    waiting: list[_OpenChain] = []
    for call in calls:
        if isinstance(call, ChainCall):
            chain = _OpenChain(call.length, list(call.instructions))
            feeding = [each for each in waiting if each.stored & chain.mentioned]
            room = _MOST_INSTRUCTIONS - len(chain.instructions)
            joining = [each for each in feeding if each.can_feed(chain) and len(each.instructions) <= room]
            ordered += [each for each in feeding if each not in joining]
            for each in joining:
                chain.take_in(each)
            waiting = [*(each for each in waiting if each not in feeding), chain]
        else:
            buffers = _buffers([call])
            needed = [each for each in waiting if each.mentioned & buffers]
            ordered += [*needed, call]
            waiting = [each for each in waiting if each not in needed]
    ordered += waiting
    users = Counter(
        buffer
        for each in ordered
        for buffer in (each.mentioned if isinstance(each, _OpenChain) else _buffers([each]))
    )
    return [_closed(each, users) if isinstance(each, _OpenChain) else each for each in ordered]


def _buffers(items: Sequence[tuple]) -> set[ScratchBuffer]:
    return {item for each in items for item in flatten(each) if type(item) is ScratchBuffer}


def _closed(chain: _OpenChain, users: Counter[ScratchBuffer]) -> ChainCall:
    """Reads from registers what they hold already, and stores only what something else reads."""
    holders: dict[tuple[ScratchBuffer, int, int], Address] = {}
    names: dict[Register, Address] = {}
    kept: list[Instruction] = []
    for original in chain.instructions:
        each = _renamed(original, names)
        if isinstance(each, Store):
            holders[each.destination, each.itemsize, each.bias] = each.first
        elif isinstance(each, Load) and each.run_length == WHOLE:
            holder = holders.setdefault((each.source, each.itemsize, each.bias), each.output)
            if holder is not each.output:
                names[each.output] = holder
                continue
        kept.append(each)
    loaded = _buffers([each for each in kept if isinstance(each, Load)])
    kept = [
        each
        for each in kept
        if not isinstance(each, Store) or users[each.destination] > 1 or each.destination in loaded
    ]
    return ChainCall(chain.length, len(kept), _with_few_registers(kept))


def _renamed(instruction: Any, names: dict[Register, Address]) -> Instruction:
    return instruction._make(
        names.get(item, item) if type(item) is Register else item for item in instruction
    )


def _with_few_registers(instructions: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """A register is used again after its last reader, which may itself write to it."""
    last = {item: at for at, each in enumerate(instructions) for item in each if type(item) is Register}
    names: dict[Register, Address] = {}
    free: list[Register] = []
    for at, each in enumerate(instructions):
        ending = dict.fromkeys(item for item in each if type(item) is Register and last[item] == at)
        free += [names[register] for register in ending if register in names]
        if not isinstance(each, Store):
            names[each.output] = free.pop() if free else each.output
    return tuple(_renamed(each, names) for each in instructions)
