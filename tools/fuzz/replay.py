"""A board that is only a file: its replies, played back one for each command. No port is opened."""

import ctypes
import re
import shutil
import subprocess
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import npu_sim
from npu_sim.check.board.check import check_board
from npu_sim.report.comparison import on_terminal
from tests.check.board import mocks
from tests.support import ROOT

_END = b"m-ready\r\n"
# A recording has no checksums and playing it adds them, so that damage gets past that check.
_CHECKSUM = re.compile(rb" \*[0-9a-f]{8}(?=\r)")
_AGENT_LINE = re.compile(rb"m-npu-[^\r\n]*")


class _Port:
    baudrate = write_timeout = 0

    def __init__(self, answer: Callable[[bytes], bytes]) -> None:
        self._answer, self._waiting = answer, b""

    def write(self, command: bytes) -> None:
        self._waiting += self._answer(command)

    def read(self, size: int) -> bytes:
        data, self._waiting = self._waiting[:size], self._waiting[size:]
        return data

    def close(self) -> None:
        pass


def record(model: npu_sim.Model, folder: Path) -> Iterator[Path]:
    """A sound check of MLPerf Tiny's firmware and, given a C compiler, of the agent."""
    firmwares = {"stock": mocks.StockFirmware(model, mocks.computing_as(model))}
    if shutil.which("gcc"):
        source, library = ROOT / "tools/firmware/agent/npu_agent.c", folder.resolve() / "agent.so"
        subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", library], check=True)
        firmwares["agent"] = mocks.AgentFirmware(ctypes.CDLL(str(library)), model, mocks.computing_as(model))
    for name, firmware in firmwares.items():
        (folder / f"{name}.txt").write_bytes(_CHECKSUM.sub(b"", _replies_of(model, firmware.receive)))
        yield folder / f"{name}.txt"


def check(model: npu_sim.Model, recording: Path) -> None:
    sealed = _AGENT_LINE.sub(
        lambda line: b"%s *%08x" % (line[0], zlib.crc32(line[0])), recording.read_bytes()
    )
    replies = (reply + _END for reply in sealed.split(_END))
    _check(model, lambda command: next(replies, b""))


def _replies_of(model: npu_sim.Model, receive: Callable[[bytes], bytes]) -> bytes:
    replies: list[bytes] = []

    def answer(command: bytes) -> bytes:
        replies.append(receive(command))
        return replies[-1]

    _check(model, answer)
    return b"".join(replies)


def _check(model: npu_sim.Model, answer: Callable[[bytes], bytes]) -> None:
    with mock.patch("serial.serial_for_url", return_value=_Port(answer)):
        on_terminal(check_board(model, "recording", samples=1, timeout=0.1, infer_timeout=0.1))
