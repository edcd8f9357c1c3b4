"""The projection model from end to end: our own bundle, and the one that Apple's compiler wrote."""

import functools

import numpy as np
import pytest

import npu_sim
from tests.formats.mil.programs import sqnr_db
from tests.quantizer.support import SCHEMES, assert_sound, decoded, encoded, gaussian, host_layers, kinds
from tests.support import MODELS, shared
from tools.examples import projection

WIDTHS = (1, 4, 8, 16, 32, 64, 128)


@pytest.fixture(params=[pytest.param("own", marks=pytest.mark.long), "compiled"])
def bundle(request):
    return (
        MODELS / projection.NAME if request.param == "own" else shared("corpus/mission/projection.mlmodelc")
    )


def in_float32(bundle, x):
    """In NumPy alone, from the weight file's fixed layout: the output and the 19 codes."""
    content = (bundle / "weights/weight.bin").read_bytes()
    down, down_bias, up, up_bias = (
        np.frombuffer(content, "<f2", rows * columns, start).astype(np.float32).reshape(rows, columns)
        for start, rows, columns in (
            (128, 256, 1024),
            (524480, 256, 1),
            (525056, 1024, 256),
            (1049408, 1024, 1),
        )
    )
    codes = np.rint(9 * np.tanh(down @ x[..., 0, :].astype(np.float32) + down_bias))
    return (up @ (codes * np.float32(np.float16(1 / 9))) + up_bias)[..., None, :], codes


@functools.cache
def quantized(bundle, scheme):
    model = npu_sim.load(bundle)
    return npu_sim.quantize(model, gaussian(model, 8, seed=1), scheme)


def test_the_committed_bundle_is_what_the_tool_writes(tmp_path):
    projection.write(tmp_path)
    for part in ("model.mil", "weights/weight.bin"):
        assert (tmp_path / projection.NAME / part).read_bytes() == (
            MODELS / projection.NAME / part
        ).read_bytes()


def test_fp16_at_every_width(bundle):
    wanted, found = [], []
    for width in WIDTHS:
        model = npu_sim.load(bundle, shapes={"x": (1, 1024, 1, width)})
        emulator, x = npu_sim.Emulator(model, "reference-fp16"), gaussian(model, 1, seed=width)["x"][0]
        assert host_layers(emulator) == []
        wanted.append(in_float32(bundle, x)[0])
        found.append(emulator.run({"x": x})["output"])
        assert (found[-1].shape, found[-1].dtype) == (x.shape, np.float16)
    assert sqnr_db(np.concatenate(wanted, -1), np.concatenate(found, -1)) > 40


def test_the_default_width_and_one_that_is_refused(bundle):
    assert npu_sim.load(bundle).inputs[0].shape == (1, 1024, 1, 32)
    with pytest.raises(npu_sim.InputError) as raised:
        npu_sim.load(bundle, shapes={"x": (1, 1024, 1, 5)})
    assert str(raised.value).endswith(", ".join(f"[1, 1024, 1, {width}]" for width in WIDTHS))


@pytest.mark.parametrize(("scheme", "least_db"), [("int8", 23), ("int16x8", 27)])
def test_accuracy_and_the_report(bundle, scheme, least_db):
    model, small = npu_sim.load(bundle), quantized(bundle, scheme)
    tests = gaussian(model, 4, seed=2)
    wanted, codes = in_float32(bundle, tests["x"])
    inputs = encoded(small, tests)
    measured = sqnr_db(wanted, decoded(small, npu_sim.Emulator(small).run_batch(inputs))["output"])
    assert measured > least_db
    report = npu_sim.quantization_report(model, small, tests)
    assert report.outputs[0].sqnr_db == pytest.approx(measured, abs=0.05)
    assert [layer.kind for layer in report.layers] == ["conv", "tanh", "mul", "round", "mul", "conv"]
    rounding, levels = report.layers[3:5]
    ours = np.stack([npu_sim.evaluate_layers(small, {"x": x})[levels.name] for x in inputs["x"]])
    assert rounding.codes == 19
    assert rounding.codes_changed == pytest.approx(np.mean(ours[..., 0, :] != codes), abs=1e-4)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_is_tiled_in_64_kib_with_the_bits_of_the_reference_model(bundle, scheme, tmp_path):
    small, target = (
        quantized(bundle, scheme),
        npu_sim.load_target("reference", {"memory.sram.size_bytes": 65536}),
    )
    assert_sound(small, gaussian(npu_sim.load(bundle), 1, seed=3), tmp_path, target)
    assert npu_sim.Emulator(small, target).estimate().sram_bytes <= 65536
    (table,) = [node.operator for node in small.graph.nodes if node.operator.name == "TABLE"]
    sums = {str(node.output.dtype) for node in small.graph.nodes if node.operator.name == "CONV2D"}
    assert (len(table.entries), sums) == {"int8": (256, {"int32"}), "int16x8": (513, {"int48"})}[scheme]
    assert kinds(small).count("RESCALE") == {"int8": 2, "int16x8": 3}[scheme]


def test_onnxruntime_agrees(bundle):
    assert npu_sim.check_model(npu_sim.load(bundle), "onnxruntime", samples=2, target="reference-fp16").passed
