"""The scheme `auto`: plain int8 if that keeps the signal, or else the cheapest mix with int16 that does."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from npu_sim.errors import AccuracyWarning
from npu_sim.fixedpoint.difference import Difference
from npu_sim.formats.datasets import Dataset
from npu_sim.ir import DType, Graph, Node, Tensor, ops
from npu_sim.ir.ops.convolution import macs_of
from npu_sim.quantizer.assembly import Assembly, assemble
from npu_sim.quantizer.calibration import ActivationStatistics
from npu_sim.quantizer.chains import Step
from npu_sim.quantizer.def_use import DefUse
from npu_sim.quantizer.error_feedback import Feedback, measure_feedback
from npu_sim.quantizer.mixed_precision import MixedPrecision
from npu_sim.quantizer.output_errors import output_errors
from npu_sim.quantizer.planning import Precision, QuantizationPlan

DEFAULT_FLOOR_DB = 20.0
_STEADY_DB = 0.5
"""Plain int8 without attention varies little between samples, so this margin over the floor will do."""
_WORTH_DB = 1.0
"""A costlier result must gain this much."""
_PROBE_MACS, _SEARCH_MACS, _MOST_PROBES = 4e9, 1.5e10, 32
_COVARIANCE_MACS, _MOST_COVARIANCE_SAMPLES = 1e11, 256


class Abilities(NamedTuple):
    """What the NPU runs beyond int8."""

    int16_tensors: bool = True
    int16_convolutions: bool = True
    int16_matmuls: bool = True
    int4_weights: bool = True

    def may_widen(self, product: Node) -> bool:
        return self.int16_matmuls if isinstance(product.operator, ops.MatMul) else self.int16_convolutions


class _Trial(NamedTuple):
    assembly: Assembly
    errors: dict[Tensor, Difference]
    """For each output of real values that has any signal."""

    @property
    def sqnr_db(self) -> float:
        return min((each.sqnr_db for each in self.errors.values()), default=math.inf)


def choose_precision(
    graph: Graph,
    steps: Sequence[Step],
    statistics: ActivationStatistics,
    samples: Dataset,
    plain: Precision,
    abilities: Abilities,
    floor_db: float,
) -> Graph:
    """The integer graph. Widths are chosen for 8-bit weights, since int16 cannot undo the noise of fewer."""
    probes = _first(graph, samples, _PROBE_MACS, _MOST_PROBES)

    def tried(precision: Precision) -> _Trial:
        assembly = assemble(graph, steps, QuantizationPlan(graph, steps, statistics, precision))
        errors = zip(graph.outputs, output_errors(graph, assembly.integers, probes), strict=True)
        return _Trial(assembly, {t: each for t, each in errors if t.dtype.is_float and each.signal})

    best = tried(dataclasses.replace(plain, weight_bits=8, feedback={}))
    has_attention = any(isinstance(node.operator, ops.MatMul) for node in graph.nodes)
    margin = _margin_db(probes) if has_attention else _STEADY_DB
    if best.sqnr_db < floor_db + margin and abilities.int16_tensors:
        glance, probes = len(probes), _first(graph, samples, _SEARCH_MACS, _MOST_PROBES)
        signals = {tensor: each.signal * len(probes) / glance for tensor, each in best.errors.items()}
        feedback = plain.feedback or feedback_for(graph, steps, samples)
        search = MixedPrecision(
            graph, steps, statistics, best.assembly.emitter, feedback, probes, signals, abilities.may_widen
        )
        margin, last = _margin_db(probes), None
        # If a prediction was too hopeful, the aim rises. More than half of the MACs are the last resort.
        for aim, share, enough in ((2, 1 / 3, margin), (4, 1 / 2, _WORTH_DB), (4, 1, 0)):
            choice = search.cheapest(10 ** (-(floor_db + aim * margin) / 10), share * search.macs)
            if choice.noise != last:
                trial, last = tried(search.trimmed(choice.precision)), choice.noise
                best = trial if trial.sqnr_db > best.sqnr_db + _WORTH_DB else best
            if best.sqnr_db >= floor_db + enough:
                break
    chosen = best.assembly.emitter.plan.precision
    if chosen.weight_bits != plain.weight_bits:
        best = tried(dataclasses.replace(chosen, weight_bits=plain.weight_bits, feedback=plain.feedback))
    if best.sqnr_db < floor_db:
        found = f"the quantised model has an SQNR of {best.sqnr_db:.1f} dB on calibration samples"
        advice = "quantization_report shows the layers that lose the signal"
        warnings.warn(f"{found}, below the floor of {floor_db:g} dB; {advice}", AccuracyWarning, stacklevel=4)
    return best.assembly.integers


def int16_share(integers: Graph) -> float:
    """The share of the MACs of convolutions and matrix products that have int16 operands."""
    products = [node for node in integers.nodes if isinstance(node.operator, ops.Weighted | ops.MatMul)]
    wide = sum(macs_of(node) for node in products if node.inputs[0].dtype is DType.INT16)
    return wide / max(sum(map(macs_of, products)), 1)


def feedback_for(graph: Graph, steps: Sequence[Step], samples: Dataset) -> dict[Node, Feedback]:
    enough = _first(graph, samples, _COVARIANCE_MACS, _MOST_COVARIANCE_SAMPLES)
    return measure_feedback(graph, DefUse(graph, steps), enough)


def _first(graph: Graph, samples: Dataset, macs: float, most: int) -> Dataset:
    """As many samples as fit into this work, and one at least."""
    fitting = macs // max(sum(map(macs_of, graph.nodes)), 1)
    return samples.first(int(min(max(fitting, 1), most)))


def _margin_db(probes: Dataset) -> float:
    """How far above the floor to be on these samples. Others do worse, more so if these are few."""
    return 2 + 3 / math.sqrt(len(probes))
