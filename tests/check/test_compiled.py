import numpy as np
import pytest

import npu_sim
from npu_sim.check.compiled import like_source
from npu_sim.check.oracles.base import Oracle, OracleInfo
from tests.cli.running import cli
from tests.ethosu.miscompiled import amplifier, channel_sum, embedded, mirror_pad
from tests.ethosu.models import Net, binary, reduce, softmax, write_model
from tests.ethosu.support import Golden, vela
from tests.support import shared


def compiled_and_golden(folder, build):
    net, path = Net("int16"), folder / "model.tflite"
    path.write_bytes(net.serialized(build(net)))
    return npu_sim.load(vela(path, folder).path), Golden(path)


def product(net, scale=0.77):
    return binary(net, "MUL", net.input(300, 300, scale=0.0537), net.input(300, 300, scale=0.0713), scale)


@pytest.mark.parametrize(
    ("build", "kind", "cause"),
    [
        (
            lambda net: reduce(net, "SUM", (1, 7, 9, 21), [3], 0.25),
            "SUM",
            "'single' rounding in place of 'double'",
        ),
        (product, "MUL", "multiplier in float32"),
        (lambda net: softmax(net, 3000, 4), "SOFTMAX", "table"),
    ],
)
def test_names_the_constant_that_vela_changed(tmp_path, build, kind, cause):
    compiled, golden = compiled_and_golden(tmp_path, build)
    assert golden.mismatches(compiled)
    (departure,) = golden.departures(compiled)
    assert departure.layer.kind == kind
    assert cause in str(departure)


def test_explains_every_difference_or_none(tmp_path):
    compiled, golden = compiled_and_golden(tmp_path, product)
    assert golden.departures(compiled)[0].count == golden.mismatches(compiled)
    other, _ = compiled_and_golden(tmp_path, lambda net: product(net, 0.770005))
    assert golden.mismatches(other)
    assert golden.departures(other) == []
    (name,) = npu_sim.evaluate(golden.model, golden.samples[0])
    golden.expected[0][name] = golden.expected[0][name] ^ np.int16(1)
    assert golden.departures(compiled) == []


def test_files_that_do_not_belong_together(tmp_path):
    compiled = npu_sim.load(shared("corpus/tflite/person_detect_vela.tflite"))
    source = npu_sim.load(write_model(tmp_path, "conv"))
    with pytest.raises(npu_sim.InputError, match=r"int8\[1, 96, 96, 1\].*int8\[1, 9, 10, 70\]"):
        like_source(compiled, source)
    with pytest.raises(npu_sim.InputError, match="no Ethos-U command stream"):
        like_source(source, compiled)
    with pytest.raises(npu_sim.InputError, match="is compiled"):
        like_source(compiled, compiled)


@pytest.fixture(scope="module")
def rounded_then_miscompiled(tmp_path_factory):
    net, path = Net("int8"), tmp_path_factory.mktemp("wrong") / "model.tflite"
    path.write_bytes(
        net.serialized(embedded(net, lambda n, x: mirror_pad(n, amplifier(n, channel_sum(n, x))))[1])
    )
    return path


def test_check_names_the_wrong_layer_in_every_form(rounded_then_miscompiled, tmp_path):
    command = [
        "check",
        rounded_then_miscompiled,
        "--target",
        "ethos-u55-128",
        "--compiler",
        "vela",
        "--samples",
        2,
    ]
    shown, page = cli(*command, "--html", tmp_path / "page.html"), (tmp_path / "page.html").read_text()
    assert shown.code == 1
    for text in (" ".join(shown.out.split()), page):
        assert "First wrong layer: Vela miscompiled layer 4" in text
        assert "height and width pads" in text
        assert "First difference: layer 2" in text
        assert "Compiler: Vela 5" in text
    result = cli(*command, "--json").json
    assert (result["compiler"], result["vela_version"][0]) == ("vela", "5")
    assert result["first_miscompiled"]["layer"]["kind"] == "MIRROR_PAD"
    own = [
        (row["index"], row["departure"]["is_miscompiled"]) for row in result["layers"] if not row["passed"]
    ]
    assert own == [(2, False), (4, True)]
    assert [row["index"] for row in result["layers"] if row["total"]["differing"]] == list(range(2, 9))


def test_a_file_compiled_elsewhere_gives_the_same_findings(rounded_then_miscompiled, tmp_path):
    source, compiled = npu_sim.load(rounded_then_miscompiled), vela(rounded_then_miscompiled, tmp_path).path
    theirs = npu_sim.check_model(npu_sim.load(compiled), "tflm", source=source, samples=2)
    ours = npu_sim.check_model(source, "tflm", target="ethos-u55-128", compiler="vela", samples=2)
    assert [each.layer for each in theirs.departures] == [each.layer for each in ours.departures]
    assert Golden(rounded_then_miscompiled).departures(npu_sim.load(compiled)) != []


class Board(Oracle):
    info = OracleInfo("board", "1")

    def __init__(self, run):
        self._run = run

    def run(self, inputs):
        return self._run(inputs)


@pytest.mark.filterwarnings("ignore::npu_sim.errors.MiscompilationWarning")
def test_a_board_that_runs_the_same_wrong_program_matches(rounded_then_miscompiled):
    source = npu_sim.load(rounded_then_miscompiled)
    board = Board(npu_sim.Emulator(source, "ethos-u55-128", "vela").run)
    result = npu_sim.check_model(source, board, target="ethos-u55-128", compiler="vela", samples=2)
    assert result.passed
    assert result.first_miscompiled.layer.kind == "MIRROR_PAD"


def test_a_check_that_compares_nothing_does_not_pass(rounded_then_miscompiled):
    with pytest.raises(npu_sim.InputError, match="nothing was compared"):
        npu_sim.check_model(npu_sim.load(rounded_then_miscompiled), Board(lambda inputs: {}), samples=1)


def test_vela_is_not_blamed_for_the_oracle_or_the_datapath(tmp_path):
    dilated = npu_sim.load(shared("faults/dilated.tflite"))
    result = npu_sim.check_model(dilated, "tflm", target="ethos-u55-128", compiler="vela", samples=2)
    assert (result.first_difference.layer.kind, result.departures) == ("SPACE_TO_BATCH_ND", [])
    target = npu_sim.load_target("ethos-u55-128", {"datapath.rounding": "truncate"})
    model = npu_sim.load(write_model(tmp_path, "conv"))
    result = npu_sim.check_model(model, "tflm", target=target, compiler="vela", samples=2)
    assert (result.passed, result.departures) == (False, [])
    assert result.first_difference.explanations
