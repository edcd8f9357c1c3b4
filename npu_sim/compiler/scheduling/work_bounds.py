"""Lower bounds on the steady state of an operation's work, whatever its block, weight order and memories."""

import math

from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.timing import block_geometry, stripes
from npu_sim.machine.timing.block_geometry import BYPASSES_ARRAY, SUMS_CHANNELS
from npu_sim.machine.timing.mac_array import micro_block_time, micro_blocks, output_cycles, weight_orders
from npu_sim.machine.work import Work
from npu_sim.target.array import Dataflow, Npu
from npu_sim.target.engine import MAIN_ENGINE


def least_cycles(work: Work, npu: Npu, finishes: bool = True) -> float:
    """For one operation. Unless it `finishes` its sums, it does not use the output stage."""
    if work.engine != MAIN_ENGINE:
        return 0
    active = 0.0
    if work.kind not in BYPASSES_ARRAY and npu.array.dataflow is Dataflow.STRIPES:
        active = stripes.array_cycles(work, npu.array)[0]
    elif work.kind not in BYPASSES_ARRAY and npu.array.dataflow is Dataflow.BLOCKS:
        active = work.repeats * min(
            micro_block_time(ordered, micro, npu)[0] * math.prod(map(ceil_div, work.output, micro))
            for ordered in weight_orders(work, npu.array)
            for micro in micro_blocks(work, npu.array)
        )
    return max(active, _at_peak(work, npu), output_cycles(work, npu) if finishes else 0) / npu.count


def least_cycles_in_tiles(work: Work, npu: Npu, splits_sums: bool, weight_density: float) -> float:
    """For all the tiles of any tiling together.

    `weight_density` is the fewest bytes that an output channel's weights take in any chunk, or 0 if unknown.
    """
    if work.engine != MAIN_ENGINE:
        return 0
    cycles = max(_at_peak(work, npu), output_cycles(work, npu))
    if work.kind not in BYPASSES_ARRAY and npu.array.dataflow is Dataflow.BLOCKS:
        computing = _in_micro_blocks(work, npu, splits_sums, weight_density)
        if not npu.waits_for_input:
            computing += _slices(work, npu) * npu.control.slice_cycles
            cycles = max(cycles, _loading(work, npu))
        cycles = max(cycles, computing)
    return cycles / npu.count


def _at_peak(work: Work, npu: Npu) -> float:
    return work.macs / (npu.macs_per_cycle * stripes.weights_per_multiplier(work, npu.array))


def _in_micro_blocks(work: Work, npu: Npu, splits_sums: bool, weight_density: float) -> float:
    """The array's cycles, with its waits for weights. Each tile may choose its own micro-block."""
    array, channels = npu.array, work.output[2]
    micros = {*micro_blocks(work, array), *micro_blocks(work.but(output=(1, 2, channels)), array)}
    padded = list(map(round_up, work.output, map(math.gcd, *micros)))
    active = feeding = math.inf
    for micro in micros:
        steps = math.prod([max(extent / edge, 1) for extent, edge in zip(padded, micro, strict=True)])
        one_step = work.but(output=micro)
        for ordered in weight_orders(one_step, array):
            cycles, feed = micro_block_time(ordered, micro, npu, int(weight_density * micro[2]) or 1)
            if splits_sums:
                # Each part of a sum may take its own order, so no padding of the whole sum is certain.
                cycles, feed = _at_peak(one_step, npu) / work.repeats, 0
            active, feeding = min(active, cycles * steps), min(feeding, feed * channels / micro[2])
    return work.repeats * max(active, feeding)


def _slices(work: Work, npu: Npu) -> float:
    """A block fills at most half of the accumulators, unless it is a lone micro-block."""
    sums = npu.buffers.accumulator_bytes * 8 // (2 * work.accumulator_bits)
    blocks = work.repeats * ceil_div(math.prod(work.output), max(sums, npu.macs_per_cycle))
    orders = weight_orders(work, npu.array)
    return blocks * min(block_geometry.slices_per_block(ordered, npu.buffers) for ordered in orders)


def _loading(work: Work, npu: Npu) -> float:
    """Each pixel that a window covers goes into the input buffer at least once."""
    pixels = work.repeats
    for outputs, taps, stride in zip(work.output, work.kernel, work.stride, strict=False):
        pixels *= outputs * min(taps, stride) // work.upscale
    depth = work.input_depth if work.kind in SUMS_CHANNELS else work.output[2]
    return pixels * block_geometry.brick_turns(depth, work) * npu.buffers.input_pixel_cycles
