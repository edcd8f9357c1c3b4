"""Splits the first input of an `ethos-u` operator into the driver's header and the NPU's commands."""

import functools
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from npu_sim.errors import ProgramError
from npu_sim.ethosu.configuration import Configuration, configuration_of
from npu_sim.ethosu.isa import HAS_PAYLOAD, OPCODES, CommandSpec
from npu_sim.ir import RuleError, require

Fields = Mapping[str, Any]
"""A number for each field or, for an enumeration, the choice's name."""

_CONFIGURE, _START, _PADDING = 1, 2, 5
_COP2_STREAM_ENTRY = 1
_COP2_LOCAL_ADDRESSING = 2


class Instruction(NamedTuple):
    offset: int
    """Bytes from the first command, as in Vela's listing and the NPU's QREAD register."""
    code: int
    value: int
    opcode: CommandSpec
    fields: Fields


@dataclass(frozen=True, eq=False)
class Stream:
    configuration: Configuration
    instructions: tuple[Instruction, ...]
    separate_io: bool
    """Inputs and outputs have regions of their own, outside the scratch arena."""


class _Header(NamedTuple):
    configuration_word: int
    start: int
    length: int
    separate_io: bool = False


def stream_error(place: object, offset: int, problem: object) -> ProgramError:
    return ProgramError(f"{place}: command stream offset {offset:#08x} ({offset}): {problem}")


def read_stream(payload: bytes, place: object) -> Stream:
    """`place` starts every message."""
    try:
        header = _read_header(payload)
        configuration = configuration_of(header.configuration_word)
    except RuleError as broken:
        raise ProgramError(f"{place}: driver header: {broken}") from None
    commands = payload[header.start : header.start + header.length]
    if len(commands) < header.length:
        problem = f"the stream is truncated: it ends here, but its header announces {header.length} bytes"
        raise stream_error(place, len(commands), problem)
    return Stream(configuration, tuple(_instructions(commands, configuration, place)), header.separate_io)


@functools.lru_cache(maxsize=1 << 14)
def fields_of(opcode: CommandSpec, value: int) -> Fields:
    return {field.name: field.read(value) for field in opcode.fields}


def _words(payload: bytes, offset: int, count: int) -> tuple[int, ...]:
    require(offset + 4 * count <= len(payload), f"it is truncated at offset {len(payload):#x}")
    return struct.unpack_from(f"<{count}I", payload, offset)


def _read_header(payload: bytes) -> _Header:
    _words(payload, 0, 1)
    readers = {b"COP1": _read_actions, b"COP2": _read_entries}
    require(payload[:4] in readers, f"offset 0x0 must hold COP1 or COP2, not {payload[:4]!r}")
    return readers[payload[:4]](payload)


def _read_actions(payload: bytes) -> _Header:
    """COP1: driver actions, each named by the low byte of its first word."""
    offset, configuration_word = 4, None
    while (action := (word := _words(payload, offset, 1)[0]) & 0xFF) != _START:
        require(action in (_CONFIGURE, _PADDING), f"unknown driver action {action} at offset {offset:#x}")
        if action == _CONFIGURE:
            configuration_word, _version = _words(payload, offset + 4, 2)
            offset += 8
        offset += 4
    if configuration_word is None:
        raise RuleError(f"the commands start at offset {offset + 4:#x} before any configuration is given")
    return _Header(configuration_word, offset + 4, 4 * (word >> 16 | (word & 0xFF00) << 8))


def _read_entries(payload: bytes) -> _Header:
    """COP2: 16 bytes, then an entry whose metadata come before its commands."""
    entry, entry_bytes, metadata_bytes, _, _, _, configuration_word, _, features = _words(payload, 16, 9)
    require(entry == _COP2_STREAM_ENTRY, f"unknown entry type {entry} at offset 0x10")
    length = entry_bytes - 4 - metadata_bytes
    require(
        length >= 0, f"the metadata at offset 0x18 have {metadata_bytes} bytes, their entry {entry_bytes}"
    )
    return _Header(configuration_word, 28 + metadata_bytes, length, bool(features & _COP2_LOCAL_ADDRESSING))


def _instructions(commands: bytes, configuration: Configuration, place: object) -> Iterator[Instruction]:
    opcodes, offset = OPCODES[configuration.family], 0
    words = iter(_words(commands, 0, len(commands) // 4))
    for word in words:
        code, value = word & 0xFFFF, word >> 16
        if code not in opcodes:
            raise stream_error(place, offset, f"unknown command {code:#06x} for {configuration.name}")
        opcode = opcodes[code]
        if code & HAS_PAYLOAD:
            if (payload := next(words, None)) is None:
                raise stream_error(place, offset, f"the stream is truncated: {opcode.name} lacks its payload")
            value |= payload << 16
        try:
            yield Instruction(offset, code, value, opcode, fields_of(opcode, value))
        except RuleError as broken:
            raise stream_error(place, offset, f"{opcode.name}: {broken}") from None
        if opcode.name == "NPU_OP_STOP":
            return
        offset += 8 if code & HAS_PAYLOAD else 4
    raise stream_error(place, offset, "the stream is truncated: it ends without NPU_OP_STOP")
