""".npy and .npz files, read and written as streams. Nothing is ever unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from npu_sim import files, limits
from npu_sim.errors import InputError
from npu_sim.formats.tensors.stored import StoredArray, in_memory, streamed
from npu_sim.ir import Shape

_DAMAGE = (
    ValueError,
    TypeError,
    SyntaxError,
    EOFError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def open_npy(path: Path) -> StoredArray:
    return _open_array(str(path), lambda: path.open("rb"))


def npz_names(path: Path) -> list[str]:
    with _reading(str(path)), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def open_npz(path: Path, name: str) -> StoredArray:
    @contextmanager
    def member() -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
            yield stream

    return _open_array(f"'{name}' in {path}", member)


def save_npy(path: Path, values: np.ndarray) -> None:
    with writing_npy(path, values.shape, values.dtype) as append:
        append(values)


@contextmanager
def writing_npy(path: Path, shape: Shape, dtype: np.dtype) -> Iterator[Callable[[np.ndarray], object]]:
    """Gives a function that appends values. The file appears once the block ends without an error."""
    with files.writing(path) as stream:
        npy.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        yield lambda values: stream.write(values.astype(dtype, copy=False).tobytes())


def _open_array(place: str, opener: Callable[[], AbstractContextManager[IO[bytes]]]) -> StoredArray:
    @contextmanager
    def at_values() -> Iterator[IO[bytes]]:
        with _reading(place), opener() as stream:
            _read_header(stream)
            yield stream

    with _reading(place), opener() as stream:
        shape, column_major, dtype = _read_header(stream)
    if dtype.kind not in "biuf" or min(shape, default=0) < 0:
        raise InputError(f"{place} must hold numbers, not {dtype}{list(shape)}")
    stored = streamed(place, at_values, dtype, shape)
    if not column_major or not stored.size:
        return stored
    limits.check_shape(place, shape)
    return in_memory(place, next(stored.pieces(math.prod(shape))).reshape(shape, order="F"))


def _read_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    major, _ = npy.read_magic(stream)
    return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)


@contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise InputError(f"cannot read {place}: {cause.strerror or cause}") from cause
    except _DAMAGE as cause:
        raise InputError(f"{place} is damaged, or is not a NumPy file: {cause}") from cause
