from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

import npu_sim
from npu_sim.cli import options
from npu_sim.cli.output import print_json, progress_bar, show

Per = Literal["tile", "layer"]
Stimulus = Literal["random", "ties", "saturation", "accumulator"]


class Format(StrEnum):
    HEX = "hex"
    NPY = "npy"
    C = "c"


@options.grouped
def vectors(
    model_path: options.ModelPath,
    inputs: options.InputOptions,
    target: options.TargetOptions,
    reading: options.ModelOptions,
    output_dir: Annotated[
        Path, typer.Option("--output-dir", metavar="DIR", help="Earlier vectors in it are replaced.")
    ] = Path("vectors"),
    per: Annotated[Per, typer.Option("--per", help="One case for each tile, or for each layer.")] = "tile",
    stimulus: Annotated[
        Stimulus, typer.Option("--stimulus", help="The corner that each case's inputs aim at.")
    ] = "random",
    formats: Annotated[
        list[Format] | None, typer.Option("--format", help="May be repeated. Default: all three.")
    ] = None,
    layers: Annotated[
        list[str] | None,
        typer.Option("--layer", metavar="NAME|NUMBER", help="May be repeated. Default: all."),
    ] = None,
    samples: Annotated[
        int | None, typer.Option("--samples", metavar="N", min=1, help="Default: all given, or one seeded.")
    ] = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Write test vectors for RTL: each operation's inputs, parameters and results.

    `check --against DIR` reads a testbench's dumps back.
    """
    from npu_sim.report.vectors import written

    model = reading.open(model_path, inputs.files)
    given = inputs.open(model, samples or 1, seed)
    dataset = given.first(samples or len(given))
    with progress_bar("Writing", len(dataset)) as advance:
        result = npu_sim.write_vectors(
            model,
            output_dir,
            dataset,
            seed=seed,
            per=per,
            stimulus=stimulus,
            formats=[each.value for each in formats or Format],
            layers=layers or (),
            target=target.open(model),
            compiler=target.compiler,
            progress=advance,
        )
    if as_json:
        print_json(result.to_dict())
    else:
        show(*written(result))
