"""Random layers catch each bug that is planted in the example RTL, and `check` says what it is."""

import functools
import shlex
import shutil
import sys

import pytest

import npu_sim
from tests.cli.running import cli
from tests.rtl.bugs import BUGS
from tests.support import ROOT, program
from tests.vectors.support import CNN
from tools.rtl.simulate import read_cases, run, simulate

CASES_AT_ONCE = 16
ENOUGH_WRONG = 8
FIRST_LAYERS = 40
RARE = ("negative ties", "no ties to even")
"""These show in too few of the first layers to be named from them."""


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """Gives a folder without dumps. Fewer layers are the first of the 200, since the seed is the same."""
    program("iverilog")

    @functools.cache
    def written(count):
        folder = tmp_path_factory.mktemp("layers")
        npu_sim.write_random_vectors(count, folder, "reference", formats=["hex"])
        return folder

    def cleared(count):
        for path in written(count).glob("*/*/*.dut.hex"):
            path.unlink()
        return written(count)

    return cleared


@pytest.fixture
def folder(layers):
    return layers(FIRST_LAYERS)


def simulate_until_wrong(folder, sources):
    """As a regression does, this stops after a few failures."""
    cases, wrong = list(filter(None, read_cases(folder))), 0
    for first in range(0, len(cases), CASES_AT_ONCE):
        run(folder, cases[first : first + CASES_AT_ONCE], sources)
        for case in cases[first : first + CASES_AT_ONCE]:
            ours, theirs = (folder / case["FOLDER"] / name for name in ("output.hex", "output.dut.hex"))
            wrong += ours.read_text().splitlines()[1:] != theirs.read_text().splitlines()
        if wrong >= ENOUGH_WRONG:
            return


def assert_named(bug, result):
    assert not result.passed
    certain = [each.text for each in result.diagnosis.causes if each.is_certain]
    assert any(bug.cause in each for each in certain) if bug.cause else not certain, result.diagnosis
    if bug.pattern:
        assert any(bug.pattern in each.text for each in result.diagnosis.patterns), result.diagnosis


@pytest.mark.parametrize("count", [FIRST_LAYERS, pytest.param(200, marks=pytest.mark.long)])
def test_the_unit_passes_without_a_bug(layers, count):
    folder = layers(count)
    ran, _ = simulate(folder)
    result = npu_sim.check_dumps(None, folder)
    assert (result.passed, result.dumped_cases, result.diagnosis) == (True, ran, None)
    assert ran > count


@pytest.mark.parametrize("name", [each for each in BUGS if each not in RARE])
def test_the_first_failures_name_the_bug(folder, tmp_path, name):
    simulate_until_wrong(folder, BUGS[name].planted_in(tmp_path))
    assert_named(BUGS[name], npu_sim.check_dumps(None, folder))


@pytest.mark.long
@pytest.mark.parametrize("name", BUGS)
def test_200_layers_name_the_bug(layers, tmp_path, name):
    folder = layers(200)
    simulate(folder, sources=BUGS[name].planted_in(tmp_path))
    assert_named(BUGS[name], npu_sim.check_dumps(None, folder))


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("sign and magnitude weights", 1),
        pytest.param("bias of the last channel", 2, marks=pytest.mark.long),
        pytest.param("right edge", 4, marks=pytest.mark.long),
    ],
)
def test_a_failure_shrinks_to_a_layer_that_fails_by_the_bug_alone(folder, tmp_path, name, terms):
    sources, small = BUGS[name].planted_in(tmp_path), tmp_path / "small"
    simulate_until_wrong(folder, sources)
    result = npu_sim.check_dumps(None, folder)
    shrunk = npu_sim.shrink_case(result, small, lambda vectors: simulate(vectors, sources=sources))
    assert shrunk.is_simulated
    assert shrunk.terms <= terms < shrunk.terms_before
    assert not npu_sim.check_dumps(None, small).passed
    simulate(small)
    assert npu_sim.check_dumps(None, small).passed


@pytest.mark.long
def test_a_models_case_shrinks_with_a_command(tmp_path):
    program("iverilog")
    vectors, small = tmp_path / "v", tmp_path / "a small one"
    sources = BUGS["last input channel"].planted_in(tmp_path)
    command = shlex.join([sys.executable, shutil.copy(ROOT / "tools/rtl/simulate.py", tmp_path)])
    cli("vectors", CNN, "--target", "reference", "--format", "hex", "--output-dir", vectors)
    run(vectors, list(filter(None, read_cases(vectors)))[:1], sources)
    done = cli("check", CNN, "--against", vectors, "--shrink", small, "--simulator", command)
    assert done.code == 1
    assert "the smallest layer found that still fails" in " ".join(done.out.split())
    assert cli("check", "--against", small, "--json").json["first_difference"]["elements"] == 1

    right = shlex.join([sys.executable, str(ROOT / "tools/rtl/simulate.py"), "{}"])
    idle, broken = (
        shlex.join([sys.executable, "-c", code]) for code in ("", "raise SystemExit('no licence')")
    )
    result = npu_sim.check_dumps(npu_sim.load(CNN), vectors)
    for other, message in {right: "passes", idle: "no dump", broken: "no licence", "'": "cannot run"}.items():
        with pytest.raises(npu_sim.Error, match=message):
            npu_sim.shrink_case(result, small, other)
