"""Runs a compiled graph, and keeps every block of values that the NPU reads or makes."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from npu_sim.ethosu.segment import EthosUSegment
from npu_sim.ir import Context, Graph, Node, Operator, Tensor
from npu_sim.ir.ops.interpreter import require_runnable, run_node
from npu_sim.machine.executor import Executed, Machine
from npu_sim.machine.memory import View
from npu_sim.machine.program import CommandStep, Compute


@dataclass(frozen=True, eq=False)
class TracedTile:
    """Values [height, width, depth] that may be part of a tensor of the source model."""

    values: np.ndarray
    command: Compute
    time: int
    """The command's position among the trace's `operators`."""
    stage: int
    """0 for what the operation writes, and higher for what comes before that."""
    view: View
    is_result: bool
    """Whether the operation made them; otherwise it read them."""
    series: Hashable
    """Equal for the stripes and depth slices of one layer."""


@dataclass
class Trace:
    """The tiles, operators and tensors of one run of a compiled graph."""

    tiles: list[TracedTile] = field(default_factory=list)
    operators: dict[Compute, list[Operator]] = field(default_factory=dict)
    """Each stage of each operation, with the scales and tables that were in memory when it ran."""
    tensors: dict[Tensor, np.ndarray] = field(default_factory=dict)
    """The graph's own tensors: the results of segments and of CPU operators."""
    outputs: list[np.ndarray] = field(default_factory=list)


class Tracer:
    """State lasts from one run to the next. Values of more than 16 bits are kept only with `keeps_wide`."""

    def __init__(self, graph: Graph, keeps_wide: bool) -> None:
        require_runnable(graph)
        self._graph, self._keeps_wide = graph, keeps_wide
        self._machines = {
            node: Machine(node.operator.program)
            for node in graph.nodes
            if isinstance(node.operator, EthosUSegment)
        }
        self.reset()

    def reset(self) -> None:
        self._state = {state.tensor: state.initial for state in self._graph.states}

    def run(self, inputs: Sequence[np.ndarray]) -> Trace:
        graph, trace = self._graph, Trace()
        values = dict(zip(graph.inputs, inputs, strict=True)) | self._state
        for node in graph.nodes:
            results = self._run_node(node, [value_of(tensor, values) for tensor in node.inputs], trace)
            trace.tensors.update(zip(node.outputs, results, strict=True))
            values.update(zip(node.outputs, results, strict=True))
        self._state = {state.tensor: value_of(state.update, values) for state in graph.states}
        trace.outputs = [value_of(tensor, values) for tensor in graph.outputs]
        return trace

    def _run_node(self, node: Node, inputs: list[np.ndarray], trace: Trace) -> Sequence[np.ndarray]:
        if node in self._machines:
            return self._machines[node].run(inputs, _Unchecked(), partial(self._record, trace))
        return run_node(node, inputs, Context())

    def _record(self, trace: Trace, executed: Executed) -> None:
        command = executed.command
        trace.operators[command] = [result.step.operator for result in executed.results]
        series, time = _series(command), len(trace.operators) - 1
        for stage, (values, view, is_result) in enumerate(_blocks(executed)):
            if values.ndim == 4 and len(values) == 1 and (self._keeps_wide or values.dtype.itemsize <= 2):
                role = stage if is_result else (stage, values.shape[2:])
                tile = TracedTile(as_signed(values[0]), command, time, stage, view, is_result, (series, role))
                trace.tiles.append(tile)


class _Unchecked(Context):
    """A miscompiled layer may divide by zero. The run must go on, so that the layer can be named."""

    def require(self, holds: np.ndarray, values: np.ndarray, rule: str) -> None:
        pass


def value_of(tensor: Tensor, values: Mapping[Tensor, np.ndarray]) -> np.ndarray:
    return values[tensor] if tensor.data is None else tensor.data


def as_signed(values: np.ndarray) -> np.ndarray:
    """A copy in the form in which both sides are compared. Graphs hold uint8 as int8, and true is -1."""
    if values.dtype == np.uint8:
        return (values ^ 0x80).view(np.int8)
    return -values.astype(np.int8) if values.dtype == np.bool_ else values.copy()


def _blocks(executed: Executed) -> Iterator[tuple[np.ndarray, View, bool]]:
    """The result of each stage, from the last back, then each operand as it is stored and as it is used."""
    command = executed.command
    if not command.keeps:
        yield from ((values, command.output, True) for _, values in reversed(executed.stages))
    for operand, used in zip(command.operands, executed.inputs, strict=False):
        if isinstance(operand.source, View):
            yield executed.storage.read(operand.source), operand.source, False
            if operand.steps:
                yield used, operand.source, True


def _series(command: Compute) -> Hashable:
    """A key that is equal for all tiles of a layer, so without padding, addresses or channel constants."""
    work = command.work
    zero_points = getattr(command.operator, "input_zp", None), *map(_output_zero_point, command.steps)
    mode = getattr(command.operator, "mode", None)
    return work.kind, mode, work.kernel, work.stride, work.dilation, zero_points


def _output_zero_point(step: CommandStep) -> int | None:
    return getattr(getattr(step.operator, "template", step.operator), "output_zp", None)
