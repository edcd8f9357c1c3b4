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
from typing import NamedTuple

import numpy as np

from npu_sim.errors import UnpredictableError
from npu_sim.ethosu.configuration import Family
from npu_sim.ethosu.departures.causes import Suspect, has_same_zero_point, kernel_of, known_cause
from npu_sim.ethosu.departures.constants import StreamConstants
from npu_sim.ethosu.departures.departure import ROUNDING_LSB
from npu_sim.ethosu.departures.matching import DISTINCTIVE_SIZE, Assembly, Matcher
from npu_sim.ethosu.departures.source import Source, is_narrow
from npu_sim.ethosu.departures.trace import Tile, Trace, as_signed, value_of
from npu_sim.ir import Context, Node, Tensor, ops
from npu_sim.ir.ops.interpreter import run_node

_CANDIDATES_TRIED = 6
# A float has no LSB. This share of a tensor's largest value stands in for one.
_FLOAT_STEP = 1e-3

Values = dict[Tensor, np.ndarray]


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

    @property
    def is_wrong(self) -> bool:
        """No rounding explains a truth value that is flipped."""
        return self.largest_error > (0 if self.actual.dtype == np.bool_ else ROUNDING_LSB)


class Blame(NamedTuple):
    """A wrong result that is not known for certain."""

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
        self._found: dict[Tensor, Assembly] = {}
        """The tiles of each computed result."""
        self._suspects: dict[Tensor, frozenset[Tensor]] = {}
        """For each tensor, the results before it, back to and with the last that were read."""
        self._since: dict[Tensor, int] = {}
        """For each tensor, a time before which the stream cannot have begun to make it."""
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
        """A result that was matched by value may still be spoilt by a later stage, or by a copy."""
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
            # Its parts may be interleaved as no layout says, and whole only where the next layer reads them.
            found = self._matcher.find(as_signed(expected), is_moved=True)
        actual = self._named.get(tensor, _as_tensor(found, tensor) if found else None)
        if actual is None and any(np.array_equal(expected, made) for made in self._trace.tensors.values()):
            actual = expected  # A CPU operator made it, under a name that is not unique.
        if actual is not None:
            self.readings[tensor], self.values[tensor] = Reading(actual, expected), actual

    def _repeats_its_input(self, tensor: Tensor) -> bool:
        """A reshape does, and so does a clamp or a rescale that changes nothing. Vela may drop those."""
        inputs = self._source.makers[tensor][0].inputs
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

    def _candidates(self, tensor: Tensor) -> list[Assembly]:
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
        made: list[Assembly] = []
        read: list[Assembly] = []
        for candidate in candidates:
            (made if candidate.tiles[0].is_result else read).append(candidate)
        # A slice that is not copied is only an offset, which belongs to the layer that reads it.
        if all(isinstance(node.operator, ops.Slice) for node in self._source.makers[tensor]):
            read = []
        return made[:_CANDIDATES_TRIED] + read[:_CANDIDATES_TRIED]

    def _explains_next_layer(self, suspect: Tensor, candidate: Assembly, must_improve: bool = True) -> bool:
        """Whether the source, going on from these values, gives a result of the stream that it did not."""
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
                    now = Reading(before.actual, value)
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

    def _by_kind(self, suspect: Tensor, candidates: Sequence[Assembly]) -> Assembly | None:
        """Where the next layer is wrong too, a convolution is still known by its kernel and zero point."""
        nodes = self._source.makers[suspect]
        weighted = [node for node in nodes if isinstance(node.operator, ops.Conv2d | ops.DepthwiseConv2d)]
        if len(weighted) != 1:
            return None
        return next(
            (each for each in candidates if all(_is_made_by(t, weighted[0]) for t in each.tiles)), None
        )

    def _suspect(self, tensor: Tensor) -> Suspect:
        source = self._source
        nodes = source.makers[tensor]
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
        nodes = self._source.makers[tensor]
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


def _is_copy(tile: Tile) -> bool:
    return tile.command.weights is None and tile.command.work.kernel == (1, 1)


def _is_made_by(tile: Tile, convolution: Node) -> bool:
    ours, command = convolution.operator, tile.command
    is_alike = type(command.operator) is type(ours) and command.work.kernel == kernel_of(convolution)
    return is_alike and tile.view is command.output and has_same_zero_point(command.operator, ours)


def _as_tensor(assembly: Assembly, tensor: Tensor) -> np.ndarray:
    values = assembly.values + 128 if tensor.dtype.numpy == np.uint8 else assembly.values
    return values.reshape(tensor.shape).astype(tensor.dtype.numpy)
