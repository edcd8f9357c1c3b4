"""Arithmetic, logic and activation functions."""

import functools
import math
import operator
from collections.abc import Callable

from npu_sim.formats.kit import activations, floats
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq import operators as folded
from npu_sim.formats.kit.registry import Trait, choice
from npu_sim.formats.kit.rescaling import unsigned_offset
from npu_sim.formats.onnx import mlas
from npu_sim.formats.onnx.context import NodeContext, held_type, lowers
from npu_sim.formats.onnx.file import numpy_type
from npu_sim.ir import DType, Primitive, ops

# The exporter reads this table in the other direction.
ONE_TO_ONE: dict[str, Primitive] = {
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
    "Cosh": activations.cosh,
    "Elu": activations.elu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": lambda x: floats.hard_swish(x),
    "IsNaN": lambda x: x.map(ops.Equal(), x).map(ops.LogicalNot()),
    "LeakyRelu": lambda x, alpha=0.01: floats.leaky_relu(x, alpha),
    "Mish": lambda x: x * activations.tanh(activations.softplus(x)),
    "Neg": operator.neg,
    "QuickGelu": lambda x, alpha=1.702: x * activations.sigmoid(x * alpha),
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: activations.elu(x, alpha) * gamma,
    "Shrink": lambda x, bias=0.0, lambd=0.5: (x - bias).where(x > lambd, (x + bias).where(x < -lambd, 0)),
    "Sign": activations.sign,
    "Sinh": lambda x: (x.map(ops.Exp()) - (-x).map(ops.Exp())) * 0.5,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Swish": lambda x, alpha=1.0: x * activations.sigmoid(x * alpha),
    "Tan": activations.tan,
    "ThresholdedRelu": lambda x, alpha=1.0: x.where(x > alpha, 0),
}


def widened(x: Expr) -> Expr:
    """TOSA computes on int32 where ONNX has narrower integers."""
    return x.cast(DType.INT32) if x.dtype.bits < 32 and not x.dtype.is_float else x


@lowers(*ONE_TO_ONE, traits=Trait.ELEMENTWISE)
def _one_to_one(context: NodeContext, x: Expr, *others: Expr) -> Expr:
    first, *rest = (widened(value) if x.dtype.is_integer else value for value in (x, *others))
    return first.map(ONE_TO_ONE[context.kind], *rest).cast(x.dtype)


@lowers(*_FORMULAS, traits=Trait.ELEMENTWISE)
def _formula(context: NodeContext, x: Expr, **attributes: float) -> Expr:
    result = _FORMULAS[context.kind](widened(x), **attributes)
    return result.cast(x.dtype) if result.dtype.is_integer else result


@lowers(*_COMPARISONS)
def _compare(context: NodeContext, a: Expr, b: Expr) -> Expr:
    comparison, order = _COMPARISONS[context.kind]
    first, second = (widened(a), widened(b))[::order]
    return first.map(comparison, second)


@lowers(*_VARIADIC, traits=Trait.ELEMENTWISE)
def _variadic(context: NodeContext, x: Expr, *others: Expr) -> Expr:
    if context.kind == "Sum" and len(others) == 1:
        return _add(context, x, *others)
    result = functools.reduce(lambda a, b: a.map(_VARIADIC[context.kind], b), map(widened, (x, *others)))
    return (result / (1 + len(others)) if context.kind == "Mean" else result).cast(x.dtype)


@lowers("Add", "Sub", traits=Trait.ELEMENTWISE)
def _add(context: NodeContext, a: Expr, b: Expr) -> Expr:
    subtract = context.kind == "Sub"
    if context.target and not subtract and (codes := context.mlas_operands(a, b)):
        return context.views.dequantized(mlas.add(codes[0], codes[1], context.target), a.dtype)
    combine = ops.Sub() if subtract else ops.Add()
    return folded.add(context, a, b, subtract=subtract) or widened(a).map(combine, widened(b)).cast(a.dtype)


@lowers("Mul", traits=Trait.ELEMENTWISE)
def _mul(context: NodeContext, a: Expr, b: Expr) -> Expr:
    if context.target and (codes := context.mlas_operands(a, b)):
        return context.views.dequantized(mlas.mul(codes[0], codes[1], context.target), a.dtype)
    return folded.mul(context, a, b) or (widened(a) * widened(b)).cast(a.dtype)


@lowers("Div", traits=Trait.ELEMENTWISE)
def _div(context: NodeContext, a: Expr, b: Expr) -> Expr:
    return (widened(a) / widened(b)).cast(a.dtype)


@lowers("Mod")
def _mod(context: NodeContext, a: Expr, b: Expr, *, fmod: int = 0) -> Expr:
    """The result has the dividend's sign with `fmod`, and otherwise the divisor's."""
    dividend, divisor = widened(a), widened(b)
    rest = dividend - activations.truncate(dividend / divisor) * divisor
    if not fmod:
        rest = (rest + divisor).where((rest < 0).where(divisor > 0, rest > 0), rest)
    return rest.cast(a.dtype)


@lowers("Pow", traits=Trait.ELEMENTWISE)
def _pow(context: NodeContext, x: Expr, exponent: Expr) -> Expr:
    base = x if x.dtype.is_float else x.cast(DType.FP32)
    if exponent.data is not None and exponent.rank <= x.rank and exponent.data.tolist() in (2, [2]):
        return (base * base).cast(x.dtype)
    return _converted(base.map(ops.Pow(), exponent.cast(base.dtype)), x.dtype)


@lowers("IsInf")
def _is_inf(context: NodeContext, x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    wanted = x.clamp(-math.inf if detect_negative else 0, math.inf if detect_positive else 0)
    return wanted.map(ops.Abs()).map(ops.Equal(), math.inf)


@lowers("Sigmoid", traits=Trait.ELEMENTWISE)
def _sigmoid(context: NodeContext, x: Expr) -> Expr:
    if context.as_onnxruntime and x.data is not None:
        return x.constant(mlas.logistic(x.data))
    return activations.sigmoid(x)


@lowers("Gelu", traits=Trait.ELEMENTWISE)
def _gelu(context: NodeContext, x: Expr, *, approximate: str = "none") -> Expr:
    return choice({"none": activations.gelu, "tanh": activations.gelu_by_tanh}, approximate, "approximate")(x)


@lowers("PRelu", traits=Trait.ELEMENTWISE)
def _prelu(context: NodeContext, x: Expr, slope: Expr) -> Expr:
    return folded.affine(context, x, 1, 0, slope) or floats.leaky_relu(x, slope)


@lowers("Relu", traits=Trait.ELEMENTWISE | Trait.ORDER_PRESERVING)
def _relu(context: NodeContext, x: Expr) -> Expr:
    return folded.relu(context, x) or _clip(context, x, min=0)


@lowers("Clip", traits=Trait.ELEMENTWISE | Trait.ORDER_PRESERVING)
def _clip(
    context: NodeContext,
    x: Expr,
    low: Expr | None = None,
    high: Expr | None = None,
    *,
    min: float = -math.inf,
    max: float = math.inf,
) -> Expr:
    if any(limit and limit.data is None for limit in (low, high)):
        raised = widened(x).maximum(widened(low)) if low else widened(x)
        return (raised.minimum(widened(high)) if high else raised).cast(x.dtype)
    least, greatest = (
        limit.data.item() if limit and limit.data is not None else default
        for limit, default in ((low, min), (high, max))
    )
    least = least if least <= greatest else greatest
    if result := folded.clamp(context, x, least, greatest):
        return result
    offset = unsigned_offset(x.dtype)
    return context.views.in_file_type(
        context.views.signed(x).clamp(least - offset, greatest - offset), x.dtype
    )


@lowers("Where")
def _where(context: NodeContext, condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if result := folded.select(context, condition, chosen, otherwise):
        return result
    return context.views.in_file_type(
        context.views.signed(chosen).where(condition, context.views.signed(otherwise)), chosen.dtype
    )


@lowers("Cast")
def _cast(context: NodeContext, x: Expr, *, to: int, saturate: int = 1) -> Expr:
    wanted = numpy_type(to, "the result of a Cast")
    result = _converted(x, held_type(wanted))
    if wanted.name == "uint32":
        # A uint32 is held in an int64, so the wrap modulo 2^32 has to be computed.
        return result - ((result >> 32) << 32)
    return result


@lowers("CastLike")
def _cast_like(context: NodeContext, x: Expr, like: Expr, *, saturate: int = 1) -> Expr:
    return _converted(x, like.dtype)


def _converted(x: Expr, dtype: DType) -> Expr:
    return (activations.truncate(x) if dtype.is_integer else x).cast(dtype)
