"""The plot of a sweep's designs."""

import math
from collections.abc import Sequence
from typing import Any

from npu_sim.explore.sweep.results import Design, SweepResult
from npu_sim.report import sweeps
from npu_sim.report.html.colours import GREY, RED
from npu_sim.report.html.page import Figure, figure, label, logarithmic, titled
from npu_sim.report.text import KIB

_AXES = {
    "latency_ms": ("Latency (ms)", 1),
    "area_mm2": ("Area (mm2)", 1),
    "macs_per_cycle": ("MACs a cycle", 1),
    "memory_bytes": ("On-chip memory (KiB)", 1 / KIB),
    "energy_uj": ("Energy (uJ)", 1),
    "accuracy_loss": ("Accuracy loss (%)", 100),
}
"""Each figure's title and the factor to its unit, in order: the first take y and x, and the last colour."""
_SHADES = ((0, "#440154"), (0.35, "#39568c"), (0.7, "#1f968b"), (1, "#86c840"))
"""Viridis without its yellow end, which is faint on white."""
_LOGARITHMIC_FROM = 8
"""The ratio of the largest value to the least, above which a linear axis would crowd the small ones."""


def designs(result: SweepResult) -> Figure | None:
    """Latency against cost, with a third figure as colour. Figures in which the designs differ go first."""
    scored = [design for design in result.designs if not design.reason]
    if not scored:
        return None
    # A budget makes an axis even of a figure that some designs have no coefficients for.
    known = {name for name in result.axes if all(getattr(design, name) is not None for design in scored)}
    if "area_mm2" not in known:
        known |= {"macs_per_cycle", "memory_bytes"}
    y, *others = (name for name in _AXES if name in known)
    x, *rest = sorted(others, key=lambda name: not _varies(scored, name))
    colour = next((name for name in reversed(rest) if _varies(scored, name)), None)
    limits = result.budgets.limits
    groups = [
        ("over a budget", [d for d in scored if d.misses and not d.pareto], "x", 7),
        ("dominated", [d for d in scored if not d.misses and not d.pareto], "circle", 7),
        ("on the front, over a budget", [d for d in scored if d.misses and d.pareto], "x", 11),
        ("on the front", [d for d in scored if not d.misses and d.pareto], "circle", 13),
    ]
    traces: list[dict[str, Any]] = []
    for name, members, symbol, size in groups:
        if members:
            shades = _shades(members, scored, colour, has_bar=not traces) if colour else {"color": GREY}
            marker = {"symbol": symbol, "size": size, "line": {"color": "white", "width": 0.5}, **shades}
            traces.append({"name": name, "marker": marker, **_points(result, members, x, y)})
    chosen = result.best or result.nearest
    if chosen and not chosen.reason:
        ring = {"symbol": "circle-open", "size": 24, "color": RED, "line": {"width": 2.5}}
        name = "cheapest within the budgets" if result.best else "nearest miss"
        traces.append({"name": name, "marker": ring, **_points(result, [chosen], x, y)})
    lines = [(axis, limits[name] * _AXES[name][1]) for axis, name in (("x", x), ("y", y)) if name in limits]
    shapes = [_budget_line(*line, is_named=not at) for at, line in enumerate(lines)]
    return figure(
        traces,
        _axis(scored, x, limits.get(x)),
        _axis(scored, y, limits.get(y)),
        height=460,
        showlegend=True,
        shapes=shapes,
    )


def _shades(members: Sequence[Design], among: Sequence[Design], name: str, has_bar: bool) -> dict[str, Any]:
    """Each trace repeats the scale, since Plotly's legend cannot draw the colours of a shared one."""
    extent, title = _values(among, name), {"text": _AXES[name][0], "side": "right"}
    return {
        "color": _values(members, name),
        "colorscale": _SHADES,
        "cmin": min(extent),
        "cmax": max(extent),
        "showscale": has_bar,
        "colorbar": {"title": title, "thickness": 14, "len": 0.8, "y": 0, "yanchor": "bottom"},
    }


def _values(designs: Sequence[Design], name: str) -> list[float]:
    return [getattr(design, name) * _AXES[name][1] for design in designs]


def _varies(designs: Sequence[Design], name: str) -> bool:
    values = _values(designs, name)
    return not math.isclose(min(values), max(values), rel_tol=1e-6)


def _points(result: SweepResult, members: Sequence[Design], x: str, y: str) -> dict[str, Any]:
    def described(design: Design) -> str:
        figures = (f"{sweeps.HEADERS[name]}: {sweeps.figure_text(design, name)}" for name in result.axes)
        return "<br>".join(map(label, [design.target, *sweeps.settings_of(design), *figures]))

    return {
        "type": "scatter",
        "mode": "markers",
        "x": _values(members, x),
        "y": _values(members, y),
        "hovertext": [described(design) for design in members],
        "hoverinfo": "text",
    }


def _axis(designs: Sequence[Design], name: str, limit: float | None) -> dict[str, Any]:
    title, factor = _AXES[name]
    values = _values(designs, name) + ([] if limit is None else [limit * factor])
    low, high = min(values), max(values)
    if high > _LOGARITHMIC_FROM * low > 0:
        return logarithmic(title, values)
    margin = 0.08 * ((high - low) or high or 1)
    return titled(title, range=[low - margin, high + margin])


def _budget_line(axis: str, value: float, is_named: bool) -> dict[str, Any]:
    across = "y" if axis == "x" else "x"
    return {
        "type": "line",
        f"{axis}0": value,
        f"{axis}1": value,
        f"{across}ref": "paper",
        f"{across}0": 0,
        f"{across}1": 1,
        "line": {"color": RED, "width": 1, "dash": "dash"},
        "name": "budget",
        "showlegend": is_named,
    }
