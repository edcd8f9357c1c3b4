"""Sums that come out the same however a layer is tiled.

Integer sums are exact. Float products are exact in float64, and are added in float64 in the order
of their index, so each result depends on its own operands alone.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.ir import Context, TensorType
from npu_sim.ir.ops.rules import Typed

# Operands have at most 17 bits, so float64 adds this many of their products without rounding.
_EXACT_FLOAT64_TERMS = 1 << 21


@dataclass(frozen=True)
class Accumulating(Typed):
    """An operator whose result is a sum. Partial sums stay exact, and only the final sum is narrowed."""

    @abstractmethod
    def accumulate(self, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        """The int64 or float64 sum, without any bias."""

    def can_split(self, inputs: Sequence[TensorType]) -> bool:
        """Whether exact partial sums over parts of the reduced axis give the bits of the whole sum."""
        return not inputs[0].dtype.is_float

    def finish(
        self, context: Context, total: np.ndarray, inputs: Sequence[np.ndarray], result: TensorType
    ) -> np.ndarray:
        context.report_new_nans(total, inputs, lambda *tame: self.accumulate(tame, result))
        return context.accumulated(total, result.dtype)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return self.finish(context, self.accumulate(inputs, result), inputs, result)


def widen(values: np.ndarray, zero_point: int = 0) -> np.ndarray:
    """The values minus their zero point, as the int64 or float64 in which arithmetic is done."""
    wide = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
    return wide - zero_point if zero_point else wide


def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The matrix product of widened operands, [..., M, K] by [..., K, N]."""
    terms = left.shape[-1]
    if left.dtype.kind != "f":
        if terms > _EXACT_FLOAT64_TERMS:
            return left @ right
        return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64)
    columns = np.ascontiguousarray(np.moveaxis(left, -1, 0))[..., None, :]
    rows = np.ascontiguousarray(np.moveaxis(right, -2, 0))[..., None]
    total = np.zeros(np.broadcast_shapes(columns.shape[1:], rows.shape[1:]))
    for column, row in zip(columns, rows, strict=True):
        total += column * row
    return total.swapaxes(-1, -2)


def sum_along(values: np.ndarray, axis: int) -> np.ndarray:
    """The sum of widened values, keeping `axis`. NumPy's own float sum picks its order by the layout."""
    if values.dtype.kind != "f":
        return values.sum(axis, keepdims=True)
    return np.add.accumulate(values, axis).take([-1], axis)
