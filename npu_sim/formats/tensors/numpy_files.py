""".npy and .npz files, read and written as streams. Nothing is ever unpickled."""

import io
import lzma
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
from npu_sim.errors import Error, InputError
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
    lzma.LZMAError,
)
_LONGEST_HEADER = 1 << 14


def open_npy(path: Path) -> StoredArray:
    with reading(str(path)):
        return _open_array(str(path), lambda: path.open("rb"), path.stat().st_size)


def npz_names(path: Path) -> list[str]:
    with reading(str(path)), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def open_npz(path: Path, name: str) -> StoredArray:
    @contextmanager
    def member() -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
            yield stream

    with reading(str(path)), zipfile.ZipFile(path) as archive:
        length = archive.getinfo(f"{name}.npy").file_size
    return _open_array(f"'{name}' in {path}", member, length)


def save_npy(path: Path, values: np.ndarray) -> None:
    with writing_npy(path, values.shape, values.dtype) as append:
        append(values)


@contextmanager
def writing_npy(path: Path, shape: Shape, dtype: np.dtype) -> Iterator[Callable[[np.ndarray], object]]:
    """Gives a function that appends values. The file appears once the block ends without an error."""
    with files.writing(path) as stream:
        npy.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        yield lambda values: stream.write(values.astype(dtype, copy=False).tobytes())


def _open_array(
    place: str, opener: Callable[[], AbstractContextManager[IO[bytes]]], length: int
) -> StoredArray:
    @contextmanager
    def at_values() -> Iterator[IO[bytes]]:
        with reading(place), opener() as stream:
            stream.seek(header.tell())
            yield stream

    with reading(place), opener() as stream:
        header = io.BytesIO(stream.read(_LONGEST_HEADER))
        shape, column_major, dtype = read_header(header)
    if dtype.kind not in "biuf" or min(shape, default=0) < 0:
        raise InputError(f"{place} must hold numbers, not {dtype}{list(shape)}")
    limits.check_limit(f"the rank of {place}", len(shape), limits.TENSOR_RANK + 1)
    if math.prod(shape) * dtype.itemsize > length - header.tell():
        raise InputError(f"{place} is truncated: it should hold {dtype}{list(shape)}")
    stored = streamed(place, at_values, dtype, shape)
    if not column_major or not stored.size:
        return stored
    limits.check_shape(place, shape)
    return in_memory(place, next(stored.pieces(math.prod(shape))).reshape(shape, order="F"))


def read_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    """The shape, whether the values are column-major, and their type."""
    major, _ = npy.read_magic(stream)
    return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)


@contextmanager
def reading(place: str, error: type[Error] = InputError) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise error(f"cannot read {place}: {cause.strerror or cause}") from cause
    except _DAMAGE as cause:
        raise error(f"{place} is damaged, or is not a NumPy file: {cause}") from cause
