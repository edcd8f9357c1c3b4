"""The first layer that a command stream gets wrong is named, with its cause where that is known."""

import struct
import warnings

import numpy as np
import pytest

import npu_sim
from npu_sim.check.compiled import like_source
from npu_sim.errors import MiscompilationWarning
from npu_sim.ethosu.departures.locator import Locator, first_miscompiled
from npu_sim.ethosu.segment import segments_of
from npu_sim.formats.tflite.container import parse
from npu_sim.ir import DType, ops
from npu_sim.machine.program import Compute
from tests.ethosu import miscompiled
from tests.ethosu.miscompiled import amplifier, channel_sum, damaged, embedded, mirror_pad, narrow_bias
from tests.ethosu.models import Net, conv
from tests.ethosu.support import assert_batch_equals_run, compiled_from_tosa, random_inputs, vela_many
from tests.graphs import RandomNetwork
from tests.support import shared

HEADER_BYTES = 32


def saved(folder, net, output):
    (path := folder / "model.tflite").write_bytes(net.serialized(output))
    return path


def departures(compiled, source, count=1):
    locator = Locator(compiled, source.graph)
    for sample in random_inputs(source, count):
        locator.step(list(sample.values()))
    return list(locator.departures.values())


def by_hand(path, configuration):
    """The departures of a file that has no labels."""
    source, (made,) = npu_sim.load(path), vela_many(path, path.parent, [[configuration]])
    compiled = like_source(npu_sim.load(made), source)
    assert_batch_equals_run(npu_sim.Emulator(compiled), random_inputs(source))
    return departures(compiled.graph, source)


@pytest.mark.parametrize(
    ("layer", "dtype", "configuration", "batch", "cause"),
    [
        (mirror_pad, "int8", "u55-128", 1, "MIRROR_PAD"),
        (miscompiled.grouped, "int8", "u65-256", 2, "grouped convolution"),
        (miscompiled.split_transpose_conv, "int8", "u55-128", 1, "reads a SPLIT"),
        (miscompiled.split_transpose_conv, "int8", "u85-256", 1, "offset of the SPLIT"),
        (miscompiled.split_batch_conv, "int8", "u55-128", 2, "reads a SPLIT"),
        (miscompiled.narrow_bias_depthwise, "int16", "u85-256", 1, "low 15 bits"),
        (miscompiled.rsqrt, "int16", "u55-128", 1, "512 segments"),
        (narrow_bias, "int16", "u85-256", 1, "low 15 bits"),
        (miscompiled.divide, "int8", "u85-256", 1, "without zero points"),
        (miscompiled.nearest, "int8", "u85-256", 1, "half-pixel"),
    ],
)
def test_a_known_cause_in_the_middle_of_a_network(tmp_path, layer, dtype, configuration, batch, cause):
    net = Net(dtype)
    wrong, output = embedded(net, layer, batch)
    (found,) = by_hand(saved(tmp_path, net, output), configuration)
    assert (found.layer.name, found.is_miscompiled, found.measured_at) == (f"t{wrong}", True, None)
    assert cause in found.cause


def test_the_first_of_several_wrong_layers_in_a_row(tmp_path):
    net = Net("int16")
    _, output = embedded(net, lambda n, x: narrow_bias(n, narrow_bias(n, x)))
    first, *_ = by_hand(saved(tmp_path, net, output), "u85-256")
    assert first.layer.index == 2
    assert "low 15 bits" in first.cause


def test_a_rounding_difference_that_grows_is_no_miscompilation(tmp_path):
    net = Net("int8")
    output = amplifier(net, amplifier(net, channel_sum(net, conv(net, net.input(1, 8, 8, 5), 8))))
    source = npu_sim.load(saved(tmp_path, net, output))
    emulator, (sample,) = npu_sim.Emulator(source, "ethos-u55-128", "vela"), random_inputs(source, 1)
    with warnings.catch_warnings(action="error"):
        (ours,) = emulator.run(sample).values()
    (plain,) = npu_sim.evaluate(source, sample).values()
    assert np.abs(ours.astype(int) - plain).max() > 1
    (found,) = departures(emulator.graph, source)
    assert (found.layer.kind, found.largest_error, found.is_miscompiled) == ("SUM", 1, False)
    assert "rounding" in found.cause


def test_a_rounding_difference_does_not_hide_a_later_miscompilation(tmp_path):
    net = Net("int8")
    _, output = embedded(net, lambda n, x: mirror_pad(n, amplifier(n, channel_sum(n, x))))
    source = npu_sim.load(saved(tmp_path, net, output))
    emulator = npu_sim.Emulator(source, "ethos-u55-128", "vela")
    with pytest.warns(MiscompilationWarning, match="MIRROR_PAD"):
        emulator.run(random_inputs(source, 1)[0])
    found = departures(emulator.graph, source)
    assert [(each.layer.kind, each.is_miscompiled) for each in found] == [
        ("SUM", False),
        ("MIRROR_PAD", True),
    ]


@pytest.mark.parametrize("register", ["OFM_ZERO_POINT", "IFM_ZERO_POINT", "ACTIVATION_MAX", "IFM_PAD_LEFT"])
def test_a_file_that_is_damaged_in_one_layer(tmp_path, register):
    net = Net("int8")
    x = conv(net, conv(net, net.input(1, 8, 8, 5), 8, (1, 1), activation=3), 8, (1, 1), activation=3)
    source = npu_sim.load(path := saved(tmp_path, net, conv(net, conv(net, conv(net, x, 8), 8), 4)))
    (made,) = vela_many(path, tmp_path, [["u55-128"]])
    content = bytearray(made.read_bytes())
    (segment,) = segments_of(npu_sim.load(made).graph)
    instructions = segment.compiled.stream.instructions
    _, second, third, *_ = (each.offset for each in instructions if each.opcode.name == "NPU_OP_CONV")
    (offset,) = (
        each.offset
        for each in instructions
        if second < each.offset < third and each.opcode.name == f"NPU_SET_{register}"
    )
    start = content.index(parse(bytes(content), "").subgraphs[0].tensors[0].content) + HEADER_BYTES
    struct.pack_into("<h", content, start + offset + 2, 2 if "PAD" in register else 30)
    made.write_bytes(content)
    first, *_ = departures(like_source(npu_sim.load(made), source).graph, source)
    assert (first.layer.index, first.is_miscompiled, first.cause) == (2, True, None)


def test_a_wrong_layer_whose_error_a_softmax_hides(tmp_path):
    net = Net("int8")
    x = conv(net, conv(net, net.input(1, 6, 6, 5), 8), 8)
    net.graph.tensors[x].quantization.scale[0] *= 4
    result = net.tensor(net.shape(x), scale=1 / 256, zero_point=-128)
    source = npu_sim.load(saved(tmp_path, net, net.add("SOFTMAX", [x], result, "Softmax", beta=1.0)))
    graph = damaged(npu_sim.Emulator(source, "ethos-u55-128", "vela").graph, source.graph.layers[1])
    (found,) = departures(graph, source)
    assert (found.layer.index, found.largest_error) == (1, 23)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.long) for n in range(3, 24))])
def test_each_computed_layer_of_a_random_network_is_found_when_damaged(tmp_path, seed):
    """The small SRAM makes stripes and cascades. The labels say which commands to damage."""
    net = Net("int8", seed)
    source = npu_sim.load(saved(tmp_path, net, miscompiled.random_network(net)))
    name = ["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"][seed % 3]
    target = npu_sim.load_target(name, {"memory.sram.size_bytes": 16384} if seed % 3 else {})
    emulator, inputs = npu_sim.Emulator(source, target, "vela"), list(random_inputs(source, 1)[0].values())
    assert not departures(emulator.graph, source)
    commands = [each for each in emulator.program.all_commands() if isinstance(each, Compute)]
    for layer in dict.fromkeys(each.layer for each in commands if each.weights):
        graph = damaged(emulator.graph, layer, only=0 if layer.index % 2 else None)
        found = first_miscompiled(graph, source.graph, inputs, None)
        assert (found.layer, found.cause) == (layer, None)


def test_a_spoilt_copy_is_not_charged_to_the_layer_that_reads_it(tmp_path):
    net = Net("int8")
    wrong, output = embedded(net, miscompiled.joined)
    source = npu_sim.load(saved(tmp_path, net, output))
    (layer,) = (each for each in source.graph.layers if each.name == f"t{wrong}")
    graph = damaged(npu_sim.Emulator(source, "ethos-u55-128", "vela").graph, layer)
    assert [each.layer for each in departures(graph, source)] == [layer]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda n, x: n.builder.add(ops.Cast(DType.INT8), x), "saturates"),
        (
            lambda n, x: n.builder.add(
                ops.ArithmeticRightShift(round=False), x, n.builder.constant(np.full((1, 1), 3), DType.INT32)
            ),
            "rounds a right shift",
        ),
    ],
)
def test_causes_in_tosa_models(tmp_path, build, cause):
    network = RandomNetwork(0)
    source = network.model(build(network, network.input((4, 50), DType.INT32)))
    (compiled,) = compiled_from_tosa([source], tmp_path, "u55-128")
    (found,) = departures(compiled.graph, source)
    assert cause in found.cause


@pytest.mark.parametrize(
    ("name", "configuration", "kind", "cause"),
    [
        ("mirror_pad", "u55-128", "MIRROR_PAD", "last axis"),
        ("grouped_batch2_int8", "u55-128", "CONV_2D", "grouped"),
        ("split_tconv", "u55-128", "TRANSPOSE_CONV", "top 0 and left 0, in place of 1 and 2"),
        ("sum", "u55-128", "SUM", "rounding"),
        ("rsqrt_int16", "u55-128", "RSQRT", "512 segments"),
        ("conv_b32_int16", "u85-256", "CONV_2D", "low 15 bits"),
        ("div_int8", "u85-256", "DIV", "without zero points"),
        ("near_7to13_int8", "u85-256", "RESIZE_NEAREST_NEIGHBOR", "half-pixel"),
    ],
)
def test_the_known_examples(name, configuration, kind, cause):
    model = npu_sim.load(shared(f"faults/{name}.tflite"))
    result = npu_sim.check_model(model, "tflm", target=f"ethos-{configuration}", compiler="vela", samples=2)
    assert not result.passed
    assert result.first_difference.layer.kind == kind
    assert cause in result.first_difference.departure.cause
    assert (result.first_miscompiled is None) == (name == "sum")
    samples = random_inputs(model)
    if name == "div_int8":  # The stream divides by the codes themselves, and stops at a 0.
        samples = [{key: value | 1 for key, value in sample.items()} for sample in samples]
    assert_batch_equals_run(npu_sim.Emulator(model, f"ethos-{configuration}", "vela"), samples)


def test_a_tosa_source_by_vela_5_1():
    source = npu_sim.load(shared("faults/convtab.tosa"))
    compiled = like_source(npu_sim.load(shared("faults/convtab_vela510.tflite")), source)
    (found,) = departures(compiled.graph, source)
    assert found.layer.kind == "CONV2D"
    assert "fused with a table" in found.cause


def test_every_layer_of_a_file_by_vela_3_11_is_read():
    source = npu_sim.load(shared("corpus/tflite/person_detect.tflite"))
    compiled = like_source(npu_sim.load(shared("corpus/tflite/person_detect_vela.tflite")), source)
    findings = Locator(compiled.graph, source.graph).step(list(random_inputs(source, 1)[0].values()))
    assert (len(findings.readings), findings.departures) == (len(source.graph.layers), {})
