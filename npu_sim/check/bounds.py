"""The least and greatest sums that any input could give an operation."""

import dataclasses

import numpy as np

from npu_sim.check.computation import Computation, Input
from npu_sim.check.meter import Meter
from npu_sim.ethosu.arithmetic import PoolStage
from npu_sim.ir import Context, TensorType, ops
from npu_sim.ir.fused import Pipeline, run_steps
from npu_sim.ir.ops.sums import widen

Bounds = tuple[np.ndarray, np.ndarray]

_MONOTONIC = (ops.AvgPool2d, ops.ReduceSum, ops.Resize, PoolStage)


def sum_bounds(computation: Computation, resumed: Bounds | None = None) -> Bounds | None:
    """The bounds of each sum of products. With constant weights, some input reaches each of them.

    `resumed` are the bounds of the sums that the operation resumes, in place of their recorded values.
    """
    operation = computation.operation
    operator, result = computation.operator, TensorType(computation.shape, operation.core.dtype)
    bare: ops.Accumulating
    border = np.zeros((), np.int64)
    if isinstance(operator, ops.ArrayConv2d):
        # The pad value acts as a zero point whose share of each sum is added back.
        zero_points, bare = (operator.pad_value, 0), dataclasses.replace(operator, pad_value=0)
        border = operator.pad_value * computation.inputs[1].values.sum((1, 2, 3), np.int64)
    elif isinstance(operator, ops.Weighted):
        zero_points = operator.input_zp, operator.weight_zp
        bare = dataclasses.replace(operator, input_zp=0, weight_zp=0)
    elif isinstance(operator, ops.MatMul):
        zero_points, bare = (operator.a_zp, operator.b_zp), ops.MatMul()
    else:
        return None
    if result.dtype.is_float:
        return None
    data, weights, *biases = map(_value_range, computation.inputs, operation.before)
    # Interval arithmetic. Every input has the same range, so each weight is multiplied by its two ends,
    # and the operator then sums the least and the greatest products over an input of ones.
    least, most = (end - zero_points[0] for end in data)
    ends = [int(least.min(initial=0)), int(most.max(initial=0))]
    corners = [end * widen(each, zero_points[1]) for end in ends for each in weights]
    ones = np.ones(least.shape, np.int64)
    low, high = (bare.accumulate([ones, pick(corners, axis=0)], result) + border for pick in (np.min, np.max))
    extras = [] if operation.keeps_sums else biases
    if computation.partial_sums is not None:
        extras.append(resumed or (computation.partial_sums, computation.partial_sums))
    return low + sum(extra[0] for extra in extras), high + sum(extra[1] for extra in extras)


def worst_range(computation: Computation, bounds: Bounds | None) -> tuple[int, int] | None:
    """Over all of an operation's sums, given its `sum_bounds`. None if there is no rule for it."""
    if bounds:
        return int(bounds[0].min(initial=0)), int(bounds[1].max(initial=0))
    if not isinstance(computation.operator, _MONOTONIC) or computation.operation.core.dtype.is_float:
        return None
    meter, (data, *others) = Meter(), computation.inputs
    if any(each.is_variable for each in others):
        return None
    if computation.partial_sums is not None or computation.operation.keeps_sums:
        return None
    for end in data.dtype.range:
        computation.with_values({0: np.full(data.values.shape, end)}).accumulator(meter)
    reading = meter.take()
    return reading.lowest, reading.highest


def _value_range(operand: Input, steps: Pipeline) -> Bounds:
    """Each element's least and greatest value, as the operator sees it."""
    ends = operand.dtype.range if operand.is_variable else (operand.values, operand.values)
    filled = (np.broadcast_to(end, operand.values.shape).astype(operand.values.dtype) for end in ends)
    low, high = (widen(run_steps(steps, values, Context())) for values in filled)
    return low, high
