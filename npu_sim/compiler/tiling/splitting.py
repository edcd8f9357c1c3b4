"""How a box of an operator's result depends on boxes of its inputs. Halos come from here."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import singledispatch

from npu_sim.compiler.buffers import Box, extents
from npu_sim.ir import Primitive, Shape, ops
from npu_sim.ir.ops.conversion import is_per_channel
from npu_sim.ir.ops.windows import Window
from npu_sim.ir.sizes import ceil_div


@dataclass(frozen=True)
class Link:
    """One axis of an input, of which result position p on `axis` needs the positions from
    (p * step + first) // divisor to (p * step + last) // divisor. Without `axis`, all are needed.
    """

    extent: int
    axis: int | None = None
    step: int = 1
    first: int = 0
    last: int = 0
    divisor: int = 1
    repeats_edge: bool = False
    """Positions outside the input read its edge, not padding."""

    def span(self, box: Box) -> range:
        return range(self.extent) if self.axis is None else self.under(box[self.axis])

    def under(self, outputs: range) -> range:
        """The positions that these positions of the result need."""
        low, high = outputs[0] * self.step, outputs[-1] * self.step
        if high < low:
            low, high = high, low
        start = min(max((low + self.first) // self.divisor, 0), self.extent - self.repeats_edge)
        stop = min((high + self.last) // self.divisor + 1, self.extent)
        return range(start, max(stop, start + self.repeats_edge))

    def widest(self, tile: Shape) -> int:
        """The longest span that a tile of this shape needs, wherever it lies."""
        if self.axis is None:
            return self.extent
        distance = (tile[self.axis] - 1) * abs(self.step) + self.last - self.first
        return max(min(ceil_div(distance, self.divisor) + 1, self.extent), 0)


Links = tuple[Link, ...]


def _same(shape: Shape, *, but: int | None = None) -> Links:
    """Each axis follows the same axis of the result, unless it broadcasts."""
    return tuple(Link(n, None if n == 1 or axis == but else axis) for axis, n in enumerate(shape))


def _sliding(window: Window, data: Shape) -> Links:
    return tuple(
        Link(data[1 + axis], 1 + axis, window.stride[axis], first=-before, last=reach - 1 - before)
        for axis, (before, reach) in enumerate(zip(window.pad[::2], window.reach, strict=True))
    )


def _shifted(shape: Shape, offsets: Sequence[int]) -> Links:
    pairs = enumerate(zip(shape, offsets, strict=True))
    return tuple(Link(n, axis, first=-offset, last=-offset) for axis, (n, offset) in pairs)


@singledispatch
def links(operator: Primitive, inputs: Sequence[Shape]) -> list[Links] | None:
    """The links of each input; None for an operator that cannot be split."""
    return None


@links.register(ops.Elementwise)
@links.register(ops.Identity)
def _(operator: Primitive, inputs: Sequence[Shape]) -> list[Links]:
    return [_same(shape) for shape in inputs]


@links.register
def _(operator: ops.Weighted, inputs: Sequence[Shape]) -> list[Links]:
    data, weights, (biases,) = inputs
    channel = len(data) - 1
    if isinstance(operator, ops.Convolution):
        spatial = _sliding(operator.window(weights), data)
    else:
        assert isinstance(operator, ops.TransposeConv2d)
        spatial = tuple(
            Link(data[1 + axis], 1 + axis, first=stride - pad - weights[1 + axis], last=-pad, divisor=stride)
            for axis, (stride, pad) in enumerate(zip(operator.stride, operator.out_pad[::2], strict=True))
        )
    if isinstance(operator, ops.DepthwiseConv2d):
        depth = Link(data[-1], channel, divisor=weights[3])
        of_weights: Links = (Link(weights[0]), Link(weights[1]), depth, Link(weights[3]))
    else:
        depth = Link(data[-1])
        of_weights = (Link(weights[0], channel), *map(Link, weights[1:]))
    return [(Link(data[0], 0), *spatial, depth), of_weights, (Link(biases, channel if biases > 1 else None),)]


@links.register
def _(operator: ops.Pool, inputs: Sequence[Shape]) -> list[Links]:
    (data,) = inputs
    return [(Link(data[0], 0), *_sliding(operator.window, data), Link(data[3], 3))]


@links.register
def _(operator: ops.Resize, inputs: Sequence[Shape]) -> list[Links]:
    (data,) = inputs
    spatial = []
    for axis, offset in enumerate(operator.offset):
        numerator, denominator = operator.ratio(axis)
        extent, last = data[1 + axis], offset + numerator
        spatial.append(
            Link(extent, 1 + axis, denominator, offset, last, divisor=numerator, repeats_edge=True)
        )
    return [(Link(data[0], 0), *spatial, Link(data[3], 3))]


@links.register
def _(operator: ops.MatMul, inputs: Sequence[Shape]) -> list[Links]:
    return [_same(inputs[0], but=2), _same(inputs[1], but=1)]


@links.register
def _(operator: ops.Reduction, inputs: Sequence[Shape]) -> list[Links]:
    return [_same(inputs[0], but=operator.axis)]


@links.register
def _(operator: ops.ArgMax, inputs: Sequence[Shape]) -> list[Links]:
    removed = operator.axis
    return [tuple(Link(n, None if at == removed else at - (at > removed)) for at, n in enumerate(inputs[0]))]


@links.register
def _(operator: ops.Transpose, inputs: Sequence[Shape]) -> list[Links]:
    return [tuple(Link(n, operator.perms.index(axis)) for axis, n in enumerate(inputs[0]))]


@links.register
def _(operator: ops.Reverse, inputs: Sequence[Shape]) -> list[Links]:
    (data,) = inputs
    extent = data[operator.axis]
    flipped = Link(extent, operator.axis, step=-1, first=extent - 1, last=extent - 1)
    return [tuple(flipped if axis == operator.axis else link for axis, link in enumerate(_same(data)))]


@links.register
def _(operator: ops.Pad, inputs: Sequence[Shape]) -> list[Links]:
    return [_shifted(inputs[0], operator.padding[::2])]


@links.register
def _(operator: ops.Concat, inputs: Sequence[Shape]) -> list[Links]:
    found, position = [], 0
    for shape in inputs:
        found.append(_shifted(shape, [position * (axis == operator.axis) for axis in range(len(shape))]))
        position += shape[operator.axis]
    return found


@links.register(ops.Gather)
@links.register(ops.Scatter)
def _(operator: Primitive, inputs: Sequence[Shape]) -> list[Links]:
    values, (batches, rows), *updates = inputs
    of_indices = (Link(batches, 0), Link(rows, None if updates else 1))
    return [_same(values, but=1), of_indices, *(_same(shape, but=1) for shape in updates)]


def granules(operator: Primitive, inputs: Sequence[Shape], result: Shape) -> Shape:
    """For each axis of the result, what a tile's extent must be a multiple of."""
    if links(operator, inputs) is None:
        return result
    if isinstance(operator, ops.DepthwiseConv2d):
        return (1, 1, 1, inputs[1][3])
    if isinstance(operator, ops.Scatter):
        return (1, result[1], 1)
    return (1,) * len(result)


def summed_axes(operator: Primitive, rank: int) -> dict[int, int]:
    """For each input that has it, the axis along which the operator's sum can be made in parts."""
    if isinstance(operator, ops.Weighted) and not isinstance(operator, ops.DepthwiseConv2d):
        return {0: rank - 1, 1: rank - 1}
    if isinstance(operator, ops.MatMul):
        return {0: 2, 1: 1}
    return {0: operator.axis} if isinstance(operator, ops.ReduceSum) else {}


def narrowed(operator: Primitive, box: Box, source: Box, source_links: Links) -> Primitive:
    """The operator that gives `box` of the result from the box `source` of its first input."""
    if isinstance(operator, ops.Convolution | ops.Pool):
        return dataclasses.replace(operator, pad=_padding(box, source[1:-1], source_links[1:-1]))
    if isinstance(operator, ops.Pad):
        return dataclasses.replace(operator, padding=_padding(box, source, source_links))
    if isinstance(operator, ops.TransposeConv2d):
        return dataclasses.replace(operator, out_pad=_out_pad(operator, box, source, source_links))
    if isinstance(operator, ops.Resize):
        offset = tuple(
            link.first + box[axis].start * link.step - source[axis].start * link.divisor
            for axis, link in enumerate(source_links[1:3], start=1)
        )
        return dataclasses.replace(operator, offset=offset)
    return for_channels(operator, box)


def for_channels(operator: Primitive, box: Box) -> Primitive:
    if not is_per_channel(operator):
        return operator
    kept = slice(box[-1].start, box[-1].stop)
    return dataclasses.replace(operator, multiplier=operator.multiplier[kept], shift=operator.shift[kept])


def _padding(box: Box, source: Box, source_links: Links) -> tuple[int, ...]:
    """Whatever part of the needed span lies outside the input."""
    edges: list[int] = []
    for span, link in zip(source, source_links, strict=True):
        assert link.axis is not None
        start = box[link.axis][0] * link.step + link.first
        missing = box[link.axis][-1] * link.step + link.last + 1 - start - len(span)
        before = min(max(span.start - start, 0), missing)
        edges += [before, missing - before]
    return tuple(edges)


def _out_pad(operator: ops.TransposeConv2d, box: Box, source: Box, source_links: Links) -> tuple[int, ...]:
    edges: list[int] = []
    for axis, stride in enumerate(operator.stride, start=1):
        link = source_links[axis]
        kernel = stride + link.last - link.first
        before = source[axis].start * stride - link.last - box[axis].start
        edges += [before, extents(box)[axis] - (len(source[axis]) - 1) * stride - kernel - before]
    return tuple(edges)
