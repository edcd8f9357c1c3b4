"""Quantised softmax along the last axis, with TFLite's exact arithmetic."""

from collections.abc import Callable
from functools import partial

import numpy as np

from npu_sim.fixedpoint import functions, tables
from npu_sim.fixedpoint.arithmetic import Method, Rule
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.multiplier import to_multiplier
from npu_sim.formats.kit import newton
from npu_sim.formats.kit.emit import axis_of, elementwise, reduce
from npu_sim.formats.kit.movement import gather
from npu_sim.formats.kit.quantized import interpolated, ties_of
from npu_sim.formats.kit.rescaling import RAW, Codes, multiply, quantize, rescale, saturate, scale_of, shifted
from npu_sim.ir import DType, GraphBuilder, Quantization, Tensor, ops, require
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.float32_sum import Float32Sum

_DIFFERENCE_BITS = 5
"""The integer bits of the exponential's argument."""
_SUM_BITS = 12
"""The integer bits of the exponentials' sum."""


def softmax(builder: GraphBuilder, data: Tensor, rule: Rule, output: Codes, beta: float = 1.0) -> Tensor:
    """int8 gives int8 or int16 codes that span [0, 1); int16 gives int16 at a scale of 2**-15."""
    steepness = beta * scale_of(data)
    require(0 < steepness < np.inf, f"beta must be positive and finite, not {beta}")
    if data.dtype is DType.INT16:
        return _softmax_int16(builder, data, steepness, rule, output)
    if rule.method is Method.FLOAT:
        return _softmax_in_floats(builder, data, steepness, ties_of(rule), output)
    return _softmax_int8(builder, data, steepness, output)


def _softmax_int8(builder: GraphBuilder, data: Tensor, steepness: float, output: Codes) -> Tensor:
    step, levels = partial(elementwise, builder), 1 << output.dtype.bits
    require(
        abs(output.scale * levels - 1) < 1e-3 and output.zero_point == -levels // 2,
        f"the output must have the scale 1/{levels} and its lowest code for 0, not {output.quantization}",
    )
    powers = _look_up_int32(builder, _below_peak(builder, data, 127), _exponentials(steepness))
    total = _total(builder, powers)
    zeros = step(ops.Clz(), total)
    inverse = newton.reciprocal(builder, step(ops.LogicalLeftShift(), total, step(ops.Sub(), zeros, 1)))
    # One rounding shift by 43 - zeros - bits can exceed 31, so it is split; flooring first loses nothing.
    rest = max(_SUM_BITS - output.dtype.bits, 1)
    first = step(ops.Sub(), 31 + _SUM_BITS - output.dtype.bits - rest, zeros)
    shares = step(ops.ArithmeticRightShift(), step(ops.Mul(31), powers, inverse), first)
    return shifted(builder, shares, -rest, output)


def log_softmax(builder: GraphBuilder, data: Tensor, output: Codes) -> Tensor:
    """int8 gives int8 codes at a scale of 1/16 and a zero point of 127."""
    rules.require_type(data.type, (DType.INT8,))
    step, positions = partial(elementwise, builder), _below_peak(builder, data, 127)
    total = _total(builder, _look_up_int32(builder, positions, _exponentials(scale_of(data))))
    arguments, fits = _arguments(scale_of(data))
    # Anything from -16 down gives the lowest code, so the table stops there and the sum cannot overflow.
    depths = np.where(fits, np.minimum(-arguments, 16 << 26), 16 << 26)
    loss = step(ops.Add(), _look_up_int32(builder, positions, depths), newton.log(builder, total, _SUM_BITS))
    codes = step(ops.Sub(), 127, shifted(builder, loss, -22))
    return saturate(builder, codes, output.dtype)


def _total(builder: GraphBuilder, powers: Tensor) -> Tensor:
    return reduce(builder, ops.ReduceSum(0), shifted(builder, powers, -_SUM_BITS), [-1])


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


def _below_peak(builder: GraphBuilder, data: Tensor, peak_at: int) -> Tensor:
    """int32 codes, moved so that each row's largest is `peak_at`."""
    peak = reduce(builder, ops.ReduceMax(0), data, [-1])
    codes = shifted(builder, data)
    return builder.add(ops.Sub(), codes, shifted(builder, peak, input_zp=peak_at))


def _look_up_int32(builder: GraphBuilder, positions: Tensor, entries: np.ndarray) -> Tensor:
    """entries[position + 128], for non-negative 31-bit entries, from two int16 tables.

    Each position hits an entry exactly, and the next entry repeats it, so that no slope can overflow.
    The halves are signed, and entry = low - high * 2**16, because only -2**31 fits int32.
    """
    low = ((entries + 32768) & 0xFFFF) - 32768
    index = shifted(builder, positions, 8, Codes(DType.INT16))
    halves = [
        multiply(
            builder,
            builder.add(ops.Table((*half.repeat(2).tolist(), 0)), index),
            1 << 14,
            shift,
            scale32=False,
        )
        for half, shift in ((low, 21), ((low - entries) >> 16, 5))
    ]
    return builder.add(ops.Sub(), *halves)


def _softmax_int16(
    builder: GraphBuilder, data: Tensor, steepness: float, rule: Rule, output: Codes
) -> Tensor:
    """One table spans exp on [-10, 0]; the other spans 1 / (1 + x) on [0, 1]."""
    step = partial(elementwise, builder)
    arguments = rescale(builder, _below_peak(builder, data, 0), steepness / (10 / 65535), rule, RAW)
    index = saturate(builder, step(ops.Add(), arguments, 32767), DType.INT16)
    powers = interpolated(builder, index, _table(np.exp, 10, 32767, rule), RAW)
    total = reduce(builder, ops.ReduceSum(0), powers, [-1])
    zeros = step(ops.Clz(), total)
    normalised = step(ops.LogicalLeftShift(), total, step(ops.Sub(), zeros, 1))
    index = shifted(builder, step(ops.Sub(), normalised, 3 << 29), -14, Codes(DType.INT16))
    inverse = interpolated(
        builder, index, _table(lambda x: 1 / (1 + x).astype(rule.tables.number), 1, -32768, rule), RAW
    )
    shares = step(
        ops.ArithmeticRightShift(True), step(ops.Mul(), powers, inverse), step(ops.Sub(), 31, zeros)
    )
    return saturate(builder, shares, output.dtype)


def _table(
    function: Callable[[np.ndarray], np.ndarray], span: int, zero_point: int, rule: Rule
) -> np.ndarray:
    return tables.balanced_table(function, span / 65535, zero_point, 2 / 65535, rule.tables.number)


def _softmax_in_floats(
    builder: GraphBuilder, data: Tensor, steepness: float, ties: Ties, output: Codes
) -> Tensor:
    """A float32 table of exponentials, summed in order."""
    step = partial(elementwise, builder)
    table = np.exp((np.float32(steepness) * np.arange(-255, 1, dtype=np.float32)).astype(np.float64))
    positions = step(ops.Add(), _below_peak(builder, data, 0), 255)
    powers = gather(builder, builder.constant(table, DType.FP32), positions, 0)
    total = builder.add(Float32Sum(axis_of(data, -1)), powers)
    steps = step(ops.Mul(), powers, builder.add(ops.Reciprocal(), step(ops.Mul(), total, output.scale)))
    result = quantize(builder, steps, Codes(output.dtype, Quantization(1.0, output.zero_point)), ties)
    result.quantization = output.quantization
    return result
