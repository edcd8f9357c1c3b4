"""Writes a folder of test vectors."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from numpy.typing import ArrayLike
from pydantic import Field, SerializerFunctionWrapHandler, computed_field, model_serializer

from npu_sim.emulator import Emulator, TargetLike
from npu_sim.errors import InputError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.formats.datasets import Dataset, Progress, dataset_for
from npu_sim.ir import Layer
from npu_sim.machine.program import HostCall
from npu_sim.model import Model, PathLike
from npu_sim.serialization import Serializable
from npu_sim.vectors import manifest
from npu_sim.vectors.coverage.bins import Collector
from npu_sim.vectors.coverage.record import Coverage
from npu_sim.vectors.encodings import FORMATS
from npu_sim.vectors.folder import staging
from npu_sim.vectors.groups import Group, make_groups
from npu_sim.vectors.hits import Hits, count_hits
from npu_sim.vectors.manifest import GroupEntry, Manifest, Per, Recipe, TensorEntry
from npu_sim.vectors.stimulus import Stimulus

if TYPE_CHECKING:
    from npu_sim.emulator import ProgramLike


@dataclass(frozen=True)
class LayerHits(Layer):
    cases: int
    hits: Hits


@dataclass(frozen=True)
class WrittenVectors(Serializable):
    folder: Path
    manifest: Annotated[Manifest, Field(exclude=True)]
    host_layers: list[Layer]
    """These run on the CPU, and have no vectors."""
    other_files: int
    """Files that were already among the vectors, such as a testbench's earlier dumps."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def layers(self) -> list[LayerHits]:
        found: dict[Layer, list[Hits]] = {}
        for group in self.manifest.groups:
            if group.operation and group.hits:
                found.setdefault(Layer(**group.operation["layer"]), []).append(group.hits)
        return [LayerHits(**vars(at), cases=len(hits), hits=sum(hits, Hits())) for at, hits in found.items()]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def hits(self) -> Hits:
        return sum((layer.hits for layer in self.layers), Hits())

    @property
    def coverage(self) -> Coverage:
        assert self.manifest.coverage
        return self.manifest.coverage

    @model_serializer(mode="wrap")
    def _with_recipe_inline(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return self.manifest.recipe.model_dump(exclude={"target", "described"}) | {
            "version": manifest.VERSION,
            "target": self.manifest.recipe.target.name,
            "manifest": str(self.folder / manifest.NAME),
            "files": len(self.manifest.paths),
            "coverage": self.coverage.summary,
            **serialize(self),
        }


def write_vectors(
    model: Model,
    folder: PathLike,
    inputs: Dataset | Mapping[str, ArrayLike] | None = None,
    *,
    samples: int = 1,
    seed: int = 0,
    per: Per = "tile",
    stimulus: Stimulus = "random",
    formats: Sequence[str] = tuple(FORMATS),
    layers: Sequence[str | int] = (),
    target: TargetLike | None = None,
    compiler: str | None = None,
    program: "ProgramLike | None" = None,
    progress: Progress | None = None,
) -> WrittenVectors:
    """Run `inputs`, or `samples` seeded ones, and write what each NPU operation takes and makes.

    `formats` are "hex", "npy" and "c". `layers` are names or numbers; by default all. A `stimulus` other
    than "random" gives each operation inputs of its own, which aim at that corner. A `program` file takes
    the compiler's place, and the folder keeps a copy of it.
    """
    require_options(per, stimulus, formats, seed)
    dataset = dataset_for(model.graph, inputs, samples, seed)
    emulator = Emulator(model, target, compiler, program=program)
    given = emulator.program_file
    recipe = Recipe(
        model=model.name,
        arithmetic=model.arithmetic,
        compiler=emulator.compiler,
        vela_version=emulator.vela_version,
        parameters="datapath",
        per=per,
        stimulus=stimulus,
        seed=seed,
        samples=len(dataset),
        layers=list(map(str, layers)),
        target=emulator.target,
        program=manifest.PROGRAM if given else None,
    )
    groups = ((emulator, group) for group in make_groups(emulator, recipe, dataset))
    sources = [*model.sources, *dataset.sources, *([given.path] if given else [])]
    return write_folder(Path(folder), recipe, groups, Collector(emulator.target), formats, sources, progress)


def require_options(per: str, stimulus: str, formats: Sequence[str], seed: int) -> None:
    _require_choices("per", [per], get_args(Per))
    _require_choices("stimulus", [stimulus], get_args(Stimulus))
    _require_choices("format", formats or [""], tuple(FORMATS))
    if seed < 0:
        raise InputError(f"the seed must not be negative, as {seed} is")


def write_folder(
    folder: Path,
    recipe: Recipe,
    groups: Iterable[tuple[Emulator, Group]],
    collector: Collector,
    formats: Sequence[str],
    sources: Sequence[Path],
    progress: Progress | None,
) -> WrittenVectors:
    """Write each group as it is made, and count its case into `collector`."""
    entries, on_host = [], dict[Layer, None]()
    with staging(folder, sources) as stage:
        for emulator, group in groups:
            # `check` starts from the inputs' .npy files, so those are always written.
            wanted = [*formats, "npy"] if group.kind == "inputs" else formats
            entries.append(_write_group(stage, group, wanted, emulator.target.datapath))
            if recipe.program and emulator.program_file and len(entries) == 1:
                (stage / recipe.program).write_bytes(emulator.program_file.text.encode())
            if group.case:
                collector.add(group.case)
            if group.kind == "memory":
                on_host |= {c.layer: None for c in emulator.program.all_commands() if isinstance(c, HostCall)}
                if progress:
                    progress(1)
        run = f"{recipe.model}, {recipe.samples:,} samples, seed {recipe.seed}, stimulus {recipe.stimulus}"
        written = Manifest(recipe=recipe, coverage=collector.coverage(run), groups=entries)
        (stage / manifest.NAME).write_text(json.dumps(written.model_dump(mode="json"), indent=1) + "\n")
    present = sum(1 for entry in entries for _ in (folder / entry.folder).glob("*"))
    return WrittenVectors(folder, written, list(on_host), present - len(written.paths))


def _write_group(stage: Path, group: Group, formats: Sequence[str], datapath: Datapath) -> GroupEntry:
    tensors = {}
    for name, tensor in group.tensors.items():
        (stage / group.folder).mkdir(parents=True, exist_ok=True)
        checksums = {}
        for suffix, encode in map(FORMATS.__getitem__, dict.fromkeys(formats)):
            content = encode(f"{group.folder}/{name}", tensor)
            (stage / group.folder / f"{name}{suffix}").write_bytes(content)
            checksums[f"{name}{suffix}"] = zlib.crc32(content)
        tensors[name] = TensorEntry(
            dtype=str(tensor.dtype),
            bits=tensor.dtype.bits,
            shape=list(tensor.values.shape),
            is_result=name in group.results,
            crc32=manifest.checksum(tensor),
            files=checksums,
        )
    return GroupEntry(
        folder=group.folder,
        kind=group.kind,
        sample=group.sample,
        tensors=tensors,
        operation=manifest.describe_case(group.case, datapath) if group.case else None,
        hits=count_hits(group.case.computation, datapath) if group.case else None,
    )


def _require_choices(name: str, given: Sequence[str], choices: Sequence[str]) -> None:
    for word in given:
        if word not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not '{word}'")
