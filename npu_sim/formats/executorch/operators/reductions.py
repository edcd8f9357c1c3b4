"""ATen's reductions and normalisations. The declared output says whether the reduced axes are kept."""

from collections.abc import Sequence

import numpy as np

from npu_sim.formats.executorch.context import Argument, KernelContext, lowers
from npu_sim.formats.executorch.operators.elementwise import converted, is_nonzero, working_type
from npu_sim.formats.kit import floats, movement, normalization
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import refuse
from npu_sim.ir import DType, ops

_Dims = Sequence[int] | int | None


def _axes(x: Expr, dims: _Dims) -> list[int]:
    """No axis at all means every axis."""
    return ([dims] if isinstance(dims, int) else list(dims or range(x.rank))) if x.rank else []


def _in_output_type(context: KernelContext, x: Expr) -> Expr:
    return converted(x, context.output.dtype).cast(working_type(context.output.dtype))


@lowers("aten::sum.IntList_out")
def _sum(context: KernelContext, x: Expr, dims: _Dims, keepdim: bool, dtype: int | None) -> Expr:
    return _in_output_type(context, x).reduce(ops.ReduceSum, _axes(x, dims))


@lowers("aten::mean.out")
def _mean(context: KernelContext, x: Expr, dims: _Dims, keepdim: bool, dtype: int | None) -> Expr:
    total = x.cast(DType.FP32).reduce(ops.ReduceSum, _axes(x, dims))
    return total / (x.size // total.size)


@lowers("aten::mean.dtype_out")
def _mean_of_all(context: KernelContext, x: Expr, dtype: int | None) -> Expr:
    return _mean(context, x, None, False, dtype)


@lowers("aten::var.correction_out")
def _variance(context: KernelContext, x: Expr, dims: _Dims, correction: float | None, keepdim: bool) -> Expr:
    centred = x.cast(DType.FP32) - _mean(context, x, dims, True, None)
    total = (centred * centred).reduce(ops.ReduceSum, _axes(x, dims))
    return total / max(x.size // total.size - (1 if correction is None else correction), 0)


@lowers("aten::cumsum.out")
def _cumulative_sum(context: KernelContext, x: Expr, dim: int, dtype: int | None) -> Expr:
    return floats.cumulative_sum(_in_output_type(context, x), dim)


@lowers("aten::any.all_out", "aten::any.dims_out", "aten::any.out")
def _any(context: KernelContext, x: Expr, dims: _Dims = None, keepdim: bool = False) -> Expr:
    return is_nonzero(x).reduce(ops.ReduceAny, [] if dims in ([], ()) else _axes(x, dims))


def _ordered(x: Expr) -> Expr:
    """In a type whose extremes TOSA can find."""
    if x.dtype is DType.INT64:
        refuse("the extremes of int64 values are not supported")
    return x if x.dtype in ops.ReduceMax.tosa_types else x.cast(DType.INT32)


@lowers("aten::amax.out", "aten::amin.out", "aten::max.unary_out", "aten::min.unary_out")
def _extreme(context: KernelContext, x: Expr, dims: _Dims = None, keepdim: bool = False) -> Expr:
    return _ordered(x).reduce(ops.ReduceMax if "max" in context.name else ops.ReduceMin, _axes(x, dims))


@lowers("aten::argmax.out", "aten::argmin.out")
def _position(context: KernelContext, x: Expr, dim: int | None, keepdim: bool) -> Expr:
    data = _ordered(x.reshape(-1) if dim is None or not x.rank else x)
    if "min" in context.name:
        data = -data if data.dtype.is_float else data.map(ops.BitwiseNot())
    return data.apply(ops.ArgMax(data.axis(dim or 0)))


@lowers("aten::max.dim_max", "aten::min.dim_min")
def _extreme_and_position(context: KernelContext, x: Expr, dim: int, keepdim: bool) -> list[Expr]:
    return [_extreme(context, x, dim), _position(context, x, dim, keepdim)]


@lowers("aten::topk.values")
def _top_k(context: KernelContext, x: Expr, k: int, dim: int, largest: bool, is_sorted: bool) -> list[Expr]:
    """The runtime leaves the order of equal values to the C++ library. Here the first comes first."""
    indices = x.apply(ops.ArgSort(x.axis(dim), descending=largest)).narrow(dim, 0, k)
    values = movement.gather(x.move_axis(dim, -1), indices.move_axis(dim, -1), -1, x.rank - 1)
    return [values.move_axis(-1, dim), indices]


@lowers("aten::_softmax.out", "aten::_log_softmax.out")
def _softmax(context: KernelContext, x: Expr, dim: int, half_to_float: bool) -> Expr:
    return (floats.softmax if context.name == "_softmax" else floats.log_softmax)(x.cast(DType.FP32), dim)


@lowers("aten::_native_batch_norm_legit_no_training.out")
def _batch_norm(
    context: KernelContext,
    x: Expr,
    gain: Expr | None,
    bias: Expr | None,
    mean: Expr,
    variance: Expr,
    momentum: Argument,
    epsilon: float,
) -> list[Expr]:
    """The statistics that training would save are empty."""
    centred = x.cast(DType.FP32) - normalization.per_channel(mean, x).cast(DType.FP32)
    spread = (normalization.per_channel(variance, x).cast(DType.FP32) + epsilon).map(ops.Rsqrt())
    saved = [context.constant(np.zeros(each.shape), each.dtype) for each in context.outputs[1:]]
    return [_per_channel(centred * spread, gain, bias), *saved]


@lowers("aten::native_layer_norm.out")
def _layer_norm(
    context: KernelContext,
    x: Expr,
    shape: Sequence[int],
    gain: Expr | None,
    bias: Expr | None,
    epsilon: float,
) -> list[Expr]:
    standard, *statistics = _standardized(x, range(-len(shape), 0), epsilon)
    return [normalization.scaled(standard, gain, bias), *statistics]


@lowers("aten::native_group_norm.out")
def _group_norm(
    context: KernelContext,
    x: Expr,
    gain: Expr | None,
    bias: Expr | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    epsilon: float,
) -> list[Expr]:
    standard, *statistics = _standardized(x.reshape(batch, groups, -1), [2], epsilon)
    return [_per_channel(standard.reshape(*x.shape), gain, bias), *statistics]


def _standardized(x: Expr, axes: Sequence[int], epsilon: float) -> list[Expr]:
    """The standardised values, their mean, and the reciprocal of their deviation."""
    wide = x.cast(DType.FP32)
    mean = wide.mean(axes)
    centred = wide - mean
    spread = ((centred * centred).mean(axes) + epsilon).map(ops.Rsqrt())
    return [centred * spread, mean, spread]


def _per_channel(x: Expr, gain: Expr | None, bias: Expr | None) -> Expr:
    return normalization.scaled(x, *(each and normalization.per_channel(each, x) for each in (gain, bias)))
