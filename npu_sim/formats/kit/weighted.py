"""Recipes for convolutions and matrix products, in floats or integers. Activations are channels-last.

Zero points come from each operand's `quantization`. A recipe calls `finish` on its accumulators before
it reshapes them, so that the rescale and clamp stay next to the operator and can be fused with it.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit.expression import Expr, concatenate, same_rank
from npu_sim.formats.kit.geometry import fit_windows
from npu_sim.formats.kit.movement import broadcast_to, transpose_or_reshape
from npu_sim.formats.kit.quantized_type import accumulator_type
from npu_sim.ir import DType, ops, require
from npu_sim.ir.ops import rules

Finish = Callable[[Expr, slice], Expr]
"""An output stage. It takes accumulators and the output channels that they hold."""


def unfinished(accumulators: Expr, channels: slice) -> Expr:
    return accumulators


def convolution(
    data: Expr,
    weights: Expr,
    bias: Expr | None,
    *,
    pad: Sequence[int] = (0, 0, 0, 0),
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    finish: Finish = unfinished,
) -> Expr:
    """2-D or 3-D. Weights are [output channel, *kernel, input channels of one group].

    Input that no window reaches is dropped. Groups of one input channel become a depthwise convolution.
    """
    rules.require_rank(data.type, len(stride) + 2)
    rules.require_rank(weights.type, data.rank, "weights")
    depth, (made, *kernel, taken) = data.shape[-1], weights.shape
    require(
        taken and depth and depth % taken == 0, f"the input has {depth} channels, the weights take {taken}"
    )
    groups = depth // taken
    require(made % groups == 0, f"{made} output channels do not make {groups} groups")
    if groups > 1 and taken == 1 and len(kernel) == 2:
        planes = transpose_or_reshape(weights, (1, 2, 3, 0)).reshape(*kernel, depth, -1)
        return depthwise(data, planes, bias, pad=pad, stride=stride, dilation=dilation, finish=finish)
    limits.check_unrolling(f"{groups:,} groups", 2 * groups)
    data, pad = fit_windows(data, kernel, stride, dilation, pad)
    operator = (ops.Conv3d if len(kernel) == 3 else ops.Conv2d)(
        pad=pad,
        stride=tuple(stride),
        dilation=tuple(dilation),
        input_zp=data.zero_point,
        weight_zp=weights.zero_point,
    )
    bias, size, parts = _bias(bias, data, made), made // groups, []
    for group in range(groups):
        inputs = data.narrow(-1, group * taken, taken)
        own = (operand.narrow(0, group * size, size) for operand in (weights, bias))
        parts.append(finish(inputs.emit(operator, *own), slice(group * size, (group + 1) * size)))
    return concatenate(parts, -1)


def depthwise(
    data: Expr,
    weights: Expr,
    bias: Expr | None,
    *,
    pad: Sequence[int] = (0, 0, 0, 0),
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    finish: Finish = unfinished,
) -> Expr:
    """Weights are [height, width, input channel, multiplier]."""
    rules.require_rank(weights.type, 4, "weights")
    data, pad = fit_windows(data, weights.shape[:2], stride, dilation, pad)
    operator = ops.DepthwiseConv2d(
        pad=pad,
        stride=tuple(stride),
        dilation=tuple(dilation),
        input_zp=data.zero_point,
        weight_zp=weights.zero_point,
    )
    bias = _bias(bias, data, math.prod(weights.shape[2:]))
    return finish(data.emit(operator, weights, bias), slice(None))


def transposed_convolution(
    data: Expr,
    weights: Expr,
    bias: Expr | None,
    *,
    out_pad: Sequence[int] = (0, 0, 0, 0),
    stride: Sequence[int] = (1, 1),
    finish: Finish = unfinished,
) -> Expr:
    """Weights are [output channel, height, width, input channel]. Negative `out_pad` crops."""
    rules.require_rank(weights.type, 4, "weights")
    operator = ops.TransposeConv2d(
        out_pad=tuple(out_pad), stride=tuple(stride), input_zp=data.zero_point, weight_zp=weights.zero_point
    )
    bias = _bias(bias, data, weights.shape[0])
    return finish(data.emit(operator, weights, bias), slice(None))


def fully_connected(data: Expr, weights: Expr, bias: Expr | None, finish: Finish = unfinished) -> Expr:
    """Weights are [output, input]. The result is [1, rows, 1, output], for the caller to reshape."""
    rules.require_rank(weights.type, 2, "weights")
    made, taken = weights.shape
    require(taken and data.size % taken == 0, f"{list(data.shape)} does not make rows of {taken}")
    rows = data.reshape(1, -1, 1, taken)
    return convolution(rows, weights.reshape(made, 1, 1, taken), bias, finish=finish)


def batch_matmul(left: Expr, right: Expr, finish: Finish = unfinished) -> Expr:
    """As `numpy.matmul` on operands of rank 2 or more. One constant matrix on the right becomes weights."""
    shapes = f"{list(left.shape)} by {list(right.shape)}"
    has_matrices = min(left.rank, right.rank) >= 2
    require(has_matrices and left.shape[-1] == right.shape[-2], f"cannot multiply {shapes}")
    left, right = same_rank(left, right)
    batch = tuple(map(max, left.shape[:-2], right.shape[:-2]))
    shape = (*batch, left.shape[-2], right.shape[-1])
    can_be_weights = right.dtype is not DType.INT16 and math.prod(right.shape[:-2]) == 1
    if right.data is not None and can_be_weights:
        weights = transpose_or_reshape(right.reshape(*right.shape[-2:]), (1, 0))
        return fully_connected(left, weights, None, finish).reshape(*shape)
    if left.dtype is DType.INT16 and right.dtype is DType.INT8:
        require(right.zero_point == 0, "int8 weights for an int16 input must have a zero point of 0")
        right = right.cast(DType.INT16)
    left, right = [
        broadcast_to(side, (*batch, *side.shape[-2:])).reshape(-1, *side.shape[-2:]) for side in (left, right)
    ]
    product = left.emit(ops.MatMul(a_zp=left.zero_point, b_zp=right.zero_point), right)
    return finish(product, slice(None)).reshape(*shape)


def matmul(a: Expr, b: Expr, finish: Finish = unfinished) -> Expr:
    """As `batch_matmul`, but an operand may be a vector."""
    left, right = a.reshape(1, -1) if a.rank == 1 else a, b.reshape(-1, 1) if b.rank == 1 else b
    product = batch_matmul(left, right, finish)
    columns = b.shape[-1:] if b.rank > 1 else ()
    return product.reshape(*product.shape[:-2], *a.shape[-2:-1], *columns)


def _bias(bias: Expr | None, data: Expr, channels: int) -> Expr:
    dtype = accumulator_type(data.dtype)
    if bias is None:
        return data.constant(np.zeros(channels), dtype)
    require(bias.size in (1, channels), f"the bias must have {channels} values, not {bias.size}")
    return broadcast_to(bias.reshape(-1).cast(dtype), (channels,))
