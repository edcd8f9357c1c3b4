"""Writes a graph as TOSA 1.0: a binary, or the JSON that flatc reads."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from npu_sim import files
from npu_sim.formats.tosa import operators, schema, side_file
from npu_sim.formats.tosa.fields import Record
from npu_sim.formats.tosa.legalize import legalize
from npu_sim.ir import DType, Graph, Node, Tensor, ops

Operand = tuple[str, Any, DType]
"""A compile-time constant: its role, its values and its type, which is INT64 for a shape."""


def write(graph: Graph, path: Path) -> None:
    legal, holders = legalize(graph)
    content = to_json(legal) if path.suffix.lower() == ".json" else to_binary(legal)
    files.write_file(path, content)
    side_file.save(graph, legal, holders, path, content)


def to_binary(legal: Graph) -> bytes:
    import flatbuffers

    builder = flatbuffers.Builder()
    builder.Finish(schema.GRAPH.encode(builder, _document(legal)), schema.IDENTIFIER)
    return bytes(builder.Output())


def to_json(legal: Graph) -> bytes:
    """One operator or tensor a line."""

    def text(value: Any, indent: str) -> str:
        inner = indent + "  "
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(inner + text(item, inner) for item in value) + f"\n{indent}]"
        if isinstance(value, dict) and value.keys() & {"regions", "blocks", "operators"}:
            lines = (f'{inner}"{key}": {text(item, inner)}' for key, item in value.items())
            return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
        return json.dumps(value, default=list)

    return (text(_document(legal), "") + "\n").encode()


def operator_results(legal: Graph) -> list[str]:
    """The name of the first result of each operator in the file's main block, constants included."""
    (block,) = _document(legal)["regions"][0]["blocks"]
    return [operator["outputs"][0] for operator in block["operators"]]


def _document(legal: Graph) -> Record:
    regions: list[Record] = []
    _BlockWriter(regions, "main").write(legal)
    return {"version": {"_major": 1, "_minor": 0, "_patch": 0, "_draft": False}, "regions": regions}


class _BlockWriter:
    """One graph, in a region of its own."""

    def __init__(self, regions: list[Record], name: str) -> None:
        self._regions = regions
        self._block: Record = {"name": name, "operators": [], "tensors": [], "shapes": []}
        self._names: set[str] = set()
        regions.append({"name": name, "blocks": [self._block]})

    def write(self, graph: Graph) -> str:
        self._names = {tensor.name for tensor in graph.tensors()}
        initial = {state.tensor: state.initial for state in graph.states}
        for tensor in graph.tensors():
            record = self._declare(tensor.name, tensor.shape, tensor.dtype, initial.get(tensor, tensor.data))
            if tensor in initial:
                record.update(variable=True, variable_name=tensor.name)
            elif tensor.is_constant:
                self._operator("CONST", {}, [], [tensor.name])
        for node in graph.nodes:
            self._node(node)
        for state in graph.states:
            self._operator("IDENTITY", {}, [state.update.name], [state.tensor.name])
        self._block.update(inputs=_names(graph.inputs), outputs=_names(graph.outputs))
        return self._block["name"]

    def _node(self, node: Node) -> None:
        kind = node.operator.name
        attributes = {name: self._attribute(node, name) for name in schema.ATTRIBUTES[kind]}
        if kind == "CAST":
            del attributes["input_unsigned"]  # TOSA 1.1 added this attribute, so a 1.0 file must omit it.
        operands = _OPERANDS[kind](node.operator, node) if kind in _OPERANDS else []
        constants = [self._constant(node.output.name, *operand) for operand in operands]
        self._operator(kind, attributes, _names(node.inputs) + constants, _names(node.outputs))

    def _attribute(self, node: Node, name: str) -> Any:
        if name in _ATTRIBUTES:
            return _ATTRIBUTES[name](node.operator, node.inputs[0].dtype)
        value = getattr(node.operator, name, False)
        if isinstance(value, Graph):
            return _BlockWriter(self._regions, f"{name}_{len(self._regions)}").write(value)
        return np.asarray(value).tolist()

    def _constant(self, owner: str, role: str, values: Any, dtype: DType) -> str:
        name = f"{owner}/{role}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        data = np.array(values, ndmin=1).astype(dtype.numpy)
        if dtype is DType.INT64:
            self._block["shapes"].append({"name": name, "rank": data.size, "data": dtype.pack(data)})
        else:
            self._declare(name, data.shape, dtype, data)
        self._operator("CONST_SHAPE" if dtype is DType.INT64 else "CONST", {}, [], [name])
        return name

    def _declare(self, name: str, shape: Iterable[int], dtype: DType, data: np.ndarray | None) -> Record:
        record: Record = {"name": name, "shape": list(map(int, shape)), "type": dtype.name}
        if data is not None:
            record["data"] = dtype.pack(data)
        self._block["tensors"].append(record)
        return record

    def _operator(self, kind: str, attributes: Record, inputs: list[str], outputs: list[str]) -> None:
        record = {"op": kind, "attribute_type": schema.attribute_type(kind), "attribute": attributes}
        self._block["operators"].append(record | {"inputs": inputs, "outputs": outputs})


def _names(tensors: Iterable[Tensor]) -> list[str]:
    return [tensor.name for tensor in tensors]


def _key(table: dict[str, Any], value: Any) -> str:
    return next(name for name, known in table.items() if known == value)


def _limit(value: float, dtype: DType) -> bytes:
    with np.errstate(over="ignore"):
        return dtype.pack(np.array([value]))


def _accumulator(operator: Any, dtype: DType) -> str:
    legal = operators.POOL_ACCUMULATORS if isinstance(operator, ops.Pool) else operators.ACCUMULATORS
    return legal[dtype][0]


_ATTRIBUTES: dict[str, Callable[[Any, DType], Any]] = {
    "acc_type": _accumulator,
    "nan_mode": lambda op, dtype: "IGNORE" if op.ignore_nan else "PROPAGATE",
    "min_val": lambda op, dtype: _limit(op.low, dtype),
    "max_val": lambda op, dtype: _limit(op.high, dtype),
    "mode": lambda op, dtype: _key(operators.BILINEAR, op.bilinear),
    "rounding_mode": lambda op, dtype: _key(operators.ROUNDING_MODES, op.rounding),
}
"""The attributes that are not simply a field of the same name."""


def _zero_points(op: Any, node: Node) -> list[Operand]:
    return [("input_zp", op.input_zp, node.inputs[0].dtype), ("output_zp", op.output_zp, node.output.dtype)]


def _of_two_inputs(*fields: str) -> Callable[[Any, Node], list[Operand]]:
    return lambda op, node: [
        (field, getattr(op, field), tensor.dtype) for field, tensor in zip(fields, node.inputs, strict=False)
    ]


def _shapes(*fields: str) -> Callable[[Any, Node], list[Operand]]:
    return lambda op, node: [(field, getattr(op, field), DType.INT64) for field in fields]


_OPERANDS: dict[str, Callable[[Any, Node], list[Operand]]] = {
    **dict.fromkeys(
        ["CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D"], _of_two_inputs("input_zp", "weight_zp")
    ),
    "AVG_POOL2D": _zero_points,
    "NEGATE": _zero_points,
    "MATMUL": _of_two_inputs("a_zp", "b_zp"),
    "MUL": lambda op, node: [("shift", op.shift, DType.INT8)],
    "TABLE": lambda op, node: [("table", op.entries, node.inputs[0].dtype)],
    "PAD": lambda op, node: [("padding", op.padding, DType.INT64), ("value", op.value, node.output.dtype)],
    "RESHAPE": _shapes("shape"),
    "SLICE": _shapes("start", "size"),
    "TILE": _shapes("multiples"),
    "RESIZE": _shapes("scale", "offset", "border"),
    "RESCALE": lambda op, node: [
        ("multiplier", op.multiplier, DType.INT32 if op.scale32 else DType.INT16),
        ("shift", op.shift, DType.INT8),
        *_zero_points(op, node),
    ],
}
"""The fields that a file holds as operands, after the data."""
