"""A model's inputs from users' files: one sample or many, read as they are needed."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import files
from npu_sim.errors import InputError
from npu_sim.formats.tensors import numpy_files
from npu_sim.formats.tensors.opening import SUFFIXES, open_array
from npu_sim.formats.tensors.stored import StoredArray
from npu_sim.formats.values import (
    bind_inputs,
    convert,
    quantize_values,
    random_inputs,
    unscaled_integers,
    whole_values,
)
from npu_sim.ir import Graph, Tensor

Sample = dict[str, np.ndarray]
Progress = Callable[[int], object]
"""Called with the number of samples just finished."""

_BATCH_BYTES = 8 << 20
_LARGEST_BATCH = 1024
_LABEL_STEMS = ("labels", "y_labels")
# Full-range noise saturates a classifier, which hides most errors; so seeded samples vary in amplitude.
_SPREADS = (1.0, 1 / 4, 1 / 16)


@dataclass(frozen=True)
class Dataset:
    """Iterating gives one sample at a time, each a dictionary as `Emulator.run` takes it."""

    count: int
    samples: Callable[[], Iterator[Sample]]
    is_batch: bool = True
    """False for a single sample that came with no axis of samples."""
    files: tuple[Path, ...] = ()
    """Each sample's file or folder, where they have one each."""
    sources: tuple[Path, ...] = ()
    """Every file that the samples are read from."""

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Sample]:
        return self.samples()

    def first(self, count: int) -> "Dataset":
        kept = min(count, self.count)
        return replace(
            self, count=kept, samples=lambda: itertools.islice(self, kept), files=self.files[:kept]
        )

    def batches(self, output_bytes: int = 0) -> Iterator[Sample]:
        """A few megabytes at a time, as `Emulator.run_batch` takes them.

        `output_bytes` is the size of one sample's results, which are held for a whole batch too.
        """
        samples = iter(self)
        for first in samples:
            size = _BATCH_BYTES // max(sum(value.nbytes for value in first.values()) + output_bytes, 1)
            batch = [first, *itertools.islice(samples, max(min(size, _LARGEST_BATCH) - 1, 0))]
            yield {name: np.stack([sample[name] for sample in batch]) for name in first}


def seeded_dataset(graph: Graph, count: int, seed: int = 0) -> Dataset:
    def samples() -> Iterator[Sample]:
        rng = np.random.default_rng(seed)
        return (random_inputs(graph, rng, _SPREADS[at % len(_SPREADS)]) for at in range(count))

    return Dataset(count, samples, is_batch=count > 1)


def array_dataset(graph: Graph, arrays: Mapping[str, ArrayLike]) -> Dataset:
    """From arrays that each have the input's shape, or each one more leading axis."""
    given = arrays if isinstance(arrays, Mapping) else {}  # Anything else is for `bind_inputs` to refuse.
    is_batch = any(np.ndim(given.get(tensor.name, 0)) > tensor.type.rank for tensor in graph.inputs[:1])
    values = bind_inputs(graph, arrays, batched=is_batch)
    stacked = {
        t.name: value if is_batch else value[None] for t, value in zip(graph.inputs, values, strict=True)
    }
    count = len(values[0]) if is_batch else 1
    return Dataset(
        count, lambda: ({n: v[at, ...] for n, v in stacked.items()} for at in range(count)), is_batch
    )


def dataset_for(
    graph: Graph, inputs: Dataset | Mapping[str, ArrayLike] | None, samples: int, seed: int
) -> Dataset:
    """The caller's `inputs` as a data set, or seeded random samples if there are none."""
    if inputs is None:
        inputs = seeded_dataset(graph, max(samples, 0), seed)
    dataset = inputs if isinstance(inputs, Dataset) else array_dataset(graph, inputs)
    if not dataset:
        raise InputError("at least one sample is needed")
    return dataset


def open_dataset(
    graph: Graph,
    sources: Sequence[str | os.PathLike[str]],
    *,
    many: bool = False,
    quantize: bool = False,
) -> Dataset:
    """Each source is `FILE`, `FOLDER` or `NAME=FILE`; those without a name go to the inputs in order.

    An array with one more leading axis is a data set, and so is a folder with a file, or a folder of
    files, for each sample. With `many`, so is any file that holds a whole number of samples. With
    `quantize`, the files hold real values, but for inputs such as tokens, which have no scale.
    """
    reader = _SampleReader(many, quantize, unscaled_integers(graph))
    named, unnamed = _split(graph, sources)
    waiting = [tensor for tensor in graph.inputs if tensor.name not in named]
    with files.job() as job:
        if len(unnamed) == 1 and waiting and (whole := reader.all_inputs(waiting, unnamed[0])):
            parts = [whole]
        elif len(unnamed) == len(waiting):
            parts = [reader.one_input(tensor, path) for tensor, path in zip(waiting, unnamed, strict=True)]
        else:
            names = [tensor.name for tensor in graph.inputs]
            raise InputError(f"the model's inputs are {names}, but {len(sources)} input files were given")
        parts += [reader.one_input(each, named[each.name]) for each in graph.inputs if each.name in named]
    return replace(_side_by_side(parts), sources=tuple(job.sources))


def _split(graph: Graph, sources: Sequence[str | os.PathLike[str]]) -> tuple[dict[str, Path], list[Path]]:
    names = [tensor.name for tensor in graph.inputs]
    named: dict[str, Path] = {}
    unnamed = []
    for source in map(str, sources):
        name = max((name for name in names if source.startswith(f"{name}=")), key=len, default=None)
        if name in named:
            raise InputError(f"input '{name}' is given twice")
        if name is not None:
            named[name] = Path(source.removeprefix(f"{name}="))
        elif "=" in source and not Path(source).exists():
            raise InputError(f"the model has no input '{source.partition('=')[0]}'; its inputs are {names}")
        else:
            unnamed.append(Path(source))
    return named, unnamed


@dataclass(frozen=True)
class _SampleReader:
    many: bool
    quantize: bool
    unscaled: frozenset[Tensor]

    def all_inputs(self, tensors: Sequence[Tensor], path: Path) -> Dataset | None:
        """From an .npz or a folder with something named after each input, or from a folder of those."""
        if path.suffix.lower() == ".npz" and path.is_file():
            names = numpy_files.npz_names(path)
            has_all = all(tensor.name in names for tensor in tensors)
            return _side_by_side([self.one_input(tensor, path) for tensor in tensors]) if has_all else None
        if not path.is_dir():
            return None
        entries = visible_entries(path)
        by_stem = {entry.stem: entry for entry in entries if entry.suffix.lower() in SUFFIXES}
        stems = files.file_stems(tensor.name for tensor in tensors)
        if all(stem in by_stem for stem in stems.values()):
            return _side_by_side([self.one_input(tensor, by_stem[stems[tensor.name]]) for tensor in tensors])
        found = {entry: part for entry in entries if (part := self.all_inputs(tensors, entry))}
        for entry in entries if found else ():
            if entry not in found and (lacking := _lacking_inputs(stems, entry)):
                raise InputError(f"{entry} holds some of the model's inputs, but not {lacking}")
        return _in_turn(found) if found else None

    def one_input(self, tensor: Tensor, path: Path) -> Dataset:
        if path.is_dir():
            entries = [entry for entry in _tensor_files(path) if entry.stem.lower() not in _LABEL_STEMS]
            if not entries:
                raise InputError(f"{path} holds no file that ends in one of {', '.join(SUFFIXES)}")
            return _in_turn({entry: self.one_input(tensor, entry) for entry in entries})
        count, is_batch = self._count(tensor, self._open(tensor, path))

        def samples() -> Iterator[Sample]:
            stored = self._open(tensor, path)
            place = f"input '{tensor.name}' ({stored.place})"
            for piece in stored.pieces(tensor.type.size):
                if not self.quantize:
                    value = convert(piece, tensor.dtype, place)
                else:
                    value = (whole_values if tensor in self.unscaled else quantize_values)(
                        piece, tensor, place
                    )
                yield {tensor.name: value.reshape(tensor.shape)}

        return Dataset(count, samples, is_batch)

    def _open(self, tensor: Tensor, path: Path) -> StoredArray:
        is_real = self.quantize and not (tensor.dtype.is_float or tensor in self.unscaled)
        return open_array(path, tensor.name, None if is_real else tensor.dtype)

    def _count(self, tensor: Tensor, stored: StoredArray) -> tuple[int, bool]:
        count, rest = divmod(stored.size, max(tensor.type.size, 1))
        if not stored.size:
            raise InputError(f"{stored.place} holds no values")
        if stored.has_shape:
            if tensor.shape in (stored.shape, stored.shape[1:]):
                return count, stored.shape != tensor.shape
            # Samples of a model with a batch of one are often stacked along that axis itself.
            could_be_many = tensor.shape[:1] == (1,) and stored.shape[1:] == tensor.shape[1:]
            fault = f"must have shape {list(tensor.shape)}, but {stored.place} has {list(stored.shape)}"
        else:
            if (count, rest) == (1, 0) and not self.many:
                return 1, False
            could_be_many = not rest
            fault = f"has {tensor.type.size:,} values ({tensor.type}), but {stored.place} has {stored.size:,}"
        if count == 1 and could_be_many:
            return 1, True
        # A table of exactly one sample was accepted above. At any other size, a doubtful layout is refused.
        size, width = max(tensor.type.size, 1), stored.row_length or 0
        if stored.ambiguity:
            raise InputError(f"{stored.place} is ambiguous: {stored.ambiguity}")
        if width > size and width % size:
            raise InputError(
                f"input '{tensor.name}' has {size:,} values, but each row of {stored.place} has {width:,}; "
                "remove any column of labels or row numbers"
            )
        as_float32 = self._float32_reading(tensor, stored)
        if could_be_many and self.many:
            if as_float32 and _looks_like_float32(stored):
                warnings.warn(
                    f"{stored.place} is read as {_samples(count, tensor.dtype)}, but its bytes look like "
                    f"float32 values; {as_float32}",
                    stacklevel=1,
                )
            return count, True
        advice = f"; if those are {count:,} samples, add --dataset" if could_be_many else ""
        raise InputError(f"input '{tensor.name}' {fault}{advice}{as_float32 and f'; {as_float32}'}")

    def _float32_reading(self, tensor: Tensor, stored: StoredArray) -> str:
        """Advice for a memory image whose length is also a whole number of float32 samples."""
        itemsize = tensor.dtype.numpy.itemsize
        count, rest = divmod(stored.size * itemsize, 4 * max(tensor.type.size, 1))
        if not stored.is_raw or rest or itemsize >= 4 or (self.quantize and not tensor.dtype.is_float):
            return ""
        options = "--quantize-input --dataset" if count > 1 and not self.many else "--quantize-input"
        remedy = "save it as .npy" if tensor.dtype.is_float else f"add {options}"
        return f"if it holds {_samples(count, 'float32')}, {remedy}"


def _samples(count: int, dtype: object) -> str:
    return f"one {dtype} sample" if count == 1 else f"{count:,} {dtype} samples"


def _looks_like_float32(stored: StoredArray) -> bool:
    """Narrower values that are read as float32 have exponents from all over its range. Real data has few."""
    bits = next(stored.pieces(4096)).view("<u4") & 0x7FFF_FFFF
    exponents = (bits[bits != 0] >> 23).astype(int) - 127
    return bool(exponents.size) and exponents.min() >= -64 and exponents.max() <= 32


def _lacking_inputs(stems: Mapping[str, str], sample: Path) -> list[str]:
    """The inputs that a sample's folder or .npz lacks. If it has none of them, it is not a sample."""
    held: set[str] = set()
    if sample.is_dir():
        present = {entry.stem for entry in _tensor_files(sample)}
        held = {name for name, stem in stems.items() if stem in present}
    elif sample.suffix.lower() == ".npz":
        held = stems.keys() & numpy_files.npz_names(sample)
    return [name for name in stems if name not in held] if held else []


def _tensor_files(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.suffix.lower() in SUFFIXES]


def visible_entries(folder: Path) -> list[Path]:
    """The entries of a folder that are not hidden, in natural order."""
    try:
        visible = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as cause:
        raise InputError(f"cannot read {folder}: {cause.strerror}") from cause
    return sorted(visible, key=lambda entry: files.natural_order(entry.name))


def _side_by_side(parts: Sequence[Dataset]) -> Dataset:
    counts = [part.count for part in parts]
    if len(set(counts)) > 1:
        raise InputError(f"the inputs hold different numbers of samples: {counts}")

    def samples() -> Iterator[Sample]:
        for pieces in zip(*parts, strict=True):
            yield {name: value for piece in pieces for name, value in piece.items()}

    return Dataset(counts[0], samples, any(part.is_batch for part in parts), parts[0].files)


def _in_turn(parts: Mapping[Path, Dataset]) -> Dataset:
    origins = tuple(path for path, part in parts.items() for _ in range(part.count))
    return Dataset(len(origins), lambda: itertools.chain.from_iterable(parts.values()), True, origins)
