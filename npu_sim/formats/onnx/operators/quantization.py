"""QuantizeLinear and DequantizeLinear, in terms of the kit's Q/DQ folding."""

import numpy as np

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq.views import TensorEncoding, with_quantization
from npu_sim.formats.kit.registry import refuse
from npu_sim.formats.kit.rescaling import unsigned_offset
from npu_sim.formats.onnx.context import NodeContext, held_type, lowers
from npu_sim.formats.onnx.file import widened_type
from npu_sim.formats.onnx.narrow_types import CODE_RANGES
from npu_sim.ir import DType, ops, require

_CODE_TYPES = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)


def constant_encoding(
    scale: Expr | None, zero_point: Expr | None = None, output_dtype: int = 0, default: DType = DType.UINT8
) -> TensorEncoding | None:
    """None if the parameters vary from run to run, or along an axis."""
    require(scale, "the scale is missing")
    assert scale
    dtype = _code_type(zero_point, output_dtype, default)
    zero_points = zero_point.data if zero_point else np.zeros(1)
    if (
        scale.data is None
        or zero_points is None
        or scale.data.min() < scale.data.max()
        or np.ptp(zero_points)
    ):
        return None
    step = float(scale.data.flat[0])
    require(0 < step < np.inf, f"the scale must be positive and finite, not {step}")
    return TensorEncoding(dtype, step, int(zero_points.flat[0]))


@lowers("QuantizeLinear")
def quantize(
    context: NodeContext,
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Expr:
    x, dtype = x if x.dtype.is_float else x.cast(DType.FP32), _code_type(zero_point, output_dtype)
    require(dtype in _CODE_TYPES, f"cannot quantise to {dtype}")
    # 4-bit codes are held in 8 bits, so they need a saturation of their own.
    limits = CODE_RANGES.get(output_dtype)
    if encoding := constant_encoding(scale, zero_point, output_dtype):
        codes = context.quantize(x, encoding)
        if limits:
            low, high = (limit - unsigned_offset(dtype) for limit in limits)
            codes = with_quantization(codes.clamp(low, high), encoding.signed.quantization)
        return context.views.in_file_type(codes, dtype)
    steps = (x.cast(DType.FP32) / _along(scale, x, axis, block_size).cast(DType.FP32)).map(ops.Round())
    shifted = steps + _along(zero_point, x, axis, block_size).cast(DType.FP32) if zero_point else steps
    return (shifted.clamp(*limits) if limits else shifted).cast(dtype)


@lowers("DequantizeLinear")
def dequantize(
    context: NodeContext,
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Expr:
    require(x.dtype.is_integer, f"the input must be integers, not {x.dtype}")
    if x.dtype in _CODE_TYPES and (encoding := constant_encoding(scale, zero_point, default=x.dtype)):
        require(encoding.dtype is x.dtype, f"the zero point must be {x.dtype}, not {encoding.dtype}")
        return context.dequantize(x, encoding, scale.dtype)
    scales, zero_points = (_along(part, x, axis, block_size) for part in (scale, zero_point or x.constant(0)))
    return context.dequantize_per_channel(x, scales, zero_points)


@lowers("DynamicQuantizeLinear")
def _dynamic_quantize(context: NodeContext, x: Expr) -> tuple[Expr, Expr, Expr]:
    flat = x.reshape(-1)
    low = flat.reduce(ops.ReduceMin, [0]).reshape().clamp(high=0)
    high = flat.reduce(ops.ReduceMax, [0]).reshape().clamp(low=0)
    scale = ((high - low) / 255).where(high > low, 1)
    zero_point = (-low / scale).cast(DType.UINT8)
    return quantize(context, x, scale, zero_point), scale, zero_point


def _code_type(zero_point: Expr | None, output_dtype: int, default: DType = DType.UINT8) -> DType:
    if zero_point:
        return zero_point.dtype
    return held_type(widened_type(output_dtype, "the result")) if output_dtype else default


def _along(parameter: Expr, x: Expr, axis: int, block_size: int) -> Expr:
    """A scale or zero point for the tensor, each index of an axis or each block, shaped to broadcast."""
    if parameter.size == 1:
        return parameter.reshape()
    axis = x.axis(axis)
    if not block_size:
        return parameter.reshape(*(extent if index == axis else 1 for index, extent in enumerate(x.shape)))
    if parameter.data is None:
        refuse("the parameters of blocks must be constant")
    return parameter.constant(parameter.data.take(np.arange(x.shape[axis]) // block_size, axis))
