"""A user's measurements, from a CSV file or from the JSON that the board commands print."""

import csv
import io
import json
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_sim import files
from npu_sim.errors import InputError
from npu_sim.formats.tensors.text_files import THOUSANDS
from npu_sim.model import Model

_FIGURES = ("npu_cycles", "latency_ms")
_MICROJOULES = {"energy_uj": 1, "energy_mj": 1e3, "energy_j": 1e6}
_COLUMNS = (*_FIGURES, *_MICROJOULES)
_ALIASES = {
    "cycles": "npu_cycles",
    "energy_\N{MICRO SIGN}j": "energy_uj",
    "energy_\N{GREEK SMALL LETTER MU}j": "energy_uj",
}
_LARGEST = 1e18


@dataclass(frozen=True)
class Measurement:
    """One inference of a model: any of the NPU's active cycles, the whole latency and the energy."""

    model: Model | str | os.PathLike[str]
    npu_cycles: float | None = None
    latency_ms: float | None = None
    compiler: str | None = None
    """The compiler of the program that was measured, if it is not the target's own."""
    energy_uj: float | None = None

    def __post_init__(self) -> None:
        given = self.figures | ({} if self.energy_uj is None else {"energy_uj": self.energy_uj})
        if not given:
            raise InputError(f"a measurement needs {' or '.join(_FIGURES)}, or energy_uj")
        for name, value in given.items():
            if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < value < _LARGEST:
                raise InputError(f"{name} must be a positive number, not {value!r}")

    @property
    def figures(self) -> dict[str, float]:
        """Those of time."""
        return {name: getattr(self, name) for name in _FIGURES if getattr(self, name) is not None}


def read_measurements(path: str | os.PathLike[str]) -> list[Measurement]:
    """A model's path is taken from the file's folder or, if it is not there, from the current one."""
    path = Path(path)
    text = files.read_text(path)
    try:
        records = _json_records(text) if text.lstrip().startswith(("{", "[")) else _csv_records(text)
    except (ValueError, RecursionError, csv.Error) as cause:
        raise InputError(f"cannot read measurements from {path}: {cause}") from None
    if not records:
        raise InputError(f"{path} holds no measurements")
    measurements = []
    for place, record in records.items():
        try:
            measurements.append(_measurement(record, path.parent))
        except InputError as cause:
            raise InputError(f"{path}, {place}: {cause}") from None
    return measurements


def _json_records(text: str) -> dict[str, Any]:
    document = json.loads(text)
    records = document if isinstance(document, list) else [document]
    return {f"record {number}": record for number, record in enumerate(records, 1)}


def _csv_records(text: str) -> dict[str, Any]:
    """The header is the first row that names the columns, and its delimiter is the file's."""
    if not text.strip():
        return {}
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        header = next((names for names in map(_column_names, reader) if _is_header(names)), None)
        if header:
            break
    else:
        raise ValueError("no line names the columns model, and npu_cycles or latency_ms or energy_uj")
    if doubled := [name for name in ("model", "compiler", *_COLUMNS) if header.count(name) > 1]:
        raise ValueError(f"two columns are named {doubled[0]}")
    numbered = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    rows = {line: cells for line, cells in numbered if any(cells)}
    for line, cells in rows.items():
        if any(cells[len(header) :]):
            raise ValueError(f"line {line} has {len(cells)} cells for {len(header)} columns")
    return {f"line {line}": dict(zip(header, cells, strict=False)) for line, cells in rows.items()}


def _column_names(row: list[str]) -> list[str]:
    """`Latency (ms)` and `NPU cycles` are latency_ms and npu_cycles."""
    names = ("_".join(re.findall(r"[^\W_]+", cell.lower())) for cell in row)
    return [_ALIASES.get(name, name) for name in names]


def _is_header(names: list[str]) -> bool:
    return "model" in names and any(figure in names for figure in _COLUMNS)


def _measurement(record: Any, folder: Path) -> Measurement:
    model = record.get("model") if isinstance(record, Mapping) else None
    if not (model and isinstance(model, str)):
        raise InputError("'model' must be the path of a model")
    beside = folder / model
    figures = {name: _number(name, record.get(name)) for name in _FIGURES}
    for name, factor in _MICROJOULES.items():
        if (energy := _number(name, record.get(name))) is not None:
            if "energy_uj" in figures:
                raise InputError("the energy is given in two units")
            figures["energy_uj"] = energy * factor if type(energy) in (int, float) else energy
    return Measurement(
        beside if os.path.exists(beside) else Path(model),  # noqa: PTH110 (it never raises)
        compiler=record.get("compiler") or None,
        **figures,
    )


def _number(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if (thousands := THOUSANDS.fullmatch(value)) and (thousands[1] == "," or name == "npu_cycles"):
        raise InputError(
            f"{name} is '{value}', which could hold a decimal or a thousands separator; "
            "write numbers with a decimal point and no grouping"
        )
    try:
        return float(value.replace(",", ".")) if value else None
    except ValueError:
        raise InputError(f"{name} must be a positive number, not {value!r}") from None
