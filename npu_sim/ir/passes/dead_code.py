"""Removes the nodes that no output or state depends on."""

import dataclasses

from npu_sim.ir import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """Unused inputs stay: they are the model's interface."""
    needed = set(graph.results)
    alive = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            alive.append(node)
    return dataclasses.replace(graph, nodes=alive[::-1])
