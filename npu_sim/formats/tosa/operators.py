"""How each operator of a TOSA 1.0 file becomes one of ours: its constant operands turn into fields."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from npu_sim.errors import UnsupportedError
from npu_sim.fixedpoint.multiplier import LONGEST_SHIFT
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.tosa import schema
from npu_sim.formats.tosa.call import TosaCall
from npu_sim.ir import DType, Operator, Tensor, ops, require

CLASSES: dict[str, Any] = {
    vars(member)["name"]: member
    for _, member in inspect.getmembers(ops, inspect.isclass)
    if vars(member).get("name") in schema.ATTRIBUTES
}
"""Our class for each operator of 1.0 that computes something."""

ACCUMULATORS = {
    DType.INT8: ("INT32",),
    DType.INT16: ("INT48",),
    DType.FP16: ("FP32", "FP16"),
    DType.FP32: ("FP32",),
}
"""A convolution's legal `acc_type`s, widest first. Our sums are more exact than any of them."""
POOL_ACCUMULATORS = ACCUMULATORS | {DType.INT16: ("INT32",)}
ROUNDING_MODES = {"SINGLE_ROUND": Rounding.SINGLE, "DOUBLE_ROUND": Rounding.DOUBLE}
BILINEAR = {"NEAREST": False, "BILINEAR": True}
_SAME_NAME = ("axis", "kernel", "stride", "pad", "dilation", "out_pad", "perms", "round")

Fields = dict[str, Any]


def add_operator(call: TosaCall) -> Sequence[Tensor]:
    kind = call.layer.kind
    fields = plain_fields(call)
    if "nan_mode" in call.attributes and call.inputs and call.dtype.is_float:
        fields["ignore_nan"] = call.choice("nan_mode", {"PROPAGATE": False, "IGNORE": True})
    data = call.inputs
    if kind in _READERS:
        data_count, constant_count, read = _READERS[kind]
        call.expect_inputs(data_count + constant_count)
        data = call.inputs[:data_count]
        fields |= read(call)
    for tensor in data:
        require(tensor.dtype is not DType.INT64, f"'{tensor.name}' must be a tensor, but is a shape")
    operator: Operator = CLASSES[kind](**fields)
    return call.finish(operator, data)


def plain_fields(call: TosaCall) -> Fields:
    return {name: call[name] for name in _SAME_NAME if name in call.attributes}


def _zero_point(call: TosaCall, position: int, role: str, dtype: DType) -> int:
    value = call.value(position, role, dtype)
    require(not dtype.is_float or value == 0, f"{role} must be 0 for {dtype}, not {value}")
    return int(value)


def _zero_points(call: TosaCall, first: int, **dtypes: DType) -> Fields:
    return {
        role: _zero_point(call, position, role, dtype)
        for position, (role, dtype) in enumerate(dtypes.items(), first)
    }


def _check_accumulator(call: TosaCall, legal: dict[DType, tuple[str, ...]]) -> None:
    if call.dtype in legal:
        call.choice("acc_type", dict.fromkeys(legal[call.dtype]))


def _convolution(call: TosaCall) -> Fields:
    _check_accumulator(call, ACCUMULATORS)
    return _zero_points(call, 3, input_zp=call.dtype, weight_zp=call.inputs[1].dtype)


def _average_pool(call: TosaCall) -> Fields:
    _check_accumulator(call, POOL_ACCUMULATORS)
    return _negate(call)


def _negate(call: TosaCall) -> Fields:
    return _zero_points(call, 1, input_zp=call.dtype, output_zp=call.dtype)


def _matmul(call: TosaCall) -> Fields:
    return _zero_points(call, 2, a_zp=call.dtype, b_zp=call.inputs[1].dtype) | matmul_result(call)


def matmul_result(call: TosaCall) -> Fields:
    return {"widen_result": call.dtype is DType.FP16 and call.declared[0].dtype is DType.FP32}


def _clamp(call: TosaCall) -> Fields:
    def limit(name: str) -> float:
        size = call.dtype.packed_size(1)
        require(len(call[name]) >= size, f"{name} must have {size} bytes, not {len(call[name])}")
        return call.dtype.unpack(call[name], 1).item()

    return {"low": limit("min_val"), "high": limit("max_val")}


def _mul(call: TosaCall) -> Fields:
    shift = call.value(2, "shift", DType.INT8)
    call.require_predictable([shift], 0, 63 if call.dtype is DType.INT32 else 0, f"a shift of {call.dtype}")
    return {"shift": shift}


def _resize(call: TosaCall) -> Fields:
    geometry = {role: call.shape(at, role) for at, role in enumerate(("scale", "offset", "border"), 1)}
    return geometry | {"bilinear": call.choice("mode", BILINEAR)}


def _cast(call: TosaCall) -> Fields:
    if call["input_unsigned"]:
        raise UnsupportedError(f"{call.layer}: input_unsigned belongs to TOSA 1.1, and is not supported")
    return {"dtype": call.declared[0].dtype}


def _rescale(call: TosaCall) -> Fields:
    if call["rounding_mode"] == "INEXACT_ROUND":
        raise UnsupportedError(f"{call.layer}: the EXT-INEXACTROUND extension is not supported")
    return rescale_fields(
        call,
        call.values(1, "multiplier", DType.INT32 if call["scale32"] else DType.INT16),
        call.values(2, "shift", DType.INT8),
        _zero_points(call, 3, input_zp=call.dtype, output_zp=call.declared[0].dtype),
        call.choice("rounding_mode", ROUNDING_MODES),
    )


def rescale_fields(
    call: TosaCall, multiplier: Sequence[int], shift: Sequence[int], zero_points: Fields, rounding: Rounding
) -> Fields:
    shape, dtype = call.inputs[0].shape, call.declared[0].dtype
    require(shape or not call["per_channel"], "per_channel needs an input of rank 1 or more")
    channels = shape[-1] if call["per_channel"] else 1
    require(
        len(multiplier) == len(shift) == channels,
        f"needs {channels} multipliers and shifts, not {len(multiplier)} and {len(shift)}",
    )
    fields = {name: bool(call[name]) for name in ("scale32", "input_unsigned", "output_unsigned")}
    # A file stores an unsigned zero point's bits in the signed type.
    for side, held in (("input", call.dtype), ("output", dtype)):
        if fields[f"{side}_unsigned"] and zero_points[f"{side}_zp"] < 0:
            zero_points[f"{side}_zp"] += 1 << held.bits
    fixed = {**fields, **zero_points, "dtype": dtype, "rounding": rounding}
    # An illegal graph is an error even if its factors also make it unpredictable.
    ops.Rescale(multiplier=(1,), shift=(2,), **fixed).check_tosa([call.inputs[0].type])
    call.require_predictable(multiplier, 0, DType.INT32.range[1], "a multiplier")
    call.require_predictable(shift, 2, LONGEST_SHIFT, "a shift")
    return fixed | {"multiplier": multiplier, "shift": shift}


def _reshape(call: TosaCall) -> Fields:
    shape = call.shape(1, "shape")
    return {"shape": filled_shape(call, shape) if -1 in call.declared[0].shape else shape}


def filled_shape(call: TosaCall, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Work out the one extent that may be given as -1."""
    known = math.prod(extent for extent in shape if extent != -1)
    size = call.inputs[0].type.size
    if shape.count(-1) != 1 or known <= 0 or size % known:
        return shape
    return tuple(size // known if extent == -1 else extent for extent in shape)


_READERS: dict[str, tuple[int, int, Callable[[TosaCall], Fields]]] = {
    "AVG_POOL2D": (1, 2, _average_pool),
    "CONV2D": (3, 2, _convolution),
    "CONV3D": (3, 2, _convolution),
    "DEPTHWISE_CONV2D": (3, 2, _convolution),
    "TRANSPOSE_CONV2D": (3, 2, _convolution),
    "MATMUL": (2, 2, _matmul),
    "CLAMP": (1, 0, _clamp),
    "MUL": (2, 1, _mul),
    "TABLE": (1, 1, lambda call: {"entries": call.values(1, "table", call.dtype)}),
    "NEGATE": (1, 2, _negate),
    "PAD": (
        1,
        2,
        lambda call: {"padding": call.shape(1, "padding"), "value": call.value(2, "pad_const", call.dtype)},
    ),
    "RESHAPE": (1, 1, _reshape),
    "SLICE": (1, 2, lambda call: {"start": call.shape(1, "start"), "size": call.shape(2, "size")}),
    "TILE": (1, 1, lambda call: {"multiples": call.shape(1, "multiples")}),
    "RESIZE": (1, 3, _resize),
    "CAST": (1, 0, _cast),
    "RESCALE": (1, 4, _rescale),
}
"""The number of data operands, the number of constant ones after them, and how to read the fields."""
