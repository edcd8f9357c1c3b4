"""Compiled files against tflite-micro on their sources, bit for bit."""

import subprocess
import sys

import numpy as np
import pytest

import npu_sim
from npu_sim.ethosu.configuration import CONFIGURATIONS
from npu_sim.ethosu.segment import segments_of
from tests.ethosu.models import MODELS, without_softmax, write_model
from tests.ethosu.support import Golden, older_vela, vela, vela_many
from tests.support import shared, shared_names

ALL = [name.removeprefix("ethos-") for name in CONFIGURATIONS]
# tflite-micro refuses these in int16, or gives values that mean nothing.
LITERT_INT16 = ("bilinear", "mirror_pad", "select", "reduce_m", "gather")
NO_INT16 = ("arg_max", "hard_swish", "prelu", "greater")
# Vela 5.2.0 itself fails on these.
LEFT_OUT = {
    "select": ALL[:6],
    "greater": ALL[:6],
    "branches": ALL[:6],
    "reverse_channels": ["u85-1024", "u85-2048"],
    "loop": ALL[:6],
}
# The layers in which Vela's constants differ from the runtime's.
KNOWN_DEPARTURES = {"MUL", "LEAKY_RELU", "FULLY_CONNECTED", "SOFTMAX"}
NOT_FOR_TFLITE_MICRO = ("uint8", "float", "movenet", "_vela")


def golden_for(folder, name, dtype):
    return Golden(write_model(folder, name, dtype), litert=dtype == "int16" and name.startswith(LITERT_INT16))


def assert_same_bits(golden, path):
    compiled = npu_sim.load(path)
    # Vela leaves some of the single operators wholly to the CPU.
    if not segments_of(compiled.graph):
        return
    golden.assert_batch_equals_run(compiled)
    if golden.mismatches(compiled):
        kinds = {departure.layer.kind for departure in golden.departures(compiled)}
        assert kinds, f"{path} differs, and Vela's constants do not explain it"
        assert kinds <= KNOWN_DEPARTURES


@pytest.mark.parametrize(
    ("name", "dtype", "configuration", "arguments"),
    [
        ("cascade", "int8", "u55-32", ["--optimise", "Size"]),
        ("chain", "int16", "u55-256", []),
        ("conv_dilated", "int16", "u65-512", []),
        ("softmax", "int8", "u55-128", ["--debug-force-legacy-core"]),
        ("tanh", "int16", "u55-64", []),
        ("around_the_cpu", "int8", "u65-256", []),
        ("split", "int8", "u65-256", ["--cop-format", "COP2", "--separate-io-regions"]),
        ("matmul_transposed", "int8", "u55-128", []),
        ("chain", "int8", "u85-1024", []),
        ("conv_sparse", "int8", "u85-512", []),
        ("dense_16_values", "int8", "u85-2048", []),
        ("depthwise_large", "int16", "u85-128", []),
        ("transpose_in_bricks", "int8", "u85-256", []),
    ],
)
def test_a_sample_of_operators(tmp_path, name, dtype, configuration, arguments):
    golden = golden_for(tmp_path, name, dtype)
    compiled = npu_sim.load(vela(golden.path, tmp_path, configuration, *arguments).path)
    assert segments_of(compiled.graph)
    assert golden.mismatches(compiled) == 0
    golden.assert_batch_equals_run(compiled)


def test_state_lasts_from_run_to_run_until_it_is_reset(tmp_path):
    golden = Golden(shared("corpus/tflite/trained_lstm_int8.tflite"))
    emulator = npu_sim.Emulator(npu_sim.load(vela(golden.path, tmp_path).path))
    for _ in range(2):
        for sample, expected in zip(golden.samples, golden.expected, strict=True):
            for name, value in emulator.run(sample).items():
                np.testing.assert_array_equal(value, expected[name])
        emulator.reset()


def test_a_file_from_vela_3_equals_its_source():
    golden = Golden(shared("corpus/tflite/person_detect.tflite"), count=4)
    assert golden.mismatches(npu_sim.load(shared("corpus/tflite/person_detect_vela.tflite"))) == 0


def test_running_needs_no_vela():
    script = (
        "import sys; sys.modules['ethosu'] = None; import numpy, npu_sim; model = npu_sim.load(sys.argv[1]); "
        "image = numpy.zeros((1, 96, 96, 1), 'int8'); "
        "print(npu_sim.Emulator(model).run({'input': image}).popitem()[1].shape)"
    )
    path = shared("corpus/tflite/person_detect_vela.tflite")
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "(1, 2)\n"


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "int8") for name in MODELS]
    + [(name, "int16") for name in MODELS if not name.startswith(NO_INT16)],
)
def test_every_operator(tmp_path, name, dtype):
    golden = golden_for(tmp_path, name, dtype)
    jobs = [[configuration] for configuration in ALL if configuration not in LEFT_OUT.get(name, ())]
    for path in vela_many(golden.path, tmp_path, jobs):
        assert_same_bits(golden, path)


@pytest.mark.long
@pytest.mark.parametrize("version", ["installed", "5.0.0"])
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in shared_names("corpus/tflite/**/*.tflite")
        if not any(map(name.count, NOT_FOR_TFLITE_MICRO))
    ],
)
def test_the_corpus(tmp_path, name, version):
    python = older_vela() if version == "5.0.0" else None
    golden = Golden(shared(name))
    configurations = ("u55-32", "u55-128", "u55-256", "u65-512")
    jobs = [[each, "--optimise", goal] for each in configurations for goal in ("Performance", "Size")]
    for path in vela_many(golden.path, tmp_path, jobs, python):
        if python and ("dtln" in name or "lstm" in name) and "u65" in path.parent.name:
            # That stream updates the LSTMs' state in the SRAM cache, and never copies it back.
            (departure,) = golden.departures(npu_sim.load(path))
            assert "never stores the state" in departure.cause
            golden.assert_batch_equals_run(npu_sim.load(path))
        else:
            assert_same_bits(golden, path)


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        "mobilenet_v2_1.0_224_INT8",
        "kws_micronet_m",
        "rnnoise_INT8",
        "trained_lstm_int8",
        "yolo-fastest_192_face_v4",
    ],
)
def test_logits_on_the_u85_and_with_other_options(tmp_path, name):
    golden = Golden(without_softmax(shared(f"corpus/tflite/{name}.tflite"), tmp_path))
    system = ["--config", "Arm/vela.ini", "--system-config", "Ethos_U65_High_End", "--memory-mode"]
    jobs = [[configuration] for configuration in ALL[6:]] + [
        ["u85-256", "--optimise", "Size"],
        ["u55-64", "--optimise", "Size", "--debug-force-legacy-core"],
        ["u65-512", "--debug-force-legacy-core"],
        ["u55-128", "--arena-cache-size", "400000", "--tensor-allocator", "Greedy", "--cop-format", "COP2"],
        ["u65-256", *system, "Sram_Only"],
        ["u65-512", *system, "Shared_Sram"],
    ]
    for path in vela_many(golden.path, tmp_path, jobs):
        assert_same_bits(golden, path)


@pytest.mark.long
@pytest.mark.parametrize("configuration", ["u55-128", "u65-512"])
def test_operators_that_share_unnamed_data_in_the_arena(tmp_path, configuration):
    golden = Golden(shared("corpus/tflite/movenet_single_pose_lightning_ptq.tflite"), litert=True)
    compiled = npu_sim.load(vela(golden.path, tmp_path, configuration).path)
    assert golden.mismatches(compiled) == 0
    golden.assert_batch_equals_run(compiled)
