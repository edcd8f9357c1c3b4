"""Compares a testbench's dumps in a folder of vectors with the values that they should hold."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from npu_sim import files
from npu_sim.check.computation import Computation, TypedArray
from npu_sim.check.dump_files import DUMP_SUFFIXES, read_dump
from npu_sim.check.mismatch.evidence import Evidence, Observation, Trial
from npu_sim.check.mismatch.reading import read_mismatch
from npu_sim.check.results import Tolerance
from npu_sim.emulator import Emulator
from npu_sim.errors import InputError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.difference import Difference, differs
from npu_sim.formats.datasets import Sample, open_dataset
from npu_sim.ir import Context, Layer, Shape, ops
from npu_sim.model import Model
from npu_sim.vectors.groups import Group, folder_of, make_groups
from npu_sim.vectors.manifest import NAME, GroupEntry, Manifest, checksum, describe_tiles
from npu_sim.vectors.places import Location, locate, locate_in_run
from npu_sim.vectors.results import DumpCause, VectorCheck, WrongFile
from npu_sim.vectors.stored import emulator_of, is_untouched, stored_tensor

_NAMES_SHOWN = 6


class NothingComparedError(InputError):
    """No dump holds a value."""


def check_vectors(
    model: Model | None,
    folder: Path,
    manifest: Manifest,
    tolerance: Tolerance,
    datapath: Datapath | None = None,
    diagnoses: bool = True,
) -> VectorCheck:
    """`datapath` replaces the manifest's in computing each operation's results from the same inputs.

    The vectors are made again, so that a wrong dump can be explained. Another version of a compiler may
    reach the same outputs by other operations; the folder's own files then say what a dump should hold.
    """
    recipe = manifest.recipe
    changed = None if datapath == recipe.target.datapath else datapath
    runs = _runs(model, folder, manifest)
    first = next(runs)
    comparison = _DumpComparison(first[0], folder, manifest, tolerance, changed)
    entries = {entry.folder: entry for entry in manifest.groups}
    for emulator, groups in itertools.chain([first], runs):
        is_replanned = False
        for group in groups:
            entry = entries.get(group.folder)
            is_in_place = entry is not None and _has_same_layout(group, entry)
            if entry and is_in_place and _has_same_values(group, entry):
                comparison.add(emulator, group, entries.pop(group.folder), is_replanned)
            elif group.kind in ("inputs", "outputs") or (group.case and is_in_place and not is_replanned):
                raise _made_otherwise(emulator, folder, manifest, group.folder)
            else:
                is_replanned = True
    for entry in entries.values():
        comparison.add_stored(entry)
    return comparison.finish(diagnoses)


def _runs(
    model: Model | None, folder: Path, manifest: Manifest
) -> Iterator[tuple[Emulator, Iterator[Group]]]:
    """The model on all its samples, or else the first described layer and each other one that has a dump."""
    recipe = manifest.recipe
    if recipe.described:
        if model:
            raise InputError(f"the vectors in {folder} hold {recipe.model} of their own; leave out the model")
        dumped = {entry.sample for entry in manifest.groups if _has_dumps(folder, entry)}
        for number in sorted(dumped.intersection(range(recipe.samples)) | {0}):
            spec = recipe.described.layers[number]
            emulator = spec.emulator(recipe.target, number)
            yield emulator, make_groups(emulator, recipe, [spec.inputs()], number)
    elif model:
        emulator = emulator_of(model, recipe, folder)
        yield emulator, make_groups(emulator, recipe, _saved_inputs(emulator.model, folder, manifest))
    else:
        raise InputError(f"the vectors in {folder} were made from {recipe.model}; give that model too")


def _has_dumps(folder: Path, entry: GroupEntry) -> bool:
    named = (
        (path, _tensor_named_by(path.stem, entry.tensors)) for path in _dump_files(folder / entry.folder)
    )
    return any(name and not is_untouched(path, entry.tensors[name]) for path, name in named)


def _has_same_layout(group: Group, entry: GroupEntry) -> bool:
    shapes = {name: list(tensor.values.shape) for name, tensor in group.tensors.items()}
    tiles = describe_tiles(group.case) if group.case else None
    stored = {name: tensor.shape for name, tensor in entry.tensors.items()}
    return shapes == stored and tiles == (entry.operation or {}).get("tiles")


def _has_same_values(group: Group, entry: GroupEntry) -> bool:
    return all(checksum(tensor) == entry.tensors[name].crc32 for name, tensor in group.tensors.items())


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


def _made_otherwise(emulator: Emulator, folder: Path, manifest: Manifest, where: str) -> InputError:
    recipe = manifest.recipe
    if recipe.described:
        suspected = "their descriptions or the version of npu-sim is not the same now"
    elif cause := _other_vela(emulator, manifest):
        suspected = f"{cause}; check them with that Vela, or write them anew"
    else:
        tools = "npu-sim or Vela" if emulator.vela_version and not recipe.vela_version else "npu-sim"
        suspected = (
            f"the model, its arithmetic, the saved inputs or the version of {tools} is not the same now"
        )
    return InputError(
        f"{emulator.model.name} does not give the values that the manifest records for {folder / where}: "
        f"the vectors were made from {recipe.model}, and {suspected}"
    )


def _other_vela(emulator: Emulator, manifest: Manifest) -> str | None:
    then, now = manifest.recipe.vela_version, emulator.vela_version
    return f"Vela {then} compiled it then, but Vela {now} does now" if then and now and then != now else None


class _DumpComparison:
    def __init__(
        self,
        emulator: Emulator,
        folder: Path,
        manifest: Manifest,
        tolerance: Tolerance,
        changed: Datapath | None,
    ) -> None:
        self._emulator, self._folder, self._manifest, self._tolerance = emulator, folder, manifest, tolerance
        self._datapath, self._is_changed = changed or emulator.target.datapath, changed is not None
        self._result = VectorCheck(
            str(folder),
            model=manifest.recipe.model if manifest.recipe.described else emulator.model.name,
            target=emulator.target.name,
            compiler=emulator.compiler,
            vela_version=manifest.recipe.vela_version,
        )
        self._unknown_files = 0
        self._clipped: Layer | None = None
        self._evidence = Evidence()

    def add(self, emulator: Emulator, group: Group, entry: GroupEntry, is_replanned: bool) -> None:
        """Compare a regenerated group. If the plan has changed, only the manifest has its addresses."""
        if self._is_changed and group.run:
            return
        tensors, computation = group.tensors, group.case.computation if group.case else None
        if computation and self._is_changed:
            held_by = self._datapath if self._manifest.recipe.parameters == "datapath" else Datapath()
            computation = computation.on(self._datapath)
            changed = computation.givens(held_by) | computation.results(Context(self._datapath))
            tensors = {name: changed[name] for name in tensors}
        elif group.case and not self._clipped and self._clips(group.case.computation):
            self._clipped = group.case.layer
        by_manifest = group.case or is_replanned
        place = partial(locate, entry) if by_manifest else partial(locate_in_run, emulator, group)
        trial = Trial(computation, self._datapath) if computation else None
        for name, path in self._dumps(entry, self._files(entry)):
            seen = self._compare(entry, name, tensors[name], path, place)
            if trial and entry.operation and entry.tensors[name].is_result:
                seen.trial, seen.tiles = trial, _tile_numbers(entry.operation["tiles"], seen.wrong.shape)
                seen.layer = entry.sample, entry.operation["layer"]["index"]
                self._result.failure = self._result.failure or (seen if seen.count else None)
            self._evidence.add(seen)

    def add_stored(self, entry: GroupEntry) -> None:
        """Compare a group that the compiler no longer makes, against the folder's own expected files."""
        if self._is_changed and not entry.operation:
            return
        found = self._files(entry)
        for name, path in self._dumps(entry, found):
            if self._is_changed:
                raise InputError(
                    f"the model is no longer compiled to the operation in {path.parent}, so that cannot be "
                    "computed on another datapath; write the vectors anew"
                )
            tensor = stored_tensor(self._folder, entry, name, [each for of, each in found if of == name])
            self._compare(entry, name, tensor, path, partial(locate, entry))
            self._result.stored_files += 1

    def finish(self, diagnoses: bool) -> VectorCheck:
        result = self._result
        for place in (
            self._folder,
            *sorted({Path(self._folder, g.folder).parent for g in self._manifest.groups}),
        ):
            strays = (path.relative_to(self._folder).as_posix() for path in _dump_files(place))
            result.ignored += [name for name in strays if name not in (NAME, self._manifest.recipe.program)]
        if result.dumped_files and result.dumped_files == self._unknown_files:
            raise NothingComparedError(
                f"nothing was compared: every word of every dump in {self._folder} is x or z, as in "
                f"{result.wrong[0].file}; did the design leave reset, and find its input files?"
            )
        if not (result.dumped_files or result.wrong):
            raise self._nothing_dumped()
        result.notes += self._notes()
        order = {entry.folder: at for at, entry in enumerate(self._manifest.groups)}
        result.wrong.sort(key=lambda each: order[each.file.rpartition("/")[0]])
        result.undumped.sort(key=order.__getitem__)
        if diagnoses and (diagnosis := read_mismatch(self._evidence, self._datapath)):
            result.diagnosis = diagnosis
            result.causes = [
                DumpCause(each.settings, each.explained)
                for each in diagnosis.causes
                if each.settings and (each.is_certain or "rounding" in each.settings)
            ]
        return result

    def _notes(self) -> Iterator[str]:
        if self._is_changed:
            yield (
                "The datapath is not the vectors' own, so each operation was computed again from its inputs, "
                "and the model's outputs and memory images were not compared."
            )
        if self._result.stored_files:
            cause = _other_vela(self._emulator, self._manifest)
            yield (
                "The model gives the vectors' outputs, but by another program than they hold"
                f"{f' ({cause})' if cause else ''}. Where the two differ, dumps were compared with the "
                "folder's own files, and no cause was looked for."
            )
        recipe, whole = self._manifest.recipe, Datapath()
        widths = recipe.target.datapath.multiplier_bits, recipe.target.datapath.table_entries
        if recipe.parameters == "model" and widths != (whole.multiplier_bits, whole.table_entries):
            yield (
                "These vectors hold the model's multipliers and tables, which a testbench must narrow "
                "itself. Write them anew to have the datapath's."
            )
        if self._clipped:
            yield (
                f"They also clip a scale of {self._clipped} that needs a left shift, and so do not compute "
                "the model."
            )

    def _clips(self, computation: Computation) -> bool:
        if self._manifest.recipe.parameters == "datapath":
            return False
        datapath = self._manifest.recipe.target.datapath
        return any(
            (datapath.factors_for(*step.operator.factors, step.operator.rounding)[1] < 0).any()
            for step in computation.named_steps().values()
            if isinstance(step.operator, ops.Rescale)
        )

    def _nothing_dumped(self) -> InputError:
        cases = [entry for entry in self._manifest.groups if entry.operation]
        entry = next(iter(cases or [each for each in self._manifest.groups if each.kind == "outputs"]))
        names = [f"{name}.dut.hex" for name, tensor in entry.tensors.items() if tensor.is_result]
        ignored = self._result.ignored
        return NothingComparedError(
            f"nothing was compared: {self._folder} holds no result that a testbench dumped. Looked for "
            f"TENSOR.SUFFIX and TENSOR.LABEL.SUFFIX in each case's folder, such as {' or '.join(names)} in "
            f"{entry.folder}; a file that is still as `vectors` wrote it is no dump"
            + (f". Named after no tensor there: {', '.join(ignored[:_NAMES_SHOWN])}" if ignored else "")
        )

    def _files(self, entry: GroupEntry) -> list[tuple[str, Path]]:
        """Each tensor file with the name of its tensor, in the order in which the tensors are made."""
        names, found = list(entry.tensors), []
        for path in _dump_files(self._folder / entry.folder):
            if name := _tensor_named_by(path.stem, names):
                found.append((name, path))
            else:
                self._result.ignored.append(f"{entry.folder}/{path.name}")
        return sorted(found, key=lambda pair: names.index(pair[0]))

    def _dumps(self, entry: GroupEntry, found: list[tuple[str, Path]]) -> list[tuple[str, Path]]:
        """Those of a group's files that `vectors` did not write, which are counted here."""
        dumps = [(name, path) for name, path in found if not is_untouched(path, entry.tensors[name])]
        result, results = self._result, sum(entry.tensors[name].is_result for name, _ in dumps)
        result.files += len(found)
        result.untouched_files += len(found) - len(dumps)
        result.dumped_files += results
        if entry.operation:
            result.cases += 1
            result.dumped_cases += bool(results)
            result.undumped += [] if results else [entry.folder]
        return dumps

    def _compare(
        self,
        entry: GroupEntry,
        name: str,
        tensor: TypedArray,
        path: Path,
        place: Callable[[str, int], Location],
    ) -> Observation:
        expected, is_result = tensor.values.ravel(), entry.tensors[name].is_result
        dump = read_dump(path, tensor.dtype, expected.size)
        allowed = self._allowed(tensor) if is_result else 0
        difference = Difference.between(expected, dump.values, allowed, dump.unknown)
        file, wrong = f"{entry.folder}/{path.name}", differs(expected, dump.values, allowed) | dump.unknown
        seen = Observation.of(file, name, tensor.dtype, tensor.values, dump.values, wrong, entry.folder)
        seen.has_unknowns = bool(dump.unknown.any())
        if (first := difference.first) is None:
            return seen
        self._unknown_files += is_result and bool(dump.unknown.all())
        (index,) = first.coordinate
        self._result.wrong.append(
            WrongFile(
                file,
                entry.sample,
                name,
                expected.size,
                difference.differing,
                int(dump.unknown.sum()),
                difference.largest_error,
                index,
                place(name, index),
                first.ours,
                None if dump.unknown[index] else first.theirs,
            )
        )
        return seen

    def _allowed(self, tensor: TypedArray) -> float:
        if not tensor.dtype.is_float:
            return self._tolerance.lsb
        peak = np.abs(tensor.values[np.isfinite(tensor.values)]).max(initial=0)
        return (self._tolerance.float_share or 0) * float(peak)


def _tile_numbers(tiles: list[dict[str, Any]], shape: Shape) -> np.ndarray | int | None:
    """For each value of a case's result, the last tile that works on it."""
    if len(tiles) == 1:
        return int(tiles[0]["number"])
    if any(len(tile["start"]) != len(shape) for tile in tiles):
        return None
    numbers = np.zeros(shape, np.int32)
    for tile in tiles:
        spans = zip(tile["start"], tile["output"]["shape"], strict=True)
        numbers[tuple(slice(start, start + extent) for start, extent in spans)] = tile["number"]
    return numbers


def _dump_files(folder: Path) -> list[Path]:
    paths = sorted(folder.glob("[!.]*"))
    return [path for path in paths if path.suffix.lower() in DUMP_SUFFIXES and path.is_file()]


def _tensor_named_by(stem: str, names: Collection[str]) -> str | None:
    """`output`, or `output` and a label, as in `output.dut` and `output_rtl`."""
    labelled = (name for name in names if re.fullmatch(rf"{re.escape(name)}([._-].*)?", stem))
    return max(labelled, key=len, default=None)
