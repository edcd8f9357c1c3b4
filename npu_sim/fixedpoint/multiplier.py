"""Real scales as an integer multiplier and a right shift."""

import math

import numpy as np

LONGEST_SHIFT = 62
_WIDEST_SHIFT = 63
"""What a 6-bit shift field holds. TOSA allows one less."""


def to_multiplier(real: float, bits: int = 32) -> tuple[int, int]:
    """The normalised signed `bits`-bit multiplier, and its shift, nearest to a non-negative scale.

    A scale too small for the longest shift gives up leading multiplier bits instead.
    """
    fraction, exponent = math.frexp(real)
    shift = bits - 1 - exponent
    if shift > LONGEST_SHIFT:
        return math.floor(math.ldexp(real, LONGEST_SHIFT) + 0.5), LONGEST_SHIFT
    multiplier = math.floor(math.ldexp(fraction, bits - 1) + 0.5)
    if multiplier == 1 << (bits - 1):
        return multiplier >> 1, shift - 1
    return multiplier, shift


def shorten(multipliers: np.ndarray, shifts: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The nearest scales that a signed multiplier of only `bits` bits can give.

    Each bit that a multiplier loses comes off its shift. A scale too large for the multiplier therefore
    gets a negative shift, which is a shift to the left.
    """
    lengths = np.frexp(multipliers.astype(np.float64))[1]
    dropped = np.maximum(np.maximum(lengths - (bits - 1), shifts - _WIDEST_SHIFT), 0)
    rounded = (((multipliers << 1) >> np.minimum(dropped, _WIDEST_SHIFT)) + 1) >> 1
    # Rounding up can carry into the sign bit. That is a power of two, so halving it is exact.
    carry = rounded >> (bits - 1)
    return rounded >> carry, shifts - dropped - carry
