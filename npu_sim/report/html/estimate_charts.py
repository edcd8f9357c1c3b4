"""The charts of an estimate."""

import itertools
import math
from collections import defaultdict

from npu_sim.explore.advice import Study
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.accounting import Interval
from npu_sim.machine.timing.bus import memory_spec
from npu_sim.machine.timing.estimate import Estimate
from npu_sim.report.html.page import PALETTE, Figure, figure, label, logarithmic, titled
from npu_sim.report.tables import short_name
from npu_sim.report.text import KIB, memory_name

_USUAL_ENGINES = ("host", "dma", "compute")
_DASHES = ("solid", "dot", "dash", "dashdot", "longdash")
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
            "name": str(bound),
            "y": [each.engine for each in intervals],
            "base": [each.start / per_ms for each in intervals],
            "x": [(each.end - each.start) / per_ms for each in intervals],
            "hovertext": [
                f"{_named(e.layer.index, e.layer.name)}<br>{e.end - e.start:,} cycles" for e in intervals
            ],
            "hoverinfo": "text+name",
            "marker": {"line": {"width": 0}},
        }
        for bound, intervals in longest_first
    ]
    working = dict.fromkeys(each.engine for each in estimate.timeline)
    used = [engine for engine in dict.fromkeys([*_USUAL_ENGINES, *working]) if engine in working]
    engines = {"categoryorder": "array", "categoryarray": used, "fixedrange": True}
    height = 230 + 40 * max(len(used) - len(_USUAL_ENGINES), 0)
    return figure(traces, _time_axis(estimate), engines, barmode="overlay", height=height, showlegend=True)


def memory_map(estimate: Estimate, memory: str) -> Figure:
    per_ms = estimate.cycles_per_ms
    inside = (each for each in estimate.allocations if each.memory == memory)
    held = sorted(inside, key=lambda each: -each.size)[:_MOST_BUFFERS_DRAWN]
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
            "color": [PALETTE[at % len(PALETTE)] for at in range(len(held))],
            "opacity": 0.8,
            "line": {"width": 0.5, "color": "white"},
        },
    }
    return figure(
        [trace], _time_axis(estimate), titled("Address (KiB)", rangemode="tozero"), barmode="overlay"
    )


def roofline(study: Study) -> Figure | None:
    """Each layer's MAC rate against its MACs per byte of all bus traffic, under the memories' roofs."""
    layers = [
        row for row in study.estimate.layers if row.macs and row.cycles and sum(row.bytes_moved.values())
    ]
    if not layers:
        return None
    peak = study.target.macs_per_cycle
    intensities = [row.macs / sum(row.bytes_moved.values()) for row in layers]
    specs = {name: memory_spec(Memory(name), study.target) for name in study.target.memories}
    rates = {memory_name(name): spec.bytes_per_cycle * (1 + spec.duplex) for name, spec in specs.items()}
    left = min(*intensities, peak / max(rates.values())) / 2
    right = 2 * max(*intensities, peak / min(rates.values()))
    roofs = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": f"{name}: {rate:g} bytes a cycle",
            "x": [left, peak / rate, right],
            "y": [left * rate, peak, peak],
            "line": {"color": "#6c7a89", "dash": dash, "width": 1.5},
            "hoverinfo": "name",
        }
        for (name, rate), dash in zip(rates.items(), itertools.cycle(_DASHES), strict=False)
    ]
    points = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": label(kind),
            "x": [x for x, row in zip(intensities, layers, strict=True) if row.kind == kind],
            "y": [row.macs / row.cycles for row in layers if row.kind == kind],
            "hovertext": [
                f"{_named(row.index, row.name)}<br>bound by {row.bound}" for row in layers if row.kind == kind
            ],
            "hoverinfo": "text",
            "marker": {"size": 9, "opacity": 0.8},
        }
        for kind in dict.fromkeys(row.kind for row in layers)
    ]
    axes = logarithmic("MACs a byte moved"), logarithmic("MACs a cycle")
    return figure([*points, *roofs], *axes, height=380)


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
    return figure([trace], titled("SRAM (KiB)"), titled("Latency (ms)", rangemode="tozero"), height=280)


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


def _named(index: int, name: str) -> str:
    return f"{index} {label(short_name(name))}"
