import re

import pytest

import npu_sim
from npu_sim.check.board.results import DamagedCaptureError
from tests.check.board.logs.samples import KIT_COUNTERS, kit_log, kit_messages, one_run, with_one_wrong_bit
from tests.support import MODELS, shared

SAVED_FORMS = {
    "as printed": lambda text: text,
    "CRLF and a byte-order mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "time stamps": lambda text: re.sub("(?m)^", "[2026-01-02 10:11:12.345] ", text),
    "colours": lambda text: text.replace("INFO", "\x1b[32mINFO\x1b[0m"),
    "no tabs": lambda text: text.replace("\t", ""),
    "missing newlines": lambda text: text.replace("\nINFO", "INFO"),
    "noise at boot": lambda text: b"\xff\xfe\x00\x80\n" + text.encode(),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_outputs_and_counters_are_read(imported, small, form):
    report = imported(
        SAVED_FORMS[form](kit_log(small, *one_run(small))), small, target="ethos-u55-128", platform="fpga"
    )
    assert (report.status, report.source, report.notes) == ("match", "evaluation-kit", [])
    assert (report.npu_cycles, report.counters["NPU AXI0_RD_DATA_BEAT_RECEIVED"]) == (91200, 5100)
    assert report.estimated_npu_cycles == npu_sim.Emulator(small, "ethos-u55-128").estimate().npu_cycles
    assert (report.board["arena_bytes"], report.board["cpu_operators"]) == (22548, ["SOFTMAX"])


def test_several_wide_tensors_are_split_by_their_sizes(imported):
    model = npu_sim.load(MODELS / "add_int16.tosa")
    assert imported(kit_log(model, *one_run(model)), model).passed


@pytest.mark.long
def test_a_compiled_file_is_compared_on_its_own_target(imported):
    source, compiled = (
        npu_sim.load(shared(f"corpus/tflite/person_detect{end}.tflite")) for end in ("", "_vela")
    )
    report = imported(kit_log(source, *one_run(source)), compiled)
    assert (report.passed, report.compiler, report.target[:7]) == (True, "vela", "ethos-u")


def test_each_run_is_judged(imported, small):
    inputs, outputs = one_run(small, 1)
    report = imported(
        kit_log(small, *one_run(small)) + kit_log(small, inputs, with_one_wrong_bit(outputs)), small
    )
    assert [sample.matches for sample in report.samples] == [True, False]
    assert report.samples[1].outputs[0].first_position == (0, 3)


def test_another_arithmetic_is_named(imported, classifier):
    other = classifier.with_arithmetic("xnnpack")
    report = imported("".join(kit_log(other, *one_run(other, seed)) for seed in range(30)), classifier)
    assert "xnnpack" in report.matching_arithmetics


def test_no_lost_line_or_cut_is_taken_for_a_mismatch(imported, small):
    text = kit_log(small, *one_run(small))
    lines = text.splitlines(keepends=True)
    first = next(at for at, line in enumerate(lines) if "populated" in line)
    needed = [at for at in range(first, len(lines)) if re.search("0x|populated|post inference", lines[at])]
    damaged = ["".join(lines[:at] + lines[at + 1 :]) for at in needed]
    damaged += [
        text[: text.rindex("0x") + 3],
        "".join(lines[: first + 3]),
        "0x".join(text.rsplit("0x", 1))[:-32],
    ]
    for log in damaged:
        with pytest.raises(DamagedCaptureError, match="damaged capture") as caught:
            imported(log, small)
        assert not caught.value.report.samples


def test_whole_runs_of_a_damaged_log_are_kept(imported, small):
    text = kit_log(small, *one_run(small))
    with pytest.raises(DamagedCaptureError, match="holds 15 bytes") as caught:
        imported(text + text[: text.rindex("0x")], small)
    assert [sample.matches for sample in caught.value.report.samples] == [True]


def test_a_log_of_another_model_is_not_called_damaged(imported, small, classifier):
    with pytest.raises(npu_sim.InputError, match="of another model"):
        imported(kit_log(small, *one_run(small)), classifier)


@pytest.mark.parametrize(
    "lines",
    [
        ["NPU ACTIVE cycles: 91200"],
        [
            "Number of samples: 2",
            "Total / Avg./ Min / Max",
            "NPU ACTIVE cycles: 182400/ 91200 / 91100 / 91300 ",
        ],
        ["NPU ACTIVE: 0 cycles", "Profile for Inference:", "NPU ACTIVE: 91200 cycles"],
    ],
    ids=["older", "statistics", "after pre-processing"],
)
def test_every_form_of_a_counter(imported, small, lines):
    report = imported(kit_messages(["Profile for step :", *lines]), small)
    assert (report.status, report.counters) == ("not compared", {"NPU ACTIVE": 91200})


@pytest.mark.parametrize("position", [0, 1, 5])
@pytest.mark.parametrize(("counter", "cycles"), [("NPU ACTIVE", None), ("NPU IDLE", 91200)])
def test_an_overflow_invalidates_its_counter(imported, small, position, counter, cycles):
    lines = [*KIT_COUNTERS[:position], f"Overflow detected for {counter}.", *KIT_COUNTERS[position:]]
    report = imported(kit_messages(lines), small)
    assert (report.npu_cycles, counter in report.counters, len(report.counters)) == (cycles, False, 3)


@pytest.mark.parametrize(("platform", "latency"), [("silicon", 1.25), ("fvp", None)])
def test_a_duration_counts_except_on_an_fvp(imported, small, platform, latency):
    log = kit_messages([*KIT_COUNTERS, "Duration: 1250 microseconds"])
    assert imported(log, small, platform=platform).latency_ms == latency


def test_another_size_of_npu_is_pointed_out(imported, small):
    report = imported(kit_log(small, *one_run(small)), small, target="ethos-u55-256")
    assert any("128 MACs per cycle" in note for note in report.notes)


def test_raw_files_stand_in_for_dumps(imported, small, tmp_path):
    inputs, outputs = one_run(small)
    inputs["x"].tofile(source := tmp_path / "in.bin")
    outputs["logits"].tofile(result := tmp_path / "out.bin")
    log = kit_messages(KIT_COUNTERS)
    assert imported(log, small, raw_inputs=[source], raw_outputs=[result]).passed
    with pytest.raises(npu_sim.InputError, match="give it with --input"):
        imported(log, small, raw_outputs=[result])
    with pytest.raises(npu_sim.InputError, match="there are 64 bytes"):
        imported(log, small, raw_inputs=[source], raw_outputs=[source])


@pytest.mark.parametrize("text", ["", "hello\n", "INFO - Model INPUT tensors:\n"])
def test_a_file_with_nothing_to_compare_is_refused(imported, small, text):
    with pytest.raises(npu_sim.InputError, match=r"is not a log|neither counters nor outputs"):
        imported(text, small)
