"""Convolutions and matrix products."""

from npu_sim.formats.kit import weighted
from npu_sim.formats.kit.emit import cast, reshape
from npu_sim.formats.kit.movement import transpose
from npu_sim.formats.kit.rescaling import finish_with, saturate, scale_of
from npu_sim.formats.tflite.call import Call, Lowering
from npu_sim.formats.tflite.container import enum_name
from npu_sim.formats.tflite.operators.conversions import real_values
from npu_sim.ir import DType, Tensor, require
from npu_sim.ir.ops import rules


def _convolution(call: Call) -> Tensor:
    data = call.input()
    weights, dilation = weights_for(call, data, 1), _dilation(call)
    return weighted.convolution(
        call.builder,
        data,
        weights,
        call.optional(2),
        pad=call.padding(data.shape[1:-1], weights.shape[1:-1], dilation),
        stride=call.stride,
        dilation=dilation,
        finish=_finish(call, data, weights.shape[0], _sums_in_int32(call)),
    )


def _depthwise(call: Call) -> Tensor:
    data = call.input()
    weights, dilation = weights_for(call, data, 1), _dilation(call)
    pad = call.padding(data.shape[1:-1], weights.shape[1:-1], dilation)
    return weighted.depthwise(
        call.builder,
        data,
        reshape(call.builder, weights, (*weights.shape[1:3], data.shape[-1], -1)),
        call.optional(2),
        pad=pad,
        stride=call.stride,
        dilation=dilation,
        finish=_finish(call, data, weights.shape[-1]),
    )


def _transposed(call: Call) -> Tensor:
    """The declared output shape counts, as in tflite-micro, whatever the shape input holds."""
    data = call.input(2)
    weights = weights_for(call, data, 1)
    shape = call.integers(0, 4) if call.scope.resized or not call.target.shape else call.target.shape
    rules.require_rank(data.type, 4)
    pad, out_pad = call.padding(shape[1:-1], weights.shape[1:-1]), []
    for axis, step in enumerate(call.stride, 1):
        before = pad[2 * axis - 2]
        out_pad += [-before, shape[axis] + before - (data.shape[axis] - 1) * step - weights.shape[axis]]
    finish = _finish(call, data, weights.shape[0])
    return weighted.transposed_convolution(
        call.builder, data, weights, call.optional(3), out_pad=out_pad, stride=call.stride, finish=finish
    )


def _fully_connected(call: Call) -> Tensor:
    data = call.input()
    weights = weights_for(call, data, 1)
    rules.require_rank(weights.type, 2, "weights")
    require(not call.option("weightsFormat"), "shuffled weights are not supported")
    require(not call.option("quantSpec"), "weights with a quant_spec are not supported")
    finish = _finish(call, data, weights.shape[0], _sums_in_int32(call))
    rows = weighted.fully_connected(call.builder, data, weights, call.optional(2), finish)
    leading = data.shape[:-1] if call.option("keepNumDims") else (-1,)
    return reshape(call.builder, rows, (*leading, weights.shape[0]))


def _batch_matmul(call: Call) -> Tensor:
    sides = [call.input(), weights_for(call, call.input(), 1)]
    for position, option in enumerate(("adjX", "adjY")):
        rank = sides[position].type.rank
        require(rank >= 2, f"input {position} must have rank 2 or more, not {rank}")
        if call.option(option):
            sides[position] = transpose(call.builder, sides[position], (*range(rank - 2), -1, -2))
    left, right = sides
    return weighted.batch_matmul(call.builder, left, right, _finish(call, call.input(), right.shape[-1]))


def weights_for(call: Call, data: Tensor, position: int) -> Tensor:
    """Float activations take quantised weights at their real values."""
    weights = call.input(position)
    require(weights.type.size, f"input {position} has no elements")
    if data.dtype.is_float:
        return real_values(call, position)
    if (
        "CONV" in call.operator.kind
        and call.source(position).dtype is DType.INT8
        and weights.data is not None
    ):
        return call.builder.constant(weights.data, DType.INT8)  # These kernels ignore a zero point.
    is_narrow = weights.dtype is DType.INT4 and data.dtype is DType.INT16
    return cast(call.builder, weights, DType.INT8) if is_narrow else weights


def _dilation(call: Call) -> tuple[int, int]:
    return call.option("dilationHFactor", 1), call.option("dilationWFactor", 1)


def _sums_in_int32(call: Call) -> bool:
    """With int16 activations, the type of the bias chooses the kernel's accumulator."""
    if call.input().dtype is not DType.INT16:
        return False
    if call.has(2):
        return call.source(2).dtype is DType.INT32
    return enum_name("TensorType", call.option("quantizedBiasType")) == "INT32"


def _finish(call: Call, data: Tensor, channels: int, sums_in_int32: bool = False) -> weighted.Finish:
    if data.dtype.is_float:
        return lambda sums, _: call.activated(sums)
    scales = call.source(1).scales
    require(len(scales) in (1, channels), f"the weights must have 1 or {channels} scales, not {len(scales)}")
    rule = call.undelegated_rule() if sums_in_int32 else call.rule()
    finish = finish_with(call.builder, rule, scale_of(data), scales, call.output)
    if not sums_in_int32:
        return finish
    return lambda sums, part: finish(saturate(call.builder, sums, DType.INT32), part)


LOWERINGS: dict[str, Lowering] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
}
