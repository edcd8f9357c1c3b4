"""The algebra of transposes: composing them, and moving one past an operator or a reshape."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TypeVar

from npu_sim.ir import Operator, Origin, Primitive, Shape, ops

Perm = tuple[int, ...]
_Item = TypeVar("_Item")


def permuted(values: Sequence[_Item], perm: Sequence[int]) -> tuple[_Item, ...]:
    """Also composes: transposing by `a` and then by `b` is transposing by `permuted(a, b)`."""
    return tuple(values[axis] for axis in perm)


def identity(rank: int) -> Perm:
    return tuple(range(rank))


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def moves_data(shape: Shape, perm: Sequence[int]) -> bool:
    """False if only extents of 1 change places, which a reshape can do."""
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved != sorted(moved)


def before_transpose(operator: Operator, perm: Perm) -> Primitive | None:
    """The operator `g` with `operator(x.transpose(perm)) == g(x).transpose(perm)`, if there is one."""
    back = inverse(perm)
    match operator:
        case ops.Rescale(per_channel=True):
            return operator if perm[-1] == len(perm) - 1 else None
        case ops.Elementwise():
            return operator
        case ops.Reduction() | ops.Concat() | ops.Reverse():
            return dataclasses.replace(operator, axis=perm[operator.axis])
        case ops.Slice():
            return ops.Slice(permuted(operator.start, back), permuted(operator.size, back))
        case ops.Tile():
            return ops.Tile(permuted(operator.multiples, back))
        case ops.Pad():
            edges = (operator.padding[2 * axis + side] for axis in back for side in range(2))
            return dataclasses.replace(operator, padding=tuple(edges))
    return None


def reshape_in_place(old: Shape, perm: Perm, new: Shape) -> tuple[Perm, Perm]:
    """How to reshape `x.transpose(perm)` from `old` to `new` while disturbing `x` as little as possible.

    A reshape splits into groups of axes that it regroups among themselves. Only the axes within a
    group must be brought side by side; the groups can stay in the order that they have in `x`.
    Returns that order as a permutation of the old axes and as one of the new axes.
    """
    groups = _regrouped_axes(old, new)
    groups.sort(key=lambda group: min((perm[axis] for axis in group[0] if old[axis] != 1), default=-1))
    old_order, new_order = (tuple(itertools.chain(*side)) for side in zip(*groups, strict=True))
    return old_order, new_order


def _regrouped_axes(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """A group ends wherever the leading axes of both shapes hold the same number of elements."""
    old_ends, new_ends = (
        {size: end for end, size in enumerate(itertools.accumulate(shape, int.__mul__, initial=1))}
        for shape in (old, new)
    )
    ends = [(0, 0), *((old_ends[size], new_ends[size]) for size in old_ends if size in new_ends)]
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in itertools.pairwise(ends)]


def origin_before_transpose(origin: Origin, perm: Perm) -> Origin:
    """The origin of `x`, given that of `x.transpose(perm)`."""
    axes = permuted(perm, origin.axes or identity(len(perm)))
    return dataclasses.replace(origin, axes=None if axes == identity(len(perm)) else axes)


def origin_before_reshape(origin: Origin, old: Shape, new: Shape) -> Origin | None:
    """The origin of `x`, given that of `x` reshaped from `old` to `new`; None if none can say it."""
    if origin.axes is None or not moves_data(new, origin.axes):
        return dataclasses.replace(origin, axes=None)
    old_axes, new_axes = ([axis for axis, extent in enumerate(shape) if extent != 1] for shape in (old, new))
    if permuted(old, old_axes) != permuted(new, new_axes):
        return None
    units = [axis for axis, extent in enumerate(old) if extent == 1]
    moved = [old_axes[new_axes.index(axis)] for axis in origin.axes if axis in new_axes]
    return dataclasses.replace(origin, axes=(*units, *moved))
