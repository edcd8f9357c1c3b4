"""Fits a target's energy coefficients to the measured energy of whole inferences.

Energy is linear in the coefficients. Whole inferences cannot tell an adder from a multiplier, so the
coefficients are scaled in five groups: logic, on-chip memories, external memory, static power and the host.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize

from npu_sim.errors import InputError
from npu_sim.explore.fitting.least_squares import Constants
from npu_sim.machine.program import Program
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.target.energy import Energy
from npu_sim.target.loader import dotted, load_target
from npu_sim.target.schema import Target

_FITTED = "a fit to the user's measurements"
# A target without coefficients has these fitted, each group from nothing. The rest are zero.
_UNKNOWNS = (
    *("multiply_pj", "sram_read_pj_per_byte", "sram_write_pj_per_byte", "external_pj_per_byte"),
    *("static_mw", "host_mw"),
)
_REGULARISATION = 0.005
"""Holds the groups that the measurements do not separate in the proportions that the target gives them."""


def energies_of(programs: Sequence[Program], target: Target) -> list[float | None]:
    return [estimate_program(program, target).energy_uj for program in programs]


def fit_energy(
    target: Target, programs: Sequence[Program], measured_uj: Sequence[float]
) -> tuple[Target, Constants]:
    """The target with fitted coefficients, and those coefficients under their dotted names."""
    given = coefficients_of(target)
    blank = {f"energy.{name}": 0 for name, field in Energy.model_fields.items() if field.is_required()}
    blank |= dict.fromkeys(given, 0)
    empty = load_target(target, blank | {"energy.process": _FITTED, "energy.host_mw": 0})
    unknown = [f"energy.{name}" for name in _UNKNOWNS if not given or name == "host_mw"]
    groups: dict[str, Constants] = {}
    for name, value in (dict.fromkeys(unknown, 1.0) | given).items():
        groups.setdefault(_group_of(name), {})[name] = value
    columns = {name: energies_of(programs, load_target(empty, group)) for name, group in groups.items()}
    names = [name for name, column in columns.items() if any(column)]
    shares = np.array([columns[name] for name in names], float).reshape(-1, len(programs)).T
    shares /= np.array(measured_uj)[:, None]
    is_given = np.array([groups[name].keys() <= given.keys() for name in names], bool)
    _require_determined(shares, is_given, names, len(set(programs)), target)
    constants = {
        field: float(f"{value * factor:.4g}")
        for name, factor in zip(names, _factors(shares, is_given), strict=True)
        for field, value in groups[name].items()
        if value
    }
    if target.energy:
        process = f"{target.energy.process.removesuffix(f', scaled by {_FITTED}')}, scaled by {_FITTED}"
        return load_target(target, {**constants, "energy.process": process}), constants
    if target.memory.external and "external" not in names:
        raise InputError("no measured model uses the external memory, so its energy cannot be fitted")
    return load_target(empty, {"energy.host_mw": None, **constants}), constants


def coefficients_of(target: Target) -> Constants:
    """The coefficients that energy is proportional to."""
    fields: dict[str, Any] = dict(dotted(target.energy.model_dump(), "energy.")) if target.energy else {}
    fields.pop("energy.sram_size_exponent", None)
    return {name: value for name, value in fields.items() if isinstance(value, int | float)}


def _group_of(field: str) -> str:
    if field.startswith(("energy.external_", "energy.memory.external.")):
        return "external"
    if field.endswith("pj_per_byte"):
        return "on-chip memory"
    if field.endswith(("_pj", "_pj_per_bit")):
        return "logic"
    return "host" if field == "energy.host_mw" else "static power"


def _require_determined(
    shares: np.ndarray, is_given: np.ndarray, names: list[str], models: int, target: Target
) -> None:
    """n unknowns fit any n figures, so those with no value to start from need one more than that."""
    if not names:
        raise InputError(f"every energy coefficient of {target.name} is 0, so none can be scaled")
    unknown = [name for name, known in zip(names, is_given, strict=True) if not known]
    columns = [*shares.T[~is_given], *([shares[:, is_given].sum(1)] if is_given.any() else [])]
    rank = np.linalg.matrix_rank(np.array([column / column.max() for column in columns]), tol=1e-6)
    if unknown and (models <= len(unknown) or rank < len(columns)):
        raise InputError(
            f"{target.name} has no energy coefficient for: {', '.join(unknown)}. A fit needs the energy of "
            f"at least {len(unknown) + 1} models that differ enough in their work, and has {models}. "
            "Measure more, give the coefficients in [energy], or leave the energy out"
        )


def _factors(shares: np.ndarray, is_given: np.ndarray) -> np.ndarray:
    """Minimise the relative errors. The search is in log space, so every factor stays positive."""
    means = shares.mean(0)
    start = 1 / np.where(is_given, means[is_given].sum(), means)

    def residuals(point: np.ndarray) -> np.ndarray:
        spread = point[is_given] - point[is_given].mean() if is_given.any() else point[:0]
        return np.concatenate([np.log(shares @ (start * np.exp(point))), _REGULARISATION * spread])

    return start * np.exp(optimize.least_squares(residuals, np.zeros(len(start)), bounds=(-15, 15)).x)
