"""Accumulator widths, saturation and fp16's range by layer, on the terminal."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rich.console import RenderableType

from npu_sim.check.headroom import Fp16Headroom, Headroom, LayerHeadroom, OutputCost
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.report.folding import LONG_TABLE, folded
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import counted, program_of

Row = TypeVar("Row", LayerHeadroom, Fp16Headroom)


def on_terminal(result: Headroom, is_seeded: bool = False) -> list[RenderableType]:
    rows, notes = _rows(result.layers, _integer_cells)
    headers = ("#", "Layer", "Kind", "Bits used", "Worst case", "Overflows", "Saturated low", "high", "of")
    halves, samples = result.fp16_layers, counted(result.samples, "random sample" if is_seeded else "sample")
    tables: list[RenderableType] = (
        [table(headers, rows, ("Layer", "Kind")), *notes, ""] if rows or not halves else []
    )
    lines = [f"Metered {program_of(result.compiler, result.vela_version)}."]
    lines += [_widths(result, samples)] if tables else []
    if halves:
        tables += [*_fp16_table(halves), ""]
        lines.append(_fp16_range(halves, samples))
    metered = {row.layer for row in halves}
    lines += [
        f"Not metered: {layer} runs on the host." for layer in result.host_layers if layer not in metered
    ]
    if changed := _changes(result.datapath):
        lines.append(f"With {', '.join(changed)}, against the model's own arithmetic:")
        lines += [_cost(output) for output in result.outputs if output.difference.elements]
    if result.failures:
        lines.append(f"  No result for {counted(len(result.failures), 'sample')}: {result.failures[0]}.")
    return [*tables, *lines]


def _rows(
    layers: Sequence[Row], cells: Callable[[Sequence[Row]], Sequence[object]]
) -> tuple[list, list[str]]:
    """`cells` gives the figures of one layer, or the extremes and totals of a folded block."""
    return folded(
        sorted(layers, key=lambda row: row.layer.index) if len(layers) > LONG_TABLE else layers,
        lambda row: (row.layer.index, short_name(row.layer.name), row.layer.kind, *cells([row])),
        lambda row: row.layer.kind,
        cells,
    )


def _totals(rows: Sequence[object], *fields: str) -> list[str]:
    return [f"{sum(getattr(row, name) for row in rows):,}" for name in fields]


def _integer_cells(rows: Sequence[LayerHeadroom]) -> Sequence[object]:
    summing = [row for row in rows if row.used_bits]
    worst = [row.worst_case_bits or 0 for row in summing]
    return (
        max((row.used_bits or 0 for row in summing), default="-"),
        max(worst, default="-") if all(worst) else "?",
        *_totals(rows, "overflows", "saturated_low", "saturated_high", "narrowed"),
    )


def _fp16_cells(rows: Sequence[Fp16Headroom]) -> Sequence[object]:
    top = max(rows, key=lambda row: row.peak)
    return f"{top.peak:,.6g}", _share(top), *_totals(rows, "overflows", "underflows", "values")


def _fp16_table(layers: Sequence[Fp16Headroom]) -> list[RenderableType]:
    rows, notes = _rows(layers, _fp16_cells)
    headers = ("#", "Layer", "Kind", "Largest", "Of 65,504", "Overflows", "Underflows", "of")
    return [table(headers, rows, ("Layer", "Kind")), *notes]


def _share(row: Fp16Headroom) -> str:
    return f"{row.range_used:.2%}" if row.range_used >= 1e-4 else "<0.01%"


def _fp16_range(layers: Sequence[Fp16Headroom], samples: str) -> str:
    """Later layers inherit an infinity, so the first to overflow is the one to name."""
    if first := next((row for row in layers if row.overflows), None):
        return f"fp16 overflows in {samples}, first in {first.layer}, which reaches {first.peak:,.6g}."
    top = max(layers, key=lambda row: row.peak)
    return f"The largest fp16 value of {samples} is {top.peak:,.6g}, {_share(top)} of 65,504, in {top.layer}."


def _changes(datapath: Datapath) -> list[str]:
    usual, too_long = vars(Datapath()), ("stages", "engines", "addition_channels", "addition_order")
    settings = {name: value for name, value in vars(datapath).items() if name not in too_long}
    changes = [f"{name}={value}" for name, value in settings.items() if value != usual[name]]
    if datapath.has_stages:
        return [*changes, "its stages"]
    return [*changes, "its engines' datapaths"] if datapath.engines else changes


def _widths(result: Headroom, samples: str) -> str:
    if not result.used_bits:
        return f"{result.model} makes no integer sums on the NPU of {result.target}."
    worst = f"; no input needs more than {result.worst_case_bits}" if result.worst_case_bits else ""
    return (
        f"The widest sum of {samples} used {result.used_bits} bits{worst}. "
        f"{result.target} has {result.datapath.accumulator_bits}."
    )


def _cost(output: OutputCost) -> str:
    found = output.difference
    if not found.differing:
        return f"  Output '{output.name}': all {found.elements:,} elements are equal."
    agreement = f", top-1 agreement {output.top1_agreement:.1%}" if output.rankings else ""
    return (
        f"  Output '{output.name}': {found.differing:,} of {found.elements:,} elements differ, "
        f"by up to {found.largest_error:,.6g}; SQNR {found.sqnr_db:.1f} dB{agreement}."
    )
