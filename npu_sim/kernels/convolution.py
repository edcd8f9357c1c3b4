"""Convolutions and products by constant weights, with as much of their output stage as can be fused."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from npu_sim.ir import DType, Shape, TensorType, ops
from npu_sim.ir.fused import Pipeline, Step
from npu_sim.ir.ops.windows import Window
from npu_sim.kernels import pointwise, products, word_products
from npu_sim.kernels.builder import NoKernelError, RoutineBuilder, Value, bias_of, require_supported
from npu_sim.kernels.calls import Opcode
from npu_sim.kernels.movement import FILL, broadcast, checked_shape, in_buffer, numbered, rearrange
from npu_sim.kernels.products import Sums
from npu_sim.kernels.scaling import RAW_SUMS, Epilogue, fuse_epilogue
from npu_sim.kernels.windows import padded_positions, window_offsets


class _Im2col(NamedTuple):
    """An input that is ready to be read: offsets are in elements, and `weights` is [channel, tap]."""

    source: Value
    rows: np.ndarray
    taps: np.ndarray
    weights: np.ndarray
    kernel: Callable[[RoutineBuilder, Sums, Epilogue, Shape], Value]


def convolve(
    builder: RoutineBuilder, steps: Pipeline, operands: Sequence[Value], shape: Shape
) -> tuple[Value, int]:
    """The result of the leading steps, and how many they are."""
    operator, data = steps[0].operator, operands[0]
    require_supported(data.dtype.is_integer and data.type.size and operands[1].type.size)
    if isinstance(operator, ops.MatMul):
        if not (operands[1].is_constant and operands[1].itemsize == 1 and shape[0] == 1):
            return word_products.matmul(
                builder, Step(steps[0].layer, operator, steps[0].dtype), operands, shape
            ), 1
        zero_point, weight_zp, bias = operator.a_zp, operator.b_zp, np.zeros(1, np.int64)
    else:
        assert isinstance(operator, ops.Weighted)
        zero_point, weight_zp = operator.input_zp, operator.weight_zp
        bias = operands[2].constant.astype(np.int64)
    require_supported(data.dtype.range[0] <= zero_point <= data.dtype.range[1])
    require_supported(
        max(-int(operands[1].constant.min()), int(operands[1].constant.max()), abs(weight_zp)) < 256
    )
    weights = operands[1].constant.astype(np.int16) - weight_zp
    layout = _LAYOUTS[type(operator)](builder, operator, data, weights, shape)
    return _sum(builder, layout, zero_point + bias_of(data.dtype), bias, steps, shape)


def _sum(
    builder: RoutineBuilder, layout: _Im2col, zero: int, bias: np.ndarray, steps: Pipeline, shape: Shape
) -> tuple[Value, int]:
    """`zero` is the input's zero point as it is held."""
    source, rows, taps, weights, kernel = layout
    total, magnitude = weights.sum(axis=1, dtype=np.int64), np.abs(weights).sum(axis=1, dtype=np.int64)
    require_supported(255 * magnitude.max() < 1 << 31)
    positive, negative, top = (magnitude + total) // 2, (magnitude - total) // 2, 256**source.itemsize - 1
    highest = bias + positive * (top - zero) + negative * zero
    lowest = bias - positive * zero - negative * (top - zero)
    largest, initial = np.maximum(highest, -lowest), bias - zero * total
    dtype = steps[0].dtype
    fits = int(largest.max()) < 1 << (min(dtype.bits, builder.datapath.accumulator_bits) - 1)
    if fits and source.itemsize == 1 and dtype is DType.INT32:
        epilogue = RAW_SUMS
        with contextlib.suppress(NoKernelError):
            epilogue = fuse_epilogue(steps[1:], largest, builder.datapath)
        return kernel(
            builder, Sums(source, rows, taps, weights, initial), epilogue, shape
        ), 1 + epilogue.steps
    exact = _exact_sums(builder, layout, initial, TensorType(shape, dtype if fits else DType.INT64))
    held = exact if fits else pointwise.accumulated(builder, exact, dtype, steps[0].layer)
    return held, 1


def _exact_sums(builder: RoutineBuilder, layout: _Im2col, initial: np.ndarray, result: TensorType) -> Value:
    """Sums that may not fit int32: the kernel adds up what does, and the rest is done in int64."""
    source, rows, taps, weights, kernel = layout
    if source.itemsize == 1:
        sums = kernel(builder, Sums(source, rows, taps, weights, 0 * initial), RAW_SUMS, result.shape)
        return pointwise.operate(builder, Opcode.ADD, [sums, pointwise.constant(initial)], result)
    if kernel is products.gemm:
        wide = TensorType(result.shape, result.dtype if result.dtype.numpy.itemsize == 8 else DType.INT64)
        sums = word_products.gemm(builder, Sums(source, rows, taps, weights, initial), wide)
        return sums if wide == result else pointwise.operate(builder, Opcode.COPY, [sums], result)
    # Each channel becomes two, which sum the low and the high bytes of the int16 inputs.
    halves = Sums(source, 2 * rows, 2 * taps, weights.repeat(2, axis=0), np.zeros(2 * len(weights), np.int64))
    sums = kernel(builder, halves, RAW_SUMS, (*result.shape, 2))
    pairs = Value(TensorType(result.shape, DType.INT64), sums.held)
    return pointwise.operate(builder, Opcode.JOIN_HALVES, [pairs, pointwise.constant(initial)], result)


def _dense(
    builder: RoutineBuilder,
    data: Value,
    positions: np.ndarray,
    fill: int,
    window: Window,
    weights: np.ndarray,
) -> _Im2col:
    channels = data.shape[-1]
    source = rearrange(builder, data, positions, (channels,), fill)
    rows, taps = window_offsets(positions.shape, window)
    elements = np.add.outer(taps * channels, np.arange(channels)).ravel()
    return _Im2col(source, rows * channels, elements, weights.reshape(len(weights), -1), products.gemm)


def _convolution(
    builder: RoutineBuilder, conv: ops.Convolution, data: Value, weights: np.ndarray, shape: Shape
) -> _Im2col:
    positions = padded_positions(data.shape, conv.pad)
    return _dense(builder, data, positions, conv.input_zp, conv.window(weights.shape), weights)


def _transposed(
    builder: RoutineBuilder, conv: ops.TransposeConv2d, data: Value, weights: np.ndarray, shape: Shape
) -> _Im2col:
    """A convolution by the mirrored kernel, of the input spread out by the stride."""
    kernel, positions = weights.shape[1:3], numbered(data.shape[:-1])
    spread = checked_shape((shape[0], shape[1] + kernel[0] - 1, shape[2] + kernel[1] - 1))
    for axis, taps in enumerate(kernel):
        places = np.arange(spread[1 + axis]) - (taps - 1) - conv.out_pad[2 * axis]
        index, between = np.divmod(places, conv.stride[axis])
        positions = positions.take(index, 1 + axis, mode="clip")
        positions.swapaxes(0, 1 + axis)[(between != 0) | (index < 0) | (index >= data.shape[1 + axis])] = FILL
    window = Window(kernel, (1, 1), (1, 1), (0, 0, 0, 0))
    return _dense(builder, data, positions, conv.input_zp, window, weights[:, ::-1, ::-1])


def _matmul(
    builder: RoutineBuilder, matmul: ops.MatMul, data: Value, weights: np.ndarray, shape: Shape
) -> _Im2col:
    _, height, depth = data.shape
    rows = np.arange(height) * depth
    return _Im2col(in_buffer(builder, data), rows, np.arange(depth), weights[0].T, products.gemm)


def _depthwise(
    builder: RoutineBuilder, conv: ops.DepthwiseConv2d, data: Value, weights: np.ndarray, shape: Shape
) -> _Im2col:
    """Columns are sorted modulo the stride, so that neighbouring outputs read neighbouring inputs."""
    window, (*_, depth, multiplier) = conv.window(weights.shape), weights.shape
    positions, by_channel = padded_positions(data.shape, conv.pad), weights.reshape(-1, shape[-1]).T
    if depth == 1:
        return _dense(builder, data, positions, conv.input_zp, window, by_channel)
    if multiplier > 1:
        copies = broadcast(builder, data.reshaped((*data.shape, 1)), (*data.shape, multiplier))
        data = copies.reshaped((*data.shape[:-1], shape[-1]))
    stride = conv.stride[1] if shape[2] > 1 else 1
    rows, taps = window_offsets(positions.shape, window)
    width = positions.shape[2]
    order = np.argsort(np.arange(width) % stride, kind="stable")
    source = rearrange(builder, data, positions[..., order], shape[-1:], conv.input_zp)
    taps = taps - taps % width + np.argsort(order)[taps % width]
    return _Im2col(source, rows[..., 0] * shape[-1], taps.ravel() * shape[-1], by_channel, products.depthwise)


_LAYOUTS: dict[type, Callable[..., _Im2col]] = {
    ops.Conv2d: _convolution,
    ops.Conv3d: _convolution,
    ops.DepthwiseConv2d: _depthwise,
    ops.MatMul: _matmul,
    ops.TransposeConv2d: _transposed,
}
OPERATORS = tuple(_LAYOUTS)
