"""One way to cut a task into tiles, and what it asks of each stream of data."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from npu_sim.compiler.buffers import Box, aligned
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask
from npu_sim.compiler.tiling.tiles import Tile
from npu_sim.ir import Shape
from npu_sim.ir.sizes import ceil_div

SUM_AXIS = -1


class Flow(NamedTuple):
    """What a tiling asks of one stream."""

    slot_bytes: int
    transfers: int
    total_bytes: float
    runs: float


@dataclass(frozen=True, eq=False)
class Tiling:
    task: NpuTask
    shape: Shape
    channels_first: bool = True
    """Finish each group of channels before the next, so that its weights are fetched once."""
    terms: int | None = None
    """How many terms of each sum a tile adds, if not all."""
    head: int = 0
    """The first tile has this many channels, whose weights are already in SRAM."""

    @cached_property
    def cuts(self) -> list[list[range]]:
        """The tiles' spans along each axis of the output."""
        heads = [0] * (len(self.shape) - 1) + [self.head]
        return list(map(cut_axis, self.task.output.shape, self.shape, heads))

    @cached_property
    def loops(self) -> dict[int, int]:
        """The number of turns of each loop, outermost first, by axis."""
        output = self.task.output.shape
        counts = list(map(ceil_div, output, self.shape))
        if self.head:
            counts[-1] = 1 + ceil_div(output[-1] - self.head, self.shape[-1])
        axes = list(range(len(counts)))
        loops = {axis: counts[axis] for axis in (axes[-1:] + axes[:-1] if self.channels_first else axes)}
        return loops | ({SUM_AXIS: ceil_div(self.task.sum_length, self.terms)} if self.terms else {})

    @cached_property
    def count(self) -> int:
        return math.prod(self.loops.values())

    @property
    def largest(self) -> Shape:
        return (*self.shape[:-1], max(self.shape[-1], self.head)) if self.head else self.shape

    def tiles(self) -> Iterator[Tile]:
        axes = [axis for axis in self.loops if axis != SUM_AXIS]
        parts = cut_axis(self.task.sum_length, self.terms) if self.terms else [None]
        for spans in itertools.product(*(self.cuts[axis] for axis in axes)):
            box: Box = (*spans[1:], *spans[:1]) if self.channels_first else spans
            for part in parts:
                yield Tile(self.task, box, part)

    def flow(self, stream: int) -> Flow:
        if stream not in self._flows:
            self._flows[stream] = self._weight_flow() if stream == WEIGHTS else self._map_flow(stream)
        return self._flows[stream]

    @cached_property
    def _flows(self) -> dict[int, Flow]:
        return {}

    def _map_flow(self, stream: int) -> Flow:
        task = self.task
        largest = self.largest
        if stream == OUTPUT:
            access, box, follows = task.output, list(largest), set(range(len(largest)))
        else:
            access, links = task.maps[stream], task.links[stream]
            box = [link.widest(largest) for link in links]
            follows = {link.axis for link in links if link.axis is not None}
            if self.terms and stream in task.summed_axes:
                box[task.summed_axes[stream]] = self.terms
                follows.add(SUM_AXIS)
        size, transfers = access.tile_bytes(box), self._transfers(follows)
        # Tiles at the far edges are smaller than the slot.
        filled = math.prod(task.output.shape[a] / (self.loops[a] * largest[a]) for a in follows - {SUM_AXIS})
        last_cut = max((axis for axis, n in enumerate(box) if n < access.shape[axis]), default=0)
        whole_slots = transfers * filled
        return Flow(
            aligned(size),
            transfers,
            math.prod(box) * access.dtype.itemsize * whole_slots,
            math.prod(box[:last_cut]) * whole_slots,
        )

    def _weight_flow(self) -> Flow:
        weights, depth = self.task.weights, self.shape[-1]
        assert weights is not None
        sizes = weights.chunk_sizes(self.head, depth, self.terms)
        follows = {len(self.shape) - 1, SUM_AXIS}
        chunks = math.prod(turns for axis, turns in self.loops.items() if axis in follows)
        rounds = self._transfers(follows) // chunks if len(sizes) > 1 or self.terms else 1
        transfers = rounds * len(sizes) * self.loops.get(SUM_AXIS, 1)
        total = rounds * sum(sizes) * (self.task.sum_length / self.terms if self.terms else 1)
        return Flow(max(sizes, default=0), transfers, total, transfers)

    def _transfers(self, follows: set[int]) -> int:
        """A stream moves whenever a loop that it follows turns, and so with every loop outside that one."""
        transfers = turns_so_far = 1
        for axis, turns in self.loops.items():
            turns_so_far *= turns
            if axis in follows and turns > 1:
                transfers = turns_so_far
        return transfers


def cut_axis(extent: int, step: int, head: int = 0) -> list[range]:
    """Spans of `step` positions, after a first span of `head` positions if that is not zero."""
    return [range(head)] * bool(head) + [
        range(at, min(at + step, extent)) for at in range(head, extent, step)
    ]
