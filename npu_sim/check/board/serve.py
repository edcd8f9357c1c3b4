#!/usr/bin/env python3
"""The agent for Linux boards: runs a .tflite file, and answers `npu-sim board check`.

Copy this one file to the board. It needs Python 3.8, NumPy, and LiteRT or tflite-runtime, so it imports
nothing of npu-sim. docs/board-protocol.md specifies the protocol.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import hashlib
import importlib
import ipaddress
import math
import os
import re
import select
import socket
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

DEFAULT_PORT = "socket://127.0.0.1:7650"
DEFAULT_BAUD = 115200
PROFILE = "npu-sim agent for Linux"

_VERSION = 1
_LONGEST_COMMAND = 512
_MOST_CONNECTIONS = 16
_SEND_SECONDS = 5
_RESOLVERS = {
    "reference": "BUILTIN_REF",
    "optimised": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "xnnpack": "AUTO",
}
# The runtimes, in order of preference, each with npu-sim's name for the way in which its kernels round.
_ARITHMETICS = {
    "ai_edge_litert": {
        "reference": "litert-reference",
        "optimised": "litert-optimised",
        "xnnpack": "xnnpack",
    },
    "tflite_runtime": {"reference": "tflm"},
}


class ServeError(Exception):
    """The model, the runtime or the port cannot be used."""


class _RefusalError(Exception):
    """A command cannot be carried out. The host is told why, and the agent goes on."""


class ServedTensor(NamedTuple):
    role: str
    number: int
    """Its index in the file."""
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ServedModel:
    """A model in the board's runtime. Each of `delegate_options` is KEY=VALUE."""

    def __init__(
        self,
        content: bytes,
        kernels: str = "reference",
        delegate: str | None = None,
        delegate_options: Sequence[str] = (),
    ) -> None:
        if kernels not in _RESOLVERS:
            raise ServeError(f"the kernels must be one of {', '.join(_RESOLVERS)}, not '{kernels}'")
        if content[4:8] != b"TFL3":
            raise ServeError("the model is not a .tflite file, and the board's runtime takes no other")
        self._content = content
        package, self._runtime = _import_runtime()
        self._kernels = kernels
        self._delegates = _load_delegates(self._runtime, delegate, delegate_options)
        # A delegate keeps its inner tensors to itself, and XNNPACK is one.
        self._shows_inner = not delegate and kernels != "xnnpack"
        try:
            self._interpreter = self._new_interpreter()
        except (ValueError, RuntimeError) as cause:
            advice = ". A file that Vela compiled needs the NPU's --delegate" * ("ethos-u" in str(cause))
            raise ServeError(
                f"{package} cannot run the model: {_one_line(cause).rstrip('.')}{advice}"
            ) from cause
        self._warm_up()
        details = self._interpreter.get_tensor_details()
        self._has_resources = any(each["dtype"] is np.object_ for each in details)
        self.tensors = self._listed(details)
        self.sha256 = hashlib.sha256(self._content).hexdigest()
        self.arithmetic = None if delegate else _ARITHMETICS[package].get(kernels)
        version = getattr(sys.modules[package], "__version__", "")
        self.description = f"{package} {version}".strip() + f", {kernels} kernels"
        if delegate:
            self.description += f", delegate {Path(delegate).name}"

    def run(self, inputs: Sequence[bytearray]) -> tuple[list[bytes], int]:
        """Run once from the initial state. Returns every listed tensor's bytes, and the microseconds."""
        if self._has_resources:
            # The runtime has no call that resets resource variables.
            self._interpreter = self._new_interpreter()
        self._interpreter.reset_all_variables()
        for position, data in enumerate(inputs):
            tensor = self.tensors[position]
            self._interpreter.set_tensor(
                tensor.number, np.frombuffer(data, tensor.dtype).reshape(tensor.shape)
            )
        start = time.perf_counter()
        self._interpreter.invoke()
        microseconds = math.ceil((time.perf_counter() - start) * 1e6)
        made = [self._interpreter.get_tensor(each.number).tobytes() for each in self.tensors[len(inputs) :]]
        return [*map(bytes, inputs), *made], microseconds

    def _new_interpreter(self) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*experimental_preserve_all_tensors")
            interpreter = self._runtime.Interpreter(
                model_content=self._content,
                experimental_delegates=self._delegates,
                experimental_op_resolver_type=self._runtime.OpResolverType[_RESOLVERS[self._kernels]],
                experimental_preserve_all_tensors=self._shows_inner,
            )
        interpreter.allocate_tensors()
        return interpreter

    def _warm_up(self) -> None:
        """A first run is slow, and settles the shapes. It may fail, since a model need not accept zeros."""
        with contextlib.suppress(ValueError, RuntimeError):
            for each in self._interpreter.get_input_details():
                self._interpreter.set_tensor(each["index"], np.zeros(each["shape"], each["dtype"]))
            self._interpreter.invoke()

    def _listed(self, details: Sequence[dict[str, Any]]) -> list[ServedTensor]:
        """The inputs, the outputs, and the layers' results that a host can tell by their names."""
        interpreter = self._interpreter
        ends = [_served("input", each) for each in interpreter.get_input_details()]
        ends += [_served("output", each) for each in interpreter.get_output_details()]
        if unfit := [each for each in ends if each.dtype.kind not in "biuf"]:
            raise ServeError(f"the {unfit[0].role} '{unfit[0].name}' does not hold numbers")
        # The runtimes list their layers only through this private method.
        layers: Any = getattr(interpreter, "_get_ops_details", list)() if self._shows_inner else []
        made = {int(index) for layer in layers for index in layer["outputs"]} - {each.number for each in ends}
        names = collections.Counter(each["name"] for each in details)
        inner = [
            _served("inner", each) for each in details if each["index"] in made and names[each["name"]] == 1
        ]
        return ends + [each for each in inner if each.name and each.size and each.dtype.kind in "biuf"]


def _served(role: str, details: dict[str, Any]) -> ServedTensor:
    name = details["name"] if details["name"].isprintable() else ""
    return ServedTensor(
        role, details["index"], name, np.dtype(details["dtype"]), tuple(details["shape"].tolist())
    )


def _read_model(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as cause:
        raise ServeError(f"cannot read {path}: {cause.strerror}") from cause


def _import_runtime() -> tuple[str, Any]:
    failures = []
    for package in _ARITHMETICS:
        try:
            return package, importlib.import_module(f"{package}.interpreter")
        except ImportError as cause:
            failures.append(_one_line(cause))
    raise ServeError(f"this Python has neither LiteRT nor tflite-runtime: {'; '.join(failures)}")


def _load_delegates(runtime: Any, library: str | None, options: Sequence[str]) -> list[Any]:
    if wrong := [each for each in options if not re.match("[^=]+=", each)]:
        raise ServeError(f"a delegate's option is KEY=VALUE, not '{wrong[0]}'")
    if not library:
        if options:
            raise ServeError("--delegate-option needs --delegate")
        return []
    # The loader does not look for a bare name in the working directory.
    found = str(Path(library).absolute()) if Path(library).is_file() else library
    # The destructor of a delegate that failed to load raises too, which would print a traceback.
    hook, sys.unraisablehook = sys.unraisablehook, lambda unraisable: None
    try:
        return [runtime.load_delegate(found, dict(each.split("=", 1) for each in options))]
    except (OSError, ValueError, AttributeError) as cause:
        reason = _one_line(cause)
    finally:
        sys.unraisablehook = hook
    raise ServeError(f"cannot load the delegate {library}: {reason}")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


class AgentSession:
    """One host's side of the conversation: its unfinished command, its inputs and its results."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._pending = b""
        self._inputs = [bytearray(each.size) for each in model.tensors if each.role == "input"]
        self._results: list[bytes] | None = None

    def receive(self, data: bytes) -> Iterator[bytes]:
        """The reply to each command that `data` completes. One too long is cut, and fails its checksum."""
        *commands, rest = (self._pending + data).split(b"%")
        self._pending = rest[:_LONGEST_COMMAND]
        for command in commands:
            lines = self._answer(command[:_LONGEST_COMMAND].decode("ascii", "replace"))
            yield "".join(f"{line}\r\n" for line in (*lines, "m-ready")).encode(errors="replace")

    def _answer(self, command: str) -> list[str]:
        model = self._model
        if command == "name":
            return ["m-name-dut-[Linux]"]
        if command == "profile":
            stated = [f"m-arithmetic-[{model.arithmetic}]"] if model.arithmetic else []
            return [f"m-profile-[{PROFILE}: {model.description}]", *stated]
        if not command.startswith("npu "):
            return ["e-[Unknown command]"]
        try:
            text = command.rpartition(" *")[0]
            if command != _sealed(text):
                raise _RefusalError("bad checksum")
            lines = self._carry_out(text[len("npu ") :])
        except _RefusalError as refusal:
            lines = [f"refused {refusal}"]
        return [_sealed(f"m-npu-{line}") for line in lines]

    def _carry_out(self, command: str) -> list[str]:
        handlers: dict[str, Callable[..., list[str]]] = {
            r"info": self._info,
            r"tensor (\d+)": self._describe,
            r"put (\d+) (\d+) ((?:[0-9a-f]{2})*)": self._put,
            r"run ([0-9a-f]{1,8})": self._run,
            r"get (\d+) (\d+) (\d+)": self._get,
        }
        for pattern, handler in handlers.items():
            if found := re.fullmatch(pattern, command):
                return handler(*found.groups())
        raise _RefusalError("unknown command")

    def _info(self) -> list[str]:
        return [f"info {_VERSION} {self._model.sha256} {len(self._model.tensors)} {_LONGEST_COMMAND}"]

    def _describe(self, index: str) -> list[str]:
        tensor = self._tensor(index)
        return [f"tensor {index} {tensor.role} {tensor.dtype.name} {tensor.size} {tensor.name}"]

    def _put(self, index: str, offset: str, digits: str) -> list[str]:
        if int(index) >= len(self._inputs):
            raise _RefusalError("no such input")
        self._inputs[int(index)][self._span(index, offset, len(digits) // 2)] = bytes.fromhex(digits)
        self._results = None
        return [f"put {index} {offset}"]

    def _run(self, checksum: str) -> list[str]:
        if int(checksum, 16) != zlib.crc32(b"".join(self._inputs)):
            raise _RefusalError("the inputs differ")
        self._results = None
        try:
            self._results, microseconds = self._model.run(self._inputs)
        except (ValueError, RuntimeError, MemoryError) as cause:
            raise _RefusalError(f"the inference failed: {_one_line(cause)}") from cause
        return [f"counter microseconds {microseconds}", "ran"]

    def _get(self, index: str, offset: str, length: str) -> list[str]:
        span = self._span(index, offset, int(length))
        if self._results is None:
            raise _RefusalError("nothing has run")
        data = self._results[int(index)]
        if len(data) != self._tensor(index).size:
            raise _RefusalError("the tensor's size depends on the data")
        return [f"data {index} {offset} {data[span].hex()}"]

    def _tensor(self, index: str) -> ServedTensor:
        if int(index) >= len(self._model.tensors):
            raise _RefusalError("no such tensor")
        return self._model.tensors[int(index)]

    def _span(self, index: str, offset: str, length: int) -> slice:
        if int(offset) + length > self._tensor(index).size:
            raise _RefusalError("outside the tensor")
        return slice(int(offset), int(offset) + length)


def _sealed(text: str) -> str:
    return f"{text} *{zlib.crc32(text.encode(errors='replace')):08x}"


def serve(model: ServedModel, port: str = DEFAULT_PORT, baud: int = DEFAULT_BAUD) -> None:
    """Answer on `port` until interrupted: a device, `pty` for a new one, or [socket://][HOST:]NUMBER."""
    address = re.fullmatch(r"(?:socket://)?(?:\[?([^/]*?)\]?:)?([0-9]+)", port)
    if "://" in port and not address:
        raise ServeError(f"the port must be a device, pty, or socket://HOST:NUMBER, not '{port}'")
    try:
        if address:
            _serve_socket(model, address[1] or "127.0.0.1", int(address[2]))
        else:
            _serve_terminal(model, port, baud)
    except OSError as cause:
        raise ServeError(f"cannot serve on {port}: {cause.strerror or cause}") from cause


def _announce(model: ServedModel, port: str) -> None:
    print(f"Serving on {port} with {model.description}. Stop with Ctrl-C.", flush=True)


def _serve_socket(model: ServedModel, host: str, number: int) -> None:
    """All hosts are served from one thread, which some delegates need, and a silent one blocks no other."""
    if number > 65535:
        raise ServeError(f"a socket's number is at most 65535, not {number}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, number), family=family) as listener:
        host, number = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            print(
                "warning: there is no password, so whoever reaches this port can run the model",
                file=sys.stderr,
            )
        _announce(model, f"socket://[{host}]:{number}" if ":" in host else f"socket://{host}:{number}")
        sessions: dict[socket.socket, AgentSession] = {}  # The one that was silent longest comes first.
        try:
            while True:
                ready = select.select([*sessions, listener], [], [])[0]
                for connection in (each for each in ready if each is not listener):
                    session = sessions.pop(connection)
                    if _exchange(connection, session):
                        sessions[connection] = session
                    else:
                        connection.close()
                if listener in ready:
                    with contextlib.suppress(ConnectionError):
                        sessions[listener.accept()[0]] = AgentSession(model)
                if len(sessions) > _MOST_CONNECTIONS:
                    oldest = next(iter(sessions))
                    del sessions[oldest]
                    oldest.close()
        finally:
            for connection in sessions:
                connection.close()


def _exchange(connection: socket.socket, session: AgentSession) -> bool:
    """False if the host has gone, or does not read its replies."""
    try:
        connection.settimeout(_SEND_SECONDS)
        data = connection.recv(4096)
        for reply in session.receive(data):
            connection.sendall(reply)
    except OSError:
        return False
    return bool(data)


def _serve_terminal(model: ServedModel, port: str, baud: int) -> None:
    with contextlib.ExitStack() as stack:
        if os.name != "posix":
            raise ServeError("this system can serve only on a socket")
        if port == "pty":
            # The far end stays open here too, so that one host can follow another.
            line, terminal = os.openpty()
            stack.callback(os.close, terminal)
            port = os.ttyname(terminal)
        else:
            # A blocking open would wait for a carrier.
            line = terminal = os.open(port, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        stack.callback(os.close, line)
        if not os.isatty(terminal):
            raise ServeError(f"{port} is not a serial port")
        stack.enter_context(_raw(terminal, baud))
        os.set_blocking(line, True)
        _announce(model, port)
        session = AgentSession(model)
        while data := os.read(line, 4096):
            for reply in session.receive(data):
                while reply:
                    reply = reply[os.write(line, reply) :]
        raise ServeError(f"{port} was disconnected")


@contextlib.contextmanager
def _raw(terminal: int, baud: int) -> Iterator[None]:
    """8N1 with no flow control, echo or translation. The former settings come back afterwards."""
    import termios

    speed = getattr(termios, f"B{baud}", None)
    if not speed:
        raise ServeError(f"this system has no baud rate {baud}")
    former = termios.tcgetattr(terminal)
    characters = list(former[-1])
    characters[termios.VMIN], characters[termios.VTIME] = 1, 0
    control = termios.CS8 | termios.CREAD | termios.CLOCAL
    try:
        termios.tcsetattr(terminal, termios.TCSAFLUSH, [0, 0, control, 0, speed, speed, characters])
    except termios.error as cause:
        raise OSError(*cause.args) from cause
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(terminal, termios.TCSANOW, former)


def main() -> int:
    parser = argparse.ArgumentParser(description="Run a .tflite file, and answer `npu-sim board check`.")
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    add("--port", default=DEFAULT_PORT, help="a device, pty, NUMBER or socket://HOST:NUMBER (%(default)s)")
    add("--baud", type=int, default=DEFAULT_BAUD, metavar="RATE", help="of a device (%(default)s)")
    add("--kernels", choices=_RESOLVERS, default="reference", help="for layers on the CPU (%(default)s)")
    add("--delegate", metavar="LIBRARY", help="such as /usr/lib/libethosu_delegate.so")
    add("--delegate-option", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    try:
        model = ServedModel(_read_model(given.model), given.kernels, given.delegate, given.delegate_option)
        serve(model, given.port, given.baud)
    except ServeError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        pass
    return 0


if __name__ == "__main__":
    sys.exit(main())
