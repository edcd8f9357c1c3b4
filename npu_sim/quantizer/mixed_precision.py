"""Chooses which tensors and products of an int8 model become int16, from their predicted noise.

Each choice trades noise against cost: a product's MACs, or the memory traffic of a wider tensor. At a given
price of cost in noise the choices are independent, so a bisection on the price meets a budget for either.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npu_sim.formats.datasets import Sample
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.ir import DType, Graph, Node, Tensor, ops
from npu_sim.ir.ops.convolution import macs_of
from npu_sim.quantizer.calibration import ActivationStatistics
from npu_sim.quantizer.chains import Chain, Step
from npu_sim.quantizer.def_use import DefUse, is_node, only_selects
from npu_sim.quantizer.emitter import Emitter, constant_params
from npu_sim.quantizer.equalization import Equalization, Equalizer, as_affine, can_equalize, unreshaped
from npu_sim.quantizer.error_feedback import Feedback
from npu_sim.quantizer.planning import Precision
from npu_sim.quantizer.sensitivity import NoiseModel, is_product, operands

_MACS_PER_ELEMENT = 16
"""What one more byte for an element of a tensor is taken to cost, in MACs."""
_PRICES = (-80.0, 10.0)
"""The bisection's limits, as powers of two."""


class Choice(NamedTuple):
    precision: Precision
    noise: float
    """Predicted for the activations, relative to the signal."""
    weight_noise: float
    wide_macs: int


@dataclass(eq=False)
class _Region:
    """int8 tensors that follow from each other by tables and movement, and so change width together."""

    tensors: list[Tensor]
    noise: float = 0.0


class _Reading(NamedTuple):
    """One way for products to read an operand: its noise, the weights' noise, and how it is made."""

    noise: float
    weight_noise: float = 0.0
    equalization: Equalization | None = None


class _Operand(NamedTuple):
    region: _Region | None
    """None if the tensor is int16 anyway."""
    direct: _Reading
    """From an int8 tensor."""
    narrowed: _Reading
    """From an int16 tensor, as int8."""
    wide: _Reading


class _Group(NamedTuple):
    """Products that share their operands, such as the projections to query, key and value."""

    nodes: list[Node]
    operands: list[_Operand]
    macs: int
    may_widen: bool


class MixedPrecision:
    """`trial` has emitted the plain int8 model. `may_widen` says whether a product can run at int16."""

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        statistics: ActivationStatistics,
        trial: Emitter,
        feedback: Mapping[Node, Feedback],
        samples: Iterable[Sample],
        signals: Mapping[Tensor, float],
        may_widen: Callable[[Node], bool],
    ) -> None:
        self._graph, self._steps, self._statistics, self._plan = graph, steps, statistics, trial.plan
        self._def_use, self._feedback = DefUse(graph, steps), feedback
        narrow = {
            tensor: QuantizedType(DType.INT8, lowered.quantization)
            for tensor, lowered in trial.lowered.items()
            if tensor.dtype.is_float and lowered.dtype is DType.INT8 and not tensor.is_constant
        }
        rounded = {t: params for t, params in narrow.items() if not _inherits(self._def_use.producers.get(t))}
        self._tables = {
            node.output: node.inputs[0]
            for node in graph.nodes
            if is_node(node, ops.Gather) and node.inputs[0].is_constant and node.output.dtype.is_float
            if node.output not in narrow
        }
        rounded |= {rows: constant_params(table, DType.INT8) for rows, table in self._tables.items()}
        self._noise = NoiseModel(graph, trial.plan, rounded, samples, signals)
        self._regions = self._find_regions(narrow)
        readers: dict[object, list[Node]] = defaultdict(list)
        for node in filter(is_product, graph.nodes):
            is_shared = can_equalize(node) and node in self._noise.channels
            readers[unreshaped(self._def_use, node.inputs[0]) if is_shared else node].append(node)
        self._groups = [
            _Group(nodes, self._operands(key, nodes), sum(map(macs_of, nodes)), all(map(may_widen, nodes)))
            for key, nodes in readers.items()
        ]
        self.macs = sum(group.macs for group in self._groups)

    def cheapest(self, noise: float, most_macs: float) -> Choice:
        """The cheapest choice with no more noise than this, or the best that widens at most `most_macs`.

        The weights' noise counts too. Nothing is spent on activations that are already far below it.
        """

        def is_enough(choice: Choice) -> bool:
            return choice.noise <= max(noise - choice.weight_noise, choice.weight_noise / 3)

        price = self._bisect(lambda price: is_enough(self._at(price, price)))[0]
        choice = self._at(price, price)
        if choice.wide_macs > most_macs:
            dearer = self._bisect(lambda dearer: self._at(dearer, price).wide_macs > most_macs)[1]
            choice = self._at(dearer, max(price, dearer / 16))
        return choice

    @staticmethod
    def _bisect(holds: Callable[[float], bool]) -> tuple[float, float]:
        """The prices on either side of the one up to which the condition holds."""
        low, high = _PRICES
        while high - low > 0.01:
            middle = (low + high) / 2
            low, high = (middle, high) if holds(2**middle) else (low, middle)
        return 2**low, 2**high

    def _at(self, mac_price: float, traffic_price: float) -> Choice:
        wide = [
            group
            for group in self._groups
            if group.may_widen
            and sum(_total(each.narrowed) - _total(each.wide) for each in group.operands)
            > mac_price * group.macs
        ]
        products = frozenset(node for group in wide for node in group.nodes)
        gains = {region: region.noise for region in self._regions.values()}
        for group in self._groups:
            for each in group.operands:
                if each.region:
                    is_wide = group.nodes[0] in products
                    gains[each.region] += math.inf if is_wide else _total(each.direct) - _total(each.narrowed)
        raised = {
            region
            for region, gain in gains.items()
            if gain > traffic_price * _MACS_PER_ELEMENT * max(t.type.size for t in region.tensors)
        }
        noise, weight_noise = sum(region.noise for region in gains if region not in raised), 0.0
        tables = frozenset(
            rows
            for rows, table in self._tables.items()
            if self._noise.stored[rows] < traffic_price * _MACS_PER_ELEMENT * table.type.size
        )
        noise += sum(self._noise.stored[rows] for rows in self._tables if rows in tables)
        equalizations: dict[Node, Equalization] = {}
        for group in self._groups:
            for each in group.operands:
                is_direct = each.region and each.region not in raised
                reading = (
                    each.direct if is_direct else each.wide if group.nodes[0] in products else each.narrowed
                )
                noise, weight_noise = noise + reading.noise, weight_noise + reading.weight_noise
                if reading.equalization:
                    equalizations |= dict.fromkeys(group.nodes, reading.equalization)
        precision = dataclasses.replace(
            self._plan.precision,
            wide_tensors=frozenset(tensor for region in raised for tensor in region.tensors),
            narrow_tables=tables,
            wide_products=products,
            equalizations=equalizations,
            feedback=self._feedback,
        )
        return Choice(precision, noise, weight_noise, sum(group.macs for group in wide))

    def trimmed(self, precision: Precision) -> Precision:
        """A tensor that is only ever rounded to int8 as it is may as well be written so."""
        wide, changes = set(precision.wide_tensors), dict(precision.equalizations)

        def is_plain(step: Step) -> bool:
            if not isinstance(step, Node) or not is_product(step):
                return _inherits(step) and step.output in precision.wide_tensors - wide
            return step not in precision.wide_products and (step not in changes or changes[step].is_identity)

        for step in reversed(self._steps):
            for tensor in wide.intersection(step.outputs) - self._def_use.results:
                if all(map(is_plain, self._def_use.consumers[tensor])):
                    wide.remove(tensor)
        return dataclasses.replace(precision, wide_tensors=frozenset(wide))

    def _find_regions(self, narrow: Mapping[Tensor, QuantizedType]) -> dict[Tensor, _Region]:
        regions = {tensor: _Region([tensor], self._noise.stored.get(tensor, 0.0)) for tensor in narrow}
        links = [(state.tensor, state.update) for state in self._graph.states]
        for step in self._steps:
            if isinstance(step, Chain) or only_selects(step) or is_node(step, ops.Pool, ops.Resize):
                links += [(tensor, step.output) for tensor in step.inputs]
        for first, second in links:
            if first in regions and second in regions and regions[first] is not regions[second]:
                kept, merged = regions[first], regions[second]
                kept.tensors += merged.tensors
                kept.noise += merged.noise
                regions.update(dict.fromkeys(merged.tensors, kept))
        return regions

    def _operands(self, shared: object, nodes: Sequence[Node]) -> list[_Operand]:
        noise = self._noise
        if not isinstance(shared, Tensor):
            (node,) = nodes
            return [
                _Operand(self._regions.get(t), _Reading(0), _Reading(noise.read[node, t]), _Reading(0))
                for t in operands(node)
            ]
        first = nodes[0].inputs[0]
        channels = self._statistics.channels[first]
        if feedback := self._feedback.get(nodes[0]):
            channels = channels._replace(variance=np.minimum(feedback.variance, channels.variance))
        equalizer = Equalizer(
            as_affine(self._def_use, shared),
            shared,
            self._plan.ranges[first],
            channels,
            [(node, noise.channels[node]) for node in nodes],
        )
        # The equaliser assumes uniform errors. The measured noise of the plain operand corrects that.
        plain = equalizer.unchanged(DType.INT8)
        correction = sum(noise.read[node, node.inputs[0]] for node in nodes) / (plain.operand_noise or 1)
        narrowed, wide = (
            _Reading(best.operand_noise * correction, best.weight_noise, best.equalization)
            for best in map(equalizer.best, (DType.INT8, DType.INT16))
        )
        return [_Operand(self._regions.get(first), _Reading(0, plain.weight_noise), narrowed, wide)]


def _total(reading: _Reading) -> float:
    return reading.noise + reading.weight_noise


def _inherits(step: Step | None) -> bool:
    """Whether its result holds its input's integers, so that it adds no noise of its own."""
    if isinstance(step, Chain):
        return step.as_clamped_gain() is not None
    return step is not None and only_selects(step) and not is_node(step, ops.Concat, ops.Select, ops.Gather)
