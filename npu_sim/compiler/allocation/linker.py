"""The linker: packs a plan's regions into one arena for each memory, and relocates the commands there."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from npu_sim.compiler.allocation.allocator import LiveRange, allocate
from npu_sim.compiler.buffers import aligned
from npu_sim.ir.fused import Step
from npu_sim.ir.sizes import round_up
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.memory import Memory, Region, View, Wrap
from npu_sim.machine.program import (
    Allocation,
    Command,
    CommandStep,
    Compute,
    Dma,
    IndexedDma,
    Operand,
    Program,
    SynchronousCall,
    Wait,
)

Decoded = TypeVar("Decoded")

_ARENA_NAMES = {Memory.SRAM: "sram", Memory.EXTERNAL: "spill", Memory.TABLE: "tables"}


@dataclass(frozen=True)
class StageCommands:
    """The commands of one stage of a plan, before their regions have addresses."""

    commands: list[Command]
    overwrites: Mapping[Region, Region] = field(default_factory=dict)
    """Maps each output that is computed in place to the input that it overwrites."""
    reserved: Sequence[Region] = ()
    """What is set aside for sub-programs, or for an array to load by itself. No command addresses it."""


def link(
    stages: Sequence[StageCommands],
    inputs: Sequence[View],
    outputs: Sequence[View],
    bank_bytes: Mapping[Memory, int] | None = None,
) -> Program:
    """`bank_bytes` has the unit in which each on-chip memory is allotted."""
    lifetimes, banks = _lifetimes(stages, inputs, outputs), bank_bytes or {}
    memories = list(dict.fromkeys([*Memory, *banks]))
    locations = _pack_contents(
        [region for region in lifetimes if region.contents is not None], memories, banks
    )
    overwrites = {new: old for stage in stages for new, old in stage.overwrites.items()}
    for memory in memories:
        scratch = {r: life for r, life in lifetimes.items() if r.contents is None and r.memory is memory}
        locations |= _pack_scratch(memory, scratch, overwrites, banks.get(memory))
    relocator = _Relocator(locations)
    starts = [0, *itertools.accumulate(len(stage.commands) for stage in stages)]
    # In a memory with banks, the constants are one buffer, and so is the state.
    packed = {r: locations[r][0] for r in lifetimes if r.contents is not None and banks.get(r.memory, 1) > 1}
    end = max(starts[-1] - 1, 0)
    allocations = [
        Allocation(each.name, each, 0, each.size, 0, end) for each in dict.fromkeys(packed.values())
    ]
    for region, lifetime in lifetimes.items():
        if (region.writable or region.memory in banks) and region not in packed:
            alive = lifetime if region.contents is None else range(len(starts) - 1)
            # A result that replaces an input owns the bytes only from the next stage on.
            first = starts[min(alive.start + (region in overwrites), len(stages))]
            last = starts[min(alive.stop, len(stages))] - 1
            if first <= last or not stages:
                allocations.append(
                    Allocation(region.name, *locations[region], region.size, first, max(last, 0))
                )
    return Program(
        (*dict.fromkeys(arena for arena, _ in locations.values()), *_callee_regions(stages)),
        tuple(relocator.command(command) for stage in stages for command in stage.commands),
        relocator.views(inputs),
        relocator.views(outputs),
        tuple(allocations),
    )


def _callee_regions(stages: Sequence[StageCommands]) -> list[Region]:
    """The external memory of sub-programs. Their on-chip memory is reserved by the stages that run them."""
    calls = (
        command for stage in stages for command in stage.commands if isinstance(command, SynchronousCall)
    )
    size = sum(program.bytes_in(Memory.EXTERNAL) for command in calls for program in command.programs)
    return [Region("sub-programs", Memory.EXTERNAL, size)] if size else []


def _lifetimes(
    stages: Sequence[StageCommands], inputs: Sequence[View], outputs: Sequence[View]
) -> dict[Region, range]:
    """Each region's live range. It is counted in stages, because the commands within one run concurrently."""
    lifetimes = {view.region: range(1) for view in inputs}

    def use(regions: Iterable[Region], moment: int) -> None:
        for region in regions:
            lifetimes[region] = range(lifetimes[region].start if region in lifetimes else moment, moment + 1)

    for moment, stage in enumerate(stages):
        use(stage.reserved, moment)
        for command in stage.commands:
            if not isinstance(command, Wait):
                use((view.region for view in (*command.reads, *command.writes)), moment)
    use((view.region for view in outputs), max(len(stages) - 1, 0))
    return lifetimes


def _pack_contents(
    regions: Sequence[Region], memories: Sequence[Memory], banks: Mapping[Memory, int]
) -> dict[Region, tuple[Region, int]]:
    """Pack the initialised regions end to end, with constants and state apart in each memory."""
    locations: dict[Region, tuple[Region, int]] = {}
    for memory, persistent in itertools.product(memories, (False, True)):
        if members := [r for r in regions if (r.memory, r.persistent) == (memory, persistent)]:
            contents = b"".join((region.contents or b"").ljust(region.size, b"\0") for region in members)
            contents = contents.ljust(round_up(len(contents), banks.get(memory, 1)), b"\0")
            name = "state" if persistent else "constants"
            name += "" if memory in (Memory.SRAM, Memory.EXTERNAL, Memory.HOST) else f" in {memory}"
            arena = Region(name, memory, len(contents), contents, persistent)
            bases = itertools.accumulate((region.size for region in members), initial=0)
            locations |= {region: (arena, base) for region, base in zip(members, bases, strict=False)}
    return locations


def _pack_scratch(
    memory: Memory, lifetimes: dict[Region, range], overwrites: dict[Region, Region], bank_bytes: int | None
) -> dict[Region, tuple[Region, int]]:
    """`bank_bytes` is None off chip, where a tight packing is not worth a search."""
    owners: dict[Region, Region] = {}
    ranges: dict[Region, LiveRange] = {}
    for region, lifetime in lifetimes.items():
        owner = owners[region] = owners[overwrites[region]] if region in overwrites else region
        size = round_up(owner.size, bank_bytes) if bank_bytes and bank_bytes > 1 else aligned(owner.size)
        ranges[owner] = LiveRange(size, range(lifetimes[owner].start, lifetime.stop))
    addresses = dict(zip(ranges, allocate(list(ranges.values()), search=bool(bank_bytes)), strict=True))
    size = max((addresses[owner] + live.size for owner, live in ranges.items()), default=0)
    arena = Region(_ARENA_NAMES.get(memory, str(memory)), memory, size)
    return {region: (arena, addresses[owner]) for region, owner in owners.items()}


class _Relocator:
    def __init__(self, locations: dict[Region, tuple[Region, int]]) -> None:
        self._locations = locations

    def command(self, command: Command) -> Command:
        if isinstance(command, IndexedDma):
            source, destination, indices = self.views((command.source, command.destination, command.indices))
            return dataclasses.replace(command, source=source, destination=destination, indices=indices)
        if isinstance(command, Dma):
            return Dma(
                command.layer,
                self._view(command.source),
                self._view(command.destination),
                engine=command.engine,
            )
        if isinstance(command, SynchronousCall):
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
        arena, base = self._locations[view.region]
        wraps = tuple(Wrap(wrap.start, wrap.shape, base + wrap.base) for wrap in view.wraps)
        holds, strides = view.region.name, view.strides
        return View(arena, base + view.base, view.shape, view.dtype, strides, view.brick_stride, wraps, holds)

    def _encoded(self, encoded: Encoded[Decoded]) -> Encoded[Decoded]:
        return Encoded(self.views(encoded.ranges), encoded.encoding)

    def _operand(self, operand: Operand) -> Operand:
        source = operand.source
        return Operand(self._view(source), operand.steps) if isinstance(source, View) else operand

    def _step(self, step: CommandStep) -> CommandStep:
        table = step.operator
        return Step(step.layer, self._encoded(table), step.dtype) if isinstance(table, Encoded) else step
