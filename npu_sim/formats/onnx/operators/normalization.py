"""Softmax and the normalisations."""

from npu_sim.formats.kit import floats, normalization
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.normalization import per_channel, scaled
from npu_sim.formats.kit.qdq import operators as folded
from npu_sim.formats.kit.registry import choice, refuse
from npu_sim.formats.onnx import mlas
from npu_sim.formats.onnx.context import NodeContext, lowers
from npu_sim.ir import DType, ops


@lowers("Softmax", "LogSoftmax")
def _softmax(context: NodeContext, x: Expr, *, axis: int | None = None) -> Expr:
    """Before opset 13 it runs over `axis` and all later ones together."""
    flattens = context.opset < 13
    axis = x.axis((1 if flattens else -1) if axis is None else axis)

    def rows_of(data: Expr) -> Expr:
        return data.reshape(*x.shape[:axis], -1) if flattens else data.move_axis(axis, -1)

    def restored(rows: Expr) -> Expr:
        return rows.reshape(*x.shape) if flattens else rows.move_axis(-1, axis)

    if context.kind == "LogSoftmax":
        return restored(floats.log_softmax(rows_of(x)))
    if context.target and (codes := context.mlas_operands(x)):
        return context.views.dequantized(restored(mlas.softmax(rows_of(codes[0]), context.target)), x.dtype)
    return folded.softmax(context, x, rows_of, restored) or restored(floats.softmax(rows_of(x)))


@lowers("BatchNormalization")
def _batch_norm(
    context: NodeContext,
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
    return folded.affine(context, x, *terms) or scaled(x, *terms)


@lowers("InstanceNormalization")
def _instance_norm(context: NodeContext, x: Expr, gain: Expr, bias: Expr, *, epsilon: float = 1e-5) -> Expr:
    return scaled(
        normalization.standardize(x, range(2, x.rank), epsilon), per_channel(gain, x), per_channel(bias, x)
    )


@lowers("GroupNormalization")
def _group_norm(
    context: NodeContext,
    x: Expr,
    gain: Expr,
    bias: Expr,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Expr:
    """Opset 18 has a gain and a bias for each group; opset 21 for each channel."""
    groups = normalization.standardize(x.reshape(x.shape[0], num_groups, -1), [2], epsilon)
    plain = groups if gain.size == num_groups else groups.reshape(*x.shape)
    return scaled(plain, per_channel(gain, plain), per_channel(bias, plain)).reshape(*x.shape)


@lowers("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(
    context: NodeContext,
    x: Expr,
    gain: Expr,
    bias: Expr | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Expr:
    normalize = (
        normalization.standardize if context.kind == "LayerNormalization" else normalization.rms_normalize
    )
    return scaled(normalize(x, range(x.axis(axis), x.rank), epsilon), gain, bias)


@lowers("LpNormalization")
def _lp_norm(context: NodeContext, x: Expr, *, axis: int = -1, p: int = 2) -> Expr:
    wide = x.cast(DType.FP32)
    total = choice({1: wide.map(ops.Abs()), 2: wide * wide}, p, "p").reduce(ops.ReduceSum, [axis])
    norm = total.map(ops.Sqrt()) if p == 2 else total
    return (wide / norm.where(norm > 0, 1)).where(norm > 0, 0).cast(x.dtype)


@lowers("LRN")
def _lrn(
    context: NodeContext, x: Expr, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Expr:
    return normalization.local_response_norm(x, size, alpha, beta, bias)
