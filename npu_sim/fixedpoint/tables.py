"""Lookup tables: 256 entries for int8, and 513 with linear interpolation for int16."""

from collections.abc import Callable

import numpy as np

from npu_sim.fixedpoint.rounding import round_half_away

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


def balanced_table(
    function: Callable[[np.ndarray], np.ndarray],
    input_scale: float,
    zero_point: int,
    output_scale: float,
    number: type[np.floating],
) -> np.ndarray:
    """TFLite's 513 entries for a real function, worked out in the float type `number`.

    Each entry is moved by half of the error that interpolation would make in the middle of its segment.
    """
    first, last = (number(input_scale) * number(code - zero_point) for code in (-32768, 32767))
    per_unit = number(65536) / (number(output_scale) * number(32767) - number(output_scale) * number(-32768))
    step = (last - first) / number(INT16_ENTRIES - 1)
    knots = first + np.arange(INT16_ENTRIES, dtype=number) * step

    def sample(points: np.ndarray) -> np.ndarray:
        return np.asarray(function(points.astype(np.float64))).astype(number) * per_unit

    with np.errstate(all="ignore"):
        exact = sample(knots)
        starts = round_half_away(exact[:-1])
        errors = round_half_away((exact[1:] + starts) / 2) - round_half_away(sample(knots[:-1] + step / 2))
        entries = np.append(starts - round_half_away(errors / 2), round_half_away(sample(np.array([last]))))
    return np.clip(np.nan_to_num(entries), -32768, 32767).astype(np.int64)
