"""Writes small .tflite files, for the example and the tests. The bytes depend on the arguments alone."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, DTypeLike


class Writer:
    """Tensors are known by their index in the subgraph that is being written."""

    def __init__(self) -> None:
        self.model = schema.ModelT()
        self.model.version, self.model.operatorCodes, self.model.subgraphs = 3, [], []
        self.model.buffers = [schema.BufferT()]
        self.begin_subgraph()

    def begin_subgraph(self) -> None:
        self.subgraph = schema.SubGraphT()
        self.subgraph.tensors, self.subgraph.operators = [], []
        self.subgraph.inputs, self.subgraph.outputs = [], []
        self.model.subgraphs.append(self.subgraph)

    def tensor(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        scale: ArrayLike | None = None,
        zero_point: int = 0,
        *,
        name: str | None = None,
        axis: int = 0,
        variable: bool = False,
    ) -> int:
        """A -1 in `shape` is a dynamic dimension. `axis` is that of several scales."""
        tensor, index = schema.TensorT(), len(self.subgraph.tensors)
        tensor.name = f"t{index}" if name is None else name
        tensor.shape, tensor.isVariable = [abs(int(extent)) for extent in shape], variable
        tensor.shapeSignature = list(shape) if -1 in shape else None
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(scale).astype(np.float32)
            tensor.quantization.zeroPoint = np.full(np.size(scale), zero_point, np.int64)
            tensor.quantization.quantizedDimension = axis
        self.subgraph.tensors.append(tensor)
        return index

    def input(self, *description: Any, **details: Any) -> int:
        self.subgraph.inputs.append(self.tensor(*description, **details))
        return self.subgraph.inputs[-1]

    def output(self, *description: Any, **details: Any) -> int:
        self.subgraph.outputs.append(self.tensor(*description, **details))
        return self.subgraph.outputs[-1]

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int32, *meaning: Any, **details: Any) -> int:
        array, buffer = np.asarray(values).astype(dtype), schema.BufferT()
        index = self.tensor(array.shape, dtype, *meaning, **details)
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self.subgraph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return index

    def operator(
        self,
        kind: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        table: str | None = None,
        **options: Any,
    ) -> None:
        """`table` is the schema's name for the options, without its ending: Conv2D for Conv2DOptions."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = None if hasattr(schema.BuiltinOperator, kind) else kind
        known = [vars(other) for other in self.model.operatorCodes]
        operator.opcodeIndex = [*known, vars(code)].index(vars(code))
        if operator.opcodeIndex == len(known):
            self.model.operatorCodes.append(code)
        operator.inputs, operator.outputs = list(inputs), list(outputs)
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**options)
        self.subgraph.operators.append(operator)

    def to_bytes(self) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
