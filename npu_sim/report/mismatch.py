"""A mismatch's cause and pattern, in words."""

from npu_sim.check.mismatch.reading import Diagnosis
from npu_sim.report.text import counted

_MOST_NAMED = 4


def causes(diagnosis: Diagnosis, noun: str) -> list[str]:
    """`noun` is what was compared, such as "file". Only a cause that is certain is said to explain it."""
    if not diagnosis.causes:
        return []
    best, *others = diagnosis.causes
    named = best.text if best.settings else f"a design in which {best.text}"
    gives = f"gives the values of {best.explained:,} of {counted(diagnosis.examined, f'wrong {noun}')}"
    if best.explained < diagnosis.examined:
        lines = [f"No known cause gives every wrong {noun}. The nearest is {named}, which {gives}."]
    elif best.is_certain:
        lines = [f"Explained by {named}, which {gives}."]
    else:
        lines = [f"Possibly {named}, which {gives}; too few values are wrong to rule out chance."]
    if best.spared:
        lines.append(f"Some other operations do not have this fault, as in the {best.spared[0]}.")
    if others:
        more = f"; or {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        lines.append(f"These fit as well: {'; or '.join(each.text for each in others[:_MOST_NAMED])}{more}.")
    return lines


def patterns(diagnosis: Diagnosis) -> list[str]:
    return [f"Pattern: {each.text}." for each in diagnosis.patterns]


def findings(diagnosis: Diagnosis | None, noun: str) -> list[str]:
    return [f"  {line}" for line in (*causes(diagnosis, noun), *patterns(diagnosis))] if diagnosis else []
