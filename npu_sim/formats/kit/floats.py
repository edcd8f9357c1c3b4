"""Recipes for float layers that TOSA has no single operator for."""

from collections.abc import Sequence

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit.expression import Expr, concatenate, select
from npu_sim.formats.kit.movement import gather
from npu_sim.ir import DType, ops, require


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


def top_k(x: Expr, k: int, axis: int, *, ascending: bool = False) -> list[Expr]:
    """Values and indices: the best of those left, `k` times. Of equal values the first comes first."""
    rows = x.move_axis(axis, -1)
    require(1 <= k <= rows.shape[-1], f"k must be from 1 to {rows.shape[-1]}, not {k}")
    limits.check_limit("the number of operators", 8 * k, limits.OPERATORS)
    positions = x.constant(np.arange(rows.shape[-1]), DType.INT32)
    left, picks = -rows if ascending else rows, []
    # A value that has been taken is set to -inf, so a real -inf is first raised to the lowest finite value.
    left = left.clamp(low=float(np.finfo(x.dtype.numpy).min)) if x.dtype.is_float else left
    for _ in range(k):
        picks.append(left.map(ops.ArgMax(x.rank - 1)).reshape(*rows.shape_with(-1, 1)))
        taken = x.constant(-np.inf if x.dtype.is_float else x.dtype.range[0])
        left = taken.where(positions.map(ops.Equal(), picks[-1]), left)
    indices = concatenate(picks, -1)
    return [each.move_axis(-1, axis) for each in (gather(rows, indices, -1, x.rank - 1), indices)]


def leaky_relu(data: Expr, slope: Expr | float) -> Expr:
    return select(data >= 0, data, data * slope)


def hard_swish(data: Expr) -> Expr:
    gate = (data + 3).apply(ops.Clamp(0, 6))
    return data * gate * (1 / 6)


def _minus_maximum(data: Expr, axis: int, beta: float) -> Expr:
    shifted = data - data.reduce(ops.ReduceMax, [axis])
    return shifted if beta == 1 else shifted * beta
