"""Finds the faults that reproduce the dumps, the right ones as well as the wrong."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np

from npu_sim.check.diagnosis import WIDEST_SUM, Candidate, datapath_candidates, set_options, width_candidates
from npu_sim.check.mismatch.evidence import Evidence, Observation, log2_choose
from npu_sim.check.mismatch.fault import Fault, result_of
from npu_sim.check.mismatch.step_faults import step_faults
from npu_sim.check.mismatch.sum_faults import sum_faults
from npu_sim.check.mismatch.word_faults import word_faults
from npu_sim.errors import Error
from npu_sim.fixedpoint.accumulator import bits_needed
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import ops

_CERTAIN_BITS = 21
"""Some 2**11 faults are tried, so one that noise matches with a chance of 2**-21 is false once in 1,000."""
_SETTING_BITS = 17
"""The same for the datapath's settings, which are some 2**7."""
WIDTH_BITS = 14
"""The same for the widths alone, of which only the few near a sum's or a multiplier's own can match."""
_PROBES = 4
_MOST_NAMED = 12


@dataclass(frozen=True)
class FoundCause:
    """A fault that gives wrong tensors exactly, and changes no right tensor of the same kind."""

    text: str
    settings: dict[str, object] = field(default_factory=dict)
    """Those of the datapath, if that can state the fault."""
    explained: int = 0
    """How many of the wrong tensors it gives."""
    is_certain: bool = False
    """It gives all of them, and they are too many or too odd for chance."""
    spared: list[str] = field(default_factory=list)
    """The kinds of tensor, all of them right, that it would change if it applied there too."""


def find_causes(evidence: Evidence, datapath: Datapath | None) -> list[FoundCause]:
    """The faults that give every wrong tensor or, failing those, a third or more beyond chance."""
    wrong = sorted(evidence.wrong, key=lambda each: each.expected.size)
    faults = list(word_faults(wrong))
    if datapath and any(each.trial for each in wrong):
        settings = [*datapath_candidates(datapath), *_widths(datapath, wrong)]
        faults = [*map(_as_fault, settings), *sum_faults(), *step_faults(), *faults]
    probes = wrong[:: -(-len(wrong) // _PROBES)]
    whole = [each for each in faults if all(_gives(each, seen) for seen in (*probes, *wrong))]
    found = [cause for each in whole if (cause := _judged(each, wrong, evidence))]
    if not found and len(wrong) > 1:
        for fault in (each for each in faults if any(_gives(each, seen) for seen in probes)):
            given = [seen for seen in wrong if _gives(fault, seen)]
            is_telling = 3 * len(given) >= len(wrong) and _surprise(fault, given) >= _CERTAIN_BITS
            if is_telling and (cause := _judged(fault, given, evidence)):
                found.append(dataclasses.replace(cause, is_certain=False))
    most = max((each.explained for each in found), default=0)
    best = [each for each in found if each.explained == most]
    return sorted(best, key=lambda each: (not each.is_certain, len(each.spared)))[:_MOST_NAMED]


def solve_widths(evidence: Evidence, datapath: Datapath) -> list[Candidate]:
    """The widths of accumulator and multiplier that give the first wrong operation, or a small one."""
    wrong = [each for each in evidence.wrong if each.trial]
    found: dict[str, Candidate] = {}
    for seen in dict.fromkeys([*wrong[:1], *sorted(wrong, key=lambda each: each.expected.size)[:2]]):
        for candidate in _widths(datapath, [seen]):
            if candidate.name not in found and _gives(fault := _as_fault(candidate), seen):
                given = (each for each in wrong if _gives(fault, each))
                if any(bits >= WIDTH_BITS for bits in accumulate(_surprise(fault, [each]) for each in given)):
                    found[candidate.name] = candidate
    return list(found.values())


def _gives(fault: Fault, seen: Observation) -> bool:
    try:
        with np.errstate(all="ignore"):
            return any(each.is_given_by(fault.replay(each)) for each in seen.readings)
    except Error:  # The faulty operation has no result.
        return False


def _judged(fault: Fault, given: Sequence[Observation], evidence: Evidence) -> FoundCause | None:
    """None if the fault would have changed a right tensor of a kind in which it shows."""
    kinds, spared = {each.kind for each in given}, dict[str, None]()
    right = [each for each in evidence.observations if not each.count]
    if not all(_gives(fault, each) for each in right if each.kind in kinds):
        return None
    for each in right:
        if each.kind not in kinds and each.kind not in spared and not _gives(fault, each):
            spared[each.kind] = None
    explained = sum(1 + each.followers for each in given)
    is_certain = _surprise(fault, given) >= (_SETTING_BITS if fault.settings else _CERTAIN_BITS)
    return FoundCause(fault.text, dict(fault.settings), explained, is_certain, list(spared))


def _surprise(fault: Fault, given: Sequence[Observation]) -> float:
    """In bits, how unlikely it is that noise hits just these places of these tensors, with these values."""
    total = 0.0
    for each in given:
        values = sorted(each.distinct_surprise())
        total += sum(values[: -fault.fitted or None])
        total += 0 if fault.fitted else log2_choose(each.expected.size, each.count)
    return float(total)


def _widths(own: Datapath, wrong: Sequence[Observation]) -> list[Candidate]:
    """An accumulator can only be to blame if it is narrower than some sum of a wrong operation."""
    trials = [each.trial for each in wrong if each.trial]
    are_sums = all(
        isinstance(each.computation.operator, ops.Accumulating) and each.sums.dtype.kind == "i"
        for each in trials
    )
    needed = [bits_needed(int(each.sums.min()), int(each.sums.max())) for each in trials if are_sums]
    # The sums that an accumulator has already narrowed say nothing of their own width.
    overflows = own.saturates_each_addition or own.accumulator_bits < WIDEST_SUM or not needed
    return width_candidates(own, WIDEST_SUM if overflows else max(needed) - 1)


def _as_fault(candidate: Candidate) -> Fault:
    return Fault(set_options(candidate.settings), partial(_on_datapath, candidate), candidate.settings)


def _on_datapath(candidate: Candidate, seen: Observation) -> np.ndarray | None:
    if not (trial := seen.trial):
        return None
    datapath = candidate.applied_to(trial.datapath)
    is_in_steps = {"rounding", "multiplier_bits", "table_entries"}.issuperset(candidate.settings)
    is_plain = isinstance(trial.computation.operator, ops.Accumulating)
    computation = trial.steps if is_in_steps and is_plain else trial.computation
    return result_of(computation.on(datapath), datapath, seen.name)
