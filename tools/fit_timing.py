"""Fits the timing constants that no document gives, and prints the error against measurements.

Each figure marked "left out" comes from a fit that saw no row of that row's model.
"""

import argparse
import functools
import json
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
import tomlkit
from fit_timing_data import ROOT, SHARED, Row, builtin, read_rows
from fit_timing_report import Result, print_report

import npu_sim
from npu_sim import files
from npu_sim.explore.fitting.least_squares import Constants, fit_constants
from npu_sim.machine.program import Call, Compute
from npu_sim.machine.timing.cost_cache import job_start_cycles
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.machine.timing.queues import simulate_queues
from npu_sim.target.validation import fingerprint

LEFT_OUT = ROOT / "tools" / "fit_timing_left_out.json"
"""The constants of each fit that left a model out, with which the tests repeat the published errors."""


@dataclass(frozen=True)
class FittedFile:
    """A file under targets/, and a pattern for the targets that inherit from it.

    Every fit begins at `start`, never at the values in the file.
    """

    file: str
    targets: str
    start: Constants


@dataclass(frozen=True)
class Group:
    """Files that are fitted together, on the rows of the first one's targets. Later ones override it."""

    name: str
    files: tuple[FittedFile, ...]

    @property
    def start(self) -> Constants:
        return {f"{each.file}:{field}": value for each in self.files for field, value in each.start.items()}

    def rows(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if re.match(self.files[0].targets, row["target"])]

    def target(self, row: Row, constants: Constants) -> npu_sim.Target:
        own = (each for each in self.files if re.match(each.targets, row["target"]))
        return row.target({field: constants[f"{each.file}:{field}"] for each in own for field in each.start})


_EITHER_FAMILY = {
    "npu.control.operation_cycles": 40,
    "npu.bus.latency_cycles": 20,
    "npu.bus.command_buffer_bytes": 256,
    "npu.buffers.input_pixel_cycles": 1,
}
_U55 = {
    "npu.control.slice_cycles": 16,
    "npu.bus.slice_fetch_cycles": 40,
    "npu.bus.weight_buffer_bytes": 2048,
    "npu.bus.record_buffer_bytes": 256,
    "npu.buffers.lead_slices": 2,
}
_U85 = {
    "npu.bus.record_lag": 0.3,
    "npu.bus.turnaround_cycles": 20,
    "npu.array.weight_load_cycles": 16,
    "npu.buffers.lead_slices": 1,
}
_WIDE_U85 = {"npu.buffers.input_pixel_cycles": 0.5}
GROUPS = (
    Group("ethos-u55", (FittedFile("families/ethos-u55.toml", "ethos-u[56]5", _EITHER_FAMILY | _U55),)),
    Group(
        "ethos-u85",
        (
            FittedFile("families/ethos-u85.toml", "ethos-u85", _EITHER_FAMILY | _U85),
            FittedFile("families/ethos-u85-wide.toml", "ethos-u85-(1024|2048)", _WIDE_U85),
        ),
    ),
)
# Coarse rows, and the many rows that vary one model, count for less.
WEIGHTS = {
    **dict.fromkeys(("fvp-ideal", "fpga-budget"), 0.7),
    "fvp-sweep": 0.5,
    "fpga-op": 0.4,
    **dict.fromkeys(("fvp-op", "fvp-op-ideal"), 0.1),
}
# The grid moves a layer's count by about 400 cycles, which is as much as a 2% error in this many.
LAYER_GRID_CYCLES = 20_000
# Rows scatter by about 3.5%, and a start is a guess to within a factor of 2: 0.035 / ln 2.
REGULARISATION = 0.05
THROTTLED = ("fvp", "fpga", "mlperf")
PLATFORMS = {"FVP": "Arm's FVP", "FPGA": "an FPGA", "silicon": "silicon"}
UNMEASURED = ("int16", "transpose", "resize", "matmul")


def predicted(row: Row, target: npu_sim.Target) -> tuple[float, np.ndarray]:
    """The row's own metric, and the cycles of its measured layers. Its program is one job for the NPU."""
    (call,) = row.program.commands
    assert isinstance(call, Call)
    timings, start = simulate_queues(call.program.commands, target), job_start_cycles(target)
    ends = [start + each.end for each in timings if isinstance(each.command, Compute)]
    driver = target.host.driver_overhead_us * target.npu.clock_mhz
    layers = np.diff([ends[layer.last_operation] for layer in row.layers], prepend=0)
    return start + max(each.end for each in timings) + driver, layers


def residuals(row: Row, target: npu_sim.Target) -> list[float]:
    total, layers = predicted(row, target)
    measured = np.array([layer.cycles for layer in row.layers])
    of_total = WEIGHTS.get(row["set"], 1) * np.log(total / row.cycles)
    return [of_total, *((layers - measured) / (measured + LAYER_GRID_CYCLES))]


def fit(group: Group, rows: Sequence[Row]) -> Constants:
    def errors(constants: Constants) -> np.ndarray:
        return np.concatenate([_residuals(row, group.target(row, rounded(constants))) for row in rows])

    return rounded(fit_constants(errors, group.start, step=0.2, regularisation=REGULARISATION))


# All of a group's fits take their first steps alike, and some constants do not reach every target.
_residuals = functools.lru_cache(1 << 13)(residuals)


def rounded(constants: Constants) -> Constants:
    return {
        name: round(value) if name.endswith("_bytes") else float(f"{value:.3g}")
        for name, value in constants.items()
    }


def cycles_of(estimate: npu_sim.Estimate, row: Row) -> float:
    return estimate.latency_ms * estimate.cycles_per_ms if row["kind"] == "silicon" else estimate.npu_cycles


def result_of(row: Row, fitted: npu_sim.Target, left_out: npu_sim.Target) -> Result:
    """The totals come from `estimate_program`, as a user's do."""
    estimate, unseen = (estimate_program(row.program, each) for each in (fitted, left_out))
    layers = {"fitted": predicted(row, fitted)[1], "left_out": predicted(row, left_out)[1]}
    return Result(row, estimate, cycles_of(estimate, row), cycles_of(unseen, row), layers)


def write_constants(constants: Constants) -> None:
    for name, value in constants.items():
        file, field = name.split(":")
        path, (*tables, key) = ROOT / "targets" / file, field.split(".")
        document = tomlkit.parse(files.read_text(path))
        table = functools.reduce(operator.getitem, tables, document)
        assert table[key].trivia.comment.startswith("# fitted"), f"{path} must mark {field} as fitted"
        table[key] = value
        files.write_file(path, tomlkit.dumps(document))


def read_left_out() -> dict[str, dict[str, Constants]]:
    """By group, and by the model that was left out."""
    return json.loads(files.read_text(LEFT_OUT))["groups"] if LEFT_OUT.exists() else {}


def write_left_out(group: Group, by_model: dict[str, Constants]) -> None:
    document = {"version": 1, "groups": read_left_out() | {group.name: by_model}}
    files.write_file(LEFT_OUT, json.dumps(document, indent=1) + "\n")


def write_validation(name: str, results: Sequence[Result]) -> None:
    """Five rows say little of the worst case, so the errors are those of all sizes of the same NPU."""
    throttled = [each for each in results if each.row["set"] in THROTTLED]
    own = [each.row for each in throttled if each.row["target"] == name]
    errors = [each.error("left_out") for each in throttled if each.row.family == own[0].family]
    validation = {
        "fingerprint": fingerprint(npu_sim.load_target(name)),
        "against": " and ".join(dict.fromkeys(PLATFORMS[row["kind"]] for row in own)),
        "networks": len({row.model for row in own}),
        "median_error_percent": round(median(map(abs, errors)), 1),
        "worst_error_percent": round(max(map(abs, errors)), 1),
        "error_span_percent": [round(min(errors), 1), round(max(errors), 1)],
        "unmeasured": list(UNMEASURED),
    }
    path = ROOT / "targets" / f"{name}.toml"
    document = tomlkit.parse(files.read_text(path))
    document["validation"] = validation
    files.write_file(path, tomlkit.dumps(document))


def cross_validate(group: Group, rows: Sequence[Row], write: bool) -> list[Result]:
    """Fits the group on all its rows, and then without each model in turn."""
    fitted, left_out = fit(group, rows), {}
    print(f"{group.name}: {', '.join(name.split(':')[1] for name in fitted)}")
    print(f"  all rows: {list(fitted.values())}", flush=True)
    for model in dict.fromkeys(row.model for row in rows):
        left_out[model] = fit(group, [row for row in rows if row.model != model])
        print(f"  without {model}: {list(left_out[model].values())}", flush=True)
    results = [
        result_of(row, group.target(row, fitted), group.target(row, left_out[row.model])) for row in rows
    ]
    if write:
        write_constants(fitted)
        write_left_out(group, left_out)
        for name in dict.fromkeys(row["target"] for row in rows):
            write_validation(name, results)
        builtin.cache_clear()
    return results


def main() -> None:
    names = [group.name for group in GROUPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the constants and errors into targets/")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="fit only these groups")
    options = parser.parse_args()
    if not (SHARED / "cycles").is_dir():
        parser.error(f"the measurements are not at {SHARED / 'cycles'}")
    rows, results = read_rows(), []
    for group in GROUPS:
        if group.name in options.only:
            results += cross_validate(group, group.rows(rows), options.write)
    print_report(sorted(results, key=lambda each: rows.index(each.row)))


if __name__ == "__main__":
    main()
