"""Operators on single elements. Floats are computed in float32, and integers exactly, in int64."""

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.multiplier import LONGEST_SHIFT
from npu_sim.fixedpoint.rounding import Rounding, addend
from npu_sim.fixedpoint.tables import FRACTION_BITS
from npu_sim.formats.onnx.export.emitter import OnnxEmitter, exports, operator_of
from npu_sim.formats.onnx.operators.elementwise import ONE_TO_ONE
from npu_sim.ir import DType, Node, Operator, ops, require

_NAMESAKES: dict[type[Operator], str] = {
    **{type(operator): kind for kind, operator in ONE_TO_ONE.items()},
    ops.Add: "Add",
    ops.Divide: "Div",
    ops.Equal: "Equal",
    ops.Greater: "Greater",
    ops.GreaterEqual: "GreaterOrEqual",
    ops.IntDiv: "Div",
    ops.Pow: "Pow",
    ops.Sigmoid: "Sigmoid",
    ops.Sub: "Sub",
}


def floor_divide(out: OnnxEmitter, value: str, divisor: str) -> str:
    """ONNX's Div truncates, and its BitShift takes no signed type; its Mod has the divisor's sign."""
    return out.op("Div", out.op("Sub", value, out.op("Mod", value, divisor)), divisor)


def shift_right(out: OnnxEmitter, value: str, shifts: ArrayLike, *, rounded: bool = False) -> str:
    powers = np.int64(1) << np.asarray(shifts, np.int64)
    return floor_divide(out, out.apply("Add", value, powers >> 1) if rounded else value, out.constant(powers))


def less_zero_point(out: OnnxEmitter, value: str, zero_point: int) -> str:
    return out.apply("Sub", out.widen(value), zero_point) if zero_point else out.widen(value)


def saturate(out: OnnxEmitter, value: str, zero_point: int, limits: tuple[int, int]) -> str:
    return out.apply("Clip", out.apply("Add", value, zero_point) if zero_point else value, *limits)


def _saturate_float(out: OnnxEmitter, whole: str, zero_point: int, limits: tuple[int, int]) -> str:
    bounded = out.apply("Clip", whole, -(2.0**62), 2.0**62)
    return saturate(out, out.cast(bounded, DType.INT64), zero_point, limits)


def without_nan(out: OnnxEmitter, node: Node, value: str, substitute: float) -> str:
    """The widened value, with NaN replaced if the operator ignores it."""
    value = out.widen(value)
    if not (getattr(node.operator, "ignore_nan", False) and node.inputs[0].dtype.is_float):
        return value
    return out.where(out.test("IsNaN", value), out.like(value, substitute), value)


@exports(*_NAMESAKES)
def _namesake(out: OnnxEmitter, node: Node, *inputs: str) -> str:
    dtype = DType.BOOL if isinstance(node.operator, ops.Comparison) else None
    return out.op(_NAMESAKES[type(node.operator)], *map(out.widen, inputs), dtype=dtype)


@exports(ops.Rsqrt)
def _rsqrt(out: OnnxEmitter, node: Node, x: str) -> str:
    return out.op("Reciprocal", out.op("Sqrt", out.widen(x)))


@exports(ops.Mul)
def _mul(out: OnnxEmitter, node: Node, a: str, b: str) -> str:
    shift = operator_of(node, ops.Mul).shift
    require(shift <= LONGEST_SHIFT, f"a shift of {shift} does not fit ONNX's int64")
    product = out.op("Mul", out.widen(a), out.widen(b))
    return shift_right(out, product, shift, rounded=True) if shift else product


@exports(ops.Maximum, ops.Minimum)
def _extremum(out: OnnxEmitter, node: Node, a: str, b: str) -> str:
    kind, neutral = ("Max", -np.inf) if isinstance(node.operator, ops.Maximum) else ("Min", np.inf)
    return out.op(kind, without_nan(out, node, a, neutral), without_nan(out, node, b, neutral))


@exports(ops.Negate)
def _negate(out: OnnxEmitter, node: Node, x: str) -> str:
    negate, dtype = operator_of(node, ops.Negate), node.output.dtype
    negated = out.op("Neg", less_zero_point(out, x, negate.input_zp))
    return (
        negated
        if dtype.bits == 32 or dtype.is_float
        else saturate(out, negated, negate.output_zp, dtype.range)
    )


@exports(ops.Clamp)
def _clamp(out: OnnxEmitter, node: Node, x: str) -> str:
    clamp = operator_of(node, ops.Clamp)
    with np.errstate(over="ignore"):
        low, high = np.array([clamp.low, clamp.high]).astype(node.output.dtype.numpy)
    return out.apply("Clip", without_nan(out, node, x, low), low, high)


@exports(ops.Select)
def _select(out: OnnxEmitter, node: Node, condition: str, *choices: str) -> str:
    dtype = DType.FP32 if node.output.dtype.is_float else DType.INT64
    return out.where(condition, *(out.cast(value, dtype) for value in choices))


@exports(ops.Table)
def _table(out: OnnxEmitter, node: Node, x: str) -> str:
    entries = operator_of(node, ops.Table).array
    position = less_zero_point(out, x, node.inputs[0].dtype.range[0])
    if node.output.dtype is DType.INT8:
        return out.op("Gather", out.constant(entries, DType.INT8), position)
    index, fraction = (out.apply(kind, position, 1 << FRACTION_BITS) for kind in ("Div", "Mod"))
    base = out.op("Gather", out.constant(entries.astype(np.int64) << FRACTION_BITS), index)
    slope = out.op("Gather", out.constant(np.diff(entries.astype(np.int64))), index)
    return out.op("Add", base, out.op("Mul", slope, fraction))


@exports(ops.Cast)
def _cast(out: OnnxEmitter, node: Node, x: str) -> str:
    dtype = node.output.dtype
    require(dtype is not DType.INT48 or node.inputs[0].dtype.bits < 64, "ONNX cannot wrap to 48 bits")
    if not (node.inputs[0].dtype.is_float and dtype.is_integer):
        return x
    return _saturate_float(out, out.op("Round", out.widen(x)), 0, dtype.range)


@exports(ops.Quantize)
def _quantize(out: OnnxEmitter, node: Node, x: str) -> str:
    quantize = operator_of(node, ops.Quantize)
    if quantize.ties == Ties.EVEN and quantize.dtype.bits == 8:
        scale = out.constant(quantize.scale, DType.FP32)
        zero_point = out.constant(quantize.zero_point, quantize.dtype)
        return out.op("QuantizeLinear", out.widen(x), scale, zero_point, dtype=quantize.dtype)
    steps = out.apply("Div", out.widen(x), quantize.scale)
    whole = out.op("Round", steps)
    if quantize.ties == Ties.AWAY:
        tie = out.test("Equal", out.op("Abs", out.op("Sub", steps, whole)), out.like(steps, 0.5))
        whole = out.where(tie, out.op("Add", steps, out.apply("Mul", out.op("Sign", steps), 0.5)), whole)
    return _saturate_float(out, whole, quantize.zero_point, quantize.dtype.range)


@exports(ops.Dequantize)
def _dequantize(out: OnnxEmitter, node: Node, x: str) -> str:
    dequantize = operator_of(node, ops.Dequantize)
    if node.inputs[0].dtype.bits == 8:
        scale = out.constant(dequantize.scale, DType.FP32)
        return out.op("DequantizeLinear", x, scale, out.like(x, dequantize.zero_point), dtype=DType.FP32)
    return out.apply(
        "Mul", out.cast(less_zero_point(out, x, dequantize.zero_point), DType.FP32), dequantize.scale
    )


@exports(ops.Rescale)
def _rescale(out: OnnxEmitter, node: Node, x: str) -> str:
    rescale, source = operator_of(node, ops.Rescale), node.inputs[0].dtype
    if rescale.input_unsigned:
        x = out.apply("Mod", out.widen(x), 1 << source.bits)
    x = less_zero_point(out, x, rescale.input_zp)
    multipliers, shifts = rescale.factors
    limits = (0, (1 << rescale.dtype.bits) - 1) if rescale.output_unsigned else rescale.dtype.range
    if rescale.rounding is Rounding.FLOAT32_EVEN:
        product = out.apply("Mul", out.cast(x, DType.FP32), np.ldexp(multipliers.astype(np.float64), -shifts))
        return _saturate_float(out, out.op("Round", product), rescale.output_zp, limits)
    bits = source.bits + int(multipliers.max()).bit_length()
    require(bits <= 63 and shifts.max() <= LONGEST_SHIFT, "the product does not fit ONNX's int64")
    product = out.op("Add", out.apply("Mul", x, multipliers), _addend(out, x, shifts, rescale.rounding))
    return saturate(out, shift_right(out, product, shifts), rescale.output_zp, limits)


def _addend(out: OnnxEmitter, x: str, shifts: np.ndarray, rounding: Rounding) -> str:
    """The rounding constant added before the right shift, for the rules where it depends only on the sign."""
    by_sign = not rounding.uses_floats and rounding is not Rounding.HALF_EVEN
    require(by_sign, f"ONNX cannot express '{rounding}' rounding exactly")
    positive, negative = (addend(np.array(sign), shifts, rounding) for sign in (1, -1))
    if np.array_equal(positive, negative):
        return out.constant(positive)
    return out.where(out.test("Less", x, out.constant(0)), out.constant(negative), out.constant(positive))


@exports(ops.ArithmeticRightShift, ops.LogicalRightShift, ops.LogicalLeftShift)
def _shift(out: OnnxEmitter, node: Node, x: str, counts: str) -> str:
    bits = node.output.dtype.bits
    require(bits < 64, "ONNX cannot shift int64 exactly")
    x, power = out.widen(x), out.op("Gather", out.constant(1 << np.arange(bits)), out.widen(counts))
    match node.operator:
        case ops.LogicalLeftShift():
            return out.op("Mul", x, power)
        case ops.LogicalRightShift():
            x = out.apply("Mod", x, 1 << bits)
        case ops.ArithmeticRightShift(round=True):
            x = out.op("Add", x, out.apply("Div", power, 2))
    return floor_divide(out, x, power)


@exports(ops.Clz)
def _clz(out: OnnxEmitter, node: Node, x: str) -> str:
    """A value has as many leading zeros as there are powers of two above it."""
    last = out.constant([-1])
    unsigned = out.op("Unsqueeze", out.apply("Mod", out.widen(x), 1 << 32), last)
    above = out.test("Less", unsigned, out.constant(1 << np.arange(32)))
    return out.op("ReduceSum", out.cast(above, DType.INT32), last, keepdims=0)
