"""Generates the candidates for each stage (buffering schemes, stripe heights), and evaluates them lazily."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from operator import le

from npu_sim.compiler.buffers import Resident, aligned, views_of
from npu_sim.compiler.codegen.npu_commands import Prefetch, interleave, with_waits, write_cascade, write_tiles
from npu_sim.compiler.hierarchy import Hierarchy, Routing, Usage, fits, plus
from npu_sim.compiler.scheduling.kept_weights import Kept
from npu_sim.compiler.scheduling.stage_bounds import StageBounds
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Task, UntiledTask
from npu_sim.compiler.tiling.bands import ArrayBuffer, BankSplit
from npu_sim.compiler.tiling.buffering import BufferingScheme, SchemeSearch, Scratch
from npu_sim.compiler.tiling.cascades import STRIPE_ROWS, Cascade, CascadeMember
from npu_sim.machine.memory import Memory, Region
from npu_sim.machine.program import Command, Dma, SynchronousCall
from npu_sim.machine.timing.queues import count_cycles
from npu_sim.target.memory import Role
from npu_sim.target.schema import Target

_Chain = tuple[tuple[NpuTask, int | None, Routing], ...]
"""For each task of a cascade: its input from the task before, and the routes of its streams."""


@dataclass(frozen=True, eq=False)
class Head:
    """The weights of a task's first channels, which are at its engine before its stage starts."""

    task: NpuTask
    channels: int
    region: Region
    prefetch: Prefetch | None = None
    """What brings them during an earlier stage. None if they are kept from the inference before."""


@dataclass(eq=False, slots=True)
class StageCandidate:
    """One way to run a stage. Its commands are emitted only if it might be the fastest."""

    scratch: Usage
    """Its own buffers, besides the resident tensors."""
    cycles: float
    """A lower bound, until `commands` is set and it is the timing model's figure."""
    write: Callable[[], list[Command]]
    tighter_bound: Callable[[], float] | None = None
    """A costlier bound, or None once it is applied. It may rule the candidate out before it is emitted."""
    commands: list[Command] | None = None
    reserved: tuple[Region, ...] = ()
    """The scratch that no command addresses."""


@dataclass(eq=False, slots=True)
class CandidateGroup:
    """Candidates that share a lower bound on their cycles. They are listed only if that is competitive."""

    lower_bound: float
    list_candidates: Callable[[], list[StageCandidate]]
    candidates: list[StageCandidate] | None = None

    def expand(self) -> list[StageCandidate]:
        if self.candidates is None:
            self.candidates = self.list_candidates()
        return self.candidates


@dataclass(eq=False, slots=True)
class CandidateSet:
    """All the candidates for one stage."""

    groups: list[CandidateGroup]

    def cycles(self, free: Usage) -> float:
        """A lower bound on the stage's cycles with this much room for scratch."""
        least = math.inf
        for group in self.groups:
            if group.candidates is None:
                least = min(least, group.lower_bound)
            else:
                for candidate in group.candidates:
                    if candidate.cycles < least and all(map(le, candidate.scratch, free)):
                        least = candidate.cycles
        return least

    def min_scratch_bytes(self, index: int, free: Usage) -> float:
        """The least scratch in one memory of those that fit, or the bound 0 while some group is unlisted."""
        if any(group.candidates is None for group in self.groups):
            return 0
        usages = (each.scratch for group in self.groups for each in group.expand())
        return min((usage[index] for usage in usages if fits(usage, free)), default=math.inf)


class CandidateGenerator:
    """Every result is memoised, since many edges of the search graph share each candidate."""

    def __init__(self, target: Target) -> None:
        self.target, self.hierarchy = target, Hierarchy(target)
        self._bounds = StageBounds(self.hierarchy)
        self.for_task = cache(self._for_task)
        self.for_self_loading_task = cache(self._for_self_loading_task)
        self.for_untiled_task = cache(self._for_untiled_task)
        self.for_cascade = cache(self._for_cascade)
        self.prefetched_head = cache(self._prefetched_head)
        self.kept_head = cache(self._kept_head)
        self._search = cache(
            lambda task: SchemeSearch(task, target.support.kept_sums, len(self.hierarchy.homes) > 1)
        )
        self._schemes = cache(lambda task, *kind: self._search(task).schemes(*kind))
        self._scratch = cache(lambda scheme: self._usage(scheme.buffers))
        self._written = cache(partial(write_tiles, hierarchy=self.hierarchy))
        self._member = cache(CascadeMember)
        self._cascade = cache(self._cascade_of)
        self._cascade_scratch = cache(self._scratch_of_cascade)
        self._homes = cache(_homes)
        self._routings = cache(self._list_routings)
        self._member_routing = cache(self._route_member)

    def resolve(self, choices: CandidateSet, free: Usage) -> StageCandidate | None:
        """The first candidate that fits and whose exact cycles equal the stage's lower bound.

        Returns None if there is none, in which case evaluating the candidates has raised that bound.
        """
        bound = choices.cycles(free)
        for group in choices.groups:
            for candidate in group.expand() if group.lower_bound <= bound or group.candidates else ():
                while candidate.cycles <= bound and fits(candidate.scratch, free):
                    if candidate.commands is not None:
                        return candidate
                    self._tighten(candidate)
        return None

    def _tighten(self, candidate: StageCandidate) -> None:
        if candidate.tighter_bound:
            candidate.cycles, candidate.tighter_bound = max(candidate.cycles, candidate.tighter_bound()), None
        else:
            candidate.commands = candidate.write()
            candidate.cycles = count_cycles(candidate.commands, self.target)

    def least_buffers(self, task: Task, resident: Resident) -> Iterator[list[Scratch]]:
        """The buffers of each way to run a task without double buffering."""
        if isinstance(task, UntiledTask):
            command = task.command(views_of(task.reads, resident), views_of(task.writes, resident))
            yield [Scratch(each.name, each.memory, each.size) for each in self._arenas(command)]
            return
        self.hierarchy.require_routes(task, self._homes(task, resident, None))
        banks = []
        if self.hierarchy.loads_itself(task):
            banks = ArrayBuffer(task, self.hierarchy, self.hierarchy.sizes[0]).least_buffers()
        for routing in self._routings(task, resident, None):
            yield from (scheme.buffers + banks for scheme in self._schemes(task, routing.slots, 0, False))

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
        if not isinstance(command, Dma):
            # A synchronous call costs the same in every plan, so it counts as zero here.
            arenas = self._arenas(command)
            scratch = self.hierarchy.usage_of(arenas)
            candidate = StageCandidate(scratch, 0, lambda: [command], commands=[command], reserved=arenas)
        elif self.hierarchy.can_copy(command.source.region.memory, command.destination.region.memory):
            candidate = StageCandidate(
                self.hierarchy.nothing, 0, partial(with_waits, [command], self.hierarchy)
            )
        else:
            return CandidateSet([])
        return CandidateSet([CandidateGroup(0, lambda: [candidate])])

    def _arenas(self, command: Command) -> tuple[Region, ...]:
        """The on-chip memory that a command's sub-programs need."""
        programs = command.programs if isinstance(command, SynchronousCall) else ()
        sizes = {m: max((each.bytes_in(m) for each in programs), default=0) for m in self.hierarchy.on_chip}
        name = f"{command.layer.name}: arena"
        return tuple(Region(name, memory, aligned(size)) for memory, size in sizes.items() if size)

    def _for_task(
        self,
        task: NpuTask,
        resident: Resident,
        weights_home: Memory | None,
        head: Head | None,
        prefetches: tuple[Prefetch, ...],
    ) -> CandidateSet:
        """`prefetches` bring weights for later tasks while this one runs."""
        prefetched, region = (head.channels, head.region) if head else (0, None)
        has_all_weights = task.weights is not None and prefetched == task.weights.channels
        if has_all_weights and region:
            weights_home = region.memory
        moves = tuple((tuple(at.memory for at in each.regions), each.regions[0].size) for each in prefetches)

        def write(scheme: BufferingScheme, routing: Routing) -> list[Command]:
            tiles = self._written(scheme, routing, resident, region)
            return with_waits(interleave(task, tiles, scheme.double, prefetches), self.hierarchy)

        def list_candidates(routing: Routing, double: bool, lower_bound: float) -> list[StageCandidate]:
            bound = partial(self._bounds.of_scheme, routing, region.memory if region else None, moves)
            return [
                StageCandidate(
                    self._scratch(scheme),
                    max(lower_bound, bound(scheme, False)),
                    partial(write, scheme, routing),
                    partial(bound, scheme, True),
                )
                for scheme in self._schemes(task, routing.slots, prefetched, double)
            ]

        groups = []
        for routing in self._routings(task, resident, weights_home, has_all_weights):
            bus_bound = self._bounds.of_traffic(task, routing, prefetched, moves)
            for double in (False, True) if routing.buffered else (False,):
                bound = max(self._bounds.of_group(task, routing, prefetched, double), bus_bound)
                groups.append(CandidateGroup(bound, partial(list_candidates, routing, double, bound)))
        return CandidateSet(groups)

    def _list_routings(
        self, task: NpuTask, resident: Resident, weights_home: Memory | None, has_all_weights: bool = False
    ) -> list[Routing]:
        """Of the streams that an engine can also use in place, all are buffered, or the weights, or none."""
        homes, weights = self._homes(task, resident, weights_home), set() if has_all_weights else {WEIGHTS}
        choices = (
            [set[int]()] if self.hierarchy.loads_itself(task) else [{*task.streams, *weights}, weights, set()]
        )
        return list(
            dict.fromkeys(filter(None, (self.hierarchy.routing(task, homes, each) for each in choices)))
        )

    def _for_self_loading_task(
        self, task: NpuTask, resident: Resident, kept: Kept | None, room: int
    ) -> CandidateSet:
        """`room` is the part of the array's buffer that holds no kept weights."""
        hierarchy = self.hierarchy
        is_kept = kept is not None and kept.memory is hierarchy.array_buffer
        buffer = ArrayBuffer(task, hierarchy, room, is_kept)

        def write(scheme: BufferingScheme, routing: Routing, split: BankSplit) -> list[Command]:
            tiles, before = [], None
            written = write_tiles(scheme, routing, resident, None, hierarchy)
            for tile, commands in zip(scheme.tiling.tiles(), written, strict=True):
                command, *streamed = commands.computes
                if is_kept and tile.chunk:
                    # The buffer keeps the weights alone. Scale records belong to the output stage.
                    weights, _ = tile.chunk.read_from(hierarchy.located(tile.chunk.region, Memory.SRAM))
                    command = dataclasses.replace(command, weights=weights)
                before = None if WEIGHTS in routing.buffered and commands.loads else before
                before = buffer.stated(command, before, split)
                tiles.append(commands._replace(computes=[before, *streamed]))
            return with_waits(interleave(task, tiles, scheme.double, ()), hierarchy)

        def candidates() -> Iterator[StageCandidate]:
            for routing in self._routings(task, resident, kept.memory if kept and not is_kept else None):
                schemes = [BufferingScheme(tiling, routing.slots, False) for tiling in buffer.tilings()]
                for double in (False, True) if routing.slots else ():
                    schemes += self._schemes(task, routing.slots, 0, double)
                for scheme in schemes:
                    if split := buffer.split(scheme.tiling):
                        banks = buffer.buffers(split)
                        yield StageCandidate(
                            self._usage(scheme.buffers + banks),
                            self._bounds.of_self_loading(scheme.tiling, routing),
                            partial(write, scheme, routing, split),
                            partial(
                                self._bounds.of_sampled_self_loading, scheme.tiling, routing, buffer, split
                            ),
                            reserved=tuple(Region(*each) for each in banks if each.size),
                        )

        return CandidateSet([CandidateGroup(0, lambda: list(candidates()))])

    def _for_cascade(
        self,
        tasks: tuple[NpuTask, ...],
        chained: tuple[int, ...],
        resident: Resident,
        weights_homes: tuple[Memory | None, ...],
    ) -> CandidateSet:
        """`chained` is, for each task after the first, the input that comes from the task before."""
        rolling = list(map(self.hierarchy.between, tasks, tasks[1:], chained))
        members = list(
            zip(tasks, [None, *chained], [None, *rolling], [*rolling, None], weights_homes, strict=True)
        )
        chains: dict[_Chain, None] = {}
        for buffers_weights in (False, True):
            routings = [self._member_routing(resident, buffers_weights, *member) for member in members]
            if not all(routings):
                return CandidateSet([])
            chains[tuple(zip(tasks, [None, *chained], filter(None, routings), strict=True))] = None
        bound = self._bounds.of_chain(self._cascade(next(iter(chains)), 1))
        return CandidateSet(
            [CandidateGroup(bound, partial(self._list_cascades, list(chains), resident, bound))]
        )

    def _route_member(
        self,
        resident: Resident,
        buffers_weights: bool,
        task: NpuTask,
        chained: int | None,
        rows_in: Memory | None,
        rows_out: Memory | None,
        weights_home: Memory | None,
    ) -> Routing | None:
        """A tensor within the chain is never resident, but it lies in a rolling buffer."""
        homes = dict(self._homes(task, resident, weights_home))
        homes |= {chained: rows_in} if chained is not None and rows_in else {}
        homes |= {OUTPUT: rows_out} if rows_out else {}
        return self.hierarchy.routing(task, homes, {WEIGHTS} if buffers_weights else ())

    def _list_cascades(
        self, chains: list[_Chain], resident: Resident, lower_bound: float
    ) -> list[StageCandidate]:
        tasks = [task for task, _, _ in chains[0]]
        tables = sum(load.destination.region.size for task in tasks for load in task.table_loads)
        if tables > self.target.support.table_ram_bytes:
            return []
        height = max(task.output.shape[1] for task in tasks)
        # Stripes that are taller than every tensor would only repeat a candidate.
        cascades = (
            self._cascade(chain, rows) for rows in STRIPE_ROWS if rows < 2 * height for chain in chains
        )
        return [
            StageCandidate(
                self._cascade_scratch(cascade),
                max(lower_bound, self._bounds.of_cascade(cascade)),
                partial(write_cascade, cascade, resident, self.hierarchy),
                partial(self._bounds.of_costed_cascade, cascade),
            )
            for cascade in cascades
        ]

    def _cascade_of(self, chain: _Chain, rows: int) -> Cascade:
        (task, source, routing), rest = chain[0], chain[1:]
        return Cascade(self._member(task, rows, source, routing), self._cascade(rest, rows) if rest else None)

    def _scratch_of_cascade(self, cascade: Cascade) -> Usage:
        own = self.hierarchy.usage(cascade.member.buffers)
        return plus(own, self._cascade_scratch(cascade.tail)) if cascade.tail else own


def _homes(task: NpuTask, resident: Resident, weights_home: Memory | None) -> Mapping[int, Memory]:
    """The memory in which each of a task's streams lies."""
    memories = {stream: access.buffer.memory(resident) for stream, access in task.streams.items()}
    return memories | ({WEIGHTS: weights_home or task.weights.memory} if task.weights else {})
