"""Elementwise operators of two or more inputs, and plain functions of floats and integers."""

import functools
import math
from functools import partial

from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.kit import quantized
from npu_sim.formats.kit.emit import cast, reshape, same_rank
from npu_sim.formats.kit.rescaling import centred, multiply, rescale, saturate, scale_of, shifted
from npu_sim.formats.kit.weighted import zero_point
from npu_sim.formats.tflite.call import Call, Lowering, is_quantized
from npu_sim.ir import DType, Primitive, Tensor, ops, require

_COMPARISON_HEADROOM = 8
_POWER_OF_TWO_SLACK = 1e-3
"""How near to a whole number LiteRT wants the logarithm of a scale."""


def _pair(call: Call) -> tuple[Tensor, Tensor]:
    left, right = same_rank(call.builder, call.input(0), call.input(1))
    require(left.dtype is right.dtype, f"the inputs must have one type, not {left.dtype} and {right.dtype}")
    return left, right


def _plain(call: Call, operator: Primitive) -> Tensor:
    """Narrow integers count as the numbers that they are, and are widened for TOSA's sake."""
    left, right = _pair(call)
    if left.dtype not in (DType.INT8, DType.INT16):
        return call.step(operator, left, right)
    result = call.step(operator, *(shifted(call.builder, side) for side in (left, right)))
    return result if result.dtype is DType.BOOL else saturate(call.builder, result, left.dtype)


def _add(call: Call, subtract: bool = False) -> Tensor:
    if not is_quantized(call.input()):
        return call.activated(_plain(call, ops.Sub() if subtract else ops.Add()))
    if shifts := _power_of_two_shifts(call):
        terms = (
            multiply(call.builder, side, 1 << 14, 14 + shift, Rounding.HALF_AWAY, scale32=False)
            for side, shift in zip(_pair(call), shifts, strict=True)
        )
        total = call.step(ops.Sub() if subtract else ops.Add(), *terms)
        return call.activated(saturate(call.builder, total, DType.INT16))
    return quantized.add(call.builder, *_pair(call), call.rule(), call.output, subtract=subtract)


def _power_of_two_shifts(call: Call) -> list[int]:
    """The right shift of each input in LiteRT's older int16 kernel; none where that kernel does not apply.

    It rounds the finer input before the sum, where the general kernel rounds the sum.
    """
    if not (call.rule().shifts_powers_of_two and call.option("potScaleInt16")):
        return []
    *inputs, output = exponents = [math.log2(s) for s in (*map(scale_of, _pair(call)), call.output.scale)]
    if any(abs(exponent - round(exponent)) >= _POWER_OF_TWO_SLACK for exponent in exponents):
        return []
    shifts = [round(output) - round(exponent) for exponent in inputs]
    return shifts if min(shifts) == 0 else []


def _add_n(call: Call) -> Tensor:
    terms, add = call.inputs(), partial(call.step, ops.Add())
    if not is_quantized(terms[0]):
        return functools.reduce(add, terms)
    # The kernel takes the zero point away once more than there are inputs. All have one scale.
    values = [centred(call.builder, term) for term in terms]
    total = functools.reduce(add, values, call.builder.constant(-zero_point(terms[0]), DType.INT32))
    real = scale_of(terms[0]) / 2**19 / call.output.scale
    return rescale(call.builder, call.step(ops.Mul(), total, 2**19), real, call.rule(), call.output)


def _mul(call: Call) -> Tensor:
    if not is_quantized(call.input()):
        return call.activated(_plain(call, ops.Mul()))
    return quantized.mul(call.builder, *_pair(call), call.rule(), call.output)


def _div(call: Call) -> Tensor:
    left, right = _pair(call)
    if is_quantized(left):
        return quantized.divide(call.builder, left, right, call.output)
    return call.activated(_plain(call, ops.Divide() if left.dtype.is_float else ops.IntDiv()))


def _floor_div(call: Call) -> Tensor:
    left, right = _pair(call)
    if left.dtype.is_float:
        return call.step(ops.Floor(), call.step(ops.Divide(), left, right))
    dtype = left.dtype
    left, right = (
        cast(call.builder, side, DType.INT32) if dtype.bits < 32 else side for side in (left, right)
    )
    quotient = call.step(ops.IntDiv(), left, right)
    # INTDIV truncates, which is one too high where it overshoots in the direction of the divisor.
    product = call.step(ops.Mul(), quotient, right)
    over, under = call.step(ops.Greater(), product, left), call.step(ops.Greater(), left, product)
    too_high = call.step(ops.Select(), call.step(ops.Greater(), right, 0), over, under)
    return cast(call.builder, call.step(ops.Sub(), quotient, cast(call.builder, too_high, left.dtype)), dtype)


def _floor_mod(call: Call) -> Tensor:
    left, right = _pair(call)
    return call.step(ops.Sub(), left, call.step(ops.Mul(), _floor_div(call), right))


def _squared_difference(call: Call) -> Tensor:
    left, right = _pair(call)
    if not is_quantized(left):
        difference = call.step(ops.Sub(), left, right)
        return call.step(ops.Mul(), difference, difference)
    headroom, common = 7 if left.dtype is DType.INT8 else 0, 2 * max(scale_of(left), scale_of(right))
    terms = (
        quantized.aligned(call.builder, side, scale_of(side) / common, headroom, call.rule())
        for side in (left, right)
    )
    difference = call.builder.add(ops.Sub(), *terms)
    real = common * common / (4**headroom * call.output.scale)
    return rescale(call.builder, call.step(ops.Mul(), difference, difference), real, call.rule(), call.output)


def _compare(operator: Primitive, *, swap: bool = False, negate: bool = False) -> Lowering:
    def lower(call: Call) -> Tensor:
        sides = list(_pair(call))
        if sides[0].dtype is DType.INT8 and is_quantized(sides[0]):
            rule = call.rule()
            sides = [
                quantized.aligned(call.builder, s, scale_of(s), _COMPARISON_HEADROOM, rule) for s in sides
            ]
        elif not sides[0].dtype.is_float and sides[0].dtype.bits < 32:
            sides = [cast(call.builder, side, DType.INT32) for side in sides]
        result = call.step(operator, *(reversed(sides) if swap else sides))
        return call.step(ops.LogicalNot(), result) if negate else result

    return lower


def _direct(operator: Primitive) -> Lowering:
    return lambda call: call.step(operator, *call.inputs())


def _select(call: Call) -> Tensor:
    """The first version takes a vector of conditions as one for each row."""
    condition, chosen = call.input(0), call.input(1)
    if call.operator.kind == "SELECT" and condition.type.rank == 1:
        condition = reshape(call.builder, condition, (-1,) + (1,) * (chosen.type.rank - 1))
    return call.step(ops.Select(), condition, chosen, call.input(2))


LOWERINGS: dict[str, Lowering] = {
    "ADD": _add,
    "SUB": partial(_add, subtract=True),
    "ADD_N": _add_n,
    "MUL": _mul,
    "DIV": _div,
    "FLOOR_DIV": _floor_div,
    "FLOOR_MOD": _floor_mod,
    "SQUARED_DIFFERENCE": _squared_difference,
    "MAXIMUM": partial(_plain, operator=ops.Maximum()),
    "MINIMUM": partial(_plain, operator=ops.Minimum()),
    "EQUAL": _compare(ops.Equal()),
    "NOT_EQUAL": _compare(ops.Equal(), negate=True),
    "GREATER": _compare(ops.Greater()),
    "GREATER_EQUAL": _compare(ops.GreaterEqual()),
    "LESS": _compare(ops.Greater(), swap=True),
    "LESS_EQUAL": _compare(ops.GreaterEqual(), swap=True),
    "LOGICAL_AND": _direct(ops.LogicalAnd()),
    "LOGICAL_OR": _direct(ops.LogicalOr()),
    "LOGICAL_NOT": _direct(ops.LogicalNot()),
    "POW": _direct(ops.Pow()),
    "CEIL": _direct(ops.Ceil()),
    "FLOOR": _direct(ops.Floor()),
    "ROUND": _direct(ops.Round()),
    "SELECT": _select,
    "SELECT_V2": _select,
}
