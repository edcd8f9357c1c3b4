"""Predicts each stage's value for a test bench's transactions, and compares what the design then gives."""

import os
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.errors import InputError
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, Node, ops
from npu_sim.ir.ops.interpreter import all_values
from npu_sim.ir.passes.mapping.mapper import map_to_stages
from npu_sim.model import Model
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target
from npu_sim.vectors.live.transaction import Transaction

Stages = dict[str, Any]
"""Values by stage, in the order of the pipeline. The last is also there as "output"."""


class ScoreboardError(AssertionError):
    """The design disagrees with the model. It is an AssertionError so that the test fails."""


class Scoreboard:
    """Results are expected in the order of their transactions. It needs nothing of any simulator."""

    def __init__(self, target: Target | str | os.PathLike[str] = "reference") -> None:
        self.target = load_target(target)
        self.matched = 0
        """The transactions that the design has answered correctly."""
        self._pending: deque[tuple[int, object, Stages]] = deque()
        self._count = 0

    def predict(self, work: Transaction | Model, inputs: Mapping[str, ArrayLike] | None = None) -> Stages:
        """An integer for each stage of a transaction, or an array for each stage of a model on `inputs`.

        In a model of several layers, a stage's name follows its layer's and a slash.
        """
        if isinstance(work, Transaction):
            return {name: value.item() for name, value in self.predict(*work.as_layer(self.target)).items()}
        datapath = self.target.datapath
        graph = map_to_stages(work.graph, datapath).graph
        values = all_values(graph, bind_inputs(graph, inputs or {}), Context(datapath), {})
        nodes = [node for node in graph.nodes if not isinstance(node.operator, ops.Movement)]
        several, seen, stages = len({node.layer for node in nodes}) > 1, Counter[str](), {}
        for node in nodes:
            name = f"{node.layer.name}/{_stage_name(node)}" if several else _stage_name(node)
            seen[name] += 1
            stages[name if seen[name] == 1 else f"{name}_{seen[name]}"] = values[node.output]
        outputs = [values[tensor] if tensor.data is None else tensor.data for tensor in graph.outputs]
        return stages | ({"output": outputs[0]} if len(outputs) == 1 else work.named_outputs(outputs))

    def expect(self, work: Transaction | Model, inputs: Mapping[str, ArrayLike] | None = None) -> Stages:
        """As `predict`, and queue the values for `observe`."""
        stages = self.predict(work, inputs)
        self._pending.append((self._count, work if isinstance(work, Transaction) else work.name, stages))
        self._count += 1
        return stages

    def observe(self, found: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Compare the oldest transaction with the design's values for any of its stages.

        A value is an integer, an array, or a cocotb signal's value, which is read as signed.
        Raises ScoreboardError for the earliest stage that differs.
        """
        given = {**(found or {}), **named}
        if not self._pending:
            raise ScoreboardError("the design gave a result that no transaction asked for")
        number, work, stages = self._pending[0]
        if not given or not given.keys() <= stages.keys():
            raise InputError(f"transaction {number} has the stages {', '.join(stages)}, not {list(given)}")
        self._pending.popleft()
        for name in (name for name in stages if name in given):
            if difference := _difference(given[name], np.asarray(stages[name])):
                raise ScoreboardError(f"transaction {number}: '{name}' {difference}, in {work}")
        self.matched += 1

    def finish(self) -> None:
        """Call it when the test ends. A test that compared nothing fails too."""
        if self._pending:
            raise ScoreboardError(f"transaction {self._pending[0][0]} and all after it got no result")
        if not self._count:
            raise ScoreboardError("no transaction was compared")
        if self.matched < self._count:
            raise ScoreboardError(f"{self._count - self.matched} of {self._count} transactions were wrong")


def _stage_name(node: Node) -> str:
    operator = node.operator
    if isinstance(operator, ops.StageOperator):
        return operator.stage.name
    return "accumulator" if isinstance(operator, ops.Accumulating | ops.ArraySum) else operator.name.lower()


def _difference(given: Any, expected: np.ndarray) -> str | None:
    if hasattr(given, "to_signed"):
        if not given.is_resolvable:
            return f"is {given}, expected {expected}"
        given = given.to_signed()
    values = np.asarray(given)
    if values.size != expected.size:
        return f"has {values.size:,} values, expected {expected.size:,}"
    values = values.reshape(expected.shape)
    wrong = (values != expected) & ((values == values) | (expected == expected))
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist()) if wrong.ndim else ()
    where = f" at {list(at)}, the first of {np.count_nonzero(wrong):,}" if at else ""
    return f"is {values[at]}, expected {expected[at]}{where}"
