"""A model's nodes as plain records, and what can be told from them before any is lowered."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from npu_sim import limits
from npu_sim.errors import ModelError
from npu_sim.formats.onnx.file import is_widened, to_array
from npu_sim.ir import Layer

_OWN_DOMAINS = ("", "ai.onnx", "com.microsoft")


@dataclass(frozen=True, eq=False)
class SourceNode:
    layer: Layer
    inputs: tuple[str, ...]
    """An optional input that is left out has an empty name."""
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    proto: onnx.NodeProto | None = None

    @property
    def kind(self) -> str:
        return self.layer.kind

    def reads(self) -> Iterator[str]:
        """Its inputs, and the names that its bodies use."""
        yield from filter(None, self.inputs)
        for body in self.attributes.values():
            if isinstance(body, Body):
                yield from body.reads()


@dataclass(frozen=True, eq=False)
class Body:
    """A graph or a subgraph, without the nodes that its outputs do not need."""

    nodes: list[SourceNode]
    constants: dict[str, np.ndarray]
    outputs: tuple[str, ...]
    narrow: dict[str, int]
    """The file's element type of each constant that is held in a wider one."""

    def reads(self) -> Iterator[str]:
        """Every name that it uses, its own as well as those of the graphs around it."""
        yield from (*self.outputs, *(name for node in self.nodes for name in node.reads()))

    @classmethod
    def of(cls, graph: onnx.GraphProto) -> "Body":
        limits.check_limit("the number of operators", len(graph.node), limits.OPERATORS)
        outputs = tuple(text(output.name) for output in graph.output)
        nodes = _needed([_record(index, node) for index, node in enumerate(graph.node)], outputs)
        used = {*outputs, *(name for node in nodes for name in node.reads())}
        constants = {text(t.name): to_array(t) for t in graph.initializer if text(t.name) in used}
        constants |= {text(sparse.values.name): _dense(sparse) for sparse in graph.sparse_initializer}
        stored = [(t.name, t) for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))]
        for node in graph.node:  # Constant and ConstantOfShape hold their value in an attribute.
            held = [t for item in node.attribute for t in (item.t, item.sparse_tensor.values)]
            stored += [(name, tensor) for name in node.output for tensor in held]
        narrow = {text(name): tensor.data_type for name, tensor in stored if is_widened(tensor.data_type)}
        return cls(nodes, constants, outputs, narrow)


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for an attribute, and for a name that is not UTF-8."""
    return name.decode(errors="replace") if isinstance(name, bytes) else name


def readers_of(nodes: Iterable[SourceNode]) -> dict[str, list[SourceNode]]:
    readers = defaultdict(list)
    for node in nodes:
        for name in node.reads():
            readers[name].append(node)
    return readers


def layer_of(index: int, node: onnx.NodeProto) -> Layer:
    kind = text(node.op_type) if node.domain in _OWN_DOMAINS else f"{text(node.domain)}.{text(node.op_type)}"
    return Layer(index, text(node.name or next(filter(None, node.output), kind)), kind)


def _record(index: int, node: onnx.NodeProto) -> SourceNode:
    inputs, outputs = (tuple(map(text, names)) for names in (node.input, node.output))
    layer = layer_of(index, node)
    try:
        attributes = {text(item.name): _plain(helper.get_attribute_value(item)) for item in node.attribute}
    except ValueError as cause:
        raise ModelError(f"{layer}: an attribute is damaged: {cause}") from cause
    return SourceNode(layer, inputs, outputs, attributes, node)


def _plain(value: Any) -> Any:
    converters: dict[type, Callable[[Any], Any]] = {
        bytes: text,
        list: lambda items: [_plain(item) for item in items],
        onnx.TensorProto: to_array,
        onnx.SparseTensorProto: _dense,
        onnx.GraphProto: Body.of,
    }
    return converters[type(value)](value) if type(value) in converters else value


def _dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    name, values, indices = sparse.values.name, to_array(sparse.values), to_array(sparse.indices)
    limits.check_shape(name, sparse.dims)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim == 2 else indices] = (
            values
        )
    except (IndexError, TypeError, ValueError) as cause:
        raise ModelError(f"sparse constant '{name}' does not fit its shape: {cause}") from cause
    return dense


def _needed(nodes: Sequence[SourceNode], outputs: Collection[str]) -> list[SourceNode]:
    """Each node follows those that it reads from. The file's order is kept where it already does."""
    writers = {name: node for node in nodes for name in node.outputs if name}
    alive: set[SourceNode] = set()
    pending = [writers[name] for name in outputs if name in writers]
    while pending:
        node = pending.pop()
        if node not in alive:
            alive.add(node)
            pending += [writers[name] for name in node.reads() if name in writers]
    ordered: dict[SourceNode, None] = {}
    entered: set[SourceNode] = set()
    pending = [node for node in reversed(nodes) if node in alive]
    while pending:
        if pending[-1] in entered:
            ordered.setdefault(pending.pop())
        else:
            entered.add(pending[-1])
            sources = [writers[name] for name in pending[-1].reads() if name in writers]
            pending += [source for source in sources if source not in entered]
    return list(ordered)
