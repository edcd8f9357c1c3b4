"""Lower bounds on single tiles' cycles and on streams' transfers, which `stage_bounds` combines."""

import math
from functools import cache
from itertools import groupby, product
from typing import NamedTuple

from npu_sim.compiler.buffers import extents
from npu_sim.compiler.geometry import describe
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask
from npu_sim.compiler.tiling.tiles import REDUCTION_AXIS, Tile, Tiling, cut_axis
from npu_sim.ir.access import AxisDependence
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.timing.cost_cache import cost_model
from npu_sim.machine.timing.mac_array import least_cycles, least_cycles_in_tiles
from npu_sim.machine.timing.pipeline import Cost
from npu_sim.machine.work import Work
from npu_sim.target.schema import Target

_ANYWHERE_IN = {memory: Region("", memory, 0) for memory in Memory}


class TransferBound(NamedTuple):
    """Lower bounds on the DMA transfers that a tiling makes for one stream."""

    transfers: int
    nbytes: float
    runs: float
    """The number of contiguous runs of bytes."""
    first_bytes: float
    """The bytes of the first tile, as `last_bytes` has those of the last."""
    last_bytes: float


class _LoopReads(NamedTuple):
    """The input spans that one loop reads, without repeats: their count, total size and first size."""

    parts: int
    total: int
    first: int


class TileBounds:
    def __init__(self, target: Target) -> None:
        self._target, self._model = target, cost_model(target)
        self.samples = cache(self._samples)
        self.least_steady = cache(self._least_steady)
        self.cost = cache(self._cost)
        self.transfers_of = cache(self._transfers_of)
        self.needed_bytes = cache(_needed_bytes)
        self.is_read_first = cache(_is_read_first)
        self._tile = cache(Tile)
        self._spans = cache(_sample_spans)
        self._axis = cache(_input_axis)

    def least_for_any_tiling(self, tile: Tile) -> float:
        """A bound on the total steady-state cycles of any tiles that cover this one."""
        return least_cycles_in_tiles(_work(tile), self._target.npu)

    def _samples(self, tiling: Tiling) -> list[tuple[Tile, int]]:
        """For each shape of tile, the one with the least input and weights, and how many have that shape."""
        task = tiling.task
        prefetches = [0] * (len(tiling.shape) - 1) + [tiling.prefetched]
        axes = [self._spans(task, axis, step, prefetches[axis]) for axis, step in enumerate(tiling.shape)]
        parts: list[tuple[range | None, int]] = [(None, 1)]
        if tiling.terms:
            cuts = cut_axis(task.reduction_length, tiling.terms)
            parts = [(cuts[0], len(cuts) - 1), (cuts[-1], 1)]
        return [
            (self._tile(task, tuple(span for span, _ in spans), part), turns * math.prod(n for _, n in spans))
            for spans in product(*axes)
            for part, turns in parts
        ]

    def _least_steady(self, tile: Tile) -> float:
        """The steady-state cycles with the best block and ideal memories. This is quicker than `cost`."""
        return least_cycles(_work(tile), self._target.npu, finishes=not tile.is_partial)

    def _cost(self, tile: Tile, direct: frozenset[int], buffered: frozenset[int]) -> Cost:
        """The tile's cost with `direct` streams in external memory, `buffered` ones in slots, all aligned."""
        views = {}
        for stream, access in tile.task.streams.items():
            region = _ANYWHERE_IN[Memory.EXTERNAL if stream in direct else Memory.SRAM]
            shape = extents(tile.box if stream == OUTPUT else tile.sources[stream])
            if stream in buffered:
                views[stream] = access.tile_view(region, shape)
            else:
                views[stream] = View(region, 0, shape, access.dtype, access.strides, access.brick_stride)
        weights_in = None if WEIGHTS in direct else _ANYWHERE_IN[Memory.SRAM]
        return self._model.of_chain([tile.compute(self._target, views, weights_in)])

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
        for loop, turns in reversed(tiling.loops.items()):
            if loop == REDUCTION_AXIS and summed is not None and tiling.terms:
                axis = _LoopReads(turns, task.reduction_length, tiling.terms)
            elif loop in followed:
                prefetched = tiling.prefetched if loop == len(tiling.shape) - 1 else 0
                axis = self._axis(task, stream, loop, tiling.shape[loop], prefetched)
            else:
                axis = _LoopReads(turns, turns, 1) if changes else _LoopReads(1, 1, 1)
            transfers, elements, first = transfers * axis.parts, elements * axis.total, first * axis.first
            changes = changes or axis.parts > 1
        return transfers, elements, first


def _work(tile: Tile) -> Work:
    return describe(tile.task, [extents(box) for box in tile.sources], extents(tile.box), 0)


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


def _sample_spans(task: NpuTask, axis: int, step: int, prefetched: int) -> list[tuple[range, int]]:
    """For each length of span along an axis, the span that needs least, and how many have that length."""
    spans = cut_axis(task.output.shape[axis], step, prefetched)
    deps = [dep for stream in task.maps for dep in task.access_pattern[stream] if dep.axis == axis]
    weights = task.weights if axis == len(task.output.shape) - 1 else None

    def needs(span: range) -> tuple[int, int]:
        return sum(len(dep.under(span)) for dep in deps), weights.size(span) if weights else 0

    own = [(spans.pop(0), 1)] if prefetched else []
    by_length = (list(group) for _, group in groupby(spans, len))
    return own + [(min(group, key=needs), len(group)) for group in by_length]


def _input_axis(task: NpuTask, stream: int, axis: int, step: int, prefetched: int) -> _LoopReads:
    deps = [dep for dep in task.access_pattern[stream] if dep.axis == axis]
    sources = (
        [dep.under(span) for dep in deps] for span in cut_axis(task.output.shape[axis], step, prefetched)
    )
    sizes = [math.prod(map(len, source)) for source, _ in groupby(sources)]
    return _LoopReads(sum(size > 0 for size in sizes), sum(sizes), sizes[0])


def _weight_transfers(tiling: Tiling) -> TransferBound:
    task, usage = tiling.task, tiling.usage(WEIGHTS)
    assert task.weights is not None
    sizes = task.weights.chunk_sizes(tiling.prefetched, tiling.shape[-1], tiling.terms)
    # The last tile along the reduction axis may be shorter, so only the full ones are counted.
    full_parts = (
        task.reduction_length // tiling.terms * tiling.terms / task.reduction_length if tiling.terms else 1
    )
    return TransferBound(
        usage.transfers, usage.total_bytes * full_parts, 0, 0 if tiling.prefetched else sizes[0], 0
    )
