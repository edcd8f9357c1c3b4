"""Cascades (depth-first scheduling): a chain of tasks that is computed one stripe of rows at a time.

The tensors between the tasks never exist whole. Each is a rolling buffer of as many rows as its consumer
needs at once, which is what lets a network's wide first layers fit a small SRAM.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from npu_sim.compiler.buffers import TensorAccess, aligned, whole
from npu_sim.compiler.hierarchy import Routing
from npu_sim.compiler.tasks import OUTPUT, WEIGHTS, NpuTask, Workload
from npu_sim.compiler.tiling.tiles import TaskTile
from npu_sim.ir.access import AxisDependence, Box
from npu_sim.machine.caching import cached_property
from npu_sim.machine.memory import Memory, Region, View, Wrap

STRIPE_ROWS = (1, 2, 4, 8, 16)
ROW_AXIS = 1
"""The axis along which a cascade moves."""
Stripes = tuple[range, ...]


def chained_inputs(workload: Workload) -> dict[int, int]:
    """Maps the position of each task that can cascade with its predecessor to the input that joins them."""
    readers = Counter(access.buffer for task in workload.tasks for access in task.reads)
    readers.update(access.buffer for access in workload.outputs)
    chained = {}
    for position, (producer, task) in enumerate(itertools.pairwise(workload.tasks), start=1):
        if not (isinstance(producer, NpuTask) and isinstance(task, NpuTask)):
            continue
        if _works_in_rows(producer) and _works_in_rows(task) and readers[producer.output.buffer] == 1:
            for stream, access in task.maps.items():
                if access == producer.output and _reads_downwards(task.access_pattern[stream][ROW_AXIS]):
                    chained[position] = stream
    return chained


def _works_in_rows(task: NpuTask) -> bool:
    shape = task.output.shape
    return len(shape) == 4 and shape[0] == 1 and shape[ROW_AXIS] > task.granules[ROW_AXIS] == 1


def _reads_downwards(dep: AxisDependence) -> bool:
    return dep.axis == ROW_AXIS and dep.step > 0


def stripe(task: NpuTask, rows: range) -> TaskTile:
    box = whole(task.output.shape)
    return TaskTile.of(task, (box[0], rows, *box[2:]))


def split_rows(wanted: Iterable[range], rows: int, made: int = 0) -> list[range]:
    """The stripes of at most `rows` rows that meet these requests in turn, if `made` rows exist already."""
    stripes = []
    for span in wanted:
        for top in range(max(span.start, made), span.stop, rows):
            made = min(top + rows, span.stop)
            stripes.append(range(top, made))
    return stripes


@lru_cache(1 << 12)
def _stripes_feeding(consumer: AxisDependence, stripes: Stripes, rows: int) -> Stripes:
    return tuple(split_rows(map(consumer.under, stripes), rows))


@dataclass(frozen=True)
class RollingBuffer:
    """Row y of the tensor is stored at row y modulo `rows`."""

    tensor: TensorAccess
    rows: int
    memory: Memory

    @cached_property
    def region(self) -> Region:
        size = aligned(self.rows * self.tensor.strides[ROW_AXIS])
        return Region(f"{self.tensor.buffer.name}: rolling rows", self.memory, size)

    def view(self, box: Box) -> View:
        first, count = box[ROW_AXIS].start % self.rows, len(box[ROW_AXIS])
        view = self.tensor.view_in(self.region, (box[0], range(first, first + count), *box[2:]))
        before_wrap = self.rows - first
        if count <= before_wrap:
            return view
        top, rest = view.base - first * view.strides[ROW_AXIS], view.shape[2:]
        wraps = (
            Wrap((0, 0, 0, 0), (1, before_wrap, *rest), view.base),
            Wrap((0, before_wrap, 0, 0), (1, count - before_wrap, *rest), top),
        )
        return dataclasses.replace(view, wraps=wraps)


@dataclass(frozen=True, eq=False)
class CascadeMember:
    """One task's part in a cascade that moves `rows` rows at a time."""

    task: NpuTask
    rows: int
    chained: int | None
    """The input that comes from the member before."""
    routing: Routing
    """Buffered weights are fetched once, whole."""

    @cached_property
    def rolling(self) -> RollingBuffer | None:
        if self.chained is None:
            return None
        rows = max(self._widest(self.chained)[ROW_AXIS], 1)
        return RollingBuffer(self.task.maps[self.chained], rows, self.routing.routes[self.chained][0])

    @cached_property
    def slot_sizes(self) -> dict[int, int]:
        task, sizes = self.task, {}
        for stream in self.routing.buffered:
            if task.weights and stream == WEIGHTS:
                sizes[stream] = task.weights.size(range(task.weights.channels))
            else:
                sizes[stream] = aligned(task.streams[stream].tile_bytes(self._widest(stream)))
        return sizes

    @cached_property
    def buffers(self) -> list[tuple[Memory, int]]:
        """The memory and size of each slot, and of the rolling buffer."""
        slots = [
            (memory, self.slot_sizes[stream]) for stream, route in self.routing.slots for memory in route
        ]
        return slots + ([(self.rolling.memory, self.rolling.region.size)] if self.rolling else [])

    def _widest(self, stream: int) -> tuple[int, ...]:
        batch, height, *rest = self.task.output.shape
        tile = (batch, min(self.rows, height), *rest)
        return (
            tile if stream == OUTPUT else tuple(dep.widest(tile) for dep in self.task.access_pattern[stream])
        )


def stripes_of(task: NpuTask, rows: int, consumer: AxisDependence | None, wanted: Stripes) -> Stripes:
    """The output rows of each of a member's stripes, if the next reads them so for its `wanted` stripes."""
    if consumer is None:
        return tuple(split_rows([range(task.output.shape[ROW_AXIS])], rows))
    return _stripes_feeding(consumer, wanted, rows)
