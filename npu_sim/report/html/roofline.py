"""A roofline for each memory, in which a layer's intensity counts the bytes of that memory alone."""

from typing import Any, NamedTuple

from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.bus import memory_spec
from npu_sim.machine.timing.estimate import Estimate, LayerEstimate
from npu_sim.machine.timing.pipeline import Cause
from npu_sim.report.html.colours import cause_colour
from npu_sim.report.html.page import Figure, figure, label, layer_label, logarithmic
from npu_sim.report.text import memory_name
from npu_sim.target.schema import Target


class _LayerRate(NamedTuple):
    layer: LayerEstimate
    macs: float
    """Those of the main array, counted in multiplier cycles as its peak rate is."""
    cycles: float


def rooflines(estimate: Estimate, target: Target) -> list[Figure]:
    specs = {name: memory_spec(Memory(name), target) for name in target.memories}
    bandwidths = {name: spec.bytes_per_cycle * (1 + spec.duplex) for name, spec in specs.items()}
    peak = target.macs_per_cycle
    rates = [_rate(layer, peak, bandwidths) for layer in estimate.layers if layer.mac_use]
    return [
        _roofline(name, bandwidth, peak, rates)
        for name, bandwidth in bandwidths.items()
        if any(rate.layer.bytes_moved[name] for rate in rates)
    ]


def _rate(layer: LayerEstimate, peak: int, bandwidths: dict[str, float]) -> _LayerRate:
    """A layer's cycles omit what other layers hide, such as a prefetch, but its bytes include that.

    The rate must cover the same work as the intensity, so the layer takes at least as long as it occupies
    the array or any memory.
    """
    macs = layer.mac_use * layer.cycles * peak
    transfers = (layer.bytes_moved[name] / bandwidth for name, bandwidth in bandwidths.items())
    return _LayerRate(layer, macs, max(layer.cycles, layer.mac_use * layer.cycles, *transfers))


def _roofline(memory: str, bandwidth: float, peak: int, rates: list[_LayerRate]) -> Figure:
    shown = [rate for rate in rates if rate.layer.bytes_moved[memory]]
    points = [
        _points(bound, memory, [rate for rate in shown if rate.layer.bound == bound])
        for bound in sorted({rate.layer.bound for rate in shown})
    ]
    ridge = peak / bandwidth
    name = label(memory_name(memory))
    x = logarithmic(f"MACs a byte of {name}", [ridge / 2, 2 * ridge, *(x for p in points for x in p["x"])])
    y = logarithmic("MACs a cycle", [peak / 4, peak, *(rate.macs / rate.cycles for rate in rates)])
    left, right = (10**end for end in x["range"])
    roof = {
        "type": "scatter",
        "mode": "lines",
        "name": f"{bandwidth:.3g} bytes a cycle" if bandwidth < 100 else f"{bandwidth:,.0f} bytes a cycle",
        "x": [left, ridge, right],
        "y": [left * bandwidth, peak, peak],
        "line": {"color": cause_colour(Cause.of_memory(Memory(memory))), "width": 1.5},
        "hoverinfo": "name",
    }
    return figure([roof, *points], x, y)


def _points(bound: str, memory: str, rates: list[_LayerRate]) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": label(bound),
        "x": [rate.macs / rate.layer.bytes_moved[memory] for rate in rates],
        "y": [rate.macs / rate.cycles for rate in rates],
        "hovertext": [f"{layer_label(rate.layer.layer)}<br>{label(rate.layer.kind)}" for rate in rates],
        "hoverinfo": "text+name",
        "marker": {
            "size": 9,
            "opacity": 0.85,
            "color": cause_colour(bound),
            "symbol": ["diamond" if rate.cycles > rate.layer.cycles else "circle" for rate in rates],
        },
    }
