"""Convolutions and matrix products, computed in integers whenever both operands are dequantised views."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind
from npu_sim.formats.kit import channels_first, rescaling, weighted
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq.context import QdqContext
from npu_sim.formats.kit.qdq.views import QuantizedWeights, with_quantization, with_zero_point
from npu_sim.formats.kit.quantized_type import accumulator_type
from npu_sim.formats.kit.registry import refuse
from npu_sim.formats.kit.weighted import Finish, unfinished
from npu_sim.ir import DType, require
from npu_sim.ir.ops.windows import Window

Recipe = Callable[..., Expr]
"""Takes the data, the weights, the bias or None, and the output stage as the keyword `finish`."""


@dataclasses.dataclass(frozen=True)
class LinearLayer:
    """A linear layer's recipe, and the axes of its weights and its result that hold the output channels."""

    recipe: Recipe
    kind: Kind
    weight_axis: int
    result_axis: int
    groups: int = 1
    """How often the weights' channels repeat in the result, as they do in a transposed convolution."""
    gain: float = 1.0

    def lower(self, context: QdqContext, x: Expr, w: Expr, bias: Expr | None) -> Expr:
        """Lower in integers if possible, else in floats. An integer `bias` has the accumulator's scale."""
        if result := self._in_integers(context, x, w, bias):
            return result
        if bias and bias.dtype.is_integer:
            refuse("an integer bias needs 8-bit weights with one scale for each output channel at most")
        return self.recipe(x, w * self.gain if self.gain != 1 else w, bias, finish=unfinished)

    def sums(
        self, data: Expr, weights: QuantizedWeights, bias: Expr | None, finish: Finish = unfinished
    ) -> Expr:
        """TOSA has one weight zero point. Per-channel ones need a correction: f(x, w) - f(x, zero_points)."""
        if not np.ptp(weights.zero_points):
            codes = with_zero_point(weights.codes, int(weights.zero_points.flat[0]))
            return self.recipe(data, codes, bias, finish=finish)
        spread = weights.codes.constant(np.broadcast_to(weights.zero_points, weights.codes.shape))
        correction = self.recipe(data, spread, None, finish=unfinished)
        total = self.recipe(data, with_zero_point(weights.codes, 0), bias, finish=unfinished) - correction
        return finish(total.move_axis(self.result_axis, -1), slice(None)).move_axis(-1, self.result_axis)

    def _in_integers(self, context: QdqContext, x: Expr, w: Expr, bias: Expr | None) -> Expr | None:
        data, weights = context.views.codes_of(x), context.views.weights_of(w)
        if not (data and weights and self._has_integer_form(data, weights)) or (bias and bias.data is None):
            return None
        scales = np.tile(weights.scales.ravel(), self.groups if weights.scales.size > 1 else 1)
        steps = self.gain * data.scale * scales.astype(np.float64)
        integer_bias = bias and _quantized_bias(context, bias, steps, accumulator_type(data.dtype))
        if bias and not integer_bias:
            return None
        if context.target is None:
            return self.sums(data, weights, integer_bias, _to_floats(x, steps))
        rule, output = context.rule(self.kind, data), context.target.signed
        if data.dtype is DType.INT16 and output.zero_point:
            # Asymmetric int16 spans 17 bits, which is more than a 16-bit multiplier resolves.
            rule = dataclasses.replace(rule, multiplier_bits=32)
        finish = rescaling.finish_with(rule, float(np.float32(self.gain * data.scale)), scales, output)
        codes = with_quantization(self.sums(data, weights, integer_bias, finish), output.quantization)
        return context.views.dequantized(codes, x.dtype)

    def _has_integer_form(self, data: Expr, weights: QuantizedWeights) -> bool:
        codes, wide = weights.codes, data.dtype is DType.INT16
        by_channel = all(
            values.size == 1 or values.size == values.shape[self.weight_axis] > 1 < codes.rank
            for values in (weights.scales, weights.zero_points)
        )
        if not by_channel or self.gain <= 0 or weights.scales.min() < 0:
            return False
        if self.kind is Kind.MATMUL and (codes.data is None or codes.rank != 2):
            return codes.dtype is data.dtype and weights.scales.size == 1
        return codes.dtype is DType.INT8 and not (wide and np.ptp(weights.zero_points))


def _quantized_bias(context: QdqContext, bias: Expr, steps: np.ndarray, dtype: DType) -> Expr | None:
    """The bias at the accumulator's scale, if it fits. Quantisers store it so, at a float32 scale."""
    assert bias.data is not None
    if bias.dtype.is_integer:
        return bias.cast(dtype)
    stored = context.views.weights.get(bias.tensor)
    if (
        stored
        and not stored.zero_points.any()
        and np.allclose(stored.scales.ravel(), steps, rtol=1e-6, atol=0)
    ):
        return stored.codes.reshape(-1).cast(dtype)
    with np.errstate(all="ignore"):
        counts = np.rint(bias.data.ravel() / steps)
    return bias.constant(counts, dtype) if np.abs(counts).max() < dtype.range[1] // 2 else None


def _to_floats(like: Expr, steps: np.ndarray) -> Finish:
    def finish(sums: Expr, channels: slice) -> Expr:
        scales = like.constant(steps[channels] if len(steps) > 1 else steps, DType.FP32)
        return (sums.cast(DType.FP32) * scales).cast(like.dtype)

    return finish


def convolution(window: Window, *, depthwise: bool = False) -> LinearLayer:
    """As `channels_first.convolution`."""
    recipe = partial(channels_first.convolution, window=window)
    return LinearLayer(recipe, Kind.DEPTHWISE if depthwise else Kind.CONVOLUTION, 0, 1)


def transposed_convolution(window: Window, groups: int = 1) -> LinearLayer:
    """As `channels_first.transposed_convolution`."""
    recipe = partial(channels_first.transposed_convolution, window=window, groups=groups)
    return LinearLayer(recipe, Kind.TRANSPOSED, 1, 1, groups=groups)


def gemm(*, transpose_input: bool = False, transpose_weights: bool = False, gain: float = 1.0) -> LinearLayer:
    """A fully connected layer. The weights are [input, output], or [output, input] if transposed."""

    def recipe(data: Expr, weights: Expr, bias: Expr | None, finish: Finish) -> Expr:
        left = data.transpose(1, 0) if transpose_input else data
        return _matmul_recipe(left, weights.transpose(1, 0) if transpose_weights else weights, bias, finish)

    return LinearLayer(recipe, Kind.FULLY_CONNECTED, 0 if transpose_weights else 1, -1, gain=gain)


def _matmul_recipe(a: Expr, b: Expr, bias: Expr | None, finish: Finish) -> Expr:
    require(a.rank and b.rank, "cannot multiply a scalar by a matrix")
    if b.rank == 2 and (bias or (b.data is not None and b.dtype is not DType.INT16)):
        require(a.shape[-1] == b.shape[0], f"cannot multiply {list(a.shape)} by {list(b.shape)}")
        return weighted.fully_connected(a, b.transpose(1, 0), bias, finish).reshape(*a.shape[:-1], -1)
    return weighted.matmul(a, b, finish)


MATMUL = LinearLayer(_matmul_recipe, Kind.MATMUL, -1, -1)
