"""ATen's matrix products, convolutions, pooling and resizing."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from npu_sim.formats.executorch.context import KernelContext, lowers
from npu_sim.formats.kit import channels_first, movement, resizing, weighted
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import refuse
from npu_sim.ir import DType, ops
from npu_sim.ir.ops.windows import Window


def _real(x: Expr) -> Expr:
    if not x.dtype.is_float:
        refuse(f"only floats are supported, not {x.dtype}")
    return x


@lowers("aten::mm.out", "aten::bmm.out")
def _matmul(context: KernelContext, a: Expr, b: Expr) -> Expr:
    return weighted.batch_matmul(_real(a), b)


@lowers("aten::addmm.out")
def _add_matmul(context: KernelContext, bias: Expr, a: Expr, b: Expr, beta: float, alpha: float) -> Expr:
    if (alpha, beta) == (1, 1) and b.data is not None and bias.shape == b.shape[1:]:
        return weighted.fully_connected(_real(a), b.transpose(1, 0), bias)
    product = _matmul(context, a, b)
    product = product if alpha == 1 else product * alpha
    return product + (bias if beta == 1 else bias * beta) if beta else product


@lowers("aten::linear.out")
def _linear(context: KernelContext, x: Expr, weights: Expr, bias: Expr | None) -> Expr:
    return weighted.fully_connected(_real(x), weights, bias).reshape(*x.shape[:-1], -1)


def _for_each_axis(values: Sequence[int], x: Expr) -> list[int]:
    """One value stands for all the spatial axes."""
    return list(values) * (x.rank - 2) if len(values) == 1 else list(values)


def _window(
    x: Expr,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (),
) -> Window:
    pad = [edge for edge in _for_each_axis(padding, x) for _ in range(2)]
    kernel, stride, dilation = (_for_each_axis(each, x) for each in (kernel, stride, dilation))
    return channels_first.make_window(x, kernel, stride, dilation, pad)


@lowers("aten::convolution.out")
def _convolution(
    context: KernelContext,
    x: Expr,
    weights: Expr,
    bias: Expr | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Expr:
    window = _window(_real(x), weights.shape[2:], stride, padding, dilation)
    if not transposed:
        return channels_first.convolution(x, weights, bias, window)
    pad = list(window.pad)
    for axis, extra in enumerate(_for_each_axis(output_padding, x)):
        pad[2 * axis + 1] -= extra
    cropping = dataclasses.replace(window, pad=tuple(pad))
    return channels_first.transposed_convolution(x, weights, bias, cropping, groups)


@lowers("aten::avg_pool2d.out")
def _average_pool(
    context: KernelContext,
    x: Expr,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Expr:
    x = _real(x).to_rank(4)
    stated = _window(x, kernel, stride or kernel, padding)
    window = channels_first.with_ceil_mode(stated, x.shape[2:]) if ceil_mode else stated
    if divisor is not None:
        return channels_first.average_pool(x, window, window.pad) * (window.size / divisor)
    return channels_first.average_pool(x, window, stated.pad if count_include_pad else ())


@lowers("aten::_adaptive_avg_pool2d.out")
def _adaptive_average_pool(context: KernelContext, x: Expr, size: Sequence[int]) -> Expr:
    x = _real(x).to_rank(4)
    if any(extent % count for extent, count in zip(x.shape[2:], size, strict=True)):
        refuse(f"the output's size {list(size)} must divide the input's {list(x.shape[2:])}")
    kernel = [extent // count for extent, count in zip(x.shape[2:], size, strict=True)]
    return channels_first.average_pool(x, _window(x, kernel, kernel, ()))


@lowers("aten::max_pool2d_with_indices.out")
def _max_pool(
    context: KernelContext,
    x: Expr,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> list[Expr]:
    """An index counts through one plane of the input. Few models read them, and then they are dropped."""
    x = x.to_rank(4)
    window = _window(x, kernel, stride or kernel, padding, dilation)
    window = channels_first.with_ceil_mode(window, x.shape[2:]) if ceil_mode else window
    real = x.cast(DType.FP32)
    largest = channels_first.max_pool(x if x.dtype in ops.MaxPool2d.tosa_types else real, window)

    def places(counts: Sequence[int], steps: Sequence[int]) -> np.ndarray:
        return np.arange(counts[0])[:, None] * steps[0] * x.shape[3] + np.arange(counts[1]) * steps[1]

    tap = channels_first.taps(real, window, -np.inf).apply(ops.ArgMax(0))
    within = context.constant(places(window.kernel, window.dilation).ravel(), DType.INT32)
    corners = places(largest.shape[2:], window.stride) - window.pad[0] * x.shape[3] - window.pad[2]
    return [largest, movement.gather(within, tap, 0) + within.constant(corners)]


@lowers("aten::upsample_nearest2d.vec_out")
def _nearest(
    context: KernelContext, x: Expr, size: Sequence[int] | None, factors: Sequence[float] | None
) -> Expr:
    sources = [
        np.minimum((np.arange(count, dtype=np.float32) * step).astype(np.int64), extent - 1)
        for extent, count, step in _steps(context, x, factors)
    ]
    return resizing.resize_nearest(x.move_axis(1, -1), sources).move_axis(-1, 1)


@lowers("aten::upsample_bilinear2d.vec_out")
def _bilinear(
    context: KernelContext,
    x: Expr,
    size: Sequence[int] | None,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Expr:
    steps = _steps(context, _real(x), factors)
    if not align_corners and any(not np.isclose(count * step, extent) for extent, count, step in steps):
        refuse(f"the factors {factors} must give whole sizes")
    rows, columns = (
        resizing.Sampling.between(extent, count, align_corners=align_corners, half_pixel=not align_corners)
        if count > 1 or not align_corners
        else resizing.Sampling(1, 1, 1)
        for extent, count, _ in steps
    )
    return resizing.resize_bilinear(x.move_axis(1, -1), rows, columns).move_axis(-1, 1)


def _steps(
    context: KernelContext, x: Expr, factors: Sequence[float] | None
) -> list[tuple[int, int, np.float32]]:
    """For rows and columns: the input's extent, the output's, and the distance between two samples."""
    return [
        (extent, count, np.float32(1 / factor if factor else extent / count))
        for extent, count, factor in zip(
            x.shape[2:], context.output.shape[2:], factors or (0, 0), strict=True
        )
    ]
