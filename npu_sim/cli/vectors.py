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
    inputs: options.InputOptions,
    target: options.TargetOptions,
    reading: options.ModelOptions,
    model_path: Annotated[
        Path | None,
        typer.Argument(metavar="[MODEL]", help="A model in any format, unless the layers are random."),
    ] = None,
    random_layers: Annotated[
        int | None,
        typer.Option(
            "--random-layers", metavar="N", min=1, help="In place of a model, N seeded legal layers."
        ),
    ] = None,
    constraints: Annotated[
        list[str] | None,
        typer.Option(
            "--constrain", metavar="KEY=VALUE", help="Narrow random layers, as in kinds=conv,depthwise."
        ),
    ] = None,
    earlier: Annotated[
        list[Path] | None,
        typer.Option(
            "--steer-from", metavar="DIR|FILE", help="Aim at the bins that this coverage left empty."
        ),
    ] = None,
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
    program_path: options.ProgramPath = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Write test vectors for RTL: each operation's inputs, parameters and results.

    `check --against DIR` reads a testbench's dumps back.
    """
    from npu_sim.report.vectors import written

    chosen = [each.value for each in formats or Format]
    if model_path and not random_layers:
        if constraints or earlier:
            raise npu_sim.InputError("--constrain and --steer-from need --random-layers, in place of a model")
        model = reading.open(model_path, inputs.files)
        program = options.open_program(program_path)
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
                formats=chosen,
                layers=layers or (),
                target=target.open(model, program),
                compiler=target.compiler,
                program=program,
                progress=advance,
            )
    elif random_layers and not model_path:
        if inputs != options.InputOptions() or reading != options.ModelOptions() or layers or samples:
            raise npu_sim.InputError(
                "random layers take no option about a model, its inputs, samples or layers"
            )
        if target.compiler not in (None, "npu-sim") or target.vela or program_path:
            raise npu_sim.InputError("random layers are planned by npu-sim's own compiler, and no other")
        if output_dir.resolve() in [each.resolve() for each in earlier or ()]:
            raise npu_sim.OutputError(
                f"writing to {output_dir} would replace the coverage that it steers from"
            )
        with progress_bar("Writing", random_layers) as advance:
            result = npu_sim.write_random_vectors(
                random_layers,
                output_dir,
                npu_sim.load_target(
                    target.name or "reference", options.parse_pairs("--set", target.settings)
                ),
                seed=seed,
                constraints=_parse_constraints(constraints or []),
                earlier=npu_sim.read_coverage(*earlier) if earlier else None,
                per=per,
                stimulus=stimulus,
                formats=chosen,
                progress=advance,
            )
    else:
        raise npu_sim.InputError("give either a MODEL or --random-layers N")
    if as_json:
        print_json(result.to_dict())
    else:
        show(*written(result))


def _parse_constraints(texts: list[str]) -> dict[str, str]:
    """A repeated key could mean both values or the last, so neither is guessed."""
    found: dict[str, str] = {}
    for text in texts:
        for key, value in options.parse_pairs("--constrain", [text]).items():
            if found.setdefault(key, value) != value:
                raise npu_sim.InputError(f"--constrain has '{key}' twice; give it once, a list with commas")
    return found
