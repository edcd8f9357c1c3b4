"""The options for each stage, each with an optimistic figure for its cycles.

The figures only decide which options are worth writing out; the timing model prices those.
"""

import itertools
from functools import cache, partial

from npu_sim.compiler import cascades
from npu_sim.compiler.buffers import Resident, aligned, extents, whole
from npu_sim.compiler.cascades import Member
from npu_sim.compiler.pipeline import TileCommands, interleave, write_tiles
from npu_sim.compiler.stages import Option, with_waits
from npu_sim.compiler.tasks import NpuTask, Task, WholeTask
from npu_sim.compiler.tiles import FULL_OVERLAP, Tile
from npu_sim.compiler.tilings import OUTPUT, WEIGHTS, Staging, Tilings, stream_name
from npu_sim.compiler.weights import ConstantWeights
from npu_sim.ir import DType, Layer
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Command, Compute, Dma, Operand
from npu_sim.machine.work import Work, WorkKind
from npu_sim.ops import Identity
from npu_sim.target.schema import Target
from npu_sim.timing.schedule import count_cycles

# Tiles can suit the array a little better than the whole layer does, so the figures are lowered.
_OPTIMISM = 0.95


class Options:
    """Remembers what it has worked out, since many plans share each option."""

    def __init__(self, target: Target) -> None:
        self.target = target
        external = target.memory.external
        self._direct = external is None or external.direct_access
        self._bytes_per_cycle = (external or target.memory.sram).bytes_per_cycle
        self._transfer_cycles = self._added_cycles(_smallest_transfer()) if external else 0
        self._operation_cycles = self._added_cycles(_smallest_operation())
        self.for_task = cache(self._for_task)
        self.for_whole_task = cache(self._for_whole_task)
        self.for_cascade = cache(self._for_cascade)
        self._tilings = cache(lambda task: Tilings(task, target.support.kept_sums))
        self._stagings = cache(self._list_stagings)
        self._written = cache(partial(write_tiles, target=target))
        self._member = cache(Member)
        self._tile_cycles = cache(self._price_tile)

    def price(self, option: Option) -> None:
        option.commands = option.write()
        option.cycles = count_cycles(option.commands, self.target)

    def least_scratch(self, task: Task) -> dict[str, int]:
        """The buffers in SRAM that a task cannot do without, when every tensor is spilled."""
        if isinstance(task, WholeTask):
            return {task.arena.name: task.arena.size} if task.arena else {}
        stagings = (staging for staging, _, _ in self._stagings(task, _outside(task, frozenset()), False))
        least = min(stagings, key=lambda staging: staging.scratch_bytes)
        return {stream_name(task, stream): least.tiling.flow(stream).slot_bytes for stream in least.streams}

    def _for_whole_task(self, task: WholeTask, resident: Resident) -> list[Option]:
        reads, writes = (
            tuple(access.view(resident) for access in side) for side in (task.reads, task.writes)
        )
        command = task.command(reads, writes)
        if isinstance(command, Dma):
            return [Option(0, 0, lambda: with_waits([command]))]
        return [Option(aligned(task.sram_bytes), 0, list, [command])]

    def _for_task(
        self, task: NpuTask, resident: Resident, has_head: bool, prefetch: NpuTask | None
    ) -> list[Option]:
        """`prefetch` is the next task, if its first weights are to be fetched during this one."""
        transfer = _head_transfer(prefetch.layer, prefetch.weights) if prefetch and prefetch.weights else None
        ahead = transfer.source.nbytes / self._bytes_per_cycle if transfer else 0

        def write(staging: Staging) -> list[Command]:
            tiles: list[TileCommands] = self._written(staging, resident)
            return interleave(task, tiles, staging.double, transfer)

        return [
            Option(staging.scratch_bytes, _OPTIMISM * max(serial, moving + ahead), partial(write, staging))
            for staging, serial, moving in self._stagings(task, _outside(task, resident), has_head)
        ]

    def _list_stagings(
        self, task: NpuTask, outside: frozenset[int], has_head: bool
    ) -> list[tuple[Staging, float, float]]:
        head = len(task.weights.head) if task.weights and has_head else 0
        if task.weights and head == task.weights.channels:
            outside -= {WEIGHTS}
        choices = dict.fromkeys(
            [outside, outside & {WEIGHTS}, frozenset[int]()] if self._direct else [outside]
        )
        stagings = [staging for streams in choices for staging in self._tilings(task).stagings(streams, head)]
        return [(staging, *self._bounds(staging, outside)) for staging in stagings]

    def _bounds(self, staging: Staging, outside: frozenset[int]) -> tuple[float, float]:
        """The cycles that cannot overlap the array's work, with that work; and those of the bus alone."""
        tiling = staging.tiling
        computing = self._tile_cycles(Tile(tiling.task, whole(tiling.task.output.shape)), False)
        computing += (tiling.count - 1) * self._operation_cycles
        moving = exposed = 0.0
        for stream in outside:
            flow = tiling.flow(stream)
            cycles = flow.total_bytes / self._bytes_per_cycle
            if stream in staging.streams and flow.transfers:
                cycles += flow.transfers * self._transfer_cycles
                # With two slots, the first load and the last store still have nothing to hide behind.
                hidden_by_head = stream == WEIGHTS and tiling.head
                exposed += 0 if hidden_by_head else cycles / flow.transfers if staging.double else cycles
            moving += cycles
        return computing + exposed, moving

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
            options.append(Option(sum(member.scratch_bytes for member in members), _OPTIMISM * cycles, write))
        return options

    def _member_cycles(self, member: Member, outside: frozenset[int]) -> float:
        task, height = member.task, member.task.output.shape[1]
        rows = min(member.rows, height)
        middle = (height - rows) // 2
        tile = cascades.stripe(task, range(middle, middle + rows))
        computing = self._tile_cycles(tile, WEIGHTS in outside - member.staged) * height / rows
        moving = sum(
            (task.output if stream == OUTPUT else task.maps[stream]).type.nbytes
            for stream in outside - {WEIGHTS}
        )
        return max(computing, moving / self._bytes_per_cycle)

    def _price_tile(self, tile: Tile, weights_outside: bool) -> int:
        return count_cycles([self._in_sram(tile, weights_outside)], self.target)

    def _in_sram(self, tile: Tile, weights_outside: bool) -> Compute:
        """The tile's operation if all that it needs were in SRAM."""
        sram = Region("anywhere", Memory.SRAM, 0)
        views = {
            at: View.dense(sram, 0, extents(tile.sources[at]), a.dtype) for at, a in tile.task.maps.items()
        }
        output = View.dense(sram, 0, extents(tile.box), tile.task.output.dtype)
        return tile.compute(
            self.target, views, None if weights_outside else sram, output, follows_own_task=True
        )

    def _added_cycles(self, command: Command) -> int:
        return count_cycles([command, command], self.target) - count_cycles([command], self.target)


def _outside(task: NpuTask, resident: Resident) -> frozenset[int]:
    """The task's streams that lie in external memory."""
    accesses = task.maps | {OUTPUT: task.output}
    memories = {stream: access.buffer.memory(resident) for stream, access in accesses.items()}
    memories |= {WEIGHTS: task.weights.memory} if task.weights else {}
    return frozenset(stream for stream, memory in memories.items() if memory is Memory.EXTERNAL)


def _head_transfer(layer: Layer, weights: ConstantWeights) -> Dma:
    chunk = weights.chunk(weights.head)
    return Dma(layer, chunk.bytes_in(chunk.region), chunk.bytes_in(weights.head_buffer))


def _smallest_transfer() -> Dma:
    source, destination = (
        View.of_bytes(Region("", memory, 1), 0, 1) for memory in (Memory.EXTERNAL, Memory.SRAM)
    )
    return Dma(Layer(0, "", ""), source, destination)


def _smallest_operation() -> Compute:
    element = View.dense(Region("", Memory.SRAM, 1), 0, (1,), DType.INT8)
    work = Work(WorkKind.ELEMENTWISE, (1, 1, 1), 1, (1, 1, 1), block_dependency=FULL_OVERLAP)
    return Compute(Layer(0, "", ""), Identity(), (Operand(element),), DType.INT8, (), element, work)
