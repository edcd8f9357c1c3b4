"""Reductions, and the position of an extreme."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind
from npu_sim.formats.kit import emit, movement, rescaling
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.onnx.site import Site, integers, known, lowers
from npu_sim.ir import DType, ops


def _sum(x: Expr, axes: Sequence[int]) -> Expr:
    return x.reduce(ops.ReduceSum, axes)


def _mean(x: Expr, axes: Sequence[int]) -> Expr:
    return x.mean(axes) if x.dtype.is_float else _sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


def _product(x: Expr, axes: Sequence[int]) -> Expr:
    if x.dtype.is_float:
        return x.reduce(ops.ReduceProduct, axes)
    return x.constant(np.prod(known(x, "a product of integers"), tuple(axes), keepdims=True))


def _log_sum_exp(x: Expr, axes: Sequence[int]) -> Expr:
    peak = x.reduce(ops.ReduceMax, axes)
    return _sum((x - peak).map(ops.Exp()), axes).map(ops.Log()) + peak


_EXTREMES: dict[str, type[ops.Reduction]] = {"ReduceMax": ops.ReduceMax, "ReduceMin": ops.ReduceMin}
_SUMS: dict[str, Callable[[Expr, Sequence[int]], Expr]] = {
    "ReduceL1": lambda x, axes: _sum(x.map(ops.Abs()), axes),
    "ReduceL2": lambda x, axes: _sum(x * x, axes).map(ops.Sqrt()),
    "ReduceLogSum": lambda x, axes: _sum(x, axes).map(ops.Log()),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMean": _mean,
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


@lowers(*_EXTREMES, *_SUMS)
def _reduce(
    at: Site,
    x: Expr,
    axes: Expr | Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Expr:
    chosen = integers(axes, "the axes") or ([] if noop_with_empty_axes else range(x.rank))
    result = reduced(at, at.kind, x, chosen)
    shape = [
        extent for axis, extent in enumerate(result.shape) if keepdims or axis not in map(x.axis, chosen)
    ]
    return at.book.moved(result, lambda data: [data.reshape(*shape)])[0]


def reduced(at: Site, kind: str, x: Expr, chosen: Iterable[int]) -> Expr:
    """The axes stay, with an extent of 1."""
    axes = sorted(set(map(x.axis, chosen)))
    if kind in _EXTREMES:
        reduction = _EXTREMES[kind]
        (result,) = at.book.moved(x, lambda data: [_ordered(data).reduce(reduction, axes).cast(data.dtype)])
        return result
    count, operands = math.prod(x.shape[axis] for axis in axes), at.operands(x)
    if (
        operands
        and at.target
        and kind in ("ReduceMean", "ReduceSum")
        and count << operands[0].dtype.bits < 2**31
    ):
        (codes,), output = operands, at.target.held
        rule = at.rule(Kind.MEAN, codes)
        divisor = np.float32(output.scale) * np.float32(count if kind == "ReduceMean" else 1)
        real = rule.real_scale(rescaling.scale_of(codes.tensor), 1.0, float(divisor))
        sums = _summed(codes, axes).then(rescaling.rescale, real, rule, output)
        shape = (1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        return at.book.dequantized(sums.reshape(*shape), x.dtype)
    return _SUMS[kind](x.cast(DType.FP32) if x.dtype.is_float else x, axes).cast(x.dtype)


def _summed(codes: Expr, axes: Sequence[int]) -> Expr:
    """Neighbouring axes are merged, so that no int32 partial sum has to be stored."""
    if axes and axes[-1] - axes[0] == len(axes) - 1:
        codes, axes = codes.reshape(*codes.shape[: axes[0]], -1, *codes.shape[axes[-1] + 1 :]), axes[:1]
    return _sum(codes.then(rescaling.centred), axes)


def _ordered(x: Expr) -> Expr:
    """In a type that TOSA can find the extremes of. Shapes and indices are int64 in ONNX, but fit int32."""
    return x.cast(DType.INT32) if x.dtype in (DType.INT64, DType.BOOL) else x


@lowers("ArgMax", "ArgMin")
def _arg_extreme(at: Site, x: Expr, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Expr:
    data, axis = _ordered(at.book.codes_of(x) or at.book.signed(x)), x.axis(axis)
    if at.kind == "ArgMin":
        data = -data if data.dtype.is_float else data.map(ops.BitwiseNot())
    if select_last_index:
        data = data.then(movement.reverse, axis)
    index = data.wrap(emit.apply(at.builder, ops.ArgMax(axis), data.tensor))
    index = x.shape[axis] - 1 - index if select_last_index else index
    return index.cast(DType.INT64).reshape(*x.shape_with(axis, *[1] * bool(keepdims)))


@lowers("CumSum")
def _cumulative_sum(at: Site, x: Expr, axis: Expr, *, exclusive: int = 0, reverse: int = 0) -> Expr:
    """By doubling: after each step, every element holds the sum of twice as many as before."""
    along = x.axis(integers(axis, "the axis")[0])
    extent = x.shape[along]

    def shifted(values: Expr, by: int) -> Expr:
        return values.pad(along, by * (not reverse), by * reverse).narrow(along, by * reverse, extent)

    total = shifted(x, 1) if exclusive else x
    for step in range((extent - 1).bit_length()):
        total = total + shifted(total, 1 << step)
    return total
