"""Tensors that a board or another simulator saved in files, standing as an oracle."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from npu_sim import files
from npu_sim.check.dump_files import DUMP_SUFFIXES, HEX_SUFFIXES, read_dump
from npu_sim.check.oracles.base import Oracle, OracleInfo
from npu_sim.errors import InputError
from npu_sim.formats.datasets import Dataset, Sample, visible_entries
from npu_sim.formats.tensors.numpy_files import npz_names, open_npz
from npu_sim.formats.tensors.opening import open_array
from npu_sim.formats.tensors.stored import StoredArray, in_memory
from npu_sim.formats.values import convert
from npu_sim.ir import Graph, Tensor, TensorType
from npu_sim.model import Model

_NAMES_SHOWN = 6


class SavedTensors(Oracle):
    """A folder with a file for each tensor, or with a subfolder of those for each sample.

    A file may hold several samples, one after another, and an .npz several tensors.
    """

    def __init__(self, model: Model, folder: Path) -> None:
        self._graph, self._folder, self._names = model.graph, folder, _Names(model.graph)
        self._ignored: list[str] = []
        self._idle: list[str] = []
        self._parts = self._find_parts()
        counts = [self._count(part, self._results(part)) for part in self._parts]
        self.count = sum(counts)
        self.info = OracleInfo("saved tensors", str(folder), {"samples": self.count})
        self._steps = (step for part in self._parts for step in _samples(part, self._results(part)))

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return next(self._steps)

    def inputs(self) -> Dataset:
        tensors = self._graph.inputs
        if not tensors:
            return Dataset(self.count, lambda: ({} for _ in range(self.count)))
        if missing := [tensor for part in self._parts for tensor in tensors if tensor not in part]:
            tensor = missing[0]
            raise InputError(
                f"{self._folder} has no file for the input '{tensor.name}'; save it beside the results as "
                f"{self._names.stems[tensor]}.npy, or give it with --input"
            )
        count = sum(self._count(part, tensors) for part in self._parts)
        return Dataset(count, lambda: (sample for part in self._parts for sample in _samples(part, tensors)))

    def notes(self, compared: Collection[str]) -> list[str]:
        """All that was not compared. `compared` names the inner tensors that were."""
        notes = []
        for tensor in self._graph.outputs:
            if lacking := sum(tensor not in part for part in self._parts):
                where = f" in {lacking} of {len(self._parts)} subfolders" * (lacking < len(self._parts))
                notes.append(f"Not compared{where}, for want of a file: output '{tensor.name}'.")
        saved = dict.fromkeys(tensor for part in self._parts for tensor in self._results(part))
        inner = [(each.origin or each).name for each in saved if each not in self._graph.outputs]
        if lost := [name for name in inner if name not in compared]:
            notes.append(f"Not compared, as the program lacks these inner tensors: {_listed(lost)}.")
        if self._idle:
            notes.append(f"Not compared, as they hold no result: the subfolders {_listed(self._idle)}.")
        if self._ignored:
            notes.append(f"Not compared, as no tensor has that name: {_listed(self._ignored)}.")
        return notes

    def _find_parts(self) -> list[dict[Tensor, StoredArray]]:
        parts = [self._read_folder(self._folder)]
        if not self._results(parts[0]):
            subfolders = [each for each in visible_entries(self._folder) if each.is_dir()]
            parts = list(map(self._read_folder, subfolders))
            self._idle = [
                f.name for f, part in zip(subfolders, parts, strict=True) if not self._results(part)
            ]
        if not (parts := [part for part in parts if self._results(part)]):
            wanted = [f"{self._names.stems[tensor]}.npy" for tensor in self._graph.outputs]
            raise InputError(
                f"{self._folder} holds nothing to compare: no manifest of vectors, and no file named "
                f"after an output or inner tensor of the model, such as {_listed(wanted)}"
                + (f". Named after no tensor: {_listed(self._ignored)}" if self._ignored else "")
            )
        return parts

    def _read_folder(self, folder: Path) -> dict[Tensor, StoredArray]:
        found: dict[Tensor, StoredArray] = {}
        for path in visible_entries(folder):
            for name in _names_in(path):
                tensor = self._names.find(name)
                if tensor is None:
                    self._ignored.append(path.name if name == path.stem else f"{name} in {path.name}")
                elif tensor in found:
                    raise InputError(f"both {found[tensor].place} and {path} are named after '{tensor.name}'")
                else:
                    found[tensor] = _open(path, name, _file_type(tensor))
        return found

    def _results(self, part: Mapping[Tensor, StoredArray]) -> list[Tensor]:
        return [tensor for tensor in part if tensor not in self._graph.inputs]

    def _count(self, part: Mapping[Tensor, StoredArray], tensors: Sequence[Tensor]) -> int:
        counts = {part[tensor].place: _sample_count(part[tensor], _file_type(tensor)) for tensor in tensors}
        if len(set(counts.values())) > 1:
            raise InputError(f"the files hold different numbers of samples: {counts}")
        return max(counts.values())


class _Names:
    """A tensor goes by its own name, by that with other punctuation, or by its place, as in `output_0`."""

    def __init__(self, graph: Graph) -> None:
        inner = [tensor for node in graph.nodes for tensor in node.outputs if tensor.origin]
        self._exact: dict[str, Tensor] = {}
        for tensor in (*graph.outputs, *graph.inputs):
            self._exact.setdefault(tensor.name, tensor)
        for tensor in inner:
            self._exact.setdefault(tensor.origin.name if tensor.origin else tensor.name, tensor)
        stems = files.file_stems(self._exact)
        self.stems = {tensor: stems[tensor.name] for tensor in (*graph.outputs, *graph.inputs)}
        self._exact |= {stem: self._exact[name] for name, stem in stems.items()}
        self._loose: dict[str, set[Tensor]] = {}
        for name, tensor in self._exact.items():
            self._loose.setdefault(_loosely(name), set()).add(tensor)
        for word, tensors in (("input", graph.inputs), ("output", graph.outputs)):
            places = {f"{word}{at}": {tensor} for at, tensor in enumerate(tensors)}
            self._loose = places | ({word: set(tensors)}) | self._loose

    def find(self, name: str) -> Tensor | None:
        alike = self._loose.get(_loosely(name), set())
        return self._exact.get(name) or (next(iter(alike)) if len(alike) == 1 else None)


def _loosely(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _names_in(path: Path) -> list[str]:
    """The tensors that a file holds: an archive's members, or one that is named after the file."""
    suffix = path.suffix.lower() if path.is_file() else ""
    return list(npz_names(path)) if suffix == ".npz" else [path.stem] if suffix in DUMP_SUFFIXES else []


def _open(path: Path, name: str, type_: TensorType) -> StoredArray:
    if path.suffix.lower() == ".npz":
        return open_npz(path, name)
    if path.suffix.lower() not in HEX_SUFFIXES:
        return open_array(path, name, type_.dtype)
    dump = read_dump(path, type_.dtype, type_.size)
    if dump.unknown.any():
        raise InputError(f"{path} has x or z digits, first in word {int(dump.unknown.argmax())}")
    return in_memory(str(path), dump.values, has_shape=False)


def _file_type(tensor: Tensor) -> TensorType:
    return TensorType(tensor.origin.shape, tensor.origin.dtype) if tensor.origin else tensor.type


def _sample_count(stored: StoredArray, type_: TensorType) -> int:
    """Axes of one may be left out, and a tensor may be flat; any other shape may be another layout."""
    count, rest = divmod(stored.size, max(type_.size, 1))
    found, wanted = ([extent for extent in shape if extent != 1] for shape in (stored.shape, type_.shape))
    inner = found[1:] if count > 1 and math.prod(found[1:]) == type_.size else found
    if rest or not count or (len(inner) > 1 and inner != wanted):
        raise InputError(f"{stored.place} must hold {type_}, but has shape {list(stored.shape)}")
    return count


def _samples(part: Mapping[Tensor, StoredArray], tensors: Sequence[Tensor]) -> Iterator[Sample]:
    types = list(map(_file_type, tensors))
    streams = [part[tensor].pieces(type_.size) for tensor, type_ in zip(tensors, types, strict=True)]
    for pieces in zip(*streams, strict=True):
        yield {
            tensor.name: convert(piece, type_.dtype, part[tensor].place).reshape(type_.shape)
            for tensor, type_, piece in zip(tensors, types, pieces, strict=True)
        }


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
