"""A fused operation with a copy of its operands, so that it can be run again with other values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, Primitive, Shape, Tensor, TensorType, WorkClass, ops
from npu_sim.ir.fused import FusedOperation, Pipeline, Step, StepHook, StepResult
from npu_sim.ir.ops.staged import operand_type
from npu_sim.ir.passes.fusion import FusionGroup
from npu_sim.machine.executor import Executed
from npu_sim.machine.memory import View

_OUTPUT_STEPS = (ops.Rescale, ops.Table)
_REGISTERS = {"operand": DType.INT32, "offset": DType.INT32, "scale": DType.INT32, "shift": DType.INT8}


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
class BoundStage(ops.Elementwise):
    """A stage together with its operand from memory, which makes it a step like any other."""

    name = "BOUND_STAGE"
    work = WorkClass.SIMPLE

    operator: ops.ElementwiseStage
    operand: Input

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        operand = self.operand.values
        is_row = operand.shape[-1:] == (operand.size,)
        return self.operator.compute(context, [inputs[0], operand.ravel() if is_row else operand], result)


def unbound(operator: Primitive) -> Primitive:
    return operator.operator if isinstance(operator, BoundStage) else operator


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
        return cls(
            operation, tuple(inputs), command.output.shape, executed.partial_sums
        )._with_stage_as_step()

    @classmethod
    def of_unit(cls, unit: FusionGroup, values: Mapping[Tensor, np.ndarray]) -> "Computation":
        """A whole layer, in the form that the compiler gives each of its tiles."""
        operation, inputs = _with_core(unit.operation, unit.core.inputs[0].dtype), []
        for at, (source, seen) in enumerate(zip(unit.inputs, unit.core.inputs, strict=True)):
            held = (values[source] if source.data is None else source.data).reshape(seen.shape)
            name = _input_name(operation.core.operator, at)
            inputs.append(Input(name, held, source.dtype, is_variable=source.data is None))
        return cls(operation, tuple(inputs), unit.core.output.shape)._with_stage_as_step()

    def _with_stage_as_step(self) -> "Computation":
        core, after = self.operation.core, self.operation.after
        if not isinstance(core.operator, ops.ElementwiseStage):
            return self
        first, *operand = self.inputs
        step = replace(core, operator=BoundStage(core.operator, *operand)) if operand else core
        operation = FusedOperation(((),), Step(core.layer, ops.Identity(), first.dtype), (step, *after))
        return replace(self, operation=operation, inputs=(first,))

    @property
    def has_stages(self) -> bool:
        return any(isinstance(unbound(step.operator), ops.Staged) for step in self.operation.pipeline)

    def then(self, streamed: "Computation") -> "Computation | None":
        """With the stages that its result streams into. None if those are no mere steps, as a pool is not."""
        is_steps = streamed.has_stages and isinstance(streamed.operator, ops.Identity)
        if not (self.has_stages and is_steps and streamed.inputs[0].values.shape == self.shape):
            return None
        after = self.operation.after + streamed.operation.after
        return replace(self, operation=replace(self.operation, after=after))

    def with_stages(self, change: Callable[[ops.Staged], ops.Staged]) -> "Computation":
        core, *after = changed_stages(self.operation.pipeline, change)
        return replace(self, operation=replace(self.operation, core=core, after=tuple(after)))

    def on(self, datapath: Datapath) -> "Computation":
        """The same register values in another datapath's accumulators and stages of the same names."""

        def rebuilt(operator: ops.Staged) -> ops.Staged:
            own = datapath.of_engine(operator.engine)
            if isinstance(operator, ops.ArrayConv2d | ops.ArraySum):
                return replace(operator, accumulator=own.accumulator)
            assert isinstance(operator, ops.StageOperator)
            alike = (
                each
                for each in own.stages
                if (each.name, each.kind) == (operator.stage.name, operator.stage.kind)
            )
            return replace(operator, stage=next(alike, operator.stage))

        return self.with_stages(rebuilt)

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


def changed_stages(steps: Pipeline, change: Callable[[ops.Staged], ops.Staged]) -> Pipeline:
    def changed(operator: Primitive) -> Primitive:
        if isinstance(operator, BoundStage):
            return replace(operator, operator=cast(ops.ElementwiseStage, change(operator.operator)))
        return change(operator) if isinstance(operator, ops.Staged) else operator

    return tuple(replace(step, operator=changed(step.operator)) for step in steps)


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
    if isinstance(operator, BoundStage):
        operand = TypedArray(operator.operand.values, operator.operand.dtype)
        return {"operand": operand} | _parameters(operator.operator, datapath)
    if isinstance(operator, ops.StageTable):
        dtype = operand_type(operator.stage.operand_bits)
        tables = (TypedArray.fitting(np.array(table.entries), dtype) for table in operator.tables)
        return dict(zip(("table", "second_table"), tables, strict=False))
    if isinstance(operator, ops.ElementwiseStage):
        registers = {name: vars(operator).get(name) for name in _REGISTERS}
        return {
            name: TypedArray.fitting(np.array([value]), _REGISTERS[name])
            for name, value in registers.items()
            if value is not None
        }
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
