"""Chooses the reader for a model file."""

import importlib
from pathlib import Path
from types import ModuleType

from npu_sim.errors import ModelError
from npu_sim.formats.model_file import C_SUFFIXES, embedded_model, is_c_source
from npu_sim.formats.options import LoadOptions
from npu_sim.ir import Graph

_FORMATS = {
    ".tosa": "tosa",
    ".json": "tosa",
    ".tflite": "tflite",
    ".onnx": "onnx",
    ".mlmodelc": "mil",
    ".mlpackage": "mil",
    ".mil": "mil",
    ".pte": "executorch",
    ".bpte": "executorch",
    ".npz": "vela",
}


def format_of(path: Path) -> str:
    if not path.exists():
        raise ModelError(f"cannot read {path}: no such file or folder")
    suffix = path.resolve().suffix if path.is_dir() else path.suffix
    if is_c_source(path):
        return embedded_model(path).format
    if suffix.lower() not in _FORMATS:
        raise ModelError(
            f"cannot tell the format of {path}: its name must end in one of {', '.join(_FORMATS)}, "
            f"or for a C array {', '.join(C_SUFFIXES)}"
        )
    return _FORMATS[suffix.lower()]


def read_graph(path: Path, options: LoadOptions) -> Graph:
    return _reader(format_of(path)).read(path, options)


def default_arithmetic(format_name: str) -> str | None:
    """None for a format whose files state their own rounding."""
    return getattr(_reader(format_name), "DEFAULT_ARITHMETIC", None)


def _reader(format_name: str) -> ModuleType:
    """Each format is a package with a `reader.read`, imported only when needed."""
    return importlib.import_module(f"npu_sim.formats.{format_name}.reader")
