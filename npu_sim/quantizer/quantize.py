"""A float model to an integer one, from samples of its inputs."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from numpy.typing import ArrayLike

from npu_sim.errors import InputError, ModelError, UnsupportedError
from npu_sim.formats.datasets import Dataset, Progress, array_dataset
from npu_sim.formats.kit.rescaling import Codes
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import DType, Graph, GraphBuilder, Node, Tensor, ops
from npu_sim.ir.ops.interpreter import require_runnable
from npu_sim.ir.passes.dead_code import remove_dead_code
from npu_sim.model import Model
from npu_sim.quantizer.calibration import calibrate
from npu_sim.quantizer.chains import Chain, Step, find_steps
from npu_sim.quantizer.emitter import Emitter, to_codes
from npu_sim.quantizer.planning import Plan
from npu_sim.quantizer.preparation import prepare, widened
from npu_sim.quantizer.recipes import multiply, recipe_for
from npu_sim.quantizer.tables import lower_chain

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
    _require_recipes(steps, model.name)
    findings = calibrate(graph, as_dataset(graph, samples), kept, progress)
    return Model(_integer_graph(graph, steps, Plan(graph, steps, findings, SCHEMES[scheme])))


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


def _is_real(node: Node) -> bool:
    return any(tensor.dtype.is_float for tensor in (*node.inputs, *node.outputs))


def _require_recipes(steps: Sequence[Step], name: str) -> None:
    refused = [step for step in steps if isinstance(step, Node) and _is_real(step) and not recipe_for(step)]
    if refused:
        reasons = dict.fromkeys(map(_refusal, refused))
        raise UnsupportedError("\n  ".join([f"{name} cannot be quantised:", *reasons]))


def _refusal(node: Node) -> str:
    why = "needs a constant bias" if isinstance(node.operator, ops.Weighted) else "has no integer form here"
    return f"{node.layer}: {node.operator.name} {why}"


def _integer_graph(graph: Graph, steps: Sequence[Step], plan: Plan) -> Graph:
    """A tensor that holds one of the float graph has its name, and no other tensor has."""
    at = Emitter(GraphBuilder(graph.name), plan)
    for tensor in graph.tensors():
        at.builder.constant(0, DType.INT8, tensor.name)  # Reserves the name.
    for tensor in graph.inputs:
        _declare_input(at, tensor)
    for state in graph.states:
        codes = _interface_codes(at, state.tensor)
        initial = to_codes(state.initial, codes) if state.tensor.dtype.is_float else state.initial
        _hold(at, state.tensor, at.builder.state("state", initial, codes.dtype, codes.quantization))
    for step in steps:
        with at.builder.layer(step.layer.name, step.layer.kind, step.layer.index):
            for tensor, made in zip(step.outputs, _lower(at, step), strict=True):
                is_too_wide = (
                    tensor in graph.outputs and tensor.dtype.is_float and made.dtype is not plan.dtype
                )
                _hold(at, tensor, at.convert(made, _interface_codes(at, tensor)) if is_too_wide else made)
            _update_states(at, graph, step.outputs)
    _update_states(at, graph, set(graph.results).difference(*(step.outputs for step in steps)))
    for tensor in graph.outputs:
        if tensor.is_constant:
            _hold(at, tensor, at.read(tensor, plan.dtype))
    return remove_dead_code(at.builder.finish([at.held[tensor] for tensor in graph.outputs]))


def _interface_codes(at: Emitter, tensor: Tensor) -> Codes:
    if tensor.dtype.is_float:
        return at.plan.codes(tensor, at.plan.dtype)
    return Codes(tensor.dtype, tensor.quantization)


def _declare_input(at: Emitter, tensor: Tensor) -> None:
    """TOSA has no int64, so indices come in as int32."""
    codes = Codes(DType.INT32) if tensor.dtype is DType.INT64 else _interface_codes(at, tensor)
    _hold(at, tensor, at.builder.input("input", tensor.shape, codes.dtype, codes.quantization))
    if tensor.dtype is DType.INT64:
        at.held[tensor] = at.builder.add(ops.Cast(DType.INT64), at.held[tensor], name=f"{tensor.name}/int64")


def _lower(at: Emitter, step: Step) -> Sequence[Tensor]:
    if isinstance(step, Chain):
        is_exact = step.output in at.plan.exact
        return [multiply(at, ops.Mul(), step.nodes[0]) if is_exact else lower_chain(at, step)]
    if _is_real(step) and (recipe := recipe_for(step)):
        return [recipe(at, step.operator, step)]
    results = at.builder.add_node(step.operator, [at.read(tensor) for tensor in step.inputs])
    for result, tensor in zip(results, step.outputs, strict=True):
        result.quantization = tensor.quantization
    return results


def _hold(at: Emitter, tensor: Tensor, made: Tensor) -> None:
    at.held[tensor] = made
    made.name, made.origin = tensor.name, tensor.origin
    if tensor.origin and tensor.dtype.is_float:
        made.origin = dataclasses.replace(tensor.origin, dtype=made.dtype)


def _update_states(at: Emitter, graph: Graph, ready: Collection[Tensor]) -> None:
    """A state has the same codes in every run."""
    for state in graph.states:
        if state.update in ready:
            codes = _interface_codes(at, state.tensor)
            update = at.read_as(state.update, codes) if state.tensor.dtype.is_float else at.read(state.update)
            at.builder.update_state(at.held[state.tensor], update)
