"""Changes of element type and of scale."""

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind
from npu_sim.formats.kit.expression import Expr, select
from npu_sim.formats.kit.rescaling import dequantize, quantize, requantize
from npu_sim.formats.tflite.context import OperatorContext, lowers
from npu_sim.formats.tflite.scope import offset_of
from npu_sim.ir import DType, ops, require


@lowers("DEQUANTIZE")
def real_values(context: OperatorContext, position: int = 0) -> Expr:
    """An input as float32. Only a constant may have a scale for each channel."""
    tensor, source = context.input(position), context.source(position)
    if tensor.dtype.is_float:
        return tensor.cast(DType.FP32)
    if len(source.scales) <= 1:
        return dequantize(tensor)
    axis, count = source.quantized_axis, len(source.scales)
    fits = tensor.shape[axis : axis + 1] == (count,) == (len(source.zero_points),) and axis >= 0
    require(fits, f"{count} scales do not fit axis {axis} of {list(tensor.shape)}")
    shape = (count,) + (1,) * (tensor.rank - 1 - axis)
    codes = context.constant(position) - np.reshape(source.zero_points, shape) + offset_of(source)
    return context.new_constant(codes * np.reshape(source.scales, shape), DType.FP32)


@lowers("QUANTIZE")
def _quantize(context: OperatorContext, data: Expr) -> Expr:
    if data.dtype.is_float:
        return quantize(data, context.output, context.scope.arithmetic.quantize_ties)
    types = (context.source(0).dtype, context.target.dtype)
    if any(dtype.bits > 8 for dtype in types):
        return requantize(data, context.rule(Kind.OTHER), context.output)
    rule = context.rule() if types[0] is types[1] else context.undelegated_rule()
    values = data if rule.lanes == 1 else data.reshape(-1)  # Vectors run across all axes.
    return requantize(values, rule, context.output).reshape(*data.shape)


@lowers("CAST")
def _cast(context: OperatorContext) -> Expr:
    data, dtype = context.file_typed(0), context.target.dtype
    if data.dtype.is_float and dtype.is_integer:  # C truncates, where CAST would round.
        data = select(data >= 0, data.map(ops.Floor()), data.map(ops.Ceil()))
    return data.cast(dtype)
