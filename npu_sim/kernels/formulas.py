"""Finds a float32 formula for a table of two bytes, such as a quantised sum or product.

The formula is what the operators would give if they did not round. It is tried on all 65,536 pairs, which
shows how close to a tie it can be trusted; nearer than that, the kernel reads the table.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from npu_sim.ir import ops
from npu_sim.ir.fused import Pipeline

_MOST_PAIRS_IN_DOUBT = 128
_UNROUNDED: dict[type, Callable[..., np.ndarray]] = {
    ops.Add: lambda op, a, b: a + b,
    ops.Sub: lambda op, a, b: a - b,
    ops.Mul: lambda op, a, b: a * b / 2.0**op.shift,
    ops.Rescale: lambda op, a: (a - op.input_zp) * op.multiplier[0] / 2.0 ** op.shift[0] + op.output_zp,
}


def unrounded(steps: Pipeline, *values: np.ndarray) -> np.ndarray:
    """The steps in real arithmetic. Other operators count as the identity; `fit` rejects a wrong formula."""
    for operator in (step.operator for step in steps):
        rule: Any = next((rule for kind, rule in _UNROUNDED.items() if isinstance(operator, kind)), None)
        values = (rule(operator, *values) if rule else values[0],)
    return values[0]


def fit(corners: np.ndarray, table: np.ndarray) -> np.ndarray | None:
    """The terms of a `BilinearCall`, from the unrounded results for bytes of 0 and 1."""
    (origin, after_b), (after_a, after_both) = np.broadcast_to(corners, (2, 2))
    slopes = after_a - origin, after_b - origin, after_both - after_a - after_b + origin
    terms = np.array([origin, *slopes, table.min(), table.max(), 0], np.float32)
    if not np.abs(terms).max() < 2.0**20:
        return None
    one, by_a, by_b, by_both, low, high, _ = terms
    b = np.arange(256, dtype=np.float32)
    values = np.clip((one + by_a * b[:, None]) + (by_b + by_both * b[:, None]) * b, low, high).ravel()
    distances = np.abs(values - np.rint(values))
    terms[-1] = distances[np.rint(values) != table].min(initial=1)
    return terms if np.count_nonzero(distances >= terms[-1]) <= _MOST_PAIRS_IN_DOUBT else None
