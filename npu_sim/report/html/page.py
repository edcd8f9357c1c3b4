"""Fills a template and writes it. Jinja escapes text; `label` does the same for Plotly's own markup."""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from npu_sim import __version__, files
from npu_sim.model import PathLike
from npu_sim.report import text
from npu_sim.report.tables import short_name

Figure = dict[str, Any]

PALETTE = ("#2a6fb0", "#e08a1e", "#2f9160", "#c2453d", "#7d5bb5", "#1f9aa8", "#a8763e", "#c75c9e", "#6c7a89")


def label(name: object) -> str:
    """A user's text, safe in a chart."""
    return html.escape(text.printable(str(name)), quote=False)


def figure(traces: Sequence[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    axis = {"gridcolor": "#e8ebef", "zeroline": False, "automargin": True}
    common = {
        "height": 340,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "colorway": PALETTE,
        "hovermode": "closest",
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
    }
    return {"data": list(traces), "layout": common | {"xaxis": axis | x, "yaxis": axis | y} | layout}


def titled(title: str, **axis: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **axis}


def logarithmic(title: str) -> dict[str, Any]:
    return titled(title, type="log", dtick="D2", tickformat="~g", minorloglabels="complete")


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
        short=short_name,
        printable=text.printable,
        grouped="{:,}".format,
        percent="{:.0%}".format,
    )
    page = environment.get_template(template).render(plotly=get_plotlyjs(), version=__version__, **facts)
    files.write_file(Path(path), page)
