"""Copies a graph, so that the copy's tensors can be renamed or retyped."""

import dataclasses
from collections.abc import Callable

from npu_sim.ir import Graph, Node, Operator, State, Tensor


def copy_graph(
    graph: Graph,
    tensor_for: Callable[[Tensor], Tensor] = dataclasses.replace,
    operator_for: Callable[[Node], Operator] = lambda node: node.operator,
) -> Graph:
    """The two functions give what replaces each tensor, and each node's operator."""
    new = {tensor: tensor_for(tensor) for tensor in graph.tensors()}
    nodes = [
        Node(operator_for(n), tuple(new[t] for t in n.inputs), tuple(new[t] for t in n.outputs), n.layer)
        for n in graph.nodes
    ]
    states = [
        State(new[s.tensor], s.initial.astype(new[s.tensor].dtype.numpy), new[s.update]) for s in graph.states
    ]
    inputs, outputs = [new[t] for t in graph.inputs], [new[t] for t in graph.outputs]
    return dataclasses.replace(graph, inputs=inputs, outputs=outputs, nodes=nodes, states=states)
