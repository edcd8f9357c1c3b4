"""Tasks, which the planner schedules: one for each job or copy, with the buffers that it uses."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from npu_sim.compiler.buffers import TensorAccess, TensorBuffer, aligned, whole
from npu_sim.compiler.weights import ConstantWeights
from npu_sim.ir import DType, Layer, Primitive, Shape, TensorType, ops
from npu_sim.ir.access import AccessPattern, Axes, AxisDependence, AxisKind, granules, reduced_axes
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Command, CommandStep, Dma
from npu_sim.machine.work import Work

OUTPUT = -1
WEIGHTS = -2
"""A stream is one operand of a task. Inputs are numbered by position, and these number the other two."""
Streams = frozenset[int]
PASSED_ON = -3
"""Stands among an operation's sources for the result of the operation before it, which is in no memory."""


@dataclass(frozen=True, eq=False)
class TaskInput:
    source: TensorAccess | np.ndarray
    """A tensor in memory, or a scalar constant that is an immediate of the command."""
    steps: tuple[CommandStep, ...] = ()


@dataclass(frozen=True, eq=False)
class EngineOperation:
    """What one engine does within a task. Each tile has one command for it."""

    layer: Layer
    engine: str
    operator: Primitive
    sources: tuple[int, ...]
    """For each operand besides constant weights, its position in the task's inputs, or PASSED_ON."""
    operand_bits: tuple[int, ...]
    """The width of each of those operands in memory."""
    passed_steps: tuple[CommandStep, ...]
    """The steps on the operand that is passed on to it."""
    access_pattern: AccessPattern
    dtype: DType
    """The type of the operator's result, before `steps`."""
    steps: tuple[CommandStep, ...]
    name: str
    result: TensorType
    can_split: bool
    """Whether partial sums give the same bits as one sum."""

    @cached_property
    def stream(self) -> Region:
        """What carries its result to the next operation."""
        return Region(f"{self.name}: stream", Memory.STREAM, aligned(self.result.nbytes))

    def passed_through(self, engine: str) -> "EngineOperation":
        """The operation by which a later engine only writes this one's result."""
        operator, result = ops.Identity(), self.result
        pattern, bits = operator.access_pattern([result.shape]), (8 * result.dtype.itemsize,)
        return EngineOperation(
            self.layer,
            engine,
            operator,
            (PASSED_ON,),
            bits,
            (),
            pattern,
            result.dtype,
            (),
            self.name,
            result,
            False,
        )


@dataclass(frozen=True)
class ReadToEnd(AxisDependence):
    """A window that ends before its input does, on an engine that takes in the rest all the same."""

    rest: int = field(kw_only=True)

    @classmethod
    def of(cls, own: AxisDependence, result: Shape) -> AxisDependence:
        rest = own.extent - own.span(whole(result)).stop if own.kind is AxisKind.WINDOWED else 0
        return cls(**vars(own), rest=rest) if rest else own

    def under(self, outputs: range) -> range:
        span = super().under(outputs)
        return range(span.start, self.extent) if span and span.stop + self.rest == self.extent else span

    def widest(self, tile: Shape) -> int:
        return min(super().widest(tile) + self.rest, self.extent)


@dataclass(frozen=True)
class PooledDependence(AxisDependence):
    """How an input is read for the result of a pool that follows its own operator."""

    own: AxisDependence = field(kw_only=True)
    pool: AxisDependence = field(kw_only=True)

    @classmethod
    def of(cls, own: AxisDependence, pool: AxisDependence) -> "PooledDependence":
        first, last = pool.first * own.step + own.first, pool.last * own.step + own.last
        step = own.step * pool.step
        return cls(AxisKind.WINDOWED, own.extent, own.axis, step, first, last, own=own, pool=pool)

    def under(self, outputs: range) -> range:
        return self.own.under(self.pool.under(outputs))

    def widest(self, tile: Shape) -> int:
        return self.own.widest((self.pool.widest(tile),) * len(tile))


class StreamUsage(NamedTuple):
    """The slot size and the DMA traffic of one stream. `runs` counts contiguous runs of bytes."""

    slot_bytes: int
    transfers: int
    total_bytes: float
    runs: float


@dataclass(frozen=True, eq=False)
class TaskForm:
    """What tasks share if they differ only in their values and buffers, with what is known of their tiles."""

    works: dict[tuple[int, Shape, Shape, int], Work] = field(default_factory=dict, repr=False)
    """By the operation's position, the shapes of its first operand and its result, and its overlap."""
    tilings: dict[Hashable, dict[int, StreamUsage]] = field(default_factory=dict, repr=False)
    """For each loop nest, what it makes of each feature map."""


@dataclass(frozen=True, eq=False)
class NpuTask:
    """A job that the NPU runs, whole or in tiles: one operation, or several that stream into one another."""

    operations: tuple[EngineOperation, ...]
    inputs: tuple[TaskInput, ...]
    """Those of all the operations, in their order."""
    weights: ConstantWeights | None
    """Those of the first operation."""
    output: TensorAccess
    table_loads: tuple[Dma, ...]
    form: TaskForm = field(default_factory=TaskForm)

    @cached_property
    def tiles(self) -> dict[Hashable, Any]:
        """The tiles that have been made of it. Many tilings and cascades share each."""
        return {}

    @property
    def layer(self) -> Layer:
        return self.operations[0].layer

    @property
    def operator(self) -> Primitive:
        return self.operations[0].operator

    @property
    def engine(self) -> str:
        return self.operations[0].engine

    @property
    def streamed(self) -> tuple[EngineOperation, ...]:
        """The operations that take the result of the one before them."""
        return self.operations[1:]

    @cached_property
    def has_fused_pool(self) -> bool:
        return any(isinstance(each.operator, ops.Pool) for each in self.streamed)

    def engine_of(self, stream: int) -> str:
        """The engine that reads an input or the weights, or that writes the output."""
        if stream in (OUTPUT, WEIGHTS) or len(self.operations) == 1:
            return self.operations[-1 if stream == OUTPUT else 0].engine
        return next(each.engine for each in self.operations if stream in each.sources)

    def reading(self, replacements: Mapping[TensorBuffer, TensorAccess]) -> "NpuTask":
        """The task with other accesses to these buffers, which it reads or writes whole."""
        inputs = list(self.inputs)
        for at, access in self.maps.items():
            inputs[at] = TaskInput(replacements.get(access.buffer, access), inputs[at].steps)
        return replace(self, inputs=tuple(inputs), output=replacements.get(self.output.buffer, self.output))

    @cached_property
    def maps(self) -> dict[int, TensorAccess]:
        """The input feature maps by position. Immediates and constant weights are left out."""
        return {
            at: each.source for at, each in enumerate(self.inputs) if isinstance(each.source, TensorAccess)
        }

    @cached_property
    def streams(self) -> dict[int, TensorAccess]:
        return self.maps | {OUTPUT: self.output}

    @cached_property
    def reads(self) -> tuple[TensorAccess, ...]:
        return tuple(self.maps.values())

    @property
    def writes(self) -> tuple[TensorAccess, ...]:
        return (self.output,)

    @cached_property
    def access_pattern(self) -> AccessPattern:
        """How each of the inputs is read for a box of the output."""
        pattern: AccessPattern = []
        for each in self.operations:
            if pattern and isinstance(each.operator, ops.Pool):
                pool = each.access_pattern[0]
                pattern = [tuple(_pooled(dep, pool) for dep in deps) for deps in pattern]
            pattern += [each.access_pattern[at] for at, source in enumerate(each.sources) if source >= 0]
        return pattern

    def dependences_along(self, axis: int) -> Axes:
        return tuple([dep for stream in self.maps for dep in self.access_pattern[stream] if dep.axis == axis])

    @cached_property
    def granules(self) -> Shape:
        return granules(self.operations[0].access_pattern, self.output.shape)

    @cached_property
    def reduction_axes(self) -> dict[int, int]:
        """The reduction axis of each operand of the first operation, if its sums can be split.

        Under a pool they are not, since a tile then has more sums than outputs.
        """
        first = self.operations[0]
        if not first.can_split or self.has_fused_pool:
            return {}
        return reduced_axes(first.access_pattern[: len(first.sources)])

    @property
    def reduction_length(self) -> int:
        """The extent of the reduction axis, for a task that has `reduction_axes`."""
        return self.inputs[0].source.shape[self.reduction_axes[0]]


def _pooled(own: AxisDependence, pool: tuple[AxisDependence, ...]) -> AxisDependence:
    if own.axis is None or pool[own.axis].kind is not AxisKind.WINDOWED:
        return own
    return PooledDependence.of(own, pool[own.axis])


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

    @property
    def has_fused_pool(self) -> bool:
        return any(isinstance(task, NpuTask) and task.has_fused_pool for task in self.tasks)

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
