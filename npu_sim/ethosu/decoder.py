"""Turns a command stream into the commands of a Program."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npu_sim import limits
from npu_sim.errors import LimitError
from npu_sim.ethosu.branches import Jump, Placed, structured
from npu_sim.ethosu.configuration import OPERATIONS_IN_FLIGHT, Family
from npu_sim.ethosu.dma import decode_dma, indexed_dmas
from npu_sim.ethosu.encodings import CommandLocation
from npu_sim.ethosu.registers import Registers
from npu_sim.ethosu.stream import Instruction, Stream, stream_error
from npu_sim.ethosu.u55 import U55Decoder
from npu_sim.ethosu.u85 import U85Decoder
from npu_sim.ir import DType, Layer, RuleError, require
from npu_sim.ir.sizes import round_up
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Command, Compute, Program, Queue, Wait

_OPERATIONS = {
    "NPU_OP_CONV": "conv",
    "NPU_OP_DEPTHWISE": "depthwise",
    "NPU_OP_POOL": "pool",
    "NPU_OP_ELEMENTWISE": "elementwise",
    "NPU_OP_RESIZE": "resize",
}
_BRANCH = "NPU_OP_BRANCH"
_ALIGNMENT = 16


class DecodedStream(NamedTuple):
    commands: tuple[Command, ...]
    internal_regions: tuple[Region, ...]


def decode(
    stream: Stream, regions: Mapping[int, Region], owner: Layer, layers: Mapping[int, Layer]
) -> DecodedStream:
    """`layers` gives the source layer of the operation at an offset, where it is known."""
    decoder = _StreamDecoder(stream, regions, owner)
    placed: list[Placed] = []
    for instruction, layer in zip(stream.instructions, layers_of(stream, owner, layers), strict=True):
        try:
            placed += [(instruction.offset, command) for command in decoder.obey(instruction, layer)]
        except (RuleError, LimitError) as broken:
            raise stream_error(owner, instruction.offset, f"{instruction.opcode.name}: {broken}") from None
    registers = decoder.registers
    internal = (registers.internal, *registers.buffers.values(), decoder.flag.region)
    return DecodedStream(structured(placed, decoder.flag, owner), internal)


def size_needed(stream: Stream, regions: Mapping[int, Region], number: int, owner: Layer) -> int:
    """The size that a region must have, which is the stated one unless the stream has branches.

    Vela leaves what it stages inside a branch or a loop out of the fast scratch's size. The driver maps
    the whole SRAM cache to that region, so the stream runs all the same.
    """
    stated = regions[number]
    if not _has_branches(stream):
        return stated.size
    return max(stated.size, size_reached(stream, regions, number, owner))


def size_reached(stream: Stream, regions: Mapping[int, Region], number: int, owner: Layer) -> int:
    """How far into a region the commands read or write, whatever its stated size."""
    ample = dataclasses.replace(regions[number], size=limits.TENSOR_ELEMENTS)
    program = Program((), decode(stream, {**regions, number: ample}, owner, {}).commands, (), ())
    commands = (each for each in program.all_commands() if not isinstance(each, Wait))
    views = (view for each in commands for view in (*each.reads, *each.writes) if view.region is ample)
    ends = (piece.bounds(view.dtype.itemsize)[1] for view in views for piece in view.pieces)
    return round_up(max(ends, default=0), _ALIGNMENT)


def _has_branches(stream: Stream) -> bool:
    return any(instruction.opcode.name == _BRANCH for instruction in stream.instructions)


def layers_of(stream: Stream, owner: Layer, known: Mapping[int, Layer]) -> list[Layer]:
    """A layer for each instruction. Register writes, plain DMAs and waits belong to the next operation.

    An operation whose source is not known is a layer of its own, named by its offset.
    """
    layers: list[Layer] = []
    layer, indexed = owner, indexed_dmas(stream)
    for position, (offset, _, _, opcode, fields) in enumerate(stream.instructions):
        if opcode.name == _BRANCH and offset not in known:
            # What lies between the last operation and a jump belongs to that operation.
            layers += [layer] * (position - len(layers))
            layers.append(Layer(owner.index, f"{owner.kind}@{offset:#08x}", "BRANCH"))
            continue
        if opcode.name in _OPERATIONS:
            mode = [value for value in fields.values() if isinstance(value, str)]
            kind = "_".join([opcode.name.removeprefix("NPU_OP_"), *mode])
            layer = known.get(offset) or Layer(owner.index, f"{owner.kind}@{offset:#08x}", kind)
        elif offset in known:
            layer = known[offset]
        elif offset in indexed:
            layer = Layer(owner.index, f"{owner.kind}@{offset:#08x}", f"DMA_{indexed[offset]}")
        else:
            continue
        layers += [layer] * (position + 1 - len(layers))
    return layers + [layer] * (len(stream.instructions) - len(layers))


class _StreamDecoder:
    """The NPU issues a command only when its queue has room, which a Program models with a `Wait`.

    Registers are followed in the stream's order even across jumps, since Vela sets them afresh after each.
    """

    def __init__(self, stream: Stream, regions: Mapping[int, Region], owner: Layer) -> None:
        self.registers = Registers(stream.configuration, regions)
        self.flag = View.dense(Region("result flag", Memory.TABLE, 1), 0, (1,), DType.BOOL)
        self._owner = owner
        self._offsets = {instruction.offset for instruction in stream.instructions}
        self._branches = _has_branches(stream)
        self._operation = U85Decoder if stream.configuration.family is Family.U85 else U55Decoder
        # The number of operations in each job. A chain of operations takes one queue slot.
        self._jobs: list[int] = []
        self._in_chain = False

    def obey(self, instruction: Instruction, layer: Layer) -> Sequence[Command | Jump]:
        if self.registers.take(instruction):
            return []
        name, fields = instruction.opcode.name, instruction.fields
        if name in _OPERATIONS:
            operation = self._operation(
                self.registers, instruction, layer, CommandLocation(self._owner, instruction.offset)
            )
            return self._compute(getattr(operation, _OPERATIONS[name])())
        if name == "NPU_OP_DMA_START":
            room = Wait(layer, Queue.DMA, self.registers.configuration.dmas_in_flight - 1)
            return [room, decode_dma(self.registers, layer)]
        if name == "NPU_OP_DMA_WAIT":
            return [Wait(layer, Queue.DMA, fields["k"])]
        if name == "NPU_OP_KERNEL_WAIT":
            return [self._wait_for_jobs(layer, fields["n"])]
        if name == _BRANCH:
            target = fields["branch_target"]
            require(target in self._offsets, f"no command starts at its target, {target:#08x}")
            return [Jump(layer, target, conditional=fields["branch_cond"] == "RF_TRUE")]
        return []

    def _compute(self, command: Compute) -> list[Command]:
        waits = []
        if not self._in_chain:
            waits.append(self._wait_for_jobs(command.layer, OPERATIONS_IN_FLIGHT - 1))
            self._jobs.append(0)
        self._jobs[-1] += 1
        self._in_chain = command.work.chained
        return [*waits, dataclasses.replace(command, flag=self.flag) if self._branches else command]

    def _wait_for_jobs(self, layer: Layer, outstanding: int) -> Wait:
        return Wait(layer, Queue.COMPUTE, sum(self._jobs[-outstanding:]) if outstanding else 0)
