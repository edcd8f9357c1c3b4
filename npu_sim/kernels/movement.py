"""Data movement as copy calls. The plain operator is run once on indices, which gives the copy plan."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from npu_sim.ir import Context, DType, Primitive, Shape, TensorType, ops
from npu_sim.kernels.builder import RoutineBuilder, Value, as_held, require_supported
from npu_sim.kernels.calls import (
    GATHER_BYTES,
    TRANSPOSE_EDGE,
    Address,
    ConvertCall,
    CopyCall,
    GatherCall,
    TransposeCall,
)
from npu_sim.kernels.rearrangement import Rearrange

OPERATORS = (
    *(ops.Concat, ops.Identity, ops.Pad, ops.Reshape, ops.Reverse, ops.Slice, ops.Tile, ops.Transpose),
    Rearrange,
)
FILL = -1
"""The index of an element that comes from no input, such as padding."""
_MOST_NUMBERED_ELEMENTS = 1 << 24


def checked_shape(shape: Shape) -> Shape:
    """The shape, provided that an array of its indices is small enough to build."""
    require_supported(0 < math.prod(shape) <= _MOST_NUMBERED_ELEMENTS)
    return shape


def numbered(shape: Shape, first: int = 0) -> np.ndarray:
    return np.arange(first, first + math.prod(checked_shape(shape)), dtype=np.int32).reshape(shape)


def move(
    builder: RoutineBuilder, operator: Primitive, operands: Sequence[Value], result: TensorType
) -> Value:
    if isinstance(operator, ops.Reshape | ops.Identity):
        return in_buffer(builder, operands[0]).reshaped(result.shape)
    if isinstance(operator, ops.Transpose):
        return transpose(builder, operands[0], operator.perms)
    firsts = np.cumsum([0, *(operand.type.size for operand in operands)]).tolist()
    numbers = [numbered(operand.shape, first) for operand, first in zip(operands, firsts, strict=False)]
    fill = operator.value if isinstance(operator, ops.Pad) else 0
    on_numbers = dataclasses.replace(operator, value=FILL) if isinstance(operator, ops.Pad) else operator
    moved = on_numbers.compute(Context(), numbers, TensorType(checked_shape(result.shape), DType.INT32))
    if len(operands) == 1:
        return rearrange(builder, operands[0], np.asarray(moved), fill=fill)
    output = builder.new_value(result.shape, result.dtype)
    for operand, first, end in zip(operands, firsts, firsts[1:], strict=False):
        (places,) = np.nonzero(((moved >= first) & (moved < end)).ravel())
        _copy_from(builder, operand, output, moved.ravel()[places] - first, places, output.itemsize)
    return output


def transpose(builder: RoutineBuilder, value: Value, order: Sequence[int]) -> Value:
    """In squares if the last axis moves, since each run would then be one element."""
    numbers, edge = numbered(value.shape).transpose(order), TRANSPOSE_EDGE
    axes: list[tuple[int, int]] = []  # The extent and the source's stride, with neighbours merged.
    for extent, stride in zip(numbers.shape, np.floor_divide(numbers.strides, 4).tolist(), strict=True):
        if extent > 1:
            outer = axes.pop()[0] if axes and axes[-1][1] == extent * stride else 1
            axes.append((outer * extent, stride))
    extents, strides = [extent for extent, _ in axes], [stride for _, stride in axes]
    inner = strides.index(1) if axes else -1
    if inner == len(axes) - 1 or min(extents[inner], extents[-1]) < edge or value.itemsize > 4:
        return rearrange(builder, value, numbers)
    starts = [np.arange(extent) for extent in extents]
    for axis in (inner, -1):  # The last square overlaps the one before it.
        starts[axis] = np.minimum(starts[axis][::edge], extents[axis] - edge)
    pitches = np.array([strides, [math.prod(extents[at + 1 :]) for at in range(len(axes))]]) * value.itemsize
    corners = np.stack(np.meshgrid(*starts, indexing="ij"), axis=-1).reshape(-1, len(axes)) @ pitches.T
    source, output = in_buffer(builder, value), builder.new_value(numbers.shape, value.dtype)
    sizes = value.type.size * value.itemsize, value.itemsize
    table = np.ascontiguousarray(corners, np.int32)
    builder.calls.append(
        TransposeCall(source.held, output.held, *sizes, table, len(table), pitches[0, -1], pitches[1, inner])
    )
    return output


def gather(
    builder: RoutineBuilder, operator: ops.Gather, operands: Sequence[Value], result: TensorType
) -> Value:
    values, indices = operands[0], in_buffer(builder, operands[1])
    output, (batches, rows, channels) = builder.new_value(result.shape, result.dtype), values.shape
    require_supported(rows and indices.dtype is DType.INT32)
    source, stride = values.held, values.type.size * values.itemsize
    if values.is_constant:
        source, stride = (
            np.append(as_held(values.constant, values.dtype), np.zeros(GATHER_BYTES, np.uint8)),
            0,
        )
    table = source, stride, batches, rows, channels * values.itemsize
    builder.calls.append(GatherCall(*table, indices.held, indices.shape[1], output.held))
    return output


def convert(builder: RoutineBuilder, value: Value, dtype: DType) -> Value:
    """One of the changes of width that `ConvertCall` lists. A buffer of INT64 holds float64."""
    output = builder.new_value(value.shape, dtype)
    builder.calls.append(
        ConvertCall(value.held, value.itemsize, output.held, output.itemsize, value.type.size)
    )
    return output


def broadcast(builder: RoutineBuilder, value: Value, shape: Shape) -> Value:
    """The value in a buffer, at full size."""
    if value.shape == shape and not value.is_constant:
        return value
    return rearrange(builder, value, np.broadcast_to(numbered(value.shape), checked_shape(shape)))


def in_buffer(builder: RoutineBuilder, value: Value) -> Value:
    return broadcast(builder, value, value.shape)


def rearrange(
    builder: RoutineBuilder, value: Value, numbers: np.ndarray, unit: Shape = (), fill: float = 0
) -> Value:
    """The items of `value` that `numbers` names, each of shape `unit`, with `fill` where it names none."""
    shape, flat = (*numbers.shape, *unit), numbers.ravel()
    unit_bytes = math.prod(unit) * value.itemsize
    if not value.is_constant and math.prod(shape) == value.type.size and (flat == np.arange(flat.size)).all():
        return value.reshaped(shape)
    output = builder.new_value(shape, value.dtype)
    (gaps,), (places,) = np.nonzero(flat == FILL), np.nonzero(flat != FILL)
    for length, runs in _runs(gaps, gaps, unit_bytes).items():
        runs[:, 0] = 0
        filler = as_held(np.full(length // value.itemsize, fill, value.dtype.numpy), value.dtype)
        _add_copy(builder, filler, 0, output, runs, length)
    _copy_from(builder, value, output, flat[places], places, unit_bytes)
    return output


def _copy_from(
    builder: RoutineBuilder,
    value: Value,
    output: Value,
    sources: np.ndarray,
    places: np.ndarray,
    unit_bytes: int,
) -> None:
    source = as_held(value.constant, value.dtype) if value.is_constant else value.held
    stride = 0 if value.is_constant else value.type.size * value.itemsize
    for length, runs in _runs(sources, places, unit_bytes).items():
        _add_copy(builder, source, stride, output, runs, length)


def _add_copy(
    builder: RoutineBuilder, source: Address, stride: int, output: Value, runs: np.ndarray, length: int
) -> None:
    output_stride = output.type.size * output.itemsize
    builder.calls.append(CopyCall(source, stride, output.held, output_stride, runs, len(runs), length))


def _runs(sources: np.ndarray, places: np.ndarray, unit_bytes: int) -> dict[int, np.ndarray]:
    """Coalesce items that are adjacent in both source and output. Returns the runs' offsets by length."""
    if not places.size:
        return {}
    (starts,) = np.nonzero(np.append(True, (np.diff(sources) != 1) | (np.diff(places) != 1)))
    lengths = np.diff(starts, append=places.size) * unit_bytes
    offsets = (np.stack([sources[starts], places[starts]], axis=1) * unit_bytes).astype(np.int32)
    return {length: offsets[lengths == length] for length in set(lengths.tolist())}
