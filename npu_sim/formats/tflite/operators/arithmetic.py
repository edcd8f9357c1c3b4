"""Elementwise operators of two or more inputs, and plain functions of floats and integers."""

import functools
import math
from functools import partial

from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.kit import floats, quantized
from npu_sim.formats.kit.expression import Expr, elementwise, same_rank, select
from npu_sim.formats.kit.rescaling import centred, multiply, rescale, saturate, shifted
from npu_sim.formats.tflite.context import Lowering, OperatorContext, is_quantized, lowers
from npu_sim.ir import DType, Primitive, ops, require

_COMPARISON_HEADROOM = 8
_POWER_OF_TWO_SLACK = 1e-3
"""How near to a whole number LiteRT wants the logarithm of a scale."""


def _pair(context: OperatorContext) -> tuple[Expr, Expr]:
    left, right = same_rank(context.input(0), context.input(1))
    require(left.dtype is right.dtype, f"the inputs must have one type, not {left.dtype} and {right.dtype}")
    return left, right


def _plain(context: OperatorContext, operator: Primitive) -> Expr:
    """Apply `operator` to unquantised values. int8 and int16 are widened, because TOSA computes on int32."""
    left, right = _pair(context)
    if left.dtype not in (DType.INT8, DType.INT16):
        return left.map(operator, right)
    result = elementwise(operator, *(shifted(side) for side in (left, right)))
    return result if result.dtype is DType.BOOL else saturate(result, left.dtype)


@lowers("ADD", "SUB")
def _add(context: OperatorContext, data: Expr) -> Expr:
    subtract = context.operator.kind == "SUB"
    if not is_quantized(data):
        return context.activated(_plain(context, ops.Sub() if subtract else ops.Add()))
    if shifts := _power_of_two_shifts(context):
        terms = (
            multiply(side, 1 << 14, 14 + shift, Rounding.HALF_AWAY, scale32=False)
            for side, shift in zip(_pair(context), shifts, strict=True)
        )
        total = elementwise(ops.Sub() if subtract else ops.Add(), *terms)
        return context.activated(saturate(total, DType.INT16))
    return quantized.add(*_pair(context), context.rule(), context.output, subtract=subtract)


def _power_of_two_shifts(context: OperatorContext) -> list[int]:
    """The right shift of each input in LiteRT's older int16 kernel; none where that kernel does not apply.

    It rounds the finer input before the sum, where the general kernel rounds the sum.
    """
    if not (context.rule().shifts_powers_of_two and context.option("potScaleInt16")):
        return []
    left, right = _pair(context)
    *inputs, output = exponents = [math.log2(side.scale) for side in (left, right, context.output)]
    if any(abs(exponent - round(exponent)) >= _POWER_OF_TWO_SLACK for exponent in exponents):
        return []
    shifts = [round(output) - round(exponent) for exponent in inputs]
    return shifts if min(shifts) == 0 else []


@lowers("ADD_N")
def _add_n(context: OperatorContext) -> Expr:
    terms = context.inputs()
    if not is_quantized(terms[0]):
        return functools.reduce(Expr.__add__, terms)
    # The kernel takes the zero point away once more than there are inputs. All have one scale.
    values = [centred(term) for term in terms]
    total = functools.reduce(Expr.__add__, values, context.new_constant(-terms[0].zero_point, DType.INT32))
    real = terms[0].scale / 2**19 / context.output.scale
    return rescale(total * 2**19, real, context.rule(), context.output)


@lowers("CUMSUM")
def _cumulative_sum(context: OperatorContext, data: Expr) -> Expr:
    axis = data.axis(context.integers(1, 1)[0])
    form = {name: bool(context.option(name)) for name in ("exclusive", "reverse")}
    if not is_quantized(data):
        return floats.cumulative_sum(data, axis, **form)
    # As in ADD_N, the kernel takes the zero point away once more than there are terms.
    total = floats.cumulative_sum(centred(data), axis, **form) - data.zero_point
    return rescale(total * 2**19, data.scale / 2**19 / context.output.scale, context.rule(), context.output)


@lowers("MUL")
def _mul(context: OperatorContext) -> Expr:
    if not is_quantized(context.input()):
        return context.activated(_plain(context, ops.Mul()))
    return quantized.mul(*_pair(context), context.rule(), context.output)


@lowers("DIV")
def _div(context: OperatorContext) -> Expr:
    left, right = _pair(context)
    if is_quantized(left):
        return quantized.divide(left, right, context.output)
    return context.activated(_plain(context, ops.Divide() if left.dtype.is_float else ops.IntDiv()))


@lowers("FLOOR_DIV")
def _floor_div(context: OperatorContext) -> Expr:
    left, right = _pair(context)
    if left.dtype.is_float:
        return (left / right).map(ops.Floor())
    dtype = left.dtype
    left, right = (side.cast(DType.INT32) if dtype.bits < 32 else side for side in (left, right))
    quotient = left.map(ops.IntDiv(), right)
    # INTDIV truncates, which is one too high where it overshoots in the direction of the divisor.
    product = quotient * right
    over, under = product > left, left > product
    too_high = over.where(right > 0, under)
    return (quotient - too_high.cast(left.dtype)).cast(dtype)


@lowers("FLOOR_MOD")
def _floor_mod(context: OperatorContext) -> Expr:
    left, right = _pair(context)
    return left - _floor_div(context) * right


@lowers("SQUARED_DIFFERENCE")
def _squared_difference(context: OperatorContext) -> Expr:
    left, right = _pair(context)
    if not is_quantized(left):
        difference = left - right
        return difference * difference
    headroom, common = 7 if left.dtype is DType.INT8 else 0, 2 * max(left.scale, right.scale)
    terms = (quantized.aligned(side, side.scale / common, headroom, context.rule()) for side in (left, right))
    difference = elementwise(ops.Sub(), *terms)
    real = common * common / (4**headroom * context.output.scale)
    return rescale(difference * difference, real, context.rule(), context.output)


def _compare(operator: Primitive, *, swap: bool = False, negate: bool = False) -> Lowering:
    def lower(context: OperatorContext) -> Expr:
        sides = list(_pair(context))
        if sides[0].dtype is DType.INT8 and is_quantized(sides[0]):
            rule = context.rule()
            sides = [quantized.aligned(s, s.scale, _COMPARISON_HEADROOM, rule) for s in sides]
        elif not sides[0].dtype.is_float and sides[0].dtype.bits < 32:
            sides = [side.cast(DType.INT32) for side in sides]
        result = elementwise(operator, *(reversed(sides) if swap else sides))
        return result.map(ops.LogicalNot()) if negate else result

    return lower


def _direct(operator: Primitive) -> Lowering:
    return lambda context: elementwise(operator, *context.inputs())


@lowers("SELECT", "SELECT_V2")
def _select(context: OperatorContext) -> Expr:
    """The first version takes a vector of conditions as one for each row."""
    condition, chosen = context.input(0), context.input(1)
    if context.operator.kind == "SELECT" and condition.rank == 1:
        condition = condition.reshape(-1, *[1] * (chosen.rank - 1))
    return select(condition, chosen, context.input(2))


lowers("MAXIMUM")(partial(_plain, operator=ops.Maximum()))
lowers("MINIMUM")(partial(_plain, operator=ops.Minimum()))
lowers("EQUAL")(_compare(ops.Equal()))
lowers("NOT_EQUAL")(_compare(ops.Equal(), negate=True))
lowers("GREATER")(_compare(ops.Greater()))
lowers("GREATER_EQUAL")(_compare(ops.GreaterEqual()))
lowers("LESS")(_compare(ops.Greater(), swap=True))
lowers("LESS_EQUAL")(_compare(ops.GreaterEqual(), swap=True))
lowers("LOGICAL_AND")(_direct(ops.LogicalAnd()))
lowers("LOGICAL_OR")(_direct(ops.LogicalOr()))
lowers("LOGICAL_NOT")(_direct(ops.LogicalNot()))
lowers("POW")(_direct(ops.Pow()))
lowers("CEIL")(_direct(ops.Ceil()))
lowers("FLOOR")(_direct(ops.Floor()))
lowers("ROUND")(_direct(ops.Round()))
