"""What each of tflite-micro's reference kernels takes from the arena, with 64-bit pointers."""

import math
from collections.abc import Callable, Iterator

from npu_sim.formats.tflite.arena import NPU_KIND
from npu_sim.formats.tflite.container import FileOperator, FileTensor
from npu_sim.ir.sizes import round_up

ALIGNMENT = 16
"""Of every tensor, and of every buffer that a kernel asks for."""

# An operator's parsed options and its kernel's record. Those that are missing here have next to none.
_RECORD_BYTES = {
    16: "RELU6 L2_NORMALIZATION CAST SPACE_TO_BATCH_ND PACK UNPACK SPLIT SPLIT_V CALL_ONCE ASSIGN_VARIABLE",
    32: "SELECT_V2 HARD_SWISH LOGISTIC TANH GATHER_ND DEPTH_TO_SPACE SPACE_TO_DEPTH ABS RSQRT IF WHILE",
    40: "DIV PRELU RESHAPE GATHER EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL CIRCULAR_BUFFER",
    48: f"RELU LEAKY_RELU LOG_SOFTMAX QUANTIZE DEQUANTIZE SQUEEZE MIRROR_PAD VAR_HANDLE {NPU_KIND}",
    56: "MUL CUMSUM ADD_N",
    64: "PAD PADV2",
    72: "SUB MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL EMBEDDING_LOOKUP",
    80: "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D ADD",
    96: "SOFTMAX CONCATENATION SVDF",
    112: "FULLY_CONNECTED SQUARED_DIFFERENCE STRIDED_SLICE BATCH_MATMUL",
    128: "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV TFLite_Detection_PostProcess",
    272: "ELU",
    800: "UNIDIRECTIONAL_SEQUENCE_LSTM",
}
_RECORDS = {kind: size for size, kinds in _RECORD_BYTES.items() for kind in kinds.split()}
_CHANNEL_AXES = {"CONV_2D": 0, "TRANSPOSE_CONV": 0, "DEPTHWISE_CONV_2D": -1}
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL")
_LIGHTLY_PREPARED = ("MAXIMUM", "MINIMUM", "RESHAPE", "PACK", "UNPACK", "SPLIT", "SPLIT_V", NPU_KIND)
_DESCRIBED_AGAIN = {"CONCATENATION": 1, "REDUCE_MAX": 2, "REDUCE_MIN": 2}
_SOFTMAX_TABLE_BYTES = 2 * 513
_TRANSPOSED_HEADER_BYTES = 64

Size = Callable[[FileTensor], int]


def persistent_bytes(operator: FileOperator, size: Size) -> int:
    """What the operator keeps for as long as the interpreter lives."""
    kind, inputs = operator.kind, operator.inputs
    source, weights = (*inputs, None, None)[:2]
    buffers = []
    if weights and weights.shape and kind in _CHANNEL_AXES:
        buffers = [4 * weights.shape[_CHANNEL_AXES[kind]]] * 2  # Multipliers and shifts, even for floats.
    elif weights and kind == "FULLY_CONNECTED" and len(weights.scales) > 1:
        buffers = [4 * len(weights.scales)] * 2
    elif source and kind == "SOFTMAX" and source.type_name == "INT16":
        buffers = [_SOFTMAX_TABLE_BYTES] * 2
    elif source and weights and kind == "BATCH_MATMUL":
        copied = ((source, operator.options.get("adjX")), (weights, not operator.options.get("adjY")))
        buffers = [_TRANSPOSED_HEADER_BYTES + size(tensor) for tensor, is_copied in copied if is_copied]
    return _RECORDS.get(kind, 0) + sum(round_up(each, ALIGNMENT) for each in buffers)


def described_tensors(operator: FileOperator) -> list[FileTensor]:
    """The tensors whose full descriptions the kernel holds at once, while it is prepared."""
    tensors = [*filter(None, operator.inputs), *operator.outputs]
    if operator.kind in _LIGHTLY_PREPARED:
        return tensors[:1] + tensors[-1:]
    if operator.kind in _CHANNEL_AXES:
        # The input, the weights and the result are described again, to find each channel's multiplier.
        tensors = tensors[operator.kind == "TRANSPOSE_CONV" :]
        return tensors + tensors[:2] + tensors[-1:]
    return tensors + tensors[-1:] * _DESCRIBED_AGAIN.get(operator.kind, 0)


def scratch_buffers(operator: FileOperator, size: Size) -> Iterator[int]:
    """The sizes of the buffers that the operator needs only while it runs."""
    kind, inputs = operator.kind, [tensor for tensor in operator.inputs if tensor]
    if not (inputs and operator.outputs):
        return
    source, result = inputs[0], operator.outputs[0]
    width = size(result) and result.dtype.packed_size(1)
    results, is_quantised = size(result) // (width or 1), result.type_name in ("INT8", "INT16")
    yield from (2 * size(tensor) for tensor in inputs[1:2] if tensor.type_name == "INT4")
    if kind == NPU_KIND:
        yield from [8 * (len(operator.inputs) + len(operator.outputs))] * 2  # Addresses and sizes.
    elif kind == "TRANSPOSE_CONV" and is_quantised:
        yield 4 * size(result)  # Sums of 32 bits for int8, and of 64 for int16.
    elif kind in _REDUCTIONS:
        yield from [4 * len(source.shape)] * 2
        yield from [4 * results] * (is_quantised and kind in ("MEAN", "SUM"))
    elif kind == "MIRROR_PAD":
        yield from [4 * len(source.shape)] * 2
    elif kind == "ADD_N":
        yield 8 * len(inputs)
    elif kind == "SVDF":
        yield 4 * results * int(operator.options.get("rank", 1))
        yield from [4 * results] * is_quantised
    elif kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        yield from [max((size(tensor) for tensor in inputs if tensor.is_variable), default=0)] * 4
    elif kind == "TFLite_Detection_PostProcess" and len(inputs) > 1 and len(inputs[1].shape) == 3:
        yield from _detection_buffers(*inputs[1].shape[1:], math.prod(result.shape[:2]))


def _detection_buffers(boxes: int, classes: int, detections: int) -> list[int]:
    """`classes` includes the background. Each buffer has so many bytes for each anchor box."""
    kept = 4 * detections
    lists = [kept, kept, kept, 4 * max(classes - 1, detections), 4 * min(boxes, detections)]
    return [boxes * each for each in (1, 16, 4 * classes, 4, 4, 4, *lists)]
