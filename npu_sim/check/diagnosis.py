"""Finds the arithmetic or datapath setting under which npu-sim reproduces values that differ from its own.

A runtime, an RTL dump and a board share one list of candidates. Each supplies only the replay that says
whether a candidate gives its values. To try another setting, add it to `_SETTINGS`. Faults that no setting
can state are in `mismatch/`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from npu_sim.errors import ModelError, TargetError, UnpredictableError
from npu_sim.fixedpoint.accumulator import Overflow
from npu_sim.fixedpoint.datapath import MAIN_ENGINE, Datapath
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.stages import PipelineStage, StageKind
from npu_sim.model import Model

_SETTINGS: tuple[dict[str, Any], ...] = (
    *({"rounding": rule} for rule in Rounding),
    {"overflow": Overflow.SATURATE},
    *({"table_entries": entries} for entries in (33, 65, 129, 257)),
    *({"float_ties": rule} for rule in Ties),
)
WIDEST_SUM = 48
USUAL_WIDTH_STEP = 4
"""Most registers are whole nibbles wide."""
_STAGE_ROUNDINGS = (Rounding.SINGLE, Rounding.TRUNCATE, Rounding.HALF_AWAY, Rounding.HALF_EVEN)


@dataclass(frozen=True, eq=False)
class Candidate:
    """One hypothesis: the model under a named arithmetic, or changed settings of the datapath."""

    name: str
    model: Model | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def option(self) -> str:
        """The command-line options that select it."""
        return f"--arithmetic {self.name}" if self.model else set_options(self.settings)

    def applied_to(self, datapath: Datapath) -> Datapath:
        """A setting is a field of the datapath, or the whole path in the target of a stage's field."""
        own = {name: value for name, value in self.settings.items() if "." not in name}
        changed = _with_stage_settings(dataclasses.replace(datapath, **own), MAIN_ENGINE, self.settings)
        engines = (
            dataclasses.replace(each, datapath=_with_stage_settings(each.datapath, each.name, self.settings))
            for each in changed.engines
        )
        return dataclasses.replace(changed, engines=tuple(engines))


def _path_of(engine: str, stage: PipelineStage) -> str:
    return f"{'' if engine == MAIN_ENGINE else f'engine.{engine}.'}datapath.stages.{stage.name}."


def _with_stage_settings(datapath: Datapath, engine: str, settings: Mapping[str, Any]) -> Datapath:
    def changed(stage: PipelineStage) -> PipelineStage:
        path = _path_of(engine, stage)
        own = {name.removeprefix(path): value for name, value in settings.items() if name.startswith(path)}
        return dataclasses.replace(stage, **own)

    return dataclasses.replace(datapath, stages=tuple(map(changed, datapath.stages)))


def set_options(settings: Mapping[str, object]) -> str:
    return " ".join(
        f"--set {'' if '.' in name else 'datapath.'}{name}={value}" for name, value in settings.items()
    )


def arithmetic_candidates(model: Model) -> list[Candidate]:
    """Each named arithmetic that can express the model."""
    found = []
    for name in model.arithmetics:
        with contextlib.suppress(ModelError):
            found.append(Candidate(name, model.with_arithmetic(name)))
    return found


def datapath_candidates(own: Datapath) -> list[Candidate]:
    """The usual hardware choices, each stage's other roundings, then each setting put back to its default."""
    resets = [{name: value} for name, value in vars(Datapath()).items() if name not in ("stages", "engines")]
    stages = [
        {f"{_path_of(engine, stage)}rounding": rule}
        for engine in [each.name for each in own.engines] or [MAIN_ENGINE]
        for stage in own.of_engine(engine).stages
        for rule in _STAGE_ROUNDINGS
        if stage.kind != StageKind.RELU
    ]
    return _candidates(own, (*_SETTINGS, *stages, *resets))


def width_candidates(own: Datapath, widest_sum: int, step: int = 1) -> list[Candidate]:
    """Every width of multiplier, and of accumulator up to `widest_sum`, that is a multiple of `step`."""
    widths, factors = (range(max(step, 2), most + 1, step) for most in (widest_sum, 31))
    accumulators = ({"accumulator_bits": bits, "overflow": rule} for rule in Overflow for bits in widths)
    return _candidates(own, (*({"multiplier_bits": bits} for bits in factors), *accumulators))


def _candidates(own: Datapath, changes: Sequence[dict[str, Any]]) -> list[Candidate]:
    named = {set_options(each).replace("--set ", ""): each for each in changes}
    found = []
    for name, settings in named.items():
        # Some settings rule others out, as saturation at each addition does a wrapping accumulator.
        with contextlib.suppress(TargetError):
            if (candidate := Candidate(name, settings=settings)).applied_to(own) != own:
                found.append(candidate)
    return found


def diagnose(candidates: Sequence[Candidate], reproduces: Callable[[Candidate], bool]) -> list[Candidate]:
    """The arithmetics that reproduce the values or, if none does, the datapath settings that do."""

    def holds(candidate: Candidate) -> bool:
        with contextlib.suppress(UnpredictableError):
            return reproduces(candidate)
        return False

    arithmetics = [each for each in candidates if each.model and holds(each)]
    return arithmetics or [each for each in candidates if not each.model and holds(each)]
