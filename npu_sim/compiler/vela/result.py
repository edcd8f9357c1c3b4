"""What Vela made of a model."""

from collections.abc import Mapping
from dataclasses import dataclass

from npu_sim.ir import Graph, Layer


@dataclass(frozen=True)
class VelaGraph:
    graph: Graph
    """Segments and host nodes, with the model's own inputs, outputs and layers."""
    host_reasons: Mapping[Layer, str]
    notes: tuple[str, ...] = ()

    def host_reason(self, layer: Layer) -> str:
        return self.host_reasons.get(layer, "Vela leaves it to the CPU")
