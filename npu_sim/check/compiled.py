"""Comparing a Vela-compiled model with its source, and naming what Vela changed.

Vela works out a few multipliers and tables in another precision than the runtimes do, which moves a
rare value by 1 LSB. To prove that this is all that happened, the source is run again with the
constants that the command stream really holds; that must give the compiled model's every bit.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.errors import InputError
from npu_sim.ethosu.arithmetic import LeakyRelu
from npu_sim.ethosu.interface import with_interface
from npu_sim.ethosu.segment import segments_of
from npu_sim.ethosu.tables import Interpolation, Lookup
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, Graph, Layer, Node, Operator, Tensor
from npu_sim.machine.executor import Executed, Machine
from npu_sim.model import Model
from npu_sim.ops import Rescale, Table
from npu_sim.ops.interpreter import run_graph, run_node

Samples = Sequence[Mapping[str, ArrayLike]]

# A product and a quotient in float32 are each off by at most 2**-24.
_FLOAT32_ERROR = 2.0**-22


@dataclass(frozen=True)
class Departure:
    """A layer of the source in which Vela changed `count` values of the samples."""

    layer: Layer
    cause: str
    count: int

    def to_dict(self) -> dict[str, object]:
        return vars(self) | {"layer": vars(self.layer)}

    def __str__(self) -> str:
        return f"{self.layer}: {self.cause} ({self.count:,} values changed)"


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
    return dataclasses.replace(compiled, graph=with_interface(compiled.graph, source.graph))


def vela_departures(compiled: Model, source: Model, samples: Samples, expected: Samples) -> list[Departure]:
    """Why `compiled` differs from `expected`, an oracle's outputs for `source` on these samples in order.

    The list is empty unless what Vela changed explains every difference. Names are the source's.
    """
    graph = source.graph
    wanted = [np.asarray(outputs[tensor.name]) for outputs in expected for tensor in graph.outputs]
    if not _equal(_run(graph, samples), wanted):
        return []
    actual = _run(like_source(compiled, source).graph, samples)
    afresh = [output for sample in samples for output in _run(graph, [sample])] if graph.states else wanted
    if _equal(afresh, actual) and not _equal(wanted, actual):
        return [_lost_state(graph, wanted, actual)]
    constants = _StreamConstants(compiled.graph)
    for with_rounding in (False, True):
        changes = {node: change for node in graph.nodes if (change := constants.change(node, with_rounding))}
        outputs, departures = _run_changed(graph, changes, samples)
        if _equal(outputs, actual):
            return departures
    return []


def _lost_state(graph: Graph, wanted: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> Departure:
    states = {state.tensor for state in graph.states}
    layer = next(node.layer for node in graph.nodes if states & set(node.inputs))
    count = sum(int(np.count_nonzero(one != other)) for one, other in zip(wanted, actual, strict=True))
    cause = (
        "the command stream never stores the state, so every run starts afresh; "
        "Vela 5.0.0 does this with Dedicated_Sram, and 5.2.0 does not"
    )
    return Departure(layer, cause, count)


def _equal(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return all(np.array_equal(one.ravel(), other.ravel()) for one, other in zip(first, second, strict=True))


def _run(graph: Graph, samples: Samples) -> list[np.ndarray]:
    state: dict[str, np.ndarray] = {}
    runs = (run_graph(graph, bind_inputs(graph, sample), Context(), state) for sample in samples)
    return [output for outputs in runs for output in outputs]


def _run_changed(
    graph: Graph, changes: Mapping[Node, tuple[Operator, str]], samples: Samples
) -> tuple[list[np.ndarray], list[Departure]]:
    """The outputs with each change made. A change that alters no value of its own node is no departure."""
    operands: dict[Tensor, Any] = {node.inputs[0]: node.inputs[0].data for node in changes}
    counts: dict[tuple[Layer, str], int] = {}

    def substitute(node: Node, tensor: Tensor, value: np.ndarray) -> np.ndarray:
        if node in changes:
            operator, cause = changes[node]
            (changed,) = run_node(
                dataclasses.replace(node, operator=operator), [operands[node.inputs[0]]], Context()
            )
            if count := int(np.count_nonzero(changed != value)):
                counts[node.layer, cause] = counts.get((node.layer, cause), 0) + count
            value = changed
        if tensor in operands:
            operands[tensor] = value
        return value

    state: dict[str, np.ndarray] = {}
    outputs = []
    for sample in samples:
        inputs = bind_inputs(graph, sample)
        operands |= dict(zip(graph.inputs, inputs, strict=True))
        operands |= {kept.tensor: state.get(kept.tensor.name, kept.initial) for kept in graph.states}
        outputs += run_graph(graph, inputs, Context(), state, substitute)
    return outputs, [Departure(layer, cause, count) for (layer, cause), count in counts.items()]


class _StreamConstants:
    """Every scale and table that a compiled model uses. Many reach the NPU by DMA, so it is run once."""

    def __init__(self, graph: Graph) -> None:
        self._factors: dict[float, tuple[int, int]] = {}
        self._roundings: dict[float, set[Rounding]] = {}
        self._tables: set[tuple[int, ...]] = set()
        for segment in segments_of(graph):
            inputs = [np.ones(view.shape, view.dtype.numpy) for view in segment.program.inputs]
            Machine(segment.program).run(inputs, Context(), self._collect)
        self._scales = np.array(sorted(self._factors))

    def change(self, node: Node, with_rounding: bool) -> tuple[Operator, str] | None:
        """The node's operator with the stream's constants, and the difference in words."""
        if isinstance(node.operator, Table):
            return self._changed_table(node.operator)
        if isinstance(node.operator, Rescale) and node.operator.scale32:
            return self._changed_rescale(node.operator, with_rounding)
        return None

    def _collect(self, executed: Executed) -> None:
        for operator in _operators(executed):
            if isinstance(operator, Rescale):
                for factors in zip(operator.multiplier, operator.shift, strict=True):
                    self._factors[_real(factors)] = factors
                    self._roundings.setdefault(_real(factors), set()).add(operator.rounding)
            elif isinstance(operator, Lookup | Interpolation):
                self._tables.add(tuple(operator.points.tolist()))

    def _changed_table(self, table: Table) -> tuple[Operator, str] | None:
        gaps = [
            (np.subtract(other, table.entries), other)
            for other in self._tables
            if len(other) == len(table.entries)
        ]
        near = [(int(np.count_nonzero(gap)), other) for gap, other in gaps if np.abs(gap).max() <= 1]
        count, entries = min(near, default=(0, ()))
        cause = f"Vela works out the table in another precision, so {count} of its entries differ by 1"
        return (Table(entries), cause) if count else None

    def _changed_rescale(self, rescale: Rescale, with_rounding: bool) -> tuple[Operator, str] | None:
        own = list(zip(rescale.multiplier, rescale.shift, strict=True))
        theirs, rounding, causes = [self._nearest(factors) for factors in own], rescale.rounding, []
        if pairs := [(old, new) for old, new in zip(own, theirs, strict=True) if old != new]:
            old, new = (f"{multiplier} >> {shift}" for multiplier, shift in pairs[0])
            causes.append(f"Vela works out the multiplier in float32: it is {new} in place of {old}")
        used = self._roundings.get(_real(theirs[0]), {rounding})
        if with_rounding and rounding not in used:
            rounding = min(used)
            causes.append(f"Vela rescales with '{rounding}' rounding in place of '{rescale.rounding}'")
        multiplier, shift = zip(*theirs, strict=True)
        changed = dataclasses.replace(rescale, multiplier=multiplier, shift=shift, rounding=rounding)
        return (changed, "; ".join(causes)) if causes else None

    def _nearest(self, factors: tuple[int, int]) -> tuple[int, int]:
        real = _real(factors)
        if real in self._factors or not len(self._scales):
            return factors
        nearest = self._scales[np.abs(self._scales - real).argmin()]
        return self._factors[nearest] if abs(nearest - real) <= real * _FLOAT32_ERROR else factors


def _operators(executed: Executed) -> Iterator[object]:
    yield from (step.action for operand in executed.command.operands for step in operand.steps)
    for operator, _ in executed.stages:
        yield from (operator.positive, operator.negative) if isinstance(operator, LeakyRelu) else (operator,)


def _real(factors: tuple[int, int]) -> float:
    return factors[0] * 2.0 ** -factors[1]
