"""Numbers written as text: CSV, C arrays and TOSA's JSON tensors."""

import csv
import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from npu_sim import files, limits
from npu_sim.errors import InputError
from npu_sim.formats.tensors.stored import StoredArray, in_memory
from npu_sim.ir import DType

_NUMBER = re.compile(
    r"[+-]?(0x[0-9a-f]+|(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.IGNORECASE | re.ASCII
)
_LONGEST_NUMBER = 100
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
"""A number such as 1,234, whose separator may mark decimals or thousands."""
_DECIMAL_COMMA = re.compile(r"[+-]?\d+(,\d+(e[+-]?\d+)?)?", re.IGNORECASE)
_NOT_TWO_NUMBERS = re.compile(r"^-0,|,0\d")
"""Cells such as -0 or 05 are parts of a number that was split at a comma, not integers."""
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]$)")
"""A comment starts with #, but a spreadsheet's error, such as #DIV/0!, is not one."""
_C_NOISE = re.compile(r"/\*.*?(?:\*/|\Z)|//[^\n]*|^[ \t]*#(?!define)[^\n]*", re.DOTALL | re.MULTILINE)
_C_ARRAY = re.compile(
    r"\b(\w+)\s*(?:\[[^\][]*\]\s*)+[^=;{}[\]]*=\s*\{([^;]*)\}|#define\s+(\w+)[\s\\]+\{([^;#]*)\}"
)
_C_BYTES = re.compile(r"\b(char|uint8_t)\b[^;{}]*$")
_C_OCTAL = re.compile(r"[+-]?0[0-7]{1,22}")
_C_SUFFIX = re.compile(r"(?<=[0-9a-f])[ul]+$|(?<=[\d.])f$", re.IGNORECASE)
_TWO_COLUMNS = (
    "from line {line} it could be two columns, or one with decimal commas. "
    "Write its numbers with a decimal point"
)
_NUMBERED_HEADER = (
    "line {line} counts from 0 to {last}, like the header that pandas writes. "
    "Save with header=False, or write the first value as 0.0 if the line is data"
)


def table_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line number. Semicolons or tabs, if any, separate the cells."""
    lines = _lines(path)
    return _rows(path, lines, _delimiter(lines))


def _lines(path: Path) -> dict[int, str]:
    """The lines by their numbers, without blank lines and comments."""
    numbered = enumerate(_read(path).splitlines(), start=1)
    return {number: line for number, line in numbered if line.strip() and not _is_comment(line)}


def _is_comment(line: str) -> bool:
    return bool(_COMMENT.match(re.split(r"[,;\t]", line, maxsplit=1)[0].strip(' "')))


def _delimiter(lines: dict[int, str]) -> str:
    text = "\n".join(lines.values())
    return ";" if ";" in text else "\t" if re.search(r"[^,\s] *\t", text) else ","


def _rows(path: Path, lines: dict[int, str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines.items():
        quoted = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        try:
            # The csv module limits a cell's length, and a row of numbers parted by spaces is one cell.
            cells = [cell.strip() for cell in (next(quoted) if '"' in line else line.split(delimiter))]
        except csv.Error as cause:
            raise InputError(f"{path}, line {number}: {cause}") from cause
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def read_csv(path: Path, dtype: DType | None) -> StoredArray:
    """Every number, row by row. Rows of words before the first number are titles.

    `dtype` is the type of the quantised values in the file, or None if it holds real values.
    """
    lines = {number: line.replace("\N{MINUS SIGN}", "-") for number, line in _lines(path).items()}
    header, rows = _header_and_body(_rows(path, lines, _delimiter(lines)))
    ambiguity = ""
    texts = [lines[number].strip() for number in rows]
    # A single column has no delimiter to show that its commas are decimal ones.
    if all(map(_DECIMAL_COMMA.fullmatch, texts)) and any("," in text for text in texts):
        if any(map(_NOT_TWO_NUMBERS.search, texts)):
            rows = {number: [text] for number, text in zip(rows, texts, strict=True)}
        elif len(header) < 2 and (dtype is None or dtype.is_float):
            ambiguity = _TWO_COLUMNS.format(line=min(rows))
    counts_rows = len(rows) > 1 and any(_counts([row[0] for row in rows.values()], start) for start in (0, 1))
    if len(header) > 1 and header[0] in ("", "Unnamed: 0") and (counts_rows or len(rows) == 1):
        # pandas and R write an index column, and leave its header empty.
        rows = {number: row[1:] for number, row in rows.items()}
    elif counts_rows and len(header) > 1 and header[0].lower() in ("id", "index"):
        ambiguity = (
            f"its first column, '{header[0]}', looks like row numbers. Delete it, or rename it if it is data"
        )
    elif not header and len(rows) > 1 and len(first := rows[min(rows)]) > 1 and _counts(first, 0):
        ambiguity = _NUMBERED_HEADER.format(line=min(rows), last=first[-1])
    numbers = [_cell(word, dtype, f"{path}, line {number}") for number, row in rows.items() for word in row]
    lengths = set(map(len, rows.values()))
    stored = in_memory(str(path), _array(numbers, path, dtype), has_shape=False)
    return replace(stored, ambiguity=ambiguity, row_length=lengths.pop() if len(lengths) == 1 else None)


def _header_and_body(rows: Iterator[tuple[int, list[str]]]) -> tuple[list[str], dict[int, list[str]]]:
    """The last row of titles, and the words of each row below it."""
    header: list[str] = []
    body: dict[int, list[str]] = {}
    for number, cells in rows:
        # Spaces separate numbers only where nothing else does; otherwise 3 000 would pass for two.
        words = cells if len(cells) > 1 else cells[0].split()
        is_indexed_header = len(cells) > 1 and not cells[0] and _counts(cells[1:], 0)
        if not body and (is_indexed_header or _is_title(cells, words)):
            header = cells
        else:
            body[number] = words
    return header, body


def _counts(words: list[str], start: int) -> bool:
    return all(word == str(number) for number, word in enumerate(words, start))


def _cell(word: str, dtype: DType | None, place: str) -> int | float:
    if (thousands := THOUSANDS.fullmatch(word)) and (thousands[1] == "," or (dtype and dtype.is_integer)):
        raise InputError(
            f"{place}: '{word}' could hold a decimal or a thousands separator; "
            "write numbers with a decimal point and no grouping"
        )
    pointed = word.replace(",", ".")
    return _number(pointed if _NUMBER.fullmatch(pointed) else word, dtype, place)


def _is_title(cells: list[str], words: list[str]) -> bool:
    """A first row of data with one bad value must not pass for a title, and so be dropped."""
    numeric = [bool(_NUMBER.fullmatch(word.replace(",", "."))) or word.isdigit() for word in words]
    return not (any(numeric) if len(cells) > 1 else numeric[0] or 2 * sum(numeric) > len(words))


def read_c_array(path: Path, name: str, dtype: DType | None) -> np.ndarray:
    """The file's only array, or the one called `name`. Hexadecimal bytes, as from xxd, are a memory image."""
    text = _C_NOISE.sub(" ", "\n".join(_read(path).splitlines()))
    arrays = {match[1] or match[3]: match for match in _C_ARRAY.finditer(text)}
    match = arrays.get(re.sub(r"\W", "_", name)) or (
        next(iter(arrays.values())) if len(arrays) == 1 else None
    )
    if match is None and (arrays or "{" in text):
        raise InputError(f"{path} must hold one array, or one named like input '{name}', not {list(arrays)}")
    words = re.findall(r"[^\s,{}\\]+", (match[2] or match[4] or "") if match else text)
    in_hex = [word.lower().startswith("0x") for word in words]
    if match and words and all(in_hex) and _C_BYTES.search(text[max(match.start() - 200, 0) : match.start()]):
        image = _array([_number(word, DType.UINT8, str(path)) for word in words], path, DType.UINT8)
        return np.frombuffer(image.astype(np.uint8).tobytes(), raw_type(image.size, dtype, str(path)))
    bare = [
        word.rstrip("uUlL") if is_hex else _C_SUFFIX.sub("", word)
        for word, is_hex in zip(words, in_hex, strict=True)
    ]
    numbers = [int(word, 8) if _C_OCTAL.fullmatch(word) else _number(word, dtype, str(path)) for word in bare]
    return _array(numbers, path, dtype)


def raw_type(length: int, dtype: DType | None, place: str) -> np.dtype:
    """How a memory image is read: in the tensor's own type, or as float32 if it holds real values."""
    element = (dtype or DType.FP32).numpy.newbyteorder("<")
    if length % element.itemsize:
        raise InputError(
            f"{place} has {length:,} bytes, which is not a whole number of {element.name} values"
        )
    return element


def read_tosa_json(path: Path) -> np.ndarray:
    """An object with a NumPy `type` and nested `data`, as Arm's tools write it."""
    try:
        stored = json.loads(_read(path))
        dtype = np.dtype(str(stored["type"]))
        if dtype.kind not in "biuf":
            raise ValueError(f"its type is {stored['type']}")
        with np.errstate(over="ignore"):
            values = np.array(stored["data"], dtype)
        # NumPy would make NaN of null, and drop a fraction.
        given = np.array(stored["data"], object)
        if (unfit := np.equal(given, np.array(None)) if dtype.kind == "f" else given != values).any():
            raise ValueError(f"{json.dumps(given[unfit][0])} is no value of {dtype}")
        return values
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError, SyntaxError) as cause:
        raise InputError(f"{path} is not a JSON tensor with 'type' and 'data': {cause}") from cause


def _read(path: Path) -> str:
    if path.is_file():
        limits.check_limit(f"the size of {path} in bytes", path.stat().st_size, limits.TEXT_TENSOR_BYTES)
    return files.read_text(path)


def _number(word: str, dtype: DType | None, place: str) -> int | float:
    if len(word) > _LONGEST_NUMBER or not _NUMBER.fullmatch(word):
        raise InputError(f"{place}: '{word[:40]}' is not a number" if word else f"{place}: a cell is empty")
    if "x" not in word.lower():
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    value = int(word, 16)
    # For a signed type, a hexadecimal number is a two's complement bit pattern.
    is_negative = dtype and dtype.is_integer and dtype.range[1] < value < 1 << dtype.bits
    return value - (1 << dtype.bits) if dtype and is_negative else value


def _array(numbers: list[int | float], path: Path, dtype: DType | None) -> np.ndarray:
    """Text has no types, so a whole number written as 3.0 is accepted for an integer tensor."""
    if dtype and not dtype.is_float and (odd := [n for n in numbers if not math.isfinite(n)]):
        raise InputError(f"{path} holds {odd[0]}, which is no value of {dtype}")
    if dtype is None or dtype.is_float or not all(isinstance(n, int) or n.is_integer() for n in numbers):
        return np.array(numbers, np.float64)
    try:
        return np.array([int(number) for number in numbers], np.int64)
    except OverflowError:
        raise InputError(f"{path} holds a number that does not fit {dtype}") from None
