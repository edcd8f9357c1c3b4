"""Products on the word GEMM: of two activations, and of int16 activations by constant weights."""

import itertools
from collections.abc import Sequence

import numpy as np

from npu_sim.ir import DType, Shape, TensorType, ops
from npu_sim.ir.fused import Step
from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.kernels import pointwise
from npu_sim.kernels.builder import RoutineBuilder, Value, aligned_bytes, bias_of, require_supported
from npu_sim.kernels.calls import WORD_VECTORS, Opcode, PackCall, WordGemmCall
from npu_sim.kernels.movement import in_buffer
from npu_sim.kernels.products import Sums, in_lanes
from npu_sim.kernels.windows import row_table

_INT32_MAX = DType.INT32.range[1]
_MIDDLE = 1 << 15
_BAND_BYTES = 128 << 10
"""The input of a band of rows stays in the second-level cache while each panel goes over it."""


def gemm(builder: RoutineBuilder, sums: Sums, result: TensorType) -> Value:
    """The exact `Sums` of a 16-bit source, whose offsets count elements. The result has 64 bits."""
    isa, channels = builder.isa, len(sums.weights)
    source = _as_words(builder, sums.source, _MIDDLE - bias_of(sums.source.dtype))
    initial = sums.initial + _MIDDLE * sums.weights.sum(axis=1, dtype=np.int64)
    taps, weights = in_lanes(sums.taps, sums.weights, 2)
    lanes = np.arange(round_up(channels, WORD_VECTORS * isa.lanes)).reshape(-1, WORD_VECTORS * isa.lanes)
    pairs = np.ascontiguousarray(weights, np.int16).view(np.int32)[lanes % channels, :, 0].swapaxes(1, 2)
    parts = initial[lanes % channels].view(np.int32), pairs.reshape(len(lanes), -1)
    panels = aligned_bytes(sum(part.nbytes for part in parts)).reshape(len(lanes), -1)
    np.concatenate(parts, axis=1, out=panels.view(np.int32))
    passes = [(count, 0) for count in _safe_counts(np.abs(weights).sum(axis=2, dtype=np.int32))]
    return _multiply(builder, source, sums.rows, 0, taps, passes, (panels, *panels.shape[::-1]), result)


def _safe_counts(sizes: np.ndarray) -> list[int]:
    """Cuts the taps of [channel, tap] weight sizes into passes whose sums fit int32 for any input."""
    reached, edges = np.cumsum(sizes, axis=1, dtype=np.int32), [0]
    while edges[-1] < sizes.shape[1]:
        before = reached[:, edges[-1] - 1, None] if edges[-1] else 0
        greatest = (reached[:, edges[-1] :] - before).max(axis=0)
        edges.append(edges[-1] + int(np.searchsorted(greatest, _INT32_MAX // _MIDDLE, side="right")))
    return [end - start for start, end in itertools.pairwise(edges)]


def matmul(builder: RoutineBuilder, step: Step[ops.MatMul], operands: Sequence[Value], shape: Shape) -> Value:
    """The right operand is packed each time that the routine runs."""
    left, right = operands
    (batches, height, depth), width = left.shape, shape[2]
    require_supported(all(each.dtype.is_integer and each.itemsize <= 2 for each in operands) and depth)
    zero_points = step.operator.a_zp, step.operator.b_zp
    ranges = [
        (each.dtype.range[0] - zero, each.dtype.range[1] - zero)
        for each, zero in zip(operands, zero_points, strict=True)
    ]
    require_supported(all(low >= -_MIDDLE and high < _MIDDLE for low, high in ranges))
    left_size, right_size = (max(-low, high) for low, high in ranges)
    require_supported(right.itemsize == 2 or right_size <= 255)

    pairs, columns = ceil_div(depth, 2), WORD_VECTORS * builder.isa.lanes
    longest = _INT32_MAX // (2 * 255 * left_size)
    counts = [min(longest, pairs - start) for start in range(0, pairs, longest)]
    passes = [(count, 0) for count in counts]
    if right.itemsize == 2:
        passes += [(counts[0], 8), *passes[1:]]
    panel_bytes, panel_count = columns * (8 + 4 * pairs * right.itemsize), ceil_div(width, columns)
    panels = builder.new_value((batches, panel_count, panel_bytes), DType.UINT8).held
    held = in_buffer(builder, right).held, right.itemsize, zero_points[1] + bias_of(right.dtype)
    builder.calls.append(PackCall(*held, batches, depth, width, panels, panel_bytes, panel_count))

    bits = min(step.dtype.bits, builder.datapath.accumulator_bits)
    fits = depth * left_size * right_size < 1 << (bits - 1)
    is_final = fits and (step.dtype.numpy.itemsize == 8 or (step.dtype is DType.INT32 and len(passes) == 1))
    sums = _multiply(
        builder,
        _as_words(builder, left, zero_points[0]),
        np.arange(batches * height) * depth,
        batches,
        np.tile(2 * np.arange(pairs), right.itemsize),
        passes,
        (panels, panel_bytes, panel_count),
        TensorType(shape, step.dtype if is_final else DType.INT64),
    )
    return sums if is_final else pointwise.accumulated(builder, sums, step.dtype, step.layer)


def _as_words(builder: RoutineBuilder, value: Value, zero_point: int) -> Value:
    """value - zero_point in two's complement, which is how a buffer of uint16 keeps its low bits."""
    operands = [value, pointwise.constant(zero_point)] if zero_point else [value]
    opcode = Opcode.SUBTRACT if zero_point else Opcode.COPY
    return pointwise.operate(builder, opcode, operands, TensorType(value.shape, DType.UINT16))


def _multiply(
    builder: RoutineBuilder,
    source: Value,
    rows: np.ndarray,
    batches: int,
    taps: np.ndarray,
    passes: Sequence[tuple[int, int]],
    panels: tuple,
    result: TensorType,
) -> Value:
    """`rows` and `taps` count elements. `panels` is their address, the size of one, and their number."""
    tile_rows, width = builder.isa.narrow_tile_rows, result.shape[-1]
    output = builder.new_value(result.shape, result.dtype, tile_rows * width)
    reading = source.held, row_table(builder, source, 2 * rows, tile_rows), rows.size // max(batches, 1)
    summing = (2 * taps).astype(np.int32), np.array(passes, np.int32), len(passes)
    band_rows = tile_rows * max(_BAND_BYTES // (4 * len(taps) * tile_rows), 1)
    builder.calls.append(
        WordGemmCall(*reading, batches, *summing, *panels, band_rows, output.held, output.itemsize, width)  # type: ignore[call-arg]
    )
    return output
