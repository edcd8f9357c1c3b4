"""An NPU operation with its values, free of memory, so that it can be run again with changes."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, Primitive, Shape, Tensor, TensorType, ops
from npu_sim.ir.passes.fusion import Unit, steps_of
from npu_sim.kernels.assembly import Chain, Link
from npu_sim.machine.executor import Executed
from npu_sim.machine.memory import View
from npu_sim.machine.operation import Operation

_OUTPUT_STEPS = (ops.Rescale, ops.Table)


class Typed(NamedTuple):
    values: np.ndarray
    dtype: DType

    @classmethod
    def fitting(cls, values: np.ndarray, dtype: DType | None = None) -> "Typed":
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
    steps: Chain = ()
    is_variable: bool = False
    """Whether it is a feature map, which a stimulus may replace."""


@dataclass(frozen=True, eq=False)
class Computation:
    core: Link
    inputs: tuple[Input, ...]
    steps: Chain
    shape: Shape
    carried: np.ndarray | None = None
    """The sums that the operation before kept."""
    keeps: bool = False

    @property
    def operator(self) -> Primitive:
        return self.core.operator

    def with_values(self, replaced: Mapping[int, np.ndarray]) -> "Computation":
        inputs = tuple(
            dataclasses.replace(each, values=np.array(replaced[at], each.values.dtype))
            if at in replaced
            else each
            for at, each in enumerate(self.inputs)
        )
        return dataclasses.replace(self, inputs=inputs)

    def operands(self, context: Context) -> list[np.ndarray]:
        return [through(each.steps, each.values, context)[-1] for each in self.inputs]

    def accumulator(self, context: Context) -> np.ndarray:
        """The operator's result, before the output steps."""
        operands, operator = self.operands(context), self.operator
        result = TensorType(self.shape, self.core.dtype)
        context.layer = self.core.layer
        with np.errstate(all="ignore"):
            if not isinstance(operator, ops.Accumulating):
                return np.asarray(operator.compute(context, operands, result))
            sums = operator.accumulate(operands, result)
            sums = sums if self.carried is None else sums + self.carried
            return np.asarray(sums if self.keeps else operator.finish(context, sums, operands, result))

    def output(self, context: Context) -> np.ndarray:
        return through(self.steps, self.accumulator(context), context)[-1]

    def givens(self, datapath: Datapath) -> dict[str, Typed]:
        """What a testbench feeds to the design, with the parameters as `datapath` holds them."""
        given = {each.name: Typed(each.values, each.dtype) for each in self.inputs}
        if self.carried is not None:
            given["carried"] = Typed.fitting(self.carried, DType.INT48)
        for prefix, link in self.named_steps().items():
            given |= {f"{prefix}_{name}": each for name, each in _parameters(link.operator, datapath).items()}
        return given

    def results(self, context: Context) -> dict[str, Typed]:
        """What the design must make, in the order in which it is made."""
        made: dict[str, Typed] = {}
        for each in self.inputs:
            made |= _named(f"{each.name}_step", each.steps, through(each.steps, each.values, context))
        sums = self.accumulator(context)
        if self.keeps:
            return made | {"accumulator": Typed.fitting(sums, DType.INT48)}
        stages = through(self.steps, sums, context)
        if self.steps or isinstance(self.operator, ops.Accumulating):
            made["accumulator"] = Typed.fitting(sums, self.core.dtype)
        made |= _named("step", self.steps[:-1], stages)
        return made | {"output": Typed.fitting(stages[-1], (self.core, *self.steps)[-1].dtype)}

    def named_steps(self) -> dict[str, Link]:
        chains = {f"{each.name}_step": each.steps for each in self.inputs} | {"step": self.steps}
        return {f"{name}{at}": link for name, chain in chains.items() for at, link in enumerate(chain)}


def through(steps: Chain, values: np.ndarray, context: Context) -> list[np.ndarray]:
    """`values`, and then the result of each step."""
    stages = [values]
    for link in steps:
        context.layer = link.layer
        with np.errstate(all="ignore"):
            made = link.operator.compute(context, stages[-1:], TensorType(stages[-1].shape, link.dtype))
        stages.append(np.asarray(made))
    return stages


class Recorder:
    """Copies each operation that an observer is shown. It must be shown them all, for the kept sums."""

    def __init__(self) -> None:
        self._decoded: dict[Hashable, Any] = {}
        self._kept: np.ndarray | None = None

    def record(self, executed: Executed) -> Computation:
        command = executed.command
        operation = Operation(command, executed.storage, self._decoded)
        decoded, inputs = operation.decoded(), []
        for at, (values, steps) in enumerate(zip(operation.operands(), decoded.before, strict=True)):
            source = command.operands[at].source
            dtype = source.dtype if isinstance(source, View) else None
            name = _input_name(command.operator, at)
            inputs.append(Input(name, *Typed.fitting(values, dtype), steps, dtype is not None))
        if command.weights:
            inputs.append(Input("weights", *Typed.fitting(decoded.constants[0])))
        if command.records:
            inputs.append(Input("bias", *Typed.fitting(decoded.constants[-1], command.dtype)))
        carried = self._kept if command.resumes else None
        self._kept = executed.stages[0][1].copy() if command.keeps else None
        core, after = _split(decoded.chain, inputs[0].dtype if inputs else command.dtype)
        return Computation(core, tuple(inputs), after, command.output.shape, carried, command.keeps)


def of_unit(unit: Unit, values: Mapping[Tensor, np.ndarray]) -> Computation:
    """A whole layer, in the form that the compiler gives each of its tiles."""
    node, inputs = unit.core, []
    core, after = _split(tuple(map(Link.of, (node, *steps_of(unit.after)))), node.inputs[0].dtype)
    for at, (source, chain) in enumerate(zip(unit.inputs, unit.before, strict=True)):
        held = (values[source] if source.data is None else source.data).reshape(node.inputs[at].shape)
        steps = tuple(map(Link.of, steps_of(chain)))
        inputs.append(Input(_input_name(core.operator, at), held, source.dtype, steps, source.data is None))
    return Computation(core, tuple(inputs), after, node.output.shape)


def _split(chain: Chain, source: DType) -> tuple[Link, Chain]:
    """The operator and its steps. A rescale on its own is a step too, so it is written like any other."""
    if isinstance(chain[0].operator, _OUTPUT_STEPS):
        return Link(ops.Identity(), source, chain[0].layer), chain
    return chain[0], chain[1:]


def _input_name(operator: Primitive, position: int) -> str:
    if isinstance(operator, ops.Weighted):
        return ("input0", "weights", "bias")[position]
    return f"input{position}"


def _named(prefix: str, steps: Chain, stages: Sequence[np.ndarray]) -> dict[str, Typed]:
    return {f"{prefix}{at}": Typed.fitting(stages[at + 1], link.dtype) for at, link in enumerate(steps)}


def _parameters(operator: Primitive, datapath: Datapath) -> dict[str, Typed]:
    if isinstance(operator, ops.Rescale):
        multipliers, shifts = datapath.factors_for(*operator.factors, operator.rounding)
        return {
            "multiplier": Typed.fitting(np.atleast_1d(multipliers), DType.INT32),
            "shift": Typed.fitting(np.atleast_1d(shifts), DType.INT8),
        }
    if isinstance(operator, ops.Table):
        return {"table": Typed.fitting(operator.array_on(datapath))}
    # An Ethos-U's tables are the bytes of its table RAM.
    image = getattr(operator, "entries", b"")
    return {"table": Typed(np.frombuffer(image, np.uint8), DType.UINT8)} if image else {}


def _fits(values: np.ndarray, dtype: DType) -> bool:
    low, high = dtype.range
    return low <= int(values.min(initial=0)) and int(values.max(initial=0)) <= high
