"""Reductions, and the position of an extreme."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from npu_sim.formats.kit import floats, movement
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq import operators as folded
from npu_sim.formats.onnx.context import NodeContext, integers, lowers
from npu_sim.ir import DType, ops


def _sum(x: Expr, axes: Sequence[int]) -> Expr:
    return x.reduce(ops.ReduceSum, axes)


def _product(x: Expr, axes: Sequence[int]) -> Expr:
    if x.dtype.is_float:
        return x.reduce(ops.ReduceProduct, axes)
    return x.constant(np.prod(x.known("a product of integers"), tuple(axes), keepdims=True))


_EXTREMES: dict[str, type[ops.Reduction]] = {"ReduceMax": ops.ReduceMax, "ReduceMin": ops.ReduceMin}
_SUMS: dict[str, Callable[[Expr, Sequence[int]], Expr]] = {
    "ReduceL1": lambda x, axes: _sum(x.map(ops.Abs()), axes),
    "ReduceL2": lambda x, axes: _sum(x * x, axes).map(ops.Sqrt()),
    "ReduceLogSum": lambda x, axes: _sum(x, axes).map(ops.Log()),
    "ReduceLogSumExp": floats.log_sum_exp,
    "ReduceMean": Expr.mean,
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


@lowers(*_EXTREMES, *_SUMS)
def _reduce(
    context: NodeContext,
    x: Expr,
    axes: Expr | Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Expr:
    chosen = integers(axes, "the axes") or ([] if noop_with_empty_axes else range(x.rank))
    result = reduced(context, context.kind, x, chosen)
    shape = [
        extent for axis, extent in enumerate(result.shape) if keepdims or axis not in map(x.axis, chosen)
    ]
    return context.views.moved(result, lambda data: data.reshape(*shape))


def reduced(context: NodeContext, kind: str, x: Expr, chosen: Iterable[int]) -> Expr:
    """The axes stay, with an extent of 1."""
    axes = sorted(set(map(x.axis, chosen)))
    if kind in _EXTREMES:
        reduction = _EXTREMES[kind]
        return context.views.moved(x, lambda data: _ordered(data).reduce(reduction, axes).cast(data.dtype))
    if kind in ("ReduceMean", "ReduceSum") and (
        result := folded.total(context, x, axes, average=kind == "ReduceMean")
    ):
        return result
    return _SUMS[kind](x.cast(DType.FP32) if x.dtype.is_float else x, axes).cast(x.dtype)


def _ordered(x: Expr) -> Expr:
    """In a type that TOSA can find the extremes of. Shapes and indices are int64 in ONNX, but fit int32."""
    return x.cast(DType.INT32) if x.dtype in (DType.INT64, DType.BOOL) else x


@lowers("ArgMax", "ArgMin")
def _arg_extreme(
    context: NodeContext, x: Expr, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Expr:
    data, axis = _ordered(context.views.codes_of(x) or context.views.signed(x)), x.axis(axis)
    if context.kind == "ArgMin":
        data = -data if data.dtype.is_float else data.map(ops.BitwiseNot())
    if select_last_index:
        data = movement.reverse(data, axis)
    index = data.apply(ops.ArgMax(axis))
    index = x.shape[axis] - 1 - index if select_last_index else index
    return index.cast(DType.INT64).reshape(*x.shape_with(axis, *[1] * bool(keepdims)))


@lowers("CumSum")
def _cumulative_sum(
    context: NodeContext, x: Expr, axis: Expr, *, exclusive: int = 0, reverse: int = 0
) -> Expr:
    along = integers(axis, "the axis")[0]
    return floats.cumulative_sum(x, along, exclusive=bool(exclusive), reverse=bool(reverse))
