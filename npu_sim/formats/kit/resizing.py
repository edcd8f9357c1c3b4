"""Recipes for resizing a channels-last image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.movement import gather
from npu_sim.ir import DType, RuleError, ops
from npu_sim.ir.ops import rules


@dataclass(frozen=True)
class Sampling:
    """Along one axis, output p of `size` lies at input position (p * step + offset) / unit."""

    size: int
    unit: int
    step: int
    offset: int = 0

    @classmethod
    def between(
        cls, extent: int, size: int, *, align_corners: bool = False, half_pixel: bool = False
    ) -> Self:
        unit, step = (size - 1, extent - 1) if align_corners and size > 1 else (size, extent)
        if step == 0:  # Every position is the one input.
            unit, step = size, 1
        offset = step - unit if half_pixel else 0
        common = math.gcd(2 * unit, 2 * step, offset)
        return cls(size, 2 * unit // common, 2 * step // common, offset // common)


def resize_operator(data: Expr, rows: Sampling, columns: Sampling, *, bilinear: bool) -> ops.Resize:
    rules.require_rank(data.type, 4)
    border = (
        (axis.size - 1) * axis.step + axis.offset - (extent - 1) * axis.unit
        for axis, extent in zip((rows, columns), data.shape[1:3], strict=True)
    )
    return ops.Resize(
        scale=(rows.unit, rows.step, columns.unit, columns.step),
        offset=(rows.offset, columns.offset),
        border=tuple(border),
        bilinear=bilinear,
    )


def resize_bilinear(data: Expr, rows: Sampling, columns: Sampling) -> Expr:
    """An integer result is left multiplied by both units."""
    return data.emit(resize_operator(data, rows, columns, bilinear=True))


def resize_nearest(data: Expr, sources: Sequence[np.ndarray]) -> Expr:
    """`sources` holds the input row of each output row, and likewise the columns.

    Runtimes find them in float32 and by many rules. This uses RESIZE if it can pick the same, else GATHER.
    """
    rules.require_rank(data.type, 4)
    rows, columns = map(_sampling_for, data.shape[1:3], sources)
    if rows and columns:
        operator = resize_operator(data, rows, columns, bilinear=False)
        if _is_tosa(operator, data):
            return data.emit(operator, quantization=data.quantization)
    for axis, picks in enumerate(sources, 1):
        data = gather(data, data.constant(picks, DType.INT32), axis)
    return data


def _sampling_for(extent: int, picks: np.ndarray) -> Sampling | None:
    positions = np.arange(len(picks))
    # Several samplings can pick the same. For a U55 or U65, Vela takes only the one with half-pixel centres.
    centred = Sampling.between(extent, len(picks), half_pixel=True)
    nearest = (positions * centred.step + centred.offset + centred.unit // 2) // centred.unit
    if len(picks) > extent and np.array_equal(np.clip(nearest, 0, extent - 1), picks):
        return centred
    for align_corners in (False, True):
        plain = Sampling.between(extent, len(picks), align_corners=align_corners)
        unit, step = 2 * plain.unit, 2 * plain.step
        # RESIZE rounds halves up, so this is the least offset at which every output reaches its source.
        offset = int((unit * picks - unit // 2 - positions * step).max())
        if np.array_equal(np.clip((positions * step + offset + unit // 2) // unit, 0, extent - 1), picks):
            return Sampling(len(picks), unit, step, offset)
    return None


def _is_tosa(operator: ops.Resize, data: Expr) -> bool:
    try:
        operator.output_types([data.type])
        operator.check_tosa([data.type])
    except RuleError:
        return False
    return True
