"""The pass pipeline for channels-first formats: dead code, constant folding, then layout."""

from npu_sim.ir import Graph
from npu_sim.ir.passes.dead_code import remove_dead_code
from npu_sim.ir.passes.folding import fold_constants
from npu_sim.ir.passes.layout import optimize_layout


def simplify(graph: Graph) -> Graph:
    """A graph with the same interface and the same bits, without constant, dead or cancelling nodes."""
    return optimize_layout(fold_constants(remove_dead_code(graph)))
