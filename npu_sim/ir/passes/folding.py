"""Constant folding: replaces each node whose inputs are all constants by its result."""

from collections.abc import Sequence

import numpy as np

from npu_sim.errors import UnpredictableError
from npu_sim.ir import Context, Graph, Node, Primitive, Tensor, TensorType
from npu_sim.ir.ops.interpreter import run_node
from npu_sim.ir.ops.rules import Typed
from npu_sim.ir.passes.rewriter import Rewriter

_SMALL_ELEMENTS = 1 << 22
_FEW_PRODUCTS = 1 << 28


def fold_constants(graph: Graph) -> Graph:
    """Folding uses the default datapath, as a compiler on a workstation would."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        value = constant_result(node, [rewriter[tensor] for tensor in node.inputs])
        if value is None:
            rewriter.copy(node)
        else:
            rewriter.replace(node.output, rewriter.constant(value, node.output))
    return rewriter.finish()


def constant_result(node: Node, inputs: Sequence[Tensor]) -> np.ndarray | None:
    """None if an input varies, or if the node breaks a rule: that is for a run to report."""
    values = [tensor.data for tensor in inputs if tensor.data is not None]
    if len(values) < len(inputs) or not isinstance(node.operator, Primitive):
        return None
    if not is_worth_folding(node.operator, [tensor.type for tensor in inputs], node.output.type):
        return None
    context = Context()
    try:
        (value,) = run_node(node, values, context)
    except UnpredictableError:
        return None
    return None if context.hazards else np.asarray(value, order="C")


def is_worth_folding(operator: Primitive, inputs: Sequence[TensorType], result: TensorType) -> bool:
    """False if folding would expand small constants or take long, since a tiny file must load quickly."""
    products = operator.products(inputs, result) if isinstance(operator, Typed) else 0
    return products <= _FEW_PRODUCTS and result.size <= max(
        _SMALL_ELEMENTS, sum(each.size for each in inputs)
    )
