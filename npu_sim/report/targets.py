"""Targets on the terminal."""

from collections.abc import Sequence

from rich.console import RenderableType

from npu_sim.report.tables import table
from npu_sim.report.text import format_bytes
from npu_sim.target.schema import Target
from npu_sim.target.writer import setting_lines


def listing(targets: Sequence[Target]) -> RenderableType:
    rows = [
        (
            t.name,
            t.macs_per_cycle,
            f"{t.npu.clock_mhz:g}",
            format_bytes(sum(memory.size_bytes for memory in t.memory.on_chip.values())),
            t.description,
        )
        for t in targets
    ]
    return table(("Name", "MACs", "MHz", "SRAM", "Description"), rows, ("Name", "Description"))


def fields(target: Target) -> str:
    return "\n".join(setting_lines(target))
