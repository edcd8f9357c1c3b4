"""Targets on the terminal."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType

from npu_sim.report.tables import table
from npu_sim.report.text import format_bytes
from npu_sim.target.schema import Target


def listing(targets: Sequence[Target]) -> RenderableType:
    rows = [
        (
            t.name,
            t.npu.macs_per_cycle,
            f"{t.npu.clock_mhz:g}",
            format_bytes(t.memory.sram.size_bytes),
            t.description,
        )
        for t in targets
    ]
    return table(("Name", "MACs", "MHz", "SRAM", "Description"), rows, ("Name", "Description"))


def fields(target: Target) -> str:
    """Every field, as `--set` and a target file name it."""
    return "\n".join(_lines(target.model_dump(mode="json"), ""))


def _lines(section: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _lines(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name} = {json.dumps('none' if value is None else value, ensure_ascii=False)}"
