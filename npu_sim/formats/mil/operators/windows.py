"""Convolution, pooling and resizing of channels-first tensors."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit import channels_first, resizing
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import Trait, choice, refuse
from npu_sim.formats.kit.resizing import Sampling
from npu_sim.formats.mil.arguments import Ints, lowers
from npu_sim.ir import DType, ops, require
from npu_sim.ir.ops.windows import Window

_EXTRA_FIRST = {"valid": None, "custom": None, "same": False, "same_lower": True}


def _window(x: Expr, kernel: Ints, strides: Ints, dilations: Ints, pad_type: str, pad: Ints) -> Window:
    given, extra_first = pad if pad_type == "custom" else (), choice(_EXTRA_FIRST, pad_type, "pad_type")
    return channels_first.make_window(x, kernel, strides, dilations, given, extra_first)


@lowers("conv")
def _conv(
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
) -> Expr:
    window, taken = _window(x, weight.shape[2:], strides, dilations, pad_type, pad), weight.shape[1] * groups
    require(x.shape[1] == taken, f"the input has {x.shape[1]} channels, the weights take {taken}")
    return channels_first.convolution(x, weight, bias, window)


@lowers("conv_transpose")
def _conv_transpose(
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
    output_shape: Ints = (),
) -> Expr:
    """The padding is that of the convolution which this reverses. What `output_shape` adds comes last."""
    if x.rank > 4:
        refuse("a transposed convolution over three extents is not supported")
    require(1 <= groups <= x.shape[1], f"{x.shape[1]} channels cannot make {groups} groups")
    window, extents = _window(x, weight.shape[2:], strides, dilations, pad_type, pad), np.array(x.shape[2:])
    full, edges = (extents - 1) * window.stride + window.reach, np.reshape(window.pad, (-1, 2))
    if pad_type.startswith("same"):
        output_shape = output_shape or tuple(extents * window.stride)
        edges[:, 0] = (np.maximum(full - output_shape[-len(extents) :], 0) + (pad_type == "same_lower")) // 2
    if output_shape:
        edges[:, 1] = full - edges[:, 0] - output_shape[-len(extents) :]
    window = dataclasses.replace(window, pad=tuple(edges.ravel().tolist()))
    return channels_first.transposed_convolution(x, weight, bias, window, groups)


def _pool(
    pool: Callable[[Expr, Window, Ints], Expr],
    x: Expr,
    kernel_sizes: Ints,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Ints = (),
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Expr:
    window = _window(x, kernel_sizes, strides, (), pad_type, pad)
    counted = () if exclude_padding_from_average else window.pad
    return pool(x, channels_first.with_ceil_mode(window, x.shape[2:]) if ceil_mode else window, counted)


def _average_pool(x: Expr, window: Window, counted: Ints) -> Expr:
    """Three extents are averaged in two steps, between which nothing may be rounded to fp16."""
    return channels_first.average_pool(x.cast(DType.FP32) if x.rank == 5 else x, window, counted)


def _l2_pool(x: Expr, window: Window, counted: Ints) -> Expr:
    return (_average_pool(x * x, window, window.pad) * math.prod(window.kernel)).map(ops.Sqrt())


lowers("max_pool")(partial(_pool, lambda x, window, counted: channels_first.max_pool(x, window)))
lowers("avg_pool")(partial(_pool, _average_pool))
lowers("l2_pool", traits=Trait.IN_FP32)(partial(_pool, _l2_pool))

_SAMPLINGS: dict[str, Callable[[int, int], Sampling]] = {
    "DEFAULT": Sampling.between,
    "UNALIGN_CORNERS": lambda extent, size: Sampling.between(extent, size, half_pixel=True),
    "STRICT_ALIGN_CORNERS": lambda extent, size: Sampling.between(extent, size, align_corners=True),
    "ALIGN_CORNERS": lambda extent, size: (
        Sampling.between(extent, size, align_corners=True) if size > 1 else Sampling(1, 2, 2, extent - 1)
    ),
    "OFFSET_CORNERS": lambda extent, size: Sampling(
        size, 2 * size, 2 * max(extent - 1, 1), max(extent - 1, 1)
    ),
}


def _resized(x: Expr, sizes: Ints, recipe: Callable[[Expr], Expr]) -> Expr:
    """The last two axes are resized, by a recipe for channels-last images."""
    require(x.rank >= 3 and min(sizes) >= 1, f"cannot resize {list(x.shape)} to {list(sizes)}")
    limits.check_shape("resized", (*x.shape[:-2], *sizes))
    images = x.reshape(-1, *x.shape[-3:]).move_axis(1, -1)
    return recipe(images).move_axis(-1, 1).reshape(*x.shape[:-2], *sizes)


def _scaled_sizes(x: Expr, *factors: float) -> Ints:
    """The product is a float32, as when the model was converted."""
    return tuple(
        int(np.float32(factor) * extent) for factor, extent in zip(factors, x.shape[-2:], strict=True)
    )


@lowers("resize_bilinear")
def _bilinear(
    x: Expr, target_size_height: int = 1, target_size_width: int = 1, sampling_mode: str = "DEFAULT"
) -> Expr:
    sizes = (target_size_height, target_size_width)
    sampling = choice(_SAMPLINGS, sampling_mode, "sampling_mode")
    return _resized(
        x, sizes, lambda images: resizing.resize_bilinear(images, *map(sampling, x.shape[-2:], sizes))
    )


@lowers("resize_nearest_neighbor")
def _nearest(x: Expr, target_size_height: int, target_size_width: int) -> Expr:
    sizes = (target_size_height, target_size_width)

    def recipe(images: Expr) -> Expr:
        sources = [np.arange(size) * extent // size for extent, size in zip(x.shape[-2:], sizes, strict=True)]
        return resizing.resize_nearest(images, sources)

    return _resized(x, sizes, recipe)


@lowers("upsample_bilinear")
def _upsample_bilinear(
    x: Expr,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool = True,
) -> Expr:
    mode = "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS" if half_pixel_centers else "DEFAULT"
    height, width = _scaled_sizes(x, scale_factor_height, scale_factor_width)
    return _bilinear(x, height, width, mode)


@lowers("upsample_nearest_neighbor")
def _upsample_nearest(x: Expr, scale_factor_height: float = 1, scale_factor_width: float = 1) -> Expr:
    return _nearest(x, *_scaled_sizes(x, scale_factor_height, scale_factor_width))


@lowers("resize")
def _resize(
    x: Expr,
    shape: Ints,
    resized_dims: int,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Expr:
    if resized_dims != 2:
        refuse(f"only the last two axes can be resized, not {resized_dims}")
    height, width = (size or extent for size, extent in zip(shape[-2:], x.shape[-2:], strict=True))
    if choice({"LINEAR": True, "NEAREST_NEIGHBOR": False}, interpolation_mode, "interpolation_mode"):
        return _bilinear(x, height, width, sampling_mode)
    if sampling_mode != "DEFAULT":
        refuse(f"the nearest neighbour is found only by sampling_mode DEFAULT, not {sampling_mode!r}")
    return _nearest(x, height, width)
