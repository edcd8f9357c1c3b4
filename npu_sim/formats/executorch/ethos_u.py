"""A call of the Ethos-U delegate, which copies its inputs to a scratch, runs the NPU and copies back."""

import math
import re
from collections.abc import Sequence

from npu_sim.ethosu.decoder import size_reached
from npu_sim.ethosu.segment import FAST_SCRATCH, SCRATCH, CompiledOperator, EthosUSegment, Port, regions_of
from npu_sim.ethosu.stream import read_stream
from npu_sim.formats.executorch.program import Delegate, PteFile, TensorValue
from npu_sim.formats.executorch.vela_blocks import OLD_RANK, ScratchTensor, read_blocks
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import refuse
from npu_sim.ir import DType, GraphBuilder, Layer, MemoryPlan, TensorType, require
from npu_sim.machine.memory import Memory

BACKENDS = ("EthosUBackend", "ArmBackend")
CHANNELS_LAST = (0, 2, 3, 1)

_MEMORY_MODES = {
    "Sram_Only": (Memory.SRAM, Memory.SRAM),
    "Shared_Sram": (Memory.EXTERNAL, Memory.SRAM),
    "Dedicated_Sram": (Memory.EXTERNAL, Memory.EXTERNAL),
}
"""Where each of Vela's modes has the constants and the scratch."""


def is_compiled(delegate: Delegate) -> bool:
    """Until ExecuTorch 0.5, one backend held either Vela's output or TOSA."""
    return delegate.backend in BACKENDS and delegate.compile_specs.get("output_format") != "tosa"


class EthosUCall:
    """`tensors` are the call's arguments: its inputs, then its outputs."""

    def __init__(self, delegate: Delegate, file: PteFile, tensors: Sequence[TensorValue]) -> None:
        self._specs, self.blocks = delegate.compile_specs, read_blocks(delegate.content, file.named_data)
        self.input_count = len(self.blocks.inputs)
        places = [*self.blocks.inputs, *self.blocks.outputs]
        require(
            len(tensors) == len(places),
            f"the call has {len(tensors)} tensors, but the delegate has {self.input_count} inputs "
            f"and {len(self.blocks.outputs)} outputs",
        )
        self._pairs = list(zip(tensors, places, strict=True))

    def lower(
        self, builder: GraphBuilder, layer: Layer, inputs: Sequence[Expr], plan: MemoryPlan
    ) -> list[Expr]:
        stored = [_as_stored(*pair) for pair in self._pairs]
        ports = [
            self._port(stored[at], place, at >= self.input_count) for at, (_, place) in enumerate(self._pairs)
        ]
        used = [at for at in range(self.input_count) if ports[at].base >= 0]
        values = [inputs[at].transpose(*stored[at].dim_order).tensor for at in used]
        segment = self._segment(layer, [ports[at] for at in used], ports[self.input_count :], plan)
        results = zip(builder.add_node(segment, values), stored[self.input_count :], strict=True)
        return [_unpadded(Expr(builder, result), tensor) for result, tensor in results]

    def _port(self, tensor: TensorValue, place: ScratchTensor, is_output: bool) -> Port:
        """Only the number of elements in a block's shape counts, unless an output's rows are padded."""
        dtype, size, rows = tensor.type.dtype, tensor.type.size, math.prod(place.shape[:-1])
        mismatch = f"the program has {tensor.type}, but the delegate {list(place.shape)}"
        require(place.element_bytes == dtype.itemsize, f"{mismatch} of {place.element_bytes}-byte elements")
        shape = tensor.stored_shape
        if math.prod(place.shape) != size:
            require(is_output and not size % rows, mismatch)
            if size // rows > place.shape[-1]:
                refuse(f"{mismatch}; outputs of packed 4-bit values are not supported")
            shape = (rows, place.shape[-1])
        port = Port(SCRATCH, place.offset, TensorType(shape, dtype))
        # Vela gives the offset -1 to an input that no command reads.
        is_inside = 0 <= place.offset <= self.blocks.scratch_bytes - port.type.nbytes
        require(
            is_inside or (place.offset == -1 and not is_output),
            f"{tensor.type} at offset {place.offset:,} is outside the scratch of "
            f"{self.blocks.scratch_bytes:,} bytes",
        )
        return port

    def _segment(
        self, layer: Layer, inputs: Sequence[Port], outputs: Sequence[Port], plan: MemoryPlan
    ) -> EthosUSegment:
        """The file does not state the fast scratch's size, so that is as far as the commands reach."""
        blocks, stream = self.blocks, read_stream(self.blocks.commands, layer)

        def compiled(cache_bytes: int | None) -> CompiledOperator:
            constants, arena = self._memories(has_cache=bool(cache_bytes))
            sizes, ports = (blocks.scratch_bytes, cache_bytes), (tuple(inputs), tuple(outputs))
            return CompiledOperator(layer, stream, blocks.constants, *sizes, *ports, plan, arena, constants)

        if all(each.fields.get("region") != FAST_SCRATCH for each in stream.instructions):
            return EthosUSegment.of(compiled(None))
        reached = size_reached(stream, regions_of(compiled(0)), FAST_SCRATCH, layer)
        return EthosUSegment.of(compiled(reached or None))

    def _memories(self, has_cache: bool) -> tuple[Memory, Memory]:
        """A vendor's own .ini may name its modes otherwise. Then only a cache shows where the scratch is."""
        named = re.findall(r"--memory-mode[= ]+(\S+)", self._specs.get("compile_flags", ""))
        known = (mode for mode in _MEMORY_MODES if named and mode.lower() in named[-1].lower())
        return _MEMORY_MODES["Dedicated_Sram" if has_cache else next(known, "Shared_Sram")]


def _as_stored(tensor: TensorValue, place: ScratchTensor) -> TensorValue:
    """The tensor with the order that its elements have in the scratch.

    The runtimes that read four dimensions transpose an NCHW tensor if the block has its NHWC shape.
    """
    if len(place.shape) != OLD_RANK or tensor.dim_order != (0, 1, 2, 3):
        return tensor
    transposed = TensorValue(tensor.type, CHANNELS_LAST)
    batch, channels, height, width = tensor.type.shape
    if place.shape != transposed.stored_shape or 1 in (channels, height * width):
        return tensor
    if tensor.type.dtype is not DType.INT8 or batch != 1:
        refuse(
            f"the delegate needs {tensor.type} as NHWC, but the runtimes for this layout, up to "
            "ExecuTorch 0.7, transpose only one int8 image; export the program with a later version"
        )
    return transposed


def _unpadded(result: Expr, tensor: TensorValue) -> Expr:
    if result.size != tensor.type.size:
        result = result.narrow(1, 0, tensor.type.size // result.shape[0])
    return result.reshape(*tensor.stored_shape).transpose(*tensor.logical_order)
