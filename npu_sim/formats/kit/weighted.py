"""Recipes for convolutions and matrix products, in floats or integers. Activations are channels-last.

Zero points come from each operand's `quantization`. A recipe calls `finish` on its accumulators before
it reshapes them, so that the rescale and clamp stay next to the operator and can be fused with it.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit.emit import cast, reshape, same_rank
from npu_sim.formats.kit.geometry import fit_windows
from npu_sim.formats.kit.movement import broadcast_to, concat, crop_axis, transpose
from npu_sim.ir import DType, GraphBuilder, Tensor, ops, require
from npu_sim.ir.ops import rules

Finish = Callable[[Tensor, slice], Tensor]
"""Takes accumulators and the output channels that they stand for."""


def unfinished(accumulators: Tensor, channels: slice) -> Tensor:
    return accumulators


def zero_point(tensor: Tensor) -> int:
    return tensor.quantization.zero_point if tensor.quantization and tensor.dtype.is_integer else 0


def accumulator_type(data: Tensor) -> DType:
    return {DType.INT8: DType.INT32, DType.INT16: DType.INT48}.get(data.dtype, data.dtype)


def convolution(
    builder: GraphBuilder,
    data: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    pad: Sequence[int] = (0, 0, 0, 0),
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    finish: Finish = unfinished,
) -> Tensor:
    """2-D or 3-D. Weights are [output channel, *kernel, input channels of one group].

    Input that no window reaches is dropped. Groups of one input channel become a depthwise convolution.
    """
    rules.require_rank(data.type, len(stride) + 2)
    rules.require_rank(weights.type, data.type.rank, "weights")
    depth, (made, *kernel, taken) = data.shape[-1], weights.shape
    require(
        taken and depth and depth % taken == 0, f"the input has {depth} channels, the weights take {taken}"
    )
    groups = depth // taken
    require(made % groups == 0, f"{made} output channels do not make {groups} groups")
    if groups > 1 and taken == 1 and len(kernel) == 2:
        planes = reshape(builder, transpose(builder, weights, (1, 2, 3, 0)), (*kernel, depth, -1))
        return depthwise(
            builder, data, planes, bias, pad=pad, stride=stride, dilation=dilation, finish=finish
        )
    limits.check_unrolling(f"{groups:,} groups", 2 * groups)
    data, pad = fit_windows(builder, data, kernel, stride, dilation, pad)
    operator = (ops.Conv3d if len(kernel) == 3 else ops.Conv2d)(
        pad=pad,
        stride=tuple(stride),
        dilation=tuple(dilation),
        input_zp=zero_point(data),
        weight_zp=zero_point(weights),
    )
    bias, size, parts = _bias(builder, bias, data, made), made // groups, []
    for group in range(groups):
        inputs = crop_axis(builder, data, -1, group * taken, taken)
        own = (crop_axis(builder, operand, 0, group * size, size) for operand in (weights, bias))
        parts.append(finish(builder.add(operator, inputs, *own), slice(group * size, (group + 1) * size)))
    return concat(builder, parts, -1)


def depthwise(
    builder: GraphBuilder,
    data: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    pad: Sequence[int] = (0, 0, 0, 0),
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    finish: Finish = unfinished,
) -> Tensor:
    """Weights are [height, width, input channel, multiplier]."""
    rules.require_rank(weights.type, 4, "weights")
    data, pad = fit_windows(builder, data, weights.shape[:2], stride, dilation, pad)
    operator = ops.DepthwiseConv2d(
        pad=pad,
        stride=tuple(stride),
        dilation=tuple(dilation),
        input_zp=zero_point(data),
        weight_zp=zero_point(weights),
    )
    bias = _bias(builder, bias, data, math.prod(weights.shape[2:]))
    return finish(builder.add(operator, data, weights, bias), slice(None))


def transposed_convolution(
    builder: GraphBuilder,
    data: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    out_pad: Sequence[int] = (0, 0, 0, 0),
    stride: Sequence[int] = (1, 1),
    finish: Finish = unfinished,
) -> Tensor:
    """Weights are [output channel, height, width, input channel]. Negative `out_pad` crops."""
    rules.require_rank(weights.type, 4, "weights")
    operator = ops.TransposeConv2d(
        out_pad=tuple(out_pad), stride=tuple(stride), input_zp=zero_point(data), weight_zp=zero_point(weights)
    )
    bias = _bias(builder, bias, data, weights.shape[0])
    return finish(builder.add(operator, data, weights, bias), slice(None))


def fully_connected(
    builder: GraphBuilder, data: Tensor, weights: Tensor, bias: Tensor | None, finish: Finish = unfinished
) -> Tensor:
    """Weights are [output, input]. The result is [1, rows, 1, output], for the caller to reshape."""
    rules.require_rank(weights.type, 2, "weights")
    made, taken = weights.shape
    require(taken and data.type.size % taken == 0, f"{list(data.shape)} does not make rows of {taken}")
    rows = reshape(builder, data, (1, -1, 1, taken))
    return convolution(builder, rows, reshape(builder, weights, (made, 1, 1, taken)), bias, finish=finish)


def batch_matmul(builder: GraphBuilder, left: Tensor, right: Tensor, finish: Finish = unfinished) -> Tensor:
    """As `numpy.matmul` on operands of rank 2 or more. One constant matrix on the right becomes weights."""
    shapes = f"{list(left.shape)} by {list(right.shape)}"
    has_matrices = min(left.type.rank, right.type.rank) >= 2
    require(has_matrices and left.shape[-1] == right.shape[-2], f"cannot multiply {shapes}")
    left, right = same_rank(builder, left, right)
    batch = tuple(map(max, left.shape[:-2], right.shape[:-2]))
    shape = (*batch, left.shape[-2], right.shape[-1])
    can_be_weights = right.dtype is not DType.INT16 and math.prod(right.shape[:-2]) == 1
    if right.is_constant and can_be_weights:
        weights = transpose(builder, reshape(builder, right, right.shape[-2:]), (1, 0))
        return reshape(builder, fully_connected(builder, left, weights, None, finish), shape)
    if left.dtype is DType.INT16 and right.dtype is DType.INT8:
        require(zero_point(right) == 0, "int8 weights for an int16 input must have a zero point of 0")
        right = cast(builder, right, DType.INT16)
    stacks = [
        reshape(builder, broadcast_to(builder, side, (*batch, *side.shape[-2:])), (-1, *side.shape[-2:]))
        for side in (left, right)
    ]
    product = builder.add(ops.MatMul(a_zp=zero_point(left), b_zp=zero_point(right)), *stacks)
    return reshape(builder, finish(product, slice(None)), shape)


def _bias(builder: GraphBuilder, bias: Tensor | None, data: Tensor, channels: int) -> Tensor:
    dtype = accumulator_type(data)
    if bias is None:
        return builder.constant(np.zeros(channels), dtype)
    require(bias.type.size in (1, channels), f"the bias must have {channels} values, not {bias.type.size}")
    return broadcast_to(builder, cast(builder, reshape(builder, bias, (-1,)), dtype), (channels,))
