"""Runs the reference operators on many samples at once, for the nodes that no native kernel covers."""

from collections.abc import MutableMapping, Sequence

import numpy as np

from npu_sim.ir import Context, Node, Primitive, Tensor, TensorType
from npu_sim.ir.access import AxisKind
from npu_sim.ir.ops.interpreter import datapath_of, run_node

Samples = MutableMapping[Tensor, np.ndarray]
"""Values with one more leading axis."""


def run_nodes(
    nodes: Sequence[Node], values: Samples, count: int, context: Context, keep: set[Tensor]
) -> None:
    """Add the nodes' results to `values`, dropping those not in `keep` after their last reader."""
    last_reader = {tensor: node for node in nodes for tensor in node.inputs}
    with np.errstate(all="ignore"):
        for node in nodes:
            context.layer = node.layer
            inputs = [samples_of(tensor, values, count) for tensor in node.inputs]
            with datapath_of(node, context):
                values.update(zip(node.outputs, _run(node, inputs, count, context), strict=True))
            for tensor in node.inputs:
                if last_reader[tensor] is node and tensor not in keep:
                    values.pop(tensor, None)


def samples_of(tensor: Tensor, values: Samples, count: int) -> np.ndarray:
    return values[tensor] if tensor.data is None else np.broadcast_to(tensor.data, (count, *tensor.shape))


def _run(node: Node, inputs: list[np.ndarray], count: int, context: Context) -> Sequence[np.ndarray]:
    operator = node.operator
    if isinstance(operator, Primitive) and count > 1:
        shape, dtype = node.output.shape, node.output.dtype
        if widened := operator.with_leading_axis(count):
            return widened.execute(context, inputs, [TensorType((count, *shape), dtype)])
        if merged := _merged_into_batch_axis(operator, node, inputs):
            (result,) = operator.execute(context, merged, [TensorType((count * shape[0], *shape[1:]), dtype)])
            return [result.reshape(count, *shape)]
    each = [run_node(node, [values[sample, ...] for values in inputs], context) for sample in range(count)]
    return [np.stack(results) for results in zip(*each, strict=True)]


def _merged_into_batch_axis(operator: Primitive, node: Node, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """The inputs with their samples along the result's first axis; none if that cannot be done.

    Each input must follow that axis one to one, or be a constant, such as weights, that ignores it.
    """
    merged, pattern = [], operator.access_pattern([tensor.shape for tensor in node.inputs])
    for tensor, values, axes in zip(node.inputs, inputs, pattern, strict=True):
        follows = axes and (axes[0].kind, axes[0].axis) in (
            (AxisKind.IDENTICAL, 0),
            (AxisKind.BROADCAST, None),
        )
        if follows and tensor.shape[:1] == node.output.shape[:1]:
            merged.append(values.reshape(len(values) * tensor.shape[0], *tensor.shape[1:]))
        elif merged and tensor.is_constant and all(each.axis != 0 for each in axes):
            merged.append(values[0])
        else:
            return []
    return merged
