"""What the charts claim: points under their roofs, a colour for each cause, and axes that can be read."""

import dataclasses
import math
import random

import numpy as np
import pytest

import npu_sim
from npu_sim.machine.timing.pipeline import Cause
from npu_sim.report import estimates
from npu_sim.report.html import estimate_charts
from npu_sim.report.html.colours import cause_colour
from npu_sim.report.html.page import logarithmic
from npu_sim.report.html.roofline import rooflines
from tests.support import MODELS


def estimated(target, model="tiny_cnn_int8.tflite"):
    emulator = npu_sim.Emulator(npu_sim.load(MODELS / model), target)
    return emulator.estimate(), emulator.target


@pytest.mark.parametrize("model", ["tiny_cnn_int8.tflite", "fully_connected.tosa"])
@pytest.mark.parametrize("target", ["reference", "ethos-u55-128", "systolic-32x32", "multicore-example"])
def test_no_point_lies_above_its_roof(model, target):
    charts = rooflines(*estimated(target, model))
    assert charts
    for roof, *traces in (chart["data"] for chart in charts):
        for trace in traces:
            limits = np.interp(trace["x"], roof["x"], roof["y"], left=0, right=0)
            assert np.all(trace["y"] <= limits * (1 + 1e-9))


def test_each_roofline_counts_the_bytes_of_its_own_memory():
    """The stem does 16 x 16 x 16 x 27 MACs in the 1,570 cycles that the architecture page works out."""
    estimate, target = estimated("reference")
    stem, macs = estimate.layers[0], 16 * 16 * 16 * 27
    for chart, memory in zip(rooflines(estimate, target), ("sram", "external"), strict=True):
        roof, *traces = chart["data"]
        (point,) = [
            (x, y)
            for trace in traces
            for x, y, text in zip(trace["x"], trace["y"], trace["hovertext"], strict=True)
            if text.startswith("0 stem<")
        ]
        assert point == pytest.approx((macs / stem.bytes_moved[memory], macs / stem.cycles))
        assert roof["y"][0] / roof["x"][0] == pytest.approx(target.memories[memory].bytes_per_cycle)


def test_a_cause_has_one_colour_in_every_chart_and_on_every_target():
    seen = {}
    for name in ("reference", "ethos-u55-128", "multicore-example"):
        estimate, target = estimated(name)
        bars = estimate_charts.by_cause("", [(name, estimates.latency_by_cause(estimate))])
        assert sum(trace["x"][0] for trace in bars["data"]) == pytest.approx(estimate.latency_ms)
        charts = [estimate_charts.timeline(estimate), estimate_charts.energy_by_layer(estimate), bars]
        for chart in [*filter(None, charts), *rooflines(estimate, target)]:
            for trace in (trace for trace in chart["data"] if "marker" in trace):
                assert seen.setdefault(trace["name"], trace["marker"]["color"]) == trace["marker"]["color"]
    assert len(set(seen.values())) == len(seen) > 5
    assert len({cause_colour(cause) for cause in Cause}) == len(Cause)


def test_a_memory_that_holds_only_an_arena_has_no_map():
    assert estimate_charts.memory_map(estimated("ethos-u55-128")[0], "sram") is None
    assert len(estimate_charts.memory_map(estimated("reference")[0], "sram")["data"][0]["x"]) > 2


def test_figures_that_leave_out_a_layer_are_called_lower_bounds():
    estimate, _ = estimated("reference")
    assert "at least" not in estimates.summary(estimate)
    shown = estimates.summary(dataclasses.replace(estimate, untimed_layers=("custom",)))
    assert "Latency  at least " in shown
    assert "Energy   at least " in shown


def test_a_logarithmic_axis_holds_its_values_and_a_readable_number_of_ticks():
    generator = random.Random(0)
    for _ in range(500):
        low = generator.choice([1, 2, 1e-3, 10 ** generator.uniform(-7, 7)])
        high = low * generator.choice([1, 1.01, 10 ** generator.uniform(0, 8)])
        axis = logarithmic("", [0, low, high, math.inf])
        start, end = (10**each for each in axis["range"])
        assert start < axis["tickvals"][0] <= low <= high <= axis["tickvals"][-1] < end
        assert 2 <= len(set(axis["ticktext"])) == len(axis["tickvals"]) <= 11
