"""A fault: one mistake that a design could have, with the means to compute what the design would give."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from npu_sim.check.computation import Computation
from npu_sim.check.mismatch.evidence import Observation, Trial, mask_of
from npu_sim.fixedpoint.accumulator import wrap
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, Primitive, TensorType, WorkClass, ops
from npu_sim.ir.fused import Pipeline

Change = Callable[[np.ndarray], np.ndarray]
StepChange = Callable[[Any, Context, np.ndarray, TensorType], np.ndarray]
"""Computes a step in its operator's place, from the operator, context, input and result type."""


@dataclass(frozen=True, eq=False)
class Fault:
    text: str
    """A clause, such as "the bias is left out"."""
    replay: Callable[[Observation], np.ndarray | None]
    """What the design would give for this tensor. None if the fault does not touch it."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of a datapath that is this fault."""
    fitted: int = 0
    """How many values of each dump the fault takes from the dump, and so does not predict."""


def result_of(computation: Computation, datapath: Datapath, name: str) -> np.ndarray | None:
    made = computation.results(Context(datapath)).get(name)
    return made.values if made else None


def in_operation(text: str, change: Callable[[Computation], Computation | None]) -> Fault:
    """A fault that amounts to other operands or attributes."""

    def replay(seen: Observation) -> np.ndarray | None:
        if not seen.trial or seen.dtype.is_float or not (changed := change(seen.trial.computation)):
            return None
        return result_of(changed, seen.trial.datapath, seen.name)

    return Fault(text, replay)


def in_sums(text: str, change: Callable[[Trial], np.ndarray | None]) -> Fault:
    """A fault that gives other sums, which the output steps then take as they should."""

    def replay(seen: Observation) -> np.ndarray | None:
        trial = seen.trial
        if not trial or trial.sums.dtype.kind != "i" or (stop := trial.position_of(seen.name)) is None:
            return None
        if (sums := change(trial)) is None or np.array_equal(sums, trial.sums):
            return None
        operation = trial.computation.operation
        return trial.onwards(sums if operation.keeps_sums else wrap(sums, operation.core.dtype.bits), 0, stop)

    return Fault(text, replay)


def in_steps(text: str, *changes: tuple[type, StepChange]) -> Fault:
    """A fault in every step whose operator has one of these types."""

    def altered(steps: Pipeline) -> Pipeline:
        made = list(steps)
        for at, step in enumerate(steps):
            for kind, change in changes:
                if isinstance(step.operator, kind) and step.dtype.is_integer:
                    made[at] = replace(step, operator=_Altered(step.operator, change))
        return tuple(made)

    def replay(seen: Observation) -> np.ndarray | None:
        if not seen.trial:
            return None
        computation = seen.trial.steps
        operation = computation.operation
        before, after = tuple(map(altered, operation.before)), altered(operation.after)
        felt = (*after[: seen.trial.position_of(seen.name) or 0], *(step for each in before for step in each))
        if not any(isinstance(step.operator, _Altered) for step in felt):
            return None
        changed = replace(computation, operation=replace(operation, before=before, after=after))
        return result_of(changed, seen.trial.datapath, seen.name)

    return Fault(text, replay)


@dataclass(frozen=True, eq=False)
class _Altered(ops.Elementwise):
    name = "ALTERED"
    work = WorkClass.SIMPLE

    operator: Primitive
    change: StepChange

    def on_own_engine(self, context: Context) -> AbstractContextManager[None]:
        return self.operator.on_own_engine(context)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return self.change(self.operator, context, inputs[0], result).astype(result.dtype.numpy)


def stuck(values: np.ndarray, bit: int, level: int) -> np.ndarray:
    return values | 1 << bit if level else values & ~(1 << bit)


def as_register(values: np.ndarray, bits: int, is_unsigned: bool = False) -> np.ndarray:
    return values & mask_of(bits) if is_unsigned else wrap(values, bits)


def channel_mixups() -> dict[str, Change]:
    """The ways to fetch a per-channel parameter for the wrong channel, by what is then used."""

    def modulo(count: int) -> Change:
        return lambda values: values[..., np.arange(values.shape[-1]) % count]

    return {
        "the channel before": lambda values: np.roll(values, 1, -1),
        "the channel before, or the first its own": lambda v: np.concatenate([v[..., :1], v[..., :-1]], -1),
        "the channel after": lambda values: np.roll(values, -1, -1),
        "channel 0": modulo(1),
        **{f"its number modulo {1 << n}": modulo(1 << n) for n in range(1, 9)},
    }
