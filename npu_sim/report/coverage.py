"""Functional coverage on the terminal."""

import math

from rich.console import RenderableType

from npu_sim.report.tables import table
from npu_sim.report.text import counted
from npu_sim.vectors.coverage.record import Coverage

_EMPTY_SHOWN = 20


def share(coverage: Coverage) -> str:
    """Rounded down, so that a figure below a goal never shows as the goal."""
    return f"{math.floor(10 * coverage.percent) / 10:.1f}%" if coverage.reachable else "-"


def headline(coverage: Coverage, goal: float | None = None) -> str:
    bins = counted(coverage.reachable, "reachable bin")
    line = f"Coverage of {coverage.target}: {coverage.closed:,} of {bins} ({share(coverage)})"
    if goal is None:
        return f"{line}."
    return f"{line}, which {'meets' if coverage.percent >= goal else 'is below'} the goal of {goal:g}%."


def on_terminal(coverage: Coverage, goal: float | None) -> list[RenderableType]:
    rows = [
        (name, each.closed, each.reachable, share(each), len(each.bins) - each.reachable)
        for name, each in coverage.groups.items()
    ]
    lines = [f"Empty: {each.name}" for each in coverage.empty[:_EMPTY_SHOWN]]
    if (more := len(coverage.empty) - _EMPTY_SHOWN) > 0:
        lines.append(f"... and {counted(more, 'more empty bin')}; --html and --json list all.")
    ruled_out: dict[tuple[str, str | None], list[str]] = {}
    for each in coverage.bins:
        if not each.is_reachable:
            ruled_out.setdefault((each.group, each.unreachable), []).append(each.name)
    lines += [
        f"Unreachable in {group}, as {reason}: {counted(len(names), 'bin')}, such as {names[0]}"
        for (group, reason), names in ruled_out.items()
    ]
    headers = ("Group", "Hit", "Reachable", "Share", "Unreachable")
    return [table(headers, rows, ("Group",)), "", *lines, headline(coverage, goal)]
