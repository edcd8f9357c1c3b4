"""Finds the fastest plan that fits, as a shortest path through the search graph.

Evaluation is lazy. An edge starts with a lower bound on its cycles. Edges on the shortest path get tighter
bounds and finally their exact cycles from the timing model, until every edge on that path is exact.
"""

import heapq
import math
from functools import cache, partial
from typing import NamedTuple

from npu_sim.compiler.allocation.linker import StageCommands
from npu_sim.compiler.buffers import Resident
from npu_sim.compiler.collection import without_collection
from npu_sim.compiler.hierarchy import Usage, fits, minus, plus
from npu_sim.compiler.scheduling.candidate_set import PRICED, CandidateSet, StageCandidate
from npu_sim.compiler.scheduling.candidates import CandidateGenerator
from npu_sim.compiler.scheduling.kept_weights import KeptWeights
from npu_sim.compiler.scheduling.search_graph import Edge, SearchGraph, SearchState
from npu_sim.compiler.tasks import Workload

_Path = list[tuple[Edge, StageCandidate]]
_Exit = tuple[int, CandidateSet, Usage, int, Edge]
"""An edge that fits, after its end, its candidates, its room for scratch and the least of that room."""
_LONGEST_RETREAT = 8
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

    A state is settled once that figure is exact. Positions are taken from the last to the first, and each is
    searched until its most promising state is settled. So a descent soon meets a settled state, and a bound
    that rises disturbs only its neighbourhood.
    """

    def __init__(
        self, graph: SearchGraph, generator: CandidateGenerator, budget: Usage, spill_all: bool
    ) -> None:
        self._graph, self._price = graph, generator.price
        count, free_beside = len(graph.states), cache(partial(_free_beside, budget))
        self._before = before = [0.0] + [math.inf] * (count - 1)
        """A lower bound on the cycles up to each state. States go by their numbers here."""
        self._after = [math.inf] * count
        self._effort = [0] * count
        """The least effort of any choice on the best path from each state, when a descent last left it."""
        self._settled: dict[int, tuple[Edge, StageCandidate] | None] = {}
        """For each settled state, its first step."""
        self._exits: list[list[_Exit]] = [[] for _ in range(count)]
        for edge in graph.edges:
            start, end = edge.start.number, edge.end
            if before[start] == math.inf or (spill_all and (end.resident or end.prefetched)):
                continue
            if (free := free_beside(edge.held)) and (best := edge.candidates.best(free)):
                self._exits[start].append((end.number, edge.candidates, free, min(free), edge))
                before[end.number] = min(before[end.number], before[start] + best.cycles)
        for end in graph.ends:
            self._after[end.number], self._effort[end.number], self._settled[end.number] = 0, PRICED, None

    def shortest(self, below: float) -> _Path | None:
        """None if no path takes fewer cycles than `below`."""
        graph = self._graph
        if min((self._before[end.number] for end in graph.ends), default=math.inf) >= below:
            return None
        for states in reversed(graph.by_position[:-1]):
            if reached := [state.number for state in states if self._exits[state.number]]:
                self._search_from(reached, below)
        if self._after[graph.start.number] >= below:
            return None
        path, state = [], graph.start
        while step := self._settled[state.number]:
            path.append(step)
            state = step[0].end
        return path

    def _search_from(self, states: list[int], below: float) -> None:
        """Search from whichever promises most, until that one is settled or cannot beat `below`."""
        before, after = self._before, self._after
        for state in states:
            self._choose(state)
        queue = sorted([(before[state] + after[state], state) for state in states])
        while queue[0][0] < below and queue[0][1] not in self._settled:
            _, state = heapq.heappop(queue)
            self._descend(state, queue[0][0] - before[state] if queue else math.inf)
            heapq.heappush(queue, (before[state] + after[state], state))
        for state in states:
            self._choose(state)

    def _choose(self, state: int) -> tuple[_Exit | None, float]:
        """Update the state's bound. Returns its first best exit, and the runner-up's cycles."""
        after, chosen = self._after, None
        least = second = math.inf
        for each in self._exits[state]:
            end, candidates, free, sure_room, _ = each
            if (cycles := after[end] + candidates.least) < second:
                if candidates.scratch_of_least > sure_room:
                    cycles = after[end] + best.cycles if (best := candidates.best(free)) else math.inf
                if cycles < least:
                    chosen, least, second = each, cycles, least
                elif cycles < second:
                    second = cycles
        after[state] = least
        return chosen, second

    def _descend(self, first: int, most: float) -> None:
        """Settle a state, unless its bound passes `most`. A descent turns back once another promises more.

        Along the best path the quickest refinement comes first, since it may spare the slower ones. So a
        descent also turns back once a refinement behind it is quicker than any ahead.
        """
        after, efforts, stack = self._after, self._effort, [(first, most, PRICED)]
        while stack:
            state, limit, behind = stack[-1]
            chosen, second = self._choose(state)
            if chosen is None or after[state] > limit:
                efforts[state] = 0
                stack.pop()
                continue
            if second < limit:
                limit = second
            end, candidates, free, _, edge = chosen
            rest, ahead = after[end], efforts[end]
            promised = after[state] - rest
            while (best := candidates.best(free)) and best.cycles + rest <= limit:
                effort = best.effort
                if effort >= ahead:
                    effort = ahead
                elif effort <= behind:
                    candidates.refine(best, self._price)
                    continue
                if behind < effort < PRICED:
                    after[state], efforts[state] = best.cycles + rest, effort
                    stack.pop()
                elif ahead < PRICED:
                    allowed = limit - best.cycles if len(stack) % _LONGEST_RETREAT else math.inf
                    stack.append((end, allowed, best.effort if best.effort < behind else behind))
                elif best.cycles == promised:
                    # After a rise, an earlier edge may tie with this one, so the choice is made again.
                    assert isinstance(best, StageCandidate)
                    self._settled[state], efforts[state] = (edge, best), PRICED
                    stack.pop()
                break


def _free_beside(budget: Usage, held: Usage) -> Usage | None:
    return minus(budget, held) if fits(held, budget) else None
