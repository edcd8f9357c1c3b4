from pathlib import Path
from typing import Annotated

import typer

import npu_sim
from npu_sim import files
from npu_sim.cli import options
from npu_sim.cli.output import print_json, progress_bar, show


@options.grouped
def check(
    inputs: options.InputOptions,
    target: options.TargetOptions,
    reading: options.ModelOptions,
    model_path: Annotated[
        Path | None,
        typer.Argument(metavar="[MODEL]", help="A model in any format. Random layers' vectors need none."),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            "--against",
            metavar="ORACLE|DIR",
            help="tosa-ref, tflm, litert (its default, XNNPACK), litert-reference, litert-optimised, "
            "tflite-runtime, onnxruntime, or a folder of dumps. Default: the format's own.",
        ),
    ] = None,
    samples: options.Samples = None,
    lsb: Annotated[
        int, typer.Option("--tolerance", metavar="LSB", min=0, help="The integer error that passes.")
    ] = 0,
    float_share: Annotated[
        float | None,
        typer.Option(
            "--float-tolerance",
            metavar="SHARE",
            min=0,
            help="The float error that passes, as a share of the tensor's largest value. "
            "Default: 1e-4, or 1e-2 with fp16.",
        ),
    ] = None,
    layers_only: Annotated[
        bool,
        typer.Option("--layers-only", help="Judge each layer's own error, and not what the outputs inherit."),
    ] = False,
    source: Annotated[
        Path | None,
        typer.Option("--source", metavar="MODEL", help="What a Vela-compiled model was made from."),
    ] = None,
    python: Annotated[
        Path | None, typer.Option("--python", metavar="FILE", help="The interpreter that has tflite-runtime.")
    ] = None,
    shrink: Annotated[
        Path | None,
        typer.Option("--shrink", metavar="DIR", help="Write the first failing case there, as a small layer."),
    ] = None,
    simulator: Annotated[
        str | None,
        typer.Option(
            "--simulator",
            metavar="COMMAND",
            help="For --shrink: runs the folder of vectors that is put for {}, or else added as the last "
            "argument, and dumps into it.",
        ),
    ] = None,
    labels: options.LabelsFile = None,
    sequence: options.IsSequence = None,
    seed: options.Seed = 0,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare with a runtime or with dumps, layer by layer.

    Exits 1 on a mismatch, and 2 if the oracle is unavailable.
    """
    from npu_sim.check.comparison import DEFAULT_SAMPLES
    from npu_sim.check.oracles.bundled import BundledOutputs
    from npu_sim.check.oracles.registry import NAMES
    from npu_sim.formats.labels import read_labels
    from npu_sim.report.comparison import on_terminal
    from npu_sim.vectors.manifest import read_manifest
    from npu_sim.vectors.results import VectorCheck

    if sequence is False and not labels:
        raise npu_sim.InputError("without --labels, check takes the samples as one sequence")
    if simulator is not None and not shrink:
        raise npu_sim.InputError("--simulator needs --shrink DIR")
    if shrink and not (against and against not in NAMES and read_manifest(Path(against))):
        raise npu_sim.InputError("--shrink needs --against a folder of vectors")
    options.require_labelled_inputs(labels, bool(inputs.files))
    files.reserve_outputs([html])
    model = reading.open(model_path, inputs.files) if model_path else None
    tolerance = npu_sim.Tolerance(lsb, float_share, layers_only)
    chosen = None
    if model and (target.name or target.settings):
        chosen = target.open(model)
    elif target.name:
        chosen = npu_sim.load_target(target.name, options.parse_pairs("--set", target.settings))
    # An oracle's name wins over a folder of that name, which can be given as ./tflm.
    if against and against not in NAMES and Path(against).is_dir():
        if labels:
            raise npu_sim.InputError("--labels needs an oracle, and does not apply to a folder of dumps")
        if target.settings and not target.name and (manifest := read_manifest(Path(against))):
            chosen = npu_sim.load_target(
                manifest.recipe.target, options.parse_pairs("--set", target.settings)
            )
        if inputs.files and not model:
            raise npu_sim.InputError("--input needs a MODEL")
        saved = inputs.open(model, 1, seed) if model and inputs.files else None
        result = npu_sim.check_dumps(
            model,
            against,
            saved,
            samples=samples,
            tolerance=tolerance,
            target=chosen,
            compiler=target.compiler,
        )
    elif model is None:
        raise npu_sim.InputError("give a MODEL, or --against a folder of random layers' vectors")
    else:
        original = (
            options.ModelOptions(reading.shapes, reading.arithmetic).open(source, inputs.files)
            if source
            else None
        )
        bundled = None if against or source or inputs.files else BundledOutputs.of(model)
        given = (
            bundled.inputs if bundled else inputs.open(original or model, samples or DEFAULT_SAMPLES, seed)
        )
        dataset = given.first(samples or len(given))
        with progress_bar("Checking", len(dataset)) as advance:
            result = npu_sim.check_model(
                model,
                bundled or against,
                dataset,
                tolerance=tolerance,
                target=chosen,
                compiler=target.compiler,
                source=original,
                labels=read_labels(labels, given)[: len(dataset)] if labels else None,
                sequence=bool(sequence),
                python=python,
                progress=advance,
            )
    refusal = None
    if shrink and isinstance(result, VectorCheck) and not result.passed:
        try:
            result.shrunk = npu_sim.shrink_case(result, shrink, simulator)
        except npu_sim.Error as error:  # The comparison is still reported.
            refusal = error
    if html:
        npu_sim.write_check_page(result, html)
    if as_json:
        print_json(result.to_dict())
    else:
        show(*on_terminal(result))
    if refusal:
        raise refusal
    if not result.passed:
        raise typer.Exit(1)
