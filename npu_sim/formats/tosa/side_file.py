"""The .interface side file, for what TOSA 1.0 lacks: scales, zero points, some types, int48 shapes, layers.

It is kept in `<model file>.interface`, as JSON, with a hash that ties it to that one model.
"""

import dataclasses
import hashlib
import json
import math
import warnings
from pathlib import Path
from typing import Any

from npu_sim import files
from npu_sim.errors import ModelError, OutputError
from npu_sim.ir import DType, Graph, Layer, Node, Primitive, Quantization, Tensor, ops

VERSION = 2
"""Version 2 added the source layers. A file without them is still written as version 1."""
STORED_AS = {DType.UINT8: DType.INT8, DType.UINT16: DType.INT16, DType.INT64: DType.INT32}
"""The type that holds a tensor's low bits in a file."""


def path_for(model: Path) -> Path:
    return model.with_name(f"{model.name}.interface")


def save(graph: Graph, legal: Graph, holders: dict[Tensor, Tensor], model: Path, content: bytes) -> None:
    """Write the side file of the model whose bytes are `content`, or remove one that is left over."""
    pairs = zip(graph.inputs + graph.outputs, legal.inputs + legal.outputs, strict=True)
    entries = {tensor.name: _entry(tensor, stored) for tensor, stored in pairs}
    entries = {name: entry for name, entry in entries.items() if entry}
    layers = _layer_entries(graph, legal, holders)
    if entries or layers:
        stored = {"version": 1, "model_sha256": _digest(model, content), "tensors": entries}
        stored |= {"version": VERSION, "layers": layers} if layers else {}
        files.write_file(path_for(model), json.dumps(stored, indent=2) + "\n")
        return
    try:
        path_for(model).unlink(missing_ok=True)
    except OSError as cause:
        raise OutputError(f"cannot remove {path_for(model)}: {cause.strerror}") from cause


def restore(graph: Graph, model: Path) -> Graph:
    side = path_for(model)
    if not side.is_file():
        return graph
    try:
        stored = json.loads(files.read_text(side, ModelError))
        if stored["version"] not in range(1, VERSION + 1):
            found = stored["version"]
            raise ModelError(f"{side} has version {found!r}, but this npu-sim reads 1 to {VERSION}")
        if stored["model_sha256"] != _digest(model, files.read_bytes(model, ModelError)):
            warnings.warn(f"{side} was written for another model, and is ignored", stacklevel=2)
            return graph
        _restore_layers(graph, stored.get("layers", []))
        for tensor in dict.fromkeys(graph.inputs + graph.outputs):
            _apply(graph, tensor, stored["tensors"].get(tensor.name, {}))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as cause:
        raise ModelError(f"{side} is damaged ({cause!r}); delete it or save the model again") from cause
    return graph


def _digest(model: Path, content: bytes) -> str:
    """Editors and version control change the spacing of JSON, which leaves it the same model."""
    if model.suffix.lower() == ".json":
        content = b"".join(content.removeprefix(b"\xef\xbb\xbf").split())
    return hashlib.sha256(content).hexdigest()


def _layer_entries(graph: Graph, legal: Graph, holders: dict[Tensor, Tensor]) -> list[dict[str, Any]]:
    """Each source layer with the results of its operators. Empty if the operators say as much themselves.

    The names of a branch or a loop body are in a scope of their own, so a graph with one keeps no layers.
    """
    is_plain = len(graph.layers) == len(graph.nodes) and all(
        n.layer.kind == n.operator.name for n in graph.nodes
    )
    if is_plain or any(node.bodies for node in graph.nodes):
        return []
    makers = {holders[tensor]: node.layer for tensor, node in reversed(graph.producers().items())}
    results: dict[Layer, list[str]] = {layer: [] for layer in graph.layers}
    layer = graph.nodes[-1].layer
    # Whatever a node was rewritten to comes just before the operator that gives its result.
    for node in reversed(legal.nodes):
        layer = makers.get(node.output, layer)
        results[layer].insert(0, node.output.name)
    return [vars(layer) | {"results": names} for layer, names in results.items() if names]


def _restore_layers(graph: Graph, entries: list[dict[str, Any]]) -> None:
    """The reader has named each layer after its operator's result. A write to a variable is not listed."""
    layers: dict[str, Layer] = {}
    for entry in entries:
        index, name, kind = entry["index"], entry["name"], entry["kind"]
        if not (type(index) is int and isinstance(name, str) and isinstance(kind, str) and kind):
            raise ValueError(f"{index!r}, {name!r} and {kind!r} are not a layer's index, name and kind")
        layers |= dict.fromkeys(entry["results"], Layer(index, name, kind))
    makers = graph.producers()
    for position, node in enumerate(graph.nodes):
        maker = makers.get(node.inputs[0]) if node.inputs else None
        if layer := layers.get(node.layer.name) or (maker and layers.get(maker.layer.name)):
            graph.nodes[position] = dataclasses.replace(node, layer=layer)


def _entry(tensor: Tensor, stored: Tensor) -> dict[str, Any]:
    known = tensor.quantization
    entry: dict[str, Any] = (
        {"scale": float(known.scale), "zero_point": int(known.zero_point)} if known else {}
    )
    if tensor.dtype is not stored.dtype:
        entry["dtype"] = str(tensor.dtype)
    if tensor.shape != stored.shape:
        entry["shape"] = list(map(int, tensor.shape))
    return entry


def _apply(graph: Graph, tensor: Tensor, entry: dict[str, Any]) -> None:
    if "dtype" in entry:
        dtype = DType[entry["dtype"].upper()]
        if STORED_AS[dtype] is not tensor.dtype:
            raise ValueError(f"'{tensor.name}' is {tensor.dtype}, which cannot hold {dtype}")
        tensor = _wrapped(graph, tensor, ops.Cast(dtype))
    if "shape" in entry and tensor not in graph.inputs:
        tensor = _wrapped(graph, tensor, ops.Reshape(tuple(map(int, entry["shape"]))))
    if "scale" in entry:
        if not math.isfinite(entry["scale"]):
            raise ValueError(f"the scale of '{tensor.name}' is {entry['scale']}")
        tensor.quantization = Quantization(float(entry["scale"]), int(entry["zero_point"]))


def _wrapped(graph: Graph, stored: Tensor, outwards: Primitive) -> Tensor:
    """Restore an input's or output's original type or shape, through one node at the graph's edge."""
    outer = Tensor(stored.name, outwards.infer([stored.type]))
    taken = {tensor.name for tensor in graph.tensors()}
    while stored.name in taken:
        stored.name += "/stored"
    stored.origin = None
    layer = Layer(max((known.index for known in graph.layers), default=-1) + 1, outer.name, outwards.name)
    if stored in graph.inputs:
        graph.nodes.insert(0, Node(ops.Cast(stored.dtype), (outer,), (stored,), layer))
    else:
        graph.nodes.append(Node(outwards, (stored,), (outer,), layer))
    graph.inputs = [outer if tensor is stored else tensor for tensor in graph.inputs]
    graph.outputs = [outer if tensor is stored else tensor for tensor in graph.outputs]
    return outer
