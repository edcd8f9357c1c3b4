"""Reserves the memory that a graph of compiled segments and host kernels takes on a board.

A compiled file brings its own `MemoryPlan`, whose arena holds the tensors of its CPU operators too. Every
other tensor that passes between layers is allocated by its live range, as is the arena of each plan. Values
inside a layer need no memory, since a kernel keeps them in registers. The runtime's own share lies
beside the tensors: its records, its kernels' scratch and the gaps that its planner leaves.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_sim.compiler.allocation.allocator import LiveRange, allocate
from npu_sim.compiler.buffers import aligned
from npu_sim.ir import DType, Graph, Layer, MemoryPlan, Node, Tensor, ops
from npu_sim.ir.memory_plan import ALLOCATOR_BYTES, NODE_BYTES, TENSOR_BYTES
from npu_sim.ir.passes.fusion import FusionGroup, fuse
from npu_sim.machine.memory import Memory, Region
from npu_sim.machine.program import ARENA_REGION, RUNTIME_REGION, Allocation, Program
from npu_sim.machine.segment import Segment
from npu_sim.target.schema import Target

_ACCUMULATORS = (DType.INT32, DType.INT48)
_KERNEL_BYTES, _CHANNEL_BYTES, _INTERFACE_BYTES = 96, 8, 104


class _Step(NamedTuple):
    """One segment, or one layer on the host."""

    layer: Layer
    nodes: list[Node]
    plan: MemoryPlan | None
    """The memory plan whose arena holds its tensors."""


class _Reservation(NamedTuple):
    name: str
    base: int
    live: LiveRange


def reserve_memory(program: Program, graph: Graph, target: Target) -> Program:
    """`program`, with regions and allocations for the target's memory that `graph` takes.

    No command addresses these regions: they only reserve the memory.
    """
    external, segments = target.memory.external, segments_of(graph)
    # The host's tensors lie where the NPU's do. Without a segment that is DRAM, if the target has any.
    default = Memory.EXTERNAL if external and external.writable else Memory.SRAM
    steps = _steps(graph)
    reservations = _reservations(graph, steps)
    arena_memory = segments[0].arena_memory if segments else default
    tensor_bytes = _high_water_mark(reservations)
    if graph.arena_bytes and graph.arena_bytes <= tensor_bytes:
        # The runtime holds less than the graph suggests, as when a kernel keeps no value between its steps.
        tensor_bytes = graph.arena_bytes - ALLOCATOR_BYTES
        reservations = [_Reservation(ARENA_REGION, 0, LiveRange(tensor_bytes, range(max(len(steps), 1))))]
    arena = Region(ARENA_REGION, arena_memory, tensor_bytes)
    own_bytes = graph.arena_bytes - tensor_bytes if graph.arena_bytes else _record_bytes(graph)
    runtime = Region(RUNTIME_REGION, arena_memory, own_bytes)
    cache = Region("NPU cache", Memory.SRAM, max((segment.cache_bytes for segment in segments), default=0))
    blank = bytes(_constant_bytes(graph))
    # A file that states Vela's mode Sram_Only keeps its constants on chip, whatever else the target has.
    stated = (each.memory for segment in segments for each in segment.program.regions if each.contents)
    is_on_chip = not external or Memory.SRAM in stated
    constants = Region("constants", Memory.SRAM if is_on_chip else Memory.EXTERNAL, len(blank), blank)
    starts, last = _first_commands(steps, program), max(len(program.commands) - 1, 0)
    allocations = []
    for name, base, (size, lifetime) in reservations:
        first = min(starts[lifetime.start], last)
        allocations.append(Allocation(name, arena, base, size, first, max(starts[lifetime.stop] - 1, first)))
    fixed = [region for region in (runtime, cache, constants) if region.size and region.memory is Memory.SRAM]
    allocations += [Allocation(region.name, region, 0, region.size, 0, last) for region in fixed]
    reserved = (region for region in (arena, runtime, cache, constants) if region.size)
    return dataclasses.replace(program, regions=(*program.regions, *reserved), allocations=tuple(allocations))


def kernels(graph: Graph) -> list[FusionGroup]:
    """Fuse the graph as a runtime would, which calls one kernel for each layer.

    Only accumulators pass within a kernel from one layer to the next, as from TOSA's CONV2D to its RESCALE.
    Every operator of a compiled file runs, whether or not an output depends on it.
    """
    producers = graph.producers()
    crossing = (t for node in graph.nodes for t in node.inputs if producers.get(t, node).layer != node.layer)
    kept = [tensor for tensor in crossing if tensor.plan or tensor.dtype not in _ACCUMULATORS]
    kept += [
        t for t, node in producers.items() if t.plan and (t.origin or isinstance(node.operator, Segment))
    ]
    return fuse(dataclasses.replace(graph, outputs=[*graph.outputs, *kept]))


def adapters(graph: Graph) -> set[Node]:
    """The nodes that only rename or reshape a tensor at a file's interface. A board does not run them."""
    states = {state.tensor for state in graph.states}
    views = (node for node in graph.nodes if isinstance(node.operator, ops.Reshape | ops.Identity))
    return {
        node
        for node in views
        if node.layer.kind == "OUTPUT"
        or (node.inputs[0].plan is not node.output.plan and node.inputs[0] not in states)
    }


def _steps(graph: Graph) -> list[_Step]:
    states, free, producers = {state.tensor for state in graph.states}, adapters(graph), graph.producers()
    steps = []

    def step_of(unit: FusionGroup) -> FusionGroup | Layer:
        return unit if isinstance(unit.core.operator, Segment) else unit.core.layer

    for _, group in itertools.groupby(kernels(graph), step_of):
        units = list(group)
        core, nodes = units[0].core, [producers[node.output] for unit in units for node in unit.nodes]
        plans = {tensor.plan for tensor in _variables(nodes) if tensor not in states}
        if isinstance(core.operator, Segment):
            plans = {core.operator.plan}
        elif free.issuperset(nodes):
            plans.discard(None)
        steps.append(_Step(core.layer, nodes, plans.pop() if len(plans) == 1 else None))
    return steps


def _reservations(graph: Graph, steps: Sequence[_Step]) -> list[_Reservation]:
    """Allocate all writable memory except the NPU's cache. Live ranges are counted in steps."""
    throughout = range(max(len(steps), 1))
    spans: dict[MemoryPlan, range] = {}
    for moment, step in enumerate(steps):
        if step.plan:
            spans[step.plan] = range(spans[step.plan].start if step.plan in spans else moment, moment + 1)
    spans |= {state.tensor.plan: throughout for state in graph.states if state.tensor.plan}
    needs = []
    for plan, span in spans.items():
        own = [segment.arena_bytes for segment in segments_of(graph) if segment.plan is plan]
        name = "arena" if len(spans) == 1 else f"{steps[span.start].layer.name}: arena"
        needs.append((name, max([plan.arena_bytes, *own]), span))
    for moment, step in enumerate(steps):
        bodies = [] if step.plan else [body for node in step.nodes for body in node.bodies]
        size = max((_high_water_mark(_reservations(body, _steps(body))) for body in bodies), default=0)
        needs.append((f"{step.layer.name}: arena", size, range(moment, moment + 1)))
    needs += [(s.tensor.name, s.tensor.type.nbytes, throughout) for s in graph.states if not s.tensor.plan]
    needs += [(t.name, t.type.nbytes, lifetime) for t, lifetime in _outside_arenas(graph, steps, spans)]
    named = [
        (name, LiveRange(aligned(size), lifetime)) for name, size, lifetime in needs if size and lifetime
    ]
    addresses = allocate([live for _, live in named], search=True)
    return [_Reservation(name, base, live) for (name, live), base in zip(named, addresses, strict=True)]


def _outside_arenas(
    graph: Graph, steps: Sequence[_Step], spans: dict[MemoryPlan, range]
) -> Iterator[tuple[Tensor, range]]:
    """Each tensor, with the steps during which no arena holds it.

    A result stays in the arena in which it was made for as long as that is in use. Likewise a tensor
    moves into the arena of its last reader as soon as that is in use.
    """
    uses: dict[Tensor, list[int]] = {tensor: [] for tensor in graph.inputs}
    for moment, step in enumerate(steps):
        for tensor in _variables(step.nodes):
            uses.setdefault(tensor, []).append(moment)
    states, interface = {state.tensor for state in graph.states}, {*graph.inputs, *graph.outputs}
    for tensor, moments in uses.items():
        if tensor in states or (len(moments) == 1 and tensor not in interface):
            continue
        if not moments and tensor.plan in spans:
            continue
        start, stop = 0, 1
        if moments:
            producer, reader = steps[moments[0]].plan, steps[moments[-1]].plan
            if tensor not in graph.inputs:
                start = spans[producer].stop if producer else moments[0]
            stop = spans[reader].start if reader else moments[-1] + 1
        if tensor in graph.outputs:
            stop = max(len(steps), 1)
            start = spans[tensor.plan].stop if tensor.plan in spans and not start else start
        yield tensor, range(start, stop)


def _record_bytes(graph: Graph) -> int:
    """A model that is in no runtime's format gets the records that tflite-micro would keep of its layers."""
    size = ALLOCATOR_BYTES + _INTERFACE_BYTES * len(graph.inputs + graph.outputs)
    for step in _steps(graph):
        size += NODE_BYTES + _KERNEL_BYTES + TENSOR_BYTES * (len(step.nodes[0].inputs) + 1)
        weighted = (node for node in step.nodes if isinstance(node.operator, ops.Weighted))
        size += sum(_CHANNEL_BYTES * node.output.shape[-1] for node in weighted)
        size += sum(_record_bytes(body) - ALLOCATOR_BYTES for node in step.nodes for body in node.bodies)
    return aligned(size)


def _constant_bytes(graph: Graph) -> int:
    tensors = {tensor for node in graph.all_nodes() for tensor in (*node.inputs, *node.outputs)}
    plans = {tensor.plan for tensor in tensors} | {segment.plan for segment in segments_of(graph)}
    own = (t.dtype.packed_size(t.type.size) for t in tensors if t.is_constant and not t.plan)
    return sum(own) + sum(plan.constant_bytes for plan in plans if plan)


def _first_commands(steps: Sequence[_Step], program: Program) -> list[int]:
    """Where each step's commands begin. The last entries mark the program's end."""
    starts, position, commands = [], 0, program.commands
    for step in steps:
        starts.append(position)
        while position < len(commands) and commands[position].layer == step.layer:
            position += 1
    return [*starts, len(commands), len(commands)]


def _variables(nodes: Sequence[Node]) -> list[Tensor]:
    tensors = (tensor for node in nodes for tensor in (*node.inputs, *node.outputs))
    return list(dict.fromkeys(tensor for tensor in tensors if not tensor.is_constant))


def segments_of(graph: Graph) -> list[Segment]:
    return [node.operator for node in graph.all_nodes() if isinstance(node.operator, Segment)]


def _high_water_mark(reservations: Sequence[_Reservation]) -> int:
    return max((each.base + each.live.size for each in reservations), default=0)
