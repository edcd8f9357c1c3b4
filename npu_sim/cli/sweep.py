import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import npu_sim
from npu_sim import files
from npu_sim.cli import options
from npu_sim.cli.output import print_json, progress_bar, show

if TYPE_CHECKING:
    from npu_sim.explore.sweep.results import SweepResult

# A value runs to the next comma that is not inside brackets.
_VALUE = re.compile(r"(?:\[(?:[^\[\]]|\[[^\[\]]*\])*\]|[^,])+")


def sweep(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...")],
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="NAME|FILE",
            help="One or more. Default: reference, or the one that a compiled model was made for.",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=V1,V2", help="A target field, and the values to try."),
    ] = None,
    csv: Annotated[Path | None, typer.Option("--csv", metavar="FILE", help="Write the table.")] = None,
    workers: Annotated[
        int | None, typer.Option("--workers", min=1, help="Local processes. Default: one a core.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Use this Dask cluster instead.")
    ] = None,
    shapes: options.Shapes = None,
    arithmetic: options.ArithmeticName = None,
    compiler: options.CompilerChoice = None,
    vela: options.VelaPath = None,
    loop_count: options.LoopCount = None,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Estimate a grid of models, targets and target fields.

    A point that fails is a row with its reason. Run the same command again to resume after an interruption.
    """
    from npu_sim.report import sweeps

    grid: dict[str, list[str]] = {}
    for setting in settings or ():
        ((field, values),) = options.parse_pairs("--set", [setting]).items()
        grid.setdefault(field, []).extend(value.strip() for value in _VALUE.findall(values))
    files.reserve_outputs([csv, html])

    def save(result: "SweepResult") -> None:
        stack.close()  # The progress bar goes before the table is shown.
        if all(row.status == "failed" for row in result.rows):
            return
        if not as_json:
            show(*sweeps.on_terminal(result))
        if csv:
            result.write_csv(csv)
        if html:
            npu_sim.write_sweep_page(result, html)

    points = len(models) * max(len(targets or ()), 1) * math.prod(map(len, grid.values()))
    with ExitStack() as stack:
        result = npu_sim.run_sweep(
            models,
            targets or None,
            grid,
            shapes=options.parse_shapes(shapes),
            arithmetic=arithmetic,
            compiler=compiler,
            loop_count=loop_count,
            workers=workers,
            scheduler=scheduler,
            progress=stack.enter_context(progress_bar("Sweeping", points)),
            save=save,
        )
    if all(row.status == "failed" for row in result.rows):
        raise npu_sim.InputError(f"every point failed. The first: {result.rows[0].reason}")
    if as_json:
        print_json(result.to_dict())
