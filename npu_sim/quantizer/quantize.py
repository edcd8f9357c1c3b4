"""The quantiser's entry point: checks the arguments, runs the stages and assembles the integer graph."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from npu_sim.errors import InputError, ModelError
from npu_sim.formats.datasets import Dataset, Progress, array_dataset
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import DType, Graph
from npu_sim.ir.ops.interpreter import require_runnable
from npu_sim.model import Model
from npu_sim.quantizer.assembly import assemble, require_lowerings
from npu_sim.quantizer.auto import Abilities, choose_precision, feedback_for
from npu_sim.quantizer.calibration import calibrate
from npu_sim.quantizer.chains import find_steps
from npu_sim.quantizer.planning import Precision, QuantizationPlan
from npu_sim.quantizer.preparation import prepare, widened

SCHEMES = {"auto": DType.INT8, "int8": DType.INT8, "int16x8": DType.INT16}
"""The type of the activations. `auto` makes exceptions."""
WEIGHT_BITS = (8, 4)
_LARGEST_FLOOR_DB = 300
CALIBRATIONS = ("minmax", "percentile")
DEFAULT_PERCENTILE = 99.99

Samples = Mapping[str, ArrayLike] | Dataset
"""Each input with one more leading axis, or a data set."""


def quantize_model(
    model: Model,
    samples: Samples,
    scheme: str,
    *,
    calibration: str | None,
    percentile: float | None,
    weight_bits: int,
    min_sqnr_db: float,
    abilities: Abilities,
    progress: Progress,
) -> Model:
    """`npu_sim.quantize` describes the arguments."""
    if weight_bits not in WEIGHT_BITS:
        raise InputError(f"the weights must have 8 or 4 bits, not {weight_bits!r}")
    if not -_LARGEST_FLOOR_DB <= min_sqnr_db <= _LARGEST_FLOOR_DB:
        raise InputError(f"the least SQNR must be within {_LARGEST_FLOOR_DB} dB of 0, not {min_sqnr_db}")
    if scheme not in SCHEMES:
        raise InputError(f"the scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    kept = _kept_percentile(calibration, percentile)
    require_runnable(model.graph)
    if not any(tensor.dtype.is_float for tensor in model.graph.tensors()):
        raise ModelError(f"{model.name} has no float tensors; it is an integer model already")
    graph = prepare(model.graph)
    steps = find_steps(graph)
    require_lowerings(steps, model.name)
    dataset = as_dataset(graph, samples)
    statistics = calibrate(graph, dataset, kept, progress)
    between = DType.INT16 if abilities.int16_tensors else DType.INT8
    feedback = feedback_for(graph, steps, dataset) if weight_bits < 8 else {}
    precision = Precision(SCHEMES[scheme], between, weight_bits, abilities.int4_weights, feedback=feedback)
    if scheme == "auto":
        return Model(choose_precision(graph, steps, statistics, dataset, precision, abilities, min_sqnr_db))
    return Model(assemble(graph, steps, QuantizationPlan(graph, steps, statistics, precision)).integers)


def as_float32(model: Model) -> Model:
    """The model with fp32 in the place of fp16: what fp16 and quantised results are measured against."""
    return Model(widened(model.graph))


def as_dataset(graph: Graph, samples: Samples) -> Dataset:
    if not isinstance(samples, Dataset):
        bind_inputs(graph, samples, batched=True)
        samples = array_dataset(graph, samples)
    if not len(samples):
        raise InputError("there must be at least one sample")
    return samples


def _kept_percentile(calibration: str | None, percentile: float | None) -> float:
    if calibration not in (None, *CALIBRATIONS):
        raise InputError(f"the calibration must be one of {', '.join(CALIBRATIONS)}, not {calibration!r}")
    if percentile is None:
        return DEFAULT_PERCENTILE if calibration == "percentile" else 100
    if calibration == "minmax":
        raise InputError("a percentile cannot be given with the calibration 'minmax'")
    if not 50 < percentile <= 100:
        raise InputError(f"the percentile must be above 50 and at most 100, not {percentile}")
    return percentile
