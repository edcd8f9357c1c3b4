"""TFLite's integer activation kernels, which are evaluated to fill lookup tables.

Each takes quantised values minus their zero point, as int64. No result is saturated.
"""

import math

import numpy as np

from npu_sim.fixedpoint import functions
from npu_sim.fixedpoint.arithmetic import Rule
from npu_sim.fixedpoint.multiplier import to_multiplier
from npu_sim.fixedpoint.rounding import Rounding, scale

_SIGMOID_BITS = 4
"""The integer bits of the argument of the int8 logistic and tanh."""
_RSQRT_FRACTION_BITS = 20


def logistic(values: np.ndarray, input_scale: float) -> np.ndarray:
    """int8 values at a scale of 1/256 and a zero point of -128."""
    inside, arguments = _sigmoid_arguments(values, input_scale)
    codes = functions.shift_right(functions.logistic(arguments, _SIGMOID_BITS), 23) - 128
    return np.where(inside, codes, np.where(values > 0, 127, -128))


def tanh(values: np.ndarray, input_scale: float) -> np.ndarray:
    """int8 values at a scale of 1/128."""
    inside, arguments = _sigmoid_arguments(values, input_scale)
    codes = functions.shift_right(functions.tanh(arguments, _SIGMOID_BITS), 24)
    return np.where(inside, codes, np.where(values > 0, 127, -128))


def rsqrt(values: np.ndarray, input_scale: float, output_scale: float) -> np.ndarray:
    """In units of the output scale. Zero saturates, as does a negative value, which TFLite refuses."""
    multipliers, shifts = functions.inverse_sqrt(np.maximum(values, 0))
    roots = scale(np.ones_like(values), multipliers, shifts - _RSQRT_FRACTION_BITS, Rounding.DOUBLE)
    divisor = math.sqrt(input_scale) * output_scale
    multiplier, shift = _factors(1 / divisor / 2**_RSQRT_FRACTION_BITS)
    return np.where(values > 0, scale(roots, multiplier, shift, Rounding.DOUBLE), 1 << 16)


def hard_swish(values: np.ndarray, input_scale: float, output_scale: float, rule: Rule) -> np.ndarray:
    """In units of the output scale, from 16-bit arithmetic on the input with 7 more fraction bits."""
    fine = values << 7
    multiplier, exponent = _factors16(rule.real_scale(input_scale, 1 / 128, 3 / 32768))
    # The gate runs from -1 at -3 to 1 at 3. Only the last bit of a left shift follows the product.
    gate = _multiply16(_saturate16(fine << min(max(exponent - 1, 0), 31)), multiplier)
    gate = _saturate16(gate << 1) if exponent > 0 else functions.shift_right(gate, -exponent)
    multiplier, exponent = _factors16(rule.real_scale(input_scale, 1 / 128, output_scale))
    product = ((gate + (1 << 15)) >> 1) * _multiply16(fine, multiplier)
    truncated = np.sign(product) * (np.abs(product) >> 15)
    return functions.shift_right(truncated, max(-exponent, 0)) << min(max(exponent, 0), 31)


def sigmoid_knots() -> np.ndarray:
    """The 256 unsigned Q0.16 values, 1/24 apart, between which the int16 logistic and tanh interpolate.

    Each is raised by half of the gap between the curve and the chord that starts there.
    """
    here, middle, following = (65536 / (1 + np.exp(-(np.arange(255) + part) / 24)) for part in (0, 0.5, 1))
    return np.append(np.rint(here + (middle - (here + following) / 2) / 2), 65535).astype(np.int64)


def _sigmoid_arguments(values: np.ndarray, input_scale: float) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the values within the kernel's unsaturated input range, and their Q4 form."""
    multiplier, shift = _factors(input_scale * 2 ** (31 - _SIGMOID_BITS))
    inside = np.abs(values) < math.floor(math.ldexp(2**_SIGMOID_BITS - 1, shift - _SIGMOID_BITS))
    return inside, scale(values * inside, multiplier, shift, Rounding.DOUBLE)


def _factors(real: float) -> tuple[int, int]:
    return to_multiplier(min(real, functions.ONE))


def _factors16(real: np.ndarray) -> tuple[int, int]:
    """A Q0.15 multiplier and a power of two."""
    multiplier, shift = _factors(float(real))
    return min((multiplier + (1 << 15)) >> 16, (1 << 15) - 1), 31 - shift


def _multiply16(values: np.ndarray, multiplier: int) -> np.ndarray:
    return (values * multiplier + (1 << 14)) >> 15


def _saturate16(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -32768, 32767)
