"""A model inside C source is the model: the bytes are those that a C compiler makes."""

import subprocess

import numpy as np
import pytest

import npu_sim
from npu_sim.check.board.agent import model_hash
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.formats.values import random_inputs
from tests.formats.c_generators import STYLES, listed, xxd
from tests.support import MODELS, package, program, shared

TFLITE = MODELS / "tiny_cnn_int8.tflite"
HEAD = b"\x1c\0\0\0TFL3"


def as_array(model, folder):
    (folder / "model.h").write_text(xxd(model.read_bytes()))
    return folder / "model.h"


@pytest.mark.parametrize("style", STYLES)
def test_each_generators_array_gives_the_bytes(style, tmp_path):
    content = HEAD + np.random.default_rng(0).permutation(4096).astype(np.uint8).tobytes()
    (tmp_path / "model.cc").write_bytes(STYLES[style](content))
    assert read_model_bytes(tmp_path / "model.cc") == content


def test_an_array_of_megabytes(tmp_path):
    content = HEAD + np.random.default_rng(0).bytes(400_000)
    (tmp_path / "model.c").write_text(xxd(content))
    assert read_model_bytes(tmp_path / "model.c") == content


@pytest.mark.parametrize("style", ["string", "characters"])
def test_escapes_are_read_as_a_c_compiler_reads_them(style, tmp_path):
    main = b"#include <stdio.h>\nint main(void) { return !fwrite(model, 1, 264, stdout); }\n"
    (tmp_path / "m.c").write_bytes(STYLES[style](HEAD + bytes(range(256))) + main)
    subprocess.run([program("cc"), "m.c", "-o", "m"], cwd=tmp_path, check=True)
    assert read_model_bytes(tmp_path / "m.c") == subprocess.check_output([tmp_path / "m"])


@pytest.mark.parametrize("kind", ["tflite", "tosa", "onnx", "pte", "bpte", "npz"])
def test_every_format_loads_from_an_array(kind, tmp_path):
    if kind == "onnx":
        npu_sim.load(MODELS / "fully_connected.tosa").save(path := tmp_path / "model.onnx")
    elif kind in ("tflite", "tosa"):
        path = TFLITE if kind == "tflite" else MODELS / "fully_connected.tosa"
    else:
        found = shared("faults").glob("*_vela.npz") if kind == "npz" else shared("corpus").rglob(f"*.{kind}")
        path = min(found, key=lambda each: each.stat().st_size)
    plain, embedded = npu_sim.load(path), npu_sim.load(as_array(path, tmp_path))
    inputs = {info.name: np.ones(info.shape, info.dtype) for info in plain.inputs}
    assert (embedded.format, model_hash(embedded)) == (plain.format, model_hash(plain))
    np.testing.assert_equal(npu_sim.evaluate(embedded, inputs), npu_sim.evaluate(plain, inputs))


def test_vela_and_the_oracle_are_given_the_array(tmp_path):
    package("tflite_micro")
    from npu_sim.check.oracles.tflite import TfliteMicro

    model = npu_sim.load(as_array(TFLITE, tmp_path))
    ours, plain = (npu_sim.Emulator(each, "ethos-u55-128") for each in (model, npu_sim.load(TFLITE)))
    assert ours.estimate().latency_ms == plain.estimate().latency_ms
    inputs = random_inputs(model.graph, np.random.default_rng(0))
    with TfliteMicro(model) as oracle:
        expected = oracle.run(inputs)
    for name, value in ours.run(inputs).items():
        np.testing.assert_array_equal(value, expected[name])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (xxd(HEAD, "first") + xxd(HEAD + b"2", "second"), "2 different models: 'first' .* 'second'"),
        (xxd(HEAD + bytes(40))[:120], "array 'model_tflite' .* truncated"),
        (f"char m[] = {{{listed(HEAD)}, 0x100}};", "0x100 does not fit 8 bits"),
        (f"char m[] = {{{listed(HEAD)}, ..., 1}};", r"'\.\.\.' is not an integer"),
        (f"char m[] = {{{listed(HEAD)},\n#ifdef A\n1,\n#endif\n2}};", "preprocessor"),
        ("extern const unsigned char g_model[];", "only declares"),
        ('INCBIN(learn, "tflite-model/learn.tflite");', "INCBIN"),
        ('const uint8_t m[] = {\n#include "m.inc"\n};', "a file that it includes"),
        ("const ALIGN(16) int8_t tensor_data1[2] = { 1, 2 };", "EON Compiler"),
        (xxd(b"COP1\1\0\x10\0"), "bare Ethos-U command stream"),
        ("", "no array that starts like"),
    ],
)
def test_a_source_without_one_whole_model_names_the_cause(source, message, tmp_path):
    (tmp_path / "model.cpp").write_text(source)
    with pytest.raises(npu_sim.ModelError, match=message):
        npu_sim.load(tmp_path / "model.cpp")
