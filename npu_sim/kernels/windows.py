"""Offset tables for sliding windows. They count positions, each of which holds all channels."""

from collections.abc import Sequence

import numpy as np

from npu_sim.ir import Shape
from npu_sim.ir.ops.windows import Window
from npu_sim.kernels.builder import RoutineBuilder, Value, require_supported
from npu_sim.kernels.movement import FILL, checked_shape, numbered

_MOST_PADDED_WORK = 256


def require_bounded_padding(padded: int, plain: int) -> None:
    """Kernels compute on padding, which the plain operators skip, so refuse a layer that is mostly that."""
    require_supported(padded <= _MOST_PADDED_WORK * plain)


def padded_positions(shape: Shape, pad: Sequence[int]) -> np.ndarray:
    """The numbers of the positions of a channels-last tensor, with `FILL` around them."""
    positions = numbered(shape[:-1])
    if not any(pad):
        return positions
    befores, afters = (0, *pad[::2]), (0, *pad[1::2])
    extents = tuple(map(sum, zip(befores, positions.shape, afters, strict=True)))
    padded = np.full(checked_shape(extents), FILL, np.int32)
    padded[*(slice(at, at + extent) for at, extent in zip(befores, positions.shape, strict=True))] = positions
    return padded


def row_table(builder: RoutineBuilder, source: Value, offsets: np.ndarray, tile_rows: int) -> np.ndarray:
    """One sample's byte offsets, for each sample of a group and then for the rest of the last tile."""
    samples = np.arange(builder.group) * source.type.size * source.itemsize
    return np.append(np.add.outer(samples, offsets), [0] * tile_rows).astype(np.int32)


def window_offsets(padded: Shape, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """In a dense array of positions: where each window starts, and where each tap lies from there."""
    places = numbered(padded)
    axes = list(zip(padded[1:], window.reach, window.stride, window.dilation, strict=True))
    starts = places[:, *(slice(0, extent - reach + 1, stride) for extent, reach, stride, _ in axes)]
    return starts, places[0, *(slice(0, reach, gap) for _, reach, _, gap in axes)]
