"""Finds the initialisers in C or C++ source, and gives the bytes that a compiler would make of one.

Declarations differ with every generator, so they are not parsed: any list in braces and any run of
string literals is a candidate, and the caller tells by its first bytes whether it is wanted.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from npu_sim.errors import ModelError

_LITERAL_OR_COMMENT = re.compile(
    r""""[^"\\\n]*(?:\\.[^"\\\n]*)*"?|'(?:[^'\\\n]|\\.\w{0,3})'|/\*.*?(?:\*/|\Z)|//[^\n]*""", re.DOTALL
)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]+)|([0-7]{1,3})|(.))", re.DOTALL)
_CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_CONDITIONAL = re.compile(r"^[ \t]*#[ \t]*(if|elif|else|endif)(.*)", re.MULTILINE)
_INITIALISER = re.compile(r'\{([^{}]*)(\}|\Z)|((?:"\d+"\s*){1,1000})')
_INTEGER = re.compile(
    r"(?:\([\w ]+\)\s*)?([+-]?)\s*(?:(0[0-7]*)|(0x[0-9a-f]+|0b[01]+|[1-9]\d*))[ul]*", re.IGNORECASE | re.ASCII
)
_NAME = re.compile(r"(\w+)\s*\[|#\s*define\s+(\w+)\s*$|(\w+)[\s={]*$")
_LONGEST_ELEMENT = 100
_HEAD_ELEMENTS = 8
_PIECE_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Initialiser:
    code: str
    """The whole source without comments."""
    start: int
    body: str | bytes
    """The text between the braces, or the value of the string literals."""
    is_closed: bool = True

    @property
    def name(self) -> str:
        declaration = re.split("[;}]", self.code[max(self.start - 300, 0) : self.start])[-1]
        names = [match.groups("") for match in _NAME.finditer(declaration)]
        arrays = [array for array, _, _ in names if array]
        return arrays[-1] if arrays else "".join(names[-1]) if names else "unnamed"

    def head(self, width: int) -> bytes:
        """The first bytes if the elements have `width` bytes; nothing if they cannot have."""
        if isinstance(self.body, bytes):
            return self.body[:_HEAD_ELEMENTS] if width == 1 else b""
        words = self.body[:4096].split(",", _HEAD_ELEMENTS)[: max(_HEAD_ELEMENTS // width, 1)]
        try:
            return _image(words, width)
        except ModelError:
            return b""

    def content(self, width: int) -> bytes:
        """Wide elements are little-endian, as on every board that has an NPU."""
        if isinstance(self.body, bytes):
            return self.body
        if not self.is_closed:
            raise ModelError("it has no closing brace, so the file is truncated")
        if "#" in self.body:
            raise ModelError("it has a preprocessor directive inside; run the preprocessor on the file first")
        text, pieces, start = self.body.rstrip().removesuffix(","), [], 0
        while start <= len(text):
            comma = text.find(",", start + _PIECE_CHARACTERS)
            end = len(text) if comma < 0 else comma
            pieces.append(_image(text[start:end].split(","), width))
            start = end + 1
        return b"".join(pieces)


def initialisers(source: bytes) -> Iterator[Initialiser]:
    strings: list[str] = []

    def replaced(match: re.Match[str]) -> str:
        """A string gives way to its number, so that nothing in it is taken for code."""
        if match[0][0] == '"':
            strings.append(match[0][1:-1])
            return f'"{len(strings) - 1}"'
        return str(_unescaped(match[0][1:-1])[0]) if match[0][0] == "'" else " "

    code = _without_dead_branches(_LITERAL_OR_COMMENT.sub(replaced, _text(source)))
    if "{" not in code:  # From its standard input, `xxd -i` writes only the elements.
        yield Initialiser(code, 0, code)
    position = 0
    while match := _INITIALISER.search(code, position):
        position = match.end()
        if match[3]:
            while (more := _INITIALISER.match(code, position)) and more[3]:
                position = more.end()
            numbers = re.findall(r"\d+", code[match.start() : position])
            yield Initialiser(code, match.start(), b"".join(_unescaped(strings[int(at)]) for at in numbers))
        else:
            yield Initialiser(code, match.start(), match[1], is_closed=bool(match[2]))
            if '"' in match[1]:
                position = match.start() + 1


def _text(source: bytes) -> str:
    """PowerShell saves a command's output as UTF-16. Otherwise each byte stands for itself."""
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        source = source.decode("utf-16", errors="replace").encode()
    text = source.removeprefix(codecs.BOM_UTF8).decode("latin-1")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\\\n", "")


def _without_dead_branches(code: str) -> str:
    """Only `#if 0` and `#if 1` are decided: other conditions depend on the build."""
    kept, position, dead = [], 0, 0
    levels: list[tuple[str, bool]] = []  # Each open #if's condition, and whether its branch is dead.
    for match in _CONDITIONAL.finditer(code):
        if not dead:
            kept.append(code[position : match.start()])
        position, condition = match.end(), match[2].strip(" \t()")
        if match[1] != "if" and levels:
            condition, was_dead = levels.pop()
            dead -= was_dead
        if match[1] != "endif":
            levels.append((condition, condition == ("0" if match[1] == "if" else "1")))
            dead += levels[-1][1]
        if condition not in ("0", "1") or match[1] == "elif":
            kept.append("#;")
    return "".join([*kept, code[position:]])


def _unescaped(literal: str) -> bytes:
    def character(escape: re.Match[str]) -> str:
        if escape[3]:
            return _CONTROLS.get(escape[3], escape[3])
        return chr(int(escape[1][-2:], 16) if escape[1] else int(escape[2], 8) & 0xFF)

    return _ESCAPE.sub(character, literal).encode("latin-1")


def _image(words: list[str], width: int) -> bytes:
    values = {word: _element(word.strip(), 8 * width) for word in dict.fromkeys(words)}
    return np.fromiter(map(values.__getitem__, words), f"<u{width}", len(words)).tobytes()


def _element(word: str, bits: int) -> int:
    match = _INTEGER.fullmatch(word) if len(word) <= _LONGEST_ELEMENT else None
    if not match:
        raise ModelError(f"its element {word[:40]!r} is not an integer")
    value = int(match[1] + match[2], 8) if match[2] else int(match[1] + match[3], 0)
    if not -(1 << bits - 1) <= value < 1 << bits:
        raise ModelError(f"its element {word} does not fit {bits} bits")
    return value % (1 << bits)
