"""Picks inputs on which a board's errors reach its outputs.

Noise drives a classifier to one saturated answer, which any arithmetic gets right. So many seeded
candidates are tried on the emulator, and those are kept whose outputs are furthest from saturation and
differ between the most pairs of arithmetics.
"""

import itertools

import numpy as np

from npu_sim.check.board.client import Client
from npu_sim.check.board.expectation import Expectation
from npu_sim.check.board.readings import Tensors
from npu_sim.formats.values import random_inputs
from npu_sim.ir import Graph

# The share of the type's range, and the side of the squares that share one value.
_PATTERNS = ((1.0, 1), (1.0, 6), (0.1, 1), (1.0, 3), (0.03, 1), (0.4, 8), (0.3, 1), (1.0, 12))
_SPARE_CANDIDATES = 48
_FINALISTS = 10
_SEARCH_MACS = 1 << 30
"""The search shrinks for a model that would need more than this, to stay within seconds."""


def sensitive_inputs(expectation: Expectation, client: Client, count: int, seed: int) -> list[Tensors]:
    """`count` seeded inputs, with the most sensitive to an error first."""
    model = expectation.model
    runs = _SEARCH_MACS // max(expectation.estimate.macs if expectation.estimate else _SEARCH_MACS, 1)
    rng = np.random.default_rng(seed)
    patterns = itertools.islice(itertools.cycle(_PATTERNS), count + min(_SPARE_CANDIDATES, runs // 2))
    candidates = [_candidate(model.graph, rng, *pattern) for pattern in patterns]
    ranked = sorted(candidates, key=lambda inputs: -_saturation_margin(expectation, inputs))
    # A compiled file's rounding is fixed in its command stream.
    finalists = 0 if expectation.compiler == "vela" else min(_FINALISTS, runs // 12)
    return [*_by_pairs_told_apart(expectation, client, ranked[:finalists]), *ranked[finalists:]][:count]


def _candidate(graph: Graph, rng: np.random.Generator, spread: float, side: int) -> Tensors:
    inputs = random_inputs(graph, rng, spread)
    for name, value in inputs.items():
        # An axis of four or fewer is likely to be colour channels, which keep values of their own.
        axes = [np.arange(extent) // (side if extent > 4 else 1) for extent in value.shape]
        inputs[name] = np.asarray(value[np.ix_(*axes)])
    return inputs


def _saturation_margin(expectation: Expectation, inputs: Tensors) -> float:
    """How far the outputs are from saturation. Beyond an eighth of their range, further is no better."""
    tensors = expectation.evaluated(inputs)
    total = 0.0
    for output in expectation.model.outputs:
        values = tensors[output.name].astype(np.float64)
        if output.dtype.kind in "iu":
            low, high = np.iinfo(output.dtype).min, np.iinfo(output.dtype).max
            total += np.minimum(np.minimum(values - low, high - values) * 8 / (high - low), 1).mean()
        else:
            total += np.unique(values).size / values.size
    return total


def _by_pairs_told_apart(
    expectation: Expectation, client: Client, candidates: list[Tensors]
) -> list[Tensors]:
    """Greedy set cover: each input in turn separates the pairs of arithmetics least separated so far."""
    waiting = {
        position: _pairs_told_apart(expectation, client, each) for position, each in enumerate(candidates)
    }
    weights = dict.fromkeys(itertools.chain(*waiting.values()), 1.0)
    order = []
    while waiting:
        best = max(waiting, key=lambda position: sum(weights[pair] for pair in waiting[position]))
        for pair in waiting.pop(best):
            weights[pair] /= 4
        order.append(candidates[best])
    return order


def _pairs_told_apart(expectation: Expectation, client: Client, inputs: Tensors) -> list[tuple[str, str]]:
    tensors = {each.name: expectation.evaluated(inputs, each) for each in expectation.arithmetics}
    pairs = itertools.combinations(tensors, 2)
    return [(one, other) for one, other in pairs if client.can_tell_apart(tensors[one], tensors[other])]
