"""Convolution and pooling of [N, C, *extents], with one to three spatial axes, in floats or integers.

Each recipe stands between two transposes, most of which `passes.simplify` then cancels.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

from npu_sim import limits
from npu_sim.formats.kit import geometry, movement, weighted
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.weighted import Finish, unfinished
from npu_sim.ir import Shape, ops, require
from npu_sim.ir.ops.rules import require_values
from npu_sim.ir.ops.windows import Window


def make_window(
    x: Expr,
    kernel: Sequence[int],
    stride: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    pad: Sequence[int] | None = None,
    extra_first: bool | None = None,
) -> Window:
    """A window with a value for each extent of `x`. `pad` is before and after, for each in turn.

    Unless `extra_first` is None, the padding is that of `geometry.same_padding` instead.
    """
    axes = x.rank - 2
    require(1 <= axes <= 3, f"the input must have rank 3, 4 or 5, not shape {list(x.shape)}")
    ones = (1,) * axes
    window = Window(
        tuple(kernel), tuple(stride or ones), tuple(dilation or ones), tuple(pad or (0, 0) * axes)
    )
    for field in ("kernel", "stride", "dilation"):
        require_values(field, getattr(window, field), axes, least=1)
    require_values("pad", window.pad, 2 * axes)
    if extra_first is None:
        return window
    same = geometry.same_padding(x.shape[2:], kernel, window.stride, window.dilation, extra_first=extra_first)
    return dataclasses.replace(window, pad=same)


def with_ceil_mode(window: Window, extents: Shape) -> Window:
    """Pad the end for a last window that overhangs it, if that window starts inside the input."""
    pad = list(window.pad)
    for axis, (extent, stride, reach) in enumerate(zip(extents, window.stride, window.reach, strict=True)):
        end = extent + pad[2 * axis]
        steps = min(-((reach - end - pad[2 * axis + 1]) // stride), (end - 1) // stride)
        pad[2 * axis + 1] = max(steps * stride + reach - end, 0)
    return dataclasses.replace(window, pad=tuple(pad))


def is_global(x: Expr, window: Window) -> bool:
    return window.kernel == x.shape[2:] and not any(window.pad)


def convolution(
    x: Expr, weights: Expr, bias: Expr | None, window: Window, finish: Finish = unfinished
) -> Expr:
    """The weights are [M, C / groups, *kernel]."""
    data, window = _channels_last(x, window)
    kernels = weights.reshape(*weights.shape[:2], *window.kernel).move_axis(1, -1)
    shape = {"pad": window.pad, "stride": window.stride, "dilation": window.dilation}
    return _channels_first(weighted.convolution(data, kernels, bias, finish=finish, **shape), x.rank)


def transposed_convolution(
    x: Expr, weights: Expr, bias: Expr | None, window: Window, groups: int = 1, finish: Finish = unfinished
) -> Expr:
    """The weights are [C, M / groups, *kernel]. Padding crops the output, or extends it if negative."""
    require(x.rank <= 4, f"a transposed convolution takes one or two extents, not {x.rank - 2}")
    require(groups >= 1, f"there must be at least one group, not {groups}")
    data, window = _channels_last(x, window)
    kernels = weights.reshape(*weights.shape[:2], *window.kernel).move_axis(0, -1)
    for axis, gap in enumerate(window.dilation, start=1):
        spread = kernels.reshape(*kernels.shape_with(axis, -1, 1))
        spread = spread.pad(axis + 1, 0, gap - 1, weights.zero_point)
        kernels = spread.reshape(*kernels.shape_with(axis, -1)).narrow(axis, 0, window.reach[axis - 1])
    out_pad = [-edge for edge in window.pad]
    size, parts = weights.shape[1], []
    for group, (part, own) in enumerate(
        zip(data.chunks(-1, groups), kernels.chunks(-1, groups), strict=True)
    ):
        own_bias = bias and bias.narrow(0, group * size, size)
        sums = weighted.transposed_convolution(part, own, own_bias, out_pad=out_pad, stride=window.stride)
        parts.append(finish(sums, slice(group * size, (group + 1) * size)))
    return _channels_first(concatenate(parts, -1), x.rank)


def max_pool(x: Expr, window: Window) -> Expr:
    if set(window.dilation) == {1}:
        return _pooled(x, window, ops.MaxPool2d)
    seen = taps(x, window, -math.inf if x.dtype.is_float else x.dtype.range[0])
    return seen.reduce(ops.ReduceMax, [0]).reshape(*seen.shape[1:])


def average_pool(x: Expr, window: Window, counted: Sequence[int] = ()) -> Expr:
    """`counted` is the part of the window's padding that counts as zeros; the rest is left out."""
    require(set(window.dilation) == {1}, f"an average takes no dilation, not {list(window.dilation)}")
    zero = x.zero_point
    if any(counted):
        counted = [min(part, whole) for part, whole in zip(counted, window.pad, strict=True)]
        x = x.pad_all((0, 0, 0, 0, *counted), zero)
        rest = (whole - part for part, whole in zip(counted, window.pad, strict=True))
        window = dataclasses.replace(window, pad=tuple(rest))
    return _pooled(x, window, functools.partial(ops.AvgPool2d, input_zp=zero, output_zp=zero))


def taps(x: Expr, window: Window, fill: float) -> Expr:
    """im2col: the input under each kernel position, stacked in row-major order on a new first axis."""
    limits.check_unrolling(f"the positions of kernel {list(window.kernel)}", window.size)
    padded = x.pad_all((0, 0, 0, 0, *window.pad), fill)
    padded = padded.reshape(1, *padded.shape)
    per_axis = [
        [slice(tap * gap, tap * gap + max(extent - reach + 1, 0), stride) for tap in range(count)]
        for count, gap, stride, reach, extent in zip(
            window.kernel, window.dilation, window.stride, window.reach, padded.shape[3:], strict=True
        )
    ]
    picks = ([slice(None)] * 3 + list(position) for position in itertools.product(*per_axis))
    return concatenate([movement.strided_slice(padded, pick) for pick in picks], 0)


def _pooled(x: Expr, window: Window, pool: Callable[..., ops.Pool]) -> Expr:
    data, window = _channels_last(x, window)

    def over(images: Expr, kernel: Shape, stride: Shape, pad: Shape) -> Expr:
        return geometry.pool(pool(kernel=kernel, stride=stride, pad=pad), images)

    planes = over(data.reshape(-1, *data.shape[-3:]), window.kernel[-2:], window.stride[-2:], window.pad[-4:])
    if data.rank == 4:
        return _channels_first(planes, x.rank)
    # Pooling is separable, so a 3-D window pools each plane, and then pools across the planes.
    columns = planes.reshape(*data.shape[:2], -1, data.shape[-1])
    boxes = over(columns, (window.kernel[0], 1), (window.stride[0], 1), (*window.pad[:2], 0, 0))
    return _channels_first(boxes.reshape(*boxes.shape[:2], *planes.shape[1:]), x.rank)


def _channels_last(x: Expr, window: Window) -> tuple[Expr, Window]:
    """A 1-D input and its window become 2-D, with a height of 1."""
    data = x.move_axis(1, -1)
    if x.rank > 3:
        return data, window
    row = Window((1, *window.kernel), (1, *window.stride), (1, *window.dilation), (0, 0, *window.pad))
    return data.reshape(data.shape[0], 1, *data.shape[1:]), row


def _channels_first(y: Expr, rank: int) -> Expr:
    return (y.reshape(y.shape[0], *y.shape[2:]) if y.rank > rank else y).move_axis(-1, 1)
