"""gemmlowp's functions of int32 fixed-point numbers as operators, for arguments that no table can span.

Qm has m integer bits and 31 - m fraction bits. `fixedpoint.functions` has the same on arrays.
"""

import math
from functools import partial

from npu_sim.fixedpoint import functions
from npu_sim.fixedpoint.functions import ONE, q0
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.kit.emit import elementwise
from npu_sim.formats.kit.rescaling import multiply, shifted
from npu_sim.ir import GraphBuilder, Tensor, ops

_TIMES = ops.Mul(31)
_FOURTH_ROOT_OF_2 = 2**0.25


def reciprocal(builder: GraphBuilder, half: Tensor) -> Tensor:
    """Q0 `0.5 / half`, for Q0 values from 0.5 to 1."""
    step = partial(elementwise, builder)
    intercept, slope = functions.NEWTON_START
    x = step(ops.Add(), step(_TIMES, half, slope), intercept)
    for _ in range(functions.NEWTON_STEPS):
        error = step(ops.Sub(), 1 << 29, step(_TIMES, half, x))
        x = step(ops.Add(), x, _shift_left(builder, step(_TIMES, x, error), 2))
    return _double(builder, x)


def inverse_sqrt(builder: GraphBuilder, values: Tensor) -> tuple[Tensor, Tensor]:
    """A Q0 multiplier and a further right shift that stand for 1 / sqrt(value), for values below 2**29."""
    step = partial(elementwise, builder)
    values, is_tiny = step(ops.Maximum(), values, 2), step(ops.Greater(), 2, values)
    pairs = step(ops.ArithmeticRightShift(), step(ops.Sub(), step(ops.Clz(), values), 3), 1)
    normalised = step(ops.LogicalLeftShift(), values, step(ops.Add(), pairs, pairs))
    half = step(ops.ArithmeticRightShift(True), step(ops.ArithmeticRightShift(), normalised, 1), 1)
    x = builder.constant(1 << 28, values.dtype)
    for _ in range(functions.INVERSE_SQRT_STEPS):
        cube = step(ops.Mul(), step(_TIMES, step(_TIMES, x, x), x), 1 << 6)
        x = step(ops.Mul(), step(ops.Sub(), step(_TIMES, x, 3 << 27), step(_TIMES, half, cube)), 1 << 3)
    left = step(ops.Maximum(), step(ops.Sub(), pairs, 11), 0)
    multiplier = step(ops.LogicalLeftShift(), step(_TIMES, x, q0(math.sqrt(0.5))), left)
    return step(ops.Select(), is_tiny, ONE, multiplier), step(ops.Maximum(), step(ops.Sub(), 11, pairs), 0)


def log(builder: GraphBuilder, values: Tensor, integer_bits: int) -> Tensor:
    """Q5 logarithms of values that are at least 1, as a Q6 count of octaves and a rational function.

    The value is normalised twice, half an octave apart, and the form that is nearer to 2**-0.25 is kept.
    """
    step, root_half = partial(elementwise, builder), q0(math.sqrt(0.5))
    spare = [step(ops.Sub(), step(ops.Clz(), side), 1) for side in (values, step(_TIMES, values, root_half))]
    first = _double(builder, step(_TIMES, step(ops.LogicalLeftShift(), values, spare[0]), root_half))
    second = step(ops.LogicalLeftShift(), values, spare[0])
    second = step(ops.Select(), step(ops.Equal(), *spare), second, ONE)
    r = step(ops.Minimum(), first, second)
    octaves = [
        step(ops.Sub(), (integer_bits << 25) - (quarters << 23), step(ops.LogicalLeftShift(), bits, 25))
        for bits, quarters in zip(spare, (3, 1), strict=True)
    ]
    whole = step(_TIMES, step(ops.Maximum(), *octaves), q0(math.log(2)))
    return step(ops.Mul(), step(ops.Add(), whole, _log_near_centre(builder, r)), 2)


def shift_right(builder: GraphBuilder, values: Tensor, bits: Tensor) -> Tensor:
    """Ties go away from zero. A negative count is 0, and one above 31 gives 0."""
    step = partial(elementwise, builder)
    count = step(ops.Minimum(), step(ops.Maximum(), bits, 0), 31)
    size = step(ops.ArithmeticRightShift(True), step(ops.Abs(), values), count)
    size = step(ops.Select(), step(ops.Greater(), bits, 31), 0, size)
    return step(ops.Select(), step(ops.Greater(), 0, values), step(ops.Negate(), size), size)


def _log_near_centre(builder: GraphBuilder, r: Tensor) -> Tensor:
    """Q6 log(r / 2**-0.25), for a Q0 `r` from the square root of a half to 1."""
    step, centre = partial(elementwise, builder), q0(1 / _FOURTH_ROOT_OF_2)
    offset = step(ops.Sub(), r, centre)
    p = step(ops.Add(), step(ops.ArithmeticRightShift(True), offset, 1), centre)
    q = step(ops.Add(), offset, offset)
    square = step(_TIMES, q, q)
    cubic = step(_TIMES, step(_TIMES, q, square), q0(11 / 240 * _FOURTH_ROOT_OF_2))
    numerator = multiply(builder, step(ops.Add(), step(_TIMES, q, r), cubic), ONE, 37, Rounding.DOUBLE)
    inner = step(ops.Add(), step(_TIMES, square, q0(_FOURTH_ROOT_OF_2 / 20)), q)
    inner = step(ops.Add(), inner, q0(2 / _FOURTH_ROOT_OF_2 - _FOURTH_ROOT_OF_2))
    excess = step(ops.Add(), step(_TIMES, p, inner), step(_TIMES, q, q0(_FOURTH_ROOT_OF_2 / 4)))
    half = step(ops.Add(), step(ops.ArithmeticRightShift(), excess, 1), 1 << 30)
    return step(_TIMES, numerator, reciprocal(builder, half))


def _shift_left(builder: GraphBuilder, values: Tensor, bits: int) -> Tensor:
    """The values must stay below 2**29."""
    return shifted(builder, values, bits)


def _double(builder: GraphBuilder, values: Tensor) -> Tensor:
    """Saturating, for values that are not negative."""
    step = partial(elementwise, builder)
    return step(ops.Add(), values, step(ops.Minimum(), values, step(ops.Sub(), ONE, values)))
