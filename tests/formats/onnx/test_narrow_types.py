import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import npu_sim
from npu_sim.check.oracles.onnx_runtime import open_session
from tests.formats.onnx.models import Net
from tests.support import shared

FOUR_BITS = (TensorProto.INT4, TensorProto.UINT4)


def stored(net, element_type, shape, values):
    net.stored.append(helper.make_tensor(f"c{len(net.stored)}", element_type, shape, values))
    return net.stored[-1].name


def assert_equals_onnxruntime(net, output, folder):
    path = net.save(folder, output)
    (theirs,) = open_session(onnx.load(path)).run(None, net.feeds)
    model = npu_sim.load(path)
    np.testing.assert_array_equal(npu_sim.evaluate(model, net.feeds)[output], theirs)
    assert npu_sim.check_model(model, "onnxruntime", net.feeds).passed


@pytest.mark.parametrize("element_type", FOUR_BITS)
@pytest.mark.parametrize("form", ["tensor", "node", "output_dtype", "axis", "block", "after 8 bits", "table"])
def test_quantising_to_four_bits_saturates_as_in_onnxruntime(form, element_type, tmp_path):
    net = Net(opset=21)
    x = net.input(net.normal(4, 6, deviation=4))
    shape = {"axis": (6,), "block": (4, 2)}.get(form, ())
    scale = np.asarray(net.rng.uniform(0.2, 0.5, shape), np.float32)
    zero_point = stored(net, element_type, shape, net.rng.integers(1, 7, shape).ravel().tolist())
    blocks = {"block_size": 3} if form == "block" else {}
    if form == "node":
        zero_point = net.Constant(value=net.stored.pop())
    if form in ("after 8 bits", "table"):
        x = net.DequantizeLinear(net.QuantizeLinear(x, 0.11, np.int8(3)), 0.11, np.int8(3))
        x = net.Abs(x) if form == "table" else x
    if form == "output_dtype":
        y = net.DequantizeLinear(net.QuantizeLinear(x, scale, output_dtype=element_type), scale)
    else:
        codes = net.QuantizeLinear(x, scale, zero_point, **blocks)
        y = net.DequantizeLinear(codes, scale, zero_point, **blocks)
    assert_equals_onnxruntime(net, y, tmp_path)


@pytest.mark.parametrize("element_type", [*FOUR_BITS, TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN])
@pytest.mark.parametrize("form", ["Cast", "CastLike", "CastLike of a moved constant"])
def test_a_cast_to_a_narrow_type_is_refused(form, element_type, tmp_path):
    net = Net(opset=21)
    x, like = net.x(5), stored(net, element_type, (1,), [1])
    like = net.Transpose(like) if "moved" in form else like
    narrow = net.Cast(x, to=element_type) if form == "Cast" else net.CastLike(x, like)
    with pytest.raises(npu_sim.UnsupportedError, match=TensorProto.DataType.Name(element_type).lower()):
        npu_sim.load(net.save(tmp_path, net.Cast(narrow, to=TensorProto.FLOAT)))


def test_results_that_would_be_bfloat16_or_float8_are_refused(tmp_path):
    for make in (
        lambda net, half: net.Mul(half, half),
        lambda net, half: net.DequantizeLinear(net.input(net.codes(np.int8, 3)), half),
        lambda net, _: net.QuantizeLinear(net.x(3), 0.5, output_dtype=TensorProto.FLOAT8E5M2),
        lambda net, _: net.QuantizeLinear(net.x(3), 0.5, stored(net, TensorProto.FLOAT8E5M2, (), [0])),
    ):
        net = Net(opset=21)
        result = make(net, stored(net, TensorProto.BFLOAT16, (), [1.5]))
        with pytest.raises(npu_sim.UnsupportedError, match=r"bfloat16|float8"):
            npu_sim.load(net.save(tmp_path, net.Cast(result, to=TensorProto.FLOAT)))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_a_cast_to_uint32_wraps_as_in_onnxruntime(dtype, tmp_path):
    net = Net(opset=21)
    x = net.input(np.array([np.iinfo(dtype).min, -1, 0, 5, np.iinfo(dtype).max], dtype))
    wrapped = net.Cast(x, to=TensorProto.UINT32)
    assert_equals_onnxruntime(net, net.Cast(wrapped, to=TensorProto.INT64), tmp_path)


def test_bfloat16_constants_can_be_widened(tmp_path):
    net = Net(opset=21)
    gains = net.Cast(stored(net, TensorProto.BFLOAT16, (3,), [1.5, -2, 0.25]), to=TensorProto.FLOAT)
    assert_equals_onnxruntime(net, net.Mul(net.x(3), gains), tmp_path)


def test_the_int4_example():
    model = npu_sim.load(shared("faults/qdq_int4.onnx"))
    (y,) = npu_sim.evaluate(model, {model.inputs[0].name: [-20, -3, 5, 20, 100]}).values()
    assert y.tolist() == [-8, -3, 5, 7, 7]
