"""Sizes above which input is refused, checked before anything is allocated."""

import math
from collections.abc import Sequence

from npu_sim.errors import LimitError

FILE_BYTES = 1 << 30
TENSOR_ELEMENTS = 1 << 27
TENSOR_RANK = 8
NESTING_DEPTH = 32
OPERATORS = 200_000
LOOP_ITERATIONS = 100_000
SWEEP_POINTS = 100_000


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise LimitError(f"{what} is {value:,}, above the limit of {limit:,}")


def check_shape(name: str, shape: Sequence[int]) -> None:
    check_limit(f"the rank of tensor '{name}'", len(shape), TENSOR_RANK)
    elements = math.prod(max(int(extent), 1) for extent in shape)
    check_limit(f"the element count of tensor '{name}' {list(shape)}", elements, TENSOR_ELEMENTS)
