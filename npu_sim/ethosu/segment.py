"""One `ethos-u` operator of a compiled model, as a graph node."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from npu_sim import limits
from npu_sim.ethosu.decoder import decode, size_needed
from npu_sim.ethosu.stream import Stream
from npu_sim.ir import DType, Graph, Layer, MemoryPlan, Node, TensorType
from npu_sim.ir.sizes import round_up
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Program, Wait
from npu_sim.machine.segment import Segment

CONSTANTS, SCRATCH, FAST_SCRATCH, INPUTS, OUTPUTS = range(5)
_REGION_NAMES = ("constants", "scratch", "fast scratch", "inputs", "outputs")
_ALIGNMENT = 16


class Port(NamedTuple):
    """Where the operator finds an input or leaves an output."""

    region: int
    base: int
    type: TensorType
    read_as: DType | None = None
    """The type of each element's low bytes, where the file lacks it: TOSA's unsigned types and int48."""


@dataclass(frozen=True, eq=False)
class CompiledOperator:
    """An `ethos-u` operator as its file holds it, with the memories that its regions are placed in."""

    layer: Layer
    stream: Stream
    constants: bytes
    scratch_bytes: int
    fast_scratch_bytes: int | None
    """None where the scratch arena is itself in SRAM, and so needs no cache."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    plan: MemoryPlan
    arena_memory: Memory
    constants_memory: Memory = Memory.EXTERNAL
    layers: Mapping[int, Layer] = field(default_factory=dict)
    """The source layer of the command at each offset, where it is known."""


@dataclass(frozen=True)
class EthosUSegment(Segment):
    compiled: CompiledOperator = field(repr=False)
    regions: Mapping[int, Region] = field(repr=False, compare=False)
    """By the number that the commands use."""

    @classmethod
    def of(cls, compiled: CompiledOperator) -> "EthosUSegment":
        regions = regions_of(compiled)
        if FAST_SCRATCH in regions:
            size = size_needed(compiled.stream, regions, FAST_SCRATCH, compiled.layer)
            compiled = dataclasses.replace(compiled, fast_scratch_bytes=size)
            regions = regions_of(compiled)
        decoded = decode(compiled.stream, regions, compiled.layer, compiled.layers)
        inputs, outputs = _views(compiled.inputs, regions), _views(compiled.outputs, regions)
        return cls(
            Program((*regions.values(), *decoded.internal_regions), decoded.commands, inputs, outputs),
            compiled.stream.configuration.name,
            compiled.plan,
            compiled.arena_memory,
            sum(regions[number].size for number in (SCRATCH, INPUTS, OUTPUTS) if number in regions),
            compiled.fast_scratch_bytes or 0,
            compiled,
            regions,
        )

    def with_outputs(self, ports: tuple[Port, ...]) -> "EthosUSegment":
        """The same commands with other results, which must lie in the regions as they are."""
        program = dataclasses.replace(self.program, outputs=_views(ports, self.regions))
        compiled = dataclasses.replace(self.compiled, outputs=ports)
        return dataclasses.replace(self, program=program, compiled=compiled)

    def may_write(self, port: Port) -> bool:
        """Whether the address range of any write overlaps the port."""
        region, end = self.regions[port.region], port.base + port.type.nbytes
        return any(each is region and low < end and port.base < high for each, low, high in self._written)

    @cached_property
    def _written(self) -> set[tuple[Region, int, int]]:
        commands = (command for command in self.program.all_commands() if not isinstance(command, Wait))
        views = (view for command in commands for view in command.writes)
        return {(view.region, *piece.bounds(view.dtype.itemsize)) for view in views for piece in view.pieces}

    def placed(self, *, constants: Memory | None = None, arena: Memory | None = None) -> "EthosUSegment":
        """The same commands, with the constants or the scratch arena in another memory."""
        old = self.compiled
        constants, arena = constants or old.constants_memory, arena or old.arena_memory
        if (constants, arena) == (old.constants_memory, old.arena_memory):
            return self
        return self.of(dataclasses.replace(old, constants_memory=constants, arena_memory=arena))


def segments_of(graph: Graph) -> list[EthosUSegment]:
    """In the order of the nodes, with those of branches and loops."""
    return [node.operator for node in graph.all_nodes() if isinstance(node.operator, EthosUSegment)]


def with_segments(graph: Graph, change: Callable[[EthosUSegment], EthosUSegment]) -> Graph:
    """The graph with each of `segments_of` replaced, in that order."""

    def changed(node: Node) -> Node:
        if isinstance(node.operator, EthosUSegment):
            return dataclasses.replace(node, operator=change(node.operator))
        return node.with_bodies([with_segments(body, change) for body in node.bodies])

    return dataclasses.replace(graph, nodes=[changed(node) for node in graph.nodes])


def _views(ports: tuple[Port, ...], regions: Mapping[int, Region]) -> tuple[View, ...]:
    def view(port: Port) -> View:
        dense = View.dense(regions[port.region], port.base, port.type.shape, port.type.dtype)
        return dataclasses.replace(dense, dtype=port.read_as or dense.dtype)

    return tuple(map(view, ports))


def regions_of(compiled: CompiledOperator) -> dict[int, Region]:
    sizes = {CONSTANTS: len(compiled.constants), SCRATCH: compiled.scratch_bytes}
    memories = {CONSTANTS: compiled.constants_memory, FAST_SCRATCH: Memory.SRAM}
    if compiled.fast_scratch_bytes is not None:
        sizes[FAST_SCRATCH] = compiled.fast_scratch_bytes
    for port in (*compiled.inputs, *compiled.outputs):
        end = port.base + port.type.nbytes
        sizes[port.region] = max(sizes.get(port.region, 0), round_up(end, _ALIGNMENT))
    regions = {}
    for number, size in sizes.items():
        name = f"region {number} ({_REGION_NAMES[number]})"
        limits.check_limit(f"{compiled.layer}: the size of {name} in bytes", size, limits.TENSOR_ELEMENTS)
        contents = compiled.constants if number == CONSTANTS else None
        memory = memories.get(number, compiled.arena_memory)
        regions[number] = Region(name, memory, size, contents, may_read_unwritten=True)
    return regions
