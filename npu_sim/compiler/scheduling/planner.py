"""Finds the fastest plan that fits, as a shortest path through the search graph.

Evaluation is lazy. An edge starts with a lower bound on its cycles. Edges on the shortest path get tighter
bounds and finally their exact cycles from the timing model, until every edge on that path is exact.
"""

import math
from functools import cache, partial
from typing import NamedTuple

from npu_sim.compiler.allocation.linker import StageCommands
from npu_sim.compiler.buffers import Resident
from npu_sim.compiler.collection import without_collection
from npu_sim.compiler.hierarchy import Usage, fits, minus, plus
from npu_sim.compiler.scheduling.candidate_set import PRICED, StageCandidate
from npu_sim.compiler.scheduling.candidates import CandidateGenerator
from npu_sim.compiler.scheduling.kept_weights import KeptWeights
from npu_sim.compiler.scheduling.search_graph import Edge, SearchGraph, SearchState
from npu_sim.compiler.tasks import Workload

_Path = list[tuple[Edge, StageCandidate]]
_LONGEST_RETREAT = 16
"""After this many steps, a descent settles the state that it has reached, as returning would cost more."""


class StagePlan(NamedTuple):
    stages: list[StageCommands]
    resident: Resident
    """Every buffer that was put on chip."""
    peak: Usage
    """The least budget that admits this plan. Gaps between buffers are not counted."""
    cycles: float
    """Without synchronous calls."""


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
        self._commands = cache(_commands_of)

    @without_collection()
    def fastest(self, budget: Usage, spill_all: bool = False, to_beat: float = math.inf) -> StagePlan | None:
        """None if no plan that fits beats those cycles. With `spill_all`, stages leave nothing on chip.

        Ties go by the order of edges and candidates, so every budget from the plan's peak up to `budget`
        gives this same plan.
        """
        if min(budget) < 0:
            return None
        path = _LazySearch(self._graph, self._generator, budget, spill_all).shortest(below=to_beat)
        return None if path is None else self._plan(path)

    def min_bytes(self, index: int, budget: Usage) -> int | None:
        """The least bytes of the memory at `index` with which some plan fits `budget`, if any does."""

        def needs(edge: Edge) -> float:
            return edge.held[index] + edge.candidates.min_scratch_bytes(index, minus(budget, edge.held))

        weights = {edge: needs(edge) for edge in self._graph.edges if fits(edge.held, budget)}
        while (path := _lowest_peak(self._graph, weights)) is not None:
            for edge in path:
                edge.candidates.list_all()
            if not (risen := {edge: need for edge in path if (need := needs(edge)) > weights[edge]}):
                return int(max(map(needs, path), default=0))
            weights |= risen
        return None

    def _plan(self, path: _Path) -> StagePlan:
        stages, peak = [], self._generator.hierarchy.nothing
        for edge, candidate in path:
            stages.append(self._commands(edge, candidate))
            peak = tuple(map(max, peak, plus(edge.held, candidate.scratch)))
        resident = self._graph.start.resident.union(*(edge.site.resident for edge, _ in path))
        return StagePlan(stages, resident, peak, sum(candidate.cycles for _, candidate in path))


def _commands_of(edge: Edge, candidate: StageCandidate) -> StageCommands:
    return StageCommands(candidate.write(edge.site, False), edge.overwrites, candidate.reserved)


def _lowest_peak(graph: SearchGraph, weights: dict[Edge, float]) -> list[Edge] | None:
    """The path whose heaviest edge is lightest. `weights` are in topological order."""
    peaks, reached_by = [0.0] + [math.inf] * (len(graph.states) - 1), dict[SearchState, Edge]()
    for edge, weight in weights.items():
        if (peak := max(peaks[edge.start.number], weight)) < peaks[edge.end.number]:
            peaks[edge.end.number], reached_by[edge.end] = peak, edge
    state = min(graph.ends, key=lambda end: peaks[end.number], default=None)
    if state is None or peaks[state.number] == math.inf:
        return None
    path = []
    while state is not graph.start:
        path.append(reached_by[state])
        state = path[-1].start
    return path[::-1]


class _LazySearch:
    """Recursive best-first search, with a lower bound on the cycles that remain after each state.

    A state is settled once that figure is exact. Positions are taken from the last to the first, and the most
    promising state of each is settled. So a descent soon meets a settled state, and a bound that rises
    disturbs only its neighbourhood.
    """

    def __init__(
        self, graph: SearchGraph, generator: CandidateGenerator, budget: Usage, spill_all: bool
    ) -> None:
        self._graph, self._price = graph, generator.price
        count, free_beside = len(graph.states), cache(partial(_free_beside, budget))
        self._before = before = [0.0] + [math.inf] * (count - 1)
        """A lower bound on the cycles up to each state."""
        self._after = [math.inf] * count
        self._effort = [0] * count
        """The least effort of any choice on the best path from each state, when a descent last left it."""
        self._settled: dict[SearchState, tuple[Edge, StageCandidate] | None] = dict.fromkeys(graph.ends)
        """For each settled state, its first step."""
        self._exits: list[list[tuple[Edge, Usage]]] = [[] for _ in range(count)]
        """The edges that fit, each with its room for scratch."""
        for edge in graph.edges:
            start, end = edge.start.number, edge.end
            if before[start] == math.inf or (spill_all and (end.resident or end.prefetched)):
                continue
            if (free := free_beside(edge.held)) and (best := edge.candidates.best(free)):
                self._exits[start].append((edge, free))
                before[end.number] = min(before[end.number], before[start] + best.cycles)
        for end in graph.ends:
            self._after[end.number], self._effort[end.number] = 0, PRICED

    def shortest(self, below: float) -> _Path | None:
        """None if no path takes fewer cycles than `below`."""
        graph, before, after = self._graph, self._before, self._after
        if min((before[end.number] for end in graph.ends), default=math.inf) >= below:
            return None
        for states in reversed(graph.by_position[:-1]):
            if reached := [state for state in states if self._exits[state.number]]:
                for state in reached:
                    self._choose(state)
                promising = min(reached, key=lambda state: before[state.number] + after[state.number])
                if before[promising.number] + after[promising.number] >= below:
                    continue
                self._settle(promising)
                for state in reached:
                    if state is not promising:
                        self._choose(state)
        if after[graph.start.number] >= below:
            return None
        path, state = [], graph.start
        while step := self._settled[state]:
            path.append(step)
            state = step[0].end
        return path

    def _choose(self, state: SearchState) -> tuple[Edge | None, Usage, float]:
        """Update the state's bound. Returns its first best edge with its room, and the runner-up's cycles."""
        after, chosen, room = self._after, None, tuple[int, ...]()
        least = second = math.inf
        for edge, free in self._exits[state.number]:
            rest, candidates = after[edge.end.number], edge.candidates
            if rest + candidates.least < second and (best := candidates.best(free)):
                if (cycles := best.cycles + rest) < least:
                    chosen, room, least, second = edge, free, cycles, least
                elif cycles < second:
                    second = cycles
        after[state.number] = least
        return chosen, room, second

    def _settle(self, first: SearchState) -> None:
        """Settle a state, unless no path from it fits. A descent turns back once another promises more.

        Along the best path the quickest refinement comes first, since it may spare the slower ones. So a
        descent also turns back once a refinement behind it is quicker than any ahead.
        """
        after, efforts, stack = self._after, self._effort, [(first, math.inf, PRICED)]
        while stack:
            state, limit, behind = stack[-1]
            edge, free, second = self._choose(state)
            if edge is None or after[state.number] > limit:
                efforts[state.number] = 0
                stack.pop()
                continue
            limit, candidates = min(limit, second), edge.candidates
            rest, ahead = after[edge.end.number], efforts[edge.end.number]
            promised = after[state.number] - rest
            while (best := candidates.best(free)) and best.cycles + rest <= limit:
                if best.effort < ahead and best.effort <= behind:
                    candidates.refine(best, self._price)
                    continue
                if (effort := min(best.effort, ahead)) > behind and effort < PRICED:
                    after[state.number], efforts[state.number] = best.cycles + rest, effort
                    stack.pop()
                elif ahead < PRICED:
                    may_turn_back = len(stack) % _LONGEST_RETREAT
                    allowed = limit - best.cycles if may_turn_back else math.inf
                    stack.append((edge.end, allowed, min(best.effort, behind)))
                elif best.cycles == promised:
                    # After a rise, an earlier edge may tie with this one, so the choice is made again.
                    assert isinstance(best, StageCandidate)
                    self._settled[state], efforts[state.number] = (edge, best), PRICED
                    stack.pop()
                break


def _free_beside(budget: Usage, held: Usage) -> Usage | None:
    return minus(budget, held) if fits(held, budget) else None
