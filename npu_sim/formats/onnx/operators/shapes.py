"""Constants, shapes, and operators that only rearrange elements. Those work on quantised values too."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit import movement
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.qdq import operators as folded
from npu_sim.formats.kit.qdq.views import QuantizedWeights
from npu_sim.formats.kit.registry import Trait, choice, refuse
from npu_sim.formats.kit.rescaling import unsigned_offset
from npu_sim.formats.onnx.context import IntList, NodeContext, integers, lowers
from npu_sim.formats.onnx.operators.pooling import interleaved
from npu_sim.ir import DType, require
from npu_sim.ir.sizes import ceil_div


@lowers("Constant")
def _constant(context: NodeContext, **attributes: Any) -> Expr:
    ((form, value),) = attributes.items()
    if "string" in form:
        refuse("strings are not supported")
    return context.constant(np.array(value, np.int64) if "int" in form else value)


@lowers("ConstantOfShape")
def _constant_of_shape(context: NodeContext, shape: Expr, *, value: Any = 0.0) -> Expr:
    extents = integers(shape, "the shape")
    limits.check_shape("ConstantOfShape", extents)
    return context.constant(np.full(extents, np.reshape(value, ())))


@lowers("Range")
def _range(context: NodeContext, start: Expr, limit: Expr, delta: Expr) -> Expr:
    first, end, step = (value.known("a range").item() for value in (start, limit, delta))
    count = max(math.ceil((end - first) / step), 0)
    limits.check_shape("Range", [count])
    return start.constant(first + step * np.arange(count))


@lowers("Shape")
def _shape(context: NodeContext, x: Expr, *, start: int = 0, end: int | None = None) -> Expr:
    return context.constant(np.array(x.shape[start:end], np.int64))


@lowers("Size")
def _size(context: NodeContext, x: Expr) -> Expr:
    return context.constant(np.int64(x.size))


@lowers("Identity", traits=Trait.ORDER_PRESERVING)
def _identity(context: NodeContext, x: Expr) -> Expr:
    return x


@lowers("Dropout", traits=Trait.ORDER_PRESERVING)
def _dropout(
    context: NodeContext, x: Expr, ratio: Any = None, training: Expr | None = None, *, seed: int = 0
) -> list[Expr]:
    if training and training.known("the training mode").any():
        refuse("training mode is not supported")
    return [x, context.constant(np.broadcast_to(True, x.shape))]


def _reshaped(context: NodeContext, x: Expr, shape: Sequence[int]) -> Expr:
    return context.views.moved(x, lambda data: data.reshape(*shape))


@lowers("Reshape", traits=Trait.ORDER_PRESERVING)
def _reshape(context: NodeContext, x: Expr, shape: Expr, *, allowzero: int = 0) -> Expr:
    extents = integers(shape, "the shape")
    extents = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(extents)]
    return _reshaped(context, x, extents)


@lowers("Flatten", traits=Trait.ORDER_PRESERVING)
def _flatten(context: NodeContext, x: Expr, *, axis: int = 1) -> Expr:
    return _reshaped(context, x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@lowers("Squeeze", traits=Trait.ORDER_PRESERVING)
def _squeeze(context: NodeContext, x: Expr, axes: IntList = None) -> Expr:
    chosen = set(map(x.axis, integers(axes, "the axes"))) or {
        i for i, size in enumerate(x.shape) if size == 1
    }
    return _reshaped(context, x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@lowers("Unsqueeze", traits=Trait.ORDER_PRESERVING)
def _unsqueeze(context: NodeContext, x: Expr, axes: IntList) -> Expr:
    shape = np.expand_dims(np.broadcast_to(0, x.shape), tuple(integers(axes, "the axes"))).shape
    return _reshaped(context, x, shape)


@lowers("Transpose", traits=Trait.ORDER_PRESERVING)
def _transpose(context: NodeContext, x: Expr, *, perm: Sequence[int] = ()) -> Expr:
    order = tuple(perm or reversed(range(x.rank)))
    result = context.views.moved(x, lambda data: data.transpose(*order))
    if stored := context.views.weights.get(x.tensor):
        scales, zero_points = (
            values.transpose(order) if values.ndim else values
            for values in (stored.scales, stored.zero_points)
        )
        context.views.weights[result.tensor] = QuantizedWeights(
            stored.codes.transpose(*order), scales, zero_points
        )
    return result


@lowers("Expand", traits=Trait.ORDER_PRESERVING)
def _expand(context: NodeContext, x: Expr, shape: Expr) -> Expr:
    extents = np.broadcast_shapes(x.shape, tuple(integers(shape, "the shape")))
    return context.views.moved(x, lambda data: movement.broadcast_to(data, extents))


@lowers("Tile", traits=Trait.ORDER_PRESERVING)
def _tile(context: NodeContext, x: Expr, repeats: Expr) -> Expr:
    return context.views.moved(x, lambda data: movement.tile(data, integers(repeats, "the repeats")))


@lowers("DepthToSpace", traits=Trait.ORDER_PRESERVING)
def _depth_to_space(context: NodeContext, x: Expr, *, blocksize: int, mode: str = "DCR") -> Expr:
    batch, _, height, width = x.shape
    block = (blocksize, blocksize)
    depths, order = choice(
        {"DCR": ((*block, -1), (0, 4, 1, 5, 2, 3)), "CRD": ((-1, *block), (0, 4, 2, 5, 3, 1))}, mode, "mode"
    )

    def spread(data: Expr) -> Expr:
        blocks = data.reshape(batch, *depths, height, width).transpose(*order)
        return blocks.reshape(batch, height * blocksize, width * blocksize, -1).move_axis(-1, 1)

    return context.views.moved(x, spread)


@lowers("SpaceToDepth", traits=Trait.ORDER_PRESERVING)
def _space_to_depth(context: NodeContext, x: Expr, *, blocksize: int) -> Expr:
    return context.views.moved(
        x, lambda data: movement.space_to_depth(data.move_axis(1, -1), blocksize).move_axis(-1, 1)
    )


@lowers("Split", traits=Trait.ORDER_PRESERVING)
def _split(
    context: NodeContext, x: Expr, split: IntList = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Expr]:
    extent = x.shape[x.axis(axis)]
    size = ceil_div(extent, context.results)
    sizes = integers(split, "the sizes") or [
        min(size, extent - index * size) for index in range(context.results)
    ]
    return context.views.moved_parts(x, lambda data: data.split(axis, sizes))


@lowers("Concat", traits=Trait.ORDER_PRESERVING)
def _concat(context: NodeContext, first: Expr, *others: Expr, axis: int) -> Expr:
    parts = [first, *others]
    if result := folded.concat(context, parts, axis):
        return result
    signed = concatenate([context.views.signed(part) for part in parts], axis)
    return context.views.in_file_type(signed, first.dtype)


@lowers("Pad", traits=Trait.ORDER_PRESERVING)
def _pad(
    context: NodeContext,
    x: Expr,
    pads: IntList,
    value: Expr | float | None = None,
    axes: IntList = None,
    *,
    mode: str = "constant",
) -> Expr:
    edges, given = [0] * (2 * x.rank), interleaved(integers(pads, "the padding"))
    chosen = [x.axis(axis) for axis in integers(axes, "the axes") or range(x.rank)]
    require(len(given) == 2 * len(chosen), f"needs {2 * len(chosen)} values of padding, not {len(given)}")
    for position, axis in enumerate(chosen):
        edges[2 * axis : 2 * axis + 2] = given[2 * position : 2 * position + 2]
    fill = (value.known("the value").sum().item() if isinstance(value, Expr) else value) or 0
    if context.target and context.views.codes_of(x):
        padded = _padded(context.quantize(x, context.target), edges, mode, int(context.target.encode(fill)))
        return context.views.dequantized(padded, x.dtype)
    if fill and context.views.codes_of(x):
        return _padded(x, edges, mode, fill)
    held_fill = codes.zero_point if (codes := context.views.codes_of(x)) else fill - unsigned_offset(x.dtype)
    return context.views.moved(x, lambda data: _padded(data, edges, mode, held_fill))


def _padded(x: Expr, edges: Sequence[int], mode: str, fill: float) -> Expr:
    """Negative padding crops."""
    start, end = ([max(-edge, 0) for edge in edges[side::2]] for side in range(2))
    x = x.crop(start, np.subtract(x.shape, start) - end)
    added = [max(edge, 0) for edge in edges]
    if mode == "constant":
        return x.pad_all(added, fill)
    numpy_mode: Any = choice({name: name for name in ("reflect", "edge", "wrap")}, mode, "mode")
    limits.check_shape("Pad", np.add(x.shape, added[::2]) + added[1::2])
    for axis, extent in enumerate(x.shape):
        before, after = added[2 * axis : 2 * axis + 2]
        sources = np.pad(np.arange(extent), (before, after), numpy_mode)
        if mode == "reflect" and max(before, after) < extent:
            own = [edge * (index // 2 == axis) for index, edge in enumerate(added)]
            x = movement.mirror_pad(x, own, repeat_edge=False)
        else:
            x = movement.gather(x, x.constant(sources, DType.INT32), axis)
    return x
