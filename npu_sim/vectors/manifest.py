"""manifest.json: how a folder of vectors was made, and what each file in it holds."""

import dataclasses
import json
import math
import zlib
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, NonNegativeInt, PositiveInt, ValidationError

from npu_sim import files
from npu_sim.check.computation import TypedArray, unbound
from npu_sim.errors import InputError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Primitive, ops
from npu_sim.ir.fused import Step
from npu_sim.machine.memory import View
from npu_sim.target.schema import Target
from npu_sim.vectors.coverage.record import Coverage
from npu_sim.vectors.hits import Hits
from npu_sim.vectors.random_layers.constraints import LayerConstraints
from npu_sim.vectors.random_layers.spec import LayerSpec
from npu_sim.vectors.recording import Case
from npu_sim.vectors.stimulus import Stimulus

NAME = "manifest.json"
PROGRAM = "program.json"
FORMAT = "npu-sim vectors"
VERSION = 1

Per = Literal["tile", "layer"]

_IN_FILES = ("multiplier", "shift", "entries")


def _inside(path: str) -> str:
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts or set(path) & set("\\:\0"):
        raise ValueError("a path must stay inside the folder")
    return path


InnerPath = Annotated[str, AfterValidator(_inside)]


class DescribedLayers(BaseModel):
    """What a folder has in place of a model. Layer n is sample n."""

    version: Literal[1] = 1
    constraints: LayerConstraints | None = None
    """Those under which the layers were drawn; null if they were given."""
    layers: list[LayerSpec]


class Recipe(BaseModel):
    """With the model and its saved inputs, all that is needed to make the vectors again."""

    model: str
    arithmetic: str | None
    compiler: str | None
    """Null, which only a stored folder has, means our own compiler, unless the model is a compiled one."""
    vela_version: str | None = None
    parameters: Literal["model", "datapath"] = "model"
    """Whose multipliers, shifts and tables the files hold. New folders always hold the datapath's."""
    per: Per
    stimulus: Stimulus
    seed: NonNegativeInt
    samples: PositiveInt
    layers: list[str]
    target: Target
    described: DescribedLayers | None = None
    program: InnerPath | None = None
    """The folder's copy of the program file that took the compiler's place."""


class TensorEntry(BaseModel):
    dtype: str
    bits: int
    shape: list[int]
    is_result: bool
    crc32: int
    """Of the values."""
    files: dict[InnerPath, int]
    """Each file's name, with the CRC-32 of its bytes as they were written."""


class GroupEntry(BaseModel):
    folder: InnerPath
    kind: str
    sample: int
    tensors: dict[str, TensorEntry]
    operation: dict[str, Any] | None = None
    hits: Hits | None = None


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    recipe: Recipe
    coverage: Coverage | None = None
    groups: list[GroupEntry]

    @property
    def paths(self) -> list[str]:
        return [
            f"{group.folder}/{name}"
            for group in self.groups
            for tensor in group.tensors.values()
            for name in tensor.files
        ]


def read_manifest(folder: Path) -> Manifest | None:
    """None if the folder has no manifest, or one of some other program's."""
    path = folder / NAME
    if not path.is_file():
        return None
    try:
        document = json.loads(files.read_text(path))
    except (ValueError, RecursionError) as cause:
        raise InputError(f"{path} is not valid JSON: {cause}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        return None
    if document.get("version") != VERSION:
        raise InputError(
            f"{path} has version {document.get('version')}; this npu-sim reads version {VERSION}"
        )
    try:
        found = Manifest.model_validate(document)
    except ValidationError as cause:
        first = cause.errors()[0]
        raise InputError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if (described := found.recipe.described) and len(described.layers) != found.recipe.samples:
        raise InputError(f"{path} is damaged at recipe.described.layers: there must be one for each sample")
    return found


def checksum(tensor: TypedArray) -> int:
    return zlib.crc32(tensor.values.astype(tensor.dtype.numpy.newbyteorder("<")).tobytes())


def describe_case(case: Case, datapath: Datapath) -> dict[str, Any]:
    computation, first = case.computation, case.tiles[0].command
    encoded = {"weights": first.weights, "records": first.records} if len(case.tiles) == 1 else {}
    return {
        "layer": vars(case.layer),
        "tensor": first.tile_of.tensor if first.tile_of else None,
        "operator": _describe_step(computation.operation.core, datapath),
        "steps": {name: _describe_step(step, datapath) for name, step in computation.named_steps().items()},
        "keeps_sums": computation.operation.keeps_sums,
        "inputs": {name: _describe_view(view) for name, view in case.views.items()},
        "encoded": {name: list(map(_describe_view, each.ranges)) for name, each in encoded.items() if each},
        "tiles": describe_tiles(case),
    }


def describe_tiles(case: Case) -> list[dict[str, Any]]:
    return [
        {"number": tile.number, "start": list(tile.start), "output": _describe_view(tile.command.output)}
        for tile in case.tiles
    ]


def _describe_step(step: Step[Primitive], datapath: Datapath) -> dict[str, Any]:
    operator = unbound(step.operator)
    fields = _as_json(operator, datapath)
    attributes = {name: value for name, value in fields.items() if name not in _IN_FILES}
    return attributes | {"name": operator.name, "dtype": str(step.dtype)}


def _describe_view(view: View) -> dict[str, Any]:
    place = {"region": view.region.name, "address": view.base}
    return place | {
        name: _as_json(getattr(view, name), Datapath())
        for name in ("shape", "strides", "brick_stride", "wraps")
    }


def _as_json(value: Any, datapath: Datapath) -> Any:
    """As JSON. A rescale, which may lie inside another operator, is given as `datapath` computes it."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, ops.Rescale):
            multipliers, shifts = map(np.atleast_1d, datapath.factors_for(*value.factors, value.rounding))
            fields |= {"multiplier": tuple(multipliers), "shift": tuple(shifts)}
            fields["rounding"] = datapath.rounding_for(value.rounding)
        return {name: _as_json(each, datapath) for name, each in fields.items()}
    if isinstance(value, tuple):
        return [_as_json(each, datapath) for each in value]
    value = value.item() if hasattr(value, "item") else value
    is_json = value is None or (isinstance(value, int | float) and math.isfinite(value))
    return value if is_json else str(value)
