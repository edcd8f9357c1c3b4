"""Boards in a thread, on a pseudo-terminal or a local socket, behind a wire that can be made to fail."""

import contextlib
import ctypes
import os
import select
import socket
import threading
import time
import tty

import numpy as np

import npu_sim
from npu_sim.check.board.agent import model_hash


def computing_as(model, arithmetic=None):
    """A board's inference by our own operators, for tests that are about the link."""
    chosen = model.with_arithmetic(arithmetic) if arithmetic else model
    return lambda inputs: npu_sim.evaluate_layers(chosen, inputs)


class StockFirmware:
    """MLPerf Tiny's reference firmware, with its quirks. `abuses` lists what a host must never do."""

    def __init__(self, model, compute, model_id="custom", *, form=None, digits=3, limit=27648, timer=0):
        self.model, self.compute, self.model_id = model, compute, model_id
        self.form = form or {"ic01": "unsigned", "vww01": "unsigned", "ad01": "float32"}.get(model_id, "raw")
        self.digits, self.limit, self.timer = digits, limit, timer
        self.has_timer = True
        self.microseconds = 1800
        self.abuses, self.commands = [], []
        self.boot()

    def boot(self):
        self.command, self.size, self.buffer = b"", 0, bytearray()
        self.results = "m-results-[]"
        return b"m-timestamp-mode-performance\r\nm-lap-us-7\r\nInitialized\r\nm-init-done\r\nm-ready\r\n"

    def receive(self, data):
        *commands, self.command = (self.command + data).split(b"%")
        lines = [
            line for each in commands for line in (*self._answer(each[:80].decode("latin-1")), "m-ready")
        ]
        return "".join(f"{line}\r\n" for line in lines).encode("latin-1")

    def _answer(self, command):
        self.commands.append(command)
        if not command or "\r" in command or "\n" in command or len(command) >= 80:
            self.abuses.append(f"sent {command!r}")
        match [word for word in command.split(" ") if word]:
            case ["name", *_]:
                return ["m-name-my-device-[Acme]"]
            case ["profile", *_]:
                return ["m-profile-[ULPMark for tinyML Firmware V0.0.1]", f"m-model-[{self.model_id}]"]
            case ["db", "load", size] if size.isdigit():
                self.size, self.buffer = int(size), bytearray()
                if self.size > self.limit:
                    return [f"Supplied buffer size {self.size} exceeds maximum of {self.limit}"]
                return [f"m-[Expecting {self.size} bytes]"]
            case ["db", "print"]:
                rows = range(0, len(self.buffer), 8)
                return [*(f"m-buffer-{self.buffer[at : at + 8].hex('-')}" for at in rows), ""]
            case ["db", digits, *_]:
                return self._store(digits)
            case ["infer", *counts] if all(map(str.isdigit, counts)):
                return self._infer(*map(int, counts[:2]))
            case ["results"]:
                return [self.results]
        return [f"e-[Unknown command: {command.partition(' ')[0]}]"]

    def _store(self, digits):
        if len(self.buffer) >= self.size > 0 or self.size > self.limit:
            self.abuses.append("wrote past the buffer")
        if len(digits) % 2:
            return ["e-[Insufficent number of hex digits]"]
        for at in range(0, len(digits), 2):
            if not set(pair := digits[at : at + 2]) <= set("0123456789abcdefABCDEF"):
                return [f"e-[Invalid hex digit '{pair}']"]
            self.buffer.append(int(pair, 16))
            if len(self.buffer) == self.size:
                return ["m-load-done"]
        return []

    def _infer(self, runs=1, warmups=10):
        source = self.model.inputs[0]
        wanted = int(np.prod(source.shape)) * (4 if self.form == "float32" else source.dtype.itemsize)
        short = [f"Input db has {len(self.buffer)} elemented, expected {wanted}"] * (
            len(self.buffer) < wanted
        )
        # A runtime reuses the input's memory, so any run but the first computes on something else.
        data = bytes(self.buffer).ljust(wanted, b"\0")[:wanted] if runs + warmups == 1 else bytes(wanted)
        self.results = f"m-results-[{','.join(map(self._printed, self._values(data)))}]"
        # Printing the first stamp takes 1.5 ms.
        start, self.timer = self.timer, self.timer + 1500 + runs * self.microseconds
        laps = [f"m-lap-us-{each % 2**32}" for each in (start, self.timer)] * self.has_timer
        opening = [f"m-warmup-start-{warmups}", "m-warmup-done", f"m-infer-start-{runs}"]
        return [*short, *opening, *laps, "m-infer-done", self.results]

    def _values(self, data):
        source, result = self.model.inputs[0], self.model.outputs[0]
        if self.form == "float32":
            real = np.frombuffer(data, "<f4")
            codes = np.clip(
                np.round(np.nan_to_num(real) / np.float64(source.scale)) + source.zero_point, -128, 127
            )
        elif self.form == "unsigned":
            codes = np.frombuffer(data, np.uint8).astype(int) - 128
        else:
            codes = np.frombuffer(data, source.dtype)
        output = self.compute({source.name: codes.astype(source.dtype).reshape(source.shape)})[result.name]
        values = (output.ravel().astype(np.float32) - (result.zero_point or 0)) * np.float32(
            result.scale or 1
        )
        if self.model_id != "ad01":
            return values
        with np.errstate(all="ignore"):
            return np.cumsum(np.square(values - real), dtype=np.float32)[-1:] / np.float32(values.size)

    def _printed(self, value):
        truncated = int(value * 1000) / 1000 if self.model_id == "kws01" else value
        return f"{truncated:.{self.digits}f}"


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("role", ctypes.c_int),
        ("type", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_uint32),
        ("name", ctypes.c_char_p),
    )


_CALLBACKS = {
    "write": ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t),
    "infer": ctypes.CFUNCTYPE(ctypes.c_bool),
    "reset": ctypes.CFUNCTYPE(None),
    "microseconds": ctypes.CFUNCTYPE(ctypes.c_uint32),
    "counter": ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint32, ctypes.POINTER(ctypes.c_uint64)),
}


class _Board(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("model_sha256", ctypes.c_char_p),
        ("tensors", ctypes.POINTER(_Tensor)),
        ("tensor_count", ctypes.c_uint32),
        *_CALLBACKS.items(),
    )


class AgentFirmware:
    """The C agent of tools/firmware, as the shared `library`, with Python for its callbacks."""

    def __init__(self, library, model, compute, *, inner=(), sha256=None):
        self._library, self._model, self._compute = library, model, compute
        blank = {each.name: np.zeros(each.shape, each.dtype) for each in model.inputs}
        self.arrays = {
            name: np.zeros_like(value, order="C") for name, value in (blank | compute(blank)).items()
        }
        names = [[each.name for each in model.inputs], [each.name for each in model.outputs], inner]
        listed = [self._described(role, name) for role, group in enumerate(names) for name in group]
        self._tensors = (_Tensor * len(listed))(*listed)
        callbacks = [kind(getattr(self, f"_{name}")) for name, kind in _CALLBACKS.items()]
        digest = (sha256 or model_hash(model)).encode()
        self._board = _Board(b"Acme", digest, self._tensors, len(listed), *callbacks)
        self._agent, self._name = (
            ctypes.create_string_buffer(1024),
            ctypes.create_string_buffer(b"npu_active"),
        )
        self._timer, self.resets, self.abuses = 2**32 - 100, 0, []
        self.boot()

    def boot(self):
        self._said = bytearray()
        for array in self.arrays.values():
            array[...] = 0
        self._library.npu_agent_start(self._agent, ctypes.byref(self._board))
        return bytes(self._said)

    def receive(self, data):
        self._said = bytearray()
        for byte in data:
            self._library.npu_agent_receive(self._agent, ctypes.c_char(byte))
        return bytes(self._said)

    def _described(self, role, name):
        array = self.arrays[name]
        return _Tensor(role, array.dtype.name.encode(), array.ctypes.data, array.nbytes, name.encode())

    def _write(self, text, length):
        self._said += ctypes.string_at(text, length)

    def _infer(self):
        inputs = {each.name: self.arrays[each.name].copy() for each in self._model.inputs}
        for name in inputs:
            self.arrays[name][...] = 1
        for name, value in self._compute(inputs).items():
            self.arrays[name][...] = value
        self._timer += 250
        return True

    def _reset(self):
        self.resets += 1

    def _microseconds(self):
        return self._timer % 2**32

    def _counter(self, index, value):
        value[0] = 5_000_000_000
        return None if index else ctypes.addressof(self._name)


class Unplug(Exception):
    """Raised by a wire to close the port."""


def clean(firmware, command):
    """A wire takes each whole command and returns what reaches the host."""
    return firmware.receive(command)


def when(prefix, fault, *, skip=0, times=1):
    """A wire that acts as `fault` for some of the commands that start with `prefix`."""
    seen = []

    def wire(firmware, command):
        if command.startswith(prefix):
            seen.append(command)
            if skip < len(seen) <= skip + times:
                return fault(firmware, command)
        return clean(firmware, command)

    return wire


@contextlib.contextmanager
def serving(firmware, wire=clean, *, transport="pty", greeting=b""):
    """Gives the port's name."""
    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        port, connect = (_pty if transport == "pty" else _socket)(stack)
        thread = threading.Thread(target=_serve, args=(connect, firmware, wire, greeting, stop))
        thread.start()
        try:
            yield port
        finally:
            stop.set()
            thread.join()
    assert wire is not clean or not firmware.abuses


def _pty(stack):
    master, slave = os.openpty()
    tty.setraw(slave)
    stack.callback(os.close, slave)
    return os.ttyname(slave), lambda stop: master


def _socket(stack):
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

    def connect(stop):
        while not stop.is_set():
            if select.select([server], [], [], 0.02)[0]:
                return server.accept()[0].detach()
        return os.dup(server.fileno())

    return f"socket://127.0.0.1:{server.getsockname()[1]}", connect


def _serve(connect, firmware, wire, greeting, stop):
    descriptor, received, unsent = connect(stop), b"", greeting
    os.set_blocking(descriptor, False)
    with contextlib.suppress(Unplug, OSError):
        while not stop.is_set():
            readable, writable, _ = select.select([descriptor], [descriptor] * bool(unsent), [], 0.02)
            if writable:
                unsent = unsent[os.write(descriptor, unsent) :]
            if readable:
                *commands, received = (received + (data := os.read(descriptor, 4096))).split(b"%")
                unsent += b"".join(wire(firmware, command + b"%") for command in commands)
                time.sleep(0 if data else 0.02)
    os.close(descriptor)
