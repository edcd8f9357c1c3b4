import numpy as np
import pytest

import npu_sim
from npu_sim.check.board.check import check_board
from npu_sim.check.oracles.tflite import LiteRT, TfliteMicro
from tests.check.board.mocks import StockFirmware, computing_as, serving
from tests.support import MODELS, package, shared

BENCHMARKS = {
    "kws01": "kws_ref_model",
    "ic01": "pretrainedResnet_quant",
    "vww01": "vww_96_int8",
    "ad01": "ad01_int8",
}


def corpus_model(name):
    return npu_sim.load(shared(f"corpus/tflite/{name}.tflite"))


def checked(model, firmware, **options):
    with serving(firmware) as port:
        return check_board(model, port, **{"samples": 2} | options)


@pytest.mark.parametrize("model_id", BENCHMARKS)
def test_a_board_that_computes_with_tflite_micro_passes(model_id):
    package("tflite_micro")
    model = corpus_model(BENCHMARKS[model_id])
    with TfliteMicro(model) as runtime:
        report = checked(model, StockFirmware(model, runtime.run, model_id))
    assert (report.status, report.faults, report.latency_ms) == ("match", [], 1.8)
    assert report.samples[0].outputs[0].compared_as == ("score" if model_id == "ad01" else "exact")
    assert report.estimated_latency_ms > 0


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in (1, 2, 3))])
@pytest.mark.parametrize("model_id", BENCHMARKS)
def test_one_sample_shows_xnnpack(model_id, seed):
    model = corpus_model(BENCHMARKS[model_id])
    with LiteRT(model) as runtime:
        report = checked(model, StockFirmware(model, runtime.run, model_id), samples=1, seed=seed)
    assert (report.status, report.faults) == ("mismatch", [])
    assert "xnnpack" in report.matching_arithmetics
    assert "tflm" not in report.matching_arithmetics


@pytest.mark.long
def test_a_compiled_file_matches_a_board_that_runs_its_source():
    package("tflite_micro")
    source, compiled = corpus_model("person_detect"), corpus_model("person_detect_vela")
    with TfliteMicro(source) as runtime:
        report = checked(compiled, StockFirmware(source, runtime.run))
    assert (report.status, report.compiler) == ("match", "vela")
    assert report.target.startswith("ethos-u")


@pytest.mark.parametrize("name", ["dnn_s_quantized", "ds_cnn_s_quantized_int16", "pretrainedResnet_float"])
def test_other_types_pass(name):
    model = corpus_model(name)
    with LiteRT(model, "reference") as runtime:
        firmware = StockFirmware(model, runtime.run, digits=6)
        assert checked(model.with_arithmetic("litert-reference"), firmware, samples=1).passed


@pytest.mark.parametrize("form", ["raw", "unsigned"])
@pytest.mark.parametrize("arithmetic", ["tflm", "xnnpack"])
def test_the_form_of_an_unknown_firmwares_input_is_found(classifier, form, arithmetic):
    report = checked(classifier, StockFirmware(classifier, computing_as(classifier, arithmetic), form=form))
    assert report.board["encoding"] == form
    assert report.passed if arithmetic == "tflm" else arithmetic in report.matching_arithmetics


def test_a_stated_encoding_is_kept(small):
    firmware = StockFirmware(small, computing_as(small), "kws01", form="float32")
    assert checked(small, firmware, encoding="float32").passed
    firmware = StockFirmware(small, computing_as(small), form="unsigned")
    assert checked(small, firmware, encoding="raw").status == "mismatch"


def test_one_wrong_bit_is_located_and_no_arithmetic_is_blamed(classifier):
    def compute(inputs):
        scores = npu_sim.evaluate(classifier, inputs)["scores"]
        scores[0, 7] ^= 1
        return {"scores": scores}

    report = checked(classifier, StockFirmware(classifier, compute))
    wrong = report.samples[0].outputs[0]
    assert (wrong.differing, wrong.largest_error, wrong.first_position) == (1, 1, (0, 7))
    assert (report.mismatches, report.matching_arithmetics) == (2, [])


def test_too_few_digits_are_compared_as_printed(small):
    report = checked(small, StockFirmware(small, computing_as(small), digits=1))
    assert report.passed
    assert report.samples[0].outputs[0].compared_as == "printed"


def test_given_inputs_are_sent_and_saved(small, tmp_path):
    inputs = np.random.default_rng(0).integers(-128, 128, (3, 1, 64), np.int8)
    firmware = StockFirmware(small, computing_as(small))
    report = checked(small, firmware, samples=None, inputs={"x": inputs}, output_dir=tmp_path)
    assert (report.passed, len(report.samples)) == (True, 3)
    np.testing.assert_array_equal(np.load(tmp_path / "input-2/x.npy"), inputs[2])
    expected = npu_sim.evaluate(small, {"x": inputs[2]})["logits"]
    np.testing.assert_array_equal(np.load(tmp_path / "board-2/logits.npy"), expected)


@pytest.mark.parametrize("left", [100, 3000, 20_000, 100_000])
def test_a_wrapped_timer_gives_the_same_latency(small, left):
    report = checked(small, StockFirmware(small, computing_as(small), timer=2**32 - left))
    assert report.latency_ms == 1.8


def test_an_energy_build_has_no_latency(small):
    firmware = StockFirmware(small, computing_as(small))
    firmware.has_timer = False
    report = checked(small, firmware)
    assert (report.passed, report.latency_ms) == (True, None)


def test_another_benchmark_is_refused_before_anything_is_loaded(small):
    firmware = StockFirmware(small, computing_as(small), "ic01")
    with pytest.raises(npu_sim.LinkError, match="holds another model: ic01"):
        checked(small, firmware)
    assert not any(command.startswith("db") for command in firmware.commands)


def test_no_data_follows_a_refused_size(small):
    firmware = StockFirmware(small, computing_as(small), limit=32)
    with pytest.raises(npu_sim.LinkError, match="needs 64 bytes of input"):
        checked(small, firmware)
    assert firmware.commands[-1] == "db load 64"


def test_a_board_with_other_sizes_is_refused(small, classifier):
    with pytest.raises(npu_sim.LinkError, match="Input db has 64"):
        checked(small, StockFirmware(classifier, computing_as(classifier)))
    with pytest.raises(npu_sim.LinkError, match="gives 16 results"):
        checked(classifier, StockFirmware(small, computing_as(small)))


def test_a_model_with_state_needs_the_agent(small):
    with pytest.raises(npu_sim.UnsupportedError, match="keeps state"):
        checked(corpus_model("keyword_scrambled_8bit"), StockFirmware(small, None))


@pytest.mark.parametrize(
    "options",
    [{"samples": 0}, {"timeout": 0}, {"baud": -1}, {"encoding": "hex"}, {"platform": "moon"}],
    ids=str,
)
def test_bad_arguments_are_named(options):
    with pytest.raises(npu_sim.InputError, match=f"not '?{next(iter(options.values()))}"):
        check_board(npu_sim.load(MODELS / "fully_connected.tosa"), "loop://", **options)
