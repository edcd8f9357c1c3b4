"""Finds the delegate of an ExecuTorch program that Vela compiled from a given TOSA graph."""

import numpy as np

from npu_sim.errors import InputError, UnpredictableError
from npu_sim.ethosu.interface import with_interface
from npu_sim.ethosu.segment import EthosUSegment
from npu_sim.formats.values import bind_inputs, random_inputs
from npu_sim.ir import Context, Graph, GraphBuilder, Node, Tensor
from npu_sim.ir.ops.interpreter import run_graph


def delegate_for(program: Graph, source: Graph) -> Graph:
    """That delegate alone, with the source's interface.

    The file does not say what a delegate was made from. Of several with the source's inputs and outputs,
    the one whose results are nearest to the source's is taken.
    """
    delegates = [_alone(node) for node in program.all_nodes() if isinstance(node.operator, EthosUSegment)]
    alike = [with_interface(each, source) for each in delegates if _sizes(each) == _sizes(source)]
    if not alike:
        listed = "; ".join(f"{each.name} is {_interface(each)}" for each in delegates)
        raise InputError(f"the source is {_interface(source)}, and no delegate is: {listed}")
    if len(alike) == 1:
        return alike[0]
    inputs = bind_inputs(source, random_inputs(source, np.random.default_rng(0)))
    expected = run_graph(source, inputs, Context())

    def distance(delegate: Graph) -> float:
        try:
            pairs = zip(run_graph(delegate, inputs, Context()), expected, strict=True)
        except UnpredictableError:
            return np.inf
        return sum(np.abs(ours.astype(np.float64) - theirs).sum() for ours, theirs in pairs)

    return min(alike, key=distance)


def _alone(node: Node) -> Graph:
    builder, segment = GraphBuilder(node.layer.name), node.operator
    assert isinstance(segment, EthosUSegment)
    inputs = [builder.input(f"{node.layer.name}/input", each.shape, each.dtype) for each in node.inputs]
    with builder.layer(node.layer.name, node.layer.kind, node.layer.index):
        graph = builder.finish(builder.add_node(segment, inputs))
    for tensor in graph.tensors():
        tensor.plan = segment.plan
    return graph


def _sizes(graph: Graph) -> list[list[tuple[int, int]]]:
    return [
        [(each.type.size, each.dtype.numpy.itemsize) for each in side]
        for side in (graph.inputs, graph.outputs)
    ]


def _interface(graph: Graph) -> str:
    def listed(tensors: list[Tensor]) -> str:
        return ", ".join(str(each.type) for each in tensors)

    return f"{listed(graph.inputs)} -> {listed(graph.outputs)}"
