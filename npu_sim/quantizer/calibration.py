"""Calibration: runs samples through the float graph to find each activation's range and channel means."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from npu_sim.errors import InputError
from npu_sim.formats.datasets import Dataset, Progress
from npu_sim.ir import Context, Graph, Tensor, ops
from npu_sim.ir.ops.interpreter import all_values

MASKED = -65504.0
"""The least fp16 value. It replaces the minus infinity of attention masks, so that ranges stay finite."""


class Range(NamedTuple):
    low: float
    high: float
    needs_headroom: bool = True
    """Whether int16 reserves a bit for values beyond the range. Inputs and constants need none."""

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def width(self) -> float:
        return self.high - self.low


class ActivationStatistics(NamedTuple):
    ranges: dict[Tensor, Range]
    means: dict[Tensor, np.ndarray]
    """The per-channel means of each convolution's input, for bias correction."""


def trace(graph: Graph, samples: Iterable[dict[str, np.ndarray]]) -> Iterator[dict[Tensor, np.ndarray]]:
    """The value of every variable tensor for each sample. A model with state takes them in order."""
    state: dict[str, np.ndarray] = {}
    for sample in samples:
        inputs = [np.asarray(sample[tensor.name], tensor.dtype.numpy) for tensor in graph.inputs]
        yield all_values(graph, inputs, Context(), state)


def calibrate(graph: Graph, samples: Dataset, percentile: float, progress: Progress) -> ActivationStatistics:
    """Each range leaves out (100 - percentile)% of the tensor's values at either end."""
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
    means = {t: _shrunk_means(sums, len(samples) * math.prod(t.shape[:-1])) for t, sums in moments.items()}
    ranges = {tensor: kept.percentile_range() for tensor, kept in tails.items()}
    for tensor in ranges.keys() - {*graph.inputs, *graph.outputs}:
        # A new value exceeds the n seen so far with probability 1/n, so few values get a wider margin.
        margin = 1 + 3 / math.sqrt(len(samples) * max(tensor.type.size, 1))
        low, high, _ = ranges[tensor]
        ranges[tensor] = Range(min(low, low * margin), max(high, high * margin))
    return ActivationStatistics(ranges, means)


def _shrunk_means(sums: np.ndarray, count: int) -> np.ndarray:
    """Shrink each mean towards 0 by its sampling noise: for zero-mean data, total**2 is about `squares`."""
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

    def percentile_range(self) -> Range:
        """If both percentiles are equal, as after a ReLU that is nearly always 0, use the min and max."""
        ordered = np.sort(self._kept) if self._kept.size else np.zeros(1)
        inset = min(self._count - 1, (ordered.size - 1) // 2)
        if ordered[inset] == ordered[-1 - inset]:
            inset = 0
        return Range(float(ordered[inset]), float(ordered[-1 - inset]))
