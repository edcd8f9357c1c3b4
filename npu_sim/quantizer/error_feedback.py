"""Rounds weights with error feedback, as GPTQ and LDLQ do.

Input channels are correlated, so the error of rounding one channel's weight can be made up by those not yet
rounded. With the covariance of the channels factored as L D L', the error at the output is the sum of
D[k] * (e[k] + sum of e[j] * L[j, k] over j > k)**2, and each term is minimised in turn, last first.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from npu_sim.formats.datasets import Sample
from npu_sim.ir import Graph, Node, Tensor
from npu_sim.quantizer.def_use import DefUse
from npu_sim.quantizer.equalization import can_equalize, unreshaped
from npu_sim.quantizer.evaluation import Evaluator

_MOST_CHANNELS = 4096
"""Wider layers are rounded to nearest, since a covariance grows with the square of this."""
_ROWS_PER_SAMPLE = 2048
_BLOCK = 64
_SHRINKAGE = 0.3


class Feedback(NamedTuple):
    """The factored covariance of a convolution's input channels."""

    order: np.ndarray
    """The channels by rising variance, so that the loudest are rounded first."""
    lower: np.ndarray
    """L, in that order."""
    variance: np.ndarray
    """D, in the channels' own order: the part of each one's variance that feedback cannot make up for."""

    def rounded(self, weights: np.ndarray, scales: np.ndarray, divisor: np.ndarray, limit: int) -> np.ndarray:
        """The integers for `weights / scales`. The input's channels have been divided by `divisor`."""
        divisor = divisor[self.order].astype(np.float32)
        wanted = (weights / scales).reshape(-1, len(divisor)).T[self.order].astype(np.float32)
        codes, errors = np.empty_like(wanted), np.empty_like(wanted)
        for end in range(len(wanted), 0, -_BLOCK):
            start = max(end - _BLOCK, 0)
            earlier = self.lower[end:, start:end].T @ errors[end:]
            for at in range(end - 1, start - 1, -1):
                fed_back = earlier[at - start] + self.lower[at + 1 : end, at] @ errors[at + 1 : end]
                codes[at] = np.rint(wanted[at] + fed_back * divisor[at]).clip(-limit, limit)
                errors[at] = (wanted[at] - codes[at]) / divisor[at]
        return codes[np.argsort(self.order)].T.reshape(weights.shape)


def measure_feedback(graph: Graph, def_use: DefUse, samples: Iterable[Sample]) -> dict[Node, Feedback]:
    """For each convolution that mixes its input's channels."""
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in filter(can_equalize, graph.nodes):
        source = node.inputs[0]
        if source.dtype.is_float and source.type.size and not source.is_constant:
            readers[unreshaped(def_use, source)].append(node)
    sums = {tensor: _Covariance() for tensor in readers if 1 < tensor.shape[-1] <= _MOST_CHANNELS}
    evaluator, rng = Evaluator(graph), np.random.default_rng(0)
    for sample in samples if sums else ():
        for tensor, values in evaluator.stream(sample):
            if tensor in sums:
                rows = values.reshape(-1, values.shape[-1])
                sums[tensor].add(rows[rng.permutation(len(rows))[:_ROWS_PER_SAMPLE]])
    found = {tensor: sums.pop(tensor).factored() for tensor in list(sums)}
    return {node: each for tensor, each in found.items() if each for node in readers[tensor]}


class _Covariance:
    """Taken about the mean, because bias correction cancels the error that the mean causes."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, rows: np.ndarray) -> None:
        if not self._count:
            # Sums about a first guess of the mean keep their precision in float32.
            self._centre = rows.mean(axis=0)
            self._total = np.zeros(rows.shape[1])
            self._products = np.zeros((rows.shape[1],) * 2, np.float32)
        with np.errstate(all="ignore"):
            rows = rows - self._centre
            self._products += rows.T @ rows
            self._total += rows.sum(axis=0)
        self._count += len(rows)

    def factored(self) -> Feedback | None:
        if not np.isfinite(self._products).all():
            return None
        mean = self._total / self._count
        variance = np.maximum(self._products.diagonal() / self._count - mean**2, 0)
        if not variance.any():
            return None
        order = np.argsort(variance, kind="stable")
        matrix = self._products[order][:, order] / np.float64(self._count) - np.outer(
            mean[order], mean[order]
        )
        # Few rows show correlations that are not there, so the estimate is shrunk towards its diagonal.
        shrinkage = 0.01 + _SHRINKAGE * len(order) / self._count
        matrix[np.diag_indices(len(order))] += shrinkage * (
            variance[order] + np.median(variance[variance > 0])
        )
        try:
            factor = np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            return None
        pivots = factor.diagonal()
        return Feedback(order, (factor / pivots).astype(np.float32), (pivots**2)[np.argsort(order)])
