"""Finds the tasks that are alike, so that the planner studies a repeated layer or block only once.

Tasks have one form if they differ only in their values, their buffers and their compressed weights' sizes.
They are twins if those sizes agree too. Twins take the same cycles, however they are run.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable
from functools import cache

from npu_sim.compiler.buffers import TensorAccess
from npu_sim.compiler.geometry import activation_of
from npu_sim.compiler.tasks import EngineOperation, NpuTask, Task, TaskForm, Workload
from npu_sim.ir import ops
from npu_sim.ir.ops.staged import StageShift
from npu_sim.machine.memory import ALIGNMENT


def with_shared_forms(workload: Workload) -> Workload:
    forms: dict[Hashable, TaskForm] = defaultdict(TaskForm)

    def shared(task: Task) -> Task:
        return dataclasses.replace(task, form=forms[_traits(task)]) if isinstance(task, NpuTask) else task

    return dataclasses.replace(workload, tasks=list(map(shared, workload.tasks)))


class Twins:
    """The first task that is met stands for all that are like it."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, NpuTask] = {}
        self.first = cache(self._first)

    def _first(self, task: NpuTask) -> NpuTask:
        return self._firsts.setdefault((task.form, task.weights and task.weights.compressed_sizes), task)

    def first_of_form(self, task: NpuTask) -> NpuTask:
        """It answers for the others only where the weights' sizes do not matter."""
        return self._firsts.setdefault(task.form, task)


def _traits(task: NpuTask) -> Hashable:
    """All that tiling, code generation and the timing model read of a task."""
    inputs = (
        (_layout(each.source) if isinstance(each.source, TensorAccess) else None, bool(each.steps))
        for each in task.inputs
    )
    return (
        tuple(map(_operation_traits, task.operations)),
        tuple(inputs),
        _layout(task.output),
        task.weights and task.weights.layout,
        tuple(load.source.shape for load in task.table_loads),
    )


def _operation_traits(operation: EngineOperation) -> Hashable:
    operators = (operation.operator, *(step.operator for step in operation.steps))
    stages = (each for each in operators if isinstance(each, ops.StageOperator))
    return (
        operation.engine,
        type(operation.operator),
        operation.operator.work,
        tuple((each.stage.name, isinstance(each, StageShift) and not each.shift) for each in stages),
        activation_of(operation),
        operation.sources,
        operation.operand_bits,
        bool(operation.passed_steps),
        tuple(operation.access_pattern),
        operation.dtype,
        operation.result,
        operation.can_split,
    )


def _layout(access: TensorAccess) -> Hashable:
    return access.shape, access.dtype, access.strides, access.offset % ALIGNMENT, access.brick_stride
