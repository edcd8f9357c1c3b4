"""TFLite's int16 logistic and tanh. Both give codes at a scale of 2**-15.

The kernels interpolate in one table of the logistic function, with 9 and 8 fraction bits. TABLE has
only 7, so it is read on both sides of the argument, and the last bits are interpolated apart.
"""

import math
from collections.abc import Collection
from functools import cache

import numpy as np

from npu_sim.fixedpoint.activations import sigmoid_knots
from npu_sim.fixedpoint.tables import FRACTION_BITS
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.formats.kit.rescaling import multiply, saturate, shifted
from npu_sim.ir import DType, Quantization, ops, require

_OUTPUT = Quantization(2.0**-15)
_JUST_ABOVE_ONE = (1 << 30) + 1
"""With single rounding, this multiplier takes ties away from zero."""


def input_factors(scale: float, exact_exponents: Collection[int]) -> tuple[int, int]:
    """The multiplier and shift to steps of 1 / (3 * 4096). A few powers of two are treated apart."""
    exponent = round(math.log2(scale))
    if exponent in exact_exponents and abs(math.log2(scale) - exponent) < 1e-3:
        return power_of_two_factors(exponent)
    multiplier, shift = scale * 4096 * 3, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    return int(multiplier), shift


def power_of_two_factors(exponent: int) -> tuple[int, int]:
    return 3 << max(exponent + 12, 0), max(-12 - exponent, 0)


def logistic(data: Expr, multiplier: int, shift: int) -> Expr:
    odd_part = _interpolate(data, multiplier, shift, 9)
    result = multiply(
        odd_part, _JUST_ABOVE_ONE, 40, output=QuantizedType(DType.INT16, Quantization(1, 16384), 1)
    )
    return result.annotate(_OUTPUT)


def tanh(data: Expr, multiplier: int, shift: int) -> Expr:
    """tanh(x) = 2 logistic(2x) - 1."""
    odd_part = _interpolate(data, multiplier, shift, 8)
    return multiply(odd_part, _JUST_ABOVE_ONE, 38, output=QuantizedType(DType.INT16, _OUTPUT))


def _interpolate(data: Expr, multiplier: int, shift: int, fraction_bits: int) -> Expr:
    """The logistic function less one half, with 16 + `fraction_bits` fraction bits."""
    require(
        multiplier < 1 << 16, f"the input's scale is too large for int16: it gives a factor of {multiplier}"
    )
    extra = fraction_bits - FRACTION_BITS
    argument = multiply(data, multiplier << 15, shift + 15) if shift else shifted(data) * multiplier
    coarse = argument >> extra
    before, after = (saturate(position, DType.INT16).emit(_table()) for position in (coarse, coarse + 1))
    rise = (after - before) * argument.map(ops.BitwiseAnd(), (1 << extra) - 1)
    return shifted(before, extra) + rise


@cache
def _table() -> ops.Table:
    upper = np.append(sigmoid_knots(), 65535) - 32768
    return ops.Table(tuple(np.concatenate([-upper[:0:-1], upper]).tolist()))
