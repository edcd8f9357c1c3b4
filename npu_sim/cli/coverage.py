from pathlib import Path
from typing import Annotated

import typer

import npu_sim
from npu_sim import files
from npu_sim.cli import options
from npu_sim.cli.output import print_json, show


def coverage(
    sources: Annotated[
        list[Path], typer.Argument(metavar="DIR|FILE...", help="Folders of vectors, and coverage files.")
    ],
    goal: Annotated[
        float | None,
        typer.Option("--goal", metavar="PERCENT", help="The share of the reachable bins that must be hit."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", metavar="FILE", help="Save the merged coverage as JSON.")
    ] = None,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Merge and report the functional coverage of vectors.

    Exits 1 below the goal.
    """
    from npu_sim.report.coverage import on_terminal

    if goal is not None and not 0 <= goal <= 100:
        raise npu_sim.InputError(f"--goal must be from 0 to 100, not {goal:g}")
    files.reserve_outputs([output, html])
    merged = npu_sim.read_coverage(*sources)
    passed = merged.percent >= (goal or 0)
    if output:
        merged.save(output)
    if html:
        npu_sim.write_coverage_page(merged, html, goal)
    if as_json:
        print_json(merged.summary | {"goal": goal, "passed": passed} | merged.model_dump(mode="json"))
    else:
        show(*on_terminal(merged, goal))
    if not passed:
        raise typer.Exit(1)
