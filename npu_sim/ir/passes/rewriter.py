"""Rebuilds a graph node by node. The graph that is read is never changed."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from npu_sim.ir import Graph, Layer, Node, Primitive, State, Tensor, TensorType
from npu_sim.ir.graph import blaming
from npu_sim.ir.ops import Identity


class Rewriter:
    """Visit the source's nodes in order: `copy` one, or `add` others and `replace` its results.

    `rewriter[tensor]` is the new tensor that stands for one of the source. Names may clash until
    `finish`, which gives the interface its old names and makes the rest unique.
    """

    def __init__(self, source: Graph) -> None:
        self.source = source
        self.nodes: list[Node] = []
        self.producers: dict[Tensor, Node] = {}
        self._standing_for: dict[Tensor, Tensor] = {}

    def __getitem__(self, old: Tensor) -> Tensor:
        """Inputs, states and constants are copied when first asked for."""
        if old not in self._standing_for:
            self._standing_for[old] = dataclasses.replace(old)
        return self._standing_for[old]

    def replace(self, old: Tensor, new: Tensor) -> None:
        self._standing_for[old] = new

    def copy(self, node: Node) -> None:
        inputs = tuple(self[tensor] for tensor in node.inputs)
        outputs = tuple(self[tensor] for tensor in node.outputs)
        self._append(dataclasses.replace(node, inputs=inputs, outputs=outputs))

    def add(self, operator: Primitive, inputs: Sequence[Tensor], layer: Layer, like: Tensor) -> Tensor:
        """A new node. Its result takes the name and the quantisation of `like`, and has no origin."""
        with blaming(layer, operator.name):
            (type_,) = operator.output_types([tensor.type for tensor in inputs])
        result = Tensor(like.name, type_, quantization=like.quantization)
        self._append(Node(operator, tuple(inputs), (result,), layer))
        return result

    @staticmethod
    def constant(data: np.ndarray, like: Tensor) -> Tensor:
        """A constant with the name, element type and quantisation of `like`."""
        return Tensor(like.name, TensorType(data.shape, like.dtype), data, like.quantization)

    def finish(self) -> Graph:
        source = self.source
        inputs = [self[tensor] for tensor in source.inputs]
        states = [State(self[kept.tensor], kept.initial, self[kept.update]) for kept in source.states]
        outputs = self._named_outputs()
        graph = dataclasses.replace(source, inputs=inputs, outputs=outputs, nodes=self.nodes, states=states)
        graph.arena_bytes = None
        _make_names_unique([*inputs, *outputs, *(kept.tensor for kept in states), *graph.tensors()])
        return graph

    def _append(self, node: Node) -> None:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))

    def _named_outputs(self) -> list[Tensor]:
        """An output that a node wrote keeps a tensor of its own, even if it now equals another."""
        writers = self.source.producers()
        named: dict[Tensor, Tensor] = {}
        for old in dict.fromkeys(self.source.outputs):
            new = self[old]
            if old in writers and (new not in self.producers or new in named.values()):
                new = self.add(Identity(), [new], writers[old].layer, old)
            new.name, new.quantization, new.origin = old.name, old.quantization, old.origin or new.origin
            named[old] = new
        return [named[old] for old in self.source.outputs]


def _make_names_unique(tensors: Sequence[Tensor]) -> None:
    """The first tensor with a name keeps it."""
    taken = {tensor.name for tensor in tensors}
    seen: set[str] = set()
    copies: Counter[str] = Counter()
    for tensor in dict.fromkeys(tensors):
        wanted = tensor.name
        while wanted in seen and tensor.name in taken:
            copies[wanted] += 1
            tensor.name = f"{wanted}_{copies[wanted]}"
        seen.add(wanted)
        taken.add(tensor.name)
