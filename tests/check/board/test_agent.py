"""The client against the C agent itself, compiled for this computer."""

import hashlib
import zlib

import pytest

import npu_sim
from npu_sim.check.board.agent import model_hash
from npu_sim.check.board.check import check_board
from tests.check.board.mocks import AgentFirmware, computing_as, serving, when
from tests.support import MODELS, shared

INNER = ("stem", "depthwise", "pointwise", "residual", "pool", "logits")


def checked(model, firmware):
    with serving(firmware) as port:
        return check_board(model, port, samples=2)


def sealed(text):
    return b"%s *%08x" % (text, zlib.crc32(text))


@pytest.mark.parametrize(
    "name", ["tiny_cnn_int8.tflite", "add_int16.tosa", "conv3d_int48.tosa", "tiny_cnn_qdq.onnx"]
)
def test_any_tensors_are_compared_exactly_with_counters(agent_library, name):
    model = npu_sim.load(MODELS / name)
    report = checked(model, AgentFirmware(agent_library, model, computing_as(model)))
    assert (report.status, report.faults) == ("match", [])
    assert {each.compared_as for each in report.samples[0].outputs} == {"exact"}
    assert (report.latency_ms, report.npu_cycles) == (0.25, 5_000_000_000)
    assert report.board["model_sha256"] == hashlib.sha256(model.path.read_bytes()).hexdigest()


def test_each_sample_of_a_model_with_state_starts_afresh(agent_library):
    model = npu_sim.load(shared("corpus/tflite/keyword_scrambled_8bit.tflite"))
    firmware = AgentFirmware(agent_library, model, computing_as(model))
    assert checked(model, firmware).passed
    assert firmware.resets == 2


def test_a_mismatch_is_traced_to_its_first_tensor(agent_library, classifier):
    def compute(inputs):
        tensors = npu_sim.evaluate_layers(classifier, inputs)
        for name in ("scores", "pool", "pointwise"):
            tensors[name] = tensors[name].copy()
            tensors[name].flat[5] ^= 1
        return tensors

    report = checked(classifier, AgentFirmware(agent_library, classifier, compute, inner=INNER[::-1]))
    wrong = report.samples[0].first_wrong_tensor
    assert (report.mismatches, wrong.tensor, wrong.first_position) == (2, "pointwise", (0, 0, 0, 5))


def test_another_model_is_refused(agent_library, small, classifier):
    with pytest.raises(npu_sim.LinkError, match="holds another model: its SHA-256 is 0000"):
        checked(small, AgentFirmware(agent_library, small, computing_as(small), sha256="0" * 64))
    firmware = AgentFirmware(agent_library, classifier, computing_as(classifier), sha256=model_hash(small))
    with pytest.raises(npu_sim.LinkError, match=r"the board's inputs are \['3072 bytes of int8'"):
        checked(small, firmware)


def test_a_later_version_is_refused(agent_library, small):
    wire = when(b"npu info", lambda *_: sealed(b"m-npu-info 2 other fields") + b"\r\nm-ready\r\n", times=9)
    firmware = AgentFirmware(agent_library, small, computing_as(small))
    with serving(firmware, wire) as port, pytest.raises(npu_sim.LinkError, match="version 2"):
        check_board(small, port)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (b"npu info", b"bad checksum"),
        (b"npu put 0 0 " + b"00" * 300, b"bad checksum"),
        (sealed(b"npu erase"), b"unknown command"),
        (sealed(b"npu tensor 2"), b"no such tensor"),
        (sealed(b"npu put 1 0 00"), b"no such input"),
        (sealed(b"npu put 0 63 0000"), b"outside the tensor"),
        (sealed(b"npu put 0 4294967295 0000"), b"outside the tensor"),
        (sealed(b"npu put 0 4294967296 00"), b"bad offset"),
        (sealed(b"npu put 0 0 123"), b"bad digits"),
        (sealed(b"npu run 0"), b"the inputs differ"),
        (sealed(b"npu get 1 8 4294967295"), b"outside the tensor"),
        (sealed(b"npu get 1 0 16"), b"nothing has run"),
    ],
)
def test_the_agent_refuses(agent_library, small, command, reason):
    firmware = AgentFirmware(agent_library, small, computing_as(small))
    assert firmware.receive(command + b"%") == sealed(b"m-npu-refused " + reason) + b"\r\nm-ready\r\n"
    assert not firmware.arrays["x"].any()
