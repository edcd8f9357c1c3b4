"""Seeded ways to damage a file."""

import random
import re
import struct
from collections.abc import Callable

EDGES = (0, 1, 2, 3, 7, 255, 4096, 8191, 65535, 1 << 20, 1 << 26, 1 << 30, (1 << 31) - 1, -1, -5, -(1 << 31))
_ODD_NUMBERS = (*map(str, EDGES), "nan", "inf", "1e999", "1e-45", "0.5", "9" * 19, "9" * 30, "9" * 5000, "")
_NUMBER = re.compile(rb"-?\d+(\.\d+)?")
_WORD = re.compile(rb"[A-Za-z_]\w+")


def damaged(content: bytes, rng: random.Random) -> bytes:
    is_text = content.isascii() and b"\0" not in content
    ways = (_truncate, _change_bytes, _flip_bit, *(_TEXT_WAYS if is_text else _BINARY_WAYS))
    return bytes(rng.choice(ways)(bytearray(content), rng))


def _truncate(data: bytearray, rng: random.Random) -> bytearray:
    return data[: rng.randrange(len(data))]


def _change_bytes(data: bytearray, rng: random.Random) -> bytearray:
    for _ in range(rng.choice((1, 1, 2, 4, 16))):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return data


def _flip_bit(data: bytearray, rng: random.Random) -> bytearray:
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return data


def _change_small_byte(data: bytearray, rng: random.Random) -> bytearray:
    """Weights are most of a file. Bytes near zeros are likelier to be its structure."""
    near = data.find(0, rng.randrange(len(data))) + rng.randrange(-3, 2)
    data[near % len(data)] = rng.choice((0, 1, 2, 3, 16, 127, 128, 255, rng.randrange(256)))
    return data


def _change_field(data: bytearray, rng: random.Random) -> bytearray:
    """Replaces a small 32-bit number: once or, so that shapes still agree, wherever it stands."""
    fields = [at for at in range(0, len(data) - 3, 4) if data[at] and not any(data[at + 1 : at + 4])]
    if not fields:
        return _change_small_byte(data, rng)
    chosen, value = rng.choice(fields), struct.pack("<i", rng.choice(EDGES))
    for at in [at for at in fields if data[at] == data[chosen]] if rng.random() < 0.3 else [chosen]:
        data[at : at + 4] = value
    return data


def _change_number(data: bytearray, rng: random.Random) -> bytearray:
    return _replace(_NUMBER, data, rng.choice(_ODD_NUMBERS).encode(), rng)


def _change_word(data: bytearray, rng: random.Random) -> bytearray:
    return _replace(_WORD, data, bytes(rng.choice(_WORD.findall(data) or [b"x"])), rng)


def _replace(pattern: re.Pattern[bytes], data: bytearray, new: bytes, rng: random.Random) -> bytearray:
    """Once, or wherever the same text stands."""
    matches = list(pattern.finditer(bytes(data)))
    if not matches:
        return data + new
    chosen = rng.choice(matches)
    same = [match for match in matches if match[0] == chosen[0]] if rng.random() < 0.3 else [chosen]
    for match in reversed(same[:100]):
        data[match.start() : match.end()] = new
    return data


def _repeat_or_drop_line(data: bytearray, rng: random.Random) -> bytearray:
    lines = data.splitlines(keepends=True)
    lines[rng.randrange(len(lines))] *= rng.choice((0, 0, 2))
    return bytearray().join(lines)


_Way = Callable[[bytearray, random.Random], bytearray]
_BINARY_WAYS: tuple[_Way, ...] = (_change_small_byte, _change_small_byte, _change_field, _change_field)
_TEXT_WAYS: tuple[_Way, ...] = (_change_number, _change_number, _change_word, _repeat_or_drop_line)
