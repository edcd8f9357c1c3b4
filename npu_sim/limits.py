"""Sizes above which input is refused, checked before anything is allocated."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from npu_sim.errors import LimitError

FILE_BYTES = 1 << 30
TEXT_TENSOR_BYTES = 1 << 28
TENSOR_ELEMENTS = 1 << 27
TENSOR_RANK = 8
NESTING_DEPTH = 32
OPERATORS = 200_000
SUBGRAPH_USES = 1 << 12
KERNEL_EXTENT = 1 << 18
KERNEL_POSITIONS = 1 << 21
"""Enough for a pool over the whole of a 1920 by 1080 image."""
CONSTANT_BYTES = 1 << 32
"""Of all that a graph's reader unpacks, converts and folds."""
RUN_ELEMENTS = 1 << 33
RUN_PRODUCTS = 1 << 38
LOOP_ITERATIONS = 1 << 14
SWEEP_POINTS = 100_000


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise LimitError(f"{what} is {value:,}, above the limit of {limit:,}")


def check_shape(name: str, shape: Sequence[int]) -> None:
    check_limit(f"the rank of tensor '{name}'", len(shape), TENSOR_RANK)
    elements = math.prod(max(int(extent), 1) for extent in shape)
    check_limit(f"the element count of tensor '{name}' {list(shape)}", elements, TENSOR_ELEMENTS)


def check_unrolling(what: str, operators: int) -> None:
    """Before a loop that adds at least so many operators, which would take long to reach the limit."""
    check_limit(f"the number of operators for {what}", operators, OPERATORS)


@contextmanager
def within_memory(what: str) -> Iterator[None]:
    """Also a decorator. What is within every limit can still be too much for a machine or a process."""
    try:
        yield
    except MemoryError as cause:
        detail = f": {cause}" if str(cause) else ""
        raise LimitError(f"there is not enough memory to {what}{detail}") from None
