"""Compares a compiled graph with its source, and names the layers in which they differ.

Both run with the model's own arithmetic, so that a target's datapath is never blamed on the compiler.
The stream's labels are not used: a file that was compiled elsewhere has none.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.ethosu.configuration import CONFIGURATIONS
from npu_sim.ethosu.departures.causes import LOST_STATE
from npu_sim.ethosu.departures.departure import Departure
from npu_sim.ethosu.departures.matching import AssembledTensor
from npu_sim.ethosu.departures.source import Source
from npu_sim.ethosu.departures.trace import Trace, Tracer, value_of
from npu_sim.ethosu.departures.walk import Blame, LayerReading, Values, Walk
from npu_sim.ethosu.segment import segments_of
from npu_sim.ir import Context, Graph, Tensor
from npu_sim.ir.ops.interpreter import run_graph

# Each wrong layer that is not a named tensor costs one more run of the source.
_WRONG_LAYERS_FOLLOWED = 4


@dataclass(frozen=True)
class SampleDepartures:
    """What one sample showed, keyed by the source graph's tensors."""

    outputs: list[np.ndarray]
    values: Values
    """Every tensor: as the stream has it where it was read, and otherwise as it follows from those."""
    readings: dict[Tensor, LayerReading]
    """The results that were read from the stream and can be judged."""
    departures: dict[Tensor, Departure]
    """In the order of the layers."""


def first_miscompiled(
    compiled: Graph, source: Graph, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray] | None
) -> Departure | None:
    """The first layer that is off by more than 1 LSB, on one sample from the initial state.

    `compiled` has the source's interface, and gave `outputs`; None stands for a run that stopped at an
    unpredictable result. If the outputs are the source's, this costs one plain run of the source.
    """
    if not segments_of(compiled):
        return None
    if outputs is not None and _equal(run_graph(source, inputs, Context()), outputs):
        return None
    departures = Locator(compiled, source).step(inputs).departures.values()
    return next((departure for departure in departures if departure.is_miscompiled), None)


class Locator:
    """Takes samples in order. `compiled` must have the source's interface."""

    def __init__(self, compiled: Graph, source: Graph) -> None:
        self._source = Source(source)
        has_wide = any(
            not tensor.dtype.is_float and tensor.dtype.bits > 16 for tensor in self._source.results
        )
        self._tracer = Tracer(compiled, keeps_wide=has_wide)
        families = (CONFIGURATIONS[segment.configuration].family for segment in segments_of(compiled))
        self._family = next(families, None)
        self._same_named = _same_named(compiled, self._source)
        self._totals: dict[Tensor, Departure] = {}
        self._elements: Counter[Tensor] = Counter()
        self.reset()

    @property
    def departures(self) -> dict[Tensor, Departure]:
        """Over all samples so far, by the layer's result, in the order of the layers."""
        return {
            tensor: total
            if total.measured_at
            else dataclasses.replace(total, elements=self._elements[tensor])
            for tensor in self._source.results
            if (total := self._totals.get(tensor))
        }

    def reset(self) -> None:
        """Put the state of both graphs back to what it was before the first sample."""
        self._tracer.reset()
        self._state = {state.tensor: state.initial for state in self._source.graph.states}
        self._is_fresh = True

    def step(self, inputs: Sequence[np.ndarray]) -> SampleDepartures:
        graph, trace = self._source.graph, self._tracer.run(inputs)
        walk, unplaced = self._follow(trace, dict(zip(graph.inputs, inputs, strict=True)) | self._state)
        # Drop readings downstream of a wrong result whose values are unknown: they inherit its error.
        readings = {
            tensor: reading
            for tensor, reading in walk.readings.items()
            if not any(walk.is_behind(wrong, tensor) for wrong in unplaced)
        }
        found = {
            tensor: self._departure(walk, tensor, tensor) for tensor in readings if readings[tensor].count
        }
        found |= {tensor: self._departure(walk, tensor, blame.shows_in) for tensor, blame in unplaced.items()}
        if found and not self._is_fresh and _equal(run_graph(graph, inputs, Context()), trace.outputs):
            first = min(found, key=self._source.order.__getitem__)
            found = {first: dataclasses.replace(found[first], cause=LOST_STATE)}
        self._state = {state.tensor: value_of(state.update, walk.values) for state in graph.states}
        self._is_fresh = not graph.states
        self._add(found, readings)
        ordered = {tensor: found[tensor] for tensor in self._source.results if tensor in found}
        return SampleDepartures(trace.outputs, walk.values, readings, ordered)

    def _follow(self, trace: Trace, start: Values) -> tuple[Walk, dict[Tensor, Blame]]:
        """Repeat the walk with each wrong result's tiles substituted. Also gives those with no tiles."""
        named = dict(self._named(trace))
        assigned: dict[Tensor, AssembledTensor] = {}
        while True:
            walk = Walk(self._source, trace, self._family, start, named, assigned)
            blames = {blame.tensor: blame for blame in reversed(list(walk.blames()))}
            placed = {tensor: blame.actual for tensor, blame in blames.items() if blame.actual}
            if (
                not placed
                or sum(walk.readings[tensor].is_wrong for tensor in assigned) >= _WRONG_LAYERS_FOLLOWED
            ):
                return walk, blames
            assigned |= placed

    def _named(self, trace: Trace) -> Iterator[tuple[Tensor, np.ndarray]]:
        for ours, theirs in self._same_named.items():
            yield ours, trace.tensors[theirs].reshape(ours.shape)
        for ours, value in zip(self._source.graph.outputs, trace.outputs, strict=True):
            yield ours, value.reshape(ours.shape)

    def _departure(self, walk: Walk, tensor: Tensor, shown: Tensor) -> Departure:
        reading, layers = walk.readings[shown], self._source.results
        later = None if shown is tensor else layers[shown]
        figures = reading.count, shown.type.size, float(reading.difference.largest_error), reading.is_wrong
        return Departure(layers[tensor], walk.cause_of(tensor), *figures, later)

    def _add(self, found: dict[Tensor, Departure], read: Iterable[Tensor]) -> None:
        self._elements.update({tensor: tensor.type.size for tensor in read})
        for tensor, new in found.items():
            old = self._totals.get(tensor)
            if old is None or (old.measured_at and not new.measured_at):
                self._totals[tensor] = new
            elif old.measured_at == new.measured_at:
                worst = max(old, new, key=lambda each: (each.is_miscompiled, each.cause is not None))
                self._totals[tensor] = dataclasses.replace(
                    worst,
                    count=old.count + new.count,
                    elements=old.elements + new.elements,
                    largest_error=max(old.largest_error, new.largest_error),
                )


def _same_named(compiled: Graph, source: Source) -> dict[Tensor, Tensor]:
    """Pairs tensors by name, which Vela keeps for those that pass between the NPU and the CPU."""

    def key(tensor: Tensor) -> tuple[object, ...]:
        return (tensor.origin or tensor).name, tensor.type

    theirs = {key(tensor): tensor for tensor in compiled.producers()}
    uses = Counter(map(key, source.results))
    return {
        ours: theirs[key(ours)] for ours in source.results if uses[key(ours)] == 1 and key(ours) in theirs
    }


def _equal(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return all(np.array_equal(one.ravel(), other.ravel()) for one, other in zip(first, second, strict=True))
