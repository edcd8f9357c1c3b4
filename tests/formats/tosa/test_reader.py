import json

import numpy as np
import pytest

import npu_sim
from tests.formats.tosa.support import block, document, load_json, op, tensor
from tests.support import shared, shared_names

REFUSED = {"v0.90.0": "TOSA 0.90", "v1.0.0-rc0": "early draft of TOSA 1.0"}
CASES = [
    *shared_names("corpus/mission/*/test.json"),
    *shared_names("corpus/mission/*/as_1_0.tosa"),
    *shared_names("corpus/tosa/**/test.tosa"),
]
X, Y = tensor("x", [2]), tensor("y", [2])


def arrays(folder):
    return {path.stem: np.load(path) for path in folder.glob("*.npy")}


@pytest.mark.parametrize("name", CASES)
def test_corpus_gives_its_expected_arrays_or_a_refusal_by_name(name):
    path = shared(name)
    if path.parent.parent.name in REFUSED:
        with pytest.raises(npu_sim.UnsupportedError, match=REFUSED[path.parent.parent.name]):
            npu_sim.load(path)
        return
    model, folders = npu_sim.load(path), list(path.parent.glob("input-*"))
    assert folders
    for folder in folders:
        found = npu_sim.evaluate(model, arrays(folder))
        expected = arrays(folder.with_name(folder.name.replace("input", "expected")))
        assert found.keys() == expected.keys()
        for output, value in expected.items():
            if "lstm" in name:  # TensorFlow's own tanh and sigmoid, which are a few float32 steps off.
                np.testing.assert_allclose(found[output], value, rtol=0, atol=1e-6)
            else:
                np.testing.assert_array_equal(found[output], value, strict=True)


def test_layers_and_origins_use_the_files_names_and_positions(tmp_path):
    operators = [op("ABS", "sum", "y"), op("ADD", "x one", "sum")]
    model = load_json(tmp_path, block(operators, [X, Y, tensor("sum", [2]), tensor("one", [1], values=[1])]))
    assert [str(layer) for layer in model.graph.layers] == ["layer 2 'sum' (ADD)", "layer 1 'y' (ABS)"]
    layers = npu_sim.evaluate_layers(model, {"x": [-5, 2]})
    assert {name: value.tolist() for name, value in layers.items()} == {"sum": [-4, 3], "y": [4, 3]}


def test_json_as_editors_and_flatc_save_it(tmp_path):
    strict = json.dumps(document(block([op("ABS", "x", "y")], [X, Y])), indent=2)
    relaxed = strict.replace('"name":', "name:").replace('"op":', "op:")
    for text in (strict, relaxed):
        (tmp_path / "m.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        assert npu_sim.evaluate(npu_sim.load(tmp_path / "m.json"), {"x": [-1, 2]})["y"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("operator", "tensors", "message"),
    [
        (op("FROB", "x", "y"), [X, Y], r"layer 0 'y' \(FROB\): unknown operator"),
        (
            op("ABS", "x", "y"),
            [X, tensor("y", [3])],
            r"ABS\): gives int32\[2\], but 'y' is declared int32\[3\]",
        ),
        (op("ABS", "z", "y"), [X, Y], "reads 'z', which nothing writes"),
        (op("ABS", "y", "y"), [X, Y], "reads 'y', which nothing writes"),
        (op("ABS", "x", "x"), [X, Y], "writes 'x' a second time"),
        (op("ABS", "x x", "y"), [X, Y], "needs 1 inputs, but has 2"),
        (op("ABS", "x", "y"), [tensor("x", [0]), tensor("y", [0])], "must be at least 1"),
        (op("ABS", "x", "y"), [tensor(name, [1] * 7) for name in "xy"], "rank of 'x' must be at most 6"),
        (op("ABS", "x", "y"), [tensor(name, [2], "INT8") for name in "xy"], "must be one of int32"),
        (op("ADD", "x c", "y"), [X, Y, tensor("c", [2], values=[1])], "needs 8 bytes, but has 4"),
        (op("REVERSE", "x", "y", axis=0, speed=1), [X, Y], "has the field 'speed'"),
        (op("REVERSE", "x", "y", axis="0"), [X, Y], r"operators\[0\].attribute.axis: must be of type int32"),
    ],
)
def test_illegal_graphs_are_refused_with_the_rule(tmp_path, operator, tensors, message):
    with pytest.raises(npu_sim.ModelError, match=message):
        load_json(tmp_path, block([operator], tensors))


@pytest.mark.parametrize(
    ("operator", "tensors", "message"),
    [
        (op("ABS", "x", "y"), [tensor(name, [2], "BF16") for name in "xy"], "bf16.*EXT-BF16"),
        (op("CAST", "x", "y"), [X, tensor("y", [2], "FP8E4M3")], "EXT-FP8E4M3"),
        (op("RFFT2D", "x", "y"), [X, Y], "EXT-FFT"),
        (op("CUSTOM", "x", "y"), [X, Y], "custom operator"),
        (op("ARGMIN", "x", "y"), [X, Y], r"ARGMIN\): this operator of TOSA 1.1"),
        (op("MUL", "x x x", "y"), [tensor("x", [1], "INT8"), Y], "EXT-DYNAMIC"),
    ],
)
def test_extensions_are_refused_by_name(tmp_path, operator, tensors, message):
    with pytest.raises(npu_sim.UnsupportedError, match=message):
        load_json(tmp_path, block([operator], tensors))


@pytest.mark.parametrize("version", [(0, 23), (0, 90), (0, 100), (2, 0)])
def test_other_versions_are_refused_by_name(tmp_path, version):
    with pytest.raises(npu_sim.UnsupportedError, match=f"TOSA {version[0]}.{version[1]};"):
        load_json(tmp_path, block([op("ABS", "x", "y")], [X, Y]), version=version)


def test_a_constant_that_breaks_a_require_is_unpredictable(tmp_path):
    graph = block([op("MUL", "x x shift", "y")], [X, Y, tensor("shift", [1], "INT8", [64])])
    with pytest.raises(npu_sim.UnpredictableError, match=r"MUL.*from 0 to 63, but found 64"):
        load_json(tmp_path, graph)


def test_open_dimensions_are_bound_at_load(tmp_path):
    def graph():
        return block([op("ABS", "x", "y")], [tensor(name, [-1, 2]) for name in "xy"])

    assert load_json(tmp_path, graph(), shapes={"x": (5, 2)}).outputs[0].shape == (5, 2)
    with pytest.raises(npu_sim.ModelError, match="open shape"):
        load_json(tmp_path, graph())
    with pytest.raises(npu_sim.InputError, match=r"cannot be \[5, 3\]"):
        load_json(tmp_path, graph(), shapes={"x": (5, 3)})


def test_a_body_updates_a_variable_and_reads_what_is_around_it(tmp_path):
    total = tensor("total", [2], values=[10, 20], variable=True)
    main = block(
        [op("COND_IF", "go", "", then_graph="add", else_graph="keep"), op("IDENTITY", "total", "y")],
        [X, Y, total, tensor("go", [], "BOOL")],
        inputs="x go",
    )
    steps = [
        op("VARIABLE_READ", "total", "old"),
        op("ADD", "old x", "new"),
        op("VARIABLE_WRITE", "new", "total"),
    ]
    add = block(steps, [total, tensor("old", [2]), tensor("new", [2])], "", "", "add")
    model, state = load_json(tmp_path, main, add, block([], [], "", "", "keep")), {}
    seen = [npu_sim.evaluate(model, {"x": [1, 2], "go": go}, state=state)["y"].tolist() for go in (1, 0, 1)]
    assert seen == [[11, 22], [11, 22], [12, 24]]


def test_a_body_that_runs_itself_is_refused(tmp_path):
    graph = block([op("WHILE_LOOP", "x", "y", cond_graph="main", body_graph="main")], [X, Y])
    with pytest.raises(npu_sim.LimitError, match="nesting"):
        load_json(tmp_path, graph)


@pytest.mark.parametrize(
    "name",
    [
        "corpus/mission/add_1_i16_rescale_v0.70/as_1_0.tosa",
        "corpus/mission/add_1_i16_rescale_v0.70/test.json",
        "corpus/tosa/versions/v0.30.0/conv2d_1x1_1x32x32x8_qi8_tflite/test.tosa",
    ],
)
def test_a_truncated_file_is_refused(tmp_path, name):
    source = shared(name)
    content, path = source.read_bytes(), tmp_path / source.name
    for length in (0, 3, 8, len(content) // 2, len(content) - 20):
        path.write_bytes(content[:length])
        with pytest.raises(npu_sim.ModelError, match="truncated"):
            npu_sim.load(path)
