"""Checks that a graph is well formed."""

from collections import Counter

from npu_sim import limits
from npu_sim.errors import ModelError
from npu_sim.ir import Graph, require
from npu_sim.ir.graph import blaming
from npu_sim.ir.ops.rules import Typed


def verify(graph: Graph) -> None:
    """Every tensor is assigned once before it is read, and has the type that its operator gives.

    The work of one run is within the limits.
    """
    tensors = graph.tensors()
    for name, count in Counter(tensor.name for tensor in tensors).items():
        if count > 1:
            raise ModelError(f"{count} tensors are named '{name}'")
    for tensor in tensors:
        if tensor.data is not None and (tensor.data.shape, tensor.data.dtype) != (
            tensor.shape,
            tensor.dtype.numpy,
        ):
            raise ModelError(f"constant {tensor!r} holds {tensor.data.dtype}{list(tensor.data.shape)}")
    known = {*graph.inputs, *(state.tensor for state in graph.states)}
    known.update(tensor for tensor in tensors if tensor.is_constant)
    for node in graph.nodes:
        with blaming(node.layer, node.operator.name):
            for tensor in node.inputs:
                require(tensor in known, f"reads '{tensor.name}' before anything writes it")
            inferred = node.operator.output_types(node.input_types)
            require(
                len(inferred) == len(node.outputs), f"gives {len(inferred)} results, not {len(node.outputs)}"
            )
            for tensor, type_ in zip(node.outputs, inferred, strict=True):
                require(tensor.type == type_, f"gives {type_}, but '{tensor.name}' is declared {tensor.type}")
                require(tensor not in known, f"writes '{tensor.name}' a second time")
                known.add(tensor)
    for tensor in graph.results:
        if tensor not in known:
            raise ModelError(f"nothing writes the output '{tensor.name}'")
    _check_work(graph)


def _check_work(graph: Graph) -> None:
    """A few bytes of attributes can ask for days of arithmetic."""
    elements, products = sum(tensor.type.size for tensor in graph.inputs), 0
    limits.check_limit("the number of input values", elements, limits.RUN_ELEMENTS)
    for node in graph.all_nodes():
        elements += sum(tensor.type.size for tensor in node.outputs)
        if isinstance(node.operator, Typed):
            products += node.operator.products(node.input_types, node.output.type)
        limits.check_limit(f"{node.layer}: the number of values up to here", elements, limits.RUN_ELEMENTS)
        limits.check_limit(f"{node.layer}: the number of products up to here", products, limits.RUN_PRODUCTS)
