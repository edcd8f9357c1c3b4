"""Compiles one graph for any size of SRAM: builds the tasks, finds the fastest plan that fits, and links it.

A graph that the host drives, such as Vela's output, has one fixed program, which is only checked for size.
"""

from collections.abc import Iterator
from functools import cached_property

from npu_sim.compiler.allocation.allocator import LiveRange, peak_usage
from npu_sim.compiler.allocation.footprint import segments_of
from npu_sim.compiler.allocation.linker import link
from npu_sim.compiler.buffers import views_of
from npu_sim.compiler.codegen.host_program import HostReason, hosted_program, left_by_compiler
from npu_sim.compiler.scheduling.candidates import CandidateGenerator
from npu_sim.compiler.scheduling.planner import Planner, StagePlan
from npu_sim.compiler.task_builder import build_tasks
from npu_sim.compiler.tasks import Workload
from npu_sim.errors import DoesNotFitError, TargetError
from npu_sim.ir import Graph
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Program
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.machine.timing.queues import count_cycles
from npu_sim.target.schema import Target

_TENSORS_NAMED = 8
_MIN_BODY_BYTES = 256
_UNLIMITED = 1 << 62


def compiled_for(graph: Graph) -> list[str]:
    """The NPU configurations for which parts of the graph are already compiled."""
    return sorted({segment.configuration for segment in segments_of(graph)})


class Compilation:
    """One graph on one target. It can be planned for many sizes of SRAM, and much of the work is shared."""

    def __init__(self, graph: Graph, target: Target, on_host: HostReason | None = None) -> None:
        """With `on_host`, every layer outside a segment runs on the host, for the reason that it gives."""
        for configuration in compiled_for(graph):
            if configuration != target.npu.configuration:
                raise TargetError(
                    f"this model was compiled for {configuration}, which target {target.name} is not"
                )
        self._graph, self._target = graph, target
        on_host = on_host or (left_by_compiler if compiled_for(graph) else None)
        self._fixed = hosted_program(graph, target, on_host) if on_host else None
        bodies = [] if on_host else [body for node in graph.nodes for body in node.bodies]
        self._bodies = {body: Compilation(body, target) for body in bodies}
        self._searches: dict[int, _PlanSearch] = {}

    def program(self, sram_bytes: int) -> Program:
        """The fastest program that fits. If none does, DoesNotFitError gives a size that would do."""
        target, program = self._target, self._within(sram_bytes)
        if program is None:
            raise _does_not_fit(*self.min_sram(), f"{target.name} has {sram_bytes:,}")
        external, needed = target.memory.external, program.bytes_in(Memory.EXTERNAL)
        if external and needed > external.size_bytes:
            raise DoesNotFitError(
                f"the model needs {needed:,} bytes of external memory, "
                f"and {target.name} has {external.size_bytes:,}",
                needed,
                {region.name: region.size for region in program.regions if region.memory is Memory.EXTERNAL},
            )
        return program

    def min_sram(self) -> tuple[int, dict[str, int]]:
        """A size of SRAM that is sure to do, and the buffers that fill it at the peak."""
        return _sram_need(self._fixed) if self._fixed else self._search(0).min_sram()

    def _within(self, sram_bytes: int) -> Program | None:
        """Branch and loop bodies compete with their caller for SRAM, so several shares for them are tried.

        The shares are powers of two, so a larger SRAM tries every share that a smaller one does.
        """
        if self._fixed:
            return self._fixed if self._fixed.sram_bytes <= sram_bytes else None
        if not self._bodies:
            return self._search(0).within(sram_bytes)

        def latency(program: Program) -> float:
            return estimate_program(program, self._target).latency_ms

        best = None
        for search in self._searches_up_to(sram_bytes):
            unlimited = search.within(_UNLIMITED)
            assert unlimited is not None
            lower_bound = latency(unlimited)
            if not best or latency(best) > lower_bound:
                best = min(filter(None, [best, search.within(sram_bytes)]), key=latency, default=None)
            # Smaller shares only slow the bodies down, so they cannot beat this lower bound.
            if best and latency(best) <= lower_bound:
                break
        return best

    def _searches_up_to(self, sram_bytes: int) -> Iterator["_PlanSearch"]:
        """One search for each share, largest first, skipping shares that give the same body programs."""
        share = 1 << (sram_bytes - 1).bit_length()
        while share >= _MIN_BODY_BYTES and share > min(body._min_bytes for body in self._bodies.values()):
            yield self._search(share)
            used = [body.program(max(share, body._min_bytes)).sram_bytes for body in self._bodies.values()]
            share = min(share >> 1, 1 << (max(used) - 1).bit_length() >> 1)
        yield self._search(0)

    @cached_property
    def _min_bytes(self) -> int:
        return self.min_sram()[0]

    def _search(self, share: int) -> "_PlanSearch":
        """Each body gets `share` bytes of SRAM, or the least that it needs if that is more."""

        def compile_body(graph: Graph) -> Program:
            body = self._bodies[graph]
            return body.program(max(share, body._min_bytes))

        if share not in self._searches:
            workload = build_tasks(self._graph, self._target, compile_body)
            self._searches[share] = _PlanSearch(workload, CandidateGenerator(self._target))
        return self._searches[share]


class _PlanSearch:
    """Plans and links one workload, for any size of SRAM."""

    def __init__(self, workload: Workload, generator: CandidateGenerator) -> None:
        self._workload, self._generator, self._planner = workload, generator, Planner(workload, generator)

    def within(self, sram_bytes: int) -> Program | None:
        """The fastest program that fits.

        The planner counts neither the gaps between buffers nor state and constants in SRAM, so its plan
        may not fit once it is linked. Then the plans for smaller budgets are tried in turn, skipping
        none. They are the same whatever `sram_bytes` is, so a larger SRAM never ends on a slower one.
        """
        budget, fallback = sram_bytes, None
        while plan := self._planner.fastest(budget):
            program = self._link(plan)
            if fallback and self._cycles(fallback) <= self._cycles(program):
                break
            initialized = (region for region in program.regions if region.contents is not None)
            fixed = sum(region.size for region in initialized if region.memory is Memory.SRAM)
            if max(program.sram_bytes, plan.peak_bytes + fixed) <= sram_bytes:
                return program
            budget = min(plan.peak_bytes - 1, sram_bytes - fixed)
            if self._workload.can_spill and fallback is None:
                # With every tensor spilled, no buffer outlives its stage, so SRAM cannot fragment.
                spilled = self._planner.fastest(sram_bytes - fixed, spill_all=True)
                fallback = self._link(spilled) if spilled else None
        if self._workload.can_spill:
            return fallback
        return self._tightest if self._tightest.sram_bytes <= sram_bytes else None

    def min_sram(self) -> tuple[int, dict[str, int]]:
        if not self._workload.can_spill:
            return _sram_need(self._tightest)
        needs = map(self._generator.min_scratch, self._workload.tasks)
        peak = max(needs, key=lambda buffers: sum(buffers.values()), default={})
        return sum(peak.values()), peak

    @cached_property
    def _tightest(self) -> Program:
        plan = self._planner.fastest(self._planner.min_budget())
        assert plan is not None
        return self._link(plan)

    def _cycles(self, program: Program) -> int:
        return count_cycles(program.commands, self._generator.target)

    def _link(self, plan: StagePlan) -> Program:
        inputs, outputs = self._workload.inputs, self._workload.outputs
        return link(plan.stages, views_of(inputs, plan.resident), views_of(outputs, plan.resident))


def _sram_need(program: Program) -> tuple[int, dict[str, int]]:
    """The program's bytes of SRAM, and the buffers there when it is fullest, largest first."""
    held = [allocation for allocation in program.allocations if allocation.region.memory is Memory.SRAM]
    _, moment = peak_usage([LiveRange(each.size, range(each.first, each.last + 1)) for each in held])
    alive = [each for each in held if each.first <= moment <= each.last]
    return program.sram_bytes, {each.name: each.size for each in sorted(alive, key=lambda each: -each.size)}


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
