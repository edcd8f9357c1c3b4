"""Enumerates a task's buffering schemes: tilings, with single or double buffers in SRAM for its streams.

The set depends on neither the SRAM's size nor any speed, so more of either loses no candidate.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Streams
from npu_sim.compiler.tiling.tiles import StreamUsage, Tiling
from npu_sim.compiler.weights import GROUP_CHANNELS
from npu_sim.ir import EngineKind, Shape
from npu_sim.ir.sizes import ceil_div, round_up

# A short run wastes about this much of a burst. It only ranks tilings; the timing model gives their cycles.
_RUN_PENALTY_BYTES = 32
_MANY_TILES = 32
_MARGIN = 1.25
"""Beyond `_MANY_TILES`, a tiling must need this much less SRAM or traffic than every coarser one."""
_VERY_MANY_TILES = 512
"""Beyond this many, a tiling must also need less SRAM than each one with under a quarter of its tiles."""
_MAX_TILES = 1 << 15


@dataclass(frozen=True, eq=False)
class BufferingScheme:
    """A tiling with the streams that pass through slots in SRAM, two each if `double`."""

    tiling: Tiling
    streams: Streams
    double: bool
    scratch_bytes: int


def slot_count(usage: StreamUsage, double: bool) -> int:
    return min(usage.transfers, 2 if double else 1)


def stream_name(task: NpuTask, stream: int) -> str:
    role = {OUTPUT: "output", WEIGHTS: "weights"}.get(stream, f"input {stream}")
    return f"{task.output.buffer.name}: {role} tile"


class SchemeSearch:
    """Lists the schemes of one task. `partial_sums` is how many partial sums the accumulators can hold."""

    def __init__(self, task: NpuTask, partial_sums: int) -> None:
        self._task, self._partial_sums = task, partial_sums
        self._tilings = cache(self._list_tilings)

    def schemes(self, streams: Streams, prefetched: int, double: bool) -> list[BufferingScheme]:
        """The Pareto front of SRAM against traffic, for each power of two of the tile count."""
        if not streams:
            uncut = Tiling(self._task, self._task.output.shape, prefetched=prefetched)
            return [] if double else [BufferingScheme(uncut, streams, double=False, scratch_bytes=0)]
        ranked: dict[int, list[tuple[int, float, Tiling]]] = {}
        for tiling in self._tilings(prefetched, splits_maps=streams != {WEIGHTS}):
            if tiling.count > 1 or not double:
                usages = [tiling.usage(stream) for stream in streams]
                traffic = sum(usage.total_bytes + _RUN_PENALTY_BYTES * usage.runs for usage in usages)
                scratch = sum(usage.slot_bytes * slot_count(usage, double) for usage in usages)
                ranked.setdefault(tiling.count.bit_length(), []).append((scratch, traffic, tiling))
        found: list[tuple[float, BufferingScheme]] = []
        for _, rivals in sorted(ranked.items()):
            least_traffic, coarser = math.inf, list(found)
            for scratch, traffic, tiling in sorted(rivals, key=lambda rival: rival[:2]):
                if traffic < least_traffic and not _is_dominated(tiling, scratch, traffic, coarser):
                    least_traffic = traffic
                    found.append((traffic, BufferingScheme(tiling, streams, double, scratch)))
        return [scheme for _, scheme in found]

    def _list_tilings(self, prefetched: int, splits_maps: bool) -> list[Tiling]:
        return [each for each in self._generate(prefetched, splits_maps) if each.count <= _MAX_TILES]

    def _generate(self, prefetched: int, splits_maps: bool) -> Iterator[Tiling]:
        task = self._task
        if not task.output.shape:
            yield Tiling(task, ())
            return
        areas = _areas(task.output.shape[:-1], task.granules[:-1])
        group = GROUP_CHANNELS * task.granules[-1]
        least_depth = task.granules[-1] if splits_maps and not prefetched else group
        depths = _depths(max(task.output.shape[-1] - prefetched, 1), group, least_depth)
        reuses_inputs = task.operator.work.engine is EngineKind.MAC_ARRAY
        for area, depth in itertools.product(areas if splits_maps else areas[:1], depths):
            yield Tiling(task, (*area, depth), prefetched=prefetched)
            if reuses_inputs and area != areas[0] and depth < task.output.shape[-1]:
                yield Tiling(task, (*area, depth), channels_first=False, prefetched=prefetched)
        if task.reduction_axes and not prefetched:
            for depth in {depths[-1], min(GROUP_CHANNELS, depths[0])}:
                fitting = [area for area in areas if math.prod(area) * depth <= self._partial_sums]
                extreme_areas = {*fitting[:1], *fitting[-1:]}
                for area, terms in itertools.product(extreme_areas, _part_lengths(task.reduction_length)):
                    yield Tiling(task, (*area, depth), terms=terms)


def _is_dominated(
    tiling: Tiling, scratch: int, traffic: float, coarser: list[tuple[float, BufferingScheme]]
) -> bool:
    """A finer tiling that saves no SRAM or traffic only shortens fill and drain, which soon stops paying."""
    if tiling.count > _VERY_MANY_TILES and any(
        other.scratch_bytes <= scratch and 4 * other.tiling.count < tiling.count for _, other in coarser
    ):
        return True
    return tiling.count > _MANY_TILES and any(
        other.scratch_bytes <= _MARGIN * scratch and other_traffic <= _MARGIN * traffic
        for other_traffic, other in coarser
    )


def _areas(extents: Shape, granules: Shape) -> list[Shape]:
    """Spatial tile shapes, by repeatedly halving the outermost axis. Extents stay even, for MAC arrays."""
    areas, area = [extents], list(extents)
    for axis, granule in enumerate(granules):
        while area[axis] > granule:
            half = ceil_div(area[axis], 2)
            area[axis] = max(round_up(half, 2) if half > 2 else half, granule)
            areas.append(tuple(area))
    return areas


def _depths(channels: int, group: int, least: int) -> list[int]:
    """Channel tile sizes: all channels, then about half each time, in whole weight groups while possible."""
    depths = [channels]
    while depths[-1] > group:
        depths.append(ceil_div(depths[-1], 2 * group) * group)
    return depths + [
        depth for depth in (group // 2, group // 4, group // GROUP_CHANNELS) if least <= depth < channels
    ]


def _part_lengths(length: int) -> list[int]:
    """Tile sizes along the reduction axis: 16, 64, 256 and so on."""
    return [terms for terms in (1 << power for power in range(4, length.bit_length(), 2)) if terms < length]
