"""Quantise and dequantise, which hold the only scales in a file."""

import numpy as np

from npu_sim.formats.executorch.context import KernelContext, lowers
from npu_sim.formats.kit import movement
from npu_sim.formats.kit.expression import Expr
from npu_sim.ir import DType, Quantization, ops, require


@lowers(
    "quantized_decomposed::quantize_per_tensor.out",
    "quantized_decomposed::quantize_per_tensor.Tensor_out",
    "cortex_m::quantize_per_tensor.out",
)
def _quantize(
    context: KernelContext,
    x: Expr,
    scale: Expr | float,
    zero_point: Expr | int,
    low: int,
    high: int,
    dtype: int,
) -> Expr:
    """The runtime multiplies by the float32 reciprocal. A quotient would round some values the other way."""
    encoding, wanted = _encoding(scale, zero_point), context.output.dtype
    _require_limits(low, high, wanted)
    steps = x.cast(DType.FP32) * float(np.float32(1) / np.float32(encoding.scale))
    rounding = ops.Quantize(dtype=wanted, scale=1.0, zero_point=encoding.zero_point)
    if wanted.is_unsigned and (low, high) != wanted.range:
        steps = steps.clamp(low - encoding.zero_point, high - encoding.zero_point)
    codes = steps.apply(rounding, quantization=encoding)
    return codes if wanted.is_unsigned else codes.clamp(low, high).annotate(encoding)


@lowers(
    "quantized_decomposed::dequantize_per_tensor.out",
    "quantized_decomposed::dequantize_per_tensor.Tensor_out",
    "cortex_m::dequantize_per_tensor.out",
)
def _dequantize(
    context: KernelContext,
    x: Expr,
    scale: Expr | float,
    zero_point: Expr | int,
    low: int,
    high: int,
    dtype: int,
    out_dtype: int | None = None,
) -> Expr:
    encoding = _encoding(scale, zero_point)
    x.annotate(x.quantization or encoding)
    if x.dtype.bits > 16:  # The runtime rounds such a difference to float32 before it multiplies.
        return (x - encoding.zero_point).cast(DType.FP32) * encoding.scale
    return x.apply(ops.Dequantize(scale=encoding.scale, zero_point=encoding.zero_point))


@lowers("quantized_decomposed::quantize_per_channel.out")
def _quantize_per_channel(
    context: KernelContext,
    x: Expr,
    scales: Expr,
    zero_points: Expr,
    axis: int,
    low: int,
    high: int,
    dtype: int,
) -> Expr:
    _require_limits(low, high, context.output.dtype)
    reciprocals = _along(scales, x, axis).cast(DType.FP32).map(ops.Reciprocal())
    offsets = _along(zero_points, x, axis).cast(DType.FP32)
    steps = (x.cast(DType.FP32) * reciprocals).maximum(low - offsets).minimum(high - offsets)
    return steps.cast(DType.INT32) + offsets.cast(DType.INT32)


@lowers("quantized_decomposed::dequantize_per_channel.out")
def _dequantize_per_channel(
    context: KernelContext,
    x: Expr,
    scales: Expr,
    zero_points: Expr | None,
    axis: int,
    low: int,
    high: int,
    dtype: int,
    out_dtype: int | None = None,
) -> Expr:
    codes = x.cast(DType.INT32)
    if zero_points:
        codes = codes - _along(zero_points, x, axis).cast(DType.INT32)
    return codes.cast(DType.FP32) * _along(scales, x, axis).cast(DType.FP32)


@lowers("quantized_decomposed::embedding_byte.out", "quantized_decomposed::embedding_byte.dtype_out")
def _embedding(
    context: KernelContext,
    table: Expr,
    scales: Expr,
    zero_points: Expr | None,
    low: int,
    high: int,
    indices: Expr,
    dtype: int | None = None,
) -> Expr:
    """Each row has one scale, or one for each of several equal groups of columns."""
    groups = scales.size // table.shape[0]

    def rows(values: Expr) -> Expr:
        return movement.gather(values.reshape(table.shape[0], groups, -1), indices, 0).cast(DType.FP32)

    centred = rows(table) - rows(zero_points) if zero_points else rows(table)
    return (centred * rows(scales)).reshape(*indices.shape, table.shape[1])


def _encoding(scale: Expr | float, zero_point: Expr | int) -> Quantization:
    step = scale.known("the scale").item() if isinstance(scale, Expr) else scale
    zero = zero_point.known("the zero point").item() if isinstance(zero_point, Expr) else zero_point
    limits = np.finfo(np.float32)
    require(
        float(limits.tiny) <= step <= float(limits.max), f"the scale must be positive and finite, not {step}"
    )
    return Quantization(float(np.float32(step)), int(zero))


def _require_limits(low: int, high: int, dtype: DType) -> None:
    fits = dtype.is_integer and dtype.range[0] <= low <= high <= dtype.range[1]
    require(fits, f"the limits {low} and {high} are no range of {dtype}")


def _along(values: Expr, x: Expr, axis: int) -> Expr:
    return values.reshape(x.shape[x.axis(axis)], *[1] * (x.rank - 1 - x.axis(axis)))
