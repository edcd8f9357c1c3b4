"""Compares the files in a folder of vectors with the values that the emulator makes for them now."""

import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from npu_sim import files
from npu_sim.check.computation import Typed
from npu_sim.check.results import Tolerance
from npu_sim.check.vectors.causes import explains, suspects
from npu_sim.check.vectors.encodings import DUMP_SUFFIXES, Dump, read_dump
from npu_sim.check.vectors.groups import Group, folder_of, make_groups
from npu_sim.check.vectors.manifest import GroupEntry, Manifest, checksum
from npu_sim.check.vectors.places import locate
from npu_sim.check.vectors.results import VectorCheck, WrongFile
from npu_sim.emulator import Emulator
from npu_sim.errors import InputError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.formats.datasets import Sample, open_dataset
from npu_sim.ir import Context
from npu_sim.model import Model


def check_vectors(
    model: Model, folder: Path, manifest: Manifest, tolerance: Tolerance, datapath: Datapath | None = None
) -> VectorCheck:
    """`datapath` replaces the manifest's in computing each operation's results from the same inputs."""
    recipe = manifest.recipe
    if recipe.arithmetic and model.arithmetic and model.options.arithmetic is None:
        model = model if recipe.arithmetic == model.arithmetic else model.with_arithmetic(recipe.arithmetic)
    emulator = Emulator(model, recipe.target, recipe.compiler)
    comparison = _Comparison(emulator, folder, tolerance, datapath or recipe.target.datapath)
    entries = {entry.folder: entry for entry in manifest.groups}
    for group in make_groups(emulator, recipe, _saved_inputs(model, folder, manifest)):
        entry = entries.pop(group.folder, None)
        made = {name: checksum(tensor) for name, tensor in group.tensors.items()}
        if entry is None or made != {name: tensor.crc32 for name, tensor in entry.tensors.items()}:
            raise _made_otherwise(model, folder, manifest, group.folder)
        comparison.add(group, entry)
    if entries:
        raise _made_otherwise(model, folder, manifest, min(entries))
    return comparison.finish()


def _saved_inputs(model: Model, folder: Path, manifest: Manifest) -> Iterator[Sample]:
    tensors = model.graph.inputs
    stems = files.file_stems(tensor.name for tensor in tensors)
    for number in range(manifest.recipe.samples):
        place = folder / folder_of(number, "inputs")
        paths = {tensor.name: place / f"{stems[tensor.name]}.npy" for tensor in tensors}
        if missing := [name for name, path in paths.items() if not path.is_file()]:
            raise InputError(
                f"{paths[missing[0]]} is missing: the vectors in {folder} were made from "
                f"{manifest.recipe.model}, and the check needs the same model and the inputs saved with them"
            )
        sources = [f"{name}={path}" for name, path in paths.items()]
        yield next(iter(open_dataset(model.graph, sources))) if sources else {}


def _made_otherwise(model: Model, folder: Path, manifest: Manifest, where: str) -> InputError:
    return InputError(
        f"{model.name} does not give the values that the manifest records for {folder / where}: the vectors "
        f"were made from {manifest.recipe.model}, and the model, its arithmetic, the saved inputs or "
        "npu-sim's version is not the same now"
    )


class _Comparison:
    def __init__(self, emulator: Emulator, folder: Path, tolerance: Tolerance, datapath: Datapath) -> None:
        self._emulator, self._folder, self._tolerance, self._datapath = emulator, folder, tolerance, datapath
        self._is_changed = datapath != emulator.target.datapath
        self._result = VectorCheck(emulator.model.name, emulator.target.name, str(folder))
        self._has_results = False

    def add(self, group: Group, entry: GroupEntry) -> None:
        result, tensors = self._result, group.tensors
        if self._is_changed and group.case:
            tensors = tensors | group.case.computation.results(Context(self._datapath))
        elif self._is_changed and group.run:
            return
        found = self._files(group)
        dumps = [
            (name, path)
            for name, path in found
            if entry.tensors[name].files.get(path.name) != zlib.crc32(files.read_bytes(path))
        ]
        is_dumped = any(name in group.results for name, _ in dumps)
        # The vectors' own files are known to be right, unless they stand in for a design on another datapath.
        for name, path in found if self._is_changed and not is_dumped else dumps:
            self._compare(group, name, tensors[name], path)
        self._has_results |= any(name in group.results for name, _ in found)
        result.files += len(found)
        result.untouched_files += len(found) - len(dumps)
        result.cases += bool(group.case)
        result.dumped_cases += bool(group.case) and is_dumped

    def finish(self) -> VectorCheck:
        result = self._result
        if not self._has_results:
            raise InputError(f"{self._folder} holds no result to compare, such as an output.hex")
        if self._is_changed:
            result.notes.append(
                "The datapath is not the vectors' own, so each operation was computed again from its inputs, "
                "and the model's outputs and memory images were not compared."
            )
        result.causes.sort(key=lambda cause: -cause.explained_files)
        return result

    def _files(self, group: Group) -> list[tuple[str, Path]]:
        """Each tensor file with the name of its tensor, in the order in which the tensors are made."""
        names, found = list(group.tensors), []
        for path in sorted((self._folder / group.folder).glob("[!.]*")):
            if path.suffix.lower() in DUMP_SUFFIXES and path.is_file():
                if name := _tensor_named_by(path.stem, names):
                    found.append((name, path))
                else:
                    self._result.ignored.append(f"{group.folder}/{path.name}")
        return sorted(found, key=lambda pair: names.index(pair[0]))

    def _compare(self, group: Group, name: str, tensor: Typed, path: Path) -> None:
        expected = tensor.values.ravel()
        dump = read_dump(path, tensor.dtype, expected.size)
        errors = np.where(dump.unknown, 0, _errors(expected, dump.values))
        wrong = dump.unknown | (errors > (self._allowed(tensor) if name in group.results else 0))
        if not wrong.any():
            return
        index, largest = int(wrong.argmax()), errors.max().item()
        self._result.wrong.append(
            WrongFile(
                f"{group.folder}/{path.name}",
                group.sample,
                name,
                expected.size,
                int(wrong.sum()),
                int(dump.unknown.sum()),
                largest if tensor.dtype.is_float else int(largest),
                index,
                locate(self._emulator, group, name, index),
                expected[index].item(),
                None if dump.unknown[index] else dump.values[index].item(),
            )
        )
        self._diagnose(group, name, dump)

    def _allowed(self, tensor: Typed) -> float:
        if not tensor.dtype.is_float:
            return self._tolerance.lsb
        peak = np.abs(tensor.values[np.isfinite(tensor.values)]).max(initial=0)
        return (self._tolerance.float_share or 0) * float(peak)

    def _diagnose(self, group: Group, name: str, dump: Dump) -> None:
        """The first wrong file picks the causes, and each later one counts for those that explain it too."""
        result, is_first = self._result, len(self._result.wrong) == 1
        if not group.case:
            return
        for cause in list(suspects(self._datapath) if is_first else result.causes):
            if explains(cause, self._datapath, group.case.computation, name, dump):
                cause.explained_files += 1
                if is_first:
                    result.causes.append(cause)


def _tensor_named_by(stem: str, names: Collection[str]) -> str | None:
    """`output`, or `output` and a label, as in `output.dut` and `output_rtl`."""
    labelled = (name for name in names if re.fullmatch(rf"{re.escape(name)}([._-].*)?", stem))
    return max(labelled, key=len, default=None)


def _errors(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """As floats. NaN equals NaN, and is infinitely far from anything else."""
    is_equal = (expected == found) | ((expected != expected) & (found != found))
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.nan_to_num(
            np.abs(expected.astype(float) - found.astype(float)), nan=np.inf, posinf=np.inf
        )
    # Two int64 values can differ and still be the same float.
    return np.where(is_equal, 0, distance if expected.dtype.kind == "f" else np.maximum(distance, 1))
