"""Follows a model's layers through Vela, so that reports on its program use the user's names."""

import csv
import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from npu_sim import files
from npu_sim.ethosu.segment import EthosUSegment, segments_of, with_segments
from npu_sim.formats.detect import read_graph
from npu_sim.formats.options import LoadOptions
from npu_sim.ir import Graph, Layer
from npu_sim.model import Model


def source_for_vela(model: Model, folder: Path) -> tuple[Path, dict[int, Layer]]:
    """The file to compile, and the model's layer for each operator in it."""
    if model.format == "tflite" and model.path and _is_as_in_file(model, model.path):
        return model.path, {layer.index: layer for layer in model.graph.layers}
    from npu_sim.formats.tosa.legalize import legalize
    from npu_sim.formats.tosa.writer import to_binary

    legal, holders = legalize(model.graph)
    (stem,) = files.file_stems([Path(model.name).stem]).values()
    files.write_file(path := folder / f"{stem}.tosa", to_binary(legal))
    producers = reversed(model.graph.producers().items())
    makers = {holders[tensor].name: node.layer for tensor, node in producers if tensor in holders}
    # What a layer was rewritten to comes just before the operator that gives its result.
    layers, layer = {}, None
    for node in reversed(read_graph(path, LoadOptions()).nodes):
        if layer := makers.get(node.output.name, layer):
            layers[node.layer.index] = layer
    return path, layers


def _is_as_in_file(model: Model, path: Path) -> bool:
    """Vela compiles a file's first subgraph, with the shapes that the file states."""
    from npu_sim.formats.tflite.container import parse
    from npu_sim.formats.tflite.reader import entry_point

    file = parse(files.read_bytes(path), str(path))
    main = entry_point(file, model.options.function)
    same_shapes = [tensor.shape for tensor in main.inputs] == [tensor.shape for tensor in model.inputs]
    return main is file.subgraphs[0] and same_shapes


def _source_keys(debug_database: str) -> list[dict[int, int]]:
    """For each command stream, the position in the source file of the operator behind each command."""
    found = re.findall(
        r'<table name="(source|optimised|queue)">\s*<!\[CDATA\[\s*(.*?)\]\]>', debug_database, re.S
    )
    tables = {name: list(csv.DictReader(text.splitlines())) for name, text in found}
    positions = {row["id"]: int(row["ext_key"]) for row in tables.get("source", [])}
    sources = {row["id"]: positions.get(row["source_id"], -1) for row in tables.get("optimised", [])}
    streams: dict[int, dict[int, int]] = {}
    for row in tables.get("queue", []):
        stream = streams.setdefault(int(row["cmdstream_id"]), {})
        stream[int(row["offset"])] = sources.get(row["optimised_id"], -1)
    return [streams[number] for number in sorted(streams)]


def with_source_layers(
    graph: Graph, source: Graph, debug_database: str, layers: Mapping[int, Layer]
) -> Graph:
    """The compiled `graph`, with its commands and host nodes charged to the layers of `source`."""
    streams = _source_keys(debug_database)
    remaining = iter(streams)

    def relabelled(segment: EthosUSegment) -> EthosUSegment:
        known = {offset: layers[key] for offset, key in next(remaining).items() if key in layers}
        return segment.of(dataclasses.replace(segment.compiled, layers=known))

    # Vela counts each subgraph's operators from 0, and does not say which subgraph it means.
    in_main_graph = sum(isinstance(node.operator, EthosUSegment) for node in graph.nodes)
    if len(streams) == in_main_graph == len(segments_of(graph)):
        graph = with_segments(graph, relabelled)
    # What stays on the CPU keeps its name and kind, but not its position.
    originals = {(layer.name, layer.kind): layer for layer in source.layers}
    nodes = [
        dataclasses.replace(node, layer=originals.get((node.layer.name, node.layer.kind), node.layer))
        for node in graph.nodes
    ]
    return dataclasses.replace(graph, nodes=nodes)
