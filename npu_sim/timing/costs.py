"""What one command costs when it has the NPU to itself, remembered by its geometry."""

import functools
import math
from collections.abc import Sequence

from npu_sim.machine.program import Compute, Dma
from npu_sim.target.schema import Target
from npu_sim.timing import bus
from npu_sim.timing.pipeline import Cost, Operation, command_memory, copy_cost, operation_cost
from npu_sim.timing.traffic import Layout

_REMEMBERED = 1 << 16


class CostModel:
    def __init__(self, target: Target) -> None:
        self._of_chain = functools.lru_cache(_REMEMBERED)(functools.partial(operation_cost, target))
        self._of_copy = functools.lru_cache(_REMEMBERED)(functools.partial(copy_cost, target))

    def of_chain(self, chain: Sequence[Compute]) -> Cost:
        """One operation, or several that pass their results on inside the NPU."""
        return self._of_chain(tuple(map(Operation.of, chain)))

    def of_dma(self, dma: Dma) -> Cost:
        return self._of_copy(Layout.of(dma.source), Layout.of(dma.destination))


cost_model = functools.lru_cache(16)(CostModel)


def job_start_cycles(target: Target) -> int:
    """An NPU that reads its commands from memory waits for the first of them."""
    return math.ceil(bus.latency(command_memory(target), target)) if target.npu.control.operation_bytes else 0
