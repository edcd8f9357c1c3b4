"""Turns a graph into one that is legal TOSA 1.0 and gives the same bits, or says which layers cannot be.

- Unsigned tensors become signed ones with the same bits, and an int64 output that holds int32 values int32.
- A rescale with zero points or types that RESCALE forbids is done in int32, with separate zero points and
  clamp.
- A reshape of int48 is done after the next RESCALE, or left to the side file.
- Dequantising 8 or 16 bits to fp32 becomes CAST and MUL.
- Quantising to 8 or 16 bits divides. It becomes a MUL, corrected by a table of the least float that reaches
  each integer.
"""

import dataclasses

import numpy as np

from npu_sim.errors import UnsupportedError
from npu_sim.formats.tosa.rewrites import LegalEmitter, rewrite
from npu_sim.formats.tosa.side_file import STORED_AS
from npu_sim.ir import DType, Graph, GraphBuilder, Layer, Node, RuleError, Tensor, ops
from npu_sim.ir.ops.interpreter import require_runnable


def legalize(graph: Graph) -> tuple[Graph, dict[Tensor, Tensor]]:
    """The legal graph, and which of its tensors holds each of `graph`'s.

    That tensor has the type of `STORED_AS` and, if it is int48, perhaps another shape.
    """
    require_runnable(graph)
    problems: dict[Layer | str, str] = {}
    legalizer = _Legalizer(graph, problems)
    legal = legalizer.run(is_body=False)
    if problems:
        listed = "".join(f"\n  {place}: {problem}" for place, problem in problems.items())
        raise UnsupportedError(f"TOSA 1.0 cannot say this model exactly:{listed}")
    return legal, legalizer.values


class _Legalizer:
    def __init__(self, graph: Graph, problems: dict[Layer | str, str]) -> None:
        self._graph, self._problems = graph, problems
        self._builder = GraphBuilder(graph.name)
        self._emitter = LegalEmitter(self._builder)
        self.values: dict[Tensor, Tensor] = {}

    def run(self, is_body: bool) -> Graph:
        graph, builder = self._graph, self._builder
        for tensor in graph.inputs:
            if tensor.dtype is DType.INT64:
                self._problems[f"input '{tensor.name}'"] = "TOSA has no int64"
            self.values[tensor] = builder.input(tensor.name, tensor.shape, _stored(tensor))
        variables = [builder.state(s.tensor.name, s.initial, _stored(s.tensor)) for s in graph.states]
        for state, variable in zip(graph.states, variables, strict=True):
            if state.tensor.dtype is DType.INT64:
                self._problems[f"state '{variable.name}'"] = "TOSA has no int64"
            # Only IDENTITY may touch a variable.
            self.values[state.tensor] = self._copy(variable)
        for node in graph.nodes:
            self._add(node)
        for state, variable in zip(graph.states, variables, strict=True):
            builder.update_state(variable, self._result(state.update))
        if is_body:  # The reference model links a body's outputs only if operators write them.
            return builder.finish([self._copy(self._result(tensor)) for tensor in graph.outputs])
        outputs = [self._value(tensor) for tensor in graph.outputs]
        for position, (wanted, tensor) in enumerate(zip(graph.outputs, outputs, strict=True)):
            if tensor.shape != wanted.shape:  # An int48 keeps its old shape, and the side file the new one.
                outputs[position] = self.values[wanted] = self._copy(tensor)
        for wanted, tensor in zip(graph.outputs, outputs, strict=True):
            for variable in variables:
                if variable.name == wanted.name:  # An output keeps its name, so the variable is renamed.
                    builder.rename(variable, f"{wanted.name}/variable")
            builder.rename(tensor, wanted.name)
        return builder.finish(outputs)

    def _copy(self, tensor: Tensor) -> Tensor:
        return self._builder.add(ops.Identity(), tensor, name=f"{tensor.name}/copy")

    def _value(self, tensor: Tensor) -> Tensor:
        if tensor not in self.values:
            assert tensor.data is not None
            stored = self._builder.constant(tensor.data, _stored(tensor), tensor.name)
            if tensor.dtype is DType.INT64 and (tensor.data.astype(np.int32) != tensor.data).any():
                self._problems[f"constant '{tensor.name}'"] = "TOSA has no int64"
            self.values[tensor] = stored
        return self.values[tensor]

    def _result(self, tensor: Tensor) -> Tensor:
        value = self._value(tensor)
        if value.shape != tensor.shape:
            self._problems[f"output '{tensor.name}'"] = f"TOSA cannot reshape {tensor.dtype}"
            return Tensor(tensor.name, tensor.type)
        return value

    def _add(self, node: Node) -> None:
        inputs = [self._value(tensor) for tensor in node.inputs]
        bodies = {
            name: _Legalizer(body, self._problems).run(is_body=True)
            for name, body in vars(node.operator).items()
            if isinstance(body, Graph) and isinstance(node.operator, ops.CondIf | ops.WhileLoop)
        }
        if bodies:
            node = dataclasses.replace(node, operator=dataclasses.replace(node.operator, **bodies))
        self._emitter.prefix = node.outputs[0].name if node.outputs else node.layer.name
        try:
            results = rewrite(self._emitter, node, inputs)
        except RuleError as broken:
            self._problems.setdefault(node.layer, f"{node.operator.name}: {broken}")
            # Placeholder results let the following layers be checked too.
            results = [Tensor(t.name, dataclasses.replace(t.type, dtype=_stored(t))) for t in node.outputs]
        for tensor, result in zip(node.outputs, results, strict=True):
            if result not in inputs:
                self._builder.rename(result, tensor.name)
            self.values[tensor] = result


def _stored(tensor: Tensor) -> DType:
    return STORED_AS.get(tensor.dtype, tensor.dtype)
