"""Runs one TFLite runtime in a process of its own, because they abort on what they dislike.

This file is run as a script, perhaps by another Python with NumPy 1, so it imports nothing of npu-sim.
Every message is a length and an .npz archive. The first holds the model; each later one holds inputs,
or asks for a reset.
"""

import functools
import importlib
import importlib.metadata
import io
import json
import os
import sys
from typing import IO, Any

import numpy as np

_LENGTH_BYTES = 8
_RESOLVERS = {
    "reference": "BUILTIN_REF",
    "optimised": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "xnnpack": "AUTO",
}


def send(stream: IO[bytes], arrays: "dict[str, Any]") -> None:
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    stream.write(archive.tell().to_bytes(_LENGTH_BYTES, "little") + archive.getvalue())
    stream.flush()


def receive(stream: IO[bytes]) -> "dict[str, np.ndarray]":
    """Raises EOFError if the other side has gone."""
    length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    content = stream.read(length) if length < 1 << 40 else b""
    if not content or len(content) < length:
        raise EOFError
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        return dict(archive)


class Micro:
    def __init__(self, model: bytes, arena_bytes: int) -> None:
        runtime = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
        keep_all = runtime.InterpreterConfig.kPreserveAllTensors
        self._interpreter = runtime.Interpreter.from_bytes(model, None, arena_bytes, keep_all)

    def run(self, inputs: "list[np.ndarray]", wanted: "list[int]") -> "list[np.ndarray]":
        for position, value in enumerate(inputs):
            self._interpreter.set_input(value, position)
        self._interpreter.invoke()
        return [np.array(self._interpreter.GetTensor(index, 0)["tensor_data"]) for index in wanted]


class Lite:
    """LiteRT, or its predecessor tflite-runtime. Only the model's outputs can be wanted."""

    def __init__(self, model: bytes, package: str, kernels: str, shapes: "list[list[int]]") -> None:
        runtime = importlib.import_module(f"{package}.interpreter")
        resolver = runtime.OpResolverType[_RESOLVERS[kernels]]
        self._interpreter = runtime.Interpreter(
            model_content=model, num_threads=1, experimental_op_resolver_type=resolver
        )
        self._inputs = self._interpreter.get_input_details()
        for details, shape in zip(self._inputs, shapes):  # noqa: B905
            if list(details["shape"]) != shape:
                self._interpreter.resize_tensor_input(details["index"], shape)
        self._interpreter.allocate_tensors()

    def run(self, inputs: "list[np.ndarray]", wanted: "list[int]") -> "list[np.ndarray]":
        for details, value in zip(self._inputs, inputs):  # noqa: B905
            self._interpreter.set_tensor(details["index"], value)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in wanted]


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    first = receive(requests)
    setup = json.loads(first["setup"].item())
    kind = {"micro": Micro, "lite": Lite}[setup["runtime"]]
    start = functools.partial(kind, first["model"].tobytes(), **setup["arguments"])
    runtime = start()
    send(replies, {"version": importlib.metadata.version(setup["distribution"]), "numpy": np.__version__})
    while True:
        request = receive(requests)
        if "reset" in request:
            runtime, results = start(), []
        else:
            results = runtime.run(list(request.values()), setup["wanted"])
        send(replies, {str(position): value for position, value in enumerate(results)})


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The runtimes print.
    try:
        _serve(sys.stdin.buffer, replies)
    except EOFError:
        pass
    except Exception as error:
        send(replies, {"missing" if isinstance(error, ImportError) else "error": f"{error}"})


if __name__ == "__main__":
    main()
