"""Operators that select elements by position."""

import math
from collections.abc import Sequence

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit import emit, movement
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.onnx.site import ORDER_PRESERVING, Site, integers, known, lowers
from npu_sim.formats.refusals import refuse
from npu_sim.ir import DType, ops, require

_List = Expr | Sequence[int] | None


@lowers("Slice", group=ORDER_PRESERVING)
def _slice(
    at: Site, x: Expr, starts: _List, ends: _List, axes: _List = None, steps: _List = None
) -> list[Expr]:
    first, last = integers(starts, "the starts"), integers(ends, "the ends")
    chosen, strides = integers(axes, "the axes") or range(len(first)), integers(steps, "the steps")
    picks = [slice(None)] * x.rank
    for axis, start, end, step in zip(chosen, first, last, strides or [1] * len(first), strict=True):
        # Python would select nothing from a start before the beginning; ONNX clamps it.
        picks[x.axis(axis)] = slice(max(start, -x.shape[axis]), end, step)
    return at.book.moved(x, lambda data: [data.then(movement.strided_slice, picks)])


def _from_start(indices: Expr, extent: Expr | int) -> Expr:
    """int32 indices, of which the negative ones no longer count from the end."""
    require(indices.dtype.is_integer, f"the indices must be integers, not {indices.dtype}")
    narrow = indices.cast(DType.INT32)
    return (narrow + extent).where(narrow < 0, narrow)


@lowers("Gather", group=ORDER_PRESERVING)
def _gather(at: Site, x: Expr, indices: Expr, *, axis: int = 0) -> list[Expr]:
    chosen = indices if indices.data is not None else _from_start(indices, x.shape[x.axis(axis)])
    return at.book.moved(x, lambda data: [data.then(movement.gather, chosen, axis)])


@lowers("GatherElements", group=ORDER_PRESERVING)
def _gather_elements(at: Site, x: Expr, indices: Expr, *, axis: int = 0) -> list[Expr]:
    axis = x.axis(axis)
    chosen = _from_start(indices, x.shape[axis]).move_axis(axis, -1)

    def gathered(data: Expr) -> list[Expr]:
        rows = data.then(movement.crop, [0] * x.rank, indices.shape_with(axis, x.shape[axis])).move_axis(
            axis, -1
        )
        return [rows.then(movement.gather, chosen, -1, x.rank - 1).move_axis(-1, axis)]

    return at.book.moved(x, gathered)


@lowers("GatherND", group=ORDER_PRESERVING)
def _gather_nd(at: Site, x: Expr, indices: Expr, *, batch_dims: int = 0) -> list[Expr]:
    if batch_dims:
        refuse(f"batch_dims must be 0, not {batch_dims}")
    chosen = _from_start(indices, x.constant(x.shape[: indices.shape[-1]], DType.INT32))
    return at.book.moved(x, lambda data: [data.then(movement.gather_nd, chosen)])


@lowers("ScatterND")
def _scatter_nd(at: Site, x: Expr, indices: Expr, updates: Expr, *, reduction: str = "none") -> Expr:
    if reduction != "none":
        refuse(f"reduction must be 'none', not {reduction!r}")
    extents = x.shape[: indices.shape[-1]]
    strides = x.constant([math.prod(extents[axis + 1 :]) for axis in range(len(extents))], DType.INT32)
    rows = (_from_start(indices, x.constant(extents, DType.INT32)) * strides).reduce(ops.ReduceSum, [-1])
    operands = x.reshape(1, math.prod(extents), -1), rows.reshape(1, -1), updates.reshape(1, rows.size, -1)
    return x.wrap(emit.apply(at.builder, ops.Scatter(), *(value.tensor for value in operands))).reshape(
        *x.shape
    )


@lowers("Trilu")
def _trilu(at: Site, x: Expr, k: Expr | None = None, *, upper: int = 1) -> Expr:
    diagonal = known(k, "the diagonal").item() if k else 0
    above = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return x.where(at.constant(above >= diagonal if upper else above <= diagonal), 0)


@lowers("OneHot")
def _one_hot(at: Site, indices: Expr, depth: Expr, values: Expr, *, axis: int = -1) -> Expr:
    count = integers(depth, "the depth")[0]
    limits.check_shape("OneHot", [count])
    chosen = _from_start(indices.cast(DType.INT32), count).reshape(*indices.shape, 1)
    off, on = values.chunks(0, 2)
    return on.where(chosen.map(ops.Equal(), chosen.constant(np.arange(count))), off).move_axis(-1, axis)
