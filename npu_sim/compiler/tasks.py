"""Tasks, which the planner schedules: one for each fused operation or copy, with the buffers that it uses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npu_sim.compiler.buffers import TensorAccess, TensorBuffer, aligned
from npu_sim.compiler.weights import ConstantWeights
from npu_sim.ir import DType, Layer, Primitive, Shape, ops
from npu_sim.ir.access import AccessPattern, AxisDependence, granules, reduced_axes
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Command, CommandStep, Dma

OUTPUT = -1
WEIGHTS = -2
"""A stream is one operand of a task. Inputs are numbered by position, and these number the other two."""
Streams = frozenset[int]


@dataclass(frozen=True, eq=False)
class TaskInput:
    source: TensorAccess | np.ndarray
    """A tensor in memory, or a scalar constant that is an immediate of the command."""
    steps: tuple[CommandStep, ...] = ()


@dataclass(frozen=True, eq=False)
class NpuTask:
    """A fused operation that the NPU runs, whole or in tiles."""

    layer: Layer
    operator: Primitive
    inputs: tuple[TaskInput, ...]
    weights: ConstantWeights | None
    dtype: DType
    steps: tuple[CommandStep, ...]
    output: TensorAccess
    table_loads: tuple[Dma, ...]

    @cached_property
    def maps(self) -> dict[int, TensorAccess]:
        """The input feature maps by position. Immediates and constant weights are left out."""
        return {
            at: each.source for at, each in enumerate(self.inputs) if isinstance(each.source, TensorAccess)
        }

    @cached_property
    def streams(self) -> dict[int, TensorAccess]:
        return self.maps | {OUTPUT: self.output}

    @property
    def reads(self) -> tuple[TensorAccess, ...]:
        return tuple(self.maps.values())

    @property
    def writes(self) -> tuple[TensorAccess, ...]:
        return (self.output,)

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shapes of all the operator's inputs, constant weights and bias included."""
        constants = [self.weights.shape, (self.weights.channels,)] if self.weights else []
        return [each.source.shape for each in self.inputs] + constants

    @cached_property
    def access_pattern(self) -> AccessPattern:
        return self.operator.access_pattern(self.shapes)

    def dependences_along(self, axis: int) -> list[AxisDependence]:
        return [dep for stream in self.maps for dep in self.access_pattern[stream] if dep.axis == axis]

    @cached_property
    def granules(self) -> Shape:
        return granules(self.access_pattern, self.output.shape)

    @cached_property
    def reduction_axes(self) -> dict[int, int]:
        """Each input's reduction axis. Float sums are never split, as that would change their rounding."""
        can_split = isinstance(self.operator, ops.Accumulating) and not self.dtype.is_float
        return reduced_axes(self.access_pattern) if can_split else {}

    @property
    def reduction_length(self) -> int:
        """The extent of the reduction axis, for a task that has `reduction_axes`."""
        return self.shapes[0][self.reduction_axes[0]]


@dataclass(frozen=True, eq=False)
class UntiledTask:
    """One command over whole tensors in any memory: a copy, a host operator or a sub-program."""

    layer: Layer
    reads: tuple[TensorAccess, ...]
    writes: tuple[TensorAccess, ...]
    command: Callable[[tuple[View, ...], tuple[View, ...]], Command]
    sram_bytes: int = 0
    """The SRAM that its sub-programs need."""

    @cached_property
    def arena(self) -> Region | None:
        if not self.sram_bytes:
            return None
        return Region(f"{self.layer.name}: arena", Memory.SRAM, aligned(self.sram_bytes))


Task = NpuTask | UntiledTask


@dataclass(frozen=True)
class Workload:
    """A graph's tasks in execution order. `can_spill` says that external memory is writable."""

    tasks: list[Task]
    inputs: list[TensorAccess]
    outputs: list[TensorAccess]
    can_spill: bool

    @cached_property
    def lifetimes(self) -> dict[TensorBuffer, range]:
        """For each buffer that the planner places, the tasks during which it must exist."""
        first = dict.fromkeys((access.buffer for access in self.inputs), 0)
        last = dict(first)
        for position, task in enumerate(self.tasks):
            for access in (*task.reads, *task.writes):
                first.setdefault(access.buffer, position)
                last[access.buffer] = position
        last |= dict.fromkeys((access.buffer for access in self.outputs), len(self.tasks))
        return {buffer: range(at, last[buffer] + 1) for buffer, at in first.items() if not buffer.pinned}
