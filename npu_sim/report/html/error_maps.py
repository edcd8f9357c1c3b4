"""Charts of where a mismatch's wrong values lie."""

import math
from typing import Any

import numpy as np

from npu_sim.check.mismatch.reading import Diagnosis
from npu_sim.report.html.colours import RED
from npu_sim.report.html.page import Figure, figure, label, titled

_MOST_CELLS = 128
_CASES_IN_A_ROW = 40
# Any error at all must stand out from none, however small its share of a cell.
_SHADES = [[0, "#e8edf2"], [1e-9, "#f0b3a8"], [1, RED]]


def error_maps(diagnosis: Diagnosis | None) -> dict[str, list[Figure]]:
    """By heading: all that was compared, and then the single tensors."""
    if not diagnosis:
        return {}
    maps = (
        {"Everything compared, in order": [_overview(diagnosis.shares)]} if len(diagnosis.shares) > 1 else {}
    )
    for source, wrong in diagnosis.maps.items():
        heading = f"{source} {list(wrong.shape)}: {np.count_nonzero(wrong):,} wrong"
        maps[heading] = [_map(wrong.reshape(-1, wrong.shape[-1]), "Position", "Channel")]
        if wrong.ndim > 3 and math.prod(wrong.shape[-3:-1]) > 1:
            maps[heading].append(_map(wrong.reshape(-1, *wrong.shape[-3:]).mean((0, 3)), "Row", "Column"))
    return maps


def _heatmap(cells: Any, **trace: Any) -> dict[str, Any]:
    bar = {"title": {"text": "Wrong"}, "tickformat": ".0%", "thickness": 10, "len": 0.55, "y": 0.25}
    return {
        "type": "heatmap",
        "z": cells,
        "zmin": 0,
        "zmax": 1,
        "colorscale": _SHADES,
        "colorbar": bar,
    } | trace


def _map(shares: np.ndarray, down: str, across: str) -> Figure:
    """A long axis is cut into bins, each of which has the mean of its cells."""
    starts, axes = [], []
    for axis, name in enumerate((down, across)):
        extent = shares.shape[axis]
        step = -(-extent // _MOST_CELLS)
        starts.append(np.arange(0, extent, step))
        counts = np.expand_dims(np.diff(starts[-1], append=extent), 1 - axis)
        shares = np.add.reduceat(shares.astype(float), starts[-1], axis) / counts
        ticks = {"dtick": 1} if extent <= 12 else {}
        axes.append(titled(name + f", {step} to a cell" * (step > 1), showgrid=False, **ticks))
    gaps = {f"{name}gap": int(len(each) <= 48) for name, each in zip("yx", starts, strict=True)}
    hover = f"{down} %{{y}}, {across.lower()} %{{x}}: %{{z:.1%}} wrong<extra></extra>"
    trace = _heatmap(shares.tolist(), y=starts[0].tolist(), x=starts[1].tolist(), hovertemplate=hover, **gaps)
    return figure([trace], axes[1], axes[0] | {"autorange": "reversed"}, height=280)


def _overview(shares: dict[str, float]) -> Figure:
    width = max(_CASES_IN_A_ROW, math.isqrt(4 * len(shares)))

    def in_rows(items: list[Any]) -> list[list[Any]]:
        padded = items + [None] * (-len(items) % width)
        return [padded[at : at + width] for at in range(0, len(padded), width)]

    cells = in_rows(list(shares.values()))
    trace = _heatmap(cells, text=in_rows(list(map(label, shares))), xgap=2, ygap=2, hoverongaps=False)
    trace |= {"hovertemplate": "%{text}: %{z:.1%} wrong<extra></extra>", "showscale": False}
    hidden = {"visible": False}
    return figure([trace], hidden, hidden | {"autorange": "reversed"}, height=min(30 + 22 * len(cells), 500))
