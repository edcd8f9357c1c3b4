"""The field tables of TOSA 0.30 to 0.80, merged where a field's form shows which version wrote it."""

from typing import Any

from npu_sim.formats.tosa import schema
from npu_sim.formats.tosa.fields import (
    BOOL,
    BYTES,
    FLOAT32,
    IGNORED,
    INT16,
    INT32,
    INTS,
    STRING,
    STRINGS,
    Buffer,
    Enum,
    Field,
    FlatTable,
    Record,
    Union,
    Vector,
)

OP = Enum("""
    ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FULLY_CONNECTED MATMUL MAX_POOL2D TRANSPOSE_CONV2D CLAMP
    RESERVED SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND
    LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS
    BITWISE_NOT CEIL CLZ EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SELECT EQUAL GREATER GREATER_EQUAL
    REDUCE_ANY REDUCE_ALL REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE
    TILE TRANSPOSE GATHER SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP FFT2D RFFT2D
    ERF DIM
""")
DTYPE = Enum("BOOL UINT8 INT4 INT8 INT16 INT32 INT48 FP32 UINT16 FP16 BF16 SHAPE")


class _Float(Field):
    """A float32: in place until the middle of 0.51, then in a vector of 4 or 8 bytes."""

    default = 0.0

    def decode(self, buffer: Buffer, position: int) -> float:
        # An offset to such a vector is so small that, read as a float, it would be a denormal.
        target = buffer.follow(position)
        is_offset = position < target <= len(buffer.data) - 4 and target - position < 1 << 23
        if is_offset and buffer.number("<I", target) in (0, 4, 8):
            return self._first(BYTES.decode(buffer, position))
        return FLOAT32.decode(buffer, position)

    def parse(self, value: Any) -> float:
        return self._first(BYTES.parse(value)) if isinstance(value, list) else FLOAT32.parse(value)

    def _first(self, data: bytes) -> float:
        return FLOAT32.decode(Buffer(data), 0) if data else 0.0


class _Resize(Field):
    """RESIZE was redefined in 0.40. The mode, which is never left out, is the last field of both forms."""

    _FIXED_POINT = FlatTable(
        True,
        output_size=INTS,
        stride=INTS,
        offset=INTS,
        shift=INT32,
        stride_fp=Vector(FLOAT32),
        offset_fp=Vector(FLOAT32),
        mode=schema.RESIZE_MODE,
    )
    FRACTION = FlatTable(
        True, scale=Vector(INT16), offset=Vector(INT16), border=Vector(INT16), mode=schema.RESIZE_MODE
    )

    def decode(self, buffer: Buffer, position: int) -> Record:
        is_old = any(buffer.slots(position)[len(self.FRACTION.fields) :])
        return (self._FIXED_POINT if is_old else self.FRACTION).decode(buffer, position)

    def parse(self, value: Any) -> Record:
        is_old = isinstance(value, dict) and "output_size" in value
        return (self._FIXED_POINT if is_old else self.FRACTION).parse(value)


_ZERO_POINTS = {"input_zp": INT32, "weight_zp": INT32}
# One slot holds accum_dtype in 0.50 and local_bound in 0.80.1. Neither changes what we compute.
_HINTS = {"accum_dtype": IGNORED, "local_bound": IGNORED}
_FIELDS: dict[str, dict[str, Field]] = {
    "Pool": {"pad": INTS, "kernel": INTS, "stride": INTS, "input_zp": INT32, "output_zp": INT32, **_HINTS},
    "Conv": {"pad": INTS, "stride": INTS, "dilation": INTS, **_ZERO_POINTS, **_HINTS},
    "TransposeConv": {"out_pad": INTS, "stride": INTS, "output_shape": INTS, **_ZERO_POINTS, **_HINTS},
    "Pad": {"padding": INTS, "pad_const_int": INT32, "pad_const_fp": _Float()},
    "Axis": {"axis": INT32},
    "Reshape": {"new_shape": INTS},
    "Slice": {"start": INTS, "size": INTS},
    "Tile": {"multiples": INTS},
    "Resize": {},
    "Clamp": {"min_int": INT32, "max_int": INT32, "min_fp": _Float(), "max_fp": _Float()},
    "Rescale": {
        **dict.fromkeys(["input_zp", "output_zp"], INT32),
        **dict.fromkeys(["multiplier", "shift"], INTS),
        **dict.fromkeys(
            ["scale32", "double_round", "per_channel", "input_unsigned", "output_unsigned"], BOOL
        ),
    },
    "Mul": {"shift": INT32},
    "ArithmeticRightShift": {"round": BOOL},
    "CondIf": {"then_branch": STRING, "else_branch": STRING},
    "WhileLoop": {"cond_branch": STRING, "body_branch": STRING},
    "Transpose": {"perms": INTS},
    "Table": {"table": Vector(INT16)},
    "MatMul": {"a_zp": INT32, "b_zp": INT32, **_HINTS},
    "FullyConnected": {**_ZERO_POINTS, **_HINTS},
    "Negate": {"input1_zp": INT32, "output_zp": INT32},
}
TABLES = {f"{name}Attribute": FlatTable(True, **fields) for name, fields in _FIELDS.items()}
ATTRIBUTE_TYPES = {
    operator: f"{name}Attribute"
    for name, operators in {
        "Pool": "AVG_POOL2D MAX_POOL2D",
        "Conv": "CONV2D CONV3D DEPTHWISE_CONV2D",
        "TransposeConv": "TRANSPOSE_CONV2D",
        "Axis": "ARGMAX CONCAT REVERSE DIM REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT "
        "REDUCE_SUM",
    }.items()
    for operator in operators.split()
} | {
    operator: schema.attribute_type(operator)
    for operator in OP.names
    if schema.attribute_type(operator) in TABLES
}

# Until just before 0.30, zero points had a table beside the attributes. Arm's 0.30 examples still use it.
_QUANT_INFO = {
    "UnaryQuantInfo": FlatTable(input_zp=INT32, output_zp=INT32),
    "ConvQuantInfo": FlatTable(**_ZERO_POINTS),
    "MatMulQuantInfo": FlatTable(a_zp=INT32, b_zp=INT32),
    "PadQuantInfo": FlatTable(input_zp=INT32),
}
_OPERATOR = FlatTable(
    op=OP,
    attribute_type=Enum(
        " ".join([*TABLES, "CustomAttribute FFTAttribute RFFTAttribute"]), "B", "Uint8", zero="NONE"
    ),
    attribute=Union({**TABLES, "ResizeAttribute": _Resize()}),
    inputs=STRINGS,
    outputs=STRINGS,
    quant_info_type=Enum(" ".join(_QUANT_INFO), "B", "Uint8", zero="NONE"),
    quant_info=Union(_QUANT_INFO),
)
_BLOCK = schema.block_table(_OPERATOR, schema.tensor_table(DTYPE))
GRAPH = schema.graph_table(_BLOCK)
GRAPH_OF_BLOCKS = FlatTable(version=schema.VERSION, blocks=Vector(_BLOCK))
"""The root table of files before 0.51, which lists blocks rather than regions."""
