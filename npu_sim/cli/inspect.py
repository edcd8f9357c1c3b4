from pathlib import Path
from typing import Annotated

import typer

import npu_sim
from npu_sim.cli import options
from npu_sim.cli.output import print_json, print_note, show


@options.grouped
def inspect(
    model_path: options.ModelPath,
    target: options.TargetOptions,
    reading: options.ModelOptions,
    graph: Annotated[bool, typer.Option("--graph", help="Also print every operator of the graph.")] = False,
    program: Annotated[bool, typer.Option("--program", help="Also print the target's commands.")] = False,
    saved: Annotated[
        Path | None, typer.Option("--save-program", metavar="FILE", help="Write the commands as JSON.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show inputs, outputs and layers, or disassemble a Vela-compiled file."""
    from npu_sim.compiler.compilation import compiled_for
    from npu_sim.ethosu.disassembly import disassemble
    from npu_sim.formats.open_shapes import OpenShapeError
    from npu_sim.formats.outline import outline_of
    from npu_sim.machine.listing import format_program
    from npu_sim.report import models

    # A model with a placeholder shape can be inspected, though nothing can be planned for it.
    try:
        model = npu_sim.load(model_path, **reading.keywords)
    except (npu_sim.UnsupportedError, OpenShapeError) as refusal:
        if graph or program or saved:
            raise
        facts = models.describe_outline(
            model_path.name, outline_of(model_path, reading.function), str(refusal)
        )
        if as_json:
            print_json(facts)
        else:
            show(*models.outline_on_terminal(facts))
        return
    options.warn_of_collapses(model)
    listings = {"graph": str(model)} if graph else {}
    shown = model.graph
    if program or saved or any(vars(target).values()):
        emulator = npu_sim.Emulator(model, target.open(model), target.compiler)
        listings |= {"program": format_program(emulator.program)} if program else {}
        shown = emulator.graph
        if saved:
            emulator.save_program(saved)
            print_note(f"Wrote {saved}")
    stream = disassemble(shown) if compiled_for(shown) else None
    if as_json:
        print_json(models.describe(model) | listings | ({"disassembly": stream.to_dict()} if stream else {}))
    else:
        show(*models.on_terminal(model), *(f"\n{text}" for text in [*listings.values(), stream] if text))
