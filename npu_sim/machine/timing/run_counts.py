"""How often each sub-program counts in an estimate, where data decides a loop's trip count or a branch.

A loop's trip count comes from executing the backward slice of its condition on constants.
"""

import functools
from collections import Counter
from collections.abc import Iterable

from npu_sim import limits
from npu_sim.errors import InputError
from npu_sim.machine.program import Branch, Loop, Program, SynchronousCall
from npu_sim.machine.timing.queues import own_cycles
from npu_sim.machine.trip_counts import UnknownBranch, UnknownTrips, sub_program_runs
from npu_sim.target.schema import Target


class RunCounts:
    """`loop_count` is the trip count of each loop that depends on data. Of such a branch, the slower side
    counts.
    """

    def __init__(self, program: Program, target: Target, loop_count: int | None = None) -> None:
        if loop_count is not None and loop_count < 0:
            raise InputError(f"the loop count must be 0 or more, not {loop_count}")
        self.unbounded: dict[Loop, str] = {}
        """Each loop whose iterations are not all counted, and why."""
        self._loop_count = loop_count
        self._open: set[SynchronousCall] = set()
        self._cycles = functools.cache(lambda each: own_cycles(each, target))
        self.runs = self._resolved(sub_program_runs(program, target.datapath).items())

    def note(self, command: SynchronousCall) -> str:
        """How a branch or a loop was counted."""
        if isinstance(command, Branch):
            side = "the dearer branch" if command in self._open else "the branch that its constants choose"
            return f"{command.layer}: {side} is counted"
        assert isinstance(command, Loop)
        turns = self.runs[command.body]
        counted = f"{turns:,} {'turn is' if turns == 1 else 'turns are'} counted"
        if command in self.unbounded:
            return (
                f"{command.layer}: the latency is unbounded, since {self.unbounded[command]}; only {counted}"
            )
        source = "from the given loop count" if command in self._open else "as its constants dictate"
        return f"{command.layer}: {counted}, {source}"

    def _resolved(
        self, terms: Iterable[tuple[Program | UnknownBranch | UnknownTrips, int]]
    ) -> Counter[Program]:
        runs: Counter[Program] = Counter()
        for term, times in terms:
            if isinstance(term, Program):
                runs[term] += times
                continue
            if isinstance(term, UnknownBranch):
                self._open.add(term.branch)
                inner = max(map(self._resolved, term.sides), key=self._cycles_of)
            else:
                times *= self._further_iterations(term)
                inner = self._resolved(term.turn) if times else Counter()
            runs.update({program: times * count for program, count in inner.items()})
        return runs

    def _cycles_of(self, runs: Counter[Program]) -> int:
        return sum(times * self._cycles(program) for program, times in runs.items())

    def _further_iterations(self, term: UnknownTrips) -> int:
        self._open.add(term.loop)
        given, limit = self._loop_count, limits.LOOP_ITERATIONS
        if term.gave_up and (given is None or given <= limit):
            self.unbounded[term.loop] = "its end was not found within the limits (--loop-count can give it)"
        elif given is None:
            self.unbounded[term.loop] = "its number of turns depends on the data and no --loop-count is given"
        else:
            return max(given - term.turns, 0)
        return 1
