from typing import Annotated

import typer

import npu_sim
from npu_sim.cli import options
from npu_sim.cli.output import print_json, show


def inspect(
    model_path: options.ModelPath,
    graph: Annotated[bool, typer.Option("--graph", help="Also print every operator of the graph.")] = False,
    program: Annotated[bool, typer.Option("--program", help="Also print the target's commands.")] = False,
    target: options.TargetName = None,
    settings: options.Settings = None,
    shapes: options.Shapes = None,
    arithmetic: options.ArithmeticName = None,
    compiler: options.CompilerChoice = None,
    tosa_version: options.TosaVersion = None,
    function: options.FunctionName = None,
    as_json: options.AsJson = False,
) -> None:
    """Show inputs, outputs and layers, or disassemble a Vela-compiled file."""
    from npu_sim.compiler.driver import compiled_for
    from npu_sim.ethosu.disassembly import disassemble
    from npu_sim.machine.listing import format_program
    from npu_sim.report import models

    # A model with a placeholder shape can be inspected, though nothing can be planned for it.
    chosen = options.parse_shapes(shapes)
    model = npu_sim.load(model_path, chosen, arithmetic, tosa_version=tosa_version, function=function)
    listings = {"graph": str(model)} if graph else {}
    shown = model.graph
    if program or target or settings or compiler:
        emulator = npu_sim.Emulator(model, options.open_target(model, target, settings), compiler)
        listings |= {"program": format_program(emulator.program)} if program else {}
        shown = emulator.graph
    stream = disassemble(shown) if compiled_for(shown) else None
    if as_json:
        print_json(models.describe(model) | listings | ({"disassembly": stream.to_dict()} if stream else {}))
    else:
        show(*models.on_terminal(model), *(f"\n{text}" for text in [*listings.values(), stream] if text))
