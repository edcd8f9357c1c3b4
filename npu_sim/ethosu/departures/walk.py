"""Runs the source model beside a trace of its compiled form, layer by layer.

Each layer's result is looked for in the trace, and the source goes on from the stream's values. So a layer
is judged on its own error, and a rounding difference that grows in later layers is counted only once.

A result that is not found is either fused away or wrong. It is wrong if the difference shows in a later
result that is known for certain: an output, or a tensor that the compiled graph names.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npu_sim.errors import UnpredictableError
from npu_sim.ethosu.configuration import Family
from npu_sim.ethosu.departures.causes import Suspect, has_same_zero_point, kernel_of, known_cause
from npu_sim.ethosu.departures.constants import StreamConstants
from npu_sim.ethosu.departures.departure import ROUNDING_LSB
from npu_sim.ethosu.departures.matching import DISTINCTIVE_SIZE, AssembledTensor, Matcher
from npu_sim.ethosu.departures.source import Source, is_narrow
from npu_sim.ethosu.departures.trace import Trace, TracedTile, as_signed, value_of
from npu_sim.fixedpoint.difference import Difference
from npu_sim.ir import Context, Node, Tensor, ops
from npu_sim.ir.ops.interpreter import run_node

_CANDIDATES_TRIED = 6
# A float has no LSB. This share of a tensor's largest value stands in for one.
_FLOAT_STEP = 1e-3

Values = dict[Tensor, np.ndarray]


@dataclass(frozen=True)
class LayerReading:
    """A layer's result in the stream, beside what the source makes of the stream's inputs to that layer."""

    actual: np.ndarray
    expected: np.ndarray

    @cached_property
    def difference(self) -> Difference:
        """In LSB, which for a float are whole multiples of `_FLOAT_STEP`."""
        if self.actual.dtype.kind != "f":
            return Difference.between(self.actual, self.expected)
        pair = (each.astype(np.float64) for each in (self.actual, self.expected))
        actual, expected = (np.nan_to_num(each, posinf=1e39, neginf=-1e39) for each in pair)
        step = _FLOAT_STEP * max(np.abs(actual).max(), np.abs(expected).max()) or 1
        return Difference.between(np.trunc((actual - expected) / step), np.zeros_like(actual))

    @property
    def count(self) -> int:
        return self.difference.differing

    @property
    def is_wrong(self) -> bool:
        """Whether the error exceeds Vela's rounding. Any flipped boolean does."""
        return self.difference.largest_error > (0 if self.actual.dtype == np.bool_ else ROUNDING_LSB)


class Blame(NamedTuple):
    """An inner result that is inferred to be wrong, because of an error in the later one, `shows_in`."""

    tensor: Tensor
    actual: AssembledTensor | None
    """Its values in the stream, if its tiles could be identified."""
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
        assigned: Mapping[Tensor, AssembledTensor],
    ) -> None:
        self._source, self._trace, self._family, self._named = source, trace, family, named
        self._assigned, self._matcher = assigned, Matcher(trace.tiles)
        self.values = dict(start)
        self.readings: dict[Tensor, LayerReading] = {}
        self._found: dict[Tensor, AssembledTensor] = {}
        """The tiles of each computed result."""
        self._suspects: dict[Tensor, frozenset[Tensor]] = {}
        """For each tensor, the upstream results that could have caused an error in it."""
        self._since: dict[Tensor, int] = {}
        """For each tensor, the index of the earliest command that could compute it."""
        for node in source.graph.nodes:
            suspects = frozenset[Tensor]().union(*map(self._suspects_after, node.inputs))
            since = max(map(self._begun, node.inputs), default=0)
            for tensor, value in zip(node.outputs, _run(node, self.values), strict=True):
                self.values[tensor], self._suspects[tensor], self._since[tensor] = value, suspects, since
                if tensor in source.results:
                    self._read(tensor)

    def blames(self) -> Iterator[Blame]:
        """For each reading whose error comes from an earlier result, that result."""
        return filter(None, map(self._blame, self.readings))

    def is_behind(self, earlier: Tensor, reading: Tensor) -> bool:
        return earlier in self._suspects[reading]

    def cause_of(self, tensor: Tensor) -> str | None:
        """Why a result is wrong, if that is one of Vela's known departures."""
        reading = self.readings.get(tensor)
        proven = reading and self._changed_constants(tensor, reading.actual)
        return proven or known_cause(self._suspect(tensor))

    def _is_certain(self, tensor: Tensor) -> bool:
        """Whether it was identified without value matching. A later stage or copy may corrupt a match."""
        return tensor in self._named or tensor in self._assigned

    def _suspects_after(self, tensor: Tensor) -> frozenset[Tensor]:
        before = frozenset() if tensor in self.readings else self._suspects.get(tensor, frozenset())
        if tensor not in self._source.results or self._is_certain(tensor):
            return before
        return self._suspects[tensor] if self._repeats_its_input(tensor) else before | {tensor}

    def _begun(self, tensor: Tensor) -> int:
        if tensor in self._found and tensor.type.size >= DISTINCTIVE_SIZE:
            return min(tile.time for tile in self._found[tensor].tiles)
        return self._since.get(tensor, 0)

    def _read(self, tensor: Tensor) -> None:
        expected, found = self.values[tensor], self._assigned.get(tensor)
        is_moved = self._source.only_moves(tensor) or self._repeats_its_input(tensor)
        if not (found or tensor.dtype.is_float):
            found = self._matcher.find(as_signed(expected), is_moved)
        if found and not is_moved:
            self._matcher.claim(found)
            self._found[tensor] = found
        elif not (found or is_moved or tensor.dtype.is_float):
            # Its tiles may be interleaved in an unknown layout, so look among what the next layer reads.
            found = self._matcher.find(as_signed(expected), is_moved=True)
        actual = self._named.get(tensor, _as_tensor(found, tensor) if found else None)
        if actual is None and any(np.array_equal(expected, made) for made in self._trace.tensors.values()):
            actual = expected  # A CPU operator made it, under a name that is not unique.
        if actual is not None:
            self.readings[tensor], self.values[tensor] = LayerReading(actual, expected), actual

    def _repeats_its_input(self, tensor: Tensor) -> bool:
        """Whether the layer is a no-op here, like a reshape or an idle clamp. Vela may drop such a layer."""
        inputs = self._source.layer_nodes[tensor][0].inputs
        value = self.values[tensor].ravel()
        return bool(inputs) and np.array_equal(value_of(inputs[0], self.values).ravel(), value)

    def _blame(self, shown: Tensor) -> Blame | None:
        source, reading = self._source, self.readings[shown]
        for suspect in sorted(self._suspects[shown], key=source.order.__getitem__):
            is_stored = source.is_stored(suspect)
            is_missing = is_stored and suspect not in self.readings
            # A later layer, such as a softmax, can hide the error. Then nothing is blamed without proof.
            if not (
                reading.is_wrong
                or (reading.count and is_stored)
                or (is_missing and source.accumulates(suspect))
            ):
                continue
            candidates = self._candidates(suspect)
            for candidate in candidates:
                if self._explains_next_layer(suspect, candidate):
                    return Blame(suspect, candidate, shown)
            if suspect in self.readings:
                continue
            alike = self._by_kind(suspect, candidates)
            if alike and self._explains_next_layer(suspect, alike, must_improve=False):
                return Blame(suspect, alike, shown)
            if reading.is_wrong and known_cause(self._suspect(suspect)):
                return Blame(suspect, alike, shown)
            if reading.is_wrong and is_missing:
                return Blame(suspect, None, shown)
        return None

    def _candidates(self, tensor: Tensor) -> list[AssembledTensor]:
        found = self._found.get(tensor)
        if tensor.dtype.is_float or (found and not any(tile.stage for tile in found.tiles)):
            return []
        candidates = self._matcher.candidates(as_signed(self.values[tensor]), self._since[tensor])
        if found:
            # Its operations made the right values, so only their later stages are in doubt.
            times = {tile.time for tile in found.tiles}
            candidates = (c for c in candidates if all(t.is_result and t.time in times for t in c.tiles))
        elif self._source.only_moves(tensor):
            candidates = (c for c in candidates if all(not t.is_result or _is_copy(t) for t in c.tiles))
        made: list[AssembledTensor] = []
        read: list[AssembledTensor] = []
        for candidate in candidates:
            (made if candidate.tiles[0].is_result else read).append(candidate)
        # A slice that is not copied is only an offset, which belongs to the layer that reads it.
        if all(isinstance(node.operator, ops.Slice) for node in self._source.layer_nodes[tensor]):
            read = []
        return made[:_CANDIDATES_TRIED] + read[:_CANDIDATES_TRIED]

    def _explains_next_layer(
        self, suspect: Tensor, candidate: AssembledTensor, must_improve: bool = True
    ) -> bool:
        """Whether substituting these values makes a later layer of the source match the stream."""
        source, values = self._source, self.values | {suspect: _as_tensor(candidate, suspect)}
        changed = {suspect}
        for node in source.graph.nodes:
            if changed.isdisjoint(node.inputs):
                continue
            try:
                values.update(zip(node.outputs, _run(node, values), strict=True))
            except UnpredictableError:
                return False
            for tensor in node.outputs:
                value = values[tensor]
                if self._is_certain(tensor) or tensor in self._found:
                    before = self.readings[tensor]
                    now = LayerReading(before.actual, value)
                    is_better = 2 * now.count < before.count if must_improve else now.count <= before.count
                    if is_better and not now.is_wrong:
                        return True
                elif tensor in source.results and is_narrow(tensor) and not source.only_moves(tensor):
                    found = self._matcher.find(as_signed(value), is_moved=False)
                    if found and set(found.tiles).isdisjoint(candidate.tiles) and value.min() != value.max():
                        return True
                else:
                    changed.add(tensor)
        return False

    def _by_kind(self, suspect: Tensor, candidates: Sequence[AssembledTensor]) -> AssembledTensor | None:
        """Identify a convolution's tiles by kernel size and zero point, if the next layer is wrong too."""
        nodes = self._source.layer_nodes[suspect]
        weighted = [node for node in nodes if isinstance(node.operator, ops.Conv2d | ops.DepthwiseConv2d)]
        if len(weighted) != 1:
            return None
        return next(
            (each for each in candidates if all(_is_made_by(t, weighted[0]) for t in each.tiles)), None
        )

    def _suspect(self, tensor: Tensor) -> Suspect:
        source = self._source
        nodes = source.layer_nodes[tensor]
        settled = {
            tile.time for other, found in self._found.items() if other is not tensor for tile in found.tiles
        }
        own = {tile.time for tile in self._found[tensor].tiles} if tensor in self._found else set()
        commands = [
            command
            for time, command in enumerate(self._trace.operators)
            if time >= self._since[tensor] and (time in own or time not in settled)
        ]
        operations = {command: self._trace.operators[command] for command in commands}
        reads = {
            tile.command: tile.values[0, 0] for tile in reversed(self._trace.tiles) if not tile.is_result
        }
        reading = self.readings.get(tensor)
        results = (reading.expected, reading.actual) if reading else (self.values[tensor], None)
        return Suspect(
            nodes, tensor, source.producers, self._family, operations, reads, self.values, *results
        )

    def _changed_constants(self, tensor: Tensor, actual: np.ndarray) -> str | None:
        nodes = self._source.layer_nodes[tensor]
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


def _is_copy(tile: TracedTile) -> bool:
    return tile.command.weights is None and tile.command.work.kernel == (1, 1)


def _is_made_by(tile: TracedTile, convolution: Node) -> bool:
    ours, command = convolution.operator, tile.command
    is_alike = type(command.operator) is type(ours) and command.work.kernel == kernel_of(convolution)
    return is_alike and tile.view is command.output and has_same_zero_point(command.operator, ours)


def _as_tensor(assembly: AssembledTensor, tensor: Tensor) -> np.ndarray:
    values = assembly.values + 128 if tensor.dtype.numpy == np.uint8 else assembly.values
    return values.reshape(tensor.shape).astype(tensor.dtype.numpy)
