"""Arm's TOSA reference model as an oracle."""

import importlib.metadata
import importlib.util
import json
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from npu_sim import files
from npu_sim.check.oracles.base import Oracle, OracleInfo
from npu_sim.errors import UnavailableError, UnsupportedError
from npu_sim.extras import missing_extra
from npu_sim.formats.tosa import writer
from npu_sim.formats.tosa.document import Document, open_document
from npu_sim.formats.tosa.fields import Buffer
from npu_sim.formats.tosa.legalize import legalize
from npu_sim.formats.tosa.scopes import Scopes
from npu_sim.formats.tosa.side_file import STORED_AS
from npu_sim.ir import Tensor
from npu_sim.model import Model

_OUTCOMES = {1: "finds the result unpredictable", 2: "rejects the graph"}
_BLOCKS_SLOT, _OUTPUTS_SLOT = 1, 4


def tosa_tool(name: str) -> Path:
    """A file that tosa-tools ships, or else a program of that name on PATH."""
    package = importlib.util.find_spec("tosa_tools")
    folders = package.submodule_search_locations or [] if package else []
    for candidate in [*(Path(folder, "bin", name) for folder in folders), shutil.which(name)]:
        if candidate and Path(candidate).is_file():
            return Path(candidate)
    raise missing_extra(f"Arm's {name} (tosa-tools)", "tosa")


class TosaReference(Oracle):
    """A TOSA 1.0 file is run as it is, with more outputs listed; any other model as `save` would write it."""

    def __init__(self, model: Model) -> None:
        self._program = tosa_tool("tosa_reference_model")
        self._graph = model.graph
        self._directory = tempfile.TemporaryDirectory(prefix="npu-sim-")
        self._folder = Path(self._directory.name)
        self._steps = 0
        try:
            is_direct = self._prepare(model)
        except BaseException:
            self.close()
            raise
        self.info = OracleInfo(
            "tosa-ref", self._version(), {"graph": "original" if is_direct else "converted"}
        )

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for position, tensor in enumerate(self._graph.inputs):
            stored = STORED_AS.get(tensor.dtype, tensor.dtype)
            np.save(
                self._folder / f"ifm{position}.npy", np.asarray(inputs[tensor.name]).astype(stored.numpy, "C")
            )
        from_files = (
            f"--initialize_variable_tensor_from_numpy={int(self._steps > 0 and bool(self._graph.states))}"
        )
        self._call([self._program, "--test_desc=desc.json", "--tosa_level=NONE", from_files])
        self._steps += 1
        return {tensor.name: self._result(tensor, name) for tensor, name in self._shown.items()}

    def reset(self) -> None:
        self._steps = 0

    def close(self) -> None:
        self._directory.cleanup()

    def _prepare(self, model: Model) -> bool:
        graph, original = model.graph, _runnable_original(model)
        inner = [tensor for node in graph.nodes for tensor in node.outputs if tensor.origin]
        if original:
            content = original.content or self._compiled(model)
            names = {tensor: tensor.origin.name for tensor in inner if tensor.origin}
            names |= dict(zip(graph.outputs, original.entry(None)["outputs"], strict=True))
            variables = list(original.variables)
        else:
            try:
                legal, holders = legalize(graph)
            except UnsupportedError as cause:
                raise UnavailableError(f"tosa_reference_model cannot run {model.name}: {cause}") from cause
            content = writer.to_binary(legal)
            names = {tensor: holders[tensor].name for tensor in inner + graph.outputs if tensor in holders}
            variables = [state.tensor.name for state in legal.states]
        self._shown, self._outputs = names, list(dict.fromkeys(names.values()))
        files.write_file(self._folder / "graph.tosa", _with_outputs(content, self._outputs))
        description: dict[str, object] = {"tosa_file": "graph.tosa"}
        inputs = [tensor.name for tensor in graph.inputs]
        for role, listed in {"ifm": inputs, "ofm": self._outputs, "variable": variables}.items():
            description[f"{role}_name"] = listed
            description[f"{role}_file"] = [f"{role}{position}.npy" for position in range(len(listed))]
        files.write_file(self._folder / "desc.json", json.dumps(description))
        return original is not None

    def _compiled(self, model: Model) -> bytes:
        assert model.path
        files.write_file(self._folder / "source.json", files.read_text(model.path))
        self._call([tosa_tool("flatc"), "--binary", tosa_tool("tosa.fbs"), "source.json"])
        return files.read_bytes(self._folder / "source.tosa")

    def _result(self, tensor: Tensor, name: str) -> np.ndarray:
        path = self._folder / f"ofm{self._outputs.index(name)}.npy"
        try:
            value = np.load(path).reshape(tensor.shape).astype(tensor.dtype.numpy)
        except (OSError, ValueError, EOFError) as cause:
            raise UnavailableError(f"tosa_reference_model gave no usable '{name}': {cause}") from cause
        return tensor.origin.to_file(value) if tensor.origin and tensor not in self._graph.outputs else value

    def _version(self) -> str:
        try:
            return f"tosa-tools {importlib.metadata.version('tosa-tools')}"
        except importlib.metadata.PackageNotFoundError:
            return self._call([self._program, "--version"]).strip()

    def _call(self, command: Sequence[Path | str]) -> str:
        name = Path(command[0]).name
        try:
            done = subprocess.run(
                command, cwd=self._folder, capture_output=True, text=True, errors="replace", check=False
            )
        except OSError as cause:
            raise UnavailableError(f"cannot start {command[0]}: {cause.strerror}") from cause
        if done.returncode:
            outcome = _OUTCOMES.get(done.returncode) if command[0] == self._program else None
            said = " ".join((done.stderr + done.stdout).strip().splitlines()[:2])[:600]
            raise UnavailableError(f"{name} {outcome or f'failed with status {done.returncode}'}: {said}")
        return done.stdout


def _runnable_original(model: Model) -> Document | None:
    """The model's own file, if the reference model can read it."""
    if model.format != "tosa" or not model.path or model.options.function or model.options.tosa_version:
        return None
    document = open_document(model.path)
    if document.is_legacy or document.blocks[0]["name"] != "main":
        return None
    scopes, operators = Scopes(document), document.blocks[0]["operators"]
    if any(scopes.captured_by(operator) - document.variables.keys() for operator in operators):
        return None  # It no longer lets a body read the tensors around it.
    tensors = [tensor for block in document.blocks for tensor in block["tensors"]]
    return None if any(-1 in tensor["shape"] or tensor["is_unranked"] for tensor in tensors) else document


def _with_outputs(content: bytes, names: Sequence[str]) -> bytes:
    """A binary whose first block has these outputs. The list is appended, and only its offset changes."""
    buffer = Buffer(content)
    region, _ = buffer.vector(buffer.slots(0)[_BLOCKS_SLOT])
    block, _ = buffer.vector(buffer.slots(region)[_BLOCKS_SLOT])
    slot = buffer.slots(block)[_OUTPUTS_SLOT]
    patched = bytearray(content + bytes(-len(content) % 4))
    vector = len(patched)
    struct.pack_into("<I", patched, slot, vector - slot)
    patched += struct.pack("<I", len(names)) + bytes(4 * len(names))
    for position, name in enumerate(names, 1):
        entry, text = vector + 4 * position, name.encode()
        struct.pack_into("<I", patched, entry, len(patched) - entry)
        patched += struct.pack("<I", len(text)) + text + bytes(4 - len(text) % 4)
    return bytes(patched)
