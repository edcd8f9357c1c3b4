"""Reads an ONNX file, and the external data beside it, into memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from npu_sim import limits
from npu_sim.errors import ModelError, UnsupportedError
from npu_sim.files import note_source
from npu_sim.formats.model_file import read_model_bytes

_TYPE_NAMES = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
_NARROW_TYPES = {"int4": "int8", "uint4": "uint8", "bfloat16": "float32"}
_NUMPY_TYPES = {"float": "float32", "double": "float64", "float16": "float16", "bool": "bool"} | {
    f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def load_proto(path: Path) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(read_model_bytes(path))
    except DecodeError as cause:
        raise ModelError(f"{path} is not an ONNX model, or is damaged or cut short: {cause}") from cause
    if not model.graph.output or not model.opset_import:
        raise ModelError(f"{path} is not an ONNX model, or is cut short: it states no outputs or no opset")
    total = 0
    for tensor in _stored_tensors(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            total += _load_external(tensor, path, limits.FILE_BYTES - total)
    return model


def type_name(element_type: int) -> str:
    return _TYPE_NAMES.get(element_type, f"number {element_type}")


def numpy_type(element_type: int, place: str) -> np.dtype:
    name = type_name(element_type)
    if name not in _NUMPY_TYPES:
        raise UnsupportedError(f"{place} has the element type {name}, which is not supported")
    return np.dtype(_NUMPY_TYPES[name])


def is_widened(element_type: int) -> bool:
    return type_name(element_type) in _NARROW_TYPES


def widened_type(element_type: int, place: str) -> np.dtype:
    """Types that NumPy lacks are widened to one that holds their values."""
    wide = _NARROW_TYPES.get(type_name(element_type))
    return np.dtype(wide) if wide else numpy_type(element_type, place)


def to_array(tensor: onnx.TensorProto) -> np.ndarray:
    place = f"constant '{tensor.name}'"
    dtype = widened_type(tensor.data_type, place)
    limits.check_shape(tensor.name, tensor.dims)
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"{place} has a negative dimension: {list(tensor.dims)}")
    try:
        return numpy_helper.to_array(tensor).astype(dtype, copy=False)
    except (ValueError, TypeError) as cause:
        raise ModelError(f"{place} does not hold the data of shape {list(tensor.dims)}: {cause}") from cause


def _stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for body in (attribute.g, *attribute.graphs):
            yield from _stored_tensors(body)


def _load_external(tensor: onnx.TensorProto, model_path: Path, allowance: int) -> int:
    """Move a tensor's data into the model, and return its size."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    place = f"the data of constant '{tensor.name}', in '{entries.get('location', '')}'"
    folder = model_path.parent.resolve()
    try:
        path = (folder / entries.get("location", "")).resolve()
        if not path.is_relative_to(folder):
            raise ModelError(f"{place}, must be inside the model's folder {folder}")
        if not path.is_file():
            raise ModelError(f"cannot read {place}: no such file in {folder}")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ModelError(f"{place}, is {length} bytes at offset {offset}, but the file has {size}")
        limits.check_limit(f"the size in bytes of {place},", length, allowance)
        note_source(path)
        tensor.raw_data = np.fromfile(path, np.uint8, length, offset=offset).tobytes()
    except (OSError, ValueError, TypeError) as cause:
        raise ModelError(f"cannot read {place}: {cause}") from cause
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return length
