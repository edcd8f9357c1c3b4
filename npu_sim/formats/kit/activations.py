"""Elementwise float functions that TOSA lacks, computed in the type that they are given."""

import math

from npu_sim.formats.kit.expression import Expr
from npu_sim.ir import ops


def relu(x: Expr) -> Expr:
    return x.clamp(low=0)


def sigmoid(x: Expr) -> Expr:
    return x.map(ops.Sigmoid())


def tanh(x: Expr) -> Expr:
    return x.map(ops.Tanh())


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return x.where(x > 0, (x.clamp(high=0).map(ops.Exp()) - 1) * alpha)


def hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return (x * alpha + beta).clamp(0, 1)


def softsign(x: Expr) -> Expr:
    return x / (x.map(ops.Abs()) + 1)


def softplus(x: Expr) -> Expr:
    """log(1 + exp(x)), in a form whose exponential cannot overflow."""
    return relu(x) + ((-x.map(ops.Abs())).map(ops.Exp()) + 1).map(ops.Log())


def gelu(x: Expr) -> Expr:
    return x * 0.5 * ((x * math.sqrt(0.5)).map(ops.Erf()) + 1)


def gelu_by_tanh(x: Expr) -> Expr:
    return x * 0.5 * (tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def sign(x: Expr) -> Expr:
    return x.constant(1).where(x > 0, x.constant(-1).where(x < 0, x))


def tan(x: Expr) -> Expr:
    return x.map(ops.Sin()) / x.map(ops.Cos())


def cosh(x: Expr) -> Expr:
    return (x.map(ops.Exp()) + (-x).map(ops.Exp())) * 0.5


def truncate(x: Expr) -> Expr:
    """Round towards zero, as a cast does in C. TOSA's CAST rounds to the nearest."""
    return x.map(ops.Ceil()).where(x < 0, x.map(ops.Floor())) if x.dtype.is_float else x
