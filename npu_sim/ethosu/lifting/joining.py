"""Joins the depth slices and stripes of a layer into one operation.

Addresses and shared sources only suggest a join. It is made if the operations compute the same function,
if every window of the joined input holds the very origins that its own command read, and if neither
needs the other's result. So a stripe that Vela pointed at the wrong rows still reads those rows.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np

from npu_sim.ethosu.arithmetic import PoolStage, Scale
from npu_sim.ethosu.lifting.dataflow import SymbolicOperation
from npu_sim.ethosu.lifting.lowering import is_pointwise
from npu_sim.ethosu.lifting.origins import SymbolicArray
from npu_sim.ir import Primitive, ops
from npu_sim.ir.fused import Pipeline
from npu_sim.machine.memory import BRICK_CHANNELS, Memory, View

_HEIGHT, _WIDTH, _DEPTH = 1, 2, 3
_CANDIDATES = 4
"""How many of the latest groups of its kind an operation is tried against."""


class Joined(NamedTuple):
    operation: SymbolicOperation
    segment: int
    made: frozenset[int]
    """The makers that it stands for."""
    needs: frozenset[int]


@dataclass(eq=False)
class _Group:
    members: list[Joined] = field(default_factory=list)
    sources: dict["_Group", None] = field(default_factory=dict)


def join(operations: list[Joined]) -> list[Joined]:
    """Both lists are in an order in which they can run."""
    for axis in (_DEPTH, _HEIGHT, _WIDTH):
        operations = _join_along(axis, operations)
    stackable = list(map(_stackable, operations))
    return operations if stackable == operations else _join_along(_HEIGHT, stackable)


def _stackable(joined: Joined) -> Joined:
    """A window that never moves down may have any stride, such as one that makes it share no row.

    Vela computes a layer with a long stride, such as a patch embedding, a row or a position at a time.
    """
    symbolic = joined.operation
    core = symbolic.operation.core
    if not isinstance(core.operator, ops.Convolution | PoolStage) or symbolic.result.shape[_HEIGHT] > 1:
        return joined
    height = symbolic.operands[0].shape[_HEIGHT]
    if any(_pads(symbolic, _HEIGHT)) or core.operator.stride[0] == height:
        return joined
    operator = dataclasses.replace(core.operator, stride=(height, core.operator.stride[1]))
    operation = dataclasses.replace(symbolic.operation, core=dataclasses.replace(core, operator=operator))
    return joined._replace(operation=dataclasses.replace(symbolic, operation=operation))


def _join_along(axis: int, operations: Sequence[Joined]) -> list[Joined]:
    groups: list[_Group] = []
    group_of: dict[int, _Group] = defaultdict(_Group)  # A tensor from the host is a group without members.
    alike: dict[Hashable, list[_Group]] = defaultdict(list)
    for each in operations:
        sources = dict.fromkeys(group_of[maker] for maker in sorted(each.needs))
        function = _function(each.operation, axis)
        candidates = alike[each.segment, function] if function else []
        fitting = (
            group
            for group in reversed(candidates[-_CANDIDATES:])
            if (axis == _DEPTH or not sources.keys().isdisjoint(group.sources))
            and _continues(group.members[-1].operation, each.operation, axis)
            and not _depends_on([source for source in sources if source not in group.sources], group)
        )
        group = next(fitting, None)
        if not group:
            group = _Group()
            groups.append(group)
            candidates.append(group)
        group.members.append(each)
        group.sources |= sources
        group_of |= dict.fromkeys(each.made, group)
    order = TopologicalSorter({group: group.sources for group in groups}).static_order()
    return [_merged(group.members, axis) for group in order if group.members]


def _depends_on(sources: list[_Group], group: _Group) -> bool:
    seen = set(sources)
    while sources and group not in seen:
        further = [each for each in sources.pop().sources if each not in seen]
        seen.update(further)
        sources += further
    return group in seen


def _function(symbolic: SymbolicOperation, axis: int) -> Hashable:
    """All that must be equal in operations that are joined along an axis. None if this one cannot be."""
    operation, operator = symbolic.operation, symbolic.operation.core.operator
    is_windowed = isinstance(operator, ops.Convolution | PoolStage)
    if symbolic.partial_sums or operation.keeps_sums or not (is_windowed or is_pointwise(operator)):
        return None
    if is_windowed and len(symbolic.operands) > 1:
        return None
    after, constants = operation.after, symbolic.constants
    if axis == _DEPTH:
        if isinstance(operator, PoolStage) and operator.mode == "REDUCE_SUM":
            return None
        if symbolic.bias is not None:
            after = _with_factors(after, (), ())
        kernel = operator.kernel(constants[0].shape) if isinstance(operator, ops.Convolution) else None
        held: Hashable = len(constants), kernel
    else:
        operator = _with_pads(operator, axis, (0, 0))
        held = is_pointwise(operation.core.operator), *((each.shape, each.tobytes()) for each in constants)
    pipelines = (*operation.before, (dataclasses.replace(operation.core, operator=operator),), after)
    return (
        tuple(tuple((step.operator, step.dtype) for step in steps) for steps in pipelines),
        tuple(
            (each.dtype, each.shape[:axis], each.shape[axis + 1 :])
            for each in (*symbolic.operands, symbolic.result)
        ),
        held,
    )


def _continues(earlier: SymbolicOperation, later: SymbolicOperation, axis: int) -> bool:
    """Whether `later`, which has the same function, can come straight after `earlier` on an axis."""
    first, second = earlier.operands[0], later.operands[0]
    if axis == _DEPTH:
        is_chained = later.views[-1].region.memory is Memory.TABLE
        is_adjacent = any(map(_is_next_slice, earlier.views, later.views))
        if isinstance(later.operation.core.operator, ops.Conv2d):
            return (is_adjacent or is_chained) and first.has_bytes_of(second)
        return is_adjacent
    if is_pointwise(later.operation.core.operator):
        return True
    # Rows are counted from the start of the earlier operation's padding.
    (before, after), next_before = _pads(earlier, axis), _pads(later, axis)[0]
    start, end = before, before + first.shape[axis]
    next_start = _advance(earlier, axis) + next_before
    next_end = next_start + second.shape[axis]
    if not (next_start == start if next_before else next_start >= start):
        return False
    if not (next_end == end if after else next_end >= end):
        return False
    shared = max(end - next_start, 0)
    last_rows = _rows(first.origins, axis, first.shape[axis] - shared, None)
    return np.array_equal(last_rows, _rows(second.origins, axis, 0, shared))


def _is_next_slice(earlier: View, later: View) -> bool:
    depth = earlier.shape[-1]
    if earlier.brick_stride is None:
        distance = depth * earlier.strides[-1]
    elif depth % BRICK_CHANNELS:
        return False
    else:
        distance = depth // BRICK_CHANNELS * earlier.brick_stride
    is_full_depth = distance in earlier.strides[_HEIGHT:_DEPTH]  # Then the next row or column starts there.
    return earlier.region is later.region and later.base == earlier.base + distance and not is_full_depth


def _merged(members: Sequence[Joined], axis: int) -> Joined:
    if len(members) == 1:
        return members[0]
    parts = [each.operation for each in members]
    first, operator = parts[0], parts[0].operation.core.operator
    result = SymbolicArray.of(
        np.concatenate([each.result.origins for each in parts], axis), first.result.dtype
    )
    whole = dataclasses.replace(first, result=result)
    if axis != _DEPTH and not is_pointwise(operator):
        data = SymbolicArray.of(np.concatenate(list(_new_rows(parts, axis)), axis), first.operands[0].dtype)
        padded = _with_pads(operator, axis, (_pads(first, axis)[0], _pads(parts[-1], axis)[1]))
        core = dataclasses.replace(first.operation.core, operator=padded)
        whole = dataclasses.replace(
            whole, operation=dataclasses.replace(first.operation, core=core), operands=(data,)
        )
    elif not isinstance(operator, ops.Conv2d):
        operands = tuple(_side_by_side(parts, position, axis) for position in range(len(first.operands)))
        whole = dataclasses.replace(whole, operands=operands)
    if axis == _DEPTH and first.bias is not None:
        whole = _with_all_channels(whole, parts)
    made = frozenset(maker for each in members for maker in each.made)
    needs = frozenset(maker for each in members for maker in each.needs)
    return Joined(whole, members[0].segment, made, needs)


def _new_rows(parts: Sequence[SymbolicOperation], axis: int) -> Iterator[np.ndarray]:
    """The rows of each input that the one before lacks. No window sees a row between two inputs."""
    position, end = 0, _pads(parts[0], axis)[0]
    for part in parts:
        origins, start = part.operands[0].origins, position + _pads(part, axis)[0]
        yield _rows(origins, axis, 0, 1).repeat(max(start - end, 0), axis)
        yield _rows(origins, axis, max(end - start, 0), None)
        position, end = position + _advance(part, axis), start + origins.shape[axis]


def _side_by_side(parts: Sequence[SymbolicOperation], position: int, axis: int) -> SymbolicArray:
    """An operand that every part broadcasts along the axis stays as it is, if it is the same in all."""
    arrays = [part.operands[position] for part in parts]
    first, may_broadcast = arrays[0], is_pointwise(parts[0].operation.core.operator)
    if may_broadcast and first.shape[axis] == 1 and all(map(first.has_bytes_of, arrays)):
        return first
    full = [
        each.origins.repeat(part.result.shape[axis], axis) if each.shape[axis] == 1 else each.origins
        for each, part in zip(arrays, parts, strict=True)
    ]
    return SymbolicArray.of(np.concatenate(full, axis), first.dtype)


def _with_all_channels(whole: SymbolicOperation, parts: Sequence[SymbolicOperation]) -> SymbolicOperation:
    multipliers: tuple[int, ...] = ()
    shifts: tuple[int, ...] = ()
    for part in parts:
        scale = part.operation.after[0].operator
        assert isinstance(scale, Scale)
        repeats = 1 if scale.per_channel else part.result.shape[_DEPTH]
        multipliers, shifts = multipliers + scale.multiplier * repeats, shifts + scale.shift * repeats
    operation = dataclasses.replace(
        whole.operation, after=_with_factors(whole.operation.after, multipliers, shifts)
    )
    *weights, biases = zip(*(part.constants for part in parts), strict=True)
    channel_axis = 2 if isinstance(operation.core.operator, ops.DepthwiseConv2d) else 0
    joined = np.concatenate(weights[0], channel_axis) if weights else None
    return dataclasses.replace(whole, operation=operation, weights=joined, bias=np.concatenate(biases))


def _with_factors(steps: Pipeline, multipliers: tuple[int, ...], shifts: tuple[int, ...]) -> Pipeline:
    """The output stage always starts with its scale."""
    assert isinstance(steps[0].operator, Scale)
    scale = dataclasses.replace(steps[0].operator, multiplier=multipliers, shift=shifts)
    return dataclasses.replace(steps[0], operator=scale), *steps[1:]


def _with_pads(operator: Primitive, axis: int, pads: tuple[int, int]) -> Primitive:
    if not isinstance(operator, ops.Convolution | PoolStage):
        return operator
    return dataclasses.replace(
        operator, pad=(*pads, *operator.pad[2:]) if axis == _HEIGHT else (*operator.pad[:2], *pads)
    )


def _pads(symbolic: SymbolicOperation, axis: int) -> tuple[int, ...]:
    return _windowed(symbolic).pad[2 * axis - 2 : 2 * axis]


def _advance(symbolic: SymbolicOperation, axis: int) -> int:
    """How far the window moves over the whole result."""
    return symbolic.result.shape[axis] * _windowed(symbolic).stride[axis - 1]


def _windowed(symbolic: SymbolicOperation) -> ops.Convolution | PoolStage:
    operator = symbolic.operation.core.operator
    assert isinstance(operator, ops.Convolution | PoolStage)
    return operator


def _rows(origins: np.ndarray, axis: int, start: int, end: int | None) -> np.ndarray:
    return origins[*[slice(None)] * axis, start:end]
