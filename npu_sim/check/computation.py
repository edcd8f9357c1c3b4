"""A fused operation with a copy of its operands, so that it can be run again with other values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, Primitive, Shape, Tensor, ops
from npu_sim.ir.fused import FusedOperation, Step, StepHook, StepResult
from npu_sim.ir.passes.fusion import FusionGroup
from npu_sim.machine.executor import Executed
from npu_sim.machine.memory import View

_OUTPUT_STEPS = (ops.Rescale, ops.Table)


class TypedArray(NamedTuple):
    values: np.ndarray
    dtype: DType

    @classmethod
    def fitting(cls, values: np.ndarray, dtype: DType | None = None) -> "TypedArray":
        """In `dtype` if that holds them, as a 40-bit bias beside 32-bit sums might not; else in their own."""
        values = np.array(values)
        if dtype is None or (dtype.is_integer and not _fits(values, dtype)):
            dtype = DType.from_numpy(values.dtype)
        return cls(values.astype(dtype.numpy, copy=False), dtype)


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    values: np.ndarray
    dtype: DType
    is_variable: bool = False
    """Whether it is a feature map, which a stimulus may replace."""


@dataclass(frozen=True, eq=False)
class Computation:
    operation: FusedOperation
    inputs: tuple[Input, ...]
    shape: Shape
    partial_sums: np.ndarray | None = None
    """The sums that the operation before kept, to which this one adds."""

    @classmethod
    def of_executed(cls, executed: Executed) -> "Computation":
        """One tile, as the executor shows it to an observer."""
        command, inputs = executed.command, []
        for at, (operand, values) in enumerate(zip(command.operands, executed.operands, strict=False)):
            dtype = operand.source.dtype if isinstance(operand.source, View) else None
            name = _input_name(command.operator, at)
            inputs.append(Input(name, *TypedArray.fitting(values, dtype), is_variable=dtype is not None))
        if command.weights:
            inputs.append(Input("weights", *TypedArray.fitting(executed.operands[len(inputs)])))
        if command.records:
            inputs.append(Input("bias", *TypedArray.fitting(executed.operands[-1], command.dtype)))
        operation = _with_core(executed.operation, inputs[0].dtype if inputs else command.dtype)
        return cls(operation, tuple(inputs), command.output.shape, executed.partial_sums)

    @classmethod
    def of_unit(cls, unit: FusionGroup, values: Mapping[Tensor, np.ndarray]) -> "Computation":
        """A whole layer, in the form that the compiler gives each of its tiles."""
        operation, inputs = _with_core(unit.operation, unit.core.inputs[0].dtype), []
        for at, (source, seen) in enumerate(zip(unit.inputs, unit.core.inputs, strict=True)):
            held = (values[source] if source.data is None else source.data).reshape(seen.shape)
            name = _input_name(operation.core.operator, at)
            inputs.append(Input(name, held, source.dtype, is_variable=source.data is None))
        return cls(operation, tuple(inputs), unit.core.output.shape)

    @property
    def operator(self) -> Primitive:
        return self.operation.core.operator

    def with_values(self, replaced: Mapping[int, np.ndarray]) -> "Computation":
        inputs = tuple(
            replace(each, values=np.array(replaced[at], each.values.dtype)) if at in replaced else each
            for at, each in enumerate(self.inputs)
        )
        return replace(self, inputs=inputs)

    def output(self, context: Context, hook: StepHook | None = None) -> np.ndarray:
        operands = [each.values for each in self.inputs]
        return self.operation.execute(context, operands, self.shape, self.partial_sums, hook)

    def accumulator(self, context: Context) -> np.ndarray:
        """The core's result, before the output steps."""
        return replace(self, operation=replace(self.operation, after=())).output(context)

    def givens(self, datapath: Datapath) -> dict[str, TypedArray]:
        """What a testbench feeds to the design, with the parameters as `datapath` holds them."""
        given = {each.name: TypedArray(each.values, each.dtype) for each in self.inputs}
        if self.partial_sums is not None:
            given["carried"] = TypedArray.fitting(self.partial_sums, DType.INT48)
        for prefix, step in self.named_steps().items():
            given |= {f"{prefix}_{name}": each for name, each in _parameters(step.operator, datapath).items()}
        return given

    def results(self, context: Context) -> dict[str, TypedArray]:
        """What the design must make, in the order in which it is made."""
        results: list[StepResult] = []
        self.output(context, results.append)
        names, keeps = list(self.named_steps()), self.operation.keeps_sums
        names.insert(len(names) - len(self.operation.after), "accumulator")
        made = {
            name: TypedArray.fitting(values, DType.INT48 if keeps and name == "accumulator" else step.dtype)
            for name, (step, values, _) in zip(names, results, strict=True)
        }
        if not keeps:
            # The last result is the output. A sum without output steps is given under both names.
            is_sum = not self.operation.after and isinstance(self.operator, ops.Accumulating)
            made["output"] = made[names[-1]] if is_sum else made.pop(names[-1])
        return made

    def named_steps(self) -> dict[str, Step[Primitive]]:
        """Every step but the core, in the order of execution."""
        prefixes = [*(f"{each.name}_step" for each in self.inputs), "step"]
        pipelines = zip(prefixes, (*self.operation.before, self.operation.after), strict=True)
        return {f"{prefix}{at}": step for prefix, steps in pipelines for at, step in enumerate(steps)}


def _with_core(operation: FusedOperation, source: DType) -> FusedOperation:
    """A lone rescale or table becomes an output step after an identity, and so is written like any other."""
    if not isinstance(operation.core.operator, _OUTPUT_STEPS):
        return operation
    return replace(
        operation, core=Step(operation.core.layer, ops.Identity(), source), after=operation.pipeline
    )


def _input_name(operator: Primitive, position: int) -> str:
    if isinstance(operator, ops.Weighted):
        return ("input0", "weights", "bias")[position]
    return f"input{position}"


def _parameters(operator: Primitive, datapath: Datapath) -> dict[str, TypedArray]:
    if isinstance(operator, ops.Rescale):
        multipliers, shifts = datapath.factors_for(*operator.factors, operator.rounding)
        return {
            "multiplier": TypedArray.fitting(np.atleast_1d(multipliers), DType.INT32),
            "shift": TypedArray.fitting(np.atleast_1d(shifts), DType.INT8),
        }
    if isinstance(operator, ops.Table):
        return {"table": TypedArray.fitting(operator.array_on(datapath))}
    # An Ethos-U's tables are the bytes of its table RAM.
    image = getattr(operator, "entries", b"")
    return {"table": TypedArray(np.frombuffer(image, np.uint8), DType.UINT8)} if image else {}


def _fits(values: np.ndarray, dtype: DType) -> bool:
    low, high = dtype.range
    return low <= int(values.min(initial=0)) and int(values.max(initial=0)) <= high
