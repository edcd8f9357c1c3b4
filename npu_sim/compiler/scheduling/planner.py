"""Finds the fastest plan that fits, as a shortest path through the search graph.

Evaluation is lazy. An edge starts with a lower bound on its cycles. Edges on the shortest path get tighter
bounds and finally their exact cycles from the timing model, until every edge on that path is exact.
"""

import contextlib
import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from npu_sim.compiler.allocation.linker import StageCommands
from npu_sim.compiler.buffers import Resident
from npu_sim.compiler.scheduling.candidates import CandidateGenerator, CandidateSet, StageCandidate
from npu_sim.compiler.scheduling.search_graph import Edge, SearchGraph, SearchState
from npu_sim.compiler.tasks import UntiledTask, Workload


class StagePlan(NamedTuple):
    stages: list[StageCommands]
    resident: Resident
    """Every buffer that was put in SRAM."""
    peak_bytes: int
    """The least budget that admits this plan. Gaps between buffers are not counted."""


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would keep rescanning the many long-lived objects of a search."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Planner:
    @_without_collection()
    def __init__(self, workload: Workload, generator: CandidateGenerator) -> None:
        self._workload, self._generator, self._graph = workload, generator, SearchGraph(workload, generator)

    @_without_collection()
    def fastest(self, budget: int, spill_all: bool = False) -> StagePlan | None:
        """With `spill_all`, no tensor stays in SRAM from one stage to the next.

        Ties go by the order of edges and candidates, so every budget from the plan's peak up to `budget`
        gives this same plan.
        """
        if budget < 0:
            return None
        edges = [
            edge
            for edge in self._graph.edges
            if edge.held_bytes <= budget and not (spill_all and (edge.end.resident or edge.end.has_prefetch))
        ]
        paths = _Paths(self._graph, edges, lambda edge: edge.candidates.cycles(budget - edge.held_bytes))
        resolved: dict[Edge, StageCandidate] = {}
        while (path := paths.shortest()) is not None:
            risen = []
            for edge in path:
                if edge in resolved:
                    continue
                if candidate := self._generator.resolve(edge.candidates, budget - edge.held_bytes):
                    resolved[edge] = candidate
                else:
                    risen.append(edge)
            if not risen:
                return self._plan([(edge, resolved[edge]) for edge in path])
            paths.reweigh(risen)
        return None

    def min_budget(self) -> int:
        """The least SRAM with which some plan exists."""

        def needs(edge: Edge) -> float:
            return edge.held_bytes + edge.candidates.min_scratch_bytes()

        paths = _Paths(self._graph, self._graph.edges, needs)
        while unlisted := [
            (edge, group)
            for edge in paths.shortest(by_peak=True) or []
            for group in edge.candidates.groups
            if group.candidates is None
        ]:
            for _, group in unlisted:
                group.expand()
            paths.reweigh([edge for edge, _ in unlisted])
        return int(max(map(needs, paths.shortest(by_peak=True) or []), default=0))

    def _plan(self, path: list[tuple[Edge, StageCandidate]]) -> StagePlan:
        stages = []
        for edge, candidate in path:
            task, resident = self._workload.tasks[edge.start.position], edge.resident
            assert candidate.commands is not None
            overwrites = {new.region(resident): old.region(resident) for new, old in edge.overwrites.items()}
            reserved = task.arena if isinstance(task, UntiledTask) else None
            stages.append(StageCommands(candidate.commands, overwrites, reserved))
        peak = max((edge.held_bytes + candidate.scratch_bytes for edge, candidate in path), default=0)
        return StagePlan(stages, self._graph.start.resident.union(*(edge.resident for edge, _ in path)), peak)


class _Paths:
    """Shortest paths over edges whose weights rise as they are evaluated. States are numbered for speed."""

    def __init__(self, graph: SearchGraph, edges: list[Edge], weigh: Callable[[Edge], float]) -> None:
        numbers: dict[SearchState, int] = {graph.start: 0}
        self._edges: list[Edge] = []
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._sharing: dict[CandidateSet, list[int]] = defaultdict(list)
        for edge in edges:
            if (start := numbers.get(edge.start)) is not None:
                self._sharing[edge.candidates].append(len(self._edges))
                self._edges.append(edge)
                self._starts.append(start)
                self._ends.append(numbers.setdefault(edge.end, len(numbers)))
        self._states, self._goals = len(numbers), [numbers[end] for end in graph.ends if end in numbers]
        self._weigh, self._weights = weigh, list(map(weigh, self._edges))

    def reweigh(self, changed: list[Edge]) -> None:
        """Update these edges, and all others that have the same candidates."""
        for edge in changed:
            for index in self._sharing[edge.candidates]:
                self._weights[index] = self._weigh(self._edges[index])

    def shortest(self, by_peak: bool = False) -> list[Edge] | None:
        """A path's length is the sum of its weights, or the largest. None if no path has a finite length."""
        lengths, reached_by = [0.0] + [math.inf] * (self._states - 1), [0] * self._states
        for index, start, end, weight in zip(itertools.count(), self._starts, self._ends, self._weights):
            length = max(lengths[start], weight) if by_peak else lengths[start] + weight
            if length < lengths[end]:
                lengths[end], reached_by[end] = length, index
        state = min(self._goals, key=lengths.__getitem__, default=None)
        if state is None or lengths[state] == math.inf:
            return None
        path = []
        while state:
            path.append(self._edges[reached_by[state]])
            state = self._starts[reached_by[state]]
        return path[::-1]
