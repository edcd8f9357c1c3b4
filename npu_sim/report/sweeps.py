"""A sweep on the terminal."""

from collections.abc import Sequence

from rich.console import RenderableType

from npu_sim.explore.sweep.results import SweepResult, SweepRow
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import counted, format_bytes, format_ms


def summary(result: SweepResult) -> str:
    failed = sum(row.status != "ok" for row in result.rows)
    front = len(result.pareto_front)
    compilers = dict.fromkeys(
        f"{row.compiler} {row.vela_version or ''}".strip() for row in result.rows if row.status == "ok"
    )
    return (
        f"{counted(len(result.rows), 'point')}: {front:,} on the Pareto front, {failed:,} without a result."
        + (f" Compiler: {', '.join(compilers)}." if compilers else "")
    )


def settings_of(row: SweepRow) -> list[str]:
    return [f"{field}={value}" for field, value in row.settings.items()]


def on_terminal(result: SweepResult) -> list[RenderableType]:
    return [
        _table(result.fields, result.rows),
        "\nThe Pareto front of latency against MACs and SRAM:",
        _table(result.fields, result.pareto_front),
        f"\n{summary(result)}",
    ]


def _table(fields: Sequence[str], rows: Sequence[SweepRow]) -> RenderableType:
    headers = ("Model", "Target", *fields, "MACs", "SRAM", "Latency", "MAC use", "Bound by, or reason")
    cells = [(short_name(row.model), row.target, *row.settings.values(), *_figures(row)) for row in rows]
    return table(headers, cells, ("Model", "Target", headers[-1]))


def _figures(row: SweepRow) -> tuple[object, ...]:
    if row.status == "does not fit":
        return "", "", "", "", f"does not fit: needs {row.sram_bytes:,} bytes"
    if row.status == "failed":
        return "", "", "", "", row.reason
    sram, latency = format_bytes(row.sram_bytes or 0), format_ms(row.latency_ms or 0)
    return row.macs_per_cycle, sram, latency, f"{row.mac_use:.0%}", row.reason or row.bound
