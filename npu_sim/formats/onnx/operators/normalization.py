"""Softmax and the normalisations."""

import math

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind, Rule
from npu_sim.formats.kit import floats, movement, normalization, rescaling
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.normalization import per_channel, scaled
from npu_sim.formats.onnx import mlas
from npu_sim.formats.onnx.operators.quantization import affine
from npu_sim.formats.onnx.site import Site, lowers
from npu_sim.formats.refusals import choice, refuse
from npu_sim.ir import DType, ops

_ONE_BITS = 30
"""The largest exponential of a row is 2**30."""
_FRACTION_BITS = 4


@lowers("Softmax", "LogSoftmax")
def _softmax(at: Site, x: Expr, *, axis: int | None = None) -> Expr:
    """Before opset 13 it runs over `axis` and all later ones together."""
    flattens = at.opset < 13
    axis = x.axis((1 if flattens else -1) if axis is None else axis)

    def rows_of(data: Expr) -> Expr:
        return data.reshape(*x.shape[:axis], -1) if flattens else data.move_axis(axis, -1)

    def restored(rows: Expr) -> Expr:
        return rows.reshape(*x.shape) if flattens else rows.move_axis(-1, axis)

    operands = at.operands(x) if at.kind == "Softmax" else []
    if operands and at.target and operands[0].dtype is at.target.held.dtype is DType.INT8:
        rows = rows_of(operands[0])
        if at.as_onnxruntime:
            return at.book.dequantized(restored(mlas.softmax(rows, at.target)), x.dtype)
        if 2**-20 <= at.target.scale <= 1:
            shares = _integer_softmax(rows, at.rule(Kind.OTHER, rows), at.target.held)
            return at.book.dequantized(restored(shares), x.dtype)
    return restored(rows_of(x).then(floats.softmax if at.kind == "Softmax" else floats.log_softmax))


def _integer_softmax(codes: Expr, rule: Rule, output: rescaling.Codes) -> Expr:
    """For any output scale: a table of exponentials, each divided by their sum.

    The sum gives up as many low bits as its count could overflow by. It is then scaled so that a
    quotient is in output steps, with a few fraction bits for the last rescale to round.
    """
    table = np.rint(np.ldexp(np.exp(-rescaling.scale_of(codes.tensor) * np.arange(256)), _ONE_BITS))
    below_peak = codes.reduce(ops.ReduceMax, [-1]).cast(DType.INT32) - codes.cast(DType.INT32)
    powers = codes.constant(table, DType.INT32).then(movement.gather, below_peak, 0)
    dropped = codes.shape[-1].bit_length()
    fraction_bits = max(_FRACTION_BITS, math.ceil(math.log2(output.scale)) + dropped + 1)
    total = powers.then(rescaling.multiply, 1 << 14, 14 + dropped, scale32=False).reduce(ops.ReduceSum, [-1])
    divisor = total.then(
        rescaling.rescale, math.ldexp(output.scale, dropped - fraction_bits), rule, rescaling.RAW
    )
    return (powers / divisor).then(rescaling.rescale, 2.0**-fraction_bits, rule, output)


@lowers("BatchNormalization")
def _batch_norm(
    at: Site,
    x: Expr,
    gain: Expr,
    bias: Expr,
    mean: Expr,
    variance: Expr,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Expr:
    if training_mode or not spatial:
        refuse("only inference with one statistic for each channel is supported")
    terms = normalization.batch_norm_terms(x, gain, bias, mean, variance, epsilon)
    return affine(at, x, *terms) or scaled(x, *terms)


@lowers("InstanceNormalization")
def _instance_norm(at: Site, x: Expr, gain: Expr, bias: Expr, *, epsilon: float = 1e-5) -> Expr:
    return scaled(
        normalization.standardize(x, range(2, x.rank), epsilon), per_channel(gain, x), per_channel(bias, x)
    )


@lowers("GroupNormalization")
def _group_norm(
    at: Site, x: Expr, gain: Expr, bias: Expr, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Expr:
    """Opset 18 has a gain and a bias for each group; opset 21 for each channel."""
    groups = normalization.standardize(x.reshape(x.shape[0], num_groups, -1), [2], epsilon)
    plain = groups if gain.size == num_groups else groups.reshape(*x.shape)
    return scaled(plain, per_channel(gain, plain), per_channel(bias, plain)).reshape(*x.shape)


@lowers("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(
    at: Site,
    x: Expr,
    gain: Expr,
    bias: Expr | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Expr:
    normalize = normalization.standardize if at.kind == "LayerNormalization" else normalization.rms_normalize
    return scaled(normalize(x, range(x.axis(axis), x.rank), epsilon), gain, bias)


@lowers("LpNormalization")
def _lp_norm(at: Site, x: Expr, *, axis: int = -1, p: int = 2) -> Expr:
    wide = x.cast(DType.FP32)
    total = choice({1: wide.map(ops.Abs()), 2: wide * wide}, p, "p").reduce(ops.ReduceSum, [axis])
    norm = total.map(ops.Sqrt()) if p == 2 else total
    return (wide / norm.where(norm > 0, 1)).where(norm > 0, 0).cast(x.dtype)


@lowers("LRN")
def _lrn(at: Site, x: Expr, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Expr:
    return normalization.local_response_norm(x, size, alpha, beta, bias)
