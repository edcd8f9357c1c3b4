"""A sweep's rows, its designs, and the budgets that they are held to."""

import csv
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, computed_field

from npu_sim import files
from npu_sim.errors import InputError
from npu_sim.model import PathLike
from npu_sim.serialization import Serializable
from npu_sim.target.loader import builtin_names, load_target
from npu_sim.target.schema import Target
from npu_sim.target.writer import save_target

FORMAT_VERSION = 1

Metric = Literal["latency_ms", "energy_uj", "area_mm2", "macs_per_cycle", "memory_bytes", "accuracy_loss"]
"""An attribute of a design, of which less is better."""


@dataclass(frozen=True)
class SweepRow:
    """One model on one design."""

    model: str
    target: str
    settings: dict[str, Any]
    status: Literal["ok", "does not fit", "failed"] = "ok"
    reason: str = ""
    latency_ms: float | None = None
    npu_cycles: int | None = None
    macs_per_cycle: int | None = None
    sram_bytes: int | None = None
    """The peak in use, summed over the on-chip memories, or, if the model does not fit, what it needs."""
    mac_use: float | None = None
    bound: str = ""
    pareto: bool = False
    """Whether its design is on the front."""
    compiler: str | None = None
    vela_version: str | None = None
    design: int = 0
    """The `number` of its design."""
    is_unbounded: bool = False
    """A loop depends on the data or a kernel is not timed, so latency and energy are lower bounds."""
    energy_uj: float | None = None
    energy_is_partial: bool = False
    """The host's energy is not known, so that `energy_uj` is only a lower bound."""
    area_mm2: float | None = None
    accuracy: float | None = None
    """Top-1 accuracy; without labels, the share of output values that the model's own arithmetic gives."""
    accuracy_loss: float | None = None
    """How far `accuracy` lies below that of the model's own arithmetic."""
    energy_causes: dict[str, float] | None = None
    energy_note: str = ""


@dataclass(frozen=True)
class Budgets:
    """What a design may take on each of the models."""

    latency_ms: float | None = None
    energy_uj: float | None = None
    area_mm2: float | None = None
    accuracy_loss: float | None = None

    def __post_init__(self) -> None:
        for name, limit in self.limits.items():
            if name == "accuracy_loss":
                if not 0 <= limit <= 1:
                    raise InputError(f"the accuracy loss is a fraction from 0 to 1, not {limit}")
            elif not limit > 0:
                raise InputError(f"the budget for {name} must be above 0, not {limit}")

    @property
    def limits(self) -> dict[Any, float]:
        """The budgets that were given, by the figure that they limit."""
        return {name: limit for name, limit in vars(self).items() if limit is not None}


@dataclass(frozen=True)
class Miss:
    """A budget that a design is not shown to meet."""

    figure: Metric
    limit: float
    value: float | None
    """None if the figure is not known. A value within the limit is only a lower bound."""
    model: str = ""
    """The model that is furthest over. Area has none."""
    cause: str = ""
    """The largest share of that model's latency or energy."""


@dataclass(frozen=True)
class Design:
    """Provisioned hardware. Each figure is that of the model which does worst in it."""

    number: int
    """Its position in the whole grid."""
    target: str
    settings: dict[str, Any]
    base: Annotated[Target, Field(exclude=True)] = field(repr=False)
    """The target that `settings` change."""
    reason: str = ""
    """Why it has no score: a model fails, does not fit or has no bound on its latency."""
    latency_ms: float | None = None
    energy_uj: float | None = None
    energy_is_partial: bool = False
    area_mm2: float | None = None
    macs_per_cycle: int | None = None
    memory_bytes: int | None = None
    """The sizes of all the on-chip memories, whether used or not."""
    accuracy: float | None = None
    accuracy_loss: float | None = None
    misses: tuple[Miss, ...] = ()
    pareto: bool = False
    """No design is as good on every axis and better on one. Of designs that tie, only one is marked."""

    @property
    def meets_budgets(self) -> bool:
        return not self.reason and not self.misses

    def as_target(self) -> Target:
        changes = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        described = {"description": f"{self.target} with {changes}"} if changes else {}
        return load_target(self.base, described | self.settings)

    def write_target(self, path: PathLike) -> None:
        is_builtin = self.target in builtin_names() and load_target(self.target) == self.base
        save_target(self.as_target(), Path(path), self.target if is_builtin else "")


@dataclass(frozen=True)
class SweepResult(Serializable):
    fields: list[str]
    """The target fields that were set."""
    rows: list[SweepRow]
    version: int = FORMAT_VERSION
    designs: list[Design] = field(default_factory=list)
    """Those that were estimated, in the grid's order."""
    grid_size: int = 0
    """The designs in the grid. A search estimates fewer."""
    axes: tuple[Metric, ...] = ()
    """What the front is over. MACs and memory stand in for an area that is not known."""
    budgets: Budgets = Budgets()
    best: Design | None = None
    """The cheapest design that meets the budgets, if there are any."""
    nearest: Design | None = None
    """If none meets them, the one whose worst excess is the least."""
    notes: tuple[str, ...] = ()

    @property
    def front(self) -> list[Design]:
        """The designs on the Pareto front, fastest first."""
        return sorted((each for each in self.designs if each.pareto), key=lambda each: each.latency_ms or 0)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def pareto_front(self) -> list[SweepRow]:
        """The rows of the designs on the front, by model and then fastest first."""
        rows = (row for row in self.rows if row.pareto)
        return sorted(rows, key=lambda row: (row.model, row.latency_ms or 0))

    def rows_of(self, design: Design) -> list[SweepRow]:
        return [row for row in self.rows if row.design == design.number]

    def write_csv(self, path: PathLike) -> None:
        text = io.StringIO()
        writer = csv.writer(text)
        apart = ("model", "target", "settings", "energy_causes", "energy_note")
        figures = [name for name in SweepRow.__dataclass_fields__ if name not in apart]
        writer.writerow(map(files.spreadsheet_cell, ["model", "target", *self.fields, *figures, "version"]))
        for row in self.rows:
            cells = [row.model, row.target, *row.settings.values(), *(getattr(row, name) for name in figures)]
            writer.writerow(map(files.spreadsheet_cell, [*cells, FORMAT_VERSION]))
        files.write_file(Path(path), text.getvalue())
