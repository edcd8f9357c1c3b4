"""Estimates on the terminal."""

from collections.abc import Hashable, Mapping, Sequence

from rich.console import RenderableType

from npu_sim.explore.advice import Advice, Study, on_chip_bytes
from npu_sim.machine.timing.estimate import Estimate, LayerEstimate
from npu_sim.report.folding import LONG_TABLE, Stretch, folded, stretches
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import format_bytes, format_mm2, format_ms, format_uj, program_of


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
        f"Latency  {latency_of(estimate)} ({', '.join(parts)})\n"
        f"Range    {range_of(estimate)}\n"
        f"Arena    {arena_of(estimate)}\n"
        f"Memory   {format_bytes(estimate.sram_bytes)} of SRAM ({estimate.sram_bytes:,} bytes), "
        f"{''.join(others)}{format_bytes(estimate.external_bytes)} external\n"
        f"Timing   {estimate.validation}"
    ) + "".join(f"\n{line}" for line in _energy_and_area(estimate))


def latency_of(estimate: Estimate) -> str:
    return ("at least " if estimate.is_lower_bound else "") + format_ms(estimate.latency_ms)


def range_of(estimate: Estimate) -> str:
    """With the work that it does not cover."""
    if estimate.latency_range_ms:
        span = " to ".join(map(format_ms, estimate.latency_range_ms)) + ", by the errors measured"
    else:
        span = "none, as " + (
            "this is a lower bound" if estimate.is_lower_bound else "too little of this was measured"
        )
    gaps = [
        f"{name} {share:.0%}" if share >= 0.01 else f"{name} <1%"
        for name, share in estimate.unmeasured.items()
    ]
    return span + (f"; no measurement covers {', '.join(gaps)}" if gaps else "")


def arena_of(estimate: Estimate) -> str:
    runtime = estimate.arena_parts.get("runtime")
    share = f"{runtime:,} of them the runtime's own" if runtime else "with no runtime"
    return f"{format_bytes(estimate.arena_bytes)} ({estimate.arena_bytes:,} bytes, {share})"


def energy_of(estimate: Estimate) -> str:
    """Without the host's power, the NPU's energy is only a lower bound."""
    if estimate.energy_uj is None:
        return ""
    is_least = estimate.energy_is_partial or estimate.is_lower_bound
    return ("at least " if is_least else "") + format_uj(estimate.energy_uj)


def area_of(estimate: Estimate) -> str:
    return "" if estimate.area_mm2 is None else format_mm2(estimate.area_mm2)


def layer_energy(layer: LayerEstimate) -> str:
    return "" if layer.energy_uj is None else format_uj(layer.energy_uj)


def shares(parts: Mapping[str, float] | None, most: int | None = None) -> str:
    """The `most` largest parts of a total, each with its share."""
    amounts = sorted(((name, size) for name, size in (parts or {}).items() if size), key=lambda p: -p[1])
    total = sum(size for _, size in amounts)
    return ", ".join(
        f"{name} {size / total:.0%}" if size >= total / 100 else f"{name} <1%"
        for name, size in amounts[:most]
    )


def _energy_and_area(estimate: Estimate) -> list[str]:
    lines = []
    if estimate.energy_uj is not None:
        lines.append(f"Energy   {energy_of(estimate)} ({shares(estimate.energy_causes)})")
    if estimate.area_mm2 is not None:
        lines.append(f"Area     {area_of(estimate)} ({shares(estimate.area_parts)})")
    if estimate.energy_note:
        lines.append(f"Basis    {estimate.energy_note}")
    return [line.removesuffix(" ()") for line in lines]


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
    if untimed := study.estimate.untimed_layers:
        return f"Over budget: {untimed[0]} cannot be timed, so {latency} is only a lower bound."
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
        parts = [*_by_layer(studies[0].estimate), "", summary(studies[0].estimate)]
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


def _in_table_order(layers: Sequence[LayerEstimate]) -> Sequence[LayerEstimate]:
    """A compiler interleaves neighbouring blocks, so a table that may be folded is in the model's order."""
    return sorted(layers, key=lambda layer: layer.index) if len(layers) > LONG_TABLE else layers


def _likeness(layer: LayerEstimate) -> Hashable:
    return layer.kind, layer.macs, layer.runs_on


def layer_stretches(estimate: Estimate) -> list[Stretch[LayerEstimate]]:
    return stretches(_in_table_order(estimate.layers), _likeness)


def _by_layer(estimate: Estimate) -> list[RenderableType]:
    has_energy = estimate.energy_uj is not None

    def cells(layers: Sequence[LayerEstimate]) -> tuple[str, ...]:
        """Of one layer, or of a block. Its slowest layer says what a block is bound by."""
        cycles, energies = sum(each.cycles for each in layers), [each.energy_uj for each in layers]
        use = sum(each.mac_use * (each.cycles / cycles if cycles else 1) for each in layers)
        energy = "" if None in energies else format_uj(sum(filter(None, energies)))
        return (
            f"{cycles:,}",
            f"{use:.0%}" if any(each.macs for each in layers) else "",
            format_bytes(sum(sum(each.bytes_moved.values()) for each in layers)),
            format_bytes(max(each.sram_bytes for each in layers)),
            *([energy] if has_energy else []),
            max(layers, key=lambda each: each.latency_ms).bound,
        )

    rows, notes = folded(
        _in_table_order(estimate.layers),
        lambda layer: (layer.index, short_name(layer.name), layer.kind, *cells([layer])),
        _likeness,
        cells,
    )
    energy = ["Energy"] if has_energy else []
    headers = ("#", "Layer", "Kind", "Cycles", "MAC use", "Bytes moved", "SRAM", *energy, "Bound by")
    return [table(headers, rows, ("Layer", "Kind", "Bound by")), *notes]


def totals(estimates: Sequence[Estimate]) -> dict[str, list[str]]:
    """The figures that targets are compared by. One that no target has is left out."""
    figures = {
        "Compiler": [f"{each.compiler} {each.vela_version or ''}".strip() for each in estimates],
        "NPU cycles": [f"{each.npu_cycles:,}" for each in estimates],
        "Latency": [latency_of(each) for each in estimates],
        "Range": [" to ".join(map(format_ms, each.latency_range_ms or ())) for each in estimates],
        "MAC use": [f"{each.mac_use:.0%}" for each in estimates],
        "SRAM": [format_bytes(on_chip_bytes(each)) for each in estimates],
        "Arena": [format_bytes(each.arena_bytes) for each in estimates],
        "Energy": [energy_of(each) for each in estimates],
        "Area": [area_of(each) for each in estimates],
    }
    return {name: [cell or "unknown" for cell in row] for name, row in figures.items() if any(row)}


def _cycles(layers: Sequence[LayerEstimate]) -> str:
    on_npu = [layer.cycles for layer in layers if layer.runs_on != "host"]
    return " + ".join([f"{sum(on_npu):,}"] * bool(on_npu) + ["host"] * (len(on_npu) < len(layers)))


def _side_by_side(estimates: Sequence[Estimate]) -> list[RenderableType]:
    """One column for each target: every layer's cycles, then the totals."""
    columns = [{(row.index, row.name, row.kind): row for row in each.layers} for each in estimates]

    def cycles(keys: Sequence[tuple[int, str, str]]) -> list[str]:
        return [_cycles([column[key] for key in keys if key in column]) for column in columns]

    names = [each.target for each in estimates]
    rows, notes = folded(
        sorted(set().union(*columns)),
        lambda key: (key[0], short_name(key[1]), key[2], *cycles([key])),
        lambda key: (
            key[2],
            *((column[key].macs, column[key].runs_on) for column in columns if key in column),
        ),
        cycles,
    )
    return [
        table(("#", "Layer", "Kind", *names), rows, ("Layer", "Kind")),
        *notes,
        "",
        table(("Total", *names), [(name, *row) for name, row in totals(estimates).items()], ("Total",)),
        "",
        *(f"{each.target}: {each.validation}" for each in estimates),
        *(f"{each.target}: {each.energy_note}" for each in estimates if each.energy_note),
    ]
