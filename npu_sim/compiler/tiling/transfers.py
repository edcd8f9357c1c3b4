"""Writes one task's tiles, with the transfers that pass them through SRAM."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from npu_sim.compiler.buffers import Resident
from npu_sim.compiler.stages import with_waits
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask
from npu_sim.compiler.tiling.buffering import Staging, slot_count, stream_name
from npu_sim.compiler.tiling.tiles import Tile
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Command, Compute, Dma
from npu_sim.target.schema import Target


class Slots:
    """The SRAM buffers of one stream, used in turn."""

    def __init__(self, task: NpuTask, stream: int, size: int, count: int = 1) -> None:
        name = stream_name(task, stream)
        self._regions = [Region(f"{name} {turn}", Memory.SRAM, size) for turn in "AB"[:count]]
        self._turn = -1
        self._holding: Hashable = None

    @property
    def current(self) -> Region:
        return self._regions[self._turn]

    def take(self, content: Hashable) -> bool:
        """Make `current` the slot for `content`. True if it is not there already."""
        if content == self._holding:
            return False
        self._turn, self._holding = (self._turn + 1) % len(self._regions), content
        return True


class TileCommands(NamedTuple):
    loads: list[Dma]
    compute: Compute
    stores: list[Dma]


def tile_commands(
    tile: Tile,
    target: Target,
    homes: dict[int, View],
    slots: dict[int, Slots],
    weights_in: Region | None = None,
    follows_own_task: bool = False,
) -> TileCommands:
    """`homes` is where each of the tile's feature maps lies. Streams with `slots` go through them."""
    layer, loads, stores, views = tile.task.layer, [], [], dict(homes)
    for stream, home in homes.items():
        if stream in slots:
            is_new = slots[stream].take(tile.box if stream == OUTPUT else tile.sources[stream])
            views[stream] = tile.task.streams[stream].tile_view(slots[stream].current, home.shape)
            if stream == OUTPUT:
                stores = [] if tile.keeps else [Dma(layer, views[stream], home)]
            elif is_new and home.nbytes:
                loads.append(Dma(layer, home, views[stream]))
    if weights_in is None and WEIGHTS in slots and (chunk := tile.chunk):
        if slots[WEIGHTS].take(chunk):
            loads.append(Dma(layer, chunk.bytes_in(chunk.region), chunk.bytes_in(slots[WEIGHTS].current)))
        weights_in = slots[WEIGHTS].current
    return TileCommands(loads, tile.compute(target, views, weights_in, follows_own_task), stores)


def homes_of(tile: Tile, resident: Resident) -> dict[int, View]:
    maps = {at: access.view(resident, tile.sources[at]) for at, access in tile.task.maps.items()}
    return maps | {OUTPUT: tile.task.output.view(resident, tile.box)}


def write_tiles(staging: Staging, resident: Resident, target: Target) -> list[TileCommands]:
    tiling, task = staging.tiling, staging.tiling.task
    flows = {stream: tiling.flow(stream) for stream in staging.streams}
    slots = {
        s: Slots(task, s, flow.slot_bytes, slot_count(flow, staging.double)) for s, flow in flows.items()
    }
    written: list[TileCommands] = []
    for tile in tiling.tiles():
        in_head = task.weights.head_buffer if task.weights and tile.box[-1].start < tiling.head else None
        written.append(tile_commands(tile, target, homes_of(tile, resident), slots, in_head, bool(written)))
    return written


def interleave(task: NpuTask, tiles: list[TileCommands], double: bool, prefetch: Dma | None) -> list[Command]:
    """With two slots, the transfers for a tile's neighbours run while it is computed."""

    def in_order() -> Iterator[Dma | Compute]:
        yield from task.table_loads
        late_stores: list[Dma] = []
        for tile in tiles:
            yield from tile.loads
            if prefetch and tile is tiles[-1]:
                yield prefetch
            yield tile.compute
            yield from late_stores if double else tile.stores
            late_stores = tile.stores if double else []
        yield from late_stores

    return with_waits(in_order())
