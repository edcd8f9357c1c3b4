"""Cuts a graph into stages: runs of units on the kernels, and between them what they do not cover."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Graph, Node, Primitive, Tensor, ops
from npu_sim.ir.graph import outside_inputs
from npu_sim.ir.passes.folding import constant_result
from npu_sim.ir.passes.fusion import Unit, fuse
from npu_sim.kernels import fused
from npu_sim.kernels.assembly import Assembly, NotCoveredError, Value, cover
from npu_sim.kernels.isa import InstructionSet

_GROUP_BYTES = 160 << 10
"""Samples go through the kernels in groups whose largest tensor has about this size, to stay in cache."""
_LARGEST_GROUP = 48


@dataclass
class Stage:
    """Without an assembly, or when its routine gives up, the plain operators run `nodes`."""

    nodes: list[Node] = field(default_factory=list)
    assembly: Assembly | None = None
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    keep: set[Tensor] = field(default_factory=set)
    """What later stages read, and the graph's outputs."""


def plain_plan(graph: Graph) -> list[Stage]:
    return [Stage([node for unit in fuse(graph) for node in unit.nodes], keep=set(graph.outputs))]


def kernel_plan(graph: Graph, datapath: Datapath, isa: InstructionSet) -> list[Stage]:
    units = fuse(_with_constants_folded(graph, datapath))
    held = [tensor for unit in units for tensor in (*unit.inputs, *unit.outputs) if not tensor.is_constant]
    largest = max([1, *(tensor.type.nbytes for tensor in held)])
    planner = _Planner(isa, datapath, min(max(_GROUP_BYTES // largest, 1), _LARGEST_GROUP))
    for unit in units:
        if not planner.add(unit):
            for node in unit.nodes:
                if not planner.add(Unit(node, ((),) * len(node.inputs), ())):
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
    def __init__(self, isa: InstructionSet, datapath: Datapath, group: int) -> None:
        self._settings = isa, datapath, group
        self._stages: list[tuple[Stage, dict[Tensor, Value]]] = []

    def add(self, unit: Unit) -> bool:
        """Add a unit to the open run of kernels, or start one; False if they do not cover it."""
        is_open = bool(self._stages and self._stages[-1][0].assembly)
        stage, values = self._stages[-1] if is_open else (Stage(assembly=Assembly(*self._settings)), {})
        assert stage.assembly
        needed = [
            tensor for tensor in dict.fromkeys(unit.inputs) if tensor not in values and tensor.data is None
        ]
        try:
            with stage.assembly.attempt():
                cover(isinstance(unit.core.operator, Primitive))
                taken = {tensor: stage.assembly.take(tensor.type) for tensor in needed}
                result = _emit(stage.assembly, unit, ChainMap(taken, values))
        except NotCoveredError:
            return False
        values |= taken | {unit.outputs[0]: result}
        stage.inputs += needed
        stage.nodes += unit.nodes
        if not is_open:
            self._stages.append((stage, values))
        return True

    def add_plain(self, node: Node) -> None:
        if not self._stages or self._stages[-1][0].assembly:
            self._stages.append((Stage(), {}))
        self._stages[-1][0].nodes.append(node)

    def finish(self, outputs: Sequence[Tensor]) -> list[Stage]:
        needed = set(outputs)
        for stage, values in reversed(self._stages):
            stage.keep = set(needed)
            if all(isinstance(node.operator, ops.Movement) for node in stage.nodes):
                stage.assembly = None  # NumPy moves data for less than it costs to copy it in and out.
            if stage.assembly:
                stage.outputs = [
                    tensor for tensor in values if tensor in needed and tensor not in stage.inputs
                ]
                for tensor in stage.outputs:
                    stage.assembly.give(values[tensor])
            needed -= {tensor for node in stage.nodes for tensor in node.outputs}
            needed.update(tensor for tensor in outside_inputs(stage.nodes) if not tensor.is_constant)
        return [stage for stage, _ in self._stages]


def _emit(assembly: Assembly, unit: Unit, values: Mapping[Tensor, Value]) -> Value:
    operands = [
        (values[tensor] if tensor.data is None else Value(tensor.type, tensor.data)).reshaped(seen.shape)
        for tensor, seen in zip(unit.inputs, unit.core.inputs, strict=True)
    ]
    result = fused.emit(assembly, unit.operation, operands, unit.core.output.shape)
    return result.reshaped(unit.outputs[0].shape)
