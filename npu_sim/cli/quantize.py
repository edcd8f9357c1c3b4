import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import npu_sim
from npu_sim import files
from npu_sim.cli import options
from npu_sim.cli.output import print_json, print_note, print_warning, progress_bar, show

if TYPE_CHECKING:
    from npu_sim.quantizer.error_report import LayerError, TensorError

_SEEDED_SAMPLES = 16


@options.grouped
def quantize(
    model_path: options.ModelPath,
    reading: options.ModelOptions,
    destination: Annotated[
        Path | None,
        typer.Argument(metavar="[OUTPUT]", help="A .tosa or .json. Default: <model>_int8.tosa, here."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The same as OUTPUT.")
    ] = None,
    inputs: options.InputFiles = None,
    scheme: Annotated[
        Literal["auto", "int8", "int16x8"],
        typer.Option("--scheme", help="The activations' type. auto is int8, with int16 where it is needed."),
    ] = "auto",
    weights: Annotated[
        Literal["int8", "int4"], typer.Option("--weights", help="The weights' type.")
    ] = "int8",
    min_sqnr_db: Annotated[
        float | None,
        typer.Option(
            "--min-sqnr-db", metavar="DB", help="What auto works to. An output below it exits 1. Default: 20."
        ),
    ] = None,
    target: Annotated[
        str | None, typer.Option("--target", metavar="NAME|FILE", help="Emit only what this NPU runs.")
    ] = None,
    settings: options.Settings = None,
    compiler: options.CompilerChoice = None,
    vela: options.VelaPath = None,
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
    from npu_sim.quantizer.auto import DEFAULT_FLOOR_DB, int16_share
    from npu_sim.quantizer.error_report import quantization_report
    from npu_sim.quantizer.floor import losing_layers, outputs_below
    from npu_sim.quantizer.quantize import as_float32
    from npu_sim.report.quantization import errors

    path = _destination(model_path, destination, output, scheme)
    files.reserve_outputs([path, path_for(path)])
    floor = DEFAULT_FLOOR_DB if min_sqnr_db is None else min_sqnr_db
    changes = options.parse_pairs("--set", settings)
    npu = npu_sim.load_target(target or "reference", changes) if target or changes else None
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
    with progress_bar("Quantising", len(samples) + len(tests)) as advance, warnings.catch_warnings():
        warnings.simplefilter("ignore", npu_sim.AccuracyWarning)  # The report below says more.
        small = npu_sim.quantize(
            model,
            samples,
            scheme,
            calibration=calibration,
            percentile=percentile,
            weight_bits=int(weights.removeprefix("int")),
            min_sqnr_db=floor,
            target=npu,
            compiler=compiler,
            progress=advance,
        )
        report = quantization_report(model, small, tests, progress=advance)
    small.save(path)
    share, below = int16_share(small.graph), outputs_below(report, floor)
    losing = losing_layers(report, floor) if below else []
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
            "weights": weights,
            "target": npu.name if npu else None,
            "int16_mac_share": share,
            "min_sqnr_db": floor,
            "passed": not below,
            "losing_layers": [layer.name for layer in losing],
            "calibration_samples": len(samples),
            "seed": None if inputs else seed,
            "measured_on": source,
        }
        print_json(report.to_dict() | facts)
    else:
        show(f"{scheme} from {len(samples):,} samples: {weights} weights, {share:.0%} of the MACs at int16.")
        show(f"Errors against float32, on {source} ({len(tests):,}):", "")
        show(*errors(report), f"Wrote {path}, and its scales in {path_for(path).name}")
    if below:
        print_note(_shortfall(below, losing, floor, scheme, weights))
        raise typer.Exit(1)


def _shortfall(
    outputs: "list[TensorError]", layers: "list[LayerError]", floor: float, scheme: str, weights: str
) -> str:
    lines = [
        f"Output '{each.name}' has {each.sqnr_db:.1f} dB, below the floor of {floor:g} dB."
        for each in outputs
    ]
    lines += ["The SQNR falls most at:"] if layers else []
    lines += [
        f"  layer {each.index} '{each.name}' ({each.kind}), to {each.sqnr_db:.1f} dB" for each in layers
    ]
    remedies = [*["--scheme auto"] * (scheme != "auto"), *["--weights int8"] * (weights != "int8")]
    remedy = " or ".join(remedies) or "calibration samples that are more like the real ones"
    return "\n".join([*lines, f"Try {remedy}. --min-sqnr-db sets the floor."])


def _destination(model_path: Path, destination: Path | None, output: Path | None, scheme: str) -> Path:
    if destination and output:
        raise npu_sim.InputError("name one file to write: OUTPUT or --output")
    suffix = "int8" if scheme == "auto" else scheme
    path = destination or output or Path(f"{model_path.resolve().stem}_{suffix}.tosa")
    if path.suffix.lower() not in (".tosa", ".json"):
        raise npu_sim.InputError(f"cannot save to {path}: its name must end in .tosa or .json")
    return path
