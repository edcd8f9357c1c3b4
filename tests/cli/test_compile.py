import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

import npu_sim
from npu_sim.compiler.vela import vela_version
from npu_sim.formats.tflite.container import parse
from tests.cli.running import cli
from tests.formats.onnx.models import Net
from tests.support import MODELS, program, shared

CNN = MODELS / "tiny_cnn_int8.tflite"
U55 = ("--target", "ethos-u55-128")


def float_cnn(folder, softmax=True):
    net = Net()
    x = net.Relu(net.Conv(net.x(1, 3, 16, 16), net.normal(8, 3, 3, 3), net.normal(8), pads=[1] * 4))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.Add(x, net.Relu(net.Conv(x, net.normal(8, 1, 3, 3, deviation=0.3), group=8, pads=[1] * 4)))
    y = net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.normal(8, 5, deviation=0.1), net.normal(5))
    np.save(folder / "samples.npy", net.normal(8, 1, 3, 16, 16))
    return net.save(folder, net.Softmax(y) if softmax else y)


def test_a_float_cnn_becomes_a_file_that_fits_and_equals_its_source(tmp_path):
    source, flashed = tmp_path / "cnn.tosa", tmp_path / "cnn_vela.tflite"
    assert cli("quantize", float_cnn(tmp_path), source, "--input", tmp_path / "samples.npy").code == 0
    done = cli("compile", source, *U55, "--set", "memory.sram.size_bytes=16KiB", "-o", flashed, "--json")
    assert done.code == 0, done.err
    assert done.json["operators"] == ["ethos-u"]
    model, compiled = npu_sim.load(source), npu_sim.load(flashed)
    emulator = npu_sim.Emulator(compiled)
    assert emulator.estimate().sram_bytes <= 16384
    (x,), (given,) = model.inputs, compiled.inputs
    assert (given.shape, given.zero_point) == (x.shape, x.zero_point)
    assert given.scale == np.float32(x.scale)
    sample = np.random.default_rng(5).integers(-128, 128, x.shape, np.int8)
    (found,), (wanted,) = (
        emulator.run({given.name: sample}).values(),
        npu_sim.evaluate(model, {x.name: sample}).values(),
    )
    assert np.array_equal(found, wanted) and len(np.unique(wanted)) > 1
    content = flashed.read_bytes()
    for tensor in parse(content, "").subgraphs[0].operators[0].inputs[:2]:
        assert content.index(tensor.content) % 16 == 0


def test_the_kept_command_makes_the_same_file(tmp_path):
    (tmp_path / CNN.name).write_bytes(CNN.read_bytes())
    assert cli("compile", CNN, *U55, "-o", tmp_path / "out.tflite").code == 0
    lines = (tmp_path / "out.tflite.ini").read_text().splitlines()
    (command,) = (shlex.split(line)[2:] for line in lines if line.startswith("; vela "))
    subprocess.run([sys.executable, "-m", "ethosu.vela", *command], cwd=tmp_path, check=True)
    again = tmp_path / "output" / "tiny_cnn_int8_vela.tflite"
    assert again.read_bytes() == (tmp_path / "out.tflite").read_bytes()


@pytest.mark.parametrize(("compiler", "suffix"), [("cc", ".c"), ("c++", ".cc"), ("cc", ".h")])
def test_the_c_array_compiles_to_the_files_bytes(tmp_path, compiler, suffix):
    odd = tmp_path / "a\n#error b\\.tflite"
    odd.write_bytes(CNN.read_bytes())
    array, plain = tmp_path / f"array{suffix}", tmp_path / "out.tflite"
    assert cli("compile", odd, *U55, "-o", array, "-o", plain, "--array-name", "net").code == 0
    declared = "extern const unsigned char net[]; extern const unsigned int net_len;"
    main = tmp_path / ("main.cc" if suffix == ".cc" else "main.c")
    main.write_text(
        ('#include "array.h"' if suffix == ".h" else declared)
        + "\n#include <stdio.h>\nint main(void) { fwrite(net, 1, net_len, stdout); return (size_t)net % 16; }"
    )
    sources = [main] if suffix == ".h" else [main, array]
    subprocess.run([program(compiler), "-Wall", "-Werror", *sources, "-o", tmp_path / "main"], check=True)
    assert subprocess.check_output([tmp_path / "main"]) == plain.read_bytes()


def test_a_qdq_model_loses_its_float_ends(tmp_path):
    net = Net()
    x = net.DequantizeLinear(net.QuantizeLinear(net.x(1, 4, 4, 4), 0.02, np.int8(3)), 0.02, np.int8(3))
    weights = net.DequantizeLinear(net.codes(np.int8, 4, 4, 1, 1), 0.01, np.int8(0))
    y = net.DequantizeLinear(net.QuantizeLinear(net.Conv(x, weights), 0.05, np.int8(-1)), 0.05, np.int8(-1))
    model = npu_sim.load(net.save(tmp_path, y))
    npu_sim.compile_model(model, "ethos-u55-128").save(tmp_path / "out.tflite")
    compiled = npu_sim.load(tmp_path / "out.tflite")
    (given,), (result,) = compiled.inputs, compiled.outputs
    codes = (np.rint(net.feeds["x0"] / np.float32(given.scale)) + given.zero_point).clip(-128, 127)
    found = npu_sim.Emulator(compiled).run({"x0": codes.astype(np.int8)})[y]
    real = (found.astype(np.float32) - result.zero_point) * np.float32(result.scale)
    assert np.array_equal(real, npu_sim.evaluate(model, net.feeds)[y])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "tolerance", "code"), [("mirror_pad", 255, 1), ("sum", 0, 1), ("sum", 1, 0)]
)
def test_a_file_that_differs_is_not_written(tmp_path, name, tolerance, code):
    source = shared(f"faults/{name}.tflite")
    done = cli("compile", source, *U55, "-o", tmp_path / "out.tflite", "--tolerance", tolerance)
    assert done.code == code and name.upper() in done.out
    assert len(list(tmp_path.iterdir())) == (0 if code else 2)


def test_refusals_write_nothing(tmp_path):
    source, out = tmp_path / "m.tflite", tmp_path / "out.tflite"
    source.write_bytes(CNN.read_bytes())
    floats = float_cnn(tmp_path)
    before = set(tmp_path.iterdir())
    for arguments, code, words in [
        ((source, *U55, "-o", out, "--set", "memory.sram.size_bytes=2048"), 1, "does not fit"),
        ((source, *U55, "-o", source), 2, "would overwrite"),
        ((source, *U55, "-o", tmp_path / "out.bin"), 2, "must end in"),
        ((source, *U55, "-o", out, "--array-name", "1 x"), 2, "C identifier"),
        ((source, "--target", "reference", "-o", out), 2, "only for Ethos-U"),
        ((floats, *U55, "-o", out), 2, "quantize first"),
        ((source, *U55, "-o", out, "--vela", tmp_path / "none"), 2, "no Vela at"),
        ((source, *U55, "-o", out, "--vela", program("true")), 2, "not a working Vela"),
    ]:
        done = cli("compile", *arguments)
        assert (done.code, words in done.err) == (code, True), done.err
    assert set(tmp_path.iterdir()) == before and source.read_bytes() == CNN.read_bytes()


def test_the_users_vela_compiles_and_is_recorded(tmp_path):
    """The stand-in has a version of its own, and differs from Arm's by keeping convolutions on the CPU."""
    sdk = tmp_path / "sdk" / "bin" / "vela"
    sdk.parent.mkdir(parents=True)
    sdk.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo 9.9.9 && exit\n'
        f'exec "{sys.executable}" -m ethosu.vela "$@" --ignore-ops=CONV_2D\n'
    )
    sdk.chmod(0o755)
    theirs = cli("estimate", CNN, *U55, "--vela", tmp_path / "sdk", "--json").json
    ours = cli("estimate", CNN, *U55, "--json").json
    assert (theirs["vela_version"], ours["vela_version"]) == ("9.9.9", vela_version())
    assert theirs["host_ms"] > ours["host_ms"] == 0
    emulator = npu_sim.Emulator(npu_sim.load(CNN), "ethos-u55-128", vela=sdk)
    assert emulator.estimate_with_sram(1 << 16).vela_version == "9.9.9"
    swept = cli("sweep", CNN, *U55, "--set", "npu.clock_mhz=400,500", "--vela", sdk, "--workers", 2, "--json")
    assert [row["vela_version"] for row in swept.json["rows"]] == ["9.9.9"] * 2


@pytest.mark.long
@pytest.mark.parametrize("version", ["3.9", "5.0"])
def test_an_older_vela_compiles_or_says_what_it_lacks(tmp_path, version):
    variable = f"NPU_SIM_VELA_{version.replace('.', '_')}_PYTHON"
    vela = ("--vela", os.environ.get(variable) or pytest.skip(f"needs {variable}"))
    done = cli("compile", CNN, *U55, *vela, "-o", tmp_path / "out.tflite", "--json")
    assert done.code == 0 and done.json["estimate"]["vela_version"] == f"{version}.0"
    assert f"Vela {version}.0" in (tmp_path / "out.tflite.ini").read_text()
    parts = cli("estimate", MODELS / "tiny_cnn_qdq.onnx", *U55, *vela, "--json")
    assert "no TOSA 1.0" in parts.err if version == "3.9" else parts.json["npu_cycles"] > 0
