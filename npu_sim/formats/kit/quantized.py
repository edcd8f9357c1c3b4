"""Recipes for quantised layers without weights. Each operand carries its `quantization`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from npu_sim.fixedpoint import functions
from npu_sim.fixedpoint.arithmetic import Method, Rule
from npu_sim.fixedpoint.floats import Ties, round_to_whole
from npu_sim.fixedpoint.multiplier import to_multiplier
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.tables import balanced_table
from npu_sim.formats.kit import newton
from npu_sim.formats.kit.expression import Expr, elementwise, same_rank, select
from npu_sim.formats.kit.geometry import pool
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.formats.kit.rescaling import centred, dequantize, multiply, quantize, rescale, saturate
from npu_sim.ir import DType, Primitive, ops, require
from npu_sim.ir.ops import rules

INT8_CODES = np.arange(-128, 128)


def add(left: Expr, right: Expr, rule: Rule, output: QuantizedType, *, subtract: bool = False) -> Expr:
    """The operands broadcast."""
    operator = ops.Sub() if subtract else ops.Add()
    recipe = {Method.WEIGHTED: _weighted_sum, Method.FLOAT: in_floats}.get(rule.method, _aligned_sum)
    return recipe(operator, same_rank(left, right), rule, output)


def mul(left: Expr, right: Expr, rule: Rule, output: QuantizedType) -> Expr:
    """The operands broadcast."""
    operands = same_rank(left, right)
    if left.zero_point or right.zero_point or left.dtype is not right.dtype:
        operands = [centred(operand) for operand in operands]
    real = rule.real_scale(left.scale, right.scale, output.scale)
    return rescale(operands[0].emit(ops.Mul(), operands[1]), real, rule, output)


def divide(left: Expr, right: Expr, output: QuantizedType) -> Expr:
    """TFLite's int8 quotient: the normalised dividend times a fixed-point reciprocal."""
    real = left.scale / (right.scale * output.scale)
    require(2**-16 < real < 2**22, f"the scales give a factor of {real}, not 2**-16 to 2**22")
    multiplier, shift = to_multiplier(real)
    dividend, divisor = (centred(side) for side in same_rank(left, right))
    dividend = select(divisor < 0, -dividend, dividend)
    divisor = divisor.map(ops.Abs()).maximum(1)
    signs = dividend >> 31
    sign_bits = [side.map(ops.Clz()) - 1 for side in (dividend.map(ops.BitwiseXor(), signs), divisor)]
    inverse = newton.reciprocal(divisor << sign_bits[1])
    quotient = (dividend << sign_bits[0]).high_mul(inverse)
    bits = sign_bits[0] - sign_bits[1] + (shift - 1)
    steps = newton.shift_right(quotient.high_mul(multiplier), bits)
    return multiply(steps, 1 << 14, 14, output=output, scale32=False)


def l2_normalize(data: Expr) -> Expr:
    """int8 rows of unit length, at a scale of 1/128."""
    rules.require_type(data.type, (DType.INT8,))
    values = centred(data)
    energy = (values * values).reduce(ops.ReduceSum, [-1])
    multiplier, bits = newton.inverse_sqrt(energy)
    left = (7 - bits).maximum(0)
    product = (values << left).high_mul(multiplier)
    return saturate(newton.shift_right(product, bits - 7), DType.INT8)


def aligned(data: Expr, real: float, headroom: int, rule: Rule) -> Expr:
    """int32 `((code - zero_point) << headroom) * real`, for a `real` below 1."""
    multiplier, shift = rule.factors(real)
    if rule.rounding is not Rounding.DOUBLE or shift <= 31:
        return multiply(data, multiplier, shift - headroom, input_zp=data.zero_point)
    # The first rounding is at bit 31 of the shifted value's product, where no single RESCALE has one.
    # The second RESCALE's multiplier is so near to 1 that its own first rounding changes nothing.
    first = multiply(data, multiplier, 31 - headroom, input_zp=data.zero_point)
    return multiply(first, functions.ONE, shift, Rounding.DOUBLE)


def in_floats(operator: Primitive, operands: Sequence[Expr], rule: Rule, output: QuantizedType) -> Expr:
    reals = elementwise(operator, *(dequantize(operand) for operand in operands))
    return quantize(reals, output, ties_of(rule))


def average_pool(operator: ops.AvgPool2d, data: Expr, rule: Rule, output: QuantizedType) -> Expr:
    """Method.DIVIDED averages the integers directly, with the operator's zero points. Others use floats."""
    if rule.method is Method.DIVIDED:
        return pool(operator, data).clamp(output.low, output.high)
    reals = pool(replace(operator, input_zp=0, output_zp=0), dequantize(data))
    return quantize(reals, output, ties_of(rule))


def total(data: Expr, axes: Sequence[int], rule: Rule, output: QuantizedType) -> Expr:
    """The sum along `axes`, which stay with an extent of 1."""
    sums = centred(data).reduce(ops.ReduceSum, axes)
    return rescale(sums, rule.real_scale(data.scale, 1.0, output.scale), rule, output)


def mean(data: Expr, axes: Sequence[int], rule: Rule, output: QuantizedType) -> Expr:
    """The mean along `axes`, which stay with an extent of 1."""
    sums = centred(data).reduce(ops.ReduceSum, axes)
    count = data.size // sums.size
    if rule.rounding.uses_floats:
        real = rule.real_scale(float(rule.real_scale(data.scale, 1.0, output.scale)), 1 / count, 1.0)
        return rescale(sums, real, rule, output)
    # TFLite divides the finished multiplier by the count, and truncates.
    multiplier, shift = rule.factors(float(rule.real_scale(data.scale, 1.0, output.scale)))
    extra = min(count.bit_length() - 1, 62 - shift)
    return multiply(sums, (multiplier << extra) // count, shift + extra, rule.rounding, output)


def lookup(data: Expr, results: np.ndarray, output: QuantizedType) -> Expr:
    """A table from int8 to int8. `results` holds the unsaturated output code for each of INT8_CODES."""
    require(data.dtype is output.dtype is DType.INT8, f"a table cannot take {data.dtype} to {output.dtype}")
    entries = np.clip(np.nan_to_num(results), max(output.low, -128), min(output.high, 127))
    table = ops.Table(tuple(entries.astype(np.int64).tolist()))
    return data.emit(table, quantization=output.quantization)


def tabulated(
    data: Expr,
    function: Callable[[np.ndarray], np.ndarray],
    output: QuantizedType,
    ties: Ties = Ties.EVEN,
) -> Expr:
    """A real function as a table: of every int8 code in float32, or interpolated for int16."""
    if data.dtype is DType.INT16:
        entries = balanced_table(function, data.scale, data.zero_point, output.scale, np.float32)
        return interpolated(data, entries, output)
    with np.errstate(all="ignore"):
        reals = np.float32(data.scale) * (INT8_CODES - data.zero_point).astype(np.float32)
        steps = np.asarray(function(reals.astype(np.float64)), np.float32) / np.float32(output.scale)
    return lookup(data, round_to_whole(steps.astype(np.float64), ties) + output.zero_point, output)


def interpolated(data: Expr, entries: np.ndarray, output: QuantizedType) -> Expr:
    """Look int16 values up in 513 entries, and round the 7 fraction bits away with ties up."""
    return multiply(data.emit(ops.Table(tuple(entries.tolist()))), 1 << 30, 37, output=output)


def ties_of(rule: Rule) -> Ties:
    return Ties.EVEN if rule.rounding in (Rounding.FLOAT32_EVEN, Rounding.HALF_EVEN) else Ties.AWAY


def _aligned_sum(operator: Primitive, operands: Sequence[Expr], rule: Rule, output: QuantizedType) -> Expr:
    headroom = 20 if operands[0].dtype is DType.INT8 else 15
    common = 2 * max(operand.scale for operand in operands)
    terms = [
        aligned(operand, float(rule.real_scale(operand.scale, 1.0, common)), headroom, rule)
        for operand in operands
    ]
    real = rule.real_scale(common, 1.0, output.scale * 2**headroom)
    return rescale(elementwise(operator, *terms), real, rule, output)


def _weighted_sum(operator: Primitive, operands: Sequence[Expr], rule: Rule, output: QuantizedType) -> Expr:
    reals = [float(rule.real_scale(operand.scale, 1.0, output.scale)) for operand in operands]
    shift = 21 - math.frexp(max(reals))[1]
    terms = [
        multiply(operand, round(math.ldexp(real, shift)) << 9, 9, input_zp=operand.zero_point)
        for operand, real in zip(operands, reals, strict=True)
    ]
    return rescale(elementwise(operator, *terms), 2.0**-shift, rule, output)
