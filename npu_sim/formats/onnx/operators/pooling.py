"""Pooling, and the window attributes that it shares with convolution."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind
from npu_sim.formats.kit import channels_first, geometry, rescaling
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.onnx import mlas
from npu_sim.formats.onnx.codes import described
from npu_sim.formats.onnx.operators.reductions import reduced
from npu_sim.formats.onnx.site import ORDER_PRESERVING, Site, lowers
from npu_sim.formats.refusals import choice, refuse
from npu_sim.ir import DType, Quantization
from npu_sim.ir.ops.windows import Window

_EXTRA_FIRST = {"": None, "NOTSET": None, "VALID": None, "SAME_UPPER": False, "SAME_LOWER": True}
_GLOBAL = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
# An int8 code less its zero point has 9 bits, so int16 has room for this many fraction bits.
_FRACTION_BITS = 7


def interleaved(pads: Sequence[int]) -> list[int]:
    """ONNX lists every axis's padding before, then every axis's after."""
    half = len(pads) // 2
    return [edge for pair in zip(pads[:half], pads[half:], strict=True) for edge in pair]


def window_of(
    x: Expr,
    kernel: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Window:
    window = channels_first.make_window(
        x, kernel, strides, dilations, interleaved(() if auto_pad == "VALID" else pads)
    )
    extra_first = choice(_EXTRA_FIRST, auto_pad, "auto_pad")
    if extra_first is None:
        return window
    pad = geometry.same_padding(x.shape[2:], kernel, window.stride, window.dilation, extra_first=extra_first)
    return dataclasses.replace(window, pad=pad)


@lowers(*_GLOBAL)
def _global_pool(at: Site, x: Expr) -> Expr:
    return reduced(at, _GLOBAL[at.kind], x, range(2, x.rank))


@lowers("MaxPool", group=ORDER_PRESERVING)
def _max_pool(
    at: Site,
    x: Expr,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    **attributes: Any,
) -> list[Expr]:
    window = window_of(x, kernel_shape, **attributes)
    window = channels_first.with_ceil_mode(window, x.shape[2:]) if ceil_mode else window
    return at.book.moved(x, lambda data: [channels_first.max_pool(data, window)])


@lowers("AveragePool")
def _average_pool(
    at: Site,
    x: Expr,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **attributes: Any,
) -> Expr:
    stated = window_of(x, kernel_shape, **attributes)
    if set(stated.dilation) != {1}:
        refuse(f"dilations must be 1, not {list(stated.dilation)}")
    window = channels_first.with_ceil_mode(stated, x.shape[2:]) if ceil_mode else stated
    counted = stated.pad if count_include_pad else (0,) * len(stated.pad)
    operands = at.operands(x)
    if not (operands and at.target):
        return channels_first.average_pool(x, window, counted)
    (codes,), output = operands, at.target.held
    is_narrow = codes.dtype is output.dtype is DType.INT8
    if at.target.holds(codes) and x.rank < 5 and not at.as_onnxruntime:
        return at.book.dequantized(channels_first.average_pool(codes, window, counted), x.dtype)
    if window.kernel == x.shape[2:] and not any(window.pad):
        return reduced(at, "ReduceMean", x, range(2, x.rank))
    if at.as_onnxruntime and is_narrow:
        pooled = mlas.average_pool(x, window, count_padding=bool(count_include_pad), output=at.target)
        return at.book.dequantized(pooled, x.dtype)
    rule, scale = at.rule(Kind.OTHER, codes), rescaling.scale_of(codes.tensor)
    if window.pad == counted and x.rank < 5:
        # Every window has the same count, so its exact sum can be rescaled once.
        ones = codes.constant(np.ones((x.shape[1], 1, *window.kernel)), DType.INT8)
        rule = at.rule(Kind.DEPTHWISE, codes)
        finish = rescaling.finish_with(at.builder, rule, scale, 1 / math.prod(window.kernel), output)
        pooled = channels_first.convolution(codes, ones, None, window, finish)
    elif codes.dtype is DType.INT8:
        finer = rescaling.Codes(DType.INT16, Quantization(scale / 2**_FRACTION_BITS))
        means = channels_first.average_pool(codes.then(rescaling.requantize, rule, finer), window, counted)
        pooled = means.then(rescaling.requantize, rule, output)
    else:
        return channels_first.average_pool(x, window, counted)
    return at.book.dequantized(described(pooled, output.quantization), x.dtype)
