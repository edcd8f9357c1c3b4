"""Pooling, and reductions along axes."""

from collections.abc import Callable
from functools import partial

from npu_sim.formats.kit import quantized
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.geometry import pool
from npu_sim.formats.tflite.context import Lowering, OperatorContext, is_quantized, lowers
from npu_sim.formats.tflite.scope import offset_of
from npu_sim.ir import DType, ops, require

_SMALLEST_NORM = 1e-6


def _window(context: OperatorContext) -> dict[str, tuple[int, ...]]:
    kernel = (context.option("filterHeight"), context.option("filterWidth"))
    return {
        "kernel": kernel,
        "stride": context.stride,
        "pad": context.padding(context.input().shape[1:-1], kernel),
    }


@lowers("MAX_POOL_2D")
def _max_pool(context: OperatorContext) -> Expr:
    return context.activated(pool(ops.MaxPool2d(**_window(context), ignore_nan=False), context.input()))


@lowers("AVERAGE_POOL_2D")
def _average_pool(context: OperatorContext) -> Expr:
    # The kernel averages the stored integers, ignoring the zero point, and rounds ties away from their 0.
    data, origin = context.input(), -offset_of(context.source(0))
    operator = ops.AvgPool2d(**_window(context), input_zp=origin, output_zp=origin)
    if is_quantized(data):
        return quantized.average_pool(operator, data, context.rule(), context.output)
    return context.activated(pool(operator, data))


@lowers("L2_POOL_2D")
def _l2_pool(context: OperatorContext) -> Expr:
    squares = context.input() * context.input()
    operator = ops.AvgPool2d(**_window(context), input_zp=0, output_zp=0)
    return context.activated(pool(operator, squares).map(ops.Sqrt()))


def _reduction(context: OperatorContext, along: Callable[[OperatorContext, list[int]], Expr]) -> Expr:
    data = context.input()
    axes = sorted({data.axis(axis) for axis in context.integers(1)})
    result = along(context, axes)
    if context.option("keepDims"):
        return result
    return result.reshape(*[extent for axis, extent in enumerate(data.shape) if axis not in axes])


def _mean(context: OperatorContext, axes: list[int]) -> Expr:
    data = context.input()
    if is_quantized(data):
        return quantized.mean(data, axes, context.rule(), context.output)
    if data.dtype.is_float:
        return data.mean(axes)
    total = data.reduce(ops.ReduceSum, axes)
    return total.map(ops.IntDiv(), data.size // total.size)


def _sum(context: OperatorContext, axes: list[int]) -> Expr:
    if is_quantized(context.input()):
        return quantized.total(context.input(), axes, context.rule(), context.output)
    return context.input().reduce(ops.ReduceSum, axes)


def _product(context: OperatorContext, axes: list[int]) -> Expr:
    data = context.input()
    if data.data is not None and not is_quantized(data):  # Such as the element count of a shape.
        return context.new_constant(data.data.prod(tuple(axes), keepdims=True), data.dtype)
    return data.reduce(ops.ReduceProduct, axes)


def _plain(reduction: type[ops.Reduction]) -> Lowering:
    return partial(_reduction, along=lambda context, axes: context.input().reduce(reduction, axes))


@lowers("ARG_MAX")
def _arg_max(context: OperatorContext, of_least: bool = False) -> Expr:
    data = context.input()
    if of_least:
        data = data.map(ops.Negate() if data.dtype.is_float else ops.BitwiseNot())
    indices = data.apply(ops.ArgMax(data.axis(context.integers(1, 1)[0])))
    return indices.cast(DType.INT64) if context.target.dtype is DType.INT64 else indices


@lowers("L2_NORMALIZATION")
def _l2_normalization(context: OperatorContext) -> Expr:
    require(context.activation == "NONE", f"no runtime has the fused activation {context.activation} here")
    data = context.input()
    if is_quantized(data):
        return quantized.l2_normalize(data)
    energy = (data * data).reduce(ops.ReduceSum, [-1])
    inverse = energy.maximum(_SMALLEST_NORM**2).map(ops.Rsqrt())
    return data * inverse


lowers("MEAN")(partial(_reduction, along=_mean))
lowers("SUM")(partial(_reduction, along=_sum))
lowers("REDUCE_PROD")(partial(_reduction, along=_product))
lowers("REDUCE_MAX")(_plain(ops.ReduceMax))
lowers("REDUCE_MIN")(_plain(ops.ReduceMin))
lowers("REDUCE_ALL")(_plain(ops.ReduceAll))
lowers("REDUCE_ANY")(_plain(ops.ReduceAny))
lowers("ARG_MIN")(partial(_arg_max, of_least=True))
