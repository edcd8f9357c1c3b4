"""Average and maximum over a sliding window. Padding is never counted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from npu_sim.fixedpoint.rounding import Rounding, scale
from npu_sim.ir import Context, DType, Shape, TensorType, WorkClass, access, require
from npu_sim.ir.access import AccessPattern, Axes, Box
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.sums import widen
from npu_sim.ir.ops.windows import Window


@dataclass(frozen=True, kw_only=True)
class Pool(rules.Typed):
    tosa_types: ClassVar[tuple[DType, ...]] = (*rules.NARROW_INTEGERS, *rules.FLOATS)

    kernel: tuple[int, ...]
    stride: tuple[int, ...] = (1, 1)
    pad: tuple[int, ...] = (0, 0, 0, 0)

    @property
    def window(self) -> Window:
        return Window(self.kernel, self.stride, (1, 1), self.pad)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        rules.require_rank(data, 4)
        extents = self.window.output_extents(data.shape[1:3])
        require(
            all(pad < self.kernel[edge // 2] for edge, pad in enumerate(self.pad)),
            f"pad {list(self.pad)} must be smaller than the kernel {list(self.kernel)}",
        )
        return TensorType((data.shape[0], *extents, data.shape[3]), data.dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [self.window.axes(inputs[0], access.identical(inputs[0][3], 3))]

    def for_tile(self, box: Box, source: Box, axes: Axes) -> Self:
        return replace(self, pad=access.tile_padding(box, source, axes))

    def products(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return result.size * self.window.most_seen(inputs[0].shape[1:3])

    def fold(self, function: np.ufunc, start: float, values: np.ndarray, result: TensorType) -> np.ndarray:
        """Reduce each window separably, by rows and then columns. A float sum must keep row-major order."""
        if min(self.kernel) == 1 or (function is np.add and result.dtype.is_float):
            return _fold(function, start, values, self.window, result.shape)
        rows = _fold(function, start, values, self.window.along(1), (*values.shape[:2], *result.shape[2:]))
        return _fold(function, start, rows, self.window.along(0), result.shape)


def _fold(function: np.ufunc, start: float, values: np.ndarray, window: Window, shape: Shape) -> np.ndarray:
    folded = np.full(shape, start, values.dtype)
    for tap in window.taps(values.shape[1:3]):
        function(folded[tap.result], values[tap.source], out=folded[tap.result])
    return folded


@dataclass(frozen=True, kw_only=True)
class MaxPool2d(Pool):
    name = "MAX_POOL2D"
    work = WorkClass.MAX_POOL

    ignore_nan: bool = False

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        if not result.dtype.is_float:
            return self.fold(np.maximum, result.dtype.range[0], inputs[0], result)
        if self.ignore_nan:
            return self.fold(np.fmax, np.nan, inputs[0], result)
        return self.fold(np.maximum, -np.inf, inputs[0], result)


@dataclass(frozen=True, kw_only=True)
class AvgPool2d(Pool):
    name = "AVG_POOL2D"
    work = WorkClass.POOL

    input_zp: int = 0
    output_zp: int = 0

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        rules.require_tosa_zero_point("input_zp", self.input_zp, inputs[0].dtype)
        rules.require_tosa_zero_point("output_zp", self.output_zp, inputs[0].dtype)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        total = self.fold(np.add, 0, widen(inputs[0], self.input_zp), result)
        if result.dtype.is_float:
            context.report_new_nans(total, inputs, lambda tame: self.fold(np.add, 0, widen(tame), result))
            return context.rounded(total / self._counts(inputs[0].shape, result.shape), result.dtype)
        multipliers, shifts = self.reciprocals(inputs[0].shape, result.shape)
        mean = scale(context.accumulated(total, DType.INT32), multipliers, shifts, Rounding.SINGLE)
        return context.saturated(mean + self.output_zp, result.dtype)

    def reciprocals(self, data: Sequence[int], result: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each window's multiplier and shift, as [height, width, 1].

        TOSA's reciprocal_scale: a ratio just above 1 / count, which takes ties away from zero.
        """
        counts = self._counts(data, result)
        count_bits = np.frexp(counts - 1)[1].astype(np.int64)
        return (((1 << 30) + 1) << count_bits) // counts, 30 + count_bits

    def _counts(self, data: Sequence[int], result: Sequence[int]) -> np.ndarray:
        """How many real elements each window covers, as [height, width, 1]."""
        covered = []
        for axis in range(2):
            starts = np.arange(result[1 + axis]) * self.stride[axis] - self.pad[2 * axis]
            covered.append(np.minimum(starts + self.kernel[axis], data[1 + axis]) - np.maximum(starts, 0))
        return np.outer(*covered)[..., None]
