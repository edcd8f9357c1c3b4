"""Recognises layers that an exporter spelled out in primitives, and makes each one layer of the reports.

Only the nodes' `layer` changes, so a wrong guess can misname a row but cannot alter a value.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import Flag, auto

import numpy as np

from npu_sim.ir import Context, Graph, Layer, Node, Tensor, TensorType, ops

_LARGEST_REGION = 48
_VIEWS = (ops.Reshape, ops.Identity)
_STATISTICS = (ops.ReduceSum, ops.ReduceMax)
_PROBE = np.linspace(-6, 6, 49)
_TOLERANCE = 2e-3
"""It admits GELU's approximation by tanh, and tells each activation below from the others."""

Region = tuple[str, list[Node]]
"""The kind of a layer, and its nodes in order."""


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "GELU": lambda x: x * (1 + ops.Erf.function(x / np.sqrt(2))) / 2,
    "QuickGELU": lambda x: x * _sigmoid(1.702 * x),
    "SiLU": lambda x: x * _sigmoid(x),
    "Mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "HardSigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "Sigmoid": _sigmoid,
    "Softplus": lambda x: np.log1p(np.exp(x)),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
}


def with_source_layers(graph: Graph) -> Graph:
    """Normalisations, softmaxes and activations that span several layers of the file become one each."""
    finder, merged = _Finder(graph), dict[Node, Layer]()
    for find in (finder.normalization, finder.activation):
        for tensor in graph.tensors():
            if tensor.is_constant or not tensor.dtype.is_float or not (region := find(tensor)):
                continue
            # A view at the start is the end of the layer before.
            kind, nodes = region[0], list(itertools.dropwhile(_is_view, region[1]))
            if merged.keys().isdisjoint(nodes) and finder.spans_whole_layers(nodes):
                layer = Layer(min(node.layer.index for node in nodes), finder.name_for(kind, nodes), kind)
                merged |= dict.fromkeys(nodes, layer)
    return replace(graph, nodes=[replace(n, layer=merged[n]) if n in merged else n for n in graph.nodes])


class _Has(Flag):
    """What lies between a region's input and one of its tensors."""

    NOTHING = 0
    ELEMENTS = auto()
    """A path that no reduction crosses."""
    SQUARE = auto()
    EXP = auto()
    MEAN = auto()
    VARIANCE = auto()
    DEVIATION = auto()
    SUM_OF_EXP = auto()
    LOG = auto()


def _is_view(node: Node) -> bool:
    return isinstance(node.operator, _VIEWS)


def _is_square(node: Node) -> bool:
    if isinstance(node.operator, ops.Pow):
        return node.inputs[1].data is not None and bool((node.inputs[1].data == 2).all())
    return isinstance(node.operator, ops.Mul) and node.inputs[0] is node.inputs[1]


def _after(node: Node, has: _Has) -> _Has:
    operator = node.operator
    if isinstance(operator, ops.ReduceSum) and _Has.ELEMENTS in has:
        has |= _Has.SUM_OF_EXP if _Has.EXP in has else _Has.VARIANCE if _Has.SQUARE in has else _Has.MEAN
    if isinstance(operator, _STATISTICS):
        return has & ~_Has.ELEMENTS
    if _is_square(node):
        return has | _Has.SQUARE
    if isinstance(operator, ops.Sqrt | ops.Rsqrt | ops.Pow) and _Has.VARIANCE in has:
        return has | _Has.DEVIATION
    marks: dict[type, _Has] = {ops.Exp: _Has.EXP, ops.Log: _Has.LOG}
    return has | marks.get(type(operator), _Has.NOTHING)


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._nodes, self._results = graph.nodes, set(graph.results)
        self._readers, self._makers = graph.consumers(), graph.producers()
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._members: dict[Layer, list[Node]] = {}
        for node in graph.nodes:
            self._members.setdefault(node.layer, []).append(node)

    def normalization(self, source: Tensor) -> Region | None:
        """`source` divided by a statistic of its own: a deviation, or a sum of exponentials."""
        if not self._starts_a_statistic(source):
            return None
        found = {source: _Has.ELEMENTS}
        for node in self._functions_of(source, (ops.Elementwise, ops.Tile, *_VIEWS, *_STATISTICS)):
            before = _Has.NOTHING
            for tensor in node.inputs:
                before |= found.get(tensor, _Has.NOTHING)
            found[node.output] = has = _after(node, before)
            if _Has.ELEMENTS not in has or not has & (_Has.DEVIATION | _Has.SUM_OF_EXP):
                continue
            if not (nodes := self._closed(source, node)):
                continue
            if len({each.layer for each in nodes if not _is_view(each)}) == 1:
                return None
            if _Has.DEVIATION not in has:
                return "LogSoftmax" if _Has.LOG in has else "Softmax", nodes
            return _norm_kind(nodes, _Has.MEAN in has), self._with_affine(nodes)
        return None

    def activation(self, source: Tensor) -> Region | None:
        """An elementwise function is known by its values, in whatever way it was written."""
        values, region = {source: _PROBE.astype(np.float32)}, None
        for node in self._functions_of(source, (ops.Elementwise, *_VIEWS)):
            constants = [tensor.data for tensor in node.inputs if tensor.data is not None]
            is_known = all(tensor.is_constant or tensor in values for tensor in node.inputs)
            if not (is_known and all(map(_is_uniform, constants))):
                continue
            if (
                node.output.dtype.is_integer
            ):  # No activation rounds, and integer operators may refuse a value.
                continue
            values[node.output] = result = _evaluated(node, values)
            kinds = [kind for kind, wanted in _AT_PROBE.items() if np.abs(result - wanted).max() < _TOLERANCE]
            if kinds and not _is_view(node) and (nodes := self._closed(source, node)):
                region = kinds[0], nodes
        return region

    def spans_whole_layers(self, nodes: Sequence[Node]) -> bool:
        """Whether the nodes are two layers of the file or more, with all the arithmetic of those."""
        layers = {node.layer for node in nodes if not _is_view(node)}
        others = {member for layer in layers for member in self._members[layer]}.difference(nodes)
        return len(layers) > 1 and all(isinstance(node.operator, ops.Movement) for node in others)

    def name_for(self, kind: str, nodes: Sequence[Node]) -> str:
        """Exporters name a node after its module, so the common scope is the layer's own name."""
        layers = dict.fromkeys(node.layer for node in nodes if not _is_view(node))
        levels = zip(*(layer.name.split("/")[:-1] for layer in layers), strict=False)
        scope = "/".join(names[0] for names in itertools.takewhile(lambda each: len(set(each)) == 1, levels))
        if not scope:
            return list(layers)[-1].name
        is_shared = any(other.name.startswith(f"{scope}/") for other in self._members.keys() - layers)
        return f"{scope}/{kind}" if is_shared else scope

    def _starts_a_statistic(self, tensor: Tensor) -> bool:
        return any(
            isinstance(node.operator, (*_STATISTICS, ops.Exp))
            or _is_square(node)
            or (_is_view(node) and self._starts_a_statistic(node.output))
            for node in self._readers[tensor]
        )

    def _functions_of(self, source: Tensor, kinds: tuple[type, ...]) -> Iterator[Node]:
        """In order, the first nodes of these kinds that depend on nothing but `source` and constants."""
        known, waiting = {source}, sorted(self._positions[node] for node in self._readers[source])
        while waiting and len(known) <= _LARGEST_REGION:
            node = self._nodes[heapq.heappop(waiting)]
            if not isinstance(node.operator, kinds) or node.output in known:
                continue
            if all(tensor.is_constant or tensor in known for tensor in node.inputs):
                known.add(node.output)
                for reader in self._readers[node.output]:
                    heapq.heappush(waiting, self._positions[reader])
                yield node

    def _closed(self, source: Tensor, last: Node) -> list[Node]:
        """The nodes from `source` to `last`, or none if another node needs a value between the two."""
        inside, waiting = set(), [last]
        while waiting:
            if (node := waiting.pop()) not in inside:
                inside.add(node)
                waiting += [self._makers[t] for t in node.inputs if t is not source and not t.is_constant]
        between = [node.output for node in inside - {last}]
        if any(tensor in self._results or not inside.issuperset(self._readers[tensor]) for tensor in between):
            return []
        return sorted(inside, key=self._positions.__getitem__)

    def _with_affine(self, nodes: list[Node]) -> list[Node]:
        """With the constant gain and then the constant offset that follow, if they do."""
        for kind in (ops.Mul, ops.Add):
            path = self._next_computing(nodes[-1].output)
            if path and isinstance(path[-1].operator, kind) and any(t.is_constant for t in path[-1].inputs):
                nodes = nodes + path
        return nodes

    def _next_computing(self, tensor: Tensor) -> list[Node]:
        """The only path from `tensor` through views, as far as its first other node."""
        path: list[Node] = []
        while tensor not in self._results and len(self._readers[tensor]) == 1:
            path += self._readers[tensor]
            if not _is_view(path[-1]):
                return path
            tensor = path[-1].output
        return []


def _norm_kind(nodes: Sequence[Node], is_centred: bool) -> str:
    """Group and instance normalisation take their statistics over several axes, one after another."""
    sums = [node for node in nodes if isinstance(node.operator, ops.ReduceSum)]
    if any(later.inputs[0] is earlier.output for earlier, later in itertools.pairwise(sums)):
        return "Normalization"
    return "LayerNorm" if is_centred else "RMSNorm"


def _is_uniform(data: np.ndarray) -> bool:
    return data.size > 0 and data.min() == data.max()


def _evaluated(node: Node, values: dict[Tensor, np.ndarray]) -> np.ndarray:
    if _is_view(node):
        return values[node.inputs[0]]
    inputs = [values[t] if t.data is None else np.asarray(t.data.flat[0]) for t in node.inputs]
    with np.errstate(all="ignore"):
        return node.operator.execute(Context(), inputs, [TensorType(_PROBE.shape, node.output.dtype)])[0]


_AT_PROBE = {kind: function(_PROBE) for kind, function in _ACTIVATIONS.items()}
