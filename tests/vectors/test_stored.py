"""Folders of vectors outlive the npu-sim and the Vela that wrote them.

stored.tar.xz holds folders that npu-sim wrote at commit 3cbd6f0, with Vela 5.2.0, from the files in models/.
Each manifest has its recipe.
"""

import json
import shutil
from pathlib import Path

import pytest

import npu_sim
from tests.cli.running import cli
from tests.support import MODELS
from tests.vectors.support import CNN, DENSE, cases, dump_all, flip, product

STORED = {
    "unnamed": (CNN, "npu-sim"),
    "own": (CNN, "npu-sim"),
    "vela": (CNN, "vela"),
    "short": (DENSE, "npu-sim"),
    "clipped": (MODELS / "add_int16.tosa", "npu-sim"),
}


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored.tar.xz"), tmp_path, filter="data")
    return tmp_path


def edit_recipe(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["recipe"] |= changes
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", STORED)
def test_a_stored_folder_checks_whole_with_the_compiler_that_made_it(stored, name):
    (model, compiler), folder = STORED[name], stored / name
    dump_all(folder)
    found = cli("check", model, "--against", folder, "--json").json
    assert (found["passed"], found["compiler"], found["dumped_cases"]) == (True, compiler, len(cases(folder)))
    assert any("clip a scale" in note for note in found["notes"]) == (name == "clipped")
    case = cases(folder)[-1]
    flip(folder / case["folder"] / "output.dut.hex", 0)
    (wrong,) = cli("check", model, "--against", folder, "--json").json["wrong"]
    tile = case["operation"]["tiles"][0]
    assert (wrong["layer"], wrong["coordinate"]) == (case["operation"]["layer"], tile["start"])
    assert wrong["address"] == tile["output"]["address"]


def test_the_plain_command_records_vela_and_its_version(tmp_path):
    written = cli(
        "vectors", CNN, "--target", "ethos-u55-128", "--output-dir", tmp_path, "--layer", "stem", "--json"
    )
    dump_all(tmp_path)
    checked = cli("check", CNN, "--against", tmp_path, "--json")
    metered = cli("headroom", CNN, "--target", "ethos-u55-128", "--samples", 1, "--json")
    version = npu_sim.Emulator(npu_sim.load(CNN), "ethos-u55-128", "vela").vela_version
    assert version
    for done in (written, checked, metered):
        assert (done.code, done.json["compiler"], done.json["vela_version"]) == (0, "vela", version)
    assert metered.json["worst_case_bits"] >= metered.json["used_bits"]


def test_dumps_of_another_program_are_held_against_the_folders_own_files(tmp_path):
    model = npu_sim.load(CNN)
    options = {"layers": ["stem"], "formats": ["hex"], "target": "ethos-u55-128"}
    npu_sim.write_vectors(model, tmp_path, compiler="npu-sim", **options)
    edit_recipe(tmp_path, compiler="vela", vela_version="3.9.0")
    dump_all(tmp_path)
    result = npu_sim.check_dumps(model, tmp_path)
    assert (result.passed, result.dumped_cases) == (True, len(cases(tmp_path)))
    assert "Vela 3.9.0 compiled it then" in result.notes[0]
    case = tmp_path / cases(tmp_path)[0]["folder"]
    flip(case / "output.dut.hex", 17)
    assert npu_sim.check_dumps(model, tmp_path).first_difference.place.coordinate == [0, 0, 1, 1]
    (case / "output.hex").unlink()
    with pytest.raises(npu_sim.InputError, match="still holds the expected 'output'"):
        npu_sim.check_dumps(model, tmp_path)


def test_another_vela_with_other_outputs_is_named_and_is_no_mismatch(tmp_path):
    target = npu_sim.load_target("ethos-u55-128", {"datapath.multiplier_bits": 3})
    npu_sim.write_vectors(npu_sim.load(CNN), tmp_path, layers=["stem"], target=target, compiler="vela")
    edit_recipe(
        tmp_path, vela_version="3.9.0", target=npu_sim.load_target("ethos-u55-128").model_dump(mode="json")
    )
    dump_all(tmp_path)
    done = cli("check", CNN, "--against", tmp_path)
    assert done.code == 2
    assert "Vela 3.9.0 compiled it then" in done.err


def test_another_model_is_not_taken_for_another_plan(tmp_path):
    npu_sim.write_vectors(product("depthwise"), tmp_path)
    dump_all(tmp_path)
    edit_recipe(tmp_path, stimulus="saturation")
    with pytest.raises(npu_sim.InputError, match="does not give the values"):
        npu_sim.check_dumps(product("depthwise"), tmp_path)
