"""Models the U85's transposed and reversed OFM writes, as a view with permuted or negated strides."""

from npu_sim.ir import Shape
from npu_sim.machine.memory import BRICK_CHANNELS, View, Wrap

_CHANNELS = 3


def as_computed(stored: View, axes: Shape, reversed_axis: int) -> View:
    """The bytes of `stored`, in the order of the result. Axes count from the height; -1 reverses none.

    Axis n of what is stored is axis `axes[n]` of the result.
    """
    order = (0, *(1 + axes.index(axis) for axis in range(3)))
    flipped = 1 + reversed_axis
    if order == (0, 1, 2, 3) and not flipped:
        return stored
    boxes = stored.wraps or (Wrap((0, 0, 0, 0), stored.shape, stored.base),)
    strides, brick_stride = list(stored.strides), stored.brick_stride
    if brick_stride is not None and (order[-1] != _CHANNELS or flipped == _CHANNELS):
        boxes, brick_stride = tuple(brick for box in boxes for brick in _bricks(box, brick_stride)), None
    if flipped:
        boxes = tuple(_reversed(box, flipped, stored) for box in boxes)
        strides[flipped] *= -1

    def ordered(values: Shape) -> Shape:
        return tuple(values[axis] for axis in order)

    wraps = tuple(Wrap(ordered(box.start), ordered(box.shape), box.base) for box in boxes)
    shape, several = ordered(stored.shape), wraps if len(wraps) > 1 else ()
    return View(
        stored.region, wraps[0].base, shape, stored.dtype, ordered(tuple(strides)), brick_stride, several
    )


def _bricks(box: Wrap, brick_stride: int) -> list[Wrap]:
    depth = box.shape[-1]
    return [
        Wrap(
            (*box.start[:-1], first),
            (*box.shape[:-1], min(BRICK_CHANNELS, depth - first)),
            box.base + first // BRICK_CHANNELS * brick_stride,
        )
        for first in range(0, depth, BRICK_CHANNELS)
    ]


def _reversed(box: Wrap, axis: int, whole: View) -> Wrap:
    start = list(box.start)
    start[axis] = whole.shape[axis] - box.start[axis] - box.shape[axis]
    return Wrap(tuple(start), box.shape, box.base + (box.shape[axis] - 1) * whole.strides[axis])
