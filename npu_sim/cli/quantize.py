from pathlib import Path
from typing import Annotated, Literal

import typer

import npu_sim
from npu_sim import files
from npu_sim.cli import options
from npu_sim.cli.output import print_json, print_warning, progress_bar, show

_SEEDED_SAMPLES = 16


@options.grouped
def quantize(
    model_path: options.ModelPath,
    reading: options.ModelOptions,
    destination: Annotated[
        Path | None,
        typer.Argument(metavar="[OUTPUT]", help="A .tosa or .json. Default: <model>_<scheme>.tosa, here."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The same as OUTPUT.")
    ] = None,
    inputs: options.InputFiles = None,
    scheme: Annotated[
        Literal["int8", "int16x8"], typer.Option("--scheme", help="The activations' type; weights are int8.")
    ] = "int8",
    calibration: Annotated[
        Literal["minmax", "percentile"] | None,
        typer.Option("--calibration", help="How ranges are chosen. Default: minmax."),
    ] = None,
    percentile: Annotated[
        float | None,
        typer.Option(
            "--percentile", metavar="P", help="Leave out (100 - P)% of values at each end. Default: 99.99."
        ),
    ] = None,
    test_inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--test-input", metavar="[NAME=]FILE", help="Measure the error on these, and not on --input."
        ),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            "--samples", metavar="N", min=1, help="Use the first N samples; without --input, N seeded ones."
        ),
    ] = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Quantise a float model to TOSA 1.0, and report the error by layer.

    --input gives the calibration samples: real values, like those that the model will see.
    """
    from npu_sim.formats.datasets import open_dataset, seeded_dataset
    from npu_sim.formats.tosa.side_file import path_for
    from npu_sim.quantizer.error_report import quantization_report
    from npu_sim.quantizer.quantize import as_float32
    from npu_sim.report.quantization import errors

    path = _destination(model_path, destination, output, scheme)
    files.reserve_outputs([path, path_for(path)])
    model = reading.open(model_path, inputs)
    graph = as_float32(model).graph
    if inputs:
        samples = open_dataset(graph, inputs, many=True)
        samples = samples.first(count or len(samples))
        tests, source = samples, "the calibration samples"
    else:
        samples, tests = (seeded_dataset(graph, count or _SEEDED_SAMPLES, each) for each in (seed, seed + 1))
        source = "other seeded samples"
    if test_inputs:
        tests, source = open_dataset(graph, test_inputs, many=True), "the test samples"
    with progress_bar("Quantising", len(samples) + len(tests)) as advance:
        small = npu_sim.quantize(
            model, samples, scheme, calibration=calibration, percentile=percentile, progress=advance
        )
        report = quantization_report(model, small, tests, progress=advance)
    small.save(path)
    if not inputs:
        print_warning(
            f"no --input: calibrated on seeded random samples (seed {seed}); the scales suit only those"
        )
    if as_json:
        facts: dict[str, object] = {
            "model": model.name,
            "file": str(path),
            "interface_file": str(path_for(path)),
            "scheme": scheme,
        }
        facts |= {
            "calibration_samples": len(samples),
            "seed": None if inputs else seed,
            "measured_on": source,
        }
        print_json(report.to_dict() | facts)
        return
    show(
        f"{scheme} from {len(samples):,} samples. Errors against float32, on {source} ({len(tests):,}):",
        "",
    )
    show(*errors(report), f"Wrote {path}, and its scales in {path_for(path).name}")


def _destination(model_path: Path, destination: Path | None, output: Path | None, scheme: str) -> Path:
    if destination and output:
        raise npu_sim.InputError("name one file to write: OUTPUT or --output")
    path = destination or output or Path(f"{model_path.resolve().stem}_{scheme}.tosa")
    if path.suffix.lower() not in (".tosa", ".json"):
        raise npu_sim.InputError(f"cannot save to {path}: its name must end in .tosa or .json")
    return path
