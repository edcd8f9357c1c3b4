"""Runs layers that were recorded from NVDLA's RTL on the shipped targets.

    python tools/nvdla.py FOLDER OUT

FOLDER holds layers.csv, with a row for each case, configuration and memory, and cases/<case>.npz, with the
case's registers and tensors. This script only copies those into a LayerBuilder. It writes OUT/<case>.npy and
OUT/cycles.csv, and compares them with whatever results FOLDER has. The exit status is 1 if any bits differ.
"""

import argparse
import csv
import fnmatch
import functools
import hashlib
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import npu_sim

TARGETS = {"nv_small": "nvdla-small", "nv_small_256": "nvdla-small-256", "nv_full": "nvdla-full"}
COLUMNS = ("configuration", "case", "latency", "beat_period", "cycles")
FIXED_BANK_GROUPS = ("banks", "bands")
POOL_FUNCTIONS = {"avg": "average", "max": "max", "min": "min"}
TABLE_POSITIONS = {"large": 0, "small": 1}

Row = Mapping[str, str]


@dataclass(frozen=True)
class Case:
    registers: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @classmethod
    def read(cls, path: Path) -> "Case":
        with np.load(path) as file:
            return cls(json.loads(str(file["params"])), {name: file[name] for name in file.files})

    def state(self, target: npu_sim.Target) -> tuple[npu_sim.Model, dict[str, np.ndarray]]:
        """The case as a model in the target's stages, and that model's inputs."""
        registers, x = self.registers, self.arrays["x"]
        kind = registers["kind"]
        if kind == "accumulate":
            inputs = {"x": np.column_stack([self.arrays["start"], x])}
            layer = npu_sim.LayerBuilder(target, inputs["x"].shape, "int48")
            return layer.add_up().stage("acc", shift=registers["acc_shift"]).model(), inputs
        inputs, layer = {"x": x[None]}, npu_sim.LayerBuilder(target, (1, *x.shape), x.dtype)
        if kind == "conv":
            dilation = registers["dy"], registers["dx"]
            layer.convolve(self.arrays["w"], dilation=dilation, **window(registers))
            layer.stage("acc", shift=registers["acc_shift"])
        if kind in ("conv", "sdp"):
            self._output_unit(layer, inputs)
        if kind == "lut":
            layer.stage("in", dtype="int16", **self._converter("in"))
            layer.stage("lut", tables=[self._table()])
            layer.stage("out", dtype="int8", **self._converter("out"))
        if pool := (registers if kind == "pool" else registers.get("pool")):
            layer.stage(
                "pool",
                function=POOL_FUNCTIONS[pool["method"]],
                kernel=(pool["kh"], pool["kw"]),
                reciprocals=(pool["recip_h"], pool["recip_w"]),
                **window(pool),
            )
        return layer.model(), inputs

    def run(self, target: npu_sim.Target) -> np.ndarray:
        """The output, in the layout of the recorded `y`."""
        model, inputs = self.state(target)
        with warnings.catch_warnings(action="ignore", category=npu_sim.HazardWarning):
            y = npu_sim.Emulator(model, target).run(inputs)["y"]
        return y[:, 0] if self.registers["kind"] == "accumulate" else y[0]

    def _output_unit(self, layer: npu_sim.LayerBuilder, inputs: dict[str, np.ndarray]) -> None:
        get = self.registers.get

        def alu(unit: str) -> None:
            if get(f"{unit}_alu"):
                shift = get(f"{unit}_alu_shift", 0) if unit != "ew" else 0
                operand = self._operand(f"{unit}_alu", inputs)
                layer.stage(f"{unit}_alu", function=get(f"{unit}_algo", "add"), shift=shift, **operand)

        def multiply(unit: str) -> None:
            if get(f"{unit}_mul"):
                function = "prelu" if get(f"{unit}_prelu") else "multiply"
                operand = self._operand(f"{unit}_mul", inputs)
                layer.stage(f"{unit}_mul", function=function, shift=get(f"{unit}_shift", 0), **operand)
            elif get(f"{unit}_shift"):
                layer.stage(f"{unit}_mul", shift=get(f"{unit}_shift"))

        for unit in ("bs", "bn"):
            alu(unit)
            multiply(unit)
            if get(f"{unit}_relu"):
                layer.stage(f"{unit}_relu")
        multiply("ew")
        alu("ew")
        if "table" in self.arrays:
            layer.stage(
                "lut",
                tables=[self._table(), self._table("small_")],
                below_both=TABLE_POSITIONS[self.registers["under_table"]],
                above_both=TABLE_POSITIONS[self.registers["over_table"]],
                otherwise=TABLE_POSITIONS[self.registers["both_table"]],
            )
        layer.stage("cvt", dtype=f"int{get('out_bits', 8)}", **self._converter("cvt"))

    def _operand(self, stage: str, inputs: dict[str, np.ndarray]) -> dict[str, Any]:
        values, granularity = self.arrays[stage], self.registers[stage]
        if granularity == "layer":
            return {"operand": values.item()}
        settings: dict[str, Any] = {"operand": values}
        if granularity == "element":
            inputs[stage], settings["operand"] = values[None], (stage, values.dtype)
        if f"{stage}_scale" in self.registers:
            settings["conversion"] = tuple(self._converter(stage).values())
        return settings

    def _converter(self, prefix: str) -> dict[str, int]:
        unused = {"offset": 0, "scale": 1, "shift": 0}
        return {name: self.registers.get(f"{prefix}_{name}", value) for name, value in unused.items()}

    def _table(self, prefix: str = "") -> npu_sim.LookupTable:
        def get(name: str, default: Any = 0) -> Any:
            return self.registers.get(prefix + name, default)

        return npu_sim.LookupTable(
            self.arrays[f"{prefix}table"].tolist(),
            start=get("lut_start"),
            end=get("lut_end", None),
            index_shift=get("index_shift"),
            below=(get("under_scale"), get("under_shift")),
            above=(get("over_scale"), get("over_shift")),
            first_exponent=get("log_offset") if get("log") else None,
        )


def window(registers: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "stride": (registers["sy"], registers["sx"]),
        "pad": [registers[edge] for edge in ("pt", "pb", "pl", "pr")],
        "pad_value": registers.get("pad_value", 0),
    }


@functools.cache
def load_target(configuration: str, *settings: tuple[str, object]) -> npu_sim.Target:
    return npu_sim.load_target(TARGETS[configuration], dict(settings))


def target_for(row: Row, case: Case) -> npu_sim.Target:
    """The shipped target with the row's test memory, and the use of the buffer that the case prescribes."""
    settings: dict[str, object] = {}
    if row.get("latency"):
        beat_bytes = load_target(row["configuration"]).memories["external"].beat_bytes
        settings |= {
            "memory.external.read_latency_cycles": int(row["latency"]),
            "memory.external.write_latency_cycles": int(row["latency"]),
            "memory.external.bytes_per_cycle": beat_bytes / int(row["beat_period"]),
        }
    if row.get("group") in FIXED_BANK_GROUPS:
        for field, column in (("input_banks", "data_banks"), ("weight_banks", "weight_banks")):
            settings[f"memory.sram.{field}"] = int(row.get(column) or case.registers[column])
    if case.registers.get("weight_reuse"):
        settings["memory.sram.keeps_weights"] = True
    return load_target(row["configuration"], *settings.items())


def estimate(row: Row, case: Case) -> dict[str, float]:
    """The cycles and bus beats, under the names of their columns."""
    target = target_for(row, case)
    result, beat_bytes = (
        npu_sim.Emulator(case.state(target)[0], target).estimate(),
        target.memories["external"].beat_bytes,
    )
    if any(layer.runs_on != "npu" for layer in result.layers):
        raise npu_sim.UnsupportedError(f"runs on the host: {result.layers[0].reason}")
    return {
        "cycles": result.npu_cycles,
        "read_beats": result.bytes_read["external"] / beat_bytes,
        "write_beats": result.bytes_written["external"] / beat_bytes,
    }


def has_recorded_bits(y: np.ndarray, row: Row, case: Case) -> bool | None:
    """None if neither the output nor its hash was recorded."""
    if (recorded := case.arrays.get("y")) is not None:
        return recorded.dtype == y.dtype and np.array_equal(recorded, y)
    if digest := row.get("output_sha256"):
        return hashlib.sha256(y.astype(y.dtype.newbyteorder("<")).tobytes()).hexdigest() == digest
    return None


def read_rows(folder: Path) -> dict[str, list[Row]]:
    """The rows of each case."""
    rows = defaultdict(list)
    with (folder / "layers.csv").open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            rows[row["case"]].append(row)
    return rows


def errors(timed: Sequence[tuple[Row, dict[str, float]]], column: str) -> dict[str, list[float]]:
    """The sizes of the relative errors, for each configuration and for each kind and group within it."""
    found = defaultdict(list)
    for row, ours in timed:
        if recorded := float(row.get(column) or 0):
            for part in ("", f" kind {row.get('kind')}", f" group {row.get('group')}"):
                found[row["configuration"] + part].append(abs(ours[column] / recorded - 1))
    return dict(sorted(found.items()))


def print_timing(timed: Sequence[tuple[Row, dict[str, float]]], worst: int) -> None:
    for column in ("cycles", "read_beats", "write_beats"):
        if not (found := errors(timed, column)):
            continue
        print(f"\n{'error in ' + column:36}{'rows':>6}{'median':>9}{'90th':>9}{'worst':>9}")
        for name, sizes in found.items():
            if column == "cycles" or name in TARGETS:
                figures = "".join(f"{each:9.1%}" for each in np.percentile(sizes, [50, 90, 100]))
                print(f"{name:36}{len(sizes):6}{figures}")
        pairs = [
            (ours[column], float(row[column]), row) for row, ours in timed if float(row.get(column) or 0)
        ]
        for ours, recorded, row in sorted(pairs, key=lambda each: -abs(each[0] / each[1] - 1))[:worst]:
            print(f"  {' '.join(row[name] for name in COLUMNS[:4])}: {ours:,.0f} for {recorded:,.0f}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", choices=["bits", "cycles"])
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("--configuration", choices=list(TARGETS))
    parser.add_argument("--worst", type=int, default=0, metavar="N", help="list the N worst rows")
    options = parser.parse_args(arguments)
    if not (options.folder / "layers.csv").is_file():
        parser.error(f"{options.folder} has no layers.csv")
    options.out.mkdir(parents=True, exist_ok=True)

    verdicts: dict[str, bool | None] = {}
    timed: list[tuple[Row, dict[str, float]]] = []
    failures = 0
    for name, all_rows in read_rows(options.folder).items():
        rows = [row for row in all_rows if options.configuration in (None, row["configuration"])]
        if not (rows and any(fnmatch.fnmatchcase(name, pattern) for pattern in options.cases)):
            continue
        try:
            case = Case.read(options.folder / "cases" / f"{name}.npz")
            if options.only != "cycles":
                y = case.run(target_for(rows[0], case))
                np.save(options.out / f"{name}.npy", y)
                verdicts[name] = has_recorded_bits(y, rows[0], case)
            if options.only != "bits":
                timed += [(row, estimate(row, case)) for row in rows if row.get("latency")]
        except (npu_sim.Error, OSError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            failures += 1

    if options.only != "bits":
        with (options.out / "cycles.csv").open("w", newline="", encoding="utf-8") as file:
            lines = [[*(row[name] for name in COLUMNS[:4]), ours["cycles"]] for row, ours in timed]
            csv.writer(file).writerows([COLUMNS, *lines])
    print(f"Wrote {len(verdicts)} outputs and {len(timed)} rows of cycles to {options.out}")
    wrong = [name for name, verdict in verdicts.items() if verdict is False]
    if compared := sum(verdict is not None for verdict in verdicts.values()):
        print(f"{compared - len(wrong)} of {compared} cases have the RTL's bits", *wrong, sep="\n  wrong: ")
    print_timing(timed, options.worst)
    return int(bool(wrong or failures))


if __name__ == "__main__":
    sys.exit(main())
