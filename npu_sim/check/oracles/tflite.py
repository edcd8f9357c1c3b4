"""The TFLite runtimes as oracles: tflite-micro, LiteRT and tflite-runtime.

Each runs in its own process, which may abort. LiteRT shows inner tensors through a copy of the file that
lists them as outputs. With XNNPACK the unchanged file runs too, and if the two disagree, only its outputs
are shown for that step.
"""

import contextlib
import json
import math
import os
import platform
import struct
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npu_sim.check.oracles import tflite_worker
from npu_sim.check.oracles.base import Oracle, OracleInfo
from npu_sim.errors import InputError, UnavailableError
from npu_sim.extras import missing_extra
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.formats.tflite.container import ModelFile, parse
from npu_sim.formats.tflite.operators.custom import DETECTION_KIND
from npu_sim.formats.tflite.reader import entry_point
from npu_sim.formats.values import bind_inputs
from npu_sim.model import Model, PathLike

KERNELS = ("reference", "optimised", "xnnpack")
_OUTPUTS_SLOT = 8
"""Where a SubGraph's table of fields points to its outputs."""
_LOG_BYTES = 300
_ARENA_SLACK = 1 << 22


class _Worker:
    """A runtime with one model loaded, in its own process."""

    def __init__(self, name: str, python: str, model: bytes, setup: Mapping[str, Any]) -> None:
        self._name, self._setup = name, setup
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [python, tflite_worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
            )
        except OSError as cause:
            self._log.close()
            raise UnavailableError(f"cannot start {python} for {name}: {cause.strerror}") from cause
        reply = self.ask({"model": np.frombuffer(model, np.uint8), "setup": json.dumps(setup)})
        self.version, self.numpy_version = reply["version"].item(), reply["numpy"].item()

    def ask(self, request: dict[str, Any]) -> dict[str, np.ndarray]:
        assert self._process.stdin
        assert self._process.stdout
        if self._log.closed:
            raise UnavailableError(f"{self._name} has been closed")
        try:
            tflite_worker.send(self._process.stdin, request)
            reply = tflite_worker.receive(self._process.stdout)
        except (EOFError, OSError):
            reply = {"error": np.array("its process ended")}
        if "missing" in reply or "error" in reply:
            error = self._failure(reply)
            self.close()
            raise error
        return reply

    def close(self) -> None:
        self._process.kill()
        self._log.close()
        with contextlib.suppress(OSError), self._process:  # This closes the pipes, and waits.
            pass

    def _failure(self, reply: Mapping[str, np.ndarray]) -> UnavailableError:
        if "missing" in reply and self._setup["runtime"] == "micro":
            return missing_extra(self._name, "tflm")
        if "missing" in reply:
            python = self._process.args[0]  # type: ignore[index]
            return UnavailableError(
                f"{python!s} cannot import {self._name}: {reply['missing']}. "
                "Name the Python of an environment that has it; tflite-runtime 2.14 needs NumPy 1"
            )
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
        raised, printed = reply["error"].item()[:_LOG_BYTES], self._log.read().decode(errors="replace")
        said = " ".join(f"{raised.rstrip('.')}. {printed}".split())
        return UnavailableError(f"{self._name} cannot run this model: {said}")


class _FileOracle(Oracle):
    """What the runtimes share: the file, and the graph's names for its tensors."""

    def __init__(self, model: Model, name: str) -> None:
        if model.format != "tflite" or model.path is None:
            raise UnavailableError(f"{name} runs .tflite files only, and {model.name} is not one")
        self._graph, self._content = model.graph, read_model_bytes(model.path)
        self._file = parse(self._content, str(model.path))
        self._main = self._file.subgraphs[0]
        if entry_point(self._file, model.options.function) is not self._main:
            raise UnavailableError(f"{name} is run on a file's first signature only")
        pairs = zip(model.graph.outputs, self._main.outputs, strict=True)
        self._outputs = {ours.name: theirs.index for ours, theirs in pairs}
        made = (tensor for node in model.graph.nodes for tensor in node.outputs)
        self._shown = {
            tensor.name: tensor.origin.index
            for tensor in made
            if tensor.origin and tensor.origin.index is not None
        } | self._outputs
        self._shapes = {tensor.name: tensor.shape for tensor in model.graph.tensors()}
        self._workers: list[_Worker] = []

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._step(self._workers[0], self._shown, inputs)

    def reset(self) -> None:
        for worker in self._workers if self._graph.states else ():
            worker.ask({"reset": True})

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _step(
        self, worker: _Worker, names: Mapping[str, int], inputs: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        values = bind_inputs(self._graph, inputs)
        reply = worker.ask({str(at): np.array(value, order="C") for at, value in enumerate(values)})
        results = {
            name: value.reshape(self._shapes[name]) if value.size == math.prod(self._shapes[name]) else value
            for name, value in zip(names, reply.values(), strict=True)
        }
        self._clear_unwritten_detections(results, names)
        return results

    def _clear_unwritten_detections(self, results: dict[str, np.ndarray], names: Mapping[str, int]) -> None:
        """The kernel leaves the rows after its last detection as an earlier run wrote them."""
        named = {index: name for name, index in names.items()}
        for operator in (each for each in self._main.operators if each.kind == DETECTION_KIND):
            *tables, count = (named.get(tensor.index) for tensor in operator.outputs)
            for name in filter(None, tables):
                if count and results[name].ndim > 1:
                    results[name] = results[name].copy()
                    results[name][:, int(results[count].flat[0]) :] = 0


class TfliteMicro(_FileOracle):
    """tflite-micro's reference kernels, with every tensor kept."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, "tflite-micro")
        if is_resized(model):
            raise UnavailableError("tflite-micro runs a model only with the shapes that its file states")
        setup = {
            "runtime": "micro",
            "distribution": "tflite-micro",
            "arguments": {"arena_bytes": _arena_bytes(self._file)},
            "wanted": list(self._shown.values()),
        }
        self._workers.append(_Worker("tflite-micro", sys.executable, self._content, setup))
        self.info = OracleInfo("tflite-micro", self._workers[0].version, {"kernels": "reference"})


class _Interpreter(_FileOracle):
    """Inner tensors are shown by listing them as outputs, which XNNPACK honours too.

    That could stop XNNPACK from fusing layers. So the unchanged file runs alongside and gives the outputs,
    and a step on which the two disagree shows no inner tensors.
    """

    def __init__(self, model: Model, name: str, package: str, kernels: str, python: str) -> None:
        super().__init__(model, name)
        if kernels not in KERNELS:
            raise InputError(f"the kernels must be one of {', '.join(KERNELS)}, not {kernels!r}")
        shapes = [tensor.shape for tensor in model.graph.inputs]
        setup = {
            "runtime": "lite",
            "distribution": package,
            "arguments": {"package": package, "kernels": kernels, "shapes": shapes},
        }
        runs = [(_with_outputs(self._content, list(self._shown.values())), self._shown)]
        if kernels == "xnnpack":
            runs.append((self._content, self._outputs))
        try:
            for content, names in runs:
                self._workers.append(_Worker(name, python, content, setup | {"wanted": list(names.values())}))
        except UnavailableError:
            self.close()
            raise
        first = self._workers[0]
        settings = {
            "kernels": kernels,
            "threads": 1,
            "processor": platform.machine(),
            "numpy": first.numpy_version,
        }
        self.info = OracleInfo(name, first.version, settings)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        shown = super().run(inputs)
        if len(self._workers) == 1:
            return shown
        outputs = self._step(self._workers[1], self._outputs, inputs)
        agree = all(value.tobytes() == shown[name].tobytes() for name, value in outputs.items())
        return shown if agree else outputs


class LiteRT(_Interpreter):
    """`kernels` is one of KERNELS. LiteRT's own default is XNNPACK."""

    def __init__(self, model: Model, kernels: str = "xnnpack") -> None:
        super().__init__(model, "LiteRT", "ai_edge_litert", kernels, sys.executable)


class TfliteRuntime(_Interpreter):
    """LiteRT's predecessor, in this Python or in the one that `python` names."""

    def __init__(self, model: Model, python: PathLike | None = None, kernels: str = "reference") -> None:
        super().__init__(
            model, "tflite-runtime", "tflite_runtime", kernels, os.fspath(python or sys.executable)
        )


def litert_only_operator(model: Model) -> str | None:
    """Sparse weights, or detection on quantised inputs or with outputs whose shapes the kernel must set."""
    if model.path is None:
        return None
    for operator in parse(read_model_bytes(model.path), str(model.path)).subgraphs[0].operators:
        inputs = list(filter(None, operator.inputs))
        if any(tensor.sparsity for tensor in inputs):
            return "sparse weights"
        if operator.kind == DETECTION_KIND and (
            any(tensor.type_name != "FLOAT32" for tensor in inputs) or not operator.outputs[0].shape
        ):
            return f"form of {DETECTION_KIND}"
    return None


def is_resized(model: Model) -> bool:
    """Whether a TFLite model was loaded with other input shapes than its file states."""
    if not (model.path and model.options.shapes):
        return False
    file = parse(read_model_bytes(model.path), str(model.path))
    stated = entry_point(file, model.options.function).inputs
    return [tensor.shape for tensor in model.graph.inputs] != [tensor.shape for tensor in stated]


def _with_outputs(content: bytes, indices: Sequence[int]) -> bytes:
    """The same file, with a new list of outputs appended for its first subgraph."""
    table = schema.Model.GetRootAs(content, 0).Subgraphs(0)._tab
    if not table.Offset(_OUTPUTS_SLOT):
        return content
    field, listed = table.Pos + table.Offset(_OUTPUTS_SLOT), list(dict.fromkeys(indices))
    patched = bytearray(content + bytes(-len(content) % 4))
    struct.pack_into("<I", patched, field, len(patched) - field)
    return bytes(patched + struct.pack(f"<I{len(listed)}i", len(listed), *listed))


def _arena_bytes(file: ModelFile) -> int:
    """Room for every tensor at once, and for an int64 scratch value beside each element."""
    tensors = [tensor for subgraph in file.subgraphs for tensor in subgraph.tensors]
    elements = sum(math.prod(tensor.shape) for tensor in tensors)
    return min(12 * elements + 1024 * len(tensors) + _ARENA_SLACK, (1 << 31) - 1)
