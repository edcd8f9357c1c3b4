"""Operators that reach beyond their own tensors: subgraphs, resource variables and Vela's segments."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from npu_sim import limits
from npu_sim.formats.tflite.arena import size_of
from npu_sim.formats.tflite.call import Call, Lowering
from npu_sim.formats.tflite.scope import held_type, reset_value
from npu_sim.ir import Context, DType, Graph, Tensor, ops, require
from npu_sim.ir.ops.interpreter import run_graph


def _operands(call: Call) -> list[Tensor]:
    return [call.scope.file_typed(call.source(position)) for position in range(len(call.operator.inputs))]


def _body(call: Call, option: str, operands: Sequence[Tensor]) -> Graph:
    return call.scope.inner(call.option(option)).lower([operand.shape for operand in operands])


def _if(call: Call) -> Sequence[Tensor]:
    operands = _operands(call)
    branches = (_body(call, f"{branch}SubgraphIndex", operands[1:]) for branch in ("then", "else"))
    return call.builder.add_node(ops.CondIf(*branches), operands)


def _while(call: Call) -> Sequence[Tensor]:
    operands = _operands(call)
    graphs = (_body(call, f"{part}SubgraphIndex", operands) for part in ("cond", "body"))
    return call.builder.add_node(ops.WhileLoop(*graphs), operands)


def _call_once(call: Call) -> Sequence[Tensor]:
    """The subgraph gives resource variables their first values, so it runs while the model is read."""
    setup = call.scope.inner(call.option("initSubgraphIndex"))
    graph, arena = setup.lower([]), call.scope.arena
    # A variable that Vela moved onto the NPU is an address in the arena, which this subgraph writes.
    written = [t for operator in setup.subgraph.operators for t in operator.outputs if t in arena.offsets]
    stored = {tensor: setup.file_typed(tensor) for tensor in written if size_of(tensor)}
    graph = dataclasses.replace(graph, outputs=[*setup.variables.values(), *stored.values()])
    values = dict(zip(graph.outputs, run_graph(graph, [], Context()), strict=True))
    for name, value in setup.variables.items():
        _declare(call, name, values[value], value.dtype)
    for tensor, value in stored.items():
        arena.initial_bytes[arena.offsets[tensor]] = value.dtype.pack(values[value])
    return []


def _var_handle(call: Call) -> Sequence[Tensor]:
    parts = (call.option(option, None) or b"" for option in ("container", "sharedName"))
    call.scope.handles[call.target] = b"/".join(filter(None, parts)).decode(errors="replace") or "variable"
    return []


def _variable(call: Call) -> str:
    require(call.source(0) in call.scope.handles, f"{call.source(0)} must come from a VAR_HANDLE")
    return call.scope.handles[call.source(0)]


def _declare(call: Call, name: str, initial: np.ndarray, dtype: DType) -> None:
    state = call.scope.new_state(name, initial, dtype, None)
    call.scope.variables[name] = call.scope.variable_states[name] = state


def _read_variable(call: Call) -> Tensor:
    name = _variable(call)
    if name not in call.scope.variables:
        limits.check_shape(name, call.target.shape)
        _declare(call, name, reset_value(call.target, call.target.shape), held_type(call.target))
    return call.scope.variables[name]


def _assign_variable(call: Call) -> Sequence[Tensor]:
    scope, name, value = call.scope, _variable(call), call.input(1)
    if scope.outer:
        require(not scope.subgraph.inputs, f"assigning variable '{name}' inside a subgraph is not supported")
        scope.variables[name] = value
        return []
    if name not in scope.variables:
        _declare(call, name, reset_value(call.source(1), value.shape), value.dtype)
    copy = call.builder.add(ops.Identity(), value, quantization=value.quantization)
    scope.variables[name] = scope.keep(scope.variable_states[name], copy)
    return []


def _ethos_u(call: Call) -> Sequence[Tensor]:
    from npu_sim.formats.tflite.compiled import lower_ethos_u

    return lower_ethos_u(call.scope, call.operator)


LOWERINGS: dict[str, Lowering] = {
    "IF": _if,
    "WHILE": _while,
    "CALL_ONCE": _call_once,
    "VAR_HANDLE": _var_handle,
    "READ_VARIABLE": _read_variable,
    "ASSIGN_VARIABLE": _assign_variable,
    "ethos-u": _ethos_u,
}
