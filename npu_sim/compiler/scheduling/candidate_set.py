"""The ways to run one stage, which are listed, bounded and priced only as far as the search needs them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from npu_sim.compiler.buffers import Resident
from npu_sim.compiler.codegen.npu_commands import Prefetch
from npu_sim.compiler.hierarchy import Usage, fits
from npu_sim.compiler.tasks import NpuTask
from npu_sim.machine.memory import Region
from npu_sim.machine.program import Command

NO_BOUNDS: Iterator[float] = iter(())
_CYCLES = attrgetter("cycles")
_ROUNDING = 1e-6
PRICED = 1 << 30
"""The `effort` of a candidate whose cycles are exact."""


class StageSite(NamedTuple):
    """The tasks and buffers of one stage. Stages of twins share their candidates, and differ only in this."""

    tasks: tuple[NpuTask, ...]
    resident: Resident
    head: Region | None = None
    """What holds the weights of the task's first channels when the stage starts."""
    prefetches: tuple[Prefetch, ...] = ()
    """They bring weights for later tasks while this one runs."""


@dataclass(eq=False, slots=True)
class StageCandidate:
    """One way to run a stage. Its commands are emitted only if it might be the fastest."""

    scratch: Usage
    """Its own buffers, besides the resident tensors."""
    write: Callable[[StageSite, bool], list[Command]]
    """Given True, the commands need only take the right number of cycles."""
    bounds: Iterator[float]
    """Ever costlier lower bounds. Each may rule the candidate out before it is emitted."""
    cycles: float = 0
    """A lower bound, until the timing model has priced it."""
    effort: int = 1
    """Ranks the time that its next refinement takes. It rises with each, and ends at `PRICED`."""
    reserved: tuple[Region, ...] = ()
    """The scratch that no command addresses."""


@dataclass(eq=False, slots=True)
class CandidateGroup:
    """Candidates that share lower bounds on their cycles. They are listed only if those are competitive."""

    cycles: float
    members: Callable[[], Iterable["CandidateGroup | StageCandidate"]]
    bounds: Iterator[float] = NO_BOUNDS
    scratch: Usage = ()
    """None is known, so a group fits any room."""
    effort: int = 0


Choice = CandidateGroup | StageCandidate


class CandidateSet:
    """All the candidates for one stage, at `site` or at that of any twin. Of equals, the first counts."""

    __slots__ = ("_first", "_fitting", "choices", "least", "scratch_of_least", "site")

    def __init__(self, site: StageSite, choices: list[Choice]) -> None:
        self.site, self.choices = site, choices
        for each in choices:
            each.cycles = _whole(each.cycles)
        self._rank()

    def _rank(self) -> None:
        self._first = first = min(self.choices, key=_CYCLES, default=None)
        self.least = first.cycles if first else math.inf
        """A lower bound on the cycles, whatever the room."""
        self.scratch_of_least = sum(first.scratch) if first else 0
        """With this much room in every memory, `best` promises `least`."""
        self._fitting: dict[Usage, Choice | None] = {}

    def best(self, free: Usage) -> Choice | None:
        """The one that promises the fewest cycles, with this much room for scratch."""
        best = self._first
        if best is None or (best.scratch <= free if len(free) == 1 else fits(best.scratch, free)):
            return best
        if free not in self._fitting:
            best, least = None, math.inf
            for each in self.choices:
                # The order of tuples rules out most that do not fit, and quickly.
                if each.cycles < least and each.scratch <= free and fits(each.scratch, free):
                    best, least = each, each.cycles
            self._fitting[free] = best
        return self._fitting[free]

    def refine(self, choice: Choice, price: Callable[[list[Command]], int]) -> None:
        """Apply its next bound. If it has none left, list a group or price a candidate."""
        if (bound := next(choice.bounds, None)) is not None:
            choice.effort += isinstance(choice, StageCandidate)
            if bound <= choice.cycles:
                return
            choice.cycles = _whole(bound)
        elif isinstance(choice, CandidateGroup):
            self._list(choice)
        else:
            choice.cycles, choice.effort = price(choice.write(self.site, True)), PRICED
        self._rank()

    @property
    def is_listed(self) -> bool:
        return all(isinstance(each, StageCandidate) for each in self.choices)

    def list_all(self) -> list[StageCandidate]:
        while groups := [each for each in self.choices if isinstance(each, CandidateGroup)]:
            for group in groups:
                self._list(group)
        self._rank()
        return [each for each in self.choices if isinstance(each, StageCandidate)]

    def min_scratch_bytes(self, index: int, free: Usage) -> float:
        """The least scratch in one memory of those that fit, or the bound 0 while some group is unlisted."""
        if not self.is_listed:
            return 0
        usages = (each.scratch for each in self.choices)
        return min((usage[index] for usage in usages if fits(usage, free)), default=math.inf)

    def _list(self, group: CandidateGroup) -> None:
        members, at = list(group.members()), self.choices.index(group)
        for each in members:
            each.cycles = _whole(each.cycles) if each.cycles > group.cycles else group.cycles
        self.choices[at : at + 1] = members


def _whole(bound: float) -> int:
    """Prices are whole numbers, so bounds can be too. Sums of them are then exact."""
    return math.ceil(bound - _ROUNDING)
