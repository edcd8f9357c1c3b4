"""Fits the timing constants that no document gives, and prints the error against measurements.

Each figure marked "left out" comes from a fit that saw no row of that row's model.
"""

import argparse
import functools
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
import tomlkit
from fit_timing_data import ROOT, SHARED, Row, read_rows
from fit_timing_report import Result, print_report

import npu_sim
from npu_sim import files
from npu_sim.explore.fitting.least_squares import Constants, fit_constants
from npu_sim.machine.timing.cost_cache import job_start_cycles
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.machine.timing.queues import count_cycles
from npu_sim.target.validation import fingerprint


@dataclass(frozen=True)
class Group:
    """Targets that share constants. Every fit begins at `start`, never at the values in the file."""

    file: str
    targets: str
    start: Constants


GROUPS = (
    Group(
        "families/ethos-u55.toml",
        "ethos-u[56]5",
        {
            "npu.control.operation_cycles": 40,
            "npu.control.slice_cycles": 16,
            "npu.bus.latency_cycles": 20,
            "npu.bus.slice_fetch_cycles": 40,
            "npu.bus.command_buffer_bytes": 256,
            "npu.bus.weight_buffer_bytes": 2048,
        },
    ),
    Group(
        "families/ethos-u85.toml",
        "ethos-u85",
        {
            "npu.control.operation_cycles": 40,
            "npu.control.slice_cycles": 16,
            "npu.bus.latency_cycles": 20,
            "npu.bus.turnaround_cycles": 20,
            "npu.bus.command_buffer_bytes": 256,
        },
    ),
    Group("renesas-ra8p1.toml", "renesas", {"host.driver_overhead_us": 5}),
)
# Coarse rows, and the many rows that vary one model, count for less.
WEIGHTS = {"fvp-ideal": 0.7, "fvp-sweep": 0.5, "fpga-op": 0.4, "fvp-op": 0.1, "fvp-op-ideal": 0.1}
# Rows scatter by about 3.5%, and a start is a guess to within a factor of 2: 0.035 / ln 2.
REGULARISATION = 0.05
THROTTLED = ("fvp", "fpga", "mlperf")
PLATFORMS = {"FVP": "Arm's FVP", "FPGA": "an FPGA", "silicon": "silicon"}


def predicted(row: Row, constants: Constants) -> float:
    """The row's own metric. Every measured program is one job, with nothing on the host."""
    target = row.target(constants)
    driver = target.host.driver_overhead_us * target.npu.clock_mhz
    return count_cycles(row.program.commands, target) + job_start_cycles(target) + driver


def fit(rows: Sequence[Row], start: Constants) -> Constants:
    weights = np.array([WEIGHTS.get(row["set"], 1) for row in rows])
    measured = np.array([row.cycles for row in rows])

    def residuals(constants: Constants) -> np.ndarray:
        return weights * np.log([predicted(row, rounded(constants)) for row in rows] / measured)

    return rounded(fit_constants(residuals, start, step=0.2, regularisation=REGULARISATION))


def rounded(constants: Constants) -> Constants:
    return {
        name: round(value) if name.endswith("_bytes") else round(value, 1)
        for name, value in constants.items()
    }


def cycles_of(estimate: npu_sim.Estimate, row: Row) -> float:
    return estimate.latency_ms * estimate.cycles_per_ms if row["kind"] == "silicon" else estimate.npu_cycles


def result_of(row: Row, fitted: Constants, left_out: Constants) -> Result:
    """These figures come from `estimate_program`, as a user's do."""
    estimate, unseen = (estimate_program(row.program, row.target(each)) for each in (fitted, left_out))
    return Result(row, estimate, cycles_of(estimate, row), cycles_of(unseen, row))


def write_constants(group: Group, constants: Constants) -> None:
    path = ROOT / "targets" / group.file
    document = tomlkit.parse(files.read_text(path))
    for name, value in constants.items():
        *tables, key = name.split(".")
        table = functools.reduce(operator.getitem, tables, document)
        assert table[key].trivia.comment.startswith("# fitted"), f"{path} must mark {name} as fitted"
        table[key] = value
    files.write_file(path, tomlkit.dumps(document))


def write_validation(name: str, results: Iterable[Result]) -> None:
    own = [each for each in results if each.row["target"] == name and each.row["set"] in THROTTLED]
    errors = [abs(each.error("left_out")) for each in own]
    validation = {
        "fingerprint": fingerprint(npu_sim.load_target(name)),
        "against": " and ".join(dict.fromkeys(PLATFORMS[each.row["kind"]] for each in own)),
        "networks": len({each.row.model for each in own}),
        "median_error_percent": round(median(errors), 1),
        "worst_error_percent": round(max(errors), 1),
    }
    path = ROOT / "targets" / f"{name}.toml"
    document = tomlkit.parse(files.read_text(path))
    document["validation"] = validation
    files.write_file(path, tomlkit.dumps(document))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the constants and errors into targets/")
    options = parser.parse_args()
    if not (SHARED / "cycles").is_dir():
        parser.error(f"the measurements are not at {SHARED / 'cycles'}")
    rows, results = read_rows(), []
    for group in GROUPS:
        own = [row for row in rows if re.match(group.targets, row["target"])]
        fitted = fit(own, group.start)
        print(f"{group.file}\n  all rows: {fitted}", flush=True)
        if options.write:
            write_constants(group, fitted)
        for model in dict.fromkeys(row.model for row in own):
            left_out = fit([row for row in own if row.model != model], group.start)
            print(f"  without {model}: {left_out}", flush=True)
            results += [result_of(row, fitted, left_out) for row in own if row.model == model]
    print_report(sorted(results, key=lambda each: rows.index(each.row)))
    if options.write:
        for name in dict.fromkeys(row["target"] for row in rows):
            write_validation(name, results)


if __name__ == "__main__":
    main()
