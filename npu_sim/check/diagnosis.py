"""Finds the rule that explains a difference, by trying each on the oracle's own inputs to the layer."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_sim.check import gaps
from npu_sim.check.oracles.base import OracleInfo
from npu_sim.check.results import Explanation, LayerCheck
from npu_sim.check.stepping import Key, Seen, Stepper
from npu_sim.errors import ModelError, UnpredictableError
from npu_sim.fixedpoint.accumulator import Overflow
from npu_sim.fixedpoint.arithmetic import ARITHMETICS
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import DType, Layer, ops
from npu_sim.model import Model


class Evidence(NamedTuple):
    """A step in which some layer differed."""

    sample: Mapping[str, np.ndarray]
    state: Mapping[str, np.ndarray]
    theirs: Seen


class _Suspect(NamedTuple):
    name: str
    stepper: Stepper
    rule_for: Callable[[Layer], str]


def rule_of(model: Model, arithmetic: str, layer: Layer) -> str:
    """In words, how an arithmetic computes a layer."""
    nodes = [node for node in model.graph.nodes if node.layer == layer]
    if nodes and all(isinstance(node.operator, ops.Movement) for node in nodes):
        return "the values are moved, and not rounded"
    inputs = (tensor for node in nodes for tensor in node.inputs)
    bits = next((tensor.dtype.bits for tensor in inputs if not tensor.is_constant), 8)
    return ARITHMETICS[arithmetic].describe(layer.kind, bits)


def explain(
    model: Model,
    datapath: Datapath,
    rows: Mapping[Key, LayerCheck],
    evidence: Sequence[Evidence],
    oracle: OracleInfo | None = None,
) -> None:
    """Give each differing row the arithmetics with the oracle's bits or, failing those, the datapaths.

    Failing those too, a row gets its known difference from `oracle`, if it has one.
    """
    _try_rules(model, datapath, rows, evidence)
    for key, row in rows.items():
        differs = not row.passed if row.dtype.is_float else row.own.differing
        if oracle is None or row.explanations or not differs:
            continue
        if oracle.name == "tflite-micro" and _differs_in_padding_alone(model, row, key, evidence):
            row.explanations.append(gaps.UNSET_PADDING)
        elif gap := gaps.known_gap(model, oracle, row):
            row.explanations.append(gap)


def _differs_in_padding_alone(model: Model, row: LayerCheck, key: Key, evidence: Sequence[Evidence]) -> bool:
    """Whether a SPACE_TO_BATCH_ND differs only where we give the zero point."""
    if not row.layer or row.layer.kind != "SPACE_TO_BATCH_ND" or row.dtype is not DType.INT8:
        return False
    stepper = Stepper(model.graph, Datapath())
    quantization = stepper.watched[key][1].quantization
    pairs = [(stepper.step(sample, dict(state), seen)[key], seen[key]) for sample, state, seen in evidence]
    return quantization is not None and all(
        (ours[ours != theirs] == quantization.zero_point).all() for ours, theirs in pairs
    )


def _try_rules(
    model: Model, datapath: Datapath, rows: Mapping[Key, LayerCheck], evidence: Sequence[Evidence]
) -> None:
    for suspects in (_arithmetics(model), _datapaths(model, datapath)):
        open_keys = [
            k for k, row in rows.items() if row.own.differing and not (row.explanations or row.dtype.is_float)
        ]
        if not open_keys:
            return
        for suspect in suspects:
            wrong = _wrong_under(
                suspect.stepper, evidence, [k for k, r in rows.items() if not r.dtype.is_float]
            )
            for key in open_keys:
                if key not in wrong and (layer := rows[key].layer):
                    rows[key].explanations.append(
                        Explanation(suspect.name, suspect.rule_for(layer), not wrong)
                    )


def _wrong_under(stepper: Stepper, evidence: Sequence[Evidence], keys: Sequence[Key]) -> set[Key]:
    wrong: set[Key] = set()
    for sample, state, theirs in evidence:
        try:
            ours = stepper.step(sample, dict(state), theirs)
        except UnpredictableError:
            return set(keys)
        wrong |= {key for key in keys if key in theirs and not np.array_equal(ours.get(key, ()), theirs[key])}
    return wrong


def _arithmetics(model: Model) -> Iterator[_Suspect]:
    for name in model.arithmetics:
        try:
            graph = model.with_arithmetic(name).graph
        except ModelError:
            continue
        yield _Suspect(name, Stepper(graph, Datapath()), functools.partial(rule_of, model, name))


def _datapaths(model: Model, own: Datapath) -> Iterator[_Suspect]:
    changes: list[tuple[str, Any]] = [("rounding", rounding) for rounding in Rounding]
    changes += [("multiplier_bits", 16), ("overflow", Overflow.SATURATE)]
    changes += [(name, value) for name, value in vars(Datapath()).items() if value != getattr(own, name)]
    for name, value in changes:
        stepper = Stepper(model.graph, dataclasses.replace(own, **{name: value}))
        yield _Suspect(f"datapath.{name}={value}", stepper, functools.partial(_datapath_rule, name, value))


def _datapath_rule(name: str, value: object, layer: Layer) -> str:
    return f"the model's own steps, on a datapath with {name.replace('_', ' ')} '{value}'"
