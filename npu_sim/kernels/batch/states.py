"""Restates a graph with states as one without, which takes each state and gives its next value."""

from dataclasses import replace

from npu_sim.ir import Graph, Layer, Node, Tensor, ops


def with_states_as_ports(graph: Graph) -> tuple[Graph, set[Tensor]]:
    """The graph with its states after its inputs and their updates after its outputs, and those tensors.

    Each output is a node's own result, even where an update is also an output, an input or another state.
    """
    if not graph.states:
        return graph, set()
    layer = graph.nodes[-1].layer if graph.nodes else Layer(0, graph.name, ops.Identity.name)
    copies = [Node(ops.Identity(), (each,), (replace(each, data=None),), layer) for each in graph.results]
    states, results = [state.tensor for state in graph.states], [copy.output for copy in copies]
    inputs, nodes = [*graph.inputs, *states], [*graph.nodes, *copies]
    stateless = replace(graph, inputs=inputs, outputs=results, nodes=nodes, states=[])
    return stateless, {*states, *results[len(graph.outputs) :]}
