"""The `calibrate` function: fits a target's timing and energy constants to a user's measurements."""

import functools
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, PlainSerializer, computed_field

from npu_sim import files
from npu_sim.emulator import Emulator, TargetLike, compiler_for, default_target
from npu_sim.errors import InputError
from npu_sim.explore.fitting.energy import coefficients_of, energies_of, fit_energy
from npu_sim.explore.fitting.least_squares import Constants
from npu_sim.explore.fitting.measurements import Measurement, read_measurements
from npu_sim.explore.fitting.search import ConstantSearch, value_of
from npu_sim.model import Model, load
from npu_sim.serialization import Serializable
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target
from npu_sim.target.validation import fingerprint
from npu_sim.target.writer import save_target

FORMAT_VERSION = 1


@dataclass(frozen=True)
class FittedFigure:
    model: str
    figure: str
    """One of "npu_cycles", "latency_ms" and "energy_uj"."""
    measured: float
    before: float | None
    """None for an energy that the base target could not estimate."""
    after: float
    compiler: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def error_percent(self) -> float:
        return 100 * (self.after / self.measured - 1)


@dataclass(frozen=True)
class TargetFit(Serializable):
    target: Annotated[Target, Field(exclude=True)]
    base: Annotated[Target, PlainSerializer(lambda target: target.name)]
    constants: Constants
    """The fitted fields. It is empty if the base target explains the measurements as it is."""
    before: Constants
    """The same fields' values in the base target, where it has them."""
    comparisons: tuple[FittedFigure, ...]
    vela_version: str | None = None
    sources: Annotated[tuple[Path, ...], Field(exclude=True)] = ()
    """The files that were read."""
    version: int = FORMAT_VERSION

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a target file. The target takes the file's name."""
        files.reserve_outputs([path], self.sources)
        save_target(self.target, Path(path), self.base.name, fitted=self.constants)


def calibrate(
    measurements: Iterable[Measurement | str | os.PathLike[str]] | str | os.PathLike[str],
    target: TargetLike | None = None,
    fields: Sequence[str] = (),
) -> TargetFit:
    """Fit `target` to measurements, or to files of them. `fields` names what to fit, in place of a search."""
    given = [measurements] if isinstance(measurements, str | os.PathLike | Measurement) else measurements
    with files.job() as job:
        measured = [
            one
            for each in given
            for one in ([each] if isinstance(each, Measurement) else read_measurements(each))
        ]
        if not measured:
            raise InputError("calibration needs at least one measurement")
        loaded = functools.cache(load)
        models = [m.model if isinstance(m.model, Model) else loaded(Path(m.model)) for m in measured]
        base = load_target(target or default_target(models[0]))
    sources = (*job.sources, *(path for model in models for path in model.sources))
    fit = TargetFit(load_target(base, {"name": f"{base.name}-calibrated"}), base, {}, {}, (), sources=sources)
    if fields and not any(each.figures for each in measured):
        raise InputError(f"fitting {fields[0]} needs a measurement of npu_cycles or latency_ms")
    return _with_energy(_with_timing(fit, measured, models, fields), measured, models)


def _with_timing(
    fit: TargetFit, measured: Sequence[Measurement], models: Sequence[Model], fields: Sequence[str]
) -> TargetFit:
    if not any(each.figures for each in measured):
        return fit
    base = fit.base
    search = ConstantSearch(base, measured, models)
    before = search.predictions({})
    constants = search.solve(list(dict.fromkeys(fields)))
    labels = [
        (str(model.path or model.name), *figure)
        for each, model in zip(measured, models, strict=True)
        for figure in each.figures.items()
    ]
    after = search.predictions(constants).tolist()
    figures = zip(labels, before.tolist(), after, search.compilers, strict=True)
    comparisons = tuple(
        FittedFigure(name, figure, float(value), old, new, compiler)
        for (name, figure, value), old, new, compiler in figures
    )
    fitted = _with_validation(load_target(base, constants), comparisons)
    unfitted = {name: value_of(base, name) for name in constants}
    return TargetFit(fitted, base, constants, unfitted, comparisons, search.vela_version, fit.sources)


def _with_energy(fit: TargetFit, measured: Sequence[Measurement], models: Sequence[Model]) -> TargetFit:
    """Energy comes after timing, since static power is drawn for as long as an inference takes."""

    @functools.cache
    def build(model: Model, compiler: str | None) -> Emulator:
        # Vela's program is the one that was measured, whatever the fitted constants.
        is_velas = compiler_for(model, fit.base, compiler) == "vela"
        return Emulator(model, fit.base if is_velas else fit.target, compiler)

    cases = [
        (model, build(model, each.compiler), float(each.energy_uj))
        for each, model in zip(measured, models, strict=True)
        if each.energy_uj is not None
    ]
    if not cases:
        return fit
    programs = [emulator.program for _, emulator, _ in cases]
    target, constants = fit_energy(fit.target, programs, [energy for _, _, energy in cases])
    figures = zip(cases, energies_of(programs, fit.base), energies_of(programs, target), strict=True)
    comparisons = [
        FittedFigure(str(model.path or model.name), "energy_uj", energy, old, new or 0, emulator.compiler)
        for (model, emulator, energy), old, new in figures
    ]
    unfitted = {name: value for name, value in coefficients_of(fit.base).items() if name in constants}
    return replace(
        fit,
        target=target,
        constants=fit.constants | constants,
        before=fit.before | unfitted,
        comparisons=(*fit.comparisons, *comparisons),
        vela_version=fit.vela_version or cases[0][1].vela_version,
    )


def _with_validation(target: Target, comparisons: Sequence[FittedFigure]) -> Target:
    errors = [abs(each.error_percent) for each in comparisons]
    validation = {
        "fingerprint": fingerprint(target),
        "against": "the user's measurements",
        "networks": len({each.model for each in comparisons}),
        "layers": None,
        "held_out": False,
        "median_error_percent": round(statistics.median(errors), 1),
        "worst_error_percent": round(max(errors), 1),
        "own_compiler_error_percent": None,
    }
    return load_target(target, {"name": f"{target.name}-calibrated", "validation": validation})
