"""Evidence from an oracle's tensors: each layer's result on the oracle's own inputs to it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npu_sim.check.computation import Computation
from npu_sim.check.mismatch.evidence import Evidence, Observation, Trial
from npu_sim.check.stepping import FileValues, Key, Stepper
from npu_sim.errors import UnpredictableError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Graph, Primitive, Tensor
from npu_sim.ir.passes.fusion import FusionGroup, fuse


class DifferingStep(NamedTuple):
    """A sample on which some layer differed, with the model's state before it and the oracle's tensors."""

    sample: Mapping[str, np.ndarray]
    state: Mapping[str, np.ndarray]
    theirs: FileValues


def evidence_of_layers(
    graph: Graph, datapath: Datapath, keys: Collection[Key], steps: Sequence[DifferingStep]
) -> Evidence:
    """Of the integer tensors among `keys`."""
    evidence, stepper = Evidence(), Stepper(graph, datapath)
    units: dict[Tensor, list[FusionGroup]] = {}
    for unit in fuse(graph):
        # The file may name a tensor inside a fused operation, so each node ends one operation and is another.
        cuts = [replace(unit, after=unit.after[:count]) for count in range(len(unit.after) + 1)]
        for each in (*cuts, *(FusionGroup(node, ((),) * len(node.inputs), ()) for node in unit.nodes)):
            if len(each.outputs) == 1:
                units.setdefault(each.outputs[0], []).append(each)
    for number, (sample, state, theirs) in enumerate(steps):
        values: dict[Tensor, np.ndarray] = {}
        try:
            ours = stepper.step(sample, dict(state), theirs, values)
        except UnpredictableError:
            continue
        for key, tensor in stepper.watched.items():
            if key not in keys or key not in theirs or not tensor.dtype.is_integer:
                continue
            expected = tensor.origin.from_file(ours[key], tensor.type) if tensor.origin else ours[key]
            name, found = (tensor.origin or tensor).name, values[tensor]
            seen = Observation.of(
                f"run {number}/{name}",
                "output",
                tensor.dtype,
                expected,
                found,
                expected != found,
                (number, key),
            )
            trials = (_trial(each, values, datapath, expected) for each in units.get(tensor, ()))
            seen.trial = next(filter(None, trials), None)
            evidence.add(seen)
    return evidence


def _trial(
    unit: FusionGroup, values: Mapping[Tensor, np.ndarray], datapath: Datapath, expected: np.ndarray
) -> Trial | None:
    """None unless one fused operation gives just this result."""
    if not isinstance(unit.core.operator, Primitive) or not unit.inputs:
        return None
    if any(each.data is None and each not in values for each in unit.inputs):
        return None
    trial = Trial(Computation.of_unit(unit, values), datapath)
    made = trial.onwards(trial.sums, 0, len(trial.computation.operation.after))
    return trial if np.array_equal(made.ravel(), expected.ravel()) else None
