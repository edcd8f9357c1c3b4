"""Quantised softmax along the last axis, with TFLite's exact arithmetic."""

from collections.abc import Callable

import numpy as np

from npu_sim.fixedpoint import functions, tables
from npu_sim.fixedpoint.arithmetic import Method, Rule
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.multiplier import to_multiplier
from npu_sim.formats.kit import newton
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.movement import gather
from npu_sim.formats.kit.quantized import interpolated, ties_of
from npu_sim.formats.kit.quantized_type import PLAIN_INT32, QuantizedType
from npu_sim.formats.kit.rescaling import multiply, quantize, rescale, saturate, shifted
from npu_sim.ir import DType, Quantization, ops, require
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.float32_sum import Float32Sum

_DIFFERENCE_BITS = 5
"""The integer bits of the exponential's argument."""
_SUM_BITS = 12
"""The integer bits of the exponentials' sum."""


def softmax(data: Expr, rule: Rule, output: QuantizedType, beta: float = 1.0) -> Expr:
    """int8 gives int8 or int16 codes that span [0, 1); int16 gives int16 at a scale of 2**-15."""
    steepness = beta * data.scale
    require(0 < steepness < np.inf, f"beta must be positive and finite, not {beta}")
    if data.dtype is DType.INT16:
        return _softmax_int16(data, steepness, rule, output)
    if rule.method is Method.FLOAT:
        return _softmax_in_floats(data, steepness, ties_of(rule), output)
    return softmax_int8(data, steepness, output)


def softmax_int8(data: Expr, steepness: float, output: QuantizedType) -> Expr:
    """`steepness` is beta times the input's scale."""
    levels = 1 << output.dtype.bits
    require(
        abs(output.scale * levels - 1) < 1e-3 and output.zero_point == -levels // 2,
        f"the output must have the scale 1/{levels} and its lowest code for 0, not {output.quantization}",
    )
    powers = _look_up_int32(_minus_maximum(data, 127), _exponentials(steepness))
    total = _total(powers)
    zeros = total.map(ops.Clz())
    inverse = newton.reciprocal(total << (zeros - 1))
    # One rounding shift by 43 - zeros - bits can exceed 31, so it is split; flooring first loses nothing.
    rest = max(_SUM_BITS - output.dtype.bits, 1)
    first = 31 + _SUM_BITS - output.dtype.bits - rest - zeros
    shares = powers.high_mul(inverse) >> first
    return shifted(shares, -rest, output)


def log_softmax(data: Expr, output: QuantizedType) -> Expr:
    """int8 gives int8 codes at a scale of 1/16 and a zero point of 127."""
    rules.require_type(data.type, (DType.INT8,))
    positions = _minus_maximum(data, 127)
    total = _total(_look_up_int32(positions, _exponentials(data.scale)))
    arguments, fits = _arguments(data.scale)
    # Anything from -16 down gives the lowest code, so the table stops there and the sum cannot overflow.
    depths = np.where(fits, np.minimum(-arguments, 16 << 26), 16 << 26)
    loss = _look_up_int32(positions, depths) + newton.log(total, _SUM_BITS)
    codes = 127 - shifted(loss, -22)
    return saturate(codes, output.dtype)


def _total(powers: Expr) -> Expr:
    return shifted(powers, -_SUM_BITS).reduce(ops.ReduceSum, [-1])


def _arguments(steepness: float) -> tuple[np.ndarray, np.ndarray]:
    """Each difference from -255 to 0 in Q5, and whether Q5 can hold it."""
    multiplier, shift = to_multiplier(min(steepness * 2 ** (31 - _DIFFERENCE_BITS), functions.ONE))
    require(shift <= 31, f"beta times the input's scale is {steepness}, too small for fixed point")
    differences = np.arange(-255, 1) << (31 - shift)
    fits = differences >= -(31 << (31 - _DIFFERENCE_BITS))
    return functions.multiply(fits * differences, multiplier), fits


def _exponentials(steepness: float) -> np.ndarray:
    arguments, fits = _arguments(steepness)
    return fits * functions.exp_of_negative(arguments, _DIFFERENCE_BITS)


def _minus_maximum(data: Expr, peak_at: int) -> Expr:
    """int32 codes, moved so that each row's largest is `peak_at`."""
    peak = data.reduce(ops.ReduceMax, [-1])
    codes = shifted(data)
    return codes.emit(ops.Sub(), shifted(peak, input_zp=peak_at))


def _look_up_int32(positions: Expr, entries: np.ndarray) -> Expr:
    """entries[position + 128], for non-negative 31-bit entries, from two int16 tables.

    Each position hits an entry exactly, and the next entry repeats it, so that no slope can overflow.
    The halves are signed, and entry = low - high * 2**16, because only -2**31 fits int32.
    """
    low = ((entries + 32768) & 0xFFFF) - 32768
    index = shifted(positions, 8, QuantizedType(DType.INT16))
    halves = [
        multiply(index.emit(ops.Table((*half.repeat(2).tolist(), 0))), 1 << 14, shift, scale32=False)
        for half, shift in ((low, 21), ((low - entries) >> 16, 5))
    ]
    return halves[0] - halves[1]


def _softmax_int16(data: Expr, steepness: float, rule: Rule, output: QuantizedType) -> Expr:
    """One table spans exp on [-10, 0]; the other spans 1 / (1 + x) on [0, 1]."""
    arguments = rescale(_minus_maximum(data, 0), steepness / (10 / 65535), rule, PLAIN_INT32)
    index = saturate(arguments + 32767, DType.INT16)
    powers = interpolated(index, _table(np.exp, 10, 32767, rule), PLAIN_INT32)
    total = powers.reduce(ops.ReduceSum, [-1])
    zeros = total.map(ops.Clz())
    normalised = total << (zeros - 1)
    index = shifted(normalised - (3 << 29), -14, QuantizedType(DType.INT16))
    inverse = interpolated(
        index, _table(lambda x: 1 / (1 + x).astype(rule.tables.number), 1, -32768, rule), PLAIN_INT32
    )
    shares = (powers * inverse).map(ops.ArithmeticRightShift(True), 31 - zeros)
    return saturate(shares, output.dtype)


def _table(
    function: Callable[[np.ndarray], np.ndarray], span: int, zero_point: int, rule: Rule
) -> np.ndarray:
    return tables.balanced_table(function, span / 65535, zero_point, 2 / 65535, rule.tables.number)


def _softmax_in_floats(data: Expr, steepness: float, ties: Ties, output: QuantizedType) -> Expr:
    """A float32 table of exponentials, summed in order."""
    table = np.exp((np.float32(steepness) * np.arange(-255, 1, dtype=np.float32)).astype(np.float64))
    positions = _minus_maximum(data, 0) + 255
    powers = gather(data.constant(table, DType.FP32), positions, 0)
    total = powers.emit(Float32Sum(data.axis(-1)))
    steps = powers * (total * output.scale).emit(ops.Reciprocal())
    result = quantize(steps, QuantizedType(output.dtype, Quantization(1.0, output.zero_point)), ties)
    return result.annotate(output.quantization)
