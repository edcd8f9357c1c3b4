import numpy as np
import onnxruntime
import pytest

from npu_sim.check.oracles.onnx_runtime import OnnxRuntime
from npu_sim.errors import InputError, UnavailableError
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.values import random_inputs
from npu_sim.ir import DType, GraphBuilder, Origin, ops
from npu_sim.model import Model, evaluate_layers, load
from tests.formats.onnx.models import Net
from tests.support import MODELS

EXAMPLE = MODELS / "tiny_cnn_qdq.onnx"


def test_it_shows_inner_tensors_as_the_file_has_them_and_records_its_settings():
    model = load(EXAMPLE)
    inputs = random_inputs(model.graph, np.random.default_rng(0))
    oracle = OnnxRuntime(model)
    theirs, ours = oracle.run(inputs), evaluate_layers(model, inputs)
    shown = [tensor for tensor in model.graph.tensors() if tensor.origin]
    assert len(shown) > 8
    for tensor in shown:
        value = ours[tensor.origin.name]
        assert (theirs[tensor.name].shape, theirs[tensor.name].dtype) == (value.shape, value.dtype)
    assert oracle.info.version == onnxruntime.__version__
    assert (oracle.info.settings["runs"], oracle.info.settings["optimization"]) == ("the file", "none")


def test_the_optimisation_level_follows_the_arithmetic_unless_given():
    model = load(EXAMPLE, arithmetic="onnxruntime")
    assert OnnxRuntime(model).info.settings["optimization"] == "extended"
    assert OnnxRuntime(model, "basic").info.settings["optimization"] == "basic"
    with pytest.raises(InputError, match="not 'fastest'"):
        OnnxRuntime(model, "fastest")


def test_an_export_carries_state_and_shows_origins_in_the_files_layout():
    builder = GraphBuilder()
    x = builder.input("x", (1, 2), DType.FP32)
    kept = builder.state("kept", np.array([[10, 20]]), DType.FP32)
    total = builder.add(ops.Add(), x, kept, name="total")
    total.origin = Origin("file_total", (2, 1), DType.FP32, axes=(1, 0))
    builder.update_state(kept, total)
    oracle = OnnxRuntime(Model(builder.finish([builder.add(ops.Negate(), total, name="y")])))
    steps = [oracle.run({"x": np.array([[1.0, 2.0]])}) for _ in range(2)]
    assert [step["y"].tolist() for step in steps] == [[[-11, -22]], [[-12, -24]]]
    assert steps[1]["total"].tolist() == [[12], [24]]


def test_what_cannot_be_exported_is_unavailable():
    builder = GraphBuilder()
    rescale = ops.Rescale(dtype=DType.INT8, multiplier=(1,), shift=(1,), rounding=Rounding.HALF_EVEN)
    model = Model(builder.finish([builder.add(rescale, builder.input("x", (2,), DType.INT32))]))
    with pytest.raises(UnavailableError, match="'half-even' rounding"):
        OnnxRuntime(model)


def test_what_onnxruntime_refuses_is_unavailable(tmp_path, capfd):
    net = Net(opset=13)
    model = load(net.save(tmp_path, net.Mish(net.x(3))))
    with pytest.raises(UnavailableError, match=r"onnxruntime cannot run net\.onnx.*Mish"):
        OnnxRuntime(model)
    assert capfd.readouterr() == ("", "")
