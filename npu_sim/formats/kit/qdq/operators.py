"""The integer forms of float operators without weights.

Each function takes float tensors, and returns a dequantised view of its integer result. It returns None if
the operands or the target do not allow integers, and the caller then lowers the operator in floats.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind, Method
from npu_sim.formats.kit import channels_first, movement, quantized, rescaling
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.qdq.context import QdqContext
from npu_sim.formats.kit.qdq.views import with_quantization
from npu_sim.formats.kit.quantized_type import PLAIN_INT32, QuantizedType
from npu_sim.ir import DType, Quantization, ops
from npu_sim.ir.ops.windows import Window

# With fewer, rounding a gain could move a code that is 255 steps from its zero point by over 1/8 of a step.
_LEAST_GAIN_FRACTION_BITS = 10
# 16-bit codes less their zero point have 17 bits, and their sum must stay inside TOSA's limit on a rescale.
_INT16_HEADROOM = 12
# An int8 code less its zero point has 9 bits, so int16 has room for this many fraction bits.
_POOL_FRACTION_BITS = 7
# The largest exponential of a softmax's row is 2**30.
_EXPONENTIAL_BITS = 30
_QUOTIENT_FRACTION_BITS = 4


def affine(
    context: QdqContext, x: Expr, gain: Expr | float, bias: Expr | float, gain_below_zero: Expr | None = None
) -> Expr | None:
    """x * gain + bias on int8 codes, for float constants.

    The constants become int32 in units of the output's scale, with as many fraction bits as cannot overflow.
    """
    operands = context.operands(x)
    constants = [
        part.data if isinstance(part, Expr) else part for part in (gain, gain_below_zero or gain, bias)
    ]
    if not (operands and context.target and operands[0].dtype is DType.INT8) or any(
        c is None for c in constants
    ):
        return None
    (codes,), output = operands, context.target.signed
    above, below, offset = (np.asarray(constant, np.float64) / output.scale for constant in constants)
    above, below = above * codes.scale, below * codes.scale
    largest = 255 * max(np.abs(above).max(), np.abs(below).max()) + np.abs(offset).max()
    if not largest < 2 ** (30 - _LEAST_GAIN_FRACTION_BITS):
        return None
    unit = 2.0 ** (30 - int(largest + 1).bit_length())
    steps = rescaling.centred(codes)
    slopes = steps.constant(np.rint(above * unit))
    if gain_below_zero:
        slopes = steps.constant(np.rint(below * unit)).where(steps < 0, slopes)
    total = steps * slopes + steps.constant(np.rint(offset * unit)) if offset.any() else steps * slopes
    result = rescaling.rescale(total, 1 / unit, context.rule(Kind.OTHER, codes), output)
    return context.views.dequantized(result, x.dtype)


def add(context: QdqContext, a: Expr, b: Expr, *, subtract: bool = False) -> Expr | None:
    if not context.target:
        return None
    if not (operands := context.operands(a, b)):
        sign = -1 if subtract else 1
        return affine(context, a, 1, b * sign) or affine(context, b, sign, a)
    left, right = operands
    rule, output = context.rule(Kind.SUB if subtract else Kind.ADD, left), context.target.signed
    if left.dtype is right.dtype is output.dtype is DType.INT8:
        return context.views.dequantized(quantized.add(left, right, rule, output, subtract=subtract), a.dtype)
    if rule.method is Method.FLOAT:
        return None
    common = max(left.scale, right.scale) / 2**_INT16_HEADROOM
    wide = QuantizedType(DType.INT32, Quantization(common))
    left, right = (rescaling.requantize(term, rule, wide) for term in operands)
    total = rescaling.rescale(left - right if subtract else left + right, common / output.scale, rule, output)
    return context.views.dequantized(total, a.dtype)


def mul(context: QdqContext, a: Expr, b: Expr) -> Expr | None:
    operands = context.operands(a, b)
    peaks = (max(abs(limit - codes.zero_point) for limit in codes.dtype.range) for codes in operands)
    if not (operands and context.target) or math.prod(peaks) >= 2**31:
        return affine(context, a, b, 0) or affine(context, b, a, 0)
    left, right = operands
    product = quantized.mul(left, right, context.rule(Kind.MUL, left), context.target.signed)
    return context.views.dequantized(product, a.dtype)


def clamp(context: QdqContext, x: Expr, low: float, high: float) -> Expr | None:
    """int8 codes that also change their scale are left to a table, which clamps and requantises at once."""
    codes, target = context.views.codes_of(x), context.target
    if not (target and codes and (target.matches(codes) or codes.dtype is not DType.INT8)):
        return None
    limits = target.encode(np.array([low, high])).tolist()
    return context.views.dequantized(context.quantize(x, target).clamp(*limits), x.dtype)


def relu(context: QdqContext, x: Expr) -> Expr | None:
    """This needs no target, because the zero point represents 0 exactly."""
    if context.target is None and context.views.codes_of(x):
        return context.views.moved(x, lambda codes: codes.clamp(low=codes.zero_point))
    return clamp(context, x, 0, math.inf)


def select(context: QdqContext, condition: Expr, chosen: Expr, otherwise: Expr) -> Expr | None:
    if not (context.target and context.operands(chosen, otherwise)):
        return None
    first, second = (context.quantize(value, context.target) for value in (chosen, otherwise))
    codes = with_quantization(first.where(condition, second), context.target.signed.quantization)
    return context.views.dequantized(codes, chosen.dtype)


def concat(context: QdqContext, parts: Sequence[Expr], axis: int) -> Expr | None:
    """Without a target, the parts must already share their quantisation."""
    found = [codes for part in parts if (codes := context.views.codes_of(part))]
    if context.target and found:
        found = [context.quantize(part, context.target) for part in parts]
    elif len(found) < len(parts) or len({(codes.dtype, codes.quantization) for codes in found}) != 1:
        return None
    return context.views.dequantized(concatenate(found, axis), parts[0].dtype)


def total(context: QdqContext, x: Expr, axes: Sequence[int], *, average: bool = False) -> Expr | None:
    """The sum or the mean along sorted, non-negative `axes`. They stay, with an extent of 1."""
    count, operands = math.prod(x.shape[axis] for axis in axes), context.operands(x)
    if not (operands and context.target) or count << operands[0].dtype.bits >= 2**31:
        return None
    (codes,), output = operands, context.target.signed
    rule, divisor = (
        context.rule(Kind.MEAN, codes),
        np.float32(output.scale) * np.float32(count if average else 1),
    )
    real = rule.real_scale(codes.scale, 1.0, float(divisor))
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    if axes and axes[-1] - axes[0] == len(axes) - 1:
        # Neighbouring axes are merged, so that no int32 partial sum has to be stored.
        codes, axes = codes.reshape(*codes.shape[: axes[0]], -1, *codes.shape[axes[-1] + 1 :]), axes[:1]
    sums = rescaling.rescale(rescaling.centred(codes).reduce(ops.ReduceSum, axes), real, rule, output)
    return context.views.dequantized(sums.reshape(*shape), x.dtype)


def average_pool(
    context: QdqContext, x: Expr, window: Window, counted: Sequence[int], *, always_rescale: bool = False
) -> Expr | None:
    """As `channels_first.average_pool`. By default, codes that keep their scale are pooled directly."""
    operands = context.operands(x)
    if not (operands and context.target):
        return None
    (codes,), output = operands, context.target.signed
    if context.target.matches(codes) and x.rank < 5 and not always_rescale:
        pooled = channels_first.average_pool(codes, window, counted)
    elif channels_first.is_global(x, window):
        return total(context, x, range(2, x.rank), average=True)
    elif window.pad == tuple(counted) and x.rank < 5:
        # Every window has the same count, so a depthwise convolution can sum it exactly and rescale it once.
        ones = codes.constant(np.ones((x.shape[1], 1, *window.kernel)), DType.INT8)
        finish = rescaling.finish_with(
            context.rule(Kind.DEPTHWISE, codes), codes.scale, 1 / window.size, output
        )
        pooled = channels_first.convolution(codes, ones, None, window, finish)
    elif codes.dtype is DType.INT8:
        rule = context.rule(Kind.OTHER, codes)
        finer = QuantizedType(DType.INT16, Quantization(codes.scale / 2**_POOL_FRACTION_BITS))
        means = channels_first.average_pool(rescaling.requantize(codes, rule, finer), window, counted)
        pooled = rescaling.requantize(means, rule, output)
    else:
        return None
    return context.views.dequantized(with_quantization(pooled, output.quantization), x.dtype)


def softmax(
    context: QdqContext, x: Expr, to_rows: Callable[[Expr], Expr], from_rows: Callable[[Expr], Expr]
) -> Expr | None:
    """int8 softmax along the last axis of `to_rows(x)`: tabulated exponentials, divided by their sum.

    The sum drops as many low bits as its count could overflow by. It is then scaled so that a quotient is
    in units of the output's scale, with a few fraction bits for the last rescale to round.
    """
    operands, output = context.operands(x), context.target and context.target.signed
    if not (
        operands
        and output
        and operands[0].dtype is output.dtype is DType.INT8
        and 2**-20 <= output.scale <= 1
    ):
        return None
    codes = to_rows(operands[0])
    rule = context.rule(Kind.OTHER, codes)
    table = np.rint(np.ldexp(np.exp(-codes.scale * np.arange(256)), _EXPONENTIAL_BITS))
    below_peak = codes.reduce(ops.ReduceMax, [-1]).cast(DType.INT32) - codes.cast(DType.INT32)
    powers = movement.gather(codes.constant(table, DType.INT32), below_peak, 0)
    dropped = codes.shape[-1].bit_length()
    fraction_bits = max(_QUOTIENT_FRACTION_BITS, math.ceil(math.log2(output.scale)) + dropped + 1)
    sums = rescaling.multiply(powers, 1 << 14, 14 + dropped, scale32=False).reduce(ops.ReduceSum, [-1])
    divisor = rescaling.rescale(sums, math.ldexp(output.scale, dropped - fraction_bits), rule, PLAIN_INT32)
    shares = rescaling.rescale(powers / divisor, 2.0**-fraction_bits, rule, output)
    return context.views.dequantized(from_rows(shares), x.dtype)
