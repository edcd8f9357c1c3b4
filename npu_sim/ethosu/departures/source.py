"""The results of a source model's layers, and which of them a command stream must hold."""

from npu_sim.ir import Graph, Node, Tensor, ops


class Source:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.producers = graph, graph.producers()
        consumers, outputs = graph.consumers(), set(graph.outputs)
        self.results = {
            tensor: node.layer
            for tensor, node in self.producers.items()
            if tensor.type.size
            and (tensor.origin or tensor in outputs or any(n.layer != node.layer for n in consumers[tensor]))
        }
        """In the order in which they are made."""
        self.order = {tensor: position for position, tensor in enumerate(self.results)}
        positions = {node: position for position, node in enumerate(graph.nodes)}
        self.layer_nodes = {
            tensor: sorted(self._nodes_behind(tensor), key=positions.__getitem__) for tensor in self.results
        }
        """The nodes that make each result from earlier ones."""

    def only_moves(self, tensor: Tensor) -> bool:
        return all(isinstance(node.operator, ops.Movement) for node in self.layer_nodes[tensor])

    def accumulates(self, tensor: Tensor) -> bool:
        return any(isinstance(node.operator, ops.Accumulating) for node in self.layer_nodes[tensor])

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether the NPU is sure to make it. Vela may fold away movement, floats and int32 steps."""
        return self.accumulates(tensor) or (is_narrow(tensor) and not self.only_moves(tensor))

    def _nodes_behind(self, result: Tensor) -> set[Node]:
        nodes: set[Node] = set()
        waiting = [self.producers[result]]
        while waiting:
            if (node := waiting.pop()) not in nodes:
                nodes.add(node)
                waiting += [
                    self.producers[t] for t in node.inputs if t in self.producers and t not in self.results
                ]
        return nodes


def is_narrow(tensor: Tensor) -> bool:
    return not tensor.dtype.is_float and tensor.dtype.bits in (8, 16)
