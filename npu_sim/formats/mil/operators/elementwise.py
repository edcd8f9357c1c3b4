"""Arithmetic, comparisons and conversions of single elements."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from npu_sim.formats.kit import activations
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import Trait, refuse
from npu_sim.formats.mil.arguments import lowers
from npu_sim.formats.mil.weights import element_named
from npu_sim.ir import DType, Primitive, ops

_UNARY: dict[str, Primitive] = {
    "abs": ops.Abs(),
    "ceil": ops.Ceil(),
    "cos": ops.Cos(),
    "erf": ops.Erf(),
    "exp": ops.Exp(),
    "floor": ops.Floor(),
    "logical_not": ops.LogicalNot(),
    "round": ops.Round(),
    "sigmoid": ops.Sigmoid(),
    "sin": ops.Sin(),
    "sqrt": ops.Sqrt(),
    "tanh": ops.Tanh(),
}
BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "real_div": lambda x, y: x / y,
    "maximum": lambda x, y: x.maximum(y),
    "minimum": lambda x, y: x.minimum(y),
    "logical_and": lambda x, y: x.map(ops.LogicalAnd(), y),
    "logical_or": lambda x, y: x.map(ops.LogicalOr(), y),
    "logical_xor": lambda x, y: x.map(ops.LogicalXor(), y),
    "greater": lambda x, y: x > y,
    "less": lambda x, y: x < y,
    "greater_equal": lambda x, y: x >= y,
    "less_equal": lambda x, y: y >= x,
    "equal": lambda x, y: _equal(x, y),
    "not_equal": lambda x, y: _equal(x, y).map(ops.LogicalNot()),
}


def _unary(kind: str, x: Expr) -> Expr:
    is_whole_already = x.dtype.is_integer and kind in ("ceil", "floor", "round")
    return x if is_whole_already else x.map(_UNARY[kind])


for _kind in _UNARY:
    lowers(_kind)(partial(_unary, _kind))
for _kind, _function in BINARY.items():
    lowers(_kind)(_function)
lowers("identity", traits=Trait.KEEPS_TYPES)(lambda x: x)
lowers("square")(lambda x: x * x)
lowers("sign")(activations.sign)
lowers("tan", traits=Trait.IN_FP32)(activations.tan)
lowers("cosh", traits=Trait.IN_FP32)(activations.cosh)


def _equal(x: Expr, y: Expr) -> Expr:
    if x.dtype is DType.BOOL:
        return x.map(ops.LogicalXor(), y).map(ops.LogicalNot())
    return x.map(ops.Equal(), y)


def _guarded(operator: Primitive, default: float, x: Expr, epsilon: float | None = None) -> Expr:
    """operator(x + epsilon). The default epsilon is first rounded to the type of `x`, which often gives 0."""
    epsilon = float(x.dtype.numpy.type(default)) if epsilon is None else epsilon
    return (x.cast(DType.FP32) + epsilon if epsilon else x).map(operator)


lowers("log")(partial(_guarded, ops.Log(), 1e-45))
lowers("rsqrt")(partial(_guarded, ops.Rsqrt(), 1e-12))
lowers("inverse")(partial(_guarded, ops.Reciprocal(), 1e-4))


@lowers("exp2", traits=Trait.IN_FP32)
def _exp2(x: Expr) -> Expr:
    return (x * math.log(2)).map(ops.Exp())


@lowers("sinh", traits=Trait.IN_FP32)
def _sinh(x: Expr) -> Expr:
    """A difference of exponentials would cancel near 0."""
    return x.map(ops.Tanh()) * activations.cosh(x)


@lowers("atanh", traits=Trait.IN_FP32)
def _atanh(x: Expr) -> Expr:
    """Near 0 the logarithm's argument loses the bits of `x`, so the series is used there."""
    series = x + x * x * x * (x * x * 0.2 + 1 / 3)
    return series.where(x.map(ops.Abs()) < 0.06, ((x + 1) / (1 - x)).map(ops.Log()) * 0.5)


@lowers("pow")
def _pow(x: Expr, y: Expr) -> Expr:
    """TOSA's POW takes no negative base, which a whole exponent allows."""
    exponents = y.data
    if exponents is not None and exponents.size == 1 and y.rank <= x.rank and exponents.item() in (0, 1, 2):
        return x * x if exponents.item() == 2 else x if exponents.item() else x.constant(np.ones(x.shape))
    if not x.dtype.is_float:
        return _pow(x.cast(DType.FP32), y.cast(DType.FP32)).cast(DType.INT32)
    if exponents is None or (exponents != np.rint(exponents)).any():
        return x.map(ops.Pow(), y)
    size = x.map(ops.Abs()).map(ops.Pow(), y)
    return (size * y.constant(np.where(exponents % 2, -1, 1))).where(x < 0, size)


@lowers("floor_div", traits=Trait.IN_FP32)
def _floor_div(x: Expr, y: Expr) -> Expr:
    quotient = x / y
    if x.dtype.is_float:
        return quotient.map(ops.Floor())
    rest = x - quotient * y
    return (quotient - 1).where((-rest).where(y < 0, rest) < 0, quotient)


@lowers("mod", traits=Trait.IN_FP32)
def _mod(x: Expr, y: Expr) -> Expr:
    """The result has the divisor's sign."""
    return x - _floor_div(x, y) * y


@lowers("select", traits=Trait.KEEPS_TYPES)
def _select(cond: Expr, a: Expr, b: Expr) -> Expr:
    return a.where(cond.cast(DType.BOOL), b)


@lowers("cast", traits=Trait.KEEPS_TYPES)
def _cast(x: Expr, dtype: str) -> Expr:
    wanted = element_named(dtype).held
    return (activations.truncate(x) if wanted.is_integer else x).cast(wanted)


def _along(x: Expr, values: np.ndarray | None, axis: int | None) -> Expr:
    shape = [1] * x.rank
    if values is not None and values.size > 1:
        if axis is None:
            refuse("several scales or zero points need an 'axis'")
        shape[x.axis(axis)] = -1
    return x.constant(np.reshape(0 if values is None else values, shape), DType.FP32)


@lowers("quantize", traits=Trait.KEEPS_TYPES)
def _quantize(
    input: Expr,
    scale: np.ndarray,
    output_dtype: str,
    zero_point: np.ndarray | None = None,
    axis: int | None = None,
) -> Expr:
    steps = (input.cast(DType.FP32) / _along(input, scale, axis)).map(ops.Round())
    return (steps + _along(input, zero_point, axis)).cast(element_named(output_dtype).held)


@lowers("dequantize", traits=Trait.KEEPS_TYPES)
def _dequantize(
    input: Expr, scale: np.ndarray, zero_point: np.ndarray | None = None, axis: int | None = None
) -> Expr:
    return (input.cast(DType.FP32) - _along(input, zero_point, axis)) * _along(input, scale, axis)
