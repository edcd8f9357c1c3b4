"""Elementwise arithmetic on integers and floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npu_sim.fixedpoint.rounding import Rounding, scale
from npu_sim.ir import Context, DType, TensorType, WorkClass, require
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.elementwise import Elementwise, Widened
from npu_sim.ir.ops.sums import widen


class _Arithmetic(Elementwise):
    """TOSA does arithmetic in int32 and floats. Narrower integers are rescaled to int32 first."""

    arity: ClassVar[int | None] = 2
    tosa_types = (DType.INT32, *rules.FLOATS)
    extra_types = (DType.INT64,)


class Add(_Arithmetic, Widened):
    name = "ADD"
    work = WorkClass.ADD
    function = np.add


class Sub(_Arithmetic, Widened):
    name = "SUB"
    work = WorkClass.ADD
    function = np.subtract


class Abs(_Arithmetic, Widened):
    name = "ABS"
    work = WorkClass.SIMPLE
    arity = 1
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
class Extremum(_Arithmetic):
    work = WorkClass.SIMPLE
    functions: ClassVar[tuple[np.ufunc, np.ufunc]]
    """The function that propagates NaN, and the one that ignores it."""

    ignore_nan: bool = False

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return self.functions[bool(self.ignore_nan)](*inputs)


class Maximum(Extremum):
    name = "MAXIMUM"
    functions = np.maximum, np.fmax


class Minimum(Extremum):
    name = "MINIMUM"
    functions = np.minimum, np.fmin
