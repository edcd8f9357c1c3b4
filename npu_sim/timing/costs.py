"""What one command costs when it has the NPU to itself."""

import functools
import math
from typing import NamedTuple

from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Compute, Dma
from npu_sim.machine.work import Activation, Work, WorkKind
from npu_sim.target.schema import Npu, Target
from npu_sim.timing.geometry import ceil_div, input_extent, parts


class Cost(NamedTuple):
    cycles: int
    cause: str
    overhead: int
    sram: int
    external: int
    moved: tuple[int, int]


def mac_cycles(work: Work, npu: Npu) -> int:
    if work.kind is WorkKind.ELEMENTWISE:
        return 0
    best = []
    for height, width, depth in npu.array.micro_blocks:
        depth *= npu.array.cores
        lanes = npu.macs_per_cycle // (height * width * depth)
        steps = math.prod(
            sum(count * ceil_div(size, unit) for size, count in parts(extent, block))
            for extent, block, unit in zip(work.output, work.block, (height, width, depth), strict=True)
        )
        deep = work.kind in (WorkKind.CONVOLUTION, WorkKind.REDUCE)
        best.append(steps * math.prod(work.kernel) * (ceil_div(work.input_depth, lanes) if deep else 1))
    return min(best) * work.repeats * ceil_div(work.input_bits, 8)


def rereads(work: Work) -> tuple[float, int]:
    halo = math.prod(
        sum(
            count * input_extent(work, axis, size)
            for size, count in parts(work.output[axis], work.block[axis])
        )
        / max(input_extent(work, axis, work.output[axis]), 1)
        for axis in (0, 1)
    )
    blocks = [ceil_div(extent, size) for extent, size in zip(work.output, work.block, strict=True)]
    return max(halo, 1) * (blocks[2] if work.kind is WorkKind.CONVOLUTION else 1), blocks[0] * blocks[1]


class CostModel:
    def __init__(self, target: Target) -> None:
        self.npu, self.sram = target.npu, target.memory.sram
        self.external = target.memory.external or self.sram
        self._operation = functools.lru_cache(1 << 16)(self._cost_operation)

    def of(self, command: Dma | Compute) -> Cost:
        if isinstance(command, Dma):
            ends = [(view.region.memory, view.nbytes) for view in (command.source, command.destination)]
            return self._cost(ends, {}, self.npu.control.dma_cycles)
        maps = tuple((view.region.memory, view.nbytes) for view in command.feature_maps)
        ranges = [view for each in (command.weights, command.records) if each for view in each.ranges]
        constants = tuple((view.region.memory, view.nbytes) for view in ranges)
        outputs = tuple((view.region.memory, view.nbytes) for view in command.writes)
        return self._operation(command.work, maps, constants, outputs)

    def _cost_operation(self, work: Work, maps: tuple, constants: tuple, outputs: tuple) -> Cost:
        map_reads, constant_reads = rereads(work)
        moves = [(memory, int(size * map_reads)) for memory, size in maps]
        moves += [(memory, size * constant_reads) for memory, size in constants]
        rates = self.npu.output_cycles
        rate = getattr(rates, work.output_class)
        if work.activation is not Activation.NONE:
            rate = max(rate, getattr(rates, work.activation))
        engines = {
            "mac": mac_cycles(work, self.npu),
            "output": math.ceil(rate * math.prod(work.output) * work.repeats),
        }
        return self._cost([*moves, *outputs], engines, self.npu.control.operation_cycles)

    def _cost(self, moves: list[tuple[Memory, int]], engines: dict[str, int], overhead: float) -> Cost:
        inner = sum(size for memory, size in moves if memory is Memory.SRAM)
        outer = sum(size for memory, size in moves if memory is Memory.EXTERNAL)
        sram = math.ceil(inner / self.sram.bytes_per_cycle)
        external = math.ceil(outer / self.external.bytes_per_cycle)
        engines |= {"sram": sram, "external": external}
        cause = max(engines, key=engines.__getitem__)
        overhead = math.ceil(overhead + (self.external if outer else self.sram).read_latency_cycles)
        return Cost(engines[cause] + overhead, cause, overhead, sram, external, (inner, outer))


cost_model = functools.lru_cache(16)(CostModel)
