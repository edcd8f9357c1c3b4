"""Caches each command's stand-alone cost from `pipeline`, keyed by its geometry and not its addresses.

The cost of starting a job, which belongs to no command, is here too.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from npu_sim.ir import EngineKind
from npu_sim.machine.caching import IdentityCache
from npu_sim.machine.program import Compute, Dma, IndexedDma
from npu_sim.machine.timing import bus
from npu_sim.machine.timing.block_config import nominal_cycles, with_best_block
from npu_sim.machine.timing.block_geometry import BYPASSES_ARRAY
from npu_sim.machine.timing.buffered_array import ArrayRun
from npu_sim.machine.timing.engines import Share, shares
from npu_sim.machine.timing.pipeline import Cost, OperationShape, command_memory, copy_cost, operation_cost
from npu_sim.machine.timing.streaming import Job
from npu_sim.machine.timing.traffic import Layout
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.schema import Target

_CACHE_SIZE = 1 << 16


class CostModel:
    """All models of a target share their costs, so an estimate finds those that the planner worked out."""

    def __init__(self, target: Target) -> None:
        self.of_shapes, self._of_copy = _chain_costs(target), _copy_costs(target)

    def of_chain(self, chain: Sequence[Compute]) -> Cost:
        """One operation, or several that pass their results on inside the NPU."""
        return self.of_shapes(tuple(map(OperationShape.of, chain)))

    def of_dma(self, dma: Dma) -> Cost:
        source, destination = Layout.of(dma.source), Layout.of(dma.destination)
        if isinstance(dma, IndexedDma) and dma.scatters:
            destination = _gathered_rows(destination, source.shape)
        elif isinstance(dma, IndexedDma):
            source = _gathered_rows(source, destination.shape)
        return self._of_copy(source, destination, dma.engine)


def chain_cost(target: Target, chain: tuple[OperationShape, ...]) -> Cost:
    """Where the array has several cores, they share the job in the way that promises the fewest cycles."""
    work, npu, cores = chain[0].work, target.npu, target.npu.count
    if engine := target.engine.get(work.engine):
        if engine.kind is not EngineKind.MAC_ARRAY:
            return Job(target, chain, Share(work)).cost_without_array()
        # A further array is built like the main one.
        work, cores = dataclasses.replace(work, engine=MAIN_ENGINE), engine.count
        work = with_best_block(work, target)
        chain = (chain[0]._replace(work=work), *chain[1:])
    cost_of = _buffered_cost if npu.waits_for_input else operation_cost
    if cores == 1:
        return cost_of(target, chain, Share(work))
    costs = {share: cost_of(target, chain, share) for share in shares(work, cores)}
    return costs[
        min(costs, key=lambda share: nominal_cycles(share.work, sum(costs[share].read.values()), npu))
    ]


def _buffered_cost(target: Target, chain: tuple[OperationShape, ...], share: Share) -> Cost:
    job = Job(target, chain, share)
    return job.cost_without_array() if share.work.kind in BYPASSES_ARRAY else ArrayRun(job).cost()


def _gathered_rows(table: Layout, moved: tuple[int, ...]) -> Layout:
    """The layout of gathered or scattered rows, each of which is a separate run on the bus.

    An odd multiple of the table's row stride keeps the rows from merging, and keeps their alignment.
    """
    planes, rows, length = moved
    return table._replace(shape=(planes * rows, length), strides=(3 * table.strides[1], 1))


def _memoised(cost: Callable[..., Cost], target: Target) -> Callable[..., Cost]:
    return functools.lru_cache(_CACHE_SIZE)(functools.partial(cost, target))


_chain_costs = IdentityCache(functools.partial(_memoised, chain_cost))
_copy_costs = IdentityCache(functools.partial(_memoised, copy_cost))


def job_start_cycles(target: Target) -> int:
    """An NPU that reads its commands from memory waits for the first of them."""
    return math.ceil(bus.latency(command_memory(target), target)) if target.npu.control.operation_bytes else 0
