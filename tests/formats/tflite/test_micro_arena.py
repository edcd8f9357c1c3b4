"""`arena_bytes` against the least arena in which tflite-micro runs, and as the size that must fit."""

import subprocess
import sys

import numpy as np
import pytest

import npu_sim
from tests.formats.tflite import cases, special_cases
from tests.formats.tflite.support import saved
from tests.support import MODELS, package, shared

SAMPLE = ("ad01_int8", "kws_ref_model", "trained_lstm_int8", "operators-16x8/transpose_conv0")
# tflite-micro refuses these: it has no uint8 kernels, and none for an NPU on a PC.
REFUSED = ("mobilenet_v2_1.0_224_uint8", "person_detect_vela")
# An arena that is too small can crash the runtime, so each try gets a process of its own.
TRIES = """
import os, sys
from tflite_micro.python.tflite_micro import runtime
for path, size in zip(sys.argv[1::2], sys.argv[2::2]):
    if not (child := os.fork()):
        try:
            runtime.Interpreter.from_file(path, arena_size=int(size))
            os._exit(0)
        finally:
            os._exit(1)
    print(int(os.waitpid(child, 0)[1] == 0), flush=True)
"""


def allocates(tries):
    package("tflite_micro")
    arguments = [str(each) for pair in tries for each in pair]
    answers = subprocess.run(
        [sys.executable, "-c", TRIES, *arguments], capture_output=True, check=True
    ).stdout
    return [answer == b"1" for answer in answers.split()]


def on_cpu(path, **options):
    return npu_sim.Emulator(npu_sim.load(path, **options), "nxp-imx93", "cpu").estimate()


def assert_enough_and_close(paths, margin):
    sizes = {path: on_cpu(path).arena_bytes for path in paths}
    tries = [(path, tried) for path, size in sizes.items() for tried in (size, int(size / (1 + margin)))]
    wrong = [
        each
        for each, runs in zip(tries, allocates(tries), strict=True)
        if runs != (each[1] == sizes[each[0]])
    ]
    assert paths
    assert not wrong


def drawn(names, folder):
    writers = [
        cases.drawn(name, dtype, 4) for name in names for dtype in cases.CASES[name][1] if dtype != "uint8"
    ]
    paths = [folder / f"{number}.tflite" for number in range(len(writers))]
    for path, writer in zip(paths, writers, strict=True):
        path.write_bytes(writer.to_bytes())
    return [path for path, runs in zip(paths, allocates([(p, 1 << 24) for p in paths]), strict=True) if runs]


def test_a_sample_of_the_corpus():
    assert_enough_and_close([shared(f"corpus/tflite/{name}.tflite") for name in SAMPLE], 0.05)


def test_kernels_with_buffers_of_their_own(tmp_path):
    paths = drawn(["TRANSPOSE_CONV", "BATCH_MATMUL", "SOFTMAX", "MEAN", "SVDF"], tmp_path)
    paths += [MODELS / "tiny_cnn_int8.tflite", saved(special_cases.detection(1), tmp_path)]
    assert_enough_and_close(paths, 0.15)


def test_small_models_that_need_most_while_they_are_prepared():
    names = ("tiny_fc", "dilated", "streaming", "loop1000")
    assert_enough_and_close([shared(f"faults/{name}.tflite") for name in names], 0.1)


def test_the_arena_follows_the_shapes_that_were_chosen():
    path = shared("faults/dynamic_hw.tflite")
    least, small, large = (on_cpu(path, shapes={"image": (1, n, n, 3)}).arena_bytes for n in (1, 16, 32))
    assert allocates([(path, least), (path, int(least / 1.1))]) == [True, False]
    assert large - small == (32**2 - 16**2) * (3 + 32)


@pytest.mark.long
def test_the_whole_corpus():
    folder = shared("corpus/tflite")
    assert_enough_and_close([path for path in folder.rglob("*.tflite") if path.stem not in REFUSED], 0.05)


@pytest.mark.long
def test_every_operator(tmp_path):
    assert_enough_and_close(drawn(cases.CASES, tmp_path), 0.15)


@pytest.mark.parametrize("compiler", ["cpu", "vela"])
def test_a_model_fits_exactly_when_its_arena_does(compiler):
    model = npu_sim.load(MODELS / "tiny_cnn_int8.tflite")

    def with_sram(size):
        target = npu_sim.load_target("ethos-u55-128", {"memory.sram.size_bytes": size})
        return npu_sim.Emulator(model, target, compiler).estimate()

    with pytest.raises(npu_sim.DoesNotFitError, match="runtime") as refusal:
        with_sram(80)
    estimate = with_sram(refusal.value.needed_bytes)
    assert estimate.arena_bytes == estimate.sram_bytes == refusal.value.needed_bytes
    assert estimate.arena_bytes == sum(estimate.arena_parts.values())
    assert estimate.arena_parts["runtime"] > 512
    with pytest.raises(npu_sim.DoesNotFitError):
        with_sram(estimate.arena_bytes - 1)


def test_vela_plans_again_to_leave_the_runtime_its_share():
    model = npu_sim.load(shared("corpus/tflite/kws_ref_model.tflite"))
    ample = npu_sim.Emulator(model, "ethos-u55-128")
    size = ample.estimate().arena_parts["tensors"]
    assert ample.estimate_with_sram(size).arena_bytes <= size


def test_a_model_that_is_quantised_afterwards_does_not_keep_the_files_arena(tmp_path):
    model = npu_sim.load(saved(cases.drawn("CONV_2D", "float32", 1), tmp_path))
    samples = {each.name: np.ones((2, *each.shape), np.float32) for each in model.inputs}
    assert model.graph.arena_bytes
    assert npu_sim.quantize(model, samples).graph.arena_bytes is None


def test_executorch_counts_its_method_beside_the_planned_tensors():
    estimate = npu_sim.Emulator(npu_sim.load(shared("corpus/executorch/fallback_u55/model.pte"))).estimate()
    assert 1000 < estimate.arena_parts["runtime"] < estimate.arena_parts["tensors"]
    assert estimate.arena_bytes == estimate.sram_bytes


def test_our_own_compiler_has_no_runtime():
    model = npu_sim.load(MODELS / "tiny_cnn_int8.tflite")
    estimate = npu_sim.Emulator(model, "ethos-u55-128", "npu-sim").estimate()
    assert estimate.arena_parts == {"tensors": estimate.sram_bytes}


@pytest.mark.parametrize("target", ["nvdla-small", "multicore-example"])
def test_values_that_engines_stream_to_one_another_take_no_arena(target):
    emulator = npu_sim.Emulator(npu_sim.load(MODELS / "tiny_cnn_int8.tflite"), target)
    estimate = emulator.estimate()
    constants = sum(region.size for region in emulator.program.regions if not region.writable)
    assert estimate.arena_bytes == sum(estimate.memory_bytes.values()) - constants
