"""Chooses the two reciprocals by which a pooling stage comes closest to a window's mean."""

import itertools
from dataclasses import replace

import numpy as np

from npu_sim.fixedpoint.rounding import round_half_away
from npu_sim.ir import DType, ops

_SUMS_TRIED = 4096
_HEIGHT_STEPS = (0, -1, 1)
_WIDTH_STEPS = sorted(range(-16, 17), key=abs)


def fit_reciprocals(
    pool: ops.StagePool, dtype: DType, rounding_origin: int, zero_point: int
) -> tuple[ops.StagePool, float, float]:
    """The pool with its best reciprocals, its RMS error in LSBs, and its largest.

    The stage rounds twice, and both roundings may lean the same way. A reciprocal that is slightly off can
    cancel that. The model rounds a mean's ties away from `rounding_origin`.
    """
    stage, size, (least, greatest) = pool.stage, pool.window.size, dtype.range
    sums = np.random.default_rng(0).integers(least * size, greatest * size, _SUMS_TRIED, endpoint=True)
    wanted = round_half_away(sums / size - rounding_origin) + rounding_origin
    # Means of real activations lie mostly near their zero point, so errors there count most.
    weights = 0.1 + np.exp(-16 * np.abs(sums / size - zero_point) / (greatest - least))

    def errors_of(reciprocals: tuple[int, ...]) -> np.ndarray:
        height, width = reciprocals
        rows = stage.scaled(sums, width, stage.fraction_bits)
        return np.asarray(stage.scaled(rows, height, stage.fraction_bits) - wanted)

    nearest = pool.factors
    candidates = (
        (nearest[0] + up, nearest[1] + right) for up, right in itertools.product(_HEIGHT_STEPS, _WIDTH_STEPS)
    )
    best = min(
        (each for each in candidates if min(each) >= 0 and max(each) <= 1 << stage.fraction_bits),
        key=lambda each: weights @ errors_of(each) ** 2,
    )
    errors = errors_of(best)
    return replace(pool, reciprocals=best), float(np.sqrt(np.mean(errors**2))), float(np.abs(errors).max())
