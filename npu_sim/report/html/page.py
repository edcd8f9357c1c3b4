"""Fills a template and writes it. Jinja escapes text; `label` does the same for Plotly's own markup."""

import html
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from npu_sim import __version__, files
from npu_sim.ir import Layer
from npu_sim.model import PathLike
from npu_sim.report import text
from npu_sim.report.html.colours import BLUE, ORANGE, cause_colour
from npu_sim.report.tables import short_name

Figure = dict[str, Any]

_LOG_MARGIN = 0.06
"""In decades: the room at each end of a logarithmic axis, so that no marker is cut."""


def label(name: object) -> str:
    """A user's text, safe in a chart."""
    return html.escape(text.printable(str(name)), quote=False)


def layer_label(layer: Layer) -> str:
    return f"{layer.index} {label(short_name(layer.name))}"


def figure(traces: Sequence[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    axis = {"gridcolor": "#e8ebef", "zeroline": False, "automargin": True}
    common = {
        "height": 340,
        "margin": {"l": 10, "r": 30, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "colorway": (BLUE, ORANGE),
        "hovermode": "closest",
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "modebar": {"orientation": "v"},
    }
    return {"data": list(traces), "layout": common | {"xaxis": axis | x, "yaxis": axis | y} | layout}


def titled(title: str, **axis: Any) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 10}, **axis}


def layer_axis(indices: Iterable[int]) -> dict[str, Any]:
    """Whole ticks, and two of them even for one layer."""
    ordered = sorted(indices) or [0]
    first, last = ordered[0], max(ordered[-1], ordered[0] + 1)
    return titled("Layer", range=[first - 0.6, last + 0.6], **({"dtick": 1} if last - first < 20 else {}))


def logarithmic(title: str, values: Iterable[float]) -> dict[str, Any]:
    """An axis that runs from a tick below the positive values to one above them, so it has two or more."""
    positive = [value for value in values if 0 < value < math.inf] or [1]
    low, high = min(positive), max(positive)
    steps = (1, 2, 5) if high < 300 * low else (1,)
    decades = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [step * 10.0**decade for decade in decades for step in steps]
    first = max(tick for tick in ticks if tick <= low)
    last = min(tick for tick in ticks if tick >= high and tick > first)
    ticks = [tick for tick in ticks if first <= tick <= last]
    ends = [math.log10(first) - _LOG_MARGIN, math.log10(last) + _LOG_MARGIN]
    return titled(title, type="log", range=ends, tickvals=ticks, ticktext=[f"{t:,.10g}" for t in ticks])


def write_page(path: PathLike, template: str, **facts: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("npu_sim.report.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=text.format_bytes,
        ms=text.format_ms,
        colour=cause_colour,
        printable=text.printable,
        grouped="{:,}".format,
        percent="{:.0%}".format,
    )
    page = environment.get_template(template).render(plotly=get_plotlyjs(), version=__version__, **facts)
    files.write_file(Path(path), page)
