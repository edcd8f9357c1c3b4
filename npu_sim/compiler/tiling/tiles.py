"""One tile of a task, and the operation that computes it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npu_sim.compiler.buffers import Box, extents
from npu_sim.compiler.geometry import describe
from npu_sim.compiler.tasks import OUTPUT, NpuTask
from npu_sim.compiler.tiling import splitting
from npu_sim.compiler.weights import Chunk
from npu_sim.ir import Primitive
from npu_sim.machine.memory import Region, View
from npu_sim.machine.program import Compute, Operand, Step, TileOf
from npu_sim.machine.timing.blocks import with_best_block
from npu_sim.target.schema import Target

# Tiles of one task do not read each other's results, so they may overlap as far as an NPU allows.
_FULL_OVERLAP = 3


@dataclass(frozen=True, eq=False)
class Tile:
    task: NpuTask
    box: Box
    part: range | None = None
    """The terms of each sum that this tile adds, if not all."""

    @cached_property
    def sources(self) -> list[Box]:
        """The box of each of the operator's inputs, halo included."""
        boxes = [[link.span(self.box) for link in links] for links in self.task.links]
        if self.part is not None:
            for position, axis in self.task.summed_axes.items():
                boxes[position][axis] = self.part
        return [tuple(box) for box in boxes]

    @property
    def keeps(self) -> bool:
        return self.part is not None and self.part.stop < self.task.sum_length

    @property
    def chunk(self) -> Chunk | None:
        return self.task.weights.chunk(self.box[-1], self.part) if self.task.weights else None

    def compute(
        self,
        target: Target,
        views: Mapping[int, View],
        weights_in: Region | None,
        follows_own_task: bool = False,
    ) -> Compute:
        """`views` has one for each of the task's streams; `weights_in` is where the chunk is read."""
        task, chunk, output = self.task, self.chunk, views[OUTPUT]
        operands = []
        for position, each in enumerate(task.inputs):
            source = each.source if isinstance(each.source, np.ndarray) else views[position]
            operands.append(Operand(source, each.steps))
        weights, records = chunk.read_from(weights_in or chunk.region) if chunk else (None, None)
        shapes = [extents(box) for box in self.sources]
        work = describe(task, shapes, output.shape, _FULL_OVERLAP if follows_own_task else 0)
        start = tuple(span.start for span in self.box)
        return Compute(
            task.layer,
            splitting.narrowed(task.operator, self.box, self.sources[0], task.links[0]),
            tuple(operands),
            task.dtype,
            tuple(map(self._for_channels, task.steps)),
            output,
            with_best_block(work, target),
            weights,
            records,
            resumes=self.part is not None and self.part.start > 0,
            keeps=self.keeps,
            tile_of=TileOf(task.output.buffer.name, task.output.shape, start),
        )

    def _for_channels(self, step: Step) -> Step:
        if not isinstance(step.action, Primitive):
            return step
        action = splitting.for_channels(step.action, self.box)
        return step if action is step.action else dataclasses.replace(step, action=action)
