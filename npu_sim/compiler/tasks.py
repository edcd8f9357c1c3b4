"""The pieces of work that the planner orders in memory: one for each unit that moves or computes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npu_sim.compiler.buffers import TensorAccess, TensorBuffer, aligned
from npu_sim.compiler.tiling import splitting
from npu_sim.compiler.weights import ConstantWeights
from npu_sim.ir import DType, Layer, Primitive, Shape
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Command, Dma, Step

OUTPUT = -1
WEIGHTS = -2
"""With the inputs' positions, these name the streams of data that a task can pass through SRAM."""


@dataclass(frozen=True, eq=False)
class TaskInput:
    source: TensorAccess | np.ndarray
    """A constant with one element travels in the command."""
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True, eq=False)
class NpuTask:
    """A unit that the NPU runs, whole or in tiles."""

    layer: Layer
    operator: Primitive
    inputs: tuple[TaskInput, ...]
    weights: ConstantWeights | None
    dtype: DType
    steps: tuple[Step, ...]
    output: TensorAccess
    table_loads: tuple[Dma, ...]

    @cached_property
    def maps(self) -> dict[int, TensorAccess]:
        """The inputs that are in memory, by position."""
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
        """Of all the operator's inputs, constant weights and bias included."""
        constants = [self.weights.shape, (self.weights.channels,)] if self.weights else []
        return [each.source.shape for each in self.inputs] + constants

    @cached_property
    def links(self) -> list[splitting.Links]:
        unsplit = [tuple(map(splitting.Link, shape)) for shape in self.shapes]
        return splitting.links(self.operator, self.shapes) or unsplit

    @cached_property
    def granules(self) -> Shape:
        return splitting.granules(self.operator, self.shapes, self.output.shape)

    @cached_property
    def summed_axes(self) -> dict[int, int]:
        """Empty for floats, whose sums are never split."""
        return {} if self.dtype.is_float else splitting.summed_axes(self.operator, len(self.output.shape))

    @property
    def reduction_length(self) -> int:
        """The extent of the axis along which sums are made in parts, for a task that has `summed_axes`."""
        return self.shapes[0][self.summed_axes[0]]


@dataclass(frozen=True, eq=False)
class UntiledTask:
    """One command over whole tensors in any memory: a copy, a host operator or a sub-program."""

    layer: Layer
    reads: tuple[TensorAccess, ...]
    writes: tuple[TensorAccess, ...]
    command: Callable[[tuple[View, ...], tuple[View, ...]], Command]
    sram_bytes: int = 0
    """What its sub-programs need."""

    @cached_property
    def arena(self) -> Region | None:
        if not self.sram_bytes:
            return None
        return Region(f"{self.layer.name}: arena", Memory.SRAM, aligned(self.sram_bytes))


Task = NpuTask | UntiledTask


@dataclass(frozen=True)
class Workload:
    """A graph as tasks."""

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
