"""Runs a program command by command, through its memories."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from npu_sim.errors import ProgramError
from npu_sim.ir import Context, Primitive, TensorType
from npu_sim.ir.graph import outside_inputs
from npu_sim.machine.audit import audit
from npu_sim.machine.encodings import Encoded, Records
from npu_sim.machine.memory import View
from npu_sim.machine.program import (
    Branch,
    Call,
    Compute,
    Dma,
    Handover,
    HostCall,
    Loop,
    Operand,
    Program,
    ScaleByRecords,
    Step,
)
from npu_sim.machine.storage import Storage
from npu_sim.ops import Accumulating, Rescale
from npu_sim.ops.control_flow import check_iterations
from npu_sim.ops.interpreter import run_node

Decoded = TypeVar("Decoded")


@dataclass(frozen=True)
class Executed:
    """What one NPU operation saw and made. The arrays are valid only until the observer returns."""

    command: Compute
    inputs: list[np.ndarray]
    """The operator's inputs: the operands after their steps, then the weights and the bias."""
    stages: list[tuple[Primitive, np.ndarray]]
    """The operator and then each output step, with its result. Kept sums have no steps."""
    storage: Storage


Observer = Callable[[Executed], None]


class Machine:
    """A program loaded into its memories. State lasts from one run to the next."""

    def __init__(self, program: Program) -> None:
        audit(program)
        self.program = program
        self.storage = Storage(program.regions)
        self._kept_sums: np.ndarray | None = None
        self._by_content: dict[Hashable, Any] = {}
        self._callees = {
            callee: Machine(callee)
            for command in program.commands
            if isinstance(command, Handover)
            for callee in command.programs
        }

    def reset(self) -> None:
        self.storage.reset()

    def run(
        self, inputs: Sequence[np.ndarray], context: Context, observer: Observer | None = None
    ) -> list[np.ndarray]:
        self._write(self.program.inputs, inputs)
        with np.errstate(all="ignore"):
            for command in self.program.commands:
                if isinstance(command, Compute):
                    self._compute(command, context, observer)
                elif isinstance(command, Dma):
                    self.storage.write(command.destination, self.storage.read(command.source))
                elif isinstance(command, Handover):
                    results = self._hand_over(command, self._copies(command.reads), context, observer)
                    self._write(command.writes, results)
        return self._copies(self.program.outputs)

    def _compute(self, command: Compute, context: Context, observer: Observer | None) -> None:
        inputs = [self._operand(operand, context) for operand in command.operands]
        records = self._decode(command.records) if command.records else None
        if command.weights:
            inputs.append(self._decode(command.weights))
        if records:
            inputs.append(records.bias)
        context.layer = command.layer
        stages = [(command.operator, self._operate(command, inputs, context))]
        if not command.keeps:
            for step in command.steps:
                stages.append(self._apply(step, stages[-1][1], records, context))
        if observer:
            observer(Executed(command, inputs, stages, self.storage))
        if not command.keeps:
            self.storage.write(command.output, stages[-1][1])

    def _operate(self, command: Compute, inputs: Sequence[np.ndarray], context: Context) -> np.ndarray:
        operator, result = command.operator, TensorType(command.output.shape, command.dtype)
        if not (command.keeps or command.resumes):
            return np.asarray(operator.compute(context, inputs, result))
        if not isinstance(operator, Accumulating):
            raise ProgramError(f"{command.layer}: {operator.name} has no sums to keep or resume")
        sums = operator.accumulate(inputs, result)
        if command.resumes:
            if self._kept_sums is None or self._kept_sums.shape != sums.shape:
                raise ProgramError(f"{command.layer}: resumes sums that were not kept")
            sums = sums + self._kept_sums
        self._kept_sums = sums if command.keeps else None
        return sums if command.keeps else operator.finish(context, sums, inputs, result)

    def _operand(self, operand: Operand, context: Context) -> np.ndarray:
        values = self.storage.read(operand.source) if isinstance(operand.source, View) else operand.source
        for step in operand.steps:
            _, values = self._apply(step, values, None, context)
        return values

    def _apply(
        self, step: Step, values: np.ndarray, records: Records | None, context: Context
    ) -> tuple[Primitive, np.ndarray]:
        operator: Primitive
        if isinstance(step.action, Encoded):
            operator = self._decode(step.action)
        elif isinstance(step.action, ScaleByRecords):
            if records is None:
                raise ProgramError(f"{step.layer}: scales by records, but has none")
            operator = self._rescale_by(step.action.template, records)
        else:
            operator = step.action
        context.layer = step.layer
        return operator, np.asarray(operator.compute(context, [values], TensorType(values.shape, step.dtype)))

    def _rescale_by(self, template: Rescale, records: Records) -> Rescale:
        key = (template, records.multiplier, records.shift)
        if key not in self._by_content:
            self._by_content[key] = dataclasses.replace(
                template, multiplier=records.multiplier, shift=records.shift
            )
        return self._by_content[key]

    def _decode(self, encoded: Encoded[Decoded]) -> Decoded:
        """Buffers are reused, so the bytes are read every time and only their decoding is cached."""
        chunks = tuple(self.storage.read(view).tobytes() for view in encoded.ranges)
        key = (encoded.encoding, chunks)
        if key not in self._by_content:
            self._by_content[key] = encoded.encoding.decode(chunks)
        return self._by_content[key]

    def _hand_over(
        self, command: Handover, values: list[np.ndarray], context: Context, observer: Observer | None
    ) -> list[np.ndarray]:
        def call(program: Program, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
            return self._callees[program].run(arguments, context, observer)

        if isinstance(command, Call):
            return call(command.program, values)
        if isinstance(command, Branch):
            return call(command.then if values[0].item() else command.otherwise, values[1:])
        if isinstance(command, Loop):
            iterations = 0
            while call(command.condition, values)[0].item():
                iterations += 1
                check_iterations(command.layer, iterations)
                values = call(command.body, values)
            return values
        assert isinstance(command, HostCall)
        known = dict(zip(outside_inputs(command.nodes), values, strict=True))
        with context.on_host():
            for node in command.nodes:
                results = run_node(node, [known[tensor] for tensor in node.inputs], context)
                known.update(zip(node.outputs, results, strict=True))
        return [known[tensor] for tensor in command.nodes[-1].outputs]

    def _copies(self, views: Sequence[View]) -> list[np.ndarray]:
        return [self.storage.read(view).copy() for view in views]

    def _write(self, views: Sequence[View], values: Sequence[np.ndarray]) -> None:
        for view, value in zip(views, values, strict=True):
            self.storage.write(view, value)
