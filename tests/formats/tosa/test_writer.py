import itertools
import json
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npu_sim
from npu_sim.check.oracles.tosa_ref import tosa_tool
from npu_sim.fixedpoint.floats import Ties
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.tosa import schema
from npu_sim.formats.values import random_inputs
from npu_sim.ir import DType, GraphBuilder, Quantization, ops
from tests.formats.tosa.support import assert_matches_reference, random_values, single
from tests.support import package, shared, shared_names

INTEGERS = [DType.INT8, DType.UINT8, DType.INT16, DType.UINT16, DType.INT32]
CASTABLE = [DType.BOOL, *INTEGERS, DType.FP16, DType.FP32]


def assert_survives(model, folder, *steps):
    """Saved in either form, it has the same interface and bits, here and in the reference model."""
    for name in ("model.tosa", "model.json"):
        model.save(folder / name)
        again, before, after = npu_sim.load(folder / name), {}, {}
        assert (again.inputs, again.outputs) == (model.inputs, model.outputs)
        for inputs in steps:
            expected = npu_sim.evaluate(model, inputs, state=before)
            for output, value in npu_sim.evaluate(again, inputs, state=after).items():
                np.testing.assert_array_equal(value, expected[output], strict=True)
        assert_matches_reference(again, *steps)


def scaled_model(dtype=DType.UINT8, scale=0.5):
    builder = GraphBuilder()
    x = builder.input("in/put,0", (2, 3), dtype, Quantization(scale, 3))
    y = builder.add(ops.Pad((0, 1, 1, 0), dtype.range[1]), x, name="../y", quantization=x.quantization)
    return npu_sim.Model(builder.finish([y]))


@pytest.mark.parametrize("name", shared_names("corpus/mission/*/test.json"))
def test_mission_graphs_convert(tmp_path, name):
    model = npu_sim.load(shared(name))
    assert_survives(model, tmp_path, random_inputs(model.graph, np.random.default_rng(0)))


@pytest.mark.parametrize(
    "name",
    [
        "tflite/kws_ref_model.tflite",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in [
                "tflite/ad01_int8.tflite",
                "tflite/pretrainedResnet_quant.tflite",
                "tflite/vww_96_int8.tflite",
                "tflite/ds_cnn_s_quantized_int16.tflite",
                "tflite/trained_lstm_int8.tflite",
                "onnx/derived_resnet_qop_u8s8.onnx",
            ]
        ),
    ],
)
def test_other_formats_convert(tmp_path, name):
    model, rng = npu_sim.load(shared(f"corpus/{name}")), np.random.default_rng(0)
    assert_survives(model, tmp_path, *(random_inputs(model.graph, rng) for _ in range(2)))


def test_the_reference_model_reads_our_json_itself(tmp_path):
    package("tosa_tools")
    model, inputs = single(ops.Clamp(-3, 5), ([-9, 0, 9], DType.INT8))
    model.save(tmp_path / "m.json")
    np.save(tmp_path / "x.npy", inputs["x0"])
    arguments = "--tosa_file=m.json --ifm_name=x0 --ifm_file=x.npy --ofm_name=y --ofm_file=y.npy"
    command = [
        tosa_tool("tosa_reference_model"),
        f"--operator_fbs={tosa_tool('tosa.fbs')}",
        *arguments.split(),
    ]
    subprocess.run([*command, "--flatbuffer_dir=.", "--output_dir=."], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "y.npy").tolist() == [-3, 0, 5]


def test_our_operator_and_attribute_numbers_are_the_schemas():
    package("tosa_tools")
    union = tosa_tool("tosa.fbs").read_text().split("union Attribute {")[1].split("}")[0]
    assert [schema.attribute_type(op) for op in schema.OP.names[1:]] == union.replace(",", " ").split()


@pytest.mark.parametrize("dtype", [DType.UINT8, DType.UINT16, DType.INT8])
def test_types_and_scales_of_the_interface_are_kept(tmp_path, dtype):
    x = random_values(np.random.default_rng(0), (2, 3), dtype)
    assert_survives(scaled_model(dtype), tmp_path, {"in/put,0": x})


def test_a_side_file_applies_only_to_its_own_model(tmp_path):
    path, side = tmp_path / "m.json", tmp_path / "m.json.interface"
    scaled_model().save(path)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert npu_sim.load(path).inputs[0].scale == 0.5
    stale = side.read_text()
    scaled_model(DType.INT16).save(path)
    side.write_text(stale)
    with pytest.warns(UserWarning, match="another model"):
        assert npu_sim.load(path).inputs[0].scale is None
    for text, message in ((stale[:30], "damaged"), (json.dumps({"version": 3}), "version 3")):
        side.write_text(text)
        with pytest.raises(npu_sim.ModelError, match=message):
            npu_sim.load(path)
    single(ops.Abs(), ([1], DType.INT32))[0].save(path)
    assert not side.exists()


def test_outputs_that_are_inputs_constants_or_int64(tmp_path):
    builder = GraphBuilder()
    x, _ = builder.input("x", (2,), DType.INT32), builder.input("unused", (), DType.BOOL)
    wide = builder.add(ops.Cast(DType.INT64), x, name="wide")
    model = npu_sim.Model(builder.finish([x, builder.constant([1, 2], DType.INT8, "c"), wide]))
    assert_survives(model, tmp_path, {"x": np.int32([4, -5]), "unused": np.array(True)})


def test_state_is_read_before_it_is_written(tmp_path):
    builder = GraphBuilder()
    x = builder.input("x", (2,), DType.INT32)
    last, before = (builder.state(name, np.array([7, len(name)]), DType.INT32) for name in ("last", "before"))
    builder.update_state(last, x)
    builder.update_state(before, last)
    model = npu_sim.Model(builder.finish([builder.add(ops.Sub(), x, before, name="y"), last]))
    assert_survives(model, tmp_path, *({"x": np.int32([step, -step])} for step in range(4)))


def test_control_flow(tmp_path):
    def body(make):
        inner = GraphBuilder("body")
        x, limit = (inner.input(name, (), DType.INT32) for name in ("x", "limit"))
        return inner.finish(make(inner, x, limit))

    loop = ops.WhileLoop(
        body(lambda inner, x, limit: [inner.add(ops.Greater(), limit, x)]),
        body(lambda inner, x, limit: [inner.add(ops.Add(), x, x), limit]),
    )
    choice = ops.CondIf(
        body(lambda inner, *both: inner.add_node(loop, both)[:1]), body(lambda _, x, limit: [x])
    )
    builder = GraphBuilder()
    x, go = builder.input("x", (), DType.INT32), builder.input("go", (), DType.BOOL)
    outputs = builder.add_node(choice, [go, x, builder.constant(100, DType.INT32)], ["y"])
    model = npu_sim.Model(builder.finish(outputs))
    steps = [{"x": np.array(3, np.int32), "go": np.array(go)} for go in (True, False)]
    assert [npu_sim.evaluate(model, step)["y"] for step in steps] == [192, 3]
    assert_survives(model, tmp_path, *steps)


def test_every_layer_that_cannot_be_said_is_named(tmp_path):
    builder = GraphBuilder()
    x = builder.input("x", (2,), DType.FP32)
    root = builder.add(ops.Sqrt(), builder.add(ops.Abs(), x, name="size"), name="root")
    model = npu_sim.Model(builder.finish([builder.add(ops.Divide(), x, root, name="ratio")]))
    with pytest.raises(npu_sim.UnsupportedError, match=r"(?s)'root'.*SQRT.*'ratio'.*DIVIDE") as refusal:
        model.save(tmp_path / "m.tosa")
    assert "size" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("source", "result"), list(itertools.product(CASTABLE, repeat=2)))
def test_casts(source, result):
    values = random_values(np.random.default_rng(1), (64,), source)
    values[0] = 0
    assert_matches_reference(*single(ops.Cast(result), (values, source)))


@given(
    st.sampled_from([*INTEGERS, DType.INT48]), st.sampled_from(INTEGERS), st.booleans(), st.integers(0, 99)
)
def test_rescales_of_any_types_and_zero_points(source, result, double, seed):
    rng = np.random.default_rng(seed)
    wide = source is DType.INT48
    operator = ops.Rescale(
        dtype=result,
        multiplier=tuple(
            (rng.integers(1 << 14, 1 << 15, 3) << 16 if wide else rng.integers(1 << 31, size=3)).tolist()
        ),
        shift=tuple(rng.integers(50 if wide else 32, 56 if source.bits > 16 else 38, 3).tolist()),
        input_zp=0 if source.bits > 16 else int(random_values(rng, (), source)),
        output_zp=int(rng.integers(100)),
        rounding=Rounding.DOUBLE if double and not wide else Rounding.SINGLE,
    )
    assert_matches_reference(*single(operator, (random_values(rng, (40, 3), source), source)))


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16])
@pytest.mark.parametrize("ties", list(Ties))
def test_quantize_and_dequantize_are_exact_at_every_edge(dtype, ties):
    scale, codes = float(np.float32(0.0371)), np.arange(dtype.range[0] - 3, dtype.range[1] + 3)
    edges = ((codes - 5 + 0.5) * scale).astype(np.float32)
    near = [
        edges,
        np.nextafter(edges, np.inf),
        np.nextafter(edges, -np.inf),
        edges + scale / 2,
        [np.inf, -1e30],
    ]
    quantize = ops.Quantize(dtype=dtype, scale=scale, zero_point=5, ties=ties)
    assert_matches_reference(*single(quantize, (np.concatenate(near), DType.FP32)))
    assert_matches_reference(*single(ops.Dequantize(scale=scale, zero_point=5), (codes[3:-2], dtype)))


def test_an_int48_output_gets_its_shape_back(tmp_path):
    model, inputs = single(ops.Reshape((3, 2)), (np.arange(6) << 40, DType.INT48))
    assert_survives(model, tmp_path, inputs)
