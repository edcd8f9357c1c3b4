"""Lower bounds on single tiles' cycles and on streams' transfers, which `stage_bounds` combines."""

import math
from functools import cache
from itertools import groupby, product
from typing import NamedTuple

from npu_sim.compiler.buffers import extents, whole
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Streams
from npu_sim.compiler.tiling.tiles import REDUCTION_AXIS, TaskTile, Tiling, cut_axis
from npu_sim.ir.access import AxisDependence
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Compute
from npu_sim.machine.timing.cost_cache import cost_model
from npu_sim.machine.timing.mac_array import least_cycles, least_cycles_in_tiles
from npu_sim.machine.timing.pipeline import Cost
from npu_sim.target.schema import Target


@cache
def _anywhere_in(memory: Memory) -> Region:
    return Region("", memory, 0)


class TransferBound(NamedTuple):
    """Lower bounds on the DMA transfers that a tiling makes for one stream."""

    transfers: int
    nbytes: float
    runs: float = 0
    """The number of contiguous runs of bytes."""
    first_bytes: float = 0
    """The bytes of the first tile, as `last_bytes` has those of the last."""
    last_bytes: float = 0


class _LoopReads(NamedTuple):
    """The input spans that one loop reads, without repeats: their count, total size and first size."""

    parts: int
    total: int
    first: int


class TileBounds:
    def __init__(self, target: Target) -> None:
        self._target, self._model = target, cost_model(target)
        self.least_for_task = cache(self._least_for_task)
        self.samples = cache(self._samples)
        self.least_steady = cache(self._least_steady)
        self.cost = cache(self._cost)
        self.transfers_of = cache(self._transfers_of)
        self.needed_bytes = cache(_needed_bytes)
        self.is_read_first = cache(_is_read_first)
        self._tile = cache(TaskTile)
        self._spans = cache(_sample_spans)
        self._axis = cache(_input_axis)

    def _least_for_task(self, task: NpuTask) -> float:
        """A bound on the total steady-state cycles of a task's tiles, whatever the tiling."""
        return least_cycles_in_tiles(TaskTile(task, whole(task.output.shape)).work(), self._target.npu)

    def _samples(self, tiling: Tiling) -> list[tuple[TaskTile, int]]:
        """For each shape of tile, the one with the least input and weights, and how many have that shape."""
        task = tiling.task
        axes = [
            self._spans(task, axis, step, tiling.first_spans[axis]) for axis, step in enumerate(tiling.shape)
        ]
        parts: list[tuple[range | None, int]] = [(None, 1)]
        if tiling.terms:
            cuts = cut_axis(task.reduction_length, tiling.terms)
            parts = [(cuts[0], len(cuts) - 1), (cuts[-1], 1)]
        return [
            (self._tile(task, tuple(span for span, _ in spans), part), trips * math.prod(n for _, n in spans))
            for spans in product(*axes)
            for part, trips in parts
        ]

    def _least_steady(self, tile: TaskTile) -> float:
        """The steady-state cycles with the best block and ideal memories. This is quicker than `cost`."""
        return least_cycles(tile.work(), self._target.npu, finishes=not tile.is_partial)

    def _cost(self, tile: TaskTile, ends: frozenset[tuple[int, Memory]], buffered: Streams) -> Cost:
        return self._model.of_chain(self.computes(tile, ends, buffered))

    def computes(
        self, tile: TaskTile, ends: frozenset[tuple[int, Memory]], buffered: Streams
    ) -> list[Compute]:
        """Its commands with each stream in the given memory, the `buffered` ones in slots, all aligned."""
        views, regions = {}, {stream: _anywhere_in(memory) for stream, memory in ends}
        for stream, access in tile.task.streams.items():
            region, shape = regions[stream], extents(tile.box if stream == OUTPUT else tile.sources[stream])
            if stream in buffered:
                views[stream] = access.tile_view(region, shape)
            else:
                views[stream] = View(region, 0, shape, access.dtype, access.strides, access.brick_stride)
        return tile.computes(self._target, views, regions.get(WEIGHTS))

    def _transfers_of(self, tiling: Tiling, stream: int) -> TransferBound:
        task = tiling.task
        if stream == WEIGHTS:
            return _weight_transfers(tiling)
        access = task.streams[stream]
        if stream == OUTPUT:
            transfers = tiling.count // tiling.loops.get(REDUCTION_AXIS, 1)
            first, last = (math.prod(len(cut[at]) for cut in tiling.cuts) for at in (0, -1))
            elements, depth = math.prod(access.shape), tiling.largest[-1:]
        else:
            transfers, elements, first = self._input_elements(tiling, stream)
            last, depth = 0, tuple(dep.widest(tiling.largest) for dep in task.access_pattern[stream][-1:])
        is_split = depth < access.shape[-1:] and access.brick_stride is None
        runs, size = elements / max(depth[0], 1) if is_split else 0, access.dtype.itemsize
        return TransferBound(transfers, elements * size, runs, first * size, last * size)

    def _input_elements(self, tiling: Tiling, stream: int) -> tuple[int, int, int]:
        """The number of an input's transfers, their total elements, and the elements of the first.

        A slot is reloaded on each iteration of a loop that changes its span, and of every loop outside that.
        """
        task, deps = tiling.task, tiling.task.access_pattern[stream]
        summed = task.reduction_axes.get(stream) if tiling.terms else None
        elements = first = math.prod(
            dep.extent for at, dep in enumerate(deps) if dep.axis is None and at != summed
        )
        followed, transfers, changes = {dep.axis for dep in deps}, 1, False
        for loop, trips in reversed(tiling.loops.items()):
            if loop == REDUCTION_AXIS and summed is not None and tiling.terms:
                axis = _LoopReads(trips, task.reduction_length, tiling.terms)
            elif loop in followed:
                axis = self._axis(task, stream, loop, tiling.shape[loop], tiling.first_spans[loop])
            else:
                axis = _LoopReads(trips, trips, 1) if changes else _LoopReads(1, 1, 1)
            transfers, elements, first = transfers * axis.parts, elements * axis.total, first * axis.first
            changes = changes or axis.parts > 1
        return transfers, elements, first


def _needed_bytes(task: NpuTask, stream: int) -> int:
    """The compulsory traffic of a stream, whatever the tiling. A stride may skip part of an input."""
    if stream == WEIGHTS:
        assert task.weights is not None
        # Chunks are either compressed, or stored as they are.
        channels = range(task.weights.channels)
        return min(task.weights.size(channels), task.weights.size(channels, task.weights.shape[-1]))
    access = task.streams[stream]
    if stream == OUTPUT:
        return access.type.nbytes

    def positions(dep: AxisDependence) -> int:
        if dep.axis is None:
            return dep.extent
        outputs = range(task.output.shape[dep.axis])
        if abs(dep.step) <= dep.last - dep.first + 1:
            return len(dep.under(outputs))
        return len({at for output in outputs for at in dep.under(range(output, output + 1))})

    return math.prod(map(positions, task.access_pattern[stream])) * access.dtype.itemsize


def _is_read_first(task: NpuTask, stream: int) -> bool:
    """Whether the first tile of every tiling needs this input, and not just padding or another input."""
    return all(dep.span((range(1),) * len(task.output.shape)) for dep in task.access_pattern[stream])


def _sample_spans(task: NpuTask, axis: int, step: int, first: int) -> list[tuple[range, int]]:
    """For each length of span along an axis, the span that needs least, and how many have that length."""
    spans = cut_axis(task.output.shape[axis], step, first)
    deps = task.dependences_along(axis)
    weights = task.weights if axis == len(task.output.shape) - 1 else None

    def needs(span: range) -> tuple[int, int]:
        return sum(len(dep.under(span)) for dep in deps), weights.size(span) if weights else 0

    own = [(spans.pop(0), 1)] if first else []
    by_length = (list(group) for _, group in groupby(spans, len))
    return own + [(min(group, key=needs), len(group)) for group in by_length]


def _input_axis(task: NpuTask, stream: int, axis: int, step: int, first: int) -> _LoopReads:
    deps = [dep for dep in task.access_pattern[stream] if dep.axis == axis]
    sources = ([dep.under(span) for dep in deps] for span in cut_axis(task.output.shape[axis], step, first))
    sizes = [math.prod(map(len, source)) for source, _ in groupby(sources)]
    return _LoopReads(sum(size > 0 for size in sizes), sum(sizes), sizes[0])


def _weight_transfers(tiling: Tiling) -> TransferBound:
    task, usage = tiling.task, tiling.usage(WEIGHTS)
    assert task.weights is not None
    sizes = task.weights.chunk_sizes(tiling.prefetched, tiling.shape[-1], tiling.terms)
    # The last tile along the reduction axis may be shorter, so only the full ones are counted.
    length = task.reduction_length if tiling.terms else 1
    nbytes = usage.total_bytes * ((length - length % (tiling.terms or 1)) / length)
    return TransferBound(usage.transfers, nbytes, first_bytes=0 if tiling.prefetched else sizes[0])
