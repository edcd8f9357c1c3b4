import re

import numpy as np
import pytest

import npu_sim
from npu_sim.check.board.results import DamagedCaptureError
from npu_sim.ir import ops
from tests.check.board.logs.samples import (
    EXECUTORCH_COUNTERS,
    dequantised,
    executorch_log,
    executorch_messages,
    one_run,
    with_one_wrong_bit,
)
from tests.graphs import RandomNetwork
from tests.support import MODELS

SAVED_FORMS = {
    "as printed": lambda text: text,
    "CRLF and time stamps": lambda text: re.sub("(?m)^", "10:11:12.345 -> ", text).replace("\n", "\r\n"),
    "older": lambda text: re.sub(r"\(char\) | main\(\)", "", text),
    "other spacing": lambda text: text.replace(" : ", ":"),
    "profiling data": lambda text: (
        text + '#[RUN THIS]\necho "Output[0][0]: 3" | base64 -d\nOutput[0][0]: 3\n#[END]\n'
    ),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_outputs_and_counters_for_one_inference_are_read(imported, small, form):
    report = imported(SAVED_FORMS[form](executorch_log(*one_run(small))), small)
    assert (report.status, report.source, report.npu_cycles) == ("match", "executorch", 91200)
    assert report.counters["ETHOSU_PMU_NPU_IDLE"] == 300
    assert report.board["method_allocator_used"] == 1355


def test_integers_are_recovered_from_floats(imported, small):
    inputs, outputs = one_run(small)
    for values, differing in ((outputs, 0), (with_one_wrong_bit(outputs), 1)):
        log = executorch_log(dequantised(small.inputs, inputs), dequantised(small.outputs, values))
        compared = imported(log, small).samples[0].outputs[0]
        assert (compared.compared_as, compared.differing) == ("exact", differing)


@pytest.mark.parametrize("is_real", [False, True])
def test_without_an_input_every_element_is_one(imported, small, is_real):
    outputs = npu_sim.evaluate(small, {"x": np.full((1, 64), 127 if is_real else 1)})
    report = imported(executorch_log({}, dequantised(small.outputs, outputs) if is_real else outputs), small)
    assert report.passed
    assert any("all ones" in note for note in report.notes)


def test_an_input_from_a_file_must_be_given(imported, small):
    inputs, outputs = one_run(small)
    log = executorch_log({}, outputs, ["BoardReading input tensor 1 from file i0.bin"])
    with pytest.raises(npu_sim.InputError, match="give it with --input"):
        imported(log, small)
    assert imported(log, small, inputs=inputs).passed


def test_channels_first_tensors_are_transposed(imported):
    network = RandomNetwork(0)
    model = network.model(network.builder.add(ops.Reverse(axis=1), network.input((1, 3, 4, 2))))
    inputs, outputs = ({n: v.transpose(0, 3, 1, 2) for n, v in side.items()} for side in one_run(model))
    assert imported(executorch_log(inputs, outputs), model).passed
    wrong = imported(executorch_log(inputs, with_one_wrong_bit(outputs)), model)
    assert wrong.samples[0].outputs[0].differing == 1


def test_each_run_is_judged(imported, small):
    inputs, outputs = one_run(small, 1)
    report = imported(
        executorch_log(inputs, with_one_wrong_bit(outputs)) + executorch_log(*one_run(small)), small
    )
    assert [sample.matches for sample in report.samples] == [False, True]


def test_no_lost_line_or_cut_is_taken_for_a_mismatch(imported, small):
    text = executorch_log(*one_run(small))
    lines = text.splitlines(keepends=True)
    damaged = ["".join(lines[:at] + lines[at + 1 :]) for at in (0, 30, 63, -17, -9, -2)]
    damaged += ["".join(lines[:at]) for at in (30, 64, -17, -5)]
    damaged += [
        "".join(lines[:-1])[:-2],
        "".join([*lines[:-4], *lines[-5:]]),
        text.replace("(char) ", "(char) 999", 1),
    ]
    for log in damaged:
        with pytest.raises(DamagedCaptureError) as caught:
            imported(log, small)
        assert not caught.value.report.mismatches


def test_a_float_that_lost_a_digit_is_damage(imported, small):
    inputs, outputs = one_run(small)
    log = executorch_log(inputs, dequantised(small.outputs, outputs))
    with pytest.raises(DamagedCaptureError, match="digits were lost"):
        imported(re.sub(r"(float\) -?\d+\.)\d", r"\1", log, count=1), small)


def test_types_that_print_nothing_leave_the_counters(imported):
    model = npu_sim.load(MODELS / "add_int16.tosa")
    report = imported(executorch_log(*one_run(model)), model)
    assert (report.status, report.npu_cycles) == ("not compared", 91200)


def test_another_number_of_outputs_is_another_model(imported, small):
    log = executorch_messages([*EXECUTORCH_COUNTERS, "3 outputs:"])
    with pytest.raises(npu_sim.InputError, match="of another model"):
        imported(log, small)
