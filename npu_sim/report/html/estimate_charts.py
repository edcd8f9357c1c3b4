"""The charts of an estimate."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from npu_sim.explore.advice import Study
from npu_sim.machine.program import RUNTIME_REGION
from npu_sim.machine.timing.accounting import Interval
from npu_sim.machine.timing.estimate import Estimate
from npu_sim.report.html.colours import cause_colour
from npu_sim.report.html.page import Figure, figure, label, layer_axis, layer_label, titled
from npu_sim.report.tables import short_name
from npu_sim.report.text import KIB

_USUAL_ENGINES = ("host", "dma", "compute")
_BUFFER_SHADES = ("#53657a", "#8fa1b5", "#6f8298", "#b3c0ce")
"""Greys, since a colour would suggest a cause."""
_MOST_BUFFERS_DRAWN = 4000


def timeline(estimate: Estimate) -> Figure:
    """Each engine's work against time, coloured by what bounds it."""
    per_ms = estimate.cycles_per_ms
    by_bound: dict[str, list[Interval]] = defaultdict(list)
    for interval in _merged(estimate.timeline):
        by_bound[interval.bound].append(interval)
    longest_first = sorted(by_bound.items(), key=lambda item: -sum(i.end - i.start for i in item[1]))
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": label(bound),
            "y": [each.engine for each in intervals],
            "base": [each.start / per_ms for each in intervals],
            "x": [(each.end - each.start) / per_ms for each in intervals],
            "hovertext": [f"{layer_label(e.layer)}<br>{e.end - e.start:,} cycles" for e in intervals],
            "hoverinfo": "text+name",
            "marker": {"color": cause_colour(bound), "line": {"width": 0}},
        }
        for bound, intervals in longest_first
    ]
    working = dict.fromkeys(each.engine for each in estimate.timeline)
    used = [engine for engine in dict.fromkeys([*_USUAL_ENGINES, *working]) if engine in working]
    engines = {"categoryorder": "array", "categoryarray": used, "fixedrange": True}
    height = 230 + 40 * max(len(used) - len(_USUAL_ENGINES), 0)
    return figure(traces, _time_axis(estimate), engines, barmode="overlay", height=height, showlegend=True)


def memory_map(estimate: Estimate, memory: str) -> Figure | None:
    """None if there is only one box to draw, as for the arena of Vela's program."""
    per_ms = estimate.cycles_per_ms
    inside = (
        each for each in estimate.allocations if each.memory == memory and each.region != RUNTIME_REGION
    )
    held = sorted(inside, key=lambda each: -each.size)[:_MOST_BUFFERS_DRAWN]
    if len(held) < 2:
        return None
    # Regions of one memory are drawn one above the other.
    floors: dict[str, int] = {}
    top = 0
    for region in dict.fromkeys(each.region for each in held):
        floors[region] = top
        top += max(each.base + each.size for each in held if each.region == region)
    trace = {
        "type": "bar",
        "x": [each.start / per_ms for each in held],
        "offset": 0,
        "width": [(each.end - each.start) / per_ms for each in held],
        "base": [(floors[each.region] + each.base) / KIB for each in held],
        "y": [each.size / KIB for each in held],
        "hovertext": [f"{label(short_name(e.name))}<br>{e.size:,} bytes at {e.base:#x}" for e in held],
        "hoverinfo": "text",
        "marker": {
            "color": [_BUFFER_SHADES[at % len(_BUFFER_SHADES)] for at in range(len(held))],
            "line": {"width": 0.5, "color": "white"},
        },
    }
    return figure(
        [trace], _time_axis(estimate), titled("Address (KiB)", rangemode="tozero"), barmode="overlay"
    )


def by_cause(title: str, bars: Sequence[tuple[str, Mapping[str, float]]]) -> Figure | None:
    """A stacked bar for each name. Bars stand by position, since two may have the same name."""
    causes = {cause for _, parts in bars for cause, amount in parts.items() if amount}
    if not causes:
        return None
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": label(cause),
            "y": list(range(len(bars))),
            "x": [parts.get(cause, 0) for _, parts in bars],
            "hovertemplate": "%{x:.4~g}",
            "marker": {"color": cause_colour(cause)},
        }
        for cause in sorted(causes, key=lambda cause: (-sum(p.get(cause, 0) for _, p in bars), cause))
    ]
    names = {
        "tickvals": list(range(len(bars))),
        "ticktext": [f"{label(short_name(name))} " for name, _ in bars],
        "autorange": "reversed",
        "showgrid": False,
        "fixedrange": True,
    }
    height = 120 + 36 * len(bars)
    return figure(traces, titled(title), names, barmode="stack", height=height, showlegend=True)


def energy_by_layer(estimate: Estimate) -> Figure | None:
    if not estimate.energy_causes:
        return None
    traces = [
        {
            "type": "bar",
            "name": label(cause),
            "x": [row.index for row in estimate.layers],
            "y": [(row.energy_causes or {}).get(cause, 0) for row in estimate.layers],
            "hovertext": [layer_label(row.layer) for row in estimate.layers],
            "hovertemplate": "%{hovertext}<br>%{y:.3~g} uJ",
            "marker": {"color": cause_colour(cause)},
        }
        for cause in estimate.energy_causes
    ]
    axes = layer_axis(row.index for row in estimate.layers), titled("Energy (uJ)")
    return figure(traces, *axes, barmode="stack", height=280, showlegend=True)


def sram_curve(study: Study) -> Figure | None:
    if not study.sram_curve:
        return None
    trace = {
        "type": "scatter",
        "mode": "lines+markers",
        "line": {"shape": "hv"},
        "x": [each.sram_bytes / KIB for each in study.sram_curve],
        "y": [each.latency_ms for each in study.sram_curve],
    }
    return figure(
        [trace],
        titled("SRAM (KiB)", rangemode="tozero"),
        titled("Latency (ms)", rangemode="tozero"),
        height=280,
    )


def _merged(intervals: tuple[Interval, ...]) -> list[Interval]:
    """Join a layer's tiles where the gaps between them are too short to see."""
    gap = max((each.end for each in intervals), default=0) / 20_000
    merged: list[Interval] = []
    for each in sorted(intervals, key=lambda each: (each.engine, each.start)):
        last = merged[-1] if merged else None
        same = last and (last.engine, last.layer, last.bound) == (each.engine, each.layer, each.bound)
        if last and same and each.start - last.end <= gap:
            merged[-1] = last._replace(end=each.end)
        else:
            merged.append(each)
    return merged


def _time_axis(estimate: Estimate) -> dict[str, object]:
    end = max((each.end for each in estimate.timeline), default=1) / estimate.cycles_per_ms
    # Left to itself, a bar chart puts no ticks closer than its bars.
    decade = 10 ** math.floor(math.log10(max(end, 1e-9)))
    return titled("Time (ms)", range=[0, end], dtick=decade / (5 if end < 3 * decade else 1))
