"""The least arena in which tflite-micro runs a file, with its reference kernels and 64-bit pointers.

The runtime's records and the variables grow down from the arena's end, and stay. Its start is used three
times over: for the tensors' descriptions while each kernel is prepared, for the planner's lists, and at last
for the planned tensors and scratch buffers. A small model needs most during one of the first two.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from npu_sim.formats.tflite.arena import Arena, size_of
from npu_sim.formats.tflite.container import FileOperator, FileTensor, ModelFile, Subgraph
from npu_sim.formats.tflite.micro_kernels import (
    ALIGNMENT,
    described_tensors,
    persistent_bytes,
    scratch_buffers,
)
from npu_sim.ir import Shape
from npu_sim.ir.memory_plan import ALLOCATOR_BYTES, NODE_BYTES, TENSOR_BYTES
from npu_sim.ir.sizes import round_up

_DESCRIPTION_BYTES = 64
_QUANTIZATION_BYTES = 24
_SUBGRAPH_BYTES = 24
_RESOURCE_BYTES = 48
_REQUEST_BYTES, _SPARE_REQUESTS, _HANDLE_BYTES = 16, 12, 8
_LIFETIME_BYTES, _PLANNER_BYTES = 32, 40
_CALLS = {
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "WHILE": ("condSubgraphIndex", "bodySubgraphIndex"),
    "CALL_ONCE": ("initSubgraphIndex",),
}


@dataclass
class _PlannedBuffer:
    size: int
    offset: int | None = None
    """Where an offline compiler put it."""
    first: int = -1
    last: int = -1
    """The first and the last step that use it."""


def least_arena_bytes(file: ModelFile, main: Subgraph, arena: Arena, shapes: Mapping[int, Shape]) -> int:
    """`shapes` are those of the main subgraph's tensors, by index, where they are not the file's."""
    return _MicroAllocator(file, main, arena, shapes).least_bytes()


class _MicroAllocator:
    def __init__(self, file: ModelFile, main: Subgraph, arena: Arena, shapes: Mapping[int, Shape]) -> None:
        self._file, self._main = file, main
        self._shapes = {tensor: shapes[tensor.index] for tensor in main.tensors if tensor.index in shapes}
        self._tensors = [tensor for subgraph in file.subgraphs for tensor in subgraph.tensors]
        self._operators = [operator for subgraph in file.subgraphs for operator in subgraph.operators]
        self._buffers = {
            tensor: _PlannedBuffer(self._size(tensor), arena.offsets.get(tensor))
            for tensor in self._tensors
            if tensor.content is None and (tensor in arena.offsets or not tensor.is_variable)
        }
        self._scratch = {
            operator: [_PlannedBuffer(size) for size in scratch_buffers(operator, self._size)]
            for operator in self._operators
        }
        self._step = 0
        self._mark_lifetimes(main, {main})

    def least_bytes(self) -> int:
        scratch = [buffer for buffers in self._scratch.values() for buffer in buffers]
        planned = [buffer for buffer in (*self._buffers.values(), *scratch) if buffer.size]
        requests = _REQUEST_BYTES * (len(scratch) + _SPARE_REQUESTS)
        kept = ALLOCATOR_BYTES + _SUBGRAPH_BYTES * (len(self._file.subgraphs) - 1) + self._resource_bytes()
        kept += TENSOR_BYTES * len(self._tensors) + NODE_BYTES * len(self._operators)
        preparing = 0
        for operator in self._operators:
            kept += persistent_bytes(operator, self._size)
            described = sum(map(_description_bytes, described_tensors(operator)))
            preparing = max(preparing, kept + requests + described)
        variables = (each for each in self._tensors if each.is_variable and each not in self._buffers)
        kept += _HANDLE_BYTES * len(scratch) + sum(round_up(self._size(t), ALIGNMENT) for t in variables)
        lists = _LIFETIME_BYTES * (len(self._tensors) + len(scratch)) + _PLANNER_BYTES * len(planned)
        interface = sum(8 + _description_bytes(each) for each in (*self._main.inputs, *self._main.outputs))
        most = max(preparing, kept + requests + lists, kept + interface + _planned_bytes(planned))
        # Aligning the records wastes a few bytes between them.
        return round_up(most + ALIGNMENT + 4 * len(self._operators), ALIGNMENT)

    def _size(self, tensor: FileTensor) -> int:
        if size_of(tensor) and tensor in self._shapes:
            return tensor.dtype.packed_size(math.prod(self._shapes[tensor]))
        return size_of(tensor)

    def _resource_bytes(self) -> int:
        """Each resource variable has a record, and a buffer of the size of what is assigned to it."""
        names = {
            handle: operator.options.get("sharedName")
            for operator in self._operators
            if operator.kind == "VAR_HANDLE"
            for handle in operator.outputs
        }
        sizes = dict.fromkeys(names.values(), 0)
        for operator in self._operators:
            match operator.kind, operator.inputs:
                case "ASSIGN_VARIABLE", (FileTensor() as handle, FileTensor() as value) if handle in names:
                    sizes[names[handle]] = self._size(value)
        return sum(_RESOURCE_BYTES + round_up(size, ALIGNMENT) for size in sizes.values())

    def _mark_lifetimes(self, subgraph: Subgraph, callers: set[Subgraph]) -> None:
        """Each operator is a step. One that calls subgraphs lasts for all of their steps."""
        self._use(*map(self._buffers.get, subgraph.inputs))
        for operator in subgraph.operators:
            self._step += 1
            made = (*map(self._buffers.get, operator.outputs), *self._scratch[operator])
            self._use(*made)
            for callee in self._callees(operator):
                if callee not in callers:
                    self._step += 1
                    self._mark_lifetimes(callee, callers | {callee})
            self._use(*made)
            for tensor in filter(None, operator.inputs):
                if buffer := self._buffers.get(tensor):
                    buffer.last = self._step
        self._use(*map(self._buffers.get, subgraph.outputs))

    def _use(self, *buffers: _PlannedBuffer | None) -> None:
        for buffer in filter(None, buffers):
            buffer.first, buffer.last = self._step if buffer.first < 0 else buffer.first, self._step

    def _callees(self, operator: FileOperator) -> list[Subgraph]:
        indices = (operator.options.get(name, 0) for name in _CALLS.get(operator.kind, ()))
        return [self._file.subgraphs[index] for index in indices if 0 <= index < len(self._file.subgraphs)]


def _description_bytes(tensor: FileTensor) -> int:
    """A full description, which has a copy of each zero point."""
    zero_points = round_up(4 + 4 * len(tensor.scales), 8)
    return _DESCRIPTION_BYTES + (_QUANTIZATION_BYTES + zero_points if tensor.scales else 0)


def _planned_bytes(buffers: list[_PlannedBuffer]) -> int:
    """The largest buffer goes first, and of equal ones the latest, each into the lowest gap that is free."""
    floating = sorted(
        (buffer for buffer in reversed(buffers) if buffer.offset is None),
        key=lambda buffer: -round_up(buffer.size, ALIGNMENT),
    )
    ordered = [*(buffer for buffer in buffers if buffer.offset is not None), *floating]
    firsts, lasts = (np.array([getattr(each, end) for each in ordered]) for end in ("first", "last"))
    spans: list[tuple[int, int]] = []
    for count, buffer in enumerate(ordered):
        size, start = round_up(buffer.size, ALIGNMENT), buffer.offset or 0
        if buffer.offset is None:
            alive = np.flatnonzero((firsts[:count] <= buffer.last) & (buffer.first <= lasts[:count]))
            for begin, end in sorted(spans[index] for index in alive):
                if start + size <= begin:
                    break
                start = max(start, end)
        spans.append((start, start + size))
    return max((end for _, end in spans), default=0)
