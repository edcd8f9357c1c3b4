"""Runs a stateless graph on many samples, with the bits and hazards of the plain operators."""

import itertools
import os
from collections.abc import Sequence

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, Graph, Hazard, Node, Primitive, Tensor
from npu_sim.ir.ops import Weighted
from npu_sim.ir.ops.convolution import macs_of
from npu_sim.ir.ops.interpreter import require_runnable
from npu_sim.ir.sizes import ceil_div
from npu_sim.kernels.batch.batched import Samples, run_nodes, samples_of
from npu_sim.kernels.batch.plan import Partition, kernel_plan, plain_plan
from npu_sim.kernels.batch.threads import map_in_threads
from npu_sim.kernels.policy import Policy, plain_seconds
from npu_sim.kernels.routine import Routine, ScratchMemory

# Samples are taken in chunks, so that no tensor that Python handles is much larger than this.
_CHUNK_ELEMENTS = 1 << 20
_PLAIN_CHUNK_ELEMENTS = 1 << 17

_Worker = list[Routine | None]
"""One thread's routine for each partition."""


class BatchRunner:
    """`instruction_set` names the kernels to use even for a small job: "vnni", "avx2" or "portable"."""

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
        self._plain = _Plan(graph, plain_plan(graph))
        self._tuned: _Plan | None = None

    @property
    def partitions(self) -> list[Partition]:
        """How the graph is run at present."""
        return (self._tuned or self._plain).partitions

    def run(self, inputs: Sequence[np.ndarray], context: Context) -> list[np.ndarray]:
        """Each input and output has one more leading axis. A graph without inputs gives one sample."""
        count = len(inputs[0]) if inputs else 1
        outputs = [np.empty((count, *tensor.shape), tensor.dtype.numpy) for tensor in self.graph.outputs]
        if type(context) is not Context:  # A subclass meters every narrowing, which kernels would hide.
            for chunk in self._plain.chunks(count, 1):
                self._plain.run(inputs, outputs, chunk, context)
            return outputs
        plan = self._plan_for(count)

        def run_chunk(chunk: slice) -> list[Hazard]:
            own = Context(self.datapath)
            plan.run(inputs, outputs, chunk, own)
            return own.hazards

        for hazards in map_in_threads(run_chunk, plan.chunks(count, self._threads), self._threads):
            for hazard in hazards:
                context.layer = hazard.layer
                context.report(hazard.rule, hazard.count, unpredictable=hazard.unpredictable)
        return outputs

    def _plan_for(self, count: int) -> "_Plan":
        if not self._tuned and (isa := self._policy.kernels_for(count)):
            self._tuned = _Plan(self.graph, kernel_plan(self.graph, self.datapath, isa))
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
