"""ATen's operators that make, move and select elements. Most take their shape from the declared output."""

import math
from collections.abc import Sequence

import numpy as np

from npu_sim.formats.executorch.context import Argument, KernelContext, lowers
from npu_sim.formats.kit import movement
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.registry import refuse
from npu_sim.ir import DType, ops, require


def _filled(context: KernelContext, value: float) -> Expr:
    return movement.broadcast_to(context.constant(value, context.output.dtype), context.output.shape)


@lowers("aten::full.out", "aten::full_like.out", "aten::fill.Scalar_out")
def _full(context: KernelContext, like: Argument, value: float, memory_format: Argument = None) -> Expr:
    return _filled(context, value)


@lowers("aten::scalar_tensor.out")
def _scalar(context: KernelContext, value: float) -> Expr:
    return _filled(context, value)


@lowers("aten::ones.out", "aten::zeros.out", "aten::empty.out", "dim_order_ops::_empty_dim_order.out")
def _blank(context: KernelContext, size: Argument, layout: Argument = None) -> Expr:
    return _filled(context, context.name == "ones")


@lowers("aten::arange.out", "aten::arange.start_out")
def _arange(context: KernelContext, *bounds: float) -> Expr:
    start, _, step = bounds if len(bounds) > 1 else (0, *bounds, 1)
    return context.constant(start + np.arange(context.output.size) * step, context.output.dtype)


@lowers(
    "aten::squeeze_copy.dim_out",
    "aten::squeeze_copy.dims_out",
    "aten::unsqueeze_copy.out",
    "aten::view_copy.out",
)
def _reshape(context: KernelContext, x: Expr, how: Argument) -> Expr:
    return x.reshape(*context.output.shape)


@lowers("aten::permute_copy.out", "cortex_m::transpose.out")
def _permute(context: KernelContext, x: Expr, order: Sequence[int]) -> Expr:
    return x.transpose(*order)


@lowers("aten::transpose_copy.int_out", "aten::t_copy.out")
def _transpose(context: KernelContext, x: Expr, first: int = 0, second: int = -1) -> Expr:
    swapped = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)} if x.rank else {}
    return x.transpose(*(swapped.get(axis, axis) for axis in range(x.rank)))


@lowers("aten::expand_copy.out")
def _expand(context: KernelContext, x: Expr, size: Argument, implicit: bool) -> Expr:
    return movement.broadcast_to(x, context.output.shape)


@lowers("aten::repeat.out")
def _repeat(context: KernelContext, x: Expr, repeats: Sequence[int]) -> Expr:
    return movement.tile(x.to_rank(len(repeats)), repeats)


@lowers("aten::cat.out")
def _cat(context: KernelContext, parts: Sequence[Expr], dim: int) -> Expr:
    """An empty vector may stand among parts of any rank."""
    filled = [part.cast(context.output.dtype) for part in parts if part.size]
    return (
        concatenate(filled, dim) if filled else context.constant(np.zeros(context.output.shape), DType.FP32)
    )


@lowers("aten::stack.out")
def _stack(context: KernelContext, parts: Sequence[Expr], dim: int) -> Expr:
    axis = parts[0].axis(dim, added=1)
    return _cat(context, [part.reshape(*part.shape[:axis], 1, *part.shape[axis:]) for part in parts], axis)


@lowers("aten::split_copy.Tensor_out", "aten::split_with_sizes_copy.out")
def _split(context: KernelContext, x: Expr, sizes: Argument, dim: int) -> list[Expr]:
    return x.split(dim, [part.shape[dim] for part in context.outputs])


@lowers("aten::unbind_copy.int_out")
def _unbind(context: KernelContext, x: Expr, dim: int) -> list[Expr]:
    return x.chunks(dim, x.shape[dim])


@lowers("aten::slice_copy.Tensor_out")
def _slice(context: KernelContext, x: Expr, dim: int, start: int | None, end: int | None, step: int) -> Expr:
    picks = [slice(None)] * x.rank
    picks[x.axis(dim)] = slice(start, end, step)
    return movement.strided_slice(x, picks)


@lowers("aten::select_copy.int_out", "aten::narrow_copy.out")
def _narrow(context: KernelContext, x: Expr, dim: int, start: int, length: int = 1) -> Expr:
    return x.narrow(dim, start + x.shape[dim] if start < 0 else start, length)


@lowers("aten::slice_scatter.out")
def _slice_scatter(
    context: KernelContext, x: Expr, source: Expr, dim: int, start: int | None, end: int | None, step: int
) -> Expr:
    extent = x.shape[dim]
    places = range(extent)[start:end:step]
    require(source.shape == x.shape_with(dim, len(places)), f"{source.type} does not fit the slice")
    if step == 1:
        before, after = (
            _slice(context, x, dim, first, last, 1)
            for first, last in ((0, places.start), (places.stop, None))
        )
        return concatenate([before, source.cast(x.dtype), after], dim) if places else x
    picks = np.arange(extent)
    picks[start:end:step] = extent + np.arange(len(places))
    return movement.gather(concatenate([x, source.cast(x.dtype)], dim), x.constant(picks, DType.INT32), dim)


@lowers("aten::select_scatter.out")
def _select_scatter(context: KernelContext, x: Expr, source: Expr, dim: int, index: int) -> Expr:
    return _slice_scatter(context, x, source.reshape(*x.shape_with(dim, 1)), dim, index, index + 1 or None, 1)


@lowers("aten::flip.out")
def _flip(context: KernelContext, x: Expr, dims: Sequence[int]) -> Expr:
    for dim in dims:
        x = movement.reverse(x, dim)
    return x


@lowers("aten::roll.out")
def _roll(context: KernelContext, x: Expr, shifts: Sequence[int], dims: Sequence[int]) -> Expr:
    rolled = x if dims else x.reshape(-1)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        extent = rolled.shape[dim]
        rolled = concatenate(rolled.split(dim, [extent - shift % extent, shift % extent])[::-1], dim)
    return rolled.reshape(*x.shape)


def _by_axis(x: Expr, padding: Sequence[int]) -> list[int]:
    """PyTorch lists the last axis's padding first, and may leave leading axes out."""
    pairs = np.reshape(padding, (-1, 2))[::-1]
    return [0, 0] * (x.rank - len(pairs)) + [int(amount) for amount in pairs.flat]


@lowers("aten::constant_pad_nd.out")
def _pad(context: KernelContext, x: Expr, padding: Sequence[int], value: float) -> Expr:
    """Negative padding crops."""
    amounts = _by_axis(x, padding)
    padded = x.pad_all([max(amount, 0) for amount in amounts], value if x.dtype.is_float else int(value))
    return padded.crop([max(-amount, 0) for amount in amounts[::2]], context.output.shape)


@lowers(*(f"aten::reflection_pad{axes}d.out" for axes in (1, 2, 3)))
def _reflection_pad(context: KernelContext, x: Expr, padding: Sequence[int]) -> Expr:
    return movement.mirror_pad(x, _by_axis(x, padding), repeat_edge=False)


@lowers(*(f"aten::replication_pad{axes}d.out" for axes in (1, 2, 3)))
def _replication_pad(context: KernelContext, x: Expr, padding: Sequence[int]) -> Expr:
    for axis, before in enumerate(_by_axis(x, padding)[::2]):
        picks = np.clip(np.arange(context.output.shape[axis]) - before, 0, x.shape[axis] - 1)
        x = movement.gather(x, x.constant(picks, DType.INT32), axis)
    return x


@lowers("aten::pixel_shuffle.out")
def _pixel_shuffle(context: KernelContext, x: Expr, factor: int) -> Expr:
    blocks = x.reshape(-1, factor, factor, *x.shape[-2:])
    return blocks.transpose(0, 3, 1, 4, 2).reshape(*context.output.shape)


@lowers("aten::pixel_unshuffle.out")
def _pixel_unshuffle(context: KernelContext, x: Expr, factor: int) -> Expr:
    blocks = x.reshape(-1, x.shape[-2] // factor, factor, x.shape[-1] // factor, factor)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(*context.output.shape)


@lowers("aten::unfold_copy.out")
def _unfold(context: KernelContext, x: Expr, dim: int, size: int, step: int) -> Expr:
    axis = x.axis(dim)
    require(size == context.output.shape[-1], f"windows of {size} do not give {context.output}")
    picks = np.arange(context.output.shape[axis])[:, None] * step + np.arange(size)
    return movement.gather(x, x.constant(picks, DType.INT32), axis).move_axis(axis + 1, -1)


@lowers("aten::tril.out")
def _tril(context: KernelContext, x: Expr, diagonal: int) -> Expr:
    above = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return x.where(context.constant(above <= diagonal, DType.BOOL), 0)


@lowers("aten::embedding.out")
def _embedding(context: KernelContext, table: Expr, indices: Expr, *for_training: Argument) -> Expr:
    return movement.gather(table, indices, 0)


@lowers("aten::index_select.out")
def _index_select(context: KernelContext, x: Expr, dim: int, indices: Expr) -> Expr:
    return movement.gather(x, indices, dim)


@lowers("aten::gather.out")
def _gather(context: KernelContext, x: Expr, dim: int, indices: Expr, sparse_grad: bool) -> Expr:
    rows = x.crop([0] * x.rank, indices.shape_with(dim, x.shape[dim])).move_axis(dim, -1)
    return movement.gather(rows, indices.move_axis(dim, -1), -1, x.rank - 1).move_axis(-1, dim)


def _indexed(x: Expr, indices: Sequence[Expr | None]) -> tuple[list[int], Expr, int]:
    """The indexed axes, the indices into those axes flattened, and where their shape stands in the result.

    As in NumPy, it takes the place of axes that are neighbours, and otherwise comes first.
    """
    given = {axis: index for axis, index in enumerate(indices) if index}
    if any(index.dtype in (DType.BOOL, DType.UINT8) for index in given.values()):
        refuse("a mask as an index is not supported")
    axes = list(given)
    flat = movement.wrap_indices(given[axes[0]], x.shape[axes[0]])
    for axis in axes[1:]:
        flat = flat * x.shape[axis] + movement.wrap_indices(given[axis], x.shape[axis])
    return axes, flat, axes[0] if axes[-1] - axes[0] < len(axes) else 0


@lowers("aten::index.Tensor_out")
def _index(context: KernelContext, x: Expr, indices: Sequence[Expr | None]) -> Expr:
    axes, flat, place = _indexed(x, indices)
    others = [axis for axis in range(x.rank) if axis not in axes]
    moved = x.transpose(*others[:place], *axes, *others[place:])
    merged = moved.reshape(*moved.shape[:place], -1, *moved.shape[place + len(axes) :])
    return movement.gather(merged, flat, place)


@lowers("aten::index_put.out")
def _index_put(
    context: KernelContext, x: Expr, indices: Sequence[Expr | None], values: Expr, accumulate: bool
) -> Expr:
    if accumulate:
        refuse("accumulate is not supported")
    axes, flat, place = _indexed(x, indices)
    others = [axis for axis in range(x.rank) if axis not in axes]
    moved, rest = x.transpose(*axes, *others), [x.shape[axis] for axis in others]
    updates = movement.broadcast_to(values.cast(x.dtype), (*rest[:place], *flat.shape, *rest[place:]))
    rows = updates.reshape(math.prod(rest[:place]), flat.size, -1).transpose(1, 0, 2)
    written = moved.reshape(1, -1, math.prod(rest)).apply(
        ops.Scatter(), flat.reshape(1, -1), rows.reshape(1, flat.size, -1)
    )
    return written.reshape(*moved.shape).transpose(*np.argsort([*axes, *others]).tolist())
