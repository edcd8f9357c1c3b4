"""Lower bounds on single tiles' cycles and on streams' transfers, which `stage_bounds` combines."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from itertools import groupby, product
from operator import itemgetter
from typing import NamedTuple, TypeVar

from npu_sim.compiler.buffers import cut_axis, extents, whole
from npu_sim.compiler.hierarchy import Routing
from npu_sim.compiler.scheduling.work_bounds import least_cycles, least_cycles_in_tiles
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Streams
from npu_sim.compiler.tiling.tiles import REDUCTION_AXIS, TaskTile, Tiling, blocked_work
from npu_sim.compiler.weights import ConstantWeights
from npu_sim.ir import Shape
from npu_sim.ir.access import Axes, AxisDependence
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Compute, Dma
from npu_sim.machine.timing.cost_cache import CostModel
from npu_sim.machine.timing.pipeline import Cost, IdealCycles, OperationShape, ideal_cycles
from npu_sim.machine.timing.traffic import Layout
from npu_sim.target.schema import Target

_Result = TypeVar("_Result")


def _by_form(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Memoise a function of a task and further arguments, which is the same for all tasks of one form."""
    known: dict[Hashable, _Result] = {}

    def memoised(task: NpuTask, *arguments: Hashable) -> _Result:
        if (key := (task.form, arguments)) not in known:
            known[key] = function(task, *arguments)
        return known[key]

    return memoised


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


class ComputeBound(NamedTuple):
    """Lower bounds on the steady state of a tiling's operations, and on their pipeline's ends."""

    total: float
    last: float
    """The steady state of the last operation alone."""
    longest: float
    """The most that any one operation adds to `total`."""
    fill: float = 0
    drain: float = 0


class _LoopReads(NamedTuple):
    """The input spans that one loop reads, without repeats: their count, total size and first size."""

    parts: int
    total: int
    first: int


class CostsByCommand(CostModel):
    """For a search that times the same commands in many sequences. It keeps them all alive."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._known: dict[Compute | Dma, Cost] = {}

    def of_chain(self, chain: Sequence[Compute]) -> Cost:
        return self._known.get(chain[0]) or self._known.setdefault(chain[0], super().of_chain(chain))

    def of_dma(self, dma: Dma) -> Cost:
        return self._known.get(dma) or self._known.setdefault(dma, super().of_dma(dma))


class TileBounds:
    def __init__(self, target: Target) -> None:
        self._target, self.model = target, CostsByCommand(target)
        npu = target.npu
        self._is_plain = npu.count == 1 and not npu.waits_for_input and not target.engine
        """Whether every operation takes one pipeline, whose fill and drain only grow with its traffic."""
        self.least_for_task = cache(self._least_for_task)
        self._least_for_form = _by_form(self._least_at_density)
        self.samples = cache(self._samples)
        self.with_ideal_memories = cache(self._with_ideal_memories)
        self.with_memories = cache(self._with_memories)
        self.ideal_cost = cache(self._ideal_cost)
        self.cost = cache(self._cost)
        self.transfers_of = cache(self._transfers_of)
        self.needed_bytes = cache(_needed_bytes)
        self.is_read_first = _by_form(_is_read_first)
        self._layout = _by_form(lambda *where: Layout.of(_aligned_view(*where)))
        self._spans = cache(self._sample_spans)
        self._least_needy = cache(_least_needy_of_cut)
        self._loop_reads = cache(_loop_reads)

    def copying(self, transfer: Dma) -> int:
        cost = self.model.of_dma(transfer)
        return cost.fill + cost.steady + cost.drain

    def _least_for_task(self, task: NpuTask) -> float:
        """A bound on the total steady-state cycles of a task's tiles, whatever the tiling."""
        return self._least_for_form(task, task.weights.least_density if task.weights else 0)

    def _least_at_density(self, task: NpuTask, density: float) -> float:
        work, target = TaskTile.of(task, whole(task.output.shape)).work(), self._target
        splits_sums = bool(target.support.kept_sums and task.reduction_axes)
        return least_cycles_in_tiles(work, target.npu, splits_sums, density)

    def _with_ideal_memories(self, tiling: Tiling) -> ComputeBound:
        """A bound that serves every routing. Its fill and drain are without start-up and latencies."""
        costs, total, longest = [], 0.0, 0.0
        for tile, count in self.samples(tiling):
            costs.append(cost := self.ideal_cost(tile))
            total, longest = total + count * cost.steady, max(longest, cost.steady)
        return ComputeBound(total, costs[-1].steady, longest, costs[0].fill, costs[-1].drain)

    def _with_memories(self, tiling: Tiling, routing: Routing, head: Memory | None) -> ComputeBound:
        """Sample tiles go through the timing model. `head` has the weights of the prefetched channels."""
        costs, total = [], 0
        for tile, count in self.samples(tiling):
            ends = routing.ends
            if head and tile.box[-1].start < tiling.prefetched:
                ends = frozenset((dict(ends) | {WEIGHTS: head}).items())
            costs.append(self.cost(tile, ends, routing.buffered - {WEIGHTS}))
            total += count * costs[-1].steady
        fill, drain = (costs[0].fill, costs[-1].drain) if self._is_plain else (0, 0)
        return ComputeBound(total, costs[-1].steady, max(cost.steady for cost in costs), fill, drain)

    def _samples(self, tiling: Tiling) -> list[tuple[TaskTile, int]]:
        """For each shape of tile, the one with the least input and weights, and how many have that shape."""
        task = tiling.task
        axes = list(
            map(partial(self._spans, task), range(len(tiling.shape)), tiling.shape, tiling.first_spans)
        )
        parts: list[tuple[range | None, int]] = [(None, 1)]
        if tiling.terms:
            cuts = cut_axis(task.reduction_length, tiling.terms)
            parts = [(cuts[0], len(cuts) - 1), (cuts[-1], 1)]
        return [
            (
                TaskTile.of(task, tuple(span for span, _ in spans), part),
                trips * math.prod(n for _, n in spans),
            )
            for spans in product(*axes)
            for part, trips in parts
        ]

    def _sample_spans(self, task: NpuTask, axis: int, step: int, first: int) -> list[tuple[range, int]]:
        weights = task.weights if axis == len(task.output.shape) - 1 else None
        return self._least_needy(task.dependences_along(axis), weights, task.output.shape[axis], step, first)

    def _ideal_cost(self, tile: TaskTile) -> IdealCycles:
        """This is much quicker than `cost`."""
        task = tile.task
        if not self._is_plain or task.streamed:
            return IdealCycles(0, least_cycles(tile.work(), self._target.npu, not tile.is_partial), 0)
        nbytes = 0
        if task.weights and tile.part is None:
            # Fewer bytes are never slower. With this cap, dense weights of any size share one cost.
            nbytes = min(
                task.weights.encoded_bytes(tile.box[-1]), task.weights.plain_bytes(tile.box[-1]) * 5 // 8
            )
        work = blocked_work(task, 0, *tile.shapes, 0, self._target)
        return ideal_cycles(self._target, work, nbytes or bool(task.weights), tile.is_partial)

    def _cost(self, tile: TaskTile, ends: frozenset[tuple[int, Memory]], buffered: Streams) -> Cost:
        task = tile.task
        if not self._is_plain or task.streamed:
            return self.model.of_chain(self.computes(tile, ends, buffered))
        # This is what the timing model would make of the command, which takes much longer to build.
        memories = dict(ends)
        *inputs, output = [
            self._layout(task, stream, extents(tile.box_of(stream)), memories[stream], stream in buffered)
            for stream in task.streams
        ]
        work, weights, records = blocked_work(task, 0, *tile.shapes, 0, self._target), None, None
        if task.weights:
            depth = None if tile.part is None else len(tile.part)
            weights = memories[WEIGHTS], task.weights.encoded_bytes(tile.box[-1], depth)
            records = (memories[WEIGHTS], n) if (n := task.weights.record_bytes(tile.box[-1])) else None
        return self.model.of_shapes(
            (OperationShape(work, tuple(inputs), weights, records, output, tile.is_partial),)
        )

    def computes(
        self, tile: TaskTile, ends: frozenset[tuple[int, Memory]], buffered: Streams
    ) -> list[Compute]:
        """Its commands with each stream in the given memory, the `buffered` ones in slots, all aligned."""
        memories, task = dict(ends), tile.task
        views = {
            stream: _aligned_view(
                task, stream, extents(tile.box_of(stream)), memories[stream], stream in buffered
            )
            for stream in task.streams
        }
        return tile.computes(self._target, views, _anywhere_in(memories[WEIGHTS]) if task.weights else None)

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
                along = tuple([dep for dep in deps if dep.axis == loop])
                cut = task.output.shape[loop], tiling.shape[loop], tiling.first_spans[loop]
                axis = self._loop_reads(along, *cut)
            else:
                axis = _LoopReads(trips, trips, 1) if changes else _LoopReads(1, 1, 1)
            transfers, elements, first = transfers * axis.parts, elements * axis.total, first * axis.first
            changes = changes or axis.parts > 1
        return transfers, elements, first


def _aligned_view(task: NpuTask, stream: int, shape: Shape, memory: Memory, is_buffered: bool) -> View:
    access, region = task.streams[stream], _anywhere_in(memory)
    if is_buffered:
        return access.tile_view(region, shape)
    return View(region, 0, shape, access.dtype, access.strides, access.brick_stride)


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


def least_needy(
    deps: Axes, weights: ConstantWeights | None, spans: Iterable[range]
) -> list[tuple[range, int]]:
    """For each kind of span along an axis, the one that needs least, and how many are of that kind.

    Spans are of one kind if they have one length and read the same inputs, which a concatenation's may not.
    """
    kinds: dict[Hashable, list[tuple[tuple[int, int], range]]] = defaultdict(list)
    for span in spans:
        reads = [len(dep.under(span)) for dep in deps]
        needs = sum(reads), weights.size(span) if weights else 0
        kinds[len(span), *map(bool, reads)].append((needs, span))
    return [(min(alike, key=itemgetter(0))[1], len(alike)) for alike in kinds.values()]


def _least_needy_of_cut(
    deps: Axes, weights: ConstantWeights | None, extent: int, step: int, first: int
) -> list[tuple[range, int]]:
    """The first is of the first tile's kind, and the last of the last tile's."""
    spans = cut_axis(extent, step, first)
    own = [(spans.pop(0), 1)] if first else []
    runs = groupby(spans, lambda span: [bool(dep.under(span)) for dep in deps])
    return own + [kind for _, run in runs for kind in least_needy(deps, weights, run)]


def _loop_reads(deps: Axes, extent: int, step: int, first: int) -> _LoopReads:
    sources = ([dep.under(span) for dep in deps] for span in cut_axis(extent, step, first))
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
