"""Operators that select elements by position."""

import math

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit import movement
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import Trait, refuse
from npu_sim.formats.onnx.context import IntList, NodeContext, integers, lowers
from npu_sim.ir import DType, ops


@lowers("Slice", traits=Trait.ORDER_PRESERVING)
def _slice(
    context: NodeContext, x: Expr, starts: IntList, ends: IntList, axes: IntList = None, steps: IntList = None
) -> Expr:
    first, last = integers(starts, "the starts"), integers(ends, "the ends")
    chosen, strides = integers(axes, "the axes") or range(len(first)), integers(steps, "the steps")
    picks = [slice(None)] * x.rank
    for axis, start, end, step in zip(chosen, first, last, strides or [1] * len(first), strict=True):
        # Python would select nothing from a start before the beginning; ONNX clamps it.
        picks[x.axis(axis)] = slice(max(start, -x.shape[axis]), end, step)
    return context.views.moved(x, lambda data: movement.strided_slice(data, picks))


@lowers("Gather", traits=Trait.ORDER_PRESERVING)
def _gather(context: NodeContext, x: Expr, indices: Expr, *, axis: int = 0) -> Expr:
    chosen = indices if indices.data is not None else movement.wrap_indices(indices, x.shape[x.axis(axis)])
    return context.views.moved(x, lambda data: movement.gather(data, chosen, axis))


@lowers("GatherElements", traits=Trait.ORDER_PRESERVING)
def _gather_elements(context: NodeContext, x: Expr, indices: Expr, *, axis: int = 0) -> Expr:
    axis = x.axis(axis)
    chosen = movement.wrap_indices(indices, x.shape[axis]).move_axis(axis, -1)

    def gathered(data: Expr) -> Expr:
        rows = data.crop([0] * x.rank, indices.shape_with(axis, x.shape[axis])).move_axis(axis, -1)
        return movement.gather(rows, chosen, -1, x.rank - 1).move_axis(-1, axis)

    return context.views.moved(x, gathered)


@lowers("GatherND", traits=Trait.ORDER_PRESERVING)
def _gather_nd(context: NodeContext, x: Expr, indices: Expr, *, batch_dims: int = 0) -> Expr:
    if batch_dims:
        refuse(f"batch_dims must be 0, not {batch_dims}")
    chosen = movement.wrap_indices(indices, x.constant(x.shape[: indices.shape[-1]], DType.INT32))
    return context.views.moved(x, lambda data: movement.gather_nd(data, chosen))


@lowers("ScatterND")
def _scatter_nd(
    context: NodeContext, x: Expr, indices: Expr, updates: Expr, *, reduction: str = "none"
) -> Expr:
    if reduction != "none":
        refuse(f"reduction must be 'none', not {reduction!r}")
    extents = x.shape[: indices.shape[-1]]
    rows = movement.flat_indices(indices, extents)
    flat = x.reshape(1, math.prod(extents), -1)
    return flat.apply(ops.Scatter(), rows.reshape(1, -1), updates.reshape(1, rows.size, -1)).reshape(*x.shape)


@lowers("Trilu")
def _trilu(context: NodeContext, x: Expr, k: Expr | None = None, *, upper: int = 1) -> Expr:
    diagonal = k.known("the diagonal").item() if k else 0
    above = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return x.where(context.constant(above >= diagonal if upper else above <= diagonal), 0)


@lowers("OneHot")
def _one_hot(context: NodeContext, indices: Expr, depth: Expr, values: Expr, *, axis: int = -1) -> Expr:
    count = integers(depth, "the depth")[0]
    limits.check_shape("OneHot", [count])
    chosen = movement.wrap_indices(indices.cast(DType.INT32), count).reshape(*indices.shape, 1)
    off, on = values.chunks(0, 2)
    return on.where(chosen.map(ops.Equal(), chosen.constant(np.arange(count))), off).move_axis(-1, axis)
