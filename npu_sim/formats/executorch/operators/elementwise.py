"""ATen's arithmetic, logic and activation functions.

The file declares each result's type, so an operator works in that type, widened to one that TOSA has.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import TypeAlias

from npu_sim.formats.executorch.context import Argument, KernelContext, lowers
from npu_sim.formats.kit import activations, floats, movement
from npu_sim.formats.kit.expression import Expr, Operand, select
from npu_sim.formats.kit.registry import choice, refuse
from npu_sim.ir import DType, Primitive, ops

_Formula: TypeAlias = Callable[..., Expr]


def working_type(dtype: DType) -> DType:
    return DType.FP32 if dtype.is_float else DType.INT64 if dtype is DType.INT64 else DType.INT32


def is_nonzero(x: Expr) -> Expr:
    return x if x.dtype is DType.BOOL else _not(x.cast(working_type(x.dtype)).map(ops.Equal(), 0))


def converted(x: Expr, dtype: DType) -> Expr:
    """As C converts: a float is truncated, and an integer keeps its low bits."""
    if dtype is DType.BOOL:
        return is_nonzero(x)
    if x.dtype.is_float and dtype.is_integer:
        return activations.truncate(x).cast(working_type(dtype)).cast(dtype)
    return x.cast(dtype)


def _operands(context: KernelContext, *values: Operand, dtype: DType | None = None) -> list[Expr]:
    dtype = dtype or working_type(context.output.dtype)
    return [each.cast(dtype) if isinstance(each, Expr) else context.constant(each, dtype) for each in values]


def _not(x: Expr) -> Expr:
    return x.map(ops.LogicalNot())


def _mapped(primitive: Primitive) -> _Formula:
    return lambda x, *others: x.map(primitive, *others)


def _times(x: Expr, factor: Expr) -> Expr:
    return x if factor.data is not None and factor.data.item() == 1 else x * factor


def _whole(primitive: Primitive) -> _Formula:
    return lambda x: x.map(primitive) if x.dtype.is_float else x


def _log1p(x: Expr) -> Expr:
    """The second term makes up for what rounding 1 + x loses."""
    small = x.clamp(-0.5, 1)
    near = small + 1
    return (x + 1).map(ops.Log()) + (small - (near - 1)) / near


def _expm1(x: Expr) -> Expr:
    """Near zero, the identity with tanh(x / 2) avoids the cancellation."""
    half = activations.tanh(x.clamp(-1, 1) * 0.5)
    return (half * 2 / (1 - half)).where(x.map(ops.Abs()) < 1, x.map(ops.Exp()) - 1)


def _elu(x: Expr, alpha: Expr, gain: Expr, input_gain: Expr) -> Expr:
    return x.where(x > 0, _expm1(x.clamp(high=0) * input_gain) * alpha) * gain


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = a - a / b * b
    return (rest + b).where((rest < 0).where(b > 0, rest > 0), rest)


# Every argument of these becomes an operand of the result's type.
_FORMULAS: dict[str, _Formula] = {
    "abs.out": _mapped(ops.Abs()),
    "add.out add.Scalar_out": lambda a, b, alpha: a + _times(b, alpha),
    "ceil.out": _whole(ops.Ceil()),
    "cos.out": _mapped(ops.Cos()),
    "cosh.out": activations.cosh,
    "div.out div.Scalar_out": operator.truediv,
    "elu.out": _elu,
    "erf.out": _mapped(ops.Erf()),
    "exp.out": _mapped(ops.Exp()),
    "expm1.out": _expm1,
    "floor.out": _whole(ops.Floor()),
    "leaky_relu.out": floats.leaky_relu,
    "log.out": _mapped(ops.Log()),
    "log10.out": lambda x: x.map(ops.Log()) / math.log(10),
    "log1p.out": _log1p,
    "log2.out": lambda x: x.map(ops.Log()) / math.log(2),
    "maximum.out": Expr.maximum,
    "minimum.out": Expr.minimum,
    "mul.out mul.Scalar_out": operator.mul,
    "neg.out": operator.neg,
    "reciprocal.out": _mapped(ops.Reciprocal()),
    "round.out": _whole(ops.Round()),
    "rsqrt.out": _mapped(ops.Rsqrt()),
    "rsub.Scalar_out": lambda a, b, alpha: b - _times(a, alpha),
    "sigmoid.out": activations.sigmoid,
    "sign.out": activations.sign,
    "sin.out": _mapped(ops.Sin()),
    "sinh.out": lambda x: (_expm1(x) - _expm1(-x)) * 0.5,
    "sqrt.out": _mapped(ops.Sqrt()),
    "sub.out sub.Scalar_out": lambda a, b, alpha: a - _times(b, alpha),
    "tan.out": activations.tan,
    "tanh.out": activations.tanh,
    "trunc.out": activations.truncate,
}
_BY_KIND = {f"aten::{name}": formula for names, formula in _FORMULAS.items() for name in names.split()}
_BY_KIND |= {"cortex_m::maximum.out": Expr.maximum, "cortex_m::minimum.out": Expr.minimum}

_COMPARISONS: dict[str, _Formula] = {
    "eq": _mapped(ops.Equal()),
    "ge": operator.ge,
    "gt": operator.gt,
    "le": lambda a, b: b >= a,
    "lt": operator.lt,
    "ne": lambda a, b: _not(a.map(ops.Equal(), b)),
}
_LOGIC: dict[str, tuple[Primitive, Primitive]] = {
    "and": (ops.LogicalAnd(), ops.BitwiseAnd()),
    "not": (ops.LogicalNot(), ops.BitwiseNot()),
    "or": (ops.LogicalOr(), ops.BitwiseOr()),
    "xor": (ops.LogicalXor(), ops.BitwiseXor()),
}
_FORMS = ("Scalar_out", "Tensor_out")


@lowers(*_BY_KIND)
def _formula(context: KernelContext, *arguments: Operand) -> Expr:
    return converted(_BY_KIND[context.kind](*_operands(context, *arguments)), context.output.dtype)


@lowers(*(f"aten::{name}.{form}" for name in _COMPARISONS for form in _FORMS))
def _compare(context: KernelContext, a: Expr, b: Operand) -> Expr:
    return _COMPARISONS[context.name](*_operands(context, a, b, dtype=_common_type(a, b)))


def _common_type(a: Expr, b: Operand) -> DType:
    """A number takes the type of a float tensor, so that 0.1 equals a float16's 0.1."""
    types = [each.dtype for each in (a, b) if isinstance(each, Expr)]
    if real := [dtype for dtype in types if dtype.is_float]:
        return max(real, key=lambda dtype: dtype.bits)
    return DType.FP32 if isinstance(b, float) else max(map(working_type, types), key=lambda dtype: dtype.bits)


@lowers(*(f"aten::logical_{name}.out" for name in _LOGIC))
def _logical(context: KernelContext, x: Expr, *others: Expr) -> Expr:
    return is_nonzero(x).map(_LOGIC[context.name.removeprefix("logical_")][0], *map(is_nonzero, others))


@lowers(
    "aten::bitwise_not.out",
    *(f"aten::bitwise_{name}.{form}" for name in ("and", "or", "xor") for form in _FORMS),
)
def _bitwise(context: KernelContext, *arguments: Operand) -> Expr:
    logical, bitwise = _LOGIC[context.name.removeprefix("bitwise_")]
    if context.output.dtype is DType.BOOL:
        return _mapped(logical)(*_operands(context, *arguments, dtype=DType.BOOL))
    operands = _operands(context, *arguments)
    low = _mapped(bitwise)(*(each.cast(DType.INT32) for each in operands))
    if context.output.dtype is not DType.INT64:
        return low
    # TOSA's bitwise operators stop at 32 bits, so each half is done alone.
    high = _mapped(bitwise)(*((each >> 32).cast(DType.INT32) for each in operands))
    return (high.cast(DType.INT64) << 32) + (low.cast(DType.INT64) << 32).map(ops.LogicalRightShift(), 32)


@lowers("aten::div.out_mode", "aten::div.Scalar_mode_out", "aten::floor_divide.out")
def _rounded_quotient(context: KernelContext, a: Expr, b: Operand, mode: str | None = "floor") -> Expr:
    dividend, divisor = _operands(context, a, b)
    if not choice({None: False, "trunc": False, "floor": True}, mode, "rounding_mode"):
        return activations.truncate(dividend / divisor) if mode else dividend / divisor
    if dividend.dtype.is_float:
        return (dividend / divisor).map(ops.Floor())
    return (dividend - _remainder(dividend, divisor)) / divisor


@lowers(*(f"aten::{name}.{form}" for name in ("fmod", "remainder") for form in _FORMS))
def _modulo(context: KernelContext, a: Expr, b: Operand) -> Expr:
    """For integers the runtime's remainder is C's, with the dividend's sign. PyTorch's has the divisor's."""
    dividend, divisor = _operands(context, a, b)
    if dividend.dtype.is_float:
        refuse("only integers are supported")
    return dividend - dividend / divisor * divisor


@lowers("aten::pow.Tensor_Scalar_out", "aten::pow.Tensor_Tensor_out", "aten::pow.Scalar_out")
def _pow(context: KernelContext, x: Operand, exponent: Operand) -> Expr:
    """TOSA's POW takes no negative base, so the sign of a whole power is worked out apart."""
    base, power = _operands(context, x, exponent)
    if not isinstance(exponent, Expr) and exponent in (1, 2, 3):
        return functools.reduce(operator.mul, [base] * int(exponent))
    if not base.dtype.is_float:
        refuse("a power of integers must have the exponent 1, 2 or 3")
    size = base.map(ops.Abs()).map(ops.Pow(), power)
    parity = power - (power * 0.5).map(ops.Floor()) * 2
    sign = select(
        parity.map(ops.Equal(), 0), 1, base.constant(-1).where(parity.map(ops.Equal(), 1), math.nan)
    )
    return (size * sign).where(base < 0, size)


@lowers("aten::relu.out", "aten::hardtanh.out", "aten::clamp.out")
def _clamp(context: KernelContext, x: Expr, low: float | None = 0, high: float | None = None) -> Expr:
    x = x.cast(context.output.dtype)
    ceiling = math.inf if high is None else high
    floor = min(-math.inf if low is None else low, ceiling)
    return (x if x.dtype in ops.Clamp.tosa_types else x.cast(working_type(x.dtype))).clamp(floor, ceiling)


@lowers("aten::clamp.Tensor_out")
def _clamp_between(context: KernelContext, x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    (x,) = _operands(context, x)
    x = x.maximum(low.cast(x.dtype)) if low else x
    return x.minimum(high.cast(x.dtype)) if high else x


@lowers("aten::gelu.out")
def _gelu(context: KernelContext, x: Expr, approximate: str) -> Expr:
    forms = {"none": activations.gelu, "tanh": activations.gelu_by_tanh}
    return choice(forms, approximate, "approximate")(x.cast(DType.FP32))


@lowers("aten::glu.out")
def _glu(context: KernelContext, x: Expr, dim: int) -> Expr:
    values, gates = x.cast(DType.FP32).chunks(dim, 2)
    return values * activations.sigmoid(gates)


@lowers("aten::isnan.out")
def _is_nan(context: KernelContext, x: Expr) -> Expr:
    return _COMPARISONS["ne"](*[x.cast(DType.FP32)] * 2)


@lowers("aten::isinf.out")
def _is_inf(context: KernelContext, x: Expr) -> Expr:
    return x.cast(DType.FP32).map(ops.Abs()).map(ops.Equal(), math.inf)


@lowers("aten::where.self_out")
def _where(context: KernelContext, condition: Expr, a: Operand, b: Operand) -> Expr:
    return select(is_nonzero(condition), *_operands(context, a, b, dtype=context.output.dtype))


@lowers("aten::masked_fill.Scalar_out")
def _masked_fill(context: KernelContext, x: Expr, mask: Expr, value: float) -> Expr:
    return _where(context, mask, value, x)


@lowers(
    "aten::_to_copy.out",
    "aten::alias_copy.out",
    "aten::clone.out",
    "aten::detach_copy.out",
    "aten::lift_fresh_copy.out",
    "dim_order_ops::_clone_dim_order.out",
    "dim_order_ops::_to_dim_order_copy.out",
)
def _copy(context: KernelContext, x: Expr, *layout: Argument) -> Expr:
    """A new order in memory changes no value."""
    return converted(x, context.output.dtype)


@lowers("aten::copy.out")
def _copy_over(context: KernelContext, x: Expr, source: Expr, non_blocking: bool) -> Expr:
    return movement.broadcast_to(converted(source, x.dtype), x.shape)
