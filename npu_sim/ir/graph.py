"""The graph: nodes in topological order, with its inputs, outputs and state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from npu_sim.errors import ModelError
from npu_sim.ir.layer import Layer
from npu_sim.ir.operator import Operator, RuleError
from npu_sim.ir.tensor import Shape, Tensor, TensorType


@dataclass(frozen=True, eq=False)
class Node:
    operator: Operator
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    layer: Layer
    host_reason: str | None = None
    """Set if the target's stages cannot compute the node, so that it has the host's arithmetic."""

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def bodies(self) -> list["Graph"]:
        return [value for value in vars(self.operator).values() if isinstance(value, Graph)]

    def with_bodies(self, bodies: Sequence["Graph"]) -> "Node":
        """The node with each of `self.bodies` replaced, in that order."""
        names = [name for name, value in vars(self.operator).items() if isinstance(value, Graph)]
        changes = dict(zip(names, bodies, strict=True))
        return replace(self, operator=replace(self.operator, **changes)) if changes else self

    @property
    def input_types(self) -> list[TensorType]:
        return [tensor.type for tensor in self.inputs]


@dataclass(frozen=True, eq=False)
class State:
    """A value that outlives a run: `tensor` holds `initial` at first, then the last run's `update`."""

    tensor: Tensor
    initial: np.ndarray
    update: Tensor


@dataclass(eq=False)
class Graph:
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    nodes: list[Node]
    states: list[State] = field(default_factory=list)
    cannot_run: str | None = None
    """Why the graph can only be inspected and estimated, such as a missing weight file."""
    signatures: dict[str, Shape] = field(default_factory=dict)
    """The inputs' shapes, with -1 for each extent that is only a placeholder. Empty if none is."""
    arena_bytes: int | None = None
    """What the file's own runtime needs to run it. It holds only while the layers are the file's."""

    @property
    def results(self) -> list[Tensor]:
        """Everything that must exist when a run ends."""
        return [*self.outputs, *(state.update for state in self.states)]

    @property
    def layers(self) -> list[Layer]:
        return list(dict.fromkeys(node.layer for node in self.nodes))

    def all_nodes(self) -> Iterator[Node]:
        """Every node, with those of branches and loop bodies after the node that runs them."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.all_nodes()

    def tensors(self) -> list[Tensor]:
        """Every tensor, constants included, in the order of first mention."""
        mentioned = [*self.inputs, *(state.tensor for state in self.states)]
        for node in self.nodes:
            mentioned += node.inputs + node.outputs
        return list(dict.fromkeys(mentioned + self.results))

    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    def consumers(self) -> dict[Tensor, list[Node]]:
        """The nodes that read each tensor, once for each time that they name it."""
        readers: dict[Tensor, list[Node]] = {tensor: [] for tensor in self.tensors()}
        for node in self.nodes:
            for tensor in node.inputs:
                readers[tensor].append(node)
        return readers


def outside_inputs(nodes: Sequence[Node]) -> list[Tensor]:
    """The tensors that `nodes` read and do not make, constants included, in the order of first use."""
    made = {tensor for node in nodes for tensor in node.outputs}
    return list(dict.fromkeys(tensor for node in nodes for tensor in node.inputs if tensor not in made))


@contextmanager
def blaming(layer: Layer, operator_name: str, error: type[ModelError] = ModelError) -> Iterator[None]:
    """Re-raise a RuleError with the layer and the operator at the start of its message."""
    try:
        yield
    except RuleError as broken:
        lowered = "" if operator_name == layer.kind else f"{operator_name}: "
        raise error(f"{layer}: {lowered}{broken}") from None
