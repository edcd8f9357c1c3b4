"""Finds the tensors that hold an array's origins, and adds the nodes that bring them together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.ethosu.lifting.dataflow import CONSTANTS, Origins, SymbolicArray
from npu_sim.ethosu.lifting.terms import Term, TermBuilder
from npu_sim.ir import DType


@dataclass(eq=False)
class _Made:
    array: SymbolicArray
    term: Term


class Gatherer:
    def __init__(self, origins: Origins, builder: TermBuilder) -> None:
        self._origins, self._builder = origins, builder
        self._made: dict[int, _Made] = {}
        self._places = np.empty(origins.count, np.int32)

    def add(self, makers: Iterable[int], array: SymbolicArray, term: Term) -> None:
        self._made |= dict.fromkeys(makers, _Made(array, term))

    def read(self, array: SymbolicArray) -> Term:
        if array.is_constant:
            return self._builder.constant(array.values, array.dtype)
        makers = sorted(self._origins.makers(array))
        sources, dtype = list(dict.fromkeys(self._made[maker] for maker in makers)), array.dtype
        first, size = sources[0], dtype.itemsize
        if first.term.dtype.itemsize == size and np.array_equal(
            first.array.origins.ravel(), array.origins.ravel()
        ):
            return first.term.reshaped(array.shape).wrapped(dtype)
        places = self._places_of(array, sources)
        if all(each.term.dtype.itemsize == size for each in sources) and _are_whole_elements(places):
            return self._gathered(
                [each.term.wrapped(dtype) for each in sources], places[..., 0] // size, array
            )
        as_bytes = [_bytes_of(each.term) for each in sources]
        planes = [
            self._gathered(
                as_bytes, places[..., at], SymbolicArray(array.origins[..., at, None], DType.UINT8)
            )
            for at in range(size)
        ]
        value = planes.pop().wrapped(DType.UINT8 if dtype.is_unsigned else DType.INT8)
        while planes:
            value = (value << 8) + planes.pop()
        return value.wrapped(dtype)

    def _places_of(self, array: SymbolicArray, sources: Sequence[_Made]) -> np.ndarray:
        """Each byte's number among those of the sources, end to end. A constant's is negative."""
        self._places[:CONSTANTS], first = -1, 0
        for each in sources:
            origins = each.array.origins.ravel()
            self._places[origins] = np.arange(first, first + origins.size, dtype=np.int32)
            first += origins.size
        return self._places[array.origins]

    def _gathered(self, sources: list[Term], choice: np.ndarray, array: SymbolicArray) -> Term:
        """The constants among the elements become one more source."""
        is_constant = choice < 0
        if is_constant.any():
            values = SymbolicArray(array.origins[is_constant], array.dtype).values
            choice = choice.copy()
            choice[is_constant] = sum(each.tensor.type.size for each in sources) + np.arange(len(values))
            sources = [*sources, self._builder.constant(values, array.dtype)]
        return self._builder.rearranged(sources, choice)


def _are_whole_elements(places: np.ndarray) -> bool:
    size, firsts = places.shape[-1], places[..., :1]
    return size == 1 or bool(
        (places == np.where(firsts < 0, -1, firsts - firsts % size + np.arange(size))).all()
    )


def _bytes_of(term: Term) -> Term:
    """With the bytes of each element on one more axis."""
    size = term.dtype.itemsize
    counts = term.builder.constant(8 * np.arange(size).reshape(1, size), DType.INT32)
    return (term.reshaped((term.tensor.type.size, 1)) >> counts).wrapped(DType.UINT8)
