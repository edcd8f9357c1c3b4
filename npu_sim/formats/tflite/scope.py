"""The graph tensors that stand for one subgraph's tensors while it is lowered."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from npu_sim import limits
from npu_sim.errors import ModelError, UnsupportedError
from npu_sim.fixedpoint.arithmetic import Arithmetic
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.rescaling import change_signedness, unsigned_offset
from npu_sim.formats.tflite.arena import Arena
from npu_sim.formats.tflite.container import FileTensor, ModelFile, Subgraph
from npu_sim.ir import DType, Graph, GraphBuilder, Origin, Quantization, Shape, Tensor, ops, require


class Scope:
    """Inside the graph uint8 is held as int8, so that TOSA's operators apply."""

    def __init__(
        self,
        file: ModelFile,
        subgraph: Subgraph,
        arithmetic: Arithmetic,
        lower: Callable[["Scope", Sequence[Shape]], Graph],
        outer: "Scope | None" = None,
    ) -> None:
        self.file, self.subgraph, self.arithmetic, self.outer = file, subgraph, arithmetic, outer
        self.builder = GraphBuilder(subgraph.name)
        self.depth: int = outer.depth + 1 if outer else 0
        limits.check_limit("the nesting of subgraphs", self.depth, limits.NESTING_DEPTH)
        # A subgraph is lowered once for each use, so a few that use each other can ask for any number.
        self._uses: Iterator[int] = outer._uses if outer else itertools.count()
        limits.check_limit("the number of uses of subgraphs", next(self._uses), limits.SUBGRAPH_USES)
        self.resized = False
        """Whether an input's shape was changed, so that the file's other shapes no longer hold."""
        self.handles: dict[FileTensor, str] = {}
        """The resource variable that each handle names."""
        self.arena: Arena = outer.arena if outer else Arena(file, subgraph)
        self.arena_variables = self.arena.variables(subgraph)
        """The state that has an address in the arena."""
        self.region_images: dict[int, Tensor] = {}
        """The bytes that the last ethos-u operator left in each of the NPU's regions."""
        self.variables: dict[str, Tensor] = {}
        """The latest value of each resource variable."""
        self.variable_states: dict[str, Tensor] = {}
        self._lower = lower
        self._held: dict[FileTensor, Tensor] = {}
        self._unsigned: dict[FileTensor, Tensor] = {}
        self._states: dict[FileTensor, Tensor] = {}
        self._overwritten: dict[FileTensor, Tensor] = {}
        self._named: set[Tensor] = set()
        # Claimed up front, so that neither an inner tensor nor a recipe takes an interface tensor's name.
        self._names = {
            tensor: self._reserve(tensor.name or f"tensor_{tensor.index}")
            for tensor in dict.fromkeys([*subgraph.inputs, *subgraph.outputs, *subgraph.tensors])
        }

    def name_of(self, tensor: FileTensor) -> str:
        return self._names[tensor]

    def add_input(self, tensor: FileTensor, shape: Shape) -> None:
        if tensor in self._held or tensor in self._unsigned:
            raise ModelError(f"{tensor} is listed twice as an input")
        if 0 in shape:
            raise ModelError(f"input '{self.name_of(tensor)}' has no elements: its shape is {list(shape)}")
        self.resized |= shape != tensor.shape
        self._bind(tensor, self.builder.input("input", shape, tensor.dtype))

    def tensor(self, tensor: FileTensor) -> Tensor:
        """The current value, with uint8 held as int8."""
        if tensor.unsupported_feature:
            raise UnsupportedError(f"{tensor} uses {tensor.unsupported_feature}, which is not supported")
        if tensor not in self._held:
            if tensor in self._unsigned:
                self._held[tensor] = self._converted(self._unsigned[tensor], DType.INT8)
                self._named.add(self._held[tensor])
            else:
                self._held[tensor] = self._state(tensor) if self._is_state(tensor) else self._constant(tensor)
        return self._held[tensor]

    def file_typed(self, tensor: FileTensor) -> Tensor:
        """The current value, in the file's own type."""
        if tensor.dtype is not DType.UINT8:
            return self.tensor(tensor)
        return self._unsigned.get(tensor) or self._converted(self.tensor(tensor), DType.UINT8)

    def assign(self, tensor: FileTensor, value: Tensor) -> None:
        """Make `value`, in the held or the file's type, the result that an operator writes to `tensor`."""
        if self._overwritten.get(tensor) is value:
            return
        require(tensor not in self._held and tensor not in self._unsigned, f"writes {tensor} a second time")
        require(value.dtype in (tensor.dtype, held_type(tensor)), f"gives {value.dtype}, not {tensor.dtype}")
        value = self._unshared(value, self._declared_shape(tensor, value))
        is_stored = tensor in self.subgraph.outputs or bool(self.arena.npu_operators)
        if value.dtype is not tensor.dtype and is_stored:
            self._describe(tensor, value)
            self._held[tensor] = value
            value = self._converted(value, DType.UINT8)
        self._bind(tensor, value)
        for variable in self.arena_variables:
            if self.arena.is_twin(tensor, variable):
                self.update(variable, value)

    def overwrite(self, tensor: FileTensor, value: Tensor) -> None:
        """Make `value` what an ethos-u operator has left in `tensor`, which may have had a value before."""
        if self._is_state(tensor):
            self.update(tensor, value)
        else:
            earlier = [known.pop(tensor) for known in (self._held, self._unsigned) if tensor in known]
            if tensor in self.subgraph.inputs:
                self._describe(tensor, value)
                (self._unsigned if value.dtype is DType.UINT8 else self._held)[tensor] = value
            else:
                for each in earlier:
                    each.name, each.origin = self._reserve(f"{self.name_of(tensor)}/partial"), None
                self.assign(tensor, value)
        self._overwritten[tensor] = value

    def update(self, tensor: FileTensor, value: Tensor) -> None:
        """Give a variable tensor its next value."""
        require(self._is_state(tensor), f"keeps its state in {tensor}, which must be a variable")
        self.tensor(tensor)
        if value.dtype is DType.UINT8:
            value = self._converted(value, DType.INT8)
        self._held[tensor] = self.keep(self._states[tensor], value)

    def keep(self, state: Tensor, value: Tensor) -> Tensor:
        """Make `value` what `state` holds in the next run."""
        if value.shape != state.shape:
            value = self.builder.add(ops.Reshape(state.shape), value, quantization=state.quantization)
        self.builder.update_state(state, value)
        self._named.add(value)
        return value

    def new_state(
        self, name: str, initial: np.ndarray, dtype: DType, quantization: Quantization | None
    ) -> Tensor:
        require(not self.outer, f"state '{name}' inside a subgraph is not supported")
        state = self.builder.state(name, initial, dtype, quantization)
        self._named.add(state)
        return state

    def finish(self) -> Graph:
        outputs: list[Tensor] = []
        for tensor in self.subgraph.outputs:
            value, name = self.file_typed(tensor), self.name_of(tensor)
            is_taken = tensor in self.subgraph.inputs or tensor in self.subgraph.outputs[: len(outputs)]
            if is_taken or value.name != name:  # An input, a repeat, a constant or a state.
                with self.builder.layer(name, "OUTPUT", len(self.subgraph.operators)):
                    value = self.builder.add(ops.Identity(), value, quantization=quantization_of(tensor))
                value.name = self._reserve(name) if is_taken else name
            outputs.append(value)
        graph = self.builder.finish(outputs)
        if self.arena.is_planned and (self.arena.npu_operators or not self.resized):
            planned = {self._states[tensor] for tensor in self._states if tensor in self.arena.offsets}
            for each in set(graph.tensors()) - ({state.tensor for state in graph.states} - planned):
                each.plan = self.arena.plan
        return graph

    def inner(self, index: int) -> "Scope":
        count = len(self.file.subgraphs)
        require(0 < index < count, f"refers to subgraph {index}, but the file has {count}")
        return Scope(self.file, self.file.subgraphs[index], self.arithmetic, self._lower, self)

    def lower(self, shapes: Sequence[Shape]) -> Graph:
        """Lower this scope's subgraph, for inputs of these shapes."""
        return self._lower(self, shapes)

    def _converted(self, value: Tensor, dtype: DType) -> Tensor:
        return change_signedness(Expr(self.builder, value), dtype).tensor

    def _is_state(self, tensor: FileTensor) -> bool:
        return tensor.is_variable or tensor in self.arena_variables

    def _reserve(self, name: str) -> str:
        return self.builder.constant(False, DType.BOOL, name).name

    def _bind(self, tensor: FileTensor, value: Tensor) -> None:
        self._describe(tensor, value)
        if not value.is_constant:
            value.name = self.name_of(tensor)
        (self._unsigned if value.dtype is DType.UINT8 else self._held)[tensor] = value

    def _describe(self, tensor: FileTensor, value: Tensor) -> None:
        offset = 0 if value.dtype is tensor.dtype else offset_of(tensor)
        value.quantization = quantization_of(tensor, offset)
        if not self.outer and not value.is_constant:
            value.origin = Origin(self.name_of(tensor), value.shape, tensor.dtype, None, offset, tensor.index)
        self._named.add(value)

    def _declared_shape(self, tensor: FileTensor, value: Tensor) -> Shape:
        if self.resized or not tensor.shape:
            return value.shape
        fits = math.prod(tensor.shape) == value.type.size
        require(
            fits or -1 in tensor.signature,
            f"gives the shape {list(value.shape)}, but {tensor} is declared {list(tensor.shape)}",
        )
        return tensor.shape if fits else value.shape

    def _unshared(self, value: Tensor, shape: Shape) -> Tensor:
        """Give each of the file's tensors its own graph tensor, even where an operator changes nothing."""
        if value.data is not None:
            return self.builder.constant(value.data.reshape(shape), value.dtype)
        if value in self._named or shape != value.shape:
            return self.builder.add(ops.Reshape(shape), value)
        return value

    def _constant(self, tensor: FileTensor) -> Tensor:
        if tensor.content is None and 0 not in tensor.shape:
            raise ModelError(f"{tensor} is read, but it is no input or constant and nothing has written it")
        offset = offset_of(tensor)
        values = tensor.values().astype(np.int16) - offset if offset else tensor.values()
        return self.builder.constant(
            values, held_type(tensor), f"{self.name_of(tensor)}/value", quantization_of(tensor, offset)
        )

    def _state(self, tensor: FileTensor) -> Tensor:
        limits.check_shape(tensor.name, tensor.shape)
        quantization = quantization_of(tensor, offset_of(tensor))
        initial = self.arena.initial_value(tensor)
        if initial is None:
            initial = reset_value(tensor, tensor.shape)
        elif offset_of(tensor):
            initial = initial.astype(np.int16) - offset_of(tensor)
        state = self.new_state("state", initial, held_type(tensor), quantization)
        state.name, self._states[tensor] = self._reserve(f"{self.name_of(tensor)}/state"), state
        return state


def reset_value(tensor: FileTensor, shape: Shape) -> np.ndarray:
    """What tflite-micro puts in a variable that has no first value, in the held type."""
    quantization = quantization_of(tensor, offset_of(tensor))
    return np.full(shape, quantization.zero_point if quantization and tensor.dtype.bits == 8 else 0)


def offset_of(tensor: FileTensor) -> int:
    return unsigned_offset(DType.UINT8) if tensor.dtype is DType.UINT8 else 0


def held_type(tensor: FileTensor) -> DType:
    return DType.INT8 if tensor.dtype is DType.UINT8 else tensor.dtype


def quantization_of(tensor: FileTensor, offset: int = 0) -> Quantization | None:
    """For values that are `offset` below the file's. None unless the tensor has one usable scale."""
    if len(tensor.scales) != 1 or not tensor.dtype.is_integer or tensor.scales[0] == 0:
        return None
    scale, zero_point, (low, high) = tensor.scales[0], tensor.zero_points[0], tensor.dtype.range
    if not 0 < scale < math.inf:
        raise ModelError(f"{tensor} must have a positive, finite scale, not {scale}")
    if not low <= zero_point <= high:
        raise ModelError(f"{tensor} has the zero point {zero_point}, which does not fit {tensor.dtype}")
    return Quantization(scale, zero_point - offset)
