"""The `ethos-u` operator that Vela leaves in place of each run of layers that the NPU can do.

On a board all of a model's operators share one arena. In the graph, whatever outlives an operator
there goes in and out as a tensor: state, partly written results and, between operators, the arena itself.
"""

import math
from collections.abc import Sequence

import numpy as np

from npu_sim.ethosu.segment import (
    FAST_SCRATCH,
    INPUTS,
    OUTPUTS,
    SCRATCH,
    CompiledOperator,
    EthosUSegment,
    Port,
)
from npu_sim.ethosu.stream import Stream, read_stream
from npu_sim.formats.tflite.container import FileOperator, FileTensor
from npu_sim.formats.tflite.scope import Scope
from npu_sim.ir import DType, Layer, Tensor, TensorType, require
from npu_sim.machine.memory import Memory

_KIND = "ethos-u"
_ALLOCATION = "OfflineMemoryAllocation"
_ALLOCATION_HEADER_WORDS = 3
_FIXED_INPUTS = 4


def lower_ethos_u(scope: Scope, operator: FileOperator) -> list[Tensor]:
    tensors = [tensor for tensor in operator.inputs if tensor]
    require(
        len(tensors) == len(operator.inputs) >= _FIXED_INPUTS,
        "its first inputs must be the command stream, the constants, the scratch and the fast scratch",
    )
    commands, constants, scratch, fast_scratch, *given = tensors
    name = scope.name_of(operator.outputs[0]) if operator.outputs else operator.kind
    layer = Layer(operator.index, name, operator.kind)
    stream = read_stream(commands.content or b"", layer)
    cache = fast_scratch if _is_cache(fast_scratch, scratch, stream) else None
    ports = _Ports(scope, operator, _Arena(scope, scratch, cache, stream), given)
    compiled = CompiledOperator(
        layer,
        stream,
        constants.content or b"",
        math.prod(scratch.shape),
        math.prod(cache.shape) if cache else None,
        tuple(ports.inputs),
        ports.outputs,
        arena_memory=Memory.EXTERNAL if cache else Memory.SRAM,
    )
    segment = EthosUSegment.of(compiled)
    scope.cannot_run = scope.cannot_run or segment.cannot_run
    return ports.hand_on(scope.builder.add_node(segment, list(ports.inputs.values())))


def _is_cache(fast_scratch: FileTensor, scratch: FileTensor, stream: Stream) -> bool:
    """With the arena in SRAM, Vela names it twice, or adds a twin that no command uses."""
    if fast_scratch is scratch:
        return False
    regions = (instruction.fields.get("region") for instruction in stream.instructions)
    return fast_scratch.shape != scratch.shape or FAST_SCRATCH in regions


def _results_of_only_operator(scope: Scope) -> tuple[FileTensor, ...]:
    """Separate regions are planned for each operator alone, but the file holds one address for a tensor."""
    first, *others = (operator for operator in scope.subgraph.operators if operator.kind == _KIND)
    require(
        not others and not any(tensor.is_variable for tensor in first.outputs),
        "with state or several ethos-u operators, a file made with --separate-io-regions does not say "
        "where its tensors are; compile without that option",
    )
    return first.outputs


class _Arena:
    """The addresses that Vela planned for the subgraph's tensors."""

    def __init__(self, scope: Scope, scratch: FileTensor, cache: FileTensor | None, stream: Stream) -> None:
        file = scope.file
        require(_ALLOCATION in file.metadata, f"the file lacks Vela's '{_ALLOCATION}' metadata")
        content = file.metadata[_ALLOCATION]
        before = sum(len(other.tensors) for other in file.subgraphs[: file.subgraphs.index(scope.subgraph)])
        self._offsets = np.frombuffer(content, "<i4", len(content) // 4)[_ALLOCATION_HEADER_WORDS + before :]
        self._separate_io = stream.separate_io
        self._results = _results_of_only_operator(scope) if stream.separate_io else ()
        self._start = self._offset(scratch)
        self.wholes = {
            tensor: Port(region, 0, TensorType((math.prod(tensor.shape),), DType.UINT8))
            for region, tensor in ((SCRATCH, scratch), (FAST_SCRATCH, cache))
            if tensor and math.prod(tensor.shape)
        }

    def holds(self, tensor: FileTensor) -> bool:
        require(tensor.index < len(self._offsets), f"'{_ALLOCATION}' ends before {tensor}")
        return bool(self._offsets[tensor.index] >= 0)

    def port(self, tensor: FileTensor) -> Port:
        type_ = TensorType(tensor.shape, tensor.dtype)
        if self._separate_io:
            return Port(OUTPUTS if tensor in self._results else INPUTS, self._offset(tensor), type_)
        base = self._offset(tensor) - self._start
        require(base >= 0, f"'{_ALLOCATION}' puts {tensor} {-base} bytes before the scratch arena")
        return Port(SCRATCH, base, type_)

    def _offset(self, tensor: FileTensor) -> int:
        require(self.holds(tensor), f"'{_ALLOCATION}' gives no address for {tensor}")
        return int(self._offsets[tensor.index])


class _Ports:
    """What one operator takes and gives. Inputs are written in order, so the arena comes first."""

    def __init__(
        self, scope: Scope, operator: FileOperator, arena: _Arena, given: Sequence[FileTensor]
    ) -> None:
        self._scope = scope
        self._results = [(tensor, arena.port(tensor)) for tensor in operator.outputs]
        later = [other for other in scope.subgraph.operators[operator.index + 1 :] if other.kind == _KIND]
        goes_on = {tensor for other in later for tensor in other.outputs} | set(given)
        repeated = {tensor for tensor in operator.outputs if operator.outputs.count(tensor) > 1}
        self._unfinished = {tensor: port for tensor, port in self._results if tensor in goes_on | repeated}
        self._unfinished |= arena.wholes if later else {}
        # An input that no command needs, such as a transposed convolution's shape, is given no address.
        placed = [(tensor, arena.port(tensor)) for tensor in given if arena.holds(tensor)]
        self._states = {port: tensor for tensor, port in reversed(placed) if tensor.is_variable}
        begun = [pair for pair in (*arena.wholes.items(), *self._results) if pair[0] in scope.unfinished]
        sources = {port: tensor for tensor, port in begun + placed} | self._states
        self.inputs = {port: self._value(tensor) for port, tensor in sources.items()}
        made = [*(port for _, port in self._results), *self._states, *self._unfinished.values()]
        self.outputs = tuple(dict.fromkeys(made))

    def hand_on(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Give the node's results to their owners, and return those that are finished."""
        scope, made = self._scope, dict(zip(self.outputs, values, strict=True))
        for port, tensor in self._states.items():
            scope.update(tensor, made[port])
        for tensor, _ in self._results:
            scope.unfinished.pop(tensor, None)
        scope.unfinished |= {tensor: made[port] for tensor, port in self._unfinished.items()}
        return [made[port] for tensor, port in self._results if tensor not in self._unfinished]

    def _value(self, tensor: FileTensor) -> Tensor:
        begun = None if tensor.is_variable else self._scope.unfinished.get(tensor)
        return begun or self._scope.file_typed(tensor)
