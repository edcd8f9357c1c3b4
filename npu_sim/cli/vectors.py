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


def vectors(
    model_path: options.ModelPath,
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
    inputs: options.InputFiles = None,
    target: options.TargetName = None,
    settings: options.Settings = None,
    shapes: options.Shapes = None,
    arithmetic: options.ArithmeticName = None,
    compiler: options.CompilerChoice = None,
    many: options.IsDataset = False,
    quantize: options.QuantizeInput = False,
    seed: options.Seed = 0,
    tosa_version: options.TosaVersion = None,
    function: options.FunctionName = None,
    as_json: options.AsJson = False,
) -> None:
    """Write test vectors for RTL: each operation's inputs, parameters and results.

    `check --against DIR` reads a testbench's dumps back.
    """
    from npu_sim.report.vectors import written

    model = options.open_model(model_path, shapes, arithmetic, tosa_version, function, inputs)
    given = options.open_inputs(model, inputs, many, quantize, samples or 1, seed)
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
            target=options.open_target(model, target, settings),
            compiler=compiler,
            progress=advance,
        )
    if as_json:
        print_json(result.to_dict())
    else:
        show(*written(result))
