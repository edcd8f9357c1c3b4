"""Least squares over positive constants, for a model that has no derivatives."""

from collections.abc import Callable, Mapping

import numpy as np

Constants = dict[str, float]
Residuals = Callable[[Constants], np.ndarray]

# Constants move by factors, so the search is over log(value + _OFFSET); the offset lets a value reach 0.
_OFFSET = 0.05
_LARGEST_MOVE = 1.0
_ROUNDS = 12
_NEGLIGIBLE = 2e-4
_DAMPINGS = (1e-3, 1e-1, 1e1)


def least_squares(
    residuals: Residuals, start: Mapping[str, float], pull: float = 0, probe: float = 0.1
) -> Constants:
    """Levenberg-Marquardt from `start`. `pull` keeps constants that the data leave open near their start.

    Cycles are whole numbers and maxima, so slopes are taken over the wide step `probe`.
    """
    origin = np.log(np.array(list(start.values())) + _OFFSET)

    def constants_at(point: np.ndarray) -> Constants:
        return dict(zip(start, np.maximum(np.exp(point) - _OFFSET, 0).tolist(), strict=True))

    def errors_at(point: np.ndarray) -> np.ndarray:
        return np.concatenate([residuals(constants_at(point)), pull * (point - origin)])

    point, errors = origin, errors_at(origin)
    for _ in range(_ROUNDS):
        slopes = np.array([(errors_at(point + step) - errors) / probe for step in probe * np.eye(len(point))])
        curvature, before = slopes @ slopes.T, errors @ errors
        for damping in _DAMPINGS:
            damped = curvature + np.diag(damping * np.diag(curvature) + 1e-12)
            trial = point - np.clip(np.linalg.solve(damped, slopes @ errors), -_LARGEST_MOVE, _LARGEST_MOVE)
            if (found := errors_at(trial)) @ found < before:
                point, errors = trial, found
                break
        if errors @ errors >= 0.97 * before or np.abs(errors).max() < _NEGLIGIBLE:
            break
    return constants_at(point)
