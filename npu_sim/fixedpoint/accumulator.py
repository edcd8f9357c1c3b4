"""Two's-complement registers of any width up to 64 bits, held in int64 arrays."""

from enum import StrEnum

import numpy as np


class Overflow(StrEnum):
    WRAP = "wrap"
    SATURATE = "saturate"


def signed_range(bits: int) -> tuple[int, int]:
    return -(1 << (bits - 1)), (1 << (bits - 1)) - 1


def bits_needed(low: int, high: int) -> int:
    """The width of the narrowest signed register that holds every value from `low` to `high`."""
    return max(high, -low - 1, 0).bit_length() + 1


def wrap(values: np.ndarray, bits: int) -> np.ndarray:
    spare = 64 - bits
    return (values.astype(np.int64) << spare) >> spare


def narrow(exact: np.ndarray, bits: int, overflow: Overflow) -> tuple[np.ndarray, int]:
    """Fit exact sums into a register, and count those that overflowed."""
    low, high = signed_range(bits)
    if exact.size == 0 or (exact.min() >= low and exact.max() <= high):
        return exact, 0
    held = wrap(exact, bits) if overflow == Overflow.WRAP else np.clip(exact, low, high)
    return held, int(np.count_nonzero(held != exact))
