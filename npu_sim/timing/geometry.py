"""How an operation's output falls into blocks, and what each block needs of its input."""

from npu_sim.machine.work import Work

Parts = tuple[tuple[int, int], ...]
"""Sizes, each with how often it occurs."""


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


def parts(extent: int, size: int) -> Parts:
    """`extent` cut into pieces of `size`, of which the last may be shorter."""
    whole, rest = divmod(extent, size)
    return tuple((piece, count) for piece, count in ((size, whole), (rest, 1)) if piece and count)


def input_extent(work: Work, axis: int, outputs: int) -> int:
    """How many input rows (axis 0) or columns (axis 1) lie under that many outputs."""
    span = (outputs - 1) * work.stride[axis] + (work.kernel[axis] - 1) * work.dilation[axis] + 1
    return ceil_div(span, work.upscale)
