from pathlib import Path
from typing import Annotated

import typer

import npu_sim
from npu_sim import files
from npu_sim.cli import options
from npu_sim.cli.output import print_json, show


@options.grouped
def convert(
    model_path: options.ModelPath,
    reading: options.ModelOptions,
    destination: Annotated[
        Path | None, typer.Argument(metavar="[OUTPUT]", help="A .tosa or .json for TOSA 1.0, or an .onnx.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The same as OUTPUT.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write any model as TOSA 1.0 or ONNX. What cannot be said exactly is refused."""
    path = destination or output
    if path is None or (destination and output):
        raise npu_sim.InputError("name one file to write, as in: npu-sim convert model.tflite model.tosa")
    files.reserve_outputs([path])
    reading.open(model_path).save(path)
    if as_json:
        print_json({"model": str(model_path), "file": str(path)})
    else:
        show(f"Wrote {path}")
