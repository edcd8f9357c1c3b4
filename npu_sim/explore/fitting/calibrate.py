"""Calibrates a target with a user's own measurements."""

import functools
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from npu_sim import files
from npu_sim.emulator import TargetLike, default_target
from npu_sim.errors import InputError
from npu_sim.explore.fitting.fitting import Constants
from npu_sim.explore.fitting.measurements import Measurement, read_measurements
from npu_sim.explore.fitting.search import Search, value_of
from npu_sim.model import Model, load
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target
from npu_sim.target.validation import fingerprint
from npu_sim.target.writer import save_target

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Comparison:
    model: str
    figure: str
    """Either "npu_cycles" or "latency_ms"."""
    measured: float
    before: float
    after: float
    compiler: str

    @property
    def error_percent(self) -> float:
        return 100 * (self.after / self.measured - 1)


@dataclass(frozen=True)
class Calibration:
    target: Target
    base: Target
    constants: Constants
    """The fitted fields. It is empty if the base target explains the measurements as it is."""
    comparisons: tuple[Comparison, ...]
    vela_version: str | None = None
    sources: tuple[Path, ...] = ()
    """The files that were read."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a target file. The target takes the file's name."""
        files.reserve_outputs([path], self.sources)
        save_target(self.target, Path(path), self.base.name, fitted=self.constants)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "base": self.base.name,
            "vela_version": self.vela_version,
            "constants": dict(self.constants),
            "before": {name: value_of(self.base, name) for name in self.constants},
            "comparisons": [
                asdict(each) | {"error_percent": each.error_percent} for each in self.comparisons
            ],
        }


def calibrate(
    measurements: Iterable[Measurement | str | os.PathLike[str]] | str | os.PathLike[str],
    target: TargetLike | None = None,
    fields: Sequence[str] = (),
) -> Calibration:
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
    search = Search(base, measured, models)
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
        Comparison(name, figure, float(value), old, new, compiler)
        for (name, figure, value), old, new, compiler in figures
    )
    fitted = _stamped(load_target(base, constants), comparisons)
    return Calibration(fitted, base, constants, comparisons, search.vela_version, sources)


def _stamped(target: Target, comparisons: Sequence[Comparison]) -> Target:
    errors = [abs(each.error_percent) for each in comparisons]
    validation = {
        "fingerprint": fingerprint(target),
        "against": "the user's measurements",
        "networks": len({each.model for each in comparisons}),
        "held_out": False,
        "median_error_percent": round(statistics.median(errors), 1),
        "worst_error_percent": round(max(errors), 1),
        "own_compiler_error_percent": None,
    }
    return load_target(target, {"name": f"{target.name}-calibrated", "validation": validation})
