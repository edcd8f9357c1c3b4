"""Image resizing, with TFLite's own sample positions."""

import math

import numpy as np

from npu_sim import limits
from npu_sim.fixedpoint.arithmetic import Method, Rule
from npu_sim.fixedpoint.rounding import Rounding, round_half_away
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.formats.kit.rescaling import multiply, rescale
from npu_sim.formats.kit.resizing import Sampling, resize_bilinear, resize_nearest
from npu_sim.formats.tflite.context import OperatorContext, lowers
from npu_sim.formats.tflite.scope import offset_of
from npu_sim.ir import DType, require
from npu_sim.ir.ops import rules

_UNIT = 1 << 10
"""The integer kernels place samples on a grid of this many steps a pixel."""


def _axes(context: OperatorContext) -> list[tuple[int, int]]:
    """The input and output extents of the height and the width."""
    data, sizes = context.input(), context.integers(1, 2)
    rules.require_rank(data.type, 4)
    require(min(sizes) > 0, f"the new size must be positive, not {sizes}")
    limits.check_shape(context.target.name, sizes)
    return list(zip(data.shape[1:3], sizes, strict=True))


def _span(context: OperatorContext, extent: int, size: int) -> tuple[int, int]:
    return (extent - 1, size - 1) if context.option("alignCorners") and size > 1 else (extent, size)


@lowers("RESIZE_NEAREST_NEIGHBOR")
def _nearest(context: OperatorContext) -> Expr:
    sources = []
    for extent, size in _axes(context):
        covered, steps = _span(context, extent, size)
        centres = np.arange(size, dtype=np.float32) + np.float32(0.5 * context.option("halfPixelCenters"))
        positions = centres * (np.float32(covered) / np.float32(steps))
        picks = round_half_away(positions) if context.option("alignCorners") else np.floor(positions)
        sources.append(np.minimum(picks, extent - 1).astype(np.int64))
    return resize_nearest(context.input(), sources)


@lowers("RESIZE_BILINEAR")
def _bilinear(context: OperatorContext, data: Expr) -> Expr:
    on_grid = (
        data.dtype.is_integer
        and not offset_of(context.source(0))
        and context.rule().method is not Method.FLOAT
    )
    rows, columns = ((_on_grid if on_grid else _exact)(context, *axis) for axis in _axes(context))
    weighted = resize_bilinear(data, rows, columns)
    if data.dtype.is_float:
        return weighted
    area, output = rows.unit * columns.unit, QuantizedType(data.dtype)
    if not on_grid:
        return rescale(weighted, 1 / area, Rule(Rounding.SINGLE), output)
    ties_up = context.rule().rounding is Rounding.SINGLE
    if data.dtype is DType.INT16:
        rounding = Rounding.SINGLE if ties_up else Rounding.HALF_AWAY
        return multiply(weighted, 1 << 14, 13 + area.bit_length(), rounding, output, scale32=False)
    # The area is a power of two. A multiplier just above it takes ties away from zero, in legal TOSA.
    return multiply(weighted, (1 << 30) + (not ties_up), 29 + area.bit_length(), output=output)


def _exact(context: OperatorContext, extent: int, size: int) -> Sampling:
    return Sampling.between(
        extent,
        size,
        align_corners=context.option("alignCorners"),
        half_pixel=context.option("halfPixelCenters"),
    )


def _on_grid(context: OperatorContext, extent: int, size: int) -> Sampling:
    covered, steps = _span(context, extent, size)
    step = max((_UNIT * covered + steps // 2) // steps, 1)
    offset = step // 2 - _UNIT // 2 if context.option("halfPixelCenters") else 0
    common = math.gcd(_UNIT, step, offset)
    return Sampling(size, _UNIT // common, step // common, offset // common)
