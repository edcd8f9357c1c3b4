"""The page for each command."""

import math
from collections import defaultdict
from collections.abc import Sequence

from npu_sim.check.results import CheckResult, ComparisonResult
from npu_sim.errors import DoesNotFitError
from npu_sim.explore.advice import Study
from npu_sim.explore.sweep.judging import at_most
from npu_sim.explore.sweep.results import Design, SweepResult
from npu_sim.model import PathLike
from npu_sim.report import checks, comparison, estimates, sweeps
from npu_sim.report.html import estimate_charts, sweep_charts
from npu_sim.report.html.error_maps import error_maps
from npu_sim.report.html.page import Figure, figure, label, layer_axis, logarithmic, titled, write_page
from npu_sim.report.html.roofline import rooflines
from npu_sim.report.tables import as_text, short_name
from npu_sim.report.text import memory_name, program_of

_MOST_NAMED = 4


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
        tables, findings, verdict = comparison.sections(result)
        facts = {"tables": as_text(list(tables)).strip("\n"), "findings": findings, "verdict": verdict}
        write_page(
            path, "dumps.html", title=result.model, result=result, maps=error_maps(result.diagnosis), **facts
        )
        return
    write_page(
        path,
        "check.html",
        title=result.model,
        result=result,
        verdict=checks.verdict(result),
        findings=checks.findings(result),
        settings=checks.settings(result),
        maps=error_maps(result.diagnosis),
        shares=_differing_shares(result),
        sqnr=_sqnr(result),
        infinity=math.inf,
        wording=checks,
    )


def write_sweep_page(result: SweepResult, path: PathLike) -> None:
    names, chosen = sweeps.model_names(result), result.best or result.nearest
    detailed = chosen or next(iter(result.front), None)
    rows = result.rows_of(detailed) if detailed else []
    energies = [
        (names[row.model] + (" (at least)" if row.energy_is_partial else ""), row.energy_causes)
        for row in rows
        if row.energy_causes
    ]
    write_page(
        path,
        "sweep.html",
        title="Sweep of "
        + (", ".join(names.values()) if len(names) <= _MOST_NAMED else f"{len(names)} models"),
        result=result,
        models=names,
        headline=_headline(result),
        chosen=chosen,
        blockers=[line for line in sweeps.verdict(result) if line.startswith("Blocked by")],
        budgets={
            name: f"budget {sweeps.FORMATS[name](most)}" for name, most in result.budgets.limits.items()
        },
        leaders=_leaders(result),
        plot=sweep_charts.designs(result),
        detailed=detailed if rows else None,
        energy=estimate_charts.by_cause("Energy (uJ)", energies),
        others=[design for design in result.designs if not design.pareto],
        figures={header: name for name, header in sweeps.HEADERS.items()},
        design_table=_design_table,
        wording=sweeps,
    )


def _headline(result: SweepResult) -> str:
    among = f" of the {len(result.designs):,} tried" if len(result.designs) < result.grid_size else ""
    if result.best:
        return f"The cheapest design{among} that meets the budgets"
    if result.nearest:
        return f"No design{among} meets the budgets. This is the nearest"
    return f"The best design{among} in each figure" if result.front else f"No design{among} runs every model"


def _design_table(result: SweepResult, designs: Sequence[Design]) -> sweeps.Cells:
    """The target's column gives way to the swept fields if the top of the page names the only target."""
    headers, rows, texts = sweeps.design_table(result, designs)
    is_named = bool(result.front) and len({design.target for design in result.designs}) == 1
    start = int(is_named and bool(result.fields))
    return headers[start:], [row[start:] for row in rows], texts


def _leaders(result: SweepResult) -> sweeps.Cells | None:
    """The designs of the front that have the least of some figure, for a sweep without budgets."""
    if not (front := result.front):
        return None
    leads: dict[int, list[str]] = defaultdict(list)
    for axis in result.axes:
        costs = [at_most(design, axis) for design in front]
        leads[costs.index(min(costs))].append(sweeps.HEADERS[axis])
    headers, rows, texts = sweeps.design_table(result, [front[at] for at in leads])
    cells = [[", ".join(axes), *row] for axes, row in zip(leads.values(), rows, strict=True)]
    return ["Best in", *headers], [*cells], ["Best in", *texts]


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
