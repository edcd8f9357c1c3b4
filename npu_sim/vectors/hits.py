"""Coverage: counts the ties, saturated values and extreme sums that an operation's stimulus reaches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npu_sim.check.bounds import sum_bounds
from npu_sim.check.computation import Computation, changed_stages
from npu_sim.check.meter import Meter
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.stages import StageKind
from npu_sim.ir import Context, ops
from npu_sim.ir.fused import Pipeline, run_steps

# Each gives the nearest integer, so they differ only at a tie of their first or second rounding.
_NEAREST = (Rounding.SINGLE, Rounding.DOUBLE, Rounding.DOUBLE_UP, Rounding.HALF_AWAY, Rounding.HALF_EVEN)


@dataclass(frozen=True)
class Hits:
    ties: int = 0
    """Outputs that depend on how a rescale breaks ties."""
    saturated: int = 0
    """Values that were clipped to their type."""
    accumulator_bits: int = 0
    """The width of the widest sum; 0 without sums."""
    extreme_sums: int = 0
    """Sums of products that are as high, or as low, as any input could make them."""

    def __add__(self, other: "Hits") -> "Hits":
        totals = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return Hits(**totals | {"accumulator_bits": max(self.accumulator_bits, other.accumulator_bits)})


def count_hits(computation: Computation, datapath: Datapath) -> Hits:
    meter = Meter(datapath)
    sums = computation.accumulator(meter)
    run_steps(computation.operation.after, sums, meter)
    reading, extreme = meter.take(), 0
    if bounds := sum_bounds(computation):
        extreme = np.count_nonzero(((sums == bounds[0]) | (sums == bounds[1])) & (bounds[0] != bounds[1]))
    return Hits(int(ties_of(computation, datapath).sum()), reading.saturated, reading.bits, int(extreme))


def ties_of(computation: Computation, datapath: Datapath) -> np.ndarray:
    rescales = any(isinstance(step.operator, ops.Rescale) for step in computation.named_steps().values())
    if not (rescales or computation.has_stages):
        return np.zeros(computation.shape, bool)
    if any(computation.operation.before) or isinstance(computation.operator, ops.StagePool):
        return _disagree(
            [computation.with_stages(rule).output(context) for context, rule in _rules(datapath)]
        )
    return ties_after(computation.operation.after, computation.accumulator(Context(datapath)), datapath)


def ties_after(steps: Pipeline, accumulators: np.ndarray, datapath: Datapath) -> np.ndarray:
    return _disagree(
        [run_steps(changed_stages(steps, rule), accumulators, context) for context, rule in _rules(datapath)]
    )


def _rules(datapath: Datapath) -> list[tuple[Context, Callable[[ops.Staged], ops.Staged]]]:
    """For each way to break ties, a context that gives it to rescales, and what gives it to a stage."""
    return [(Context(replace(datapath, rounding=rule)), partial(_rounding_by, rule)) for rule in _NEAREST]


def _rounding_by(rule: Rounding, operator: ops.Staged) -> ops.Staged:
    if not isinstance(operator, ops.StageOperator) or operator.stage.kind == StageKind.RELU:
        return operator
    # A stage rounds once, so the two double roundings are, to it, the single one.
    once = Rounding.SINGLE if rule in (Rounding.DOUBLE, Rounding.DOUBLE_UP) else rule
    return replace(operator, stage=replace(operator.stage, rounding=once))


def _disagree(outputs: list[np.ndarray]) -> np.ndarray:
    return np.any([output != outputs[0] for output in outputs[1:]], axis=0)
