"""Reductions along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from npu_sim.ir import Context, DType, Shape, TensorType, WorkClass, access
from npu_sim.ir.access import AccessPattern
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.sums import Accumulating, sum_along, widen


@dataclass(frozen=True)
class Reduction(rules.Typed):
    """The axis stays, with an extent of 1."""

    work = WorkClass.REDUCTION

    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        rules.require_axis(data, self.axis)
        return TensorType((*data.shape[: self.axis], 1, *data.shape[self.axis + 1 :]), data.dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [access.aligned(inputs[0], {self.axis: access.reduced(inputs[0][self.axis])})]

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, axis=self.axis + 1)


class ReduceAll(Reduction):
    name = "REDUCE_ALL"
    tosa_types = (DType.BOOL,)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return np.logical_and.reduce(inputs[0], self.axis, keepdims=True)


class ReduceAny(Reduction):
    name = "REDUCE_ANY"
    tosa_types = (DType.BOOL,)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return np.logical_or.reduce(inputs[0], self.axis, keepdims=True)


@dataclass(frozen=True)
class _ReduceExtremum(Reduction):
    tosa_types = (*rules.INTEGERS, *rules.FLOATS)
    functions: ClassVar[tuple[np.ufunc, np.ufunc]]

    ignore_nan: bool = False

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return self.functions[bool(self.ignore_nan)].reduce(inputs[0], self.axis, keepdims=True)


class ReduceMax(_ReduceExtremum):
    name = "REDUCE_MAX"
    functions = np.maximum, np.fmax


class ReduceMin(_ReduceExtremum):
    name = "REDUCE_MIN"
    functions = np.minimum, np.fmin


class ReduceProduct(Reduction):
    name = "REDUCE_PRODUCT"
    tosa_types = rules.FLOATS

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        in_order = np.multiply.accumulate(widen(inputs[0]), self.axis)
        product, finite = in_order.take([-1], self.axis), np.isfinite(inputs[0]).all(self.axis, keepdims=True)
        context.report_new_nans(product, inputs, lambda tame: tame.prod(self.axis, keepdims=True))
        context.report_overflow(result.dtype, np.count_nonzero(np.isinf(product) & finite))
        return context.rounded(product, result.dtype)


class ReduceSum(Reduction, Accumulating):
    name = "REDUCE_SUM"
    tosa_types = (DType.INT32, *rules.FLOATS)
    extra_types = (DType.INT64,)

    def accumulate(self, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return sum_along(widen(inputs[0]), self.axis)


@dataclass(frozen=True)
class ArgMax(rules.Typed):
    """The first index of the largest value. The axis is removed."""

    name = "ARGMAX"
    work = WorkClass.REDUCTION
    tosa_types = (*rules.NARROW_INTEGERS, *rules.FLOATS)
    extra_types = (DType.INT32,)

    axis: int
    ignore_nan: bool = False

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        rules.require_axis(data, self.axis)
        return TensorType(data.shape[: self.axis] + data.shape[self.axis + 1 :], DType.INT32)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        axes = [access.identical(n, at - (at > self.axis)) for at, n in enumerate(inputs[0])]
        axes[self.axis] = access.reduced(inputs[0][self.axis])
        return [tuple(axes)]

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, axis=self.axis + 1)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        (values,) = inputs
        if self.ignore_nan:
            values = values == np.fmax.reduce(values, self.axis, keepdims=True)
        return values.argmax(self.axis).astype(np.int32)


@dataclass(frozen=True)
class ArgSort(rules.Typed):
    """An extension: the indices that sort an axis. Equal values keep their order, and NaN is the largest."""

    name = "ARGSORT"
    work = WorkClass.SIMPLE
    tosa_types = ()
    extra_types = (*rules.INTEGERS, DType.UINT8, DType.INT64, *rules.FLOATS)

    axis: int
    descending: bool = False

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        rules.require_axis(inputs[0], self.axis)
        return TensorType(inputs[0].shape, DType.INT32)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [access.aligned(inputs[0], {self.axis: access.whole(inputs[0][self.axis])})]

    def with_leading_axis(self, count: int) -> Self:
        return replace(self, axis=self.axis + 1)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        (values,) = inputs
        if not self.descending:
            return values.argsort(self.axis, "stable").astype(np.int32)
        from_end = np.flip(values, self.axis).argsort(self.axis, "stable")
        return (values.shape[self.axis] - 1 - np.flip(from_end, self.axis)).astype(np.int32)
