"""Runs a model while watching the tensors of its file, or while replacing them with an oracle's."""

from collections.abc import Collection, Hashable, Mapping, MutableMapping

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, Graph, Layer, Node, Tensor
from npu_sim.ir.context import host_datapath
from npu_sim.ir.ops.interpreter import run_graph

Key = Hashable
"""Names a tensor of the file, in any graph that was read from that file."""
FileValues = dict[Key, np.ndarray]
"""Values in the file's layouts and types."""


def key_of(tensor: Tensor) -> Key:
    return (tensor.origin.name, tensor.origin.index) if tensor.origin else tensor.name


def as_in_file(tensor: Tensor, value: np.ndarray) -> np.ndarray:
    return tensor.origin.to_file(value) if tensor.origin else value


class Stepper:
    """Evaluates a graph one sample at a time. Layers in `on_host` ignore the NPU's datapath."""

    def __init__(self, graph: Graph, datapath: Datapath, on_host: Collection[Layer] = ()) -> None:
        self.graph, self._datapath, self._on_host = graph, datapath, on_host
        self.watched: dict[Key, Tensor] = {}
        """For each tensor of the file, the first tensor of the graph that holds its values."""
        for node in graph.nodes:
            for tensor in node.outputs:
                if tensor.origin or tensor in graph.outputs:
                    self.watched.setdefault(key_of(tensor), tensor)

    def step(
        self,
        sample: Mapping[str, np.ndarray],
        state: MutableMapping[str, np.ndarray],
        replacements: FileValues | None = None,
        values: dict[Tensor, np.ndarray] | None = None,
    ) -> FileValues:
        """Each layer's result. With `replacements`, later layers read those values in its place.

        `values` is filled with every tensor of the graph, as later layers read it.
        """
        seen: FileValues = {}

        def watch(node: Node, tensor: Tensor, value: np.ndarray) -> np.ndarray:
            key = key_of(tensor)
            if self.watched.get(key) is not tensor:
                return value
            seen[key] = as_in_file(tensor, value)
            if not replacements or (forced := replacements.get(key)) is None:
                return value
            return tensor.origin.from_file(forced, tensor.type) if tensor.origin else forced

        def keep(node: Node, tensor: Tensor, value: np.ndarray) -> np.ndarray:
            kept[tensor] = watch(node, tensor, value)
            return kept[tensor]

        context, inputs = _PlacedContext(self._datapath, self._on_host), bind_inputs(self.graph, sample)
        kept = {} if values is None else values
        kept.update(zip(self.graph.inputs, inputs, strict=True))
        run_graph(self.graph, inputs, context, state, watch if values is None else keep)
        return seen


class _PlacedContext(Context):
    """Gives the layers that run on the host the host's arithmetic, as the emulator does."""

    def __init__(self, datapath: Datapath, on_host: Collection[Layer]) -> None:
        self._npu, self._on_host = datapath, on_host
        super().__init__(datapath)

    @property
    def layer(self) -> Layer:
        return self._layer

    @layer.setter
    def layer(self, layer: Layer) -> None:
        self._layer = layer
        self.datapath = host_datapath(self._npu) if layer in self._on_host else self._npu
