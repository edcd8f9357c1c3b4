"""Finds dynamic-range ("hybrid") layers: those with float activations and integer weights."""

from pathlib import Path

from npu_sim.formats.model_file import read_model_bytes
from npu_sim.formats.tflite.container import FileOperator, parse
from npu_sim.formats.tflite.reader import layer_of
from npu_sim.ir import Layer

# The positions of an operator's activations and of its first weights among its inputs.
_OPERANDS = {
    "CONV_2D": (0, 1),
    "DEPTHWISE_CONV_2D": (0, 1),
    "TRANSPOSE_CONV": (2, 1),
    "FULLY_CONNECTED": (0, 1),
    "BATCH_MATMUL": (0, 1),
    "SVDF": (0, 1),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (0, 2),
}


def hybrid_layers(path: Path) -> list[Layer]:
    """The layers of every subgraph that tflite-micro has no kernel for, because they are hybrid."""
    file = parse(read_model_bytes(path), str(path))
    operators = (operator for subgraph in file.subgraphs for operator in subgraph.operators)
    return [layer_of(operator) for operator in operators if _is_hybrid(operator)]


def _is_hybrid(operator: FileOperator) -> bool:
    operands = dict(enumerate(operator.inputs))
    data, weights = map(operands.get, _OPERANDS.get(operator.kind, (-1, -1)))
    return bool(data and weights and data.type_name == "FLOAT32" and "INT" in weights.type_name)
