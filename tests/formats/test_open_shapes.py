import json
import subprocess

import numpy as np
import pytest

import npu_sim
from npu_sim.model import load_for_inputs
from tests.formats.mil.programs import save_text
from tests.formats.onnx.models import Net
from tests.formats.tflite.support import saved
from tests.support import NPU_SIM, shared
from tools.examples.tflite_writer import Writer


def tflite(folder, signature, stored=None):
    writer = Writer()
    x, y = writer.input(signature, "float32", name="x0"), writer.output(signature, "float32")
    for tensor in writer.subgraph.tensors:
        tensor.shape = stored or tensor.shape
    writer.operator("ABS", [x], [y])
    return saved(writer, folder)


def onnx_file(folder, axes):
    net = Net()
    return net.save(folder, net.Abs(net.input(net.normal(1), axes)))


def core_ml(folder, default):
    bundle = save_text(folder, "tensor<fp32, [1, ?]> x0", "tensor<fp32, [1, ?]> y = abs(x = x0);")
    flexible = (
        "[FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>, "
        "tuple<string, dict<string, list<tensor<int32, [2]>, ?>>>>"
        f'((("DefaultShapes", {{{{"x0", [1, {default}]}}}}), '
        '("RangeDims", {{"x0", [[1, 1], [1, 64]]}})))]'
    )
    program = bundle / "model.mil"
    program.write_text(program.read_text().replace("x0) {", f"x0) {flexible} {{"))
    return bundle


@pytest.mark.parametrize(
    ("write", "form", "shape"),
    [
        (tflite, [-1, -1, -1, 3], (1, 5, 6, 3)),
        (tflite, [1, -1], (1, 9)),
        (tflite, [-1], (9,)),
        (onnx_file, ["samples"], (9,)),
        (onnx_file, ["seq_len", 1, 4], (9, 1, 4)),
        (core_ml, 1, (1, 9)),
    ],
)
def test_nothing_is_planned_for_a_placeholder(write, form, shape, tmp_path):
    path, x = write(tmp_path, form), np.full(shape, -2, np.float32)
    model = npu_sim.load(path)
    for use in (
        lambda: npu_sim.Emulator(model),
        lambda: npu_sim.evaluate(model, {"x0": x}),
        lambda: model.save(tmp_path / "saved.onnx"),
        lambda: load_for_inputs(path, []),
    ):
        with pytest.raises(npu_sim.InputError, match="--shape x0="):
            use()
    (y,) = npu_sim.Emulator(npu_sim.load(path, {"x0": shape})).run({"x0": x}).values()
    np.testing.assert_array_equal(y, -x)
    np.save(tmp_path / "one.npy", x)
    np.savez(tmp_path / "many.npz", x0=np.stack([x] * 3))
    for source in (tmp_path / "one.npy", f"x0={tmp_path / 'one.npy'}", tmp_path / "many.npz"):
        assert load_for_inputs(path, [source]).inputs[0].shape == shape


def test_a_batch_a_real_default_and_a_chosen_one_are_no_placeholders(tmp_path):
    for load, shape in [
        (lambda: npu_sim.load(tflite(tmp_path, [-1, 4])), (1, 4)),
        (lambda: npu_sim.load(tflite(tmp_path, [-1, -1, -1, 3], [1, 8, 8, 3])), (1, 8, 8, 3)),
        (lambda: npu_sim.load(tflite(tmp_path, [1, -1]), {"x0": (1, 1)}), (1, 1)),
        (lambda: npu_sim.load(onnx_file(tmp_path, ["N", 4])), (1, 4)),
        (lambda: npu_sim.load(onnx_file(tmp_path, ["batch_size"])), (1,)),
        (lambda: npu_sim.load(core_ml(tmp_path, 16)), (1, 16)),
    ]:
        assert npu_sim.Emulator(load()).model.inputs[0].shape == shape


def test_an_input_file_settles_an_onnx_shape(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((1, 3, 5, 6), np.float32))
    path = onnx_file(tmp_path, ["N", 3, "height", "width"])
    assert load_for_inputs(path, [tmp_path / "x.npy"]).inputs[0].shape == (1, 3, 5, 6)


def test_a_placeholder_that_is_too_small_for_a_kernel_asks_for_a_shape(tmp_path):
    writer = Writer()
    x, y = writer.input([1, -1, -1, 2], "float32", name="x0"), writer.output([1, -1, -1, 2], "float32")
    window = {"padding": 1, "strideH": 1, "strideW": 1, "filterHeight": 3, "filterWidth": 3}
    writer.operator("MAX_POOL_2D", [x], [y], "Pool2D", **window)
    with pytest.raises(npu_sim.ModelError, match="--shape x0=1,N,N,2"):
        npu_sim.load(saved(writer, tmp_path))


def test_the_commands_on_an_image_of_open_size(tmp_path):
    def command(name, *arguments):
        words = [*NPU_SIM, name, shared("faults/dynamic_hw.tflite"), *arguments]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    refused = command("estimate", "--target", "ethos-u55-128", "--max-latency-ms", "0.1")
    assert (refused.returncode, "--shape image=1,N,N,3" in " ".join(refused.stderr.split())) == (2, True)
    assert json.loads(command("inspect", "--json").stdout)["open_shapes"] == {"image": [1, -1, -1, 3]}
    np.save(tmp_path / "x.npy", np.zeros((1, 12, 10, 3), np.int8))
    (output,) = json.loads(command("run", "--input", "x.npy", "--json").stdout)["outputs"]
    assert output["shape"][1:3] == [12, 10]
