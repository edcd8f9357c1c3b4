import numpy as np
import pytest

import npu_sim
from npu_sim.check.oracles.base import Oracle
from npu_sim.check.oracles.registry import open_oracle
from npu_sim.report.checks import findings
from tests.formats.onnx.models import Net
from tests.formats.tflite.cases import Draw
from tests.formats.tflite.support import saved
from tests.formats.tflite.test_options import with_int8_weights
from tests.support import package, shared


def padded_space_to_batch(folder):
    package("tflite_micro")
    draw, meaning = Draw(1, "int8"), (0.1, -20)
    operands = [draw.source([1, 4, 4, 3], meaning), draw.constant([2, 2]), draw.constant([[2, 2], [2, 2]])]
    draw.operator("SPACE_TO_BATCH_ND", operands, [draw.result([4, 4, 4, 3], meaning)])
    return saved(draw, folder)


def hybrid_product(folder):
    draw = Draw(1, "float32")
    operands = [draw.source([4, 64]), draw.constant(np.zeros((32, 64)), "float32"), -1]
    draw.operator("FULLY_CONNECTED", operands, [draw.result([4, 32])], "FullyConnected")
    return saved(with_int8_weights(draw), folder)


def qdq_convolution(folder):
    net = Net()
    x = net.DequantizeLinear(net.input(net.codes(np.int8, 1, 32, 48, 48)), 0.037, np.int8(3))
    weights = net.DequantizeLinear(net.codes(np.int8, 32, 32, 3, 3), 0.0021, np.int8(0))
    return net.save(folder, net.QuantizeLinear(net.Conv(x, weights), 0.031, np.int8(0)))


class Damaged(Oracle):
    """A runtime with a fault that is none of the known ones."""

    def __init__(self, oracle):
        self._oracle, self.info = oracle, oracle.info

    def run(self, inputs):
        return {name: np.flip(value) for name, value in self._oracle.run(inputs).items()}


def causes(model, against):
    first = npu_sim.check_model(model, against, samples=4).first_difference
    return [each.name for each in first.explanations]


@pytest.mark.parametrize(
    ("write", "against", "cause"),
    [
        (padded_space_to_batch, "tflm", "tflite-micro's SPACE_TO_BATCH_ND padding"),
        (hybrid_product, "litert", "dynamic range quantisation"),
        (qdq_convolution, "onnxruntime", "onnxruntime's arithmetic"),
    ],
)
def test_a_known_cause_is_named_but_not_for_another_fault(write, against, cause, tmp_path):
    model = npu_sim.load(write(tmp_path))
    assert causes(model, against) == [cause]
    with open_oracle(against, model) as oracle:
        assert causes(model, Damaged(oracle)) == []


@pytest.mark.parametrize(
    ("name", "against", "words"),
    [
        ("qdq_conv.onnx", None, "onnxruntime's arithmetic"),
        ("hybrid.tflite", "litert", "dynamic range"),
        ("dilated.tflite", "tflm", "SPACE_TO_BATCH_ND padding"),
    ],
)
def test_the_report_names_the_cause(name, against, words):
    package("tflite_micro")
    report = " ".join(findings(npu_sim.check_model(npu_sim.load(shared(f"faults/{name}")), against)))
    assert words in report
    assert "No named" not in report
