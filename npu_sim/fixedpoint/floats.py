"""Rounding of wide float results to a tensor's type, or to whole numbers."""

from enum import StrEnum

import numpy as np

from npu_sim.fixedpoint.rounding import round_half_away


class Ties(StrEnum):
    EVEN = "even"
    AWAY = "away"


def round_to_whole(values: np.ndarray, ties: Ties) -> np.ndarray:
    return np.rint(values) if ties == Ties.EVEN else round_half_away(values)


def round_to_type(wide: np.ndarray, dtype: np.dtype, ties: Ties) -> np.ndarray:
    """Round float64 values once, to the nearest float16 or float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = wide.astype(dtype)
        if ties == Ties.EVEN:
            return nearest
        outward = np.nextafter(nearest, np.copysign(np.inf, wide).astype(dtype))
        return np.where(np.isfinite(outward) & (outward - wide == wide - nearest), outward, nearest)
