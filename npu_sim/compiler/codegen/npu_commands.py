"""Emits the DMA, compute and wait commands of one stage: a tiled task or a cascade."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from npu_sim.compiler.buffers import Resident
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask
from npu_sim.compiler.tiling.buffering import BufferingScheme, slot_count, stream_name
from npu_sim.compiler.tiling.cascades import ROW_AXIS, Cascade, split_rows, stripe
from npu_sim.compiler.tiling.tiles import TaskTile
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Command, Compute, Dma, Queue, Wait
from npu_sim.target.schema import Target


class Slots:
    """The tile buffers of one stream in SRAM: one slot, or two that alternate for double buffering."""

    def __init__(self, task: NpuTask, stream: int, size: int, count: int = 1) -> None:
        name = stream_name(task, stream)
        self._regions = [Region(f"{name} {turn}", Memory.SRAM, size) for turn in "AB"[:count]]
        self._turn = -1
        self._holding: Hashable = None

    @property
    def current(self) -> Region:
        return self._regions[self._turn]

    def take(self, content: Hashable) -> bool:
        """Make `current` the slot for `content`. Returns True if the content must be loaded."""
        if content == self._holding:
            return False
        self._turn, self._holding = (self._turn + 1) % len(self._regions), content
        return True


class TileCommands(NamedTuple):
    loads: list[Dma]
    compute: Compute
    stores: list[Dma]


def tile_commands(
    tile: TaskTile,
    target: Target,
    homes: dict[int, View],
    slots: dict[int, Slots],
    weights_in: Region | None = None,
    follows_own_task: bool = False,
) -> TileCommands:
    """`homes` has each feature map's view in its own tensor. Streams with `slots` are copied through SRAM."""
    layer, loads, stores, views = tile.task.layer, [], [], dict(homes)
    for stream, home in homes.items():
        if stream in slots:
            is_new = slots[stream].take(tile.box if stream == OUTPUT else tile.sources[stream])
            views[stream] = tile.task.streams[stream].tile_view(slots[stream].current, home.shape)
            if stream == OUTPUT:
                stores = [] if tile.is_partial else [Dma(layer, views[stream], home)]
            elif is_new and home.nbytes:
                loads.append(Dma(layer, home, views[stream]))
    if weights_in is None and WEIGHTS in slots and (chunk := tile.chunk):
        if slots[WEIGHTS].take(chunk):
            loads.append(chunk.load(layer, slots[WEIGHTS].current))
        weights_in = slots[WEIGHTS].current
    return TileCommands(loads, tile.compute(target, views, weights_in, follows_own_task), stores)


def homes_of(tile: TaskTile, resident: Resident) -> dict[int, View]:
    maps = {at: access.view(resident, tile.sources[at]) for at, access in tile.task.maps.items()}
    return maps | {OUTPUT: tile.task.output.view(resident, tile.box)}


def write_tiles(scheme: BufferingScheme, resident: Resident, target: Target) -> list[TileCommands]:
    tiling, task = scheme.tiling, scheme.tiling.task
    usages = {stream: tiling.usage(stream) for stream in scheme.streams}
    slots = {s: Slots(task, s, use.slot_bytes, slot_count(use, scheme.double)) for s, use in usages.items()}
    written: list[TileCommands] = []
    for tile in tiling.tiles():
        homes, weights_in = homes_of(tile, resident), None
        if task.weights and tile.box[-1].start < tiling.prefetched:
            weights_in = task.weights.prefetch_buffer
        written.append(tile_commands(tile, target, homes, slots, weights_in, bool(written)))
    return written


def interleave(task: NpuTask, tiles: list[TileCommands], double: bool, prefetch: Dma | None) -> list[Command]:
    """Order the tiles' commands. Double buffering issues each store after the next tile's compute."""
    commands: list[Dma | Compute] = list(task.table_loads)
    late_stores: list[Dma] = []
    for tile in tiles:
        commands += tile.loads
        if prefetch and tile is tiles[-1]:
            commands.append(prefetch)
        commands.append(tile.compute)
        commands += late_stores if double else tile.stores
        late_stores = tile.stores if double else []
    return with_waits(commands + late_stores)


def write_cascade(cascade: Cascade, resident: Resident, target: Target) -> list[Command]:
    members = [each.member for each in cascade]
    slots = [{s: Slots(member.task, s, size) for s, size in member.slot_sizes.items()} for member in members]
    made_rows = [0] * len(members)

    def make(level: int, wanted: range) -> Iterator[Dma | Compute]:
        """Compute the wanted rows that are still missing, after pulling their inputs from the producer."""
        member = members[level]
        for rows in split_rows([wanted], member.rows, made_rows[level]):
            tile = stripe(member.task, rows)
            homes = homes_of(tile, resident)
            if member.chained is not None and member.rolling:
                yield from make(level - 1, tile.sources[member.chained][ROW_AXIS])
                homes[member.chained] = member.rolling.view(tile.sources[member.chained])
            if level + 1 < len(members) and (rolling := members[level + 1].rolling):
                homes[OUTPUT] = rolling.view(tile.box)
            commands = tile_commands(tile, target, homes, slots[level])
            yield from commands.loads
            yield commands.compute
            yield from commands.stores
            made_rows[level] = tile.box[ROW_AXIS].stop

    tables = [load for member in members for load in member.task.table_loads]
    return with_waits([*tables, *make(len(members) - 1, range(members[-1].task.output.shape[ROW_AXIS]))])


def with_waits(commands: Iterable[Dma | Compute]) -> list[Command]:
    """Insert waits for the data hazards between the DMA and compute queues, and drain both at the end."""
    issued = dict.fromkeys(Queue, 0)
    finished = dict.fromkeys(Queue, 0)
    last_write: dict[Queue, dict[Region, int]] = {queue: {} for queue in Queue}
    last_use: dict[Queue, dict[Region, int]] = {queue: {} for queue in Queue}
    result: list[Command] = []
    for command in commands:
        own, other = (Queue.DMA, Queue.COMPUTE) if isinstance(command, Dma) else (Queue.COMPUTE, Queue.DMA)
        reads, writes = [view.region for view in command.reads], [view.region for view in command.writes]
        needed = max(
            [last_write[other].get(region, 0) for region in reads]
            + [last_use[other].get(region, 0) for region in writes],
            default=0,
        )
        if needed > finished[other]:
            result.append(Wait(command.layer, other, issued[other] - needed))
            finished[other] = needed
        issued[own] += 1
        last_use[own].update(dict.fromkeys(reads + writes, issued[own]))
        last_write[own].update(dict.fromkeys(writes, issued[own]))
        result.append(command)
    return result + [Wait(result[-1].layer, queue) for queue in Queue if issued[queue] > finished[queue]]
