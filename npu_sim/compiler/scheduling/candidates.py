"""Generates the candidates for each task's stage: routes, tilings and buffering schemes."""

import dataclasses
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache, partial

from npu_sim.compiler.buffers import Resident, aligned, views_of
from npu_sim.compiler.codegen.npu_commands import Prefetch, StageWriter, write_tiles
from npu_sim.compiler.forms import Twins
from npu_sim.compiler.hierarchy import Hierarchy, Routing, Usage
from npu_sim.compiler.scheduling.candidate_set import (
    NO_BOUNDS,
    PRICED,
    CandidateGroup,
    CandidateSet,
    Choice,
    StageCandidate,
    StageSite,
)
from npu_sim.compiler.scheduling.cascade_candidates import CascadeGenerator
from npu_sim.compiler.scheduling.kept_weights import Kept
from npu_sim.compiler.scheduling.stage_bounds import GroupBound, PrefetchBound, StageBounds
from npu_sim.compiler.tasks import WEIGHTS, NpuTask, Task, UntiledTask
from npu_sim.compiler.tiling.bands import ArrayBuffer, BankSplit
from npu_sim.compiler.tiling.buffering import BufferingScheme, SchemeSearch, Scratch
from npu_sim.machine.memory import Memory, Region
from npu_sim.machine.program import Command, Dma, SynchronousCall
from npu_sim.machine.timing.queues import count_cycles
from npu_sim.target.memory import Role
from npu_sim.target.schema import Target

_Homes = tuple[tuple[int, Memory], ...]
"""The memory in which each of a task's streams lies."""


@dataclass(frozen=True, eq=False)
class Head:
    """The weights of a task's first channels, which are at its engine before its stage starts."""

    task: NpuTask
    channels: int
    region: Region
    prefetch: Prefetch | None = None
    """What brings them during an earlier stage. None if they are kept from the inference before."""


class CandidateGenerator:
    """Every result is memoised, since many edges of the search graph share each candidate."""

    def __init__(self, target: Target) -> None:
        self.target, self.hierarchy = target, Hierarchy(target)
        self._bounds, self._twins = StageBounds(self.hierarchy), Twins()
        self._writer = StageWriter(self.hierarchy)
        self.cascades = CascadeGenerator(self.hierarchy, self._bounds, self._twins, self._writer)
        self.for_self_loading_task = cache(self._for_self_loading_task)
        self.for_untiled_task = cache(self._for_untiled_task)
        self.prefetched_head = cache(self._prefetched_head)
        self.kept_head = cache(self._kept_head)
        self._sets: dict[Hashable, CandidateSet] = {}
        self._search = cache(
            lambda task: SchemeSearch(task, target.support.kept_sums, len(self.hierarchy.homes) > 1)
        )
        self._schemes = cache(lambda task, *kind: self._search(task).schemes(*kind))
        self._scratch = cache(lambda scheme: self.hierarchy.usage(scheme.slot_sizes))
        self._for_twin = cache(BufferingScheme.for_twin)
        self._homes = cache(_homes)
        self._routings = cache(self._list_routings)

    def price(self, commands: list[Command]) -> int:
        return count_cycles(commands, self.target, self._bounds.tiles.model)

    def least_buffers(self, task: Task, resident: Resident) -> Iterator[list[Scratch]]:
        """The buffers of each way to run a task without double buffering."""
        if isinstance(task, UntiledTask):
            command = task.command(views_of(task.reads, resident), views_of(task.writes, resident))
            yield [Scratch(each.name, each.memory, each.size) for each in self._arenas(command)]
            return
        homes = self._homes(task, resident, None)
        self.hierarchy.require_routes(task, dict(homes))
        banks = []
        if self.hierarchy.loads_itself(task):
            banks = ArrayBuffer(task, self.hierarchy, self.hierarchy.sizes[0]).least_buffers()
        for routing in self._routings(task, homes):
            schemes = self._schemes(task, routing.slots, 0, False, routing.is_optional)
            yield from (scheme.buffers + banks for scheme in schemes)

    def _usage(self, buffers: list[Scratch]) -> Usage:
        return self.hierarchy.usage((each.memory, each.size) for each in buffers)

    def _prefetched_head(self, task: NpuTask, home: Memory, channels: int) -> Head | None:
        """None unless these weights reach the engine by DMA."""
        hierarchy, weights = self.hierarchy, task.weights
        assert weights is not None
        route = next(iter(hierarchy.options(home, task.engine, Role.WEIGHTS)), ())
        if len(route) < 2 or hierarchy.loads_itself(task):
            return None
        name, size = f"{weights.name}: first weights", weights.size(range(channels))
        relays = (Region(f"{name} in {memory}", memory, size) for memory in route[1:-1])
        stored = hierarchy.located(weights.chunk(range(channels)).region, home)
        region, is_spread = Region(name, route[-1], size), channels > len(weights.prefetched)
        return Head(task, channels, region, Prefetch(task.layer, (stored, *relays, region), is_spread))

    def _kept_head(self, task: NpuTask, kept: Kept) -> Head:
        assert task.weights is not None
        chunk = task.weights.chunk(range(kept.channels))
        return Head(task, kept.channels, self.hierarchy.located(chunk.region, kept.memory))

    def _for_untiled_task(self, task: UntiledTask, resident: Resident) -> CandidateSet:
        command = task.command(views_of(task.reads, resident), views_of(task.writes, resident))
        site, hierarchy = StageSite((), resident), self.hierarchy
        if not isinstance(command, Dma):
            # A synchronous call costs the same in every plan, so it counts as zero here.
            arenas = self._arenas(command)
            call = StageCandidate(
                hierarchy.usage_of(arenas), lambda *_: [command], NO_BOUNDS, 0, PRICED, arenas
            )
            return CandidateSet(site, [call])
        if not hierarchy.can_copy(command.source.region.memory, command.destination.region.memory):
            return CandidateSet(site, [])
        copy = StageCandidate(hierarchy.nothing, lambda *_: self._writer.with_waits([command]), NO_BOUNDS)
        return CandidateSet(site, [copy])

    def _arenas(self, command: Command) -> tuple[Region, ...]:
        """The on-chip memory that a command's sub-programs need."""
        programs = command.programs if isinstance(command, SynchronousCall) else ()
        sizes = {m: max((each.bytes_in(m) for each in programs), default=0) for m in self.hierarchy.on_chip}
        name = f"{command.layer.name}: arena"
        return tuple(Region(name, memory, aligned(size)) for memory, size in sizes.items() if size)

    def for_task(self, site: StageSite, weights_home: Memory | None, prefetched: int) -> CandidateSet:
        """The site's head has the weights of the first `prefetched` channels."""
        (task,), head = site.tasks, site.head.memory if site.head else None
        has_all_weights = task.weights is not None and prefetched == task.weights.channels
        homes = self._homes(task, site.resident, head if has_all_weights else weights_home)
        moves = tuple([(each.route, each.regions[0].size) for each in site.prefetches])
        task = self._twins.first(task)
        prefetches = self._bounds.of_prefetches(moves, tuple([each.is_spread for each in site.prefetches]))
        key = task, homes, head, prefetched, prefetches
        if key not in self._sets:
            groups: list[Choice] = []
            for routing in self._routings(self._twins.first_of_form(task), homes, has_all_weights):
                traffic = self._bounds.of_traffic(task, routing, prefetched, prefetches)
                bounds = self._bounds.of_groups(task, routing, prefetched)
                for double, bound in zip((False, True), bounds, strict=False):
                    members = partial(
                        self._list_group, task, routing, prefetched, double, head, prefetches, bound
                    )
                    groups.append(
                        CandidateGroup(max(bound.least, traffic, bound.loading + prefetches.queued), members)
                    )
            self._sets[key] = CandidateSet(site, groups)
        return self._sets[key]

    def _list_group(
        self,
        task: NpuTask,
        routing: Routing,
        prefetched: int,
        double: bool,
        head: Memory | None,
        prefetches: PrefetchBound,
        bound: GroupBound,
    ) -> list[StageCandidate]:
        schemes = self._schemes(task, routing.slots, prefetched, double, routing.is_optional)
        if routing.is_optional and (
            prefetches.moves or (task.weights and 0 < prefetched < task.weights.channels)
        ):
            # Beside feature maps that are large enough to cut in area, a prefetch gains next to nothing.
            area = task.output.shape[:-1]
            schemes = [each for each in schemes if each.tiling.count <= 2 or each.tiling.shape[:-1] == area]
        return [
            StageCandidate(
                self._scratch(scheme),
                partial(self._write, scheme, routing),
                self._bounds.of_scheme(scheme, routing, head, prefetches, bound),
                self._bounds.of_counts(scheme, routing),
            )
            for scheme in schemes
        ]

    def _write(
        self, scheme: BufferingScheme, routing: Routing, site: StageSite, only_to_time: bool
    ) -> list[Command]:
        own = self._for_twin(scheme, site.tasks[0])
        return self._writer.task(own, routing, site.resident, site.head, site.prefetches, only_to_time)

    def _list_routings(self, task: NpuTask, homes: _Homes, has_all_weights: bool = False) -> list[Routing]:
        """Of the streams that an engine can also use in place, all are buffered, or the weights, or none."""
        weights = set() if has_all_weights else {WEIGHTS}
        choices = (
            [set[int]()] if self.hierarchy.loads_itself(task) else [{*task.streams, *weights}, weights, set()]
        )
        routings = (self.hierarchy.routing(task, dict(homes), each) for each in choices)
        return list(dict.fromkeys(filter(None, routings)))

    def _for_self_loading_task(
        self, task: NpuTask, resident: Resident, kept: Kept | None, room: int
    ) -> CandidateSet:
        """`room` is the part of the array's buffer that holds no kept weights."""
        hierarchy = self.hierarchy
        is_kept = kept is not None and kept.memory is hierarchy.array_buffer
        buffer = ArrayBuffer(task, hierarchy, room, is_kept)

        def write(scheme: BufferingScheme, routing: Routing, split: BankSplit, *_: object) -> list[Command]:
            tiles, before = [], None
            written = write_tiles(scheme, routing, resident, None, hierarchy)
            for tile, commands in zip(scheme.tiling.tiles(), written, strict=True):
                command, *streamed = commands.computes
                if is_kept and tile.chunk:
                    # The buffer keeps the weights alone. Scale records belong to the output stage.
                    weights = tile.chunk.read_from(hierarchy.located(tile.chunk.region, Memory.SRAM))[0]
                    command = dataclasses.replace(command, weights=weights)
                before = None if WEIGHTS in routing.buffered and commands.loads else before
                before = buffer.stated(command, before, split)
                tiles.append(commands._replace(computes=[before, *streamed]))
            return self._writer.interleaved(task, tiles, scheme.double)

        def candidates() -> Iterator[StageCandidate]:
            homes = self._homes(task, resident, kept.memory if kept and not is_kept else None)
            for routing in self._routings(task, homes):
                schemes = [BufferingScheme(tiling, routing.slots, False) for tiling in buffer.tilings()]
                for double in (False, True) if routing.slots else ():
                    schemes += self._schemes(task, routing.slots, 0, double, routing.is_optional)
                for scheme in schemes:
                    if split := buffer.split(scheme.tiling):
                        banks = buffer.buffers(split)
                        yield StageCandidate(
                            self._usage(scheme.buffers + banks),
                            partial(write, scheme, routing, split),
                            self._bounds.of_sampled_self_loading(scheme.tiling, routing, buffer, split),
                            self._bounds.of_self_loading(scheme.tiling, routing),
                            reserved=tuple(Region(*each) for each in banks if each.size),
                        )

        return CandidateSet(StageSite((task,), resident), [CandidateGroup(0, candidates)])


def _homes(task: NpuTask, resident: Resident, weights_home: Memory | None) -> _Homes:
    homes = [(stream, access.buffer.memory(resident)) for stream, access in task.streams.items()]
    return (*homes, (WEIGHTS, weights_home or task.weights.memory)) if task.weights else tuple(homes)
