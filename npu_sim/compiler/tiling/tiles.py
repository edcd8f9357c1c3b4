"""Tiles, each one box of a task's output, and tilings: loop nests of tiles, with the traffic they cause."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from npu_sim.compiler.buffers import aligned, cut_axis, extents
from npu_sim.compiler.geometry import describe
from npu_sim.compiler.tasks import OUTPUT, PASSED_ON, WEIGHTS, NpuTask, StreamUsage
from npu_sim.compiler.weights import WeightChunk
from npu_sim.ir import Primitive, Shape
from npu_sim.ir.access import Box
from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.caching import cached_property
from npu_sim.machine.memory import ALIGNMENT, Region, View
from npu_sim.machine.program import CommandStep, Compute, Operand, TileOf
from npu_sim.machine.timing.block_config import with_best_block
from npu_sim.machine.work import Work
from npu_sim.target.schema import Target

# Tiles of one task do not read each other's results, so they may overlap as far as an NPU allows.
_FULL_OVERLAP = 3
REDUCTION_AXIS = -1
_Value = TypeVar("_Value")


class _TileOperation(NamedTuple):
    """What a tile makes of one of its task's operations."""

    operator: Primitive
    steps: tuple[CommandStep, ...]
    tile_of: TileOf


class TaskTile:
    """`part` is the part of the reduction axis that it adds to partial sums, or None for all of it."""

    def __init__(self, task: NpuTask, box: Box, part: range | None = None) -> None:
        self.task, self.box, self.part = task, box, part
        self.is_partial = part is not None and part.stop < task.reduction_length
        sources = [[dep.span(box) for dep in deps] for deps in task.access_pattern]
        if part is not None:
            for position, axis in task.reduction_axes.items():
                sources[position][axis] = part
        self.sources: list[Box] = list(map(tuple, sources))
        """The box of each of the task's inputs, halo included."""
        self.results = [box]
        """The box that each operation computes. Before a pool, that includes the pool's halo."""
        for each in reversed(task.streamed):
            deps = each.access_pattern[each.sources.index(PASSED_ON)]
            self.results.insert(0, tuple(dep.span(self.results[0]) for dep in deps))
        self.shapes = extents(self.sources[0]), extents(self.results[0])
        """Those of the first operation's first operand and of its result."""
        self._views: dict[tuple[int, Region], View] = {}

    @classmethod
    def of(cls, task: NpuTask, box: Box, part: range | None = None) -> "TaskTile":
        """The same object each time, so that what is known of the tile is worked out once."""
        tile: TaskTile | None = task.tiles.get((box, part))
        return tile or task.tiles.setdefault((box, part), cls(task, box, part))

    @cached_property
    def chunk(self) -> WeightChunk | None:
        return self.task.weights.chunk(self.box[-1], self.part) if self.task.weights else None

    def box_of(self, stream: int) -> Box:
        return self.box if stream == OUTPUT else self.sources[stream]

    def view(self, stream: int, region: Region) -> View:
        """Its part of a feature map whose buffer lies in `region`."""
        if (view := self._views.get((stream, region))) is None:
            view = self._views[stream, region] = self.task.streams[stream].view_in(
                region, self.box_of(stream)
            )
        return view

    @cached_property
    def _operations(self) -> list[_TileOperation]:
        return [
            _TileOperation(
                operation.operator.for_tile(box, self._source_of(index), operation.access_pattern[0]),
                tuple([_for_channels(step, box) for step in operation.steps]),
                TileOf(operation.name, operation.result.shape, tuple([span.start for span in box])),
            )
            for index, (operation, box) in enumerate(zip(self.task.operations, self.results, strict=True))
        ]

    def _source_of(self, index: int) -> Box:
        """The box of an operation's first operand."""
        first = self.task.operations[index].sources[0]
        return self.results[index - 1] if first == PASSED_ON else self.sources[first]

    def work(self) -> Work:
        """That of the first operation, without a block."""
        return describe(self.task, self.task.operations[0], *self.shapes)

    def computes(
        self,
        target: Target,
        views: Mapping[int, View],
        weights_in: Region | None,
        follows_own_task: bool = False,
    ) -> list[Compute]:
        """The tile's chain of commands, which ends at the first while that only keeps partial sums.

        `views` has one for each stream; `weights_in` holds a copy of its weights.
        """
        task, chunk = self.task, self.chunk
        operations = task.operations[:1] if self.is_partial else task.operations
        overlap, commands = _FULL_OVERLAP if follows_own_task else 0, list[Compute]()
        for index, operation in enumerate(operations):
            shapes = (extents(self._source_of(index)), extents(self.results[index])) if index else self.shapes
            work = blocked_work(task, index, *shapes, overlap, target)
            if operation is not operations[-1]:
                work = work.but(chained=True)
            operands = tuple([self._operand(at, views, operation.passed_steps) for at in operation.sources])
            if operation is task.operations[-1]:
                output = views[OUTPUT]
            else:
                output = View.dense(operation.stream, 0, shapes[1], operation.result.dtype)
                views = {**views, PASSED_ON: output}
            weights, records = (
                chunk.read_from(weights_in or chunk.region) if chunk and not index else (None, None)
            )
            operator, steps, tile_of = self._operations[index]
            commands.append(
                Compute(
                    operation.layer,
                    operator,
                    operands,
                    operation.dtype,
                    steps,
                    output,
                    work,
                    weights,
                    records,
                    resumes=not index and self.part is not None and self.part.start > 0,
                    keeps=self.is_partial,
                    tile_of=tile_of,
                )
            )
        return commands

    def _operand(self, at: int, views: Mapping[int, View], passed_steps: tuple[CommandStep, ...]) -> Operand:
        if at == PASSED_ON:
            return Operand(views[at], passed_steps)
        source, steps = self.task.inputs[at].source, self.task.inputs[at].steps
        return Operand(source if isinstance(source, np.ndarray) else views[at], steps)


def blocked_work(task: NpuTask, index: int, data: Shape, result: Shape, overlap: int, target: Target) -> Work:
    """That of the task's operation at `index`, with its block, for this first operand and result."""
    known, key = task.form.works, (index, data, result, overlap)
    if key not in known:
        if overlap:
            known[key] = blocked_work(task, index, data, result, 0, target).but(block_dependency=overlap)
        else:
            known[key] = with_best_block(describe(task, task.operations[index], data, result), target)
    return known[key]


def _for_channels(step: CommandStep, box: Box) -> CommandStep:
    if not isinstance(step.operator, Primitive):
        return step
    operator = step.operator.for_tile(box, box, ())
    return step if operator is step.operator else replace(step, operator=operator)


@dataclass(frozen=True, eq=False)
class Tiling:
    task: NpuTask
    shape: Shape
    channels_first: bool = True
    """The channel loop is outermost, so that each chunk of weights is fetched once."""
    terms: int | None = None
    """The tile size along the reduction axis, or None if that axis is not split."""
    prefetched: int = 0
    """The first tile has this many channels, whose weights were prefetched into SRAM."""

    @cached_property
    def nest(self) -> tuple[Hashable, ...]:
        """Equal for tilings that differ at most in their tasks' values and buffers."""
        return self.task.form, self.shape, self.channels_first, self.terms, self.prefetched

    @cached_property
    def first_spans(self) -> list[int]:
        """For each axis, the length of an irregular first tile, or 0 if it has none."""
        return [0] * (len(self.shape) - 1) + [self.prefetched]

    @cached_property
    def cuts(self) -> list[list[range]]:
        """The tiles' spans along each axis of the output."""
        return list(map(cut_axis, self.task.output.shape, self.shape, self.first_spans))

    @cached_property
    def loops(self) -> dict[int, int]:
        """The trip count of each loop by axis, outermost first."""
        output = self.task.output.shape
        counts = list(map(ceil_div, output, self.shape))
        if self.prefetched:
            counts[-1] = 1 + ceil_div(output[-1] - self.prefetched, self.shape[-1])
        axes = list(range(len(counts)))
        loops = {axis: counts[axis] for axis in (axes[-1:] + axes[:-1] if self.channels_first else axes)}
        if self.terms:
            loops[REDUCTION_AXIS] = ceil_div(self.task.reduction_length, self.terms)
        return loops

    @cached_property
    def count(self) -> int:
        return math.prod(self.loops.values())

    @property
    def largest(self) -> Shape:
        return (*self.shape[:-1], max(self.shape[-1], self.prefetched)) if self.prefetched else self.shape

    def tiles(self) -> Iterator[TaskTile]:
        return (TaskTile.of(self.task, box, part) for box, part in self.boxes())

    def boxes(self) -> Iterator[tuple[Box, range | None]]:
        """Each tile's box of the output and part of the reduction axis, in the order in which they run."""
        for spans in self._product(lambda axis, span: span):
            box, part = (spans[:-1], spans[-1]) if self.terms else (spans, None)
            yield (*box[1:], *box[:1]) if self.channels_first else box, part

    def contents(self, stream: int) -> Iterator[Hashable]:
        """For each tile, a value that is equal for those with the same part of a stream."""
        task, channels = self.task, len(self.shape) - 1

        def along(axis: int, span: range) -> Hashable:
            if stream == OUTPUT:
                return None if axis == REDUCTION_AXIS else span
            if stream == WEIGHTS:
                return span if axis in (channels, REDUCTION_AXIS) else None
            return tuple([source for _, source in _sources_along(task, stream, axis, span)])

        return self._product(along)

    def kinds(self) -> Iterator[Hashable]:
        """For each tile, a value that is equal for those with the same shapes, alignments and sizes."""
        task, channels, numbers = self.task, len(self.shape) - 1, dict[Hashable, int]()

        def along(axis: int, span: range) -> int:
            kind: list[Hashable] = [len(span), span if task.has_fused_pool else None]
            for stream, access in task.streams.items():
                for at, source in _sources_along(task, stream, axis, span):
                    kind += len(source), source.start * access.strides[at] % ALIGNMENT
            if axis == REDUCTION_AXIS:
                kind += span.start > 0, span.stop < task.reduction_length
            elif axis == channels and task.weights:
                kind += task.weights.encoded_bytes(span, self.terms), span.start < self.prefetched
            return numbers.setdefault(tuple(kind), len(numbers))

        return self._product(along)

    def _product(self, along: Callable[[int, range], _Value]) -> Iterator[tuple[_Value, ...]]:
        """For each tile, what `along` gives for its span in each loop, outermost first."""
        parts = cut_axis(self.task.reduction_length, self.terms) if self.terms else []
        cuts = ((axis, parts if axis == REDUCTION_AXIS else self.cuts[axis]) for axis in self.loops)
        return itertools.product(*[[along(axis, span) for span in spans] for axis, spans in cuts])

    def usage(self, stream: int) -> StreamUsage:
        if stream == WEIGHTS:
            return self._weight_usage
        known = self._map_usages
        if stream not in known:
            known[stream] = self._map_usage(stream)
        return known[stream]

    @cached_property
    def _map_usages(self) -> dict[int, StreamUsage]:
        return self.task.form.tilings.setdefault(self.nest[1:], {})

    def _map_usage(self, stream: int) -> StreamUsage:
        task, largest = self.task, self.largest
        if stream == OUTPUT:
            access, box, follows = task.output, list(largest), set(range(len(largest)))
        else:
            access, deps = task.maps[stream], task.access_pattern[stream]
            box = [dep.widest(largest) for dep in deps]
            follows = {dep.axis for dep in deps if dep.axis is not None}
            if self.terms and stream in task.reduction_axes:
                box[task.reduction_axes[stream]] = self.terms
                follows.add(REDUCTION_AXIS)
        size, transfers = access.tile_bytes(box), self._transfers(follows)
        # Tiles at the far edges are smaller than the slot.
        filled = math.prod(
            task.output.shape[a] / (self.loops[a] * largest[a]) for a in follows - {REDUCTION_AXIS}
        )
        last_cut = max((axis for axis, n in enumerate(box) if n < access.shape[axis]), default=0)
        whole_slots = transfers * filled
        return StreamUsage(
            aligned(size),
            transfers,
            math.prod(box) * access.dtype.itemsize * whole_slots,
            math.prod(box[:last_cut]) * whole_slots,
        )

    @cached_property
    def _weight_usage(self) -> StreamUsage:
        weights, depth = self.task.weights, self.shape[-1]
        assert weights is not None
        sizes = weights.chunk_sizes(self.prefetched, depth, self.terms)
        follows = {len(self.shape) - 1, REDUCTION_AXIS}
        chunks = math.prod(trips for axis, trips in self.loops.items() if axis in follows)
        rounds = self._transfers(follows) // chunks if len(sizes) > 1 or self.terms else 1
        transfers = rounds * len(sizes) * self.loops.get(REDUCTION_AXIS, 1)
        total = rounds * sum(sizes) * (self.task.reduction_length / self.terms if self.terms else 1)
        return StreamUsage(max(sizes, default=0), transfers, total, transfers)

    def _transfers(self, follows: set[int]) -> int:
        """A stream is reloaded on each iteration of the innermost loop that indexes it."""
        transfers = trips_so_far = 1
        for axis, trips in self.loops.items():
            trips_so_far *= trips
            if axis in follows and trips > 1:
                transfers = trips_so_far
        return transfers


def _sources_along(task: NpuTask, stream: int, axis: int, span: range) -> list[tuple[int, range]]:
    """The axes of a feature map that follow one loop, each with its span for this span of the loop."""
    if stream == OUTPUT:
        return [] if axis == REDUCTION_AXIS else [(axis, span)]
    if axis == REDUCTION_AXIS:
        return [(task.reduction_axes[stream], span)] if stream in task.reduction_axes else []
    return [(at, dep.under(span)) for at, dep in enumerate(task.access_pattern[stream]) if dep.axis == axis]
