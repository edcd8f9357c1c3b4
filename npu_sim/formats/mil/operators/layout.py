"""Operations that move elements to fixed places, and those that make tensors from shapes."""

import functools
import math

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit import movement
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.registry import Trait, choice
from npu_sim.formats.mil.arguments import Ints, known, lowers
from npu_sim.ir import require

moves = functools.partial(lowers, traits=Trait.KEEPS_TYPES)


@moves("shape")
def _shape(x: Expr) -> np.ndarray:
    return np.array(x.shape, np.int32)


@moves("fill")
def _fill(shape: Ints, value: np.ndarray | None = None) -> np.ndarray:
    limits.check_shape("fill", shape)
    return np.full(shape, np.float32(0) if value is None else value)


@moves("fill_like")
def _fill_like(ref_tensor: Expr, value: np.ndarray | None = None) -> np.ndarray:
    return _fill(ref_tensor.shape, value)


@moves("range_1d")
def _range(start: np.ndarray, end: float, step: float) -> np.ndarray:
    limits.check_shape("range", [math.ceil((end - start.item()) / step)])
    return np.arange(start.item(), end, step).astype(start.dtype)


@moves("reshape")
def _reshape(x: Expr, shape: Ints) -> Expr:
    """An extent of 0 keeps the input's. Where the ranks differ, the axes are matched from the end."""
    kept = ((1,) * len(shape) + x.shape)[-len(shape) :] if shape else ()
    return x.reshape(*(wanted or own for wanted, own in zip(shape, kept, strict=True)) if x.size else shape)


@moves("reshape_like")
def _reshape_like(
    x: Expr, ref_tensors: list[Expr], begins: list[Expr], ends: list[Expr], end_masks: list[Expr]
) -> Expr:
    shape: list[int] = []
    for like, *bounds in zip(ref_tensors, begins, ends, end_masks, strict=True):
        begin, end, is_open = (int(known(bound, "a bound").item()) for bound in bounds)
        shape += like.shape[begin : None if is_open else end]
    return x.reshape(*shape)


@moves("flatten2d")
def _flatten2d(x: Expr, axis: int = 1) -> Expr:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@moves("expand_dims")
def _expand_dims(x: Expr, axes: Ints) -> Expr:
    shape = list(x.shape)
    for axis in sorted(x.axis(axis, len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return x.reshape(*shape)


@moves("squeeze")
def _squeeze(x: Expr, axes: Ints | None = None) -> Expr:
    """An axis whose extent is not 1 stays, as in PyTorch."""
    named = range(x.rank) if axes is None else list(map(x.axis, axes))
    return x.reshape(*(extent for axis, extent in enumerate(x.shape) if extent != 1 or axis not in named))


@moves("transpose")
def _transpose(x: Expr, perm: Ints) -> Expr:
    return x.transpose(*perm)


@moves("reverse")
def _reverse(x: Expr, axes: Ints | None = None) -> Expr:
    for axis in range(x.rank) if axes is None else axes:
        x = movement.reverse(x, axis)
    return x


@moves("tile")
def _tile(x: Expr, reps: Ints) -> Expr:
    return movement.tile(x, (1,) * (x.rank - len(reps)) + reps)


@moves("stack")
def _stack(values: list[Expr], axis: int) -> Expr:
    return concatenate([_expand_dims(x, (axis,)) for x in values], axis)


@moves("concat")
def _concat(values: list[Expr], axis: int, interleave: bool = False) -> Expr:
    parts = [x if x.rank else x.reshape(1) for x in values]
    if interleave:
        return _stack(parts, parts[0].axis(axis) + 1).reshape(*parts[0].shape_with(axis, -1))
    return concatenate(parts, axis)


@moves("split")
def _split(x: Expr, axis: int, num_splits: int = 0, split_sizes: Ints = ()) -> list[Expr]:
    extent = x.shape[x.axis(axis)]
    require(split_sizes or 1 <= num_splits <= extent, f"cannot split {extent} values into {num_splits} parts")
    return x.split(axis, split_sizes) if split_sizes else x.chunks(axis, num_splits)


def _replicated(x: Expr, padding: Ints) -> Expr:
    for axis, extent in enumerate(x.shape):
        first, last = (
            [movement.broadcast_to(x.narrow(axis, edge, 1), x.shape_with(axis, count))] if count else []
            for edge, count in zip((0, extent - 1), padding[2 * axis : 2 * axis + 2], strict=True)
        )
        x = concatenate([*first, x, *last], axis)
    return x


@moves("pad")
def _pad(x: Expr, pad: Ints, mode: str = "constant", constant_val: float = 0) -> Expr:
    padding = (0,) * (2 * x.rank - len(pad)) + pad
    recipes = {
        "constant": lambda: x.pad_all(padding, constant_val if x.dtype.is_float else int(constant_val)),
        "reflect": lambda: movement.mirror_pad(x, padding, repeat_edge=False),
        "replicate": lambda: _replicated(x, padding),
    }
    return choice(recipes, mode, "mode")()


@moves("crop")
def _crop(x: Expr, crop_height: Ints, crop_width: Ints) -> Expr:
    for axis, (before, after) in ((-2, crop_height), (-1, crop_width)):
        x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x


@moves("depth_to_space")
def _depth_to_space(x: Expr, block_size: int) -> Expr:
    return movement.depth_to_space(x.move_axis(1, -1), block_size).move_axis(-1, 1)


@moves("space_to_depth")
def _space_to_depth(x: Expr, block_size: int) -> Expr:
    return movement.space_to_depth(x.move_axis(1, -1), block_size).move_axis(-1, 1)


@moves("pixel_shuffle")
def _pixel_shuffle(x: Expr, upscale_factor: int) -> Expr:
    return movement.depth_to_space(x.move_axis(1, -1), upscale_factor, channel_major=True).move_axis(-1, 1)


@moves("pixel_unshuffle")
def _pixel_unshuffle(x: Expr, downscale_factor: int) -> Expr:
    blocks = _space_to_depth(x, downscale_factor)
    return (
        blocks.reshape(x.shape[0], -1, x.shape[1], *blocks.shape[2:]).move_axis(1, 2).reshape(*blocks.shape)
    )


@moves("space_to_batch")
def _space_to_batch(x: Expr, block_shape: Ints, paddings: Ints) -> Expr:
    (rows, columns), padded = block_shape, _pad(x, paddings)
    height, width = padded.shape[2] // rows, padded.shape[3] // columns
    blocks = padded.reshape(-1, height, rows, width, columns).transpose(2, 4, 0, 1, 3)
    return blocks.reshape(-1, x.shape[1], height, width)


@moves("batch_to_space")
def _batch_to_space(x: Expr, block_shape: Ints, crops: Ints) -> Expr:
    (rows, columns), (_, channels, height, width) = block_shape, x.shape
    blocks = x.reshape(rows, columns, -1, height, width).transpose(2, 3, 0, 4, 1)
    return _crop(blocks.reshape(-1, channels, height * rows, width * columns), crops[:2], crops[2:])
