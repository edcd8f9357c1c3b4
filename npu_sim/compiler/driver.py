"""Compiles a graph for a target: tasks, then the fastest plan that fits, then addresses."""

from functools import cached_property

from npu_sim.compiler.allocator import Block, busiest_moment
from npu_sim.compiler.assignment import HostReason, assign
from npu_sim.compiler.bricks import with_bricks
from npu_sim.compiler.buffers import ALIGNMENT
from npu_sim.compiler.linker import link
from npu_sim.compiler.options import Options
from npu_sim.compiler.planner import Planner
from npu_sim.compiler.tasks import Job
from npu_sim.errors import DoesNotFitError, TargetError
from npu_sim.ir import Graph
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Program
from npu_sim.machine.segment import Segment
from npu_sim.target.schema import Target

_REPLANS = 6
_TENSORS_NAMED = 8


def compiled_for(graph: Graph) -> list[str]:
    """The NPU configurations for which parts of the graph are already compiled."""
    operators = (node.operator for node in graph.all_nodes())
    return sorted({operator.configuration for operator in operators if isinstance(operator, Segment)})


class Compilation:
    """One graph on one target. It can be planned for many sizes of SRAM, and much of the work is shared."""

    def __init__(self, graph: Graph, target: Target, on_host: HostReason | None = None) -> None:
        """With `on_host`, every layer outside a segment runs on the host, for the reason that it gives."""
        for configuration in compiled_for(graph):
            if configuration != target.npu.configuration:
                raise TargetError(
                    f"this model was compiled for {configuration}, which target {target.name} is not"
                )
        self._graph, self._target, self._on_host = graph, target, on_host
        self._has_bodies = any(node.bodies for node in graph.nodes)
        self._searches: dict[int, _Search] = {}

    def program(self, sram_bytes: int) -> Program:
        """The fastest that fits. Raises DoesNotFitError, with the size that would do, if none does."""
        search, target = self._search(sram_bytes), self._target
        program = search.within(sram_bytes)
        if program is None:
            raise _does_not_fit(*self.least_need(), f"{target.name} has {sram_bytes:,}")
        external, needed = target.memory.external, program.bytes_in(Memory.EXTERNAL)
        if external and needed > external.size_bytes:
            raise DoesNotFitError(
                f"the model needs {needed:,} bytes of external memory, "
                f"and {target.name} has {external.size_bytes:,}",
                needed,
                {region.name: region.size for region in program.regions if region.memory is Memory.EXTERNAL},
            )
        return program

    def least_need(self) -> tuple[int, dict[str, int]]:
        """A size of SRAM that is sure to do, and the buffers that fill it at the peak."""
        return self._search(0).least_need()

    def _within_or_least(self, sram_bytes: int) -> Program:
        return self._search(sram_bytes).within(sram_bytes) or self.program(self.least_need()[0])

    def _search(self, sram_bytes: int) -> "_Search":
        """A branch or loop body gets half of the SRAM or, if the rest needs more, the least that will do."""
        share = sram_bytes // 2 if self._has_bodies and sram_bytes else 0
        if share and sram_bytes - share < self.least_need()[0]:
            share = 0
        if share not in self._searches:
            target, on_host = self._target, self._on_host
            job = assign(
                self._graph,
                target,
                lambda body: Compilation(body, target, on_host)._within_or_least(share),
                on_host,
            )
            job = with_bricks(job) if target.npu.bus.output_run_channels else job
            self._searches[share] = _Search(job, Options(target))
        return self._searches[share]


class _Search:
    def __init__(self, job: Job, options: Options) -> None:
        self._job, self._options, self._planner = job, options, Planner(job, options)

    def within(self, sram_bytes: int) -> Program | None:
        """The fastest program that fits."""
        budget = sram_bytes
        for _ in range(_REPLANS):
            program = self._fastest(budget)
            if program is None:
                break
            if program.sram_bytes <= sram_bytes:
                return program
            # The planner counts neither gaps between buffers nor state and constants in SRAM.
            budget = min(budget, _planned_peak(program)) - ALIGNMENT
            budget = min(budget, sram_bytes - _fixed_bytes(program))
        if self._job.can_spill:
            return self._fastest(sram_bytes, spill_all=True)
        return self._tightest if self._tightest.sram_bytes <= sram_bytes else None

    def least_need(self) -> tuple[int, dict[str, int]]:
        if not self._job.can_spill:
            return self._tightest.sram_bytes, _at_peak(self._tightest)
        needs = map(self._options.least_scratch, self._job.tasks)
        peak = max(needs, key=lambda buffers: sum(buffers.values()), default={})
        return sum(peak.values()), peak

    @cached_property
    def _tightest(self) -> Program:
        program = self._fastest(self._planner.least_budget())
        assert program is not None
        return program

    def _fastest(self, budget: int, spill_all: bool = False) -> Program | None:
        plan = self._planner.fastest(budget, spill_all)
        if plan is None:
            return None
        inputs, outputs = (
            [a.view(plan.resident) for a in side] for side in (self._job.inputs, self._job.outputs)
        )
        return link(plan.stages, inputs, outputs)


def _fixed_bytes(program: Program) -> int:
    return sum(r.size for r in program.regions if r.memory is Memory.SRAM and r.contents is not None)


def _at_peak(program: Program) -> dict[str, int]:
    """The buffers in SRAM when it is fullest, largest first."""
    held = [allocation for allocation in program.allocations if allocation.region.memory is Memory.SRAM]
    _, moment = busiest_moment([Block(each.size, range(each.first, each.last + 1)) for each in held])
    alive = [each for each in held if each.first <= moment <= each.last]
    return {each.name: each.size for each in sorted(alive, key=lambda each: -each.size)}


def _planned_peak(program: Program) -> int:
    return sum(_at_peak(program).values()) - _fixed_bytes(program)


def _does_not_fit(needed: int, tensors: dict[str, int], available: str) -> DoesNotFitError:
    listed = [f"'{name}' ({size:,})" for name, size in tensors.items()]
    if len(listed) > _TENSORS_NAMED:
        listed[_TENSORS_NAMED:] = [f"and {len(listed) - _TENSORS_NAMED} smaller ones"]
    return DoesNotFitError(
        f"the model does not fit: it needs {needed:,} bytes of SRAM, and {available}. "
        f"At the peak it holds {', '.join(listed)}",
        needed,
        tensors,
    )
