"""Reductions, running sums and the search for extremes."""

from collections.abc import Callable, Sequence

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit import floats, movement
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.registry import Trait
from npu_sim.formats.mil.arguments import Ints, lowers
from npu_sim.ir import DType, ops, require

_Reduction = Callable[[Expr, Sequence[int]], Expr]


def _unrounded(x: Expr, axes: Sequence[int], reduction: type[ops.Reduction]) -> Expr:
    """Several axes take several steps, between which nothing may be rounded to fp16."""
    steps = sum(x.shape[axis] > 1 for axis in axes)
    return (x.cast(DType.FP32) if steps > 1 and x.dtype.is_float else x).reduce(reduction, axes)


def _sum(x: Expr, axes: Sequence[int]) -> Expr:
    return _unrounded(x, axes, ops.ReduceSum)


def _mean(x: Expr, axes: Sequence[int]) -> Expr:
    """The mean of neighbouring axes is an average pool, which rounds once and needs no fp32 tensor."""
    first, last = min(axes, default=0), max(axes, default=0)
    count = int(np.prod([x.shape[axis] for axis in axes]))
    if not x.dtype.is_float:
        return x.mean(axes)
    if x.dtype is DType.FP32 or last - first + 1 != len(axes):
        return x.cast(DType.FP32).mean(axes)
    columns = x.reshape(int(np.prod(x.shape[:first])), count, 1, -1)
    means = columns.emit(ops.AvgPool2d(kernel=(count, 1)))
    return means.reshape(*(1 if axis in axes else extent for axis, extent in enumerate(x.shape)))


_REDUCTIONS: dict[str, tuple[_Reduction, Trait]] = {
    "reduce_sum": (_sum, Trait.NONE),
    "reduce_mean": (_mean, Trait.NONE),
    "reduce_prod": (lambda x, axes: _unrounded(x, axes, ops.ReduceProduct), Trait.NONE),
    "reduce_max": (lambda x, axes: x.reduce(ops.ReduceMax, axes), Trait.NONE),
    "reduce_min": (lambda x, axes: x.reduce(ops.ReduceMin, axes), Trait.NONE),
    "reduce_l1_norm": (lambda x, axes: _sum(x.map(ops.Abs()), axes), Trait.NONE),
    "reduce_sum_square": (lambda x, axes: _sum(x * x, axes), Trait.IN_FP32),
    "reduce_l2_norm": (lambda x, axes: _sum(x * x, axes).map(ops.Sqrt()), Trait.IN_FP32),
    "reduce_log_sum": (lambda x, axes: _sum(x, axes).map(ops.Log()), Trait.IN_FP32),
    "reduce_log_sum_exp": (floats.log_sum_exp, Trait.IN_FP32),
}


def _register(kind: str, reduction: _Reduction, traits: Trait) -> None:
    @lowers(kind, traits=traits)
    def lowering(x: Expr, axes: Ints | None = None, keep_dims: bool = False) -> Expr:
        over = sorted(range(x.rank) if axes is None else set(map(x.axis, axes)))
        if kind == "reduce_prod" and x.data is not None and x.dtype.is_integer:
            return x.constant(x.data.prod(tuple(over), keepdims=keep_dims))
        result = reduction(x, over)
        remaining = [extent for axis, extent in enumerate(x.shape) if axis not in over]
        return result if keep_dims else result.reshape(*remaining)


for _kind, _entry in _REDUCTIONS.items():
    _register(_kind, *_entry)
lowers("cumsum", traits=Trait.IN_FP32)(floats.cumulative_sum)


@lowers("reduce_argmax")
def _argmax(x: Expr, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32") -> Expr:
    index = x.map(ops.ArgMax(x.axis(axis)))
    return index.reshape(*x.shape_with(axis, 1)) if keep_dims else index


@lowers("reduce_argmin")
def _argmin(x: Expr, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32") -> Expr:
    return _argmax(-x, axis, keep_dims)


@lowers("classify")
def _classify(probabilities: Expr, classes: object) -> list[Expr]:
    """A graph has no strings: this gives the best class's position, and the probabilities in their order."""
    row = probabilities.reshape(-1)
    return [_argmax(row, keep_dims=True), row]


@lowers("topk")
def _topk(
    x: Expr,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> list[Expr]:
    """Takes the best of those left, `k` times. Of equal values the first comes first."""
    rows = x.move_axis(axis, -1)
    require(1 <= k <= rows.shape[-1], f"k must be from 1 to {rows.shape[-1]}, not {k}")
    limits.check_limit("the number of operators", 8 * k, limits.OPERATORS)
    positions = x.constant(np.arange(rows.shape[-1]), DType.INT32)
    left, picks = -rows if ascending else rows, []
    # A value that has been taken is set to -inf, so a real -inf is first raised to the lowest finite value.
    left = left.clamp(low=float(np.finfo(x.dtype.numpy).min)) if x.dtype.is_float else left
    for _ in range(k):
        picks.append(_argmax(left, keep_dims=True))
        taken = x.constant(-np.inf if x.dtype.is_float else x.dtype.range[0])
        left = taken.where(positions.map(ops.Equal(), picks[-1]), left)
    indices = concatenate(picks, -1)
    return [each.move_axis(-1, axis) for each in (movement.gather(rows, indices, -1, x.rank - 1), indices)]


@lowers("argsort")
def _argsort(x: Expr, axis: int = -1, ascending: bool = False) -> Expr:
    return _topk(x, x.shape[x.axis(axis)], axis, ascending)[1]
