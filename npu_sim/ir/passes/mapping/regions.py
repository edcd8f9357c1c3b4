"""Cuts a graph into the pieces between its narrow tensors, and reads each as a function of real numbers.

Front ends spell one quantised layer in many ways: an ADD may have two rescales on an input or none. Reading a
region symbolically, as a sum of scaled terms, makes the spelling irrelevant.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from npu_sim.errors import UnpredictableError
from npu_sim.ir import Context, DType, Graph, Layer, Node, Shape, Tensor, TensorType, ops
from npu_sim.ir.graph import outside_inputs
from npu_sim.ir.ops.rules import NARROW_INTEGERS
from npu_sim.ir.passes.folding import constant_result

Constants = Mapping[Tensor, np.ndarray]

_WIDE = (DType.INT32, DType.INT48, DType.INT64)
_STEPS = (ops.Rescale, ops.Cast, ops.Clamp, ops.Reshape)
_MOST_SLACK_LSB = 0.75


class UnmappableError(Exception):
    """The message says why the stages cannot compute a region."""


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes that are joined by wide intermediate values, with the clamp that follows them."""

    nodes: tuple[Node, ...]

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].output

    @property
    def core(self) -> Node:
        return next((node for node in self.nodes if not isinstance(node.operator, _STEPS)), self.nodes[0])

    @property
    def layers(self) -> set[Layer]:
        return {node.layer for node in self.nodes}


@dataclass(frozen=True)
class Product:
    """(first - its zero point) * (second - its zero point)."""

    factors: tuple[Tensor, Tensor]
    zero_points: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Tabulated:
    """Any function of one narrow tensor, given by its result for each value from the least on."""

    source: Tensor
    results: np.ndarray


Term = Tensor | Node | Product | Tabulated
"""A node stands for the exact sum that it takes over its narrow input, before any bias or zero point."""


@dataclass(frozen=True)
class Linear:
    """offset + the sum of gain * term. Each array has one value, or one for each channel."""

    gains: dict[Term, np.ndarray] = field(default_factory=dict)
    offset: np.ndarray = field(default_factory=lambda: np.zeros(1))
    slack: float = 0
    """A bound on what the model's own inner roundings add."""

    def scaled(self, factor: np.ndarray | float, plus: np.ndarray | float = 0) -> "Linear":
        gains = {term: gain * factor for term, gain in self.gains.items()}
        return Linear(gains, self.offset * factor + plus, self.slack * float(np.abs(factor).max()))

    def __add__(self, other: "Linear") -> "Linear":
        gains = {term: self.gains.get(term, 0) + gain for term, gain in other.gains.items()}
        return Linear(self.gains | gains, self.offset + other.offset, self.slack + other.slack)


class Summed(NamedTuple):
    """A narrow tensor, seen in `shape`, and the adjacent axes along which it is added up."""

    source: Tensor
    shape: Shape
    axes: range


@dataclass(frozen=True)
class Function:
    """clip(round(linear + zero_point), low, high)."""

    linear: Linear
    zero_point: int
    low: int
    high: int
    summed: dict[Node, Summed]
    """What each REDUCE_SUM among the terms adds up."""


def constants_of(graph: Graph) -> dict[Tensor, np.ndarray]:
    """The value of each tensor that is known before the run, such as reshaped weights."""
    known = {tensor: tensor.data for tensor in graph.tensors() if tensor.data is not None}
    for node in graph.nodes:
        if all(tensor in known for tensor in node.inputs):
            value = constant_result(node, [replace(tensor, data=known[tensor]) for tensor in node.inputs])
            if value is not None:
                known[node.output] = value
    return known


def regions_of(graph: Graph, constants: Constants) -> list[Region]:
    """Every node that has a variable result is in one region. They are in the order of their last nodes."""
    nodes = [node for node in graph.nodes if not (node.outputs and node.output in constants)]
    order, producers, readers = (
        {node: at for at, node in enumerate(nodes)},
        graph.producers(),
        graph.consumers(),
    )
    members = {node: [node] for node in nodes}
    for node in nodes:
        for tensor in node.inputs:
            source = producers.get(tensor)
            if source not in members or members[source] is members[node]:
                continue
            is_private = len(readers[tensor]) == 1 and tensor not in graph.results
            ends_rescale = isinstance(node.operator, ops.Clamp) and isinstance(source.operator, ops.Rescale)
            if tensor.dtype in _WIDE or (is_private and ends_rescale):
                smaller, larger = sorted((members[source], members[node]), key=len)
                larger += smaller
                members.update(dict.fromkeys(smaller, larger))
    groups = {id(group): sorted(group, key=order.__getitem__) for group in members.values()}
    return [Region(tuple(group)) for group in sorted(groups.values(), key=lambda group: order[group[-1]])]


def read_function(region: Region, constants: Constants, producers: Mapping[Tensor, Node]) -> Function:
    """Raises UnmappableError unless the region is linear in its terms, or a function of one tensor."""
    try:
        return _with_models_ties(_Reader(region, constants, producers).function(), region, constants)
    except UnmappableError:
        if not (lookup := _tabulated(region.nodes, constants)):
            raise
        return Function(Linear({lookup: np.ones(1)}), 0, *region.output.dtype.range, {})


def _with_models_ties(function: Function, region: Region, constants: Constants) -> Function:
    """Moves a requantisation's offset so that rounding to nearest gives the model's results, if it can.

    With a ratio of scales such as 1/2, half of all values are ties, and a stage may break them otherwise.
    """
    gains = function.linear.gains
    is_requantisation = len(gains) == 1 and all(isinstance(term, Tensor) for term in gains)
    if not (is_requantisation and (model := _tabulated(region.nodes, constants))):
        return function
    (gain,), (least, greatest) = gains.values(), model.source.dtype.range
    gaps = model.results - (
        gain * np.arange(least, greatest + 1) + function.linear.offset + function.zero_point
    )
    # A saturated result bounds the offset on one side only.
    lowest = gaps[model.results > function.low].max(initial=-0.5) - 0.5
    highest = gaps[model.results < function.high].min(initial=0.5) + 0.5
    if lowest >= highest:
        return function
    return replace(function, linear=function.linear.scaled(1, (lowest + highest) / 2))


class _Reader:
    def __init__(self, region: Region, constants: Constants, producers: Mapping[Tensor, Node]) -> None:
        self._region, self._constants, self._producers = region, constants, producers
        self._values: dict[Tensor, Linear] = {}
        self._summed: dict[Node, Summed] = {}

    def function(self) -> Function:
        nodes, (low, high), zero_point = list(self._region.nodes), self._region.output.dtype.range, 0
        if isinstance(clamp := nodes[-1].operator, ops.Clamp):
            low, high, result = int(clamp.low), int(clamp.high), nodes.pop().inputs[0]
        else:
            result = self._region.output
        for node in nodes:
            self._values[node.output] = self._read(node)
        linear = self._linear(result)
        if nodes and isinstance(last := nodes[-1].operator, ops.Rescale | ops.AvgPool2d | ops.Negate):
            zero_point = last.output_zp
        if linear.slack > _MOST_SLACK_LSB:
            raise UnmappableError("it depends on how its inner values are rounded")
        return Function(linear.scaled(1, -zero_point), zero_point, low, high, self._summed)

    def _linear(self, tensor: Tensor) -> Linear:
        if tensor in self._values:
            return self._values[tensor]
        if tensor in self._constants and (row := _per_channel(self._constants[tensor])) is not None:
            return Linear(offset=row)
        if tensor in self._constants and tensor in self._producers and tensor.dtype in _WIDE:
            return self._read(self._producers[tensor])  # A stage takes the constant before it is widened.
        if tensor.dtype not in NARROW_INTEGERS:
            raise UnmappableError(f"its stages take no {tensor.dtype} tensor")
        return Linear({tensor: np.ones(1)})

    def _read(self, node: Node) -> Linear:
        operator, one = node.operator, np.ones(1)
        if isinstance(operator, ops.Weighted | ops.MatMul | ops.AvgPool2d | ops.Table):
            if node.inputs[0].dtype not in NARROW_INTEGERS:
                raise UnmappableError(f"its stages take no {node.inputs[0].dtype} tensor")
            if isinstance(operator, ops.Table):
                if not (lookup := _tabulated([node], self._constants)):
                    raise UnmappableError("its table cannot be interpolated")
                return Linear({lookup: one})
            if isinstance(operator, ops.AvgPool2d):
                mean = Linear({node: one / operator.window.size})
                return mean.scaled(1, operator.output_zp - operator.input_zp)
            return Linear({node: one})
        first, *others = map(self._linear, node.inputs)
        match operator:
            case ops.Rescale() if not (operator.input_unsigned or operator.output_unsigned):
                multipliers, shifts = operator.factors
                gain = np.atleast_1d(np.ldexp(multipliers.astype(np.float64), -shifts))
                scaled = first.scaled(gain, operator.output_zp - operator.input_zp * gain)
                return _rounded(scaled, node, is_exact=not (gain % 1).any())
            case ops.Cast() if node.output.dtype.bits >= node.inputs[0].dtype.bits:
                return first
            case ops.Identity():
                return first
            case ops.Reshape() if len(first.gains) == 1:
                varies = max(each.size for each in (first.offset, *first.gains.values())) > 1
                if not varies or node.output.shape[-1:] == node.inputs[0].shape[-1:]:
                    return first
            case ops.Negate():
                return first.scaled(-1, operator.input_zp + operator.output_zp)
            case ops.Add():
                return first + others[0]
            case ops.Sub():
                return first + others[0].scaled(-1)
            case ops.Mul():
                product = _product(first, others[0]).scaled(2.0**-operator.shift)
                return _rounded(product, node, is_exact=not operator.shift)
            case ops.ReduceSum() if len(first.gains) == 1:
                ((term, gain),), count = first.gains.items(), node.inputs[0].shape[operator.axis]
                summed = self._summed_with(term, node.inputs[0].shape, operator.axis)
                if summed and gain.size == first.offset.size == 1:
                    self._summed[node] = summed
                    return Linear({node: gain}, first.offset * count, first.slack * count)
        raise UnmappableError(f"its stages have no {operator.name}")

    def _summed_with(self, term: Term, shape: Shape, axis: int) -> Summed | None:
        """A mean over rows and columns is two sums in turn, and one window."""
        if isinstance(term, Tensor):
            return Summed(term, shape, range(axis, axis + 1))
        if not (isinstance(term, Node) and term in self._summed and term.output.shape == shape):
            return None
        source, whole, axes = self._summed[term]
        is_adjacent = axis in (axes.start - 1, axes.stop)
        return (
            Summed(source, whole, range(min(axis, axes.start), max(axis + 1, axes.stop)))
            if is_adjacent
            else None
        )


def _rounded(linear: Linear, node: Node, is_exact: bool) -> Linear:
    """The last rounding, to a narrow type, is the function's own and no slack."""
    return linear if is_exact or node.output.dtype not in _WIDE else replace(linear, slack=linear.slack + 0.5)


def _product(first: Linear, second: Linear) -> Linear:
    if not (first.gains and second.gains):
        variable, constant = (first, second) if first.gains else (second, first)
        return variable.scaled(constant.offset)
    factors, zero_points, scale = [], [], np.ones(1)
    for side in (first, second):
        (term, gain), *more = side.gains.items()
        zero_point = -side.offset / np.where(gain == 0, np.nan, gain)
        is_whole = zero_point.size == 1 and zero_point[0] % 1 == 0
        if more or side.slack or not (isinstance(term, Tensor) and is_whole):
            raise UnmappableError("its stages multiply only two tensors")
        factors.append(term)
        zero_points.append(int(zero_point[0]))
        scale = scale * gain
    return Linear({Product((factors[0], factors[1]), (zero_points[0], zero_points[1])): scale})


def _per_channel(values: np.ndarray) -> np.ndarray | None:
    """A constant as one value or one for each channel, if it varies along no other axis."""
    rows = np.atleast_1d(values).reshape(-1, values.shape[-1] if values.ndim else 1).astype(np.float64)
    if (rows != rows[0]).any():
        return None
    return rows[0] if np.ptp(rows[0]) else rows[0, :1]


def _tabulated(nodes: Sequence[Node], constants: Constants) -> Tabulated | None:
    """Elementwise nodes that read one narrow tensor, run on each of its values."""
    outside = outside_inputs(nodes)
    variables = [tensor for tensor in outside if tensor not in constants or tensor.type.size > 1]
    if len(variables) != 1 or variables[0].dtype not in NARROW_INTEGERS:
        return None
    (source,) = variables
    low, high = source.dtype.range
    values = {tensor: constants[tensor].reshape(1) for tensor in outside if tensor is not source}
    values[source], context = np.arange(low, high + 1).astype(source.dtype.numpy), Context()
    for node in nodes:
        operator = node.operator
        if not isinstance(operator, ops.Elementwise) or ops.conversion.is_per_channel(operator):
            return None
        inputs = [values[tensor] for tensor in node.inputs]
        shape = functools.reduce(np.broadcast_shapes, (each.shape for each in inputs))
        try:
            with np.errstate(all="ignore"):
                values[node.output] = operator.compute(context, inputs, TensorType(shape, node.output.dtype))
        except UnpredictableError:
            return None
    return Tabulated(source, values[nodes[-1].output].astype(np.float64))
