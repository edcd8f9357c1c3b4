"""Convolutions and the matrix product."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from npu_sim.ir import (
    Context,
    DType,
    EngineKind,
    Node,
    Primitive,
    Shape,
    TensorType,
    WorkClass,
    access,
    require,
)
from npu_sim.ir.access import AccessPattern, Axes, AxisDependence, AxisKind, Box
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.sums import Accumulating, dot, widen
from npu_sim.ir.ops.windows import Window, strided_overlaps

_RESULT_TYPES = {
    DType.INT8: DType.INT32,
    DType.INT16: DType.INT48,
    DType.FP16: DType.FP16,
    DType.FP32: DType.FP32,
}
_WEIGHT_TYPES = {
    DType.INT8: (DType.INT8, DType.INT4),
    DType.INT16: (DType.INT8,),
    DType.FP16: (DType.FP16,),
    DType.FP32: (DType.FP32,),
}


@dataclass(frozen=True, kw_only=True)
class Weighted(Accumulating):
    """Takes an input, weights and a bias, which has one value or one for each output channel."""

    arity = 3
    work = WorkClass.CONVOLUTION
    tosa_types = tuple(_RESULT_TYPES)
    rank: ClassVar[int] = 4

    input_zp: int = 0
    weight_zp: int = 0

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        data, weights, bias = inputs
        dtype = _RESULT_TYPES[data.dtype]
        rules.require_type(weights, _WEIGHT_TYPES[data.dtype], "weight")
        rules.require_type(bias, (dtype,), "bias")
        rules.require_rank(data, self.rank)
        rules.require_rank(weights, self.rank, "weights")
        rules.require_rank(bias, 1, "bias")
        taken, made = self.channels(weights.shape)
        require(data.shape[-1] == taken, f"the input has {data.shape[-1]} channels, the weights take {taken}")
        require(bias.size in (1, made), f"the bias must have 1 or {made} values, not {bias.size}")
        return TensorType((data.shape[0], *self.output_extents(data.shape, weights.shape), made), dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        data, weights, *bias = inputs
        channel = len(data) - 1
        depth, of_weights = self.channel_access(weights)
        of_bias = [
            tuple(access.identical(n, channel) if n > 1 else access.whole(n) for n in shape) for shape in bias
        ]
        return [self.input_access(data, weights, depth), of_weights, *of_bias]

    def channel_access(self, weights: Shape) -> tuple[AxisDependence, Axes]:
        """How the input's channels are read, and how the weights are."""
        depth, outputs = access.reduced(weights[-1]), access.identical(weights[0], self.rank - 1)
        return depth, (outputs, *map(access.whole, weights[1:-1]), depth)

    @abstractmethod
    def input_access(self, data: Shape, weights: Shape, channels: AxisDependence) -> Axes: ...

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        rules.require_tosa_zero_point("input_zp", self.input_zp, inputs[0].dtype)
        rules.require_tosa_zero_point("weight_zp", self.weight_zp, inputs[1].dtype)

    def finish(
        self, context: Context, total: np.ndarray, inputs: Sequence[np.ndarray], result: TensorType
    ) -> np.ndarray:
        biased = total + inputs[2]
        context.report_new_nans(biased, inputs, lambda *tame: self.accumulate(tame, result) + tame[2])
        return context.accumulated(biased, result.dtype)

    def channels(self, weights: Shape) -> tuple[int, int]:
        """The input and output channels."""
        return weights[-1], weights[0]

    def kernel(self, weights: Shape) -> Shape:
        return weights[1:-1]

    @abstractmethod
    def output_extents(self, data: Shape, weights: Shape) -> Shape: ...


@dataclass(frozen=True, kw_only=True)
class Convolution(Weighted):
    """Weights are [output channel, *kernel, input channel]."""

    pad: tuple[int, ...] = (0, 0, 0, 0)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)

    def window(self, weights: Shape) -> Window:
        return Window(self.kernel(weights), self.stride, self.dilation, self.pad)

    def output_extents(self, data: Shape, weights: Shape) -> Shape:
        return self.window(weights).output_extents(data[1:-1])

    def input_access(self, data: Shape, weights: Shape, channels: AxisDependence) -> Axes:
        return self.window(weights).axes(data, channels)

    def for_tile(self, box: Box, source: Box, axes: Axes) -> Self:
        return replace(self, pad=access.tile_padding(box, source, axes))

    def products(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        """Padding is never multiplied, so each weight meets at most min(input, output) positions."""
        return min(math.prod(each.shape[:-1]) for each in (inputs[0], result)) * inputs[1].size

    def accumulate(self, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        data, weights = widen(inputs[0], self.input_zp), widen(inputs[1], self.weight_zp)
        total = np.zeros(result.shape, data.dtype)
        for tap in self.window(weights.shape).taps(data.shape[1:-1]):
            total[tap.result] += _mix_channels(data[tap.source], weights[:, *tap.position])
        return total


def _mix_channels(data: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply the last axis by weights of [output channel, input channel]."""
    positions = data.shape[:-1]
    return dot(data.reshape(math.prod(positions), data.shape[-1]), weights.T).reshape(
        *positions, len(weights)
    )


@dataclass(frozen=True, kw_only=True)
class Conv2d(Convolution):
    name = "CONV2D"


@dataclass(frozen=True, kw_only=True)
class Conv3d(Convolution):
    name = "CONV3D"
    rank = 5

    pad: tuple[int, ...] = (0, 0, 0, 0, 0, 0)
    stride: tuple[int, ...] = (1, 1, 1)
    dilation: tuple[int, ...] = (1, 1, 1)


@dataclass(frozen=True, kw_only=True)
class DepthwiseConv2d(Convolution):
    """Weights are [height, width, input channel, multiplier]."""

    name = "DEPTHWISE_CONV2D"
    work = WorkClass.DEPTHWISE

    def channels(self, weights: Shape) -> tuple[int, int]:
        return weights[2], weights[2] * weights[3]

    def kernel(self, weights: Shape) -> Shape:
        return weights[:2]

    def channel_access(self, weights: Shape) -> tuple[AxisDependence, Axes]:
        depth = access.identical(weights[2], 3, divisor=weights[3])
        return depth, (*map(access.whole, weights[:2]), depth, access.whole(weights[3]))

    def accumulate(self, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        data, weights = widen(inputs[0], self.input_zp), widen(inputs[1], self.weight_zp)
        if weights.shape[3] > 1:
            data = data.repeat(weights.shape[3], axis=-1)
        total = np.zeros(result.shape, data.dtype)
        for tap in self.window(weights.shape).taps(data.shape[1:-1]):
            total[tap.result] += data[tap.source] * weights[tap.position].ravel()
        return total


@dataclass(frozen=True, kw_only=True)
class TransposeConv2d(Weighted):
    """Weights are laid out as for CONV2D. `out_pad` adds to the output's edges; negative values crop."""

    name = "TRANSPOSE_CONV2D"

    out_pad: tuple[int, ...] = (0, 0, 0, 0)
    stride: tuple[int, ...] = (1, 1)

    def output_extents(self, data: Shape, weights: Shape) -> Shape:
        rules.require_values("stride", self.stride, 2, least=1)
        rules.require_values("out_pad", self.out_pad, 4)
        extents = tuple(
            (data[1 + axis] - 1) * self.stride[axis] + taps + sum(self.out_pad[2 * axis : 2 * axis + 2])
            for axis, taps in enumerate(self.kernel(weights))
        )
        require(min(extents) >= 1, f"out_pad {list(self.out_pad)} crops the whole output")
        return extents

    def input_access(self, data: Shape, weights: Shape, channels: AxisDependence) -> Axes:
        """Output p takes tap t from input (p - out_pad - t) / stride."""
        spatial = []
        for axis, (stride, pad) in enumerate(zip(self.stride, self.out_pad[::2], strict=True), start=1):
            taps = range(-pad, -pad - weights[axis], -1)
            first = taps[-1] + stride - 1  # This rounds the division up.
            spatial.append(AxisDependence(AxisKind.WINDOWED, data[axis], axis, 1, first, -pad, stride, taps))
        return (access.identical(data[0], 0), *spatial, channels)

    def for_tile(self, box: Box, source: Box, axes: Axes) -> Self:
        edges: list[int] = []
        for axis, stride in enumerate(self.stride, start=1):
            before = source[axis].start * stride - axes[axis].last - box[axis].start
            unpadded = (len(source[axis]) - 1) * stride + len(axes[axis].taps)
            edges += [before, len(box[axis]) - unpadded - before]
        return replace(self, out_pad=tuple(edges))

    def products(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return math.prod(inputs[0].shape[:-1]) * inputs[1].size

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        super().check_tosa(inputs)
        kernel = self.kernel(inputs[1].shape)
        require(
            all(pad > -kernel[edge // 2] for edge, pad in enumerate(self.out_pad)),
            f"out_pad {list(self.out_pad)} must crop less than the kernel {list(kernel)}",
        )

    def accumulate(self, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        data, weights = widen(inputs[0], self.input_zp), widen(inputs[1], self.weight_zp)
        total = np.zeros(result.shape, data.dtype)
        rows, columns = (
            strided_overlaps(
                data.shape[1 + axis],
                self.stride[axis],
                np.arange(taps) + self.out_pad[2 * axis],
                result.shape[1 + axis],
            )
            for axis, taps in enumerate(self.kernel(weights.shape))
        )
        for (row, from_rows, to_rows), (column, from_columns, to_columns) in itertools.product(rows, columns):
            total[:, to_rows, to_columns] += _mix_channels(
                data[:, from_rows, from_columns], weights[:, row, column]
            )
        return total


@dataclass(frozen=True, kw_only=True)
class MatMul(Accumulating):
    """[N, H, C] by [N, C, W]."""

    name = "MATMUL"
    work = WorkClass.MATMUL
    arity = 2
    tosa_types = tuple(_RESULT_TYPES)

    a_zp: int = 0
    b_zp: int = 0
    widen_result: bool = False
    """fp16 operands give an fp32 result."""

    @property
    def weight_zp(self) -> int:
        """The second operand takes the place of a convolution's weights."""
        return self.b_zp

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        left, right = inputs
        rules.require_same_type(inputs)
        rules.require_rank(left, 3)
        rules.require_rank(right, 3)
        require(
            left.shape[::2] == right.shape[:2], f"cannot multiply {list(left.shape)} by {list(right.shape)}"
        )
        require(not self.widen_result or left.dtype is DType.FP16, f"{left.dtype} cannot give an fp32 result")
        dtype = DType.FP32 if self.widen_result else _RESULT_TYPES[left.dtype]
        return TensorType((*left.shape[:2], right.shape[2]), dtype)

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        depth = access.reduced(inputs[0][2])
        return [access.aligned(inputs[0], {2: depth}), access.aligned(inputs[1], {1: depth})]

    def check_tosa(self, inputs: Sequence[TensorType]) -> None:
        rules.require_tosa_zero_point("a_zp", self.a_zp, inputs[0].dtype)
        rules.require_tosa_zero_point("b_zp", self.b_zp, inputs[1].dtype)

    def products(self, inputs: Sequence[TensorType], result: TensorType) -> int:
        return result.size * inputs[0].shape[2]

    def accumulate(self, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        return dot(widen(inputs[0], self.a_zp), widen(inputs[1], self.b_zp))


def macs_of(node: Node) -> int:
    """The multiply-accumulates of a node, including those on padding."""
    operator = node.operator
    if not (isinstance(operator, Primitive) and operator.work.engine is EngineKind.MAC_ARRAY):
        return 0
    axes = operator.access_pattern([tensor.shape for tensor in node.inputs])[0]
    terms = (each.extent if each.kind is AxisKind.REDUCED else len(each.taps) for each in axes)
    return node.output.type.size * math.prod(terms)
