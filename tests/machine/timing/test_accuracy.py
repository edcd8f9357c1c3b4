"""The built-in targets against the published measurements, on the programs that were measured.

No fit runs here. `make accuracy ARGS=--write` keeps the constants of each fit that left a network out.
"""

import re
from statistics import median

import pytest

import npu_sim
from tests.support import ROOT, shared

pytestmark = pytest.mark.long

FAMILIES = ("ethos-u55", "ethos-u85")


@pytest.fixture(scope="module")
def tool():
    shared("cycles/networks.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "tools")
        import fit_timing

        yield fit_timing


def results_of(tool, *sets):
    left_out = tool.read_left_out()
    return [
        tool.result_of(row, row.target({}), group.target(row, left_out[group.name][row.model]))
        for group in tool.GROUPS
        if group.name in FAMILIES
        for row in group.rows(tool.read_rows())
        if row["set"] in sets
    ]


@pytest.fixture(scope="module")
def networks(tool):
    return results_of(tool, "fvp", "fpga")


def figures(errors):
    sizes = [abs(error) for error in errors]
    return f"{median(sizes):.1f} / {max(sizes):.1f}"


def assert_in_the_manual(name, errors):
    """`errors` gives those of the shipped constants, or of the fits that left each row's model out."""
    fitted, left_out = errors("fitted"), errors("left_out")
    line = re.search(rf"^\| {name} \|.*", (ROOT / "docs" / "timing.md").read_text(), re.MULTILINE)[0]
    _, _, count, _, *stated, _ = (cell.strip(" *") for cell in line.split("|"))
    assert (int(count), *stated) == (len(fitted), figures(fitted), figures(left_out))


def totals(results):
    return lambda column: [each.error(column) for each in results]


def test_sample_the_readme_states_the_errors_on_networks_left_out(networks):
    line = re.search(r"^\| Cycles, simulator \|.*", (ROOT / "README.md").read_text(), re.MULTILINE)[0]
    typical, worst = re.search(r"median error ([\d.]+)%, worst ([\d.]+)%", line).groups()
    assert f"{len(networks)} runs" in line
    assert figures(totals(networks)("left_out")) == f"{typical} / {worst}"
    assert float(typical) <= 2.5 and float(worst) <= 10
    assert_in_the_manual("Networks on Arm's FVP and an FPGA", totals(networks))


@pytest.mark.parametrize("family", ["u55", "u65", "u85"])
def test_sample_each_family_has_the_errors_that_its_targets_state(networks, family):
    own = [each for each in networks if each.row.family == family]
    errors = totals(own)("left_out")
    assert_in_the_manual(f"of them Ethos-{family.upper()}", totals(own))
    assert median(map(abs, errors)) <= 4
    for name in {each.row["target"] for each in own}:
        span = npu_sim.load_target(name).validation.error_span_percent
        assert span == (round(min(errors), 1), round(max(errors), 1))


def test_sample_long_layers(networks):
    def errors(column):
        return [error for each in networks for error in each.layer_errors(column)]

    assert_in_the_manual("Their layers of 10,000 cycles or more", errors)
    assert median(map(abs, errors("left_out"))) <= 5


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("Networks with ideal memory", "fvp-ideal"),
        ("RNNoise with swept latency or bandwidth", "fvp-sweep"),
        ("Single operators on the FVP", "fvp-op"),
    ],
)
def test_the_other_measurements(tool, name, rows):
    assert_in_the_manual(name, totals(results_of(tool, rows)))
