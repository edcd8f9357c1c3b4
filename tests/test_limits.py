"""Tiny files that ask for too much are refused before it is allocated or computed."""

import io
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import npu_sim
from npu_sim import limits
from npu_sim.formats.datasets import seeded_dataset
from npu_sim.formats.labels import read_labels
from npu_sim.ir import DType, GraphBuilder, ops
from tests.cli.running import cli
from tests.formats.mil.programs import save_text
from tests.formats.onnx.models import Net
from tests.formats.tosa.support import block, load_json, op, tensor
from tests.support import MODELS, ROOT
from tools.examples.tflite_writer import Writer

HUGE = [1, 1 << 15, 1 << 15, 64]


def onnx_file(make, shape=(1, 1, 2, 2), opset=13):
    def load(folder):
        net = Net(opset)
        return npu_sim.load(net.save(folder, make(net, net.input(np.zeros(1, np.float32), shape))))

    return load


def onnx_functions_that_double(folder):
    def calls(kind):
        return [
            helper.make_node(kind, [a], [b], domain="" if kind == "Relu" else "f") for a, b in ("xt", "ty")
        ]

    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("f", 1)]
    functions = [
        helper.make_function("f", f"f{n}", ["x"], ["y"], calls(f"f{n - 1}" if n else "Relu"), opsets)
        for n in range(30)
    ]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph(calls("f29"), "net", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=opsets, functions=functions), folder / "net.onnx")
    return npu_sim.load(folder / "net.onnx")


def tflite_file(make):
    def load(folder):
        make(writer := Writer())
        (folder / "net.tflite").write_bytes(writer.to_bytes())
        return npu_sim.load(folder / "net.tflite")

    return load


def tflite_branches(depth, callee):
    """Each subgraph's IF has the same subgraph for both branches."""

    def make(w):
        for level in range(depth):
            x, y = w.input([1], bool), w.output([1], bool)
            w.operator(
                "IF", [x, x], [y], "If", thenSubgraphIndex=callee(level), elseSubgraphIndex=callee(level)
            )
            w.begin_subgraph()
        w.operator("LOGICAL_NOT", [w.input([1], bool)], [w.output([1], bool)])

    return tflite_file(make)


def tflite_operator(kind, shape, *constants):
    def make(w):
        w.operator(kind, [w.input(shape, "float32"), *map(w.constant, constants)], [w.output([], "float32")])

    return tflite_file(make)


def tosa_json(operators, *tensors, inputs="x"):
    return lambda folder: load_json(folder, block(operators, list(tensors), inputs))


def mil_text(inputs, statement):
    return lambda folder: npu_sim.load(save_text(folder, inputs, statement))


def many_sums(net, x):
    for _ in range(70):
        x = net.Add(x, x)
    return x


ONE = np.ones((1, 1, 1, 1))
TOO_MUCH = {
    "tosa input": (tosa_json([op("ABS", "x", "y")], tensor("x", HUGE), tensor("y", HUGE)), "element count"),
    "tosa constant": (tosa_json([op("CONST", "", "y")], tensor("y", HUGE), inputs=""), "element count"),
    "tosa rank": (tosa_json([op("ABS", "x", "y")], tensor("x", [1] * 9), tensor("y", [1] * 9)), "rank"),
    "tflite input": (tflite_operator("ABS", HUGE), "element count"),
    "tflite padding": (tflite_operator("PAD", [1, 1], [[0, 1 << 30]] * 2), "element count"),
    "tflite tile": (tflite_operator("TILE", [1, 1], [1 << 20] * 2), "element count"),
    "tflite resize": (tflite_operator("RESIZE_BILINEAR", [1, 2, 2, 1], [1 << 20] * 2), "element count"),
    "tflite recursion": (tflite_branches(2, lambda level: 1), "nesting"),
    "tflite doubling": (tflite_branches(30, lambda level: level + 1), "uses of subgraphs"),
    "onnx input": (onnx_file(lambda n, x: n.Relu(x), HUGE), "element count"),
    "onnx constant": (onnx_file(lambda n, x: n.ConstantOfShape(HUGE)), "element count"),
    "onnx expansion": (onnx_file(lambda n, x: n.Expand(ONE, HUGE)), "element count"),
    "onnx padding": (onnx_file(lambda n, x: n.Conv(x, ONE, pads=[1 << 30] * 4)), "element count"),
    "onnx upscale": (onnx_file(lambda n, x: n.Resize(x, None, [1, 1, 1e6, 1e6])), "element count"),
    "onnx kernel": (
        onnx_file(lambda n, x: n.MaxPool(x, kernel_shape=[8192] * 2, pads=[8191] * 4)),
        "size of kernel",
    ),
    "onnx long kernel": (onnx_file(lambda n, x: n.LRN(x, size=1 << 20)), "side of kernel"),
    "onnx dilated kernel": (
        onnx_file(lambda n, x: n.MaxPool(x, kernel_shape=[999] * 2, dilations=[2, 2], pads=[998] * 4)),
        "positions of kernel",
    ),
    "onnx time steps": (
        onnx_file(lambda n, x: n.RNN(x, ONE[0], ONE[0], hidden_size=1), (1 << 20, 1, 1)),
        "time steps",
    ),
    "onnx products": (onnx_file(lambda n, x: n.MatMul(x, x), (8192, 8192)), "number of products"),
    "onnx values": (onnx_file(many_sums, (1 << 27,)), "number of values"),
    "onnx functions": (onnx_functions_that_double, "number of operators"),
    "mil input": (
        mil_text(f"tensor<fp32, {HUGE}> x", f"tensor<fp32, {HUGE}> y = relu(x = x);"),
        "element count",
    ),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_tiny_file_that_asks_for_too_much(case, tmp_path):
    load, message = TOO_MUCH[case]
    with pytest.raises(npu_sim.LimitError, match=f"{message}.*above the limit of"):
        load(tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 16_000


def test_loading_does_not_expand_small_constants_into_a_large_one(tmp_path):
    load = onnx_file(lambda n, x: n.Add(x, n.Expand(ONE, [1, 1, 8192, 8192])), (1,))
    load(tmp_path)
    tracemalloc.start()
    try:
        assert load(tmp_path).outputs[0].shape == (1, 1, 8192, 8192)
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


def test_all_constants_count_together(monkeypatch):
    monkeypatch.setattr(limits, "CONSTANT_BYTES", 1000)
    with pytest.raises(npu_sim.LimitError, match="all constants"):
        npu_sim.load(MODELS / "tiny_cnn_qdq.onnx")


@pytest.mark.parametrize("suffix", [".json", ".mil"])
def test_deep_brackets(suffix, tmp_path):
    start = "" if suffix == ".json" else "program(1.3)\n{ func main<ios18>() { int32 y = const()[val = int32("
    (tmp_path / f"model{suffix}").write_text(start + "[" * 20_000 + "]" * 20_000)
    with pytest.raises(npu_sim.ModelError):
        npu_sim.load(tmp_path / f"model{suffix}")


def counting_loop(depth, turns):
    """Counts to `turns`, with as many loops inside each other as `depth` says."""
    condition, body = GraphBuilder(), GraphBuilder()
    count = condition.input("count", (1,), DType.INT32)
    goes_on = condition.add(ops.Greater(), condition.constant([turns], DType.INT32), count)
    step = body.constant([1], DType.INT32)
    if depth > 1:
        (inner,) = body.add_node(counting_loop(depth - 1, turns), [body.constant([0], DType.INT32)])
        step = body.add(ops.Minimum(), inner, step)
    advanced = body.add(ops.Add(), body.input("count", (1,), DType.INT32), step)
    return ops.WhileLoop(condition.finish([goes_on]), body.finish([advanced]))


@pytest.mark.parametrize("emulated", [False, True])
def test_nested_loops_share_one_limit_for_each_run(emulated, monkeypatch):
    builder = GraphBuilder()
    start = builder.input("x", (1,), DType.INT32)
    model = npu_sim.Model(builder.finish(builder.add_node(counting_loop(2, 5), [start], ["y"])))
    run = npu_sim.Emulator(model).run if emulated else lambda inputs: npu_sim.evaluate(model, inputs)
    monkeypatch.setattr(limits, "LOOP_ITERATIONS", 30)
    with pytest.raises(npu_sim.LimitError, match="within 30 iterations"):
        run({"x": [-1]})
    assert [run({"x": [0]})["y"].item() for _ in range(2)] == [5, 5]


def test_running_out_of_memory_is_an_error_of_ours(monkeypatch, tmp_path):
    model = npu_sim.load(MODELS / "tanh_int8.tosa")
    (inputs,) = seeded_dataset(model.graph, 1)
    monkeypatch.setattr(ops.Table, "compute", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(npu_sim.LimitError, match="not enough memory to evaluate"):
        npu_sim.evaluate(model, inputs)
    monkeypatch.setattr("npu_sim.runs.save_npy", lambda *_: np.empty(1 << 60, np.uint8))
    finished = cli("run", model.path, "--output-dir", tmp_path)
    assert finished.code == 2 and "not enough memory" in finished.err


@pytest.mark.parametrize("shape", [(1 << 26,), (1 << 40, 1, 23)])
def test_a_tensor_file_that_declares_more_than_it_holds(shape, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<i8", "fortran_order": False, "shape": shape})
    (tmp_path / "x.npy").write_bytes(header.getvalue())
    graph = npu_sim.load(MODELS / "fully_connected.tosa").graph
    with pytest.raises(npu_sim.InputError, match="truncated"):
        npu_sim.open_dataset(graph, [tmp_path / "x.npy"])
    with pytest.raises(npu_sim.InputError, match="truncated"):
        read_labels(tmp_path / "x.npy", seeded_dataset(graph, 1))


def test_a_file_that_is_too_large_is_not_read(tmp_path):
    with (tmp_path / "sparse.tosa").open("wb") as stream:
        stream.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(npu_sim.LimitError, match=r"size of .* in bytes"):
        npu_sim.load(tmp_path / "sparse.tosa")


def test_the_manual_states_every_limit():
    page = (ROOT / "docs/inputs.md").read_text()
    for name in filter(str.isupper, vars(limits)):
        assert f"| `{name}` | {getattr(limits, name):,} |" in page
