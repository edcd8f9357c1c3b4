"""Accumulator widths and saturation by layer, on the terminal."""

from rich.console import RenderableType

from npu_sim.check.headroom import Headroom, OutputCost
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
    lines = [f"Metered {program_of(result.compiler, result.vela_version)}.", _widths(result, is_seeded)]
    lines += [f"Not metered: {layer} runs on the host." for layer in result.host_layers]
    if changed := _changes(result.datapath):
        lines.append(f"With {', '.join(changed)}, against the model's own arithmetic:")
        lines += [_cost(output) for output in result.outputs if output.difference.elements]
    if result.failures:
        lines.append(f"  No result for {counted(len(result.failures), 'sample')}: {result.failures[0]}.")
    return [table(headers, rows, ("Layer", "Kind")), "", *lines]


def _changes(datapath: Datapath) -> list[str]:
    usual, too_long = vars(Datapath()), ("stages", "engines", "addition_channels", "addition_order")
    settings = {name: value for name, value in vars(datapath).items() if name not in too_long}
    changes = [f"{name}={value}" for name, value in settings.items() if value != usual[name]]
    if datapath.has_stages:
        return [*changes, "its stages"]
    return [*changes, "its engines' datapaths"] if datapath.engines else changes


def _widths(result: Headroom, is_seeded: bool) -> str:
    if not result.used_bits:
        return f"{result.model} makes no integer sums on the NPU of {result.target}."
    samples = counted(result.samples, "random sample" if is_seeded else "sample")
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
