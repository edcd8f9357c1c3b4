"""Builds a graph node by node, checking each as it is added."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import limits
from npu_sim.errors import ModelError
from npu_sim.ir.dtypes import DType
from npu_sim.ir.graph import Graph, Node, State, blaming
from npu_sim.ir.layer import Layer
from npu_sim.ir.operator import Operator, Primitive
from npu_sim.ir.tensor import Quantization, Tensor, TensorType


class GraphBuilder:
    """Nodes belong to the layer opened by `layer`; outside one, each node is a layer of its own."""

    def __init__(self, name: str = "main") -> None:
        self._graph = Graph(name, [], [], [])
        self._names: set[str] = set()
        self._copies: Counter[str] = Counter()
        self._layer: Layer | None = None
        self._next_layer_index = 0
        self._constant_bytes = 0

    @contextmanager
    def layer(self, name: str, kind: str, index: int | None = None) -> Iterator[Layer]:
        """Open a source layer. A rule broken inside, by an operator or by `require`, names it."""
        outer, self._layer = self._layer, self._new_layer(name, kind, index)
        try:
            with blaming(self._layer, kind):
                yield self._layer
        finally:
            self._layer = outer

    def input(
        self, name: str, shape: Sequence[int], dtype: DType, quantization: Quantization | None = None
    ) -> Tensor:
        tensor = self._tensor(name, TensorType(tuple(map(int, shape)), dtype), quantization)
        self._graph.inputs.append(tensor)
        return tensor

    def constant(
        self, data: ArrayLike, dtype: DType, name: str | None = None, quantization: Quantization | None = None
    ) -> Tensor:
        values = np.asarray(data).astype(dtype.numpy, copy=False)
        tensor = self._tensor(
            name or self._derived_name("const"), TensorType(values.shape, dtype), quantization
        )
        tensor.data = values
        self._constant_bytes += values.nbytes if values.flags.owndata else 0
        limits.check_limit("the size of all constants in bytes", self._constant_bytes, limits.CONSTANT_BYTES)
        return tensor

    def state(
        self, name: str, initial: np.ndarray, dtype: DType, quantization: Quantization | None = None
    ) -> Tensor:
        """The value that a state has when a run starts. It stays so unless `update_state` is called."""
        tensor = self._tensor(name, TensorType(initial.shape, dtype), quantization)
        self._graph.states.append(State(tensor, initial.astype(dtype.numpy), tensor))
        return tensor

    def update_state(self, state: Tensor, value: Tensor) -> None:
        """Make `value` what `state` holds in the next run."""
        if value.type != state.type:
            raise ModelError(f"state '{state.name}' is {state.type}, but is given {value.type}")
        self._graph.states = [
            State(state, known.initial, value) if known.tensor is state else known
            for known in self._graph.states
        ]

    def add(
        self,
        operator: Primitive,
        *inputs: Tensor,
        name: str | None = None,
        quantization: Quantization | None = None,
    ) -> Tensor:
        (result,) = self.add_node(operator, inputs, [name] if name else [])
        result.quantization = quantization
        return result

    def add_node(
        self, operator: Operator, inputs: Sequence[Tensor], names: Sequence[str] = ()
    ) -> tuple[Tensor, ...]:
        """Add an operator with any number of results; those beyond `names` are named after the layer."""
        limits.check_limit("the number of operators", len(self._graph.nodes) + 1, limits.OPERATORS)
        default_name = self._derived_name(operator.name.lower())
        layer = self._layer or self._new_layer(names[0] if names else default_name, operator.name)
        with blaming(layer, operator.name):
            types = operator.output_types([tensor.type for tensor in inputs])
        outputs = tuple(
            self._tensor(names[position] if position < len(names) else default_name, result, None)
            for position, result in enumerate(types)
        )
        self._graph.nodes.append(Node(operator, tuple(inputs), outputs, layer))
        return outputs

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        self._graph.outputs = list(outputs)
        return self._graph

    def rename(self, tensor: Tensor, name: str) -> None:
        """Give `tensor` this name or, if another tensor has it, one made from it."""
        self._names.discard(tensor.name)
        tensor.name = self._claim(name)

    def _new_layer(self, name: str, kind: str, index: int | None = None) -> Layer:
        layer = Layer(self._next_layer_index if index is None else index, name, kind)
        self._next_layer_index = layer.index + 1
        return layer

    def _derived_name(self, suffix: str) -> str:
        return f"{self._layer.name}/{suffix}" if self._layer else suffix

    def _claim(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            self._copies[wanted] += 1
            name = f"{wanted}_{self._copies[wanted]}"
        self._names.add(name)
        return name

    def _tensor(self, name: str, type_: TensorType, quantization: Quantization | None) -> Tensor:
        if any(extent < 0 for extent in type_.shape):
            raise ModelError(f"tensor '{name}' has a negative dimension: {list(type_.shape)}")
        limits.check_shape(name, type_.shape)
        return Tensor(self._claim(name), type_, quantization=quantization)
