"""The HTML reports, as a browser shows them, and the trace."""

import html
import json
import os
import re
import subprocess

import pytest

import npu_sim
from npu_sim.ir import DType, ops
from tests.cli.running import cli
from tests.graphs import RandomNetwork
from tests.quantizer.support import gaussian
from tests.quantizer.test_source_layers import stack
from tests.support import MODELS, package, program

HOSTILE = "</script><img src=x onerror=console.error(1)><b>=1+1"
QUIET = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
LAYOUT_CHECK = """<script>
for (const box of document.querySelectorAll("html, .scrolls"))
  if (box.scrollWidth > box.clientWidth) console.error("clipped", box.querySelector("tr")?.textContent);
for (const chart of document.querySelectorAll(".chart"))
  for (const axis of "xy")
    if (chart.querySelector(`.${axis}title`) && chart.querySelectorAll(`.${axis}tick`).length < 2)
      console.error("fewer than two ticks", chart.layout[`${axis}axis`].title.text);
</script>"""


@pytest.fixture
def hostile_model(tmp_path):
    network = RandomNetwork(0)
    weights, bias = network.constant((8, 1, 1, 8)), network.constant(8, DType.INT32)
    sums = network.builder.add(ops.Conv2d(), network.input((1, 4, 4, 8)), weights, bias, name=HOSTILE)
    network.model(sums).save(tmp_path / "<i>odd.tosa")
    return tmp_path / "<i>odd.tosa"


def rendered(page):
    """The page's visible part after its scripts have run.

    A request, an error, a table wider than a window of 1,000 px or an axis of one tick reaches the console.
    """
    page.write_text(page.read_text("utf-8") + LAYOUT_CHECK, "utf-8")
    sandbox = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    options = ["--headless", "--disable-gpu", *QUIET, *sandbox, f"--user-data-dir={page.parent / 'profile'}"]
    options.append("--window-size=1000,800")
    command = [program("chromium"), *options, "--enable-logging=stderr", "--dump-dom", page.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert not [line for line in done.stderr.splitlines() if "CONSOLE" in line]
    assert "default-src 'none'" in done.stdout
    visible = done.stdout[done.stdout.index("<main>") : done.stdout.index("</main>")]
    return re.sub(r'<script.*?</script>|title="[^"]*"', "", visible, flags=re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "charts", "verdict"),
    [
        (("estimate", "--sram-curve"), 9, "Fits reference"),
        (("check", "--samples", 1), 1, "MATCH"),
        (
            ("sweep", "--set", "memory.sram.size_bytes=8KiB,1MiB", "--max-area-mm2", 1),
            2,
            "The cheapest design",
        ),
    ],
)
def test_each_page_draws_its_charts_and_shows_names_as_text(hostile_model, arguments, charts, verdict):
    package("tosa_tools")
    page = hostile_model.with_name("page.html")
    serial = ("--workers", 1) if arguments[0] == "sweep" else ()
    assert cli(*arguments, *serial, hostile_model, "--html", page).code == 0
    shown = rendered(page)
    assert shown.count('class="plot-container') == charts
    assert re.search("<h2>(.*?)</h2>", shown)[1].startswith(verdict)
    assert "<img" not in shown
    assert "<i>" not in shown
    assert "<i>odd.tosa" in html.unescape(shown)
    assert arguments[0] == "sweep" or HOSTILE[-30:] in html.unescape(shown)


def test_a_page_folds_repeated_blocks_until_it_is_sorted(tmp_path):
    model, page = stack(17), tmp_path / "page.html"
    npu_sim.quantize(model, gaussian(model, 2, 0), "int8").save(tmp_path / "m.tosa")
    estimate = cli("estimate", tmp_path / "m.tosa", "--html", page, "--json").json
    rows = re.findall(r"<tr.*?</tr>", page.read_text("utf-8").rpartition("<tbody>")[2], re.DOTALL)
    shown = [re.findall(r"<td.*?>(.*?)</td>", row) for row in rows if " hidden>" not in row]
    assert len(shown) < len(estimate["layers"]) / 2
    assert sum(int(cells[3].replace(",", "")) for cells in shown) == estimate["npu_cycles"]
    click = 'document.querySelector("th button").click();\n'
    head, end, foot = page.read_text("utf-8").rpartition("</script>")
    page.write_text(head + click + end + foot, "utf-8")
    body = rendered(page).rpartition("<tbody>")[2]
    assert (body.count("<tr"), body.count(" hidden")) == (len(estimate["layers"]), 0)


def test_energy_and_area_are_shown_with_their_basis_or_not_at_all(tmp_path):
    model, page = MODELS / "tiny_cnn_int8.tflite", tmp_path / "page.html"
    estimate = npu_sim.Emulator(npu_sim.load(model)).estimate()
    terminal = " ".join(cli("estimate", model, "--html", page).out.split())
    for shown in (terminal, html.unescape(page.read_text())):
        assert f"{estimate.energy_uj:#.3g} uJ" in shown
        assert f"{estimate.area_mm2:#.3g} mm2" in shown
        assert estimate.energy_note in shown
    assert f"mac {estimate.energy_causes['mac'] / estimate.energy_uj:.0%}" in terminal
    terminal = cli("estimate", model, "--target", "ethos-u55-128", "--html", page).out
    assert not re.search("Energy|Area", terminal + page.read_text().split("</main>")[0])
    both = cli("estimate", model, "--target", "reference", "--target", "ethos-u55-128").out
    assert re.search(r"Energy +[\d.]+ uJ +unknown", both)


def test_energy_without_the_hosts_share_is_called_a_lower_bound(tmp_path):
    on_host = ("--set", "support.max_stride=1", "--html", tmp_path / "page.html")
    assert "Energy   at least " in cli("estimate", MODELS / "tiny_cnn_int8.tflite", *on_host).out
    assert "<b>at least " in (tmp_path / "page.html").read_text()


def test_a_model_that_does_not_fit_gets_a_page_that_says_so(tmp_path):
    tight = ("--target", "ethos-u55-32", "--set", "memory.sram.size_bytes=4096")
    assert cli("estimate", MODELS / "ds_cnn.tosa", *tight, "--html", tmp_path / "page.html").code == 1
    assert "<h2>Does not fit</h2>" in (tmp_path / "page.html").read_text()


def test_the_trace_spans_the_latency_and_counts_the_sram(tmp_path):
    assert cli("estimate", MODELS / "ds_cnn.tosa", "--trace", tmp_path / "trace.json").code == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    estimate = npu_sim.Emulator(npu_sim.load(MODELS / "ds_cnn.tosa")).estimate()
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["name"] for span in spans} >= {layer.name for layer in estimate.layers}
    assert max(span["ts"] + span["dur"] for span in spans) == pytest.approx(
        1000 * estimate.latency_ms, rel=0.01
    )
    assert 0 < max(event["args"]["bytes"] for event in events if event["ph"] == "C") <= estimate.sram_bytes
