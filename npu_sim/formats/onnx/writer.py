"""Writes a graph as an ONNX model, in which every tensor keeps its name."""

from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from npu_sim.files import write_file
from npu_sim.formats.onnx.export import elementwise, structure, windows  # noqa: F401  (They fill EXPORTS.)
from npu_sim.formats.onnx.export.emitter import OnnxEmitter, value_info
from npu_sim.ir import Graph
from npu_sim.ir.ops.interpreter import require_runnable

OPSET = 18
_IR_VERSION = 8


def write(graph: Graph, path: Path) -> None:
    write_file(path, export(graph).SerializeToString())


def export(graph: Graph) -> onnx.ModelProto:
    """A state becomes an input that defaults to its initial value, and an output after the graph's own."""
    require_runnable(graph)
    updates = [f"{state.tensor.name}:next" for state in graph.states]
    out = OnnxEmitter([*(tensor.name for tensor in graph.tensors()), *updates])
    inputs = [*graph.inputs, *(state.tensor for state in graph.states)]
    values = out.graph(graph, [out.declare(tensor.name, tensor.dtype) for tensor in inputs], keep_names=True)
    out.refusals.raise_if_any(f"cannot export '{graph.name}' to ONNX")
    names = [*(tensor.name for tensor in graph.outputs), *updates]
    results = dict(zip(names, zip(values, graph.results, strict=True), strict=True))
    body = helper.make_graph(
        [],
        graph.name or "main",
        [value_info(tensor.name, tensor) for tensor in inputs],
        [value_info(out.named(value, name), tensor) for name, (value, tensor) in results.items()],
        [*out.initializers, *(numpy_helper.from_array(s.initial, s.tensor.name) for s in graph.states)],
    )
    body.node.extend(out.nodes)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="npu-sim")
