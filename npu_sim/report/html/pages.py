"""The page for each command."""

import math
from collections.abc import Sequence

from npu_sim.check.results import CheckResult, ComparisonResult
from npu_sim.errors import DoesNotFitError
from npu_sim.explore.advice import Study
from npu_sim.explore.sweep.results import SweepResult, SweepRow
from npu_sim.model import PathLike
from npu_sim.report import checks, comparison, estimates, sweeps
from npu_sim.report.html import estimate_charts
from npu_sim.report.html.colours import BLUE, GREEN, GREY, ORANGE, RED
from npu_sim.report.html.page import Figure, figure, label, layer_axis, logarithmic, titled, write_page
from npu_sim.report.html.roofline import rooflines
from npu_sim.report.tables import as_text, short_name
from npu_sim.report.text import KIB, memory_name, program_of


def write_estimate_page(studies: Sequence[Study], path: PathLike) -> None:
    sections = [
        {
            "study": study,
            "program": program_of(study.estimate.compiler, study.estimate.vela_version),
            "bottleneck": estimates.bottleneck(study.estimate),
            "advice": estimates.remarks(study),
            "timeline": estimate_charts.timeline(study.estimate),
            "on_chip": {name: memory_name(name) for name in study.target.memory.on_chip},
            "traffic": [f"{memory_name(name)} traffic" for name in study.target.memory.on_chip],
            "maps": {
                name: estimate_charts.memory_map(study.estimate, name) for name in study.target.memory.on_chip
            },
            "energy_by_layer": estimate_charts.energy_by_layer(study.estimate),
            "rooflines": rooflines(study.estimate, study.target),
            "sram_curve": estimate_charts.sram_curve(study),
        }
        for study in studies
    ]
    results = [study.estimate for study in studies]
    latencies = [(each.target, estimates.latency_by_cause(each)) for each in results]
    energies = [
        (each.target + (" (at least)" if each.energy_is_partial else ""), each.energy_causes)
        for each in results
        if each.energy_causes
    ]
    areas = [(each.target, each.area_parts) for each in results if each.area_parts]
    write_page(
        path,
        "estimate.html",
        title=studies[0].model,
        sections=sections,
        totals=estimates.totals(results),
        latency=estimate_charts.by_cause("Latency (ms)", latencies),
        energy=estimate_charts.by_cause("Energy (uJ)", energies),
        area=estimate_charts.by_cause("Area (mm2)", areas),
        wording=estimates,
    )


def write_refusal_page(model_name: str, refusal: DoesNotFitError, path: PathLike) -> None:
    write_page(path, "refusal.html", title=model_name, refusal=refusal)


def write_check_page(result: ComparisonResult, path: PathLike) -> None:
    if not isinstance(result, CheckResult):  # Only an oracle's result has layers to chart.
        text = as_text(comparison.on_terminal(result))
        write_page(path, "text.html", title=result.model, result=result, text=text)
        return
    write_page(
        path,
        "check.html",
        title=result.model,
        result=result,
        verdict=checks.verdict(result),
        findings=checks.findings(result),
        settings=checks.settings(result),
        shares=_differing_shares(result),
        sqnr=_sqnr(result),
        infinity=math.inf,
    )


def write_sweep_page(result: SweepResult, path: PathLike) -> None:
    solved = [row for row in result.rows if row.status == "ok"]
    models = dict.fromkeys(row.model for row in solved)
    plots = {model: _pareto([row for row in solved if row.model == model]) for model in models}
    fastest = [next(row for row in result.pareto_front if row.model == model) for model in models]
    write_page(
        path,
        "sweep.html",
        title="Sweep",
        result=result,
        summary=sweeps.summary(result),
        plots=plots,
        fastest=fastest,
    )


def _layer_axis(result: CheckResult) -> dict[str, object]:
    return layer_axis(row.layer.index for row in result.layers if row.layer)


def _layer_points(result: CheckResult) -> dict[str, list[object]]:
    return {
        "x": [row.layer.index if row.layer else None for row in result.layers],
        "hovertext": [label(short_name(row.tensor)) for row in result.layers],
    }


def _differing_shares(result: CheckResult) -> Figure:
    sides = {"with inherited error": "total", "made in this layer": "own"}
    shares = {
        name: [100 * getattr(row, side).differing / row.total.elements for row in result.layers]
        for name, side in sides.items()
    }
    traces = [{"type": "bar", "name": name, "y": y, **_layer_points(result)} for name, y in shares.items()]
    title = "Elements that differ (%)"
    # Bars rise from the foot of the axis, so it starts below the least of them.
    extent = [share * scale for each in shares.values() for share in each for scale in (0.5, 1)]
    y_axis = titled(title, range=[0, 1]) if result.is_exact else logarithmic(title, extent)
    return figure(traces, _layer_axis(result), y_axis, height=160 if result.is_exact else 340)


def _sqnr(result: CheckResult) -> Figure | None:
    if result.is_exact or not result.layers:
        return None
    levels = [row.total.sqnr_db if math.isfinite(row.total.sqnr_db) else None for row in result.layers]
    trace = {"type": "scatter", "mode": "lines+markers", "y": levels, **_layer_points(result)}
    return figure([trace], _layer_axis(result), titled("SQNR (dB)", rangemode="tozero"), height=260)


def _pareto(rows: Sequence[SweepRow]) -> Figure:
    """Plot latency against SRAM. Points with the same MAC count share a colour and a legend entry."""
    traces = []
    for position, macs in enumerate(sorted({row.macs_per_cycle or 0 for row in rows})):
        own = sorted((row for row in rows if row.macs_per_cycle == macs), key=lambda row: row.sram_bytes or 0)
        colour, has_front = (BLUE, ORANGE, GREEN, RED, GREY)[position % 5], any(row.pareto for row in own)
        for on_front in (False, True):
            trace = _points([row for row in own if row.pareto == on_front], colour, on_front)
            shown = on_front or not has_front
            traces.append(trace | {"name": f"{macs} MACs", "legendgroup": str(macs), "showlegend": shown})
    return figure(
        traces,
        titled("SRAM in use (KiB)"),
        logarithmic("Latency (ms)", [row.latency_ms or 0 for row in rows]),
        height=440,
    )


def _points(rows: Sequence[SweepRow], colour: str, on_front: bool) -> dict[str, object]:
    return {
        "type": "scatter",
        "mode": "lines+markers" if on_front else "markers",
        "x": [(row.sram_bytes or 0) / KIB for row in rows],
        "y": [row.latency_ms for row in rows],
        "hovertext": ["<br>".join(map(label, [row.target, *sweeps.settings_of(row)])) for row in rows],
        "line": {"shape": "hv", "color": colour, "width": 1.5},
        "marker": {"color": colour, "size": 10 if on_front else 6, "opacity": 1 if on_front else 0.35},
    }
