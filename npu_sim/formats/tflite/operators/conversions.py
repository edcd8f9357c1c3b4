"""Changes of element type and of scale."""

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind
from npu_sim.formats.kit.emit import cast, reshape
from npu_sim.formats.kit.rescaling import dequantize, quantize, requantize
from npu_sim.formats.tflite.call import Call, Lowering
from npu_sim.formats.tflite.scope import offset_of
from npu_sim.ir import DType, Tensor, ops, require


def real_values(call: Call, position: int = 0) -> Tensor:
    """An input as float32. Only a constant may have a scale for each channel."""
    tensor, source = call.input(position), call.source(position)
    if tensor.dtype.is_float:
        return cast(call.builder, tensor, DType.FP32)
    if len(source.scales) <= 1:
        return dequantize(call.builder, tensor)
    axis, count = source.quantized_axis, len(source.scales)
    fits = tensor.shape[axis : axis + 1] == (count,) == (len(source.zero_points),) and axis >= 0
    require(fits, f"{count} scales do not fit axis {axis} of {list(tensor.shape)}")
    shape = (count,) + (1,) * (tensor.type.rank - 1 - axis)
    codes = call.constant(position) - np.reshape(source.zero_points, shape) + offset_of(source)
    return call.builder.constant(codes * np.reshape(source.scales, shape), DType.FP32)


def _quantize(call: Call) -> Tensor:
    data = call.input()
    if data.dtype.is_float:
        return quantize(call.builder, data, call.output, call.scope.arithmetic.quantize_ties)
    types = (call.source(0).dtype, call.target.dtype)
    if any(dtype.bits > 8 for dtype in types):
        return requantize(call.builder, data, call.rule(Kind.OTHER), call.output)
    rule = call.rule() if types[0] is types[1] else call.undelegated_rule()
    values = data if rule.lanes == 1 else reshape(call.builder, data, (-1,))  # Vectors run across all axes.
    return reshape(call.builder, requantize(call.builder, values, rule, call.output), data.shape)


def _cast(call: Call) -> Tensor:
    data, dtype = call.scope.file_typed(call.source(0)), call.target.dtype
    if data.dtype.is_float and dtype.is_integer:  # C truncates, where CAST would round.
        is_positive = call.step(ops.GreaterEqual(), data, 0)
        data = call.step(ops.Select(), is_positive, call.step(ops.Floor(), data), call.step(ops.Ceil(), data))
    return cast(call.builder, data, dtype)


LOWERINGS: dict[str, Lowering] = {"QUANTIZE": _quantize, "DEQUANTIZE": real_values, "CAST": _cast}
