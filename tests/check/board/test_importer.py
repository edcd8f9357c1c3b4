import contextlib
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npu_sim
from npu_sim.check.board.expectation import Expectation
from npu_sim.check.board.importer import import_log
from npu_sim.check.board.readings import Printed
from npu_sim.check.board.results import BoardReport
from npu_sim.report.comparison import on_terminal
from tests.check.board.logs.samples import dequantised, executorch_log, kit_log, one_run
from tests.cli.running import cli
from tests.support import MODELS

WRITERS = {
    "kit": kit_log,
    "executorch": lambda model, inputs, outputs: executorch_log(
        dequantised(model.inputs, inputs), dequantised(model.outputs, outputs)
    ),
}
INSERTS = st.sampled_from([b"", b"\n", b"nan", b"-inf", b"9" * 70, b"e99", b"[", b".", b"\xff", b"0"])


@pytest.mark.parametrize("writer", WRITERS)
@given(edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), INSERTS), min_size=1, max_size=4))
def test_any_damage_gives_a_report_or_an_error_of_ours(small, tmp_path, writer, edits):
    log = WRITERS[writer](small, *one_run(small)).encode()
    for place, length, insert in edits:
        at = int(place * len(log))
        log = log[:at] + insert + log[at + length :]
    (tmp_path / "log").write_bytes(log)
    with contextlib.suppress(npu_sim.InputError):
        report = import_log(tmp_path / "log", small)
        assert report.status in ("match", "mismatch", "not compared")
        assert on_terminal(report)


def test_a_log_of_counters_alone_fails_only_when_outputs_were_expected(tmp_path):
    (tmp_path / "log").write_text("INFO - Profile for Inference:\nINFO - NPU ACTIVE: 1000 cycles\n")
    command = "board", "import", tmp_path / "log", "--model", MODELS / "tiny_cnn_int8.tflite", "--json"
    done = cli(*command, "--target", "ethos-u55-128")
    assert (done.code, done.json["status"], done.json["npu_cycles"]) == (0, "not compared", 1000)
    vela = npu_sim.Emulator(npu_sim.load(MODELS / "tiny_cnn_int8.tflite"), "ethos-u55-128", "vela")
    assert (done.json["compiler"], done.json["vela_version"]) == ("vela", vela.vela_version)
    assert done.json["estimated_npu_cycles"] == vela.estimate().npu_cycles
    (image,) = npu_sim.load(MODELS / "tiny_cnn_int8.tflite").inputs
    (tmp_path / "input.bin").write_bytes(bytes(math.prod(image.shape)))
    expecting = cli(*command, "--input", tmp_path / "input.bin")
    assert (expecting.code, "no output was compared" in expecting.err) == (2, True)


@pytest.mark.parametrize(("text", "status"), [("0", "not compared"), ("0.0", "mismatch")])
def test_probabilities_printed_without_decimals_compare_nothing(text, status):
    expectation = Expectation(npu_sim.load(MODELS / "tiny_cnn_int8.tflite"), "reference", "npu-sim")
    (output,) = expectation.model.outputs
    certain = {output.name: np.full(output.shape, 127, np.int8)}
    report = BoardReport.start(expectation, "mlperf-tiny", None)
    report.add_sample(0, expectation.compare([Printed.of(output, [text] * output.shape[-1])], certain))
    assert report.status == status
