"""Vela's raw .npz gives its source's values, and the time of the same program in a .tflite."""

import numpy as np
import pytest

import npu_sim
from npu_sim.compiler.vela import run_vela
from tests.formats.tflite.cases import drawn
from tests.formats.tflite.support import saved
from tests.formats.vela_raw import compiled_raw
from tests.support import MODELS, shared

CNN = MODELS / "tiny_cnn_int8.tflite"
U55, U65, U85 = (("--accelerator-config", f"ethos-{name}") for name in ("u55-128", "u65-256", "u85-256"))


def assert_equals_source(path, source):
    raw, source, rng = npu_sim.load(path), npu_sim.load(source), np.random.default_rng(0)
    for ours, theirs in zip(raw.inputs + raw.outputs, source.inputs + source.outputs, strict=True):
        assert (ours.dtype, ours.scale, ours.zero_point) == (theirs.dtype, theirs.scale, theirs.zero_point)
    values = [rng.integers(0, 1 << 16, info.shape).astype(info.dtype) for info in source.inputs]
    given = {info.name: value.reshape(info.shape) for info, value in zip(raw.inputs, values, strict=True)}
    expected = npu_sim.evaluate(source, {info.name: v for info, v in zip(source.inputs, values, strict=True)})
    for ours, theirs in zip(npu_sim.Emulator(raw).run(given).values(), expected.values(), strict=True):
        np.testing.assert_array_equal(ours.ravel(), theirs.ravel())


@pytest.mark.parametrize("settings", [U55, U65, (*U85, "--cop-format", "COP2", "--separate-io-regions")])
def test_a_network(settings, tmp_path):
    path = compiled_raw(CNN, tmp_path / "raw", *settings)
    assert_equals_source(path, CNN)
    wrapped = run_vela(CNN, tmp_path, settings).path
    ours, theirs = (npu_sim.Emulator(npu_sim.load(each)).estimate() for each in (path, wrapped))
    assert ours.latency_ms == theirs.latency_ms


@pytest.mark.parametrize(
    ("form", "settings"), [("ADD uint8", U85), ("CONV_2D uint8", U55), ("MUL int16", U55)]
)
def test_the_types_are_found_from_the_commands(form, settings, tmp_path):
    source = saved(drawn(*form.split(), 1), tmp_path)
    assert_equals_source(compiled_raw(source, tmp_path / "raw", *settings), source)


@pytest.mark.long
def test_variables_are_state(tmp_path):
    path = shared("corpus/tflite/trained_lstm_int8.tflite")
    source, raw = npu_sim.load(path), npu_sim.load(compiled_raw(path, tmp_path, *U85))
    ours, theirs, results = {}, {}, set()
    value = np.random.default_rng(0).integers(-128, -100, source.inputs[0].shape, np.int8)
    for _ in range(3):
        (expected,) = npu_sim.evaluate(source, {source.inputs[0].name: value}, state=theirs).values()
        (result,) = npu_sim.evaluate(
            raw, {"input_0": value.reshape(raw.inputs[0].shape)}, state=ours
        ).values()
        np.testing.assert_array_equal(result.ravel(), expected.ravel())
        results.add(result.tobytes())
    assert len(results) > 1


class Announcing:
    def __reduce__(self):
        return print, ("unpickled",)


def test_nothing_is_unpickled(tmp_path, capsys):
    with np.load(compiled_raw(CNN, tmp_path, *U55)) as archive:
        arrays = {name: archive[name] for name in archive if "quantization" not in name}
    np.savez(tmp_path / "a.npz", **arrays, input_quantization=np.array([Announcing()]))
    assert npu_sim.load(tmp_path / "a.npz").inputs[0].scale is None
    np.savez(tmp_path / "b.npz", **arrays | {"input_offset": np.array([Announcing()])})
    with pytest.raises(npu_sim.ModelError, match="must hold integers"):
        npu_sim.load(tmp_path / "b.npz")
    assert not capsys.readouterr().out


def test_a_data_set_is_not_taken_for_a_model(tmp_path):
    np.savez(tmp_path / "samples.npz", x=np.zeros(3))
    with pytest.raises(npu_sim.ModelError, match="not Vela's raw output"):
        npu_sim.load(tmp_path / "samples.npz")
