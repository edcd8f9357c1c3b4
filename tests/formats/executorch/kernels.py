"""Runs a file of one kernel call. An array is an input of the method, unless it is `Stored`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import npu_sim
from tests.formats.executorch.programs import PteWriter


@dataclass
class Stored:
    data: np.ndarray


def kernel_file(kind, arguments, like):
    """The file's content and its inputs. Its outputs have the types of the arrays in `like`."""
    writer, inputs = PteWriter(), {}

    def index(value):
        if isinstance(value, Stored):
            return writer.constant(value.data)
        if isinstance(value, np.ndarray):
            inputs[tensor := writer.tensor(value.shape, value.dtype.name)] = value
            return tensor
        if isinstance(value, str):
            return writer.add("String", value=value)
        if not isinstance(value, list):
            return writer.scalar(value)
        if any(isinstance(item, float) for item in value):
            return writer.add("DoubleList", value=value)
        items = [-1 if item is None else index(item) for item in value]
        if all(isinstance(item, int) for item in value):
            return writer.add("IntList", value=items)
        return writer.add("OptionalTensorList" if -1 in items else "TensorList", value=items)

    given = [index(value) for value in arguments]
    outputs = [writer.tensor(each.shape, each.dtype.name) for each in like]
    returned = writer.add("TensorList", value=outputs) if len(outputs) > 1 else outputs[0]
    takes_list = kind.startswith(("aten::split", "aten::unbind"))
    writer.call(kind, *given, *([returned] if takes_list else outputs), returned)
    return writer.content(list(inputs), outputs), list(inputs.values())


def run_kernel(kind, arguments, like):
    content, inputs = kernel_file(kind, arguments, like)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.pte")).write_bytes(content)
        model = npu_sim.load(path)
    named = {each.name: value for each, value in zip(model.inputs, inputs, strict=True)}
    return list(npu_sim.evaluate(model, named).values())
