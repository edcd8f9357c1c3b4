"""The tables of error that fit_timing.py prints."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from fit_timing_data import Row

import npu_sim
from npu_sim.cli.output import show
from npu_sim.report.tables import table

_COLUMNS = {
    "vela": "Vela 5.2.0",
    "fitted": "Ours, all rows",
    "left_out": "Ours, left out",
}
_NEAR_PERCENT = 15
_LONG_LAYER_CYCLES = 10_000


@dataclass(frozen=True)
class Result:
    row: Row
    estimate: npu_sim.Estimate
    fitted: float
    left_out: float
    layers: Mapping[str, Iterable[float]]
    """For "fitted" and "left_out", the cycles of the row's measured layers."""

    @property
    def vela(self) -> float | None:
        return float(self.row["vela_estimate"]) if self.row["vela_estimate"] else None

    def error(self, column: str) -> float:
        return 100 * (getattr(self, column) / self.row.cycles - 1)

    def layer_errors(self, column: str) -> list[float]:
        """Shorter layers are left out, because the counter's grid is too coarse for them."""
        pairs = zip(self.layers[column], self.row.layers, strict=True)
        return [100 * (ours / each.cycles - 1) for ours, each in pairs if each.cycles >= _LONG_LAYER_CYCLES]


def _in_sets(*sets: str, family: str = "") -> Callable[[Row], bool]:
    return lambda row: row["set"] in sets and row.family.startswith(family)


_SELECTIONS = {
    "Networks, FVP and FPGA": _in_sets("fvp", "fpga"),
    **{f"  of them {name.upper()}": _in_sets("fvp", "fpga", family=name) for name in ("u55", "u65", "u85")},
    "Networks, ideal memory": _in_sets("fvp-ideal"),
    "Networks, small SRAM": lambda row: row["set"] == "fpga-budget" and row.model != "operators",
    "Networks, swept memory": _in_sets("fvp-sweep"),
    "Networks, RA8P1 silicon": _in_sets("mlperf"),
    "Operators, FPGA": lambda row: row["set"].startswith("fpga") and row.model == "operators",
    "Operators, FVP (coarse)": _in_sets("fvp-op"),
    "Operators, ideal (coarse)": _in_sets("fvp-op-ideal"),
}


def print_report(results: Sequence[Result]) -> None:
    networks = [
        (
            each.row["id"],
            f"{each.row.cycles:,}",
            *(f"{each.error(c):+.1f}" if getattr(each, c) else "" for c in _COLUMNS),
        )
        for each in results
        if each.row.model != "operators"
    ]
    show("", "Error in %", table(("Row", "Cycles", *_COLUMNS.values()), networks, ("Row",)))
    summary = []
    for name, selects in _SELECTIONS.items():
        chosen = [each for each in results if selects(each.row)]
        errors = ([each.error(column) for each in chosen if getattr(each, column)] for column in _COLUMNS)
        summary.append((name, len(chosen), *map(_summary, errors)))
    layers = [[error for each in results for error in each.layer_errors(c)] for c in ("fitted", "left_out")]
    summary.append(
        (f"Layers of {_LONG_LAYER_CYCLES:,} cycles or more", len(layers[0]), "", *map(_summary, layers))
    )
    beats = [error for each in results for error in _beat_errors(each)]
    summary.append(("Bus beat counters", len(beats), "", _summary(beats), ""))
    title = f"Absolute error in %: median / worst (rows within {_NEAR_PERCENT}%)"
    show("", title, table(("Rows", "Count", *_COLUMNS.values()), summary, ("Rows",)))


def _summary(errors: Sequence[float]) -> str:
    sizes = [abs(error) for error in errors]
    return (
        f"{median(sizes):.1f} / {max(sizes):.1f} ({sum(size <= _NEAR_PERCENT for size in sizes)})"
        if sizes
        else ""
    )


def _beat_errors(result: Result) -> list[float]:
    """No fitted constant changes the traffic."""
    beat_bytes = result.row.target({}).memory.sram.beat_bytes
    ours = {
        f"{name}_{way}_beats": moved[memory] / beat_bytes
        for name, memory in (("sram", "sram"), ("ext", "external"))
        for way, moved in (("rd", result.estimate.bytes_read), ("wr", result.estimate.bytes_written))
    }
    return [
        100 * (beats / int(result.row[name]) - 1)
        for name, beats in ours.items()
        if int(result.row[name] or 0)
    ]
