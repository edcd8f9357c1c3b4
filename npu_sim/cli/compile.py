from pathlib import Path
from typing import Annotated

import typer

import npu_sim
from npu_sim.cli import options
from npu_sim.cli.output import print_json, show


@options.grouped
def compile_(
    model_path: options.ModelPath,
    target: Annotated[str, typer.Option("--target", metavar="NAME|FILE", help="An Ethos-U target.")],
    outputs: Annotated[
        list[Path],
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .tflite, or a C array in a .c, .cc, .cpp, .h or .hpp. May be repeated. "
            "Vela's settings go to FILE.ini.",
        ),
    ],
    inputs: options.InputOptions,
    reading: options.ModelOptions,
    changes: options.TargetChanges,
    vela: options.VelaPath = None,
    array_name: Annotated[
        str, typer.Option("--array-name", metavar="NAME", help="The name of the C array.")
    ] = "model_data",
    samples: options.Samples = None,
    tolerance: Annotated[
        int, typer.Option("--tolerance", metavar="LSB", min=0, help="The error of an output that passes.")
    ] = 0,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Compile with Vela, check the result against the model, and keep the file to flash.

    Exits 1, and writes nothing, if it does not fit or differs from the model.
    """
    from npu_sim.check.comparison import DEFAULT_SAMPLES
    from npu_sim.deployment import reserve_files
    from npu_sim.report.deployments import on_terminal

    reserve_files(outputs, array_name)
    model = reading.open(model_path, inputs.files)
    chosen = options.TargetOptions(target, changes.settings).open(model)
    given = inputs.open(model, samples or DEFAULT_SAMPLES, seed)
    made = npu_sim.compile_model(model, chosen, given.first(samples or len(given)), tolerance=tolerance)
    written = made.save(*outputs, array_name=array_name) if made.passed else []
    if as_json:
        print_json(made.to_dict() | {"files": list(map(str, written))})
    else:
        show(*on_terminal(made, written))
    if not made.passed:
        raise typer.Exit(1)
