"""The `ethos-u` operator that Vela leaves in place of each run of layers that the NPU can do.

On a board all of a model's operators share one arena, and an `ethos-u` operator uses more of it than
the file lists as its inputs and outputs. So the graph passes the arena's bytes from each such operator
to the next. An operator first stores what the CPU has written in between. Afterwards it gives a new
value to every tensor that its commands may have changed and that is still needed.
"""

import math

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
from npu_sim.formats.tflite.arena import FIXED_INPUTS, METADATA, NPU_KIND, operands, size_of
from npu_sim.formats.tflite.container import FileOperator, FileTensor
from npu_sim.formats.tflite.scope import Scope
from npu_sim.ir import DType, Layer, Tensor, TensorType, require
from npu_sim.machine.memory import Memory


def lower_ethos_u(scope: Scope, operator: FileOperator) -> list[Tensor]:
    tensors = [tensor for tensor in operator.inputs if tensor]
    require(
        len(tensors) == len(operator.inputs) >= FIXED_INPUTS,
        "its first inputs must be the command stream, the constants, the scratch and the fast scratch",
    )
    commands, constants, scratch, fast_scratch = tensors[:FIXED_INPUTS]
    name = scope.name_of(operator.outputs[0]) if operator.outputs else operator.kind
    layer = Layer(operator.index, name, operator.kind)
    stream = read_stream(commands.content or b"", layer)
    cache_bytes = math.prod(fast_scratch.shape) if _is_cache(fast_scratch, scratch, stream) else None
    regions = _Regions(scope, operator, scratch, stream.separate_io)
    sizes = {SCRATCH: regions.scratch_bytes, FAST_SCRATCH: cache_bytes}
    images = {n: Port(n, 0, TensorType((size,), DType.UINT8)) for n, size in sizes.items() if size}
    inputs = [(images[number], image) for number, image in scope.region_images.items() if number in images]
    for tensor in filter(regions.holds, _written_by_cpu(scope, operator)):
        value = scope.file_typed(tensor)
        inputs.append((regions.port(tensor, value), value))
    segment = EthosUSegment.of(
        CompiledOperator(
            layer,
            stream,
            constants.content or b"",
            regions.scratch_bytes,
            cache_bytes,
            tuple(port for port, _ in inputs),
            tuple(map(regions.port, operator.outputs)),
            scope.arena.plan,
            arena_memory=Memory.SRAM if cache_bytes is None else Memory.EXTERNAL,
        )
    )
    needed = filter(regions.holds, _needed_after(scope, operator))
    changed = [tensor for tensor in needed if segment.may_write(regions.port(tensor))]
    results = list(dict.fromkeys([*operator.outputs, *changed]))
    is_last = all(other.kind != NPU_KIND for other in scope.subgraph.operators[operator.index + 1 :])
    handed_on = {} if is_last and results else images
    segment = segment.with_outputs((*map(regions.port, results), *handed_on.values()))
    values = scope.builder.add_node(segment, [value for _, value in inputs])
    scope.region_images = dict(zip(handed_on, values[len(results) :], strict=True))
    made = dict(zip(results, values, strict=False))
    for tensor, value in made.items():
        scope.overwrite(tensor, value)
    return [made[tensor] for tensor in operator.outputs]


def _is_cache(fast_scratch: FileTensor, scratch: FileTensor, stream: Stream) -> bool:
    """With the arena in SRAM, Vela names it twice, or adds a twin that no command uses."""
    if fast_scratch is scratch:
        return False
    regions = (instruction.fields.get("region") for instruction in stream.instructions)
    return fast_scratch.shape != scratch.shape or FAST_SCRATCH in regions


def _written_by_cpu(scope: Scope, operator: FileOperator) -> list[FileTensor]:
    """What has entered the arena since the previous ethos-u operator, in the order of writing."""
    written = [*scope.arena_variables, *scope.subgraph.inputs]
    for earlier in scope.subgraph.operators[: operator.index]:
        if earlier.kind == NPU_KIND:
            written = []
        else:
            written += [*(tensor for tensor in operands(earlier) if tensor.is_variable), *earlier.outputs]
    return written + [tensor for tensor in operands(operator) if tensor.content is not None]


def _needed_after(scope: Scope, operator: FileOperator) -> list[FileTensor]:
    """The tensors that are read after `operator` before a later operator makes them."""
    needed, made = list(scope.arena_variables), set[FileTensor]()
    for later in scope.subgraph.operators[operator.index + 1 :]:
        needed += [tensor for tensor in operands(later) if tensor not in made]
        made.update(later.outputs)
    needed += [tensor for tensor in scope.subgraph.outputs if tensor not in made]
    return [tensor for tensor in needed if tensor.content is None]


class _Regions:
    """Where an operator's commands find the subgraph's tensors."""

    def __init__(self, scope: Scope, operator: FileOperator, scratch: FileTensor, separate_io: bool) -> None:
        require(scope.arena.is_planned, f"the file lacks Vela's '{METADATA}' metadata")
        self._offsets, self._operator, self._separate_io = scope.arena.offsets, operator, separate_io
        self._start = self._offset(scratch)
        siblings = [other for other in scope.subgraph.operators if other.kind == NPU_KIND]
        # Separate regions are planned for each operator alone, but the file holds one address for a tensor.
        require(
            not separate_io or (len(siblings) == 1 and not scope.arena_variables),
            "with state or several ethos-u operators, a file made with --separate-io-regions does not say "
            "where its tensors are; compile without that option",
        )
        # An input that no command needs, such as a transposed convolution's shape, is given no address.
        self._listed = {t for op in siblings for t in (*operands(op), *op.outputs) if t in self._offsets}
        ends = (port.base + port.type.nbytes for port in map(self.port, self._listed))
        self.scratch_bytes = max([math.prod(scratch.shape), *(() if separate_io else ends)])

    def holds(self, tensor: FileTensor) -> bool:
        """Whether the commands can reach the tensor."""
        if tensor in self._listed:
            return True
        if self._separate_io or tensor not in self._offsets or not size_of(tensor):
            return False
        return 0 <= self._offsets[tensor] - self._start <= self.scratch_bytes - size_of(tensor)

    def port(self, tensor: FileTensor, value: Tensor | None = None) -> Port:
        """`value` gives the shape where the file states none."""
        type_ = TensorType(tensor.shape or (value.shape if value else ()), tensor.dtype)
        if self._separate_io:
            return Port(OUTPUTS if tensor in self._operator.outputs else INPUTS, self._offset(tensor), type_)
        base = self._offset(tensor) - self._start
        require(base >= 0, f"'{METADATA}' puts {tensor} {-base} bytes before the scratch arena")
        return Port(SCRATCH, base, type_)

    def _offset(self, tensor: FileTensor) -> int:
        require(tensor in self._offsets, f"'{METADATA}' gives no address for {tensor}")
        return self._offsets[tensor]
