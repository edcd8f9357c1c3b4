"""Operators that run graphs. A body sees only its own inputs and constants."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import numpy as np

from npu_sim import limits
from npu_sim.errors import LimitError
from npu_sim.ir import Context, DType, Graph, Layer, Operator, Tensor, TensorType, require
from npu_sim.ir.ops.interpreter import run_graph

Body = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

_iterations: ContextVar[Iterator[int]] = ContextVar("iterations")


@dataclass(frozen=True)
class CondIf(Operator):
    """The first input is the condition; the rest go to the graph that it picks."""

    name = "COND_IF"

    then_graph: Graph
    else_graph: Graph

    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        _require_condition(inputs[:1])
        results = tuple(tensor.type for tensor in self.then_graph.outputs)
        _require_types("the then graph's inputs", self.then_graph.inputs, inputs[1:])
        _require_types("the else graph's inputs", self.else_graph.inputs, inputs[1:])
        _require_types("the else graph's outputs", self.else_graph.outputs, results)
        return results

    def execute(
        self, context: Context, inputs: Sequence[np.ndarray], results: Sequence[TensorType]
    ) -> tuple[np.ndarray, ...]:
        return tuple(run_graph(self.then_graph if inputs[0].item() else self.else_graph, inputs[1:], context))


@dataclass(frozen=True)
class WhileLoop(Operator):
    name = "WHILE_LOOP"

    cond_graph: Graph
    body_graph: Graph

    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        _require_types("the condition graph's inputs", self.cond_graph.inputs, inputs)
        _require_condition([tensor.type for tensor in self.cond_graph.outputs])
        _require_types("the body graph's inputs", self.body_graph.inputs, inputs)
        _require_types("the body graph's outputs", self.body_graph.outputs, inputs)
        return tuple(inputs)

    def execute(
        self, context: Context, inputs: Sequence[np.ndarray], results: Sequence[TensorType]
    ) -> tuple[np.ndarray, ...]:
        condition, body = (
            partial(run_graph, each, context=context) for each in (self.cond_graph, self.body_graph)
        )
        return tuple(run_loop(context.layer, condition, body, inputs))


def run_loop(layer: Layer, condition: Body, body: Body, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Inner loops count towards the outermost one's limit, since their iterations multiply."""
    counter = _iterations.get(itertools.count(1))
    outer = _iterations.set(counter)
    try:
        while condition(values)[0].item():
            if next(counter) > limits.LOOP_ITERATIONS:
                raise LimitError(
                    f"{layer}: the loop did not end within {limits.LOOP_ITERATIONS:,} iterations"
                )
            values = body(values)
    finally:
        _iterations.reset(outer)
    return list(values)


def _require_condition(types: Sequence[TensorType]) -> None:
    is_one_bool = len(types) == 1 and types[0].dtype is DType.BOOL and types[0].size == 1
    require(is_one_bool, f"the condition must be a single bool, not ({_listed(types)})")


def _require_types(what: str, tensors: Sequence[Tensor], expected: Sequence[TensorType]) -> None:
    found = [tensor.type for tensor in tensors]
    require(found == list(expected), f"{what} must be ({_listed(expected)}), not ({_listed(found)})")


def _listed(types: Sequence[TensorType]) -> str:
    return ", ".join(map(str, types))
