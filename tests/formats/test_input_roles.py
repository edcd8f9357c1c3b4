"""Tokens and masks: their seeded values, and `--quantize-input` beside real inputs."""

import numpy as np
import onnx
import pytest

import npu_sim
from npu_sim.formats.datasets import open_dataset, seeded_dataset
from npu_sim.ir import DType, GraphBuilder, Quantization, ops
from tests.cli.running import cli

MASKS = {
    "integer": ("int64", "f = Cast<to=1>(m) g = Sub(one, f) a = Mul(g, big) s = Add(x, a)", (1, 0)),
    "float": ("float", "g = Sub(one, m) a = Mul(g, big) s = Add(x, a)", (1, 0)),
    "inverted": ("float", "a = Mul(m, big) s = Add(x, a)", (0, 1)),
    "kept by select": ("bool", "s = Where(m, x, big)", (1, 0)),
    "filled by select": ("bool", "s = Where(m, big, x)", (0, 1)),
    "compared": ("int64", "e = Equal(m, zero) s = Where(e, big, x)", (1, 0)),
}


def parsed(folder, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}'), folder / "m.onnx")
    return npu_sim.load(folder / "m.onnx")


def attention(folder, dtype, body, name="m"):
    signature = f"(float[2,3,8] x, {dtype}[2,1,8] {name}) => (float[2,3,8] y)"
    constants = "<float one = {1}, float big = {-1e9}, int64 zero = {0}>"
    return parsed(folder, f"g {signature} {constants} {{ {body} y = Softmax(s) }}")


def assert_padded(model, name, kept, blocked):
    masks = np.array([sample[name] for sample in seeded_dataset(model.graph, 8)])
    assert set(np.unique(masks)) == {kept, blocked}
    assert (masks[..., :4] == kept).all() and (np.diff((masks == kept).astype(int)) <= 0).all()


@pytest.mark.parametrize("form", MASKS)
def test_a_seeded_mask_pads_the_end_of_each_sequence(form, tmp_path):
    dtype, body, values = MASKS[form]
    assert_padded(attention(tmp_path, dtype, body), "m", *values)


def test_an_added_input_is_a_mask_only_if_it_is_named_so(tmp_path):
    assert_padded(attention(tmp_path, "float", "s = Add(x, mask)", "mask"), "mask", 0, -1e4)
    (sample,) = seeded_dataset(attention(tmp_path, "float", "s = Add(x, m)").graph, 1)
    assert np.unique(sample["m"]).size == 16


@pytest.mark.parametrize("dtype", ["int64", "float"])
def test_a_mask_is_still_one_after_quantising(dtype, tmp_path):
    model = attention(tmp_path, dtype, MASKS["integer"][1].replace("(m)", "(mask)"), "mask")
    npu_sim.quantize(model, seeded_dataset(model.graph, 8), "int8").save(tmp_path / "q.tosa")
    small = npu_sim.load(tmp_path / "q.tosa")
    mask = small.inputs[1]
    zero = mask.zero_point or 0
    assert_padded(small, "mask", zero + round(1 / (mask.scale or 1)), zero)


@pytest.mark.parametrize(("body", "rows"), [("i = Identity(t)", 5), ("i = Add(t, two)", 3)])
def test_seeded_tokens_fill_their_table_before_and_after_quantising(body, rows, tmp_path):
    constants = "<float[5,2] table = {1,2,3,4,5,6,7,8,9,0}, int64 two = {2}>"
    model = parsed(
        tmp_path, f"g (int64[1,40] t) => (float[1,40,2] y) {constants} {{ {body} y = Gather(table, i) }}"
    )
    for each in (model, npu_sim.quantize(model, seeded_dataset(model.graph, 2), "int8")):
        (sample,) = seeded_dataset(each.graph, 1)
        assert set(sample["t"].flat) == set(range(rows))


@pytest.fixture
def mixed():
    builder = GraphBuilder()
    x = builder.input("x", (1, 3, 2), DType.INT8, Quantization(0.5, 1))
    tokens, flags = builder.input("tokens", (1, 2), DType.INT32), builder.input("flags", (2,), DType.BOOL)
    return npu_sim.Model(builder.finish([builder.add(ops.Gather(), x, tokens, name="y"), flags]))


@pytest.mark.parametrize("tokens", ["t.npy", "f.npy", "t.csv", "t.bin"])
def test_quantize_input_leaves_integer_inputs_as_they_are(tokens, mixed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mixed.save("m.tosa")
    np.save("x.npy", np.arange(6.0).reshape(1, 3, 2))
    np.save("b.npy", np.array([True, False]))
    np.save("t.npy", np.int64([[2, 0]]))
    np.save("f.npy", np.float32([[2, 0]]))
    np.int32([2, 0]).tofile("t.bin")
    (tmp_path / "t.csv").write_text("2,0\n")
    given = ("--input", "x.npy", "--input", tokens, "--input", "b.npy")
    done = cli("run", "m.tosa", *given, "--quantize-input", "--output-dir", "out", "--json")
    assert [each["values"] for each in done.json["outputs"]] == [[[[9, 11], [1, 3]]], [True, False]]


@pytest.mark.parametrize("value", [0.5, np.nan, 1e30])
def test_a_real_value_for_an_input_with_no_scale_is_refused(value, mixed, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((1, 3, 2)), tokens=[[value, 1]], flags=[1, 0])
    with pytest.raises(npu_sim.InputError, match="gives no scale for 'tokens'"):
        list(open_dataset(mixed.graph, [tmp_path / "a.npz"], quantize=True))
