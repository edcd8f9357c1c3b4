import numpy as np
import pytest

from npu_sim.formats.values import random_inputs
from npu_sim.ir import DType, GraphBuilder, Origin, Quantization, ops
from npu_sim.ir.passes.simplify import simplify
from npu_sim.ir.printer import format_graph
from npu_sim.model import Model, evaluate_layers


def names(graph):
    return [node.operator.name for node in graph.nodes]


def simplified(graph):
    """Simplify, and check every output and every surviving origin against the graph as it was."""
    text = format_graph(graph)
    result = simplify(graph)
    assert format_graph(graph) == text
    assert Model(result).outputs == Model(graph).outputs
    inputs = random_inputs(graph, np.random.default_rng(0))
    before = evaluate_layers(Model(graph), inputs)
    for name, value in evaluate_layers(Model(result), inputs).items():
        np.testing.assert_array_equal(value, before[name], strict=True, err_msg=name)
    return result


def convolution(builder, x, name):
    channels = x.shape[1]
    weights = np.random.default_rng(len(name)).normal(size=(channels, 1, 1, channels))
    with builder.layer(name, "Conv"):
        y = builder.add(ops.Transpose((0, 2, 3, 1)), x)
        y = builder.add(
            ops.Conv2d(), y, builder.constant(weights, DType.FP32), builder.constant([0], DType.FP32)
        )
        y = builder.add(ops.Transpose((0, 3, 1, 2)), y, name=name)
    y.origin = Origin(name, y.shape, y.dtype)
    return y


def test_a_residual_network_keeps_one_transpose_at_each_end():
    builder = GraphBuilder()
    x = builder.input("x", (1, 4, 5, 6), DType.FP32)
    y = builder.add(ops.Add(), x, builder.add(ops.Clamp(0, 6), convolution(builder, x, "a")))
    y = builder.add(ops.Pad((0, 0, 1, 1, 0, 0, 2, 0)), y)
    y = builder.add(ops.Concat(1), y, builder.add(ops.Slice((0, 1, 0, 0), (1, 2, 5, 8)), y))
    y = builder.add(ops.Mul(), y, builder.add(ops.ReduceMax(2), y))
    graph = simplified(builder.finish([convolution(builder, y, "b")]))
    assert names(graph).count("TRANSPOSE") == 2
    assert {tensor.origin.name for tensor in graph.tensors() if tensor.origin} == {"a", "b"}


def test_a_channel_shuffle_moves_only_channels():
    builder = GraphBuilder()
    y = convolution(builder, builder.input("x", (1, 6, 4, 5), DType.FP32), "a")
    y = builder.add(ops.Reshape((1, 2, 3, 4, 5)), y)
    y = builder.add(ops.Transpose((0, 2, 1, 3, 4)), y, name="shuffle")
    y = builder.add(ops.Reshape((1, 6, 4, 5)), y)
    graph = simplified(builder.finish([convolution(builder, y, "b")]))
    (inner,) = [node for node in graph.nodes[1:-1] if node.operator.name == "TRANSPOSE"]
    assert (inner.operator.perms, inner.layer.name) == ((0, 1, 2, 4, 3), "shuffle")


def test_moving_extents_of_one_is_a_reshape_and_does_not_part_an_activation_from_its_operator():
    builder = GraphBuilder()
    y = convolution(builder, builder.input("x", (1, 6, 1, 1), DType.FP32), "a")
    y = builder.add(ops.Tanh(), builder.add(ops.Reshape((1, 6)), y))
    assert names(simplified(builder.finish([y]))) == ["RESHAPE", "CONV2D", "TANH", "RESHAPE"]


def test_data_is_moved_while_it_is_narrow():
    builder = GraphBuilder()
    x = builder.input("x", (2, 3, 4), DType.INT8, Quantization(0.5, 3))
    y = builder.add(ops.Dequantize(scale=0.5, zero_point=3), builder.add(ops.Transpose((2, 0, 1)), x))
    graph = simplified(builder.finish([y]))
    assert names(graph) == ["TRANSPOSE", "DEQUANTIZE"]
    assert graph.nodes[0].output.quantization == Quantization(0.5, 3)


def test_constants_fold_and_dead_nodes_go_but_a_broken_rule_is_left_for_the_run():
    builder = GraphBuilder()
    x = builder.input("x", (1,), DType.INT32)
    one, zero = builder.constant([1], DType.INT32), builder.constant([0], DType.INT32)
    builder.add(ops.Abs(), x)
    y = builder.add(ops.Add(), x, builder.add(ops.Sub(), zero, one))
    graph = simplify(builder.finish([y, builder.add(ops.IntDiv(), one, zero)]))
    assert names(graph) == ["ADD", "INTDIV"]
    assert graph.nodes[0].inputs[1].data.tolist() == [-1]


def test_outputs_that_become_equal_keep_their_names():
    builder = GraphBuilder()
    x = builder.input("x", (2, 3), DType.FP32)
    back = builder.add(ops.Transpose((1, 0)), builder.add(ops.Transpose((1, 0)), x), name="back")
    y = builder.add(ops.Abs(), x, name="y")
    folded = builder.add(ops.Abs(), builder.constant([-1], DType.FP32), name="folded")
    simplified(builder.finish([back, y, builder.add(ops.Identity(), y, name="again"), folded, x]))


def random_node(builder, rng, tensors):
    x = tensors[-1 - min(rng.geometric(0.6) - 1, len(tensors) - 1)]
    rank, axis = x.type.rank, int(rng.integers(x.type.rank))
    twin = rng.choice([tensor for tensor in tensors if tensor.shape == x.shape])
    split = [2, x.shape[axis] // 2] if x.shape[axis] % 2 == 0 else [1, x.shape[axis]]
    merged = (*x.shape[:axis], int(np.prod(x.shape[axis : axis + 2])), *x.shape[axis + 2 :])
    transpose = (ops.Transpose(tuple(rng.permutation(rank).tolist())), x)
    choices = [
        transpose,
        transpose,
        (ops.Reshape((*x.shape[:axis], *split, *x.shape[axis + 1 :]) if rank < 6 else merged), x),
        (ops.Reshape(merged), x),
        (ops.Sub(), x, twin),
        (ops.Add(), x, builder.constant(rng.normal(size=x.shape), x.dtype)),
        (ops.Concat(axis), x, twin),
        (ops.Cast(DType.FP16 if x.dtype is DType.FP32 else DType.FP32), x),
        (ops.Reverse(axis), x),
        (ops.ReduceSum(axis), x),
        (ops.Pad(tuple(rng.integers(0, 2, 2 * rank).tolist()), 1), x),
        (ops.Tile(tuple(2 if index == axis else 1 for index in range(rank))), x),
        (ops.Slice(tuple(extent // 2 for extent in x.shape), tuple((e + 1) // 2 for e in x.shape)), x),
    ]
    operator, *inputs = choices[rng.integers(len(choices))]
    return builder.add(operator, *(tensor if tensor.dtype is x.dtype else x for tensor in inputs))


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_keep_their_bits_and_origins(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        builder = GraphBuilder()
        tensors = [builder.input("x", rng.choice([1, 2, 2, 3, 4], 4), DType.FP32)]
        for index in range(6):
            with builder.layer(f"layer{index}", "Random"):
                for _ in range(rng.integers(1, 4)):
                    tensors.append(random_node(builder, rng, tensors))
            tensors[-1].origin = Origin(f"file{index}", tensors[-1].shape, tensors[-1].dtype)
        simplified(builder.finish([tensors[-1], rng.choice(tensors[1:-1])]))
