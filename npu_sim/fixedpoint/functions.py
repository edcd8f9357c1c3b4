"""Functions of 32-bit fixed-point numbers, with gemmlowp's roundings. They fill tables at load time.

Values are raw integers in int64 arrays. Qm has m integer bits and 31 - m fraction bits.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.fixedpoint.rounding import Rounding, scale

ONE = (1 << 31) - 1
"""The largest Q0 value, which stands for 1."""
NEWTON_START = (round(48 / 17 * 2**29), round(-32 / 17 * 2**29))
"""The Q2 intercept and slope of the best straight line through 1 / x on [0.5, 1]."""
NEWTON_STEPS = 3
INVERSE_SQRT_STEPS = 5


def multiply(left: ArrayLike, right: ArrayLike) -> np.ndarray:
    """Qm times Qn gives Q(m + n), with ties up. Arm's SQRDMULH."""
    return np.minimum((np.asarray(left, np.int64) * np.asarray(right) + (1 << 30)) >> 31, ONE)


def shift_right(values: ArrayLike, bits: ArrayLike) -> np.ndarray:
    """Ties go away from zero."""
    return scale(np.asarray(values), 1, bits, Rounding.HALF_AWAY)


def shift_left(values: np.ndarray, bits: int) -> np.ndarray:
    return np.clip(values << bits, -ONE - 1, ONE)


def exp_of_negative(values: np.ndarray, integer_bits: int) -> np.ndarray:
    """Q0 exponentials of values that are at most 0, with up to 5 integer bits.

    The part above a multiple of -1/4 takes a Taylor series; each bit of the rest is one more factor.
    """
    quarter = 1 << (29 - integer_bits)
    part = (values & (quarter - 1)) - quarter
    x = (part << integer_bits) + (1 << 28)  # The series is centred on -1/8.
    square = multiply(x, x)
    higher_terms = multiply(shift_right(multiply(square, square), 2) + multiply(square, x), q0(1 / 3))
    centre = q0(math.exp(-1 / 8))
    result = centre + multiply(centre, x + shift_right(higher_terms + square, 1))
    for bit in range(integer_bits + 2):
        factor = q0(math.exp(-(2.0 ** (bit - 2))))
        result = np.where((part - values) & (quarter << bit), multiply(result, factor), result)
    return np.where(values == 0, ONE, result)


def logistic(values: np.ndarray, integer_bits: int) -> np.ndarray:
    upper = shift_left(_two_over_one_plus(exp_of_negative(-np.abs(values), integer_bits)), 1)
    return np.select([values > 0, values < 0], [upper, ONE - upper], 1 << 30)


def tanh(values: np.ndarray, integer_bits: int) -> np.ndarray:
    decay = exp_of_negative(-np.abs(values), integer_bits + 1)  # One more integer bit doubles the value.
    return np.sign(values) * shift_left(_two_over_one_plus(decay) - (1 << 29), 2)


def inverse_sqrt(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Multipliers and right shifts that stand for 1 / sqrt(value), for values below 2**29."""
    pairs = (31 - np.frexp(np.maximum(values, 1))[1].astype(np.int64)) // 2 - 1
    half = shift_right((values << (2 * pairs)) >> 1, 1)
    x = np.full_like(values, 1 << 28)
    for _ in range(INVERSE_SQRT_STEPS):  # Newton's x = 1.5 x - 0.5 value x**3, in Q3.
        cube = shift_left(multiply(multiply(x, x), x), 6)
        x = shift_left(multiply(3 << 27, x) - multiply(half, cube), 3)
    multipliers = multiply(x, q0(math.sqrt(0.5))) << np.maximum(pairs - 11, 0)
    return np.where(values > 1, multipliers, ONE), np.where(values > 1, 31 + np.maximum(11 - pairs, 0), 31)


def _two_over_one_plus(values: np.ndarray) -> np.ndarray:
    """Q2 from Q0, by Newton's method."""
    half = (values + ONE + 1) >> 1
    x = NEWTON_START[0] + multiply(half, NEWTON_START[1])
    for _ in range(NEWTON_STEPS):
        x = x + shift_left(multiply(x, (1 << 29) - multiply(half, x)), 2)
    return x


def q0(real: float) -> int:
    return round(real * 2**31)
