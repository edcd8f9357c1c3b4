import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import npu_sim
from npu_sim import files
from npu_sim.cli import options
from npu_sim.cli.output import print_json, print_note, progress_bar, show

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
    vela_config: options.VelaConfig = None,
    system_config: options.SystemConfig = None,
    memory_mode: options.MemoryMode = None,
    weights_in: options.WeightsIn = None,
    arena_in: options.ArenaIn = None,
    links: Annotated[
        list[str] | None,
        typer.Option("--link", metavar="KEY,KEY", help="These --set fields take their values in step."),
    ] = None,
    max_latency_ms: Annotated[
        float | None, typer.Option("--max-latency-ms", metavar="T", help="A budget for each model.")
    ] = None,
    max_energy_uj: Annotated[
        float | None, typer.Option("--max-energy-uj", metavar="E", help="A budget for each model.")
    ] = None,
    max_area_mm2: Annotated[
        float | None, typer.Option("--max-area-mm2", metavar="A", help="A budget for the design.")
    ] = None,
    max_accuracy_loss: Annotated[
        float | None,
        typer.Option(
            "--max-accuracy-loss",
            metavar="FRACTION",
            help="What a datapath may lose against the model's own arithmetic. Default: 0.",
        ),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--input", metavar="FILE", help="A data set to measure accuracy on: one, or one for each model."
        ),
    ] = None,
    labels: Annotated[
        list[Path] | None,
        typer.Option("--labels", metavar="FILE", help="Each sample's class: one, or one for each model."),
    ] = None,
    quantize_input: Annotated[
        bool, typer.Option("--quantize-input", help="The data sets hold real values.")
    ] = False,
    search: Annotated[
        int | None,
        typer.Option("--search", metavar="N", min=1, help="Estimate at most N designs, chosen by Optuna."),
    ] = None,
    seed: Annotated[int, typer.Option("--seed", min=0, help="The seed of the search.")] = 0,
    target_file: Annotated[
        Path | None,
        typer.Option("--write-target", metavar="FILE", help="Write the cheapest design as a target file."),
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
    fixed: options.Fixed = None,
    compiler: options.CompilerChoice = None,
    vela: options.VelaPath = None,
    loop_count: options.LoopCount = None,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a grid of designs on models, and name the cheapest within budgets. Exits 1 if there is none.

    A point that fails is a row with its reason. Run the same command again to resume after an interruption.
    """
    from npu_sim.report import sweeps

    grid: dict[str, list[str]] = {}
    for setting in options.TargetChanges(settings, weights_in, arena_in).settings or ():
        ((field, values),) = options.parse_pairs("--set", [setting]).items()
        grid.setdefault(field, []).extend(value.strip() for value in _VALUE.findall(values))
    own = options.TargetChanges(None, None, None, vela_config, system_config, memory_mode).settings
    if "vela.config" in grid or (own and not targets):
        raise npu_sim.InputError("a sweep takes one file of Vela's settings, with --vela-config and --target")
    # The file is read here and once, so that every worker and a resumed sweep see the same settings.
    changes = options.parse_pairs("--set", own)
    bases = [npu_sim.load_target(each, changes) if own else each for each in targets or ()]
    if target_file and {max_latency_ms, max_energy_uj, max_area_mm2, max_accuracy_loss} == {None}:
        raise npu_sim.InputError("--write-target needs a budget to choose by, such as --max-latency-ms")
    linked = [[field.strip() for field in link.split(",")] for link in links or ()]
    files.reserve_outputs([csv, html, target_file])

    def save(result: "SweepResult") -> None:
        stack.close()  # The progress bar goes before the table is shown.
        if all(row.status == "failed" for row in result.rows):
            return
        # The files come first, so that a closed pipe loses none. The table is shown even if one fails.
        try:
            if csv:
                result.write_csv(csv)
            if html:
                npu_sim.write_sweep_page(result, html)
            if target_file and result.best:
                result.best.write_target(target_file)
                print_note(f"Wrote {target_file}")
        finally:
            if not as_json:
                show(*sweeps.on_terminal(result))

    followers = {field for link in linked for field in link[1:]}
    designs = len(targets or [""]) * math.prod(len(grid[field]) for field in grid.keys() - followers)
    points = len(models) * min(designs, search or designs)
    with ExitStack() as stack:
        result = npu_sim.run_sweep(
            models,
            bases or None,
            grid,
            linked=linked,
            max_latency_ms=max_latency_ms,
            max_energy_uj=max_energy_uj,
            max_area_mm2=max_area_mm2,
            max_accuracy_loss=max_accuracy_loss,
            inputs=inputs or (),
            labels=labels or (),
            quantize_input=quantize_input,
            search=search,
            seed=seed,
            shapes=options.parse_shapes(shapes),
            arithmetic=arithmetic,
            fixed=options.parse_fixed(fixed),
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
    if result.budgets.limits and not result.best:
        if target_file:
            print_note(f"{target_file} was not written, since no design meets the budgets.")
        raise typer.Exit(1)
