"""What is known of a mismatch beyond its first wrong value, whatever it was compared with."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from npu_sim.check.mismatch.causes import FoundCause, find_causes
from npu_sim.check.mismatch.evidence import Evidence
from npu_sim.check.mismatch.patterns import Pattern, find_patterns
from npu_sim.fixedpoint.datapath import Datapath

_MAPS = 3


@dataclass
class Diagnosis:
    examined: int
    """The wrong tensors that it rests on. Of a very large mismatch, those are the first."""
    causes: list[FoundCause]
    """Alternatives, which the dumps do not tell apart."""
    patterns: list[Pattern]
    maps: Annotated[dict[str, Any], Field(exclude=True)] = field(default_factory=dict)
    """For the first wrong tensor and the worst, an array that is true at each wrong value."""
    shares: Annotated[dict[str, float], Field(exclude=True)] = field(default_factory=dict)
    """The share of wrong values in every tensor that was examined."""


def read_mismatch(evidence: Evidence, datapath: Datapath | None = None) -> Diagnosis | None:
    """`datapath` is that of the operations, where the evidence has any. None if nothing is wrong."""
    evidence = evidence.without_consequences()
    if not (wrong := evidence.wrong):
        return None
    worst = sorted(wrong[1:], key=lambda each: -each.count)[: _MAPS - 1]
    return Diagnosis(
        sum(1 + each.followers for each in wrong),
        find_causes(evidence, datapath),
        find_patterns(evidence),
        {each.source: each.wrong for each in (wrong[0], *worst)},
        {each.source: each.count / each.wrong.size for each in evidence.observations},
    )
