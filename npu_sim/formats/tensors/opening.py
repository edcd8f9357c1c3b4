"""Chooses the reader for a tensor file by its name."""

from dataclasses import replace
from pathlib import Path

from npu_sim import files
from npu_sim.errors import InputError
from npu_sim.formats.tensors import numpy_files, text_files
from npu_sim.formats.tensors.stored import StoredArray, in_memory, streamed
from npu_sim.ir import DType

_RAW = (".bin", ".raw")
_TABLES = (".csv", ".tsv", ".txt")
_C_SOURCE = (".h", ".hpp", ".c", ".cc", ".cpp", ".inc")
SUFFIXES = (".npy", ".npz", *_RAW, *_TABLES, *_C_SOURCE, ".json")

LABEL_NAMES = ("labels", "label", "y")
"""What an .npz calls the array of classes beside its inputs."""


def open_array(path: Path, name: str, dtype: DType | None) -> StoredArray:
    """The tensor `name` from a file. `dtype` is the quantised type of its values, or None for real values."""
    suffix, place = path.suffix.lower(), str(path)
    if not path.is_file():
        raise InputError(f"cannot read {path}: no such file")
    files.note_source(path)
    if suffix == ".npy":
        return numpy_files.open_npy(path)
    if suffix == ".npz":
        return numpy_files.open_npz(path, _member(path, name))
    if suffix in _RAW:
        length = path.stat().st_size
        element = text_files.raw_type(length, dtype, place)
        image = streamed(place, lambda: path.open("rb"), element, (length // element.itemsize,), False)
        return replace(image, is_raw=True)
    if suffix in _TABLES:
        return text_files.read_csv(path, dtype)
    if suffix in _C_SOURCE:
        return in_memory(place, text_files.read_c_array(path, name, dtype), has_shape=False)
    if suffix == ".json":
        return in_memory(place, text_files.read_tosa_json(path))
    raise InputError(f"cannot tell the format of {path}: its name must end in one of {', '.join(SUFFIXES)}")


def _member(path: Path, name: str) -> str:
    names = numpy_files.npz_names(path)
    candidates = [name] if name in names else [each for each in names if each not in LABEL_NAMES]
    if len(candidates) != 1:
        raise InputError(f"{path} must hold one array, or one named '{name}', not {names}")
    return candidates[0]
