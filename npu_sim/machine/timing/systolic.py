"""The cycles of a systolic array, on which a convolution is a matrix product."""

import math

from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.work import Work, WorkKind
from npu_sim.target.array import Array, Dataflow

# Which of a product's M, N and K lies along the rows, which along the columns, and which streams through.
_MAPPINGS = {
    Dataflow.WEIGHT_STATIONARY: "knm",
    Dataflow.OUTPUT_STATIONARY: "mnk",
    Dataflow.INPUT_STATIONARY: "kmn",
}


def product_cycles(array: Array, m: int, n: int, k: int) -> int:
    """(M x K)(K x N), with no stalls.

    In each fold the stationary matrix is shifted in or out, a row a cycle. The stream then takes a cycle
    for each of its elements, and `rows + columns - 2` more to reach the far corner.
    """
    down, across, streamed = ({"m": m, "n": n, "k": k}[name] for name in _MAPPINGS[array.dataflow])
    folds = ceil_div(down, array.rows) * ceil_div(across, array.columns)
    return folds * (array.rows + streamed + array.rows + array.columns - 2)


def block_cycles(work: Work, block: tuple[int, int, int], array: Array) -> int:
    pixels, channels, taps = block[0] * block[1], block[2], math.prod(work.kernel)
    if work.kind is WorkKind.POOL:
        return pixels * taps * ceil_div(channels, array.columns)
    if work.kind is WorkKind.DEPTHWISE:
        # Channels share no operand, so each is a product of its own.
        return channels * product_cycles(array, pixels, 1, taps)
    return product_cycles(array, pixels, channels, taps * work.input_depth)
