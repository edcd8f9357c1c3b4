"""Writes a Program as JSON, one command to a line."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from npu_sim.formats.program import schema
from npu_sim.formats.program.attributes import write_fields, write_named
from npu_sim.formats.program.schema import Attributes
from npu_sim.ir import DType, Graph, Layer
from npu_sim.ir.graph import outside_inputs
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.memory import Region, View, dense_strides
from npu_sim.machine.program import (
    Command,
    CommandStep,
    Compute,
    Dma,
    HostCall,
    IndexedDma,
    Operand,
    Program,
    ScaleByRecords,
    Wait,
)
from npu_sim.target.engine import DEFAULT_DMA
from npu_sim.target.schema import Target

_OPENED_LEVELS = {"layers": 1, "programs": 3, "target": 1, "data": 1}
"""How many levels of each field are spread over lines."""


def program_json(
    program: Program, target: Target, model: str, compiler: str, vela_version: str | None
) -> str:
    writer = _Writer()
    writer.name_of(program, {})
    document = {
        "format": schema.FORMAT,
        "version": schema.VERSION,
        "model": model,
        "compiler": compiler,
        "vela_version": vela_version,
        "layers": [vars(layer) for layer in writer.layers],
        "programs": writer.programs,
        "target": target.model_dump(mode="json"),
        "data": {name: base64.b64encode(content).decode() for content, name in writer.data.items()},
    }
    fields = (f' "{key}": {_spread(each, _OPENED_LEVELS.get(key, 0), 1)}' for key, each in document.items())
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _spread(value: Any, levels: int, indent: int) -> str:
    if not (levels and value and isinstance(value, dict | list)):
        return json.dumps(value)
    is_list = isinstance(value, list)
    pairs = [("", each) for each in value] if is_list else [(f"{json.dumps(k)}: ", value[k]) for k in value]
    lines = (f"{' ' * (indent + 1)}{key}{_spread(each, levels - 1, indent + 1)}" for key, each in pairs)
    return "{["[is_list] + "\n" + ",\n".join(lines) + "\n" + " " * indent + "}]"[is_list]


def _given(**fields: Any) -> dict[str, Any]:
    """The optional fields that are not empty."""
    return {name: value for name, value in fields.items() if value}


def _fresh(wanted: str, taken: Any) -> str:
    name, copies = wanted, 1
    while name in taken:
        copies += 1
        name = f"{wanted}_{copies}"
    return name


class _Writer:
    def __init__(self) -> None:
        self.layers: dict[Layer, int] = {}
        self.programs: dict[str, Any] = {}
        self.data: dict[bytes, str] = {}
        self._data_names: set[str] = set()
        self._program_names: dict[Program, str] = {}
        self._regions: dict[Region, str] = {}

    def name_of(self, program: Program, callers: Mapping[Region, str]) -> str:
        """Writes the program if it is new. An inline one may use the regions of its `callers`."""
        if program in self._program_names:
            return self._program_names[program]
        name = self._program_names[program] = f"sub{len(self.programs)}" if self.programs else schema.MAIN
        entry = self.programs[name] = {}
        outer, self._regions = self._regions, dict(callers)
        taken = set(callers.values())
        for region in program.regions:
            self._regions[region] = _fresh(region.name, taken)
            taken.add(self._regions[region])
        entry["regions"] = {self._regions[each]: self._region(each) for each in program.regions}
        entry["inputs"], entry["outputs"] = self._views(program.inputs), self._views(program.outputs)
        entry["commands"] = [self._command(command) for command in program.commands]
        entry["allocations"] = [
            {"name": each.name, "region": self._regions[each.region], "address": each.base}
            | {"size": each.size, "first": each.first, "last": each.last}
            for each in program.allocations
        ]
        self._regions = outer
        return name

    def _layer(self, layer: Layer) -> int:
        return self.layers.setdefault(layer, len(self.layers))

    def _stored(self, content: bytes, name: str) -> str:
        if content not in self.data:
            self.data[content] = _fresh(name, self._data_names)
            self._data_names.add(self.data[content])
        return self.data[content]

    def _region(self, region: Region) -> dict[str, Any]:
        contents = None if region.contents is None else self._stored(bytes(region.contents), region.name)
        return {"memory": str(region.memory), "size": region.size} | _given(
            contents=contents, persistent=region.persistent, may_read_unwritten=region.may_read_unwritten
        )

    def _view(self, view: View) -> dict[str, Any]:
        place = {"region": self._regions[view.region], "address": view.base}
        return (
            place
            | {"shape": view.shape, "dtype": str(view.dtype)}
            | (
                {}
                if view.strides == dense_strides(view.shape, view.dtype.itemsize)
                else {"strides": view.strides}
            )
            | ({} if view.brick_stride is None else {"brick_stride": view.brick_stride})
            | _given(wraps=[vars(each) for each in view.wraps], holds=view.holds)
        )

    def _views(self, views: tuple[View, ...]) -> list[dict[str, Any]]:
        return [self._view(view) for view in views]

    def _named(self, value: Any) -> Attributes:
        return write_named(value, self._graph)

    def _encoded(self, encoded: Encoded[Any] | None) -> dict[str, Any] | None:
        if encoded is None:
            return None
        return {"ranges": self._views(encoded.ranges), "encoding": self._named(encoded.encoding)}

    def _steps(self, steps: tuple[CommandStep, ...], layer: Layer) -> list[dict[str, Any]]:
        entries = []
        for step in steps:
            entry: dict[str, Any] = {} if step.layer == layer else {"layer": self._layer(step.layer)}
            if isinstance(step.operator, ScaleByRecords):
                entry["scale_by_records"] = self._named(step.operator.template)
            elif isinstance(step.operator, Encoded):
                entry["table"] = self._encoded(step.operator)
            else:
                entry["operator"] = self._named(step.operator)
            entries.append(entry | {"dtype": str(step.dtype)})
        return entries

    def _operand(self, operand: Operand, layer: Layer) -> dict[str, Any]:
        source, steps = operand.source, _given(steps=self._steps(operand.steps, layer))
        if isinstance(source, View):
            return {"view": self._view(source)} | steps
        values = [each if math.isfinite(each) else str(each) for each in np.ravel(source).tolist()]
        dtype = str(DType.from_numpy(source.dtype))
        return {"scalar": {"dtype": dtype, "shape": source.shape, "values": values}} | steps

    def _graph(self, graph: Graph) -> dict[str, Any]:
        numbers = {tensor: number for number, tensor in enumerate(graph.tensors())}
        tensors = [
            {"name": each.name, "shape": each.shape, "dtype": str(each.dtype)}
            | _given(
                contents=each.data is not None and self._stored(each.dtype.pack(each.data), each.name or "_"),
                quantization=each.quantization and write_fields(each.quantization, self._graph),
            )
            for each in numbers
        ]
        nodes = [
            {"layer": self._layer(node.layer), "operator": self._named(node.operator)}
            | {"inputs": [numbers[each] for each in node.inputs]}
            | {"outputs": [numbers[each] for each in node.outputs]}
            | _given(host_reason=node.host_reason)
            for node in graph.nodes
        ]
        inputs, outputs = ([numbers[each] for each in ends] for ends in (graph.inputs, graph.outputs))
        return {"tensors": tensors, "nodes": nodes, "inputs": inputs, "outputs": outputs}

    def _command(self, command: Command) -> dict[str, Any]:
        def entry(kind: str, **fields: Any) -> dict[str, Any]:
            return {"command": kind, "layer": layer, **fields}

        layer = self._layer(command.layer)
        if isinstance(command, Wait):
            return entry("wait", queue=str(command.queue), outstanding=command.outstanding)
        if isinstance(command, Dma):
            ends = entry(
                "dma", source=self._view(command.source), destination=self._view(command.destination)
            )
            if isinstance(command, IndexedDma):
                ends |= {"indices": self._view(command.indices), "scatters": command.scatters}
            return ends | _given(engine=command.engine != DEFAULT_DMA and command.engine)
        if isinstance(command, Compute):
            return entry("compute", **self._compute(command))
        views = {"reads": self._views(command.reads), "writes": self._views(command.writes)}
        if isinstance(command, HostCall):
            nodes = list(command.nodes)
            graph = Graph("host", outside_inputs(nodes), list(nodes[-1].outputs), nodes)
            return entry("host", **views, reason=command.reason, graph=self._graph(graph))
        names = [self.name_of(each, self._regions if command.inline else {}) for each in command.programs]
        return entry(type(command).__name__.lower(), **views, programs=names) | _given(inline=command.inline)

    def _compute(self, command: Compute) -> dict[str, Any]:
        operands = [self._operand(each, command.layer) for each in command.operands]
        return (
            {"operator": self._named(command.operator), "operands": operands}
            | _given(weights=self._encoded(command.weights), records=self._encoded(command.records))
            | {"dtype": str(command.dtype), "steps": self._steps(command.steps, command.layer)}
            | {"output": self._view(command.output), "work": write_fields(command.work, self._graph)}
            | _given(resumes=command.resumes, keeps=command.keeps)
            | _given(tile_of=command.tile_of and vars(command.tile_of))
            | _given(flag=command.flag and self._view(command.flag))
        )
