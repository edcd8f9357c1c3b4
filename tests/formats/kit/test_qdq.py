"""Q/DQ folding as a front end other than ONNX uses it, checked against the same formulas in NumPy."""

import dataclasses

import numpy as np
import pytest

from npu_sim.fixedpoint.arithmetic import arithmetic_named
from npu_sim.formats.kit import activations
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq import linear, operators
from npu_sim.formats.kit.qdq.context import QdqContext, SourceOperator, propagate_targets
from npu_sim.formats.kit.qdq.views import TensorEncoding
from npu_sim.ir import Context, DType, GraphBuilder
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.ir.passes.simplify import simplify

# The scales are powers of two, so that the float formulas are exact.
INPUT, OUTPUT = TensorEncoding(DType.INT8, 2**-4, -3), TensorEncoding(DType.INT8, 2**-3, 5)
CODES = np.arange(-128, 128, dtype=np.int8).reshape(32, 8)
REALS = (CODES - np.float64(INPUT.zero_point)) * INPUT.scale


def folded(lower):
    """The result of dequantise, `lower`, quantise on CODES. No float tensor may be left."""
    builder = GraphBuilder()
    context = QdqContext(arithmetic=arithmetic_named("single-rounding"))
    x = context.dequantize(Expr(builder, builder.input("x", CODES.shape, DType.INT8)), INPUT)
    result = context.quantize(lower(dataclasses.replace(context, target=OUTPUT), x), OUTPUT)
    graph = simplify(builder.finish([result.tensor]))
    assert not [tensor for tensor in graph.tensors() if tensor.dtype.is_float]
    return run_graph(graph, [CODES], Context())[0]


def with_ties_up(reals):
    return np.clip(np.floor(reals / OUTPUT.scale + 0.5) + OUTPUT.zero_point, -128, 127)


def test_a_dense_layer_with_per_channel_weights_and_a_relu():
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(-127, 128, (4, 8)), 2.0 ** rng.integers(-9, -6, (4, 1))
    bias = rng.integers(-16, 16, 4) / 8

    def lower(context, x):
        weights = context.dequantize_per_channel(
            x.constant(codes, DType.INT8), x.constant(scales), x.constant(0, DType.INT8)
        )
        sums = linear.gemm(transpose_weights=True).lower(context, x, weights, x.constant(bias))
        return operators.relu(context, sums)

    expected = with_ties_up(np.maximum(REALS @ (codes * scales).T + bias, 0))
    np.testing.assert_array_equal(folded(lower), expected)


@pytest.mark.parametrize(
    ("operator", "reals"), [(operators.add, REALS + REALS), (operators.mul, REALS * REALS)]
)
def test_binary_operators(operator, reals):
    np.testing.assert_array_equal(folded(lambda context, x: operator(context, x, x)), with_ties_up(reals))


def test_an_elementwise_function_becomes_a_table():
    def lower(context, x):
        return context.tabulate(activations.tanh(x), [x], lambda _, samples: activations.tanh(*samples))

    np.testing.assert_array_equal(folded(lower), np.rint(np.tanh(REALS) / OUTPUT.scale) + OUTPUT.zero_point)


def test_a_target_passes_back_through_commuting_operators_unless_another_reader_needs_floats():
    flow = [
        SourceOperator(["x"], ["sums"]),
        SourceOperator(["sums"], ["positive"], commuting_inputs=["sums"]),
        SourceOperator(["positive"], ["y"], quantizes_to=OUTPUT),
    ]
    assert propagate_targets(flow, ["y"]) == {"sums": OUTPUT, "positive": OUTPUT}
    assert propagate_targets(flow, ["y", "sums"]) == {"positive": OUTPUT}
