"""The sweep's page gives its answer first, and plots each design once."""

import json
import re

import pytest

from tests.cli.running import cli
from tests.support import MODELS

GRID = ("--set", "memory.sram.size_bytes=32KiB,256KiB", "--set", "npu.clock_mhz=100,400")


def swept(tmp_path, *arguments):
    """The result, the text of the page's first section, the page's body, and its charts."""
    page, models = tmp_path / "page.html", (MODELS / "fully_connected.tosa", MODELS / "tiny_cnn_int8.tflite")
    result = cli("sweep", *models, *arguments, "--workers", 1, "--html", page, "--json").json
    body = page.read_text().split("</main>")[0]
    first = " ".join(re.sub("<.*?>", " ", re.search("<section.*?</section>", body, re.DOTALL)[0]).split())
    charts = [json.loads(each) for each in re.findall('application/json">(.*?)</script>', body)]
    return result, first, body, charts


def test_the_winning_settings_come_first_and_the_plot_rings_them(tmp_path):
    result, first, body, (plot, energy) = swept(tmp_path, *GRID, "--max-latency-ms", 0.03)
    assert first.startswith(
        "The cheapest design that meets the budgets Target reference "
        "memory.sram.size_bytes 32KiB npu.clock_mhz 400"
    )
    *groups, ring = plot["data"]
    drawn = [point for trace in groups for point in zip(trace["x"], trace["y"], strict=True)]
    assert sorted(drawn) == sorted((each["area_mm2"], each["latency_ms"]) for each in result["designs"])
    assert (*ring["x"], *ring["y"]) == (result["best"]["area_mm2"], result["best"]["latency_ms"])
    assert [line["y0"] for line in plot["layout"]["shapes"]] == [0.03]
    worst = max(map(sum, zip(*(trace["x"] for trace in energy["data"]), strict=True)))
    assert worst == pytest.approx(result["best"]["energy_uj"])
    assert "tiny_cnn_int8.tflite" in body
    assert str(MODELS) not in body


@pytest.mark.parametrize(
    ("arguments", "said", "charts"),
    [
        (("--set", "npu.clock_mhz=100", "--max-latency-ms", 0.001), "Blocked by latency on tiny_cnn", 2),
        (("--target", "reference", "--target", "ethos-u55-32", "--max-area-mm2", 1), "Blocked by area", 2),
        (("--target", "ethos-u55-32", "--set", "memory.sram.size_bytes=1KiB"), "No design runs every", 0),
    ],
)
def test_a_sweep_without_a_winner_says_why(tmp_path, arguments, said, charts):
    _, first, body, drawn = swept(tmp_path, *arguments)
    assert said in first
    assert '<section class="bad">' in body
    assert len(drawn) == charts
