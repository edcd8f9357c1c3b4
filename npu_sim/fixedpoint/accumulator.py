"""Two's-complement registers of any width up to 64 bits, held in int64 arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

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


Loop = Literal["channels", "rows", "columns"]
CHANNELS_INNERMOST: tuple[Loop, ...] = ("rows", "columns", "channels")


@dataclass(frozen=True)
class Accumulator:
    """A MAC array's accumulator. The fields are those of a `Datapath`."""

    bits: int
    overflow: Overflow = Overflow.WRAP
    saturates_each_addition: bool = False
    addition_channels: int = 1
    addition_order: tuple[Loop, ...] = CHANNELS_INNERMOST

    def __str__(self) -> str:
        return f"{self.bits} bits"

    def is_order_free(self, largest: int) -> bool:
        """Whether any order of additions gives one result, if no partial sum exceeds `largest` in size."""
        return not self.saturates_each_addition or largest < 1 << (self.bits - 1)

    def add_up(self, addends: Iterable[np.ndarray]) -> tuple[np.ndarray, int]:
        """The sums as the register holds them, and how many of them overflowed on the way."""
        total, overflowed = np.zeros((), np.int64), np.zeros((), bool)
        for addend in addends:
            total = total + addend
            if self.saturates_each_addition:
                held = np.clip(total, *signed_range(self.bits))
                total, overflowed = held, overflowed | (held != total)
        held, count = narrow(total, self.bits, self.overflow)
        return held, count + int(np.count_nonzero(overflowed))
