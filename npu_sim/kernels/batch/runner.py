"""Runs a graph on many samples, with the bits and hazards of the plain operators."""

import itertools
import os
from collections.abc import MutableMapping, Sequence

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, Graph, Hazard, Node, Primitive, Tensor
from npu_sim.ir.ops import Weighted
from npu_sim.ir.ops.convolution import macs_of
from npu_sim.ir.ops.interpreter import require_runnable
from npu_sim.ir.sizes import ceil_div
from npu_sim.kernels.batch.batched import Samples, run_nodes, samples_of
from npu_sim.kernels.batch.plan import Partition, kernel_plan, plain_plan
from npu_sim.kernels.batch.states import with_states_as_ports
from npu_sim.kernels.batch.threads import map_in_threads
from npu_sim.kernels.policy import Policy, plain_seconds
from npu_sim.kernels.routine import Routine, ScratchMemory

# Samples are taken in chunks, so that no tensor that Python handles is much larger than this.
_CHUNK_ELEMENTS = 1 << 20
_PLAIN_CHUNK_ELEMENTS = 1 << 17

_Worker = list[Routine | None]
"""One thread's routine for each partition."""


class BatchRunner:
    """`instruction_set` names the kernels to use even for a small job; see `npu_sim.kernels.isa`."""

    def __init__(
        self,
        graph: Graph,
        datapath: Datapath | None = None,
        threads: int = 1,
        instruction_set: str | None = None,
    ) -> None:
        require_runnable(graph)
        self.graph, self.datapath = graph, datapath or Datapath()
        # A compiled segment has one set of memories; it and control flow hold the interpreter's lock anyway.
        shareable = all(isinstance(node.operator, Primitive) for node in graph.nodes)
        self._threads = min(threads, os.cpu_count() or threads) if shareable else 1
        self._policy = Policy(sum(map(_plain_seconds, graph.nodes)), instruction_set)
        self._stateless, self._carried = with_states_as_ports(graph)
        self._plain = _Plan(self._stateless, plain_plan(self._stateless))
        self._tuned: _Plan | None = None

    @property
    def partitions(self) -> list[Partition]:
        """How the graph is run at present."""
        return (self._tuned or self._plain).partitions

    def run(
        self,
        inputs: Sequence[np.ndarray],
        context: Context,
        state: MutableMapping[str, np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """Each input and output has one more leading axis. A graph without inputs gives one sample.

        A graph with states takes the samples in order. `state` is read and updated as by `run_graph`.
        """
        count = len(inputs[0]) if inputs else 1
        outputs = [np.empty((count, *tensor.shape), tensor.dtype.numpy) for tensor in self.graph.outputs]
        meters = type(context) is not Context  # A subclass meters every narrowing, which kernels would hide.
        plan = self._plain if meters else self._plan_for(count)
        if self.graph.states:
            self._run_in_order(plan, inputs, outputs, count, context, {} if state is None else state)
            return outputs
        if meters:
            for chunk in plan.chunks(count, 1):
                plan.run(inputs, outputs, chunk, context)
            return outputs

        def run_chunk(chunk: slice) -> list[Hazard]:
            own = Context(self.datapath)
            plan.run(inputs, outputs, chunk, own)
            return own.hazards

        for hazards in map_in_threads(run_chunk, plan.chunks(count, self._threads), self._threads):
            for hazard in hazards:
                context.layer = hazard.layer
                context.report(hazard.rule, hazard.count, unpredictable=hazard.unpredictable)
        return outputs

    def _run_in_order(
        self,
        plan: "_Plan",
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray],
        count: int,
        context: Context,
        state: MutableMapping[str, np.ndarray],
    ) -> None:
        """A chunk is one native call if one routine covers the graph, and otherwise goes step by step."""
        states = self.graph.states
        held = [
            np.array([state.get(each.tensor.name, each.initial)], each.tensor.dtype.numpy) for each in states
        ]
        for chunk in plan.chunks(count, 1):
            after, steps = [each.copy() for each in held], range(chunk.start, chunk.stop)
            given, made = ([*(each[chunk] for each in side), *after] for side in (inputs, outputs))
            if plan.run_at_once(given, made, len(steps), context):
                held = after
                continue
            for step in steps:
                given, made = ([each[step : step + 1] for each in side] for side in (inputs, outputs))
                plan.run([*given, *held], [*made, *after], slice(0, 1), context)
                held, after = after, held
        state.update({each.tensor.name: values[0, ...] for each, values in zip(states, held, strict=True)})

    def _plan_for(self, count: int) -> "_Plan":
        if not self._tuned and (isa := self._policy.kernels_for(count)):
            graph = self._stateless
            self._tuned = _Plan(graph, kernel_plan(graph, self.datapath, isa, self._carried))
        return self._tuned or self._plain


class _Plan:
    """Partitions, and the memory of each thread that has run them."""

    def __init__(self, graph: Graph, partitions: list[Partition]) -> None:
        self.graph, self.partitions = graph, partitions
        self._idle: list[_Worker] = []
        passed = [*graph.inputs, *(tensor for partition in partitions for tensor in partition.outputs)]
        plain = [
            tensor for partition in partitions if not partition.builder for tensor in _touched(partition)
        ]
        self._chunk = min(_fitting(passed, _CHUNK_ELEMENTS), _fitting(plain, _PLAIN_CHUNK_ELEMENTS))

    def chunks(self, count: int, threads: int) -> list[slice]:
        """Of equal size, and as many for each thread."""
        pieces = min(ceil_div(count, self._chunk * threads) * threads, count)
        edges = [count * piece // max(pieces, 1) for piece in range(pieces + 1)]
        return [slice(start, end) for start, end in itertools.pairwise(edges)]

    def run(
        self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], chunk: slice, context: Context
    ) -> None:
        count, worker = chunk.stop - chunk.start, self._worker()
        values = {tensor: samples[chunk] for tensor, samples in zip(self.graph.inputs, inputs, strict=True)}
        parts = [samples[chunk] for samples in outputs]
        places = dict(zip(self.graph.outputs, parts, strict=True))
        for partition, routine in zip(self.partitions, worker, strict=True):
            given = [values[each] for each in partition.inputs]
            into = [places.get(each) for each in partition.outputs]
            if routine and (made := routine.run(given, count, context, into)) is not None:
                values.update(zip(partition.outputs, made, strict=True))
            else:
                _run_plainly(partition, values, count, context)
            values = {tensor: samples for tensor, samples in values.items() if tensor in partition.keep}
        for tensor, part in zip(self.graph.outputs, parts, strict=True):
            if values.get(tensor) is not part:
                part[...] = samples_of(tensor, values, count)
        self._idle.append(worker)

    def run_at_once(
        self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], count: int, context: Context
    ) -> bool:
        """False unless one routine makes every output, and does not give up."""
        if len(self.partitions) != 1 or not self.partitions[0].builder:
            return False
        (partition,), worker = self.partitions, self._worker()
        arrays = dict(zip([*self.graph.inputs, *self.graph.outputs], [*inputs, *outputs], strict=True))
        given, into = ([arrays[each] for each in side] for side in (partition.inputs, partition.outputs))
        made = worker[0].run(given, count, context, into) if worker[0] else None
        self._idle.append(worker)
        return made is not None

    def _worker(self) -> _Worker:
        try:
            return self._idle.pop()
        except IndexError:
            arena = ScratchMemory()
            return [
                Routine(partition.builder, arena) if partition.builder else None
                for partition in self.partitions
            ]


def _plain_seconds(node: Node) -> float:
    return plain_seconds(1, sum(tensor.type.size for tensor in node.outputs), macs_of(node))


def _run_plainly(partition: Partition, values: Samples, count: int, context: Context) -> None:
    """The chunk of a routine that gave up was not sized for its inner tensors, so it may be split."""
    size = _fitting(_touched(partition), _PLAIN_CHUNK_ELEMENTS) if partition.builder else count
    if size >= count:
        run_nodes(partition.nodes, values, count, context, partition.keep)
        return
    parts = [
        {tensor: values[tensor][at : at + size] for tensor in partition.inputs}
        for at in range(0, count, size)
    ]
    for at, part in zip(range(0, count, size), parts, strict=True):
        run_nodes(partition.nodes, part, min(size, count - at), context, partition.keep)
    values.update({tensor: np.concatenate([part[tensor] for part in parts]) for tensor in partition.outputs})


def _touched(partition: Partition) -> list[Tensor]:
    """The tensors that a partition holds for each sample. A convolution's weights are shared."""
    return [
        tensor
        for node in partition.nodes
        for tensor in (*node.inputs, *node.outputs)
        if not (tensor.is_constant and isinstance(node.operator, Weighted))
    ]


def _fitting(tensors: Sequence[Tensor], elements: int) -> int:
    return max(elements // max([1, *(tensor.type.size for tensor in tensors)]), 1)
