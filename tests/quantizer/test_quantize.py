"""Calibration, the interface, refusals, and whole models from each format."""

import json

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.kit import movement
from npu_sim.formats.kit.expression import Expr
from npu_sim.ir import DType, GraphBuilder, ops
from tests.formats.mil.programs import save_text, sqnr_db
from tests.formats.mil.test_corpus import speech_like
from tests.quantizer.support import (
    SCHEMES,
    assert_sound,
    encoded,
    gaussian,
    model_of,
    output_sqnr,
    run_each,
)
from tests.quantizer.test_recipes import LAYERS
from tests.support import MODELS, shared


def test_a_percentile_leaves_outliers_out():
    model, values = (
        model_of(lambda x: x.map(ops.Abs()), (1000,)),
        np.random.default_rng(0).permutation(10001.0 * np.linspace(-1, 1, 10000)),
    )
    values[np.abs(values) > 9990] *= 100
    samples = {"x0": values.reshape(10, 1000)}
    whole = npu_sim.quantize(model, samples).inputs[0]
    inner = npu_sim.quantize(model, samples, "int8", percentile=99).inputs[0]
    assert whole.scale == pytest.approx(np.ptp(values) / 255)
    assert inner.scale == pytest.approx(np.ptp(np.percentile(values, [1, 99])) / 255, rel=1e-3)
    assert npu_sim.quantize(model, samples, calibration="percentile").inputs[0].scale < whole.scale


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int4"}, "one of auto, int8, int16x8, not 'int4'"),
        ({"weight_bits": 6}, "8 or 4 bits, not 6"),
        ({"min_sqnr_db": np.nan}, "dB of 0, not nan"),
        ({"compiler": "vela"}, "needs a target"),
        ({"calibration": "best"}, "one of minmax, percentile"),
        ({"percentile": 101}, "at most 100, not 101"),
        ({"percentile": 99, "calibration": "minmax"}, "cannot be given"),
        ({"samples": {"x0": np.zeros(4)}}, r"must have shape \[N, 4\]"),
        ({"samples": {"x0": np.zeros((0, 4))}}, "at least one sample"),
        ({"samples": {"x": np.zeros((1, 4))}}, "no input 'x'"),
        ({"samples": {"x0": [[0, 0, 0, 0], [0, np.nan, 0, 0]]}}, "sample 1 of input 'x0' holds NaN"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(npu_sim.InputError, match=message):
        npu_sim.quantize(model_of(lambda x: x + 1, (4,)), **{"samples": {"x0": np.ones((1, 4))}} | options)


def test_what_has_no_integer_form_is_listed():
    model = model_of(lambda x: x.reduce(ops.ReduceProduct, [0, 1]), (2, 3))
    with pytest.raises(npu_sim.UnsupportedError, match=r"(?s)layer 0.*REDUCE_PRODUCT.*layer 1"):
        npu_sim.quantize(model, gaussian(model, 1, 0))
    with pytest.raises(npu_sim.ModelError, match="integer model already"):
        npu_sim.quantize(npu_sim.load(MODELS / "tanh_int8.tosa"), {})


def test_a_report_needs_the_matching_model():
    first, second = model_of(lambda x: x + 1, (4,)), model_of(lambda x: x + 1, (5,))
    small = npu_sim.quantize(second, gaussian(second, 1, 0))
    with pytest.raises(npu_sim.InputError, match="not the first one quantised"):
        npu_sim.quantization_report(first, small, gaussian(first, 1, 0))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_samples_that_are_all_zero_give_a_usable_model(scheme, tmp_path):
    model = model_of(*LAYERS["layer norm"])
    assert_sound(
        npu_sim.quantize(model, {"x0": np.zeros((1, 6, 16))}, scheme), gaussian(model, 1, 0), tmp_path
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_indices_stay_integers(scheme, tmp_path):
    builder, rng = GraphBuilder(), np.random.default_rng(0)
    tokens, table = (
        builder.input("tokens", (5,), DType.INT64),
        builder.constant(rng.standard_normal((9, 7)), DType.FP32),
    )
    best = movement.gather(Expr(builder, table), Expr(builder, tokens), 0).map(ops.ArgMax(1))
    model, samples = npu_sim.Model(builder.finish([best.tensor])), {"tokens": rng.integers(0, 9, (4, 5))}
    small = npu_sim.quantize(model, samples, scheme)
    np.testing.assert_equal(run_each(small, samples), run_each(model, samples))
    assert_sound(small, samples, tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_state_is_calibrated_in_order(scheme, tmp_path):
    type_ = "tensor<fp16, [32]>"
    statements = f"""{type_} a = read_state(input = s); {type_} b = mul(x = a, y = fp16(0.75));
        {type_} c = add(x = b, y = x); write_state(data = c, input = s); {type_} y = tanh(x = c);"""
    model = npu_sim.load(save_text(tmp_path, f"state<{type_}> s, {type_} x", statements))
    samples = gaussian(model, 20, 0)
    small = npu_sim.quantize(model, samples, scheme)
    assert output_sqnr(model, small, samples) > 30
    assert_sound(small, samples, tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("suffix", [".tosa", ".onnx"])
def test_a_float_model_from_another_format(suffix, scheme, tmp_path):
    def function(x):
        features = LAYERS["squeeze and excite"][0](LAYERS["residual"][0](x))
        return LAYERS["gelu"][0](features.reshape(16, 16))

    model_of(function, (1, 4, 8, 8)).save(tmp_path / f"float{suffix}")
    model = npu_sim.load(tmp_path / f"float{suffix}")
    small, tests = npu_sim.quantize(model, gaussian(model, 16, 0), scheme), gaussian(model, 4, 1)
    assert output_sqnr(model, small, tests) > 25
    assert_sound(small, tests, tmp_path)
    report = json.loads(json.dumps(npu_sim.quantization_report(model, small, tests).to_dict()))
    assert len(report["layers"]) > 8 and min(layer["sqnr_db"] for layer in report["layers"]) > 20


@pytest.mark.long
@pytest.mark.parametrize("scheme", SCHEMES)
def test_silero(scheme, tmp_path):
    model, rng = npu_sim.load(shared("corpus/mil/silero_vad.mlmodelc")), np.random.default_rng(0)
    frames = [speech_like(rng) for _ in range(12)]
    samples = {name: np.stack([frame[name] for frame in frames]) for name in frames[0]}
    small = npu_sim.quantize(model, samples, scheme)
    errors = {each.name: each.sqnr_db for each in npu_sim.quantization_report(model, small, samples).outputs}
    assert errors["new_cell_state"] > {"int8": 8, "int16x8": 20}[scheme], errors
    assert_sound(small, samples, tmp_path)


def test_resnet_in_int8_on_ethos_u55(tmp_path):
    model, rng = npu_sim.load(shared("corpus/tflite/pretrainedResnet_float.tflite")), np.random.default_rng(0)

    def pictures(count):
        patches = np.kron(rng.uniform(0, 255, (count, 1, 4, 4, 3)), np.ones((8, 8, 1)))
        return {"input_1": np.clip(patches + rng.normal(0, 10, patches.shape), 0, 255).astype(np.float32)}

    small, tests = npu_sim.quantize(model, pictures(16)), pictures(8)
    assert_sound(small, tests, tmp_path, "ethos-u55-128")
    name = "model/dense/MatMul;model/dense/BiasAdd"
    logits = next(tensor for tensor in small.graph.tensors() if tensor.origin and tensor.origin.name == name)
    codes = np.stack(
        [npu_sim.evaluate_layers(small, {"input_1": x})[name] for x in encoded(small, tests)["input_1"]]
    )
    wanted = np.stack([npu_sim.evaluate_layers(model, {"input_1": x})[name] for x in tests["input_1"]])
    found = (codes.astype(float) - logits.quantization.zero_point) * logits.quantization.scale
    assert sqnr_db(wanted, found) > 25
