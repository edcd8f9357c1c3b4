"""Replaces the compiled segments of a graph by the layers that their commands compute."""

import dataclasses
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from typing import NamedTuple

import numpy as np

from npu_sim.errors import UnpredictableError
from npu_sim.ethosu.lifting.dataflow import Scratch, SymbolicMachine, SymbolicOperation
from npu_sim.ethosu.lifting.gathering import Gatherer
from npu_sim.ethosu.lifting.joining import Joined, join
from npu_sim.ethosu.lifting.leftovers import Leftover
from npu_sim.ethosu.lifting.origins import Origins, SymbolicArray
from npu_sim.ethosu.lifting.terms import CannotLiftError, TermBuilder, require_liftable
from npu_sim.ethosu.segment import EthosUSegment
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Context, Graph, Layer, Node, State, Tensor, ops
from npu_sim.kernels.batch.runner import BatchRunner
from npu_sim.machine.storage import Storage


class LiftedGraph(NamedTuple):
    graph: Graph
    """For running only: it has types that the verifier refuses."""
    layers: frozenset[Layer] = frozenset()
    """Those of the lifted nodes."""
    leftovers: tuple[Leftover, ...] = ()
    """The states that the graph has gained."""
    obstacle: str | None = None
    """Why the segments stay as they were."""

    def run_on(
        self,
        runner: BatchRunner,
        inputs: Sequence[np.ndarray],
        context: Context,
        state: MutableMapping[str, np.ndarray],
    ) -> list[np.ndarray] | None:
        """None if a lifted stream broke a rule: only its own commands tell what then happens, and where."""
        try:
            outputs = runner.run(inputs, context, state)
        except UnpredictableError:
            if self.layers:
                return None
            raise
        return None if any(hazard.layer in self.layers for hazard in context.hazards) else outputs


def lift(graph: Graph, datapath: Datapath) -> LiftedGraph:
    """Segments inside the graph's own branches and loops are left alone."""
    if not any(isinstance(node.operator, EthosUSegment) for node in graph.nodes):
        return LiftedGraph(graph)
    try:
        return _Lifter(graph, datapath).lifted()
    except (CannotLiftError, MemoryError) as obstacle:
        return LiftedGraph(graph, obstacle=str(obstacle) or "there is too little memory")


class _Lifter:
    """Origins pass from one segment to the next, so the arena that they share is never copied."""

    def __init__(self, graph: Graph, datapath: Datapath) -> None:
        rounds_in_floats = datapath.rounding_for(Rounding.SINGLE).uses_floats
        is_foreign = datapath.engines or datapath.stages or datapath.saturates_each_addition
        require_liftable(not (rounds_in_floats or is_foreign), "the datapath is not an Ethos-U's")
        self._graph, self._datapath, self._origins = graph, datapath, Origins()
        self._from_host: dict[Tensor, SymbolicArray] = {}
        self._to_host: dict[Tensor, SymbolicArray] = {}
        # These come with the position of their segment among the graph's nodes.
        self._operations: list[tuple[int, SymbolicOperation]] = []
        self._scratch: list[tuple[int, Scratch]] = []

    def lifted(self) -> LiftedGraph:
        self._follow_bytes()
        live, left = self._live()
        operations, scratch = defaultdict(list), defaultdict(list)
        for joined in join(live):
            operations[joined.segment].append(joined)
        for position, each in left:
            scratch[position].append(each)
        builder = TermBuilder(self._datapath, self._graph.nodes[0].layer)
        gatherer, states, leftovers = Gatherer(self._origins, builder), list[State](), list[Leftover]()
        for tensor, array in self._from_host.items():
            gatherer.add(self._origins.makers(array), array, builder.of(tensor))

        for position, node in enumerate(self._graph.nodes):
            if not isinstance(node.operator, EthosUSegment):
                builder.nodes.append(node)
                continue
            updates = []
            for region, addresses, before, after in scratch[position]:
                name = f"{node.layer}: leftover {len(states)} in {region.name}"
                tensor, update = Tensor(name, before.type), Tensor(f"{name}, updated", after.type)
                states.append(
                    State(tensor, Storage([region]).arrays[region][addresses].view(np.int8), update)
                )
                leftovers.append(Leftover(name, node.operator.program, region, addresses))
                gatherer.add(self._origins.makers(before), before, builder.of(tensor))
                updates.append((after, update))
            for symbolic, _, made, _ in operations[position]:
                builder.layer = symbolic.operation.core.layer
                term = symbolic.lowered(builder, [gatherer.read(each) for each in symbolic.reads])
                gatherer.add(made, symbolic.result, term.broadcast(symbolic.result.shape))
            builder.layer = node.layer
            for array, tensor in updates + [
                (self._to_host[each], each) for each in node.outputs if each in self._to_host
            ]:
                builder.nodes.append(
                    Node(ops.Identity(), (gatherer.read(array).tensor,), (tensor,), node.layer)
                )
        graph = dataclasses.replace(self._graph, nodes=builder.nodes, states=[*self._graph.states, *states])
        layers = frozenset(node.layer for node in set(graph.nodes).difference(self._graph.nodes))
        return LiftedGraph(graph, layers, tuple(leftovers))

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
                self._scratch += [(position, each) for each in machine.scratch]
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

    def _live(self) -> tuple[list[Joined], list[tuple[int, Scratch]]]:
        """The operations that the host needs, and the bytes that they take from the run before.

        What the stream leaves in those bytes is then needed too, which may bring in more of both.
        """
        makers, left, count = self._origins.makers, list[tuple[int, Scratch]](), 0
        while True:
            reads = [*self._to_host.values(), *(each.after for _, each in left)]
            needed, live = set(makers(*reads)), []
            for segment, operation in reversed(self._operations):
                if not needed.isdisjoint(made := makers(operation.result)):
                    live.append(Joined(operation, segment, made, makers(*operation.reads)))
                    needed |= live[-1].needs
                    reads += operation.reads
            left = [
                (at, _part_read(each, reads)) for at, each in self._scratch if makers(each.before) <= needed
            ]
            count, earlier = sum(len(each.addresses) for _, each in left), count
            if count == earlier:
                return live[::-1], left


def _part_read(scratch: Scratch, reads: list[SymbolicArray]) -> Scratch:
    region, addresses, before, after = scratch
    is_read = np.zeros(len(addresses), bool)
    for array in reads:
        offsets = array.origins - before.starts[0]
        is_read[offsets[(offsets >= 0) & (offsets < len(addresses))]] = True
    before, after = (SymbolicArray.of(each.origins[is_read], each.dtype) for each in (before, after))
    return Scratch(region, addresses[is_read], before, after)
