"""The types and constant data that a file declares for its tensors."""

import numpy as np

from npu_sim import limits
from npu_sim.errors import ModelError, UnsupportedError
from npu_sim.formats.tosa import schema
from npu_sim.formats.tosa.document import Document
from npu_sim.formats.tosa.fields import Record
from npu_sim.ir import DType, Shape, TensorType, require

_TYPES = {
    dtype.name: dtype for dtype in DType if dtype.name in schema.DTYPE.names and dtype is not DType.INT64
}
_LEGACY_TYPES = _TYPES | {
    "UINT8": DType.UINT8,
    "UINT16": DType.UINT16,
    "FLOAT": DType.FP32,
    "SHAPE": DType.INT48,
}
_EXTENSIONS = {name: f"the EXT-{name} extension" for name in ("BF16", "FP8E4M3", "FP8E5M2")}


def declared_type(document: Document, tensor: Record) -> TensorType:
    """An extent of -1 is left open. A shape value is an int64 vector."""
    name = tensor["name"]
    if "rank" in tensor:
        return TensorType((tensor["rank"],), DType.INT64)
    kind, known = tensor["type"], _LEGACY_TYPES if document.is_legacy else _TYPES
    if kind not in known:
        if kind not in schema.DTYPE.names or kind in ("UNKNOWN", "SHAPE"):
            raise ModelError(
                f"tensor '{name}' has the type {kind}, which is not a tensor type of this version"
            )
        source = _EXTENSIONS.get(kind, "TOSA 1.1")
        raise UnsupportedError(
            f"tensor '{name}' has the type {kind.lower()} of {source}, which is not supported"
        )
    limits.check_shape(name, tensor["shape"])
    return TensorType(tensor["shape"], known[kind])


def require_legal_shape(name: str, shape: Shape) -> None:
    require(0 not in shape, f"every dimension of '{name}' must be at least 1, not {list(shape)}")
    require(
        len(shape) <= schema.MAX_RANK,
        f"the rank of '{name}' must be at most {schema.MAX_RANK}, not {len(shape)}",
    )


def matches(tensor: Record, declared: TensorType, actual: TensorType) -> bool:
    if tensor.get("is_unranked"):
        return declared.dtype is actual.dtype
    return (declared.dtype, declared.rank) == (actual.dtype, actual.rank) and all(
        wanted in (-1, extent) for wanted, extent in zip(declared.shape, actual.shape, strict=True)
    )


def stored_bytes(document: Document, tensor: Record) -> bytes:
    start, size = tensor.get("offset", 0), tensor.get("size", 0)
    return tensor["data"] or document.content[start : start + size]


def constant_data(document: Document, tensor: Record) -> np.ndarray:
    """Writers may pad the data, so the shape gives the count."""
    declared, data = declared_type(document, tensor), stored_bytes(document, tensor)
    if min(declared.shape, default=0) < 0:
        raise ModelError(f"constant '{tensor['name']}' must have a fixed shape, not {list(declared.shape)}")
    needed = declared.dtype.packed_size(declared.size)
    if len(data) < needed:
        raise ModelError(
            f"constant '{tensor['name']}' is {declared} and needs {needed:,} bytes, but has {len(data):,}"
        )
    return declared.dtype.unpack(data, declared.size).reshape(declared.shape)
