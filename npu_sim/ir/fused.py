"""The fused operation: steps on each operand, a core operator, and steps on its result.

It is what an NPU does between reading memory and writing it. The graph's fusion groups and a program's
commands both reduce to it, and `FusedOperation.execute` defines the bits that every kernel must match.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from npu_sim.errors import ProgramError
from npu_sim.ir import Context, DType, Layer, Primitive, Shape, TensorType
from npu_sim.ir.ops import Accumulating

Operator_co = TypeVar("Operator_co", covariant=True)


@dataclass(frozen=True)
class Step(Generic[Operator_co]):
    """An operator, the type of its result, and the layer that its hazards are reported against."""

    layer: Layer
    operator: Operator_co
    """A `Primitive`, except in a command, where its constants may still have to be read from memory."""
    dtype: DType


Pipeline = tuple[Step[Primitive], ...]
"""Steps that each take the result of the one before."""


class StepResult(NamedTuple):
    step: Step[Primitive]
    values: np.ndarray
    operand: int | None = None
    """The position of the operand whose step this is. None for the core and the steps after it."""


StepHook = Callable[[StepResult], None]


@dataclass(frozen=True)
class FusedOperation:
    before: tuple[Pipeline, ...]
    """The steps on each operand of the core."""
    core: Step[Primitive]
    after: Pipeline = ()
    keeps_sums: bool = False
    """The result is the core's exact partial sums, without bias, for a later operation to add to."""

    @property
    def pipeline(self) -> Pipeline:
        """The core and the steps on its result."""
        return self.core, *self.after

    def execute(
        self,
        context: Context,
        operands: Sequence[np.ndarray],
        shape: Shape,
        partial_sums: np.ndarray | None = None,
        hook: StepHook | None = None,
    ) -> np.ndarray:
        """The result, which has `shape`. `hook` is shown the result of every step, in the order of execution.

        The core adds to `partial_sums`, if an earlier operation kept any.
        """
        inputs = [
            run_steps(steps, values, context, hook, position)
            for position, (steps, values) in enumerate(zip(self.before, operands, strict=True))
        ]
        context.layer = self.core.layer
        with np.errstate(all="ignore"), self.core.operator.on_own_engine(context):
            values = np.asarray(self._core(context, inputs, TensorType(shape, self.core.dtype), partial_sums))
        if hook:
            hook(StepResult(self.core, values))
        return run_steps(self.after, values, context, hook)

    def _core(
        self, context: Context, inputs: list[np.ndarray], result: TensorType, partial_sums: np.ndarray | None
    ) -> np.ndarray:
        operator = self.core.operator
        if partial_sums is None and not self.keeps_sums:
            return operator.compute(context, inputs, result)
        if not isinstance(operator, Accumulating):
            raise ProgramError(f"{self.core.layer}: {operator.name} has no sums to keep or resume")
        sums = operator.accumulate(inputs, result)
        if partial_sums is not None:
            if partial_sums.shape != sums.shape:
                raise ProgramError(f"{self.core.layer}: resumes sums that were not kept")
            sums = sums + partial_sums
        return sums if self.keeps_sums else operator.finish(context, sums, inputs, result)


def run_steps(
    steps: Pipeline,
    values: np.ndarray,
    context: Context,
    hook: StepHook | None = None,
    operand: int | None = None,
) -> np.ndarray:
    """Pass values through steps that have one input and keep its shape. `operand` is only for the hook."""
    for step in steps:
        context.layer = step.layer
        with np.errstate(all="ignore"), step.operator.on_own_engine(context):
            values = np.asarray(
                step.operator.compute(context, [values], TensorType(values.shape, step.dtype))
            )
        if hook:
            hook(StepResult(step, values, operand))
    return values
