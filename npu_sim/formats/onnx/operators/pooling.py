"""Pooling, and the window attributes that it shares with convolution."""

from collections.abc import Sequence
from typing import Any

from npu_sim.formats.kit import channels_first
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq import operators as folded
from npu_sim.formats.kit.registry import Trait, choice, refuse
from npu_sim.formats.onnx import mlas
from npu_sim.formats.onnx.context import NodeContext, lowers
from npu_sim.formats.onnx.operators.reductions import reduced
from npu_sim.ir.ops.windows import Window

_EXTRA_FIRST = {"": None, "NOTSET": None, "VALID": None, "SAME_UPPER": False, "SAME_LOWER": True}
_GLOBAL = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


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
    pad = interleaved(() if auto_pad == "VALID" else pads)
    extra_first = choice(_EXTRA_FIRST, auto_pad, "auto_pad")
    return channels_first.make_window(x, kernel, strides, dilations, pad, extra_first)


@lowers(*_GLOBAL)
def _global_pool(context: NodeContext, x: Expr) -> Expr:
    return reduced(context, _GLOBAL[context.kind], x, range(2, x.rank))


@lowers("MaxPool", traits=Trait.ORDER_PRESERVING)
def _max_pool(
    context: NodeContext,
    x: Expr,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    **attributes: Any,
) -> Expr:
    window = window_of(x, kernel_shape, **attributes)
    window = channels_first.with_ceil_mode(window, x.shape[2:]) if ceil_mode else window
    return context.views.moved(x, lambda data: channels_first.max_pool(data, window))


@lowers("AveragePool")
def _average_pool(
    context: NodeContext,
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
    is_global = channels_first.is_global(x, window)
    if context.target and context.mlas_operands(x) and not is_global:
        pooled = mlas.average_pool(x, window, count_padding=bool(count_include_pad), output=context.target)
        return context.views.dequantized(pooled, x.dtype)
    if result := folded.average_pool(context, x, window, counted, always_rescale=context.as_onnxruntime):
        return result
    if is_global and context.operands(x):  # The window is too large for an int32 sum.
        return reduced(context, "ReduceMean", x, range(2, x.rank))
    return channels_first.average_pool(x, window, counted)
