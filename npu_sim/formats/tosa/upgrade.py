"""Translates each operator of TOSA 0.30 to 0.80 into operators of 1.0.

- FULLY_CONNECTED becomes a 1x1 CONV2D between reshapes.
- The `out_pad` of 0.30's TRANSPOSE_CONV2D crops, and is negated. If the file states no version, the
  declared shape decides.
- RESIZE of 0.30 becomes the equal fraction.
- A logical shift of int8 or int16 by up to 31 is done in int32.
- fp16 operands with an fp32 result are cast first.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from math import isfinite, lcm

import numpy as np

from npu_sim.errors import UnsupportedError
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.formats.tosa import operators
from npu_sim.formats.tosa.call import TosaCall
from npu_sim.formats.tosa.operators import CLASSES, Fields
from npu_sim.ir import DType, Tensor, ops, require
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.resize import LARGEST_EXTENT, LARGEST_NUMERATOR


def add_operator(call: TosaCall) -> Sequence[Tensor]:
    kind = call.layer.kind
    if kind in _REWRITES:
        count, rewrite = _REWRITES[kind]
        call.expect_inputs(count)
        return rewrite(call)
    require(call.inputs, "has no inputs")
    fields = operators.plain_fields(call) | (_FIELDS[kind](call) if kind in _FIELDS else {})
    operator = CLASSES[kind](**fields)
    # Data could be moved at rank 0, and converters moved unsigned data too.
    was_legal = isinstance(operator, ops.Movement) and (call.dtype.is_unsigned or not call.inputs[0].shape)
    return call.finish(operator, call.inputs, checked=not was_legal)


def _copied(*names: str) -> Callable[[TosaCall], Fields]:
    return lambda call: {name: call[name] for name in names}


def _rounded(value: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(dtype.numpy.type(value))


def _clamp(call: TosaCall) -> Fields:
    if call.dtype.is_float:
        return {"low": _rounded(call["min_fp"], call.dtype), "high": _rounded(call["max_fp"], call.dtype)}
    # Converters wrote int32's largest value for "no limit", whatever the type.
    least, greatest = call.dtype.range
    return {"low": max(call["min_int"], least), "high": min(call["max_int"], greatest)}


def _pad(call: TosaCall) -> Fields:
    value = _rounded(call["pad_const_fp"], call.dtype) if call.dtype.is_float else call["pad_const_int"]
    return {"padding": call["padding"], "value": bool(value) if call.dtype is DType.BOOL else value}


def _rescale(call: TosaCall) -> Fields:
    zero_points = _copied("input_zp", "output_zp")(call)
    rounding = Rounding.DOUBLE if call["double_round"] else Rounding.SINGLE
    return operators.rescale_fields(call, call["multiplier"], call["shift"], zero_points, rounding)


def _weighted_inputs(call: TosaCall) -> list[Tensor]:
    """fp16 operands could give an fp32 result. Widening them first is exact."""
    if call.dtype is not DType.FP16 or call.declared[0].dtype is not DType.FP32:
        return list(call.inputs)
    return [
        call.step(ops.Cast(DType.FP32), tensor) if tensor.dtype is DType.FP16 else tensor
        for tensor in call.inputs
    ]


def _convolution(call: TosaCall) -> Sequence[Tensor]:
    fields = operators.plain_fields(call) | _copied("input_zp", "weight_zp")(call)
    return call.finish(CLASSES[call.layer.kind](**fields), _weighted_inputs(call))


def _transpose_convolution(call: TosaCall) -> Sequence[Tensor]:
    """Up to 0.30 `out_pad` crops the output, and from 0.40 it is added."""
    inputs = _weighted_inputs(call)
    fields = _copied("stride", "input_zp", "weight_zp")(call)
    adding = ops.TransposeConv2d(out_pad=call["out_pad"], **fields)
    if call.version is None:
        # Only one sign gives the declared shape, unless the padding is 0 or partly negative.
        crops = adding.output_types([tensor.type for tensor in inputs])[0] != call.declared[0]
        crops &= min(call["out_pad"]) >= 0
    else:
        crops = call.version < (0, 40)
    cropping = ops.TransposeConv2d(out_pad=tuple(-pad for pad in call["out_pad"]), **fields)
    if not crops:
        return call.finish(adding, inputs)
    ops.Weighted.check_tosa(cropping, [tensor.type for tensor in inputs])
    return call.finish(cropping, inputs, checked=False)


def _fully_connected(call: TosaCall) -> Sequence[Tensor]:
    data, weights, bias = _weighted_inputs(call)
    rules.require_rank(data.type, 2)
    rules.require_rank(weights.type, 2, "weights")

    def as_image(matrix: Tensor) -> Tensor:
        shape = (matrix.shape[0], 1, 1, matrix.shape[1])
        if matrix.data is None:
            return call.step(ops.Reshape(shape), matrix)
        return call.builder.constant(matrix.data.reshape(shape), matrix.dtype, f"{matrix.name}/1x1")

    convolution = ops.Conv2d(input_zp=call["input_zp"], weight_zp=call["weight_zp"])
    inputs = [as_image(data), as_image(weights), bias]
    image = call.step(convolution, *inputs)
    convolution.check_tosa([tensor.type for tensor in inputs])
    return call.finish(ops.Reshape((image.shape[0], image.shape[3])), [image], checked=False)


def _logical_shift(call: TosaCall) -> Sequence[Tensor]:
    """The count could reach 31 for any type. 1.0 allows that only for int32."""
    operator, (values, counts) = CLASSES[call.layer.kind](), call.inputs
    is_short = counts.data is not None and counts.data.max() < call.dtype.bits
    if call.dtype not in rules.NARROW_INTEGERS or is_short:
        return call.finish(operator, call.inputs)
    operator.output_types([values.type, counts.type])
    values, counts = (call.step(ops.Cast(DType.INT32), tensor) for tensor in call.inputs)
    mask = call.builder.constant(np.full((1,) * values.type.rank, (1 << call.dtype.bits) - 1), DType.INT32)
    shifted = call.step(operator, call.step(ops.BitwiseAnd(), values, mask), counts)
    return call.finish(ops.Cast(call.dtype), [shifted])


def _dim(call: TosaCall) -> Sequence[Tensor]:
    rules.require_axis(call.inputs[0].type, call["axis"])
    extent = np.full((1,) * min(call.declared[0].rank, 1), call.inputs[0].shape[call["axis"]])
    return [call.builder.constant(extent, DType.INT48, call.names[0])]


def _resize(call: TosaCall) -> Sequence[Tensor]:
    bilinear = call.choice("mode", operators.BILINEAR)
    if "scale" in call.attributes:
        geometry = _copied("scale", "offset", "border")(call)
        return call.finish(ops.Resize(bilinear=bilinear, **geometry), call.inputs)
    # Up to 0.30, output position p samples the input at p * stride + offset, in fixed or floating point.
    rules.require_rank(call.inputs[0].type, 4)
    rules.require_values("output_size", call["output_size"], 2, least=1)
    largest = max(*call["output_size"], *call.inputs[0].shape[1:3])
    require(largest <= LARGEST_EXTENT, f"height and width must be at most {LARGEST_EXTENT}, not {largest}")
    scale, offsets, borders = [], [], []
    for axis, (numerator, stride, offset) in enumerate(_sampling_grid(call)):
        require(max(stride, abs(offset)) < 16 * numerator, "the stride and offset must be below 16 pixels")
        last_sample = (call["output_size"][axis] - 1) * stride + offset
        scale += [numerator, stride]
        offsets.append(offset)
        borders.append(last_sample - (call.inputs[0].shape[1 + axis] - 1) * numerator)
    operator = ops.Resize(scale=tuple(scale), offset=tuple(offsets), border=tuple(borders), bilinear=bilinear)
    return call.finish(operator, call.inputs, checked=False)


def _sampling_grid(call: TosaCall) -> list[tuple[int, int, int]]:
    """For each axis, a unit, and the stride and offset in that unit."""
    names = ("stride_fp", "offset_fp") if call.dtype.is_float else ("stride", "offset")
    for name in names:
        rules.require_values(name, call[name], 2)
    pairs = zip(*(call[name] for name in names), strict=True)
    if not call.dtype.is_float:
        require(1 <= call["shift"] <= 11, f"shift must be from 1 to 11, not {call['shift']}")
        return [(1 << call["shift"], stride, offset) for stride, offset in pairs]
    grid = []
    for pair in pairs:
        stride, offset = (_fraction(call, value) for value in pair)
        unit = lcm(stride.denominator, offset.denominator)
        grid.append((unit, int(stride * unit), int(offset * unit)))
    return grid


def _fraction(call: TosaCall, value: float) -> Fraction:
    """The ratio of sizes that a float32 stands for. JSON keeps only six decimals of it."""
    require(isfinite(value), f"a stride or offset must be finite, not {value}")
    fraction = Fraction(value).limit_denominator(LARGEST_NUMERATOR)
    if abs(fraction - value) > 1e-6:
        raise UnsupportedError(
            f"{call.layer}: the stride or offset {value} of TOSA 0.30 is not a fraction that 1.0 can state"
        )
    return fraction


_FIELDS: dict[str, Callable[[TosaCall], Fields]] = {
    "AVG_POOL2D": _copied("input_zp", "output_zp"),
    "MATMUL": lambda call: _copied("a_zp", "b_zp")(call) | operators.matmul_result(call),
    "CLAMP": _clamp,
    "MUL": _copied("shift"),
    "TABLE": lambda call: {"entries": call["table"]},
    "NEGATE": lambda call: {"input_zp": call["input1_zp"], "output_zp": call["output_zp"]},
    "PAD": _pad,
    "RESHAPE": lambda call: {"shape": operators.filled_shape(call, call["new_shape"])},
    "SLICE": _copied("start", "size"),
    "TILE": _copied("multiples"),
    "CAST": lambda call: {"dtype": call.declared[0].dtype},
    "RESCALE": _rescale,
}
"""Operators that stay one operator: their fields, beyond those that keep their names."""

_REWRITES: dict[str, tuple[int, Callable[[TosaCall], Sequence[Tensor]]]] = {
    "CONV2D": (3, _convolution),
    "CONV3D": (3, _convolution),
    "DEPTHWISE_CONV2D": (3, _convolution),
    "TRANSPOSE_CONV2D": (3, _transpose_convolution),
    "FULLY_CONNECTED": (3, _fully_connected),
    "LOGICAL_LEFT_SHIFT": (2, _logical_shift),
    "LOGICAL_RIGHT_SHIFT": (2, _logical_shift),
    "RESIZE": (1, _resize),
    "DIM": (1, _dim),
}
"""The others, each with its number of inputs."""
