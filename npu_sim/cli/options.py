"""The options that commands share. Like every module here, it imports nothing slow until a command runs."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import npu_sim
from npu_sim.cli.output import print_note, print_warning

if TYPE_CHECKING:
    from npu_sim.formats.datasets import Dataset
    from npu_sim.formats.program.reader import ProgramFile


ModelPath = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="A TOSA, TFLite, ExecuTorch, ONNX or Core ML model, Vela's .npz, or a C array."
    ),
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
WeightsIn = Annotated[
    str | None,
    typer.Option(metavar="MEMORY", help="Where the weights lie, such as flash, mram, ospi or sram."),
]
ArenaIn = Annotated[
    str | None, typer.Option(metavar="MEMORY", help="Where the arena lies, such as sram or hyperram.")
]
VelaConfig = Annotated[
    str | None, typer.Option(metavar="FILE", help="Compile with your SDK's own .ini file for Vela.")
]
SystemConfig = Annotated[
    str | None, typer.Option(metavar="NAME", help="The system in that file, if it has several.")
]
MemoryMode = Annotated[
    str | None, typer.Option(metavar="NAME", help="The memory mode in that file, if it has several.")
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1,2,3", help="The shape of a flexible input.")
]
Fixed = Annotated[
    list[str] | None,
    typer.Option(
        "--fix",
        metavar="NAME=VALUE",
        help="Make an input constant: a number, a list such as 1,2,3, or a .npy.",
    ),
]
ArithmeticName = Annotated[
    str | None,
    typer.Option("--arithmetic", metavar="NAME", help="Round as this runtime does, such as tflm or xnnpack."),
]
CompilerChoice = Annotated[
    Literal["vela", "npu-sim", "cpu"] | None,
    typer.Option(
        "--compiler",
        help="Default: the target's own, which is Vela for an Ethos-U. cpu puts every layer on the host.",
    ),
]


def _select_vela(context: typer.Context, path: str | None) -> str | None:
    """The choice holds until the command ends, for everything in it that compiles."""
    if path is not None:
        context.with_resource(npu_sim.using_vela(path))
    return path


VelaPath = Annotated[
    str | None,
    typer.Option(
        "--vela",
        metavar="PATH",
        callback=_select_vela,
        help="Compile with this Vela, such as your SDK's: its program or its virtual environment.",
    ),
]
ProgramPath = Annotated[
    Path | None,
    typer.Option(
        "--program",
        metavar="FILE",
        help="Run this schedule, which `inspect --save-program` writes, in place of a compiler's.",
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
Samples = Annotated[
    int | None, typer.Option("--samples", metavar="N", min=1, help="Default: all given, or 10 seeded ones.")
]
Seed = Annotated[int, typer.Option("--seed", min=0, help="The seed of random inputs.")]
HtmlFile = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write a report that works offline.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


@dataclass
class ModelOptions:
    """How a model file is read."""

    shapes: Shapes = None
    arithmetic: ArithmeticName = None
    tosa_version: Annotated[
        str | None, typer.Option(metavar="0.40", help="The version of a TOSA binary too old to state it.")
    ] = None
    function: Annotated[
        str | None, typer.Option(metavar="NAME", help="The entry point of a model that has several.")
    ] = None
    fixed: Fixed = None

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments of `npu_sim.load`."""
        return vars(self) | {"shapes": parse_shapes(self.shapes), "fixed": parse_fixed(self.fixed)}

    def open(self, path: Path, inputs: Sequence[str] | None = None) -> "npu_sim.Model":
        """An extent that the file leaves open comes from --shape, or from the shape of an --input file."""
        from npu_sim.model import load_for_inputs

        model = load_for_inputs(path, inputs or (), **self.keywords)
        warn_of_collapses(model)
        return model


def warn_of_collapses(model: "npu_sim.Model") -> None:
    """The bits of such a model are right, so nothing else would tell its user that a result is lost."""
    for collapse in npu_sim.find_collapses(model.graph):
        print_warning(str(collapse))


@dataclass
class TargetChanges:
    """Changes to a target. Each option but --set stands for one --set, and is added to `settings`."""

    settings: Settings = None
    weights_in: WeightsIn = None
    arena_in: ArenaIn = None
    vela_config: VelaConfig = None
    system_config: SystemConfig = None
    memory_mode: MemoryMode = None

    def __post_init__(self) -> None:
        chosen = {
            "weights_in": self.weights_in,
            "arena_in": self.arena_in,
            "vela.config": self.vela_config,
            "vela.system_config": self.system_config,
            "vela.memory_mode": self.memory_mode,
        }
        added = [f"{key}={value}" for key, value in chosen.items() if value is not None]
        self.settings = [*(self.settings or ()), *added]


@dataclass
class _Named:
    name: TargetName = None


@dataclass
class TargetOptions(TargetChanges, _Named):
    compiler: CompilerChoice = None
    vela: VelaPath = None

    def open(self, model: "npu_sim.Model", program: "ProgramFile | None" = None) -> "npu_sim.Target":
        from npu_sim.emulator import default_target

        chosen = self.name or (program and program.target) or default_target(model)
        return npu_sim.load_target(chosen, parse_pairs("--set", self.settings))


def open_program(path: Path | None) -> "ProgramFile | None":
    from npu_sim import emulator

    return emulator.open_program(path) if path else None


@dataclass
class InputOptions:
    files: InputFiles = None
    dataset: Annotated[
        bool,
        typer.Option("--dataset", help="Each input file holds any number of samples, one after another."),
    ] = False
    quantize: Annotated[
        bool,
        typer.Option(
            "--quantize-input", help="The files hold real values; quantise them with the model's scales."
        ),
    ] = False

    def open(self, model: "npu_sim.Model", samples: int = 1, seed: int = 0) -> "Dataset":
        """The files given or, with none, `samples` seeded random inputs, which is said on standard error."""
        from npu_sim.formats.datasets import open_dataset, seeded_dataset

        if self.files:
            return open_dataset(model.graph, self.files, many=self.dataset, quantize=self.quantize)
        if model.inputs:
            print_note(f"No --input was given: using seeded random input (seed {seed}).")
        return seeded_dataset(model.graph, samples, seed)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass among a command's parameters as options of the command."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def flattened(**values: Any) -> None:
        made = {name: group(*map(values.pop, fields[name])) for name, group in groups.items()}
        command(**values, **made)

    flat = (each for name in own for each in (fields[name].values() if name in groups else [own[name]]))
    parameters = sorted(flat, key=lambda each: each.default is not each.empty)
    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {each.name: each.annotation for each in parameters}
    return flattened


def parse_pairs(option: str, texts: Sequence[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        # A field's name has no equals sign, though its value may. With an input's name it is the reverse.
        key, equals, value = text.partition("=") if option == "--set" else text.rpartition("=")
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


def parse_fixed(texts: Sequence[str] | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in parse_pairs("--fix", texts).items():
        if text.lower().endswith(".npy"):
            from npu_sim.formats.fixed_inputs import read_value

            values[name] = read_value(Path(text))
            continue
        try:
            items = json.loads(f"[{text.lower()}]")
            values[name] = items[0] if len(items) < 2 else items
        except (ValueError, IndexError, RecursionError):
            raise npu_sim.InputError(
                f"--fix {name} needs a number, true, false, a list such as 1,2,3 or a .npy file, not '{text}'"
            ) from None
    return values


def require_labelled_inputs(labels: Path | None, has_inputs: bool) -> None:
    if labels and not has_inputs:
        raise npu_sim.InputError(
            "--labels needs --input: accuracy on seeded random samples would mean nothing"
        )
