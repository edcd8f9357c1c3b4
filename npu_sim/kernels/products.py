"""Packs weights and tables of offsets for the GEMM and depthwise kernels. Offsets are in bytes."""

import math
from typing import NamedTuple

import numpy as np

from npu_sim.ir import DType, Shape
from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.kernels.builder import RoutineBuilder, Value, aligned_bytes
from npu_sim.kernels.calls import DepthwiseCall, DotProduct, GemmCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.movement import convert
from npu_sim.kernels.scaling import Epilogue
from npu_sim.kernels.windows import row_table

_OUTPUT_STAGE_QUADS = 5
"""Scaling a vector of sums takes about as long as this many dot products."""
_BAND_BYTES = 16 << 10
"""The input and output of a band of rows stay in the first-level cache."""


class Sums(NamedTuple):
    """output[row, channel] = initial[channel] + source[rows[row] + taps] @ weights[channel], modulo 2**32."""

    source: Value
    rows: np.ndarray
    taps: np.ndarray
    weights: np.ndarray
    initial: np.ndarray


def gemm(builder: RoutineBuilder, sums: Sums, epilogue: Epilogue, shape: Shape) -> Value:
    """`taps` ascends. The last axis of `rows` is evenly spaced."""
    isa, channels = builder.isa, len(sums.weights)
    fold, (vectors, tile_rows) = _best_shape(isa, sums)
    taps, weights = _as_operands(isa, *in_lanes(*_folded(sums, fold), isa.lane_taps))
    source, rows, width = sums.source, sums.rows[..., ::fold], fold * channels
    if isa.lane_taps == 2:
        source, rows, taps = convert(builder, source, DType.UINT16), 2 * rows, 2 * taps
    lanes = np.arange(round_up(width, vectors * isa.lanes)).reshape(-1, vectors, isa.lanes)
    panels = _panels(weights[lanes % width], sums.initial, epilogue, lanes % channels)
    output = builder.new_value(shape, epilogue.dtype, tile_rows * width)
    product = _product(builder, source, rows, tile_rows, taps, len(taps), panels, output, epilogue)
    band_tiles = max(_BAND_BYTES // (tile_rows * (4 * len(taps) + width)), 1)
    if panels.nbytes > _BAND_BYTES:  # Then each panel should be fetched as seldom as possible.
        band_tiles *= 8
    builder.calls.append(GemmCall(product, len(panels), vectors, tile_rows, band_tiles * tile_rows))
    return output


def depthwise(builder: RoutineBuilder, sums: Sums, epilogue: Epilogue, shape: Shape) -> Value:
    """A row is a whole line, and each of its bytes reads the taps from its own place."""
    isa, size, channels = builder.isa, builder.isa.vector_bytes, len(sums.weights)
    line = math.prod(shape) // sums.rows.size
    taps, weights = _as_operands(isa, sums.taps, sums.weights[..., None])
    to_whole_quads = (0, -len(taps) % isa.lane_taps)
    taps = np.pad(taps, to_whole_quads, "edge")
    weights = np.pad(weights[..., 0], [(0, 0), to_whole_quads])
    starts = np.minimum(np.arange(0, line, size), max(line - size, 0))
    phases, panel_numbers = np.unique(starts % channels, return_inverse=True)
    interleaved = np.arange(size).reshape(-1, 4, 4).transpose(1, 0, 2).reshape(4, -1)
    lanes = (phases[:, None, None] + interleaved) % channels
    panels = _panels(weights.reshape(channels, -1, isa.lane_taps)[lanes], sums.initial, epilogue, lanes)
    spans = np.stack([starts, panel_numbers], axis=1)[np.argsort(panel_numbers, kind="stable")]
    rows, quads = isa.depthwise_rows, len(taps) // isa.lane_taps
    output = builder.new_value(shape, epilogue.dtype, rows * line)
    product = _product(builder, sums.source, sums.rows, rows, taps, quads, panels, output, epilogue)
    builder.calls.append(DepthwiseCall(product, spans.astype(np.int32), len(spans)))
    return output


def _product(
    builder: RoutineBuilder,
    source: Value,
    rows: np.ndarray,
    tile_rows: int,
    taps: np.ndarray,
    quad_count: int,
    panels: np.ndarray,
    output: Value,
    epilogue: Epilogue,
) -> DotProduct:
    table = row_table(builder, source, rows, tile_rows)
    reading = source.held, table, rows.size, taps.astype(np.int32), quad_count
    return DotProduct(
        *reading, panels, panels.shape[1], output.held, output.type.size // rows.size, epilogue.stage
    )


def _panels(weights: np.ndarray, initial: np.ndarray, epilogue: Epilogue, channels: np.ndarray) -> np.ndarray:
    """`channels` is [panel, vector, lane], and `weights` has the axes [quad, tap] after those."""
    quads = weights.view(np.int32)[..., 0].transpose(0, 3, 1, 2)
    parts = (initial[channels].astype(np.int32), quads, epilogue.factors(channels))
    rows = [part.reshape(len(channels), -1) for part in parts]
    panels = aligned_bytes(sum(part.nbytes for part in parts)).reshape(len(channels), -1)
    np.concatenate(rows, axis=1, out=panels.view(np.int32))
    return panels


def _best_shape(isa: InstructionSet, sums: Sums) -> tuple[int, tuple[int, int]]:
    """The fold and the tile that take the fewest instructions.

    Folding treats neighbouring positions as one with more channels, which fills the lanes of a narrow layer.
    """
    channels = len(sums.weights)
    folds = [f for f in (1, 2, 4, 8) if f == 1 or (channels < 2 * isa.lanes and sums.rows.shape[-1] % f == 0)]
    quads = {fold: len(_lane_starts(np.unique(_folded_taps(sums, fold)), isa.lane_taps)) for fold in folds}

    def cost(shape: tuple[int, tuple[int, int]]) -> float:
        fold, (vectors, rows) = shape
        panels, loads = ceil_div(fold * channels, vectors * isa.lanes), rows + vectors
        per_tile = (quads[fold] + _OUTPUT_STAGE_QUADS) * (rows * vectors + loads / 4)
        return panels * per_tile / (rows * fold)

    return min(((fold, tile) for fold in folds for tile in isa.tiles), key=cost)


def _folded_taps(sums: Sums, fold: int) -> np.ndarray:
    firsts = sums.rows.ravel()[:fold]
    return np.add.outer(firsts - firsts[0], sums.taps)


def _folded(sums: Sums, fold: int) -> tuple[np.ndarray, np.ndarray]:
    if fold == 1:
        return sums.taps, sums.weights
    each = _folded_taps(sums, fold)
    taps = np.unique(each)
    weights = np.zeros((fold, len(sums.weights), len(taps)), sums.weights.dtype)
    for position, own in enumerate(each):
        weights[position][:, np.searchsorted(taps, own)] = sums.weights
    return taps, weights.reshape(-1, len(taps))


def _lane_starts(taps: np.ndarray, width: int) -> np.ndarray:
    """The first tap of each `width`, where each run of neighbouring taps starts afresh."""
    starts_run = np.diff(taps, prepend=taps[0] - 2) != 1
    run_start = np.maximum.accumulate(np.where(starts_run, taps, taps[0]))
    return taps[(taps - run_start) % width == 0]


def in_lanes(taps: np.ndarray, weights: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Groups the taps that one lane multiplies: their starts, and weights [channel, start, width]."""
    starts = _lane_starts(taps, width)
    if len(taps) != width * len(starts):
        group = np.searchsorted(starts, taps, side="right") - 1
        spread = np.zeros((len(weights), width * len(starts)), weights.dtype)
        spread[:, width * group + taps - starts[group]] = weights
        weights = spread
    return starts, weights.reshape(len(weights), -1, width)


def _as_operands(isa: InstructionSet, taps: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights [channel, tap, n] in the type that the instruction set multiplies."""
    return (taps, np.ascontiguousarray(weights, np.int16)) if isa.lane_taps == 2 else _as_bytes(taps, weights)


def _as_bytes(taps: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights [channel, tap, n] as int8. One that needs nine bits is split over a repeated tap."""
    part = np.clip(weights, -128, 127)
    rest = weights - part
    if not rest.any():
        return taps, np.ascontiguousarray(part, np.int8)
    needed = rest.any(axis=(0, 2))
    more_taps, more = _as_bytes(taps[needed], rest[:, needed])
    return np.append(taps, more_taps), np.concatenate([part.astype(np.int8, order="C"), more], axis=1)
