"""Chooses the brick layout (NHCWB16) for intermediate feature maps, on NPUs that move 16 channels at once.

In a brick, those channels of neighbouring pixels lie end to end, so one bus request covers many pixels.
"""

import dataclasses

from npu_sim.compiler.buffers import TensorAccess, TensorBuffer, in_whole_bricks
from npu_sim.compiler.tasks import NpuTask, Task, Workload
from npu_sim.machine.memory import BRICK_CHANNELS

_MAX_PADDING = 1 / 3


def with_bricks(workload: Workload) -> Workload:
    """A tensor can change layout only if NPU operations alone read it, whole and in its own shape."""
    bricked = {
        task.output.buffer: task.output
        for task in workload.tasks
        if isinstance(task, NpuTask) and _gains(task.output)
    }
    for task in workload.tasks:
        for access in task.reads:
            if not isinstance(task, NpuTask) or access != bricked.get(access.buffer):
                bricked.pop(access.buffer, None)
    for access in workload.outputs:
        bricked.pop(access.buffer, None)
    replacements = {
        buffer: TensorAccess.bricked(buffer.name, access.type) for buffer, access in bricked.items()
    }
    return dataclasses.replace(workload, tasks=[_replaced(task, replacements) for task in workload.tasks])


def _gains(access: TensorAccess) -> bool:
    if len(access.shape) != 4 or access.shape[2] == 1:
        return False
    channels = access.shape[-1]
    return channels > BRICK_CHANNELS and in_whole_bricks(channels) <= channels * (1 + _MAX_PADDING)


def _replaced(task: Task, replacements: dict[TensorBuffer, TensorAccess]) -> Task:
    return task.reading(replacements) if isinstance(task, NpuTask) else task
