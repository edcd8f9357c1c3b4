"""Finds the inputs that give an accumulator a wanted value, which is possible because it is linear."""

from collections.abc import Iterable, Sequence

import numpy as np

from npu_sim.check.computation import Computation
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context
from npu_sim.vectors.terms import Terms, terms_of

_SUMS_TRIED = 256
_PASSES = 12


class Solver:
    """Sets one accumulator after another, and freezes the inputs of each so that later ones keep it."""

    def __init__(self, computation: Computation, datapath: Datapath, rng: np.random.Generator) -> None:
        self.datapath, self.rng = datapath, rng
        self.low, self.high = computation.inputs[0].dtype.range
        self.start_from(computation)

    def start_from(self, computation: Computation) -> None:
        self._computation = computation
        self._origin = computation.inputs[0].values.astype(np.int64).ravel()
        self._values, self._free = self._origin.copy(), np.ones(self._origin.size, bool)
        self._sums = computation.accumulator(Context()).astype(np.int64)

    @property
    def computation(self) -> Computation:
        shape = self._computation.inputs[0].values.shape
        return self._computation.with_values({0: self._values.reshape(shape)})

    def coordinates(self) -> list[tuple[int, ...]]:
        size = self._sums.size
        chosen = self.rng.choice(size, min(size, _SUMS_TRIED), replace=False)
        return [tuple(map(int, np.unravel_index(at, self._sums.shape))) for at in chosen]

    def sum_at(self, coordinate: Sequence[int]) -> int:
        positions, weights = self._terms(coordinate)
        return int(self._sums[*coordinate] + (self._values[positions] - self._origin[positions]) @ weights)

    def reach(self, coordinate: Sequence[int], sign: int) -> int:
        """The sum if each free input went to the end of its range that moves it in this direction."""
        positions, weights = self._free_terms(coordinate)
        ends = np.where(weights * sign > 0, self.high, self.low)
        return self.sum_at(coordinate) + int((ends - self._values[positions]) @ weights)

    def push(self, coordinate: Sequence[int], sign: int) -> None:
        positions, weights = self._free_terms(coordinate)
        self._values[positions] = np.where(weights * sign > 0, self.high, self.low)
        self.hold(coordinate)

    def hold(self, coordinate: Sequence[int]) -> None:
        positions, weights = self._terms(coordinate)
        self._free[positions[weights != 0]] = False

    def hold_all(self, coordinates: Iterable[Sequence[int]]) -> None:
        for coordinate in coordinates:
            self._free[self._terms(coordinate).positions] = False

    def set(self, coordinate: Sequence[int], wanted: Iterable[int]) -> bool:
        """Make the sum the first of `wanted` that its free inputs can reach."""
        positions, weights = self._free_terms(coordinate)
        now, least, most = self.sum_at(coordinate), self.reach(coordinate, -1), self.reach(coordinate, 1)
        for target in (each for each in wanted if least <= each <= most):
            values = self._values[positions]
            if self._close_gap(values, weights, target - now):
                self._values[positions] = values
                self.hold(coordinate)
                return True
        return False

    def _close_gap(self, values: np.ndarray, weights: np.ndarray, gap: int) -> bool:
        """Adjust the inputs greedily, largest weight first, with a random step after each failed pass."""
        order = np.argsort(-np.abs(weights)).tolist()
        for _ in range(_PASSES):
            for at in order:
                if not gap:
                    return True
                gap -= self._move(values, at, round(gap / int(weights[at]))) * int(weights[at])
            if gap and order:
                at = order[self.rng.integers(len(order))]
                gap -= self._move(values, at, int(self.rng.integers(-3, 4))) * int(weights[at])
        return not gap

    def _move(self, values: np.ndarray, at: int, step: int) -> int:
        step = min(max(step, self.low - int(values[at])), self.high - int(values[at]))
        values[at] += step
        return step

    def _terms(self, coordinate: Sequence[int]) -> Terms:
        return terms_of(self._computation, coordinate)

    def _free_terms(self, coordinate: Sequence[int]) -> Terms:
        positions, weights = self._terms(coordinate)
        usable = self._free[positions] & (weights != 0)
        return Terms(positions[usable], weights[usable])
