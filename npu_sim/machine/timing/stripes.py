"""The cycles of an array that holds one tap's weights while a stripe of consecutive pixels passes.

Each of `columns` dot-product units takes one kernel, and `rows` input channels at a time. A *group* is the
kernels that the array holds at once. A *pass* takes a stripe through one tap and one block of channels.

For each pass, a stripe costs its pixels or the target's `min_stripe_cycles`, whichever is more.
"""

import math
from typing import NamedTuple

from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.timing.block_geometry import SUMS_CHANNELS, Parts, parts
from npu_sim.machine.work import Work
from npu_sim.target.array import Array


class Stripe(NamedTuple):
    """Consecutive stripes of one group that take the same time."""

    pixels: int
    repeats: int
    passes: int
    pass_cycles: float
    """At least a cycle for each pixel. The rest is a wait for the next pass's weights."""


def weights_per_multiplier(work: Work, array: Array) -> int:
    """How many weights of the dense kernel one multiplier covers in a cycle."""
    return (1 + work.sparse) * (array.int4_speedup if work.weight_bits <= 4 else 1)


def group_kernels(work: Work, array: Array) -> int:
    """Inputs wider than a byte take several columns for each kernel."""
    return max(array.columns // ceil_div(work.input_bits, 8), 1)


def stripe_lengths(pixels: int, array: Array) -> Parts:
    """Whole stripes while two remain. A half stripe then keeps the last from being very short."""
    whole, half = array.stripe_pixels, ceil_div(array.stripe_pixels, 2)
    count = max(pixels // whole - 1, 0)
    rest = pixels - count * whole
    halves = max(ceil_div(rest - whole, half), 0)
    lengths = (whole, count), (half, halves), (rest - halves * half, 1)
    return tuple((length, times) for length, times in lengths if length and times)


def stripes_of(work: Work, kernels: int, array: Array) -> list[Stripe]:
    """The stripes of a group of that many kernels. Stripes cross the ends of rows.

    Work that sums no channels, such as a depthwise convolution, runs with diagonal weights.
    """
    width = ceil_div(work.input_bits, 8)
    depth = work.input_depth if work.kind in SUMS_CHANNELS else kernels
    blocks = ceil_div(depth, array.rows * weights_per_multiplier(work, array))
    passes = max(math.prod(work.kernel) * blocks * ceil_div(width, array.columns), 1)
    loading = kernels * width * array.rows / array.weights_per_cycle if array.weights_per_cycle else 0
    return [
        Stripe(pixels, count, passes, max(pixels, loading, array.min_stripe_cycles))
        for pixels, count in stripe_lengths(work.repeats * work.output[0] * work.output[1], array)
    ]


def array_cycles(work: Work, array: Array) -> tuple[float, float]:
    """The cycles in which pixels pass, and those in which a short stripe waits for weights."""
    active = total = 0.0
    for kernels, groups in parts(work.output[2], group_kernels(work, array)):
        for stripe in stripes_of(work, kernels, array):
            passes = groups * stripe.repeats * stripe.passes
            active, total = active + passes * stripe.pixels, total + passes * stripe.pass_cycles
    return active, total - active
