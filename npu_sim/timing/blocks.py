"""Chooses the block in which an operation accumulates its output."""

import dataclasses
import functools
import itertools

from npu_sim.machine.work import Work
from npu_sim.target.schema import Npu, Target
from npu_sim.timing.costs import mac_cycles, rereads


def with_best_block(work: Work, target: Target) -> Work:
    return _best(work, target.npu)


@functools.lru_cache(1 << 16)
def _best(work: Work, npu: Npu) -> Work:
    room = npu.buffers.accumulator_bytes * 4 // work.accumulator_bits
    height, width, depth = (
        max(min(pair), 1) for pair in zip(work.output, npu.buffers.max_block, strict=True)
    )
    choices = []
    for deep, wide in itertools.product({min(depth, 32), depth}, {min(width, 8), width}):
        high = min(height, max(room // (deep * wide) // 2 * 2, 2))
        choices.append(dataclasses.replace(work, block=(high, wide, deep)))
    return min(choices, key=lambda each: (mac_cycles(each, npu), sum(rereads(each))))
