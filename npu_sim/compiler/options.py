"""The options for each stage: how its work could be cut up and passed through SRAM."""

import itertools
from collections.abc import Callable
from functools import cache, partial

from npu_sim.compiler import cascades
from npu_sim.compiler.bounds import Bound, Bounds
from npu_sim.compiler.buffers import Resident, aligned
from npu_sim.compiler.cascades import Member
from npu_sim.compiler.stages import Option, with_waits
from npu_sim.compiler.stagings import Staging, StagingSearch, stream_name
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Task, WholeTask
from npu_sim.compiler.transfers import interleave, write_tiles
from npu_sim.compiler.weights import ConstantWeights
from npu_sim.ir import Layer
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Command, Dma
from npu_sim.target.schema import Target
from npu_sim.timing.schedule import count_cycles


class Options:
    """Remembers what it has worked out, since many plans share each option."""

    def __init__(self, target: Target) -> None:
        self.target = target
        external = target.memory.external
        self._direct = external is None or external.direct_access
        self._bounds = Bounds(target)
        self.for_task = cache(self._for_task)
        self.for_whole_task = cache(self._for_whole_task)
        self.for_cascade = cache(self._for_cascade)
        self._search = cache(lambda task: StagingSearch(task, target.support.kept_sums))
        self._stagings = cache(self._list_stagings)
        self._written = cache(partial(write_tiles, target=target))
        self._member = cache(Member)
        self._member_cycles = cache(self._bounds.of_member)

    def refine(self, option: Option) -> None:
        """Raise an option's optimistic figure or, if that cannot be done, price it."""
        look, option.second_look = option.second_look, None
        if look and (closer := look()) > option.cycles:
            option.cycles = closer
        else:
            option.commands = option.write()
            option.cycles = count_cycles(option.commands, self.target)

    def least_scratch(self, task: Task) -> dict[str, int]:
        """The buffers in SRAM that a task cannot do without, when every tensor is spilled."""
        if isinstance(task, WholeTask):
            return {task.arena.name: task.arena.size} if task.arena else {}
        stagings = (staging for staging, _ in self._stagings(task, _outside(task, frozenset()), False))
        least = min(stagings, key=lambda staging: staging.scratch_bytes)
        return {stream_name(task, stream): least.tiling.flow(stream).slot_bytes for stream in least.streams}

    def _for_whole_task(self, task: WholeTask, resident: Resident) -> list[Option]:
        reads, writes = (
            tuple(access.view(resident) for access in side) for side in (task.reads, task.writes)
        )
        command = task.command(reads, writes)
        if isinstance(command, Dma):
            return [Option(scratch_bytes=0, cycles=0, write=lambda: with_waits([command]))]
        # A handover costs the same in every plan, so it is never priced.
        return [Option(aligned(task.sram_bytes), cycles=0, write=lambda: [command], commands=[command])]

    def _for_task(
        self, task: NpuTask, resident: Resident, has_head: bool, prefetch: NpuTask | None
    ) -> list[Option]:
        """`prefetch` is the next task, if its first weights are to be fetched during this one."""
        transfer = _head_transfer(prefetch.layer, prefetch.weights) if prefetch and prefetch.weights else None
        ahead = self._bounds.bus_cycles(transfer.source.nbytes) if transfer else 0

        def write(staging: Staging) -> list[Command]:
            return interleave(task, self._written(staging, resident), staging.double, transfer)

        outside = _outside(task, resident)
        stagings = self._stagings(task, outside, has_head)
        options = [
            Option(
                staging.scratch_bytes,
                bound.with_more_traffic(ahead),
                partial(write, staging),
                tiles=staging.tiling.count,
                second_look=partial(self._bounds.by_sample, staging, outside),
            )
            for staging, bound in stagings
        ]
        if prefetch:
            # One more transfer never makes a stage quicker.
            for option, plain in zip(options, self.for_task(task, resident, has_head, None), strict=True):
                option.second_look = partial(_at_least, plain, option.second_look)
        return options

    def _list_stagings(
        self, task: NpuTask, outside: frozenset[int], has_head: bool
    ) -> list[tuple[Staging, Bound]]:
        head = len(task.weights.head) if task.weights and has_head else 0
        if task.weights and head == task.weights.channels:
            outside -= {WEIGHTS}
        choices = dict.fromkeys(
            [outside, outside & {WEIGHTS}, frozenset[int]()] if self._direct else [outside]
        )
        stagings = [staging for streams in choices for staging in self._search(task).stagings(streams, head)]
        return [(staging, self._bounds.of_staging(staging, outside)) for staging in stagings]

    def _for_cascade(
        self, tasks: tuple[NpuTask, ...], chained: tuple[int, ...], resident: Resident
    ) -> list[Option]:
        """`chained` is, for each task after the first, the input that comes from the task before."""
        tables = sum(load.destination.region.size for task in tasks for load in task.table_loads)
        if tables > self.target.support.table_ram_bytes:
            return []
        inputs = [None, *chained]
        outside = [
            _outside(task, resident) - {source, None if task is tasks[-1] else OUTPUT}
            for task, source in zip(tasks, inputs, strict=True)
        ]
        may_stage = [frozenset[int](), frozenset({WEIGHTS})] if self._direct else [None]
        options = []
        for rows, stageable in itertools.product(cascades.STRIPE_ROWS, may_stage):
            staged = [streams if stageable is None else streams & stageable for streams in outside]
            members = list(map(self._member, tasks, itertools.repeat(rows), inputs, staged))
            cycles = sum(map(self._member_cycles, members, outside))
            write = partial(cascades.write_cascade, members, resident, self.target)
            options.append(Option(sum(member.scratch_bytes for member in members), cycles, write))
        return options


def _outside(task: NpuTask, resident: Resident) -> frozenset[int]:
    """The task's streams that lie in external memory."""
    memories = {stream: access.buffer.memory(resident) for stream, access in task.streams.items()}
    if task.weights:
        memories[WEIGHTS] = task.weights.memory
    return frozenset(stream for stream, memory in memories.items() if memory is Memory.EXTERNAL)


def _at_least(other: Option, look: Callable[[], float] | None) -> float:
    return max(other.cycles, look() if look and other.commands is None else 0)


def _head_transfer(layer: Layer, weights: ConstantWeights) -> Dma:
    chunk = weights.chunk(weights.head)
    return Dma(layer, chunk.bytes_in(chunk.region), chunk.bytes_in(weights.head_buffer))
