"""An operator that only the model's own firmware has. It holds its place in the graph, but cannot be run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.errors import UnsupportedError
from npu_sim.ir import Context, Graph, Layer, Operator, TensorType, require


@dataclass(frozen=True)
class Custom(Operator):
    """`results` are the types that the file declares."""

    name = "CUSTOM"

    results: tuple[TensorType, ...]

    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return self.results

    def execute(
        self, context: Context, inputs: Sequence[np.ndarray], results: Sequence[TensorType]
    ) -> tuple[np.ndarray, ...]:
        raise UnsupportedError(_not_supported([context.layer]))

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        require(False, "is a custom operator, whose meaning is unknown")


def custom_layers(graph: Graph) -> list[Layer]:
    return list(dict.fromkeys(node.layer for node in graph.all_nodes() if isinstance(node.operator, Custom)))


def why_not_runnable(graph: Graph) -> str | None:
    """The value for `Graph.cannot_run`."""
    layers = custom_layers(graph)
    return _not_supported(layers) if layers else None


def _not_supported(layers: Sequence[Layer]) -> str:
    listed = "".join(f"\n  {layer}: this operator is not supported" for layer in layers)
    return f"a model with custom operators can only be inspected and estimated:{listed}"
