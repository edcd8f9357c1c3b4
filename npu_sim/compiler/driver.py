"""Compiles a graph for a target: tasks, then the fastest plan that fits, then addresses."""

from functools import cached_property

from npu_sim.compiler.allocator import Block, busiest_moment
from npu_sim.compiler.assignment import assign
from npu_sim.compiler.buffers import ALIGNMENT
from npu_sim.compiler.linker import link
from npu_sim.compiler.options import Options
from npu_sim.compiler.planner import Planner
from npu_sim.errors import DoesNotFitError, TargetError
from npu_sim.ir import Graph
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Program
from npu_sim.machine.segment import Segment
from npu_sim.target.schema import Target

_REPLANS = 6
_TENSORS_NAMED = 8


def compile_graph(graph: Graph, target: Target) -> Program:
    """Raises DoesNotFitError, with the size that would do, if no plan fits."""
    for configuration in compiled_for(graph):
        if configuration != target.npu.configuration:
            raise TargetError(
                f"this model was compiled for {configuration}, which target {target.name} is not"
            )
    size = target.memory.sram.size_bytes
    compilation = Compilation(graph, target, size)
    program = compilation.within(size)
    if program is None:
        raise _does_not_fit(*compilation.least_need(), target)
    external, needed = target.memory.external, program.bytes_in(Memory.EXTERNAL)
    if external and needed > external.size_bytes:
        raise DoesNotFitError(
            f"the model needs {needed:,} bytes of external memory; {target.name} has {external.size_bytes:,}",
            needed,
            {region.name: region.size for region in program.regions if region.memory is Memory.EXTERNAL},
        )
    return program


def compiled_for(graph: Graph) -> list[str]:
    """The NPU configurations for which parts of the graph are already compiled."""
    operators = (node.operator for node in graph.all_nodes())
    return sorted({operator.configuration for operator in operators if isinstance(operator, Segment)})


class Compilation:
    """One graph on one target, which can be planned for many sizes of SRAM."""

    def __init__(self, graph: Graph, target: Target, sram_bytes: int) -> None:
        # A branch or loop body gets half of the SRAM; the rest is for the tensors that wait for it.
        share = sram_bytes // 2
        self._job = assign(
            graph, target, lambda body: Compilation(body, target, share).within_or_least(share)
        )
        self._options = Options(target)
        self._planner = Planner(self._job, self._options)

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

    def within_or_least(self, sram_bytes: int) -> Program:
        program = self.within(sram_bytes) or self.within(self.least_need()[0])
        assert program is not None
        return program

    def least_need(self) -> tuple[int, dict[str, int]]:
        """A size of SRAM that is sure to do, and the buffers that fill it at the peak."""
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


def _does_not_fit(needed: int, tensors: dict[str, int], target: Target) -> DoesNotFitError:
    listed = [f"'{name}' ({size:,})" for name, size in tensors.items()]
    if len(listed) > _TENSORS_NAMED:
        listed[_TENSORS_NAMED:] = [f"and {len(listed) - _TENSORS_NAMED} smaller ones"]
    return DoesNotFitError(
        f"the model does not fit: it needs {needed:,} bytes of SRAM, and {target.name} has "
        f"{target.memory.sram.size_bytes:,}. At the peak it holds {', '.join(listed)}",
        needed,
        tensors,
    )
