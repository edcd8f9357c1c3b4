"""What a model file itself lists, for a model that cannot be lowered to a graph."""

from dataclasses import dataclass, field
from pathlib import Path

from npu_sim.formats.detect import format_of
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.formats.open_shapes import OPEN
from npu_sim.ir import Layer, Shape


@dataclass(frozen=True)
class DeclaredTensor:
    name: str
    dtype: str
    shape: Shape
    """With -1 for an extent that the file leaves open."""


@dataclass(frozen=True)
class Outline:
    format: str
    inputs: list[DeclaredTensor] = field(default_factory=list)
    outputs: list[DeclaredTensor] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)


def outline_of(path: Path, function: str | None = None) -> Outline:
    """The lists are empty for formats other than TFLite and ONNX, whose refusals name their layers."""
    format_name = format_of(path)
    if format_name == "tflite":
        return _of_tflite(path, function)
    return _of_onnx(path) if format_name == "onnx" else Outline(format_name)


def _of_tflite(path: Path, function: str | None) -> Outline:
    from npu_sim.formats.tflite.container import parse
    from npu_sim.formats.tflite.reader import entry_point, layer_of

    main = entry_point(parse(read_model_bytes(path), str(path)), function)
    inputs, outputs = (
        [DeclaredTensor(each.name, each.type_name.lower(), each.signature) for each in side]
        for side in (main.inputs, main.outputs)
    )
    return Outline("tflite", inputs, outputs, list(map(layer_of, main.operators)))


def _of_onnx(path: Path) -> Outline:
    from npu_sim.formats.onnx.file import load_proto, type_name
    from npu_sim.formats.onnx.nodes import layer_of, text

    graph = load_proto(path).graph
    stored = {tensor.name for tensor in graph.initializer}
    inputs, outputs = (
        [
            DeclaredTensor(
                text(each.name),
                type_name(each.type.tensor_type.elem_type).lower(),
                tuple(axis.dim_value or OPEN for axis in each.type.tensor_type.shape.dim),
            )
            for each in side
            if each.name not in stored
        ]
        for side in (graph.input, graph.output)
    )
    return Outline("onnx", inputs, outputs, [layer_of(*each) for each in enumerate(graph.node)])
