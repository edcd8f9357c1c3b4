"""Operations that select or replace elements by position."""

import math
from collections.abc import Sequence

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit import movement
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.registry import choice, refuse
from npu_sim.formats.mil.arguments import Ints, known
from npu_sim.formats.mil.operators.elementwise import BINARY
from npu_sim.formats.mil.operators.layout import moves
from npu_sim.ir import DType, ops, require

_COMBINATIONS = {
    "add": BINARY["add"],
    "sub": BINARY["sub"],
    "mul": BINARY["mul"],
    "div": BINARY["real_div"],
    "max": BINARY["maximum"],
    "min": BINARY["minimum"],
}
_MOST_TURNS = 1024


def _picks(
    x: Expr, begin: Ints, end: Ints, stride: Ints, begin_mask: Ints, end_mask: Ints, squeeze_mask: Ints
) -> list[slice]:
    """A masked bound is the axis's end. A squeezed axis keeps the one element at its beginning."""
    unset, picks = (0,) * x.rank, []
    for start, stop, step, from_edge, to_edge, is_squeezed in zip(
        begin,
        end,
        stride or (1,) * x.rank,
        begin_mask or unset,
        end_mask or unset,
        squeeze_mask or unset,
        strict=True,
    ):
        if is_squeezed:
            picks.append(slice(0, 1) if from_edge else slice(start, start + 1 or None))
        else:
            picks.append(slice(None if from_edge else start, None if to_edge else stop, step))
    return picks


@moves("slice_by_index")
def _slice_by_index(
    x: Expr,
    begin: Ints,
    end: Ints,
    stride: Ints = (),
    begin_mask: Ints = (),
    end_mask: Ints = (),
    squeeze_mask: Ints = (),
) -> Expr:
    part = movement.strided_slice(x, _picks(x, begin, end, stride, begin_mask, end_mask, squeeze_mask))
    return part.reshape(
        *(n for axis, n in enumerate(part.shape) if not (squeeze_mask and squeeze_mask[axis]))
    )


@moves("slice_by_size")
def _slice_by_size(x: Expr, begin: Expr, size: Ints) -> Expr:
    """A size of -1 reaches the end. A beginning that depends on the inputs makes it a gather."""
    for axis, (start, count) in enumerate(zip(begin.chunks(0, x.rank), size, strict=True)):
        extent = x.shape[axis]
        first = movement.wrap_indices(start, extent)
        if first.data is not None or count == -1:
            at = int(known(first, "begin").item())
            x = x.narrow(axis, at, extent - at if count == -1 else count)
        elif count != extent:
            require(0 < count < extent, f"cannot take {count} of {extent} values")
            x = movement.gather(x, first + first.constant(np.arange(count)), axis)
    return x


@moves("slice_update")
def _slice_update(
    x: Expr,
    update: Expr,
    begin: Ints,
    end: Ints,
    stride: Ints = (),
    begin_mask: Ints = (),
    end_mask: Ints = (),
    squeeze_mask: Ints = (),
) -> Expr:
    picks = _picks(x, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    ranges = [range(extent)[pick] for extent, pick in zip(x.shape, picks, strict=True)]
    return _updated(x, update.reshape(*map(len, ranges)), ranges) if all(ranges) else x


def _updated(x: Expr, update: Expr, ranges: Sequence[range], axis: int = 0) -> Expr:
    """Replaces a box, one axis at a time."""
    if axis == x.rank:
        return update
    chosen, extent = ranges[axis], x.shape[axis]
    if chosen.step == 1:
        before, middle, after = x.split(axis, (chosen.start, len(chosen), extent - chosen.stop))
        return concatenate([before, _updated(middle, update, ranges, axis + 1), after], axis)
    indices = x.constant(chosen, DType.INT32)
    return _scatter(
        x, indices, _updated(movement.gather(x, indices, axis), update, ranges, axis + 1), axis, "update"
    )


@moves("sliding_windows")
def _sliding_windows(x: Expr, axis: int, size: int, stride: int = 1) -> Expr:
    starts = np.arange(0, x.shape[x.axis(axis)] - size + 1, stride)
    require(starts.size and size > 0, f"no window of {size} fits axis {axis} of {list(x.shape)}")
    limits.check_shape("windows", (starts.size, size))
    return movement.gather(x, x.constant(starts[:, None] + np.arange(size), DType.INT32), axis)


@moves("band_part")
def _band_part(x: Expr, lower: int = -1, upper: int = -1) -> Expr:
    above = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return x.where(
        x.constant(((lower < 0) | (-above <= lower)) & ((upper < 0) | (above <= upper)), DType.BOOL), 0
    )


@moves("one_hot")
def _one_hot(
    indices: Expr,
    one_hot_vector_size: int,
    axis: int = -1,
    on_value: Expr | None = None,
    off_value: Expr | None = None,
) -> Expr:
    limits.check_shape("one_hot", (*indices.shape, one_hot_vector_size))
    column = indices.cast(DType.INT32).reshape(*indices.shape, 1)
    is_hot = column.map(ops.Equal(), column.constant(np.arange(one_hot_vector_size)))
    return (on_value or column.constant(1)).where(is_hot, off_value or 0).move_axis(-1, axis)


@moves("gather")
def _gather(
    x: Expr, indices: Expr, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False
) -> Expr:
    return movement.gather(x, movement.wrap_indices(indices, x.shape[x.axis(axis)]), axis, batch_dims)


@moves("gather_along_axis")
def _gather_along_axis(x: Expr, indices: Expr, axis: int = 0, validate_indices: bool = False) -> Expr:
    chosen = movement.wrap_indices(indices, x.shape[x.axis(axis)]).move_axis(axis, -1)
    return movement.gather(x.move_axis(axis, -1), chosen, -1, x.rank - 1).move_axis(-1, axis)


@moves("gather_nd")
def _gather_nd(x: Expr, indices: Expr, batch_dims: int = 0, validate_indices: bool = False) -> Expr:
    extents = x.shape[batch_dims : batch_dims + indices.shape[-1]]
    rows = x.reshape(*x.shape[:batch_dims], -1, *x.shape[batch_dims + len(extents) :])
    return movement.gather(
        rows, movement.flat_indices(indices, extents).reshape(*indices.shape[:-1]), batch_dims, batch_dims
    )


def _scattered(rows: Expr, indices: Expr, updates: Expr, mode: str) -> Expr:
    """[N, K, C], [N, W] and [N, W, C], as for TOSA's SCATTER, which lets no index occur twice."""
    if mode == "update":
        return rows.apply(ops.Scatter(), indices, updates)
    combine = choice(_COMBINATIONS, mode, "a mode other than 'update'")
    are_distinct = indices.data is not None and np.diff(np.sort(indices.data)).all()
    turns = 1 if are_distinct else indices.shape[1]
    if turns > _MOST_TURNS:
        refuse(f"mode '{mode}' takes at most {_MOST_TURNS} indices that may repeat, not {turns}")
    if turns > 1 and rows.dtype.is_float:
        rows, updates = rows.cast(DType.FP32), updates.cast(DType.FP32)
    for chosen, update in zip(indices.chunks(1, turns), updates.chunks(1, turns), strict=True):
        rows = _scattered(rows, chosen, combine(movement.gather(rows, chosen, 1, 1), update), "update")
    return rows


@moves("scatter")
def _scatter(
    data: Expr, indices: Expr, updates: Expr, axis: int = 0, mode: str = "add", validate_indices: bool = False
) -> Expr:
    outer, extent = math.prod(data.shape[: data.axis(axis)]), data.shape[axis]
    chosen = movement.tile(movement.wrap_indices(indices, extent).reshape(1, -1), (outer, 1))
    rows = _scattered(data.reshape(outer, extent, -1), chosen, updates.reshape(outer, indices.size, -1), mode)
    return rows.reshape(*data.shape)


@moves("scatter_along_axis")
def _scatter_along_axis(
    data: Expr, indices: Expr, updates: Expr, axis: int = 0, mode: str = "add", validate_indices: bool = False
) -> Expr:
    moved, count = data.move_axis(axis, -1), indices.shape[axis]
    chosen = movement.wrap_indices(indices, moved.shape[-1]).move_axis(axis, -1).reshape(-1, count)
    values = updates.move_axis(axis, -1).reshape(-1, count, 1)
    rows = _scattered(moved.reshape(-1, moved.shape[-1], 1), chosen, values, mode)
    return rows.reshape(*moved.shape).move_axis(-1, axis)


@moves("scatter_nd")
def _scatter_nd(
    data: Expr, indices: Expr, updates: Expr, mode: str = "add", validate_indices: bool = False
) -> Expr:
    extents = data.shape[: indices.shape[-1]]
    chosen = movement.flat_indices(indices, extents).reshape(*indices.shape[:-1]).reshape(1, -1)
    rows = _scattered(
        data.reshape(1, math.prod(extents), -1), chosen, updates.reshape(1, chosen.size, -1), mode
    )
    return rows.reshape(*data.shape)
