"""Recipes for quantised layers without weights. Each operand carries its `quantization`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from npu_sim.fixedpoint import functions
from npu_sim.fixedpoint.arithmetic import Method, Rule
from npu_sim.fixedpoint.floats import Ties, round_to_whole
from npu_sim.fixedpoint.multiplier import to_multiplier
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.tables import balanced_table
from npu_sim.formats.kit import newton
from npu_sim.formats.kit.emit import clamp, elementwise, reduce, same_rank
from npu_sim.formats.kit.geometry import pool
from npu_sim.formats.kit.rescaling import (
    Codes,
    centred,
    dequantize,
    multiply,
    quantize,
    rescale,
    saturate,
    scale_of,
)
from npu_sim.formats.kit.weighted import zero_point
from npu_sim.ir import DType, GraphBuilder, Primitive, Tensor, ops, require
from npu_sim.ir.ops import rules

INT8_CODES = np.arange(-128, 128)


def add(
    builder: GraphBuilder, left: Tensor, right: Tensor, rule: Rule, output: Codes, *, subtract: bool = False
) -> Tensor:
    """The operands broadcast."""
    operator = ops.Sub() if subtract else ops.Add()
    recipe = {Method.WEIGHTED: _weighted_sum, Method.FLOAT: in_floats}.get(rule.method, _aligned_sum)
    return recipe(builder, operator, same_rank(builder, left, right), rule, output)


def mul(builder: GraphBuilder, left: Tensor, right: Tensor, rule: Rule, output: Codes) -> Tensor:
    """The operands broadcast."""
    operands = same_rank(builder, left, right)
    if zero_point(left) or zero_point(right) or left.dtype is not right.dtype:
        operands = [centred(builder, operand) for operand in operands]
    real = rule.real_scale(scale_of(left), scale_of(right), output.scale)
    return rescale(builder, builder.add(ops.Mul(), *operands), real, rule, output)


def divide(builder: GraphBuilder, left: Tensor, right: Tensor, output: Codes) -> Tensor:
    """TFLite's int8 quotient: the normalised dividend times a fixed-point reciprocal."""
    step = partial(elementwise, builder)
    real = scale_of(left) / (scale_of(right) * output.scale)
    require(2**-16 < real < 2**22, f"the scales give a factor of {real}, not 2**-16 to 2**22")
    multiplier, shift = to_multiplier(real)
    dividend, divisor = (centred(builder, side) for side in same_rank(builder, left, right))
    dividend = step(ops.Select(), step(ops.Greater(), 0, divisor), step(ops.Negate(), dividend), dividend)
    divisor = step(ops.Maximum(), step(ops.Abs(), divisor), 1)
    signs = step(ops.ArithmeticRightShift(), dividend, 31)
    spare = [
        step(ops.Sub(), step(ops.Clz(), side), 1)
        for side in (step(ops.BitwiseXor(), dividend, signs), divisor)
    ]
    inverse = newton.reciprocal(builder, step(ops.LogicalLeftShift(), divisor, spare[1]))
    quotient = step(ops.Mul(31), step(ops.LogicalLeftShift(), dividend, spare[0]), inverse)
    bits = step(ops.Add(), step(ops.Sub(), *spare), shift - 1)
    steps = newton.shift_right(builder, step(ops.Mul(31), quotient, multiplier), bits)
    return multiply(builder, steps, 1 << 14, 14, output=output, scale32=False)


def l2_normalize(builder: GraphBuilder, data: Tensor) -> Tensor:
    """int8 rows of unit length, at a scale of 1/128."""
    rules.require_type(data.type, (DType.INT8,))
    step, values = partial(elementwise, builder), centred(builder, data)
    energy = reduce(builder, ops.ReduceSum(0), step(ops.Mul(), values, values), [-1])
    multiplier, bits = newton.inverse_sqrt(builder, energy)
    left = step(ops.Maximum(), step(ops.Sub(), 7, bits), 0)
    product = step(ops.Mul(31), step(ops.LogicalLeftShift(), values, left), multiplier)
    return saturate(builder, newton.shift_right(builder, product, step(ops.Sub(), bits, 7)), DType.INT8)


def aligned(builder: GraphBuilder, data: Tensor, real: float, headroom: int, rule: Rule) -> Tensor:
    """int32 `((code - zero_point) << headroom) * real`, for a `real` below 1."""
    multiplier, shift = rule.factors(real)
    if rule.rounding is not Rounding.DOUBLE or shift <= 31:
        return multiply(builder, data, multiplier, shift - headroom, input_zp=zero_point(data))
    # The first rounding is at bit 31 of the shifted value's product, where no single RESCALE has one.
    # The second RESCALE's multiplier is so near to 1 that its own first rounding changes nothing.
    first = multiply(builder, data, multiplier, 31 - headroom, input_zp=zero_point(data))
    return multiply(builder, first, functions.ONE, shift, Rounding.DOUBLE)


def in_floats(
    builder: GraphBuilder, operator: Primitive, operands: Sequence[Tensor], rule: Rule, output: Codes
) -> Tensor:
    reals = elementwise(builder, operator, *(dequantize(builder, operand) for operand in operands))
    return quantize(builder, reals, output, ties_of(rule))


def average_pool(
    builder: GraphBuilder, operator: ops.AvgPool2d, data: Tensor, rule: Rule, output: Codes
) -> Tensor:
    """By Method.DIVIDED the codes are averaged as they are, about the operator's own zero points."""
    if rule.method is Method.DIVIDED:
        return clamp(builder, pool(builder, operator, data), output.low, output.high)
    reals = pool(builder, replace(operator, input_zp=0, output_zp=0), dequantize(builder, data))
    return quantize(builder, reals, output, ties_of(rule))


def total(builder: GraphBuilder, data: Tensor, axes: Sequence[int], rule: Rule, output: Codes) -> Tensor:
    """The sum along `axes`, which stay with an extent of 1."""
    sums = reduce(builder, ops.ReduceSum(0), centred(builder, data), axes)
    return rescale(builder, sums, rule.real_scale(scale_of(data), 1.0, output.scale), rule, output)


def mean(builder: GraphBuilder, data: Tensor, axes: Sequence[int], rule: Rule, output: Codes) -> Tensor:
    """The mean along `axes`, which stay with an extent of 1."""
    sums = reduce(builder, ops.ReduceSum(0), centred(builder, data), axes)
    count = data.type.size // sums.type.size
    if rule.rounding.uses_floats:
        real = rule.real_scale(float(rule.real_scale(scale_of(data), 1.0, output.scale)), 1 / count, 1.0)
        return rescale(builder, sums, real, rule, output)
    # TFLite divides the finished multiplier by the count, and truncates.
    multiplier, shift = rule.factors(float(rule.real_scale(scale_of(data), 1.0, output.scale)))
    extra = min(count.bit_length() - 1, 62 - shift)
    return multiply(builder, sums, (multiplier << extra) // count, shift + extra, rule.rounding, output)


def lookup(builder: GraphBuilder, data: Tensor, results: np.ndarray, output: Codes) -> Tensor:
    """A table from int8 to int8. `results` holds the unsaturated output code for each of INT8_CODES."""
    require(data.dtype is output.dtype is DType.INT8, f"a table cannot take {data.dtype} to {output.dtype}")
    entries = np.clip(np.nan_to_num(results), max(output.low, -128), min(output.high, 127))
    table = ops.Table(tuple(entries.astype(np.int64).tolist()))
    return builder.add(table, data, quantization=output.quantization)


def tabulated(
    builder: GraphBuilder,
    data: Tensor,
    function: Callable[[np.ndarray], np.ndarray],
    output: Codes,
    ties: Ties = Ties.EVEN,
) -> Tensor:
    """A real function as a table: of every int8 code in float32, or interpolated for int16."""
    if data.dtype is DType.INT16:
        entries = balanced_table(function, scale_of(data), zero_point(data), output.scale, np.float32)
        return interpolated(builder, data, entries, output)
    with np.errstate(all="ignore"):
        reals = np.float32(scale_of(data)) * (INT8_CODES - zero_point(data)).astype(np.float32)
        steps = np.asarray(function(reals.astype(np.float64)), np.float32) / np.float32(output.scale)
    return lookup(builder, data, round_to_whole(steps.astype(np.float64), ties) + output.zero_point, output)


def interpolated(builder: GraphBuilder, data: Tensor, entries: np.ndarray, output: Codes) -> Tensor:
    """Look int16 values up in 513 entries, and round the 7 fraction bits away with ties up."""
    return multiply(
        builder, builder.add(ops.Table(tuple(entries.tolist())), data), 1 << 30, 37, output=output
    )


def ties_of(rule: Rule) -> Ties:
    return Ties.EVEN if rule.rounding in (Rounding.FLOAT32_EVEN, Rounding.HALF_EVEN) else Ties.AWAY


def _aligned_sum(
    builder: GraphBuilder, operator: Primitive, operands: Sequence[Tensor], rule: Rule, output: Codes
) -> Tensor:
    headroom = 20 if operands[0].dtype is DType.INT8 else 15
    common = 2 * max(map(scale_of, operands))
    terms = [
        aligned(builder, operand, float(rule.real_scale(scale_of(operand), 1.0, common)), headroom, rule)
        for operand in operands
    ]
    real = rule.real_scale(common, 1.0, output.scale * 2**headroom)
    return rescale(builder, builder.add(operator, *terms), real, rule, output)


def _weighted_sum(
    builder: GraphBuilder, operator: Primitive, operands: Sequence[Tensor], rule: Rule, output: Codes
) -> Tensor:
    reals = [float(rule.real_scale(scale_of(operand), 1.0, output.scale)) for operand in operands]
    shift = 21 - math.frexp(max(reals))[1]
    terms = [
        multiply(builder, operand, round(math.ldexp(real, shift)) << 9, 9, input_zp=zero_point(operand))
        for operand, real in zip(operands, reals, strict=True)
    ]
    return rescale(builder, builder.add(operator, *terms), 2.0**-shift, rule, output)
