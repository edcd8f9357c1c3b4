"""The arrays in Vela's .npz. Nothing is ever unpickled."""

import io
import math
import pickletools
import struct
import zipfile

import numpy as np

from npu_sim import limits
from npu_sim.errors import ModelError
from npu_sim.formats.tensors.numpy_files import read_header, reading
from npu_sim.ir import Quantization

_LONGEST_PICKLE = 1 << 20


class RawArchive:
    def __init__(self, content: bytes, place: str) -> None:
        self._place = place
        with reading(place, ModelError):
            self._zip = zipfile.ZipFile(io.BytesIO(content))

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self._zip.namelist()

    def content(self, name: str) -> bytes:
        """Vela's C++ core stores a byte string, whose last zeros NumPy would drop, and the other uint8."""
        shape, dtype, stored = self._member(name)
        if dtype.kind != "S" and (dtype.itemsize != 1 or len(shape) != 1) and stored:
            raise ModelError(f"'{name}' in {self._place} must hold bytes, not {dtype}{list(shape)}")
        return stored

    def integers(self, name: str, rank: int) -> np.ndarray:
        """An empty list is stored as floats of rank 1."""
        shape, dtype, stored = self._member(name)
        if not math.prod(shape) and rank:
            return np.zeros((0,) * rank, np.int64)
        if dtype.kind not in "iu" or len(shape) != rank:
            raise ModelError(
                f"'{name}' in {self._place} must hold integers of rank {rank}, not {dtype}{list(shape)}"
            )
        limits.check_limit(f"the length of '{name}' in {self._place}", math.prod(shape), 1 << 14)
        return np.frombuffer(stored, dtype).reshape(shape)

    def quantizations(self, name: str, count: int) -> list[Quantization | None]:
        """Vela pickles a dictionary for each tensor, with a float32 scale and then an int32 zero point.

        The pickle's opcodes are only listed, never run. Unless each tensor has one scale, none is given.
        """
        stored = self._member(name)[2][:_LONGEST_PICKLE] if name in self and count else b"."
        with reading(f"'{name}' in {self._place}", ModelError):
            arguments = [argument for _, argument, _ in pickletools.genops(stored)]
        words = [each for each in arguments if isinstance(each, bytes) and len(each) == 4]
        if len(words) != 2 * count:
            return [None] * count
        pairs = struct.iter_unpack("<fi", b"".join(words))
        return [Quantization(scale, zero) if 0 < scale < math.inf else None for scale, zero in pairs]

    def _member(self, name: str) -> tuple[tuple[int, ...], np.dtype, bytes]:
        if name not in self:
            raise ModelError(
                f"{self._place} is not Vela's raw output (--output-format raw): it has no array '{name}'"
            )
        place = f"'{name}' in {self._place}"
        with reading(place, ModelError), self._zip.open(f"{name}.npy") as member:
            length = self._zip.getinfo(f"{name}.npy").file_size
            limits.check_limit(f"the size of {place} in bytes", length, limits.TENSOR_ELEMENTS)
            stream = io.BytesIO(member.read(length))
            shape, is_column_major, dtype = read_header(stream)
        stored = stream.read()
        is_whole = dtype.hasobject or len(stored) == math.prod(shape) * dtype.itemsize
        if is_column_major or min(shape, default=0) < 0 or not is_whole:
            raise ModelError(f"{place} is damaged: it should hold {dtype}{list(shape)}, row by row")
        return shape, dtype, stored
