"""Recipes for float layers that TOSA has no single operator for."""

from collections.abc import Sequence

from npu_sim.formats.kit.expression import Expr, select
from npu_sim.ir import ops


def softmax(data: Expr, axis: int = -1, beta: float = 1.0) -> Expr:
    powers = _minus_maximum(data, axis, beta).apply(ops.Exp())
    total = powers.reduce(ops.ReduceSum, [axis])
    return powers * total.apply(ops.Reciprocal())


def log_softmax(data: Expr, axis: int = -1) -> Expr:
    shifted = _minus_maximum(data, axis, 1.0)
    total = shifted.apply(ops.Exp()).reduce(ops.ReduceSum, [axis])
    return shifted - total.apply(ops.Log())


def log_sum_exp(data: Expr, axes: Sequence[int]) -> Expr:
    """The maximum is subtracted first, so that no exponential overflows."""
    peak = data.reduce(ops.ReduceMax, axes)
    return (data - peak).map(ops.Exp()).reduce(ops.ReduceSum, axes).map(ops.Log()) + peak


def cumulative_sum(x: Expr, axis: int = 0, *, exclusive: bool = False, reverse: bool = False) -> Expr:
    """A Hillis-Steele scan, for integers too: each step adds the partial sums from twice as far back."""
    extent = x.shape[x.axis(axis)]

    def delayed(values: Expr, steps: int) -> Expr:
        padded = values.pad(axis, 0, steps) if reverse else values.pad(axis, steps, 0)
        return padded.narrow(axis, steps if reverse else 0, extent)

    sums = delayed(x, 1) if exclusive else x
    for power in range((extent - 1).bit_length()):
        sums = sums + delayed(sums, 1 << power)
    return sums


def leaky_relu(data: Expr, slope: Expr | float) -> Expr:
    return select(data >= 0, data, data * slope)


def hard_swish(data: Expr) -> Expr:
    gate = (data + 3).apply(ops.Clamp(0, 6))
    return data * gate * (1 / 6)


def _minus_maximum(data: Expr, axis: int, beta: float) -> Expr:
    shifted = data - data.reduce(ops.ReduceMax, [axis])
    return shifted if beta == 1 else shifted * beta
