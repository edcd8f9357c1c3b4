"""Calibration: runs samples through the float graph to find each activation's range and channel means."""

import math
from typing import NamedTuple

import numpy as np

from npu_sim.errors import InputError
from npu_sim.formats.datasets import Dataset, Progress
from npu_sim.ir import Graph, Tensor, ops
from npu_sim.quantizer.evaluation import Evaluator, blocks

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


class ChannelStatistics(NamedTuple):
    """Each field has one value for each position on a tensor's last axis."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


class ActivationStatistics(NamedTuple):
    ranges: dict[Tensor, Range]
    means: dict[Tensor, np.ndarray]
    """The per-channel means of each convolution's input, for bias correction."""
    channels: dict[Tensor, ChannelStatistics]
    """For each convolution's input, over all of its values whatever the percentile."""


def calibrate(graph: Graph, samples: Dataset, percentile: float, progress: Progress) -> ActivationStatistics:
    """Each range leaves out (100 - percentile)% of the tensor's values at either end."""
    floats = [tensor for tensor in graph.tensors() if tensor.dtype.is_float and not tensor.is_constant]
    tails = {t: _Tails(1 + math.floor(len(samples) * t.type.size * (100 - percentile) / 100)) for t in floats}
    weighted = {node.inputs[0] for node in graph.nodes if isinstance(node.operator, ops.Weighted)}
    moments = {tensor: _Moments(tensor.shape[-1]) for tensor in floats if tensor in weighted}
    evaluator = Evaluator(graph)
    for position, sample in enumerate(samples):
        for tensor, values in evaluator.stream(sample):
            if tensor in graph.inputs and not np.isfinite(values).all():
                raise InputError(f"sample {position} of input '{tensor.name}' holds NaN or infinity")
            for gathered in (tails, moments):
                if tensor in gathered:
                    gathered[tensor].add(values)
        progress(1)
    ranges = {tensor: kept.percentile_range() for tensor, kept in tails.items()}
    for tensor in ranges.keys() - {*graph.inputs, *graph.outputs}:
        # A new value exceeds the n seen so far with probability 1/n, so few values get a wider margin.
        margin = 1 + 3 / math.sqrt(len(samples) * max(tensor.type.size, 1))
        low, high, _ = ranges[tensor]
        ranges[tensor] = Range(min(low, low * margin), max(high, high * margin))
    means = {tensor: sums.shrunk_means() for tensor, sums in moments.items()}
    return ActivationStatistics(ranges, means, {t: sums.statistics() for t, sums in moments.items()})


class _Moments:
    """Each channel's extremes, sum and sum of squares so far."""

    def __init__(self, channels: int) -> None:
        self._count = 0
        self._total, self._squares = np.zeros((2, channels))
        self._low, self._high = np.full(channels, np.inf), np.full(channels, -np.inf)

    def add(self, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            values = np.nan_to_num(values, neginf=MASKED, posinf=-MASKED)
        for block in blocks(values.shape) if values.size else ():
            rows = values[block].astype(np.float64, order="C").reshape(-1, values.shape[-1])
            self._count += len(rows)
            self._total += np.ones(len(rows)) @ rows
            self._squares += np.einsum("ij,ij->j", rows, rows)
            self._low, self._high = np.minimum(self._low, rows.min(0)), np.maximum(self._high, rows.max(0))

    def shrunk_means(self) -> np.ndarray:
        """Shrink each mean towards 0 by its sampling noise: with a mean of 0, total**2 is about `squares`."""
        total, squares = self._total, self._squares
        return total / max(self._count, 1) * (1 - squares / np.maximum(total**2, squares + 1e-300))

    def statistics(self) -> ChannelStatistics:
        mean, mean_square = self._total / max(self._count, 1), self._squares / max(self._count, 1)
        return ChannelStatistics(self._low, self._high, mean, np.maximum(mean_square - mean**2, 0))


class _Tails:
    """The `count` least and greatest values so far, which give an exact percentile in one pass."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._kept = np.empty(0, np.float32)
        self._inner = (np.inf, -np.inf)
        """A new value from the first of these to the second changes neither tail."""

    def add(self, values: np.ndarray) -> None:
        if self._count == 1 and values.size and np.isfinite(ends := [values.min(), values.max()]).all():
            self._keep(np.array(ends))
            return
        values = values.ravel("K")
        for block in blocks(values.shape, max(4 * self._count, 1 << 16), whole=0):
            part = values[block]
            part = np.where(part == -np.inf, np.float32(MASKED), part)
            self._keep(part[((part < self._inner[0]) | (part > self._inner[1])) & (part < np.inf)])

    def _keep(self, values: np.ndarray) -> None:
        self._kept = np.concatenate([self._kept, values])
        if self._kept.size > 4 * self._count:
            self._kept.partition([self._count - 1, -self._count])
            self._inner = self._kept[self._count - 1], self._kept[-self._count]
            self._kept = np.concatenate([self._kept[: self._count], self._kept[-self._count :]])

    def percentile_range(self) -> Range:
        """If both percentiles are equal, as after a ReLU that is nearly always 0, use the min and max."""
        ordered = np.sort(self._kept) if self._kept.size else np.zeros(1)
        inset = min(self._count - 1, (ordered.size - 1) // 2)
        if ordered[inset] == ordered[-1 - inset]:
            inset = 0
        return Range(float(ordered[inset]), float(ordered[-1 - inset]))
