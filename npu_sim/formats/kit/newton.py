"""gemmlowp's functions of int32 fixed-point numbers as operators, for arguments that no table can span.

Qm has m integer bits and 31 - m fraction bits. `fixedpoint.functions` has the same on arrays.
"""

import math

from npu_sim.fixedpoint import functions
from npu_sim.fixedpoint.functions import ONE, q0
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.kit.expression import Expr, elementwise, select
from npu_sim.formats.kit.rescaling import multiply, shifted
from npu_sim.ir import ops

_FOURTH_ROOT_OF_2 = 2**0.25


def reciprocal(half: Expr) -> Expr:
    """Q0 `0.5 / half`, for Q0 values from 0.5 to 1."""
    intercept, slope = functions.NEWTON_START
    x = half.high_mul(slope) + intercept
    for _ in range(functions.NEWTON_STEPS):
        error = (1 << 29) - half.high_mul(x)
        x = x + shifted(x.high_mul(error), 2)
    return _double(x)


def inverse_sqrt(values: Expr) -> tuple[Expr, Expr]:
    """A Q0 multiplier and a further right shift that stand for 1 / sqrt(value), for values below 2**29."""
    values, is_tiny = values.maximum(2), values < 2
    pairs = (values.map(ops.Clz()) - 3) >> 1
    normalised = values << (pairs + pairs)
    half = (normalised >> 1).map(ops.ArithmeticRightShift(True), 1)
    x = values.constant(1 << 28)
    for _ in range(functions.INVERSE_SQRT_STEPS):
        cube = x.high_mul(x).high_mul(x) * (1 << 6)
        x = (x.high_mul(3 << 27) - half.high_mul(cube)) * (1 << 3)
    left = (pairs - 11).maximum(0)
    multiplier = x.high_mul(q0(math.sqrt(0.5))) << left
    return select(is_tiny, ONE, multiplier), (11 - pairs).maximum(0)


def log(values: Expr, integer_bits: int) -> Expr:
    """Q5 logarithms of values that are at least 1, as a Q6 count of octaves and a rational function.

    The value is normalised twice, half an octave apart, and the form that is nearer to 2**-0.25 is kept.
    """
    root_half = q0(math.sqrt(0.5))
    sign_bits = [side.map(ops.Clz()) - 1 for side in (values, values.high_mul(root_half))]
    first = _double((values << sign_bits[0]).high_mul(root_half))
    second = (values << sign_bits[0]).where(elementwise(ops.Equal(), *sign_bits), ONE)
    r = first.minimum(second)
    octaves = [
        (integer_bits << 25) - (quarters << 23) - (bits << 25)
        for bits, quarters in zip(sign_bits, (3, 1), strict=True)
    ]
    whole = elementwise(ops.Maximum(), *octaves).high_mul(q0(math.log(2)))
    return (whole + _log_near_centre(r)) * 2


def shift_right(values: Expr, bits: Expr) -> Expr:
    """Ties go away from zero. A negative count is 0, and one above 31 gives 0."""
    count = bits.maximum(0).minimum(31)
    size = values.map(ops.Abs()).map(ops.ArithmeticRightShift(True), count)
    size = select(bits > 31, 0, size)
    return select(values < 0, -size, size)


def _log_near_centre(r: Expr) -> Expr:
    """Q6 log(r / 2**-0.25), for a Q0 `r` from the square root of a half to 1."""
    centre = q0(1 / _FOURTH_ROOT_OF_2)
    offset = r - centre
    p = offset.map(ops.ArithmeticRightShift(True), 1) + centre
    q = offset + offset
    square = q.high_mul(q)
    cubic = q.high_mul(square).high_mul(q0(11 / 240 * _FOURTH_ROOT_OF_2))
    numerator = multiply(q.high_mul(r) + cubic, ONE, 37, Rounding.DOUBLE)
    inner = square.high_mul(q0(_FOURTH_ROOT_OF_2 / 20)) + q
    inner = inner + q0(2 / _FOURTH_ROOT_OF_2 - _FOURTH_ROOT_OF_2)
    excess = p.high_mul(inner) + q.high_mul(q0(_FOURTH_ROOT_OF_2 / 4))
    half = (excess >> 1) + (1 << 30)
    return numerator.high_mul(reciprocal(half))


def _double(values: Expr) -> Expr:
    """Twice a non-negative value, with saturation."""
    return values + values.minimum(ONE - values)
