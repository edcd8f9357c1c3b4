"""The field tables of TOSA 1.0, which 1.1 only appends to."""

from collections.abc import Mapping

from npu_sim.formats.tosa.fields import (
    BOOL,
    BYTES,
    IGNORED,
    INT32,
    INTS,
    STRING,
    STRINGS,
    UINT32,
    UINT64,
    Enum,
    Field,
    FlatTable,
    Scalar,
    Union,
    Vector,
)

IDENTIFIER = b"TOSA"
MAX_RANK = 6
"""The one limit of level 8K that Arm's tools apply at every level."""

_OPERATORS_1_0 = """
    ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D CLAMP
    ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND
    LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS
    BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN SELECT EQUAL GREATER
    GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE
    REVERSE SLICE TILE TRANSPOSE GATHER SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP
    VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE
"""
OPERATORS_1_1 = """
    MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM CONCAT_SHAPE ADD_SHAPE SUB_SHAPE
    MUL_SHAPE SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE MOD_SHAPE
    DIV_CEIL_SHAPE DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE CONV2D_BLOCK_SCALED MAX_POOL2D_ADAPTIVE
    AVG_POOL2D_ADAPTIVE RESHAPE_BLOCK_SCALED ROW_GATHER_BLOCK_SCALED ROW_GATHER MATMUL_T ARGMIN
"""
OP = Enum(_OPERATORS_1_0 + OPERATORS_1_1)
DTYPE = Enum(
    "BOOL INT4 INT8 INT16 INT32 INT48 FP32 FP16 BF16 SHAPE FP8E4M3 FP8E5M2 "
    "FP6E2M3 FP6E3M2 FP4E2M1 FP8UE8M0 INT64 MXINT8"
)
RESIZE_MODE = Enum("NEAREST BILINEAR")
_NAN_MODE = Enum("PROPAGATE IGNORE")
_ROUNDING_MODE = Enum("SINGLE_ROUND INEXACT_ROUND DOUBLE_ROUND")

_CONVOLUTION = {"pad": INTS, "stride": INTS, "dilation": INTS, "local_bound": BOOL, "acc_type": DTYPE}
_WINDOW = {"kernel": INTS, "stride": INTS, "pad": INTS}
_AXIS = {"axis": INT32}
_NAN = {"nan_mode": _NAN_MODE}
_FIELDS: dict[str, Mapping[str, Field]] = {
    _OPERATORS_1_0: {},
    "ARGMAX REDUCE_MAX REDUCE_MIN": {**_AXIS, **_NAN},
    "AVG_POOL2D": {**_WINDOW, "acc_type": DTYPE},
    "MAX_POOL2D": {**_WINDOW, **_NAN},
    "CONV2D CONV3D DEPTHWISE_CONV2D": _CONVOLUTION,
    "TRANSPOSE_CONV2D": {"out_pad": INTS, "stride": INTS, "local_bound": BOOL, "acc_type": DTYPE},
    "FFT2D": {"inverse": BOOL, "local_bound": BOOL},
    "RFFT2D": {"local_bound": BOOL},
    "CLAMP": {"min_val": BYTES, "max_val": BYTES, **_NAN},
    "ARITHMETIC_RIGHT_SHIFT": {"round": BOOL},
    "MAXIMUM MINIMUM": _NAN,
    "REDUCE_ALL REDUCE_ANY REDUCE_PRODUCT REDUCE_SUM CONCAT REVERSE": _AXIS,
    "TRANSPOSE": {"perms": INTS},
    "RESIZE": {"mode": RESIZE_MODE},
    "CAST": {"input_unsigned": BOOL},
    "RESCALE": {
        "scale32": BOOL,
        "rounding_mode": _ROUNDING_MODE,
        "per_channel": BOOL,
        "input_unsigned": BOOL,
        "output_unsigned": BOOL,
    },
    "CUSTOM": {"operator_name": STRING, "domain_name": STRING, "implementation_attrs": BYTES},
    "COND_IF": {"then_graph": STRING, "else_graph": STRING},
    "WHILE_LOOP": {"cond_graph": STRING, "body_graph": STRING},
}
ATTRIBUTES = {name: fields for names, fields in _FIELDS.items() for name in names.split()}
"""The attribute fields of each operator of 1.0."""

_SPELLINGS = {"Argmax": "ArgMax", "Argmin": "ArgMin", "Intdiv": "IntDiv", "Matmul": "MatMul"}
_SPELLINGS |= {"Fft2d": "FFT2d", "Rfft2d": "RFFT2d"}


def attribute_type(operator: str) -> str:
    """The name of an operator's attribute table."""
    words = (word.capitalize() for word in operator.split("_"))
    return "".join(_SPELLINGS.get(word, word) for word in words) + "Attribute"


_VERSION_NUMBER = Scalar("i", "Int32", default=-1)
VERSION = FlatTable(
    _major=_VERSION_NUMBER, _minor=_VERSION_NUMBER, _patch=_VERSION_NUMBER, _draft=Scalar("?", "Bool", True)
)


def tensor_table(dtype: Field) -> FlatTable:
    return FlatTable(
        name=STRING,
        shape=INTS,
        type=dtype,
        data=BYTES,
        variable=BOOL,
        is_unranked=BOOL,
        variable_name=STRING,
        offset=UINT64,
        size=UINT64,
    )


_SHAPES = Vector(FlatTable(name=STRING, rank=UINT32, data=BYTES))


def block_table(operator: FlatTable, tensor: FlatTable, shapes: Field = _SHAPES) -> FlatTable:
    return FlatTable(
        name=STRING,
        operators=Vector(operator),
        tensors=Vector(tensor),
        inputs=STRINGS,
        outputs=STRINGS,
        shapes=shapes,
    )


def graph_table(block: FlatTable) -> FlatTable:
    regions = Vector(FlatTable(name=STRING, blocks=Vector(block)))
    return FlatTable(version=VERSION, regions=regions, software_version=IGNORED)


def _operator_table(attributes: dict[str, Field]) -> FlatTable:
    return FlatTable(
        op=OP,
        attribute_type=Enum(" ".join(map(attribute_type, OP.names[1:])), "B", "Uint8", zero="NONE"),
        attribute=Union(attributes),
        inputs=STRINGS,
        outputs=STRINGS,
    )


_TABLES: dict[str, Field] = {
    attribute_type(op): FlatTable(True, **fields) for op, fields in ATTRIBUTES.items()
}
GRAPH = graph_table(block_table(_operator_table(_TABLES), tensor_table(DTYPE)))
OUTLINE = graph_table(block_table(_operator_table({}), FlatTable(), IGNORED))
"""Enough to tell whether a file numbers its operators and types as 1.0 does."""
