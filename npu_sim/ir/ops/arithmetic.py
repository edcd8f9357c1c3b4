"""Elementwise arithmetic on integers and floats."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.fixedpoint.rounding import Rounding, scale
from npu_sim.ir import Context, DType, TensorType, WorkClass, require
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.elementwise import Elementwise, Widened
from npu_sim.ir.ops.sums import widen

_ARITHMETIC_TYPES = (DType.INT32, *rules.FLOATS)


class Add(Widened):
    name = "ADD"
    work = WorkClass.ADD
    arity = 2
    tosa_types = _ARITHMETIC_TYPES
    extra_types = (DType.INT64,)
    function = np.add


class Sub(Widened):
    name = "SUB"
    work = WorkClass.ADD
    arity = 2
    tosa_types = _ARITHMETIC_TYPES
    extra_types = (DType.INT64,)
    function = np.subtract


class Abs(Widened):
    name = "ABS"
    work = WorkClass.SIMPLE
    tosa_types = _ARITHMETIC_TYPES
    extra_types = (DType.INT64,)
    function = np.abs


@dataclass(frozen=True)
class Mul(Elementwise):
    """Integers give int32. With a shift the product is rounded, ties up; without, its low bits are kept."""

    name = "MUL"
    work = WorkClass.MULTIPLY
    arity = 2
    tosa_types = (*rules.INTEGERS, *rules.FLOATS)
    extra_types = (DType.INT64,)

    shift: int = 0

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        same = super().infer(inputs)
        require(0 <= self.shift <= 63, f"the shift must be from 0 to 63, not {self.shift}")
        require(
            self.shift == 0 or same.dtype is DType.INT32, f"{same.dtype} takes no shift, not {self.shift}"
        )
        return TensorType(same.shape, DType.INT32) if same.dtype in rules.NARROW_INTEGERS else same

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        product = np.asarray(widen(inputs[0]) * widen(inputs[1]))
        if result.dtype.is_float:
            context.report_new_nans(product, inputs, np.multiply)
            return context.rounded(product, result.dtype)
        if self.shift == 0:
            return product.astype(result.dtype.numpy)
        return context.wrapped(scale(product, 1, self.shift, Rounding.SINGLE), result.dtype)


class IntDiv(Elementwise):
    """The quotient, truncated towards zero."""

    name = "INTDIV"
    work = WorkClass.DIVIDE
    arity = 2
    tosa_types = (DType.INT32,)
    extra_types = (DType.INT64,)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        dividend, divisor = map(widen, inputs)
        context.require(divisor != 0, divisor, "the divisor must not be zero")
        quotient = np.abs(dividend) // np.abs(divisor) * np.sign(dividend) * np.sign(divisor)
        return context.wrapped(quotient, result.dtype)


@dataclass(frozen=True)
class Negate(Elementwise):
    name = "NEGATE"
    work = WorkClass.SIMPLE
    tosa_types = (*rules.INTEGERS, *rules.FLOATS)

    input_zp: int = 0
    output_zp: int = 0

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        rules.require_tosa_zero_point("input1_zp", self.input_zp, inputs[0].dtype)
        rules.require_tosa_zero_point("output_zp", self.output_zp, inputs[0].dtype)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        if result.dtype.is_float:
            return -inputs[0]
        negated = context.wrapped(self.output_zp - widen(inputs[0], self.input_zp), DType.INT32)
        return context.saturated(negated, result.dtype)


@dataclass(frozen=True)
class Extremum(Elementwise):
    arity = 2
    work = WorkClass.SIMPLE
    tosa_types = _ARITHMETIC_TYPES
    extra_types = (DType.INT64,)

    ignore_nan: bool = False


class Maximum(Extremum):
    name = "MAXIMUM"

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return (np.fmax if self.ignore_nan else np.maximum)(inputs[0], inputs[1])


class Minimum(Extremum):
    name = "MINIMUM"

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return (np.fmin if self.ignore_nan else np.minimum)(inputs[0], inputs[1])
