"""After a mismatch, the report names the layers that Vela or CMSIS-NN is known to get wrong."""

import pytest

import npu_sim
from npu_sim.check.board.departures import cmsis_nn_suspects, vela_suspects
from tests.check.board.mocks import AgentFirmware, computing_as, serving
from tests.cli.running import cli
from tests.formats.tflite.cases import drawn
from tests.formats.tflite.support import saved
from tests.support import shared


def file_of(case, dtype, seed, folder):
    return saved(drawn(case, dtype, seed), folder)


@pytest.mark.parametrize(
    ("name", "words", "on_u55"),
    [
        ("mirror_pad.tflite", "MIRROR_PAD of the last axis", True),
        ("grouped_batch2_int8.tflite", "grouped convolution", True),
        ("split_tconv.tflite", "reads a slice", True),
        ("rsqrt_int16.tflite", "int16 RSQRT", True),
        ("convtab.tosa", "5.1.0", True),
        ("conv_b32_int16.tflite", "int32 bias", False),
        ("div_int8.tflite", "int8 DIV", False),
        ("near_7to13_int8.tflite", "half-pixel", False),
    ],
)
@pytest.mark.long
def test_each_model_that_vela_miscompiles_is_recognised(name, words, on_u55):
    graph = npu_sim.load(shared(f"faults/{name}")).graph
    (sentence,) = vela_suspects(graph, "ethos-u85-256")
    assert words in sentence
    assert vela_suspects(graph, "ethos-u55-128") == [sentence] * on_u55


@pytest.mark.parametrize(
    ("case", "dtype", "tools", "words"),
    [
        ("TRANSPOSE_CONV", "int8", ["CMSIS-NN"], "TRANSPOSE_CONV"),
        ("TRANSPOSE_CONV", "float32", [], ""),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "int8", ["CMSIS-NN"], "state"),
        ("SVDF", "int8", ["CMSIS-NN"], "SVDF"),
        ("RSQRT", "int16", ["Vela"], "RSQRT"),
        ("RSQRT", "int8", [], ""),
        ("DIV", "int8", ["Vela"], "DIV"),
        ("CONV_2D int32 bias", "int16", ["Vela"], "int32 bias"),
        ("CONV_2D", "int16", [], ""),
        ("CONV_2D", "int8", [], ""),
    ],
)
def test_only_such_layers_are_suspected(tmp_path, case, dtype, tools, words):
    graph = npu_sim.load(file_of(case, dtype, 1, tmp_path)).graph
    found = [*vela_suspects(graph, None), *cmsis_nn_suspects(graph)]
    assert [sentence.split()[2] for sentence in found] == tools
    assert all(words in sentence and str(graph.nodes[-1].layer) in sentence for sentence in found)


@pytest.mark.parametrize(
    ("case", "dtype", "words", "applies"),
    [
        ("SOFTMAX", "int16", "depth 1", lambda given, made: given[-1] == 1),
        ("TRANSPOSE", "int8", "rank 5", lambda given, made: len(given) == 5),
        ("MIRROR_PAD", "int8", "last axis", lambda given, made: given[-1] != made[-1]),
        ("CONV_2D grouped", "int8", "batch above 1", lambda given, made: given[0] > 1),
    ],
)
def test_the_shape_decides(tmp_path, case, dtype, words, applies):
    seen = set()
    for seed in range(20):
        model = npu_sim.load(file_of(case, dtype, seed, tmp_path))
        found = [*vela_suspects(model.graph, None), *cmsis_nn_suspects(model.graph)]
        seen.add(expected := applies(model.inputs[0].shape, model.outputs[0].shape))
        assert (words in " ".join(found)) == expected, seed
    assert seen == {True, False}


@pytest.mark.parametrize(
    ("case", "dtype", "options", "is_wrong", "named"),
    [
        ("TRANSPOSE_CONV", "int8", [], True, "CMSIS-NN"),
        ("TRANSPOSE_CONV", "int8", [], False, None),
        ("TRANSPOSE_CONV", "int8", ["--target", "ethos-u55-128"], True, None),  # The NPU runs this one.
        ("SVDF", "int8", ["--target", "ethos-u55-128"], True, "CMSIS-NN"),
        ("SVDF", "int8", ["--target", "nxp-imx93"], True, "LiteRT"),
        ("RSQRT", "int16", ["--target", "ethos-u55-128"], True, "Vela"),
        ("RSQRT", "int16", ["--target", "ethos-u55-128", "--compiler", "cpu"], True, None),
    ],
)
def test_the_command_names_them_after_a_mismatch(
    agent_library, tmp_path, case, dtype, options, is_wrong, named
):
    path = file_of(case, dtype, 10, tmp_path)
    model = npu_sim.load(path)

    def compute(inputs):
        return {name: value ^ 64 * is_wrong for name, value in computing_as(model)(inputs).items()}

    with serving(AgentFirmware(agent_library, model, compute)) as port:
        done = cli("board", "check", path, "--port", port, "--samples", 1, *options)
    assert done.code == is_wrong
    assert done.out.count("Known departure") == bool(named)
    assert not named or f"Known departure: {named}" in done.out
