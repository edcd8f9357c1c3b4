"""Functional coverage: what counts as a hit, what is ruled out, merging, the goal and the page."""

import json

import pytest

import npu_sim
from tests.cli.running import cli
from tests.vectors.support import CNN, DENSE


def hit_by(folder, target="reference", **fields):
    written = npu_sim.write_layer_vectors([npu_sim.LayerSpec(**fields)], folder, target, formats=["npy"])
    return {each.name for each in written.coverage.bins if each.hits}


def starting(names, prefix):
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}


@pytest.mark.parametrize(("value", "ties"), [(-3, {"negative"}), (3, {"positive"}), (4, set()), (999, set())])
def test_a_tie_counts_only_if_it_is_exact_and_unsaturated(value, ties, tmp_path):
    half = {"step": "rescale", "dtype": "int8", "multiplier": [1 << 30], "shift": [31]}
    names = hit_by(tmp_path, kind="steps", dtype="int16", shape=(1, 1, 1, 1), input=[value], steps=[half])
    assert starting(names, "rescale.rounding = single, rescale.tie = ") == ties
    assert starting(names, "rescale.type = int8, rescale.saturation = ") == (
        {"high"} if value > 255 else set()
    )


@pytest.mark.parametrize(("weights", "products"), [([-128, 1], {"least x least"}), ([1, -128], set())])
def test_two_extremes_count_only_if_they_are_multiplied(weights, products, tmp_path):
    names = hit_by(tmp_path, kind="conv", shape=(1, 1, 1, 2), input=[-128, 5], weights=weights)
    assert starting(names, "kind = conv, type = int8, product = ") == products
    assert starting(names, "kind = conv, type = int8, weight = ") == {"least"}


def test_a_stage_has_bins_of_its_own(tmp_path):
    convert = {"step": "stage", "name": "cvt", "settings": {"dtype": "int8", "scale": 3, "shift": 1}}
    names = hit_by(
        tmp_path, "nvdla-small", kind="steps", shape=(1, 1, 1, 2), input=[-1, 100], steps=[convert]
    )
    assert starting(names, "sdp.cvt.") == {"saturation = high", "shift = 1 to 15", "tie = negative"}


def test_an_unreachable_bin_names_the_field_that_rules_it_out(tmp_path):
    def reasons(name, **changes):
        target = npu_sim.load_target(name, changes)
        bins = npu_sim.write_random_vectors(1, tmp_path, target, formats=["npy"]).coverage.bins
        assert len({each.name for each in bins}) == len(bins)
        return {each.name: each.unreachable for each in bins}

    small, limited = reasons("nvdla-small"), reasons("reference", **{"support.max_stride": 2})
    assert small["kind = conv, type = int16"] == "support.types has no int16"
    assert small["sdp.bs_alu.saturation = high"].startswith("its 33 bits hold any result")
    assert small["sdp.bs_mul.saturation = high"] is None
    assert limited["kind = conv, stride = 3 or more"] == "support.max_stride is 2"
    assert limited["kind = conv, stride = 2"] is None


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    npu_sim.write_vectors(npu_sim.load(CNN), folder / "model", formats=["npy"])
    npu_sim.write_random_vectors(8, folder / "random", formats=["npy"])
    return folder / "model", folder / "random"


def test_coverage_merges_over_models_and_runs_and_fails_below_the_goal(runs, tmp_path):
    model, random = map(npu_sim.read_coverage, runs)
    done = cli(
        "coverage", *runs, "--output", tmp_path / "all.json", "--html", tmp_path / "p.html", "--goal", 99
    )
    assert (done.code, "is below the goal of 99%" in done.out) == (1, True)
    merged = npu_sim.read_coverage(tmp_path / "all.json")
    assert [b.hits for b in merged.bins] == [
        a.hits + b.hits for a, b in zip(model.bins, random.bins, strict=True)
    ]
    assert merged.closed > max(model.closed, random.closed) > min(model.closed, random.closed) > 0
    assert cli("coverage", tmp_path / "all.json", "--goal", 5, "--json").json["passed"]
    page = (tmp_path / "p.html").read_text()
    assert merged.empty[0].name in page
    assert "unreachable: a sum of int8 has 32 bits" in page
    assert cli("coverage", tmp_path / "all.json", "--output", tmp_path / "all.json").code == 2


def test_generation_steers_away_from_earlier_coverage(runs, tmp_path):
    earlier = npu_sim.read_coverage(runs[1])
    later = npu_sim.write_random_vectors(8, tmp_path, earlier=earlier, formats=["npy"]).coverage
    assert earlier.merged(later).closed > earlier.closed + 20
    assert cli("vectors", "--random-layers", 1, "--steer-from", tmp_path, "--output-dir", tmp_path).code == 2


def test_coverage_of_another_target_or_version_is_refused(runs, tmp_path):
    narrow = npu_sim.load_target("reference", {"datapath.accumulator_bits": 24})
    other = npu_sim.write_vectors(npu_sim.load(DENSE), tmp_path / "v", target=narrow, formats=["npy"])
    with pytest.raises(npu_sim.InputError, match="cannot be merged"):
        npu_sim.read_coverage(runs[0], other.folder)
    (tmp_path / "c.json").write_text(json.dumps(other.coverage.model_dump() | {"version": 2}))
    with pytest.raises(npu_sim.InputError, match="has version 2"):
        npu_sim.read_coverage(tmp_path / "c.json")
