"""One operator of the file, as its lowering sees it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind, Rule
from npu_sim.fixedpoint.rounding import round_half_away
from npu_sim.formats.kit.emit import clamp, elementwise
from npu_sim.formats.kit.geometry import same_padding
from npu_sim.formats.kit.rescaling import Codes
from npu_sim.formats.tflite.container import FileOperator, FileTensor, enum_name
from npu_sim.formats.tflite.scope import Scope, held_type, offset_of, quantization_of
from npu_sim.ir import GraphBuilder, Primitive, RuleError, Tensor, require

ACTIVATION_LIMITS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}


@dataclass(frozen=True)
class Call:
    scope: Scope
    operator: FileOperator

    @property
    def builder(self) -> GraphBuilder:
        return self.scope.builder

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] is not None

    def source(self, position: int) -> FileTensor:
        tensor = self.operator.inputs[position] if self.has(position) else None
        if tensor is None:
            raise RuleError(f"input {position} is missing")
        return tensor

    def input(self, position: int = 0) -> Tensor:
        return self.scope.tensor(self.source(position))

    def optional(self, position: int) -> Tensor | None:
        return self.input(position) if self.has(position) else None

    def inputs(self) -> list[Tensor]:
        return [self.input(position) for position in range(max(len(self.operator.inputs), 1))]

    def constant(self, position: int) -> np.ndarray:
        values = self.input(position).data
        if values is None:
            raise RuleError(f"input {position}, {self.source(position)}, must be a constant")
        return values

    def integers(self, position: int, count: int | None = None) -> list[int]:
        values = self.constant(position)
        require(values.dtype.kind == "i", f"input {position} must hold integers, not {values.dtype}")
        require(count in (None, values.size), f"input {position} must have {count} values, not {values.size}")
        return list(values.ravel().tolist())

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

    @property
    def target(self) -> FileTensor:
        require(self.operator.outputs, "has no output")
        return self.operator.outputs[0]

    @property
    def activation(self) -> str:
        return enum_name("ActivationFunctionType", self.option("fusedActivationFunction"))

    @property
    def output(self) -> Codes:
        """The first output, with the limits of the fused activation."""
        return self.limited(self.activation)

    def limited(self, activation: str) -> Codes:
        require(activation in ACTIVATION_LIMITS, f"the fused activation {activation} is not supported")
        codes = Codes(held_type(self.target), quantization_of(self.target, offset_of(self.target)))
        return with_limits(codes, *ACTIVATION_LIMITS[activation])

    def activated(self, tensor: Tensor) -> Tensor:
        return clamp(self.builder, tensor, self.output.low, self.output.high)

    def rule(self, kind: Kind | None = None) -> Rule:
        """The arithmetic's rule for this kind of operator and the width of its data."""
        first = self.source(2 if self.operator.kind == "TRANSPOSE_CONV" else 0)
        return self.scope.arithmetic.rule(kind or Kind.of(self.operator.kind), first.dtype.bits)

    def undelegated_rule(self) -> Rule:
        """The 8-bit rule of the runtime's own kernel, for a form of the operator that a delegate declines."""
        return (self.scope.arithmetic.fallback or self.scope.arithmetic).rule(Kind.of(self.operator.kind))

    def step(self, operator: Primitive, *operands: Tensor | float) -> Tensor:
        return elementwise(self.builder, operator, *operands)

    @property
    def stride(self) -> tuple[int, ...]:
        return self.option("strideH"), self.option("strideW")

    def padding(
        self, extents: Sequence[int], kernel: Sequence[int], dilation: Sequence[int] = (1, 1)
    ) -> tuple[int, ...]:
        require(len(extents) == len(kernel) == 2, "the input and any weights must have rank 4")
        is_same = enum_name("Padding", self.option("padding")) == "SAME"
        return same_padding(extents, kernel, self.stride, dilation) if is_same else (0, 0, 0, 0)


Lowering = Callable[[Call], Tensor | Sequence[Tensor]]


def with_limits(codes: Codes, low: float, high: float) -> Codes:
    """Real limits as codes, rounded as TFLite does."""
    if not codes.quantization:
        return replace(codes, low=low, high=high)
    with np.errstate(over="ignore"):
        steps = round_half_away(np.array([low, high], np.float32) / np.float32(codes.scale))
    return replace(codes, low=float(steps[0]) + codes.zero_point, high=float(steps[1]) + codes.zero_point)


def is_quantized(tensor: Tensor) -> bool:
    """TFLite's kernels take 8- and 16-bit integers as codes, and wider ones as plain numbers."""
    return tensor.dtype.is_integer and tensor.dtype.bits <= 16 and tensor.quantization is not None
