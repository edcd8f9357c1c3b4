"""What each `Combine` instruction of the chain kernel does to one vector of its operands."""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from npu_sim.kernels.instructions import Operation
from npu_sim.kernels.native.vectors import I64, Value, VectorEmitter

Lanes = tuple[Value, Value | None]
"""A vector of results and, if the operation can fail, one that is negative in each lane where it does."""
_INFINITY, _HALF_INFINITY = 0x7F800000, 0x7C00


def is_negative(v: VectorEmitter, values: Value) -> Value:
    return v.builder.icmp_signed("<", values, values.type(None))


def outside(v: VectorEmitter, values: Value, low: Value, high: Value) -> Value:
    builder = v.builder
    return builder.sext(builder.icmp_unsigned(">", builder.sub(values, low), builder.sub(high, low)), v.ints)


def _add(v: VectorEmitter, checks: Value, a: Value, b: Value) -> Lanes:
    builder, total = v.builder, v.builder.add(a, b)
    overflows = builder.and_(builder.xor(a, total), builder.xor(b, total))
    return total, builder.and_(overflows, v.splat(checks, v.ints))


def _subtract(v: VectorEmitter, checks: Value, a: Value, b: Value) -> Lanes:
    builder, difference = v.builder, v.builder.sub(a, b)
    overflows = builder.and_(builder.xor(a, b), builder.xor(a, difference))
    return difference, builder.and_(overflows, v.splat(checks, v.ints))


def _multiply_rounding(v: VectorEmitter, shift: Value, a: Value, b: Value) -> Lanes:
    builder = v.builder
    product = builder.mul(builder.sext(a, v.wide), builder.sext(b, v.wide))
    half = v.splat(builder.lshr(builder.shl(I64(1), shift), I64(1)), v.wide)
    exact = builder.ashr(builder.add(product, half), v.splat(shift, v.wide))
    bounds = (v.splat(each, v.wide) for each in (-(1 << 31), (1 << 31) - 1))
    return builder.trunc(exact, v.ints), outside(v, exact, *bounds)


def _shift(function: Callable[..., Value], v: VectorEmitter, bits: Value, a: Value, b: Value) -> Lanes:
    counts, last = v.builder.and_(b, v.splat(31, v.ints)), v.splat(v.offset(bits, -1), v.ints)
    return function(v, bits, a, counts), outside(v, b, v.ints(None), last)


def _shift_unsigned(v: VectorEmitter, bits: Value, a: Value, counts: Value) -> Value:
    low_bits = v.splat(v.offset(v.builder.shl(I64(1), bits), -1), v.ints)
    return v.builder.lshr(v.builder.and_(a, low_bits), counts)


def _shift_rounding(v: VectorEmitter, bits: Value, a: Value, counts: Value) -> Value:
    builder, one = v.builder, v.splat(1, v.ints)
    return builder.add(builder.ashr(a, counts), builder.and_(builder.ashr(builder.shl(a, one), counts), one))


def _wrap(v: VectorEmitter, mask: Value, a: Value, bias: Value) -> Lanes:
    return v.builder.sub(v.builder.and_(v.builder.add(a, bias), v.splat(mask, v.ints)), bias), None


def _interpolate(v: VectorEmitter, table: Value, a: Value) -> Lanes:
    """128 * entry + fraction * step is one product of pairs."""
    builder = v.builder
    segments = builder.add(builder.ashr(a, v.splat(7, v.ints)), v.splat(256, v.ints))
    pairs = v.gather(table, builder.and_(segments, v.splat(511, v.ints)))
    fractions = builder.shl(builder.and_(a, v.splat(127, v.ints)), v.splat(16, v.ints))
    return v.dot_words(v.ints(None), builder.or_(fractions, v.splat(128, v.ints)), pairs), None


def _instruction(name: str) -> Callable[..., Lanes]:
    return lambda v, _, a, b: (getattr(v.builder, name)(a, b), None)


def _intrinsic(name: str) -> Callable[..., Lanes]:
    return lambda v, _, a, b: (v.lanewise(name, a, b), None)


def _comparison(relation: str) -> Callable[..., Lanes]:
    return lambda v, _, a, b: (v.builder.zext(v.builder.icmp_signed(relation, a, b), v.ints), None)


def _select(v: VectorEmitter, _: Value, condition: Value, a: Value, b: Value) -> Lanes:
    return v.builder.select(v.builder.icmp_signed("!=", condition, v.ints(None)), a, b), None


def _count_leading_zeros(v: VectorEmitter, _: Value, a: Value) -> Lanes:
    return v.call(f"ctlz.v{v.lanes}i32", v.ints, a, ir.IntType(1)(0)), None


def _magnitudes(v: VectorEmitter, bits: Value) -> Value:
    return v.builder.and_(bits, v.splat(0x7FFFFFFF, v.ints))


def _compared(v: VectorEmitter, values: Value, relation: str, bound: int) -> Value:
    return v.builder.icmp_signed(relation, values, v.splat(bound, v.ints))


def _float_arithmetic(name: str, v: VectorEmitter, _: Value, a: Value, b: Value) -> Lanes:
    """One float32 operation rounds as the exact result would, even by way of float64 or on to float16."""
    builder = v.builder
    floats = getattr(builder, name)(builder.bitcast(a, v.floats), builder.bitcast(b, v.floats))
    bits = builder.bitcast(floats, v.ints)
    largest = v.lanewise("smax", _magnitudes(v, a), _magnitudes(v, b))
    inherits = builder.zext(_compared(v, largest, ">=", _INFINITY), v.ints)
    return bits, builder.sub(builder.add(v.splat(_INFINITY - 1, v.ints), inherits), _magnitudes(v, bits))


def _float_extremum(relation: str, v: VectorEmitter, _: Value, a: Value, b: Value) -> Lanes:
    builder, floats = v.builder, [v.builder.bitcast(each, v.floats) for each in (a, b)]
    unclear = builder.and_(builder.fcmp_unordered("==", *floats), builder.icmp_signed("!=", a, b))
    return builder.select(builder.fcmp_ordered(relation, *floats), a, b), builder.sext(unclear, v.ints)


def _from_half(v: VectorEmitter, _: Value, half: Value) -> Lanes:
    """A normal number gains 13 bits of fraction, and its exponent's bias rises by 112."""
    builder, constant = v.builder, partial(v.splat, kind=v.ints)
    size = builder.and_(half, constant(0x7FFF))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, v.floats), v.splat(2.0**-24, v.floats)), v.ints)
    bits = builder.add(builder.shl(size, constant(13)), constant(112 << 23))
    bits = builder.select(_compared(v, size, "<", 0x400), tiny, bits)
    bits = builder.select(_compared(v, size, "==", _HALF_INFINITY), constant(_INFINITY), bits)
    sign = builder.shl(builder.xor(half, size), constant(16))
    return builder.or_(bits, sign), builder.sub(constant(_HALF_INFINITY), size)


def _to_half(v: VectorEmitter, _: Value, bits: Value) -> Lanes:
    """Ties go to even. Adding 0.5 leaves a subnormal's steps of 2**-24 in the low bits, duly rounded."""
    builder, constant = v.builder, partial(v.splat, kind=v.ints)
    size = _magnitudes(v, bits)
    odd = builder.and_(builder.lshr(size, constant(13)), constant(1))
    half = builder.lshr(builder.add(builder.add(size, constant(0xFFF - (112 << 23))), odd), constant(13))
    tiny = builder.bitcast(builder.fadd(builder.bitcast(size, v.floats), v.splat(0.5, v.floats)), v.ints)
    half = builder.select(_compared(v, size, "<", 113 << 23), builder.sub(tiny, constant(126 << 23)), half)
    is_infinite = _compared(v, size, "==", _INFINITY)
    failed = builder.select(is_infinite, v.ints(None), builder.sub(constant(_HALF_INFINITY - 1), half))
    sign = builder.lshr(builder.xor(bits, size), constant(16))
    return builder.or_(builder.select(is_infinite, constant(_HALF_INFINITY), half), sign), failed


COMBINATIONS: dict[Operation, tuple[int, Callable[..., Lanes]]] = {
    Operation.ADD: (2, _add),
    Operation.SUBTRACT: (2, _subtract),
    Operation.MULTIPLY: (2, _instruction("mul")),
    Operation.MULTIPLY_ROUNDING: (2, _multiply_rounding),
    Operation.MAXIMUM: (2, _intrinsic("smax")),
    Operation.MINIMUM: (2, _intrinsic("smin")),
    Operation.AND: (2, _instruction("and_")),
    Operation.OR: (2, _instruction("or_")),
    Operation.XOR: (2, _instruction("xor")),
    Operation.EQUAL: (2, _comparison("==")),
    Operation.GREATER: (2, _comparison(">")),
    Operation.GREATER_EQUAL: (2, _comparison(">=")),
    Operation.SELECT: (3, _select),
    Operation.COUNT_LEADING_ZEROS: (1, _count_leading_zeros),
    Operation.SHIFT_LEFT: (2, partial(_shift, lambda v, _, a, counts: v.builder.shl(a, counts))),
    Operation.SHIFT_RIGHT: (2, partial(_shift, lambda v, _, a, counts: v.builder.ashr(a, counts))),
    Operation.SHIFT_RIGHT_UNSIGNED: (2, partial(_shift, _shift_unsigned)),
    Operation.SHIFT_RIGHT_ROUNDING: (2, partial(_shift, _shift_rounding)),
    Operation.WRAP: (2, _wrap),
    Operation.INTERPOLATE: (1, _interpolate),
    Operation.FLOAT_ADD: (2, partial(_float_arithmetic, "fadd")),
    Operation.FLOAT_SUBTRACT: (2, partial(_float_arithmetic, "fsub")),
    Operation.FLOAT_MULTIPLY: (2, partial(_float_arithmetic, "fmul")),
    Operation.FLOAT_DIVIDE: (2, partial(_float_arithmetic, "fdiv")),
    Operation.FLOAT_MAXIMUM: (2, partial(_float_extremum, ">")),
    Operation.FLOAT_MINIMUM: (2, partial(_float_extremum, "<")),
    Operation.FROM_HALF: (1, _from_half),
    Operation.TO_HALF: (1, _to_half),
}
