"""The Ethos-U's elementwise stages in the graph's operators: scales, functions and tables."""

import functools
from collections.abc import Callable

import numpy as np

from npu_sim.ethosu.arithmetic import Combine, LeakyRelu, Scale, ShiftRight
from npu_sim.ethosu.lifting.terms import CannotLiftError, Term, fits, require_liftable
from npu_sim.ethosu.tables import SEGMENTS, Interpolation, Lookup, SigmoidTable, TanhTable
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import DType, Primitive, TensorType, ops

_ROUNDS_TWICE = (Rounding.DOUBLE, Rounding.DOUBLE_UP)
_FIRST_ROUNDING_BITS = 31
_EXACT_BITS = 54
"""`fixedpoint.rounding.scale` is exact up to here. Wider values go to it unsimplified, for the same bits."""


def lower_step(operator: Primitive, dtype: DType, value: Term, *others: Term) -> Term:
    """`dtype` is the type of the result."""
    match operator:
        case Scale():
            return _scale(operator, value)
        case ops.Clamp(low=low, high=high):
            return value.clamped(int(low), int(high))
        case Combine(mode=mode):
            return _FUNCTIONS[mode](value, *others)
        case ShiftRight(rounding=rounding, unsigned_bits=bits):
            shifted = value & ((1 << bits) - 1) if bits else value
            return _rounding_shift(shifted, others[0].clamped(0, 63), rounding)
        case LeakyRelu(positive=positive, negative=negative):
            return value.by_sign(_scale(positive, value), _scale(negative, value))
        case Lookup():
            return look_up(operator, value).wrapped(dtype)
        case Interpolation():
            return _interpolate(operator, value, dtype)
    raise CannotLiftError(f"{operator.name} has no lowering")


def look_up(table: Lookup, value: Term) -> Term:
    """The kernels tabulate the hardware's own operator."""
    bounds = int(table.points.min()), int(table.points.max())
    index = value if value.dtype.bits == 8 and not value.offset else value.wrapped(DType.INT8)
    return value.builder.apply(table, [index], TensorType(value.shape, table.dtype), bounds)


def _scale(scale: Scale, value: Term) -> Term:
    value, dtype = value - scale.input_zp, scale.dtype
    if (scale.multiplier, scale.shift) != ((1,), (0,)):
        datapath = value.builder.datapath
        multipliers, shifts = map(np.atleast_1d, scale.factors_on(datapath))
        rounding, headroom = datapath.rounding_for(scale.rounding), scale.headroom
        longest = int(shifts.max()) + headroom
        # Headroom cancels, unless it brings in the first of two roundings or overflows the shift's field.
        cancels = longest <= (_FIRST_ROUNDING_BITS if rounding in _ROUNDS_TWICE else 63)
        if headroom and (not cancels or value.magnitude << headroom >> _EXACT_BITS):
            value = _scaled(value, np.array([1 << headroom]), np.array([0]), rounding)
            shifts = np.minimum(shifts + headroom, 63)
        if scale.on_magnitude and value.low < 0:
            magnitude = _scaled(abs(value), multipliers, shifts, rounding)
            value = value.by_sign(magnitude, -magnitude)
        elif scale.wraps or dtype.bits > 32:
            value = _scaled(value, multipliers, shifts, rounding)
        else:
            return _scaled(value, multipliers, shifts, rounding, dtype, scale.output_zp)
    value += scale.output_zp
    if dtype is DType.INT64:
        return value
    return value.wrapped(dtype) if scale.wraps else value.saturated(dtype)


def _scaled(
    value: Term,
    multipliers: np.ndarray,
    shifts: np.ndarray,
    rounding: Rounding,
    dtype: DType | None = None,
    zero_point: int = 0,
) -> Term:
    """With `dtype`, the zero point is added and the result saturated."""
    gains = np.ldexp(multipliers.astype(np.float64), -shifts)
    is_wide = value.magnitude >> _EXACT_BITS
    if is_wide or not (gains == 1).all():
        reach = int(value.magnitude * gains.max()) + 2
        is_long = not fits(DType.INT64, value.magnitude * int(multipliers.max()) + (1 << 30))
        # A RESCALE reports a hazard beyond int32, and the kernels take multipliers of 31 bits.
        is_plain = fits(DType.INT32, reach) and multipliers.max() < 1 << 31
        if is_plain or is_long or is_wide or rounding is Rounding.HALF_EVEN:
            rescale = ops.Rescale(
                dtype=dtype or DType.INT32,
                multiplier=tuple(multipliers.tolist()),
                shift=tuple(shifts.tolist()),
                input_zp=-value.offset,
                output_zp=zero_point,
                rounding=rounding,
                scale32=False,
            )
            bounds = zero_point - (reach if value.low < 0 else 0), zero_point + reach
            return value.builder.apply(rescale, [value], TensorType(value.shape, rescale.dtype), bounds)
        factor, counts = (
            value.builder.constant(each.reshape(1, 1, 1, -1), DType.INT64) for each in (multipliers, shifts)
        )
        value = _rounding_shift(value * factor, counts, rounding)
    return (value + zero_point).saturated(dtype) if dtype else value


def _rounding_shift(value: Term, counts: Term, rounding: Rounding) -> Term:
    """Each rule is a nudge, and then the shift that takes ties up; see `fixedpoint.rounding.addend`."""
    if rounding in _ROUNDS_TWICE and counts.high > _FIRST_ROUNDING_BITS:
        half = 1 << (_FIRST_ROUNDING_BITS - 1)
        nudge = value.by_sign(half, -half) if rounding is Rounding.DOUBLE else half
        value += (counts - _FIRST_ROUNDING_BITS - 1).by_sign(nudge, 0)
    elif rounding is Rounding.HALF_AWAY:
        value += (counts - 1).by_sign(value.by_sign(0, -1), 0)
    return value.shifted_right(counts, rounds=rounding is not Rounding.TRUNCATE)


def _interpolate(table: Interpolation, value: Term, dtype: DType) -> Term:
    if isinstance(table, TanhTable):
        return ((_along(table, value, 8) + value.by_sign(128, 127)) >> 8).saturated(dtype)
    if isinstance(table, SigmoidTable):
        exact = _along(table, value, 9) + (1 << 24)
        return ((exact + value.by_sign(512, 511)) >> 10).clamped(1, 32767).wrapped(dtype)
    exact = _along(table, value, 7)
    return exact.shifted_right(0 if dtype.bits == 32 else 7, rounds=True).saturated(dtype)


def _along(table: Interpolation, value: Term, fraction_bits: int) -> Term:
    limit, builder = SEGMENTS // 2 << fraction_bits, value.builder
    position = (value.clamped(-limit, limit - 1) + limit).wrapped(DType.INT32)
    index = (position >> fraction_bits).reshaped((1, position.tensor.type.size))

    def entry(entries: np.ndarray) -> Term:
        rows = builder.constant(entries.reshape(1, -1, 1), DType.INT32)
        found = builder.apply(
            ops.Gather(), [rows, index], TensorType((*index.shape, 1), rows.dtype), rows.bounds
        )
        return found.reshaped(value.shape)

    bases, slopes = table.segments
    return entry(bases << fraction_bits) + entry(slopes) * (position & ((1 << fraction_bits) - 1))


def _extreme(operator: Primitive, pick: Callable[[int, int], int], first: Term, second: Term) -> Term:
    return first.combined(operator, [second], list(map(pick, first.bounds, second.bounds)))


def _divide(dividend: Term, divisor: Term) -> Term:
    """The one quotient that int32 cannot hold gives a hazard."""
    require_liftable(fits(DType.INT32, *dividend.bounds, *divisor.bounds), "a division is wider than 32 bits")
    return dividend.combined(ops.IntDiv(), [divisor], DType.INT32.range)


_FUNCTIONS: dict[str, Callable[..., Term]] = {
    "MUL": Term.__mul__,
    "ADD": Term.__add__,
    "SUB": Term.__sub__,
    "MIN": functools.partial(_extreme, ops.Minimum(), min),
    "MAX": functools.partial(_extreme, ops.Maximum(), max),
    "ABS": abs,
    "CLZ": lambda value: value.wrapped(DType.INT32).combined(ops.Clz(), [], (0, 32)),
    "SHL": lambda value, counts: value << counts.clamped(0, 31),
    "DIV": _divide,
    "CMP_EQ": lambda first, second: first.compared(ops.Equal(), second).select(-1, 0),
    "CMP_NE": lambda first, second: first.compared(ops.Equal(), second).select(0, -1),
    "CMP_GE": lambda first, second: first.compared(ops.GreaterEqual(), second).select(-1, 0),
    "CMP_GT": lambda first, second: first.compared(ops.Greater(), second).select(-1, 0),
    "AND": Term.__and__,
    "OR": lambda first, second: first.bitwise(ops.BitwiseOr(), second),
    "XOR": lambda first, second: first.bitwise(ops.BitwiseXor(), second),
    "NOT": Term.__invert__,
    "AND_NOT": lambda first, second: first & ~second,
}
