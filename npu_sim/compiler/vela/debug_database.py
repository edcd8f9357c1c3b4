"""Reads Vela's debug database, to charge each command to the layer of the user's model that it is for."""

import bisect
import csv
import dataclasses
import re
from collections.abc import Mapping

from npu_sim.ethosu.segment import EthosUSegment, with_segments
from npu_sim.ir import Graph, Layer

Position = tuple[int, int]
"""The number of a subgraph in the file that Vela was given, and of an operator in that subgraph."""

_TABLE = re.compile(r'<table name="(source|optimised|queue)">\s*<!\[CDATA\[\s*(.*?)\]\]>', re.DOTALL)


def with_source_layers(graph: Graph, debug_database: str, layers: Mapping[Position, Layer]) -> Graph:
    """The compiled `graph`, with each NPU operation labelled by the layer at its position in the source."""
    streams = _read_streams(debug_database)

    def relabelled(segment: EthosUSegment) -> EthosUSegment:
        instructions = segment.compiled.stream.instructions
        started = [each.offset for each in instructions if _starts_work(each.opcode.name)]
        # The database numbers streams in an order of its own, so one is recognised by its offsets. Of
        # several with the same offsets the first is taken, and moved behind the others.
        stream = next((each for each in streams if _describes(each, started)), None)
        if stream is None:
            return segment
        streams.remove(stream)
        streams.append(stream)
        known = {offset: layers[position] for offset, position in stream.items() if position in layers}
        ends = sorted(known)
        # One high-level command can become many operations, and only the last one's offset is listed.
        labels = {at: known[ends[min(bisect.bisect_left(ends, at), len(ends) - 1)]] for at in started if ends}
        return segment.of(dataclasses.replace(segment.compiled, layers=labels))

    return with_segments(graph, relabelled)


def _starts_work(opcode: str) -> bool:
    return opcode.startswith("NPU_OP_") and not opcode.endswith(("_WAIT", "_STOP", "_BRANCH"))


def _describes(stream: Mapping[int, Position | None], started: list[int]) -> bool:
    return bool(started) and started[-1] in stream and len(stream.keys() - set(started)) * 2 < len(stream)


def _read_streams(debug_database: str) -> list[dict[int, Position | None]]:
    """For each command stream, the source operator of the high-level command that ends at each offset."""
    tables = {name: list(csv.DictReader(text.splitlines())) for name, text in _TABLE.findall(debug_database)}
    positions: dict[str, Position] = {}
    subgraph, previous = 0, -1
    for row in tables.get("source", []):
        # Operators are listed in the file's order, and each subgraph counts its own from 0.
        if (operator := int(row["ext_key"])) >= 0:
            subgraph += operator == 0 and previous >= 0
            positions[row["id"]], previous = (subgraph, operator), operator
    sources = {row["id"]: positions.get(row["source_id"]) for row in tables.get("optimised", [])}
    streams: dict[int, dict[int, Position | None]] = {}
    for row in tables.get("queue", []):
        streams.setdefault(int(row["cmdstream_id"]), {})[int(row["offset"])] = sources.get(
            row["optimised_id"]
        )
    return [streams[number] for number in sorted(streams)]
