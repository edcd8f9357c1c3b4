"""Pooling and reductions, as calls of the reduce kernel, or of the rows kernel along the last axis."""

from collections.abc import Callable

import numpy as np

from npu_sim.fixedpoint.accumulator import bits_needed
from npu_sim.ir import DType, TensorType, ops
from npu_sim.ir.fused import Step
from npu_sim.kernels import pointwise
from npu_sim.kernels.builder import RoutineBuilder, Value, bias_of, require_supported
from npu_sim.kernels.calls import Narrowing, Opcode, ReduceCall, RowReduction, RowsCall
from npu_sim.kernels.movement import in_buffer, numbered, rearrange, transpose
from npu_sim.kernels.scaling import IntegerScale
from npu_sim.kernels.windows import padded_positions, require_bounded_padding, window_offsets

_ROW_REDUCTIONS: dict[type, RowReduction] = {
    ops.ArgMax: RowReduction.ARGMAX,
    ops.ReduceAll: RowReduction.MINIMUM,
    ops.ReduceAny: RowReduction.MAXIMUM,
    ops.ReduceMax: RowReduction.MAXIMUM,
    ops.ReduceMin: RowReduction.MINIMUM,
    ops.ReduceSum: RowReduction.SUM,
}


def _reduce_axis(
    builder: RoutineBuilder, step: Step[ops.Reduction | ops.ArgMax], data: Value, result: TensorType
) -> Value:
    operator, axis = step.operator, step.operator.axis
    require_supported(not data.dtype.is_float and data.itemsize <= 4 and data.type.size)
    reduction, extent = _ROW_REDUCTIONS[type(operator)], data.shape[axis]
    sums, channels = reduction is RowReduction.SUM, int(np.prod(data.shape[axis + 1 :]))
    require_supported(not (sums and bias_of(data.dtype)))
    if channels > 1 and isinstance(operator, ops.ReduceSum | ops.ReduceMax):
        rows = numbered((result.size // channels,)) * extent
        reduced = _reduce(
            builder, in_buffer(builder, data), rows, numbered((extent,)), channels, result, sums
        )
    else:
        lines = transpose(builder, data.reshaped((result.size // channels, extent, channels)), (0, 2, 1))
        reduced = builder.new_value(result.shape, DType.INT64 if sums else result.dtype)
        builder.calls.append(
            RowsCall(reduction, lines.held, data.itemsize, result.size, extent, reduced.held)
        )
    return pointwise.accumulated(builder, reduced, result.dtype, step.layer) if sums else reduced


def _max_pool(builder: RoutineBuilder, step: Step[ops.Pool], data: Value, result: TensorType) -> Value:
    require_supported(data.dtype.is_integer)
    return _pool(builder, step.operator, data, result, data.dtype.range[0], sums=False)


def _average_pool(
    builder: RoutineBuilder, step: Step[ops.AvgPool2d], data: Value, result: TensorType
) -> Value:
    operator = step.operator
    require_supported(data.dtype.is_integer)
    (low, high), taps = data.dtype.range, int(np.prod(operator.kernel))
    require_supported(low <= operator.input_zp <= high)
    widest = bits_needed(taps * (low - operator.input_zp), taps * (high - operator.input_zp))
    require_supported(widest <= min(32, builder.datapath.accumulator_bits))
    sums = _pool(builder, operator, data, result, operator.input_zp, sums=True)
    multipliers, shifts = operator.reciprocals(data.shape, result.shape)
    half, no_limit = 1 << (shifts - 1), np.full_like(shifts, 1 << 32)
    return pointwise.operate(
        builder,
        Opcode.SCALE,
        [sums],
        result,
        Narrowing.SATURATE,
        zero_points=(taps * (operator.input_zp + bias_of(data.dtype)), operator.output_zp),
        factors=IntegerScale(multipliers, shifts, half, half, -no_limit, no_limit),
    )


def _pool(
    builder: RoutineBuilder, operator: ops.Pool, data: Value, result: TensorType, fill: int, *, sums: bool
) -> Value:
    require_bounded_padding(operator.window.size, operator.window.most_seen(data.shape[1:3]))
    positions, channels = padded_positions(data.shape, operator.pad), data.shape[-1]
    padded = rearrange(builder, data, positions, (channels,), fill)
    rows, taps = window_offsets(positions.shape, operator.window)
    return _reduce(builder, padded, rows, taps, channels, result, sums)


def _reduce(
    builder: RoutineBuilder,
    data: Value,
    rows: np.ndarray,
    taps: np.ndarray,
    channels: int,
    result: TensorType,
    sums: bool,
) -> Value:
    """`rows` and `taps` count whole runs of channels."""
    require_supported(data.dtype.is_integer and data.itemsize <= 4)
    output = builder.new_value(result.shape, DType.INT64 if sums else result.dtype)
    rows, taps = ((offsets.ravel() * channels * data.itemsize).astype(np.int32) for offsets in (rows, taps))
    source = data.held, data.itemsize, data.type.size * data.itemsize
    builder.calls.append(ReduceCall(*source, rows, len(rows), taps, len(taps), channels, output.held, sums))
    return output


EMITTERS: dict[type, Callable[..., Value]] = {
    ops.AvgPool2d: _average_pool,
    ops.MaxPool2d: _max_pool,
}
EMITTERS |= dict.fromkeys(_ROW_REDUCTIONS, _reduce_axis)
