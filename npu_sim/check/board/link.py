"""A serial port that carries MLPerf Tiny's framing: commands end in %, and replies in m-ready."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import serial
from serial.tools import list_ports as enumeration

from npu_sim.errors import InputError, LinkError

T = TypeVar("T")

# Most firmware, the reference anomaly-detection build, energy builds; then the first again, for a slow boot.
_USUAL_BAUDS = (115200, 921600, 9600, 115200)
_ATTEMPTS = 5
_QUIET_SECONDS = 0.05
_SLOWEST_BYTES_PER_SECOND = 400
_LONGEST_PAUSE_SECONDS = 0.01
_PENDING_BYTES = 1 << 16
_RESTARTED = re.compile("m-init-done|m-timestamp-mode")
# "m-profile-[" holds "e-[", so it is the first mark on a line that counts.
_MESSAGE = re.compile(
    r"(m-(ready|name-|profile-|model-|lap-us-|\[Expecting|load-done|buffer-|warmup-|infer-|results-|npu-"
    r"|arithmetic-|init-done|timestamp-mode)|(?<![A-Za-z])e-\[|Supplied buffer size|Input db has).*"
)


class Fault(Exception):
    """An exchange went wrong in a way that starting again may cure. `waited` is the time lost to silence."""

    def __init__(self, message: str, waited: float = 0) -> None:
        super().__init__(message)
        self.waited = waited


@dataclass(frozen=True)
class SerialPort:
    device: str
    description: str
    hardware: str


def list_ports() -> list[SerialPort]:
    """The serial ports that the operating system knows. Pseudo-terminals are not among them."""
    return [SerialPort(port.device, port.description, port.hwid) for port in sorted(enumeration.comports())]


class SerialLink(contextlib.AbstractContextManager["SerialLink"]):
    """`port` is a device's name or one of pyserial's URLs. Without `baud`, the usual rates are tried."""

    def __init__(self, port: str, baud: int | None, timeout: float, infer_timeout: float) -> None:
        for name, value in {
            "time-out": timeout,
            "inference time-out": infer_timeout,
            "baud rate": baud,
        }.items():
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"the {name} must be above 0, not {value}")
        self.port, self.timeout, self.infer_timeout = port, timeout, infer_timeout
        self.faults: list[str] = []
        """What went wrong and was tried again."""
        self._bauds = (baud,) * len(_USUAL_BAUDS) if baud else _USUAL_BAUDS
        self._pending = b""
        self._heard = b""
        with self._failing("cannot open"):
            self._serial = serial.serial_for_url(port, self._bauds[0], timeout=0, exclusive=True)
            # pyserial's RFC 2217 client refuses a write time-out, and has a network one of its own.
            if not port.lower().startswith("rfc2217:"):
                self._serial.write_timeout = timeout

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            self._serial.close()

    def synchronise(self) -> None:
        """Get the board to wait for a command, with nothing left to read. Takes at most two time-outs."""
        self._heard = b""
        self._drain()
        for baud in self._bauds:
            with self._failing("lost"):
                if self._serial.baudrate != baud:
                    self._serial.baudrate = baud
            if self._greet(2 * self.timeout / len(self._bauds)):
                self._bauds = (baud,) * len(self._bauds)
                return
        raise LinkError(
            f"no answer to name% on {self.port} within {2 * self.timeout:g} s: {self._diagnosis()}"
        )

    def ask(self, command: str, reply_bytes: int = 0, busy_until: str | None = None) -> list[str]:
        """The messages before m-ready. The inference time-out holds until one starts with `busy_until`."""
        unasked = (self._pending + self._read(0)).decode("latin-1")
        self._pending = b""
        if _RESTARTED.search(unasked):
            raise Fault("the board restarted")
        if "m-ready" in unasked:
            raise Fault("the board answered a command twice")
        self._send(command)
        messages: list[str] = []
        if busy_until:
            for message in self._messages(command, self.infer_timeout):
                if message == "m-ready":
                    return messages
                messages.append(message)
                if message.startswith(busy_until):
                    break
        for message in self._messages(command, self.timeout, reply_bytes):
            if message == "m-ready":
                break
            messages.append(message)
        return messages

    def retrying(self, what: str, step: Callable[[], T]) -> T:
        """Do `step`, starting it again after each fault, until attempts or patience run out."""
        attempts, waited = 0, 0.0
        while True:
            try:
                return step()
            except Fault as fault:
                attempts, waited = attempts + 1, waited + fault.waited
                self.faults.append(f"{what}: {fault}")
                if attempts == _ATTEMPTS or waited > max(self.infer_timeout, _ATTEMPTS * self.timeout):
                    raise LinkError(
                        f"{what} failed {attempts} times on {self.port}; the last: {fault}"
                    ) from None
            self.synchronise()

    def _greet(self, seconds: float) -> bool:
        """The first name% may be joined to what an earlier host left unfinished, or be sent during a boot."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._send("name")
            with contextlib.suppress(Fault):
                named = False
                for message in self._messages("name", min(left, seconds / 2)):
                    named |= message.startswith("m-name-")
                    if message == "m-ready":
                        break
                self._drain()
                if named:
                    return True
        return False

    def _diagnosis(self) -> str:
        rates = ", ".join(map(str, dict.fromkeys(self._bauds)))
        if not self._heard:
            return f"the board is silent at {rates} baud"
        if re.search(rb"[^\s\0 -~\x1b]", self._heard):
            return f"it sends unreadable bytes at {rates} baud, which suggests another baud rate"
        return f"it sends {self._heard[-60:].decode()!r}; is its firmware MLPerf Tiny's or npu-sim's agent?"

    def _messages(self, command: str, seconds: float, reply_bytes: int = 0) -> Iterator[str]:
        """Each message as it arrives. Received bytes extend the deadline, but only up to a limit."""
        start = last = time.monotonic()
        received = 0
        while True:
            while b"\n" in self._pending:
                line, _, self._pending = self._pending.partition(b"\n")
                text = line.translate(None, b"\r\0").decode("latin-1").removeprefix(command)
                found = _MESSAGE.search(text)
                if found and _RESTARTED.match(found[0]):
                    raise Fault("the board restarted")
                if found:
                    yield "m-ready" if found[0].startswith("m-ready") else found[0].rstrip()
            earned = min(received, reply_bytes) / _SLOWEST_BYTES_PER_SECOND
            left = min(last, start + earned) + seconds - time.monotonic()
            if left <= 0:
                raise Fault(
                    f"the reply to '{abbreviated(command)}' did not end within {seconds:g} s", seconds
                )
            if data := self._read(left):
                last, received = time.monotonic(), received + len(data)
                self._pending = self._pending[-_PENDING_BYTES - reply_bytes :] + data

    def _drain(self) -> None:
        end = time.monotonic() + self.timeout / 10
        while self._read(_QUIET_SECONDS) and time.monotonic() < end:
            pass
        self._pending = b""

    def _read(self, seconds: float) -> bytes:
        """Wait for a byte, and return all that arrived. It polls, which every pyserial port allows."""
        end, pause = time.monotonic() + seconds, 1e-5
        with self._failing("lost"):
            while not (data := self._serial.read(4096)) and time.monotonic() < end:
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        self._heard = (self._heard + data)[-256:]
        return data

    def _send(self, command: str) -> None:
        with self._failing("lost"):
            self._serial.write(f"{command}%".encode())

    @contextlib.contextmanager
    def _failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        # pyserial lets through what termios and its own URL parsers raise, which share no base class.
        except Exception as cause:
            raise LinkError(f"{verb} {self.port}: {cause}") from cause


def abbreviated(text: str, length: int = 24) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def twice(ask: Callable[[], list[str]]) -> list[str]:
    """Ask twice, since the reply has no checksum. Raises Fault if the two replies differ."""
    first, second = ask(), ask()
    if first != second:
        raise Fault("two replies to the same question differ")
    return first
