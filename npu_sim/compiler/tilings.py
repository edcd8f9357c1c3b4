"""The ways to cut one task into tiles, with the SRAM and the traffic of each.

The set depends on neither the SRAM's size nor any speed. That is why more of either is never slower.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from npu_sim import ops
from npu_sim.compiler.buffers import Box, aligned
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask
from npu_sim.compiler.tiles import Tile
from npu_sim.compiler.weights import GROUP_CHANNELS
from npu_sim.ir import Shape
from npu_sim.ir.sizes import ceil_div, round_up

# A short run wastes about this much of a burst. It only ranks tilings; the timing model prices them.
_RUN_PENALTY_BYTES = 32
_MANY_TILES = 32
_MARGIN = 1.25
"""Beyond that many tiles, a finer cut must need this much less SRAM or traffic than every coarser one."""
_MOST_TILES = 1 << 15
_SUM_AXIS = -1


class Flow(NamedTuple):
    """What a tiling asks of one stream."""

    slot_bytes: int
    transfers: int
    total_bytes: float
    runs: float


@dataclass(frozen=True)
class Tiling:
    task: NpuTask
    shape: Shape
    channels_first: bool = True
    """Finish each group of channels before the next, so that its weights are fetched once."""
    terms: int | None = None
    """How many terms of each sum a tile adds, if not all."""
    head: int = 0
    """The first tile has this many channels, whose weights are already in SRAM."""

    @cached_property
    def cuts(self) -> list[list[range]]:
        """The tiles' spans along each axis of the output."""
        cuts = [
            _cut(0, extent, step) for extent, step in zip(self.task.output.shape, self.shape, strict=True)
        ]
        if self.head:
            cuts[-1] = [range(self.head), *_cut(self.head, self.task.output.shape[-1], self.shape[-1])]
        return cuts

    @cached_property
    def loops(self) -> dict[int, int]:
        """The number of turns of each loop, outermost first, by axis."""
        output = self.task.output.shape
        counts = list(map(ceil_div, output, self.shape))
        if self.head:
            counts[-1] = 1 + ceil_div(output[-1] - self.head, self.shape[-1])
        axes = list(range(len(counts)))
        loops = {axis: counts[axis] for axis in (axes[-1:] + axes[:-1] if self.channels_first else axes)}
        return loops | ({_SUM_AXIS: ceil_div(_sum_length(self.task), self.terms)} if self.terms else {})

    @cached_property
    def count(self) -> int:
        return math.prod(self.loops.values())

    @property
    def largest(self) -> Shape:
        return (*self.shape[:-1], max(self.shape[-1], self.head)) if self.head else self.shape

    @cached_property
    def last_share(self) -> float:
        """The part of the work that the last tile does."""
        output = self.task.output.shape
        starts = [0] * (len(output) - 1) + [self.head % output[-1]] if output else []
        last = [(n - start - 1) % step + 1 for n, start, step in zip(output, starts, self.shape, strict=True)]
        return math.prod(last) / math.prod(output) / (2 * self.loops[_SUM_AXIS] if self.terms else 1)

    def tiles(self) -> Iterator[Tile]:
        axes = [axis for axis in self.loops if axis != _SUM_AXIS]
        parts = _cut(0, _sum_length(self.task), self.terms) if self.terms else [None]
        for spans in itertools.product(*(self.cuts[axis] for axis in axes)):
            box: Box = (*spans[1:], *spans[:1]) if self.channels_first else spans
            for part in parts:
                yield Tile(self.task, box, part)

    def flow(self, stream: int) -> Flow:
        if stream not in self._flows:
            self._flows[stream] = self._weight_flow() if stream == WEIGHTS else self._map_flow(stream)
        return self._flows[stream]

    @cached_property
    def _flows(self) -> dict[int, Flow]:
        return {}

    def _map_flow(self, stream: int) -> Flow:
        task = self.task
        largest = self.largest
        if stream == OUTPUT:
            access, box, follows = task.output, list(largest), set(range(len(largest)))
        else:
            access, links = task.maps[stream], task.links[stream]
            box = [link.widest(largest) for link in links]
            follows = {link.axis for link in links if link.axis is not None}
            if self.terms and stream in task.summed_axes:
                box[task.summed_axes[stream]] = self.terms
                follows.add(_SUM_AXIS)
        size, transfers = access.tile_bytes(box), self._transfers(follows)
        # Tiles at the far edges are smaller than the slot.
        filled = math.prod(task.output.shape[a] / (self.loops[a] * largest[a]) for a in follows - {_SUM_AXIS})
        last_cut = max((axis for axis, n in enumerate(box) if n < access.shape[axis]), default=0)
        whole_slots = transfers * filled
        return Flow(
            aligned(size),
            transfers,
            math.prod(box) * access.dtype.itemsize * whole_slots,
            math.prod(box[:last_cut]) * whole_slots,
        )

    def _weight_flow(self) -> Flow:
        weights, depth = self.task.weights, self.shape[-1]
        assert weights is not None
        sizes = weights.chunk_sizes(self.head, depth, self.terms)
        follows = {len(self.shape) - 1, _SUM_AXIS}
        chunks = math.prod(turns for axis, turns in self.loops.items() if axis in follows)
        rounds = self._transfers(follows) // chunks if len(sizes) > 1 or self.terms else 1
        transfers = rounds * len(sizes) * self.loops.get(_SUM_AXIS, 1)
        total = rounds * sum(sizes) * (_sum_length(self.task) / self.terms if self.terms else 1)
        return Flow(max(sizes, default=0), transfers, total, transfers)

    def _transfers(self, follows: set[int]) -> int:
        """A stream moves whenever a loop that it follows turns, and so with every loop outside that one."""
        transfers = turns_so_far = 1
        for axis, turns in self.loops.items():
            turns_so_far *= turns
            if axis in follows and turns > 1:
                transfers = turns_so_far
        return transfers


@dataclass(frozen=True)
class Staging:
    """A tiling with the streams that pass through slots in SRAM, two each if `double`."""

    tiling: Tiling
    streams: frozenset[int]
    double: bool
    scratch_bytes: int


def slot_count(flow: Flow, double: bool) -> int:
    return min(flow.transfers, 2 if double else 1)


def stream_name(task: NpuTask, stream: int) -> str:
    role = {OUTPUT: "output", WEIGHTS: "weights"}.get(stream, f"input {stream}")
    return f"{task.output.buffer.name}: {role} tile"


class Tilings:
    def __init__(self, task: NpuTask, kept_sums: int) -> None:
        self._task, self._kept_sums = task, kept_sums
        self._known: dict[tuple[int, bool], list[Tiling]] = {}

    def stagings(self, streams: frozenset[int], head: int) -> list[Staging]:
        """For each rough number of tiles, those that no other beats in both SRAM and traffic."""
        if not streams:
            return [Staging(Tiling(self._task, self._task.output.shape, head=head), streams, False, 0)]
        ranked: dict[tuple[int, bool], list[tuple[int, float, Tiling]]] = {}
        for tiling in self._tilings(head, splits_maps=streams != {WEIGHTS}):
            flows = [tiling.flow(stream) for stream in streams]
            traffic = sum(flow.total_bytes + _RUN_PENALTY_BYTES * flow.runs for flow in flows)
            for double in (False, True)[: 1 + (tiling.count > 1)]:
                scratch = sum(flow.slot_bytes * slot_count(flow, double) for flow in flows)
                ranked.setdefault((tiling.count.bit_length(), double), []).append((scratch, traffic, tiling))
        found: list[tuple[float, Staging]] = []
        for (_, double), rivals in sorted(ranked.items()):
            least_traffic, coarser = math.inf, [pair for pair in found if pair[1].double == double]
            for scratch, traffic, tiling in sorted(rivals, key=lambda rival: rival[:2]):
                is_needless = tiling.count > _MANY_TILES and any(
                    other.scratch_bytes <= _MARGIN * scratch and other_traffic <= _MARGIN * traffic
                    for other_traffic, other in coarser
                )
                if traffic < least_traffic and not is_needless:
                    least_traffic = traffic
                    found.append((traffic, Staging(tiling, streams, double, scratch)))
        return [staging for _, staging in found]

    def _tilings(self, head: int, splits_maps: bool) -> list[Tiling]:
        if (head, splits_maps) not in self._known:
            tilings = self._generate(head, splits_maps)
            self._known[head, splits_maps] = [tiling for tiling in tilings if tiling.count <= _MOST_TILES]
        return self._known[head, splits_maps]

    def _generate(self, head: int, splits_maps: bool) -> Iterator[Tiling]:
        task = self._task
        if not task.output.shape:
            yield Tiling(task, ())
            return
        areas = _areas(task.output.shape[:-1], task.granules[:-1])
        group = GROUP_CHANNELS * task.granules[-1]
        depths = _depths(
            max(task.output.shape[-1] - head, 1),
            group,
            task.granules[-1] if splits_maps and not head else group,
        )
        reuses_inputs = isinstance(task.operator, ops.Weighted | ops.MatMul)
        for area, depth in itertools.product(areas if splits_maps else areas[:1], depths):
            yield Tiling(task, (*area, depth), head=head)
            if reuses_inputs and area != areas[0] and depth < task.output.shape[-1]:
                yield Tiling(task, (*area, depth), channels_first=False, head=head)
        if task.summed_axes and not head:
            for depth in {depths[-1], min(GROUP_CHANNELS, depths[0])}:
                fitting = [area for area in areas if math.prod(area) * depth <= self._kept_sums]
                for area, terms in itertools.product(
                    {*fitting[:1], *fitting[-1:]}, _parts(_sum_length(task))
                ):
                    yield Tiling(task, (*area, depth), terms=terms)


def _sum_length(task: NpuTask) -> int:
    return task.shapes[0][task.summed_axes[0]]


def _cut(start: int, stop: int, step: int) -> list[range]:
    return [range(at, min(at + step, stop)) for at in range(start, stop, step)]


def _areas(extents: Shape, granules: Shape) -> list[Shape]:
    """Halve the outermost axis that can be, over and over. Extents stay even, as MAC arrays prefer."""
    areas, area = [extents], list(extents)
    for axis, granule in enumerate(granules):
        while area[axis] > granule:
            half = ceil_div(area[axis], 2)
            area[axis] = max(round_up(half, 2) if half > 2 else half, granule)
            areas.append(tuple(area))
    return areas


def _depths(channels: int, group: int, least: int) -> list[int]:
    """All the channels, then about half as many each time: whole groups first, then less than one."""
    depths = [channels]
    while depths[-1] > group:
        depths.append(ceil_div(depths[-1], 2 * group) * group)
    return depths + [
        depth for depth in (group // 2, group // 4, group // GROUP_CHANNELS) if least <= depth < channels
    ]


def _parts(length: int) -> list[int]:
    return [terms for terms in (1 << power for power in range(4, length.bit_length(), 2)) if terms < length]
