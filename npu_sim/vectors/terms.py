"""The terms of one sum: which elements of the first input it reads, and what it multiplies them by."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npu_sim.check.computation import Computation
from npu_sim.ir import ops
from npu_sim.ir.ops.sums import widen


class Terms(NamedTuple):
    positions: np.ndarray
    """In the flattened input."""
    weights: np.ndarray


def is_linear(computation: Computation) -> bool:
    """Whether each accumulator is a weighted sum of the first input's integers, plus a constant."""
    first = computation.inputs[0]
    is_plain = first.is_variable and first.dtype.is_integer and not any(e.steps for e in computation.inputs)
    is_bare_step = isinstance(computation.operator, ops.Identity) and first.values.shape == computation.shape
    return is_plain and (is_bare_step or isinstance(computation.operator, ops.Weighted | ops.MatMul))


def terms_of(computation: Computation, coordinate: Sequence[int]) -> Terms:
    operator, shape = computation.operator, computation.inputs[0].values.shape
    if isinstance(operator, ops.Weighted):
        return _window_terms(operator, shape, computation.inputs[1].values, coordinate)
    if isinstance(operator, ops.MatMul):
        batch, row, column = coordinate
        first = np.ravel_multi_index((batch, row, 0), shape)
        weights = widen(computation.inputs[1].values[batch, :, column], operator.b_zp)
        return Terms(first + np.arange(shape[2]), weights)
    return Terms(np.array([np.ravel_multi_index(coordinate, shape)]), np.ones(1, np.int64))


def _window_terms(
    operator: ops.Weighted, shape: Sequence[int], weights: np.ndarray, coordinate: Sequence[int]
) -> Terms:
    batch, *place, channel = coordinate
    taps, sources = [], []
    for axis, count in enumerate(operator.kernel(weights.shape)):
        source, hits = _sources(operator, axis, place[axis], np.arange(count))
        seen = np.flatnonzero(hits & (source >= 0) & (source < shape[1 + axis]))
        taps.append(seen)
        sources.append(source[seen])
    if isinstance(operator, ops.DepthwiseConv2d):
        read, copy = divmod(channel, weights.shape[3])
        channels, filter_ = np.array([read]), weights[:, :, read, copy, None]
    else:
        channels, filter_ = np.arange(shape[-1]), weights[channel]
    positions = np.ravel_multi_index(np.ix_(np.array([batch]), *sources, channels), shape)
    return Terms(np.ravel(positions), widen(filter_[np.ix_(*taps)], operator.weight_zp).ravel())


def _sources(operator: ops.Weighted, axis: int, at: int, taps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The input position that each tap sees, and whether it falls on one."""
    if isinstance(operator, ops.TransposeConv2d):
        source, between = np.divmod(at - operator.out_pad[2 * axis] - taps, operator.stride[axis])
        return source, between == 0
    assert isinstance(operator, ops.Convolution)
    source = at * operator.stride[axis] - operator.pad[2 * axis] + taps * operator.dilation[axis]
    return source, np.ones(len(taps), bool)
