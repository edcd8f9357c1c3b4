"""The plain operators on many samples at once, for what no kernel covers."""

import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np

from npu_sim.ir import Context, Node, Primitive, Tensor, TensorType, ops
from npu_sim.ir.ops.interpreter import run_node

Samples = MutableMapping[Tensor, np.ndarray]
"""Values with one more leading axis."""

# The attributes with which an operator leaves a new leading axis alone.
_WITH_LEADING_AXIS: dict[Any, Callable[[Any, int], dict[str, Any]]] = {
    ops.Elementwise | ops.Identity: lambda op, count: {},
    ops.Reduction | ops.ArgMax | ops.Concat | ops.Reverse: lambda op, count: {"axis": op.axis + 1},
    ops.Reshape: lambda op, count: {"shape": (count, *op.shape)},
    ops.Transpose: lambda op, count: {"perms": (0, *(axis + 1 for axis in op.perms))},
    ops.Slice: lambda op, count: {"start": (0, *op.start), "size": (count, *op.size)},
    ops.Pad: lambda op, count: {"padding": (0, 0, *op.padding)},
    ops.Tile: lambda op, count: {"multiples": (1, *op.multiples)},
}
_HAS_BATCH_AXIS = ops.Pool | ops.Resize | ops.MatMul | ops.Gather | ops.Scatter


def run_nodes(
    nodes: Sequence[Node], values: Samples, count: int, context: Context, keep: set[Tensor]
) -> None:
    """Add the nodes' results to `values`, dropping those not in `keep` after their last reader."""
    last_reader = {tensor: node for node in nodes for tensor in node.inputs}
    with np.errstate(all="ignore"):
        for node in nodes:
            context.layer = node.layer
            inputs = [samples_of(tensor, values, count) for tensor in node.inputs]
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
        for kind, attributes in _WITH_LEADING_AXIS.items():
            if isinstance(operator, kind):
                changes = attributes(operator, count)
                widened = dataclasses.replace(operator, **changes) if changes else operator
                return [widened.compute(context, inputs, TensorType((count, *shape), dtype))]
        if merged := _merged_into_batch_axis(node, inputs):
            result = operator.compute(context, merged, TensorType((count * shape[0], *shape[1:]), dtype))
            return [result.reshape(count, *shape)]
    each = [run_node(node, [values[sample, ...] for values in inputs], context) for sample in range(count)]
    return [np.stack(results) for results in zip(*each, strict=True)]


def _merged_into_batch_axis(node: Node, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """The inputs with their samples along the operator's own batch axis; none if that cannot be done."""

    def merge(values: np.ndarray) -> np.ndarray:
        return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])

    if isinstance(node.operator, _HAS_BATCH_AXIS):
        return [merge(values) for values in inputs]
    if isinstance(node.operator, ops.Weighted) and all(tensor.is_constant for tensor in node.inputs[1:]):
        return [merge(inputs[0]), *(values[0] for values in inputs[1:])]
    return []
