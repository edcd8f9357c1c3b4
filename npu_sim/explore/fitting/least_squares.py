"""Nonlinear least squares over non-negative timing constants, in log space."""

from collections.abc import Callable, Mapping

import numpy as np
from scipy import optimize

Constants = dict[str, float]
Residuals = Callable[[Constants], np.ndarray]

# Constants change by factors, so the search is over log(value + _OFFSET); the offset lets a value reach 0.
_OFFSET = 0.05


def fit_constants(
    residuals: Residuals, start: Mapping[str, float], step: float, regularisation: float = 0
) -> Constants:
    """Minimise the squared residuals. `regularisation` holds underdetermined constants near `start`.

    Cycle counts are piecewise constant, so the Jacobian is a finite difference over a wide `step`.
    """

    origin = np.array(list(start.values())) + _OFFSET

    def constants_at(point: np.ndarray) -> Constants:
        return dict(zip(start, np.maximum(origin * np.exp(point) - _OFFSET, 0).tolist(), strict=True))

    def errors_at(point: np.ndarray) -> np.ndarray:
        return np.concatenate([residuals(constants_at(point)), regularisation * point])

    def jacobian_at(point: np.ndarray) -> np.ndarray:
        return optimize.approx_fprime(point, errors_at, step)

    found = optimize.least_squares(
        errors_at, np.zeros(len(start)), jacobian_at, method="dogbox", ftol=0.03, xtol=1e-4, max_nfev=30
    )
    return constants_at(found.x)
