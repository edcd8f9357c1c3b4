"""A routine is a list of kernel calls with their memory. It runs without returning to Python."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim.ir import Context
from npu_sim.ir.sizes import round_up
from npu_sim.kernels import library
from npu_sim.kernels.builder import ALIGNMENT, RoutineBuilder, ScratchBuffer, Slot, aligned_bytes
from npu_sim.kernels.calls import kernel_name
from npu_sim.kernels.chain_fusion import flatten, fuse_chains


class ScratchMemory:
    """Scratch memory, which the routines of one thread take turns to use."""

    def __init__(self) -> None:
        self._memory = aligned_bytes(0)

    def at_least(self, size: int) -> np.ndarray:
        """Earlier routines keep the smaller blocks that they were given. Doubling bounds their total."""
        if size > len(self._memory):
            self._memory = aligned_bytes(max(size, 2 * len(self._memory)))
        return self._memory


class Routine:
    """For one thread at a time. Routines made from one builder share its packed weights."""

    def __init__(self, builder: RoutineBuilder, arena: ScratchMemory | None = None) -> None:
        self._builder = builder
        kernels = library.load(builder.isa)
        self._sequence = kernels.sequence
        calls = fuse_chains(builder.calls)
        fields = [list(flatten(call)) for call in calls]
        self._offsets = _place_buffers(fields)
        size = max(offset + buffer.size for buffer, offset in self._offsets.items())
        self._memory = (arena or ScratchMemory()).at_least(size)
        self._slots = np.zeros(builder.new_slot().number, np.int64)
        self._arguments = np.array([self._resolve(item) for call in fields for item in call], np.int64)
        table, address = [], self._arguments.ctypes.data
        for call, items in zip(calls, fields, strict=True):
            table += [kernels.addresses[kernel_name(type(call))], address]
            address += 8 * len(items)
        self._table = np.array([*table, 0], np.int64)
        self._table_address = self._table.ctypes.data

    def run(
        self,
        inputs: Sequence[np.ndarray],
        samples: int,
        context: Context,
        into: Sequence[np.ndarray | None] = (),
    ) -> list[np.ndarray] | None:
        """The outputs, each with a leading axis of samples. `into` may give a dense array for each.

        A carried input or output is one value, and `into` must give the output's array for many samples.
        None means that the data may break a rule. Nothing was reported, and the plain operators must run.
        """
        builder = self._builder
        arrays = [
            np.ascontiguousarray(values, type_.dtype.numpy).reshape(
                1 if slot in builder.carried else samples, type_.size
            )
            for values, (slot, type_) in zip(inputs, builder.inputs, strict=True)
        ]
        outputs = [
            np.empty((samples, *type_.shape), type_.dtype.numpy) if given is None else given
            for (_, type_), given in itertools.zip_longest(builder.outputs, into)
        ]
        self._slots[:] = 0
        for (slot, _), array in zip(builder.inputs + builder.outputs, arrays + outputs, strict=True):
            self._slots[slot.number] = array.ctypes.data
        if self._sequence(self._table_address, builder.group, samples):
            return None
        for slot, layer, rule in builder.counters:
            context.layer = layer
            context.report(rule, self._slots[slot.number])
        return outputs

    def _resolve(self, item: Any) -> int:
        if isinstance(item, ScratchBuffer):
            return self._memory.ctypes.data + self._offsets[item]
        if isinstance(item, Slot):
            return self._slots.ctypes.data + 8 * item.number
        if isinstance(item, np.ndarray):
            assert item.flags.c_contiguous
            return item.ctypes.data
        return int(item)


def _place_buffers(calls: Sequence[Sequence[Any]]) -> dict[ScratchBuffer, int]:
    """First-fit allocation over each buffer's live range, from its first call to its last."""
    mentions = [[item for item in call if isinstance(item, ScratchBuffer)] for call in calls]
    last_use = {buffer: index for index, buffers in enumerate(mentions) for buffer in buffers}
    offsets: dict[ScratchBuffer, int] = {}
    live: list[ScratchBuffer] = []
    for index, buffers in enumerate(mentions):
        live = [buffer for buffer in live if last_use[buffer] >= index]
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = _lowest_gap(buffer.size, sorted((offsets[b], b.size) for b in live))
                live.append(buffer)
    return offsets


def _lowest_gap(size: int, taken: Sequence[tuple[int, int]]) -> int:
    start = 0
    for offset, length in taken:
        if start + size <= offset:
            break
        start = offset + round_up(length, ALIGNMENT)
    return start
