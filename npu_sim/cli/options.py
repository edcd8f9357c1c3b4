"""The options that commands share. Like every module here, it imports nothing slow until a command runs."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import npu_sim
from npu_sim.cli.output import print_note

if TYPE_CHECKING:
    from npu_sim.formats.datasets import Dataset


class Compiler(StrEnum):
    OWN = "npu-sim"
    VELA = "vela"
    CPU = "cpu"


ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tosa, .json, .tflite, .onnx, .mlmodelc or .mlpackage.")
]
TargetName = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="NAME|FILE",
        help="The NPU. Default: reference, or the one that a compiled model was made for.",
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a target field, as in memory.sram.size_bytes=65536."
    ),
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1,2,3", help="The shape of a flexible input.")
]
ArithmeticName = Annotated[
    str | None,
    typer.Option("--arithmetic", metavar="NAME", help="Round as this runtime does, such as tflm or xnnpack."),
]
TosaVersion = Annotated[
    str | None,
    typer.Option("--tosa-version", metavar="0.40", help="The version of a TOSA binary too old to state it."),
]
FunctionName = Annotated[
    str | None,
    typer.Option("--function", metavar="NAME", help="The entry point of a model that has several."),
]
CompilerChoice = Annotated[
    Compiler | None,
    typer.Option(
        "--compiler",
        help="Default: the target's own, which is Vela for an Ethos-U. cpu puts every layer on the host.",
    ),
]
InputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="[NAME=]FILE",
        help="A .npy, .npz, .bin, .csv, C array or TOSA JSON tensor; or a data set, as a folder or an "
        "array with one more leading axis.",
    ),
]
IsDataset = Annotated[
    bool, typer.Option("--dataset", help="Each input file holds any number of samples, one after another.")
]
QuantizeInput = Annotated[
    bool,
    typer.Option(
        "--quantize-input", help="The files hold real values; quantise them with the model's scales."
    ),
]
LabelsFile = Annotated[
    Path | None, typer.Option("--labels", metavar="FILE", help="Each sample's class, to report accuracy.")
]
IsSequence = Annotated[
    bool | None,
    typer.Option(
        "--sequence/--no-sequence",
        help="Whether a model's state carries from one sample to the next. Default: only without --labels.",
    ),
]
LoopCount = Annotated[
    int | None,
    typer.Option(
        "--loop-count",
        metavar="N",
        min=0,
        help="The turns of each loop whose count depends on the data. "
        "Without it such a model passes no latency budget.",
    ),
]
Seed = Annotated[int, typer.Option("--seed", min=0, help="The seed of random inputs.")]
HtmlFile = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write a report that works offline.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def parse_pairs(option: str, texts: Sequence[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        key, equals, value = text.rpartition("=")
        if not (key.strip() and equals):
            raise npu_sim.InputError(f"{option} needs NAME=VALUE, not '{text}'")
        pairs[key.strip()] = value.strip()
    return pairs


def parse_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, extents in parse_pairs("--shape", texts).items():
        try:
            shapes[name] = tuple(map(int, extents.strip("[]()").replace("x", ",").split(",")))
        except ValueError:
            raise npu_sim.InputError(
                f"--shape {name} needs whole numbers such as 1,2,3, not '{extents}'"
            ) from None
    return shapes


def open_model(
    path: Path,
    shapes: Sequence[str] | None = None,
    arithmetic: str | None = None,
    tosa_version: str | None = None,
    function: str | None = None,
    inputs: Sequence[str] | None = None,
) -> "npu_sim.Model":
    """An extent that the file leaves open comes from --shape, or from the shape of an --input file."""
    from npu_sim.model import load_for_inputs

    return load_for_inputs(
        path, inputs or (), parse_shapes(shapes), arithmetic, tosa_version=tosa_version, function=function
    )


def open_inputs(
    model: "npu_sim.Model", sources: Sequence[str] | None, many: bool, quantize: bool, samples: int, seed: int
) -> "Dataset":
    """The files given or, with none, `samples` seeded random inputs, which is said on standard error."""
    from npu_sim.formats.datasets import open_dataset, seeded_dataset

    if sources:
        return open_dataset(model.graph, sources, many=many, quantize=quantize)
    if model.inputs:
        print_note(f"No --input was given: using seeded random input (seed {seed}).")
    return seeded_dataset(model.graph, samples, seed)


def require_labelled_inputs(labels: Path | None, has_inputs: bool) -> None:
    if labels and not has_inputs:
        raise npu_sim.InputError(
            "--labels needs --input: accuracy on seeded random samples would mean nothing"
        )


def open_target(model: "npu_sim.Model", name: str | None, settings: Sequence[str] | None) -> "npu_sim.Target":
    from npu_sim.emulator import default_target

    return npu_sim.load_target(name or default_target(model), parse_pairs("--set", settings))
