"""The published measurements, each with the program and the memory timing that it was made with."""

import csv
import functools
import hashlib
import math
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import npu_sim
from npu_sim import files
from npu_sim.compiler.vela import run_vela
from npu_sim.machine.program import Program

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
VELA_VERSION = "5.0.0"

_GRID_CYCLES = 1000
_BURST_BEATS = 8
_LATENCIES = {"RLATENCY": "read_latency_cycles", "WLATENCY": "write_latency_cycles"}


class MeasuredLayer(NamedTuple):
    """The cycles from the end of the layer before to the end of this NPU operation, counted from 0."""

    last_operation: int
    cycles: int


@dataclass(frozen=True, eq=False)
class Row:
    fields: dict[str, str]
    layers: tuple[MeasuredLayer, ...] = ()

    def __getitem__(self, column: str) -> str:
        return self.fields.get(column, "")

    @property
    def family(self) -> str:
        return self["id"].split("/")[1][:3]

    @property
    def model(self) -> str:
        """All single operators count as one model."""
        return "operators" if "/" in self["model"] else self["model"]

    @property
    def source(self) -> Path:
        return SHARED / ("cycles" if "/" in self["model"] else "corpus/tflite") / self["model"]

    @property
    def cycles(self) -> int:
        """A count that was rounded up to a grid lies half a step lower, on average."""
        return int(self["cycles"]) - _GRID_CYCLES // 2 * ("grid" in self["metric"])

    @functools.cached_property
    def program(self) -> Program:
        return _program(self.source, self["vela_args"], self["target"])

    @functools.cached_property
    def memory_timing(self) -> tuple[tuple[str, Any], ...]:
        """The overrides that turn the target's own timing adapter into this row's."""
        profile, memory = self["memory_timing"], builtin(self["target"]).memory
        assert memory.external
        beat = memory.external.beat_bytes
        window = memory.external.rate_window_cycles
        share = memory.external.open_share
        both: dict[str, Any] = {}
        external: dict[str, Any] = {}
        uncapped = {"bytes_per_cycle": beat * share, "rate_window_cycles": 0, "duplex": True}
        if profile.startswith(("TA off", "TA with zero latency")):
            both, external = dict.fromkeys(_LATENCIES.values(), 0), uncapped
        if profile.startswith("TA off"):
            both |= {"pending_reads": None, "pending_writes": None, "open_share": 1, "bytes_per_cycle": beat}
        for name, value in re.findall(r"(\w+)=(\d+)", profile):
            if name in _LATENCIES:
                external[_LATENCIES[name]] = int(value)
            elif int(value):
                # The cap is looked at before a burst, so the burst that crosses it still passes.
                external["bytes_per_cycle"] = (
                    math.ceil(int(value) / _BURST_BEATS) * _BURST_BEATS * beat / window
                )
            else:
                external |= uncapped
        tables = {"sram": both, "external": external | both}
        return tuple(
            (f"memory.{name}.{key}", value) for name in tables for key, value in tables[name].items()
        )

    def target(self, constants: dict[str, float]) -> npu_sim.Target:
        return _target(builtin(self["target"]), (*constants.items(), *self.memory_timing))


def read_rows() -> list[Row]:
    """A network's row on the FVP carries the counts of its layers, where they were measured."""
    layers = defaultdict(list)
    for fields in _table("layers.csv"):
        network = fields["id"].rpartition("/")[0].replace("fvp-layer/", "fvp/")
        last = int(fields["first_operation"]) + int(fields["operations"]) - 1
        layers[network].append(MeasuredLayer(last, int(fields["cycles"])))
    rows = (*_table("networks.csv"), *_table("operators.csv"))
    return [Row(fields, tuple(sorted(layers[fields["id"]]))) for fields in rows]


def _table(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(files.read_text(SHARED / "cycles" / name).splitlines()))


builtin = functools.cache(npu_sim.load_target)


@functools.lru_cache(64)
def _target(base: npu_sim.Target, overrides: tuple[tuple[str, Any], ...]) -> npu_sim.Target:
    return npu_sim.load_target(base, dict(overrides))


@functools.cache
def _program(source: Path, arguments: str, target: str) -> Program:
    """What the measured release of Vela makes. Its files are kept under build/."""
    key = hashlib.sha256(arguments.encode() + source.read_bytes()).hexdigest()[:12]
    path = ROOT / "build" / "accuracy" / f"{source.stem}-{target}-{key}.tflite"
    if not path.exists():
        print(f"compiling {source.name} for {target}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            made = run_vela(
                source, Path(folder), arguments.split(), python=str(_vela_python()), cwd=SHARED / "cycles"
            )
            files.write_file(path, made.path.read_bytes())
    return npu_sim.Emulator(npu_sim.load(path), target).program


def _vela_python() -> Path:
    """Later releases of Vela make other programs, so this one has an environment of its own."""
    environment = ROOT / "build" / f"vela-{VELA_VERSION}"
    python = environment / "bin" / "python"
    if not python.with_name("vela").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", f"ethos-u-vela=={VELA_VERSION}"], check=True
        )
    return python
