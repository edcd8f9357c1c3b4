"""Subset selection: finds and fits the fewest memory and overhead constants that explain measurements."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_sim.emulator import Emulator, compiler_for
from npu_sim.errors import InputError
from npu_sim.explore.fitting.least_squares import Constants, fit_constants
from npu_sim.explore.fitting.measurements import Measurement
from npu_sim.machine.program import Program
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.model import Model
from npu_sim.target.loader import load_target
from npu_sim.target.messages import suggestion
from npu_sim.target.schema import Target

_DRIVER = "host.driver_overhead_us"
# What may be fitted, likeliest first, each with the least and the greatest value that is tried.
FITTABLE = {
    "memory.external.bytes_per_cycle": (0.02, 256.0),
    _DRIVER: (0.0, 100_000.0),
    "memory.sram.bytes_per_cycle": (0.25, 1024.0),
    "npu.control.operation_cycles": (0.0, 100_000.0),
    "memory.external.read_latency_cycles": (0.0, 10_000.0),
}
_SCAN_POINTS = 8
_MOST_FITTED = 3
_REPLANS = 3
_CLOSE_ENOUGH = 0.002
"""The search stops at this root-mean-square relative error, which is within measurement noise."""
_WORTH_A_CONSTANT = 0.5
"""One more constant is accepted only if it cuts the error to this fraction."""


class _Compilation(NamedTuple):
    model: Model
    compiler: str


def value_of(target: Target, name: str) -> float:
    value: Any = functools.reduce(getattr, name.split("."), target)
    return float(value)


class ConstantSearch:
    def __init__(self, base: Target, measured: Sequence[Measurement], models: Sequence[Model]) -> None:
        self._base = base
        self._figures = [
            (_Compilation(model, compiler_for(model, base, each.compiler)), name)
            for model, each in zip(models, measured, strict=True)
            for name in each.figures
        ]
        self._wanted = np.array([value for each in measured for value in each.figures.values()], float)
        self.vela_version: str | None = None
        self._plans: dict[tuple, dict[_Compilation, Program]] = {}
        self._predicted: dict[tuple, np.ndarray] = {}
        if not self.predictions({}).all():
            raise InputError(f"a model that was measured takes no time on the NPU of {base.name}")

    @property
    def compilers(self) -> list[str]:
        """The compiler of the program behind each measured figure."""
        return [build.compiler for build, _ in self._figures]

    def solve(self, fields: Sequence[str]) -> Constants:
        candidates = self._candidates(fields)
        if fields:
            return self._refit_with_recompiling(self._fit(fields, {}), {})
        best: Constants = {}
        pool = list(itertools.combinations(candidates, 1))
        # n constants fit any n figures, so more than two constants need one more figure than that.
        figures = len(set(self._figures))
        for _ in range(min(_MOST_FITTED, figures, max(figures - 1, 2))):
            if self._error(best) < _CLOSE_ENOUGH or not pool:
                break
            fits = [self._fit(names, best) for names in pool]
            fits.sort(key=lambda fit: max(self._error(fit, best), _CLOSE_ENOUGH / 2))
            found = self._refit_with_recompiling(fits[0], best)
            if self._error(found) < _WORTH_A_CONSTANT * self._error(best):
                best = found
            larger = itertools.combinations(candidates, len(found) + 1)
            pool = [names for names in larger if len(found) == 1 or set(found) < set(names)]
        return best

    def predictions(self, constants: Constants, planned_for: Constants | None = None) -> np.ndarray:
        """The figures under `constants`, of programs compiled for `planned_for` (by default the same)."""
        plan = _key(constants if planned_for is None else planned_for, without=_DRIVER)
        key = _key(constants, without=_DRIVER), plan
        if key not in self._predicted:
            self._predicted[key] = self._figures_of(*key)
        fixed, per_microsecond = self._predicted[key]
        return fixed + per_microsecond * constants.get(_DRIVER, self._base.host.driver_overhead_us)

    def _figures_of(self, constants: tuple, plan: tuple) -> np.ndarray:
        """The figures without the driver, and what each microsecond of its overhead adds to them."""
        target = load_target(self._base, {**dict(constants), _DRIVER: 1})
        estimates = {
            build: estimate_program(program, target) for build, program in self._programs(plan).items()
        }
        figures = np.array([getattr(estimates[build], name) for build, name in self._figures])
        driver = np.array(
            [estimates[build].driver_ms * (name == "latency_ms") for build, name in self._figures]
        )
        return np.array([figures - driver, driver])

    def _programs(self, plan: tuple) -> dict[_Compilation, Program]:
        """Only our own compiler recompiles. Vela's program is the one measured, whatever the constants."""
        if plan not in self._plans:
            target = load_target(self._base, dict(plan))
            programs = {}
            for build in dict.fromkeys(build for build, _ in self._figures):
                if plan and build.compiler == "vela":
                    programs[build] = self._plans[()][build]
                else:
                    emulator = Emulator(build.model, target, build.compiler)
                    programs[build] = emulator.program
                    self.vela_version = self.vela_version or emulator.vela_version
            self._plans[plan] = programs
        return self._plans[plan]

    def _candidates(self, fields: Sequence[str]) -> list[str]:
        possible = [name for name in FITTABLE if self._base.memory.external or "external" not in name]
        for name in fields:
            if name not in possible:
                raise InputError(
                    f"cannot fit '{name}'{suggestion(name, possible)} Choose from: {', '.join(possible)}"
                )
        if all(name != "latency_ms" for _, name in self._figures):
            if _DRIVER in fields:
                raise InputError(f"fitting {_DRIVER} needs a measurement of latency_ms")
            possible.remove(_DRIVER)
        if len(fields) > (figures := len(set(self._figures))):
            raise InputError(f"{len(fields)} constants cannot be fitted to {figures} measured figures")
        return possible

    def _fit(self, names: Sequence[str], planned_for: Constants) -> Constants:
        """A memory that is not the bottleneck has zero gradient, so a coarse scan comes first."""
        constants = {name: value_of(self._base, name) for name in names}
        for name in names:
            low, high = FITTABLE[name]
            values = [constants[name], *np.geomspace(low or 1, high, _SCAN_POINTS).tolist()]
            trials = (constants | {name: value} for value in values)
            constants = min(trials, key=lambda trial: self._error(trial, planned_for))
        return self._refined(constants, planned_for)

    def _refit_with_recompiling(self, constants: Constants, planned_for: Constants) -> Constants:
        """Our compiler's schedule depends on the constants, so alternate between compiling and fitting."""
        tried = [constants]
        for _ in range(_REPLANS):
            replanned, fitted = self.predictions(constants), self.predictions(constants, planned_for)
            if np.allclose(replanned, fitted, rtol=_CLOSE_ENOUGH / 2, atol=0):
                break
            constants, planned_for = self._refined(constants, constants), constants
            tried.append(constants)
        return min(tried, key=self._error)

    def _refined(self, start: Constants, planned_for: Constants) -> Constants:
        return dict(_key(fit_constants(lambda trial: self._residuals(trial, planned_for), start, step=0.05)))

    def _residuals(self, constants: Constants, planned_for: Constants | None) -> np.ndarray:
        return np.log(self.predictions(constants, planned_for) / self._wanted)

    def _error(self, constants: Constants, planned_for: Constants | None = None) -> float:
        return float(np.sqrt(np.mean(self._residuals(constants, planned_for) ** 2)))


def _key(constants: Constants, without: str = "") -> tuple[tuple[str, float], ...]:
    """The constants clipped to their ranges, and rounded to the four digits that a target file gets."""
    kept = [name for name in FITTABLE if name in constants and name != without]
    return tuple((name, float(f"{np.clip(constants[name], *FITTABLE[name]):.4g}")) for name in kept)
