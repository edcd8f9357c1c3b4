"""The reference interpreter, which runs a graph node by node with the operators' own arithmetic."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from npu_sim.errors import ModelError, UnsupportedError
from npu_sim.ir import Context, Graph, Node, Tensor
from npu_sim.ir.ops.custom import custom_layers

Observer = Callable[[Node, Tensor, np.ndarray], np.ndarray]
"""Receives each result as it is computed, and returns the value that later nodes will read."""


def run_graph(
    graph: Graph,
    inputs: Sequence[np.ndarray],
    context: Context,
    state: MutableMapping[str, np.ndarray] | None = None,
    observer: Observer | None = None,
) -> list[np.ndarray]:
    """The outputs, in order. `state` is read and updated in place; a missing one starts afresh."""
    require_runnable(graph)
    state = {} if state is None else state
    values = _starting_values(graph, inputs, state)
    last_reader = {tensor: node for node in graph.nodes for tensor in node.inputs}
    results = set(graph.results)

    def value_of(tensor: Tensor) -> np.ndarray:
        return values[tensor] if tensor.data is None else tensor.data

    for node in graph.nodes:
        made = run_node(node, [value_of(tensor) for tensor in node.inputs], context)
        for tensor, value in zip(node.outputs, made, strict=True):
            values[tensor] = observer(node, tensor, value) if observer else value
        for tensor in node.inputs:
            if last_reader[tensor] is node and tensor not in results:
                values.pop(tensor, None)
    state.update({kept.tensor.name: np.array(value_of(kept.update)) for kept in graph.states})
    return [value_of(tensor) for tensor in graph.outputs]


def all_values(
    graph: Graph, inputs: Sequence[np.ndarray], context: Context, state: MutableMapping[str, np.ndarray]
) -> dict[Tensor, np.ndarray]:
    """As `run_graph`, but returns the value of every variable tensor."""
    values = _starting_values(graph, inputs, state)
    run_graph(graph, inputs, context, state, lambda _, tensor, value: values.setdefault(tensor, value))
    return values


def _starting_values(
    graph: Graph, inputs: Sequence[np.ndarray], state: Mapping[str, np.ndarray]
) -> dict[Tensor, np.ndarray]:
    held = {kept.tensor: state.get(kept.tensor.name, kept.initial) for kept in graph.states}
    return dict(zip(graph.inputs, inputs, strict=True)) | held


def run_node(node: Node, inputs: Sequence[np.ndarray], context: Context) -> tuple[np.ndarray, ...]:
    context.layer = node.layer
    # Infinities and NaNs are defined results, and overflow is reported through the context.
    with np.errstate(all="ignore"), datapath_of(node, context):
        return node.operator.execute(context, inputs, [tensor.type for tensor in node.outputs])


def datapath_of(node: Node, context: Context) -> AbstractContextManager[None]:
    """A node that is marked for the host keeps the model's own arithmetic."""
    return context.on_host() if node.host_reason else nullcontext()


def require_runnable(graph: Graph) -> None:
    if graph.cannot_run:
        raise (UnsupportedError if custom_layers(graph) else ModelError)(graph.cannot_run)
