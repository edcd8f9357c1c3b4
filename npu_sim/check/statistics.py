"""How far one tensor is from another, gathered over any number of samples."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Place(NamedTuple):
    """An element that differs."""

    sample: int
    coordinate: tuple[int, ...]
    byte_offset: int
    ours: float
    theirs: float


@dataclass
class Difference:
    """For integers an error is in LSB. NaN equals NaN, and against anything else is an infinite error."""

    elements: int = 0
    differing: int = 0
    largest_error: float = 0
    peak: float = 0
    """The largest finite size among the reference's values."""
    signal: float = 0
    noise: float = 0
    first: Place | None = None

    def add(self, ours: np.ndarray, reference: np.ndarray, zero_point: int = 0) -> int:
        """Count one more pair of arrays, and return how many of their elements differ."""
        unequal = ours != reference
        if ours.dtype.kind == "f":
            unequal &= ~(np.isnan(ours) & np.isnan(reference))
        real = np.nan_to_num(reference.astype(np.float64) - zero_point, posinf=0, neginf=0).ravel()
        self.elements += reference.size
        self.signal += float(real @ real)
        self.peak = max(self.peak, float(np.abs(real).max(initial=0)))
        if count := int(np.count_nonzero(unequal)):
            wide = np.float64 if ours.dtype.kind == "f" else np.int64
            with np.errstate(invalid="ignore", over="ignore"):
                errors = np.abs(ours[unequal].astype(wide) - reference[unequal].astype(wide))
                errors = np.where(np.isnan(errors), np.inf, errors) if ours.dtype.kind == "f" else errors
                self.noise += float(np.square(errors, dtype=np.float64).sum())
            if self.first is None:
                at = int(unequal.argmax())
                coordinate = tuple(map(int, np.unravel_index(at, ours.shape)))
                values = ours[coordinate].item(), reference[coordinate].item()
                self.first = Place(self.elements // ours.size - 1, coordinate, at * ours.itemsize, *values)
            self.differing += count
            self.largest_error = max(self.largest_error, errors.max().item())
        return count

    @property
    def sqnr_db(self) -> float:
        """Signal to noise; infinite when nothing differs."""
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf

    def to_dict(self) -> dict[str, Any]:
        figures = {"largest_error": self.largest_error, "sqnr_db": self.sqnr_db}
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        return {
            "elements": self.elements,
            "differing": self.differing,
            **finite,
            "first": self.first and self.first._asdict(),
        }


def top_class(scores: np.ndarray) -> np.ndarray:
    """The position of the best score along the last axis that has more than one."""
    axes = [axis for axis, extent in enumerate(scores.shape) if extent > 1]
    return np.atleast_1d(scores.argmax(axes[-1] if axes else None)).ravel()
