"""Partitions a graph into runs of fused operations on the kernels, and the plain nodes between them."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Graph, Node, Primitive, Tensor, ops
from npu_sim.ir.context import host_datapath
from npu_sim.ir.graph import outside_inputs
from npu_sim.ir.passes.folding import constant_result
from npu_sim.ir.passes.fusion import FusionGroup, fuse
from npu_sim.kernels import selection
from npu_sim.kernels.builder import NoKernelError, RoutineBuilder, Value, require_supported
from npu_sim.kernels.isa import InstructionSet

_GROUP_BYTES = 160 << 10
"""Samples go through the kernels in groups whose largest tensor has about this size, to stay in cache."""
_MOST_GROUP_BYTES = 800 << 10
"""Weights that outgrow the cache are fetched once for each group, so groups then grow with them."""
_LARGEST_GROUP = 48


@dataclass
class Partition:
    """Without a builder, or when its routine gives up, the plain operators run `nodes`."""

    nodes: list[Node] = field(default_factory=list)
    builder: RoutineBuilder | None = None
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    keep: set[Tensor] = field(default_factory=set)
    """What later partitions read, and the graph's outputs."""


def plain_plan(graph: Graph) -> list[Partition]:
    return [Partition([node for unit in fuse(graph) for node in unit.nodes], keep=set(graph.outputs))]


def kernel_plan(
    graph: Graph, datapath: Datapath, isa: InstructionSet, carried: Collection[Tensor] = ()
) -> list[Partition]:
    """`carried` are the inputs and outputs that stand for states, which take the samples one at a time."""
    units = fuse(_with_constants_folded(graph, datapath))
    held = [tensor for unit in units for tensor in (*unit.inputs, *unit.outputs) if not tensor.is_constant]
    largest = max([1, *(tensor.type.nbytes for tensor in held)])
    weights = sum(tensor.type.nbytes for unit in units for tensor in unit.inputs if tensor.is_constant)
    budget = min(max(weights // 8, _GROUP_BYTES), _MOST_GROUP_BYTES)
    group = 1 if carried else min(max(budget // largest, 1), _LARGEST_GROUP)
    planner = _Planner(isa, datapath, group, carried)
    for unit in units:
        if not planner.add(unit):
            for node in unit.nodes:
                if not planner.add(FusionGroup(node, ((),) * len(node.inputs), ())):
                    planner.add_plain(node)
    return planner.finish(graph.outputs)


def _with_constants_folded(graph: Graph, datapath: Datapath) -> Graph:
    """Kernels need constant weights, which a file may still reshape. Other tensors keep their identity."""
    folded: dict[Tensor, Tensor] = {}
    nodes = []
    for original in graph.nodes:
        node = replace(original, inputs=tuple(folded.get(tensor, tensor) for tensor in original.inputs))
        alike_everywhere = datapath == Datapath() or isinstance(node.operator, ops.Movement)
        value = constant_result(node, node.inputs) if alike_everywhere else None
        if value is None or node.output in graph.outputs:
            nodes.append(node)
        else:
            folded[node.output] = replace(node.output, data=value)
    return replace(graph, nodes=nodes)


class _Planner:
    def __init__(
        self, isa: InstructionSet, datapath: Datapath, group: int, carried: Collection[Tensor]
    ) -> None:
        self._settings, self._carried = (isa, datapath, group), carried
        self._partitions: list[tuple[Partition, dict[Tensor, Value]]] = []

    def add(self, unit: FusionGroup) -> bool:
        """Add a unit to the open run of kernels, or start one; False if they do not cover it."""
        is_open = bool(self._partitions and self._partitions[-1][0].builder)
        partition, values = (
            self._partitions[-1] if is_open else (Partition(builder=RoutineBuilder(*self._settings)), {})
        )
        assert partition.builder
        needed = [
            tensor for tensor in dict.fromkeys(unit.inputs) if tensor not in values and tensor.data is None
        ]
        try:
            with partition.builder.attempt():
                require_supported(isinstance(unit.core.operator, Primitive))
                taken = {
                    tensor: partition.builder.take(tensor.type, tensor in self._carried) for tensor in needed
                }
                result = _emit(partition.builder, unit, ChainMap(taken, values))
        except NoKernelError:
            return False
        values |= taken | {unit.outputs[0]: result}
        partition.inputs += needed
        partition.nodes += unit.nodes
        if not is_open:
            self._partitions.append((partition, values))
        return True

    def add_plain(self, node: Node) -> None:
        if not self._partitions or self._partitions[-1][0].builder:
            self._partitions.append((Partition(), {}))
        self._partitions[-1][0].nodes.append(node)

    def finish(self, outputs: Sequence[Tensor]) -> list[Partition]:
        needed = set(outputs)
        for partition, values in reversed(self._partitions):
            partition.keep = set(needed)
            only_moves = all(isinstance(node.operator, ops.Movement) for node in partition.nodes)
            if only_moves and not (self._carried and len(self._partitions) == 1):
                partition.builder = None  # NumPy moves data for less than it costs to copy it in and out.
            if partition.builder:
                partition.outputs = [
                    tensor for tensor in values if tensor in needed and tensor not in partition.inputs
                ]
                for tensor in partition.outputs:
                    partition.builder.give(values[tensor], tensor in self._carried)
            needed -= {tensor for node in partition.nodes for tensor in node.outputs}
            needed.update(tensor for tensor in outside_inputs(partition.nodes) if not tensor.is_constant)
        return [partition for partition, _ in self._partitions]


def _emit(builder: RoutineBuilder, unit: FusionGroup, values: Mapping[Tensor, Value]) -> Value:
    is_as_on_host = builder.datapath == host_datapath(builder.datapath)
    require_supported(is_as_on_host or not any(node.host_reason for node in unit.nodes))
    operands = [
        (values[tensor] if tensor.data is None else Value(tensor.type, tensor.data)).reshaped(seen.shape)
        for tensor, seen in zip(unit.inputs, unit.core.inputs, strict=True)
    ]
    result = selection.emit(builder, unit.operation, operands, unit.core.output.shape)
    return result.reshaped(unit.outputs[0].shape)
