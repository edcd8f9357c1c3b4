"""Recipes that move elements. They keep a tensor's quantization, and fold constants."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit.emit import apply, axis_of, cast, elementwise, reshape, to_rank
from npu_sim.ir import DType, GraphBuilder, Primitive, Tensor, ops, require


def transpose(builder: GraphBuilder, tensor: Tensor, perms: Sequence[int]) -> Tensor:
    operator = ops.Transpose(tuple(axis_of(tensor, axis) for axis in perms))
    shape = operator.infer([tensor.type]).shape
    moved = [axis for axis in operator.perms if tensor.shape[axis] != 1]
    return reshape(builder, tensor, shape) if moved == sorted(moved) else _move(builder, operator, tensor)


def tile(builder: GraphBuilder, tensor: Tensor, multiples: Sequence[int]) -> Tensor:
    unchanged = list(multiples) == [1] * tensor.type.rank
    return tensor if unchanged else _move(builder, ops.Tile(tuple(map(int, multiples))), tensor)


def broadcast_to(builder: GraphBuilder, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    tensor = to_rank(builder, tensor, len(shape))
    pairs = list(zip(tensor.shape, shape, strict=False))
    fits = tensor.type.rank == len(shape) and all(have in (1, want) for have, want in pairs)
    require(fits, f"cannot broadcast {list(tensor.shape)} to {list(shape)}")
    return tile(builder, tensor, [want if have == 1 else 1 for have, want in pairs])


def crop(builder: GraphBuilder, tensor: Tensor, start: Sequence[int], size: Sequence[int]) -> Tensor:
    if tuple(size) == tensor.shape and not any(start):
        return tensor
    return _move(builder, ops.Slice(tuple(map(int, start)), tuple(map(int, size))), tensor)


def crop_axis(builder: GraphBuilder, tensor: Tensor, axis: int, start: int, size: int) -> Tensor:
    axis = axis_of(tensor, axis)
    starts, sizes = [0] * tensor.type.rank, list(tensor.shape)
    starts[axis], sizes[axis] = start, size
    return crop(builder, tensor, starts, sizes)


def split(builder: GraphBuilder, tensor: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    extent = tensor.shape[axis_of(tensor, axis)]
    require(sum(sizes) == extent, f"the parts {list(sizes)} must add up to {extent}")
    limits.check_unrolling("the parts of a split", len(sizes))
    parts = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return [crop_axis(builder, tensor, axis, start, size) for start, size in parts]


def concat(builder: GraphBuilder, tensors: Sequence[Tensor], axis: int) -> Tensor:
    require(tensors, "needs at least one input")
    axis = axis_of(tensors[0], axis)
    parts = [tensor for tensor in tensors if tensor.type.size] or tensors[:1]
    return parts[0] if len(parts) == 1 else _move(builder, ops.Concat(axis), *parts)


def pad(builder: GraphBuilder, tensor: Tensor, padding: Sequence[int], value: float = 0) -> Tensor:
    """`padding` is before and after, for each axis in turn."""
    return _move(builder, ops.Pad(tuple(map(int, padding)), value), tensor) if any(padding) else tensor


def reverse(builder: GraphBuilder, tensor: Tensor, axis: int) -> Tensor:
    axis = axis_of(tensor, axis)
    return tensor if tensor.shape[axis] == 1 else _move(builder, ops.Reverse(axis), tensor)


def mirror_pad(builder: GraphBuilder, tensor: Tensor, padding: Sequence[int], *, repeat_edge: bool) -> Tensor:
    """NumPy's 'symmetric' mode with `repeat_edge`, and its 'reflect' mode without."""
    ops.rules.require_values("padding", padding, 2 * tensor.type.rank, least=0)
    skip = 0 if repeat_edge else 1
    for axis, extent in enumerate(tensor.shape):
        before, after = padding[2 * axis : 2 * axis + 2]
        require(max(before, after) <= extent - skip, f"cannot mirror {max(before, after)} of {extent} values")
        first, last = (
            [reverse(builder, crop_axis(builder, tensor, axis, start, size), axis)] if size else []
            for start, size in ((skip, before), (extent - skip - after, after))
        )
        tensor = concat(builder, [*first, tensor, *last], axis)
    return tensor


def strided_slice(builder: GraphBuilder, tensor: Tensor, slices: Sequence[slice]) -> Tensor:
    """As `array[tuple(slices)]`, with one slice for each axis."""
    require(all(part.step != 0 for part in slices), "a stride must not be 0")
    picks = [range(extent)[part] for extent, part in zip(tensor.shape, slices, strict=True)]
    if not all(picks):
        return builder.constant(np.zeros([len(pick) for pick in picks]), tensor.dtype)
    starts = [min(pick[0], pick[-1]) for pick in picks]
    tensor = crop(builder, tensor, starts, [abs(pick[-1] - pick[0]) + 1 for pick in picks])
    for axis, pick in enumerate(picks):
        if abs(pick.step) > 1 and len(pick) > 1:
            tensor = _every_nth(builder, tensor, axis, abs(pick.step))
        if pick.step < 0:
            tensor = reverse(builder, tensor, axis)
    return tensor


def gather(builder: GraphBuilder, tensor: Tensor, indices: Tensor, axis: int, batch_axes: int = 0) -> Tensor:
    """As `numpy.take`. The first `batch_axes` axes are shared. Only constant indices may be negative."""
    axis = axis_of(tensor, axis)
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
            return reshape(builder, crop_axis(builder, tensor, axis, int(known.flat[0]), known.size), shape)
        indices = builder.constant(known, DType.INT32)
    batches, repeats = math.prod(shared), math.prod(outer)
    rows = reshape(builder, cast(builder, indices, DType.INT32), (batches, 1, -1))
    rows = reshape(builder, tile(builder, rows, (1, repeats, 1)), (batches * repeats, -1))
    values = reshape(builder, tensor, (batches * repeats, extent, math.prod(inner)))
    return reshape(builder, _move(builder, ops.Gather(), values, rows), shape)


def gather_nd(builder: GraphBuilder, tensor: Tensor, indices: Tensor) -> Tensor:
    """The last axis of `indices` holds coordinates in the leading axes of `tensor`."""
    depth = indices.shape[axis_of(indices, -1)]
    require(0 < depth <= tensor.type.rank, f"{depth} coordinates cannot index {list(tensor.shape)}")
    steps = builder.constant([math.prod(tensor.shape[at + 1 : depth]) for at in range(depth)], DType.INT32)
    offsets = elementwise(builder, ops.Mul(), cast(builder, indices, DType.INT32), steps)
    rows = reshape(builder, apply(builder, ops.ReduceSum(indices.type.rank - 1), offsets), indices.shape[:-1])
    return gather(builder, reshape(builder, tensor, (-1, *tensor.shape[depth:])), rows, 0)


def depth_to_space(
    builder: GraphBuilder, tensor: Tensor, block: int, *, channel_major: bool = False
) -> Tensor:
    """The last axis holds [row, column, channel], or [channel, row, column] if `channel_major`."""
    ops.rules.require_rank(tensor.type, 4)
    batch, height, width, depth = tensor.shape
    require(block > 0 and depth % block**2 == 0, f"{depth} channels do not fill blocks of {block} by {block}")
    channels = depth // block**2
    if channel_major:
        parts, order = (batch * height, width, channels, block, block), (0, 3, 1, 4, 2)
        moved = transpose(builder, reshape(builder, tensor, parts), order)
    else:
        moved = transpose(builder, reshape(builder, tensor, (batch * height, width, block, -1)), (0, 2, 1, 3))
    return reshape(builder, moved, (batch, height * block, width * block, channels))


def space_to_depth(builder: GraphBuilder, tensor: Tensor, block: int) -> Tensor:
    """Channels last; the inverse of `depth_to_space`."""
    ops.rules.require_rank(tensor.type, 4)
    batch, height, width, depth = tensor.shape
    require(block > 0 and height % block == width % block == 0, f"{block} must divide {height} and {width}")
    parts = reshape(builder, tensor, (-1, block, width // block, block * depth))
    moved = transpose(builder, parts, (0, 2, 1, 3))
    return reshape(builder, moved, (batch, height // block, width // block, depth * block**2))


def _every_nth(builder: GraphBuilder, tensor: Tensor, axis: int, step: int) -> Tensor:
    """TOSA has no stride, so the axis is folded into rows of `step`, and the first of each is kept."""
    outer, extent, inner = tensor.shape[:axis], tensor.shape[axis], tensor.shape[axis + 1 :]
    flat = reshape(builder, tensor, (math.prod(outer), extent, math.prod(inner)))
    whole = pad(builder, flat, (0, 0, 0, -extent % step, 0, 0))
    rows = reshape(builder, whole, (flat.shape[0], -1, step, flat.shape[2]))
    return reshape(builder, crop_axis(builder, rows, 2, 0, 1), (*outer, -1, *inner))


def _move(builder: GraphBuilder, operator: Primitive, *tensors: Tensor) -> Tensor:
    return apply(builder, operator, *tensors, quantization=tensors[0].quantization)
