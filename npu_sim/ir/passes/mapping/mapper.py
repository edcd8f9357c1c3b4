"""Rewrites a graph for a datapath that has stages."""

import contextlib
import dataclasses
import weakref
from dataclasses import dataclass, field

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Graph, Layer, Node, Primitive, Tensor, ops
from npu_sim.ir.graph import outside_inputs
from npu_sim.ir.ops.convolution import macs_of
from npu_sim.ir.passes.dead_code import remove_dead_code
from npu_sim.ir.passes.mapping.lowering import Lowered, Lowerer
from npu_sim.ir.passes.mapping.regions import Region, UnmappableError, constants_of, regions_of
from npu_sim.ir.passes.rewriter import Rewriter

_CONVERSIONS = (ops.Rescale, ops.Cast, ops.Quantize, ops.Dequantize)
_STEPS = (ops.Rescale, ops.Cast, ops.Clamp)


@dataclass(frozen=True)
class MappedGraph:
    graph: Graph
    losses: dict[Layer, dict[str, str]] = field(default_factory=dict)
    """For each mapped layer, what each stage loses against the model's arithmetic, by the stage's name."""
    densified: tuple[Layer, ...] = ()
    """The depthwise layers that run as dense convolutions."""


_MAPPED: weakref.WeakKeyDictionary[Graph, tuple[Datapath, MappedGraph]] = weakref.WeakKeyDictionary()
"""The latest mapping of each graph, because `evaluate` asks for it again with every sample."""


def map_to_stages(graph: Graph, datapath: Datapath | None) -> MappedGraph:
    """The graph in the datapath's own operators. One that is already stated in them is left as it is."""
    is_stated = any(isinstance(node.operator, ops.Staged) for node in graph.all_nodes())
    if datapath is None or not datapath.has_stages or is_stated:
        return MappedGraph(graph)
    if graph not in _MAPPED or _MAPPED[graph][0] != datapath:
        _MAPPED[graph] = datapath, _Mapper(remove_dead_code(graph), datapath).mapped()
    return _MAPPED[graph][1]


class _Mapper:
    def __init__(self, graph: Graph, datapath: Datapath) -> None:
        self._graph, self._datapath, self._constants = graph, datapath, constants_of(graph)
        self._readers = graph.consumers()
        self._lowerer = Lowerer(datapath, self._constants, graph.producers())
        self._regions = [
            each for each in regions_of(graph, self._constants) if any(map(_computes, each.nodes))
        ]
        self._lowered: dict[Region, Lowered] = {}
        self._on_host: dict[Region, str] = {}
        self._absorbed: dict[Region, Region] = {}
        """For a residual's region, the convolution's that it is fused with."""
        self._rewriter = Rewriter(graph)

    def mapped(self) -> MappedGraph:
        self._lower_each()
        self._fuse_residuals()
        reasons = {node: reason for region, reason in self._on_host.items() for node in region.nodes}
        ending = {region.nodes[-1]: region for region in self._lowered}
        replaced = {node for region in (*self._lowered, *self._absorbed.values()) for node in region.nodes}
        losses: dict[Layer, dict[str, str]] = {}
        densified = [node.layer for node in replaced if isinstance(node.operator, ops.DepthwiseConv2d)]
        for node in self._graph.nodes:
            if region := ending.get(node):
                self._emit(region, self._lowered[region])
                losses[node.layer] = losses.get(node.layer, {}) | self._lowered[region].losses
            elif node.outputs and node.output in self._constants:
                folded = dataclasses.replace(node.output, data=self._constants[node.output])
                self._rewriter.replace(node.output, folded)
            elif node not in replaced:
                bodies = [map_to_stages(body, self._datapath) for body in node.bodies]
                densified += [layer for body in bodies for layer in body.densified]
                kept = node.with_bodies([body.graph for body in bodies])
                self._rewriter.copy(dataclasses.replace(kept, host_reason=reasons.get(node)))
        graph = remove_dead_code(self._rewriter.finish())
        return MappedGraph(graph, losses, tuple(sorted(set(densified), key=lambda layer: layer.index)))

    def _needs_stages(self, region: Region) -> bool:
        """An engine without stages has the model's own arithmetic, and takes its steps as they are."""
        cores = [node for node in region.nodes if _computes(node) and not isinstance(node.operator, _STEPS)]
        return any(map(self._meets_stages, cores or region.nodes))

    def _meets_stages(self, node: Node) -> bool:
        if not (_computes(node) and isinstance(operator := node.operator, Primitive)):
            return False
        return any(self._datapath.stream_from(self._datapath.engine_for(operator.name, operator.work.engine)))

    def _lower_each(self) -> None:
        """A layer goes to the host whole, so the parts of it that could be mapped go too."""
        blocked: dict[Layer, str] = {}
        for region in self._regions:
            if region.layers <= blocked.keys() or not self._needs_stages(region):
                continue
            try:
                self._require_one_result(region)
                self._lowered[region] = self._lowerer.lower(region)
            except UnmappableError as cause:
                self._on_host[region] = f"this target cannot compute it: {cause}"
                # A conversion of the model's input or output only borrows the layer beside it.
                if len(region.nodes) > 1 or not isinstance(region.core.operator, _CONVERSIONS):
                    blocked = dict.fromkeys(region.layers, self._on_host[region]) | blocked
        for region in self._regions:
            if reason := next((blocked[node.layer] for node in region.nodes if node.layer in blocked), None):
                self._lowered.pop(region, None)
                self._on_host[region] = reason

    def _require_one_result(self, region: Region) -> None:
        inside = set(region.nodes)
        for node in region.nodes[:-1]:
            if any(t in self._graph.results or not inside.issuperset(self._readers[t]) for t in node.outputs):
                raise UnmappableError("its stages give one result, and store nothing in between")
        if not all(tensor.type.size for node in region.nodes for tensor in (*node.inputs, *node.outputs)):
            raise UnmappableError("it has an empty tensor")

    def _fuse_residuals(self) -> None:
        """Of two convolutions, the longer takes the residual, whose fetch it can better hide."""
        convolutions = {each.output: each for each in self._lowered if macs_of(each.core)}
        for region in list(self._lowered):
            if macs_of(region.core) or not isinstance(region.core.operator, ops.Add | ops.Sub | ops.Mul):
                continue
            feeding = [
                convolutions[tensor]
                for tensor in outside_inputs(region.nodes)
                if tensor in convolutions
                and len(self._readers[tensor]) == 1
                and tensor not in self._graph.results
            ]
            for convolution in sorted(feeding, key=lambda each: -macs_of(each.core)):
                with contextlib.suppress(UnmappableError):
                    self._lowered[region] = self._lowerer.fused(convolution, region)
                    self._absorbed[region] = convolution
                    del self._lowered[convolution]
                    break

    def _emit(self, region: Region, lowered: Lowered) -> None:
        rewriter, result = self._rewriter, region.output
        value, last_layer = rewriter[lowered.source], region.nodes[-1].layer
        for operator, layer, operands in lowered.instructions:
            if isinstance(operator, ops.Reshape) and operator.shape == value.shape:
                continue
            role = operator.stage.name if isinstance(operator, ops.StageOperator) else operator.name.lower()
            named = Tensor(f"{result.name}/{role}", result.type)
            value = rewriter.add(operator, [value, *(rewriter[each] for each in operands)], layer, named)
        if value.shape != result.shape:
            value = rewriter.add(ops.Reshape(result.shape), [value], last_layer, result)
        value.name, value.quantization, value.origin = result.name, result.quantization, result.origin
        rewriter.replace(result, value)


def _computes(node: Node) -> bool:
    return isinstance(node.operator, Primitive) and not isinstance(node.operator, ops.Movement)
