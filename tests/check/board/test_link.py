"""No fault of the link may be taken for a mismatch, whichever protocol it hits."""

import itertools
import re
import time

import numpy as np
import pytest

import npu_sim
from npu_sim.check.board.check import check_board
from npu_sim.check.board.results import BoardLostError
from tests.check.board.mocks import AgentFirmware, StockFirmware, Unplug, clean, computing_as, serving, when

QUICK = {"samples": 3, "timeout": 0.4, "infer_timeout": 0.8}


@pytest.fixture
def stock(small):
    return StockFirmware(small, computing_as(small))


@pytest.fixture
def agent(small, agent_library):
    return AgentFirmware(agent_library, small, computing_as(small))


def other_digit(data, at):
    return data[:at] + (b"1" if data[at : at + 1] == b"7" else b"7") + data[at + 1 :]


def sends(change):
    return lambda firmware, command: firmware.receive(change(command))


def replies(change):
    return lambda firmware, command: change(firmware.receive(command))


def restart(firmware, command):
    return firmware.boot()


def restart_afterwards(firmware, command):
    return firmware.receive(command) + firmware.boot()


def restart_unseen(firmware, command):
    firmware.boot()
    return firmware.receive(command)


def silence(firmware, command):
    return b""


def unplug(firmware, command):
    raise Unplug


def changed_result(reply):
    return other_digit(reply, re.search(rb"results-\[-?", reply).end())


STOCK_FAULTS = {
    "a dropped digit": (b"db ", sends(lambda c: c[:5] + c[6:]), 1),
    "two dropped digits": (b"db ", sends(lambda c: c[:5] + c[7:]), 1),
    "two added digits": (b"db ", sends(lambda c: c[:5] + b"0000" + c[5:]), 1),
    "a changed digit": (b"db ", sends(lambda c: other_digit(c, 5)), 1),
    "a dropped terminator": (b"db ", sends(lambda c: c[:-1]), 1),
    "a digit turned terminator": (b"db ", sends(lambda c: c[:7] + b"%" + c[8:]), 1),
    "a size above the limit": (b"db load", sends(lambda c: b"db load 64000%"), 1),
    "a changed run count": (b"infer", sends(lambda c: b"infer 10%"), 1),
    "a changed result": (b"infer", replies(changed_result), 1),
    "a lost m-ready": (b"db ", replies(lambda r: r.replace(b"ready", b"redy")), 2),
    "a lost time stamp": (b"infer", replies(lambda r: r.replace(b"lap", b"lp", 1)), 4),
    "a changed model id": (b"profile", replies(lambda r: r.replace(b"custom", b"ic01")), 0),
    "a restart in a transfer": (b"db ", restart, 6),
    "a restart between commands": (b"db ", restart_afterwards, 3),
    "a restart in an inference": (b"infer", restart, 1),
    "a restart that was not heard": (b"infer", restart_unseen, 1),
    "a restart while timing": (b"infer", restart, 5),
    "a moment's silence": (b"infer", silence, 1),
}
AGENT_FAULTS = {
    "a changed digit": (b"npu put", sends(lambda c: other_digit(c, 20)), 1),
    "a changed first word": (b"npu info", sends(lambda c: b"mpu" + c[3:]), 0),
    "a changed hash": (b"npu info", replies(lambda r: other_digit(r, 20)), 1),
    "a changed output": (b"npu get", replies(lambda r: other_digit(r, 20)), 1),
    "a changed counter": (b"npu run", replies(lambda r: r.replace(b" 250 ", b" 950 ")), 0),
    "a restart after the transfer": (b"npu run", restart_unseen, 1),
    "a restart after the run": (b"npu get", restart, 1),
}


@pytest.mark.parametrize("name", STOCK_FAULTS)
def test_a_stock_board_is_retried_after(name, small, stock):
    prefix, fault, skip = STOCK_FAULTS[name]
    with serving(stock, when(prefix, fault, skip=skip)) as port:
        report = check_board(small, port, **QUICK)
    assert (report.status, len(report.samples), report.latency_ms) == ("match", 3, 1.8)
    assert report.faults
    assert not stock.abuses


@pytest.mark.parametrize("name", AGENT_FAULTS)
def test_an_agent_is_retried_after(name, small, agent):
    prefix, fault, skip = AGENT_FAULTS[name]
    with serving(agent, when(prefix, fault, skip=skip)) as port:
        report = check_board(small, port, **QUICK)
    assert (report.status, report.source, report.latency_ms) == ("match", "npu-sim-agent", 0.25)


@pytest.mark.parametrize(
    "wire",
    [
        lambda firmware, command: command + firmware.receive(command),
        lambda firmware, command: command[:-1] + firmware.receive(command),
        replies(lambda reply: b"[wifi] cache-[on]\r\n\0\0" + reply.replace(b"\r\n", b"\n")),
    ],
    ids=["echo", "echo without the terminator", "chatter and NULs"],
)
@pytest.mark.parametrize("transport", ["pty", "socket"])
def test_noise_around_the_messages_is_no_fault(small, stock, wire, transport):
    stock.receive(b"db 12")
    with serving(stock, wire, transport=transport, greeting=b"\xfe\x00Boot ROM\r\n" + stock.boot()) as port:
        report = check_board(small, port, samples=3)
    assert (report.passed, report.faults) == (True, [])
    assert (report.board["name"], report.board["vendor"]) == ("my-device", "Acme")


def test_a_leftover_command_and_a_slow_boot_are_waited_out(small, stock):
    stock.receive(b"inf")
    with serving(stock, when(b"name", silence, times=3)) as port:
        assert check_board(small, port, **QUICK).passed


def test_an_inference_may_take_longer_than_other_replies(small, stock):
    def slowly(firmware, command):
        time.sleep(1.5)
        return clean(firmware, command)

    with serving(stock, when(b"infer", slowly)) as port:
        assert not check_board(small, port, samples=1, timeout=1, infer_timeout=9).faults


def test_a_digit_that_always_changes_is_a_failed_link(small, stock):
    def wire(firmware, command):
        return firmware.receive(other_digit(command, 5) if len(command) > 60 else command)

    with serving(stock, wire) as port, pytest.raises(BoardLostError, match="read back differs") as caught:
        check_board(small, port, **QUICK)
    assert not caught.value.report.mismatches


def test_a_board_that_never_repeats_itself_is_not_a_mismatch(small):
    counter = itertools.count()
    firmware = StockFirmware(small, lambda inputs: {"logits": np.full(16, next(counter), np.int8)})
    with serving(firmware) as port, pytest.raises(BoardLostError, match="4 different answers"):
        check_board(small, port, **QUICK)


@pytest.mark.parametrize(
    ("fault", "message"), [(silence, "the board is silent"), (unplug, "lost")], ids=["silent", "unplugged"]
)
@pytest.mark.parametrize("transport", ["pty", "socket"])
def test_finished_samples_are_kept(small, stock, fault, message, transport, tmp_path):
    def wire(firmware, command):
        return (fault if firmware.commands.count("results") == 2 else clean)(firmware, command)

    with (
        serving(stock, wire, transport=transport) as port,
        pytest.raises(BoardLostError, match=message) as caught,
    ):
        check_board(small, port, **QUICK, output_dir=tmp_path)
    report = caught.value.report
    assert (report.status, [sample.matches for sample in report.samples]) == ("unfinished", [True, True])
    assert (tmp_path / "board-1/logits.npy").exists()


@pytest.mark.parametrize(
    ("reply", "message"),
    [(b"", "is silent"), (b"\xf8\x80\xfe", "another baud rate"), (b"login: \r\n" * 50, "login:")],
    ids=["silent", "wrong rate", "other firmware"],
)
def test_what_is_no_board_is_described(small, stock, reply, message):
    with (
        serving(stock, lambda firmware, command: reply) as port,
        pytest.raises(npu_sim.LinkError, match=message),
    ):
        check_board(small, port, **QUICK)


def test_a_board_that_never_finishes_an_inference_is_given_up_after_two_waits(small, stock):
    with (
        serving(stock, when(b"infer", silence, times=99)) as port,
        pytest.raises(BoardLostError, match="2 times"),
    ):
        check_board(small, port, timeout=0.2, infer_timeout=1.2)


def test_a_missing_port_is_named(small, tmp_path):
    for port in (str(tmp_path / "ttyNone"), "nonsense://x"):
        with pytest.raises(npu_sim.LinkError, match=f"cannot open {port}"):
            check_board(small, port)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(s, marks=pytest.mark.long) for s in range(3, 40))]
)
@pytest.mark.parametrize("protocol", ["stock", "agent"])
def test_random_damage_is_never_a_mismatch(small, protocol, seed, request):
    rng = np.random.default_rng(seed)

    def damaged(data):
        for at in np.flatnonzero(rng.random(len(data)) < 0.001):
            data = other_digit(data, at) if rng.random() < 0.7 else data[:at] + data[at + 1 :]
        return data

    def wire(firmware, command):
        return damaged(firmware.receive(damaged(command)))

    with serving(request.getfixturevalue(protocol), wire) as port:
        try:
            report = check_board(small, port, **QUICK | {"samples": 6})
        except BoardLostError as error:
            report = error.report
    assert not report.mismatches
