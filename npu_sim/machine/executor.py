"""Runs a program command by command, through its memories."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from npu_sim.errors import ProgramError
from npu_sim.ir import Context, Primitive
from npu_sim.ir.fused import FusedOperation, StepResult
from npu_sim.ir.graph import outside_inputs
from npu_sim.ir.ops.control_flow import run_loop
from npu_sim.ir.ops.interpreter import run_node
from npu_sim.kernels.policy import Policy, plain_seconds
from npu_sim.kernels.tuned import TunedOperations
from npu_sim.machine.audit import audit
from npu_sim.machine.memory import View
from npu_sim.machine.operation import BoundCompute
from npu_sim.machine.program import (
    Branch,
    Call,
    Command,
    Compute,
    Dma,
    HostCall,
    IndexedDma,
    Loop,
    Program,
    SynchronousCall,
)
from npu_sim.machine.storage import Storage


@dataclass(frozen=True)
class Executed:
    """The values of one NPU operation. The arrays are valid only until the observer returns."""

    command: Compute
    operation: FusedOperation
    operands: list[np.ndarray]
    """The feature maps and scalars as they were read, then the weights and the bias."""
    partial_sums: np.ndarray | None
    """The sums that it resumed."""
    results: list[StepResult]
    storage: Storage

    @property
    def inputs(self) -> list[np.ndarray]:
        """The operands after their steps, as the operator takes them."""
        last = {result.operand: result.values for result in self.results}
        return [last.get(position, values) for position, values in enumerate(self.operands)]

    @property
    def stages(self) -> list[tuple[Primitive, np.ndarray]]:
        """The operator and then each output step, with its result. Partial sums have no steps."""
        return [(step.operator, values) for step, values, operand in self.results if operand is None]


Observer = Callable[[Executed], None]


class Machine:
    """A program loaded into its memories. State lasts from one run to the next.

    `instruction_set` names the tuned kernels to use even for a small job. With `storage`, the program is
    part of another, whose memories and audit it shares.
    """

    def __init__(
        self, program: Program, instruction_set: str | None = None, storage: Storage | None = None
    ) -> None:
        if storage is None:
            audit(program)
            storage = Storage(program.regions)
        self.program, self.storage = program, storage
        by_content: dict[Hashable, Any] = {}
        self._operations = {
            command: BoundCompute(command, storage, by_content)
            for command in program.commands
            if isinstance(command, Compute)
        }
        self._transfers = {
            command: (storage.access(command.source), storage.access(command.destination))
            for command in program.commands
            if isinstance(command, Dma)
        }
        self.callees = {
            callee: type(self)(callee, instruction_set, storage if command.inline else None)
            for command in program.commands
            if isinstance(command, SynchronousCall)
            for callee in command.programs
        }
        self._partial_sums: np.ndarray | None = None
        self._policy = Policy(sum(map(_plain_seconds, self._operations)), instruction_set)
        self._tuned: TunedOperations | None = None

    def reset(self) -> None:
        self.storage.reset()

    def run(
        self, inputs: Sequence[np.ndarray], context: Context, observer: Observer | None = None
    ) -> list[np.ndarray]:
        # An observer or a metering context needs intermediate values, which the kernels never store.
        tuned = self._kernels() if observer is None and type(context) is Context else None
        self._write(self.program.inputs, inputs)
        with np.errstate(all="ignore"):
            for command in self.program.commands:
                self.execute(command, context, observer, tuned)
        return self._copies(self.program.outputs)

    def execute(
        self,
        command: Command,
        context: Context,
        observer: Observer | None = None,
        tuned: TunedOperations | None = None,
    ) -> None:
        """One of the program's commands."""
        if isinstance(command, Compute):
            bound = self._operations[command]
            bound.decode()
            if not (tuned and bound.run_tuned(tuned, context)):
                self._compute(bound, context, observer)
            if command.flag and not command.keeps:
                self.storage.write(command.flag, bound.output.read().flat[-1:] & 1)
        elif isinstance(command, IndexedDma):
            self._transfer_rows(command, context)
        elif isinstance(command, Dma):
            source, destination = self._transfers[command]
            destination.write(source.read())
        elif isinstance(command, SynchronousCall):
            results = self._call(command, self._copies(command.reads), context, observer)
            self._write(command.writes, results)

    def _transfer_rows(self, command: IndexedDma, context: Context) -> None:
        source, destination = self._transfers[command]
        table, indices = (
            (destination if command.scatters else source).read(),
            self.storage.read(command.indices),
        )
        planes, rows = table.shape[:2]
        context.layer = command.layer
        context.require((indices >= 0) & (indices < rows), indices, f"an index must be from 0 to {rows - 1}")
        chosen = np.arange(planes)[:, None], indices
        if command.scatters:
            table[chosen] = source.read()
            destination.write(table)
        else:
            destination.write(table[chosen])

    def _kernels(self) -> TunedOperations | None:
        if not self._tuned and (isa := self._policy.kernels_for(1)):
            self._tuned = TunedOperations(isa)
        return self._tuned

    def _compute(self, bound: BoundCompute, context: Context, observer: Observer | None) -> None:
        command, operands, results = bound.command, bound.operands(), list[StepResult]()
        if command.resumes and self._partial_sums is None:
            raise ProgramError(f"{command.layer}: resumes sums that were not kept")
        resumed = self._partial_sums if command.resumes else None
        values = bound.operation.execute(context, operands, command.output.shape, resumed, results.append)
        if command.keeps or command.resumes:
            self._partial_sums = values if command.keeps else None
        if observer:
            observer(Executed(command, bound.operation, operands, resumed, results, self.storage))
        if not command.keeps:
            bound.output.write(values)

    def _call(
        self, command: SynchronousCall, values: list[np.ndarray], context: Context, observer: Observer | None
    ) -> list[np.ndarray]:
        def call(program: Program, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
            return self.callees[program].run(arguments, context, observer)

        if isinstance(command, Call):
            return call(command.program, values)
        if isinstance(command, Branch):
            return call(command.then if values[0].item() else command.otherwise, values[1:])
        if isinstance(command, Loop):
            return run_loop(
                command.layer, partial(call, command.condition), partial(call, command.body), values
            )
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


def _plain_seconds(command: Compute) -> float:
    return plain_seconds(1 + len(command.steps), math.prod(command.output.shape), command.work.macs)
