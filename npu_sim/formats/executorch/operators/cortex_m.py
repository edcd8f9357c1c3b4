"""The `cortex_m` operators, with the arithmetic of CMSIS-NN's default build, which rounds twice.

An offset is added to a code, so an input's is minus its zero point. A shift is to the left. Later
releases of ExecuTorch append scratch tensors to the arguments, which do not bear on a result.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import limits
from npu_sim.fixedpoint import functions
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.executorch.context import Argument, KernelContext, lowers
from npu_sim.formats.kit import channels_first, geometry, rescaling, softmax
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.formats.kit.registry import refuse
from npu_sim.ir import DType, Quantization, ops, require
from npu_sim.ir.ops import rules

_ADD_HEADROOM = 20


def _requantize(
    sums: Expr, multiplier: ArrayLike, shift: ArrayLike, offset: int, low: int = -128, high: int = 127
) -> Expr:
    """`arm_nn_requantize`, then the output's offset and limits."""
    operator = ops.Rescale(
        dtype=DType.INT8,
        multiplier=tuple(np.ravel(multiplier).tolist()),
        shift=tuple(31 - left for left in np.ravel(shift).tolist()),
        output_zp=offset,
        rounding=Rounding.DOUBLE,
    )
    return sums.emit(operator).clamp(low, high)


@lowers("cortex_m::quantized_add.out")
def _add(
    context: KernelContext,
    a: Expr,
    a_zero_point: int,
    a_multiplier: int,
    a_shift: int,
    b: Expr,
    b_zero_point: int,
    b_multiplier: int,
    b_shift: int,
    zero_point: int,
    multiplier: int,
    shift: int,
    low: int = -128,
    high: int = 127,
) -> Expr:
    sums = _aligned(a, a_zero_point, a_multiplier, a_shift) + _aligned(b, b_zero_point, b_multiplier, b_shift)
    return _requantize(sums, multiplier, shift, zero_point, low, high)


def _aligned(x: Expr, zero_point: int, multiplier: int, shift: int) -> Expr:
    """The two roundings are two RESCALEs, as in `kit.quantized.aligned`."""
    first = rescaling.multiply(x, multiplier, 31 - _ADD_HEADROOM - max(shift, 0), input_zp=zero_point)
    return first if shift >= 0 else rescaling.multiply(first, functions.ONE, 31 - shift, Rounding.DOUBLE)


@lowers("cortex_m::quantized_mul.out")
def _mul(
    context: KernelContext,
    a: Expr,
    a_zero_point: int,
    b: Expr,
    b_zero_point: int,
    zero_point: int,
    multiplier: int,
    shift: int,
) -> Expr:
    products = rescaling.shifted(a, input_zp=a_zero_point) * rescaling.shifted(b, input_zp=b_zero_point)
    return _requantize(products, multiplier, shift, zero_point)


@lowers("cortex_m::quantized_div.out")
def _div(
    context: KernelContext,
    a: Expr,
    a_zero_point: int,
    b: Expr,
    b_zero_point: int,
    zero_point: int,
    gain: float,
) -> Expr:
    """The kernel works in float32, and takes a quotient by zero as zero."""
    dividend, divisor = a.cast(DType.FP32) - a_zero_point, b.cast(DType.FP32) - b_zero_point
    is_zero = divisor.map(ops.Equal(), 0)
    quotient = a.constant(0, DType.FP32).where(is_zero, dividend) / (divisor + is_zero.cast(DType.FP32))
    rounding = ops.Quantize(dtype=context.output.dtype, scale=1.0, zero_point=zero_point, ties=Ties.AWAY)
    return (quotient * gain).apply(rounding)


@lowers("cortex_m::quantized_activation.out")
def _activation(context: KernelContext, x: Expr, table: Expr) -> Expr:
    return x.emit(ops.Table(tuple(table.known("the table").ravel().tolist())))


@lowers("cortex_m::softmax.out")
def _softmax(
    context: KernelContext,
    x: Expr,
    dim: int,
    input_zero_point: int,
    zero_point: int,
    multiplier: int,
    shift: int,
    least_difference: int,
) -> Expr:
    """The multiplier takes a difference of codes to Q5.26. One that Q5.26 cannot hold counts as nothing."""
    rules.require_type(x.type, (DType.INT8,))
    require(x.axis(dim) == x.rank - 1, f"the axis must be the last, not {dim}")
    require(multiplier >= 1 << 30 and 0 <= shift <= 31, f"cannot scale by {multiplier} and shift {shift}")
    radius = (31 << 26) >> shift
    if min(-least_difference, 255) != min(radius, 255):
        refuse(f"diff_min must be {-radius} for a shift of {shift}, not {least_difference}")
    output = QuantizedType(DType.INT8, Quantization(1 / 256, zero_point))
    return softmax.softmax_int8(x, math.ldexp(multiplier, shift - 31 - 26), output)


@lowers("cortex_m::pad.out")
def _pad(context: KernelContext, x: Expr, before: Sequence[int], after: Sequence[int], value: int) -> Expr:
    """The four amounts are in the order of memory. The output's shape shows whether that is channels-last."""
    orders = [range(4 - x.rank, 4), *([(0, 3, 1, 2)] if x.rank == 4 else [])]
    growth = [made - had for made, had in zip(context.output.shape, x.shape, strict=True)]
    fitting = {
        tuple(side[axis] for axis in order for side in (before, after))
        for order in orders
        if [before[axis] + after[axis] for axis in order] == growth
    }
    require(fitting, f"the padding {before}, {after} does not give {context.output}")
    if len(fitting) > 1:
        refuse("uneven padding that adds as many channels as rows and columns is not supported")
    return x.pad_all(fitting.pop(), value)


@lowers("cortex_m::quantized_linear.out")
def _linear(
    context: KernelContext,
    x: Expr,
    weights: Expr,
    bias: Expr | None,
    kernel_sum: Expr | None,
    input_offset: int,
    weight_offset: int,
    offset: int,
    multipliers: Sequence[int],
    shifts: Sequence[int],
    high: int,
    low: int,
) -> Expr:
    """For Helium, `kernel_sum` holds the bias and the input offset's share, and the kernel reads neither."""
    made, taken = weights.shape
    if kernel_sum:
        totals = weights.known("the weights").sum(axis=1, dtype=np.int64) + taken * weight_offset
        bias = kernel_sum.reshape(made) - context.constant(totals * input_offset, DType.INT32)
    product = ops.Conv2d(input_zp=-input_offset, weight_zp=-weight_offset)
    kernels = weights.reshape(made, 1, 1, taken)
    sums = x.reshape(1, -1, 1, taken).emit(product, kernels, _bias(context, bias, made))
    return _requantize(sums, multipliers[0], shifts[0], offset, low, high).reshape(*x.shape[:-1], made)


@lowers("cortex_m::quantized_batch_matmul.out")
def _batch_matmul(
    context: KernelContext,
    a: Expr,
    a_offset: int,
    transposed: Expr,
    b_offset: int,
    offset: int,
    multiplier: int,
    shift: int,
    scratch: Argument = None,
) -> Expr:
    sums = a.emit(ops.MatMul(a_zp=-a_offset, b_zp=-b_offset), transposed.transpose(0, 2, 1))
    return _requantize(sums, multiplier, shift, offset)


@lowers("cortex_m::quantized_conv2d.out")
def _convolution(
    context: KernelContext,
    x: Expr,
    weights: Expr,
    bias: Expr | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    input_offset: int,
    offset: int,
    multipliers: Expr,
    shifts: Expr,
    low: int,
    high: int,
    scratch: Argument = None,
) -> Expr:
    """The weights are [output channel, height, width, input channels of one group]."""
    data, pad = _windows(context, x, weights.shape[1:3], stride, padding, dilation)
    operator = ops.Conv2d(pad=pad, stride=tuple(stride), dilation=tuple(dilation), input_zp=-input_offset)
    groups = x.shape[1] // weights.shape[3]
    limits.check_unrolling(f"{groups:,} groups", 2 * groups)
    per_channel = (weights, _bias(context, bias, weights.shape[0]), multipliers, shifts)
    parts = [
        _requantize(part.emit(operator, kernels, own_bias), *_factors(gains, lefts), offset, low, high)
        for part, kernels, own_bias, gains, lefts in zip(
            data.chunks(-1, groups), *(each.chunks(0, groups) for each in per_channel), strict=True
        )
    ]
    return concatenate(parts, -1).move_axis(-1, 1)


@lowers("cortex_m::quantized_depthwise_conv2d.out")
def _depthwise(
    context: KernelContext,
    x: Expr,
    weights: Expr,
    bias: Expr | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    depth_multiplier: int,
    input_offset: int,
    offset: int,
    multipliers: Expr,
    shifts: Expr,
    low: int,
    high: int,
    scratch: Argument = None,
) -> Expr:
    """The weights are [1, height, width, output channel]."""
    kernel = weights.shape[1:3]
    data, pad = _windows(context, x, kernel, stride, padding, dilation)
    operator = ops.DepthwiseConv2d(
        pad=pad, stride=tuple(stride), dilation=tuple(dilation), input_zp=-input_offset
    )
    planes = weights.reshape(*kernel, x.shape[1], depth_multiplier)
    sums = data.emit(operator, planes, _bias(context, bias, weights.shape[3]))
    return _requantize(sums, *_factors(multipliers, shifts), offset, low, high).move_axis(-1, 1)


@lowers("cortex_m::quantized_transpose_conv2d.out")
def _transposed_convolution(
    context: KernelContext,
    x: Expr,
    weights: Expr,
    bias: Expr | None,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    dilation: Sequence[int],
    input_offset: int,
    offset: int,
    multipliers: Expr,
    shifts: Expr,
    low: int,
    high: int,
    *scratch: Argument,
) -> Expr:
    if set(dilation) != {1} or any(output_padding):
        refuse("dilation and output padding are not supported")
    out_pad = tuple(-edge for edge in padding for _ in range(2))
    operator = ops.TransposeConv2d(out_pad=out_pad, stride=tuple(stride), input_zp=-input_offset)
    sums = x.move_axis(1, -1).emit(operator, weights, _bias(context, bias, weights.shape[0]))
    return _requantize(sums, *_factors(multipliers, shifts), offset, low, high).move_axis(-1, 1)


@lowers("cortex_m::quantized_avg_pool2d.out")
def _average_pool(
    context: KernelContext,
    x: Expr,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    *unused: Argument,
) -> Expr:
    """The codes themselves are averaged, without the padding. The output's shape implies `ceil_mode`."""
    data, pad = _windows(context, x, kernel, stride, padding)
    average = ops.AvgPool2d(kernel=tuple(kernel), stride=tuple(stride), pad=pad)
    return geometry.pool(average, data).move_axis(-1, 1)


@lowers("cortex_m::quantized_max_pool2d.out")
def _max_pool(
    context: KernelContext,
    x: Expr,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    input_zero_point: int,
    zero_point: int,
    low: int,
    high: int,
) -> Expr:
    require(set(dilation) == {1}, f"takes no dilation, not {dilation}")
    data, pad = _windows(context, x, kernel, stride, padding)
    largest = ops.MaxPool2d(kernel=tuple(kernel), stride=tuple(stride), pad=pad)
    return geometry.pool(largest, data).clamp(low, high).move_axis(-1, 1)


def _windows(
    context: KernelContext,
    x: Expr,
    kernel: Sequence[int],
    stride: Sequence[int],
    before: Sequence[int],
    dilation: Sequence[int] = (1, 1),
) -> tuple[Expr, tuple[int, ...]]:
    """The channels-last input and its padding. CMSIS-NN pads the end as far as the output's shape needs."""
    rules.require_type(x.type, (DType.INT8,))
    rules.require_rank(x.type, 4)
    reach = channels_first.make_window(x, kernel, stride, dilation).reach
    pad: list[int] = []
    for axis in range(2):
        needed = (context.output.shape[2 + axis] - 1) * stride[axis] + reach[axis]
        pad += [before[axis], max(needed - before[axis] - x.shape[2 + axis], 0)]
    return geometry.fit_windows(x.move_axis(1, -1), kernel, stride, dilation, pad)


def _bias(context: KernelContext, bias: Expr | None, channels: int) -> Expr:
    return bias.reshape(channels) if bias else context.constant(np.zeros(channels), DType.INT32)


def _factors(multipliers: Expr, shifts: Expr) -> tuple[np.ndarray, np.ndarray]:
    return multipliers.known("the multipliers"), shifts.known("the shifts")
