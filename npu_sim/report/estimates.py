"""Estimates on the terminal."""

from collections.abc import Sequence

from rich.console import RenderableType

from npu_sim.explore.advice import Advice, Study, on_chip_bytes
from npu_sim.machine.timing.estimate import Estimate
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import format_bytes, format_ms, program_of


def summary(estimate: Estimate) -> str:
    parts = [f"{estimate.npu_cycles:,} NPU cycles at {estimate.clock_mhz:g} MHz"]
    if estimate.host_ms:
        parts.append(f"roughly {format_ms(estimate.host_ms)} on the host")
    if estimate.driver_ms:
        parts.append(f"{format_ms(estimate.driver_ms)} in the driver")
    others = [
        f"{format_bytes(size)} of {name}, "
        for name, size in estimate.memory_bytes.items()
        if name not in ("sram", "external")
    ]
    return (
        f"Target   {estimate.target}, {program_of(estimate.compiler, estimate.vela_version)}\n"
        f"Latency  {format_ms(estimate.latency_ms)} ({', '.join(parts)})\n"
        f"Memory   {format_bytes(estimate.sram_bytes)} of SRAM ({estimate.sram_bytes:,} bytes), "
        f"{''.join(others)}{format_bytes(estimate.external_bytes)} external\n"
        f"Timing   {estimate.validation}"
    )


def latency_by_cause(estimate: Estimate) -> dict[str, float]:
    """In milliseconds, which add up to the latency."""
    times = {cause: cycles / estimate.cycles_per_ms for cause, cycles in estimate.causes.items()}
    return times | {"host": estimate.host_ms, "driver": estimate.driver_ms}


def bottleneck(estimate: Estimate) -> tuple[str, float]:
    """The largest cause of the latency, and its share."""
    times = latency_by_cause(estimate)
    cause = max(times, key=times.__getitem__)
    return (cause, times[cause] / estimate.latency_ms) if estimate.latency_ms else ("none", 0)


def lateness(study: Study) -> str:
    latency = format_ms(study.estimate.latency_ms)
    if loops := study.estimate.unbounded_loops:
        return (
            f"Over budget: the turns of {loops[0]} depend on the data, so the latency on "
            f"{study.target.name} has no bound. Give the most turns with --loop-count."
        )
    return f"Over budget: {latency} on {study.target.name}, above {study.max_latency_ms:g} ms."


def remarks(study: Study) -> list[str]:
    return [*study.estimate.notes, *map(_advice_line, study.advice)]


def _advice_line(advice: Advice) -> str:
    if (layer := advice.layer) is None:
        return advice.message
    return f"Layer {layer.index} '{short_name(layer.name)}' ({layer.kind}): {advice.message}"


def on_terminal(studies: Sequence[Study]) -> list[RenderableType]:
    if len(studies) > 1:
        parts = _side_by_side([study.estimate for study in studies])
    else:
        parts = [_by_layer(studies[0].estimate), "", summary(studies[0].estimate)]
    for study in studies:
        if lines := remarks(study):
            parts += [f"\nOn {study.target.name}:", *(f"- {line}" for line in lines)]
        if study.sram_curve:
            parts += [f"\nLatency against SRAM on {study.target.name}:", _curve(study)]
    return parts


def _curve(study: Study) -> RenderableType:
    rows = [
        (f"{each.sram_bytes:,}", f"{each.npu_cycles:,}", format_ms(each.latency_ms))
        for each in study.sram_curve
    ]
    return table(("SRAM bytes", "NPU cycles", "Latency"), rows)


def _by_layer(estimate: Estimate) -> RenderableType:
    rows = [
        (
            layer.index,
            short_name(layer.name),
            layer.kind,
            f"{layer.cycles:,}",
            f"{layer.mac_use:.0%}" if layer.macs else "",
            format_bytes(sum(layer.bytes_moved.values())),
            format_bytes(layer.sram_bytes),
            layer.bound,
        )
        for layer in estimate.layers
    ]
    headers = ("#", "Layer", "Kind", "Cycles", "MAC use", "Bytes moved", "SRAM", "Bound by")
    return table(headers, rows, ("Layer", "Kind", "Bound by"))


def _side_by_side(estimates: Sequence[Estimate]) -> list[RenderableType]:
    """One column for each target: every layer's cycles, then the totals."""
    cells: dict[tuple[int, str, str], list[str]] = {}
    for column, estimate in enumerate(estimates):
        for layer in estimate.layers:
            row = cells.setdefault((layer.index, short_name(layer.name), layer.kind), [""] * len(estimates))
            row[column] = "host" if layer.runs_on == "host" else f"{layer.cycles:,}"
    totals = {
        "Compiler": [f"{each.compiler} {each.vela_version or ''}".strip() for each in estimates],
        "NPU cycles": [f"{each.npu_cycles:,}" for each in estimates],
        "Latency": [format_ms(each.latency_ms) for each in estimates],
        "MAC use": [f"{each.mac_use:.0%}" for each in estimates],
        "SRAM": [format_bytes(on_chip_bytes(each)) for each in estimates],
    }
    names = [each.target for each in estimates]
    rows = [(*layer, *row) for layer, row in sorted(cells.items())]
    return [
        table(("#", "Layer", "Kind", *names), rows, ("Layer", "Kind")),
        "",
        table(("Total", *names), [(name, *row) for name, row in totals.items()], ("Total",)),
        "",
        *(f"{each.target}: {each.validation}" for each in estimates),
    ]
