"""Groups elementwise nodes into chains: functions of one tensor, each of which becomes one lookup table."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npu_sim.ir import Context, Graph, Layer, Node, Primitive, Tensor, TensorType, ops
from npu_sim.ir.ops.conversion import is_per_channel
from npu_sim.quantizer.preparation import is_uniform

_RESHAPING = (ops.Reshape, ops.Identity)
_STEEP = (ops.Reciprocal, ops.Rsqrt, ops.Sqrt, ops.Log, ops.Pow)


class ClampedGain(NamedTuple):
    """clip(gain * x, low, high), with a positive gain. It needs no table."""

    gain: float = 1.0
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True, eq=False)
class Chain:
    """Elementwise nodes that read only `root`, each other, and uniform constants."""

    root: Tensor
    nodes: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.root,)

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].output

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output,)

    @property
    def layer(self) -> Layer:
        """That of its activation, and not of a gain or an offset that was fused after it."""
        computing = [node for node in self.nodes if not isinstance(node.operator, _RESHAPING)]
        curved = [node for node in computing if not _is_affine(node)]
        return (curved or computing or self.nodes)[-1].layer

    @property
    def is_steep(self) -> bool:
        """Whether its slope may be unbounded near 0, as for 1/x, so that a uniform table is too coarse."""
        kinds = {type(node.operator) for node in self.nodes}
        return ops.Exp not in kinds and not kinds.isdisjoint(_STEEP)

    @property
    def is_square(self) -> bool:
        (first, *others) = self.nodes
        return not others and isinstance(first.operator, ops.Mul) and first.inputs == (self.root, self.root)

    def values(self, roots: np.ndarray) -> dict[Tensor, np.ndarray]:
        """Evaluate the chain in float on `roots`. Every tensor's values have the shape of `roots`."""
        context = Context()
        with np.errstate(all="ignore"):
            found = {self.root: roots.astype(self.root.dtype.numpy)}
            for node in self.nodes:
                assert isinstance(node.operator, Primitive)
                operator = ops.Identity() if isinstance(node.operator, _RESHAPING) else node.operator
                inputs = [found[t] if t.data is None else np.asarray(t.data.flat[0]) for t in node.inputs]
                result = TensorType(roots.shape, node.output.dtype)
                found[node.output] = np.asarray(operator.compute(context, inputs, result))
        return found

    def __call__(self, roots: np.ndarray) -> np.ndarray:
        return self.values(roots)[self.output].astype(np.float64)

    def as_clamped_gain(self) -> ClampedGain | None:
        gain, low, high = ClampedGain()
        for node in self.nodes:
            operator = node.operator
            numbers = [float(tensor.data.flat[0]) for tensor in node.inputs if tensor.data is not None]
            divides = isinstance(operator, ops.Divide) and node.inputs[1].is_constant
            if (divides or isinstance(operator, ops.Mul)) and numbers and 0 < numbers[0] < math.inf:
                factor = 1 / numbers[0] if divides else numbers[0]
                gain, low, high = gain * factor, low * factor, high * factor
            elif limits := _limits(node, numbers):
                low, high = (min(max(edge, limits[0]), limits[1]) for edge in (low, high))
            else:
                return None
        return ClampedGain(gain, low, high)

    def split_at_rounding(self) -> "tuple[Chain, Chain | None] | None":
        """Split after the first rounding node that no later node bypasses. None if there is none."""
        for position, node in enumerate(self.nodes, start=1):
            head, tail = self.nodes[:position], self.nodes[position:]
            earlier = {self.root, *(before.output for before in head[:-1])}
            if is_rounding(node) and all(earlier.isdisjoint(after.inputs) for after in tail):
                return Chain(self.root, head), Chain(node.output, tail) if tail else None
        return None


Step = Node | Chain


def is_rounding(node: Node) -> bool:
    if isinstance(node.operator, ops.Cast):
        return node.inputs[0].dtype.is_float and node.output.dtype.is_integer
    return isinstance(node.operator, ops.Round | ops.Floor | ops.Ceil | ops.Quantize)


def _is_affine(node: Node) -> bool:
    if isinstance(node.operator, ops.Divide):
        return node.inputs[1].is_constant
    has_constant = any(tensor.is_constant for tensor in node.inputs)
    return has_constant and isinstance(node.operator, ops.Add | ops.Sub | ops.Mul)


def _limits(node: Node, numbers: list[float]) -> tuple[float, float] | None:
    match node.operator:
        case ops.Reshape() | ops.Identity():
            return -math.inf, math.inf
        case ops.Clamp(low=low, high=high):
            return low, high
        case ops.Maximum() if numbers:
            return numbers[0], math.inf
        case ops.Minimum() if numbers:
            return -math.inf, numbers[0]
    return None


def find_steps(graph: Graph) -> list[Step]:
    """The graph as chains and other nodes, in an order in which they can run.

    A chain ends at each tensor that a node outside it reads, and the next one starts there. That can leave
    a node with two roots, which then ends the chains before it, so the search iterates to a fixed point.
    """
    ends, candidates = set(graph.results), set(filter(_is_pointwise, graph.nodes))
    while True:
        roots: dict[Tensor, Tensor] = {}
        for node in graph.nodes:
            sources = {t if t in ends else roots.get(t, t) for t in node.inputs if not t.is_constant}
            if node in candidates and len(sources) == 1 and (source := sources.pop()).dtype.is_float:
                roots[node.output] = source
        others = [node for node in graph.nodes if roots.keys().isdisjoint(node.outputs)]
        needed = ends | {tensor for node in others for tensor in node.inputs}
        # A chain's output must be a float tensor.
        kept = {node for node in candidates if node.output.dtype.is_float or node.output not in needed}
        if (needed, kept) == (ends, candidates):
            break
        ends, candidates = needed, kept
    members: dict[Tensor, dict[Node, None]] = {}
    steps: list[Step] = []
    for node in graph.nodes:
        if roots.keys().isdisjoint(node.outputs):
            steps.append(node)
            continue
        own = {before: None for t in node.inputs if t not in ends for before in members.get(t, ())}
        members[node.output] = own | {node: None}
        if node.output in ends:
            steps.append(Chain(roots[node.output], tuple(members[node.output])))
    return steps


def _is_pointwise(node: Node) -> bool:
    operator = node.operator
    if not isinstance(operator, ops.Elementwise) or is_per_channel(operator):
        return isinstance(operator, _RESHAPING)
    return all(is_uniform(t) if t.is_constant else t.shape == node.output.shape for t in node.inputs)
