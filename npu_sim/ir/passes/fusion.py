"""Groups nodes into units, so that no wide intermediate value reaches memory.

A unit is one operator with the rescales before it and the rescale, clamp and table after it. The compiler
and the fast path both start from these. An operator that states a hardware stage is a unit by itself.
Units hold the graph's own tensors, and the graph is left unchanged.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from npu_sim.ir import DType, Graph, Node, Primitive, Tensor, ops
from npu_sim.ir.fused import FusedOperation, Pipeline, Step
from npu_sim.ir.ops.conversion import is_per_channel
from npu_sim.ir.passes.dead_code import remove_dead_code

_CONVERSIONS = (ops.Rescale, ops.Cast)
_OUTPUT_STAGE = (_CONVERSIONS, (ops.Clamp,), (ops.Table,))
_AFTER_TABLE = (_CONVERSIONS, (ops.Clamp,))
# Two, because a quantised ADD first shifts an input left and then scales it.
_INPUT_STEPS = 2


@dataclass(frozen=True, eq=False)
class FusionGroup:
    """The nodes of one fused operation.

    `before` has a chain of nodes for each input of `core`; `after` is the chain from its result.
    A chain may hold RESHAPE nodes. They move nothing: every step in it is per-tensor, or keeps the
    last axis, so the whole unit can be computed in the core's shapes.
    """

    core: Node
    before: tuple[tuple[Node, ...], ...]
    after: tuple[Node, ...]

    @property
    def nodes(self) -> tuple[Node, ...]:
        """In an order in which they can run."""
        return (*(node for chain in self.before for node in chain), self.core, *self.after)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """For each input of the core, the tensor that its chain starts from."""
        pairs = zip(self.before, self.core.inputs, strict=True)
        return tuple(chain[0].inputs[0] if chain else tensor for chain, tensor in pairs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.nodes[-1].outputs

    @property
    def operation(self) -> FusedOperation:
        """The arithmetic of the nodes, without their tensors. The core must be a `Primitive`."""
        core, *after = _pipeline([self.core, *steps_of(self.after)])
        return FusedOperation(tuple(_pipeline(steps_of(chain)) for chain in self.before), core, tuple(after))


def _pipeline(nodes: Sequence[Node]) -> Pipeline:
    return tuple(Step(node.layer, cast(Primitive, node.operator), node.output.dtype) for node in nodes)


def steps_of(chain: tuple[Node, ...]) -> list[Node]:
    """The nodes of a chain that change values."""
    return [node for node in chain if not isinstance(node.operator, ops.Reshape)]


def fuse(graph: Graph) -> list[FusionGroup]:
    """The units in an order in which they can run. Nodes that no result depends on are left out."""
    edges = _Edges(_absorb_padding(graph))
    before = {node: tuple(edges.input_chain(node, tensor) for tensor in node.inputs) for node in edges.nodes}
    taken = {node for chains in before.values() for chain in chains for node in chain}
    units = []
    for node in edges.nodes:
        if node not in taken:
            after = edges.output_chain(node, taken)
            taken.update(after)
            units.append(FusionGroup(node, before[node], after))
    return units


def cut_steps(unit: FusionGroup) -> Iterator[tuple[FusionGroup, FusionGroup]]:
    """Each way to make a unit of the steps from some point on, with what stays, the longest first."""
    for at in reversed(range(len(unit.after))):
        first, *rest = unit.after[at:]
        if not isinstance(first.operator, ops.Reshape):
            yield dataclasses.replace(unit, after=unit.after[:at]), FusionGroup(first, ((),), tuple(rest))


def sole_readers(graph: Graph) -> dict[Tensor, Node]:
    """The tensors that need never reach memory, each with the one node that reads it."""
    return _Edges(graph).sole_consumer


class _Edges:
    """The live nodes, and the tensors that have a single consumer and so need never reach memory."""

    def __init__(self, graph: Graph) -> None:
        live, results = remove_dead_code(graph), set(graph.results)
        self.nodes = live.nodes
        self.sole_consumer = {
            tensor: readers[0]
            for tensor, readers in live.consumers().items()
            if len(readers) == 1 and tensor not in results
        }
        self.producer = {t: node for t, node in live.producers().items() if t in self.sole_consumer}

    def input_chain(self, core: Node, tensor: Tensor) -> tuple[Node, ...]:
        widens_inputs = isinstance(core.operator, ops.Elementwise | ops.Reduction)
        if not widens_inputs or isinstance(core.operator, (*_CONVERSIONS, ops.Staged)):
            return ()
        chain: tuple[Node, ...] = ()
        walked: tuple[Node, ...] = ()
        while len(steps_of(chain)) < _INPUT_STEPS and (node := self.producer.get(tensor)):
            walked = (node, *walked)
            if _is_input_step(node) and _stay_together(node, core):
                chain = walked
            elif not isinstance(node.operator, ops.Reshape):
                break
            tensor = node.inputs[0]
        return chain

    def output_chain(self, core: Node, taken: set[Node]) -> tuple[Node, ...]:
        if not isinstance(core.operator, Primitive) or isinstance(core.operator, ops.Movement | ops.Staged):
            return ()
        slots = list(_AFTER_TABLE if isinstance(core.operator, ops.Table) else _OUTPUT_STAGE)
        chain: tuple[Node, ...] = ()
        walked: tuple[Node, ...] = ()
        tensor = core.output
        while (node := self.sole_consumer.get(tensor)) and node not in taken:
            walked, tensor = (*walked, node), node.outputs[0]
            if isinstance(node.operator, ops.Reshape):
                continue
            while slots and not isinstance(node.operator, slots[0]):
                del slots[0]
            if not (slots and _is_output_step(node, core) and _stay_together(node, core)):
                break
            slots = list(_AFTER_TABLE) if isinstance(node.operator, ops.Table) else slots[1:]
            chain = walked
        return chain


def _stay_together(step: Node, core: Node) -> bool:
    """A node that is marked for the host must not take an unmarked one there."""
    return (step.host_reason is None) == (core.host_reason is None)


def _is_input_step(node: Node) -> bool:
    if not isinstance(node.operator, _CONVERSIONS) or is_per_channel(node.operator):
        return False
    return (
        node.output.dtype is DType.INT32
        and node.inputs[0].dtype.is_integer
        and node.inputs[0].dtype.bits <= 32
    )


def _is_output_step(node: Node, core: Node) -> bool:
    if isinstance(node.operator, ops.Cast):
        return node.inputs[0].dtype.is_integer and node.output.dtype.is_integer
    return not is_per_channel(node.operator) or node.output.shape[-1:] == core.output.shape[-1:]


def _absorb_padding(graph: Graph) -> Graph:
    """A convolution pads with its zero point or pad value for free, and so can absorb such a PAD."""
    producers = graph.producers()

    def absorbed(node: Node) -> Node:
        conv = node.operator
        producer = producers.get(node.inputs[0]) if isinstance(conv, ops.Convolution) else None
        if not (producer and isinstance(conv, ops.Convolution) and isinstance(producer.operator, ops.Pad)):
            return node
        edges = producer.operator.padding
        if isinstance(conv, ops.ArrayConv2d) and not any(conv.pad):
            conv = dataclasses.replace(conv, pad_value=int(producer.operator.value))
        border = conv.pad_value if isinstance(conv, ops.ArrayConv2d) else conv.input_zp
        if producer.operator.value != border or any(edges[:2] + edges[-2:]):
            return node
        pad = tuple(own + more for own, more in zip(conv.pad, edges[2:-2], strict=True))
        inputs = (*producer.inputs, *node.inputs[1:])
        return dataclasses.replace(node, operator=dataclasses.replace(conv, pad=pad), inputs=inputs)

    return dataclasses.replace(graph, nodes=[absorbed(node) for node in graph.nodes])
