"""Comparing a Vela-compiled model with its source, and naming what Vela changed."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.check.delegates import delegate_for
from npu_sim.check.results import LayerCheck
from npu_sim.check.stepping import FileValues, Key, as_in_file
from npu_sim.errors import InputError
from npu_sim.ethosu.departures.departure import Departure
from npu_sim.ethosu.departures.locator import Locator, SampleDepartures
from npu_sim.ethosu.interface import with_interface
from npu_sim.ethosu.segment import segments_of
from npu_sim.fixedpoint.difference import Difference
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, Graph, Tensor
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.model import Model

Samples = Sequence[Mapping[str, ArrayLike]]


def like_source(compiled: Model, source: Model) -> Model:
    """`compiled` with its source's inputs and outputs: their order, names and shapes."""
    if not segments_of(compiled.graph):
        raise InputError(
            f"{compiled.name} has no Ethos-U command stream, so it has no source to compare with"
        )
    if segments_of(source.graph):
        raise InputError(
            f"the source must be the model that was given to Vela, but {source.name} is compiled"
        )
    if is_delegate_source(compiled, source):
        return dataclasses.replace(compiled, graph=delegate_for(compiled.graph, source.graph))
    return dataclasses.replace(compiled, graph=with_interface(compiled.graph, source.graph))


def is_delegate_source(compiled: Model, source: Model) -> bool:
    """ExecuTorch gives Vela one TOSA graph for each delegate, and none for the whole method."""
    return (compiled.format, source.format) == ("executorch", "tosa")


def vela_departures(compiled: Model, source: Model, samples: Samples, expected: Samples) -> list[Departure]:
    """Why `compiled` differs from `expected`, an oracle's outputs for `source` on these samples in order.

    The list is empty unless Vela's known departures explain every difference. Names are the source's.
    """
    graph = source.graph
    locator = Locator(like_source(compiled, source).graph, graph)
    state: dict[str, np.ndarray] = {}
    for sample, wanted in zip(samples, expected, strict=True):
        inputs = bind_inputs(graph, sample)
        for tensor, value in zip(graph.outputs, run_graph(graph, inputs, Context(), state), strict=True):
            if not np.array_equal(value.ravel(), np.ravel(wanted[tensor.name])):
                return []
        if not all(departure.cause for departure in locator.step(inputs).departures.values()):
            return []
    return list(locator.departures.values())


class StreamLayers:
    """The layers of a source model as its command stream computes them, over the samples of a check.

    `tensors` are the source's tensors that have a row in the check.
    """

    def __init__(self, compiled: Graph, source: Graph, tensors: Mapping[Key, Tensor]) -> None:
        self._source, self._tensors = source, tensors
        self.locator = Locator(compiled, source)
        self._own = {key: Difference() for key in tensors}
        self.read: set[Key] = set()
        """The results that were found in the stream. Vela fuses the others away."""

    def step(self, sample: Mapping[str, np.ndarray]) -> tuple[SampleDepartures, FileValues]:
        """The departures and each row's values. A fused-away result is computed from the stream's inputs."""
        findings = self.locator.step(bind_inputs(self._source, sample))
        seen = {key: as_in_file(tensor, findings.values[tensor]) for key, tensor in self._tensors.items()}
        for key, tensor in self._tensors.items():
            reading = findings.readings.get(tensor)
            expected = as_in_file(tensor, reading.expected) if reading else seen[key]
            self._own[key].add(seen[key], expected, zero_point_of(tensor))
            self.read |= {key} if reading else set()
        return findings, seen

    def attribute_errors(self, rows: Mapping[Key, LayerCheck], outputs_differ: bool) -> None:
        """Add Vela's departures to rows whose `own` error so far is the source model's against the oracle.

        A row that equals the oracle has no error: a board's dump shows the departure too, for example.
        """
        departures = self.locator.departures
        for key, row in rows.items():
            was_compared = key in self.read and row.total.elements
            if not (row.total.differing if was_compared else outputs_differ):
                row.own, row.rule, row.explanations = Difference(row.own.elements), None, []
            elif departure := departures.get(self._tensors[key]):
                own = self._own[key]
                if departure.measured_at:
                    own = Difference(departure.elements, departure.count, departure.largest_error)
                if departure.is_miscompiled or own.largest_error >= row.own.largest_error:
                    row.own, row.rule, row.explanations, row.departure = own, None, [], departure
                    row.total = row.total if was_compared else own


def zero_point_of(tensor: Tensor) -> int:
    """The zero point as the file states it, which for a uint8 tensor is 128 higher than the graph's."""
    held = tensor.quantization.zero_point if tensor.quantization else 0
    return held + (tensor.origin.offset if tensor.origin else 0)
