"""Convolutions, sums and pools in an engine's own arithmetic."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npu_sim.fixedpoint.accumulator import Accumulator
from npu_sim.fixedpoint.stages import StageKind
from npu_sim.ir import Context, DType, Shape, TensorType, WorkClass, access, require
from npu_sim.ir.access import AccessPattern
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.convolution import Conv2d
from npu_sim.ir.ops.pooling import Pool
from npu_sim.ir.ops.staged import Staged, StageOperator
from npu_sim.ir.ops.sums import dot, widen
from npu_sim.ir.ops.windows import Window


@dataclass(frozen=True, kw_only=True)
class ArrayConv2d(Staged, Conv2d):
    """A bare MAC array's convolution of an input and weights, with neither zero points nor a bias.

    The border holds `pad_value`. The result is int48, and holds what the accumulator does.
    """

    name = "ARRAY_CONV2D"
    arity = 2
    tosa_types = ()
    extra_types = rules.NARROW_INTEGERS

    accumulator: Accumulator
    pad_value: int = 0

    def window(self, weights: Shape) -> Window:
        return replace(super().window(weights), ends_exactly=False)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        data, weights = inputs
        rules.require_type(weights, (DType.INT4, *rules.NARROW_INTEGERS), "weight")
        rules.require_rank(data, 4)
        rules.require_rank(weights, 4, "weights")
        taken, made = self.channels(weights.shape)
        require(data.shape[-1] == taken, f"the input has {data.shape[-1]} channels, the weights take {taken}")
        require(self.input_zp == self.weight_zp == 0, "the array has no zero points")
        _require_pad_value(self.pad_value, data.dtype)
        return TensorType((data.shape[0], *self.output_extents(data.shape, weights.shape), made), DType.INT48)

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        Staged.check_tosa(self, inputs)

    def can_split(self, inputs: Sequence[TensorType]) -> bool:
        """Partial sums are exact, so they serve only where the order of the additions cannot matter."""
        largest = math.prod(inputs[1].shape[1:]) << (inputs[0].dtype.bits + inputs[1].dtype.bits - 2)
        return self.accumulator.is_order_free(largest)

    def accumulate(self, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        # The border is never built: conv(x, w) = conv(x - pad_value, w) + pad_value * sum(w).
        centred = super().accumulate([widen(inputs[0], self.pad_value), inputs[1]], result)
        return centred + self.pad_value * inputs[1].sum((1, 2, 3), np.int64)

    def finish(
        self, context: Context, total: np.ndarray, inputs: Sequence[np.ndarray], result: TensorType
    ) -> np.ndarray:
        return context.accumulated_in(self.accumulator, [total])

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        peak = int(np.abs(widen(inputs[0])).max(initial=abs(self.pad_value)))
        if self.accumulator.is_order_free(peak * int(np.abs(widen(inputs[1])).sum((1, 2, 3)).max(initial=0))):
            return super().compute(context, inputs, result)
        return context.accumulated_in(self.accumulator, self._addends(inputs, result))

    def _addends(self, inputs: Sequence[np.ndarray], result: TensorType) -> Iterator[np.ndarray]:
        """The exact sum of each group of channels at each tap, in the order in which they are added."""
        data, weights = widen(inputs[0], self.pad_value), widen(inputs[1])
        taps = {tap.position: tap for tap in self.window(weights.shape).taps(data.shape[1:3])}
        group, order = self.accumulator.addition_channels, self.accumulator.addition_order
        loops: dict[str, Iterable[int]] = {
            "rows": range(weights.shape[1]),
            "columns": range(weights.shape[2]),
            "channels": range(0, weights.shape[3], group),
        }
        for indices in itertools.product(*(loops[name] for name in order)):
            at = dict(zip(order, indices, strict=True))
            position, channels = (at["rows"], at["columns"]), slice(at["channels"], at["channels"] + group)
            factors = weights[:, *position, channels]
            addend = np.broadcast_to(self.pad_value * factors.sum(1), result.shape).copy()
            if tap := taps.get(position):
                addend[tap.result] += dot(data[tap.source][..., channels], factors.T)
            yield addend


@dataclass(frozen=True, kw_only=True)
class ArraySum(Staged):
    """The accumulator alone: it adds the values along the last axis in order, one addition for each."""

    name = "ARRAY_SUM"
    work = WorkClass.REDUCTION
    extra_types = (*rules.INTEGERS, DType.INT48)

    accumulator: Accumulator

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        require(inputs[0].rank and inputs[0].shape[-1], "needs at least one addend")
        return TensorType((*inputs[0].shape[:-1], 1), DType.INT48)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        (shape,) = inputs
        return [access.aligned(shape, {len(shape) - 1: access.reduced(shape[-1])})]

    def with_leading_axis(self, count: int) -> "ArraySum":
        return self

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return context.accumulated_in(self.accumulator, np.moveaxis(widen(inputs[0]), -1, 0)[..., None])


@dataclass(frozen=True, kw_only=True)
class StagePool(StageOperator, Pool):
    """A maximum or minimum ignores the border. An average counts it as `pad_value`.

    An average multiplies the window's sum by the reciprocal of its width and then by that of its height,
    and rounds after each.
    """

    name = "STAGE_POOL"
    kinds = (StageKind.POOL,)
    tosa_types = ()
    extra_types = rules.NARROW_INTEGERS

    function: str = "max"
    pad_value: int = 0
    reciprocals: tuple[int, ...] | None = None
    """Of the height and the width, with the stage's fraction bits. Left out, the nearest."""

    @property
    def work(self) -> WorkClass:
        return WorkClass.POOL if self.function == "average" else WorkClass.MAX_POOL

    @property
    def window(self) -> Window:
        return replace(super().window, ends_exactly=False)

    @property
    def factors(self) -> tuple[int, ...]:
        return self.reciprocals or tuple(
            round((1 << self.stage.fraction_bits) / side) for side in self.kernel
        )

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        result = super().infer(inputs)
        self.check_function(self.function)
        self.check(
            result.dtype.bits <= self.stage.bits, f"has {self.stage.bits} bits, too few for {result.dtype}"
        )
        _require_pad_value(self.pad_value, result.dtype)
        rules.require_values("reciprocals", self.factors, 2)
        for factor in self.factors:
            self.check_range("a reciprocal", factor, 0, 1 << self.stage.fraction_bits)
        return result

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        least, greatest = result.dtype.range
        if self.function == "max":
            return self.fold(np.maximum, least, inputs[0], result)
        if self.function == "min":
            return self.fold(np.minimum, greatest, inputs[0], result)
        mean = (
            self.fold(np.add, 0, widen(inputs[0], self.pad_value), result) + self.pad_value * self.window.size
        )
        for factor in reversed(self.factors):
            mean = self.stage.scaled(mean, factor, self.stage.fraction_bits)
        return context.saturated(mean, result.dtype)


def _require_pad_value(value: int, dtype: DType) -> None:
    require(dtype.range[0] <= value <= dtype.range[1], f"pad_value {value} does not fit {dtype}")
