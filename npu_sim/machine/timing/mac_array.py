"""The cycles of the MAC array, of its weight decoder and feed, and of the output stage."""

import itertools
import math
from typing import NamedTuple

from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.timing import stripes, systolic
from npu_sim.machine.timing.block_geometry import BYPASSES_ARRAY, SUMS_CHANNELS, parts, sub_kernels
from npu_sim.machine.work import Activation, Work, WorkKind
from npu_sim.target.array import Array, Dataflow, Npu
from npu_sim.target.fields import Box


class ArrayTime(NamedTuple):
    active: float
    stalled: float
    """The cycles in which the array waits for weights."""


def array_time(work: Work, npu: Npu, weight_bytes: int = 0) -> ArrayTime:
    if work.kind in BYPASSES_ARRAY:
        return ArrayTime(0, 0)
    if npu.array.dataflow is Dataflow.STRIPES:
        return ArrayTime(*stripes.array_cycles(work, npu.array))
    cuts = itertools.product(*map(parts, work.output, work.block))
    blocks = [((h, w, c), down * across * deep * work.repeats) for (h, down), (w, across), (c, deep) in cuts]
    if npu.array.dataflow is not Dataflow.BLOCKS:
        # Skipped zeros and packed int4 weights shorten each sum.
        depth = ceil_div(work.input_depth, stripes.weights_per_multiplier(work, npu.array))
        packed = work.but(input_depth=depth)
        cycles = sum(count * systolic.block_cycles(packed, block, npu.array) for block, count in blocks)
        return ArrayTime(cycles * _passes(work), 0)
    choices = (_time_with(micro, work, blocks, npu, weight_bytes) for micro in micro_blocks(work, npu.array))
    return min(choices, key=sum)


def micro_blocks(work: Work, array: Array) -> list[Box]:
    """The shapes of output that one step of the whole array may make for this operation."""
    if work.micro_block:
        return [work.micro_block]
    boxes = array.micro_blocks
    if work.kind is not WorkKind.CONVOLUTION:
        boxes = array.depthwise_micro_blocks or boxes
    elif array.row_micro_block and work.output[0] == work.kernel[0] == 1 and work.output[1] % 2 == 0:
        boxes = (array.row_micro_block,)
    return [(height, width, depth * array.cores) for height, width, depth in boxes]


def micro_block_time(work: Work, micro: Box, npu: Npu, weight_bytes: int = 0) -> tuple[float, float]:
    """The cycles to compute one micro-block, and those to bring its weights to the array."""
    lanes = _lanes(micro, npu)
    cycles = _micro_block_cycles(work, lanes * stripes.weights_per_multiplier(work, npu.array), npu)
    return cycles, _feed_cycles(work, cycles, micro[2], lanes, npu.array, weight_bytes)


def output_cycles(work: Work, npu: Npu) -> float:
    rates, bits = npu.output_cycles, work.output_bits
    own = getattr(rates, work.output_class)
    rate = max(
        # Only `transcendental` may be left out.
        rates.divide if own is None else own,
        0 if work.activation is Activation.NONE else getattr(rates, work.activation),
        rates.result64 if bits > 32 else rates.result32 if bits > 16 else rates.result16 if bits > 8 else 0,
    )
    height, width, depth = work.output
    channels = round_up(depth, rates.channel_multiple)
    return rate * (rates.reorder_factor if work.reorders else 1) * work.repeats * height * width * channels


def weight_orders(work: Work, array: Array) -> list[Work]:
    """`work` with each order in which the array can take its weights."""
    if work.kind is WorkKind.CONVOLUTION and array.step_cycles > 1:
        return [work, work.but(part_kernel=not work.part_kernel)]
    return [work]


def _lanes(micro: Box, npu: Npu) -> int:
    return max(npu.macs_per_cycle // math.prod(micro), 1)


def _time_with(
    micro: Box, work: Work, blocks: list[tuple[Box, int]], npu: Npu, weight_bytes: int
) -> ArrayTime:
    """One load of weights serves all of a block's pixels, so a block with few of them waits for weights."""
    cycles, feed = micro_block_time(work, micro, npu, weight_bytes)
    active = stalled = 0.0
    for (height, width, depth), count in blocks:
        busy = cycles * ceil_div(height, micro[0]) * ceil_div(width, micro[1])
        loads = count * ceil_div(depth, micro[2])
        active += loads * busy
        stalled += loads * max(feed - busy, 0)
    return ArrayTime(active, stalled)


def _micro_block_cycles(work: Work, lanes: int, npu: Npu) -> float:
    """Each output has `lanes` multipliers, one for each of as many input channels. A step is indivisible."""
    step, passes = npu.array.step_cycles, _passes(work)
    if work.kind in SUMS_CHANNELS and not work.part_kernel:
        return math.prod(work.kernel) * round_up(ceil_div(work.input_depth * passes, lanes), step)
    # In part-kernel and depthwise order, one step covers several kernel taps.
    pieces = itertools.product(*(sub_kernels(work, axis, npu.buffers) for axis in (0, 1)))
    padded = round_up if npu.array.pads_taps and work.kind is not WorkKind.POOL else max
    cycles = sum(
        down * across * padded(rows * columns * passes, step) for (rows, down), (columns, across) in pieces
    )
    return cycles * (ceil_div(work.input_depth, lanes) if work.kind in SUMS_CHANNELS else 1)


def _feed_cycles(
    work: Work, cycles: float, channels: int, lanes: int, array: Array, weight_bytes: int
) -> float:
    """The time to bring one micro-block's weights to the array."""
    if work.kind not in (WorkKind.CONVOLUTION, WorkKind.DEPTHWISE):
        return 0
    loading = cycles / array.step_cycles * array.weight_load_cycles
    rate = array.fast_weights_per_cycle if work.fast_weights else array.weights_per_cycle
    if not rate:
        return loading
    weights = cycles / _passes(work) * channels * (lanes if work.kind is WorkKind.CONVOLUTION else 1)
    if weight_bytes and not work.fast_weights:
        # A standard decoder skips runs of zeros, so its time falls with the stream's length.
        dense = weight_bytes * 8 / array.dense_weight_bits / ceil_div(work.output[2], channels)
        weights = min(weights, max(dense, weights / array.zero_run_speedup))
    return max(loading, weights / rate)


def _passes(work: Work) -> int:
    """The multipliers take a byte of each input at a time."""
    return ceil_div(work.input_bits, 8)
