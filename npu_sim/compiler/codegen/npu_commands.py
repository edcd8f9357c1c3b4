"""Emits the DMA, compute and wait commands of one stage: a tiled task or a cascade."""

import itertools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from npu_sim.compiler.buffers import Resident
from npu_sim.compiler.hierarchy import Hierarchy, Route, Routing
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask
from npu_sim.compiler.tiling.buffering import BufferingScheme, slot_count, stream_name
from npu_sim.compiler.tiling.cascades import ROW_AXIS, CascadeMember, split_rows, stripe
from npu_sim.compiler.tiling.tiles import TaskTile
from npu_sim.ir import Layer
from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.memory import ALIGNMENT, Memory, Region, View
from npu_sim.machine.program import Command, Compute, Dma, Queue, Wait

_MIN_PIECE_BYTES = 2048


class Slots:
    """The tile buffers of one stream.

    Where its engine uses it, it has one slot, or two that alternate for double buffering. It has one more in
    each memory that it passes through on the way.
    """

    def __init__(self, task: NpuTask, stream: int, route: Route, size: int, count: int = 1) -> None:
        name = stream_name(task, stream)
        self._relays = [Region(f"{name} in {memory}", memory, size) for memory in route[:-1]]
        self._regions = [Region(f"{name} {turn}", route[-1], size) for turn in "AB"[:count]]
        self.turn = -1
        self._holding: Hashable = None

    @property
    def current(self) -> list[Region]:
        """The slots of the present content, from its home to its engine."""
        return [*self._relays, self._regions[self.turn]]

    def take(self, content: Hashable) -> bool:
        """Make `current` the slots for `content`. Returns True if the content must be loaded."""
        if content == self._holding:
            return False
        self.turn, self._holding = (self.turn + 1) % len(self._regions), content
        return True


class TileCommands(NamedTuple):
    loads: list[Dma]
    computes: list[Compute]
    stores: list[Dma]


class Prefetch(NamedTuple):
    """A later task's weights, and the regions that they pass from their home to their buffer."""

    layer: Layer
    regions: tuple[Region, ...]
    is_spread: bool
    """It goes in pieces, one behind each tile, so that no tile waits long for its own loads."""

    @property
    def route(self) -> Route:
        return tuple([region.memory for region in self.regions])

    def hops(self, piece: int = 0, pieces: int = 1) -> list[Dma]:
        size = self.regions[0].size
        step = round_up(max(ceil_div(size, pieces), _MIN_PIECE_BYTES), ALIGNMENT)
        length = min(step, size - piece * step)
        views = [View.of_bytes(region, piece * step, length) for region in self.regions]
        return _hops(self.layer, views) if length > 0 else []


def _hops(layer: Layer, views: Sequence[View]) -> list[Dma]:
    return [Dma(layer, *ends) for ends in itertools.pairwise(views)]


def _side_by_side(transfers: Sequence[list[Dma]]) -> list[Dma]:
    """Every first hop, then every second one, so that one wait serves them all."""
    return [hop for hops in itertools.zip_longest(*transfers) for hop in hops if hop]


def tile_commands(
    tile: TaskTile,
    hierarchy: Hierarchy,
    homes: dict[int, View],
    routing: Routing,
    slots: dict[int, Slots],
    missing: Container[int],
    weights_in: Region | None = None,
    follows_own_task: bool = False,
) -> TileCommands:
    """`homes` has each feature map's view in its own tensor.

    Streams with `slots` are copied through them. The slots hold the tile's operands, besides the `missing`.
    """
    layer, loads, stores, views = tile.task.layer, [], [], dict(homes)
    for stream, home in homes.items():
        if stream in slots:
            copies = [tile.task.streams[stream].tile_view(slot, home.shape) for slot in slots[stream].current]
            views[stream] = copies[-1]
            if stream == OUTPUT:
                stores = [] if tile.is_partial else _hops(layer, [*reversed(copies), home])
            elif stream in missing and home.nbytes:
                loads.append(_hops(layer, [home, *copies]))
    if weights_in is None and (chunk := tile.chunk):
        weights_in = stored = hierarchy.located(chunk.region, routing.routes[WEIGHTS][0])
        if WEIGHTS in slots:
            if WEIGHTS in missing:
                loads.append(Prefetch(layer, (stored, *slots[WEIGHTS].current), is_spread=False).hops())
            weights_in = slots[WEIGHTS].current[-1]
    computes = tile.computes(hierarchy.target, views, weights_in, follows_own_task)
    return TileCommands(_side_by_side(loads), computes, stores)


def homes_of(tile: TaskTile, resident: Resident) -> dict[int, View]:
    return {at: tile.view(at, access.buffer.region(resident)) for at, access in tile.task.streams.items()}


def write_tiles(
    scheme: BufferingScheme,
    routing: Routing,
    resident: Resident,
    head: Region | None,
    hierarchy: Hierarchy,
    repeats: bool = False,
) -> list[TileCommands]:
    """`head` holds the weights of the tiling's `prefetched` channels.

    With `repeats`, a tile's commands also stand for later tiles that differ only in their addresses. Such a
    list takes the same cycles, and is much quicker to write.
    """
    tiling, task, slots = scheme.tiling, scheme.tiling.task, {}
    for stream, route in scheme.slots:
        usage = tiling.usage(stream)
        slots[stream] = Slots(task, stream, route, usage.slot_bytes, slot_count(usage, scheme.double))
    written: list[TileCommands] = []
    known: dict[Hashable, TileCommands] = {}
    kinds = tiling.kinds() if repeats else itertools.count()
    for (box, part), kind, *contents in zip(
        tiling.boxes(), kinds, *map(tiling.contents, slots), strict=False
    ):
        weights_in = head if head and box[-1].start < tiling.prefetched else None
        missing = [
            stream
            for stream, content in zip(slots, contents, strict=True)
            if not (weights_in and stream == WEIGHTS) and slots[stream].take(content)
        ]
        key = kind, bool(written), *[each.turn for each in slots.values()], *missing
        if key not in known:
            tile = TaskTile.of(task, box, part)
            homes = homes_of(tile, resident)
            known[key] = tile_commands(
                tile, hierarchy, homes, routing, slots, missing, weights_in, bool(written)
            )
        written.append(known[key])
    return written


class _Use(NamedTuple):
    """A command with its queue and the regions that it touches."""

    command: Dma | Compute
    queue: Queue
    reads: list[Region]
    writes: list[Region]
    ends_job: bool


class StageWriter:
    """Emits whole stages. Candidates share their commands where they can, and so what is known of those."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        self._hierarchy = hierarchy
        self._transferring = list(map(Queue.of, hierarchy.dma_engines))
        self._tiles = cache(partial(write_tiles, hierarchy=hierarchy))
        self._hops = cache(Prefetch.hops)
        self._slots = cache(_slots_of_member)
        self._stripe = cache(self._write_stripe)
        self._uses: dict[Dma | Compute, _Use] = {}

    def task(
        self,
        scheme: BufferingScheme,
        routing: Routing,
        resident: Resident,
        head: Region | None,
        prefetches: Sequence[Prefetch],
        only_to_time: bool,
    ) -> list[Command]:
        tiles = self._tiles(scheme, routing, resident, head, repeats=only_to_time and scheme.tiling.count > 2)
        return self.interleaved(scheme.tiling.task, tiles, scheme.double, prefetches)

    def interleaved(
        self, task: NpuTask, tiles: list[TileCommands], double: bool, prefetches: Sequence[Prefetch] = ()
    ) -> list[Command]:
        """Order the tiles' commands. Double buffering issues each store after the next tile's compute."""
        commands: list[Dma | Compute] = list(task.table_loads)
        late_stores: list[Dma] = []
        for index, tile in enumerate(tiles):
            commands += tile.loads
            if prefetches:
                pieces = [self._hops(each, index, len(tiles)) for each in prefetches if each.is_spread]
                is_last = index == len(tiles) - 1
                whole = [self._hops(each) for each in prefetches if is_last and not each.is_spread]
                # A second hop waits for the first, and that wait must not hold back the operation.
                commands += [*(hops[0] for hops in whole), *tile.computes]
                commands += _side_by_side([*pieces, *(hops[1:] for hops in whole)])
            else:
                commands += tile.computes
            commands += late_stores if double else tile.stores
            late_stores = tile.stores if double else []
        return self.with_waits(commands + late_stores)

    def cascade(self, members: Sequence[CascadeMember], resident: Resident) -> list[Command]:
        commands: list[Dma | Compute] = [load for member in members for load in member.task.table_loads]
        latest: list[TaskTile | None] = [None] * len(members)
        followers = [*members[1:], None]
        homes = [tuple([each.buffer.region(resident) for each in m.task.streams.values()]) for m in members]

        def make(level: int, wanted: range) -> None:
            """Compute the wanted rows that are still missing, after pulling in their inputs."""
            member, before = members[level], latest[level]
            for rows in split_rows([wanted], member.rows, before.box[ROW_AXIS].stop if before else 0):
                tile = stripe(member.task, rows)
                if member.chained is not None:
                    make(level - 1, tile.sources[member.chained][ROW_AXIS])
                commands.extend(self._stripe(member, followers[level], tile, latest[level], homes[level]))
                latest[level] = tile

        make(len(members) - 1, range(members[-1].task.output.shape[ROW_AXIS]))
        return self.with_waits(commands, takes_turns=True)

    def _write_stripe(
        self,
        member: CascadeMember,
        follower: CascadeMember | None,
        tile: TaskTile,
        before: TaskTile | None,
        regions: tuple[Region, ...],
    ) -> list[Dma | Compute]:
        """`before` is the member's previous stripe, whose operands its slots still hold."""
        homes, slots = {}, self._slots(member)
        for stream, region in zip(member.task.streams, regions, strict=True):
            reader = follower if stream == OUTPUT else member if stream == member.chained else None
            rolling = reader and reader.rolling
            homes[stream] = rolling.view(tile.box_of(stream)) if rolling else tile.view(stream, region)
        missing = [
            stream
            for stream in slots
            if not before or (stream != WEIGHTS and before.box_of(stream) != tile.box_of(stream))
        ]
        commands = tile_commands(tile, self._hierarchy, homes, member.routing, slots, missing)
        return list(itertools.chain(*commands))

    def with_waits(self, commands: Iterable[Dma | Compute], takes_turns: bool = False) -> list[Command]:
        """Give each transfer its engine, insert waits for data hazards, and drain every queue at the end.

        Operations on one engine keep their order by themselves. Transfers overlap, so one that reads what
        another wrote must wait even in the same queue. With `takes_turns`, a job also waits for all other
        engines' jobs.
        """
        transferring = self._transferring
        issued = dict.fromkeys([*transferring, Queue.COMPUTE], 0)
        finished: dict[Queue, int] = defaultdict(int)
        last_write: dict[Region, dict[Queue, int]] = defaultdict(dict)
        last_use: dict[Region, dict[Queue, int]] = defaultdict(dict)
        result: list[Command] = []
        for job in self._jobs(commands):
            needed: list[tuple[Queue, int]] = []
            for _, own, reads, writes, _ in job:
                for region in reads:
                    for queue, count in last_write[region].items():
                        if count > finished[queue] and (queue is not own or own in transferring):
                            needed.append((queue, count))
                for region in writes:
                    for queue, count in last_use[region].items():
                        if count > finished[queue] and queue is not own:
                            needed.append((queue, count))
            first = job[0]
            if takes_turns and first.queue not in transferring:
                for queue, count in issued.items():
                    if count > finished[queue] and queue is not first.queue and queue not in transferring:
                        needed.append((queue, count))
            if needed:
                for queue, count in dict(sorted(needed)).items():
                    result.append(Wait(first.command.layer, queue, issued[queue] - count))
                    finished[queue] = count
            for command, own, reads, writes, _ in job:
                count = issued[own] = issued.get(own, 0) + 1
                for region in reads:
                    last_use[region][own] = count
                for region in writes:
                    last_use[region][own] = last_write[region][own] = count
                result.append(command)
        return result + [Wait(result[-1].layer, queue) for queue in issued if issued[queue] > finished[queue]]

    def _jobs(self, commands: Iterable[Dma | Compute]) -> Iterator[list[_Use]]:
        """Each transfer alone, and each chain of operations together, since no wait may stand within one."""
        job: list[_Use] = []
        for command in commands:
            job.append(use := self._uses.get(command) or self._use_of(command))
            if use.ends_job:
                yield job
                job = []

    def _use_of(self, given: Dma | Compute) -> _Use:
        command = self._hierarchy.carried(given) if isinstance(given, Dma) else given
        ends_job = isinstance(command, Dma) or not command.work.chained
        self._uses[given] = use = _Use(
            command, command.queue, _regions(command.reads), _regions(command.writes), ends_job
        )
        return use


def _slots_of_member(member: CascadeMember) -> dict[int, Slots]:
    return {s: Slots(member.task, s, route, member.slot_sizes[s]) for s, route in member.routing.slots}


def _regions(views: Iterable[View]) -> list[Region]:
    return [view.region for view in views if view.region.memory is not Memory.STREAM]
