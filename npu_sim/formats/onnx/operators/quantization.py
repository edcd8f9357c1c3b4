"""QuantizeLinear and DequantizeLinear, and the tables that stand for float functions between them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim.fixedpoint import tables
from npu_sim.fixedpoint.arithmetic import Kind
from npu_sim.fixedpoint.floats import Ties
from npu_sim.formats.kit import quantized, rescaling
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.onnx.codes import Curve, Encoding, Weights, described, offset_of
from npu_sim.formats.onnx.file import widened_type
from npu_sim.formats.onnx.narrow_types import CODE_RANGES
from npu_sim.formats.onnx.site import ELEMENTWISE, Site, held_type, lowers
from npu_sim.formats.refusals import refuse
from npu_sim.ir import DType, Quantization, ops, require

_CODE_TYPES = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)
# With fewer, rounding a gain could move a code that is 255 steps from its zero point by over 1/8 of a step.
_LEAST_FRACTION_BITS = 10


def constant_encoding(
    scale: Expr | None, zero_point: Expr | None = None, output_dtype: int = 0, default: DType = DType.UINT8
) -> Encoding | None:
    """None if the parameters vary from run to run, or along an axis."""
    require(scale, "the scale is missing")
    assert scale
    dtype = _code_type(zero_point, output_dtype, default)
    zero_points = zero_point.data if zero_point else np.zeros(1)
    if (
        scale.data is None
        or zero_points is None
        or scale.data.min() < scale.data.max()
        or np.ptp(zero_points)
    ):
        return None
    step = float(scale.data.flat[0])
    require(0 < step < np.inf, f"the scale must be positive and finite, not {step}")
    return Encoding(dtype, step, int(zero_points.flat[0]))


def encoded(at: Site, real: Expr, encoding: Encoding) -> Expr:
    """The held codes of a float tensor, found without floats if it is a view of other codes."""
    codes = at.book.codes_of(real)
    if codes and encoding.holds(codes):
        return codes
    if codes and codes.data is None and max(codes.dtype.bits, encoding.dtype.bits) > 8:
        return codes.then(rescaling.requantize, at.rule(Kind.REQUANTIZE, codes), encoding.held)
    return _as_table(at.book.curve_of(real), encoding) or real.then(
        rescaling.quantize, encoding.held, Ties.EVEN
    )


def affine(
    at: Site, x: Expr, gain: Expr | float, bias: Expr | float, gain_below_zero: Expr | None = None
) -> Expr | None:
    """x * gain + bias on int8 codes, for float constants. None if that cannot be done.

    The constants become int32 multiples of a fraction of the output's step, as fine as cannot overflow.
    """
    operands = at.operands(x)
    constants = [
        part.data if isinstance(part, Expr) else part for part in (gain, gain_below_zero or gain, bias)
    ]
    if not (operands and at.target and operands[0].dtype is DType.INT8) or any(c is None for c in constants):
        return None
    (codes,), output = operands, at.target.held
    above, below, offset = (np.asarray(constant, np.float64) / output.scale for constant in constants)
    above, below = (slope * rescaling.scale_of(codes.tensor) for slope in (above, below))
    largest = 255 * max(np.abs(above).max(), np.abs(below).max()) + np.abs(offset).max()
    if not largest < 2 ** (30 - _LEAST_FRACTION_BITS):
        return None
    unit = 2.0 ** (30 - int(largest + 1).bit_length())
    steps = codes.then(rescaling.centred)
    slopes = steps.constant(np.rint(above * unit))
    if gain_below_zero:
        slopes = steps.constant(np.rint(below * unit)).where(steps < 0, slopes)
    total = steps * slopes + steps.constant(np.rint(offset * unit)) if offset.any() else steps * slopes
    return at.book.dequantized(
        total.then(rescaling.rescale, 1 / unit, at.rule(Kind.OTHER, codes), output), x.dtype
    )


@lowers("QuantizeLinear")
def quantize(
    at: Site,
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Expr:
    x, dtype = x if x.dtype.is_float else x.cast(DType.FP32), _code_type(zero_point, output_dtype)
    require(dtype in _CODE_TYPES, f"cannot quantise to {dtype}")
    # 4-bit codes are held in 8 bits, so they need a saturation of their own.
    limits = CODE_RANGES.get(output_dtype)
    if encoding := constant_encoding(scale, zero_point, output_dtype):
        codes = encoded(at, x, encoding)
        if limits:
            low, high = (limit - offset_of(dtype) for limit in limits)
            codes = described(codes.clamp(low, high), encoding.held.quantization)
        return at.book.in_file_type(codes, dtype)
    steps = (x.cast(DType.FP32) / _along(scale, x, axis, block_size).cast(DType.FP32)).map(ops.Round())
    shifted = steps + _along(zero_point, x, axis, block_size).cast(DType.FP32) if zero_point else steps
    return (shifted.clamp(*limits) if limits else shifted).cast(dtype)


@lowers("DequantizeLinear")
def dequantize(
    at: Site, x: Expr, scale: Expr, zero_point: Expr | None = None, *, axis: int = 1, block_size: int = 0
) -> Expr:
    require(x.dtype.is_integer, f"the input must be integers, not {x.dtype}")
    held = at.book.signed(x)
    if x.dtype in _CODE_TYPES and (encoding := constant_encoding(scale, zero_point, default=x.dtype)):
        require(encoding.dtype is x.dtype, f"the zero point must be {x.dtype}, not {encoding.dtype}")
        x.tensor.quantization = x.tensor.quantization or Quantization(encoding.scale, encoding.zero_point)
        return at.book.dequantized(described(held, encoding.held.quantization), scale.dtype)
    scales = _along(scale, x, axis, block_size)
    zero_points = _along(zero_point or x.constant(0), x, axis, block_size).cast(DType.INT32)
    real = ((x.cast(DType.INT32) - zero_points).cast(DType.FP32) * scales.cast(DType.FP32)).cast(scale.dtype)
    if x.data is not None and scales.data is not None and zero_points.data is not None:
        at.book.weights[real.tensor] = Weights(held, scales.data, zero_points.data - offset_of(x.dtype))
    return real


@lowers("DynamicQuantizeLinear")
def _dynamic_quantize(at: Site, x: Expr) -> tuple[Expr, Expr, Expr]:
    flat = x.reshape(-1)
    low = flat.reduce(ops.ReduceMin, [0]).reshape().clamp(high=0)
    high = flat.reduce(ops.ReduceMax, [0]).reshape().clamp(low=0)
    scale = ((high - low) / 255).where(high > low, 1)
    zero_point = (-low / scale).cast(DType.UINT8)
    return quantize(at, x, scale, zero_point), scale, zero_point


def lower_with_tables(at: Site, inputs: Sequence[Expr | None], attributes: dict[str, Any]) -> list[Expr]:
    """Lower a node. If it is a function of one tensor's codes, also find its value for every code.

    That is the same rule run on constants. When such a result is to be quantised, it becomes a table.
    """
    results = at.lower(inputs, attributes)
    if at.kind not in ELEMENTWISE or not results[0].dtype.is_float:
        return results
    (result,) = results
    varying = [value for value in inputs if value and (value.data is None or value.size > 1)]
    curves = [
        curve for value in varying if (curve := at.book.curve_of(value)) and value.shape == result.shape
    ]
    if len(curves) < len(varying) or len({curve.codes.tensor for curve in curves}) != 1:
        return results
    if at.kind in ("Relu", "Clip") and at.book.codes_of(result):
        return results
    samples = dict(zip(varying, (curve.values for curve in curves), strict=True))
    sampled = [value and (samples.get(value) or value.reshape()) for value in inputs]
    (values,) = dataclasses.replace(at, target=None).lower(sampled, attributes)
    curve = Curve(curves[0].codes, values)
    if at.target and (table := _as_table(curve, at.target)):
        return [at.book.dequantized(table, result.dtype)]
    at.book.curves[result.tensor] = curve
    return results


def _as_table(curve: Curve | None, encoding: Encoding) -> Expr | None:
    """An 8-bit table is exact. A 16-bit one interpolates, and is used only if it stays within 1 LSB."""
    if curve is None or curve.values.data is None or curve.codes.dtype is not encoding.held.dtype:
        return None
    wanted = encoding.encode(curve.values.data)
    if curve.codes.dtype is DType.INT8:
        return curve.codes.then(quantized.lookup, wanted, encoding.held)
    entries = np.append(wanted[:: 1 << tables.FRACTION_BITS], wanted[-1])
    entries[-1] = np.clip(2 * wanted[-1] - wanted[-2], *DType.INT16.range)
    found = tables.interpolate_int16(np.arange(-32768, 32768), entries) / (1 << tables.FRACTION_BITS)
    if np.abs(np.floor(found + 0.5) - wanted).max() > 1:
        return None
    result = curve.codes.then(quantized.interpolated, entries, rescaling.Codes(DType.INT16))
    return described(result, encoding.held.quantization)


def _code_type(zero_point: Expr | None, output_dtype: int, default: DType = DType.UINT8) -> DType:
    if zero_point:
        return zero_point.dtype
    return held_type(widened_type(output_dtype, "the result")) if output_dtype else default


def _along(parameter: Expr, x: Expr, axis: int, block_size: int) -> Expr:
    """A scale or zero point for the tensor, each index of an axis or each block, shaped to broadcast."""
    if parameter.size == 1:
        return parameter.reshape()
    axis = x.axis(axis)
    if not block_size:
        return parameter.reshape(*(extent if index == axis else 1 for index, extent in enumerate(x.shape)))
    if parameter.data is None:
        refuse("the parameters of blocks must be constant")
    return parameter.constant(parameter.data.take(np.arange(x.shape[axis]) // block_size, axis))
