"""Diagnoses each layer that differs from an oracle, by replaying it on the oracle's own inputs to it."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from npu_sim.check import gaps
from npu_sim.check.diagnosis import Candidate, arithmetic_candidates, datapath_candidates, diagnose
from npu_sim.check.mismatch.causes import solve_widths
from npu_sim.check.mismatch.layers import DifferingStep, evidence_of_layers
from npu_sim.check.oracles.base import OracleInfo
from npu_sim.check.results import Explanation, LayerCheck
from npu_sim.check.stepping import Key, Stepper
from npu_sim.errors import UnpredictableError
from npu_sim.fixedpoint.arithmetic import ARITHMETICS
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import DType, Layer, ops
from npu_sim.model import Model


def rule_of(model: Model, arithmetic: str, layer: Layer) -> str:
    """In words, how an arithmetic computes a layer."""
    nodes = [node for node in model.graph.nodes if node.layer == layer]
    if nodes and all(isinstance(node.operator, ops.Movement) for node in nodes):
        return "the values are moved, and not rounded"
    inputs = (tensor for node in nodes for tensor in node.inputs)
    bits = next((tensor.dtype.bits for tensor in inputs if not tensor.is_constant), 8)
    return ARITHMETICS[arithmetic].describe(layer.kind, bits)


def explain_layers(
    model: Model,
    datapath: Datapath,
    rows: Mapping[Key, LayerCheck],
    steps: Sequence[DifferingStep],
    oracle: OracleInfo,
) -> None:
    """Give each differing row the candidates that reproduce it or, failing those, the oracle's known gap."""
    integers = {key: row for key, row in rows.items() if not row.dtype.is_float}
    if any(row.own.differing for row in integers.values()):
        _try_candidates(model, datapath, integers, steps)
    for key, row in rows.items():
        differs = not row.passed if row.dtype.is_float else row.own.differing
        if row.explanations or not differs:
            continue
        if oracle.name == "tflite-micro" and _differs_in_padding_alone(model, row, key, steps):
            row.explanations.append(gaps.UNSET_PADDING)
        elif gap := gaps.known_gap(model, oracle, row):
            row.explanations.append(gap)


def _try_candidates(
    model: Model, datapath: Datapath, rows: Mapping[Key, LayerCheck], steps: Sequence[DifferingStep]
) -> None:
    unexplained = {key: row.layer for key, row in rows.items() if row.own.differing and row.layer}

    @functools.cache
    def wrong_under(candidate: Candidate) -> set[Key]:
        """One replay judges every layer. It stops once the candidate has failed all that differ."""
        graph = (candidate.model or model).graph
        stepper = Stepper(graph, Datapath() if candidate.model else candidate.applied_to(datapath))
        wrong: set[Key] = set()
        for sample, state, theirs in steps:
            try:
                ours = stepper.step(sample, dict(state), theirs)
            except UnpredictableError:
                return set(rows)
            wrong |= {k for k in rows if k in theirs and not np.array_equal(ours.get(k, ()), theirs[k])}
            if wrong >= unexplained.keys():
                break
        return wrong

    def explanations(key: Key, layer: Layer) -> list[Explanation]:
        def reproduces(candidate: Candidate) -> bool:
            return key not in wrong_under(candidate)

        found = diagnose(arithmetics, reproduces) or diagnose(settings(), reproduces)
        return [Explanation(c.name, _rule(model, c, layer), not wrong_under(c), c.option) for c in found]

    @functools.cache
    def settings() -> list[Candidate]:
        """Widths are solved for on single operations, so that few need a replay of the whole model."""
        evidence = evidence_of_layers(model.graph, datapath, unexplained, steps)
        return [*datapath_candidates(datapath), *solve_widths(evidence, datapath)]

    arithmetics = arithmetic_candidates(model)
    for key, layer in unexplained.items():
        rows[key].explanations = explanations(key, layer)


def _rule(model: Model, candidate: Candidate, layer: Layer) -> str:
    if candidate.model:
        return rule_of(model, candidate.name, layer)
    changes = (f"{name.replace('_', ' ')} '{value}'" for name, value in candidate.settings.items())
    return f"the model's own steps, on a datapath with {' and '.join(changes)}"


def _differs_in_padding_alone(
    model: Model, row: LayerCheck, key: Key, steps: Sequence[DifferingStep]
) -> bool:
    """Whether a SPACE_TO_BATCH_ND differs only where we give the zero point."""
    if not row.layer or row.layer.kind != "SPACE_TO_BATCH_ND" or row.dtype is not DType.INT8:
        return False
    stepper = Stepper(model.graph, Datapath())
    quantization = stepper.watched[key].quantization
    pairs = [(stepper.step(sample, dict(state), seen)[key], seen[key]) for sample, state, seen in steps]
    return quantization is not None and all(
        (ours[ours != theirs] == quantization.zero_point).all() for ours, theirs in pairs
    )
