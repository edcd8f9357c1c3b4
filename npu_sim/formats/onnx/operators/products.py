"""Convolutions and matrix products. They are done in integers whenever both operands have codes."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind
from npu_sim.formats.kit import channels_first, rescaling, weighted
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.weighted import Finish, unfinished
from npu_sim.formats.onnx.codes import Weights, about, described
from npu_sim.formats.onnx.nodes import SourceNode, readers_of
from npu_sim.formats.onnx.operators.pooling import window_of
from npu_sim.formats.onnx.site import Site, lowers
from npu_sim.formats.refusals import refuse
from npu_sim.ir import DType, Tensor, require

Recipe = Callable[[Expr, Expr, Expr | None, Finish], Expr]
"""Takes the data, the weights, the bias and the output stage."""


@dataclasses.dataclass(frozen=True)
class Product:
    """One layer's recipe, and where its output channels are."""

    recipe: Recipe
    kind: Kind
    weight_axis: int
    result_axis: int
    groups: int = 1
    """How often the weights' channels repeat in the result, as they do in a transposed convolution."""
    gain: float = 1.0

    def lower(self, at: Site, x: Expr, w: Expr, bias: Expr | None) -> Expr:
        """An integer `bias` is in the accumulator's own steps."""
        if result := self._in_integers(at, x, w, bias):
            return result
        if bias and bias.dtype.is_integer:
            refuse("an integer bias needs 8-bit weights with one scale for each output channel at most")
        return self.recipe(x, w * self.gain if self.gain != 1 else w, bias, unfinished)

    def sums(self, data: Expr, weights: Weights, bias: Expr | None, finish: Finish = unfinished) -> Expr:
        """The operator has one zero point for all weights. The share of several is a second sum."""
        if not np.ptp(weights.zero_points):
            return self.recipe(data, about(weights.codes, int(weights.zero_points.flat[0])), bias, finish)
        spread = weights.codes.constant(np.broadcast_to(weights.zero_points, weights.codes.shape))
        share = self.recipe(data, spread, None, unfinished)
        total = (self.recipe(data, about(weights.codes, 0), bias, unfinished) - share).move_axis(
            self.result_axis, -1
        )
        return total.wrap(finish(total.tensor, slice(None))).move_axis(-1, self.result_axis)

    def _in_integers(self, at: Site, x: Expr, w: Expr, bias: Expr | None) -> Expr | None:
        data, weights = at.book.codes_of(x), at.book.weights_of(w)
        if not (data and weights and self._suits(data, weights)) or (bias and bias.data is None):
            return None
        scale = rescaling.scale_of(data.tensor)
        scales = np.tile(weights.scales.ravel(), self.groups if weights.scales.size > 1 else 1)
        steps = self.gain * scale * scales.astype(np.float64)
        held_bias = bias and _in_steps(at, bias, steps, weighted.accumulator_type(data.tensor))
        if bias and not held_bias:
            return None
        if at.target is None:
            return self.sums(data, weights, held_bias, _to_floats(x, steps))
        rule, output = at.rule(self.kind, data), at.target.held
        if data.dtype is DType.INT16 and output.zero_point:
            # Such codes span up to 17 bits, which a 16-bit multiplier would blur.
            rule = dataclasses.replace(rule, multiplier_bits=32)
        finish = rescaling.finish_with(at.builder, rule, float(np.float32(self.gain * scale)), scales, output)
        codes = described(self.sums(data, weights, held_bias, finish), output.quantization)
        return at.book.dequantized(codes, x.dtype)

    def _suits(self, data: Expr, weights: Weights) -> bool:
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


def _in_steps(at: Site, bias: Expr, steps: np.ndarray, dtype: DType) -> Expr | None:
    """The bias in the accumulator's steps, if it fits. Quantisers store it so, at a float32 scale."""
    assert bias.data is not None
    if bias.dtype.is_integer:
        return bias.cast(dtype)
    stored = at.book.weights.get(bias.tensor)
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
    def finish(sums: Tensor, channels: slice) -> Tensor:
        scales = like.constant(steps[channels] if len(steps) > 1 else steps, DType.FP32)
        return (like.wrap(sums).cast(DType.FP32) * scales).cast(like.dtype).tensor

    return finish


def convolution_of(
    x: Expr, w: Expr, group: int = 1, kernel_shape: Sequence[int] = (), **geometry: Any
) -> Product:
    require(
        w.rank == x.rank >= 3, f"the input {list(x.shape)} and the weights {list(w.shape)} must have one rank"
    )
    taken = w.shape[1] * group
    require(x.shape[1] == taken, f"the input has {x.shape[1]} channels, the weights take {taken}")
    window = window_of(x, w.shape[2:], **geometry)

    def recipe(data: Expr, weights: Expr, bias: Expr | None, finish: Finish) -> Expr:
        return channels_first.convolution(data, weights, bias, window, finish)

    return Product(recipe, Kind.DEPTHWISE if group == x.shape[1] > 1 else Kind.CONVOLUTION, 0, 1)


@lowers("Conv")
def _conv(at: Site, x: Expr, w: Expr, bias: Expr | None = None, **attributes: Any) -> Expr:
    return convolution_of(x, w, **attributes).lower(at, x, w, bias)


@lowers("ConvTranspose")
def _conv_transpose(
    at: Site,
    x: Expr,
    w: Expr,
    bias: Expr | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Expr:
    if x.rank > 4:
        refuse("a transposed convolution over three extents is not supported")
    window, extents = window_of(x, w.shape[2:], **geometry), np.array(x.shape[2:])
    extra = np.array(output_padding or [0] * len(extents))
    before, after = np.array(window.pad[::2]), np.array(window.pad[1::2])
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(extents) :] if output_shape else extents * window.stride
        excess = (extents - 1) * window.stride + window.reach + extra - wanted
        excess = excess if output_shape else np.maximum(excess, 0)
        before = (np.maximum(excess, 0) + (auto_pad != "SAME_UPPER")) // 2
        after = excess - before
    window = dataclasses.replace(window, pad=tuple(np.stack([before, after - extra], 1).ravel().tolist()))

    def recipe(data: Expr, weights: Expr, bias: Expr | None, finish: Finish) -> Expr:
        return channels_first.transposed_convolution(data, weights, bias, window, group, finish)

    return Product(recipe, Kind.TRANSPOSED, 1, 1, groups=group).lower(at, x, w, bias)


def _matmul_recipe(a: Expr, b: Expr, bias: Expr | None, finish: Finish) -> Expr:
    require(a.rank and b.rank, "cannot multiply a scalar by a matrix")
    if b.rank == 2 and (bias or (b.data is not None and b.dtype is not DType.INT16)):
        require(a.shape[-1] == b.shape[0], f"cannot multiply {list(a.shape)} by {list(b.shape)}")
        return a.then(weighted.fully_connected, b.transpose(1, 0), bias, finish).reshape(*a.shape[:-1], -1)
    left, right = a.reshape(1, -1) if a.rank == 1 else a, b.reshape(-1, 1) if b.rank == 1 else b
    total = left.then(weighted.batch_matmul, right, finish)
    columns = b.shape[-1:] if b.rank > 1 else ()
    return total.reshape(*total.shape[:-2], *a.shape[-2:-1], *columns)


MATMUL = Product(_matmul_recipe, Kind.MATMUL, -1, -1)


@lowers("MatMul")
def _matmul(at: Site, a: Expr, b: Expr, bias: Expr | None = None) -> Expr:
    """Only `with_biases` gives a bias."""
    if a.dtype.is_integer:
        refuse(f"a product of {a.dtype} is not supported")
    return MATMUL.lower(at, a, b, bias)


@lowers("Gemm")
def _gemm(
    at: Site,
    a: Expr,
    b: Expr,
    c: Expr | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Expr:
    require(a.rank == b.rank == 2, f"the operands must be matrices, not {list(a.shape)} and {list(b.shape)}")
    c = c * beta if c and beta != 1 else c
    is_bias = c and math.prod(c.shape[:-1]) == 1

    def recipe(data: Expr, weights: Expr, bias: Expr | None, finish: Finish) -> Expr:
        left, right = data.transpose(1, 0) if transA else data, weights.transpose(1, 0) if transB else weights
        return _matmul_recipe(left, right, bias, finish)

    product = Product(recipe, Kind.FULLY_CONNECTED, 0 if transB else 1, -1, gain=alpha)
    if c and not is_bias:
        if c.dtype.is_integer:
            refuse("an integer bias must be the same for every row")
        return product.lower(dataclasses.replace(at, target=None), a, b, None) + c
    return product.lower(at, a, b, c)


def with_biases(
    nodes: Sequence[SourceNode], values: Mapping[str, Expr | None], outputs: Collection[str]
) -> list[SourceNode]:
    """Exporters write a dense layer of more than two axes as MatMul and Add. Make it one layer again."""
    readers, merged, absorbed = readers_of(nodes), [], set()
    for node in nodes:
        weights = values.get(node.inputs[1]) if node.kind == "MatMul" and len(node.inputs) == 2 else None
        users = readers[node.outputs[0]] if weights and node.outputs[0] not in outputs else []
        if weights and weights.rank == 2 and len(users) == 1 and users[0].kind == "Add":
            names = [
                name
                for name in users[0].inputs
                if (bias := values.get(name)) and bias.shape == weights.shape[1:]
            ]
            if names:
                absorbed.add(users[0])
                node = dataclasses.replace(node, inputs=(*node.inputs, names[0]), outputs=users[0].outputs)
        if node not in absorbed:
            merged.append(node)
    return merged
