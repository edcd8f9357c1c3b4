"""Reads Vela's debug database, to charge each command to the layer of the user's model that it is for."""

import bisect
import csv
import dataclasses
import re
from collections.abc import Mapping

from npu_sim.ethosu.dma import indexed_dmas
from npu_sim.ethosu.segment import EthosUSegment, with_segments
from npu_sim.ir import Graph, Layer

Position = tuple[int, int]
"""The number of a subgraph in the file that Vela was given, and of an operator in that subgraph."""

_TABLE = re.compile(r'<table name="(source|optimised|queue|perf)">\s*<!\[CDATA\[\s*(.*?)\]\]>', re.DOTALL)
_Tables = Mapping[str, list[dict[str, str]]]


def with_source_layers(graph: Graph, debug_database: str, layers: Mapping[Position, Layer]) -> Graph:
    """The compiled `graph`, with each NPU operation labelled by the layer at its position in the source."""
    tables = {name: list(csv.DictReader(text.splitlines())) for name, text in _TABLE.findall(debug_database)}
    sources = {row: layers[position] for row, position in _positions(tables).items() if position in layers}
    streams = _queues(tables, sources)
    # The queue lists no DMA. The performance table has a row for each indexed one, in the schedule's order.
    rows = (row for row in tables.get("perf", []) if row["operator"] in ("Gather", "Scatter"))
    indexed = (sources.get(row["source_id"]) for row in rows)

    def relabelled(segment: EthosUSegment) -> EthosUSegment:
        stream = segment.compiled.stream
        started = {
            each.offset: each.opcode.name for each in stream.instructions if _starts_work(each.opcode.name)
        }
        operations = [offset for offset, name in started.items() if name != "NPU_OP_BRANCH"]
        labels = _labels(list(started), _take_queue(streams, operations))
        labels |= {offset: layer for offset in indexed_dmas(stream) if (layer := next(indexed, None))}
        return segment.of(dataclasses.replace(segment.compiled, layers=labels))

    return with_segments(graph, relabelled)


def _starts_work(opcode: str) -> bool:
    """Whether a command starts an operation or jumps. A plain DMA belongs to the operation that it feeds."""
    return opcode.startswith("NPU_OP_") and not opcode.endswith(("_START", "_WAIT", "_STOP", "_IRQ", "_MASK"))


def _take_queue(queues: list[dict[int, Layer | None]], offsets: list[int]) -> dict[int, Layer | None]:
    """The database numbers streams in an order of its own, so one is recognised by its operations' offsets.

    Of several queues with the same offsets the first is taken, and moved behind the others.
    """
    for position, queue in enumerate(queues):
        if offsets and offsets[-1] in queue and len(queue.keys() & offsets) * 2 > len(queue):
            queues.append(queues.pop(position))
            return queue
    return {}


def _labels(offsets: list[int], queue: Mapping[int, Layer | None]) -> dict[int, Layer]:
    """One high-level command can become many operations, and the queue lists only the last one's offset."""
    known = sorted((offset, layer) for offset, layer in queue.items() if layer)
    ends = [offset for offset, _ in known]
    return {at: known[min(bisect.bisect_left(ends, at), len(ends) - 1)][1] for at in offsets if known}


def _positions(tables: _Tables) -> dict[str, Position]:
    """Source operators are listed in the file's order, and each subgraph counts its own from 0.

    Vela 3 does not record positions, so its operations keep their offsets for names.
    """
    positions: dict[str, Position] = {}
    subgraph = 0
    for row in tables.get("source", []):
        if (operator := int(row.get("ext_key", -1))) >= 0:
            subgraph += operator == 0 and bool(positions)
            positions[row["id"]] = subgraph, operator
    return positions


def _queues(tables: _Tables, sources: Mapping[str, Layer]) -> list[dict[int, Layer | None]]:
    """For each command stream, the source layer of the high-level command that ends at each offset."""
    optimised = {row["id"]: sources.get(row["source_id"]) for row in tables.get("optimised", [])}
    queues: dict[int, dict[int, Layer | None]] = {}
    for row in tables.get("queue", []):
        queue = queues.setdefault(int(row["cmdstream_id"]), {})
        queue[int(row["offset"])] = optimised.get(row["optimised_id"])
    return [queues[number] for number in sorted(queues)]
