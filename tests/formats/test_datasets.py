"""Inputs as people have them."""

import io
import json
import warnings

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.datasets import array_dataset
from npu_sim.formats.labels import read_labels
from npu_sim.ir import DType, GraphBuilder, Quantization, ops
from tests.cli.running import cli
from tests.support import MODELS, shared

VALUES = np.array([[1, -2, 3], [-128, 127, 0]], np.int8)


def graph_of(*names, dtype=DType.INT8, shape=VALUES.shape):
    builder = GraphBuilder()
    inputs = [builder.input(name, shape, dtype, Quantization(0.5, 1)) for name in names or ["x"]]
    return builder.finish([builder.add(ops.Identity(), inputs[0])])


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def read(tmp_path, name, content, graph=None, **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [sample["x"] for sample in npu_sim.open_dataset(graph or graph_of(), [path], **options)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.npy", saved(np.save, VALUES)),
        ("x.npy", saved(np.save, np.asfortranarray(VALUES.astype(">i4")))),
        ("x.npz", saved(np.savez_compressed, VALUES)),
        ("x.npz", saved(np.savez, x=VALUES, other=[1])),
        ("x.BIN", VALUES.tobytes()),
        ("x.csv", "1,-2,3\n-128,127,0"),
        ("x.csv", "\ufeffMy input\r\na,b,c\r\n1, -2, 3,\r\n\r\n-128, 127, 0,\r\n,,\r\n"),
        ("x.csv", '"1";"-2";"3,0"\n-128;127;0\n'),
        ("x.tsv", "1\t\N{MINUS SIGN}2\t3\n-128\t127\t0\n"),
        ("x.txt", "# saved by numpy\n1.000000e+00 -2.000000e+00 3.0\n-1.28e2   127 0\n"),
        (
            "x.h",
            "#include <stdint.h>\r\n// {9}\r\nconst int8_t in[2][3] ALIGNED(16) = "
            "{{1, -2, 3}, /* 7, */ {-128, 127, 0,}};",
        ),
        ("x.cc", "unsigned char a[] = {\n 0x01, 0xfe, 0x03, 0x80, 0x7f, 0x00\n};\nunsigned int a_len = 6;"),
        ("x.c", "int other[] = {5};\nint8_t x[] = {1, 0xFE, 3u, -128, 127, 0};"),
        ("x.h", "#define INPUT {1, -2, 3, \\\n -128, 127, 0}\n"),
        ("x.h", "// old line ends\rint8_t x[] = {01, -2, 3, -0200, 0177, 0};\r"),
        pytest.param("x.txt", (" " * 50_000).join(map(str, VALUES.ravel())), id="a long line"),
        ("x.csv", "Exported in 2026\n1,-2,3\n-128,127,0"),
        ("x.csv", ",0,1,2\n0,1,-2,3\n1,-128,127,0\n"),
        ("x.csv", '"","a","b","c"\n"1",1,-2,3\n"2",-128,127,0\n'),
        ("x.csv", "# rows; then columns\n1,-2,3\n-128,127,0"),
        ("x.inc", "1, -2, 3,\n-128, 127, 0,\n"),
        ("x.json", "\ufeff" + json.dumps({"type": "int8", "data": VALUES.tolist()})),
    ],
)
def test_every_form_gives_the_same_tensor(tmp_path, name, content):
    (value,) = read(tmp_path, name, content)
    np.testing.assert_array_equal(value, VALUES, strict=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npy", saved(np.save, VALUES.T), r"must have shape \[2, 3\], but .* has \[3, 2\]"),
        ("x.npy", saved(np.save, VALUES)[:-2], "truncated"),
        ("x.npy", b"text", "not a NumPy file"),
        ("x.npy", saved(np.save, np.array([{}], object)), "must hold numbers"),
        ("x.npy", saved(np.save, VALUES / 2), "--quantize-input"),
        ("x.npz", saved(np.savez, a=VALUES, b=VALUES), "one array, or one named 'x'"),
        ("x.bin", bytes(12), "if those are 2 samples, add --dataset"),
        ("x.csv", "1,2,3\n4,5,200", "holds 200, which does not fit int8"),
        ("x.csv", "1,2,3\n4,,6", "line 2: a cell is empty"),
        ("x.csv", "1,2,3\n4,n/a,6", "line 2: 'n/a' is not a number"),
        ("x.csv", "1;2;3\n4;1.000;6", "line 2: '1.000' could hold a decimal or a thousands separator"),
        ("x.csv", "1,2,3".encode("utf-16"), "save it as UTF-8"),
        ("x.csv", "n/a,2,3\n1,2,3\n4,5,6", "line 1: 'n/a' is not a number"),
        ("x.csv", "#DIV/0!,2,3\n1,2,3\n4,5,6", "line 1: '#DIV/0!' is not a number"),
        ("x.csv", "1,2 000,3\n4,5", "line 1: '2 000' is not a number"),
        ("x.csv", "1,2,3\n4,nan,6", "holds nan, which is no value of int8"),
        ("x.json", '{"type": "int8", "data": [[1, 2, 3], [4, 5.5, 6]]}', "5.5 is no value of int8"),
        ("x.json", '{"type": "float32", "data": [[1, 2, 3], [4, null, 6]]}', "null is no value"),
        ("x.csv", "", "holds no values"),
        ("x.png", "", "cannot tell the format"),
    ],
)
def test_a_file_that_cannot_be_the_input_says_why(tmp_path, name, content, message):
    with pytest.raises(npu_sim.InputError, match=message):
        read(tmp_path, name, content)


def test_real_values_are_quantised_on_request(tmp_path):
    reals = np.array([[0, 0.26, -0.26], [1000, -1000, 2]], np.float32)
    for name, content in {
        "x.npy": saved(np.save, reals),
        "x.bin": reals.tobytes(),
        "x.csv": "0;0,26;-0,26\n1000;-1000;2",
    }.items():
        assert read(tmp_path, name, content, quantize=True)[0].tolist() == [[1, 2, 0], [127, -128, 5]]


def test_hexadecimal_bytes_are_the_memory_image_of_a_wider_type(tmp_path):
    graph = graph_of(dtype=DType.INT16, shape=(2,))
    assert read(tmp_path, "x.h", "uint8_t d[] = {0x01, 0x02, 0xff, 0xff};", graph)[0].tolist() == [0x0201, -1]


def test_a_leading_axis_a_folder_or_many_is_a_data_set(tmp_path):
    stack = np.stack([VALUES + 0, VALUES // 2, VALUES // 3])
    np.testing.assert_array_equal(read(tmp_path, "x.npy", saved(np.save, stack)), stack)
    np.testing.assert_array_equal(read(tmp_path, "x.bin", stack.tobytes(), many=True), stack)
    folder = tmp_path / "samples"
    folder.mkdir()
    for number, value in zip((1, 2, 10), stack, strict=True):
        (folder / f"s{number}.bin").write_bytes(value.tobytes())
    (folder / ".DS_Store").write_bytes(b"")
    (folder / "y_labels.csv").write_text("s10.bin,6,5\r\ns1.bin,6,3\r\ns2.bin,6,4\r\n")
    dataset = npu_sim.open_dataset(graph_of(), [folder])
    np.testing.assert_array_equal(next(dataset.batches())["x"], stack)
    assert read_labels(folder / "y_labels.csv", dataset).tolist() == [3, 4, 5]
    (folder / "y_labels.csv").write_text("Label;File;Fold\n5;s10.bin;1\n3;s1.bin;1\n4;s2.bin;2\n")
    assert read_labels(folder / "y_labels.csv", dataset).tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\n1e12", "whole number from 0 up"),
        ("1\n-1", "whole number from 0 up"),
        ("1\n2.5", "whole number from 0 up"),
        ("a.bin,6,1\nb.bin,6,", "line 2: the class is missing"),
        ("a.bin,1\nb.bin,2\na.bin,3", "lines 1 and 3: a.bin has two classes"),
        ("a.bin,1\nb.bin,cat", "line 2: the class must be a whole number"),
        ("file,classes,label\na.bin,6,\nb.bin,6,", "line 2: the class is missing"),
        ("a.bin,1", "no row for b.bin"),
    ],
)
def test_labels_that_cannot_be_right(tmp_path, content, message):
    for name in ("a.bin", "b.bin"):
        (tmp_path / name).write_bytes(VALUES.tobytes())
    (tmp_path / "labels.csv").write_text(content)
    with pytest.raises(npu_sim.InputError, match=message):
        read_labels(tmp_path / "labels.csv", npu_sim.open_dataset(graph_of(), [tmp_path]))


def test_a_bare_array_is_not_a_data_set():
    with pytest.raises(npu_sim.InputError, match="must be a dictionary"):
        array_dataset(graph_of(), VALUES)


def test_inputs_are_matched_by_name_or_by_order(tmp_path):
    graph, paths = graph_of("a=1", "b/c"), [tmp_path / "a_1.npy", tmp_path / "b_c.npy"]
    np.save(paths[0], VALUES)
    np.save(paths[1], VALUES // 2)
    for sources in (paths, [f"b/c={paths[1]}", f"a=1={paths[0]}"], [tmp_path]):
        (sample,) = npu_sim.open_dataset(graph, sources)
        assert (sample["a=1"][0, 2], sample["b/c"][0, 2]) == (3, 1)
    with pytest.raises(npu_sim.InputError, match="no input 'z'"):
        npu_sim.open_dataset(graph, [f"z={paths[0]}"])
    with pytest.raises(npu_sim.InputError, match="but 1 input files"):
        npu_sim.open_dataset(graph, paths[:1])


@pytest.mark.parametrize("many", [False, True])
def test_a_column_with_decimal_commas_is_not_two_columns(tmp_path, many):
    (value,) = read(tmp_path, "x.csv", "x\n0,5\n-0,5\n1,5\n2\n-3,0\n4,5\n", quantize=True, many=many)
    assert value.tolist() == [[2, 0, 4], [5, -5, 10]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,5\n2,5\n3,5\n4,5\n5,5\n6,5", "two columns, or one with decimal commas"),
        ("0,1,2,3,4,5\n1.5,2,3,4,5,6", "line 1 counts from 0 to 5, like the header that pandas writes"),
        ("id,a,b\n1,7,7\n2,7,7\n3,7,7\n4,7,7", "looks like row numbers"),
        ("9,1,2,3,4,5,6\n" * 6, "each row of .* has 7; remove any column of labels"),
    ],
)
def test_a_table_with_two_readings_is_refused(tmp_path, content, message):
    with pytest.raises(npu_sim.InputError, match=message):
        read(tmp_path, "x.csv", content, quantize=True, many=True)


def test_the_size_of_one_sample_settles_a_table_and_so_does_the_advice(tmp_path):
    assert read(tmp_path, "x.csv", "0,1,2\n3,4,5")[0].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert len(read(tmp_path, "x.csv", "1,5\n2,5\n3,5", quantize=True)) == 1
    assert len(read(tmp_path, "x.csv", "0.0,1,2,3,4,5\n1,2,3,4,5,6", many=True)) == 2


def test_float32_bytes_for_an_integer_input_are_named(tmp_path):
    content = (VALUES / 7).astype(np.float32).tobytes()
    with pytest.raises(
        npu_sim.InputError, match="--dataset; if it holds one float32 sample, add --quantize-input"
    ):
        read(tmp_path, "x.bin", content)
    with pytest.warns(UserWarning, match="as 4 int8 samples, .* one float32 sample"):
        read(tmp_path, "x.bin", content, many=True)
    with warnings.catch_warnings(action="error"):
        for codes in (np.random.default_rng(0).bytes(96), bytes(96)):
            assert len(read(tmp_path, "x.bin", codes, many=True)) == 16


def test_files_that_were_once_misread(tmp_path):
    def run(name, *options):
        given = ("--input", shared(f"faults/{name}"), "--dataset", "--output-dir", tmp_path)
        return cli("run", MODELS / "fully_connected.tosa", *given, *options, "--json")

    assert run("column_decimal_comma.csv", "--quantize-input").json["samples"] == 1
    assert "header=False" in run("pandas_header.csv", "--quantize-input").json["message"]
    assert "one float32 sample" in run("float32.bin").err


def test_a_sample_that_lacks_an_input_is_not_skipped(tmp_path):
    np.savez(tmp_path / "1.npz", a=VALUES, b=VALUES)
    np.savez(tmp_path / "labels.npz", labels=[0])
    assert len(npu_sim.open_dataset(graph_of("a", "b"), [tmp_path])) == 1
    (tmp_path / "2").mkdir()
    np.save(tmp_path / "2" / "a.npy", VALUES)
    with pytest.raises(npu_sim.InputError, match=r"2 holds some of the model's inputs, but not \['b'\]"):
        npu_sim.open_dataset(graph_of("a", "b"), [tmp_path])
