"""Arithmetic, logic and activation functions."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind, Method
from npu_sim.formats.kit import activations, floats, quantized, rescaling
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.weighted import zero_point
from npu_sim.formats.onnx import mlas
from npu_sim.formats.onnx.codes import described, offset_of
from npu_sim.formats.onnx.file import numpy_type
from npu_sim.formats.onnx.operators.quantization import affine, encoded
from npu_sim.formats.onnx.site import ELEMENTWISE, ORDER_PRESERVING, Site, held_type, lowers
from npu_sim.formats.refusals import choice
from npu_sim.ir import DType, Primitive, Quantization, ops

_NAMESAKES: dict[str, Primitive] = {
    "Abs": ops.Abs(),
    "And": ops.LogicalAnd(),
    "BitwiseAnd": ops.BitwiseAnd(),
    "BitwiseNot": ops.BitwiseNot(),
    "BitwiseOr": ops.BitwiseOr(),
    "BitwiseXor": ops.BitwiseXor(),
    "Ceil": ops.Ceil(),
    "Cos": ops.Cos(),
    "Erf": ops.Erf(),
    "Exp": ops.Exp(),
    "Floor": ops.Floor(),
    "Log": ops.Log(),
    "Not": ops.LogicalNot(),
    "Or": ops.LogicalOr(),
    "Reciprocal": ops.Reciprocal(),
    "Round": ops.Round(),
    "Sin": ops.Sin(),
    "Sqrt": ops.Sqrt(),
    "Tanh": ops.Tanh(),
    "Xor": ops.LogicalXor(),
}
_COMPARISONS: dict[str, tuple[Primitive, int]] = {
    "Equal": (ops.Equal(), 1),
    "Greater": (ops.Greater(), 1),
    "GreaterOrEqual": (ops.GreaterEqual(), 1),
    "Less": (ops.Greater(), -1),
    "LessOrEqual": (ops.GreaterEqual(), -1),
}
_VARIADIC: dict[str, Primitive] = {
    "Max": ops.Maximum(),
    "Min": ops.Minimum(),
    "Sum": ops.Add(),
    "Mean": ops.Add(),
}
# Each function's keyword arguments are the operator's attributes.
_FORMULAS: dict[str, Callable[..., Expr]] = {
    "Celu": lambda x, alpha=1.0: x.where(x > 0, activations.elu(x / alpha, alpha)),
    "Cosh": lambda x: (x.map(ops.Exp()) + (-x).map(ops.Exp())) * 0.5,
    "Elu": activations.elu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": lambda x: x.then(floats.hard_swish),
    "IsNaN": lambda x: x.map(ops.Equal(), x).map(ops.LogicalNot()),
    "LeakyRelu": lambda x, alpha=0.01: x.then(floats.leaky_relu, alpha),
    "Mish": activations.mish,
    "Neg": operator.neg,
    "QuickGelu": lambda x, alpha=1.702: x * activations.sigmoid(x * alpha),
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: activations.elu(x, alpha) * gamma,
    "Shrink": lambda x, bias=0.0, lambd=0.5: (x - bias).where(x > lambd, (x + bias).where(x < -lambd, 0)),
    "Sign": lambda x: x.constant(1).where(x > 0, x.constant(-1).where(x < 0, x)),
    "Sinh": lambda x: (x.map(ops.Exp()) - (-x).map(ops.Exp())) * 0.5,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Swish": lambda x, alpha=1.0: x * activations.sigmoid(x * alpha),
    "Tan": lambda x: x.map(ops.Sin()) / x.map(ops.Cos()),
    "ThresholdedRelu": activations.thresholded_relu,
}
# 16-bit codes less their zero point have 17 bits, and their sum must stay inside TOSA's limit on a rescale.
_INT16_HEADROOM = 12


def widened(x: Expr) -> Expr:
    """TOSA computes on int32 where ONNX has narrower integers."""
    return x.cast(DType.INT32) if x.dtype.bits < 32 and not x.dtype.is_float else x


@lowers(*_NAMESAKES, group=ELEMENTWISE)
def _namesake(at: Site, x: Expr, *others: Expr) -> Expr:
    first, *rest = (widened(value) if x.dtype.is_integer else value for value in (x, *others))
    return first.map(_NAMESAKES[at.kind], *rest).cast(x.dtype)


@lowers(*_FORMULAS, group=ELEMENTWISE)
def _formula(at: Site, x: Expr, **attributes: float) -> Expr:
    result = _FORMULAS[at.kind](widened(x), **attributes)
    return result.cast(x.dtype) if result.dtype.is_integer else result


@lowers(*_COMPARISONS)
def _compare(at: Site, a: Expr, b: Expr) -> Expr:
    comparison, order = _COMPARISONS[at.kind]
    first, second = (widened(a), widened(b))[::order]
    return first.map(comparison, second)


@lowers(*_VARIADIC, group=ELEMENTWISE)
def _variadic(at: Site, x: Expr, *others: Expr) -> Expr:
    if at.kind == "Sum" and len(others) == 1:
        return _add(at, x, *others)
    result = functools.reduce(lambda a, b: a.map(_VARIADIC[at.kind], b), map(widened, (x, *others)))
    return (result / (1 + len(others)) if at.kind == "Mean" else result).cast(x.dtype)


@lowers("Add", "Sub", group=ELEMENTWISE)
def _add(at: Site, a: Expr, b: Expr) -> Expr:
    subtract = at.kind == "Sub"
    combine = ops.Sub() if subtract else ops.Add()
    codes = at.operands(a, b)
    if not (codes and at.target):
        sign = -1 if subtract else 1
        with_constant = (affine(at, a, 1, b * sign) or affine(at, b, sign, a)) if at.target else None
        return with_constant or widened(a).map(combine, widened(b)).cast(a.dtype)
    left, right = codes
    rule, output = at.rule(Kind.SUB if subtract else Kind.ADD, left), at.target.held
    if left.dtype is right.dtype is output.dtype is DType.INT8:
        if at.as_onnxruntime and not subtract:
            return at.book.dequantized(mlas.add(left, right, at.target), a.dtype)
        return at.book.dequantized(left.then(quantized.add, right, rule, output, subtract=subtract), a.dtype)
    if rule.method is Method.FLOAT:
        return a.map(combine, b)
    common = max(rescaling.scale_of(term.tensor) for term in codes) / 2**_INT16_HEADROOM
    wide = rescaling.Codes(DType.INT32, Quantization(common))
    left, right = (term.then(rescaling.requantize, rule, wide) for term in codes)
    total = left.map(combine, right).then(rescaling.rescale, common / output.scale, rule, output)
    return at.book.dequantized(total, a.dtype)


@lowers("Mul", group=ELEMENTWISE)
def _mul(at: Site, a: Expr, b: Expr) -> Expr:
    codes = at.operands(a, b)
    if not (codes and at.target) or math.prod(map(_largest_step, codes)) >= 2**31:
        return affine(at, a, b, 0) or affine(at, b, a, 0) or (widened(a) * widened(b)).cast(a.dtype)
    left, right = codes
    if at.as_onnxruntime and left.dtype is right.dtype is at.target.held.dtype is DType.INT8:
        return at.book.dequantized(mlas.mul(left, right, at.target), a.dtype)
    return at.book.dequantized(
        left.then(quantized.mul, right, at.rule(Kind.MUL, left), at.target.held), a.dtype
    )


def _largest_step(codes: Expr) -> int:
    return max(abs(limit - zero_point(codes.tensor)) for limit in codes.dtype.range)


@lowers("Div", group=ELEMENTWISE)
def _div(at: Site, a: Expr, b: Expr) -> Expr:
    return (widened(a) / widened(b)).cast(a.dtype)


@lowers("Mod")
def _mod(at: Site, a: Expr, b: Expr, *, fmod: int = 0) -> Expr:
    """The result has the dividend's sign with `fmod`, and otherwise the divisor's."""
    dividend, divisor = widened(a), widened(b)
    rest = dividend - _truncated(dividend / divisor) * divisor
    if not fmod:
        rest = (rest + divisor).where((rest < 0).where(divisor > 0, rest > 0), rest)
    return rest.cast(a.dtype)


@lowers("Pow", group=ELEMENTWISE)
def _pow(at: Site, x: Expr, exponent: Expr) -> Expr:
    base = x if x.dtype.is_float else x.cast(DType.FP32)
    if exponent.data is not None and exponent.rank <= x.rank and exponent.data.tolist() in (2, [2]):
        return (base * base).cast(x.dtype)
    return _converted(base.map(ops.Pow(), exponent.cast(base.dtype)), x.dtype)


@lowers("IsInf")
def _is_inf(at: Site, x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    wanted = x.clamp(-math.inf if detect_negative else 0, math.inf if detect_positive else 0)
    return wanted.map(ops.Abs()).map(ops.Equal(), math.inf)


@lowers("Sigmoid", group=ELEMENTWISE)
def _sigmoid(at: Site, x: Expr) -> Expr:
    if at.as_onnxruntime and x.data is not None:
        return x.constant(mlas.logistic(x.data))
    return activations.sigmoid(x)


@lowers("Gelu", group=ELEMENTWISE)
def _gelu(at: Site, x: Expr, *, approximate: str = "none") -> Expr:
    return choice({"none": activations.gelu, "tanh": activations.gelu_by_tanh}, approximate, "approximate")(x)


@lowers("PRelu", group=ELEMENTWISE)
def _prelu(at: Site, x: Expr, slope: Expr) -> Expr:
    return affine(at, x, 1, 0, slope) or x.then(floats.leaky_relu, slope)


@lowers("Relu", group=ELEMENTWISE)
def _relu(at: Site, x: Expr) -> Expr:
    if at.target is None and at.book.codes_of(x):
        return at.book.moved(x, lambda codes: [codes.clamp(low=zero_point(codes.tensor))])[0]
    return _clip(at, x, min=0)


@lowers("Clip", group=ELEMENTWISE)
def _clip(
    at: Site,
    x: Expr,
    low: Expr | None = None,
    high: Expr | None = None,
    *,
    min: float = -math.inf,
    max: float = math.inf,
) -> Expr:
    if any(limit and limit.data is None for limit in (low, high)):
        raised = widened(x).map(ops.Maximum(), widened(low)) if low else widened(x)
        return (raised.map(ops.Minimum(), widened(high)) if high else raised).cast(x.dtype)
    least, greatest = (
        limit.data.item() if limit and limit.data is not None else default
        for limit, default in ((low, min), (high, max))
    )
    least = least if least <= greatest else greatest
    codes = at.book.codes_of(x)
    # Other int8 codes are left to a table, which clamps and requantises at once.
    if at.target and codes and (at.target.holds(codes) or codes.dtype is not DType.INT8):
        limits = at.target.encode(np.array([least, greatest])).tolist()
        return at.book.dequantized(encoded(at, x, at.target).clamp(*limits), x.dtype)
    offset = offset_of(x.dtype)
    return at.book.in_file_type(at.book.signed(x).clamp(least - offset, greatest - offset), x.dtype)


ORDER_PRESERVING.update(("Relu", "Clip"))


@lowers("Where")
def _where(at: Site, condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if at.target and at.operands(chosen, otherwise):
        first, second = (encoded(at, value, at.target) for value in (chosen, otherwise))
        codes = described(first.where(condition, second), at.target.held.quantization)
        return at.book.dequantized(codes, chosen.dtype)
    return at.book.in_file_type(
        at.book.signed(chosen).where(condition, at.book.signed(otherwise)), chosen.dtype
    )


@lowers("Cast")
def _cast(at: Site, x: Expr, *, to: int, saturate: int = 1) -> Expr:
    return _converted(x, held_type(numpy_type(to, "the result of a Cast")))


@lowers("CastLike")
def _cast_like(at: Site, x: Expr, like: Expr, *, saturate: int = 1) -> Expr:
    return _converted(x, like.dtype)


def _converted(x: Expr, dtype: DType) -> Expr:
    """ONNX truncates where TOSA's CAST rounds."""
    return (_truncated(x) if dtype.is_integer else x).cast(dtype)


def _truncated(x: Expr) -> Expr:
    return x.map(ops.Ceil()).where(x < 0, x.map(ops.Floor())) if x.dtype.is_float else x
