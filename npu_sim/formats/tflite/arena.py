"""The addresses that an offline compiler planned for a file's tensors, and the memory that they add up to."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npu_sim.formats.tflite.container import ELEMENT_TYPES, FileOperator, FileTensor, ModelFile, Subgraph
from npu_sim.ir import MemoryPlan
from npu_sim.ir.sizes import round_up

NPU_KIND = "ethos-u"
METADATA = "OfflineMemoryAllocation"
FIXED_INPUTS = 4
"""An ethos-u operator first takes its command stream, constants, scratch and fast scratch."""
_HEADER_WORDS = 3
_ALIGNMENT = 16


class _ArenaBlock(NamedTuple):
    start: int
    stop: int
    lifetime: range


class Arena:
    """The one arena that all operators of all subgraphs share on a board."""

    def __init__(self, file: ModelFile, main: Subgraph) -> None:
        self._file, self._main = file, main
        content = file.metadata.get(METADATA, b"")
        offsets = np.frombuffer(content, "<i4", len(content) // 4)[_HEADER_WORDS:].tolist()
        tensors = (tensor for subgraph in file.subgraphs for tensor in subgraph.tensors)
        self.is_planned = METADATA in file.metadata
        self.offsets: dict[FileTensor, int] = {
            tensor: offset for tensor, offset in zip(tensors, offsets, strict=False) if offset >= 0
        }
        """Tensors that are missing here are constants, or are left to the runtime's planner."""
        self.npu_operators = [operator for operator in self._operators() if operator.kind == NPU_KIND]
        self.initial_bytes: dict[int, bytes] = {}
        """What the CALL_ONCE subgraph leaves at each offset."""

    def variables(self, subgraph: Subgraph) -> list[FileTensor]:
        """The tensors whose place in the arena is read before it is written, and so holds state.

        Where Vela moves a resource variable onto the NPU it gives the variable a fixed address. One
        tensor then stands for reading it and others, of the same name, for writing it.
        """
        if not self.npu_operators:
            return []
        twins = {(t.name, self.offsets.get(t)) for operator in self._operators() for t in operator.outputs}
        written, found = set(subgraph.inputs), []
        for operator in subgraph.operators:
            for tensor in operands(operator):
                if tensor in self.offsets and tensor not in written and tensor.content is None:
                    has_twin = bool(tensor.name) and (tensor.name, self.offsets[tensor]) in twins
                    if tensor.is_variable or operator.kind == NPU_KIND or has_twin:
                        found.append(tensor)
            written.update(operator.outputs)
        return list(dict.fromkeys(found))

    def is_twin(self, tensor: FileTensor, variable: FileTensor) -> bool:
        """Whether `tensor` aliases `variable` in the arena, so that writing one writes the other."""
        ours, theirs = ((t.name, self.offsets.get(t), t.type_name, size_of(t)) for t in (tensor, variable))
        return ours == theirs

    def initial_value(self, variable: FileTensor) -> np.ndarray | None:
        """What the CALL_ONCE subgraph has written to the variable, if anything."""
        content = self.initial_bytes.get(self.offsets.get(variable, -1), b"")
        if variable.is_variable or len(content) < max(size_of(variable), 1):
            return None
        return variable.dtype.unpack(content, math.prod(variable.shape)).reshape(variable.shape)

    @cached_property
    def plan(self) -> MemoryPlan:
        """Variables without an address are left out: the runtime keeps them beside the planned part."""
        lifetimes = self._lifetimes()
        complete = [op.inputs for op in self.npu_operators if len(op.inputs) >= FIXED_INPUTS]
        commands = {inputs[0] for inputs in complete}
        # The fast scratch is either another name for the scratch, or a cache outside the arena.
        caches = {inputs[3] for inputs in complete if inputs[3] is not inputs[2]}
        # Tensors that share a buffer of the file share one bytes object.
        constants = {id(t.content): len(t.content) for t in lifetimes if t.content and t not in commands}
        writable = [t for t in lifetimes if t.content is None and t not in caches]
        floating = [tensor for tensor in writable if tensor not in self.offsets and not tensor.is_variable]
        blocks = [
            _ArenaBlock(self.offsets[tensor], self.offsets[tensor] + _room(tensor), lifetimes[tensor])
            for tensor in writable
            if tensor in self.offsets
        ]
        # tflite-micro puts the others in the lowest gap that is free for long enough, largest first.
        for tensor in sorted(floating, key=_room, reverse=True):
            blocks.append(_lowest_gap(blocks, _room(tensor), lifetimes[tensor]))
        return MemoryPlan(max((block.stop for block in blocks), default=0), sum(constants.values()))

    def _lifetimes(self) -> dict[FileTensor, range]:
        """Live ranges, in operator indices of the main subgraph. Other subgraphs' tensors are always live."""
        main = self._main
        throughout = range(len(main.operators) + 1)
        lifetimes: dict[FileTensor, range] = {}
        for subgraph in self._file.subgraphs:
            uses = [(0, subgraph.inputs)]
            uses += [(op.index, (*filter(None, op.inputs), *op.outputs)) for op in subgraph.operators]
            for moment, tensors in [*uses, (len(subgraph.operators), subgraph.outputs)]:
                for tensor in tensors:
                    first = lifetimes[tensor].start if tensor in lifetimes else moment
                    is_brief = subgraph is main and not tensor.is_variable
                    lifetimes[tensor] = range(first, moment + 1) if is_brief else throughout
        return lifetimes | dict.fromkeys(self.variables(main), throughout)

    def _operators(self) -> Iterator[FileOperator]:
        return (operator for subgraph in self._file.subgraphs for operator in subgraph.operators)


def operands(operator: FileOperator) -> list[FileTensor]:
    """The inputs that hold the model's own values."""
    return [tensor for tensor in operator.inputs[FIXED_INPUTS * (operator.kind == NPU_KIND) :] if tensor]


def size_of(tensor: FileTensor) -> int:
    """In bytes. A resource handle takes none."""
    return tensor.dtype.packed_size(math.prod(tensor.shape)) if tensor.type_name in ELEMENT_TYPES else 0


def _room(tensor: FileTensor) -> int:
    return round_up(size_of(tensor), _ALIGNMENT)


def _lowest_gap(blocks: list[_ArenaBlock], size: int, lifetime: range) -> _ArenaBlock:
    start = 0
    for other in sorted(blocks, key=lambda block: block.start):
        if other.lifetime.start < lifetime.stop and lifetime.start < other.lifetime.stop:
            if start + size <= other.start:
                break
            start = max(start, other.stop)
    return _ArenaBlock(start, start + size, lifetime)
