"""Functions of floats. Each is computed in float64 and rounded once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npu_sim.ir import Context, DType, TensorType, WorkClass
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.elementwise import Widened


@dataclass(frozen=True)
class FloatFunction(Widened):
    tosa_types: ClassVar[tuple[DType, ...]] = rules.FLOATS
    work = WorkClass.TRANSCENDENTAL


class Ceil(FloatFunction):
    name = "CEIL"
    work = WorkClass.SIMPLE
    function = np.ceil


class Floor(FloatFunction):
    name = "FLOOR"
    work = WorkClass.SIMPLE
    function = np.floor


class Exp(FloatFunction):
    name = "EXP"
    function = np.exp


class Log(FloatFunction):
    name = "LOG"
    function = np.log

    def report_infinities(self, context: Context, count: int, result: TensorType) -> None:
        """log(0) is exactly -inf, and is how a model turns a 0/1 mask into an additive one."""


class Cos(FloatFunction):
    name = "COS"
    function = np.cos


class Sin(FloatFunction):
    name = "SIN"
    function = np.sin


class Tanh(FloatFunction):
    name = "TANH"
    function = np.tanh


class Erf(FloatFunction):
    name = "ERF"
    function = np.vectorize(math.erf, otypes=[np.float64])


class Reciprocal(FloatFunction):
    name = "RECIPROCAL"
    work = WorkClass.DIVIDE
    function = np.reciprocal
    divides = True


class Pow(FloatFunction):
    name = "POW"
    work = WorkClass.POWER
    arity = 2
    function = np.power

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        base, exponent = inputs
        defined = np.isfinite(base) & np.isfinite(exponent) & ((base > 0) | ((base == 0) & (exponent > 0)))
        context.report(
            "a power's operands were negative ** y, 0 ** y with y <= 0, or not finite",
            np.count_nonzero(~defined),
        )
        return super().compute(context, inputs, result)


class Rsqrt(FloatFunction):
    name = "RSQRT"
    work = WorkClass.DIVIDE
    divides = True

    @staticmethod
    def function(values: np.ndarray) -> np.ndarray:
        return 1 / np.sqrt(values)


class Sigmoid(FloatFunction):
    name = "SIGMOID"

    @staticmethod
    def function(values: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-values))
