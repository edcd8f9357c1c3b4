"""Reads a program file. Whether its commands are sound is for the audits to say."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from npu_sim import files, limits
from npu_sim.errors import Error, LimitError, ProgramError
from npu_sim.formats.program import attributes, schema
from npu_sim.ir import Graph, Layer, Node, Primitive, Tensor, TensorType, ops
from npu_sim.ir.fused import Step
from npu_sim.ir.graph import outside_inputs
from npu_sim.ir.ops.verifier import verify
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.memory import Memory, Region, View, dense_strides
from npu_sim.machine.program import (
    Allocation,
    Branch,
    Call,
    Command,
    CommandStep,
    Compute,
    Dma,
    HostCall,
    IndexedDma,
    Loop,
    Operand,
    Program,
    Queue,
    ScaleByRecords,
    Wait,
)
from npu_sim.machine.work import Work
from npu_sim.target.schema import Target

Item = TypeVar("Item")

_CALLS: dict[str, tuple[type[Call | Branch | Loop], int]] = {
    "call": (Call, 1),
    "branch": (Branch, 2),
    "loop": (Loop, 2),
}


@dataclass(frozen=True)
class ProgramFile:
    path: Path
    text: str
    program: Program
    target: Target | None
    """The target that it was written for, if it says."""
    compiler: str
    vela_version: str | None


def read_program(path: Path) -> ProgramFile:
    """Raises ProgramError, which names the command or the field at fault."""
    text = files.read_text(path, ProgramError)
    with _blaming(str(path)):
        document = _document(text)
        program = _Reader(document).program(schema.MAIN, {})
    return ProgramFile(path, text, program, document.target, document.compiler, document.vela_version)


def _document(text: str) -> schema.Document:
    try:
        head = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise ProgramError(f"it is not valid JSON: {cause}") from None
    if not isinstance(head, dict) or head.get("format") != schema.FORMAT:
        raise ProgramError(f'it is not a program file, whose "format" is "{schema.FORMAT}"')
    if head.get("version") != schema.VERSION:
        raise ProgramError(
            f"it has version {head.get('version')!r}; this npu-sim reads version {schema.VERSION}"
        )
    try:
        return schema.Document.model_validate_json(text)
    except ValidationError as cause:
        first = cause.errors()[0]
        where = list(map(str, first["loc"]))
        if where[0:3:2] == ["programs", "commands"] and len(where) > 3:
            where = [": ".join([_command_label(where[1], where[3]), *where[5:6]]), *where[6:]]
        raise ProgramError(f"{'.'.join(where)}: {first['msg']}") from None


def _command_label(program: str, position: object) -> str:
    return f"command {position}" + ("" if program == schema.MAIN else f" of '{program}'")


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except Error as cause:
        raise (LimitError if isinstance(cause, LimitError) else ProgramError)(f"{place}: {cause}") from None


def _named(items: Mapping[str, Item], name: str, what: str) -> Item:
    if name not in items:
        raise ProgramError(f"there is no {what} '{name}'")
    return items[name]


def _numbered(items: Sequence[Item], number: int, what: str) -> Item:
    if number >= len(items):
        raise ProgramError(f"there is no {what} {number}: the list has {len(items)}")
    return items[number]


class _Reader:
    def __init__(self, document: schema.Document) -> None:
        self._document = document
        self._programs: dict[tuple[str, tuple[Region, ...]], Program] = {}
        self._regions: Mapping[str, Region] = {}
        self._depth = self._uses = 0

    def program(self, name: str, callers: Mapping[str, Region]) -> Program:
        """An inline program works in the regions of its `callers`."""
        key = name, tuple(callers.values())
        if key in self._programs:
            return self._programs[key]
        limits.check_limit("the depth of calls", self._depth, limits.NESTING_DEPTH)
        entry = _named(self._document.programs, name, "program")
        if callers and entry.regions:
            raise ProgramError(f"'{name}' is inline, and so can have no regions of its own")
        own = {label: self._region(label, each) for label, each in entry.regions.items()}
        outer, self._regions = self._regions, callers or own
        self._depth += 1
        commands = []
        for position, command in enumerate(entry.commands):
            with _blaming(_command_label(name, position)):
                commands.append(self._command(command))
        with _blaming(f"program '{name}'"):
            allocations = tuple(
                Allocation(at.name, _named(own, at.region, "region"), at.address, at.size, at.first, at.last)
                for at in entry.allocations
            )
            ends = self._views(entry.inputs), self._views(entry.outputs)
        self._regions, self._depth = outer, self._depth - 1
        return self._programs.setdefault(
            key, Program(tuple(own.values()), tuple(commands), *ends, allocations)
        )

    def _region(self, name: str, entry: schema.RegionEntry) -> Region:
        limits.check_limit(f"the size of region '{name}' in bytes", entry.size, limits.CONSTANT_BYTES)
        contents = None if entry.contents is None else _named(self._document.data, entry.contents, "data")
        if contents is not None and len(contents) != entry.size:
            raise ProgramError(
                f"region '{name}' has {entry.size:,} bytes, but its contents {len(contents):,}"
            )
        if entry.persistent and contents is None:
            raise ProgramError(f"region '{name}' is persistent, and needs contents to start with")
        memory = Memory(entry.memory)
        return Region(name, memory, entry.size, contents, entry.persistent, entry.may_read_unwritten)

    def _layer(self, number: int) -> Layer:
        return _numbered(self._document.layers, number, "layer")

    def _view(self, entry: schema.ViewEntry) -> View:
        shape = entry.shape
        limits.check_limit(f"the rank of a view of {entry.region}", len(shape), 2 * limits.TENSOR_RANK)
        limits.check_limit(f"the size of a view of {entry.region}", math.prod(shape), limits.CONSTANT_BYTES)
        strides = dense_strides(shape, entry.dtype.itemsize) if entry.strides is None else entry.strides
        if len(strides) != len(shape) or (entry.brick_stride is not None and not shape):
            raise ProgramError(f"a view of shape {list(shape)} needs {len(shape)} strides")
        if entry.wraps and not _covers(entry):
            raise ProgramError(f"the wraps of a view must cover its shape {list(shape)}, each element once")
        region = _named(self._regions, entry.region, "region")
        layout = strides, entry.brick_stride, entry.wraps
        return View(region, entry.address, shape, entry.dtype, *layout, entry.holds)

    def _views(self, entries: Sequence[schema.ViewEntry]) -> tuple[View, ...]:
        return tuple(map(self._view, entries))

    def _operator(self, given: schema.Attributes, kind: type = Primitive) -> Any:
        operator = attributes.read_named(given, attributes.OPERATORS, self._body)
        if not isinstance(operator, kind):
            raise ProgramError(f"{given['name']} cannot stand in this place")
        return operator

    def _encoded(self, entry: schema.EncodedEntry, kinds: Mapping[str, type]) -> Encoded[Any]:
        return Encoded(self._views(entry.ranges), attributes.read_named(entry.encoding, kinds, self._body))

    def _step(self, entry: schema.StepEntry, layer: Layer) -> CommandStep:
        operators: list[Any] = [self._operator(entry.operator)] if entry.operator else []
        if entry.scale_by_records:
            operators.append(ScaleByRecords(self._operator(entry.scale_by_records, ops.Rescale)))
        if entry.table:
            operators.append(self._encoded(entry.table, attributes.TABLE_ENCODINGS))
        if len(operators) != 1:
            raise ProgramError("a step needs one of operator, scale_by_records and table")
        return Step(layer if entry.layer is None else self._layer(entry.layer), operators[0], entry.dtype)

    def _operand(self, entry: schema.OperandEntry, layer: Layer) -> Operand:
        steps = tuple(self._step(each, layer) for each in entry.steps)
        if entry.view and not entry.scalar:
            return Operand(self._view(entry.view), steps)
        if entry.view or not entry.scalar:
            raise ProgramError("an operand needs one of view and scalar")
        scalar = entry.scalar
        try:
            return Operand(np.array(scalar.values, scalar.dtype.numpy).reshape(scalar.shape), steps)
        except (ValueError, OverflowError):
            raise ProgramError(f"{scalar.values} is no {TensorType(scalar.shape, scalar.dtype)}") from None

    def _tensor(self, entry: schema.TensorEntry) -> Tensor:
        limits.check_shape(entry.name, entry.shape)
        tensor = Tensor(entry.name, TensorType(entry.shape, entry.dtype), quantization=entry.quantization)
        if entry.contents is not None:
            content, count = _named(self._document.data, entry.contents, "data"), tensor.type.size
            if len(content) != entry.dtype.packed_size(count):
                raise ProgramError(f"{len(content):,} bytes are not the contents of {tensor!r}")
            tensor.data = entry.dtype.unpack(content, count).reshape(entry.shape)
        return tensor

    def _body(self, given: Any) -> Graph:
        return self._graph(schema.GraphEntry.model_validate(given))

    def _graph(self, entry: schema.GraphEntry) -> Graph:
        tensors = list(map(self._tensor, entry.tensors))

        def listed(numbers: Sequence[int]) -> tuple[Tensor, ...]:
            return tuple(_numbered(tensors, number, "tensor") for number in numbers)

        nodes = [
            Node(
                self._operator(each.operator, object),
                listed(each.inputs),
                listed(each.outputs),
                self._layer(each.layer),
                each.host_reason,
            )
            for each in entry.nodes
        ]
        graph = Graph("host", list(listed(entry.inputs)), list(listed(entry.outputs)), nodes)
        verify(graph)
        return graph

    def _command(self, entry: schema.CommandEntry) -> Command:
        layer = self._layer(entry.layer)
        if isinstance(entry, schema.WaitEntry):
            return Wait(layer, Queue(entry.queue), entry.outstanding)
        if isinstance(entry, schema.DmaEntry):
            ends = layer, self._view(entry.source), self._view(entry.destination)
            if entry.indices:
                return IndexedDma(*ends, self._view(entry.indices), entry.scatters, engine=entry.engine)
            return Dma(*ends, engine=entry.engine)
        if isinstance(entry, schema.ComputeEntry):
            return self._compute(entry, layer)
        views = layer, self._views(entry.reads), self._views(entry.writes)
        if isinstance(entry, schema.HostEntry):
            graph = self._graph(entry.graph)
            nodes = graph.nodes
            if not nodes or (graph.inputs, graph.outputs) != (outside_inputs(nodes), list(nodes[-1].outputs)):
                raise ProgramError(
                    "its inputs must be what its nodes read, in order, and its outputs the last node's"
                )
            return HostCall(*views, tuple(nodes), entry.reason)
        kind, count = _CALLS[entry.command]
        if len(entry.programs) != count:
            raise ProgramError(f"a {entry.command} names {count} programs, not {len(entry.programs)}")
        self._uses += count
        limits.check_limit("the number of calls of programs", self._uses, limits.OPERATORS)
        programs = (self.program(name, self._regions if entry.inline else {}) for name in entry.programs)
        return kind(*views, *programs, inline=entry.inline)

    def _compute(self, entry: schema.ComputeEntry, layer: Layer) -> Compute:
        return Compute(
            layer,
            self._operator(entry.operator),
            tuple(self._operand(each, layer) for each in entry.operands),
            entry.dtype,
            tuple(self._step(each, layer) for each in entry.steps),
            self._view(entry.output),
            attributes.read_fields(Work, entry.work, "work", self._body),
            self._encoded(entry.weights, attributes.WEIGHT_ENCODINGS) if entry.weights else None,
            self._encoded(entry.records, attributes.RECORD_ENCODINGS) if entry.records else None,
            entry.resumes,
            entry.keeps,
            entry.tile_of,
            self._view(entry.flag) if entry.flag else None,
        )


def _covers(view: schema.ViewEntry) -> bool:
    if any(not len(box.start) == len(box.shape) == len(view.shape) for box in view.wraps):
        return False
    counts = np.zeros(view.shape, np.int8)
    for box in view.wraps:
        part = counts[tuple(slice(at, at + extent) for at, extent in zip(box.start, box.shape, strict=True))]
        if part.shape != box.shape or min(box.start, default=0) < 0:
            return False
        part += 1
    return bool((counts == 1).all())
