"""Recipes for float layers that TOSA has no single operator for."""

from collections.abc import Sequence

from npu_sim.formats.kit.emit import apply, elementwise, reduce
from npu_sim.ir import GraphBuilder, Tensor, ops


def softmax(builder: GraphBuilder, data: Tensor, axis: int = -1, beta: float = 1.0) -> Tensor:
    powers = apply(builder, ops.Exp(), _below_peak(builder, data, axis, beta))
    total = reduce(builder, ops.ReduceSum(0), powers, [axis])
    return elementwise(builder, ops.Mul(), powers, apply(builder, ops.Reciprocal(), total))


def log_softmax(builder: GraphBuilder, data: Tensor, axis: int = -1) -> Tensor:
    lowered = _below_peak(builder, data, axis, 1.0)
    total = reduce(builder, ops.ReduceSum(0), apply(builder, ops.Exp(), lowered), [axis])
    return elementwise(builder, ops.Sub(), lowered, apply(builder, ops.Log(), total))


def mean(builder: GraphBuilder, data: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes stay, with an extent of 1."""
    total = reduce(builder, ops.ReduceSum(0), data, axes)
    return (
        total if total is data else elementwise(builder, ops.Mul(), total, total.type.size / data.type.size)
    )


def leaky_relu(builder: GraphBuilder, data: Tensor, slope: Tensor | float) -> Tensor:
    is_positive = elementwise(builder, ops.GreaterEqual(), data, 0)
    return elementwise(builder, ops.Select(), is_positive, data, elementwise(builder, ops.Mul(), data, slope))


def hard_swish(builder: GraphBuilder, data: Tensor) -> Tensor:
    gate = apply(builder, ops.Clamp(0, 6), elementwise(builder, ops.Add(), data, 3))
    return elementwise(builder, ops.Mul(), elementwise(builder, ops.Mul(), data, gate), 1 / 6)


def _below_peak(builder: GraphBuilder, data: Tensor, axis: int, beta: float) -> Tensor:
    lowered = elementwise(builder, ops.Sub(), data, reduce(builder, ops.ReduceMax(0), data, [axis]))
    return lowered if beta == 1 else elementwise(builder, ops.Mul(), lowered, beta)
