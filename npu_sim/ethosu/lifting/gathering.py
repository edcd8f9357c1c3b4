"""Finds the tensors that hold an array's origins, and adds the nodes that bring them together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim.ethosu.lifting.origins import Origins, SymbolicArray, constant_values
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

    def add(self, makers: Iterable[int], array: SymbolicArray, term: Term) -> None:
        self._made |= dict.fromkeys(makers, _Made(array, term))

    def read(self, array: SymbolicArray) -> Term:
        if array.is_constant:
            return self._builder.constant(array.values, array.dtype)
        makers = sorted(self._origins.makers(array))
        sources, dtype = list(dict.fromkeys(self._made[maker] for maker in makers)), array.dtype
        first, size = sources[0], dtype.itemsize
        if first.term.dtype.itemsize == size and first.array.has_bytes_of(array):
            return first.term.reshaped(array.shape).wrapped(dtype)
        origins = array.origins
        places = _places_of(origins, [each.array for each in sources])
        if all(each.term.dtype.itemsize == size for each in sources) and _are_whole_elements(places):
            terms = [each.term.wrapped(dtype) for each in sources]
            return self._gathered(terms, places[..., 0] // size, origins)
        as_bytes = [_bytes_of(each.term) for each in sources]
        planes = [self._gathered(as_bytes, places[..., at], origins[..., at, None]) for at in range(size)]
        value = planes.pop().wrapped(DType.UINT8 if dtype.is_unsigned else DType.INT8)
        while planes:
            value = (value << 8) + planes.pop()
        return value.wrapped(dtype)

    def _gathered(self, sources: list[Term], choice: np.ndarray, origins: np.ndarray) -> Term:
        """The constants among the elements become one more source."""
        is_constant, dtype = choice.ravel() < 0, sources[0].dtype
        if is_constant.any():
            # A mask with several axes would become an array of indices for each.
            values = constant_values(origins.reshape(choice.size, -1).compress(is_constant, axis=0), dtype)
            choice, first = choice.copy(), sum(each.tensor.type.size for each in sources)
            choice.reshape(-1)[is_constant] = np.arange(first, first + len(values), dtype=choice.dtype)
            sources = [*sources, self._builder.constant(values, dtype)]
        return self._builder.rearranged(sources, choice)


def _places_of(origins: np.ndarray, sources: Sequence[SymbolicArray]) -> np.ndarray:
    """Each byte's number among those of the sources, end to end. A constant's is -1."""
    held = np.concatenate([each.origins.ravel() for each in sources])
    below = held.min() - 1
    table = np.empty(held.max() - below + 1, np.int32)
    table[0], table[held - below] = -1, np.arange(len(held), dtype=np.int32)
    return table.take(origins - below, mode="clip")


def _are_whole_elements(places: np.ndarray) -> bool:
    size, firsts = places.shape[-1], places[..., :1]
    if size == 1:
        return True
    in_order = firsts - firsts % size + np.arange(size, dtype=np.int32)
    return bool((places == np.where(firsts < 0, -1, in_order)).all())


def _bytes_of(term: Term) -> Term:
    """With the bytes of each element on one more axis."""
    size = term.dtype.itemsize
    counts = term.builder.constant(8 * np.arange(size).reshape(1, size), DType.INT32)
    return (term.reshaped((term.tensor.type.size, 1)) >> counts).wrapped(DType.UINT8)
