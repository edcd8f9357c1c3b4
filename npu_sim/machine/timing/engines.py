"""The cycles of the engines beside the MAC array, and how several cores share an operation."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from npu_sim.ir import EngineKind
from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.timing.block_geometry import input_extent
from npu_sim.machine.timing.mac_array import array_time, output_cycles
from npu_sim.machine.work import Work, WorkKind
from npu_sim.target.engine import MAIN_ENGINE, Engine
from npu_sim.target.schema import Target


class Share(NamedTuple):
    """The largest part of an operation that one core takes, and how many cores have a part."""

    work: Work
    channel_cores: int = 1
    """Cores that share the output's channels each read a convolution's whole input."""
    pixel_cores: int = 1
    """Cores that share its pixels each read all the weights."""

    @property
    def cores(self) -> int:
        return self.channel_cores * self.pixel_cores


def shares(work: Work, cores: int) -> list[Share]:
    """The ways to run an operation: on one core, or on several along one axis of its output.

    Fewer cores read less, so each power of two of them is a choice too.
    """
    choices = [Share(work)]
    for most in sorted({cores, *(1 << power for power in range(cores.bit_length()))} - {1}):
        for axis, extent in enumerate(work.output):
            if extent > 1:
                size = ceil_div(extent, most)
                output, block, used = list(work.output), list(work.block), ceil_div(extent, size)
                output[axis], block[axis] = size, min(block[axis], size)
                part = dataclasses.replace(work, output=tuple(output), block=tuple(block))  # type: ignore[arg-type]
                choices.append(
                    Share(part, channel_cores=used) if axis == 2 else Share(part, pixel_cores=used)
                )
    return list(dict.fromkeys(choices))


class EngineTime(NamedTuple):
    cycles: float
    """The time for all of a job's elements to pass through the engine."""
    latency: float


def engine_times(works: Sequence[Work], target: Target) -> dict[str, EngineTime]:
    """The time of each declared engine that a job passes through, in the order of the stream.

    The operations of a job on one engine are one pass of its pipeline, at the pace of the slowest stage.
    """
    if not target.engine:
        return {}
    stages = {name for work in works for name in work.stages}
    times, passing = {}, works[0]
    for name in _path(works, target):
        engine = target.engine[name]
        own = [work for work in works if work.engine == name]
        slow = [stage for stage in engine.slow_stages if stage.name in stages]
        rates = list(filter(None, (engine.elements_per_cycle, *(stage.elements_per_cycle for stage in slow))))
        cycles = max(_cycles(work, works[0], engine, rates, target) for work in own or [_results_of(passing)])
        latency = engine.latency_cycles + sum(stage.latency_cycles for stage in slow)
        times[name] = EngineTime(cycles / engine.count, latency)
        passing = own[-1] if own else passing
    return times


def _path(works: Sequence[Work], target: Target) -> list[str]:
    """An array with no output stage of its own passes every result through the next engine."""
    path = [] if works[0].engine == MAIN_ENGINE else [works[0].engine]
    npu = target.npu
    if not path and npu.streams_into and not npu.output_cycles.other:
        path.append(npu.streams_into)
    for work in works:
        while work.engine not in (MAIN_ENGINE, *path):
            following = target.engine[path[-1]].streams_into if path else npu.streams_into
            path.append(following if following and following not in path else work.engine)
    return path


def _results_of(work: Work) -> Work:
    return Work(WorkKind.ELEMENTWISE, work.output, work.output[2], work.block, repeats=work.repeats)


def _cycles(work: Work, first: Work, engine: Engine, rates: list[float], target: Target) -> float:
    if engine.kind is EngineKind.MAC_ARRAY and work.macs:
        return sum(array_time(work, target.npu))
    if not rates:
        return output_cycles(work, target.npu)
    if work.macs or (work.kind is WorkKind.POOL and engine.kind is not EngineKind.POOLING):
        # Only a pooling engine has line buffers. Any other steps through every tap of every window.
        return (work.macs or work.repeats * math.prod(work.output) * math.prod(work.kernel)) / min(rates)
    return _elements(work, atom_channels(first, target)) / min(rates)


def atom_channels(work: Work, target: Target) -> int:
    """Engines work on whole atoms, so the channels of the job that `work` begins are padded to this many."""
    return max((target.npu.bus.atom_bytes or 0) * 8 // work.input_bits, 1)


def _elements(work: Work, channel_multiple: int) -> int:
    """The elements that an engine steps through. A pool takes each input once, whatever its window.

    After the last input row, it has yet to finish the output rows whose windows end in the padding.
    """
    height, width, depth = work.output
    pixels = height * width
    if work.kind is WorkKind.REDUCE:
        depth = work.input_depth
    elif work.kind is WorkKind.POOL:
        pixels = max(pixels, math.prod(work.input_size or _extents(work)))
    flushed = 0
    if work.kind is WorkKind.POOL and work.input_size:
        padding_below = ceil_div(max(_extents(work)[0] - work.input_size[0], 0), 2)
        flushed = padding_below // work.stride[0] * width * channel_multiple
    return work.repeats * (pixels * round_up(depth, channel_multiple) + flushed)


def _extents(work: Work) -> list[int]:
    return [input_extent(work, axis, work.output[axis], work.kernel[axis]) for axis in (0, 1)]
