"""An array in a file, which can be read a piece at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO

import numpy as np

from npu_sim.errors import InputError
from npu_sim.ir import Shape


@dataclass(frozen=True)
class StoredArray:
    place: str
    shape: Shape
    pieces: Callable[[int], Iterator[np.ndarray]]
    """Yields the flattened values in row-major order, in pieces of the given size."""
    has_shape: bool = True
    """False for a bare list of values, such as raw bytes or text."""
    ambiguity: str = ""
    """Another way to read a table, which gives another number of values, and how to rule it out."""
    row_length: int | None = None
    """The number of values in each row of a table, if that is the same for all."""
    is_raw: bool = False
    """Whether it is a memory image, whose bytes do not say their type."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def in_memory(place: str, values: np.ndarray, has_shape: bool = True) -> StoredArray:
    flat = values.ravel()

    def pieces(count: int) -> Iterator[np.ndarray]:
        return (flat[at : at + count] for at in range(0, flat.size, count))

    return StoredArray(place, values.shape, pieces, has_shape)


def streamed(
    place: str,
    opened: Callable[[], AbstractContextManager[IO[bytes]]],
    dtype: np.dtype,
    shape: Shape,
    has_shape: bool = True,
) -> StoredArray:
    """`opened` gives a stream positioned at the first value."""

    def pieces(count: int) -> Iterator[np.ndarray]:
        with opened() as stream:
            for at in range(0, math.prod(shape), count):
                wanted = min(count, math.prod(shape) - at) * dtype.itemsize
                if len(data := stream.read(wanted)) < wanted:
                    raise InputError(f"{place} is truncated: it should hold {dtype}{list(shape)}")
                yield np.frombuffer(data, dtype)

    return StoredArray(place, shape, pieces, has_shape)
