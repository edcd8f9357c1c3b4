"""Packs a plan's many small regions into the target's memories, and points its commands there."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

from npu_sim.compiler.allocator import Block, allocate
from npu_sim.compiler.buffers import aligned
from npu_sim.compiler.stages import Stage
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.memory import Memory, Region, View, Wrap
from npu_sim.machine.program import Allocation, Command, Compute, Dma, Handover, Operand, Program, Step, Wait

Decoded = TypeVar("Decoded")

_ARENA_NAMES = {Memory.SRAM: "sram", Memory.EXTERNAL: "spill", Memory.TABLE: "tables"}


def link(stages: Sequence[Stage], inputs: Sequence[View], outputs: Sequence[View]) -> Program:
    lifetimes = _lifetimes(stages, inputs, outputs)
    homes = _pack_contents([region for region in lifetimes if region.contents is not None])
    overwrites = {new: old for stage in stages for new, old in stage.overwrites.items()}
    for memory in Memory:
        scratch = {r: life for r, life in lifetimes.items() if r.contents is None and r.memory is memory}
        homes |= _pack_scratch(memory, scratch, overwrites)
    mover = _Mover(homes)
    starts = [0, *itertools.accumulate(len(stage.commands) for stage in stages)]
    allocations = []
    for region, lifetime in lifetimes.items():
        if region.writable or region.memory is Memory.SRAM:
            alive = lifetime if region.contents is None else range(len(starts) - 1)
            # A result that replaces an input owns the bytes only from the next stage on.
            first = starts[min(alive.start + (region in overwrites), len(stages))]
            last = starts[min(alive.stop, len(stages))] - 1
            if first <= last or not stages:
                allocations.append(Allocation(region.name, *homes[region], region.size, first, max(last, 0)))
    return Program(
        (*dict.fromkeys(home for home, _ in homes.values()), *_room_for_callees(stages)),
        tuple(mover.command(command) for stage in stages for command in stage.commands),
        mover.views(inputs),
        mover.views(outputs),
        tuple(allocations),
    )


def _room_for_callees(stages: Sequence[Stage]) -> list[Region]:
    """The external memory of sub-programs. Their SRAM is reserved by the stages that run them."""
    handovers = (command for stage in stages for command in stage.commands if isinstance(command, Handover))
    size = sum(program.bytes_in(Memory.EXTERNAL) for command in handovers for program in command.programs)
    return [Region("sub-programs", Memory.EXTERNAL, size)] if size else []


def _lifetimes(
    stages: Sequence[Stage], inputs: Sequence[View], outputs: Sequence[View]
) -> dict[Region, range]:
    """In stages, since the commands within one overlap."""
    lifetimes = {view.region: range(1) for view in inputs}

    def use(regions: Iterable[Region], moment: int) -> None:
        for region in regions:
            lifetimes[region] = range(lifetimes[region].start if region in lifetimes else moment, moment + 1)

    for moment, stage in enumerate(stages):
        use([stage.reserved] if stage.reserved else [], moment)
        for command in stage.commands:
            if not isinstance(command, Wait):
                use((view.region for view in (*command.reads, *command.writes)), moment)
    use((view.region for view in outputs), max(len(stages) - 1, 0))
    return lifetimes


def _pack_contents(regions: Sequence[Region]) -> dict[Region, tuple[Region, int]]:
    """Constants end to end in each memory, and likewise state."""
    homes: dict[Region, tuple[Region, int]] = {}
    for memory, persistent in itertools.product(Memory, (False, True)):
        if members := [r for r in regions if (r.memory, r.persistent) == (memory, persistent)]:
            contents = b"".join((region.contents or b"").ljust(region.size, b"\0") for region in members)
            home = Region("state" if persistent else "constants", memory, len(contents), contents, persistent)
            bases = itertools.accumulate((region.size for region in members), initial=0)
            homes |= {region: (home, base) for region, base in zip(members, bases, strict=False)}
    return homes


def _pack_scratch(
    memory: Memory, lifetimes: dict[Region, range], overwrites: dict[Region, Region]
) -> dict[Region, tuple[Region, int]]:
    owners: dict[Region, Region] = {}
    blocks: dict[Region, Block] = {}
    for region, lifetime in lifetimes.items():
        owner = owners[region] = owners[overwrites[region]] if region in overwrites else region
        blocks[owner] = Block(aligned(owner.size), range(lifetimes[owner].start, lifetime.stop))
    addresses = dict(zip(blocks, allocate(list(blocks.values()), search=memory is Memory.SRAM), strict=True))
    size = max((addresses[owner] + block.size for owner, block in blocks.items()), default=0)
    arena = Region(_ARENA_NAMES.get(memory, str(memory)), memory, size)
    return {region: (arena, addresses[owner]) for region, owner in owners.items()}


class _Mover:
    def __init__(self, homes: dict[Region, tuple[Region, int]]) -> None:
        self._homes = homes

    def command(self, command: Command) -> Command:
        if isinstance(command, Dma):
            return Dma(command.layer, self._view(command.source), self._view(command.destination))
        if isinstance(command, Handover):
            return dataclasses.replace(
                command, reads=self.views(command.reads), writes=self.views(command.writes)
            )
        if isinstance(command, Compute):
            return dataclasses.replace(
                command,
                operands=tuple(map(self._operand, command.operands)),
                steps=tuple(map(self._step, command.steps)),
                output=self._view(command.output),
                weights=self._encoded(command.weights) if command.weights else None,
                records=self._encoded(command.records) if command.records else None,
            )
        return command

    def views(self, views: Iterable[View]) -> tuple[View, ...]:
        return tuple(map(self._view, views))

    def _view(self, view: View) -> View:
        home, base = self._homes[view.region]
        wraps = tuple(Wrap(wrap.start, wrap.shape, base + wrap.base) for wrap in view.wraps)
        return View(
            home,
            base + view.base,
            view.shape,
            view.dtype,
            view.strides,
            view.brick_stride,
            wraps,
            holds=view.region.name,
        )

    def _encoded(self, encoded: Encoded[Decoded]) -> Encoded[Decoded]:
        return Encoded(self.views(encoded.ranges), encoded.encoding)

    def _operand(self, operand: Operand) -> Operand:
        if not isinstance(operand.source, View):
            return operand
        return Operand(self._view(operand.source), operand.steps)

    def _step(self, step: Step) -> Step:
        if not isinstance(step.action, Encoded):
            return step
        return Step(step.layer, self._encoded(step.action), step.dtype)
