"""Tiles, each one box of a task's output, and tilings: loop nests of tiles, with the traffic they cause."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npu_sim.compiler.buffers import aligned, extents
from npu_sim.compiler.geometry import describe
from npu_sim.compiler.tasks import OUTPUT, PASSED_ON, WEIGHTS, NpuTask
from npu_sim.compiler.weights import WeightChunk
from npu_sim.ir import Primitive, Shape
from npu_sim.ir.access import Box
from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.memory import Region, View
from npu_sim.machine.program import CommandStep, Compute, Operand, TileOf
from npu_sim.machine.timing.block_config import with_best_block
from npu_sim.machine.work import Work
from npu_sim.target.schema import Target

# Tiles of one task do not read each other's results, so they may overlap as far as an NPU allows.
_FULL_OVERLAP = 3
REDUCTION_AXIS = -1


@dataclass(frozen=True, eq=False)
class TaskTile:
    task: NpuTask
    box: Box
    part: range | None = None
    """The part of the reduction axis that this tile accumulates into partial sums, or None for all of it."""

    @cached_property
    def sources(self) -> list[Box]:
        """The box of each of the task's inputs, halo included."""
        boxes = [[dep.span(self.box) for dep in deps] for deps in self.task.access_pattern]
        if self.part is not None:
            for position, axis in self.task.reduction_axes.items():
                boxes[position][axis] = self.part
        return [tuple(box) for box in boxes]

    @cached_property
    def results(self) -> list[Box]:
        """The box that each operation computes. Before a pool, that includes the pool's halo."""
        boxes = [self.box]
        for each in reversed(self.task.streamed):
            deps = each.access_pattern[each.sources.index(PASSED_ON)]
            boxes.insert(0, tuple(dep.span(boxes[0]) for dep in deps))
        return boxes

    @property
    def is_partial(self) -> bool:
        return self.part is not None and self.part.stop < self.task.reduction_length

    @property
    def chunk(self) -> WeightChunk | None:
        return self.task.weights.chunk(self.box[-1], self.part) if self.task.weights else None

    def work(self, block_dependency: int = 0) -> Work:
        """That of the first operation."""
        task, data = self.task, extents(self.sources[0])
        return describe(task, task.operations[0], data, extents(self.results[0]), block_dependency)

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
        views, commands = dict(views), list[Compute]()
        for index, (operation, box) in enumerate(zip(operations, self.results, strict=False)):
            first = operation.sources[0]
            source = self.results[index - 1] if first == PASSED_ON else self.sources[first]
            overlap = _FULL_OVERLAP if follows_own_task else 0
            work = describe(task, operation, extents(source), extents(box), overlap)
            if operation is not operations[-1]:
                work = replace(work, chained=True)
            operands = tuple(self._operand(at, views, operation.passed_steps) for at in operation.sources)
            if operation is task.operations[-1]:
                output = views[OUTPUT]
            else:
                output = View.dense(operation.stream, 0, extents(box), operation.result.dtype)
                views[PASSED_ON] = output
            weights, records = (
                chunk.read_from(weights_in or chunk.region) if chunk and not index else (None, None)
            )
            commands.append(
                Compute(
                    operation.layer,
                    operation.operator.for_tile(box, source, operation.access_pattern[0]),
                    operands,
                    operation.dtype,
                    tuple(_for_channels(step, box) for step in operation.steps),
                    output,
                    with_best_block(work, target),
                    weights,
                    records,
                    resumes=not index and self.part is not None and self.part.start > 0,
                    keeps=self.is_partial,
                    tile_of=TileOf(operation.name, operation.result.shape, tuple(span.start for span in box)),
                )
            )
        return commands

    def _operand(self, at: int, views: Mapping[int, View], passed_steps: tuple[CommandStep, ...]) -> Operand:
        if at == PASSED_ON:
            return Operand(views[at], passed_steps)
        source, steps = self.task.inputs[at].source, self.task.inputs[at].steps
        return Operand(source if isinstance(source, np.ndarray) else views[at], steps)


def _for_channels(step: CommandStep, box: Box) -> CommandStep:
    if not isinstance(step.operator, Primitive):
        return step
    operator = step.operator.for_tile(box, box, ())
    return step if operator is step.operator else replace(step, operator=operator)


class StreamUsage(NamedTuple):
    """The slot size and the DMA traffic of one stream. `runs` counts contiguous runs of bytes."""

    slot_bytes: int
    transfers: int
    total_bytes: float
    runs: float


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
    _usages: dict[int, StreamUsage] = field(default_factory=dict, repr=False)

    @property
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
        axes = [axis for axis in self.loops if axis != REDUCTION_AXIS]
        parts = cut_axis(self.task.reduction_length, self.terms) if self.terms else [None]
        for spans in itertools.product(*(self.cuts[axis] for axis in axes)):
            box: Box = (*spans[1:], *spans[:1]) if self.channels_first else spans
            for part in parts:
                yield TaskTile(self.task, box, part)

    def usage(self, stream: int) -> StreamUsage:
        if stream not in self._usages:
            self._usages[stream] = self._weight_usage() if stream == WEIGHTS else self._map_usage(stream)
        return self._usages[stream]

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


def cut_axis(extent: int, step: int, first: int = 0) -> list[range]:
    """Spans of `step` positions, after a span of `first` positions if that is not zero."""
    return [range(first)] * bool(first) + [
        range(i, min(i + step, extent)) for i in range(first, extent, step)
    ]
