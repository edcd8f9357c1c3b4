"""The tensors that were compared, right and wrong, and how unlikely a set of errors is by chance."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from npu_sim.check.computation import Computation, Input
from npu_sim.check.dump_files import BIT_PATTERNS
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, ops
from npu_sim.ir.fused import FusedOperation, Step, run_steps

_MOST_VALUES = 1 << 23
"""How many values are kept of right tensors, and as many of wrong ones, with their operands."""


@dataclass(eq=False)
class Trial:
    """An operation that the design ran, and that can be replayed with a fault."""

    computation: Computation
    datapath: Datapath

    @cached_property
    def sums(self) -> np.ndarray:
        return self.computation.accumulator(Context(self.datapath))

    def from_sums(self, sums: np.ndarray) -> Computation:
        """The output steps alone, which are far cheaper to replay than a convolution."""
        core, after = self.computation.operation.core, self.computation.operation.after
        operation = FusedOperation(((),), Step(core.layer, ops.Identity(), core.dtype), after)
        return Computation(operation, (Input("input0", sums, core.dtype),), self.computation.shape)

    @cached_property
    def steps(self) -> Computation:
        """The least that must be replayed for a change to the steps."""
        operation = self.computation.operation
        return self.computation if any(operation.before) or not operation.after else self.from_sums(self.sums)

    def position_of(self, name: str) -> int | None:
        """How many output steps lie before the result `name`. None for an operand or its steps."""
        if name.removeprefix("step").isdigit():
            return int(name.removeprefix("step")) + 1
        return {"accumulator": 0, "output": len(self.computation.operation.after)}.get(name)

    def onwards(self, values: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Pass values through these output steps."""
        operation = self.computation.operation
        held = values if operation.keeps_sums else values.astype(operation.pipeline[start].dtype.numpy)
        return run_steps(operation.after[start:stop], held, Context(self.datapath))


@dataclass(eq=False)
class Observation:
    """One tensor that was compared. Values are int64 words in the tensor's shape, and floats their bits."""

    source: str
    """The file, or the tensor and sample."""
    name: str
    dtype: DType
    expected: np.ndarray
    found: np.ndarray
    wrong: np.ndarray
    layer: Hashable
    """The same for all tiles of one layer in one sample."""
    trial: Trial | None = None
    tiles: np.ndarray | int | None = None
    """The number of the tile that made each value."""
    has_unknowns: bool = False
    followers: int = 0
    """Later wrong tensors of the operation, which are what its steps make of these wrong values."""

    @classmethod
    def of(
        cls,
        source: str,
        name: str,
        dtype: DType,
        expected: np.ndarray,
        found: np.ndarray,
        wrong: np.ndarray,
        layer: Hashable,
    ) -> "Observation":
        ours = words(expected, dtype)
        theirs = words(found, dtype).reshape(ours.shape) if wrong.any() else ours
        return cls(source, name, dtype, ours, theirs, wrong.reshape(ours.shape), layer)

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.wrong))

    @cached_property
    def kind(self) -> str:
        """A design may treat each kind in hardware of its own, so a fault need not show in all of them."""
        if not self.trial:
            return f"{self.dtype} '{self.name}'"
        computation = self.trial.computation
        operands = "".join(f" on {each.dtype}" for each in computation.inputs[:1])
        return f"{self.dtype} '{self.name}' of {computation.operator.name}{operands}"

    @cached_property
    def readings(self) -> list["Observation"]:
        """Where operands have steps of their own, those may be other hardware than the output steps."""
        trial = self.trial
        if not (trial and any(trial.computation.operation.before) and trial.position_of(self.name)):
            return [self]
        return [self, replace(self, trial=Trial(trial.from_sums(trial.sums), trial.datapath))]

    def is_given_by(self, predicted: np.ndarray | None) -> bool:
        """`predicted` is None where a fault changes nothing."""
        if predicted is None:
            return not self.count
        if self.has_unknowns or predicted.size != self.found.size:
            return False
        made = (words(predicted, self.dtype) if predicted.dtype.kind == "f" else predicted).reshape(
            self.found.shape
        )
        return bool(((made == self.found) | (~self.wrong & (made == self.expected))).all())

    @cached_property
    def value_surprise(self) -> np.ndarray:
        """For each wrong element, the bits that it takes to guess its value.

        This is the least under four kinds of noise: an error of that size, a flipped bit, a copy of another
        of the tensor's values, and a value that stands out, such as zero.
        """
        ours, theirs = self.expected[self.wrong], self.found[self.wrong]
        choices = 2 * np.abs(theirs.astype(np.float64) - ours).clip(1)
        flips = (ours ^ theirs) & mask_of(self.dtype.bits)
        choices = np.where(flips & (flips - 1), choices, np.minimum(choices, self.dtype.bits))
        ordered = np.sort(self.expected, axis=None)
        copies = np.searchsorted(ordered, theirs, "right") - np.searchsorted(ordered, theirs)
        choices = np.where(copies, np.minimum(choices, ordered.size / copies.clip(1)), choices)
        limits = BIT_PATTERNS.get(self.dtype, self.dtype).range
        return np.log2(np.where(np.isin(theirs, (0, -1, *limits)), np.minimum(choices, 4), choices))

    def distinct_surprise(self, among: np.ndarray | slice = slice(None)) -> list[float]:
        """`value_surprise`, with each value counted once, since one event may repeat it."""
        _, first = np.unique(self.found[self.wrong][among], return_index=True)
        return list(self.value_surprise[among][first])


@dataclass
class Evidence:
    observations: list[Observation] = field(default_factory=list)
    _kept: dict[bool, int] = field(default_factory=lambda: {False: 0, True: 0})

    @property
    def wrong(self) -> list[Observation]:
        return [each for each in self.observations if each.count]

    def add(self, seen: Observation) -> None:
        """Tensors must come in the order in which they are made."""
        if not seen.expected.size:
            return
        if seen.count and (source := self._source_of(seen)):
            source.followers += 1
        elif self._kept[bool(seen.count)] < _MOST_VALUES:
            operands = seen.trial.computation.inputs if seen.trial else ()
            self._kept[bool(seen.count)] += (
                seen.expected.size + sum(each.values.size for each in operands) // 8
            )
            self.observations.append(seen)

    def _source_of(self, seen: Observation) -> Observation | None:
        """The operation's last wrong tensor, if `seen` only inherits its errors."""
        earlier = self.observations[-1] if self.observations else None
        if not (earlier and earlier.count and seen.trial and earlier.trial is seen.trial):
            return None
        start, stop = seen.trial.position_of(earlier.name), seen.trial.position_of(seen.name)
        if start is None or stop is None or seen.dtype.is_float or earlier.dtype.is_float:
            return None
        if earlier.has_unknowns:
            return earlier if (earlier.wrong | ~seen.wrong).all() else None
        return earlier if seen.is_given_by(seen.trial.onwards(earlier.found, start, stop)) else None

    def without_consequences(self) -> "Evidence":
        """Where an operation's own results are wrong, outputs and memory images add nothing."""
        if any(each.trial for each in self.wrong):
            return replace(self, observations=[each for each in self.observations if each.trial])
        return self


def words(values: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            values = np.atleast_1d(values).astype(dtype.numpy).view(BIT_PATTERNS[dtype].numpy)
    return np.atleast_1d(values).astype(np.int64)


def mask_of(bits: int) -> int:
    return -1 if bits >= 64 else (1 << bits) - 1


def log2_choose(n: int, k: int) -> float:
    return (math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)) / math.log(2)
