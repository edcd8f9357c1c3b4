"""A test folder of Arm's TOSA tools: `desc.json`, which names a graph and a file for each tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from npu_sim import files, limits
from npu_sim.errors import InputError
from npu_sim.formats.tensors.numpy_files import save_npy
from npu_sim.formats.tensors.opening import open_array
from npu_sim.formats.tosa.document import read_json
from npu_sim.ir import Graph


@dataclass(frozen=True)
class TosaTest:
    model_path: Path
    input_files: Mapping[str, Path]
    output_files: Mapping[str, str]
    """A plain file name for each output."""
    expected_failure: bool
    """Whether the graph is illegal on purpose."""

    def read_inputs(self, graph: Graph | None = None) -> dict[str, np.ndarray]:
        """Older tools stored a scalar with the shape [1]; given the graph, it gets its own shape back."""
        values = {name: self.read_input(name) for name in self.input_files}
        scalars = {tensor.name for tensor in graph.inputs if not tensor.shape} if graph else set()
        return {name: v.reshape(()) if name in scalars and v.size == 1 else v for name, v in values.items()}

    def read_input(self, name: str) -> np.ndarray:
        """A suite in JSON form still names .npy files, and holds a .json beside where each would be."""
        if name not in self.input_files:
            raise InputError(f"the test of {self.model_path} names no file for '{name}'")
        path = self.input_files[name]
        for candidate in (path, path.parent / f"{path.stem}.json"):
            if candidate.is_file():
                stored = open_array(candidate, name, None)
                limits.check_shape(name, stored.shape)
                return next(stored.pieces(max(stored.size, 1)), np.empty(0)).reshape(stored.shape)
        raise InputError(
            f"input '{name}' is missing: there is no {path}. "
            "If the test was generated lazily, tosa_verif_run_tests writes its data"
        )

    def output_paths(self, folder: Path) -> dict[str, Path]:
        return {name: folder / file for name, file in self.output_files.items()}

    def write_outputs(self, outputs: Mapping[str, np.ndarray], folder: Path) -> dict[str, Path]:
        for name in self.output_files:
            if name not in outputs:
                raise InputError(f"the test names the output '{name}', but the model has {list(outputs)}")
        paths = self.output_paths(folder)
        for name, path in paths.items():
            save_npy(path, outputs[name])
        return paths


def find_test(path: Path) -> TosaTest | None:
    """The test that `path` describes or is the folder of; None if it is something else, such as a model."""
    if path.is_dir():
        return read_test(path / "desc.json") if (path / "desc.json").is_file() else None
    is_description = (
        path.suffix.lower() == ".json" and path.is_file() and b'"tosa_file"' in files.read_bytes(path)
    )
    return read_test(path) if is_description else None


def read_test(path: Path) -> TosaTest:
    description = read_json(path)
    if not isinstance(description, dict) or not isinstance(description.get("tosa_file"), str):
        raise InputError(f"{path} must name its graph in 'tosa_file'")
    inputs = {name: path.parent / file for name, file in _files(path, description, "ifm").items()}
    outputs = _files(path, description, "ofm")
    for name, file in outputs.items():
        if file in ("", "..") or PurePosixPath(file.replace("\\", "/")).name != file or "\0" in file:
            raise InputError(f"{path}: the file of output '{name}' must be a plain name, not {file!r}")
    if len(set(outputs.values())) < len(outputs):
        raise InputError(f"{path}: each output must have a file of its own, not {list(outputs.values())}")
    failing = bool(description.get("expected_failure"))
    return TosaTest(path.parent / description["tosa_file"], inputs, outputs, failing)


def _files(path: Path, description: dict[str, Any], role: str) -> dict[str, str]:
    names, listed = (description.get(f"{role}_{part}", []) for part in ("name", "file"))
    are_lists = isinstance(names, list) and isinstance(listed, list) and len(names) == len(listed)
    if not are_lists or not all(isinstance(item, str) for item in names + listed):
        raise InputError(f"{path}: '{role}_name' and '{role}_file' must be equally long lists of strings")
    return dict(zip(names, listed, strict=True))
