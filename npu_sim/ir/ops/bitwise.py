"""Operators on the bits of integers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.ir import Context, DType, TensorType, WorkClass
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.elementwise import Elementwise, Exact


class BitwiseAnd(Exact):
    name = "BITWISE_AND"
    arity = 2
    tosa_types = rules.INTEGERS
    function = np.bitwise_and


class BitwiseOr(Exact):
    name = "BITWISE_OR"
    arity = 2
    tosa_types = rules.INTEGERS
    function = np.bitwise_or


class BitwiseXor(Exact):
    name = "BITWISE_XOR"
    arity = 2
    tosa_types = rules.INTEGERS
    function = np.bitwise_xor


class BitwiseNot(Exact):
    name = "BITWISE_NOT"
    tosa_types = rules.INTEGERS
    function = np.invert


class Clz(Exact):
    name = "CLZ"
    tosa_types = (DType.INT32,)

    @staticmethod
    def function(values: np.ndarray) -> np.ndarray:
        return (32 - np.frexp(values.astype(np.uint32).astype(np.float64))[1]).astype(np.int32)


@dataclass(frozen=True)
class Shift(Elementwise):
    arity = 2
    work = WorkClass.SIMPLE
    tosa_types = rules.INTEGERS
    extra_types = (DType.INT64,)

    @staticmethod
    def checked_counts(context: Context, counts: np.ndarray, dtype: DType) -> np.ndarray:
        """An out-of-range count is an error. After an overflow, which may have caused it, it is clipped."""
        in_range = (counts >= 0) & (counts < dtype.bits)
        if in_range.all():
            return counts
        rule = f"a shift of {dtype} must be from 0 to {dtype.bits - 1}"
        if not any(hazard.unpredictable for hazard in context.hazards):
            context.require(in_range, counts, rule)
        context.report(f"{rule}, and was clipped to that", np.count_nonzero(~in_range))
        return np.clip(counts, 0, dtype.bits - 1)


class LogicalLeftShift(Shift):
    name = "LOGICAL_LEFT_SHIFT"

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return inputs[0] << self.checked_counts(context, inputs[1], result.dtype)


class LogicalRightShift(Shift):
    name = "LOGICAL_RIGHT_SHIFT"

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        unsigned = np.dtype(f"uint{result.dtype.bits}")
        counts = self.checked_counts(context, inputs[1], result.dtype)
        return (inputs[0].astype(unsigned) >> counts.astype(unsigned)).astype(result.dtype.numpy)


@dataclass(frozen=True)
class ArithmeticRightShift(Shift):
    """Floors or, with `round`, takes ties up."""

    name = "ARITHMETIC_RIGHT_SHIFT"

    round: bool = False

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        counts = self.checked_counts(context, inputs[1], result.dtype)
        floored = inputs[0] >> counts
        if not self.round:
            return floored
        # Adding the last bit shifted out is exact at every width; adding half first could overflow.
        return floored + (((inputs[0] << 1) >> counts) & 1)
