"""Accumulator widths, saturation and fp16's range by layer, on the terminal."""

from collections.abc import Sequence

from rich.console import RenderableType

from npu_sim.check.headroom import Fp16Headroom, Headroom, OutputCost
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import counted, program_of


def on_terminal(result: Headroom, is_seeded: bool = False) -> list[RenderableType]:
    rows = [
        (
            row.layer.index,
            short_name(row.layer.name),
            row.layer.kind,
            row.used_bits or "-",
            row.worst_case_bits or ("?" if row.used_bits else "-"),
            *(f"{count:,}" for count in (row.overflows, row.saturated_low, row.saturated_high, row.narrowed)),
        )
        for row in result.layers
    ]
    headers = ("#", "Layer", "Kind", "Bits used", "Worst case", "Overflows", "Saturated low", "high", "of")
    halves, samples = result.fp16_layers, counted(result.samples, "random sample" if is_seeded else "sample")
    tables: list[RenderableType] = [table(headers, rows, ("Layer", "Kind")), ""] if rows or not halves else []
    lines = [f"Metered {program_of(result.compiler, result.vela_version)}."]
    lines += [_widths(result, samples)] if tables else []
    if halves:
        tables += [_fp16_table(halves), ""]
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


def _fp16_table(layers: Sequence[Fp16Headroom]) -> RenderableType:
    rows = [
        (
            row.layer.index,
            short_name(row.layer.name),
            row.layer.kind,
            f"{row.peak:,.6g}",
            _share(row),
            *(f"{count:,}" for count in (row.overflows, row.underflows, row.values)),
        )
        for row in layers
    ]
    headers = ("#", "Layer", "Kind", "Largest", "Of 65,504", "Overflows", "Underflows", "of")
    return table(headers, rows, ("Layer", "Kind"))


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
