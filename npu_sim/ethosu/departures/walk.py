"""Runs the source model beside a trace of its compiled form, layer by layer.

Each layer's result is looked for in the trace, and the source goes on from the stream's values. So a layer
is judged on its own error, and a rounding difference that grows in later layers is charged only once.

A result that is not found is either fused away or wrong. It is wrong if the difference shows in a later
result that is known for certain: an output, or a tensor that the compiled graph names.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from npu_sim import ops
from npu_sim.errors import UnpredictableError
from npu_sim.ethosu.configuration import Family
from npu_sim.ethosu.departures.causes import Suspect, known_cause
from npu_sim.ethosu.departures.constants import StreamConstants
from npu_sim.ethosu.departures.departure import ROUNDING_LSB
from npu_sim.ethosu.departures.matching import Assembly, Matcher
from npu_sim.ethosu.departures.trace import Trace, as_signed, value_of
from npu_sim.ir import Context, Graph, Layer, Node, Tensor
from npu_sim.ops.interpreter import run_node

_CANDIDATES_TRIED = 6
# A float has no LSB. This share of a tensor's largest value stands in for one.
_FLOAT_STEP = 1e-3

Values = dict[Tensor, np.ndarray]


class Source:
    """The source graph, and which of its tensors are results of layers."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.producers = graph, graph.producers()
        self.nodes: dict[Layer, list[Node]] = {}
        for node in graph.nodes:
            self.nodes.setdefault(node.layer, []).append(node)
        consumers, outputs = graph.consumers(), set(graph.outputs)
        self.results = {
            tensor: node.layer
            for tensor, node in self.producers.items()
            if tensor.type.size
            and (tensor.origin or tensor in outputs or any(n.layer != node.layer for n in consumers[tensor]))
        }
        self.order = {tensor: position for position, tensor in enumerate(self.results)}

    def only_moves(self, tensor: Tensor) -> bool:
        return all(isinstance(node.operator, ops.Movement) for node in self.nodes[self.results[tensor]])

    def accumulates(self, tensor: Tensor) -> bool:
        return any(isinstance(node.operator, ops.Accumulating) for node in self.nodes[self.results[tensor]])

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether the NPU is sure to make it. Vela may fold away movement, floats and int32 steps."""
        return self.accumulates(tensor) or (_is_narrow(tensor) and not self.only_moves(tensor))


@dataclass(frozen=True)
class Reading:
    """A layer's result in the stream, beside what the source makes of the stream's inputs to that layer."""

    actual: np.ndarray
    expected: np.ndarray

    @cached_property
    def errors(self) -> np.ndarray:
        """In LSB."""
        actual, expected = self.actual.astype(np.float64), self.expected.astype(np.float64)
        if self.actual.dtype.kind != "f":
            return np.abs(actual - expected)
        actual, expected = (np.nan_to_num(each, posinf=1e39, neginf=-1e39) for each in (actual, expected))
        step = _FLOAT_STEP * max(np.abs(actual).max(), np.abs(expected).max()) or 1
        return np.floor(np.abs(actual - expected) / step)

    @cached_property
    def count(self) -> int:
        return 0 if np.array_equal(self.actual, self.expected) else int(np.count_nonzero(self.errors))

    @property
    def largest_error(self) -> float:
        return float(self.errors.max()) if self.count else 0


class Blame(NamedTuple):
    """An unread result that is wrong."""

    tensor: Tensor
    actual: Assembly | None
    """Its tiles, if they could be told."""
    shows_in: Tensor


class Walk:
    """`named` and `assigned` are results that are known without a search, the latter from a `Blame`."""

    def __init__(
        self,
        source: Source,
        trace: Trace,
        family: Family | None,
        start: Values,
        named: Values,
        assigned: Mapping[Tensor, Assembly],
    ) -> None:
        self._source, self._trace, self._family, self._named = source, trace, family, named
        self._assigned, self._matcher = assigned, Matcher(trace.tiles)
        self.values = dict(start)
        self.readings: dict[Tensor, Reading] = {}
        self._unread_before: dict[Tensor, frozenset[Tensor]] = {}
        """For each reading, the unread results that lie between it and the readings before it."""
        self._found: dict[Tensor, Assembly] = {}
        self._unchanged: set[Tensor] = set()
        for assembly in assigned.values():
            self._matcher.claim(assembly)
        unread: dict[Tensor, frozenset[Tensor]] = {}
        for node in source.graph.nodes:
            behind = frozenset[Tensor]().union(*(unread.get(tensor, ()) for tensor in node.inputs))
            for tensor, value in zip(node.outputs, _run(node, self.values), strict=True):
                self.values[tensor], unread[tensor] = value, behind
                if tensor in source.results and self._read(tensor):
                    self._unread_before[tensor], unread[tensor] = behind, frozenset()
                elif tensor in source.results and tensor not in self._unchanged:
                    unread[tensor] = behind | {tensor}

    def blames(self) -> Iterator[Blame]:
        """For each reading whose error comes from an unread result, that result."""
        for tensor, unread in self._unread_before.items():
            suspects = sorted(unread, key=self._source.order.__getitem__)
            if blame := self._blame(tensor, suspects):
                yield blame

    def is_behind(self, earlier: Tensor, reading: Tensor) -> bool:
        return earlier in self._unread_before[reading]

    def cause_of(self, tensor: Tensor) -> str | None:
        """Why a result is wrong, if that is one of Vela's known departures."""
        reading = self.readings.get(tensor)
        proven = reading and self._changed_constants(tensor, reading.actual)
        return proven or known_cause(self._suspect(tensor, reading.actual if reading else None))

    def _read(self, tensor: Tensor) -> bool:
        expected, source = self.values[tensor], self._source
        actual = self._named.get(tensor)
        if tensor in self._assigned:
            actual = _as_tensor(self._assigned[tensor], tensor)
        elif not tensor.dtype.is_float:
            if self._repeats_its_input(tensor):
                self._unchanged.add(tensor)
            is_moved = source.only_moves(tensor) or tensor in self._unchanged
            if found := self._matcher.find(as_signed(expected), is_moved):
                if not is_moved:
                    self._matcher.claim(found)
                    self._found[tensor] = found
                actual = _as_tensor(found, tensor) if actual is None else actual
        if actual is not None:
            self.readings[tensor], self.values[tensor] = Reading(actual, expected), actual
        return actual is not None

    def _repeats_its_input(self, tensor: Tensor) -> bool:
        """A reshape does, and so does a clamp or a rescale that changes nothing. Vela may drop those."""
        first = self._source.nodes[self._source.results[tensor]][0]
        value = self.values[tensor].ravel()
        return bool(first.inputs) and np.array_equal(value_of(first.inputs[0], self.values).ravel(), value)

    def _blame(self, shown: Tensor, suspects: Sequence[Tensor]) -> Blame | None:
        source, error = self._source, self.readings[shown].largest_error
        is_wrong = error > ROUNDING_LSB
        for suspect in suspects:
            # A later layer, such as a softmax, can hide the error. Only then is the proof required.
            if not (is_wrong or source.accumulates(suspect) or (error and source.is_stored(suspect))):
                continue
            candidates = list(islice(self._candidates(suspect), _CANDIDATES_TRIED))
            for candidate in candidates:
                if self._explains_next_layer(suspect, candidate):
                    return Blame(suspect, candidate, shown)
            if is_wrong and (source.is_stored(suspect) or known_cause(self._suspect(suspect, None))):
                return Blame(suspect, self._by_kind(suspect, candidates), shown)
        return None

    def _candidates(self, tensor: Tensor) -> Iterator[Assembly]:
        if not tensor.dtype.is_float:
            yield from self._matcher.candidates(
                as_signed(self.values[tensor]), self._source.only_moves(tensor)
            )

    def _explains_next_layer(self, suspect: Tensor, candidate: Assembly) -> bool:
        """Whether the source, going on from these values, gives a result of the stream that it did not."""
        source, values = self._source, self.values | {suspect: _as_tensor(candidate, suspect)}
        changed = {suspect}
        for node in source.graph.nodes:
            if changed.isdisjoint(node.inputs):
                continue
            try:
                results = _run(node, values)
            except UnpredictableError:
                return False
            for tensor, value in zip(node.outputs, results, strict=True):
                values[tensor] = value
                if reading := self.readings.get(tensor):
                    now = Reading(reading.actual, value)
                    if now.largest_error <= ROUNDING_LSB and 2 * now.count < reading.count:
                        return True
                elif tensor in source.results and _is_narrow(tensor) and not source.only_moves(tensor):
                    found = self._matcher.find(as_signed(value), is_moved=False)
                    is_new = found and set(found.tiles).isdisjoint(candidate.tiles)
                    if is_new and value.min() != value.max():
                        return True
                else:
                    changed.add(tensor)
        return False

    def _by_kind(self, suspect: Tensor, candidates: Sequence[Assembly]) -> Assembly | None:
        """Where the next layer is wrong too, a convolution is still known by its weights' shape."""
        nodes = self._source.nodes[self._source.results[suspect]]
        weighted = [node for node in nodes if isinstance(node.operator, ops.Conv2d | ops.DepthwiseConv2d)]
        if len(weighted) != 1:
            return None
        node, weights = weighted[0], weighted[0].inputs[1].shape
        kernel = weights[1:3] if isinstance(node.operator, ops.Conv2d) else weights[:2]
        for candidate in candidates:
            tile = candidate.tiles[0]
            is_alike = (
                type(tile.command.operator) is type(node.operator) and tile.command.work.kernel == kernel
            )
            if (
                is_alike
                and tile.command.output is tile.view
                and _same_zero_point(tile.command.operator, node)
            ):
                return candidate
        return None

    def _suspect(self, tensor: Tensor, actual: np.ndarray | None) -> Suspect:
        source = self._source
        nodes = source.nodes[source.results[tensor]]
        if tensor in self._assigned and not source.only_moves(tensor):
            commands = list(dict.fromkeys(tile.command for tile in self._assigned[tensor].tiles))
        else:
            earlier = (found for other, found in self._found.items() if other is not tensor)
            settled = {tile.command for found in earlier for tile in found.tiles}
            commands = [command for command in self._trace.operators if command not in settled]
        operations = {command: self._trace.operators[command] for command in commands}
        operand = value_of(nodes[0].inputs[0], self.values) if nodes[0].inputs else None
        return Suspect(nodes, tensor, source.producers, self._family, operations, operand, actual)

    def _changed_constants(self, tensor: Tensor, actual: np.ndarray) -> str | None:
        nodes = self._source.nodes[self._source.results[tensor]]
        for changes in self._constants.variants(nodes):
            values, causes = dict(self.values), []
            for node in nodes:
                results = plain = _run(node, values)
                if node in changes:
                    results = _run(dataclasses.replace(node, operator=changes[node][0]), values)
                    causes += [] if np.array_equal(results[0], plain[0]) else [changes[node][1]]
                values.update(zip(node.outputs, results, strict=True))
            if causes and np.array_equal(values[tensor], actual):
                return "; ".join(dict.fromkeys(causes))
        return None

    @cached_property
    def _constants(self) -> StreamConstants:
        return StreamConstants(stage for stages in self._trace.operators.values() for stage in stages)


def _run(node: Node, values: Values) -> tuple[np.ndarray, ...]:
    return run_node(node, [value_of(tensor, values) for tensor in node.inputs], Context())


def _is_narrow(tensor: Tensor) -> bool:
    return not tensor.dtype.is_float and tensor.dtype.bits in (8, 16)


def _same_zero_point(operator: object, node: Node) -> bool:
    """A uint8 model's zero point is 128 higher in the stream."""
    return (getattr(operator, "input_zp", 0) - getattr(node.operator, "input_zp", 0)) % 128 == 0


def _as_tensor(assembly: Assembly, tensor: Tensor) -> np.ndarray:
    values = assembly.values + 128 if tensor.dtype.numpy == np.uint8 else assembly.values
    return values.reshape(tensor.shape).astype(tensor.dtype.numpy)
