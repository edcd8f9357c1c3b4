"""Assembles the integer graph from a plan, step by step."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from npu_sim.errors import UnsupportedError
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.ir import DType, Graph, GraphBuilder, Node, Tensor, ops
from npu_sim.ir.passes.dead_code import remove_dead_code
from npu_sim.quantizer.chains import Chain, Step
from npu_sim.quantizer.emitter import Emitter, quantize_values
from npu_sim.quantizer.lookup_tables import lower_chain
from npu_sim.quantizer.lowerings import lowering_for, multiply
from npu_sim.quantizer.planning import QuantizationPlan


class Assembly(NamedTuple):
    integers: Graph
    emitter: Emitter
    """It knows what became of each float tensor."""


def _has_floats(node: Node) -> bool:
    return any(tensor.dtype.is_float for tensor in (*node.inputs, *node.outputs))


def require_lowerings(steps: Sequence[Step], name: str) -> None:
    nodes = (step for step in steps if isinstance(step, Node) and _has_floats(step))
    if reasons := dict.fromkeys(_refusal(node) for node in nodes if not lowering_for(node)):
        raise UnsupportedError("\n  ".join([f"{name} cannot be quantised:", *reasons]))


def _refusal(node: Node) -> str:
    why = "needs a constant bias" if isinstance(node.operator, ops.Weighted) else "has no integer form here"
    return f"{node.layer}: {node.operator.name} {why}"


def assemble(graph: Graph, steps: Sequence[Step], plan: QuantizationPlan) -> Assembly:
    """Each quantised tensor takes the name of its float tensor, and no other tensor takes such a name."""
    emitter = Emitter(GraphBuilder(graph.name), plan)
    for tensor in graph.tensors():
        emitter.builder.constant(0, DType.INT8, tensor.name)  # Reserves the name.
    free_index = max((layer.index for layer in graph.layers), default=-1) + 1
    for index, tensor in enumerate(graph.inputs, free_index):
        _declare_input(emitter, tensor, index)
    for state in graph.states:
        params = plan.interface_params(state.tensor)
        initial = quantize_values(state.initial, params) if state.tensor.dtype.is_float else state.initial
        emitter.bind(state.tensor, emitter.builder.state("state", initial, params.dtype, params.quantization))
    for step in steps:
        with emitter.builder.layer(step.layer.name, step.layer.kind, step.layer.index):
            for tensor, made in zip(step.outputs, _lower(emitter, step), strict=True):
                if (
                    tensor in graph.outputs
                    and tensor.dtype.is_float
                    and made.dtype is not plan.result_type(tensor)
                ):
                    made = emitter.requantize(made, plan.interface_params(tensor))
                emitter.bind(tensor, made)
            _update_states(emitter, graph, step.outputs)
    _update_states(emitter, graph, set(graph.results).difference(*(step.outputs for step in steps)))
    for tensor in graph.outputs:
        if tensor.is_constant:
            emitter.bind(tensor, emitter.read(tensor, plan.precision.dtype))
    integers = emitter.builder.finish([emitter.lowered[tensor] for tensor in graph.outputs])
    return Assembly(remove_dead_code(integers), emitter)


def _declare_input(emitter: Emitter, tensor: Tensor, index: int) -> None:
    """TOSA has no int64, so indices come in as int32. `index` numbers the layer that widens them."""
    is_int64 = tensor.dtype is DType.INT64
    params = QuantizedType(DType.INT32) if is_int64 else emitter.plan.interface_params(tensor)
    declared = emitter.builder.input("input", tensor.shape, params.dtype, params.quantization)
    emitter.bind(tensor, declared)
    if is_int64:
        name = f"{tensor.name}/int64"
        with emitter.builder.layer(name, ops.Cast.name, index):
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
