"""The quantiser's entry point: checks the arguments, runs the stages and assembles the integer graph."""

from collections.abc import Collection, Mapping, Sequence

from numpy.typing import ArrayLike

from npu_sim.errors import InputError, ModelError, UnsupportedError
from npu_sim.formats.datasets import Dataset, Progress, array_dataset
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import DType, Graph, GraphBuilder, Node, Tensor, ops
from npu_sim.ir.ops.interpreter import require_runnable
from npu_sim.ir.passes.dead_code import remove_dead_code
from npu_sim.model import Model
from npu_sim.quantizer.calibration import calibrate
from npu_sim.quantizer.chains import Chain, Step, find_steps
from npu_sim.quantizer.emitter import Emitter, quantize_values
from npu_sim.quantizer.lookup_tables import lower_chain
from npu_sim.quantizer.lowerings import lowering_for, multiply
from npu_sim.quantizer.planning import QuantizationPlan
from npu_sim.quantizer.preparation import prepare, widened

SCHEMES = {"int8": DType.INT8, "int16x8": DType.INT16}
"""The type of the activations. Weights are int8 in both."""
CALIBRATIONS = ("minmax", "percentile")
DEFAULT_PERCENTILE = 99.99

Samples = Mapping[str, ArrayLike] | Dataset
"""Each input with one more leading axis, or a data set."""


def quantize(
    model: Model,
    samples: Samples,
    scheme: str = "int8",
    *,
    calibration: str | None = None,
    percentile: float | None = None,
    progress: Progress = lambda done: None,
) -> Model:
    """A model with integer inputs and outputs, under the same names and shapes, and no float inside.

    `calibration` is "minmax", or "percentile", which leaves out (100 - `percentile`)% of a tensor's
    values at each end. It is "minmax" unless a percentile is given.
    """
    if scheme not in SCHEMES:
        raise InputError(f"the scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    kept = _kept_percentile(calibration, percentile)
    require_runnable(model.graph)
    if not any(tensor.dtype.is_float for tensor in model.graph.tensors()):
        raise ModelError(f"{model.name} has no float tensors; it is an integer model already")
    graph = prepare(model.graph)
    steps = find_steps(graph)
    _require_lowerings(steps, model.name)
    statistics = calibrate(graph, as_dataset(graph, samples), kept, progress)
    return Model(_integer_graph(graph, steps, QuantizationPlan(graph, steps, statistics, SCHEMES[scheme])))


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


def _has_floats(node: Node) -> bool:
    return any(tensor.dtype.is_float for tensor in (*node.inputs, *node.outputs))


def _require_lowerings(steps: Sequence[Step], name: str) -> None:
    nodes = (step for step in steps if isinstance(step, Node) and _has_floats(step))
    if reasons := dict.fromkeys(_refusal(node) for node in nodes if not lowering_for(node)):
        raise UnsupportedError("\n  ".join([f"{name} cannot be quantised:", *reasons]))


def _refusal(node: Node) -> str:
    why = "needs a constant bias" if isinstance(node.operator, ops.Weighted) else "has no integer form here"
    return f"{node.layer}: {node.operator.name} {why}"


def _integer_graph(graph: Graph, steps: Sequence[Step], plan: QuantizationPlan) -> Graph:
    """Each quantised tensor takes the name of its float tensor, and no other tensor takes such a name."""
    emitter = Emitter(GraphBuilder(graph.name), plan)
    for tensor in graph.tensors():
        emitter.builder.constant(0, DType.INT8, tensor.name)  # Reserves the name.
    for tensor in graph.inputs:
        _declare_input(emitter, tensor)
    for state in graph.states:
        params = plan.interface_params(state.tensor)
        initial = quantize_values(state.initial, params) if state.tensor.dtype.is_float else state.initial
        emitter.bind(state.tensor, emitter.builder.state("state", initial, params.dtype, params.quantization))
    for step in steps:
        with emitter.builder.layer(step.layer.name, step.layer.kind, step.layer.index):
            for tensor, made in zip(step.outputs, _lower(emitter, step), strict=True):
                if tensor in graph.outputs and tensor.dtype.is_float and made.dtype is not plan.dtype:
                    made = emitter.requantize(made, plan.interface_params(tensor))
                emitter.bind(tensor, made)
            _update_states(emitter, graph, step.outputs)
    _update_states(emitter, graph, set(graph.results).difference(*(step.outputs for step in steps)))
    for tensor in graph.outputs:
        if tensor.is_constant:
            emitter.bind(tensor, emitter.read(tensor, plan.dtype))
    return remove_dead_code(emitter.builder.finish([emitter.lowered[tensor] for tensor in graph.outputs]))


def _declare_input(emitter: Emitter, tensor: Tensor) -> None:
    """TOSA has no int64, so indices come in as int32."""
    is_int64 = tensor.dtype is DType.INT64
    params = QuantizedType(DType.INT32) if is_int64 else emitter.plan.interface_params(tensor)
    declared = emitter.builder.input("input", tensor.shape, params.dtype, params.quantization)
    emitter.bind(tensor, declared)
    if is_int64:
        name = f"{tensor.name}/int64"
        emitter.lowered[tensor] = emitter.builder.add(ops.Cast(DType.INT64), declared, name=name)


def _lower(emitter: Emitter, step: Step) -> Sequence[Tensor]:
    if isinstance(step, Chain):
        is_int32 = step.output in emitter.plan.kept_int32
        return [multiply(emitter, ops.Mul(), step.nodes[0]) if is_int32 else lower_chain(emitter, step)]
    if _has_floats(step) and (lowering := lowering_for(step)):
        return [lowering(emitter, step.operator, step)]
    results = emitter.builder.add_node(step.operator, [emitter.read(tensor) for tensor in step.inputs])
    for result, tensor in zip(results, step.outputs, strict=True):
        result.quantization = tensor.quantization
    return results


def _update_states(emitter: Emitter, graph: Graph, ready: Collection[Tensor]) -> None:
    """Requantise each ready update to its state's parameters, which must be the same in every run."""
    for state in graph.states:
        if state.update in ready:
            params, is_float = emitter.plan.interface_params(state.tensor), state.tensor.dtype.is_float
            update = emitter.read_as(state.update, params) if is_float else emitter.read(state.update)
            emitter.builder.update_state(emitter.lowered[state.tensor], update)
