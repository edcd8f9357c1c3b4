"""Collects the ONNX nodes and initialisers of one graph."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from npu_sim.errors import UnsupportedError
from npu_sim.formats.kit.registry import Refusals, Registry
from npu_sim.ir import DType, Graph, Node, Operator, Tensor, require
from npu_sim.ir.graph import blaming

_Operator = TypeVar("_Operator", bound=Operator)

EXPORTS: Registry[type[Operator], str | Sequence[str]] = Registry()
"""Each function takes the emitter, the node and the name of each input, and gives the results' names."""
exports = EXPORTS.register


def operator_of(node: Node, kind: type[_Operator]) -> _Operator:
    assert isinstance(node.operator, kind)
    return node.operator


def element_type(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


def value_info(name: str, like: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(like.dtype), like.shape)


class OnnxEmitter:
    """Values are known by name. Their types are tracked, so that a cast is written only where needed."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.refusals = Refusals()
        self._reserved = set(reserved)
        self._numbers = itertools.count()
        self._types: dict[str, DType] = {}
        self._constants: dict[Tensor, str] = {}
        self._prefix = ""

    def declare(self, name: str, dtype: DType) -> str:
        self._types[name] = dtype
        return name

    def fresh(self, dtype: DType, hint: str) -> str:
        names = (f"{self._prefix}{hint}_{number}" for number in self._numbers)
        return self.declare(next(name for name in names if name not in self._reserved), dtype)

    def constant(self, data: ArrayLike, dtype: DType = DType.INT64) -> str:
        name = self.fresh(dtype, "const")
        self.initializers.append(numpy_helper.from_array(np.asarray(data).astype(dtype.numpy), name))
        return name

    def like(self, value: str, data: ArrayLike) -> str:
        """A constant of the type that `value` has."""
        return self.constant(data, self._types[value])

    def op(self, kind: str, *inputs: str, dtype: DType | None = None, **attributes: Any) -> str:
        """One node, whose result has the type of its first input unless `dtype` says otherwise."""
        result = self.fresh(dtype or self._types[inputs[0]], kind)
        self.nodes.append(helper.make_node(kind, inputs, [result], result, **attributes))
        return result

    def apply(self, kind: str, value: str, *numbers: ArrayLike) -> str:
        """An operator whose other inputs are constants of the first one's type."""
        return self.op(kind, value, *(self.like(value, number) for number in numbers))

    def cast(self, value: str, dtype: DType) -> str:
        same = self._types[value].numpy == dtype.numpy
        return value if same else self.op("Cast", value, dtype=dtype, to=element_type(dtype))

    def widen(self, value: str) -> str:
        """Cast to the type that operators compute in. Runtimes seldom have kernels for narrower ones."""
        dtype = self._types[value]
        return self.cast(value, DType.FP32 if dtype.is_float else DType.INT64 if dtype.is_integer else dtype)

    def test(self, kind: str, *inputs: str) -> str:
        return self.op(kind, *inputs, dtype=DType.BOOL)

    def where(self, condition: str, chosen: str, otherwise: str) -> str:
        return self.op("Where", condition, chosen, otherwise, dtype=self._types[chosen])

    def transpose(self, value: str, perm: Sequence[int]) -> str:
        return self.op("Transpose", value, perm=list(perm))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", value, self.constant(shape))

    def graph(self, graph: Graph, inputs: Sequence[str], *, keep_names: bool = False) -> list[str]:
        """Write a graph's nodes on the given inputs and states, and return the values of its results."""
        values = dict(zip([*graph.inputs, *(state.tensor for state in graph.states)], inputs, strict=True))
        for node in graph.nodes:
            results = self._node(
                node, [values.get(tensor) or self._weights(tensor) for tensor in node.inputs]
            )
            for tensor, value in zip(node.outputs, results, strict=True):
                # This cast is the one rounding of an fp16 result, and the wrap of an integer one.
                value = self.cast(value, tensor.dtype)
                values[tensor] = self.named(value, tensor.name) if keep_names else value
        return [values.get(tensor) or self._weights(tensor) for tensor in graph.results]

    def named(self, value: str, name: str) -> str:
        """`value` under a reserved name. It must not be used under its old one afterwards."""
        if value == name:
            return name
        if self.nodes and list(self.nodes[-1].output) == [value] and value not in self._reserved:
            self.nodes[-1].output[0] = name
        else:
            self.nodes.append(helper.make_node("Identity", [value], [name]))
        return self.declare(name, self._types[value])

    def subgraph(
        self, inputs: Sequence[onnx.ValueInfoProto], body: Callable[[], list[str]]
    ) -> onnx.GraphProto:
        """The nodes that `body` writes, as a graph of their own that can see the enclosing values."""
        outer, self.nodes = self.nodes, []
        results = [self.op("Identity", value) for value in body()]
        outputs = [helper.make_tensor_value_info(n, element_type(self._types[n]), None) for n in results]
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, self.fresh(DType.BOOL, "body"), inputs, outputs)

    def _weights(self, tensor: Tensor) -> str:
        assert tensor.data is not None
        if tensor not in self._constants:
            self._constants[tensor] = self.constant(tensor.data, tensor.dtype)
        return self._constants[tensor]

    def _node(self, node: Node, inputs: Sequence[str]) -> Sequence[str]:
        self._prefix = f"{node.layer.name}/"
        try:
            with blaming(node.layer, node.operator.name, UnsupportedError):
                require(type(node.operator) in EXPORTS, "has no equivalent in ONNX")
                results = EXPORTS[type(node.operator)](self, node, *inputs)
        except UnsupportedError as refusal:
            self.refusals.add(str(refusal))
            return [self.fresh(tensor.dtype, "refused") for tensor in node.outputs]
        return [results] if isinstance(results, str) else results
