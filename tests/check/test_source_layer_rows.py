"""`check` lists a saved model by its source's layers, folds their repeats, and hides no error's start."""

import copy

import pytest

import npu_sim
from npu_sim.report import checks
from npu_sim.report.tables import as_text
from tests.cli.running import cli
from tests.quantizer.support import gaussian
from tests.quantizer.test_source_layers import stack
from tests.support import MODELS, package


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    package("tosa_tools")
    model, path = stack(17), tmp_path_factory.mktemp("stack") / "m.tosa"
    npu_sim.quantize(model, gaussian(model, 2, 0), "int8").save(path)
    return npu_sim.check_model(npu_sim.load(path), samples=1, compiler="cpu")


def test_each_layer_is_one_row_and_repeats_are_folded(result, tmp_path):
    assert result.passed
    assert len(result.layers) == len({row.layer for row in result.layers}) == 85
    text = as_text(list(checks.sections(result).tables))
    assert text.count("LayerNorm") <= 2 and "Repeated blocks are folded" in text
    npu_sim.write_check_page(result, tmp_path / "page.html")
    body = (tmp_path / "page.html").read_text("utf-8").rpartition("<tbody>")[2]
    assert body.count(" hidden>") == 5 * body.count('<tr class="fold"') == 5 * text.count(" 5 layers") > 0


def test_a_row_in_which_an_error_starts_is_never_folded(result):
    wrong = copy.deepcopy(result)
    row = wrong.layers[42]
    row.own.differing = 1
    (stretch,) = [each for each in checks.layer_stretches(wrong) if any(row is r for r in each.items)]
    assert not stretch.like


def test_an_error_that_starts_inside_a_layer_is_listed_there(tmp_path):
    package("tosa_tools")
    model = npu_sim.load(MODELS / "tiny_cnn_int8.tflite")
    model.save(tmp_path / "m.tosa")
    arguments = ("check", tmp_path / "m.tosa", "--samples", 1, "--json")
    assert [row["name"] for row in cli(*arguments).json["layers"]] == [
        each.name for each in model.graph.layers
    ]
    done = cli(*arguments, "--set", "datapath.accumulator_bits=12")
    first = done.json["layers"][0]
    assert (done.code, first["name"], first["dtype"], first["passed"]) == (1, "stem", "int32", False)
