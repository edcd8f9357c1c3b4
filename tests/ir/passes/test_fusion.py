from npu_sim.ir import DType, ops
from npu_sim.ir.passes.fusion import fuse
from tests.graphs import RandomNetwork


def names(unit):
    return [node.operator.name for node in unit.nodes]


def pointwise(network, x, **attributes):
    weights, bias = network.constant((4, 1, 1, x.shape[-1])), network.constant(4, DType.INT32)
    return network.builder.add(ops.Conv2d(**attributes), x, weights, bias)


def test_a_quantised_add_is_one_unit_and_leaves_the_convolution_its_own_rescale():
    network = RandomNetwork(0)
    x = network.input((1, 2, 2, 4))
    total = network.add(x, network.rescale(pointwise(network, x), 38))
    convolution, add = fuse(network.model(network.table(network.builder.add(ops.Clamp(0, 9), total))).graph)
    assert names(convolution) == ["CONV2D", "RESCALE"]
    assert names(add) == ["RESCALE", "RESCALE", "ADD", "RESCALE", "CLAMP", "TABLE"]
    assert {tensor.dtype for tensor in add.inputs + add.outputs} == {DType.INT8}


def test_a_tensor_that_is_needed_elsewhere_ends_the_unit():
    network = RandomNetwork(0)
    sums = pointwise(network, network.input((1, 2, 2, 4)))
    assert [names(unit) for unit in fuse(network.model(network.rescale(sums, 38), sums).graph)] == [
        ["CONV2D"],
        ["RESCALE"],
    ]


def test_a_reshape_is_crossed_only_if_it_keeps_the_channels():
    for shape, units in (((4, 4), 1), ((2, 8), 3)):
        network = RandomNetwork(0)
        rows = network.builder.add(ops.Reshape(shape), pointwise(network, network.input((1, 2, 2, 4))))
        assert len(fuse(network.model(network.rescale(rows, 38)).graph)) == units


def test_padding_joins_a_convolution_only_if_it_pads_with_the_zero_point():
    for value, expected in ((5, [["CONV2D"]]), (0, [["PAD"], ["CONV2D"]])):
        network = RandomNetwork(0)
        padded = network.builder.add(ops.Pad((0, 0, 1, 2, 3, 4, 0, 0), value), network.input((1, 2, 2, 4)))
        assert [
            names(unit) for unit in fuse(network.model(pointwise(network, padded, input_zp=5)).graph)
        ] == expected
