"""Recipes that turn integers at one scale into codes at another. Each operand carries its `quantization`."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.fixedpoint.arithmetic import Rule
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.kit.emit import apply, cast, clamp, elementwise
from npu_sim.formats.kit.movement import concat, crop_axis
from npu_sim.formats.kit.weighted import Finish, zero_point
from npu_sim.ir import DType, GraphBuilder, Quantization, Tensor, ops, require

UNSIGNED_OFFSET = 128
"""uint8 codes are held as int8, this much lower."""


@dataclass(frozen=True)
class Codes:
    """What a quantised layer writes: its type, their meaning, and the limits of a fused activation."""

    dtype: DType
    quantization: Quantization | None = None
    low: float = -math.inf
    high: float = math.inf

    @property
    def scale(self) -> float:
        return known(self.quantization, "the output").scale

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point if self.quantization else 0


RAW = Codes(DType.INT32)
"""Plain int32 numbers, between the steps of a recipe."""


def known(quantization: Quantization | None, owner: str) -> Quantization:
    require(quantization, f"{owner} needs a scale and a zero point")
    assert quantization
    return quantization


def scale_of(tensor: Tensor) -> float:
    return known(tensor.quantization, f"'{tensor.name}'").scale


def multiply(
    builder: GraphBuilder,
    values: Tensor,
    multiplier: ArrayLike,
    shift: ArrayLike,
    rounding: Rounding = Rounding.SINGLE,
    output: Codes = RAW,
    *,
    input_zp: int = 0,
    scale32: bool = True,
) -> Tensor:
    """RESCALE and CLAMP. TOSA gives zero points to 8-bit types only, so others take an ADD or a SUB."""
    if input_zp and values.dtype.bits > 8:
        values, input_zp = elementwise(builder, ops.Sub(), cast(builder, values, DType.INT32), input_zp), 0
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
    result = builder.add(operator, values)
    if not direct:
        result = saturate(builder, elementwise(builder, ops.Add(), result, output.zero_point), output.dtype)
    result.quantization = output.quantization
    return clamp(builder, result, output.low, output.high)


def shifted(
    builder: GraphBuilder, values: Tensor, bits: int = 0, output: Codes = RAW, *, input_zp: int = 0
) -> Tensor:
    """(values - input_zp) * 2**bits, as a RESCALE, which fuses with its neighbour. By default, to int32."""
    return multiply(builder, values, 1 << 30, 30 - bits, output=output, input_zp=input_zp)


def rescale(
    builder: GraphBuilder, values: Tensor, real: ArrayLike, rule: Rule, output: Codes, *, input_zp: int = 0
) -> Tensor:
    """(values - input_zp) * real by `rule`. There is one real scale, or one for each channel."""
    reals = np.ravel(real)
    largest = float(reals.max())
    require(reals.min() >= 0 and largest < 2**30, f"the scales give a factor of {largest}, not 0 to 2**30")
    if rule.lanes > 1 and values.shape[-1] % rule.lanes:
        return _rescale_in_lanes(builder, values, reals, rule, output, input_zp)
    multipliers, shifts = zip(*map(rule.factors, reals.tolist()), strict=True)
    scale32 = rule.multiplier_bits > 16
    return multiply(
        builder, values, multipliers, shifts, rule.rounding, output, input_zp=input_zp, scale32=scale32
    )


def requantize(builder: GraphBuilder, data: Tensor, rule: Rule, output: Codes) -> Tensor:
    """The same real values in other codes. Nothing is added where the codes are the same."""
    if (data.dtype, data.quantization) == (output.dtype, output.quantization):
        return clamp(builder, data, output.low, output.high)
    real = rule.real_scale(scale_of(data), 1.0, output.scale)
    return rescale(builder, data, real, rule, output, input_zp=zero_point(data))


def finish_with(
    builder: GraphBuilder, rule: Rule, input_scale: float, weight_scales: ArrayLike, output: Codes
) -> Finish:
    """The output stage for a recipe of `lowering.weighted`, with one weight scale or one a channel."""
    reals = np.ravel(rule.real_scale(input_scale, weight_scales, output.scale))

    def finish(accumulators: Tensor, channels: slice) -> Tensor:
        return rescale(builder, accumulators, reals[channels] if len(reals) > 1 else reals, rule, output)

    return finish


def centred(builder: GraphBuilder, data: Tensor) -> Tensor:
    """Codes less their zero point, as int32."""
    if data.dtype is DType.INT32 and not zero_point(data):
        return data
    return shifted(builder, data, input_zp=zero_point(data))


def saturate(builder: GraphBuilder, values: Tensor, dtype: DType) -> Tensor:
    if values.dtype is dtype:
        return values
    # A 16-bit multiplier, because TOSA limits the input of a 32-bit one to half of 2**shift.
    return multiply(builder, values, 1 << 14, 14, output=Codes(dtype), scale32=False)


def to_signed(builder: GraphBuilder, data: Tensor) -> Tensor:
    """uint8 codes as the int8 codes that stand for them inside a graph."""
    return _change_sign(builder, data, DType.INT8, -UNSIGNED_OFFSET)


def to_unsigned(builder: GraphBuilder, data: Tensor) -> Tensor:
    return _change_sign(builder, data, DType.UINT8, UNSIGNED_OFFSET)


def quantize(builder: GraphBuilder, data: Tensor, output: Codes, ties: Ties) -> Tensor:
    operator = ops.Quantize(dtype=output.dtype, scale=output.scale, zero_point=output.zero_point, ties=ties)
    return clamp(
        builder, apply(builder, operator, data, quantization=output.quantization), output.low, output.high
    )


def dequantize(builder: GraphBuilder, data: Tensor) -> Tensor:
    return apply(builder, ops.Dequantize(scale=scale_of(data), zero_point=zero_point(data)), data)


def _change_sign(builder: GraphBuilder, data: Tensor, dtype: DType, offset: int) -> Tensor:
    meaning = data.quantization and Quantization(data.quantization.scale, zero_point(data) + offset)
    input_zp = UNSIGNED_OFFSET if offset < 0 else 0
    operator = ops.Rescale(
        dtype=dtype, multiplier=(1 << 30,), shift=(30,), input_zp=input_zp, output_zp=input_zp + offset
    )
    return apply(builder, operator, data, quantization=meaning)


def _rescale_in_lanes(
    builder: GraphBuilder, values: Tensor, reals: np.ndarray, rule: Rule, output: Codes, input_zp: int
) -> Tensor:
    channels = values.shape[-1]
    whole, reals = channels - channels % rule.lanes, np.broadcast_to(reals, channels)
    parts = [
        rescale(
            builder,
            crop_axis(builder, values, -1, start, end - start),
            reals[start:end],
            replace(rule, rounding=rounding, lanes=1),
            output,
            input_zp=input_zp,
        )
        for start, end, rounding in ((0, whole, rule.rounding), (whole, channels, Rounding.DOUBLE))
        if start < end
    ]
    return concat(builder, parts, -1)
