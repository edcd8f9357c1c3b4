"""Real scales as an integer multiplier and a right shift."""

import math

import numpy as np

LONGEST_SHIFT = 62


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
    """Round multipliers to their leading bits, for a signed multiplier of only `bits` bits."""
    lengths = np.frexp(multipliers.astype(np.float64))[1]
    dropped = np.clip(lengths - (bits - 1), 0, shifts)
    rounded = (multipliers + ((np.int64(1) << dropped) >> 1)) >> dropped
    return np.minimum(rounded, (1 << (bits - 1)) - 1), shifts - dropped
