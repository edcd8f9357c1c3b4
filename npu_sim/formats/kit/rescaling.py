"""Recipes that requantise: they take integers at one scale to another."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.fixedpoint.arithmetic import Rule
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.quantized_type import PLAIN_INT32, QuantizedType
from npu_sim.formats.kit.weighted import Finish
from npu_sim.ir import DType, Quantization, ops, require

SIGNED_TYPES = {DType.UINT8: DType.INT8, DType.UINT16: DType.INT16}
"""TOSA computes only on signed integers, so a graph holds each unsigned type as a signed one."""


def multiply(
    values: Expr,
    multiplier: ArrayLike,
    shift: ArrayLike,
    rounding: Rounding = Rounding.SINGLE,
    output: QuantizedType = PLAIN_INT32,
    *,
    input_zp: int = 0,
    scale32: bool = True,
) -> Expr:
    """RESCALE and CLAMP. TOSA gives zero points to 8-bit types only, so others take an ADD or a SUB."""
    if input_zp and values.dtype.bits > 8:
        values, input_zp = values.cast(DType.INT32) - input_zp, 0
    direct = output.dtype.bits == 8 or not output.zero_point
    operator = ops.Rescale(
        dtype=output.dtype if direct else DType.INT32,
        multiplier=tuple(np.ravel(multiplier).tolist()),
        shift=tuple(np.ravel(shift).tolist()),
        input_zp=input_zp,
        output_zp=output.zero_point if direct else 0,
        rounding=rounding,
        scale32=scale32,
    )
    result = values.emit(operator)
    if not direct:
        result = saturate(result + output.zero_point, output.dtype)
    return result.annotate(output.quantization).clamp(output.low, output.high)


def shifted(values: Expr, bits: int = 0, output: QuantizedType = PLAIN_INT32, *, input_zp: int = 0) -> Expr:
    """(values - input_zp) * 2**bits, as a RESCALE, which fuses with its neighbour. By default, to int32."""
    return multiply(values, 1 << 30, 30 - bits, output=output, input_zp=input_zp)


def rescale(values: Expr, real: ArrayLike, rule: Rule, output: QuantizedType, *, input_zp: int = 0) -> Expr:
    """(values - input_zp) * real by `rule`. There is one real scale, or one for each channel."""
    reals = np.ravel(real)
    largest = float(reals.max())
    require(reals.min() >= 0 and largest < 2**30, f"the scales give a factor of {largest}, not 0 to 2**30")
    if rule.lanes > 1 and values.shape[-1] % rule.lanes:
        return _rescale_in_lanes(values, reals, rule, output, input_zp)
    multipliers, shifts = zip(*map(rule.factors, reals.tolist()), strict=True)
    scale32 = rule.multiplier_bits > 16
    return multiply(values, multipliers, shifts, rule.rounding, output, input_zp=input_zp, scale32=scale32)


def requantize(data: Expr, rule: Rule, output: QuantizedType) -> Expr:
    """The same real values in another quantised type. If the type is the same, it is only clamped."""
    if (data.dtype, data.quantization) == (output.dtype, output.quantization):
        return data.clamp(output.low, output.high)
    real = rule.real_scale(data.scale, 1.0, output.scale)
    return rescale(data, real, rule, output, input_zp=data.zero_point)


def finish_with(rule: Rule, input_scale: float, weight_scales: ArrayLike, output: QuantizedType) -> Finish:
    """The output stage for a recipe of `weighted`, with per-tensor or per-channel weight scales."""
    reals = np.ravel(rule.real_scale(input_scale, weight_scales, output.scale))

    def finish(accumulators: Expr, channels: slice) -> Expr:
        return rescale(accumulators, reals[channels] if len(reals) > 1 else reals, rule, output)

    return finish


def centred(data: Expr) -> Expr:
    """Quantised values less their zero point, as int32."""
    if data.dtype is DType.INT32 and (not data.zero_point):
        return data
    return shifted(data, input_zp=data.zero_point)


def saturate(values: Expr, dtype: DType) -> Expr:
    if values.dtype is dtype:
        return values
    # A 16-bit multiplier, because TOSA limits the input of a 32-bit one to half of 2**shift.
    return multiply(values, 1 << 14, 14, output=QuantizedType(dtype), scale32=False)


def unsigned_offset(dtype: DType) -> int:
    """What is subtracted from values of `dtype` to hold them in a signed type."""
    return 1 << (dtype.bits - 1) if dtype in SIGNED_TYPES else 0


def change_signedness(data: Expr, dtype: DType) -> Expr:
    """Convert between an unsigned type and its signed form. The zero point moves with the values."""
    before, after = unsigned_offset(data.dtype), unsigned_offset(dtype)
    operator = ops.Rescale(dtype=dtype, multiplier=(1 << 30,), shift=(30,), input_zp=before, output_zp=after)
    moved = data.quantization and Quantization(data.scale, data.zero_point + after - before)
    return data.apply(operator, quantization=moved)


def quantize(data: Expr, output: QuantizedType, ties: Ties) -> Expr:
    operator = ops.Quantize(dtype=output.dtype, scale=output.scale, zero_point=output.zero_point, ties=ties)
    return data.apply(operator, quantization=output.quantization).clamp(output.low, output.high)


def dequantize(data: Expr) -> Expr:
    return data.apply(ops.Dequantize(scale=data.scale, zero_point=data.zero_point))


def _rescale_in_lanes(
    values: Expr, reals: np.ndarray, rule: Rule, output: QuantizedType, input_zp: int
) -> Expr:
    """A SIMD kernel rounds whole vectors of channels by its rule, and the channels left over by DOUBLE."""
    channels = values.shape[-1]
    whole, reals = channels - channels % rule.lanes, np.broadcast_to(reals, channels)
    parts = [
        rescale(
            values.narrow(-1, start, end - start),
            reals[start:end],
            replace(rule, rounding=rounding, lanes=1),
            output,
            input_zp=input_zp,
        )
        for start, end, rounding in ((0, whole, rule.rounding), (whole, channels, Rounding.DOUBLE))
        if start < end
    ]
    return concatenate(parts, -1)
