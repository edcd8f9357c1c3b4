"""A sweep on the terminal, and the sentences and tables that its page shares."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from npu_sim.explore.sweep.judging import distance_from_budgets
from npu_sim.explore.sweep.results import Design, Metric, Miss, SweepResult, SweepRow
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import counted, format_bytes, format_mm2, format_ms, format_uj

Cells = tuple[Sequence[str], list[Sequence[object]], Sequence[str]]
"""A table's headers, its rows, and the headers of the columns that hold text."""

HEADERS: dict[Metric, str] = {
    "latency_ms": "Latency",
    "energy_uj": "Energy",
    "area_mm2": "Area",
    "macs_per_cycle": "MACs",
    "memory_bytes": "On-chip memory",
    "accuracy_loss": "Accuracy loss",
}
FORMATS: dict[Metric, Callable[[Any], str]] = {
    # Designs that are neighbours on the front may differ only in the fourth digit.
    "latency_ms": lambda ms: f"{ms:#.4g} ms" if 1e-4 <= ms < 1 else format_ms(ms),
    "energy_uj": format_uj,
    "area_mm2": format_mm2,
    "macs_per_cycle": "{:,}".format,
    "memory_bytes": format_bytes,
    "accuracy_loss": lambda share: f"{100 * share:.3g}%",
}
_MOST_ROWS = 40
_MOST_MISSES = 10
_MOST_REASONS = 3


def on_terminal(result: SweepResult) -> list[RenderableType]:
    parts: list[RenderableType] = [*verdict(result)]
    if chosen := result.best or result.nearest:
        parts += ["", table(*model_table(result, chosen)), ""]
    elif len(result.rows) <= _MOST_ROWS:
        parts += [_all_rows(result), ""]
    if front := result.front:
        heading = f"The Pareto front of {_listed([_noun(axis) for axis in result.axes])}"
        if result.best:
            heading, front = f"{heading}, within the budgets", [each for each in front if each.meets_budgets]
        elif result.nearest:
            heading, front = (
                f"{heading}, nearest first",
                sorted(front, key=distance_from_budgets)[:_MOST_MISSES],
            )
        worst = " (each figure is the worst model's)" if len(model_names(result)) > 1 else ""
        parts += [f"{heading}{worst}:", table(*design_table(result, front)), ""]
    reasons = Counter(design.reason for design in result.designs if design.reason)
    parts += [f"No score for {counted(n, 'design')}: {why}" for why, n in reasons.most_common(_MOST_REASONS)]
    if chosen or len(result.rows) > _MOST_ROWS:
        parts += ["--csv writes every model's figures, or reason, on every design."]
    return [*parts, summary(result), *result.notes]


def verdict(result: SweepResult) -> list[str]:
    """The design to build, or the nearest miss and what blocks it. Nothing if there was no budget."""
    design = result.best or result.nearest
    if design is None:
        return []
    among = f" of the {len(result.designs):,} tried" if len(result.designs) < result.grid_size else ""
    named = f"{design.target} with {', '.join(settings_of(design))}" if design.settings else design.target
    if design.reason:
        return [f"No design{among} meets the budgets. The nearest: {named}", f"Blocked by {design.reason}"]
    limits = result.budgets.limits
    figures = [
        f"{HEADERS[axis]} {figure_text(design, axis)}"
        + (f" (budget {FORMATS[axis](limits[axis])})" if axis in limits else "")
        for axis in result.axes
    ]
    if not result.best:
        blocks = [_blocker(miss, model_names(result)) for miss in design.misses]
        return [f"No design{among} meets the budgets. The nearest: {named}", *blocks, "; ".join(figures)]
    cheapest = "least area" if "area_mm2" in result.axes else "fewest MACs, then least memory"
    return [f"The cheapest design{among} that meets the budgets ({cheapest}): {named}", "; ".join(figures)]


def _blocker(miss: Miss, names: dict[str, str]) -> str:
    shown, start = FORMATS[miss.figure], f"Blocked by {_noun(miss.figure)}"
    if miss.value is None:
        return f"{start}: the target has no coefficients for it."
    start += f" on {names[miss.model]}" if miss.model else ""
    if miss.value <= miss.limit:
        return f"{start}: layers run on the host, and the target has no energy.host_mw."
    if miss.figure == "accuracy_loss":
        return f"{start}: {shown(miss.value)}, and --max-accuracy-loss is {miss.limit:g}."
    cause = f" The largest share: {miss.cause}." if miss.cause else ""
    over = 100 * (miss.value / miss.limit - 1)
    return f"{start}: {shown(miss.value)} is {over:,.1f}% over {shown(miss.limit)}.{cause}"


def summary(result: SweepResult) -> str:
    compilers = dict.fromkeys(
        f"{row.compiler} {row.vela_version or ''}".strip() for row in result.rows if row.status == "ok"
    )
    counts = [f"{len(result.front):,} on the Pareto front"]
    if result.budgets.limits:
        counts.append(f"{sum(design.meets_budgets for design in result.designs):,} within the budgets")
    counts.append(f"{sum(bool(design.reason) for design in result.designs):,} without a score")
    tried = counted(len(result.designs), "design")
    if len(result.designs) < result.grid_size:
        tried += f" searched of {result.grid_size:,}"
    return f"{tried}, {counted(len(result.rows), 'point')}: {', '.join(counts)}." + (
        f" Compiler: {', '.join(compilers)}." if compilers else ""
    )


def settings_of(point: SweepRow | Design) -> list[str]:
    return [f"{field}={value}" for field, value in point.settings.items()]


def model_names(result: SweepResult) -> dict[str, str]:
    """Each model's file name, after as many of its folders as tell it from the others."""
    paths = {model: Path(model).parts for model in dict.fromkeys(row.model for row in result.rows)}

    def name(model: str) -> str:
        for depth in range(1, len(paths[model]) + 1):
            if sum(parts[-depth:] == paths[model][-depth:] for parts in paths.values()) == 1:
                return str(Path(*paths[model][-depth:]))
        return model

    return {model: name(model) for model in paths}


def figure_text(point: SweepRow | Design, figure: Metric) -> str:
    if (value := getattr(point, figure)) is None:
        return ""
    is_unbounded = (
        isinstance(point, SweepRow) and point.is_unbounded and figure in ("latency_ms", "energy_uj")
    )
    is_least = is_unbounded or (figure == "energy_uj" and point.energy_is_partial)
    return ("at least " if is_least else "") + FORMATS[figure](value)


def design_table(result: SweepResult, designs: Sequence[Design]) -> Cells:
    has_outcome = bool(result.budgets.limits) or any(design.reason for design in designs)
    outcome = ["Budgets" if result.budgets.limits else "Reason"] if has_outcome else []
    headers = ["Target", *result.fields, *(HEADERS[axis] for axis in result.axes), *outcome]
    rows: list[Sequence[object]] = [
        [
            design.target,
            *design.settings.values(),
            *(figure_text(design, axis) for axis in result.axes),
            *(_outcome(result, design) for _ in outcome),
        ]
        for design in designs
    ]
    return headers, rows, ["Target", *outcome]


def _outcome(result: SweepResult, design: Design) -> str:
    if design.reason or not result.budgets.limits:
        return design.reason
    if design.misses:
        return "misses " + _listed([_noun(miss.figure) for miss in design.misses])
    return "met, cheapest" if result.best and design.number == result.best.number else "met"


def model_table(result: SweepResult, design: Design) -> Cells:
    """How each model does on one design."""
    names, rows = model_names(result), result.rows_of(design)
    headers, figures = _row_figures(rows)
    cells: list[Sequence[object]] = [
        [short_name(names[row.model]), *each] for row, each in zip(rows, figures, strict=True)
    ]
    return ["Model", *headers], cells, ["Model", headers[-1]]


def _all_rows(result: SweepResult) -> RenderableType:
    names, (headers, figures) = model_names(result), _row_figures(result.rows)
    cells = [
        [short_name(names[row.model]), row.target, *row.settings.values(), *each]
        for row, each in zip(result.rows, figures, strict=True)
    ]
    return table(["Model", "Target", *result.fields, *headers], cells, ["Model", "Target", headers[-1]])


def _row_figures(rows: Sequence[SweepRow]) -> tuple[list[str], list[list[str]]]:
    """The headers of the columns that any row fills, and each row's cells."""
    cells = [_cells(row) for row in rows]
    headers = [header for header in cells[0] if any(each[header] for each in cells)]
    return headers, [[each[header] for header in headers] for each in cells]


def _cells(row: SweepRow) -> dict[str, str]:
    is_ok, does_not_fit = row.status == "ok", row.status == "does not fit"
    reason = f"does not fit: needs {row.sram_bytes:,} bytes" if does_not_fit else row.reason
    return {
        "Latency": figure_text(row, "latency_ms"),
        "Energy": figure_text(row, "energy_uj"),
        "Accuracy": "" if row.accuracy is None else f"{row.accuracy:.1%}",
        "Memory in use": format_bytes(row.sram_bytes or 0) if is_ok else "",
        "MAC use": f"{row.mac_use:.0%}" if is_ok else "",
        "Bound by, or reason": reason or row.bound or "-",
    }


def _noun(figure: Metric) -> str:
    return HEADERS[figure] if figure == "macs_per_cycle" else HEADERS[figure].lower()


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
