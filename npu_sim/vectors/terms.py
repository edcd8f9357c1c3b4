"""The terms of one sum: which elements of the first input it reads, and what it multiplies them by."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npu_sim.check.computation import Computation
from npu_sim.ir import ops
from npu_sim.ir.access import AxisDependence, AxisKind
from npu_sim.ir.ops.sums import widen


class Terms(NamedTuple):
    positions: np.ndarray
    """In the flattened input."""
    weights: np.ndarray


def is_linear(computation: Computation) -> bool:
    """Whether each accumulator is a weighted sum of the first input's integers, plus a constant."""
    first = computation.inputs[0]
    is_plain = first.is_variable and first.dtype.is_integer and not any(computation.operation.before)
    is_bare_step = isinstance(computation.operator, ops.Identity) and first.values.shape == computation.shape
    return is_plain and (is_bare_step or isinstance(computation.operator, ops.Weighted | ops.MatMul))


def terms_of(computation: Computation, coordinate: Sequence[int]) -> Terms:
    operator, arrays = computation.operator, [each.values for each in computation.inputs]
    pattern = operator.access_pattern([each.shape for each in arrays])
    read = [_positions(each, coordinate) for each in pattern[0]]
    positions = np.ravel(np.ravel_multi_index(np.ix_(*(at[real] for at, real in read)), arrays[0].shape))
    if not isinstance(operator, ops.Weighted | ops.MatMul):
        return Terms(positions, np.ones(1, np.int64))
    box = tuple(range(at, at + 1) for at in coordinate)
    filters = arrays[1][np.ix_(*(each.span(box) for each in pattern[1]))]
    # Output channels that share an input channel, as with a depth multiplier, each have their own filter.
    filters = filters.reshape(*(len(at) for at, _ in read), -1)
    own = filters[..., coordinate[-1] % filters.shape[-1]][np.ix_(*(real for _, real in read))]
    return Terms(positions, widen(own, operator.weight_zp).ravel())


def _positions(each: AxisDependence, coordinate: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The input position of each term along one axis, and whether it is an element and not padding."""
    if each.axis is None:
        return np.arange(each.extent), np.ones(each.extent, bool)
    at, remainder = np.divmod(coordinate[each.axis] * each.step + np.array(each.taps), each.divisor)
    return at, (at >= 0) & (at < each.extent) & ((remainder == 0) | (each.kind is AxisKind.IDENTICAL))
