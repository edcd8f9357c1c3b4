"""Writes a tensor as `$readmemh` text, a NumPy file or a C header."""

import io
import re
from collections.abc import Callable

import numpy as np

from npu_sim.check.computation import TypedArray
from npu_sim.check.dump_files import BIT_PATTERNS
from npu_sim.ir import DType

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_C_COLUMNS = 16


def to_hex(name: str, tensor: TypedArray) -> bytes:
    values, dtype = _words(tensor)
    digits = dtype.bits // 4
    lines = np.full((values.size, digits + 1), ord("\n"), np.uint8)
    for digit in range(digits):
        lines[:, digits - 1 - digit] = _DIGITS[(values >> 4 * digit) & 15]
    return f"// {_title(name, tensor)}\n".encode() + lines.tobytes()


def to_npy(name: str, tensor: TypedArray) -> bytes:
    stream = io.BytesIO()
    np.save(stream, tensor.values.copy(order="C"), allow_pickle=False)
    return stream.getvalue()


def to_c(name: str, tensor: TypedArray) -> bytes:
    values, dtype = _words(tensor)
    words = list(map(str, values.tolist()))
    rows = (", ".join(words[at : at + _C_COLUMNS]) for at in range(0, len(words), _C_COLUMNS))
    identifier = re.sub(r"\W", "_", name, flags=re.ASCII)
    return (
        f"// {_title(name, tensor)}\n#pragma once\n#include <stdint.h>\n\n"
        f"static const {dtype.numpy.name}_t {identifier}[{values.size}] = {{\n    "
        + ",\n    ".join(rows)
        + "\n};\n"
    ).encode()


FORMATS: dict[str, tuple[str, Callable[[str, TypedArray], bytes]]] = {
    "hex": (".hex", to_hex),
    "npy": (".npy", to_npy),
    "c": (".h", to_c),
}
"""Each format's suffix and writer. The name that a writer is given must come from `files.file_stems`."""


def _words(tensor: TypedArray) -> tuple[np.ndarray, DType]:
    dtype = BIT_PATTERNS.get(tensor.dtype, tensor.dtype)
    return tensor.values.ravel().view(dtype.numpy).astype(np.int64), dtype


def _title(name: str, tensor: TypedArray) -> str:
    return f"{name}: {tensor.dtype}{list(tensor.values.shape)}"
