"""Pooling, and reductions along axes."""

from collections.abc import Callable
from functools import partial

from npu_sim.formats.kit import floats, quantized
from npu_sim.formats.kit.emit import apply, axis_of, cast, reduce, reshape
from npu_sim.formats.kit.geometry import pool
from npu_sim.formats.tflite.call import Call, Lowering, is_quantized
from npu_sim.formats.tflite.scope import offset_of
from npu_sim.ir import DType, Tensor, ops, require

_SMALLEST_NORM = 1e-6


def _window(call: Call) -> dict[str, tuple[int, ...]]:
    kernel = (call.option("filterHeight"), call.option("filterWidth"))
    return {"kernel": kernel, "stride": call.stride, "pad": call.padding(call.input().shape[1:-1], kernel)}


def _max_pool(call: Call) -> Tensor:
    return call.activated(pool(call.builder, ops.MaxPool2d(**_window(call), ignore_nan=False), call.input()))


def _average_pool(call: Call) -> Tensor:
    # The file's own codes are averaged, with ties away from their 0.
    data, origin = call.input(), -offset_of(call.source(0))
    operator = ops.AvgPool2d(**_window(call), input_zp=origin, output_zp=origin)
    if is_quantized(data):
        return quantized.average_pool(call.builder, operator, data, call.rule(), call.output)
    return call.activated(pool(call.builder, operator, data))


def _l2_pool(call: Call) -> Tensor:
    squares = call.step(ops.Mul(), call.input(), call.input())
    operator = ops.AvgPool2d(**_window(call), input_zp=0, output_zp=0)
    return call.activated(call.step(ops.Sqrt(), pool(call.builder, operator, squares)))


def _reduction(call: Call, along: Callable[[Call, list[int]], Tensor]) -> Tensor:
    data = call.input()
    axes = sorted({axis_of(data, axis) for axis in call.integers(1)})
    result = along(call, axes)
    if call.option("keepDims"):
        return result
    return reshape(
        call.builder, result, [extent for axis, extent in enumerate(data.shape) if axis not in axes]
    )


def _mean(call: Call, axes: list[int]) -> Tensor:
    data = call.input()
    if is_quantized(data):
        return quantized.mean(call.builder, data, axes, call.rule(), call.output)
    if data.dtype.is_float:
        return floats.mean(call.builder, data, axes)
    total = reduce(call.builder, ops.ReduceSum(0), data, axes)
    return call.step(ops.IntDiv(), total, data.type.size // total.type.size)


def _sum(call: Call, axes: list[int]) -> Tensor:
    if is_quantized(call.input()):
        return quantized.total(call.builder, call.input(), axes, call.rule(), call.output)
    return reduce(call.builder, ops.ReduceSum(0), call.input(), axes)


def _product(call: Call, axes: list[int]) -> Tensor:
    data = call.input()
    if data.data is not None and not is_quantized(data):  # Such as the element count of a shape.
        return call.builder.constant(data.data.prod(tuple(axes), keepdims=True), data.dtype)
    return reduce(call.builder, ops.ReduceProduct(0), data, axes)


def _plain(reduction: ops.Reduction) -> Lowering:
    return partial(_reduction, along=lambda call, axes: reduce(call.builder, reduction, call.input(), axes))


def _arg_max(call: Call, of_least: bool = False) -> Tensor:
    data = call.input()
    if of_least:
        data = call.step(ops.Negate() if data.dtype.is_float else ops.BitwiseNot(), data)
    indices = apply(call.builder, ops.ArgMax(axis_of(data, call.integers(1, 1)[0])), data)
    return cast(call.builder, indices, DType.INT64) if call.target.dtype is DType.INT64 else indices


def _l2_normalization(call: Call) -> Tensor:
    require(call.activation == "NONE", f"no runtime has the fused activation {call.activation} here")
    data = call.input()
    if is_quantized(data):
        return quantized.l2_normalize(call.builder, data)
    energy = reduce(call.builder, ops.ReduceSum(0), call.step(ops.Mul(), data, data), [-1])
    inverse = call.step(ops.Rsqrt(), call.step(ops.Maximum(), energy, _SMALLEST_NORM**2))
    return call.step(ops.Mul(), data, inverse)


LOWERINGS: dict[str, Lowering] = {
    "MAX_POOL_2D": _max_pool,
    "AVERAGE_POOL_2D": _average_pool,
    "L2_POOL_2D": _l2_pool,
    "MEAN": partial(_reduction, along=_mean),
    "SUM": partial(_reduction, along=_sum),
    "REDUCE_PROD": partial(_reduction, along=_product),
    "REDUCE_MAX": _plain(ops.ReduceMax(0)),
    "REDUCE_MIN": _plain(ops.ReduceMin(0)),
    "REDUCE_ALL": _plain(ops.ReduceAll(0)),
    "REDUCE_ANY": _plain(ops.ReduceAny(0)),
    "ARG_MAX": _arg_max,
    "ARG_MIN": partial(_arg_max, of_least=True),
    "L2_NORMALIZATION": _l2_normalization,
}
