"""Replaces a computation's inputs with ones that aim at a corner of the datapath.

Random data seldom lands on a tie, and never on the largest sum. But an accumulator is linear in the
inputs, so the inputs that give a wanted value can be solved for. Other operators are searched.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from npu_sim.check.bounds import sum_bounds
from npu_sim.check.computation import BoundStage, Computation, unbound
from npu_sim.check.meter import Meter
from npu_sim.errors import UnpredictableError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, ops
from npu_sim.ir.fused import Pipeline
from npu_sim.ir.ops.sums import widen
from npu_sim.vectors.hits import ties_after, ties_of
from npu_sim.vectors.solver import Solver
from npu_sim.vectors.terms import is_linear

Stimulus = Literal["random", "ties", "saturation", "accumulator"]

_OUTPUTS_TRIED = 256
_TIES_TRIED = 8
_SEARCH_ELEMENTS = 1 << 18
_SEARCH_ROUNDS = (4, 256)


def aimed(
    computation: Computation, stimulus: Stimulus, datapath: Datapath, rng: np.random.Generator
) -> Computation:
    """Weights, multipliers and shifts stay the model's. Only "ties" moves a bias."""
    # A tile that lies wholly in the padding reads nothing.
    if stimulus == "random" or not all(math.prod(each.values.shape) for each in computation.inputs):
        return computation
    if is_linear(computation):
        return _LINEAR[stimulus](Solver(computation, datapath, rng))
    try:
        return _searched(computation, stimulus, datapath, rng)
    except UnpredictableError:  # Such as a divisor or an index, which cannot take any value.
        return computation


class _InverseRescale:
    """Inverts a first output step that is a rescale, or a run of stages: from outputs to accumulators."""

    def __init__(
        self, computation: Computation, real: np.ndarray, zero_point: np.ndarray | int, low: int, high: int
    ) -> None:
        """An unrounded output is (sum - zero_point) * real."""
        self._real, self._zero_point = np.broadcast_to(real, computation.shape[-1]), zero_point
        self._range, self.low, self.high = computation.operation.core.dtype.range, low, high

    @classmethod
    def of(cls, computation: Computation, datapath: Datapath) -> "_InverseRescale | None":
        after = computation.operation.after
        if not (after and computation.shape):
            return None
        if isinstance(rescale := after[0].operator, ops.Rescale):
            multipliers, shifts = rescale.factors_on(datapath)
            real = np.ldexp(np.maximum(multipliers, 1).astype(float), -shifts)
            result = rescale.meant_types(computation.operation.core.dtype)[1]
            return cls(
                computation, real, rescale.input_zp, *(end - rescale.output_zp for end in result.range)
            )
        line = _line_through(after) if computation.has_stages else None
        return line and cls(computation, line[0], -line[1] / line[0], *after[-1].dtype.range)

    def outputs(self, sums: np.ndarray) -> np.ndarray:
        return np.clip(np.floor((sums - self._zero_point) * self._real), self.low, self.high - 1)

    def sums_around(self, scaled: np.ndarray) -> np.ndarray:
        """For [rows, channels] unrounded results, the sums on either side of each, in four times the rows."""
        below = np.floor(scaled / self._real + self._zero_point % 1) + self._zero_point // 1
        around = np.concatenate([below + step for step in (0, 1, -1, 2)])
        return np.clip(around, *self._range).astype(np.int64)


def _line_through(stages: Pipeline) -> tuple[np.ndarray, np.ndarray] | None:
    """Each channel's slope and intercept, clamps aside. None with a table or an operand for each element."""
    slope, intercept = np.ones(1), np.zeros(1)
    for step in stages:
        operator, gain, offset = unbound(step.operator), np.ones(1), np.zeros(1)
        if isinstance(operator, ops.OperandStage):
            held = [step.operator.operand.values] if isinstance(step.operator, BoundStage) else []
            if any(each.shape[-1:] != (each.size,) for each in held):
                return None
            operand = operator.operand_of([widen(each) for each in held]).ravel()
            if operator.function == "add":
                offset = operand * 2.0**operator.shift
            elif operator.function == "multiply":
                gain = np.where(operand == 0, 1, operand) / 2.0**operator.shift
        elif isinstance(operator, ops.StageShift):
            gain /= 2.0**operator.shift
        elif isinstance(operator, ops.StageConvert):
            gain *= (operator.scale or 1) / 2.0**operator.shift
            offset -= operator.offset
        elif isinstance(operator, ops.StageTable):
            return None
        slope, intercept = slope * gain, (intercept + offset) * gain
    return slope, intercept


def _at_ties(solver: Solver) -> Computation:
    computation, datapath, rng = solver.computation, solver.datapath, solver.rng
    if not (scale := _InverseRescale.of(computation, datapath)):
        return _searched(computation, "ties", datapath, rng) if computation.has_stages else computation
    coordinates, channels = solver.coordinates(), computation.shape[-1]
    anchor = coordinates[0][:-1]
    sums = computation.accumulator(Context())[anchor].astype(np.int64)
    outputs = scale.outputs(sums) + np.arange(-_OUTPUTS_TRIED, _OUTPUTS_TRIED)[:, None]
    candidates = scale.sums_around(np.clip(outputs, scale.low, scale.high - 1) + 0.5)
    operation = computation.operation
    is_tie = ties_after(operation.after, candidates.astype(operation.core.dtype.numpy), datapath)
    # Where a multiplier allows no tie, the sums on either side of a step are the next best thing.
    ties = [np.unique(candidates[is_tie[:, c] | ~is_tie[:, c].any(), c]) for c in range(channels)]

    def near(channel: int, value: int) -> list[int]:
        closest = np.argsort(np.abs(ties[channel] - value))[:_TIES_TRIED]
        return rng.permutation(ties[channel][closest]).tolist()

    # One position's channels share their inputs, so only the bias can put them all on a tie.
    has_bias = isinstance(computation.operator, ops.Weighted) and not computation.has_stages
    if has_bias and computation.inputs[2].values.size == channels:
        bias = computation.inputs[2]
        moved = bias.values + np.array([near(c, sums[c])[0] - sums[c] for c in range(channels)])
        solver.start_from(computation.with_values({2: np.clip(moved, *bias.dtype.range)}))
        solver.hold_all((*anchor, channel) for channel in range(channels))
    for coordinate in coordinates:
        solver.set(coordinate, near(coordinate[-1], solver.sum_at(coordinate)))
    return solver.computation


def _at_saturation(solver: Solver) -> Computation:
    """Sums go in turn to the last value that fits, the first that does not, and as far out as they can."""
    computation = solver.computation
    shape = computation.inputs[0].values.shape
    solver.start_from(computation.with_values({0: solver.rng.choice([solver.low, solver.high], shape)}))
    scale, edges = _InverseRescale.of(computation, solver.datapath), np.zeros((0, 0))
    if scale:
        edges = scale.sums_around(np.array([[scale.high + 0.5], [scale.low - 0.5]]))[:4]
    for turn, coordinate in enumerate(solver.coordinates()):
        edge = turn % 6 - 2
        if not (scale and edge >= 0 and solver.set(coordinate, [int(edges[edge, coordinate[-1]])])):
            solver.push(coordinate, -1 if turn % 2 else 1)
    return solver.computation


def _at_largest_sum(solver: Solver) -> Computation:
    """Drive the sum with the widest bound to that bound, then the others as far as free inputs allow."""
    computation = solver.computation
    coordinates = solver.coordinates()
    if bounds := sum_bounds(computation):
        extremes = [(bounds[0].argmin(), -1), (bounds[1].argmax(), 1)]
        if bounds[1].max() >= -bounds[0].min() - 1:
            extremes.reverse()
        for at, sign in extremes:
            solver.push(tuple(map(int, np.unravel_index(at, computation.shape))), sign)
    for turn, coordinate in enumerate(coordinates):
        solver.push(coordinate, -1 if turn % 2 else 1)
    return solver.computation


_LINEAR: dict[Stimulus, Callable[[Solver], Computation]] = {
    "ties": _at_ties,
    "saturation": _at_saturation,
    "accumulator": _at_largest_sum,
}


def _searched(
    computation: Computation, stimulus: Stimulus, datapath: Datapath, rng: np.random.Generator
) -> Computation:
    """Random search, for a nonlinear operator. Inputs above 16 bits are intermediates, and are kept."""
    ranges = {
        at: each.dtype.range
        for at, each in enumerate(computation.inputs)
        if each.is_variable and each.dtype.is_integer and each.dtype.bits <= 16
    }
    shapes = {at: computation.inputs[at].values.shape for at in ranges}
    if not ranges:
        return computation
    if stimulus != "ties":
        ends = [{at: np.full(shapes[at], span[end]) for at, span in ranges.items()} for end in (0, 1)]
        mixed = {at: rng.choice(span, shapes[at]) for at, span in ranges.items()}
        candidates = [computation.with_values(values) for values in (mixed, *ends)]
        return max(candidates, key=lambda each: _extremity(each, stimulus, datapath))
    operator = computation.operator
    is_stages = computation.has_stages and isinstance(operator, ops.Identity)
    is_elementwise = is_stages or isinstance(operator, ops.Elementwise) or operator.name == "ELEMENTWISE"
    aligned = [at for at in ranges if is_elementwise and shapes[at] == computation.shape]
    best, hit = computation, ties_of(computation, datapath)
    largest = max(map(math.prod, shapes.values()))
    for _ in range(int(np.clip(_SEARCH_ELEMENTS // largest, *_SEARCH_ROUNDS))):
        drawn = {at: rng.integers(*ranges[at], shapes[at], endpoint=True) for at in aligned or ranges}
        # Each element of an elementwise operator that has found its tie keeps it.
        drawn |= {at: np.where(hit, best.inputs[at].values, drawn[at]) for at in aligned}
        found = ties_of(candidate := best.with_values(drawn), datapath)
        if found.sum() > hit.sum():
            best, hit = candidate, found
    return best


def _extremity(computation: Computation, stimulus: Stimulus, datapath: Datapath) -> int:
    meter = Meter(datapath)
    computation.output(meter)
    reading = meter.take()
    # Mixed inputs come first, and win unless they miss the corner altogether.
    return min(reading.saturated, 1) if stimulus == "saturation" else reading.bits
