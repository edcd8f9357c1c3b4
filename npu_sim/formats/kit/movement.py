"""Recipes that move elements. They keep a tensor's quantization, and fold constants."""

import math
from collections.abc import Sequence

import numpy as np

from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.ir import DType, ops, require


def transpose_or_reshape(tensor: Expr, perms: Sequence[int]) -> Expr:
    """A transpose that moves only axes of extent 1 leaves the memory order alone, so it becomes a reshape."""
    operator = ops.Transpose(tuple(tensor.axis(axis) for axis in perms))
    shape = operator.infer([tensor.type]).shape
    moved = [axis for axis in operator.perms if tensor.shape[axis] != 1]
    return tensor.reshape(*shape) if moved == sorted(moved) else tensor.rearrange(operator)


def tile(tensor: Expr, multiples: Sequence[int]) -> Expr:
    unchanged = list(multiples) == [1] * tensor.rank
    return tensor if unchanged else tensor.rearrange(ops.Tile(tuple(map(int, multiples))))


def broadcast_to(tensor: Expr, shape: Sequence[int]) -> Expr:
    tensor = tensor.to_rank(len(shape))
    pairs = list(zip(tensor.shape, shape, strict=False))
    fits = tensor.rank == len(shape) and all((have in (1, want) for have, want in pairs))
    require(fits, f"cannot broadcast {list(tensor.shape)} to {list(shape)}")
    return tile(tensor, [want if have == 1 else 1 for have, want in pairs])


def reverse(tensor: Expr, axis: int) -> Expr:
    axis = tensor.axis(axis)
    return tensor if tensor.shape[axis] == 1 else tensor.rearrange(ops.Reverse(axis))


def mirror_pad(tensor: Expr, padding: Sequence[int], *, repeat_edge: bool) -> Expr:
    """NumPy's 'symmetric' mode with `repeat_edge`, and its 'reflect' mode without."""
    ops.rules.require_values("padding", padding, 2 * tensor.rank, least=0)
    skip = 0 if repeat_edge else 1
    for axis, extent in enumerate(tensor.shape):
        before, after = padding[2 * axis : 2 * axis + 2]
        require(max(before, after) <= extent - skip, f"cannot mirror {max(before, after)} of {extent} values")
        first, last = (
            [reverse(tensor.narrow(axis, start, size), axis)] if size else []
            for start, size in ((skip, before), (extent - skip - after, after))
        )
        tensor = concatenate([*first, tensor, *last], axis)
    return tensor


def strided_slice(tensor: Expr, slices: Sequence[slice]) -> Expr:
    """As `array[tuple(slices)]`, with one slice for each axis."""
    require(all(part.step != 0 for part in slices), "a stride must not be 0")
    picks = [range(extent)[part] for extent, part in zip(tensor.shape, slices, strict=True)]
    if not all(picks):
        return tensor.constant(np.zeros([len(pick) for pick in picks]), tensor.dtype)
    starts = [min(pick[0], pick[-1]) for pick in picks]
    tensor = tensor.crop(starts, [abs(pick[-1] - pick[0]) + 1 for pick in picks])
    for axis, pick in enumerate(picks):
        if abs(pick.step) > 1 and len(pick) > 1:
            tensor = _every_nth(tensor, axis, abs(pick.step))
        if pick.step < 0:
            tensor = reverse(tensor, axis)
    return tensor


def gather(tensor: Expr, indices: Expr, axis: int, batch_axes: int = 0) -> Expr:
    """As `numpy.take`. The first `batch_axes` axes are shared. Only constant indices may be negative."""
    axis = tensor.axis(axis)
    shared, outer, inner = tensor.shape[:batch_axes], tensor.shape[batch_axes:axis], tensor.shape[axis + 1 :]
    require(
        batch_axes <= axis and indices.shape[:batch_axes] == shared,
        f"{list(tensor.shape)} and the indices {list(indices.shape)} must share {batch_axes} leading axes",
    )
    extent, shape = tensor.shape[axis], (*shared, *outer, *indices.shape[batch_axes:], *inner)
    if indices.data is not None:
        known = indices.data.astype(np.int64)
        outside = known[(known < -extent) | (known >= extent)]
        require(not outside.size, f"index {outside[:1].sum()} is outside an axis of {extent}")
        known = known % extent
        if known.size and not batch_axes and (np.diff(known.ravel()) == 1).all():
            return tensor.narrow(axis, int(known.flat[0]), known.size).reshape(*shape)
        indices = tensor.constant(known, DType.INT32)
    batches, repeats = math.prod(shared), math.prod(outer)
    rows = indices.cast(DType.INT32).reshape(batches, 1, -1)
    rows = tile(rows, (1, repeats, 1)).reshape(batches * repeats, -1)
    values = tensor.reshape(batches * repeats, extent, math.prod(inner))
    return values.rearrange(ops.Gather(), rows).reshape(*shape)


def wrap_indices(indices: Expr, extent: Expr | int) -> Expr:
    """int32 indices, with `extent` added to the negative ones."""
    require(indices.dtype.is_integer, f"the indices must be integers, not {indices.dtype}")
    narrow = indices.cast(DType.INT32)
    return (narrow + extent).where(narrow < 0, narrow)


def flat_indices(coordinates: Expr, extents: Sequence[int]) -> Expr:
    """Coordinates on the last axis, which may be negative, as indices into the flattened `extents`."""
    strides = _strides(coordinates, extents)
    return (wrap_indices(coordinates, strides.constant(extents)) * strides).reduce(ops.ReduceSum, [-1])


def gather_nd(tensor: Expr, indices: Expr) -> Expr:
    """The last axis of `indices` holds coordinates in the leading axes of `tensor`."""
    depth = indices.shape[indices.axis(-1)]
    require(0 < depth <= tensor.rank, f"{depth} coordinates cannot index {list(tensor.shape)}")
    steps = _strides(indices, tensor.shape[:depth])
    offsets = indices.cast(DType.INT32) * steps
    rows = offsets.apply(ops.ReduceSum(indices.rank - 1)).reshape(*indices.shape[:-1])
    return gather(tensor.reshape(-1, *tensor.shape[depth:]), rows, 0)


def depth_to_space(tensor: Expr, block: int, *, channel_major: bool = False) -> Expr:
    """The last axis holds [row, column, channel], or [channel, row, column] if `channel_major`."""
    ops.rules.require_rank(tensor.type, 4)
    batch, height, width, depth = tensor.shape
    require(block > 0 and depth % block**2 == 0, f"{depth} channels do not fill blocks of {block} by {block}")
    channels = depth // block**2
    if channel_major:
        parts, order = (batch * height, width, channels, block, block), (0, 3, 1, 4, 2)
        moved = transpose_or_reshape(tensor.reshape(*parts), order)
    else:
        moved = transpose_or_reshape(tensor.reshape(batch * height, width, block, -1), (0, 2, 1, 3))
    return moved.reshape(batch, height * block, width * block, channels)


def space_to_depth(tensor: Expr, block: int) -> Expr:
    """Channels last; the inverse of `depth_to_space`."""
    ops.rules.require_rank(tensor.type, 4)
    batch, height, width, depth = tensor.shape
    require(block > 0 and height % block == width % block == 0, f"{block} must divide {height} and {width}")
    parts = tensor.reshape(-1, block, width // block, block * depth)
    moved = transpose_or_reshape(parts, (0, 2, 1, 3))
    return moved.reshape(batch, height // block, width // block, depth * block**2)


def _every_nth(tensor: Expr, axis: int, step: int) -> Expr:
    """TOSA has no stride, so the axis is folded into rows of `step`, and the first of each is kept."""
    outer, extent, inner = tensor.shape[:axis], tensor.shape[axis], tensor.shape[axis + 1 :]
    flat = tensor.reshape(math.prod(outer), extent, math.prod(inner))
    whole = flat.pad_all((0, 0, 0, -extent % step, 0, 0))
    rows = whole.reshape(flat.shape[0], -1, step, flat.shape[2])
    return rows.narrow(2, 0, 1).reshape(*outer, -1, *inner)


def _strides(like: Expr, extents: Sequence[int]) -> Expr:
    return like.constant([math.prod(extents[axis + 1 :]) for axis in range(len(extents))], DType.INT32)
