"""The options for each stage: how its work could be cut up and passed through SRAM."""

import itertools
from functools import cache, partial

from npu_sim.compiler.buffers import Resident, aligned
from npu_sim.compiler.scheduling.bounds import Bounds
from npu_sim.compiler.stages import Candidates, Family, Option, with_waits
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Task, WholeTask
from npu_sim.compiler.tiling import cascades
from npu_sim.compiler.tiling.buffering import Staging, StagingSearch, stream_name
from npu_sim.compiler.tiling.cascades import Cascade, Member
from npu_sim.compiler.tiling.transfers import interleave, write_tiles
from npu_sim.compiler.weights import ConstantWeights
from npu_sim.ir import Layer
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Command, Dma
from npu_sim.machine.timing.schedule import count_cycles
from npu_sim.target.schema import Target

_Chain = tuple[tuple[NpuTask, int | None, frozenset[int]], ...]
"""For each task of a cascade: its input from the task before, and its streams in external memory."""


class Options:
    """Remembers what it has worked out, since many plans share each option."""

    def __init__(self, target: Target) -> None:
        self.target = target
        external = target.memory.external
        self._direct = external is None or external.direct_access
        self._stageable = [frozenset[int](), frozenset({WEIGHTS})] if self._direct else [None]
        self._bounds = Bounds(target)
        self.for_task = cache(self._for_task)
        self.for_whole_task = cache(self._for_whole_task)
        self.for_cascade = cache(self._for_cascade)
        self._search = cache(lambda task: StagingSearch(task, target.support.kept_sums))
        self._stagings = cache(lambda task, *kind: self._search(task).stagings(*kind))
        self._written = cache(partial(write_tiles, target=target))
        self._member = cache(Member)
        self._cascade = cache(self._cascade_of)
        self._outside = cache(_outside)

    def settle(self, candidates: Candidates, room: int) -> Option | None:
        """The first of the fastest options that fit in `room`, if its price is the stage's lower bound.

        Otherwise None, and that bound has risen.
        """
        bound = candidates.cycles(room)
        for family in candidates.families:
            for option in family.expand() if family.floor <= bound or family.options else ():
                while option.cycles <= bound and option.scratch_bytes <= room:
                    if option.commands is not None:
                        return option
                    self._tighten(option)
        return None

    def _tighten(self, option: Option) -> None:
        if option.tighter_bounds:
            option.cycles = max(option.cycles, option.tighter_bounds.pop(0)())
        else:
            option.commands = option.write()
            option.cycles = count_cycles(option.commands, self.target)

    def least_scratch(self, task: Task) -> dict[str, int]:
        """The buffers in SRAM that a task cannot do without, when every tensor is spilled."""
        if isinstance(task, WholeTask):
            return {task.arena.name: task.arena.size} if task.arena else {}
        choices = self._staged_streams(task, _outside(task, frozenset()), 0)
        stagings = (staging for streams in choices for staging in self._stagings(task, streams, 0, False))
        least = min(stagings, key=lambda staging: staging.scratch_bytes)
        return {stream_name(task, stream): least.tiling.flow(stream).slot_bytes for stream in least.streams}

    def _for_whole_task(self, task: WholeTask, resident: Resident) -> Candidates:
        reads, writes = (
            tuple(access.view(resident) for access in side) for side in (task.reads, task.writes)
        )
        command = task.command(reads, writes)
        if isinstance(command, Dma):
            option = Option(scratch_bytes=0, cycles=0, write=lambda: with_waits([command]))
        else:
            # A handover costs the same in every plan, so it is never priced.
            option = Option(aligned(task.sram_bytes), cycles=0, write=lambda: [command], commands=[command])
        return Candidates([Family(0, lambda: [option])])

    def _for_task(
        self, task: NpuTask, resident: Resident, has_head: bool, prefetch: NpuTask | None
    ) -> Candidates:
        """`prefetch` is the next task, if its first weights are to be fetched during this one."""
        outside = self._outside(task, resident)
        ahead = prefetch.weights.head_buffer.size if prefetch and prefetch.weights else 0
        head = len(task.weights.head) if task.weights and has_head else 0

        def write(staging: Staging) -> list[Command]:
            transfer = (
                _head_transfer(prefetch.layer, prefetch.weights) if prefetch and prefetch.weights else None
            )
            return interleave(task, self._written(staging, resident), staging.double, transfer)

        def list_options(streams: frozenset[int], double: bool, floor: float) -> list[Option]:
            return [
                Option(
                    staging.scratch_bytes,
                    max(floor, self._bounds.of_staging(staging, outside, ahead, costed=False)),
                    partial(write, staging),
                    [partial(self._bounds.of_staging, staging, outside, ahead, True)],
                )
                for staging in self._stagings(task, streams, head, double)
            ]

        families = []
        for streams in self._staged_streams(task, outside, head):
            for double in (False, True) if streams else (False,):
                floor = self._bounds.of_family(task, outside, streams, head, double)
                floor = max(floor, self._bounds.of_traffic(task, outside, head, ahead))
                families.append(Family(floor, partial(list_options, streams, double, floor)))
        return Candidates(families)

    def _staged_streams(self, task: NpuTask, outside: frozenset[int], head: int) -> list[frozenset[int]]:
        """The sets of streams that may pass through slots. An NPU with direct access needs none to."""
        if task.weights and head == task.weights.channels:
            outside -= {WEIGHTS}
        return list(
            dict.fromkeys([outside, outside & {WEIGHTS}, frozenset[int]()] if self._direct else [outside])
        )

    def _for_cascade(
        self, tasks: tuple[NpuTask, ...], chained: tuple[int, ...], resident: Resident
    ) -> Candidates:
        """`chained` is, for each task after the first, the input that comes from the task before."""
        inputs = [None, *chained]
        # A tensor within the chain is never resident, but it lies in a rolling buffer.
        outside = [
            self._outside(task, resident) - {source, None if task is tasks[-1] else OUTPUT}
            for task, source in zip(tasks, inputs, strict=True)
        ]
        chain = tuple(zip(tasks, inputs, outside, strict=True))
        floor = self._bounds.of_chain(self._cascade(chain, 1, self._stageable[0]))
        return Candidates([Family(floor, partial(self._list_cascades, chain, resident, floor))])

    def _list_cascades(self, chain: _Chain, resident: Resident, floor: float) -> list[Option]:
        tables = sum(load.destination.region.size for task, _, _ in chain for load in task.table_loads)
        if tables > self.target.support.table_ram_bytes:
            return []
        height = max(task.output.shape[1] for task, _, _ in chain)
        # Stripes that are taller than every tensor would only repeat an option.
        heights = [rows for rows in cascades.STRIPE_ROWS if rows < 2 * height]
        return [
            Option(
                cascade.scratch_bytes,
                max(floor, self._bounds.of_cascade(cascade)),
                partial(cascades.write_cascade, cascade, resident, self.target),
                [partial(self._bounds.of_costed_cascade, cascade)],
            )
            for rows, stageable in itertools.product(heights, self._stageable)
            for cascade in [self._cascade(chain, rows, stageable)]
        ]

    def _cascade_of(self, chain: _Chain, rows: int, stageable: frozenset[int] | None) -> Cascade:
        """Of the streams in external memory, those in `stageable` are staged, or all without it."""
        (task, source, outside), rest = chain[0], chain[1:]
        staged = outside if stageable is None else outside & stageable
        tail = self._cascade(rest, rows, stageable) if rest else None
        return Cascade(self._member(task, rows, source, outside, staged), tail)


def _outside(task: NpuTask, resident: Resident) -> frozenset[int]:
    """The task's streams that lie in external memory."""
    memories = {stream: access.buffer.memory(resident) for stream, access in task.streams.items()}
    if task.weights:
        memories[WEIGHTS] = task.weights.memory
    return frozenset(stream for stream, memory in memories.items() if memory is Memory.EXTERNAL)


def _head_transfer(layer: Layer, weights: ConstantWeights) -> Dma:
    chunk = weights.chunk(weights.head)
    return Dma(layer, chunk.bytes_in(chunk.region), chunk.bytes_in(weights.head_buffer))
