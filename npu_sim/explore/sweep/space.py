"""The designs that a sweep may try, numbered without being listed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from npu_sim.errors import InputError
from npu_sim.target.schema import Target


class DesignSpace:
    """A grid whose first dimension is the target. Each other is a field, or fields that are linked."""

    def __init__(
        self,
        targets: Sequence[Target],
        grid: Mapping[str, Sequence[Any]],
        linked: Sequence[Sequence[str]] = (),
    ) -> None:
        for name, values in grid.items():
            if isinstance(values, str) or not len(values):
                raise InputError(f"the sweep needs a list of values for {name}, not {values!r}")
        self.targets = list(targets)
        self.grid = {name: list(map(_plain, values)) for name, values in grid.items()}
        groups = _groups(self.grid, linked)
        self.dimensions = list(dict.fromkeys(groups.values()))
        """The fields of each dimension after the first."""
        self._dimension_of = {name: 1 + self.dimensions.index(group) for name, group in groups.items()}
        self.shape = (len(self.targets), *(len(self.grid[group[0]]) for group in self.dimensions))
        self.size = math.prod(self.shape)

    def number_at(self, position: Sequence[int]) -> int:
        """The last dimension varies fastest. NumPy's `ravel_multi_index` would overflow on a huge grid."""
        number = 0
        for index, extent in zip(position, self.shape, strict=True):
            number = number * extent + index
        return number

    def position_of(self, number: int) -> tuple[int, ...]:
        position = []
        for extent in reversed(self.shape):
            number, index = divmod(number, extent)
            position.append(index)
        return tuple(reversed(position))

    def design(self, number: int) -> tuple[Target, dict[str, Any]]:
        """A design's base target, and the fields that it changes."""
        position = self.position_of(number)
        settings = {name: values[position[self._dimension_of[name]]] for name, values in self.grid.items()}
        return self.targets[position[0]], settings


def _groups(grid: Mapping[str, Sequence[Any]], linked: Sequence[Sequence[str]]) -> dict[str, tuple[str, ...]]:
    """For each field, those that advance with it. Links that share a field are joined."""
    groups: dict[str, tuple[str, ...]] = {name: (name,) for name in grid}
    for link in linked:
        if isinstance(link, str) or len(set(link)) < 2:
            raise InputError(f"a link needs a list of at least two fields, not {link!r}")
        if unknown := [name for name in link if name not in grid]:
            raise InputError(f"{unknown[0]} is linked, but the sweep has no values for it")
        joined = tuple(name for name in grid if any(name in groups[each] for each in link))
        if len({len(grid[name]) for name in joined}) > 1:
            counts = ", ".join(f"{name} has {len(grid[name])}" for name in joined)
            raise InputError(f"linked fields need the same number of values: {counts}")
        groups |= dict.fromkeys(joined, joined)
    return groups


def _plain(value: Any) -> Any:
    """JSON has no NumPy numbers."""
    return value.item() if isinstance(value, np.generic) else value
