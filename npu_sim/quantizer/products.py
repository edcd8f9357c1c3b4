"""Lowers convolutions and matrix products: their operands, weights and biases, and the rescale after them."""

import contextlib
import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.formats.kit import rescaling
from npu_sim.formats.kit.quantized_type import accumulator_type, scale_of, zero_point
from npu_sim.ir import DType, Node, Tensor, ops, require
from npu_sim.quantizer.emitter import INT32_LIMIT, INT48_RULE, RULE, Emitter
from npu_sim.quantizer.equalization import Equalization
from npu_sim.quantizer.evaluation import accumulate
from npu_sim.quantizer.planning import params_covering
from npu_sim.quantizer.preparation import along_channels

_LARGEST_BIAS = {DType.INT32: 1 << 30, DType.INT48: 1 << 38}
"""Half of what the accumulator holds; NPUs with 16-bit activations often keep only 40 bits."""
_LARGEST_GAIN = 1 << 13
"""A gain's integers stay within this, so that its product with an int16 stays within INT32_LIMIT."""
_CLIPPINGS = np.linspace(1, 0.3, 15)
"""The shares of a channel's largest weight that are tried as the end of the 4-bit range."""


def lower_weighted(emitter: Emitter, operator: ops.Weighted, node: Node) -> Tensor:
    (source, weights, bias), plan = node.inputs, emitter.plan
    assert bias.data is not None
    require(np.isfinite(bias.data).all(), "its bias holds NaN or infinity")
    biases, reals = np.broadcast_to(bias.data, node.output.shape[-1]), weights.data
    require(reals is None or np.isfinite(reals).all(), "its weights hold NaN or infinity")
    means, divisor = plan.means.get(source, 0.0), np.ones(source.shape[-1])
    if reals is not None and (change := plan.precision.equalizations.get(node)):
        data = emitter.reinterpret(_equalized(emitter, change), source.shape)
        biases = biases + (reals @ change.offset).reshape(len(reals), -1).sum(axis=1)
        divisor = change.divisor
        reals, means = reals * divisor, (means - change.offset) / divisor
    else:
        data = emitter.read(source, plan.operand_type(node))
    dtype = accumulator_type(data.dtype)
    largest_bias = _LARGEST_BIAS[dtype]
    if reals is None:
        lowered = emitter.read(weights, DType.INT8)
        scales = np.array([scale_of(lowered)])
    else:
        # A channel's bias must fit its accumulator, and its rescale must not underflow the shift.
        least = np.maximum(np.abs(biases) / largest_bias, plan.params(node.output).scale / INT32_LIMIT)
        bits = plan.precision.weight_bits
        scales = np.maximum(_weight_scales(operator, reals, weights, bits), least / scale_of(data))
        spread = along_channels(operator, scales, weights)
        if feedback := plan.precision.feedback.get(node):
            codes = feedback.rounded(reals, spread, divisor, _largest_weight(bits))
        else:
            codes = _codes(reals, spread, bits)
        # TOSA has int4 weights only for int8 activations.
        is_int4 = bits == 4 and data.dtype is DType.INT8 and plan.precision.packs_int4
        lowered = emitter.builder.constant(codes, DType.INT4 if is_int4 else DType.INT8)
        biases = biases - _bias_correction(operator, node, means, codes * spread - reals)
    sum_scales = scale_of(data) * scales
    bias = emitter.builder.constant(np.clip(np.rint(biases / sum_scales), -largest_bias, largest_bias), dtype)
    operator = dataclasses.replace(operator, input_zp=zero_point(data), weight_zp=zero_point(lowered))
    return requantized_sums(emitter, emitter.builder.add(operator, data, lowered, bias), sum_scales, node)


def lower_matmul(emitter: Emitter, operator: ops.MatMul, node: Node) -> Tensor:
    left, right = (emitter.read(tensor, emitter.plan.operand_type(node)) for tensor in node.inputs)
    sums = emitter.builder.add(ops.MatMul(a_zp=zero_point(left), b_zp=zero_point(right)), left, right)
    return requantized_sums(emitter, sums, scale_of(left) * scale_of(right), node)


def requantized_sums(
    emitter: Emitter, sums: Tensor, scales: ArrayLike, node: Node, offset: int = 0
) -> Tensor:
    """Rescale accumulators, which have these `scales` and the zero point `offset`, to the node's output."""
    output = emitter.plan.params(node.output, emitter.plan.result_type(node.output))
    rule = INT48_RULE if sums.dtype is DType.INT48 else RULE
    ratios = np.divide(scales, output.scale)
    return rescaling.rescale(emitter.expr(sums), ratios, rule, output, input_zp=offset).tensor


def _equalized(emitter: Emitter, change: Equalization) -> Tensor:
    if change not in emitter.equalized:
        layer, builder = change.layer, emitter.builder
        with builder.layer(layer.name, layer.kind, layer.index) if layer else contextlib.nullcontext():
            values, gain = emitter.read(change.source), float(change.gain[0])
            if change.shift.any() or (change.gain != abs(gain)).any():
                values, gain = scaled_and_shifted(emitter, values, change.gain, change.shift), 1.0
            params = params_covering(change.range, change.dtype)
            emitter.equalized[change] = emitter.requantize(values, params, gain)
    return emitter.equalized[change]


def scaled_and_shifted(emitter: Emitter, values: Tensor, gain: np.ndarray, shift: np.ndarray) -> Tensor:
    """`gain * values + shift` for each channel, as int32: one MUL and at most one ADD."""
    values = emitter.widened(values) if values.dtype is DType.INT8 else values
    # The shift must fit at the product's scale too.
    unit = (
        max(np.abs(gain).max() / _LARGEST_GAIN, np.abs(shift).max() / scale_of(values) / INT32_LIMIT) or 1.0
    )
    gains, shifts = np.rint(gain / unit), np.rint(shift / (scale := unit * scale_of(values)))
    result = emitter.expr(values) * emitter.expr(values).constant(gains)
    if shifts.any():
        result = result + result.constant(shifts)
    bound = emitter.bound(values) * np.abs(gains).max() + np.abs(shifts).max()
    return emitter.with_scale(result.tensor, float(scale), float(bound))


def _codes(reals: np.ndarray, scales: np.ndarray, bits: int) -> np.ndarray:
    return np.clip(np.rint(reals / scales), -_largest_weight(bits), _largest_weight(bits))


def _largest_weight(bits: int) -> int:
    """Weights are symmetric, and TOSA's int4 has no -8."""
    return (1 << (bits - 1)) - 1


def _weight_scales(operator: ops.Weighted, reals: np.ndarray, weights: Tensor, bits: int) -> np.ndarray:
    """One for each output channel. At 4 bits it pays to clip, so the least squared error chooses."""
    others = (0, 1) if isinstance(operator, ops.DepthwiseConv2d) else tuple(range(1, reals.ndim))
    scales = np.abs(reals).max(axis=others).ravel().astype(np.float64) / _largest_weight(bits)
    if bits == 8:
        return scales
    errors, reals = [], reals.astype(np.float32)
    for share in _CLIPPINGS:
        spread = along_channels(operator, np.where(scales > 0, scales * share, 1), weights).astype(np.float32)
        errors.append(np.square(_codes(reals, spread, bits) * spread - reals).sum(axis=others).ravel())
    return scales * _CLIPPINGS[np.argmin(errors, axis=0)]


def _bias_correction(operator: ops.Weighted, node: Node, means: ArrayLike, errors: np.ndarray) -> np.ndarray:
    """The mean error that rounding the weights adds to each output channel."""
    effects = accumulate(operator, [np.broadcast_to(means, node.inputs[0].shape), errors], node.output.type)
    return effects.reshape(-1, node.output.shape[-1]).mean(axis=0, dtype=np.float64)
