"""Text, shapes, functions, control flow, state, and the rules of fp16."""

import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_sim
from tests.formats.mil.programs import coremltools, save_package, save_text, sqnr_db
from tests.support import MODELS

PROJECTION = MODELS / "projection.mlmodelc"
HALF = "tensor<fp16, [4]>"


def run(bundle, datapath=None, **inputs):
    return npu_sim.evaluate(npu_sim.load(bundle), inputs, datapath)["y"]


def test_numbers_and_names_of_both_program_versions(tmp_path):
    statements = """
        tensor<fp32, []> tensor = const()[name = tensor<string, []>("a \\"label\\""),
            val = tensor<fp32, []>(0x1.8p+1)];
        tensor<fp32, [2, 3]> inf = const()[
            val = tensor<fp32, [2, 3]>([[inf, -inf, nan], [-0x1p-24, 1.5e1, 2]])];
        tensor<fp32,[2,3]>y=mul(x=inf,y=tensor);"""
    np.testing.assert_array_equal(
        run(save_text(tmp_path, "", statements)), [[np.inf, -np.inf, np.nan], [-3 / 2**24, 45, 6]]
    )


def test_line_ends_spacing_and_the_path_of_the_text_change_nothing(tmp_path):
    bundle = shutil.copytree(PROJECTION, tmp_path / "copy.mlmodelc")
    text = (bundle / "model.mil").read_text().replace("\n", "\r\n").replace(" = ", "\t=\t")
    (bundle / "model.mil").write_bytes(text.encode("utf-8-sig"))
    assert str(npu_sim.load(bundle / "model.mil")) == str(npu_sim.load(PROJECTION))


def test_a_syntax_error_gives_its_place(tmp_path):
    with pytest.raises(npu_sim.ModelError, match=r"model\.mil.*line 4, column 31: did not expect ';'"):
        npu_sim.load(save_text(tmp_path, f"{HALF} x", f"{HALF} y = relu(x =;"))


_MUTATED = """
    tensor<fp16, [2, 2]> w = const()[val = tensor<fp16, [2, 2]>([[1, 2], [3, 4]])];
    tensor<fp16, [1, 2, 2]> a = reshape(x = x, shape = tensor<int32, [3]>([1, 2, -1]));
    tensor<fp16, [1, 2, 2]> b = linear(x = a, weight = w);
    tensor<fp16, [1, 1, 2]> c, tensor<fp16, [1, 1, 2]> d = split(x = b,
        axis = int32(1), num_splits = int32(2));
    tensor<fp16, [1, 2, 2]> e = concat(values = (c, d), axis = int32(1));
    tensor<fp16, [1, 2, 1]> y = max_pool(x = e, kernel_sizes = tensor<int32, [1]>([2]),
        pad_type = string("valid"));"""
_TOKENS = [
    "",
    "0",
    "-1",
    "7",
    "99999999999999999999",
    "?",
    "x",
    "fp32",
    "bool",
    "string",
    '"a"',
    "[]",
    "(x)",
    "1.5",
    "state",
]


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.sampled_from(_TOKENS))
def test_a_changed_word_loads_or_gives_a_message(tmp_path, position, token):
    bundle = save_text(tmp_path, f"{HALF} x", _MUTATED)
    text = (bundle / "model.mil").read_text()
    words = list(re.finditer(r"[\w\"]+", text))
    word = words[position % len(words)]
    (bundle / "model.mil").write_text(text[: word.start()] + token + text[word.end() :])
    try:
        assert npu_sim.load(bundle).outputs
    except npu_sim.Error as error:
        assert str(error)


def test_every_unsupported_operation_is_listed(tmp_path):
    statements = f"""{HALF} a = acos(x = x); {HALF} b = relu(x = a); {HALF} c = atan(x = b);
        {HALF} y = gelu(x = x, mode = string("OTHER"));"""
    with pytest.raises(npu_sim.UnsupportedError) as raised:
        npu_sim.load(save_text(tmp_path, f"{HALF} x", statements))
    assert [line.split(":")[0].strip() for line in str(raised.value).splitlines()[1:]] == [
        "layer 0 'a' (acos)",
        "layer 2 'c' (atan)",
        "layer 3 'y' (gelu)",
    ]


def test_a_result_must_be_what_is_declared(tmp_path):
    with pytest.raises(
        npu_sim.ModelError, match=r"layer 0 'y' \(relu\): gives fp16\[4\].*declared fp16\[5\]"
    ):
        npu_sim.load(save_text(tmp_path, f"{HALF} x", "tensor<fp16, [5]> y = relu(x = x);"))


def test_each_operation_is_a_layer_with_its_result(tmp_path):
    model = npu_sim.load(PROJECTION, shapes={"x": (1, 1024, 1, 4)})
    assert [layer.kind for layer in model.graph.layers] == ["conv", "tanh", "mul", "round", "mul", "conv"]
    inner = npu_sim.evaluate_layers(model, {"x": np.ones((1, 1024, 1, 4))})
    assert list(inner) == ["latent", "bounded", "spread", "codes", "levels", "output"]
    assert inner["codes"].shape == (1, 256, 1, 4)


def test_ties_go_to_even_unless_the_datapath_says_away(tmp_path):
    rounding = save_text(tmp_path, f"{HALF} x", f"{HALF} y = round(x = x);")
    halves = [0.5, 1.5, 2.5, -2.5]
    assert run(rounding, x=halves).tolist() == [0, 2, 2, -2]
    assert run(rounding, npu_sim.Datapath(round_ties="away"), x=halves).tolist() == [1, 2, 3, -3]
    adding = save_text(tmp_path, f"{HALF} x", f"{HALF} y = add(x = x, y = fp16(1));")
    large = [2048, 2050, 2052, 1]
    assert run(adding, x=large).tolist() == [2048, 2052, 2052, 2]
    assert run(adding, npu_sim.Datapath(float_ties="away"), x=large).tolist() == [2050, 2052, 2054, 2]


@pytest.mark.parametrize(
    ("call", "wide"),
    [
        ("silu(x = x)", lambda x: x / (1 + np.exp(-x))),
        ("softmax(x = x)", lambda x: np.exp(x) / np.exp(x).sum()),
        ("layer_norm(x = x)", lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5)),
        ("linear_activation(x = x, alpha = fp16(3), beta = fp16(5))", lambda x: 3 * x + 5),
    ],
)
def test_an_operation_of_several_steps_rounds_once(tmp_path, call, wide):
    x = np.random.default_rng(0).standard_normal(64).astype(np.float16)
    found = run(save_text(tmp_path, "tensor<fp16, [64]> x", f"tensor<fp16, [64]> y = {call};"), x=x)
    np.testing.assert_array_equal(found, wide(x.astype(np.float64)).astype(np.float16))


def test_a_sum_is_wide_and_the_first_overflow_is_named(tmp_path):
    weights = "tensor<fp16, [1, 4]>([[1, 1, -1, 1]])"
    statements = f"""tensor<fp16, [1]> total = linear(x = x, weight = {weights});
        tensor<fp16, [1]> twice = add(x = total, y = total);
        tensor<fp16, [1]> y = add(x = twice, y = twice);"""
    model = npu_sim.load(save_text(tmp_path, f"{HALF} x", statements))
    emulator = npu_sim.Emulator(model, "reference-fp16")
    assert emulator.run({"x": [60000, 60000, 60000, -59008]})["y"].tolist() == [4 * 992]
    with pytest.warns(npu_sim.HazardWarning, match=r"layer 1 'twice' \(add\).*overflowed fp16"):
        emulator.run({"x": [60000, 0, 0, 0]})
    assert len(emulator.hazards) == 1


def flexible_package(path, shapes):
    ct = coremltools()
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil.mil import get_new_symbol

    def body(mb, x):
        return mb.reshape(x=x, shape=mb.reverse(x=mb.shape(x=x)), name="y")

    specs = {"x": mb.placeholder((2, get_new_symbol()))}
    return save_package(path / "m.mlpackage", specs, body, inputs=[ct.TensorType("x", shape=shapes(ct))])


def test_a_package_with_enumerated_shapes(tmp_path):
    path = flexible_package(tmp_path, lambda ct: ct.EnumeratedShapes([(2, 3), (2, 5)], default=(2, 5)))
    assert npu_sim.load(path).outputs[0].shape == (5, 2)
    assert npu_sim.load(path, {"x": (2, 3)}).outputs[0].shape == (3, 2)
    with pytest.raises(npu_sim.InputError, match=r"\[2, 4\]; the allowed shapes are \[2, 3\], \[2, 5\]"):
        npu_sim.load(path, {"x": (2, 4)})


def test_a_package_with_a_range_of_shapes(tmp_path):
    path = flexible_package(tmp_path, lambda ct: (2, ct.RangeDim(2, 9, default=4)))
    assert npu_sim.load(path).outputs[0].shape == (4, 2)
    assert npu_sim.load(path, {"x": (2, 9)}).outputs[0].shape == (9, 2)
    with pytest.raises(npu_sim.InputError, match="axis 1 of input 'x' must be from 2 to 9, not 10"):
        npu_sim.load(path, {"x": (2, 10)})


def test_a_flexible_input_without_a_default_needs_a_shape(tmp_path):
    bundle = save_text(tmp_path, "tensor<fp16, [?]> x", "tensor<fp16, [?]> y = relu(x = x);")
    with pytest.raises(npu_sim.InputError, match="no default shape"):
        npu_sim.load(bundle)
    assert npu_sim.load(bundle, {"x": (7,)}).outputs[0].shape == (7,)


@pytest.mark.parametrize("part", ["Manifest.json", "Data/com.apple.CoreML/model.mlmodel"])
def test_a_truncated_package_is_named(tmp_path, part):
    path = save_package(tmp_path / "m.mlpackage", {"x": np.zeros(3, np.float32)}, lambda mb, x: mb.relu(x=x))
    (path / part).write_bytes((path / part).read_bytes()[:-9])
    with pytest.raises(npu_sim.ModelError, match=part):
        npu_sim.load(path)


def test_a_classifier_gives_the_position_of_its_class(tmp_path):
    x = np.float32([[1, 5, 2]])
    config = coremltools().ClassifierConfig(["a", "b", "c"])
    path = save_package(
        tmp_path / "m.mlpackage", {"x": x}, lambda mb, x: mb.softmax(x=x), classifier_config=config
    )
    label, probabilities = npu_sim.evaluate(npu_sim.load(path), {"x": x}).values()
    assert label.tolist() == [1]
    np.testing.assert_allclose(probabilities, np.exp(x[0]) / np.exp(x).sum(), rtol=1e-6)


def test_state_in_a_package_lasts_until_reset(tmp_path):
    coremltools()
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil.mil import types

    def body(mb, x, total):
        return mb.identity(
            x=mb.coreml_update_state(state=total, value=mb.add(x=mb.read_state(input=total), y=x)), name="y"
        )

    x = np.float16([1, 2])
    specs = {"x": x, "total": mb.state_tensor_placeholder((2,), dtype=types.fp16)}
    emulator = npu_sim.Emulator(
        npu_sim.load(save_package(tmp_path / "m.mlpackage", specs, body)), "reference-fp16"
    )
    assert emulator.run_batch({"x": [x, x, x]})["y"].tolist() == [[1, 2], [2, 4], [3, 6]]
    emulator.reset()
    assert emulator.run({"x": x})["y"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("limit", "turns", "has_loop"), [("int32(3)", 3, False), ("int32(200)", 200, True), ("n", 5, True)]
)
def test_a_loop_reads_outer_variables(tmp_path, limit, turns, has_loop):
    statements = f"""int32 count, {HALF} y = while_loop(loop_vars = (int32(0), x))
        (int32 i, {HALF} a) {{ bool more = less(x = i, y = {limit}); }} -> (more)
        (int32 j, {HALF} b) {{ int32 k = add(x = j, y = int32(1));
            {HALF} c = add(x = b, y = x); }} -> (k, c);"""
    model = npu_sim.load(save_text(tmp_path, f"{HALF} x, int32 n", statements))
    inputs = {"x": np.float16([0, 1, 2, 4]), "n": 5}
    assert ("WHILE_LOOP" in str(model)) == has_loop
    np.testing.assert_array_equal(
        npu_sim.Emulator(model, "reference-fp16").run(inputs)["y"], inputs["x"] * (turns + 1)
    )


def test_a_branch(tmp_path):
    def body(mb, x):
        is_positive = mb.greater(x=mb.reduce_sum(x=x), y=0.0)
        return mb.cond(pred=is_positive, _true_fn=lambda: mb.mul(x=x, y=2.0), _false_fn=lambda: mb.abs(x=x))

    model = npu_sim.load(save_package(tmp_path / "m.mlpackage", {"x": np.zeros(2, np.float32)}, body))
    results = [next(iter(npu_sim.evaluate(model, {"x": x}).values())).tolist() for x in ([3, -1], [1, -3])]
    assert results == [[6, -2], [1, 3]]


def test_a_model_that_coremltools_converted_and_compressed(tmp_path):
    """With its usual passes: fp16 inside, fused operations, then weights in 6-bit palettes."""
    ct, rng = coremltools(), np.random.default_rng(0)
    x, kernel, matrix = (rng.standard_normal(s, np.float32) for s in ((1, 4, 8, 8), (8, 4, 3, 3), (5, 8)))

    def body(mb, x):
        features = mb.relu(x=mb.conv(x=x, weight=kernel / 6, pad_type="same"))
        return mb.linear(x=mb.reduce_mean(x=features, axes=[2, 3]), weight=matrix, name="y")

    usual = {"pass_pipeline": ct.PassPipeline.DEFAULT, "compute_precision": ct.precision.FLOAT16}
    plain, half = save_package(tmp_path / "a.mlpackage", {"x": x}, body), tmp_path / "b.mlpackage"
    save_package(half, {"x": x}, body, **usual)
    optimize = ct.optimize.coreml
    config = optimize.OptimizationConfig(optimize.OpPalettizerConfig("uniform", nbits=6, weight_threshold=0))
    small = optimize.palettize_weights(ct.models.MLModel(str(half), skip_model_load=True), config)
    small.save(str(tmp_path / "c.mlpackage"))
    assert sqnr_db(run(plain, x=x), run(half, x=x)) > 55
    assert 20 < sqnr_db(run(plain, x=x), run(tmp_path / "c.mlpackage", x=x)) < 55
