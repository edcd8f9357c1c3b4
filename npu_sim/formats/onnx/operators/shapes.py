"""Constants, shapes, and operators that only rearrange elements. Those work on codes where there are any."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit import movement
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.weighted import zero_point
from npu_sim.formats.onnx.codes import Weights, offset_of
from npu_sim.formats.onnx.operators.pooling import interleaved
from npu_sim.formats.onnx.operators.quantization import encoded
from npu_sim.formats.onnx.site import ORDER_PRESERVING, Site, integers, known, lowers
from npu_sim.formats.refusals import choice, refuse
from npu_sim.ir import DType, require
from npu_sim.ir.sizes import ceil_div

_List = Expr | Sequence[int] | None
"""An input in newer opsets, and an attribute in older ones."""


@lowers("Constant")
def _constant(at: Site, **attributes: Any) -> Expr:
    ((form, value),) = attributes.items()
    if "string" in form:
        refuse("strings are not supported")
    return at.constant(np.array(value, np.int64) if "int" in form else value)


@lowers("ConstantOfShape")
def _constant_of_shape(at: Site, shape: Expr, *, value: Any = 0.0) -> Expr:
    extents = integers(shape, "the shape")
    limits.check_shape("ConstantOfShape", extents)
    return at.constant(np.full(extents, np.reshape(value, ())))


@lowers("Range")
def _range(at: Site, start: Expr, limit: Expr, delta: Expr) -> Expr:
    first, end, step = (known(value, "a range").item() for value in (start, limit, delta))
    count = max(math.ceil((end - first) / step), 0)
    limits.check_shape("Range", [count])
    return start.constant(first + step * np.arange(count))


@lowers("Shape")
def _shape(at: Site, x: Expr, *, start: int = 0, end: int | None = None) -> Expr:
    return at.constant(np.array(x.shape[start:end], np.int64))


@lowers("Size")
def _size(at: Site, x: Expr) -> Expr:
    return at.constant(np.int64(x.size))


@lowers("Identity", group=ORDER_PRESERVING)
def _identity(at: Site, x: Expr) -> Expr:
    return x


@lowers("Dropout", group=ORDER_PRESERVING)
def _dropout(
    at: Site, x: Expr, ratio: Any = None, training: Expr | None = None, *, seed: int = 0
) -> list[Expr]:
    if training and known(training, "the training mode").any():
        refuse("training mode is not supported")
    return [x, at.constant(np.broadcast_to(True, x.shape))]


def _reshaped(at: Site, x: Expr, shape: Sequence[int]) -> list[Expr]:
    return at.book.moved(x, lambda data: [data.reshape(*shape)])


@lowers("Reshape", group=ORDER_PRESERVING)
def _reshape(at: Site, x: Expr, shape: Expr, *, allowzero: int = 0) -> list[Expr]:
    extents = integers(shape, "the shape")
    return _reshaped(
        at, x, [size if size or allowzero else x.shape[axis] for axis, size in enumerate(extents)]
    )


@lowers("Flatten", group=ORDER_PRESERVING)
def _flatten(at: Site, x: Expr, *, axis: int = 1) -> list[Expr]:
    return _reshaped(at, x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@lowers("Squeeze", group=ORDER_PRESERVING)
def _squeeze(at: Site, x: Expr, axes: _List = None) -> list[Expr]:
    chosen = set(map(x.axis, integers(axes, "the axes"))) or {
        i for i, size in enumerate(x.shape) if size == 1
    }
    return _reshaped(at, x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@lowers("Unsqueeze", group=ORDER_PRESERVING)
def _unsqueeze(at: Site, x: Expr, axes: _List) -> list[Expr]:
    return _reshaped(
        at, x, np.expand_dims(np.broadcast_to(0, x.shape), tuple(integers(axes, "the axes"))).shape
    )


@lowers("Transpose", group=ORDER_PRESERVING)
def _transpose(at: Site, x: Expr, *, perm: Sequence[int] = ()) -> list[Expr]:
    order = tuple(perm or reversed(range(x.rank)))
    results = at.book.moved(x, lambda data: [data.transpose(*order)])
    if stored := at.book.weights.get(x.tensor):
        scales, zero_points = (
            values.transpose(order) if values.ndim else values
            for values in (stored.scales, stored.zero_points)
        )
        at.book.weights[results[0].tensor] = Weights(stored.codes.transpose(*order), scales, zero_points)
    return results


@lowers("Expand", group=ORDER_PRESERVING)
def _expand(at: Site, x: Expr, shape: Expr) -> list[Expr]:
    extents = np.broadcast_shapes(x.shape, tuple(integers(shape, "the shape")))
    return at.book.moved(x, lambda data: [data.then(movement.broadcast_to, extents)])


@lowers("Tile", group=ORDER_PRESERVING)
def _tile(at: Site, x: Expr, repeats: Expr) -> list[Expr]:
    return at.book.moved(x, lambda data: [data.then(movement.tile, integers(repeats, "the repeats"))])


@lowers("DepthToSpace", group=ORDER_PRESERVING)
def _depth_to_space(at: Site, x: Expr, *, blocksize: int, mode: str = "DCR") -> list[Expr]:
    batch, _, height, width = x.shape
    block = (blocksize, blocksize)
    depths, order = choice(
        {"DCR": ((*block, -1), (0, 4, 1, 5, 2, 3)), "CRD": ((-1, *block), (0, 4, 2, 5, 3, 1))}, mode, "mode"
    )

    def spread(data: Expr) -> list[Expr]:
        blocks = data.reshape(batch, *depths, height, width).transpose(*order)
        return [blocks.reshape(batch, height * blocksize, width * blocksize, -1).move_axis(-1, 1)]

    return at.book.moved(x, spread)


@lowers("SpaceToDepth", group=ORDER_PRESERVING)
def _space_to_depth(at: Site, x: Expr, *, blocksize: int) -> list[Expr]:
    return at.book.moved(
        x, lambda data: [data.move_axis(1, -1).then(movement.space_to_depth, blocksize).move_axis(-1, 1)]
    )


@lowers("Split", group=ORDER_PRESERVING)
def _split(at: Site, x: Expr, split: _List = None, *, axis: int = 0, num_outputs: int = 0) -> list[Expr]:
    extent = x.shape[x.axis(axis)]
    size = ceil_div(extent, at.results)
    sizes = integers(split, "the sizes") or [min(size, extent - index * size) for index in range(at.results)]
    return at.book.moved(x, lambda data: data.split(axis, sizes))


@lowers("Concat", group=ORDER_PRESERVING)
def _concat(at: Site, first: Expr, *others: Expr, axis: int) -> Expr:
    parts = [first, *others]
    found = [codes for part in parts if (codes := at.book.codes_of(part))]
    if at.target and found:
        return at.book.dequantized(
            concatenate([encoded(at, part, at.target) for part in parts], axis), first.dtype
        )
    if len(found) == len(parts) and len({(codes.dtype, codes.tensor.quantization) for codes in found}) == 1:
        return at.book.dequantized(concatenate(found, axis), first.dtype)
    return at.book.in_file_type(concatenate([at.book.signed(part) for part in parts], axis), first.dtype)


@lowers("Pad", group=ORDER_PRESERVING)
def _pad(
    at: Site,
    x: Expr,
    pads: _List,
    value: Expr | float | None = None,
    axes: _List = None,
    *,
    mode: str = "constant",
) -> Expr:
    edges, given = [0] * (2 * x.rank), interleaved(integers(pads, "the padding"))
    chosen = [x.axis(axis) for axis in integers(axes, "the axes") or range(x.rank)]
    require(len(given) == 2 * len(chosen), f"needs {2 * len(chosen)} values of padding, not {len(given)}")
    for position, axis in enumerate(chosen):
        edges[2 * axis : 2 * axis + 2] = given[2 * position : 2 * position + 2]
    fill = (known(value, "the value").sum().item() if isinstance(value, Expr) else value) or 0
    if at.target and at.book.codes_of(x):
        padded = _padded(encoded(at, x, at.target), edges, mode, int(at.target.encode(fill)))
        return at.book.dequantized(padded, x.dtype)
    if fill and at.book.codes_of(x):
        return _padded(x, edges, mode, fill)
    held_fill = zero_point(codes.tensor) if (codes := at.book.codes_of(x)) else fill - offset_of(x.dtype)
    return at.book.moved(x, lambda data: [_padded(data, edges, mode, held_fill)])[0]


def _padded(x: Expr, edges: Sequence[int], mode: str, fill: float) -> Expr:
    """Negative padding crops."""
    start, end = ([max(-edge, 0) for edge in edges[side::2]] for side in range(2))
    x = x.then(movement.crop, start, np.subtract(x.shape, start) - end)
    added = [max(edge, 0) for edge in edges]
    if mode == "constant":
        return x.then(movement.pad, added, fill)
    numpy_mode: Any = choice({name: name for name in ("reflect", "edge", "wrap")}, mode, "mode")
    limits.check_shape("Pad", np.add(x.shape, added[::2]) + added[1::2])
    for axis, extent in enumerate(x.shape):
        before, after = added[2 * axis : 2 * axis + 2]
        sources = np.pad(np.arange(extent), (before, after), numpy_mode)
        if mode == "reflect" and max(before, after) < extent:
            own = [edge * (index // 2 == axis) for index, edge in enumerate(added)]
            x = x.then(movement.mirror_pad, own, repeat_edge=False)
        else:
            x = x.then(movement.gather, x.constant(sources, DType.INT32), axis)
    return x
