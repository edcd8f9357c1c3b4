"""Cascades: a chain of tasks that take turns a few rows at a time.

The tensors between them never exist whole. Each is a rolling buffer of as many rows as its reader
needs at once, which is what lets a network's wide first layers fit a small SRAM.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from npu_sim.compiler.buffers import Access, Box, Resident, aligned, whole
from npu_sim.compiler.stages import with_waits
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, Job, NpuTask
from npu_sim.compiler.tiling.splitting import Link
from npu_sim.compiler.tiling.tiles import Tile
from npu_sim.compiler.tiling.transfers import Slots, homes_of, tile_commands
from npu_sim.machine.memory import Memory, Region, View, Wrap
from npu_sim.machine.program import Command, Compute, Dma
from npu_sim.target.schema import Target

STRIPE_ROWS = (1, 2, 4, 8, 16)
_ROWS = 1
"""The axis along which a cascade moves."""


def chained_inputs(job: Job) -> dict[int, int]:
    """For each task that can take rows from the task before it: its position, and which input that is."""
    readers = Counter(access.buffer for task in job.tasks for access in task.reads)
    readers.update(access.buffer for access in job.outputs)
    chained = {}
    for position, (maker, task) in enumerate(zip(job.tasks, job.tasks[1:], strict=False), start=1):
        if not (isinstance(maker, NpuTask) and isinstance(task, NpuTask)):
            continue
        if _works_in_rows(maker) and _works_in_rows(task) and readers[maker.output.buffer] == 1:
            for stream, access in task.maps.items():
                if access == maker.output and _reads_downwards(task.links[stream][_ROWS]):
                    chained[position] = stream
    return chained


def _works_in_rows(task: NpuTask) -> bool:
    shape = task.output.shape
    return len(shape) == 4 and shape[0] == 1 and shape[_ROWS] > task.granules[_ROWS] == 1


def _reads_downwards(link: Link) -> bool:
    return link.axis == _ROWS and link.step > 0


def stripe(task: NpuTask, rows: range) -> Tile:
    box = whole(task.output.shape)
    return Tile(task, (box[0], rows, *box[2:]))


def _stripes_for(wanted: Iterable[range], rows: int, made: int = 0) -> list[range]:
    """The stripes of at most `rows` rows that meet these requests in turn, if `made` rows exist already."""
    stripes = []
    for span in wanted:
        for top in range(max(span.start, made), span.stop, rows):
            made = min(top + rows, span.stop)
            stripes.append(range(top, made))
    return stripes


@dataclass(frozen=True)
class Ring:
    """A rolling buffer: row y of a tensor lies at row y modulo `rows`."""

    tensor: Access
    rows: int

    @property
    def size(self) -> int:
        return aligned(self.rows * self.tensor.strides[_ROWS])

    @cached_property
    def region(self) -> Region:
        return Region(f"{self.tensor.buffer.name}: rolling rows", Memory.SRAM, self.size)

    def view(self, box: Box) -> View:
        first, count = box[_ROWS].start % self.rows, len(box[_ROWS])
        view = self.tensor.view_in(self.region, (box[0], range(first, first + count), *box[2:]))
        before_wrap = self.rows - first
        if count <= before_wrap:
            return view
        top, rest = view.base - first * view.strides[_ROWS], view.shape[2:]
        wraps = (
            Wrap((0, 0, 0, 0), (1, before_wrap, *rest), view.base),
            Wrap((0, before_wrap, 0, 0), (1, count - before_wrap, *rest), top),
        )
        return dataclasses.replace(view, wraps=wraps)


@dataclass(frozen=True, eq=False)
class Member:
    """One task's part in a cascade that moves `rows` rows at a time."""

    task: NpuTask
    rows: int
    chained: int | None
    """The input that comes from the member before."""
    outside: frozenset[int]
    """The streams that lie in external memory."""
    staged: frozenset[int]
    """Those of them that pass through a slot in SRAM. Weights that do are fetched once, whole."""

    @cached_property
    def ring(self) -> Ring | None:
        if self.chained is None:
            return None
        return Ring(self.task.maps[self.chained], max(self._widest(self.chained)[_ROWS], 1))

    @cached_property
    def slot_sizes(self) -> dict[int, int]:
        task, sizes = self.task, {}
        for stream in self.staged:
            if task.weights and stream == WEIGHTS:
                sizes[stream] = task.weights.size(range(task.weights.channels))
            else:
                sizes[stream] = aligned(task.streams[stream].tile_bytes(self._widest(stream)))
        return sizes

    @cached_property
    def scratch_bytes(self) -> int:
        return sum(self.slot_sizes.values()) + (self.ring.size if self.ring else 0)

    def _widest(self, stream: int) -> tuple[int, ...]:
        batch, height, *rest = self.task.output.shape
        tile = (batch, min(self.rows, height), *rest)
        return tile if stream == OUTPUT else tuple(link.widest(tile) for link in self.task.links[stream])


class Cascade:
    """A member and those after it. Cascades that end alike share their tails, and what is known of them."""

    def __init__(self, member: Member, tail: "Cascade | None") -> None:
        self.member, self.tail = member, tail
        self.scratch_bytes: int = member.scratch_bytes + (tail.scratch_bytes if tail else 0)
        wanted = [range(member.task.output.shape[_ROWS])]
        if tail and tail.member.chained is not None:
            wanted = list(map(tail.member.task.links[tail.member.chained][_ROWS].under, tail.stripes))
        self.stripes: tuple[range, ...] = tuple(_stripes_for(wanted, member.rows))
        """The rows that the first member makes in each of its turns."""

    def __iter__(self) -> Iterator["Cascade"]:
        """This and each of its tails."""
        cascade: Cascade | None = self
        while cascade:
            yield cascade
            cascade = cascade.tail


def write_cascade(cascade: Cascade, resident: Resident, target: Target) -> list[Command]:
    members = [each.member for each in cascade]
    slots = [{s: Slots(member.task, s, size) for s, size in member.slot_sizes.items()} for member in members]
    made_rows = [0] * len(members)

    def make(level: int, wanted: range) -> Iterator[Dma | Compute]:
        """Compute the wanted rows that are still missing, asking the member before for what they need."""
        member = members[level]
        for rows in _stripes_for([wanted], member.rows, made_rows[level]):
            tile = stripe(member.task, rows)
            homes = homes_of(tile, resident)
            if member.chained is not None and member.ring:
                yield from make(level - 1, tile.sources[member.chained][_ROWS])
                homes[member.chained] = member.ring.view(tile.sources[member.chained])
            if level + 1 < len(members) and (ring := members[level + 1].ring):
                homes[OUTPUT] = ring.view(tile.box)
            commands = tile_commands(tile, target, homes, slots[level])
            yield from commands.loads
            yield commands.compute
            yield from commands.stores
            made_rows[level] = tile.box[_ROWS].stop

    tables = [load for member in members for load in member.task.table_loads]
    return with_waits([*tables, *make(len(members) - 1, range(members[-1].task.output.shape[_ROWS]))])
