"""The rules by which `value * multiplier / 2**shift` becomes an integer.

Rounding twice can overshoot: 7984 with multiplier 1583594044 and shift 31 + 9 is 11.4991, which is 11 by
`single` and 12 by `double`.
"""

from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike

_LOW_BITS = 24
_SATURATED = 2.0**62


class Rounding(StrEnum):
    SINGLE = "single"
    """Add half, then floor: ties go up. TOSA's SINGLE_ROUND and the Ethos-U's "natural"."""
    DOUBLE = "double"
    """Round to 31 fraction bits with ties up, then round the rest with ties away from zero.
    TOSA's DOUBLE_ROUND and tflite-micro. The same as SINGLE up to a shift of 31."""
    DOUBLE_UP = "double-up"
    """As DOUBLE, but the second step's ties go up too. LiteRT's optimised kernels."""
    TRUNCATE = "truncate"
    """Floor: the bare arithmetic shift."""
    HALF_AWAY = "half-away"
    """One exact rounding, ties away from zero."""
    HALF_EVEN = "half-even"
    """One exact rounding, ties to even."""
    FLOAT32_EVEN = "f32-even"
    """Value, scale and product in float32, then ties to even. XNNPACK and onnxruntime."""
    FLOAT64_AWAY = "f64-away"
    """The product in float64, then ties away from zero. LiteRT's reference FULLY_CONNECTED."""

    @property
    def uses_floats(self) -> bool:
        return self in (Rounding.FLOAT32_EVEN, Rounding.FLOAT64_AWAY)


def scale(values: np.ndarray, multiplier: ArrayLike, shift: ArrayLike, rounding: Rounding) -> np.ndarray:
    """`values * multiplier / 2**shift` as int64, with multiplier and shift broadcast on the last axis.

    The integer rules are exact for values of up to 54 bits, a multiplier in [0, 2**32) and a shift
    in [0, 63]; a result beyond 2**61 in size only keeps its sign and stays that large.
    """
    multipliers, shifts = np.asarray(multiplier, np.int64), np.asarray(shift, np.int64)
    if rounding.uses_floats:
        return _scale_in_floats(values, np.ldexp(multipliers.astype(np.float64), -shifts), rounding)
    values = values.astype(np.int64, copy=False)
    result = _shifted_product(values, multipliers, addend(values, shifts, rounding), shifts)
    if rounding is Rounding.HALF_EVEN:
        # `result` took ties upwards; it differs from taking them downwards only at a tie.
        below_half = np.maximum(_half(shifts) - 1, 0)
        result = np.where(result & 1, _shifted_product(values, multipliers, below_half, shifts), result)
    return result


def round_half_away(values: np.ndarray) -> np.ndarray:
    """C's `round`. Adding 0.5 instead would be wrong for the float just below one half."""
    whole = np.trunc(values)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(values - whole) >= 0.5, whole + np.sign(values), whole)


def _half(shifts: np.ndarray) -> np.ndarray:
    return np.where(shifts > 0, np.int64(1) << np.maximum(shifts - 1, 0), 0)


def addend(values: np.ndarray, shifts: np.ndarray, rounding: Rounding) -> np.ndarray:
    """What a rule adds to the product before the flooring shift."""
    if rounding is Rounding.TRUNCATE:
        return np.zeros_like(shifts)
    half = _half(shifts)
    if rounding is Rounding.HALF_AWAY:
        return half - ((values < 0) & (shifts > 0))
    if rounding in (Rounding.SINGLE, Rounding.HALF_EVEN):
        return half
    first_half = (shifts > 31) * np.int64(1 << 30)
    if rounding is Rounding.DOUBLE_UP:
        return half + first_half
    return (half + first_half) + ((values >> 63) & (-2 * first_half))


def _shifted_product(
    values: np.ndarray, multipliers: np.ndarray, addend: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    largest = max(int(values.max(initial=0)), -int(values.min(initial=0)))
    if largest * int(multipliers.max(initial=0)) < (1 << 62) - (1 << 30):
        return (values * multipliers + addend) >> shifts
    # The product needs up to 86 bits, so it is kept as high * 2**24 + low.
    high = (values >> _LOW_BITS) * multipliers
    low = (values & ((1 << _LOW_BITS) - 1)) * multipliers + addend
    long_shift = (high + (low >> _LOW_BITS)) >> np.maximum(shifts - _LOW_BITS, 0)
    left = np.maximum(_LOW_BITS - shifts, 0)
    ceiling = np.int64(1) << (62 - left)
    short_shift = (np.clip(high, -ceiling, ceiling) << left) + (low >> shifts)
    return np.where(shifts >= _LOW_BITS, long_shift, short_shift)


def _scale_in_floats(values: np.ndarray, real: np.ndarray, rounding: Rounding) -> np.ndarray:
    if rounding is Rounding.FLOAT32_EVEN:
        rounded = np.rint(values.astype(np.float32) * real.astype(np.float32))
    else:
        rounded = round_half_away(values.astype(np.float64) * real)
    return np.clip(rounded, -_SATURATED, _SATURATED).astype(np.int64)
