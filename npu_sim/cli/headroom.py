from typing import Annotated

import typer

import npu_sim
from npu_sim.cli import options
from npu_sim.cli.output import print_json, progress_bar, show

_SEEDED_SAMPLES = 10


def headroom(
    model_path: options.ModelPath,
    samples: Annotated[
        int | None,
        typer.Option("--samples", metavar="N", min=1, help="Default: all given, or 10 seeded ones."),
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
    """Accumulator bits and saturation by layer.

    With --set on the datapath, as in datapath.accumulator_bits=24, also what that costs at the output.
    """
    from npu_sim.report.headroom import on_terminal

    model = options.open_model(model_path, shapes, arithmetic, tosa_version, function, inputs)
    given = options.open_inputs(model, inputs, many, quantize, samples or _SEEDED_SAMPLES, seed)
    dataset = given.first(samples or len(given))
    with progress_bar("Measuring", len(dataset)) as advance:
        chosen = options.open_target(model, target, settings)
        result = npu_sim.measure_headroom(model, dataset, target=chosen, compiler=compiler, progress=advance)
    if as_json:
        print_json(result.to_dict())
    else:
        show(*on_terminal(result, is_seeded=not inputs))
