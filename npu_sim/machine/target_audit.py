"""Statically checks that a program asks nothing of a target's engines and memories that they cannot do."""

import itertools
import math
from collections.abc import Iterator

from npu_sim.errors import ProgramError
from npu_sim.ir import EngineKind
from npu_sim.ir.sizes import round_up
from npu_sim.machine.memory import Memory, View
from npu_sim.machine.program import Allocation, Compute, Dma, Program, SynchronousCall
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.memory import Role
from npu_sim.target.placement import holding
from npu_sim.target.schema import Target

_UNDECLARED = (Memory.TABLE, Memory.STREAM)


def audit_on_target(program: Program, target: Target) -> None:
    """For programs of our own compiler. Vela's follow its own description of the hardware."""
    audit_sizes(program, target)
    _Rules(target).check(program)


def audit_sizes(program: Program, target: Target) -> None:
    for name, memory in holding(target, program.bytes_in(Memory.EXTERNAL)).memories.items():
        if (needed := program.bytes_in(Memory(name))) > memory.size_bytes:
            raise ProgramError(
                f"the program takes {needed:,} bytes of {name}, which has {memory.size_bytes:,}"
            )


class _Rules:
    def __init__(self, target: Target) -> None:
        self._target, self._engines = target, target.engines
        self._reach = {name: target.reach(name) for name in self._engines}

    def check(self, program: Program) -> None:
        self._check_banks(program)
        if self._target.npu.waits_for_input:
            self._check_own_buffer(program)
        chain: list[Compute] = []
        for position, (command, following) in enumerate(itertools.pairwise((*program.commands, None))):
            if isinstance(command, SynchronousCall):
                for inner in command.programs:
                    self.check(inner)
            elif isinstance(command, Compute | Dma):
                for fault in itertools.chain(
                    self._faults(command, following), _stray_streams(command, chain)
                ):
                    raise ProgramError(f"{command.layer}: command {position} {fault}")
                chain = [*chain, command] if isinstance(command, Compute) and command.work.chained else []

    def _faults(self, command: Compute | Dma, following: object) -> Iterator[str]:
        engine = self._engines.get(command.engine)
        if engine is None:
            yield f"runs on '{command.engine}', and the engines are {', '.join(self._engines)}"
            return
        if not _suits(command, engine.kind):
            yield f"cannot run on '{command.engine}', an engine of the kind '{engine.kind}'"
        for view, role in _roles(command):
            memory = view.region.memory
            if memory in _UNDECLARED:
                continue
            if memory not in self._reach[command.engine]:
                yield f"uses {view} in {memory}, which '{command.engine}' does not reach"
            elif role and not self._target.may_hold(memory, role):
                yield f"has {view} in {memory}, which holds no {role}"
        if isinstance(command, Dma):
            yield from self._skipped_levels(command)
        elif command.work.chained:
            yield from self._broken_stream(command, following)

    def _broken_stream(self, command: Compute, following: object) -> Iterator[str]:
        if not isinstance(following, Compute):
            yield "streams its result, but no operation follows at once to take it"
        elif following.engine not in self._target.downstream(command.engine):
            yield f"streams from '{command.engine}' to '{following.engine}', which it does not feed"

    def _skipped_levels(self, command: Dma) -> Iterator[str]:
        """A transfer stays in one memory, or crosses one level of the hierarchy."""
        ends = command.source.region.memory, command.destination.region.memory
        if ends[0] is ends[1] or any(end in _UNDECLARED for end in ends):
            return
        if not any(
            outer in self._target.memory.outwards_from(inner)[1:2] for inner, outer in (ends, ends[::-1])
        ):
            yield f"moves data between {ends[0]} and {ends[1]}, past the memories that join them"

    def _check_own_buffer(self, program: Program) -> None:
        """An array that loads its own buffer needs whole banks for its input, beside its weights."""
        buffer, atom_bytes = self._target.memory.sram, self._target.npu.bus.atom_bytes or 1
        loaded = None
        for position, command in enumerate(program.commands):
            if not (isinstance(command, Compute) and command.engine == MAIN_ENGINE and command.work.macs):
                continue
            place, work, weights = f"{command.layer}: command {position}", command.work, command.weights
            *pixels, depth = (source := command.feature_maps[0]).shape
            inputs = math.prod(pixels) * round_up(depth * source.dtype.itemsize, atom_bytes)
            needed = round_up(inputs, max(buffer.bank_bytes, 1)) + (work.weight_buffer_bytes or 0)
            if needed > buffer.size_bytes:
                raise ProgramError(
                    f"{place} loads {needed:,} bytes into sram, which has {buffer.size_bytes:,}"
                )
            if weights and weights.ranges[0].region.memory is not Memory.SRAM:
                has_room = weights.nbytes <= (work.weight_buffer_bytes or buffer.size_bytes - needed)
                if work.reuses_weights and not (weights == loaded and has_room):
                    raise ProgramError(
                        f"{place} reuses weights that the operation before did not leave in sram"
                    )
                loaded = weights

    def _check_banks(self, program: Program) -> None:
        """Resident constants are packed end to end, and count as one buffer."""
        for name, memory in self._target.memory.on_chip.items():
            if not memory.banks:
                continue
            live: list[Allocation] = []
            held = (
                each
                for each in program.allocations
                if each.region.memory == name and each.region.writable and each.size
            )
            for new in sorted(held, key=lambda each: each.first):
                live = [old for old in live if old.last >= new.first]
                for old in live:
                    if (bank := _shared_bank(old, new, memory.bank_bytes)) is not None:
                        raise ProgramError(
                            f"'{old.name}' and '{new.name}' are both in bank {bank} of {name} "
                            f"at command {new.first}"
                        )
                live.append(new)


def _suits(command: Compute | Dma, kind: EngineKind) -> bool:
    """A DMA engine runs the transfers, and may run operators that only move data, such as a transpose."""
    if isinstance(command, Dma):
        return kind is EngineKind.DMA
    return kind is not EngineKind.DMA or command.operator.work.engine is EngineKind.DMA


def _stray_streams(command: Compute | Dma, chain: list[Compute]) -> Iterator[str]:
    """A streamed value is stored nowhere, so it exists only for the later operations of its own chain."""
    given = [earlier.output.region for earlier in chain]
    if any(view.region.memory is Memory.STREAM and view.region not in given for view in command.reads):
        yield "takes a stream that no operation before it gives"
    is_chained = isinstance(command, Compute) and command.work.chained
    if not is_chained and any(view.region.memory is Memory.STREAM for view in command.writes):
        yield "leaves its result in a stream, but ends its chain"


def _shared_bank(one: Allocation, other: Allocation, bank_bytes: int) -> int | None:
    """Buffers that overlap are worked on in place, and so are one operand."""
    low, high = sorted((one, other), key=lambda each: each.base)
    end, bank = low.base + low.size, high.base // bank_bytes
    is_shared = low.region is high.region and end <= high.base and (end - 1) // bank_bytes == bank
    return bank if is_shared else None


def _roles(command: Compute | Dma) -> Iterator[tuple[View, Role | None]]:
    """Each view with its role in the operation. A transfer does not know what its bytes are for."""
    if isinstance(command, Dma):
        yield from ((view, None) for view in command.reads + command.writes)
        return
    maps = command.feature_maps
    yield from ((view, Role.INPUTS) for view in maps)
    yield from ((view, Role.WEIGHTS) for view in command.reads[len(maps) :])
    yield from ((view, Role.RESULTS) for view in command.writes)
