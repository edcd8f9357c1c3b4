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
from functools import cache, partial
from typing import NamedTuple

from npu_sim.compiler.allocation.linker import StageCommands
from npu_sim.compiler.buffers import Resident
from npu_sim.compiler.hierarchy import Usage, fits, minus, plus
from npu_sim.compiler.scheduling.candidates import CandidateGenerator, CandidateSet, StageCandidate
from npu_sim.compiler.scheduling.kept_weights import KeptWeights
from npu_sim.compiler.scheduling.search_graph import Edge, SearchGraph, SearchState
from npu_sim.compiler.tasks import Workload


class StagePlan(NamedTuple):
    stages: list[StageCommands]
    resident: Resident
    """Every buffer that was put on chip."""
    peak: Usage
    """The least budget that admits this plan. Gaps between buffers are not counted."""
    cycles: float
    """Without synchronous calls."""


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would keep rescanning the many long-lived objects of a search."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Planner:
    @without_collection()
    def __init__(
        self,
        workload: Workload,
        generator: CandidateGenerator,
        kept: KeptWeights | None = None,
        room: Usage | None = None,
    ) -> None:
        self._generator, self._graph = generator, SearchGraph(workload, generator, kept, room)

    @without_collection()
    def fastest(self, budget: Usage, spill_all: bool = False, to_beat: float = math.inf) -> StagePlan | None:
        """None if no plan that fits beats those cycles. With `spill_all`, stages leave nothing on chip.

        Ties go by the order of edges and candidates, so every budget from the plan's peak up to `budget`
        gives this same plan.
        """
        if min(budget) < 0:
            return None
        free = cache(partial(minus, budget))
        edges = [
            edge
            for edge in self._graph.edges
            if fits(edge.held, budget) and not (spill_all and (edge.end.resident or edge.end.prefetched))
        ]
        paths = _Paths(self._graph, edges, lambda edge: edge.candidates.cycles(free(edge.held)))
        resolved: dict[Edge, StageCandidate] = {}
        while (path := paths.shortest(below=to_beat)) is not None:
            risen = []
            for edge in path:
                if edge in resolved:
                    continue
                if candidate := self._generator.resolve(edge.candidates, free(edge.held)):
                    resolved[edge] = candidate
                else:
                    risen.append(edge)
            if not risen:
                return self._plan([(edge, resolved[edge]) for edge in path])
            paths.reweigh(risen)
        return None

    def min_bytes(self, index: int, budget: Usage) -> int | None:
        """The least bytes of the memory at `index` with which some plan fits `budget`, if any does."""

        def needs(edge: Edge) -> float:
            return edge.held[index] + edge.candidates.min_scratch_bytes(index, minus(budget, edge.held))

        paths = _Paths(self._graph, [edge for edge in self._graph.edges if fits(edge.held, budget)], needs)
        while unlisted := [
            (edge, group)
            for edge in paths.shortest(by_peak=True) or []
            for group in edge.candidates.groups
            if group.candidates is None
        ]:
            for _, group in unlisted:
                group.expand()
            paths.reweigh([edge for edge, _ in unlisted])
        path = paths.shortest(by_peak=True)
        return None if path is None else int(max(map(needs, path), default=0))

    def _plan(self, path: list[tuple[Edge, StageCandidate]]) -> StagePlan:
        stages, peak = [], self._generator.hierarchy.nothing
        for edge, candidate in path:
            assert candidate.commands is not None
            stages.append(StageCommands(candidate.commands, edge.overwrites, candidate.reserved))
            peak = tuple(map(max, peak, plus(edge.held, candidate.scratch)))
        resident = self._graph.start.resident.union(*(edge.resident for edge, _ in path))
        return StagePlan(stages, resident, peak, sum(candidate.cycles for _, candidate in path))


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

    def shortest(self, by_peak: bool = False, below: float = math.inf) -> list[Edge] | None:
        """A path's length is the sum of its weights, or the largest. None if no length is under `below`."""
        lengths, reached_by = [0.0] + [math.inf] * (self._states - 1), [0] * self._states
        for index, start, end, weight in zip(itertools.count(), self._starts, self._ends, self._weights):
            length = max(lengths[start], weight) if by_peak else lengths[start] + weight
            if length < lengths[end]:
                lengths[end], reached_by[end] = length, index
        state = min(self._goals, key=lengths.__getitem__, default=None)
        if state is None or lengths[state] >= below:
            return None
        path = []
        while state:
            path.append(self._edges[reached_by[state]])
            state = self._starts[reached_by[state]]
        return path[::-1]
