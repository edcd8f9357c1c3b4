"""The layer that makes a NaN or an infinity is named on every route, and no other layer is."""

import warnings

import numpy as np
import pytest

import npu_sim
from npu_sim.ir import Context
from npu_sim.kernels.batch.runner import BatchRunner
from tests.formats.onnx.models import Net
from tests.support import shared

INF, NAN = np.inf, np.nan
ONES = np.ones((4, 3), np.float32)


def hazards_on_each_route(model, inputs):
    emulator = npu_sim.Emulator(model, "reference-fp16")
    batch = {name: value[None] for name, value in inputs.items()}
    found = []
    for run in (
        lambda: npu_sim.evaluate(model, inputs),
        lambda: emulator.run(inputs),
        lambda: emulator.run_batch(batch),
    ):
        with warnings.catch_warnings(record=True, action="always") as caught:
            run()
        found.append([str(each.message) for each in caught if each.category is npu_sim.HazardWarning])
    context = Context()
    BatchRunner(model.graph, instruction_set="portable").run(list(batch.values()), context)
    assert found == [list(map(str, context.hazards))] * 3
    return found[0]


def hazards_of(layer, values, dtype, folder):
    net = Net()
    x = net.input(np.array([values], dtype))
    path = net.save(folder, net.Tanh(layer(net, x, lambda data: np.asarray(data, dtype))))
    return hazards_on_each_route(npu_sim.load(path), net.feeds)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("kind", "layer", "values", "rule", "count"),
    [
        ("Div", lambda n, x, c: n.Div(x, x), [0, 1, 0, NAN], "NaN", 2),
        ("Div", lambda n, x, c: n.Div(c(1), x), [0, 1, INF, NAN], "division by zero", 1),
        ("Reciprocal", lambda n, x, c: n.Reciprocal(x), [0, 1, 2, 3], "division by zero", 1),
        ("Sqrt", lambda n, x, c: n.Sqrt(x), [-1, 0, 1, NAN], "NaN", 1),
        ("Log", lambda n, x, c: n.Log(x), [-1, 0, 1, -2], "NaN", 2),
        ("Exp", lambda n, x, c: n.Exp(x), [1000, 100, INF, 0], "to infinity", 2),
        ("Mul", lambda n, x, c: n.Mul(x, c(0)), [-INF, 1, 2, NAN], "NaN", 1),
        ("Sub", lambda n, x, c: n.Sub(x, x), [INF, 1, 2, 3], "NaN", 1),
        ("MatMul", lambda n, x, c: n.MatMul(x, c(ONES)), [INF, -INF, 2, 3], "NaN", 3),
        ("ReduceSum", lambda n, x, c: n.ReduceSum(x), [INF, -INF, 2, 3], "NaN", 1),
        ("ReduceProd", lambda n, x, c: n.ReduceProd(x), [INF, 0, 2, 3], "NaN", 1),
        ("Softmax", lambda n, x, c: n.Softmax(x), [-INF] * 4, "NaN", 4),
    ],
)
def test_the_layer_that_makes_it_is_named(kind, layer, values, rule, count, dtype, tmp_path):
    (message,) = hazards_of(layer, values, dtype, tmp_path)
    assert f"({kind}): " in message
    assert rule in message
    assert message.endswith(f"({count} values)")


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("layer", "values"),
    [
        (lambda n, x, c: n.Softmax(n.Add(x, c([0, -INF, -INF, 0]))), [1, 2, 3, 4]),
        (lambda n, x, c: n.LogSoftmax(n.Where(n.Greater(x, c(2)), x, c(-INF))), [1, 2, 3, 4]),
        (lambda n, x, c: n.Softmax(n.Log(x)), [1, 0, 0, 1]),
        (lambda n, x, c: n.MatMul(n.Exp(x), c(ONES)), [NAN, 0, 1, 2]),
        (lambda n, x, c: n.LpNormalization(x), [0, 0, 0, 0]),
        (lambda n, x, c: n.Elu(n.Softplus(n.Sigmoid(x))), [-60000, 60000, 0, 1]),
    ],
)
def test_masks_and_inherited_nans_raise_no_alarm(layer, values, dtype, tmp_path):
    assert hazards_of(layer, values, dtype, tmp_path) == []


def test_the_core_ml_example():
    model = npu_sim.load(shared("faults/nan.mlmodelc"))
    (message,) = hazards_on_each_route(model, {"x": np.zeros((1, 4), np.float16)})
    assert "'y' (real_div): the result is NaN" in message
