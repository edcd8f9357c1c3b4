"""The departures of 1 LSB: multipliers, tables and roundings that Vela works out in its own way.

Such a cause is named only if the source, with the constants that the stream really holds, gives the
stream's every bit.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from npu_sim.ethosu.arithmetic import LeakyRelu
from npu_sim.ethosu.tables import Interpolation, Lookup
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Node, Operator
from npu_sim.ir.ops import Rescale, Table

# A product and a quotient in float32 are each off by at most 2**-24.
_FLOAT32_ERROR = 2.0**-22

Change = tuple[Operator, str]
"""An operator with the stream's constants, and the difference in words."""


class StreamConstants:
    """Every scale and table among the operators of a trace."""

    def __init__(self, operators: Iterable[Operator]) -> None:
        self._factors: dict[float, tuple[int, int]] = {}
        self._roundings: dict[float, set[Rounding]] = {}
        self._tables: set[tuple[int, ...]] = set()
        for operator in operators:
            self._collect(operator)
        self._scales = np.array(sorted(self._factors))

    def variants(self, nodes: Sequence[Node]) -> Iterator[dict[Node, Change]]:
        """The nodes that have other constants in the stream; then also those with another rounding."""
        for with_rounding in (False, True):
            if changes := {node: change for node in nodes if (change := self._change(node, with_rounding))}:
                yield changes

    def _change(self, node: Node, with_rounding: bool) -> Change | None:
        if isinstance(node.operator, Table):
            return self._changed_table(node.operator)
        if isinstance(node.operator, Rescale) and node.operator.scale32:
            return self._changed_rescale(node.operator, with_rounding)
        return None

    def _collect(self, operator: Operator) -> None:
        if isinstance(operator, LeakyRelu):
            self._collect(operator.positive)
            self._collect(operator.negative)
        elif isinstance(operator, Rescale):
            for factors in zip(operator.multiplier, operator.shift, strict=True):
                self._factors[_real(factors)] = factors
                self._roundings.setdefault(_real(factors), set()).add(operator.rounding)
        elif isinstance(operator, Lookup | Interpolation):
            self._tables.add(tuple(operator.points.tolist()))

    def _changed_table(self, table: Table) -> Change | None:
        gaps = [
            (np.subtract(other, table.entries), other)
            for other in self._tables
            if len(other) == len(table.entries)
        ]
        near = [(int(np.count_nonzero(gap)), other) for gap, other in gaps if np.abs(gap).max() <= 1]
        count, entries = min(near, default=(0, ()))
        cause = f"Vela works out the table in another precision, so {count} of its entries differ by 1"
        return (Table(entries), cause) if count else None

    def _changed_rescale(self, rescale: Rescale, with_rounding: bool) -> Change | None:
        own = list(zip(rescale.multiplier, rescale.shift, strict=True))
        theirs, rounding, causes = [self._nearest(factors) for factors in own], rescale.rounding, []
        if pairs := [(old, new) for old, new in zip(own, theirs, strict=True) if old != new]:
            old, new = (f"{multiplier} >> {shift}" for multiplier, shift in pairs[0])
            causes.append(f"Vela works out the multiplier in float32: it is {new} in place of {old}")
        used = self._roundings.get(_real(theirs[0]), {rounding})
        if with_rounding and rounding not in used:
            rounding = min(used)
            causes.append(f"Vela rescales with '{rounding}' rounding in place of '{rescale.rounding}'")
        multiplier, shift = zip(*theirs, strict=True)
        changed = dataclasses.replace(rescale, multiplier=multiplier, shift=shift, rounding=rounding)
        return (changed, "; ".join(causes)) if causes else None

    def _nearest(self, factors: tuple[int, int]) -> tuple[int, int]:
        real = _real(factors)
        if real in self._factors or not len(self._scales):
            return factors
        nearest = self._scales[np.abs(self._scales - real).argmin()]
        return self._factors[nearest] if abs(nearest - real) <= real * _FLOAT32_ERROR else factors


def _real(factors: tuple[int, int]) -> float:
    return factors[0] * 2.0 ** -factors[1]
