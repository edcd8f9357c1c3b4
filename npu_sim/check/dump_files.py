"""Reads a tensor that a testbench or a board dumped, as `$readmemh` text or in any tensor file format."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npu_sim import files
from npu_sim.errors import InputError
from npu_sim.formats.tensors.opening import SUFFIXES, open_array
from npu_sim.ir import DType

HEX_SUFFIXES = (".hex", ".mem", ".memh")
DUMP_SUFFIXES = (*HEX_SUFFIXES, *SUFFIXES)
BIT_PATTERNS = {DType.FP16: DType.INT16, DType.FP32: DType.INT32, DType.BOOL: DType.UINT8}
"""Hex and C files hold a float's bits as an integer, so that printing loses no digit."""

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_WORD = re.compile(r"@[0-9a-f]{1,16}|(?:0x(?=[0-9a-f]))?([0-9a-fxz?]{1,32})")


class Dump(NamedTuple):
    values: np.ndarray
    """Flat. Integers are int64, so that one outside its type is seen as it was written."""
    unknown: np.ndarray
    """True where a word had an x or z digit."""


def read_dump(path: Path, dtype: DType, size: int) -> Dump:
    """Exactly `size` values. More or fewer are a damaged dump, and say nothing about the design."""
    suffix = path.suffix.lower()
    holds_bits = suffix in (*HEX_SUFFIXES, ".h")
    held = BIT_PATTERNS.get(dtype, dtype) if holds_bits else dtype
    values, unknown = _read_hex(path, held, size) if suffix in HEX_SUFFIXES else _read_array(path, held, size)
    if dtype.is_float and holds_bits:
        values = values.astype(held.numpy).view(dtype.numpy)
    return Dump(values, unknown)


def _read_array(path: Path, dtype: DType, size: int) -> Dump:
    stored = open_array(path, path.stem, dtype)
    _require_count(path, stored.size, size)
    values = next(stored.pieces(size))
    if dtype.is_float:
        return Dump(values, np.zeros(size, bool))
    if values.dtype.kind == "f":
        raise InputError(f"{path} must hold {dtype} codes, not {values.dtype} values")
    if values.dtype.kind == "u" and values.itemsize == dtype.numpy.itemsize and dtype.is_integer:
        values = values.astype(dtype.numpy)
    return Dump(values.astype(np.int64), np.zeros(size, bool))


def _read_hex(path: Path, dtype: DType, size: int) -> Dump:
    words = _hex_words(path)
    _require_count(path, len(words), size)
    first = min(words)
    if gaps := [at for at in range(first, first + size) if at not in words]:
        raise InputError(f"{path} has no word at @{gaps[0]:x}")
    ordered = [words[at] for at in range(first, first + size)]
    # A simulator pads each word to its register, which may be narrower or wider than the tensor's type.
    is_padded = len(set(map(len, ordered))) == 1 and any(len(w) > 1 and w[0] == "0" for w in ordered)
    bits = min(4 * len(ordered[0]), dtype.bits) if is_padded else dtype.bits
    unknown = [bool(word.strip("0123456789abcdef")) for word in ordered]
    numbers = [0 if bad else _number(word, bits, dtype) for word, bad in zip(ordered, unknown, strict=True)]
    return Dump(np.array(numbers, np.int64), np.array(unknown))


def _hex_words(path: Path) -> dict[int, str]:
    """By address, as `$readmemh` would place them."""
    text = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), files.read_text(path))
    words: dict[int, str] = {}
    address = 0
    for number, line in enumerate(text.lower().replace("_", "").splitlines(), start=1):
        for word in line.split():
            if not (match := _WORD.fullmatch(word)):
                raise InputError(f"{path}, line {number}: '{word[:40]}' is not a hexadecimal word")
            if match[1]:
                words[address] = match[1]
            address = address + 1 if match[1] else int(word[1:], 16)
    return words


def _number(word: str, bits: int, dtype: DType) -> int:
    """Two's complement in `bits` or, if it has more, in the word's own width."""
    value = int(word, 16)
    width = 4 * len(word) if value >> bits else bits
    if value >> (width - 1) and not dtype.is_unsigned:
        value -= 1 << width
    return min(max(value, -(1 << 63)), (1 << 63) - 1)


def _require_count(path: Path, found: int, size: int) -> None:
    if found != size:
        advice = "; did the simulation stop early?" if found < size else ""
        raise InputError(f"{path} must hold {size:,} values, but has {found:,}{advice}")
