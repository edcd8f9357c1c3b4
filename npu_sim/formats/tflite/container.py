"""A .tflite file as plain, checked records. No flatbuffer object gets past this module."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npu_sim import limits
from npu_sim.errors import ModelError, UnsupportedError
from npu_sim.formats.tflite.sparsity import Sparsity
from npu_sim.ir import DType, Shape

IDENTIFIER = b"TFL3"
ELEMENT_TYPES = {
    "BOOL": DType.BOOL,
    "INT4": DType.INT4,
    "INT8": DType.INT8,
    "UINT8": DType.UINT8,
    "INT16": DType.INT16,
    "UINT16": DType.UINT16,
    "INT32": DType.INT32,
    "INT64": DType.INT64,
    "FLOAT16": DType.FP16,
    "FLOAT32": DType.FP32,
}
_QUANTIZATION_DETAILS = {2: "blockwise quantisation", 3: "multi-axis quantisation"}
_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class FileTensor:
    index: int
    name: str
    """As in the file: it may be empty, or shared with another tensor."""
    shape: Shape
    signature: Shape
    """The shape, with -1 for each dimension that a user may choose."""
    type_name: str
    content: bytes | None = field(repr=False)
    """The bytes of a constant."""
    scales: tuple[float, ...] = field(repr=False)
    zero_points: tuple[int, ...] = field(repr=False)
    quantized_axis: int
    is_variable: bool
    sparsity: Sparsity | None = field(repr=False)
    unsupported_feature: str | None
    """A part of the schema that the tensor uses and this reader lacks."""

    def __str__(self) -> str:
        return f"tensor {self.index} '{self.name}'"

    @property
    def dtype(self) -> DType:
        if self.type_name not in ELEMENT_TYPES:
            raise UnsupportedError(f"{self} has the type {self.type_name}, which is not supported")
        return ELEMENT_TYPES[self.type_name]

    def values(self) -> np.ndarray:
        """A constant's values, in the file's type."""
        limits.check_shape(self.name, self.shape)
        if self.sparsity is None:
            return self._stored(math.prod(self.shape)).reshape(self.shape)
        positions = self.sparsity.positions(self.shape, str(self))
        dense = np.zeros(self.shape, self.dtype.numpy)
        dense.flat[positions] = self._stored(len(positions))
        return dense

    def _stored(self, count: int) -> np.ndarray:
        content = self.content or b""
        if len(content) < self.dtype.packed_size(count):
            raise ModelError(
                f"{self} is {self.dtype}{list(self.shape)} and needs {self.dtype.packed_size(count)} bytes, "
                f"but its buffer has {len(content)}"
            )
        return self.dtype.unpack(content, count)


@dataclass(frozen=True, eq=False)
class FileOperator:
    index: int
    kind: str
    """The builtin operator's name, such as CONV_2D, or a custom operator's own."""
    inputs: tuple[FileTensor | None, ...]
    """None stands for an optional input that is left out."""
    outputs: tuple[FileTensor, ...]
    intermediates: tuple[FileTensor, ...]
    options: Mapping[str, Any]
    """The builtin options under the schema module's names, such as strideH; empty if there are none."""
    custom_options: bytes = field(repr=False)


@dataclass(frozen=True, eq=False)
class Subgraph:
    name: str
    tensors: tuple[FileTensor, ...]
    inputs: tuple[FileTensor, ...]
    outputs: tuple[FileTensor, ...]
    operators: tuple[FileOperator, ...]


@dataclass(frozen=True, eq=False)
class ModelFile:
    subgraphs: tuple[Subgraph, ...]
    metadata: Mapping[str, bytes] = field(repr=False)
    signatures: Mapping[str, int]
    """The subgraph of each named entry point."""
    description: str
    """The description left by the tool that wrote the file."""


def parse(content: bytes, place: str) -> ModelFile:
    """`place` names the file in messages."""
    if content[4:8] != IDENTIFIER:
        raise ModelError(
            f"{place} is not a TFLite file: bytes 4 to 7 are {content[4:8]!r}, not {IDENTIFIER!r}"
        )
    try:
        return _model_file(schema.ModelT.InitFromPackedBuf(content, 0), content)
    except (struct.error, ValueError, TypeError, IndexError, OverflowError) as cause:
        raise ModelError(
            f"{place} is damaged or truncated: it points outside its {len(content):,} bytes"
        ) from cause
    except ModelError as cause:
        raise ModelError(f"{place} is damaged: {cause}") from None


@cache
def enum_name(enum: str, value: int) -> str:
    """The schema's name for a value of one of its enumerations."""
    names = {known: name for name, known in vars(getattr(schema, enum)).items() if isinstance(known, int)}
    return names.get(value, f"{enum} {value}")


def _model_file(model: Any, content: bytes) -> ModelFile:
    if not model.subgraphs:
        raise ModelError("it has no subgraph")
    buffers = [_buffer(buffer, content) for buffer in model.buffers or [schema.BufferT()]]
    kinds = [_kind(code) for code in model.operatorCodes or []]
    subgraphs = tuple(_subgraph(subgraph, buffers, kinds) for subgraph in model.subgraphs)
    metadata = {_text(item.name): _at(buffers, item.buffer, "buffer") or b"" for item in model.metadata or []}
    signatures = {_text(entry.signatureKey): entry.subgraphIndex for entry in model.signatureDefs or []}
    for index in signatures.values():
        _at(subgraphs, index, "subgraph")
    return ModelFile(subgraphs, metadata, signatures, _text(model.description))


def _buffer(buffer: Any, content: bytes) -> bytes | None:
    if buffer.offset > 1:  # Stored after the flatbuffer; 0 and 1 both mean that it is not.
        if buffer.offset + buffer.size > len(content):
            raise IndexError(buffer.offset)
        return content[buffer.offset : buffer.offset + buffer.size]
    return None if buffer.data is None else bytes(buffer.data) or None


def _kind(code: Any) -> str:
    # Older files have only the 8-bit field, and newer ones hold it at 127.
    kind = enum_name("BuiltinOperator", max(code.builtinCode, code.deprecatedBuiltinCode))
    return _text(code.customCode) or kind if kind == "CUSTOM" else kind


def _subgraph(subgraph: Any, buffers: Sequence[bytes | None], kinds: Sequence[str]) -> Subgraph:
    limits.check_limit("the number of operators", len(subgraph.operators or []), limits.OPERATORS)
    tensors = tuple(_tensor(index, tensor, buffers) for index, tensor in enumerate(subgraph.tensors or []))

    def chosen(indices: np.ndarray | None) -> tuple[FileTensor, ...]:
        return tuple(_at(tensors, index, "tensor") for index in _listed(indices))

    operators = tuple(
        FileOperator(
            index,
            _at(kinds, operator.opcodeIndex, "operator code"),
            tuple(None if at == -1 else _at(tensors, at, "tensor") for at in _listed(operator.inputs)),
            chosen(operator.outputs),
            chosen(operator.intermediates),
            _options(operator.builtinOptions or operator.builtinOptions2),
            b"" if operator.customOptions is None else bytes(operator.customOptions),
        )
        for index, operator in enumerate(subgraph.operators or [])
    )
    name = _text(subgraph.name) or "main"
    return Subgraph(name, tensors, chosen(subgraph.inputs), chosen(subgraph.outputs), operators)


def _tensor(index: int, tensor: Any, buffers: Sequence[bytes | None]) -> FileTensor:
    shape, signature = _listed(tensor.shape), _listed(tensor.shapeSignature)
    if min(shape, default=0) < 0:
        shape, signature = tuple(1 if extent < 0 else extent for extent in shape), shape
    quantization = tensor.quantization or schema.QuantizationParametersT()
    scales = _listed(quantization.scale)
    return FileTensor(
        index,
        _text(tensor.name),
        shape,
        signature if len(signature) == len(shape) else shape,
        enum_name("TensorType", tensor.type),
        _at(buffers, tensor.buffer, "buffer"),
        scales,
        _listed(quantization.zeroPoint) or (0,) * len(scales),
        quantization.quantizedDimension,
        bool(tensor.isVariable),
        tensor.sparsity and Sparsity.of(tensor.sparsity),
        _unsupported_feature(tensor, quantization),
    )


def _unsupported_feature(tensor: Any, quantization: Any) -> str | None:
    if getattr(tensor, "externalBuffer", 0):  # Older releases of LiteRT lack the field.
        return "an external buffer (weights in another file)"
    return _QUANTIZATION_DETAILS.get(quantization.detailsType)


def _options(table: Any) -> dict[str, Any]:
    fields = vars(table) if table else {}
    return {
        name: _listed(value) if isinstance(value, np.ndarray) else value for name, value in fields.items()
    }


def _at(items: Sequence[_Item], index: int, what: str) -> _Item:
    if not 0 <= index < len(items):
        raise ModelError(f"it refers to {what} {index}, but has only {len(items)}")
    return items[index]


def _listed(vector: np.ndarray | None) -> tuple[Any, ...]:
    return () if vector is None else tuple(vector.tolist())


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")
