"""Operators that move elements, or that make constants from shapes."""

import functools
import math
from typing import Any

import numpy as np

from npu_sim import limits
from npu_sim.fixedpoint.rounding import round_half_away
from npu_sim.formats.kit import movement, quantized
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.tflite.container import enum_name
from npu_sim.formats.tflite.context import OperatorContext, is_quantized, lowers
from npu_sim.formats.tflite.operators.conversions import real_values
from npu_sim.formats.tflite.scope import offset_of
from npu_sim.ir import DType, RuleError, TensorType, ops, require
from npu_sim.ir.ops import rules

_SLICE_MASKS = ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")


@lowers("RESHAPE")
def _reshape(context: OperatorContext, data: Expr) -> Expr:
    declared = context.target.shape
    if not context.scope.resized and math.prod(declared) == data.size:
        return data.reshape(*declared)
    return data.reshape(*(context.integers(1) if context.has(1) else context.option("newShape", None) or ()))


@lowers("SQUEEZE")
def _squeeze(context: OperatorContext, data: Expr) -> Expr:
    axes = {data.axis(axis) for axis in context.option("squeezeDims", None) or ()}
    kept = [size for axis, size in enumerate(data.shape) if (axis not in axes if axes else size != 1)]
    return data.reshape(*kept)


def _with_axis(data: Expr, axis: int) -> Expr:
    axis = data.axis(axis, added=1)
    return data.reshape(*data.shape[:axis], 1, *data.shape[axis:])


@lowers("CONCATENATION")
def _concatenation(context: OperatorContext) -> Expr:
    parts = [_requantized(context, part) for part in context.inputs()]
    return context.activated(concatenate(parts, context.option("axis")))


@lowers("PACK")
def _pack(context: OperatorContext) -> Expr:
    parts = [_with_axis(part, context.option("axis")) for part in context.inputs()]
    return concatenate(parts, context.option("axis"))


def _requantized(context: OperatorContext, part: Expr) -> Expr:
    """Only the uint8 kernel lets its inputs have scales of their own."""
    offset, output = offset_of(context.target), context.output
    if not (offset and is_quantized(part)) or output.quantization in (None, part.quantization):
        return part
    gain = np.float32(part.scale) * (np.float32(1) / np.float32(output.scale))
    steps = np.arange(256, dtype=np.float32) * gain - np.float32(part.zero_point + offset) * gain
    return quantized.lookup(part, round_half_away(steps) + output.zero_point, output)


@lowers("UNPACK")
def _unpack(context: OperatorContext, data: Expr) -> list[Expr]:
    axis, count = data.axis(context.option("axis")), len(context.operator.outputs)
    shape = data.shape[:axis] + data.shape[axis + 1 :]
    return [part.reshape(*shape) for part in data.split(axis, [1] * count)]


@lowers("SPLIT")
def _split(context: OperatorContext) -> list[Expr]:
    data, count = context.input(1), max(len(context.operator.outputs), 1)
    axis = data.axis(context.integers(0, 1)[0])
    return data.split(axis, [data.shape[axis] // count] * count)


@lowers("SPLIT_V")
def _split_v(context: OperatorContext, data: Expr) -> list[Expr]:
    sizes = context.integers(1)
    axis = data.axis(context.integers(2, 1)[0])
    rest = data.shape[axis] - sum(sizes) - 1
    return data.split(axis, [rest if size == -1 else size for size in sizes])


@lowers("SLICE")
def _slice(context: OperatorContext, data: Expr) -> Expr:
    start, size = context.integers(1, data.rank), context.integers(2, data.rank)
    sizes = [
        whole - at if part == -1 else part for whole, at, part in zip(data.shape, start, size, strict=True)
    ]
    return data.crop(start, sizes)


@lowers("STRIDED_SLICE")
def _strided_slice(context: OperatorContext, data: Expr) -> Expr:
    index = _index(context)
    try:
        shape = np.broadcast_to(False, data.shape)[tuple(index)].shape
    except (IndexError, ValueError) as cause:
        raise RuleError(f"cannot slice {list(data.shape)}: {cause}") from None
    taken = [item for item in index if item is not None]
    at = taken.index(...) if ... in taken else len(taken)
    taken[at : at + 1] = [slice(None)] * (data.rank - len(taken) + (... in taken))
    slices = [item if isinstance(item, slice) else slice(item, item + 1 or None) for item in taken]
    return movement.strided_slice(data, slices).reshape(*shape)


def _index(context: OperatorContext) -> list[Any]:
    """STRIDED_SLICE's inputs and masks as a NumPy index."""
    begins = context.integers(1)
    ends, strides = context.integers(2, len(begins)), context.integers(3, len(begins))
    index: list[Any] = []
    for at, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        masks = {name for name in _SLICE_MASKS if context.option(f"{name}Mask") >> at & 1}
        stop = None if "end" in masks else begin + end if context.option("offset") else end
        if masks & {"ellipsis", "newAxis"}:
            index.append(... if "ellipsis" in masks else None)
        elif "shrinkAxis" in masks:
            index.append(0 if "begin" in masks else begin)
        else:
            index.append(slice(None if "begin" in masks else begin, stop, stride))
    return index


@lowers("PAD", "PADV2")
def _pad(context: OperatorContext, data: Expr) -> Expr:
    require(not context.has(2) or context.constant(2).size == 1, "the padding value must be one number")
    value = context.constant(2).item() if context.has(2) else context.output.zero_point
    return data.pad_all(context.integers(1, 2 * data.rank), value)


@lowers("MIRROR_PAD")
def _mirror_pad(context: OperatorContext, data: Expr) -> Expr:
    repeat_edge = enum_name("MirrorPadMode", context.option("mode")) == "SYMMETRIC"
    return movement.mirror_pad(data, context.integers(1), repeat_edge=repeat_edge)


@lowers("GATHER")
def _gather(context: OperatorContext) -> Expr:
    indices, shared = context.input(1), context.option("batchDims")
    shared += indices.rank if shared < 0 else 0
    return movement.gather(context.input(), indices, context.option("axis"), max(shared, 0))


@lowers("EMBEDDING_LOOKUP")
def _embedding_lookup(context: OperatorContext) -> Expr:
    table = real_values(context, 1) if context.target.dtype.is_float else context.input(1)
    return movement.gather(table, context.input(), 0)


@lowers("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(context: OperatorContext, data: Expr) -> Expr:
    """The start is clamped so that the update fits. Last axes that it fills are scattered as whole rows."""
    update, start = context.input(1), context.input(2)
    fits = update.rank == data.rank and all(np.less_equal(update.shape, data.shape))
    require(fits, f"the update {list(update.shape)} does not fit in {list(data.shape)}")
    require(
        start.shape == (data.rank,) and start.dtype.is_integer, f"needs {data.rank} integers as the start"
    )
    room = np.subtract(data.shape, update.shape)
    if not room.any():
        return update
    axes = int(np.flatnonzero(room)[-1]) + 1
    corner = start.narrow(0, 0, axes).cast(DType.INT32).maximum(0)
    corner = corner.minimum(corner.constant(room[:axes]))
    strides = corner.constant([math.prod(data.shape[axis + 1 : axes]) for axis in range(axes)])
    first = (corner * strides).reduce(ops.ReduceSum, [0]).reshape(1, 1)
    steps = np.ravel_multi_index(np.indices(update.shape[:axes], sparse=True), data.shape[:axes])
    rows, width = first + first.constant(steps.reshape(1, -1)), math.prod(data.shape[axes:])
    table = data.reshape(1, -1, width).rearrange(ops.Scatter(), rows, update.reshape(1, -1, width))
    return table.reshape(*data.shape)


@lowers("SPACE_TO_BATCH_ND")
def _space_to_batch(context: OperatorContext, data: Expr) -> Expr:
    blocks = _blocks(context)
    edges = context.integers(2, 2 * len(blocks))
    padded = data.pad_all((0, 0, *edges, 0, 0), context.output.zero_point)
    batch, *extents, depth = padded.shape
    counts = [extent // block for extent, block in zip(extents, blocks, strict=True)]
    parts = padded.reshape(batch, *np.ravel([counts, blocks], "F"), depth)
    last = 2 * len(blocks) + 1
    moved = movement.transpose_or_reshape(parts, (*range(2, last, 2), 0, *range(1, last, 2), last))
    return moved.reshape(-1, *counts, depth)


@lowers("BATCH_TO_SPACE_ND")
def _batch_to_space(context: OperatorContext, data: Expr) -> Expr:
    blocks = _blocks(context)
    _, *counts, depth = data.shape
    axes, edges = len(blocks), context.integers(2, 2 * len(blocks))
    parts = data.reshape(*blocks, -1, *counts, depth)
    order = (axes, *np.ravel([range(axes + 1, 2 * axes + 1), range(axes)], "F"), -1)
    extents = np.multiply(counts, blocks)
    whole = movement.transpose_or_reshape(parts, order).reshape(-1, *extents, depth)
    sizes = (whole.shape[0], *(extents - edges[::2] - edges[1::2]), depth)
    return whole.crop((0, *edges[::2], 0), sizes)


def _blocks(context: OperatorContext) -> list[int]:
    blocks = context.integers(1, context.input().rank - 2)
    require(min(blocks, default=0) > 0, f"the block shape must be positive, not {blocks}")
    return blocks


@lowers("RANGE")
def _range(context: OperatorContext) -> Expr:
    start, limit, delta = (context.constant(position) for position in range(3))
    require(start.size == limit.size == delta.size == 1, "the start, limit and delta must be single numbers")
    count = (limit.item() - start.item()) / delta.item() if delta.item() else math.nan
    require(0 <= count <= limits.TENSOR_ELEMENTS, f"cannot count from {start} to {limit} by {delta}")
    return context.new_constant(
        start.item() + delta.item() * np.arange(math.ceil(count)), context.output.dtype
    )


@lowers("BROADCAST_ARGS")
def _broadcast_args(context: OperatorContext) -> Expr:
    shapes = context.integers(0), context.integers(1)
    rank = max(map(len, shapes))
    types = [TensorType((1,) * (rank - len(shape)) + tuple(shape), DType.BOOL) for shape in shapes]
    return context.new_constant(rules.broadcast_shape(types), context.output.dtype)


lowers("DENSIFY")(lambda context, data: data)  # A sparse constant is expanded when it is read.
lowers("EXPAND_DIMS")(lambda context, data: _with_axis(data, context.integers(1, 1)[0]))
lowers("TRANSPOSE")(lambda context, data: movement.transpose_or_reshape(data, context.integers(1)))
lowers("REVERSE_V2")(lambda context, data: functools.reduce(movement.reverse, context.integers(1), data))
lowers("TILE")(lambda context, data: movement.tile(data, context.integers(1)))
lowers("BROADCAST_TO")(lambda context, data: movement.broadcast_to(data, context.integers(1)))
lowers("FILL")(lambda context: movement.broadcast_to(context.input(1), context.integers(0)))
lowers("GATHER_ND")(lambda context, data: movement.gather_nd(data, context.input(1)))
lowers("DEPTH_TO_SPACE")(lambda context, data: movement.depth_to_space(data, context.option("blockSize")))
lowers("SPACE_TO_DEPTH")(lambda context, data: movement.space_to_depth(data, context.option("blockSize")))
lowers("SHAPE")(lambda context, data: context.new_constant(data.shape, context.output.dtype))
lowers("RANK")(lambda context, data: context.new_constant(data.rank, context.output.dtype))
lowers("ZEROS_LIKE")(lambda context, data: context.new_constant(np.zeros(data.shape), context.target.dtype))
