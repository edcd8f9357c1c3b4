"""Optimistic figures for an option's cycles.

They only decide which options are worth writing out; the timing model prices those. A figure that is
too high could hide the best option, and one that is too low only costs time.
"""

import math
from functools import cache
from typing import NamedTuple

from npu_sim.compiler.buffers import extents, whole
from npu_sim.compiler.cascades import Member, stripe
from npu_sim.compiler.stagings import Staging
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask
from npu_sim.compiler.tiles import Tile
from npu_sim.compiler.tilings import Flow, Tiling
from npu_sim.ir import DType, Layer, Shape
from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Compute, Dma, Operand
from npu_sim.machine.work import Work, WorkKind
from npu_sim.ops import Identity, Weighted
from npu_sim.target.schema import Target
from npu_sim.timing.pipeline import Cost
from npu_sim.timing.schedule import schedule

# A layer's steady run is a firm floor. The other terms rest on typical tiles, so they are lowered.
_OPTIMISM = 0.93
_STRIPE_OPTIMISM = 0.97
_FEW_TILES = 3


class Bound(NamedTuple):
    cycles: float
    bus_cycles: float
    """Of the external memory alone. Whatever else is fetched meanwhile adds to these."""

    def with_more_traffic(self, cycles: float) -> float:
        return max(self.cycles, self.bus_cycles + cycles)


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
        moving = {stream: self._moving(flow, is_exact=stream == WEIGHTS) for stream, flow in flows.items()}
        staged = {stream: flow.transfers for stream, flow in flows.items() if stream in staging.streams}
        loaded = [stream for stream in staged if stream != OUTPUT]
        loads = max((staged[stream] for stream in loaded), default=0)
        # With one slot, each tile waits for its transfers, though a save overlaps the next load.
        loading = sum(moving[stream] for stream in loaded)
        saving = moving[OUTPUT] + staged[OUTPUT] * _delay(self._save) if OUTPUT in staged else 0
        extra = tiling.count * operation + max(loading + loads * _delay(self._load), saving)
        cycles = computing + _OPTIMISM * extra
        if staging.double:
            # Two slots at best halve that, and the first load and last save have nothing to hide behind.
            ends = [stream for stream in staged if not (stream == WEIGHTS and tiling.head)]
            exposed = sum(moving[stream] / staged[stream] for stream in ends)
            exposed += _delay(self._load) * any(stream != OUTPUT for stream in ends)
            cycles = max(cycles / 2, computing + _OPTIMISM * (operation + exposed))
        issuing = tiling.count * self._operation.issue + sum(staged.values()) * self._load.issue
        # Only so many transfers can be under way at once, and the last tile's work comes after them all.
        rounds = ceil_div(sum(staged[stream] for stream in loaded), self._target.npu.control.dmas_in_flight)
        last_load = loading + _OPTIMISM * (
            rounds * _delay(self._load) + operation + computing * tiling.last_share
        )
        return Bound(max(cycles, _OPTIMISM * issuing, last_load), sum(moving.values()))

    def by_sample(self, staging: Staging, outside: frozenset[int]) -> float:
        """A closer figure that takes longer: the array's time for one tile, times the tiles of that size."""
        tiling = staging.tiling
        if tiling.count <= _FEW_TILES or tiling.terms:
            return 0
        sized = [
            [span for span in cut if len(span) == n] for cut, n in zip(tiling.cuts, tiling.shape, strict=True)
        ]
        if not all(sized):
            return 0
        tile = Tile(tiling.task, tuple(spans[0] for spans in sized))
        direct = outside - staging.streams - ({WEIGHTS} if tiling.head else set())
        return _OPTIMISM * self._tile_cost(tile, direct).body * math.prod(map(len, sized))

    def of_member(self, member: Member, outside: frozenset[int]) -> float:
        task, height = member.task, member.task.output.shape[1]
        rows = min(member.rows, height)
        middle = (height - rows) // 2
        cost = self._tile_cost(stripe(task, range(middle, middle + rows)), outside - member.staged)
        computing = height / rows * max(cost.body + cost.refill + cost.drain, cost.issue)
        nbytes = sum(task.streams[stream].type.nbytes for stream in outside - {WEIGHTS})
        return _STRIPE_OPTIMISM * max(computing, self.bus_cycles(nbytes + member.slot_sizes.get(WEIGHTS, 0)))

    def _moving(self, flow: Flow, is_exact: bool) -> float:
        """The sizes of weights are known; those of halos are not quite."""
        cycles = self.bus_cycles(max(flow.total_bytes, flow.runs * self._store.beat_bytes))
        return cycles if is_exact else _OPTIMISM * cycles

    def _cycles_computing(self, tiling: Tiling, direct: frozenset[int]) -> float:
        """No less than the whole layer takes, reading the `direct` streams from external memory."""
        task = tiling.task
        layer = Tile(task, whole(task.output.shape))
        cost = self._tile_cost(layer, direct - {WEIGHTS} if tiling.head else direct)
        cycles = max(cost.body, _OPTIMISM * cost.array * self._waste(task, tiling.largest))
        if tiling.head and WEIGHTS in direct:
            beyond_head = 1 - tiling.head / task.output.shape[-1]
            return max(cycles, _OPTIMISM * beyond_head * self._tile_cost(layer, direct).body)
        return cycles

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
        return self._cost(tile.compute(self._target, views, weights_in))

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
