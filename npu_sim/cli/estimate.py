from typing import Annotated

import typer

import npu_sim
from npu_sim.cli import options
from npu_sim.cli.output import print_json, print_note, show
from npu_sim.report.text import format_ms


def estimate(
    model_path: options.ModelPath,
    targets: Annotated[
        list[str] | None, typer.Option("--target", metavar="NAME|FILE", help="Several stand side by side.")
    ] = None,
    settings: options.Settings = None,
    shapes: options.Shapes = None,
    arithmetic: options.ArithmeticName = None,
    compiler: options.CompilerChoice = options.Compiler.OWN,
    max_latency_ms: Annotated[
        float | None, typer.Option("--max-latency-ms", metavar="T", min=0, help="Exit 1 if it takes longer.")
    ] = None,
    tosa_version: options.TosaVersion = None,
    function: options.FunctionName = None,
    as_json: options.AsJson = False,
) -> None:
    """Latency and memory, by layer. Exits 1 if the model does not fit or is over budget."""
    from npu_sim.report import estimates as report

    model = options.open_model(model_path, shapes, arithmetic, tosa_version, function)
    chosen = [options.open_target(model, name, settings) for name in targets or [""]]
    found = [npu_sim.Emulator(model, target, compiler).estimate() for target in chosen]
    if as_json:
        print_json(
            found[0].to_dict() if len(found) == 1 else {"estimates": [each.to_dict() for each in found]}
        )
    elif len(found) == 1:
        show(*report.by_layer(found[0]), report.summary(found[0]))
    else:
        show(*report.side_by_side(found))
    late = [each for each in found if max_latency_ms is not None and each.latency_ms > max_latency_ms]
    for each in late:
        print_note(
            f"Over budget: {format_ms(each.latency_ms)} on {each.target}, above {max_latency_ms:g} ms."
        )
    if late:
        raise typer.Exit(1)
