"""Operators that move elements, or that make constants from shapes."""

import functools
import math
from typing import Any

import numpy as np

from npu_sim import limits
from npu_sim.fixedpoint.rounding import round_half_away
from npu_sim.formats.kit import movement, quantized
from npu_sim.formats.kit.emit import axis_of, reshape
from npu_sim.formats.kit.rescaling import scale_of
from npu_sim.formats.kit.weighted import zero_point
from npu_sim.formats.tflite.call import Call, Lowering, is_quantized
from npu_sim.formats.tflite.container import enum_name
from npu_sim.formats.tflite.operators.conversions import real_values
from npu_sim.formats.tflite.scope import offset_of
from npu_sim.ir import DType, RuleError, Tensor, TensorType, require
from npu_sim.ir.ops import rules

_SLICE_MASKS = ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")


def _reshape(call: Call) -> Tensor:
    data, declared = call.input(), call.target.shape
    if not call.scope.resized and math.prod(declared) == data.type.size:
        return reshape(call.builder, data, declared)
    return reshape(
        call.builder, data, call.integers(1) if call.has(1) else call.option("newShape", None) or ()
    )


def _squeeze(call: Call) -> Tensor:
    data = call.input()
    axes = {axis_of(data, axis) for axis in call.option("squeezeDims", None) or ()}
    kept = [size for axis, size in enumerate(data.shape) if (axis not in axes if axes else size != 1)]
    return reshape(call.builder, data, kept)


def _with_axis(call: Call, data: Tensor, axis: int) -> Tensor:
    axis = axis_of(data, axis, added=1)
    return reshape(call.builder, data, (*data.shape[:axis], 1, *data.shape[axis:]))


def _concatenation(call: Call) -> Tensor:
    parts = [_in_output_codes(call, part) for part in call.inputs()]
    return call.activated(movement.concat(call.builder, parts, call.option("axis")))


def _pack(call: Call) -> Tensor:
    parts = [_with_axis(call, part, call.option("axis")) for part in call.inputs()]
    return movement.concat(call.builder, parts, call.option("axis"))


def _in_output_codes(call: Call, part: Tensor) -> Tensor:
    """Only the uint8 kernel lets its inputs have scales of their own."""
    offset, output = offset_of(call.target), call.output
    if not (offset and is_quantized(part)) or output.quantization in (None, part.quantization):
        return part
    gain = np.float32(scale_of(part)) * (np.float32(1) / np.float32(output.scale))
    steps = np.arange(256, dtype=np.float32) * gain - np.float32(zero_point(part) + offset) * gain
    return quantized.lookup(call.builder, part, round_half_away(steps) + output.zero_point, output)


def _unpack(call: Call) -> list[Tensor]:
    data = call.input()
    axis, count = axis_of(data, call.option("axis")), len(call.operator.outputs)
    shape = data.shape[:axis] + data.shape[axis + 1 :]
    return [
        reshape(call.builder, part, shape) for part in movement.split(call.builder, data, axis, [1] * count)
    ]


def _split(call: Call) -> list[Tensor]:
    data, count = call.input(1), max(len(call.operator.outputs), 1)
    axis = axis_of(data, call.integers(0, 1)[0])
    return movement.split(call.builder, data, axis, [data.shape[axis] // count] * count)


def _split_v(call: Call) -> list[Tensor]:
    data, sizes = call.input(), call.integers(1)
    axis = axis_of(data, call.integers(2, 1)[0])
    rest = data.shape[axis] - sum(sizes) - 1
    return movement.split(call.builder, data, axis, [rest if size == -1 else size for size in sizes])


def _slice(call: Call) -> Tensor:
    data = call.input()
    start, size = call.integers(1, data.type.rank), call.integers(2, data.type.rank)
    sizes = [
        whole - at if part == -1 else part for whole, at, part in zip(data.shape, start, size, strict=True)
    ]
    return movement.crop(call.builder, data, start, sizes)


def _strided_slice(call: Call) -> Tensor:
    data, index = call.input(), _index(call)
    try:
        shape = np.broadcast_to(False, data.shape)[tuple(index)].shape
    except (IndexError, ValueError) as cause:
        raise RuleError(f"cannot slice {list(data.shape)}: {cause}") from None
    taken = [item for item in index if item is not None]
    at = taken.index(...) if ... in taken else len(taken)
    taken[at : at + 1] = [slice(None)] * (data.type.rank - len(taken) + (... in taken))
    slices = [item if isinstance(item, slice) else slice(item, item + 1 or None) for item in taken]
    return reshape(call.builder, movement.strided_slice(call.builder, data, slices), shape)


def _index(call: Call) -> list[Any]:
    """STRIDED_SLICE's inputs and masks as a NumPy index."""
    begins = call.integers(1)
    ends, strides = call.integers(2, len(begins)), call.integers(3, len(begins))
    index: list[Any] = []
    for at, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        masks = {name for name in _SLICE_MASKS if call.option(f"{name}Mask") >> at & 1}
        stop = None if "end" in masks else begin + end if call.option("offset") else end
        if masks & {"ellipsis", "newAxis"}:
            index.append(... if "ellipsis" in masks else None)
        elif "shrinkAxis" in masks:
            index.append(0 if "begin" in masks else begin)
        else:
            index.append(slice(None if "begin" in masks else begin, stop, stride))
    return index


def _pad(call: Call) -> Tensor:
    data = call.input()
    require(not call.has(2) or call.constant(2).size == 1, "the padding value must be one number")
    value = call.constant(2).item() if call.has(2) else call.output.zero_point
    return movement.pad(call.builder, data, call.integers(1, 2 * data.type.rank), value)


def _mirror_pad(call: Call) -> Tensor:
    repeat_edge = enum_name("MirrorPadMode", call.option("mode")) == "SYMMETRIC"
    return movement.mirror_pad(call.builder, call.input(), call.integers(1), repeat_edge=repeat_edge)


def _gather(call: Call) -> Tensor:
    indices, shared = call.input(1), call.option("batchDims")
    shared += indices.type.rank if shared < 0 else 0
    return movement.gather(call.builder, call.input(), indices, call.option("axis"), max(shared, 0))


def _space_to_batch(call: Call) -> Tensor:
    data, blocks = call.input(), _blocks(call)
    edges = call.integers(2, 2 * len(blocks))
    padded = movement.pad(call.builder, data, (0, 0, *edges, 0, 0), call.output.zero_point)
    batch, *extents, depth = padded.shape
    counts = [extent // block for extent, block in zip(extents, blocks, strict=True)]
    parts = reshape(call.builder, padded, (batch, *np.ravel([counts, blocks], "F"), depth))
    last = 2 * len(blocks) + 1
    moved = movement.transpose(call.builder, parts, (*range(2, last, 2), 0, *range(1, last, 2), last))
    return reshape(call.builder, moved, (-1, *counts, depth))


def _batch_to_space(call: Call) -> Tensor:
    data, blocks = call.input(), _blocks(call)
    _, *counts, depth = data.shape
    axes, edges = len(blocks), call.integers(2, 2 * len(blocks))
    parts = reshape(call.builder, data, (*blocks, -1, *counts, depth))
    order = (axes, *np.ravel([range(axes + 1, 2 * axes + 1), range(axes)], "F"), -1)
    extents = np.multiply(counts, blocks)
    whole = reshape(call.builder, movement.transpose(call.builder, parts, order), (-1, *extents, depth))
    sizes = (whole.shape[0], *(extents - edges[::2] - edges[1::2]), depth)
    return movement.crop(call.builder, whole, (0, *edges[::2], 0), sizes)


def _blocks(call: Call) -> list[int]:
    blocks = call.integers(1, call.input().type.rank - 2)
    require(min(blocks, default=0) > 0, f"the block shape must be positive, not {blocks}")
    return blocks


def _range(call: Call) -> Tensor:
    start, limit, delta = (call.constant(position) for position in range(3))
    require(start.size == limit.size == delta.size == 1, "the start, limit and delta must be single numbers")
    count = (limit.item() - start.item()) / delta.item() if delta.item() else math.nan
    require(0 <= count <= limits.TENSOR_ELEMENTS, f"cannot count from {start} to {limit} by {delta}")
    return call.builder.constant(start.item() + delta.item() * np.arange(math.ceil(count)), call.output.dtype)


def _broadcast_args(call: Call) -> Tensor:
    shapes = call.integers(0), call.integers(1)
    rank = max(map(len, shapes))
    types = [TensorType((1,) * (rank - len(shape)) + tuple(shape), DType.BOOL) for shape in shapes]
    return call.builder.constant(rules.broadcast_shape(types), call.output.dtype)


LOWERINGS: dict[str, Lowering] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda call: _with_axis(call, call.input(), call.integers(1, 1)[0]),
    "TRANSPOSE": lambda call: movement.transpose(call.builder, call.input(), call.integers(1)),
    "REVERSE_V2": lambda call: functools.reduce(
        functools.partial(movement.reverse, call.builder), call.integers(1), call.input()
    ),
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "TILE": lambda call: movement.tile(call.builder, call.input(), call.integers(1)),
    "BROADCAST_TO": lambda call: movement.broadcast_to(call.builder, call.input(), call.integers(1)),
    "FILL": lambda call: movement.broadcast_to(call.builder, call.input(1), call.integers(0)),
    "GATHER": _gather,
    "GATHER_ND": lambda call: movement.gather_nd(call.builder, call.input(), call.input(1)),
    "EMBEDDING_LOOKUP": lambda call: movement.gather(
        call.builder, real_values(call, 1) if call.target.dtype.is_float else call.input(1), call.input(), 0
    ),
    "DEPTH_TO_SPACE": lambda call: movement.depth_to_space(
        call.builder, call.input(), call.option("blockSize")
    ),
    "SPACE_TO_DEPTH": lambda call: movement.space_to_depth(
        call.builder, call.input(), call.option("blockSize")
    ),
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "SHAPE": lambda call: call.builder.constant(call.input().shape, call.output.dtype),
    "RANK": lambda call: call.builder.constant(call.input().type.rank, call.output.dtype),
    "ZEROS_LIKE": lambda call: call.builder.constant(np.zeros(call.input().shape), call.target.dtype),
    "RANGE": _range,
    "BROADCAST_ARGS": _broadcast_args,
}
