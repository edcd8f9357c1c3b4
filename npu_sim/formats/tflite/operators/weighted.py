"""Convolutions and matrix products."""

from npu_sim.formats.kit import weighted
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.movement import transpose_or_reshape
from npu_sim.formats.kit.rescaling import finish_with, saturate
from npu_sim.formats.tflite.container import enum_name
from npu_sim.formats.tflite.context import OperatorContext, lowers
from npu_sim.formats.tflite.operators.conversions import real_values
from npu_sim.ir import DType, require
from npu_sim.ir.ops import rules


@lowers("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(context: OperatorContext, data: Expr) -> Expr:
    weights = weights_for(context, data, 1)
    dilation = context.option("dilationHFactor", 1), context.option("dilationWFactor", 1)
    pad = context.padding(data.shape[1:-1], weights.shape[1:-1], dilation)
    if context.operator.kind == "CONV_2D":
        recipe, finish = (
            weighted.convolution,
            _finish(context, data, weights.shape[0], _sums_in_int32(context)),
        )
    else:
        recipe, finish = weighted.depthwise, _finish(context, data, weights.shape[-1])
        weights = weights.reshape(*weights.shape[1:3], data.shape[-1], -1)
    bias = context.optional(2)
    return recipe(data, weights, bias, pad=pad, stride=context.stride, dilation=dilation, finish=finish)


@lowers("TRANSPOSE_CONV")
def _transposed(context: OperatorContext) -> Expr:
    """The declared output shape counts, as in tflite-micro, whatever the shape input holds."""
    data = context.input(2)
    weights = weights_for(context, data, 1)
    shape = (
        context.integers(0, 4) if context.scope.resized or not context.target.shape else context.target.shape
    )
    rules.require_rank(data.type, 4)
    pad, out_pad = context.padding(shape[1:-1], weights.shape[1:-1]), []
    for axis, step in enumerate(context.stride, 1):
        before = pad[2 * axis - 2]
        out_pad += [-before, shape[axis] + before - (data.shape[axis] - 1) * step - weights.shape[axis]]
    finish = _finish(context, data, weights.shape[0])
    return weighted.transposed_convolution(
        data, weights, context.optional(3), out_pad=out_pad, stride=context.stride, finish=finish
    )


@lowers("FULLY_CONNECTED")
def _fully_connected(context: OperatorContext, data: Expr) -> Expr:
    weights = weights_for(context, data, 1)
    rules.require_rank(weights.type, 2, "weights")
    require(not context.option("weightsFormat"), "shuffled weights are not supported")
    require(not context.option("quantSpec"), "weights with a quant_spec are not supported")
    finish = _finish(context, data, weights.shape[0], _sums_in_int32(context))
    rows = weighted.fully_connected(data, weights, context.optional(2), finish)
    leading = data.shape[:-1] if context.option("keepNumDims") else (-1,)
    return rows.reshape(*leading, weights.shape[0])


@lowers("BATCH_MATMUL")
def _batch_matmul(context: OperatorContext, data: Expr) -> Expr:
    sides = [data, weights_for(context, data, 1)]
    for position, option in enumerate(("adjX", "adjY")):
        rank = sides[position].rank
        require(rank >= 2, f"input {position} must have rank 2 or more, not {rank}")
        if context.option(option):
            sides[position] = transpose_or_reshape(sides[position], (*range(rank - 2), -1, -2))
    left, right = sides
    return weighted.batch_matmul(left, right, _finish(context, data, right.shape[-1]))


def weights_for(context: OperatorContext, data: Expr, position: int) -> Expr:
    """Float activations take quantised weights at their real values."""
    weights = context.input(position)
    require(weights.size, f"input {position} has no elements")
    if data.dtype.is_float:
        return real_values(context, position)
    is_int8_convolution = "CONV" in context.operator.kind and context.source(position).dtype is DType.INT8
    if is_int8_convolution and weights.data is not None:
        return context.new_constant(weights.data, DType.INT8)  # These kernels ignore a zero point.
    is_narrow = weights.dtype is DType.INT4 and data.dtype is DType.INT16
    return weights.cast(DType.INT8) if is_narrow else weights


def _sums_in_int32(context: OperatorContext) -> bool:
    """With int16 activations, the type of the bias chooses the kernel's accumulator."""
    if context.input().dtype is not DType.INT16:
        return False
    if context.has(2):
        return context.source(2).dtype is DType.INT32
    return enum_name("TensorType", context.option("quantizedBiasType")) == "INT32"


def _finish(
    context: OperatorContext, data: Expr, channels: int, sums_in_int32: bool = False
) -> weighted.Finish:
    if data.dtype.is_float:
        return lambda sums, _: context.activated(sums)
    scales = context.source(1).scales
    require(len(scales) in (1, channels), f"the weights must have 1 or {channels} scales, not {len(scales)}")
    rule = context.undelegated_rule() if sums_in_int32 else context.rule()
    finish = finish_with(rule, data.scale, scales, context.output)
    if not sums_in_int32:
        return finish
    return lambda sums, part: finish(saturate(sums, DType.INT32), part)
