"""Replaces the compiled segments of a graph by the layers that their commands compute."""

import dataclasses
from collections import defaultdict
from typing import NamedTuple

from npu_sim.ethosu.lifting.dataflow import Origins, SymbolicArray, SymbolicMachine, SymbolicOperation
from npu_sim.ethosu.lifting.gathering import Gatherer
from npu_sim.ethosu.lifting.joining import Joined, join
from npu_sim.ethosu.lifting.terms import CannotLiftError, TermBuilder, require_liftable
from npu_sim.ethosu.segment import EthosUSegment
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Graph, Layer, Node, Tensor, ops


class LiftedGraph(NamedTuple):
    graph: Graph
    """For running only: it has types that the verifier refuses."""
    layers: frozenset[Layer] = frozenset()
    """Those of the lifted nodes. After a hazard in one of them, only the program has the right bits."""
    obstacle: str | None = None
    """Why the segments stay as they were."""


def lift(graph: Graph, datapath: Datapath) -> LiftedGraph:
    """Segments inside the graph's own branches and loops are left alone."""
    if not any(isinstance(node.operator, EthosUSegment) for node in graph.nodes):
        return LiftedGraph(graph)
    try:
        nodes = _Lifter(graph, datapath).nodes()
    except CannotLiftError as obstacle:
        return LiftedGraph(graph, obstacle=str(obstacle))
    layers = frozenset(node.layer for node in set(nodes).difference(graph.nodes))
    return LiftedGraph(dataclasses.replace(graph, nodes=nodes), layers)


class _Lifter:
    """Origins pass from one segment to the next, so the arena that they share is never copied."""

    def __init__(self, graph: Graph, datapath: Datapath) -> None:
        rounds_in_floats = datapath.rounding_for(Rounding.SINGLE).uses_floats
        is_foreign = datapath.engines or datapath.stages or datapath.saturates_each_addition
        require_liftable(not (rounds_in_floats or is_foreign), "the datapath is not an Ethos-U's")
        self._graph, self._datapath, self._origins = graph, datapath, Origins()
        self._from_host: dict[Tensor, SymbolicArray] = {}
        self._to_host: dict[Tensor, SymbolicArray] = {}
        self._operations: list[tuple[int, SymbolicOperation]] = []
        """Each with the position of its segment among the graph's nodes."""

    def nodes(self) -> list[Node]:
        self._follow_bytes()
        by_segment = defaultdict(list)
        for joined in join(self._live_operations()):
            by_segment[joined.segment].append(joined)
        builder = TermBuilder(self._datapath, self._graph.nodes[0].layer)
        gatherer = Gatherer(self._origins, builder)
        for tensor, array in self._from_host.items():
            gatherer.add(self._origins.makers(array), array, builder.of(tensor))
        for position, node in enumerate(self._graph.nodes):
            if not isinstance(node.operator, EthosUSegment):
                builder.nodes.append(node)
                continue
            for symbolic, _, made, _ in by_segment[position]:
                builder.layer = symbolic.operation.core.layer
                term = symbolic.lowered(builder, [gatherer.read(each) for each in symbolic.reads])
                gatherer.add(made, symbolic.result, term.broadcast(symbolic.result.shape))
            builder.layer = node.layer
            for tensor in filter(self._to_host.__contains__, node.outputs):
                result = gatherer.read(self._to_host[tensor]).tensor
                builder.nodes.append(Node(ops.Identity(), (result,), (tensor,), node.layer))
        return builder.nodes

    def _follow_bytes(self) -> None:
        nodes = self._graph.nodes
        on_host = [node for node in nodes if not isinstance(node.operator, EthosUSegment)]
        wanted = {*self._graph.results, *(tensor for node in on_host for tensor in node.inputs)}
        last_reader = {tensor: node for node in nodes for tensor in node.inputs}
        held: dict[Tensor, SymbolicArray] = {}
        for position, node in enumerate(nodes):
            if isinstance(node.operator, EthosUSegment):
                machine = SymbolicMachine(node.operator.program, self._datapath, self._origins)
                outputs = machine.run([held.get(tensor) or self._take(tensor) for tensor in node.inputs])
                self._operations += [(position, each) for each in machine.operations]
                held = {
                    tensor: array for tensor, array in held.items() if last_reader.get(tensor) is not node
                }
                held.update(zip(node.outputs, outputs, strict=True))
                self._to_host |= {tensor: held[tensor] for tensor in node.outputs if tensor in wanted}

    def _take(self, tensor: Tensor) -> SymbolicArray:
        if tensor.data is not None:
            return SymbolicArray.of_constant(tensor.data, tensor.dtype)
        if tensor not in self._from_host:
            self._from_host[tensor] = self._origins.fresh(tensor.type)
        return self._from_host[tensor]

    def _live_operations(self) -> list[Joined]:
        needed, live = set(self._origins.makers(*self._to_host.values())), []
        for segment, operation in reversed(self._operations):
            if not needed.isdisjoint(made := self._origins.makers(operation.result)):
                live.append(Joined(operation, segment, made, self._origins.makers(*operation.reads)))
                needed |= live[-1].needs
        return live[::-1]
