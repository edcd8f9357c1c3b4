"""Enumerates a task's buffering schemes: tilings, with single or double buffers on chip for its streams.

The set depends on neither a memory's size nor any speed, so more of either loses no candidate.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from operator import itemgetter
from typing import NamedTuple

from npu_sim.compiler.hierarchy import Route, SlotMemories, fits
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, StreamUsage
from npu_sim.compiler.tiling.tiles import Tiling
from npu_sim.compiler.weights import GROUP_CHANNELS
from npu_sim.ir import EngineKind, Shape
from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.memory import Memory

# A short run wastes about this much of a burst. It only ranks tilings; the timing model gives their cycles.
_RUN_PENALTY_BYTES = 32
_FEW_TILES = 16
_SHORT_COPY_BYTES = 1024
"""Beyond `_FEW_TILES`, copies shorter than this are mostly latency. Using a map in place is then as good."""
_MANY_TILES = 32
_MARGIN = 1.25
"""Beyond `_MANY_TILES`, a tiling must need this much less memory or traffic than every coarser one."""
_VERY_MANY_TILES = 512
"""Beyond this many, a tiling must also need less memory than each one with under a quarter of its tiles."""
_SMALL_SCRATCH_BYTES = 1024
"""With double buffers, savings below this size do not count there. Single buffers decide what fits."""
_MAX_TILES = 1 << 15


class Scratch(NamedTuple):
    """A buffer that lasts for one stage."""

    name: str
    memory: Memory
    size: int


@dataclass(frozen=True, eq=False)
class BufferingScheme:
    """A tiling with the streams that pass through slots. If `double`, each has two where its engine is."""

    tiling: Tiling
    slots: SlotMemories
    double: bool

    @property
    def buffers(self) -> list[Scratch]:
        return [Scratch(stream_name(self.tiling.task, stream), *slot) for stream, slot in self._slots()]

    @property
    def slot_sizes(self) -> list[tuple[Memory, int]]:
        return [slot for _, slot in self._slots()]

    def for_twin(self, task: NpuTask) -> "BufferingScheme":
        return self if task is self.tiling.task else replace(self, tiling=replace(self.tiling, task=task))

    def _slots(self) -> Iterator[tuple[int, tuple[Memory, int]]]:
        for stream, route in sorted(self.slots):
            usage = self.tiling.usage(stream)
            for memory in slot_memories(route, slot_count(usage, self.double)):
                yield stream, (memory, usage.slot_bytes)


class _Rival(NamedTuple):
    scratch: tuple[int, ...]
    """The bytes of slots in each memory."""
    traffic: float
    tiling: Tiling


def slot_memories(route: Route, count: int) -> Route:
    """The memory of each of a stream's slots: one in each that it passes through, and `count` in the last."""
    return (*route[:-1], *route[-1:] * count) if count else ()


def slot_count(usage: StreamUsage, double: bool) -> int:
    return 2 if double and usage.transfers > 1 else 1 if usage.transfers else 0


def stream_name(task: NpuTask, stream: int) -> str:
    role = {OUTPUT: "output", WEIGHTS: "weights"}.get(stream, f"input {stream}")
    return f"{task.output.buffer.name}: {role} tile"


class SchemeSearch:
    """Lists the schemes of one task. `partial_sums` is how many partial sums the accumulators can hold.

    Smaller tiles can fill and drain sooner. With `cuts_in_place`, maps that need no slots are tried in tiles
    too, so that moving them further out gains nothing.
    """

    def __init__(self, task: NpuTask, partial_sums: int, cuts_in_place: bool = False) -> None:
        self._task, self._partial_sums, self._cuts_in_place = task, partial_sums, cuts_in_place
        self._tilings = cache(self._list_tilings)

    def schemes(
        self, slots: SlotMemories, prefetched: int, double: bool, is_optional: bool = False
    ) -> list[BufferingScheme]:
        """`is_optional` says that the engines could use the feature maps in place. Then fewer are tried."""
        tilings = self._front(slots, prefetched, double, is_optional)
        if self._cuts_in_place and not double and all(stream == WEIGHTS for stream, _ in slots):
            tilings += self._in_areas(prefetched)
        return [BufferingScheme(tiling, slots, double) for tiling in tilings]

    def _in_areas(self, prefetched: int) -> list[Tiling]:
        task, shape = self._task, self._task.output.shape
        areas = _areas(shape[:-1], task.granules[:-1])[1:]
        tilings = (
            Tiling(task, (*area, max(shape[-1] - prefetched, 1)), prefetched=prefetched) for area in areas
        )
        return [tiling for tiling in tilings if tiling.count <= _MANY_TILES]

    def _front(self, slots: SlotMemories, prefetched: int, double: bool, is_optional: bool) -> list[Tiling]:
        """The Pareto front of each memory's bytes and of traffic, for each octave of the tile count."""
        if not slots:
            uncut = Tiling(self._task, self._task.output.shape, prefetched=prefetched)
            return [] if double else [uncut]
        ranked: dict[int, list[_Rival]] = defaultdict(list)
        for rival in self._rivals(slots, prefetched, double, is_optional):
            ranked[rival.tiling.count.bit_length()].append(rival)
        found: list[_Rival] = []
        for _, rivals in sorted(ranked.items()):
            front: list[_Rival] = []
            least_traffic = math.inf
            for rival in sorted(rivals, key=itemgetter(0, 1)):
                # With one memory, this order puts every rival that needs no more of it first.
                beaten = least_traffic <= rival.traffic and (
                    len(rival.scratch) == 1
                    or any(
                        each.traffic <= rival.traffic and fits(each.scratch, rival.scratch) for each in front
                    )
                )
                if not (beaten or _is_dominated(rival, found, double)):
                    least_traffic = min(least_traffic, rival.traffic)
                    front.append(rival)
            found += front
        return [rival.tiling for rival in found]

    def _rivals(
        self, slots: SlotMemories, prefetched: int, double: bool, is_optional: bool
    ) -> Iterator[_Rival]:
        """Two slots are of use only to a stream with several transfers.

        Two of half the size take the same room as one, and hide the transfers. So single slots are not tried
        where halving costs no traffic: for weights alone, and for optional copies by a task without weights.
        """
        memories = sorted({memory for _, route in slots for memory in route})
        streams = [
            (at, list(map(memories.index, route[:-1])), memories.index(route[-1]))
            for at, route in sorted(slots)
        ]
        splits_maps = any(stream != WEIGHTS for stream, _ in slots)
        for tiling in self._tilings(prefetched, splits_maps, is_optional):
            scratch, traffic, reloads = [0] * len(memories), 0.0, False
            for stream, relays, last in streams:
                usage = tiling.usage(stream)
                traffic += usage.total_bytes + _RUN_PENALTY_BYTES * usage.runs
                reloads = reloads or usage.transfers > 1
                if usage.transfers:
                    scratch[last] += usage.slot_bytes * slot_count(usage, double)
                    for relay in relays:
                        scratch[relay] += usage.slot_bytes
            if splits_maps:
                has_halves = is_optional and not self._task.weights
            else:
                has_halves = prefetched > 0 or tiling.shape[-1] > self._group
            if reloads if double else not (reloads and has_halves):
                yield _Rival(tuple(scratch), traffic, tiling)

    @property
    def _group(self) -> int:
        """The channels whose weights are stored together."""
        return GROUP_CHANNELS * self._task.granules[-1]

    def _list_tilings(self, prefetched: int, splits_maps: bool, is_optional: bool) -> list[Tiling]:
        tilings = self._generate(prefetched, splits_maps, is_optional)
        return [each for each in tilings if each.count <= _MAX_TILES]

    def _generate(self, prefetched: int, splits_maps: bool, is_optional: bool) -> Iterator[Tiling]:
        task = self._task
        if not task.output.shape:
            yield Tiling(task, ())
            return
        areas = _areas(task.output.shape[:-1], task.granules[:-1])
        cuts_groups = splits_maps and not prefetched and not (is_optional and task.weights)
        least_depth = task.granules[-1] if cuts_groups else self._group
        depths = _depths(max(task.output.shape[-1] - prefetched, 1), self._group, least_depth)
        shapes = list(product(areas if splits_maps else areas[:1], depths))
        if is_optional:
            shapes = _worth_copying(task, areas, depths)
        reuses_inputs = task.operator.work.engine is EngineKind.MAC_ARRAY
        for area, depth in shapes:
            yield Tiling(task, (*area, depth), prefetched=prefetched)
            if reuses_inputs and area != areas[0] and depth < task.output.shape[-1]:
                yield Tiling(task, (*area, depth), channels_first=False, prefetched=prefetched)
        if task.reduction_axes and not prefetched:
            for depth in {depths[-1], min(GROUP_CHANNELS, depths[0])}:
                fitting = [area for area in areas if math.prod(area) * depth <= self._partial_sums]
                extreme_areas = {*fitting[:1], *fitting[-1:]}
                for area, terms in product(extreme_areas, _part_lengths(task.reduction_length)):
                    yield Tiling(task, (*area, depth), terms=terms)


def _worth_copying(task: NpuTask, areas: list[Shape], depths: list[int]) -> list[tuple[Shape, int]]:
    """The few shapes of tile that are tried for feature maps which the engines could also use in place."""
    if task.weights:
        # Cuts along one axis are all tried. Of cuts both ways, steps of four in size will do.
        kept = {*product(areas, depths[:1]), *product(areas[:1], depths), *product(areas[::2], depths[::2])}
    else:
        # A cut in depth only makes runs shorter, so it comes last.
        kept = {*product(areas, depths[:1]), *product(areas[-1:], depths)}
    largest = max(access.type.nbytes for access in task.streams.values())
    least_elements = math.prod(task.output.shape) / max(largest / _SHORT_COPY_BYTES, _FEW_TILES)
    return [
        (area, depth)
        for area, depth in product(areas, depths)
        if (area, depth) in kept and math.prod(area) * depth >= least_elements
    ]


def _is_dominated(rival: _Rival, coarser: list[_Rival], double: bool) -> bool:
    """A finer tiling that saves no memory or traffic only shortens fill and drain, which gains little."""
    if (count := rival.tiling.count) <= _MANY_TILES:
        return False
    with_floor = tuple(max(size, _SMALL_SCRATCH_BYTES if double else 0) for size in rival.scratch)
    if count > _VERY_MANY_TILES and any(
        fits(other.scratch, with_floor) and 4 * other.tiling.count < count for other in coarser
    ):
        return True
    with_margin = tuple(int(_MARGIN * size) for size in rival.scratch)
    return any(
        other.traffic <= _MARGIN * rival.traffic and fits(other.scratch, with_margin) for other in coarser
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
