"""A sweep's table and its Pareto front."""

import csv
import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import computed_field

from npu_sim import files
from npu_sim.model import PathLike
from npu_sim.serialization import Serializable

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SweepRow:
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
    """No other point for this model is as good in latency, MACs and SRAM, and better in one."""
    compiler: str | None = None
    vela_version: str | None = None


@dataclass(frozen=True)
class SweepResult(Serializable):
    fields: list[str]
    """The target fields that were set."""
    rows: list[SweepRow]
    version: int = FORMAT_VERSION

    @computed_field  # type: ignore[prop-decorator]
    @property
    def pareto_front(self) -> list[SweepRow]:
        return sorted((row for row in self.rows if row.pareto), key=lambda row: (row.model, _costs(row)))

    def write_csv(self, path: PathLike) -> None:
        text = io.StringIO()
        writer = csv.writer(text)
        figures = [
            name for name in SweepRow.__dataclass_fields__ if name not in ("model", "target", "settings")
        ]
        writer.writerow(map(files.spreadsheet_cell, ["model", "target", *self.fields, *figures, "version"]))
        for row in self.rows:
            cells = [row.model, row.target, *row.settings.values(), *(getattr(row, name) for name in figures)]
            writer.writerow(map(files.spreadsheet_cell, [*cells, FORMAT_VERSION]))
        files.write_file(Path(path), text.getvalue())


def with_pareto_marks(rows: list[SweepRow]) -> list[SweepRow]:
    fronts: dict[str, list[tuple[float, ...]]] = {row.model: [] for row in rows}
    # In lexicographic order, any point that dominates another comes before it.
    for row in sorted((row for row in rows if row.status == "ok"), key=_costs):
        costs = _costs(row)
        if not any(all(a <= b for a, b in zip(best, costs, strict=True)) for best in fronts[row.model]):
            fronts[row.model].append(costs)
    return [replace(row, pareto=row.status == "ok" and _costs(row) in fronts[row.model]) for row in rows]


def _costs(row: SweepRow) -> tuple[float, ...]:
    return row.latency_ms or 0, row.macs_per_cycle or 0, row.sram_bytes or 0
