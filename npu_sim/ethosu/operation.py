"""Decodes the register state at an NPU_OP command into a `Compute`: the part that all Ethos-U share."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from npu_sim import limits
from npu_sim.ethosu.arithmetic import PoolStage, Scale, Upscale
from npu_sim.ethosu.encodings import RECORD_BYTES, CommandLocation, ScaleRecords
from npu_sim.ethosu.registers import Registers
from npu_sim.ethosu.stream import Instruction
from npu_sim.ethosu.tables import Interpolation, Lookup
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import DType, EngineKind, Layer, Primitive, WorkClass, require
from npu_sim.ir.fused import Step
from npu_sim.ir.ops import Accumulating, Clamp, Conv2d, DepthwiseConv2d
from npu_sim.ir.ops.windows import Window
from npu_sim.machine.encodings import Encoded, Records
from npu_sim.machine.memory import View
from npu_sim.machine.program import CommandStep, Compute, Operand, ScaleByRecords
from npu_sim.machine.work import Activation, Work, WorkKind, output_class

UNARY_MODES = ("LRELU", "ABS", "CLZ", "NOT")
_COMMAND_KINDS = {
    WorkClass.CONVOLUTION: WorkKind.CONVOLUTION,
    WorkClass.DEPTHWISE: WorkKind.DEPTHWISE,
    WorkClass.POOL: WorkKind.POOL,
    WorkClass.MAX_POOL: WorkKind.POOL,
    WorkClass.REDUCTION: WorkKind.REDUCE,
    WorkClass.NEAREST_RESIZE: WorkKind.RESIZE,
    WorkClass.BILINEAR_RESIZE: WorkKind.RESIZE,
}
_AXES = "HWC"


class ScaleFactor(NamedTuple):
    """A multiplier and a shift."""

    scale: int
    shift: int


UNIT = ScaleFactor(1, 0)


class OperationDecoder(ABC):
    """Decodes one NPU_OP command. Each opcode has a method of its name, which returns the `Compute`."""

    def __init__(
        self, registers: Registers, instruction: Instruction, layer: Layer, place: CommandLocation
    ) -> None:
        self.registers = registers
        self.fields = instruction.fields
        self.layer = layer
        self.place = place
        self.extents = self._triple("OFM_{}")

    @abstractmethod
    def conv(self) -> Compute: ...

    @abstractmethod
    def depthwise(self) -> Compute: ...

    @abstractmethod
    def pool(self) -> Compute: ...

    @abstractmethod
    def elementwise(self) -> Compute: ...

    @property
    def accumulator_bits(self) -> int:
        return int(self.registers["ACC_FORMAT"]["acc_format"][1:])

    @property
    def part_kernel(self) -> bool:
        return self.registers["KERNEL_STRIDE"]["weight_order"] == "PART_KERNEL_FIRST"

    @property
    def global_scale(self) -> bool:
        return self.registers["OFM_PRECISION"]["scale_mode"] == "GLOBAL"

    @property
    def input_depth(self) -> int:
        return self.registers.count("IFM_DEPTH")

    @cached_property
    def window(self) -> Window:
        fields = self.registers["KERNEL_STRIDE"]
        stride = tuple(1 + fields[f"stride_{axis}_lsb"] + 2 * fields[f"stride_{axis}_msb"] for axis in "yx")
        dilation = tuple(2 if fields[f"dilation_{axis}"] == "X2" else 1 for axis in "yx")
        last_taps = self.registers.value("KERNEL_HEIGHT_M1"), self.registers.value("KERNEL_WIDTH_M1")
        kernel = tuple(last // gap + 1 for last, gap in zip(last_taps, dilation, strict=True))
        pad = tuple(self.registers.value(f"IFM_PAD_{edge}") for edge in ("TOP", "BOTTOM", "LEFT", "RIGHT"))
        return Window(kernel, stride, dilation, pad)

    def factor(self, name: str) -> ScaleFactor:
        fields = self.registers[f"{name}_SCALE"]
        # A product of 32-bit operands is only shifted, though Vela writes a multiplier.
        wide_product = self.fields.get("elementwise_mode") == "MUL" and self.registers.dtype("IFM").bits == 32
        return ScaleFactor(1 if wide_product and name == "OFM" else fields["scale"], fields.get("shift", 0))

    def windowed_input(self, depth: int) -> Operand:
        """No register holds the IFM's height and width: they are whatever the windows cover."""
        window = self.window
        padded = [(self.extents[axis] - 1) * window.stride[axis] + window.reach[axis] for axis in range(2)]
        limits.check_shape("the padded IFM", (*padded, depth))
        extents = tuple(padded[axis] - sum(window.pad[2 * axis : 2 * axis + 2]) for axis in range(2))
        if min(extents) <= 0:
            # A part of a kernel that Vela has split may see nothing but padding, which adds nothing to a sum.
            is_sum = self.fields.get("pooling_mode", "SUM") == "SUM"
            require(is_sum, f"the padding {list(window.pad)} leaves nothing of the IFM")
            self.window = dataclasses.replace(window, pad=(0, 0, 0, 0))
            return Operand(np.broadcast_to(scalar(self.registers.zero_point("IFM")), (1, *padded, depth)))
        mode = self.registers.value("IFM_UPSCALE")
        if mode == "NONE":
            return Operand(self.registers.feature_map("IFM", (*extents, depth)))
        view = self.registers.feature_map("IFM", (*((extent + 1) // 2 for extent in extents), depth))
        fill = self.registers.zero_point("IFM") if mode == "ZEROS" else None
        return Operand(view, (self.step(Upscale(extents, fill), view.dtype),))

    def broadcast_input(self, name: str, axes: str) -> View:
        """An elementwise operand that has one element along each of `axes`."""
        extents = tuple(
            1 if axis in axes else extent for axis, extent in zip(_AXES, self.extents, strict=True)
        )
        return self.registers.feature_map(name, extents)

    def scaled_input(self, name: str, source: View | np.ndarray, scale: Scale) -> Operand:
        shifted = dataclasses.replace(scale, input_zp=self.registers.zero_point(name))
        return Operand(source, (self.step(shifted, DType.INT64),))

    def convolution(self, depthwise: bool, weight_zp: int = 0) -> Accumulating:
        window = self.window
        return (DepthwiseConv2d if depthwise else Conv2d)(
            pad=window.pad,
            stride=window.stride,
            dilation=window.dilation,
            input_zp=self.registers.zero_point("IFM"),
            weight_zp=weight_zp,
        )

    def pooling(self, mode: str) -> PoolStage:
        window = self.window
        require(window.dilation == (1, 1), "a pooling window cannot be dilated")
        zero_point = self.registers.zero_point("IFM")
        return PoolStage(
            mode=mode, kernel=window.kernel, stride=window.stride, pad=window.pad, input_zp=zero_point
        )

    def pooled_input(self) -> Operand:
        is_reduction = self.fields["pooling_mode"] == "REDUCE_SUM"
        require(not is_reduction or self.extents[2] == 1, "a sum over channels gives one channel")
        return self.windowed_input(self.input_depth if is_reduction else self.extents[2])

    def weight_shape(self, depthwise: bool) -> tuple[int, int, int, int]:
        height, width = self.window.kernel
        shape = (self.extents[2], height, width, 1 if depthwise else self.input_depth)
        limits.check_shape("the weights", shape)
        return shape

    def sub_kernel_spans(self, axis: int) -> list[range]:
        """A kernel is cut into pieces that span at most 8 (or 4) input elements."""
        span = 4 if self.registers["KERNEL_STRIDE"]["decomposition"] == "D4X4" else 8
        taps, step = self.window.kernel[axis], span // self.window.dilation[axis]
        return [range(first, min(first + step, taps)) for first in range(0, taps, step)]

    def records(self, cores: int, bias_bytes: int, shift_byte: int) -> Encoded[Records]:
        ranges = tuple(self.registers.byte_range("SCALE", core) for core in range(cores))
        for core, view in enumerate(ranges):
            needed = RECORD_BYTES * len(range(core, self.extents[2], cores))
            require(view.nbytes >= needed, f"the scale records need {needed} bytes, but have {view.nbytes}")
        return Encoded(ranges, ScaleRecords(self.extents[2], bias_bytes, shift_byte))

    def step(self, operator: Primitive | ScaleByRecords | Encoded[Primitive], dtype: DType) -> CommandStep:
        return Step(self.layer, operator, dtype)

    def scaling(self, scale: Scale, by_records: bool) -> CommandStep:
        return self.step(ScaleByRecords(scale) if by_records else scale, scale.dtype)

    def clamping(self, dtype: DType, signedness: DType) -> list[CommandStep]:
        """The clamp of values of `dtype`, unless it would change none."""
        least, greatest = dtype.range
        low = max(self.registers.element("ACTIVATION_MIN", signedness), least)
        high = min(self.registers.element("ACTIVATION_MAX", signedness), greatest)
        require(low <= high, f"the activation's minimum {low} is above its maximum {high}")
        return [] if (low, high) == (least, greatest) else [self.step(Clamp(low, high), dtype)]

    def lookup(self, table: Lookup | Interpolation, base: int) -> CommandStep:
        entries = self.registers.inside(
            View.of_bytes(self.registers.internal, base, table.nbytes), "ACTIVATION"
        )
        return self.step(Encoded((entries,), table), self.registers.dtype("OFM"))

    def command(
        self,
        operator: Primitive,
        operands: Sequence[Operand],
        steps: Sequence[CommandStep],
        output: View,
        **details: Any,
    ) -> Compute:
        sum_type = DType.INT32 if self.accumulator_bits <= 32 else DType.INT48
        dtype, work = sum_type if operator.work.has_weights else DType.INT64, self.work(operator.work, steps)
        return Compute(self.layer, operator, tuple(operands), dtype, tuple(steps), output, work, **details)

    def work(self, work: WorkClass, steps: Sequence[CommandStep]) -> Work:
        registers, is_vector = self.registers, work.engine is EngineKind.VECTOR
        kind = WorkKind.ELEMENTWISE if is_vector else _COMMAND_KINDS[work]
        geometry: dict[str, Any] = {}
        if kind not in (WorkKind.ELEMENTWISE, WorkKind.RESIZE):
            geometry = {name: getattr(self.window, name) for name in ("kernel", "stride", "dilation")}
            geometry["upscale"] = 1 if registers.value("IFM_UPSCALE") == "NONE" else 2
        return Work(
            kind,
            self.extents,
            self.input_depth if kind in (WorkKind.CONVOLUTION, WorkKind.REDUCE) else self.extents[2],
            self._triple("OFM_BLK_{}"),
            input_bits=registers.dtype("IFM").bits,
            output_bits=registers.dtype("OFM").bits,
            accumulator_bits=self.accumulator_bits,
            part_kernel=kind is WorkKind.CONVOLUTION and self.part_kernel,
            output_class=output_class(
                work,
                wide_input=registers.dtype("IFM").bits == 32,
                wide_output=registers.dtype("OFM").bits == 32,
                wide_sum=not is_vector and self.accumulator_bits > 32,
                unary=self.fields.get("elementwise_mode") in UNARY_MODES,
                scaled=registers["IFM_PRECISION"].get("scale_mode") != "OPA_OPB_16",
            ),
            activation=_activation(steps),
            block_dependency=registers.value("BLOCKDEP"),
            **geometry,
        )

    def _triple(self, pattern: str) -> tuple[int, int, int]:
        height, width, depth = (
            self.registers.count(pattern.format(axis)) for axis in ("HEIGHT", "WIDTH", "DEPTH")
        )
        return height, width, depth


def scale_by(factor: ScaleFactor, rounding: Rounding, dtype: DType = DType.INT64, **details: Any) -> Scale:
    return Scale(dtype=dtype, multiplier=(factor.scale,), shift=(factor.shift,), rounding=rounding, **details)


def scalar(value: int) -> np.ndarray:
    return np.full((1, 1, 1, 1), value, np.int64)


def _activation(steps: Sequence[CommandStep]) -> Activation:
    if any(isinstance(step.operator, Encoded | Interpolation) for step in steps):
        return Activation.TABLE
    return Activation.CLAMP if any(isinstance(step.operator, Clamp) for step in steps) else Activation.NONE
