"""Optimistic figures for an option's cycles.

They only decide which options are worth writing out; the timing model prices those. A figure that is
too high could hide the best option, and one that is too low only costs time.
"""

import math
from functools import cache
from typing import NamedTuple

from npu_sim.compiler.buffers import extents, whole
from npu_sim.compiler.cascades import Member, stripe
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask
from npu_sim.compiler.tiles import Tile
from npu_sim.compiler.tilings import Flow, Staging, Tiling
from npu_sim.ir import DType, Layer, Shape
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Compute, Dma, Operand
from npu_sim.machine.work import Work, WorkKind
from npu_sim.ops import Identity, Weighted
from npu_sim.target.schema import Target
from npu_sim.timing.pipeline import Cost
from npu_sim.timing.schedule import schedule

# Tiles can suit the array a little better than the whole layer does, so every figure is lowered.
_OPTIMISM = 0.96


class Bound(NamedTuple):
    cycles: float
    bus_cycles: float
    """Of the external memory alone. Whatever else is fetched meanwhile adds to these."""

    def with_more_traffic(self, cycles: float) -> float:
        return _OPTIMISM * max(self.cycles, self.bus_cycles + cycles)


class Bounds:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._store = target.memory.external or target.memory.sram
        self._operation = self._cost(_smallest_operation())
        self._load = self._cost(_smallest_transfer(Memory.EXTERNAL, Memory.SRAM))
        self._save = self._cost(_smallest_transfer(Memory.SRAM, Memory.EXTERNAL))
        self._tile_cost = cache(self._cost_of_tile)
        self._computing = cache(self._cycles_computing)

    def bus_cycles(self, nbytes: float) -> float:
        return nbytes / self._store.bytes_per_cycle

    def of_staging(self, staging: Staging, outside: frozenset[int]) -> Bound:
        """`outside` are the streams in external memory, staged or not."""
        tiling, operation = staging.tiling, _delay(self._operation)
        computing = self._computing(tiling, outside - staging.streams)
        flows = {stream: flow for stream in outside if (flow := tiling.flow(stream)).transfers}
        moving = {stream: self._moving(flow) for stream, flow in flows.items()}
        staged = {stream: flow.transfers for stream, flow in flows.items() if stream in staging.streams}
        loaded = [stream for stream in staged if stream != OUTPUT]
        loads = max((staged[stream] for stream in loaded), default=0)
        # With one slot, each tile waits for its transfers, though a save overlaps the next load.
        loading = sum(moving[stream] for stream in loaded)
        saving = moving[OUTPUT] + staged[OUTPUT] * _delay(self._save) if OUTPUT in staged else 0
        cycles = computing + tiling.count * operation + max(loading + loads * _delay(self._load), saving)
        if staging.double:
            # Two slots at best halve that, and the first load and last save have nothing to hide behind.
            ends = [stream for stream in staged if not (stream == WEIGHTS and tiling.head)]
            exposed = sum(moving[stream] / staged[stream] for stream in ends)
            exposed += _delay(self._load) * any(stream != OUTPUT for stream in ends)
            cycles = max(cycles / 2, computing + operation + exposed)
        issuing = tiling.count * self._operation.issue + sum(staged.values()) * self._load.issue
        last_load = loading + _delay(self._load) * bool(loaded) + operation
        return Bound(max(cycles, issuing, last_load), sum(moving.values()))

    def of_member(self, member: Member, outside: frozenset[int]) -> float:
        task, height = member.task, member.task.output.shape[1]
        rows = min(member.rows, height)
        middle = (height - rows) // 2
        cost = self._tile_cost(stripe(task, range(middle, middle + rows)), outside - member.staged)
        computing = height / rows * max(cost.body + cost.refill + cost.drain, cost.issue)
        maps = task.streams
        nbytes = sum(maps[stream].type.nbytes for stream in outside - {WEIGHTS})
        return _OPTIMISM * max(computing, self.bus_cycles(nbytes + member.slot_sizes.get(WEIGHTS, 0)))

    def _moving(self, flow: Flow) -> float:
        return self.bus_cycles(max(flow.total_bytes, flow.runs * self._store.beat_bytes))

    def _cycles_computing(self, tiling: Tiling, direct: frozenset[int]) -> float:
        """No less than the whole layer takes, reading the `direct` streams from external memory."""
        task = tiling.task
        cost = self._tile_cost(
            Tile(task, whole(task.output.shape)), direct - {WEIGHTS} if tiling.head else direct
        )
        return max(cost.body, cost.array * self._waste(task, tiling.largest))

    def _waste(self, task: NpuTask, tile: Shape) -> float:
        """How many times more often the array steps, because tiles are smaller than its micro-block."""
        if not isinstance(task.operator, Weighted):
            return 1

        def steps_per_output(shape: Shape) -> float:
            return min(
                math.prod(max(edge / extent, 1) for extent, edge in zip(shape[-3:], box, strict=True))
                for box in self._target.npu.array.micro_blocks
            )

        return steps_per_output(tile) / steps_per_output(task.output.shape)

    def _cost_of_tile(self, tile: Tile, direct: frozenset[int]) -> Cost:
        """With the `direct` streams in external memory, and the others in SRAM."""
        task, regions = tile.task, {memory: Region("", memory, 0) for memory in Memory}
        boxes = {at: tile.sources[at] for at in task.maps} | {OUTPUT: tile.box}
        views = {
            stream: each.tile_view(
                regions[Memory.EXTERNAL if stream in direct else Memory.SRAM], extents(boxes[stream])
            )
            for stream, each in task.streams.items()
        }
        weights_in = None if WEIGHTS in direct else regions[Memory.SRAM]
        return self._cost(tile.compute(self._target, views, weights_in, views[OUTPUT]))

    def _cost(self, command: Compute | Dma) -> Cost:
        (slot,) = schedule([command], self._target)
        assert slot.cost is not None
        return slot.cost


def _delay(cost: Cost) -> int:
    return cost.fill + cost.drain


def _smallest_transfer(source: Memory, destination: Memory) -> Dma:
    return Dma(
        Layer(0, "", ""), *(View.of_bytes(Region("", memory, 1), 0, 1) for memory in (source, destination))
    )


def _smallest_operation() -> Compute:
    element = View.dense(Region("", Memory.SRAM, 1), 0, (1,), DType.INT8)
    work = Work(WorkKind.ELEMENTWISE, (1, 1, 1), 1, (1, 1, 1))
    return Compute(Layer(0, "", ""), Identity(), (Operand(element),), DType.INT8, (), element, work)
