"""Public models, written by Apple's compiler and by coremltools."""

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.values import random_inputs
from tests.formats.mil.programs import coremltools, sqnr_db
from tests.support import shared, shared_names

WITHOUT_WEIGHTS = ("deepfilternet3", "blockwise_uint8_offset")


def load(name, **options):
    if name.endswith(".mlpackage"):
        coremltools()
    return npu_sim.load(shared(f"corpus/mil/{name}"), **options)


def speech_like(rng):
    tone = 0.2 * np.sin(np.arange(576) * rng.uniform(0.05, 0.3)) + 0.02 * rng.standard_normal(576)
    return {"audio_input": tone[None], "hidden_state": np.zeros((1, 128)), "cell_state": np.zeros((1, 128))}


def test_a_model_with_loops_and_no_weights_is_read():
    model = load("deepfilternet3.mlmodelc")
    assert [layer.kind for layer in model.graph.layers].count("while_loop") == 5
    assert "weight.bin is missing" in model.graph.cannot_run


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.long] * ("deepfilternet" in name))
        for name in shared_names("corpus/mil/*.mlmodelc")
    ],
)
def test_every_compiled_model_is_estimated_and_runs_if_it_has_its_weights(name):
    model = npu_sim.load(shared(name))
    emulator = npu_sim.Emulator(model, "reference-fp16")
    assert emulator.estimate().latency_ms > 0
    rng = np.random.default_rng(0)
    inputs = speech_like(rng) if "silero" in name else random_inputs(model.graph, rng)
    if model.path.stem in WITHOUT_WEIGHTS:
        with pytest.raises(npu_sim.ModelError, match=r"weights?\.bin is missing"):
            emulator.run(inputs)
        return
    np.testing.assert_equal(emulator.run(inputs), npu_sim.evaluate(model, inputs))


def test_silero_is_the_same_compiled_and_as_a_package():
    inputs = speech_like(np.random.default_rng(1))
    compiled, packaged, plain = (
        npu_sim.evaluate(load(name), inputs)
        for name in ("silero_vad_int8.mlmodelc", "silero_vad_int8.mlpackage", "silero_vad.mlmodelc")
    )
    np.testing.assert_equal(compiled, packaged)
    assert sqnr_db(plain["new_cell_state"], compiled["new_cell_state"]) > 15


def test_silero_agrees_with_onnxruntime():
    assert npu_sim.check_model(
        load("silero_vad.mlmodelc"), "onnxruntime", speech_like(np.random.default_rng(2))
    ).passed


@pytest.mark.long
def test_basic_pitch_hears_the_note_that_is_played():
    model = load("basic_pitch.mlpackage")
    a4 = 0.5 * np.sin(2 * np.pi * 440 * np.arange(43844) / 22050)
    notes = npu_sim.evaluate(model, {"input_2": a4.reshape(1, -1, 1)})["Identity_1"]
    assert notes[0].mean(axis=0).argmax() == 48  # A4 is the 49th of a piano's 88 keys.


def test_functions_have_their_own_shapes():
    name = "flexible_multifunction.mlmodelc"
    assert [load(name, function=each).inputs[0].shape for each in (None, "first", "second")] == [
        (4,),
        (4,),
        (2,),
    ]
    assert load(name, shapes={"input": (3,)}).outputs[0].shape == (3,)
    with pytest.raises(npu_sim.InputError, match="from 0 to 4, not 5"):
        load(name, shapes={"input": (5,)})
    with pytest.raises(npu_sim.InputError, match=r"its functions are \['first', 'second'\]"):
        load(name, function="third")


def test_state_carries_on():
    emulator, x = npu_sim.Emulator(load("stateful_fp16.mlmodelc"), "reference-fp16"), np.ones((1, 4))
    assert [emulator.run({"x": x})["y"][0, 0] for _ in range(3)] == [2, 3, 4]


def test_subnormals_are_kept():
    found = npu_sim.evaluate(load("fp16_subnormal_cast.mlmodelc"), {"input": np.zeros(5)})["output"]
    assert (found * 2**24).tolist() == [1, 168, 1023, 1024, -168]
