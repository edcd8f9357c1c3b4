"""The little-endian layouts of the integer widths that NumPy lacks."""

import numpy as np


def pack_int4(values: np.ndarray) -> bytes:
    """Two values a byte, the first in the low nibble."""
    nibbles = np.zeros(values.size + values.size % 2, np.uint8)
    nibbles[: values.size] = values.ravel().astype(np.uint8) & 0xF
    return (nibbles[0::2] | (nibbles[1::2] << 4)).tobytes()


def unpack_int4(data: bytes, count: int) -> np.ndarray:
    packed = np.frombuffer(data, np.int8, (count + 1) // 2)
    return np.stack([(packed << 4) >> 4, packed >> 4], axis=-1).ravel()[:count]


def split_bytes(values: np.ndarray, width: int) -> np.ndarray:
    """The low `width` bytes of each value, on one more trailing axis."""
    return np.ascontiguousarray(values, "<i8").view(np.uint8).reshape(*values.shape, 8)[..., :width]


def join_bytes(parts: np.ndarray) -> np.ndarray:
    """The signed integers whose bytes lie on the last axis."""
    width = parts.shape[-1]
    padded = np.zeros((*parts.shape[:-1], 8), np.uint8)
    padded[..., 8 - width :] = parts
    return np.asarray(padded.view("<i8")[..., 0] >> (64 - 8 * width))


def pack_int48(values: np.ndarray) -> bytes:
    return split_bytes(values, 6).tobytes()


def unpack_int48(data: bytes, count: int) -> np.ndarray:
    return join_bytes(np.frombuffer(data, np.uint8, 6 * count).reshape(count, 6))
