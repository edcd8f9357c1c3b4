"""Element types."""

from enum import Enum

import numpy as np

from npu_sim.fixedpoint import packing
from npu_sim.fixedpoint.accumulator import signed_range


class DType(Enum):
    """An element type, its width, and the NumPy type that holds one value of it.

    UINT8, UINT16 and INT64 extend TOSA 1.0, so that a model's interface keeps its file's types.
    """

    BOOL = (8, "bool")
    INT4 = (4, "int8")
    INT8 = (8, "int8")
    UINT8 = (8, "uint8")
    INT16 = (16, "int16")
    UINT16 = (16, "uint16")
    INT32 = (32, "int32")
    INT48 = (48, "int64")
    INT64 = (64, "int64")
    FP16 = (16, "float16")
    FP32 = (32, "float32")

    def __init__(self, bits: int, storage: str) -> None:
        self.bits = bits
        self.numpy: np.dtype = np.dtype(storage)
        self.is_float = self.numpy.kind == "f"
        self.is_unsigned = self.numpy.kind == "u"
        self.is_integer = self.numpy.kind in "iu"
        # The bytes that one addressable element takes. Only `pack` puts two INT4 values in a byte.
        self.itemsize = (bits + 7) // 8

    def __str__(self) -> str:
        return self.name.lower()

    __repr__ = __str__

    @classmethod
    def from_numpy(cls, dtype: np.dtype) -> "DType":
        """The type that fills a NumPy type. Raises KeyError if there is none."""
        return {member.numpy: member for member in cls if member.bits == 8 * member.numpy.itemsize}[dtype]

    @property
    def range(self) -> tuple[int, int]:
        """The least and greatest value of an integer or boolean type."""
        if self is DType.BOOL:
            return 0, 1
        return (0, (1 << self.bits) - 1) if self.is_unsigned else signed_range(self.bits)

    def packed_size(self, count: int) -> int:
        return (count * self.bits + 7) // 8

    def pack(self, values: np.ndarray) -> bytes:
        """Little-endian, row-major and dense, as in a TOSA file."""
        if self is DType.INT4:
            return packing.pack_int4(values)
        if self is DType.INT48:
            return packing.pack_int48(values)
        return values.astype(self.numpy.newbyteorder("<"), copy=False).tobytes()

    def unpack(self, data: bytes, count: int) -> np.ndarray:
        """The first `count` values of `data`, which must hold at least that many."""
        if self is DType.INT4:
            return packing.unpack_int4(data, count)
        if self is DType.INT48:
            return packing.unpack_int48(data, count)
        if self is DType.BOOL:
            return np.frombuffer(data, np.uint8, count) != 0
        return np.frombuffer(data, self.numpy.newbyteorder("<"), count)
