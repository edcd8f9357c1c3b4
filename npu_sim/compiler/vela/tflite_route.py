"""Compiles a TFLite file with Vela in one piece. Vela itself chooses what falls back to the CPU."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from npu_sim.compiler.vela.debug_database import Position, with_source_layers
from npu_sim.compiler.vela.installation import vela_version
from npu_sim.compiler.vela.process import VelaGraph, VelaOutput, VelaRefusalError, compile_file
from npu_sim.compiler.vela.settings import VelaSettings
from npu_sim.errors import UnsupportedError
from npu_sim.ethosu.interface import with_interface
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.formats.tflite.container import IDENTIFIER, ModelFile, parse
from npu_sim.formats.tflite.reader import entry_point
from npu_sim.ir import Graph, Layer, Node
from npu_sim.model import Model

_FALLBACK = re.compile(
    r"^Warning \(supported operators\) operator: ?(\w+), ofm: ?'(.*)'\nReason: (.*)", re.MULTILINE
)
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")


def compile_tflite(model: Model, path: Path, settings: VelaSettings) -> VelaGraph:
    content = _as_loaded(model, read_model_bytes(path))
    file = parse(content, str(path))
    try:
        output, notes = compile_file(content, ".tflite", settings), tuple[str, ...]()
    except VelaRefusalError as refusal:
        failure = f"Vela {vela_version()} fails on this file ({refusal})."
        fallback = _compile_with_fewer_kinds(content, file, settings)
        if fallback is None:
            from npu_sim.compiler.vela.tosa_route import compile_in_parts, require_tosa_reader

            require_tosa_reader(settings, failure)
            note = (
                f"{failure} These are its programs for the parts that it accepts; it gives no file to flash."
            )
            return dataclasses.replace(compile_in_parts(model.graph, settings), notes=(note,))
        output, ignored = fallback
        notes = (f"{failure} This is its program with {ignored}, which your build needs too.",)
    _require_outputs(output, model.name)
    layers = _layers_by_position(file, model.graph)
    graph = with_source_layers(output.read_graph(), output.debug_database, layers)
    by_result = {
        (operator.kind, tensor.name): layers[number, operator.index]
        for number, subgraph in reversed(list(enumerate(file.subgraphs)))
        for operator in subgraph.operators
        for tensor in operator.outputs
    }
    reasons = {
        by_result[kind, name]: _in_words(kind, reason)
        for kind, name, reason in _FALLBACK.findall(output.log)
        if (kind, name) in by_result
    }
    graph = with_interface(_with_host_layers(graph, model.graph), model.graph)
    return VelaGraph(graph, reasons, notes, output)


def _as_loaded(model: Model, content: bytes) -> bytes:
    """The file, with the chosen signature as its first subgraph and the shapes and names given at load.

    The names matter where the file has none, since they identify the layers that stay on the CPU.
    """
    file = parse(content, model.name)
    main = entry_point(file, model.options.function)
    origins = {
        t.origin.index: t.origin for t in model.graph.tensors() if t.origin and t.origin.index is not None
    }
    same_shapes = [tensor.shape for tensor in main.inputs] == [tensor.shape for tensor in model.inputs]
    same_names = all(main.tensors[index].name == origin.name for index, origin in origins.items())
    if main is file.subgraphs[0] and same_shapes and same_names:
        return content
    edited, position = schema.ModelT.InitFromPackedBuf(content, 0), file.subgraphs.index(main)
    graphs = edited.subgraphs
    graphs[0], graphs[position], edited.signatureDefs = graphs[position], graphs[0], None
    for index, origin in origins.items():
        tensor = graphs[0].tensors[index]
        tensor.name, tensor.shape, tensor.shapeSignature = origin.name, list(origin.shape), None
    for buffer in edited.buffers:
        if buffer.offset > 1:  # Packing would lose what is stored behind the flatbuffer.
            buffer.data, buffer.offset = list(content[buffer.offset : buffer.offset + buffer.size]), 0
    builder = flatbuffers.Builder()
    builder.Finish(edited.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())


def _compile_with_fewer_kinds(
    content: bytes, file: ModelFile, settings: VelaSettings
) -> tuple[VelaOutput, str] | None:
    """Vela's output with as few kinds of operator forced onto the CPU as will do, and the option for that."""

    def without(kinds: Sequence[str]) -> tuple[VelaOutput, str] | None:
        option = f"--ignore-ops={','.join(kinds)}"
        with suppress(VelaRefusalError):
            return compile_file(content, ".tflite", settings, [option]), option
        return None

    ignored = list(_kinds_by_worth(file))
    if best := without(ignored):
        for kind in list(ignored):
            if (fewer := [other for other in ignored if other != kind]) and (better := without(fewer)):
                ignored, best = fewer, better
    return best


def _kinds_by_worth(file: ModelFile) -> Iterator[str]:
    """The file's builtin operators, starting with those that gain most from the NPU."""
    counts = Counter(operator.kind for subgraph in file.subgraphs for operator in subgraph.operators)
    ranked = sorted(counts, key=lambda kind: (kind not in _WEIGHTED, -counts[kind]))
    return (kind for kind in ranked if hasattr(schema.BuiltinOperator, kind))


def _require_outputs(output: VelaOutput, name: str) -> None:
    """Vela can fuse away a layer whose result is also an output, and still list that output in its file."""
    main = parse(output.content, f"Vela's file for {name}").subgraphs[0]
    written = {*main.inputs, *(tensor for operator in main.operators for tensor in operator.outputs)}
    lost = [each for each in main.outputs if each not in written and not (each.content or each.is_variable)]
    if lost:
        raise UnsupportedError(
            f"Vela {vela_version()} dropped an output of {name}: nothing in its program writes "
            f"{', '.join(repr(each.name) for each in lost)}. The model is sound, but Vela's file must not be "
            "flashed. --compiler npu-sim gives a what-if plan."
        )


def _layers_by_position(file: ModelFile, source: Graph) -> dict[Position, Layer]:
    """A tensor without a name of its own is given one at load, so the graph's layers are preferred."""
    main = {(layer.index, layer.kind): layer for layer in source.layers}
    layers = {}
    for number, subgraph in enumerate(file.subgraphs):
        for operator in subgraph.operators:
            result = operator.outputs[0] if operator.outputs else None
            name = result.name or f"tensor_{result.index}" if result else operator.kind.lower()
            own = Layer(operator.index, name, operator.kind)
            layers[number, operator.index] = own if number else main.get((own.index, own.kind), own)
    return layers


def _with_host_layers(graph: Graph, source: Graph) -> Graph:
    """What stays on the CPU keeps its name and kind in Vela's file, but not its position."""
    originals: Mapping[tuple[str, str], Layer] = {(each.name, each.kind): each for each in source.layers}
    source_bodies = {node.layer: node.bodies for node in source.nodes}

    def relabelled(node: Node) -> Node:
        layer = originals.get((node.layer.name, node.layer.kind), node.layer)
        bodies = map(_with_host_layers, node.bodies, source_bodies.get(layer, ()))
        return dataclasses.replace(node, layer=layer).with_bodies(list(bodies) or node.bodies)

    return dataclasses.replace(graph, nodes=list(map(relabelled, graph.nodes)))


def _in_words(kind: str, reason: str) -> str:
    if reason.startswith("Unsupported opType"):
        return f"Vela has no {kind} for this NPU"
    return f'Vela refuses it: "{reason.strip()}"'
