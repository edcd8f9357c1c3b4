"""The chips against every published measurement on silicon, at the figures that the manual states.

No fit runs here. `make accuracy ARGS=--write` keeps the constants of each fit that left a network out.
"""

import re
from statistics import median

import pytest

import npu_sim
from tests.support import ROOT, shared

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def tool():
    shared("cycles/silicon.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "tools")
        import fit_chips

        yield fit_chips


@pytest.fixture(scope="module")
def errors(tool):
    return tool.left_out_errors(tool.silicon_rows(), tool.read_left_out())


def line_of(page, name):
    return re.search(rf"^\| {name} \|.*", (ROOT / page).read_text(), re.MULTILINE)[0]


def figures(errors):
    sizes = [abs(error) for error in errors]
    return f"{median(sizes):.1f} / {max(sizes):.1f}"


def test_sample_the_readme_states_the_errors_on_networks_left_out(tool, errors):
    sizes = [abs(error) for row, error in errors.items() if row.grade in tool.SCORED]
    line = line_of("README.md", "Cycles, silicon")
    assert f"{len(sizes)} runs" in line
    assert f"median error {median(sizes):.1f}%, worst {max(sizes):.1f}%" in line
    assert median(sizes) <= 7 and sum(size <= 15 for size in sizes) >= 0.8 * len(sizes)


def test_sample_each_chip_states_its_own_errors(tool, errors):
    for chip in tool.START:
        stated = npu_sim.load_target(chip).validation
        assert stated == type(stated)(**tool.validation_of(chip, errors))
        own = [row for row in errors if row.chip == chip and row.grade in tool.SCORED]
        shipped, unseen = figures(100 * row.error({}) for row in own), figures(errors[row] for row in own)
        assert f"| {len(own)} | {shipped} | {unseen} |" in line_of("docs/chips.md", rf"`{chip}`(?=.* / )")


def test_sample_the_weak_rows_are_stated_too(errors):
    weak = [error for row, error in errors.items() if row.grade == "C"]
    assert f"{figures(weak)}%" in (ROOT / "docs" / "chips.md").read_text()
