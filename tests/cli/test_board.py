import pytest

import npu_sim
from tests.check.board.logs.samples import executorch_log, kit_log, one_run, with_one_wrong_bit
from tests.check.board.mocks import StockFirmware, Unplug, computing_as, serving, when
from tests.cli.running import cli
from tests.support import MODELS

SMALL, CLASSIFIER = MODELS / "fully_connected.tosa", MODELS / "tiny_cnn_int8.tflite"


def checked(path, *flags, arithmetic=None, **wiring):
    model = npu_sim.load(path)
    with serving(StockFirmware(model, computing_as(model, arithmetic)), **wiring) as port:
        return cli("board", "check", path, "--port", port, "--samples", 2, *flags)


def test_a_match_gives_measured_beside_estimated_latency():
    finished = checked(SMALL, "--json", "--target", "ethos-u55-128", transport="socket")
    document = finished.json
    assert (finished.code, document["version"], document["status"]) == (0, 1, "match")
    assert (document["model"], document["target"], document["compiler"]) == (
        str(SMALL),
        "ethos-u55-128",
        "vela",
    )
    assert (document["latency_ms"], document["npu_cycles"]) == (1.8, None)
    assert document["estimated_latency_ms"] > 0


def test_a_mismatch_lists_the_arithmetics_and_taking_one_ends_it():
    finished = checked(CLASSIFIER, arithmetic="xnnpack")
    assert finished.code == 1
    assert "Arithmetics that match the board: xnnpack" in finished.out
    assert checked(CLASSIFIER, "--arithmetic", "xnnpack", arithmetic="xnnpack").code == 0


def test_an_unplugged_board_gives_one_document_with_the_finished_samples():
    def unplug(firmware, command):
        raise Unplug

    finished = checked(SMALL, "--json", wire=when(b"infer", unplug, skip=1))
    assert (finished.code, finished.json["error"], len(finished.json["samples"])) == (2, "BoardLostError", 1)
    assert finished.json["message"] in finished.err


@pytest.mark.parametrize(
    "writer", [kit_log, lambda model, *run: executorch_log(*run)], ids=["kit", "executorch"]
)
def test_a_log_exits_by_what_is_wrong(writer, tmp_path):
    model = npu_sim.load(SMALL)
    inputs, outputs = one_run(model)
    good, wrong = (writer(model, inputs, each) for each in (outputs, with_one_wrong_bit(outputs)))
    for text, code, words in (
        (good, 0, "bit for bit"),
        (wrong, 1, "MISMATCH"),
        (good[:-110], 2, "damaged capture"),
    ):
        (tmp_path / "log").write_text(text)
        finished = cli("board", "import", tmp_path / "log", "--model", SMALL)
        assert finished.code == code
        assert words in finished.out + finished.err
        assert "91,200" in finished.out


def test_ports_are_listed(monkeypatch):
    from serial.tools import list_ports, list_ports_common

    monkeypatch.setattr(list_ports, "comports", lambda: [list_ports_common.ListPortInfo("/dev/ttyACM7")])
    assert "/dev/ttyACM7" in cli("board", "ports").out
    assert [port["device"] for port in cli("board", "ports", "--json").json["ports"]] == ["/dev/ttyACM7"]
