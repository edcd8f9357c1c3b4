"""How far a tensor is from a reference: mismatch count, largest error, SQNR and the first mismatch.

Every comparison uses this one measure, whether the reference is a runtime, a dump, a board or a float model.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PlainSerializer, computed_field

from npu_sim.serialization import Serializable

# JSON has no infinity, so an infinite figure is written as null.
_Figure = Annotated[float, PlainSerializer(lambda value: value if math.isfinite(value) else None)]
_Mask = np.ndarray | bool
_Internal = Annotated[float, Field(exclude=True)]


@dataclass(frozen=True)
class Mismatch:
    """One element that differs."""

    sample: int
    coordinate: tuple[int, ...]
    byte_offset: int
    ours: bool | int | float
    theirs: bool | int | float


@dataclass
class Difference(Serializable):
    """Accumulates over any number of samples. For integers an error is in LSB."""

    elements: int = 0
    differing: int = 0
    largest_error: _Figure = 0
    peak: _Internal = 0
    """The largest finite magnitude among the reference's values."""
    signal: _Internal = 0
    noise: _Internal = 0
    first: Mismatch | None = None

    @classmethod
    def between(
        cls, ours: np.ndarray, reference: np.ndarray, allowed: ArrayLike = 0, unknown: _Mask = False
    ) -> Self:
        """The difference of a single pair of arrays."""
        difference = cls()
        difference.add(ours, reference, allowed=allowed, unknown=unknown)
        return difference

    def add(
        self,
        ours: np.ndarray,
        reference: np.ndarray,
        zero_point: int = 0,
        *,
        allowed: ArrayLike = 0,
        unknown: _Mask = False,
    ) -> int:
        """Count one more sample, and return how many of its elements differ.

        An error of up to `allowed` counts as none. `unknown` marks elements that have no value, such as
        a simulator's x or z: they differ, but add no error.
        """
        real = np.nan_to_num(reference.astype(np.float64) - zero_point, posinf=0, neginf=0).ravel()
        self.elements += reference.size
        self.signal += float(real @ real)
        self.peak = max(self.peak, float(np.abs(real).max(initial=0)))
        if np.array_equal(ours, reference) and not np.any(unknown):
            return 0
        errors = _absolute_errors(ours, reference)
        errors = np.where((errors <= allowed) | unknown, 0, errors)
        wrong = (errors > 0) | unknown
        count = int(np.count_nonzero(wrong))
        if not count:
            return 0
        flat = errors.astype(np.float64).ravel()
        with np.errstate(over="ignore"):
            self.noise += float(flat @ flat)
        self.differing += count
        self.largest_error = max(self.largest_error, errors.max().item())
        if self.first is None:
            index = int(wrong.argmax())
            coordinate = tuple(map(int, np.unravel_index(index, ours.shape)))
            values = ours[coordinate].item(), reference[coordinate].item()
            self.first = Mismatch(self.elements // ours.size - 1, coordinate, index * ours.itemsize, *values)
        return count

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sqnr_db(self) -> _Figure:
        """The signal to quantisation noise ratio, which is infinite when nothing differs."""
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def differs(ours: np.ndarray, reference: np.ndarray, allowed: ArrayLike = 0) -> np.ndarray:
    """True at each element that a `Difference` counts."""
    return np.asarray(_absolute_errors(ours, reference) > np.asarray(allowed))


def _absolute_errors(ours: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Exact for integers. NaN equals NaN, and is infinitely far from anything else."""
    if "f" not in (ours.dtype.kind, reference.dtype.kind):
        high, low = (pick(ours, reference).astype(np.uint64) for pick in (np.maximum, np.minimum))
        return np.subtract(high, low)  # Modulo 2**64, which holds the distance between any two int64s.
    is_equal = (ours == reference) | (np.isnan(ours) & np.isnan(reference))
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(ours.astype(np.float64) - reference.astype(np.float64))
    return np.where(is_equal, 0, np.where(np.isnan(errors), np.inf, errors))


def top_class(scores: np.ndarray) -> np.ndarray:
    """The index of the best score along the last axis that has more than one element."""
    axes = [axis for axis, extent in enumerate(scores.shape) if extent > 1]
    return np.atleast_1d(scores.argmax(axes[-1] if axes else None)).ravel()
