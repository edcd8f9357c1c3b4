"""The registry of TFLite lowerings, and the context that each is called with: one operator of the file."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.fixedpoint.arithmetic import Kind, Rule
from npu_sim.fixedpoint.rounding import round_half_away
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.geometry import same_padding
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.formats.kit.registry import Registry
from npu_sim.formats.tflite.container import FileOperator, FileTensor, enum_name
from npu_sim.formats.tflite.scope import Scope, held_type, offset_of, quantization_of
from npu_sim.ir import DType, GraphBuilder, RuleError, require

ACTIVATION_LIMITS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}


@dataclass(frozen=True)
class OperatorContext:
    scope: Scope
    operator: FileOperator

    @property
    def builder(self) -> GraphBuilder:
        return self.scope.builder

    def lower(self) -> Sequence[Expr]:
        """A lowering that has a parameter `data` is given the first input there."""
        lowering = LOWERINGS[self.operator.kind]
        takes_data = "data" in inspect.signature(lowering).parameters
        results = lowering(self, self.input()) if takes_data else lowering(self)
        return [results] if isinstance(results, Expr) else results

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] is not None

    def source(self, position: int) -> FileTensor:
        tensor = self.operator.inputs[position] if self.has(position) else None
        if tensor is None:
            raise RuleError(f"input {position} is missing")
        return tensor

    def input(self, position: int = 0) -> Expr:
        return Expr(self.builder, self.scope.tensor(self.source(position)))

    def file_typed(self, position: int) -> Expr:
        """An input in the file's own type, where `input` gives uint8 as int8."""
        return Expr(self.builder, self.scope.file_typed(self.source(position)))

    def optional(self, position: int) -> Expr | None:
        return self.input(position) if self.has(position) else None

    def inputs(self) -> list[Expr]:
        return [self.input(position) for position in range(max(len(self.operator.inputs), 1))]

    def constant(self, position: int) -> np.ndarray:
        values = self.input(position).data
        if values is None:
            raise RuleError(f"input {position}, {self.source(position)}, must be a constant")
        return values

    def new_constant(self, data: ArrayLike, dtype: DType) -> Expr:
        return Expr(self.builder, self.builder.constant(data, dtype))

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
    def output(self) -> QuantizedType:
        """The first output, with the limits of the fused activation."""
        return self.limited(self.activation)

    def limited(self, activation: str) -> QuantizedType:
        require(activation in ACTIVATION_LIMITS, f"the fused activation {activation} is not supported")
        output = QuantizedType(held_type(self.target), quantization_of(self.target, offset_of(self.target)))
        return with_limits(output, *ACTIVATION_LIMITS[activation])

    def activated(self, tensor: Expr) -> Expr:
        return tensor.clamp(self.output.low, self.output.high)

    def rule(self, kind: Kind | None = None) -> Rule:
        """The arithmetic's rule for this kind of operator and the width of its data."""
        first = self.source(2 if self.operator.kind == "TRANSPOSE_CONV" else 0)
        return self.scope.arithmetic.rule(kind or Kind.of(self.operator.kind), first.dtype.bits)

    def undelegated_rule(self) -> Rule:
        """The 8-bit rule of the runtime's own kernel, for a form of the operator that a delegate declines."""
        return (self.scope.arithmetic.fallback or self.scope.arithmetic).rule(Kind.of(self.operator.kind))

    @property
    def stride(self) -> tuple[int, ...]:
        return self.option("strideH"), self.option("strideW")

    def padding(
        self, extents: Sequence[int], kernel: Sequence[int], dilation: Sequence[int] = (1, 1)
    ) -> tuple[int, ...]:
        require(len(extents) == len(kernel) == 2, "the input and any weights must have rank 4")
        is_same = enum_name("Padding", self.option("padding")) == "SAME"
        return same_padding(extents, kernel, self.stride, dilation) if is_same else (0, 0, 0, 0)


Lowering = Callable[..., Expr | Sequence[Expr]]
LOWERINGS: Registry[str, Expr | Sequence[Expr]] = Registry()
lowers = LOWERINGS.register


def with_limits(output: QuantizedType, low: float, high: float) -> QuantizedType:
    """Quantise an activation's real limits, rounding as TFLite does."""
    if not output.quantization:
        return replace(output, low=low, high=high)
    with np.errstate(over="ignore"):
        steps = round_half_away(np.array([low, high], np.float32) / np.float32(output.scale))
    return replace(output, low=float(steps[0]) + output.zero_point, high=float(steps[1]) + output.zero_point)


def is_quantized(tensor: Expr) -> bool:
    """TFLite's kernels take 8- and 16-bit integers as quantised values, and wider ones as plain numbers."""
    return tensor.dtype.is_integer and tensor.dtype.bits <= 16 and tensor.quantization is not None
