"""Generates the candidates for each stage (buffering schemes, stripe heights), and evaluates them lazily."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from npu_sim.compiler.buffers import Resident, aligned, views_of
from npu_sim.compiler.codegen.npu_commands import interleave, with_waits, write_cascade, write_tiles
from npu_sim.compiler.scheduling.stage_bounds import StageBounds
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Streams, Task, UntiledTask
from npu_sim.compiler.tiling.buffering import BufferingScheme, SchemeSearch, stream_name
from npu_sim.compiler.tiling.cascades import STRIPE_ROWS, Cascade, CascadeMember
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Command, Dma
from npu_sim.machine.timing.queues import count_cycles
from npu_sim.target.schema import Target

_Chain = tuple[tuple[NpuTask, int | None, Streams], ...]
"""For each task of a cascade: its input from the task before, and its streams in external memory."""


@dataclass(eq=False, slots=True)
class StageCandidate:
    """One way to run a stage. Its commands are emitted only if it might be the fastest."""

    scratch_bytes: int
    """SRAM for its own buffers, besides the resident tensors."""
    cycles: float
    """A lower bound, until `commands` is set and it is the timing model's figure."""
    write: Callable[[], list[Command]]
    tighter_bound: Callable[[], float] | None = None
    """A costlier bound, or None once it is applied. It may rule the candidate out before it is emitted."""
    commands: list[Command] | None = None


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

    def cycles(self, free_bytes: int) -> float:
        """A lower bound on the stage's cycles with `free_bytes` bytes of scratch."""
        least = math.inf
        for group in self.groups:
            if group.candidates is None:
                least = min(least, group.lower_bound)
            else:
                for candidate in group.candidates:
                    if candidate.cycles < least and candidate.scratch_bytes <= free_bytes:
                        least = candidate.cycles
        return least

    def min_scratch_bytes(self) -> float:
        """The least scratch of any candidate, or the lower bound 0 while some group is unlisted."""
        if any(group.candidates is None for group in self.groups):
            return 0
        return min((each.scratch_bytes for group in self.groups for each in group.expand()), default=math.inf)


class CandidateGenerator:
    """Every result is memoised, since many edges of the search graph share each candidate."""

    def __init__(self, target: Target) -> None:
        self.target = target
        external = target.memory.external
        self._direct = external is None or external.direct_access
        self._bufferable = [Streams(), frozenset({WEIGHTS})] if self._direct else [None]
        self._bounds = StageBounds(target)
        self.for_task = cache(self._for_task)
        self.for_untiled_task = cache(self._for_untiled_task)
        self.for_cascade = cache(self._for_cascade)
        self._search = cache(lambda task: SchemeSearch(task, target.support.kept_sums))
        self._schemes = cache(lambda task, *kind: self._search(task).schemes(*kind))
        self._written = cache(partial(write_tiles, target=target))
        self._member = cache(CascadeMember)
        self._cascade = cache(self._cascade_of)
        self._external_streams = cache(_external_streams)

    def resolve(self, choices: CandidateSet, free_bytes: int) -> StageCandidate | None:
        """The first candidate that fits and whose exact cycles equal the stage's lower bound.

        Returns None if there is none, in which case evaluating the candidates has raised that bound.
        """
        bound = choices.cycles(free_bytes)
        for group in choices.groups:
            for candidate in group.expand() if group.lower_bound <= bound or group.candidates else ():
                while candidate.cycles <= bound and candidate.scratch_bytes <= free_bytes:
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

    def min_scratch(self, task: Task) -> dict[str, int]:
        """The buffers in SRAM that a task cannot do without, when every tensor is spilled."""
        if isinstance(task, UntiledTask):
            return {task.arena.name: task.arena.size} if task.arena else {}
        choices = self._buffered_streams(task, _external_streams(task, frozenset()), 0)
        schemes = (scheme for streams in choices for scheme in self._schemes(task, streams, 0, False))
        least = min(schemes, key=lambda scheme: scheme.scratch_bytes)
        return {stream_name(task, stream): least.tiling.usage(stream).slot_bytes for stream in least.streams}

    def _for_untiled_task(self, task: UntiledTask, resident: Resident) -> CandidateSet:
        command = task.command(views_of(task.reads, resident), views_of(task.writes, resident))
        if isinstance(command, Dma):
            candidate = StageCandidate(scratch_bytes=0, cycles=0, write=lambda: with_waits([command]))
        else:
            # A synchronous call costs the same in every plan, so it counts as zero here.
            candidate = StageCandidate(aligned(task.sram_bytes), 0, lambda: [command], commands=[command])
        return CandidateSet([CandidateGroup(0, lambda: [candidate])])

    def _for_task(
        self, task: NpuTask, resident: Resident, has_prefetch: bool, prefetch: NpuTask | None
    ) -> CandidateSet:
        """`prefetch` is the next task, if its first weights are to be fetched during this one."""
        external = self._external_streams(task, resident)
        weights = prefetch.weights if prefetch else None
        next_bytes = weights.prefetch_buffer.size if weights else 0
        prefetched = len(task.weights.prefetched) if task.weights and has_prefetch else 0

        def write(scheme: BufferingScheme) -> list[Command]:
            transfer = None
            if prefetch and weights:
                transfer = weights.chunk(weights.prefetched).load(prefetch.layer, weights.prefetch_buffer)
            return interleave(task, self._written(scheme, resident), scheme.double, transfer)

        def list_candidates(streams: Streams, double: bool, lower_bound: float) -> list[StageCandidate]:
            return [
                StageCandidate(
                    scheme.scratch_bytes,
                    max(lower_bound, self._bounds.of_scheme(scheme, external, next_bytes, costed=False)),
                    partial(write, scheme),
                    partial(self._bounds.of_scheme, scheme, external, next_bytes, True),
                )
                for scheme in self._schemes(task, streams, prefetched, double)
            ]

        groups, bus_bound = [], self._bounds.of_traffic(task, external, prefetched, next_bytes)
        for streams in self._buffered_streams(task, external, prefetched):
            for double in (False, True) if streams else (False,):
                bound = max(self._bounds.of_group(task, external, streams, prefetched, double), bus_bound)
                groups.append(CandidateGroup(bound, partial(list_candidates, streams, double, bound)))
        return CandidateSet(groups)

    def _buffered_streams(self, task: NpuTask, external: Streams, prefetched: int) -> list[Streams]:
        """The sets of streams to buffer in SRAM. An NPU with direct external access may also buffer none."""
        if task.weights and prefetched == task.weights.channels:
            external -= {WEIGHTS}
        return list(
            dict.fromkeys([external, external & {WEIGHTS}, Streams()] if self._direct else [external])
        )

    def _for_cascade(
        self, tasks: tuple[NpuTask, ...], chained: tuple[int, ...], resident: Resident
    ) -> CandidateSet:
        """`chained` is, for each task after the first, the input that comes from the task before."""
        inputs = [None, *chained]
        # A tensor within the chain is never resident, but it lies in a rolling buffer.
        external = [
            self._external_streams(task, resident) - {source, None if task is tasks[-1] else OUTPUT}
            for task, source in zip(tasks, inputs, strict=True)
        ]
        chain = tuple(zip(tasks, inputs, external, strict=True))
        bound = self._bounds.of_chain(self._cascade(chain, 1, self._bufferable[0]))
        return CandidateSet([CandidateGroup(bound, partial(self._list_cascades, chain, resident, bound))])

    def _list_cascades(self, chain: _Chain, resident: Resident, lower_bound: float) -> list[StageCandidate]:
        tables = sum(load.destination.region.size for task, _, _ in chain for load in task.table_loads)
        if tables > self.target.support.table_ram_bytes:
            return []
        height = max(task.output.shape[1] for task, _, _ in chain)
        # Stripes that are taller than every tensor would only repeat a candidate.
        heights = [rows for rows in STRIPE_ROWS if rows < 2 * height]
        return [
            StageCandidate(
                cascade.scratch_bytes,
                max(lower_bound, self._bounds.of_cascade(cascade)),
                partial(write_cascade, cascade, resident, self.target),
                partial(self._bounds.of_costed_cascade, cascade),
            )
            for rows, bufferable in itertools.product(heights, self._bufferable)
            for cascade in [self._cascade(chain, rows, bufferable)]
        ]

    def _cascade_of(self, chain: _Chain, rows: int, bufferable: Streams | None) -> Cascade:
        """The external streams in `bufferable` are buffered in SRAM. None stands for all of them."""
        (task, source, external), rest = chain[0], chain[1:]
        buffered = external if bufferable is None else external & bufferable
        tail = self._cascade(rest, rows, bufferable) if rest else None
        return Cascade(self._member(task, rows, source, external, buffered), tail)


def _external_streams(task: NpuTask, resident: Resident) -> Streams:
    """The task's streams that lie in external memory."""
    memories = {stream: access.buffer.memory(resident) for stream, access in task.streams.items()}
    if task.weights:
        memories[WEIGHTS] = task.weights.memory
    return frozenset(stream for stream, memory in memories.items() if memory is Memory.EXTERNAL)
