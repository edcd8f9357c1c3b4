"""`board check` against `board serve`, which runs LiteRT in a process of its own."""

import contextlib
import os
import random
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import npu_sim
from npu_sim.check.board import serve
from tests.cli.running import cli
from tests.formats.tflite.cases import drawn
from tests.support import MODELS, NPU_SIM, program, shared

CLASSIFIER = MODELS / "tiny_cnn_int8.tflite"
SCRIPT = [sys.executable, "-I", serve.__file__]
# An external delegate that takes no layer, and writes to the file that its first option names.
DELEGATE = """
#include <stdio.h>
#include <string.h>
static int prepare(void *context, void **delegate) { return fclose(fopen(delegate[0], "w")); }
static void *delegate[16] = {0, prepare};
void *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void *report) {
    if (!count) return 0;
    delegate[0] = strdup(values[0]);
    return delegate;
}
void tflite_plugin_destroy_delegate(void *delegate) {}
"""


@contextlib.contextmanager
def served(model, *options, port="0", command=SCRIPT):
    """Yields the port that the agent prints. It must live until it is interrupted, and then end well."""
    arguments = [*command, model, "--port", port, *options]
    with subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield re.match(r"Serving on (\S+)", process.stdout.readline())[1]
            assert process.poll() is None
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()


def sealed(text):
    return b"%s *%08x" % (text, zlib.crc32(text))


def with_one_weight_changed(folder, layer):
    """The classifier, with the lowest bit of one weight flipped."""
    content = bytearray(CLASSIFIER.read_bytes())
    file = schema.Model.GetRootAs(content)
    graph = file.Subgraphs(0)
    operators = map(graph.Operators, range(graph.OperatorsLength()))
    operator = next(each for each in operators if graph.Tensors(each.Outputs(0)).Name() == layer.encode())
    file.Buffers(graph.Tensors(operator.Inputs(1)).Buffer()).DataAsNumpy()[0] ^= 1
    assert np.count_nonzero(np.frombuffer(content, "u1") != np.fromfile(CLASSIFIER, "u1")) == 1
    (folder / "changed.tflite").write_bytes(content)
    return folder / "changed.tflite"


@pytest.fixture(scope="module")
def loopback():
    with served(CLASSIFIER, command=[*NPU_SIM, "board", "serve"]) as port:
        yield port


@pytest.fixture
def session():
    return serve.AgentSession(serve.ServedModel(CLASSIFIER.read_bytes()))


def test_the_command_listens_on_loopback_and_passes(loopback):
    assert loopback.startswith("socket://127.0.0.1:")
    assert serve.DEFAULT_PORT.startswith("socket://127.0.0.1:")
    done = cli("board", "check", CLASSIFIER, "--port", loopback, "--json")
    assert (done.code, done.json["status"], done.json["faults"]) == (0, "match", [])
    assert done.json["board"]["arithmetic"] == "litert-reference"
    assert done.json["latency_ms"] > 0
    assert "slow reference kernels" in done.json["notes"][-1]


def test_the_users_arithmetic_wins_over_the_boards(loopback):
    report = npu_sim.check_board(npu_sim.load(CLASSIFIER, arithmetic="xnnpack"), loopback)
    assert report.status == "mismatch"
    assert "litert-reference" in report.matching_arithmetics


def test_a_copy_without_npu_sim_serves_one_host_after_another_on_a_pty(tmp_path, classifier):
    copy = shutil.copy(serve.__file__, tmp_path)
    barred = "import runpy, sys; sys.modules.update(npu_sim=None, serial=None); "
    barred += f"runpy.run_path({copy!r}, None, '__main__')"
    with served(CLASSIFIER, port="pty", command=[sys.executable, "-I", "-c", barred]) as port:
        for seed in (0, 1):
            report = npu_sim.check_board(classifier, port, samples=1, seed=seed)
            assert (report.status, report.faults) == ("match", [])


def test_a_named_device_is_made_raw_and_restored():
    import termios

    near, far = os.openpty()
    former = termios.tcgetattr(far)
    with served(CLASSIFIER, "--baud", "921600", port=os.ttyname(far)):
        os.write(near, b"\x03\x13\x04%name%")
        reply = b""
        while reply.count(b"m-ready\r\n") < 2 and select.select([near], [], [], 30)[0]:
            reply += os.read(near, 4096)
        assert reply == b"e-[Unknown command]\r\nm-ready\r\nm-name-dut-[Linux]\r\nm-ready\r\n"
        assert termios.tcgetattr(far)[4] == termios.B921600
    assert termios.tcgetattr(far) == former
    os.close(near)
    os.close(far)


@pytest.mark.parametrize(("port", "layer"), [("0", "pointwise"), ("pty", "stem")])
def test_one_changed_weight_exits_1_and_names_its_layer(tmp_path, port, layer):
    with served(with_one_weight_changed(tmp_path, layer), port=port) as port:
        done = cli("board", "check", CLASSIFIER, "--port", port, "--samples", 2, "--json")
    assert (done.code, done.json["status"], done.json["latency_ms"]) == (1, "mismatch", None)
    assert done.json["samples"][0]["first_wrong_tensor"]["tensor"] == layer
    assert "holds another model" in done.json["notes"][-1]


def test_a_c_array_is_the_same_model_as_its_file(tmp_path, loopback):
    digits = ", ".join(map(hex, CLASSIFIER.read_bytes()))
    (tmp_path / "model.cc").write_text(f"const unsigned char model[] = {{{digits}}};\n")
    assert npu_sim.check_board(npu_sim.load(tmp_path / "model.cc"), loopback, samples=1).passed


def test_another_file_never_passes(tmp_path, loopback):
    (tmp_path / "longer.tflite").write_bytes(CLASSIFIER.read_bytes() + bytes(4))
    for other in (tmp_path / "longer.tflite", MODELS / "fully_connected.tosa"):
        done = cli("board", "check", other, "--port", loopback, "--samples", 1)
        assert done.code == 2
        assert "holds another model" in done.err


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    ["faults/streaming.tflite", "faults/loop1000.tflite"],
)
def test_each_sample_starts_afresh(name):
    with served(shared(name)) as port:
        report = npu_sim.check_board(npu_sim.load(shared(name)), port, samples=3)
    assert (report.status, report.faults) == ("match", [])


def test_variable_tensors_are_reset(tmp_path):
    content = drawn("SVDF", "float32", 0).to_bytes()
    model = serve.ServedModel(content)
    ones = [bytearray(np.ones(model.tensors[0].shape, np.float32).tobytes())]
    first, second = (model.run(ones)[0] for _ in range(2))
    assert first == second
    (tmp_path / "svdf.tflite").write_bytes(content)
    emulator = npu_sim.Emulator(npu_sim.load(tmp_path / "svdf.tflite"))
    inputs = {each.name: np.ones(each.shape, np.float32) for each in emulator.model.inputs}
    assert len({next(iter(emulator.run(inputs).values())).tobytes() for _ in range(2)}) == 2


def test_a_delegate_gets_its_options_and_the_model(tmp_path):
    library = tmp_path / "delegate.so"
    build = [program("gcc"), "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(build, input=DELEGATE, text=True, check=True)
    with served(CLASSIFIER, "--delegate", library, "--delegate-option", f"log={tmp_path}/a=b") as port:
        report = npu_sim.check_board(npu_sim.load(CLASSIFIER, arithmetic="litert-reference"), port, samples=1)
    assert report.passed
    assert (tmp_path / "a=b").exists()
    assert "arithmetic" not in report.board
    assert "cannot load the delegate" in cli("board", "serve", CLASSIFIER, "--delegate", library).err


def test_hosts_that_send_noise_fall_silent_or_vanish_do_no_harm(loopback, classifier):
    address = ("127.0.0.1", int(loopback.rpartition(":")[2]))
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(socket.create_connection(address)).sendall(b"npu put 0 0 00")
        for data in (random.Random(0).randbytes(20_000), b"a" * 1_000_000, b"name%" * 1000):
            with socket.create_connection(address) as rude:
                rude.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                rude.sendall(data)
        report = npu_sim.check_board(classifier, loopback, samples=1)
    assert (report.status, report.faults) == ("match", [])


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (b"npu info", b"bad checksum"),
        (sealed(b"npu put 0 0 " + b"00" * 300), b"bad checksum"),
        (sealed(b"npu tensor \xb2"), b"bad checksum"),
        (sealed(b"npu put 0 0 123"), b"unknown command"),
        (sealed(b"npu tensor 99"), b"no such tensor"),
        (sealed(b"npu put 1 0 00"), b"no such input"),
        (sealed(b"npu put 0 3071 0000"), b"outside the tensor"),
        (sealed(b"npu run 0"), b"the inputs differ"),
        (sealed(b"npu get 1 0 " + b"9" * 400), b"outside the tensor"),
        (sealed(b"npu get 1 0 1"), b"nothing has run"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_the_agent_refuses(session, command, reason):
    assert list(session.receive(command + b"%")) == [sealed(b"m-npu-refused " + reason) + b"\r\nm-ready\r\n"]


def test_every_damaged_command_gets_one_reply(session):
    draw = random.Random(0)
    run = b"npu run %08x" % zlib.crc32(bytes(3072))
    commands = [b"npu info", b"npu tensor 1", b"npu put 0 3000 0000", run, b"npu get 1 2 4"]
    for _ in range(3000):
        text = bytearray(draw.choice(commands))
        at = draw.randrange(len(text))
        text[at : at + draw.randrange(3)] = bytes(draw.choices(b"0189af -*\0\n\xff", k=draw.randrange(4)))
        data, cut = sealed(bytes(text)) + b"%", draw.randrange(len(text))
        (reply,) = [*session.receive(data[:cut]), *session.receive(data[cut:])]
        assert reply.endswith(b"m-ready\r\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([MODELS / "fully_connected.tosa"], "not a .tflite file"),
        ([MODELS / "absent.tflite"], "cannot read"),
        ([CLASSIFIER, "--port", "70000"], "at most 65535"),
        ([CLASSIFIER, "--port", "socket://"], "the port must be"),
        ([CLASSIFIER, "--port", "pty", "--baud", "7"], "no baud rate 7"),
        ([CLASSIFIER, "--kernels", "fast"], "the kernels must be"),
        ([CLASSIFIER, "--delegate", MODELS / "absent.so"], "cannot load the delegate"),
        ([CLASSIFIER, "--delegate-option", "a=b"], "needs --delegate"),
    ],
)
def test_what_cannot_be_served_exits_2(arguments, message):
    done = cli("board", "serve", *arguments)
    assert done.code == 2
    assert message in " ".join(done.err.split())


def test_a_damaged_model_a_taken_port_and_a_plain_file_are_refused(tmp_path, loopback):
    cut = tmp_path / "cut.tflite"
    cut.write_bytes(CLASSIFIER.read_bytes()[:500])
    assert "cannot run" in cli("board", "serve", cut).err
    assert "cannot serve on" in cli("board", "serve", CLASSIFIER, "--port", loopback).err
    assert "not a serial port" in " ".join(cli("board", "serve", CLASSIFIER, "--port", cut).err.split())
    assert cut.read_bytes() == CLASSIFIER.read_bytes()[:500]
