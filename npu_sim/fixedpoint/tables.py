"""Lookup tables: 256 entries for int8, and 513 with linear interpolation for int16."""

from collections.abc import Callable

import numpy as np

INT8_ENTRIES = 256
INT16_ENTRIES = 513
FRACTION_BITS = 7


def lookup_int8(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    return table[values.astype(np.intp) + 128]


def interpolate_int16(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Interpolate in a table of 2**n + 1 evenly spaced entries. The result has 7 fraction bits."""
    step_bits = 16 - (len(table) - 2).bit_length()
    position = values.astype(np.int64) + 32768
    index, fraction = position >> step_bits, position & ((1 << step_bits) - 1)
    entries = table.astype(np.int64)
    base = entries[index]
    return ((base << step_bits) + (entries[index + 1] - base) * fraction) >> (step_bits - FRACTION_BITS)


def thin_out(table: np.ndarray, entries: int) -> np.ndarray:
    """The entries of a 513-entry table that a smaller table RAM would keep."""
    return table[:: (INT16_ENTRIES - 1) // (entries - 1)]


def tabulate(function: Callable[[np.ndarray], np.ndarray], bits: int) -> tuple[int, ...]:
    """The int8 or int16 table of `function`, which maps input codes to unrounded output codes."""
    limit = 1 << (bits - 1)
    codes = np.arange(-limit, limit) if bits == 8 else np.arange(-limit, limit + 1, 1 << FRACTION_BITS)
    outputs = np.clip(np.rint(function(codes.astype(np.float64))), -limit, limit - 1)
    return tuple(outputs.astype(np.int64).tolist())
