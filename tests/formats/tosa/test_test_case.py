"""Test folders, Arm's test runner, and the reference model as an oracle."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import npu_sim
from npu_sim.check.oracles import tosa_ref
from npu_sim.formats.tosa.test_case import find_test
from npu_sim.formats.values import random_inputs
from npu_sim.ir import DType, ops
from tests.formats.tosa.support import assert_matches_reference, block, document, op, single, tensor
from tests.support import ROOT, package, shared, shared_names


def write_test(folder, x=(-3, 4), kind="INT32", **changes):
    folder.mkdir(exist_ok=True)
    graph = document(block([op("ABS", "x", "y")], [tensor(name, [2], kind) for name in "xy"]))
    (folder / "test.json").write_text(json.dumps(graph))
    (folder / "x.json").write_text(json.dumps({"type": kind.lower(), "data": x}))
    description = {
        "tosa_file": "test.json",
        "expected_failure": False,
        "ifm_name": ["x"],
        "ifm_file": ["x.npy"],
    }
    description |= {"ofm_name": ["y"], "ofm_file": ["out.npy"]}
    (folder / "desc.json").write_text(json.dumps(description | changes))
    return folder / "desc.json"


def test_a_folder_gives_its_model_inputs_and_output_names(tmp_path):
    test = find_test(write_test(tmp_path))
    assert test == find_test(tmp_path)
    assert find_test(test.model_path) is None
    test.write_outputs(npu_sim.evaluate(npu_sim.load(test.model_path), test.read_inputs()), tmp_path / "to")
    assert np.load(tmp_path / "to" / "out.npy").tolist() == [3, 4]
    np.save(tmp_path / "x.npy", np.int32([5, 6]))
    assert test.read_inputs()["x"].tolist() == [5, 6]
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-3])
    with pytest.raises(npu_sim.InputError, match=r"x\.npy"):
        test.read_inputs()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ofm_file": ["../out.npy"]}, "plain name"),
        ({"ifm_file": []}, "equally long"),
        ({"ifm_file": ["lazy.npy"]}, "generated lazily"),
    ],
)
def test_a_bad_description_is_refused(tmp_path, changes, message):
    with pytest.raises(npu_sim.InputError, match=message):
        find_test(write_test(tmp_path, **changes)).read_inputs()


@pytest.mark.parametrize("arguments", [[], ["--sut-module-args", "npu_sim.check.tosa_sut:target=reference"]])
def test_arms_runner_tells_valid_illegal_and_unpredictable_apart(tmp_path, arguments):
    package("tosa_tools")
    write_test(tmp_path / "valid")
    write_test(tmp_path / "illegal", kind="INT8", expected_failure=True)
    write_test(tmp_path / "overflows", x=(-(2**31), 0))
    runner = Path(sys.executable).with_name("tosa_verif_run_tests")
    command = [runner, "-r", "-t", tmp_path, "--sut-module", "npu_sim.check.tosa_sut", *arguments]
    subprocess.run(
        [*command, "--xunit-file", tmp_path / "result.xml"], cwd=ROOT, check=True, capture_output=True
    )
    cases = list(ElementTree.parse(tmp_path / "result.xml").iter("testcase"))
    failures = [ElementTree.tostring(case, "unicode") for case in cases if case.find("failure") is not None]
    assert len(cases) == 3
    assert len(failures) == 1
    assert "overflowed int32" in failures[0]


@pytest.mark.parametrize("name", shared_names("corpus/tosa/networks/[ak]*/test.tosa"))
def test_the_oracle_runs_a_1_0_file_itself_and_shows_every_layer(name):
    package("tosa_tools")
    model = npu_sim.load(shared(name))
    inputs = random_inputs(model.graph, np.random.default_rng(0))
    assert_matches_reference(model, inputs)
    with tosa_ref.TosaReference(model) as oracle:
        assert oracle.info.settings == {"graph": "original"}
        assert len(oracle.run(inputs)) == len(model.graph.layers)


def test_an_oracle_that_cannot_answer_is_unavailable(monkeypatch):
    package("tosa_tools")
    with pytest.raises(npu_sim.UnavailableError, match="SQRT"):
        tosa_ref.TosaReference(single(ops.Sqrt(), ([1], DType.FP32))[0])
    model, inputs = single(ops.LogicalLeftShift(), ([1], DType.INT32), ([40], DType.INT32))
    with (
        tosa_ref.TosaReference(model) as oracle,
        pytest.raises(npu_sim.UnavailableError, match="unpredictable"),
    ):
        oracle.run(inputs)
    monkeypatch.setitem(sys.modules, "tosa_tools", None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(npu_sim.UnavailableError, match="'tosa' extra"):
        tosa_ref.TosaReference(model)
