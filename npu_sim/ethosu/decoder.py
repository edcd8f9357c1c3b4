"""Turns a command stream into the commands of a Program."""

from collections.abc import Mapping
from typing import NamedTuple

from npu_sim.errors import LimitError
from npu_sim.ethosu.configuration import OPERATIONS_IN_FLIGHT, Family
from npu_sim.ethosu.dma import decode_dma, is_indexed
from npu_sim.ethosu.encodings import Place
from npu_sim.ethosu.registers import Registers
from npu_sim.ethosu.stream import Instruction, Stream, stream_error
from npu_sim.ethosu.u55 import U55Operation
from npu_sim.ethosu.u85 import U85Operation
from npu_sim.ir import Layer, RuleError
from npu_sim.machine.memory import Region
from npu_sim.machine.program import Command, Compute, Queue, Wait

_OPERATIONS = {
    "NPU_OP_CONV": "conv",
    "NPU_OP_DEPTHWISE": "depthwise",
    "NPU_OP_POOL": "pool",
    "NPU_OP_ELEMENTWISE": "elementwise",
    "NPU_OP_RESIZE": "resize",
}


class Decoded(NamedTuple):
    commands: tuple[Command, ...]
    internal_regions: tuple[Region, ...]
    cannot_run: str | None
    """Why the commands serve only for timing."""


def decode(
    stream: Stream, regions: Mapping[int, Region], owner: Layer, layers: Mapping[int, Layer]
) -> Decoded:
    """`layers` gives the source layer of the operation at an offset, where it is known."""
    decoder = _Decoder(stream, regions, owner)
    for instruction, layer in zip(stream.instructions, layers_of(stream, owner, layers), strict=True):
        try:
            decoder.obey(instruction, layer)
        except (RuleError, LimitError) as broken:
            raise stream_error(owner, instruction.offset, f"{instruction.opcode.name}: {broken}") from None
    registers = decoder.registers
    internal = (registers.internal, *registers.buffers.values())
    return Decoded(tuple(decoder.commands), internal, decoder.cannot_run)


def layers_of(stream: Stream, owner: Layer, known: Mapping[int, Layer]) -> list[Layer]:
    """A layer for each instruction. Register writes, DMAs and waits belong to the next operation.

    An operation whose source is not known is a layer of its own, named by its offset.
    """
    layers: list[Layer] = []
    layer = owner
    for position, (offset, _, _, opcode, fields) in enumerate(stream.instructions):
        if opcode.name in _OPERATIONS:
            mode = [value for value in fields.values() if isinstance(value, str)]
            kind = "_".join([opcode.name.removeprefix("NPU_OP_"), *mode])
            layer = known.get(offset) or Layer(owner.index, f"{owner.kind}@{offset:#08x}", kind)
        elif offset in known:
            layer = known[offset]
        else:
            continue
        layers += [layer] * (position + 1 - len(layers))
    return layers + [layer] * (len(stream.instructions) - len(layers))


class _Decoder:
    """The NPU takes a command only when its queue has room. A Program says so with a `Wait`."""

    def __init__(self, stream: Stream, regions: Mapping[int, Region], owner: Layer) -> None:
        self.registers = Registers(stream.configuration, regions)
        self.commands: list[Command] = []
        self.cannot_run: str | None = None
        self._owner = owner
        self._operation = U85Operation if stream.configuration.family is Family.U85 else U55Operation
        # How many operations each job has. A chain takes one place in the queue.
        self._jobs: list[int] = []
        self._in_chain = False

    def obey(self, instruction: Instruction, layer: Layer) -> None:
        if self.registers.take(instruction):
            return
        name = instruction.opcode.name
        if name in _OPERATIONS:
            place = Place(self._owner, instruction.offset)
            self._compute(
                getattr(self._operation(self.registers, instruction, layer, place), _OPERATIONS[name])()
            )
        elif name == "NPU_OP_DMA_START":
            if is_indexed(self.registers):
                self._refuse_values(instruction, "an indexed DMA (a gather or scatter)")
            room = Wait(layer, Queue.DMA, self.registers.configuration.dmas_in_flight - 1)
            self.commands += [room, decode_dma(self.registers, layer)]
        elif name == "NPU_OP_DMA_WAIT":
            self.commands.append(Wait(layer, Queue.DMA, instruction.fields["k"]))
        elif name == "NPU_OP_KERNEL_WAIT":
            self._wait_for_jobs(layer, instruction.fields["n"])
        elif name == "NPU_OP_BRANCH":
            self._refuse_values(instruction, "a branch")

    def _compute(self, command: Compute) -> None:
        if not self._in_chain:
            self._wait_for_jobs(command.layer, OPERATIONS_IN_FLIGHT - 1)
            self._jobs.append(0)
        self._jobs[-1] += 1
        self._in_chain = command.work.chained
        self.commands.append(command)

    def _wait_for_jobs(self, layer: Layer, outstanding: int) -> None:
        self.commands.append(Wait(layer, Queue.COMPUTE, sum(self._jobs[-outstanding:]) if outstanding else 0))

    def _refuse_values(self, instruction: Instruction, what: str) -> None:
        problem = f"{what} cannot be run; the model can still be inspected and estimated"
        self.cannot_run = self.cannot_run or str(stream_error(self._owner, instruction.offset, problem))
