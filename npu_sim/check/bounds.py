"""The least and greatest sums that any input could give an operation."""

import dataclasses

import numpy as np

from npu_sim.check.computation import Computation, Input, through
from npu_sim.check.meter import Meter
from npu_sim.ethosu.arithmetic import Pool
from npu_sim.ir import Context, TensorType, ops
from npu_sim.ir.ops.sums import widen

Bounds = tuple[np.ndarray, np.ndarray]

_MONOTONIC = (ops.AvgPool2d, ops.ReduceSum, ops.Resize, Pool)


def sum_bounds(computation: Computation, carried: Bounds | None = None) -> Bounds | None:
    """Each sum's own bounds, for a product. With constant weights, some input reaches each of them.

    `carried` are the bounds of the sums that the operation resumes, in place of their recorded values.
    """
    operator, result = computation.operator, TensorType(computation.shape, computation.core.dtype)
    bare: ops.Accumulating
    if isinstance(operator, ops.Weighted):
        zero_points = operator.input_zp, operator.weight_zp
        bare = dataclasses.replace(operator, input_zp=0, weight_zp=0)
    elif isinstance(operator, ops.MatMul):
        zero_points, bare = (operator.a_zp, operator.b_zp), ops.MatMul()
    else:
        return None
    if result.dtype.is_float:
        return None
    data, weights = computation.inputs[:2]
    # Each term is a product of two intervals. The first is the same for all, so it can be multiplied in.
    least, most = (end - zero_points[0] for end in _span(data))
    ends = [int(least.min(initial=0)), int(most.max(initial=0))]
    corners = [end * widen(each, zero_points[1]) for end in ends for each in _span(weights)]
    ones = np.ones(least.shape, np.int64)
    low, high = (bare.accumulate([ones, pick(corners, axis=0)], result) for pick in (np.min, np.max))
    extras = [_span(each) for each in computation.inputs[2:] if not computation.keeps]
    if computation.carried is not None:
        extras.append(carried or (computation.carried, computation.carried))
    return low + sum(extra[0] for extra in extras), high + sum(extra[1] for extra in extras)


def worst_range(computation: Computation, bounds: Bounds | None) -> tuple[int, int] | None:
    """Over all of an operation's sums, given its `sum_bounds`. None if there is no rule for it."""
    if bounds:
        return int(bounds[0].min(initial=0)), int(bounds[1].max(initial=0))
    if not isinstance(computation.operator, _MONOTONIC) or computation.core.dtype.is_float:
        return None
    meter, (data, *others) = Meter(), computation.inputs
    if any(each.is_variable for each in others):
        return None
    if computation.carried is not None or computation.keeps:
        return None
    for end in data.dtype.range:
        computation.with_values({0: np.full(data.values.shape, end)}).accumulator(meter)
    reading = meter.take()
    return reading.lowest, reading.highest


def _span(operand: Input) -> Bounds:
    """Each element's least and greatest value, as the operator sees it."""
    ends = operand.dtype.range if operand.is_variable else (operand.values, operand.values)
    filled = (np.broadcast_to(end, operand.values.shape).astype(operand.values.dtype) for end in ends)
    low, high = (widen(through(operand.steps, values, Context())[-1]) for values in filled)
    return low, high
