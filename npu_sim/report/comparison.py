"""Prints any comparison, whether with a runtime, a testbench's dumps or a board."""

from collections.abc import Callable
from typing import Any

from rich.console import RenderableType

from npu_sim.check.board.results import BoardReport
from npu_sim.check.results import CheckResult, ComparisonResult
from npu_sim.report import boards, checks, vectors
from npu_sim.report.differences import Sections
from npu_sim.vectors.results import VectorCheck

_SECTIONS: dict[type, Callable[[Any], Sections]] = {
    CheckResult: checks.sections,
    VectorCheck: vectors.sections,
    BoardReport: boards.sections,
}


def sections(result: ComparisonResult) -> Sections:
    return _SECTIONS[type(result)](result)


def on_terminal(result: ComparisonResult) -> list[RenderableType]:
    tables, findings, verdict = sections(result)
    return [*(part for table in tables for part in (table, "")), *findings, verdict]
