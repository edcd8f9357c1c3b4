"""Runs samples through a float graph to learn which values each tensor takes."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from npu_sim.errors import InputError
from npu_sim.formats.datasets import Dataset, Progress
from npu_sim.ir import Context, Graph, Tensor, ops
from npu_sim.ir.ops.interpreter import all_values

MASKED = -65504.0
"""Stands for minus infinity, which attention masks put in on purpose."""


class Span(NamedTuple):
    low: float
    high: float
    is_firm: bool = False
    """Whether it must be kept as it is. Any other gets room to spare at 16 bits."""

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def width(self) -> float:
        return self.high - self.low


class Findings(NamedTuple):
    spans: dict[Tensor, Span]
    means: dict[Tensor, np.ndarray]
    """Of each channel of the tensors that are multiplied by weights."""


def trace(graph: Graph, samples: Iterable[dict[str, np.ndarray]]) -> Iterator[dict[Tensor, np.ndarray]]:
    """The value of every variable tensor for each sample. A model with state takes them in order."""
    state: dict[str, np.ndarray] = {}
    for sample in samples:
        inputs = [np.asarray(sample[tensor.name], tensor.dtype.numpy) for tensor in graph.inputs]
        yield all_values(graph, inputs, Context(), state)


def calibrate(graph: Graph, samples: Dataset, percentile: float, progress: Progress) -> Findings:
    """A span is without the (100 - percentile)% of its values at either end."""
    floats = [tensor for tensor in graph.tensors() if tensor.dtype.is_float and not tensor.is_constant]
    tails = {t: _Tails(1 + math.floor(len(samples) * t.type.size * (100 - percentile) / 100)) for t in floats}
    weighted = {node.inputs[0] for node in graph.nodes if isinstance(node.operator, ops.Weighted)}
    moments = {tensor: np.zeros((2, tensor.shape[-1])) for tensor in floats if tensor in weighted}
    for position, values in enumerate(trace(graph, samples)):
        for tensor in graph.inputs:
            if not np.isfinite(values[tensor]).all():
                raise InputError(f"sample {position} of input '{tensor.name}' holds NaN or infinity")
        for tensor, kept in tails.items():
            kept.add(values[tensor])
        for tensor, sums in moments.items():
            rows = np.nan_to_num(values[tensor]).reshape(-1, tensor.shape[-1]).astype(np.float64)
            sums += rows.sum(axis=0), (rows * rows).sum(axis=0)
        progress(1)
    means = {t: _sure_means(sums, len(samples) * math.prod(t.shape[:-1])) for t, sums in moments.items()}
    spans = {tensor: kept.span() for tensor, kept in tails.items()}
    for tensor in spans.keys() - {*graph.inputs, *graph.outputs}:
        # Of n values, about one in n lies beyond those seen so far; that matters where n is small.
        margin = 1 + 3 / math.sqrt(len(samples) * max(tensor.type.size, 1))
        low, high, _ = spans[tensor]
        spans[tensor] = Span(min(low, low * margin), max(high, high * margin))
    return Findings(spans, means)


def _sure_means(sums: np.ndarray, count: int) -> np.ndarray:
    """Drawn towards 0 as far as chance could explain them: without a mean, total**2 is about `squares`."""
    total, squares = sums
    return total / count * (1 - squares / np.maximum(total**2, squares + 1e-300))


class _Tails:
    """The `count` least and greatest values so far, which give an exact percentile in one pass."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._kept = np.empty(0, np.float32)

    def add(self, values: np.ndarray) -> None:
        usable = values[values < np.inf]
        self._kept = np.concatenate([self._kept, np.where(usable == -np.inf, np.float32(MASKED), usable)])
        if self._kept.size > 4 * self._count:
            self._kept.partition([self._count - 1, -self._count])
            self._kept = np.concatenate([self._kept[: self._count], self._kept[-self._count :]])

    def span(self) -> Span:
        """A tensor that is nearly always the same, as after a rectifier, keeps its whole span."""
        ordered = np.sort(self._kept) if self._kept.size else np.zeros(1)
        inset = min(self._count - 1, (ordered.size - 1) // 2)
        if ordered[inset] == ordered[-1 - inset]:
            inset = 0
        return Span(float(ordered[inset]), float(ordered[-1 - inset]))
