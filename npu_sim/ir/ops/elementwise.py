"""The base classes of operators that work on each element alone."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from npu_sim.ir import Context, Shape, TensorType, WorkClass, access
from npu_sim.ir.access import AccessPattern
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.sums import widen


@dataclass(frozen=True)
class Elementwise(rules.Typed):
    """The inputs have one rank and broadcast where an extent is 1."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        rules.require_same_type(inputs)
        return TensorType(rules.broadcast_shape(inputs), inputs[0].dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [access.aligned(shape) for shape in inputs]

    def with_leading_axis(self, count: int) -> Self:
        return self


@dataclass(frozen=True)
class Exact(Elementwise):
    """A function whose result always fits the operands' own type."""

    function: ClassVar[Callable[..., np.ndarray]]
    work = WorkClass.SIMPLE

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return type(self).function(*inputs)


@dataclass(frozen=True)
class Widened(Elementwise):
    """A function that is computed in int64 or float64, then wrapped or rounded once."""

    function: ClassVar[Callable[..., np.ndarray]]
    divides: ClassVar[bool] = False
    """Whether an infinity from finite operands is a division by zero, and not an overflow."""

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        wide = np.asarray(type(self).function(*map(widen, inputs)))
        if not result.dtype.is_float:
            return context.wrapped(wide, result.dtype)
        if not np.isfinite(wide).all():
            context.report_new_nans(wide, inputs, type(self).function)
            finite = functools.reduce(np.logical_and, map(np.isfinite, inputs))
            self.report_infinities(context, np.count_nonzero(np.isinf(wide) & finite), result)
        return context.rounded(wide, result.dtype)

    def report_infinities(self, context: Context, count: int, result: TensorType) -> None:
        if self.divides:
            context.report("a division by zero gave infinity", count, unpredictable=False)
        else:
            context.report_overflow(result.dtype, count)
