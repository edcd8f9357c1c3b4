import dataclasses

import numpy as np
import pytest

import npu_sim
from npu_sim.ir import DType, GraphBuilder, Origin, Quantization, TensorType, ops


def small_graph():
    builder = GraphBuilder()
    x = builder.input("x", (1, 4), DType.INT8, Quantization(0.5, -3))
    with builder.layer("relu", "RELU6"):
        clamped = builder.add(ops.Clamp(-3, 9), x, name="clamped")
        y = builder.add(ops.Cast(DType.INT32), clamped, name="y")
    return builder.finish([y])


def test_a_graph_prints_with_its_layers_attributes_and_scales():
    assert str(npu_sim.Model(small_graph())).splitlines() == [
        "graph main(%x: int8[1, 4] {scale=0.5, zero_point=-3}) {",
        "  # layer 0 'relu' (RELU6)",
        "  %clamped: int8[1, 4] = CLAMP<low=-3, high=9>(%x)",
        "  %y: int32[1, 4] = CAST<dtype=int32>(%clamped)",
        "  return %y",
        "}",
    ]


def test_a_broken_rule_names_the_layer_the_rule_and_the_value():
    builder = GraphBuilder()
    x = builder.input("x", (4,), DType.INT8)
    message = r"layer 0 'relu' \(RELU6\): CLAMP: max_val 1 is below min_val 2"
    with pytest.raises(npu_sim.ModelError, match=message), builder.layer("relu", "RELU6"):
        builder.add(ops.Clamp(2, 1), x)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda graph: graph.nodes.reverse(), "reads 'clamped' before anything writes it"),
        (lambda graph: graph.nodes.pop(), "nothing writes the output 'y'"),
        (
            lambda graph: graph.nodes.append(dataclasses.replace(graph.nodes[0])),
            "writes 'clamped' a second time",
        ),
        (lambda graph: setattr(graph.outputs[0], "name", "x"), "2 tensors are named 'x'"),
        (
            lambda graph: setattr(graph.outputs[0], "type", TensorType((4,), DType.INT32)),
            "'y' is declared int32.4.",
        ),
    ],
)
def test_the_verifier_refuses_a_malformed_graph(spoil, message):
    graph = small_graph()
    spoil(graph)
    with pytest.raises(npu_sim.ModelError, match=message):
        npu_sim.Model(graph)


def test_an_origin_converts_to_the_layout_and_type_of_the_file_and_back():
    held = np.arange(-12, 12, dtype=np.int8).reshape(1, 2, 3, 4)
    origin = Origin("x", (4, 6), DType.UINT8, axes=(0, 3, 1, 2), offset=128)
    in_file = origin.to_file(held)
    assert (in_file.dtype, in_file[1, 2]) == (np.uint8, int(held[0, 0, 2, 1]) + 128)
    np.testing.assert_array_equal(
        origin.from_file(in_file, TensorType(held.shape, DType.INT8)), held, strict=True
    )


def test_a_huge_tensor_is_refused_before_it_is_allocated():
    with pytest.raises(npu_sim.LimitError, match="element count of tensor 'x'"):
        GraphBuilder().input("x", (1 << 20, 1 << 20), DType.INT8)
