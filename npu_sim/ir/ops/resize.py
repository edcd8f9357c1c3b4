"""Nearest-neighbour and bilinear resizing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from npu_sim.ir import Context, DType, Shape, TensorType, WorkClass, access, require
from npu_sim.ir.access import AccessPattern, Axes, AxisDependence, AxisKind, Box
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.sums import widen

LARGEST_EXTENT = 16383
LARGEST_NUMERATOR = 1 << 11


@dataclass(frozen=True, kw_only=True)
class Resize(rules.Typed):
    """Output position p samples the input at (p * denominator + offset) / numerator.

    An integer bilinear result is left multiplied by both numerators.
    """

    name = "RESIZE"
    tosa_types = (*rules.NARROW_INTEGERS, *rules.FLOATS)

    scale: tuple[int, ...]
    """Numerator and denominator for the height, then for the width."""
    offset: tuple[int, ...] = (0, 0)
    border: tuple[int, ...] = (0, 0)
    bilinear: bool = False

    @property
    def work(self) -> WorkClass:
        return WorkClass.BILINEAR_RESIZE if self.bilinear else WorkClass.NEAREST_RESIZE

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        rules.require_rank(data, 4)
        rules.require_values("scale", self.scale, 4, least=1)
        rules.require_values("offset", self.offset, 2)
        rules.require_values("border", self.border, 2)
        extents = []
        for axis in range(2):
            numerator, denominator = self.ratio(axis)
            span = (data.shape[1 + axis] - 1) * numerator - self.offset[axis] + self.border[axis]
            require(
                span >= 0 and span % denominator == 0,
                f"the scaled extent {span} must be a non-negative multiple of the denominator {denominator}",
            )
            extents.append(span // denominator + 1)
        widened = {DType.INT8: DType.INT32, DType.INT16: DType.INT48} if self.bilinear else {}
        return TensorType((data.shape[0], *extents, data.shape[3]), widened.get(data.dtype, data.dtype))

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        (data,), spatial = inputs, []
        for axis, offset in enumerate(self.offset, start=1):
            numerator, denominator = self.ratio(axis - 1)
            mapping = denominator, offset, offset + numerator, numerator
            spatial.append(AxisDependence(AxisKind.MAPPED, data[axis], axis, *mapping, repeats_edge=True))
        return [(access.identical(data[0], 0), *spatial, access.identical(data[3], 3))]

    def for_tile(self, box: Box, source: Box, axes: Axes) -> Self:
        offset = tuple(
            axes[at].first + box[at].start * axes[at].step - source[at].start * axes[at].divisor
            for at in (1, 2)
        )
        return replace(self, offset=offset)

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        largest = max(*inputs[0].shape[1:3], *self.infer(inputs).shape[1:3])
        require(
            largest <= LARGEST_EXTENT, f"height and width must be at most {LARGEST_EXTENT}, not {largest}"
        )
        for axis in range(2):
            numerator, denominator = self.ratio(axis)
            offset, border = self.offset[axis], self.border[axis]
            require(numerator <= LARGEST_NUMERATOR, f"numerator {numerator} exceeds {LARGEST_NUMERATOR}")
            require(denominator < 16 * numerator, f"scale {numerator}/{denominator} must be above 1/16")
            require(
                -numerator <= offset < 16 * numerator, f"offset {offset} must be in [-1, 16) x {numerator}"
            )
            require(
                -16 * numerator <= border < numerator, f"border {border} must be in [-16, 1) x {numerator}"
            )

    def ratio(self, axis: int) -> tuple[int, int]:
        return self.scale[2 * axis], self.scale[2 * axis + 1]

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        def resampled(data: np.ndarray) -> np.ndarray:
            rows = self._resample(widen(data) if self.bilinear else data, 0, result.shape[1])
            return self._resample(rows, 1, result.shape[2])

        values = resampled(inputs[0])
        if not self.bilinear:
            return values
        if result.dtype.is_float:
            context.report_new_nans(values, inputs, resampled)
            return context.rounded(values / (self.scale[0] * self.scale[2]), result.dtype)
        return context.accumulated(values, result.dtype)

    def _resample(self, values: np.ndarray, axis: int, extent: int) -> np.ndarray:
        numerator, denominator = self.ratio(axis)
        whole, part = np.divmod(np.arange(extent) * denominator + self.offset[axis], numerator)
        if not self.bilinear:
            return values.take(whole + (2 * part >= numerator), 1 + axis, mode="clip")
        weight = part.reshape(-1, *[1] * (2 - axis))
        before, after = (values.take(index, 1 + axis, mode="clip") for index in (whole, whole + 1))
        return before * (numerator - weight) + after * weight
