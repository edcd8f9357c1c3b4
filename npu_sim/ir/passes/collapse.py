"""Finds tensors that collapse to a few codes because they share a scale with a much wider one.

A detector that concatenates boxes in pixels with scores from 0 to 1 is the usual case. Interval arithmetic
bounds the codes of each operand for every possible input, so the finding needs no samples and no scales.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npu_sim.ir import DType, Graph, Layer, Node, Tensor, ops
from npu_sim.serialization import Serializable

FEW_CODES = 8
_CONTRAST = 8
"""The tensor must have had this many times more levels, and its neighbour must be this much wider."""
_DEPTH = 12
_JOINS = (ops.Concat, ops.Add, ops.Sub, ops.Select)
_NARROW = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)
_CARRYING = (ops.Reshape, ops.Identity, ops.Transpose, ops.Slice, ops.Tile, ops.Reverse, ops.Gather)
_CONVERTING = (ops.Rescale, ops.Cast, ops.Clamp, *_CARRYING)


@dataclass(frozen=True)
class Collapse(Serializable):
    tensor: str
    layer: Layer | None
    """The layer that computes it. None for an input."""
    codes: int
    """The most codes that it spans in the shared result."""
    dtype: str
    scale: float | None
    shared_in: Layer
    shared_with: str

    def __str__(self) -> str:
        subject = f"the result of {self.layer}" if self.layer else f"input '{self.tensor}'"
        scale = f"the scale {self.scale:.4g}" if self.scale else "a scale"
        return (
            f"{subject} collapses to {self.codes} {self.dtype} code{'s' * (self.codes > 1)}: "
            f"in {self.shared_in} it shares {scale} with '{self.shared_with}', whose range is far wider. "
            "Keep the two apart, or bring their ranges together before quantising."
        )


class _Bounds(NamedTuple):
    low: float
    high: float
    levels: float
    """How many values it could take if no rescale or table had merged any."""


def find_collapses(graph: Graph, seen: Mapping[Tensor, tuple[int, int]] | None = None) -> list[Collapse]:
    """`seen` has the least and greatest codes that samples gave, which are tighter than the worst case."""
    finder = _Finder(graph, seen or {})
    joins = (n for n in graph.nodes if isinstance(n.operator, _JOINS) and n.output.dtype.is_integer)
    return list({each.tensor: each for node in joins for each in finder.at(node)}.values())


class _Finder:
    def __init__(self, graph: Graph, seen: Mapping[Tensor, tuple[int, int]]) -> None:
        self._makers, self._readers, self._seen = graph.producers(), graph.consumers(), seen
        self._bounds = functools.cache(self._find_bounds)

    def at(self, join: Node) -> Iterator[Collapse]:
        if not (narrowed := self._narrowed(join.output)):
            return
        result, gain = narrowed
        bounds = {each: self._bounds(each, _DEPTH) for each in join.inputs if each.dtype.is_integer}
        codes = {tensor: round((each.high - each.low) * gain) + 1 for tensor, each in bounds.items()}
        widest = max(codes, key=codes.__getitem__)
        for tensor, count in codes.items():
            if _is_offset(tensor, widest, join):
                continue
            if count <= FEW_CODES and min(bounds[tensor].levels, codes[widest]) >= _CONTRAST * count:
                source, other = self._source(tensor, join.layer), self._source(widest, join.layer)
                layer = self._makers[source].layer if source in self._makers else None
                scale = result.quantization.scale if result.quantization else None
                # A layer's own steps may add a small correction to a large value on purpose.
                if layer != join.layer and not source.is_constant:
                    name = self._name(source)
                    yield Collapse(
                        name, layer, count, str(result.dtype), scale, join.layer, self._name(other)
                    )

    def _name(self, tensor: Tensor) -> str:
        return self._makers[tensor].layer.name if tensor in self._makers else tensor.name

    def _narrowed(self, tensor: Tensor) -> tuple[Tensor, float] | None:
        """The 8-bit or 16-bit tensor that a result ends in, and the gain on the way there."""
        gain = 1.0
        while tensor.dtype not in _NARROW:
            readers = self._readers[tensor]
            if len(readers) != 1 or not isinstance(
                readers[0].operator, ops.Rescale | ops.Clamp | ops.Reshape
            ):
                return None
            if isinstance(readers[0].operator, ops.Rescale):
                gain *= float(_ratios(readers[0].operator).max())
            tensor = readers[0].output
        return tensor, gain

    def _source(self, tensor: Tensor, joining: Layer) -> Tensor:
        """The tensor before any conversion or movement, which is the one that a user knows."""
        while node := self._makers.get(tensor):
            requantises = isinstance(node.operator, ops.Table) and node.layer == joining
            if not (requantises or isinstance(node.operator, _CONVERTING)) or node.inputs[0].is_constant:
                break
            tensor = node.inputs[0]
        return tensor

    def _find_bounds(self, tensor: Tensor, depth: int) -> _Bounds:
        if not (tensor.dtype.is_integer or tensor.dtype is DType.BOOL):
            return _Bounds(-math.inf, math.inf, math.inf)
        least, greatest = tensor.dtype.range
        whole = _Bounds(least, greatest, greatest - least + 1)
        if tensor in self._seen:
            return _Bounds(*self._seen[tensor], whole.levels)
        if tensor.data is not None and tensor.data.size:
            low, high = int(tensor.data.min()), int(tensor.data.max())
            return _Bounds(low, high, high - low + 1)
        node = self._makers.get(tensor)
        found = self._through(node, depth - 1) if node and depth and tensor.type.size else None
        if found and isinstance(node and node.operator, ops.Rescale):  # It alone saturates.
            low, high = np.clip(found[:2], least, greatest)
            return _Bounds(low, high, found.levels)
        return found if found and least <= found.low and found.high <= greatest else whole

    def _through(self, node: Node, depth: int) -> _Bounds | None:
        operator = node.operator
        if not isinstance(operator, (*_CONVERTING, *_ARITHMETIC, ops.Table, ops.MaxPool2d, ops.Conv2d)):
            return None
        low, high, levels = first = self._bounds(node.inputs[0], depth)
        if not math.isfinite(high - low):
            return None
        match operator:
            case ops.Rescale():
                if operator.input_unsigned or operator.output_unsigned:
                    return None
                ends = np.outer([low - operator.input_zp, high - operator.input_zp], _ratios(operator))
                ends = np.rint(ends) + operator.output_zp
                return _Bounds(ends.min(), ends.max(), levels)
            case ops.Clamp():
                low, high = np.clip([low, high], operator.low, operator.high)
                return _Bounds(low, high, min(levels, operator.high - operator.low + 1))
            case ops.Table():
                # An int16 table has an entry for every 128 codes, and gives 7 fraction bits.
                unit, least = 1 if node.output.dtype is DType.INT8 else 128, node.inputs[0].dtype.range[0]
                used = operator.entries[int((low - least) // unit) : math.ceil((high - least) / unit) + 1]
                return _Bounds(min(used) * unit, max(used) * unit, levels)
            case ops.Conv2d():
                return _sum_bounds(node, operator, first)
            case ops.Add() | ops.Sub() | ops.Mul():
                second, function = self._bounds(node.inputs[1], depth), _ARITHMETIC[type(operator)]
                corners = list(itertools.starmap(function, itertools.product(first[:2], second[:2])))
                unit = 2 ** getattr(operator, "shift", 0)
                return _Bounds(min(corners) / unit, max(corners) / unit, levels * second.levels)
        return first


_ARITHMETIC = {ops.Add: lambda a, b: a + b, ops.Sub: lambda a, b: a - b, ops.Mul: lambda a, b: a * b}


def _is_offset(narrow: Tensor, wide: Tensor, join: Node) -> bool:
    """A small bias that is broadcast onto a wide signal is rounded no more coarsely than that signal."""
    is_sum = isinstance(join.operator, ops.Add | ops.Sub)
    return is_sum and narrow.type.size < wide.type.size == join.output.type.size


def _ratios(rescale: ops.Rescale) -> np.ndarray:
    return np.ldexp(np.array(rescale.multiplier, np.float64), -np.array(rescale.shift))


def _sum_bounds(node: Node, operator: ops.Conv2d, data: _Bounds) -> _Bounds | None:
    weights, bias = (tensor.data for tensor in node.inputs[1:])
    if weights is None or bias is None or not weights.size:
        return None
    reach = max(abs(data.low - operator.input_zp), abs(data.high - operator.input_zp))
    sizes = (
        np.abs(weights.astype(np.int16) - operator.weight_zp).reshape(len(weights), -1).sum(axis=1) * reach
    )
    return _Bounds(float((bias - sizes).min()), float((bias + sizes).max()), math.inf)
