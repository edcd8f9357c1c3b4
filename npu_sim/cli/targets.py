from typing import Annotated

import typer

import npu_sim
from npu_sim.cli.options import AsJson, TargetChanges, grouped, parse_pairs
from npu_sim.cli.output import print_json, show


@grouped
def targets(
    changes: TargetChanges,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME|FILE]", help="Show every field of this one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the built-in targets, or show one."""
    from npu_sim.report import targets as report
    from npu_sim.target.loader import builtin_names

    overrides = parse_pairs("--set", changes.settings)
    found = [npu_sim.load_target(each, overrides) for each in ([name] if name else builtin_names())]
    if as_json:
        documents = [target.model_dump(mode="json") for target in found]
        print_json(documents[0] if name else {"targets": documents})
    else:
        show(report.fields(found[0]) if name else report.listing(found))
