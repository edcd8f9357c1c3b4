"""The sentences and sections that every comparison's report shares."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import RenderableType

from npu_sim.check.results import ComparisonResult


class Sections(NamedTuple):
    """One kind of comparison's part of a report, in the order in which it is printed."""

    tables: Sequence[RenderableType]
    findings: Sequence[str]
    """Where the difference starts and why, then what was not compared."""
    verdict: str


def verdict(result: ComparisonResult, reference: str, scope: str, is_exact: bool | None = None) -> str:
    """The last line. `is_exact` is None where a match may or may not have used the tolerance."""
    if result.status == "match":
        how = {True: " bit for bit", False: " within the tolerance", None: ""}[is_exact]
        return f"MATCH: {result.model} equals {reference}{how}; compared {scope}."
    relation = "differs from" if result.status == "mismatch" else "against"
    return f"{result.status.upper()}: {result.model} {relation} {reference}; compared {scope}."


def explained_by(
    options: Sequence[str], scope: str, tried: str = "named arithmetic or datapath setting"
) -> str:
    """The diagnosis: the options under which npu-sim gives the reference's values for `scope`."""
    if not options:
        return f"No {tried} gives {scope}."
    return f"Explained by {' or '.join(options)}, which gives {scope}."
