"""The `ethos-u` operator that Vela leaves in place of each run of layers that the NPU can do."""

import math

import numpy as np

from npu_sim.ethosu.segment import INPUTS, OUTPUTS, SCRATCH, CompiledOperator, EthosUSegment, Port
from npu_sim.ethosu.stream import Stream, read_stream
from npu_sim.formats.tflite.container import FileOperator, FileTensor, ModelFile, Subgraph
from npu_sim.formats.tflite.scope import Scope
from npu_sim.ir import Layer, Tensor, TensorType, require
from npu_sim.machine.memory import Memory

_ALLOCATION = "OfflineMemoryAllocation"
_ALLOCATION_HEADER_WORDS = 3
_FIXED_INPUTS = 4


def lower_ethos_u(scope: Scope, operator: FileOperator) -> list[Tensor]:
    """State lies in the arena, where the operator changes it. In the graph it goes in and comes out."""
    tensors = [tensor for tensor in operator.inputs if tensor]
    require(
        len(tensors) == len(operator.inputs) >= _FIXED_INPUTS and tensors[0].content,
        "its first inputs must be the command stream, the constants, the scratch and the fast scratch",
    )
    commands, constants, scratch, fast_scratch, *given = tensors
    layer = Layer(
        operator.index, scope.name_of(operator.outputs[0]) if operator.outputs else "", operator.kind
    )
    stream = read_stream(commands.content or b"", layer)
    arena = _Arena(scope.file, scope.subgraph, scratch, stream)
    # An input that no command needs, such as a transposed convolution's shape, is given no address.
    given = [tensor for tensor in given if arena.holds(tensor)]
    states = {arena.port(tensor, SCRATCH): tensor for tensor in reversed(given) if tensor.is_variable}
    inputs = {arena.port(tensor, INPUTS): tensor for tensor in given} | states
    results = [arena.port(tensor, OUTPUTS) for tensor in operator.outputs]
    outputs = tuple(dict.fromkeys([*results, *states]))
    cache_bytes = _cache_bytes(scratch, fast_scratch, stream)
    segment = EthosUSegment.of(
        CompiledOperator(
            layer,
            stream,
            constants.content or b"",
            math.prod(scratch.shape),
            cache_bytes,
            tuple(inputs),
            outputs,
            arena_memory=Memory.SRAM if cache_bytes is None else Memory.EXTERNAL,
        )
    )
    values = scope.builder.add_node(segment, [scope.file_typed(tensor) for tensor in inputs.values()])
    made = dict(zip(outputs, values, strict=True))
    for port, tensor in states.items():
        scope.update(tensor, made[port])
    return [made[port] for port in results]


def _cache_bytes(scratch: FileTensor, fast_scratch: FileTensor, stream: Stream) -> int | None:
    """With the arena in SRAM, Vela names it twice, or adds a twin that no command uses."""
    size = math.prod(fast_scratch.shape)
    twin = size == math.prod(scratch.shape)
    used = any(instruction.fields.get("region") == 2 for instruction in stream.instructions)
    return None if fast_scratch is scratch or (twin and not used) else size


class _Arena:
    """The addresses that Vela planned for the subgraph's tensors."""

    def __init__(self, file: ModelFile, subgraph: Subgraph, scratch: FileTensor, stream: Stream) -> None:
        require(_ALLOCATION in file.metadata, f"the file lacks Vela's '{_ALLOCATION}' metadata")
        content = file.metadata[_ALLOCATION]
        before = sum(len(other.tensors) for other in file.subgraphs[: file.subgraphs.index(subgraph)])
        self._offsets = np.frombuffer(content, "<i4", len(content) // 4)[_ALLOCATION_HEADER_WORDS + before :]
        self._separate_io = stream.separate_io
        self._start = self._offset(scratch)

    def port(self, tensor: FileTensor, own_region: int) -> Port:
        type_ = TensorType(tensor.shape, tensor.dtype)
        if self._separate_io and not tensor.is_variable:
            return Port(own_region, self._offset(tensor), type_)
        base = self._offset(tensor) - self._start
        require(base >= 0, f"'{_ALLOCATION}' puts {tensor} {-base} bytes before the scratch arena")
        return Port(SCRATCH, base, type_)

    def holds(self, tensor: FileTensor) -> bool:
        require(tensor.index < len(self._offsets), f"'{_ALLOCATION}' ends before {tensor}")
        return bool(self._offsets[tensor.index] >= 0)

    def _offset(self, tensor: FileTensor) -> int:
        require(self.holds(tensor), f"'{_ALLOCATION}' gives no address for {tensor}")
        return int(self._offsets[tensor.index])
