"""Operators that reach beyond their own tensors: subgraphs, resource variables and Vela's segments."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from npu_sim import limits
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.tflite.arena import size_of
from npu_sim.formats.tflite.context import OperatorContext, lowers
from npu_sim.formats.tflite.scope import held_type, reset_value
from npu_sim.ir import Context, DType, Graph, Tensor, ops, require
from npu_sim.ir.ops.interpreter import run_graph


def _operands(context: OperatorContext) -> list[Tensor]:
    return [
        context.scope.file_typed(context.source(position)) for position in range(len(context.operator.inputs))
    ]


def _results(context: OperatorContext, tensors: Sequence[Tensor]) -> list[Expr]:
    return [Expr(context.builder, tensor) for tensor in tensors]


def _body(context: OperatorContext, option: str, operands: Sequence[Tensor]) -> Graph:
    return context.scope.inner(context.option(option)).lower([operand.shape for operand in operands])


@lowers("IF")
def _if(context: OperatorContext) -> Sequence[Expr]:
    operands = _operands(context)
    branches = (_body(context, f"{branch}SubgraphIndex", operands[1:]) for branch in ("then", "else"))
    return _results(context, context.builder.add_node(ops.CondIf(*branches), operands))


@lowers("WHILE")
def _while(context: OperatorContext) -> Sequence[Expr]:
    operands = _operands(context)
    graphs = (_body(context, f"{part}SubgraphIndex", operands) for part in ("cond", "body"))
    return _results(context, context.builder.add_node(ops.WhileLoop(*graphs), operands))


@lowers("CALL_ONCE")
def _call_once(context: OperatorContext) -> Sequence[Expr]:
    """The subgraph gives resource variables their first values, so it runs while the model is read."""
    setup = context.scope.inner(context.option("initSubgraphIndex"))
    graph, arena = setup.lower([]), context.scope.arena
    # A variable that Vela moved onto the NPU is an address in the arena, which this subgraph writes.
    written = [t for operator in setup.subgraph.operators for t in operator.outputs if t in arena.offsets]
    stored = {tensor: setup.file_typed(tensor) for tensor in written if size_of(tensor)}
    graph = dataclasses.replace(graph, outputs=[*setup.variables.values(), *stored.values()])
    values = dict(zip(graph.outputs, run_graph(graph, [], Context()), strict=True))
    for name, value in setup.variables.items():
        _declare(context, name, values[value], value.dtype)
    for tensor, value in stored.items():
        arena.initial_bytes[arena.offsets[tensor]] = value.dtype.pack(values[value])
    return []


@lowers("VAR_HANDLE")
def _var_handle(context: OperatorContext) -> Sequence[Expr]:
    parts = (context.option(option, None) or b"" for option in ("container", "sharedName"))
    context.scope.handles[context.target] = (
        b"/".join(filter(None, parts)).decode(errors="replace") or "variable"
    )
    return []


def _variable(context: OperatorContext) -> str:
    require(context.source(0) in context.scope.handles, f"{context.source(0)} must come from a VAR_HANDLE")
    return context.scope.handles[context.source(0)]


def _declare(context: OperatorContext, name: str, initial: np.ndarray, dtype: DType) -> None:
    state = context.scope.new_state(name, initial, dtype, None)
    context.scope.variables[name] = context.scope.variable_states[name] = state


@lowers("READ_VARIABLE")
def _read_variable(context: OperatorContext) -> Expr:
    name = _variable(context)
    if name not in context.scope.variables:
        limits.check_shape(name, context.target.shape)
        _declare(context, name, reset_value(context.target, context.target.shape), held_type(context.target))
    return Expr(context.builder, context.scope.variables[name])


@lowers("ASSIGN_VARIABLE")
def _assign_variable(context: OperatorContext) -> Sequence[Expr]:
    scope, name, value = context.scope, _variable(context), context.input(1)
    if scope.outer:
        require(not scope.subgraph.inputs, f"assigning variable '{name}' inside a subgraph is not supported")
        scope.variables[name] = value.tensor
        return []
    if name not in scope.variables:
        _declare(context, name, reset_value(context.source(1), value.shape), value.dtype)
    copy = value.emit(ops.Identity(), quantization=value.quantization)
    scope.variables[name] = scope.keep(scope.variable_states[name], copy.tensor)
    return []


@lowers("ethos-u")
def _ethos_u(context: OperatorContext) -> Sequence[Expr]:
    from npu_sim.formats.tflite.compiled import lower_ethos_u

    return _results(context, lower_ethos_u(context.scope, context.operator))
