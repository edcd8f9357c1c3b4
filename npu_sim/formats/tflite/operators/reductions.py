"""Pooling, and reductions along axes."""

from npu_sim.formats.kit import quantized
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.geometry import pool
from npu_sim.formats.tflite.context import OperatorContext, is_quantized, lowers
from npu_sim.formats.tflite.scope import offset_of
from npu_sim.ir import DType, ops, require

_SMALLEST_NORM = 1e-6
_REDUCTIONS: dict[str, type[ops.Reduction]] = {
    "SUM": ops.ReduceSum,
    "REDUCE_PROD": ops.ReduceProduct,
    "REDUCE_MAX": ops.ReduceMax,
    "REDUCE_MIN": ops.ReduceMin,
    "REDUCE_ALL": ops.ReduceAll,
    "REDUCE_ANY": ops.ReduceAny,
}


def _window(context: OperatorContext) -> dict[str, tuple[int, ...]]:
    kernel = (context.option("filterHeight"), context.option("filterWidth"))
    pad = context.padding(context.input().shape[1:-1], kernel)
    return {"kernel": kernel, "stride": context.stride, "pad": pad}


@lowers("MAX_POOL_2D")
def _max_pool(context: OperatorContext) -> Expr:
    return context.activated(pool(ops.MaxPool2d(**_window(context), ignore_nan=False), context.input()))


@lowers("AVERAGE_POOL_2D")
def _average_pool(context: OperatorContext, data: Expr) -> Expr:
    # The kernel averages the stored integers, ignoring the zero point, and rounds ties away from their 0.
    origin = -offset_of(context.source(0))
    operator = ops.AvgPool2d(**_window(context), input_zp=origin, output_zp=origin)
    if is_quantized(data):
        return quantized.average_pool(operator, data, context.rule(), context.output)
    return context.activated(pool(operator, data))


@lowers("L2_POOL_2D")
def _l2_pool(context: OperatorContext) -> Expr:
    squares = context.input() * context.input()
    operator = ops.AvgPool2d(**_window(context), input_zp=0, output_zp=0)
    return context.activated(pool(operator, squares).map(ops.Sqrt()))


@lowers("MEAN", *_REDUCTIONS)
def _reduction(context: OperatorContext, data: Expr) -> Expr:
    kind, axes = context.operator.kind, sorted(set(map(data.axis, context.integers(1))))
    if kind in ("MEAN", "SUM") and is_quantized(data):
        recipe = quantized.mean if kind == "MEAN" else quantized.total
        result = recipe(data, axes, context.rule(), context.output)
    elif kind == "MEAN":
        result = data.mean(axes)
    elif kind == "REDUCE_PROD" and data.data is not None and not is_quantized(data):
        result = data.constant(data.data.prod(tuple(axes), keepdims=True))  # Such as a shape's element count.
    else:
        result = data.reduce(_REDUCTIONS[kind], axes)
    remaining = [extent for axis, extent in enumerate(data.shape) if axis not in axes]
    return result if context.option("keepDims") else result.reshape(*remaining)


@lowers("ARG_MAX", "ARG_MIN")
def _arg_max(context: OperatorContext, data: Expr) -> Expr:
    if context.operator.kind == "ARG_MIN":
        data = data.map(ops.Negate() if data.dtype.is_float else ops.BitwiseNot())
    indices = data.apply(ops.ArgMax(data.axis(context.integers(1, 1)[0])))
    return indices.cast(DType.INT64) if context.target.dtype is DType.INT64 else indices


@lowers("L2_NORMALIZATION")
def _l2_normalization(context: OperatorContext, data: Expr) -> Expr:
    require(context.activation == "NONE", f"no runtime has the fused activation {context.activation} here")
    if is_quantized(data):
        return quantized.l2_normalize(data)
    energy = (data * data).reduce(ops.ReduceSum, [-1])
    return data * energy.maximum(_SMALLEST_NORM**2).map(ops.Rsqrt())
