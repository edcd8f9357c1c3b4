"""Fits each real chip's few unknown constants to ../shared/cycles/silicon.csv, and prints the errors.

A row's error "left out" comes from a fit that saw no row of the same network on that chip. The NPU's own
constants are those of its family, which tools/fit_timing.py fits without any of these rows.
"""

import argparse
import functools
import json
import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
import tomlkit
from fit_host import CYCLES, read_rows
from fit_timing import UNMEASURED, rounded, write_constants
from fit_timing_data import ROOT

import npu_sim
from npu_sim import files
from npu_sim.explore.fitting.least_squares import Constants, fit_constants
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Program
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.target.placement import holding
from npu_sim.target.validation import fingerprint

LEFT_OUT = ROOT / "tools" / "fit_chips_left_out.json"
"""The constants of each fit that left a network out, with which the tests repeat the published errors."""

_PAD, _QUANTIZE = (f"host.kernels.{kernel}.per_element" for kernel in ("pad", "quantize"))
# Memories start at the figures of the vendor's settings for Vela, and kernels at the library's guess for
# an elementwise one.
START: dict[str, Constants] = {
    "renesas-ra8p1": {"host.driver_overhead_us": 2, _QUANTIZE: 8},
    "nuvoton-m55m1": {"memory.sram.bytes_per_cycle": 8, "storage.hyperram.bytes_per_cycle": 1, _PAD: 8},
    "nxp-imx93": {
        "memory.external.bytes_per_cycle": 3.75,
        "memory.external.read_latency_cycles": 500,
        "host.driver_overhead_us": 100,
    },
    "alif-ensemble-he": {},
}
SCORED = ("A", "B")
"""Rows of grade C are too weak to fix a constant. They are only reported."""
# A vendor's figure is right to within a factor of about 2, but a kernel's start is a mere guess.
_REGULARISATION, _KERNEL_REGULARISATION = 0.05, 0.005


class Row(NamedTuple):
    id: str
    grade: str
    chip: str
    overrides: str
    file: str
    cycles: int
    is_npu_only: bool

    @property
    def network(self) -> str:
        return self.id.split("/")[2]

    def target(self, constants: Constants) -> npu_sim.Target:
        own = dict(each.split("=") for each in self.overrides.replace(";", " ").split())
        return npu_sim.load_target(npu_sim.load_target(_builtin(self.chip), constants), own)

    def error(self, constants: Constants) -> float:
        """Ours / measured - 1, as a user's estimate gives it."""
        return _cycles(self, self.target(constants)) / self.cycles - 1


@functools.cache
def _cycles(row: Row, target: npu_sim.Target) -> float:
    estimate = estimate_program(_program(row), target)
    return estimate.npu_cycles if row.is_npu_only else estimate.latency_ms * estimate.cycles_per_ms


_builtin = functools.cache(npu_sim.load_target)


@functools.cache
def _program(row: Row) -> Program:
    return npu_sim.Emulator(npu_sim.load(CYCLES / row.file), row.target({})).program


def silicon_rows() -> list[Row]:
    columns = ("id", "grade", "target", "overrides", "program")
    return [
        Row(*map(row.get, columns), int(row["cycles"]), row["metric"] == "NPU_ACTIVE")
        for row in read_rows("silicon.csv")
    ]


def fit(chip: str, rows: Sequence[Row]) -> Constants:
    start = START[chip]

    def residuals(constants: Constants) -> np.ndarray:
        errors = [math.log1p(row.error(constants)) for row in rows if row.grade in SCORED]
        for name, value in constants.items():
            weight = _KERNEL_REGULARISATION if name in (_PAD, _QUANTIZE) else _REGULARISATION
            errors.append(weight * math.log(max(value / start[name], 1e-3)))
        return np.array(errors)

    return rounded(fit_constants(residuals, start, step=0.1)) if start else {}


def read_left_out() -> dict[str, dict[str, Constants]]:
    """By chip, and by the network that was left out."""
    return json.loads(files.read_text(LEFT_OUT))["chips"]


def left_out_errors(rows: Sequence[Row], left_out: dict[str, dict[str, Constants]]) -> dict[Row, float]:
    """In percent."""
    return {row: 100 * row.error(left_out[row.chip][row.network]) for row in rows}


def validation_of(chip: str, errors: dict[Row, float]) -> dict[str, object]:
    scored = {row: error for row, error in errors.items() if row.grade in SCORED}
    own = {row: error for row, error in scored.items() if row.chip == chip}
    targets = (holding(row.target({}), _program(row).bytes_in(Memory.EXTERNAL)) for row in own)
    return {
        "fingerprint": " ".join(dict.fromkeys(map(fingerprint, targets))),
        "against": "silicon",
        "networks": len({row.network for row in own}),
        "median_error_percent": round(median(map(abs, own.values())), 1),
        "worst_error_percent": round(max(map(abs, own.values())), 1),
        "error_span_percent": [round(end(own.values()), 1) for end in (min, max)],
        "pooled_span_percent": [round(end(scored.values()), 1) for end in (min, max)],
        "unmeasured": list(UNMEASURED),
    }


def _write(fitted: dict[str, Constants], left_out: dict[str, dict[str, Constants]]) -> None:
    for chip, constants in fitted.items():
        own = {name: value for name, value in constants.items() if name not in (_PAD, _QUANTIZE)}
        write_constants({f"{chip}.toml:{name}": value for name, value in own.items()})
        for name in constants.keys() - own.keys():
            path = ROOT / "targets" / "hosts" / "cmsis-nn-m55.toml"
            library = tomlkit.parse(files.read_text(path))
            library[name.split(".")[2]]["per_element"] = constants[name]
            files.write_file(path, tomlkit.dumps(library))
    files.write_file(LEFT_OUT, json.dumps({"version": 1, "chips": left_out}, indent=1) + "\n")
    _builtin.cache_clear()
    errors = left_out_errors(silicon_rows(), left_out)
    for chip in fitted:
        path = ROOT / "targets" / f"{chip}.toml"
        document = tomlkit.parse(files.read_text(path))
        document["validation"] = validation_of(chip, errors)
        files.write_file(path, tomlkit.dumps(document))


def summary(errors: Sequence[float]) -> str:
    sizes = [abs(error) for error in errors]
    close = sum(size <= 15 for size in sizes)
    return f"median {median(sizes):.1f}%, worst {max(sizes):.1f}%, {close} of {len(sizes)} within 15%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the constants and errors into targets/")
    write = parser.parse_args().write
    if not CYCLES.is_dir():
        parser.error(f"the measurements are not at {CYCLES}")
    rows, fitted, left_out = silicon_rows(), {}, {}
    for chip in START:
        own = [row for row in rows if row.chip == chip]
        fitted[chip] = fit(chip, own)
        print(f"{chip}: {fitted[chip] or 'nothing is fitted'}", flush=True)
        left_out[chip] = {
            network: fit(chip, [row for row in own if row.network != network])
            for network in dict.fromkeys(row.network for row in own)
        }
    unseen = left_out_errors(rows, left_out)
    seen = {row: 100 * row.error(fitted[row.chip]) for row in rows}
    print(f"\n{'Row':52}Grade  Fitted  Left out")
    for row in rows:
        print(f"{row.id:52}{row.grade:>5} {seen[row]:+6.1f}% {unseen[row]:+8.1f}%")
    for grades in (SCORED, ("C",)):
        for title, errors in (("fitted on all rows", seen), ("each network left out", unseen)):
            chosen = [error for row, error in errors.items() if row.grade in grades]
            print(f"Grade {' and '.join(grades)}, {title}: {summary(chosen)}")
    if write:
        _write(fitted, left_out)


if __name__ == "__main__":
    main()
