"""Float convolutions and products by constant weights."""

from collections.abc import Sequence

import numpy as np

from npu_sim.fixedpoint.floats import Ties
from npu_sim.ir import DType, Primitive, TensorType, ops
from npu_sim.ir.sizes import round_up
from npu_sim.kernels.builder import RoutineBuilder, Value, aligned_bytes, require_supported
from npu_sim.kernels.calls import FloatDepthwiseCall, FloatGemmCall
from npu_sim.kernels.float_chains import as_single
from npu_sim.kernels.movement import broadcast, convert, rearrange
from npu_sim.kernels.windows import padded_positions, row_table, window_offsets


def convolve(
    builder: RoutineBuilder, operator: Primitive, operands: Sequence[Value], result: TensorType
) -> Value:
    require_supported(builder.datapath.float_ties == Ties.EVEN and operands[1].type.size)
    data, weights, depth = operands[0], operands[1].constant, operands[0].shape[-1]
    if isinstance(operator, ops.DepthwiseConv2d):
        return _depthwise(builder, operator, operands, result)
    if isinstance(operator, ops.MatMul):
        require_supported(len(weights) == 1 and operator.a_zp == operator.b_zp == 0)
        source, bias = as_single(builder, data), np.zeros(1)
        rows, taps, weights = np.arange(data.shape[1]), np.zeros(1), weights[0].T
    else:
        require_supported(isinstance(operator, ops.Conv2d | ops.Conv3d))
        assert isinstance(operator, ops.Convolution)
        require_supported(operator.input_zp == operator.weight_zp == 0)
        positions, bias = padded_positions(data.shape, operator.pad), operands[2].constant
        source = rearrange(builder, as_single(builder, data), positions, (depth,))
        rows, taps = window_offsets(positions.shape, operator.window(weights.shape))
    panels, channels = _panels(weights, bias, builder.isa.lanes), result.shape[-1]
    source, tile_rows = convert(builder, source, DType.INT64), builder.isa.narrow_tile_rows
    sums = builder.new_value(result.shape, DType.INT64, tile_rows * channels)  # It holds float64.
    table, offsets = row_table(builder, source, rows * depth * 8, tile_rows), taps.ravel() * depth * 8
    reading = source.held, table, rows.size, offsets.astype(np.int32), taps.size, depth
    builder.calls.append(FloatGemmCall(*reading, panels, panels.shape[1], len(panels), sums.held, channels))
    return convert(builder, sums, result.dtype)


def _depthwise(
    builder: RoutineBuilder, conv: ops.DepthwiseConv2d, operands: Sequence[Value], result: TensorType
) -> Value:
    require_supported(conv.input_zp == conv.weight_zp == 0)
    data, weights, channels = as_single(builder, operands[0]), operands[1].constant, result.shape[-1]
    copies = broadcast(builder, data.reshaped((*data.shape, 1)), (*data.shape, weights.shape[3]))
    positions = padded_positions(data.shape, conv.pad)
    source = rearrange(builder, copies, positions, (channels,))
    rows, taps = (each * channels * 4 for each in window_offsets(positions.shape, conv.window(weights.shape)))
    panels = _panels(weights.reshape(-1, channels).T, operands[2].constant, builder.isa.lanes)
    sums = builder.new_value(result.shape, DType.INT64)
    reading = (
        source.held,
        row_table(builder, source, rows, 0),
        rows.size,
        taps.astype(np.int32).ravel(),
        taps.size,
    )
    builder.calls.append(FloatDepthwiseCall(*reading, panels, sums.held, channels))
    return convert(builder, sums, result.dtype)


def _panels(weights: np.ndarray, bias: np.ndarray, lanes: int) -> np.ndarray:
    terms = np.column_stack([np.broadcast_to(bias, len(weights)), weights.reshape(len(weights), -1)])
    channels = np.arange(round_up(len(terms), lanes)).reshape(-1, lanes) % len(terms)
    panels = aligned_bytes(8 * channels.size * terms.shape[1]).reshape(len(channels), -1)
    panels.view(np.float64)[...] = terms[channels].swapaxes(1, 2).reshape(len(channels), -1)
    return panels
