"""Decodes the NPU_OP commands of the Ethos-U55 and U65."""

import dataclasses
import itertools

import numpy as np

from npu_sim.ethosu.arithmetic import Combine, LeakyRelu, Scale, ShiftRight, unscaled
from npu_sim.ethosu.configuration import TABLE_RAM_BYTES
from npu_sim.ethosu.encodings import WeightOrder, padded_taps
from npu_sim.ethosu.operation import UNARY_MODES, UNIT, OperationDecoder, ScaleFactor, scalar, scale_by
from npu_sim.ethosu.tables import Interpolation, Lookup, SigmoidTable, TanhTable, built_in_entries
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import DType, Primitive, require
from npu_sim.machine.encodings import Encoded, Records
from npu_sim.machine.memory import View
from npu_sim.machine.program import CommandStep, Compute, Operand

_ROUNDINGS = {"DBL": Rounding.DOUBLE, "TRUNCATE": Rounding.TRUNCATE, "NATURAL": Rounding.SINGLE}
_FORCED_TYPES = {"FORCE_UINT8": DType.UINT8, "FORCE_INT8": DType.INT8, "FORCE_INT16": DType.INT16}
_BUILT_IN = {"TANH": TanhTable, "SIGMOID": SigmoidTable}
_SLOT_BYTES = 256


class U55Decoder(OperationDecoder):
    def conv(self) -> Compute:
        return self._weighted(self.input_depth, depthwise=False)

    def depthwise(self) -> Compute:
        return self._weighted(self.extents[2], depthwise=True)

    def pool(self) -> Compute:
        mode, factor, records = self.fields["pooling_mode"], UNIT, None
        # Only an average over padding is divided by the hardware. Otherwise the scale holds the divisor.
        if mode == "REDUCE_SUM" or (mode == "AVERAGE" and not any(self.window.pad)):
            mode = "SUM" if mode == "AVERAGE" else mode
            factor, records = self.factor("OFM"), None if self.global_scale else self._records()
        operand = self.pooled_input()
        steps = self._output_steps(factor, by_records=records is not None)
        return self.command(self.pooling(mode), [operand], steps, self._output(), records=records)

    def elementwise(self) -> Compute:
        mode, factor = self.fields["elementwise_mode"], self.factor("OFM")
        operator: Primitive = Combine(mode)
        if mode == "LRELU":
            operator = LeakyRelu(unscaled(), scale_by(factor, self._rounding("OFM")))
        elif mode == "SHR":
            operator = ShiftRight(self._rounding("OFM"))
        if mode not in ("MUL", "ADD", "SUB", "ABS"):
            factor = UNIT
        steps = self._output_steps(factor)
        return self.command(operator, self._operands(mode), steps, self._output())

    @property
    def _cores(self) -> int:
        dual = self.registers.value("PARALLEL_MODE") == "DUAL_CORE_DEPTH"
        return self.registers.configuration.cores if dual else 1

    def _rounding(self, name: str) -> Rounding:
        return _ROUNDINGS[self.registers[f"{name}_PRECISION"]["round_mode"]]

    def _output(self) -> View:
        return self.registers.feature_map("OFM", self.extents)

    def _records(self) -> Encoded[Records]:
        return self.records(self._cores, bias_bytes=5, shift_byte=9)

    def _weighted(self, input_depth: int, *, depthwise: bool) -> Compute:
        operand = self.windowed_input(input_depth)
        ranges = tuple(self.registers.byte_range("WEIGHT", core) for core in range(self._cores))
        return self.command(
            self.convolution(depthwise),
            [operand],
            self._output_steps(self.factor("OFM"), by_records=not self.global_scale),
            self._output(),
            weights=Encoded(ranges, self._weight_order(depthwise)),
            records=self._records(),
        )

    def _weight_order(self, depthwise: bool) -> WeightOrder:
        wide = self.registers.dtype("IFM").bits == 16
        if depthwise:
            tap_multiple, input_block, one_pass = 4, 1, 1
        elif self.part_kernel:
            tap_multiple, input_block, one_pass = 2 if wide else 4, 16, 8
        else:
            tap_multiple, input_block, one_pass = (1, 16, 16) if wide else (1, 32, 32)
        shape = self.weight_shape(depthwise)
        return WeightOrder(
            shape=shape,
            depthwise=depthwise,
            sub_kernels=tuple(
                padded_taps([row * shape[2] + column for row in rows for column in columns], tap_multiple)
                for rows, columns in itertools.product(self.sub_kernel_spans(0), self.sub_kernel_spans(1))
            ),
            block_depth=self.registers.count("OFM_BLK_DEPTH"),
            micro_block_depth=(4 if self.registers.configuration.macs == 32 else 8) * self._cores,
            input_block_depth=input_block,
            pass_depth=one_pass,
            group_depth=min(one_pass, 8),
            streams=self._cores,
            interleave=1,
            place=self.place,
        )

    def _operands(self, mode: str) -> list[Operand]:
        sources: list[tuple[str, View | np.ndarray]] = [("IFM", self.broadcast_input("IFM", ""))]
        if mode not in UNARY_MODES:
            sources.append(("IFM2", self._second_input()))
            if self.registers["IFM2_BROADCAST"]["operand_order"] == "ORDER_A":
                sources.reverse()
        scales = self._operand_scales() if mode in ("ADD", "SUB") else [unscaled()] * len(sources)
        return [self.scaled_input(*source, scale) for source, scale in zip(sources, scales, strict=True)]

    def _second_input(self) -> View | np.ndarray:
        fields = self.registers["IFM2_BROADCAST"]
        if fields["broadcast_constant"] == "ENABLE":
            return scalar(self.registers.element("IFM2_SCALAR", self.registers.dtype("IFM2")))
        axes = "".join(axis for axis in "HWC" if fields[f"broadcast_{axis.lower()}"] == "ENABLE")
        return self.broadcast_input("IFM2", axes)

    def _operand_scales(self) -> list[Scale]:
        """The input scales of operands A and B of an addition or subtraction."""
        mode, rounding = self.registers["IFM_PRECISION"]["scale_mode"], self._rounding("IFM")
        if mode == "OPA_OPB_16":
            return [
                scale_by(ScaleFactor(self.factor(name).scale & 0xFFFF, 0), rounding)
                for name in ("OPA", "OPB")
            ]
        # TFLite shifts both operands left, and then multiplies the one with the larger scale by a half.
        headroom = 20 if self.registers.dtype("IFM").bits == 8 else 15
        scaled = scale_by(self.factor("OPA"), rounding, headroom=headroom)
        halved = scale_by(ScaleFactor(1 << (headroom - 1), 0), rounding)
        return [scaled, halved] if mode == "OPA_32" else [halved, scaled]

    def _output_steps(self, factor: ScaleFactor, by_records: bool = False) -> list[CommandStep]:
        """The output pipeline: scale, built-in function, zero point, clamp and table."""
        stored, activation = self.registers.dtype("OFM"), self.registers["ACTIVATION"]
        function = activation["activation_function"]
        clipped = _FORCED_TYPES.get(activation["activation_clip_range"], stored)
        # A full 32-bit result gets neither zero point nor clamp, whatever the registers hold.
        narrow = clipped.bits < 32
        zero_point = self.registers.element("OFM_ZERO_POINT", clipped) if narrow else 0
        wraps = not narrow and self.fields.get("elementwise_mode") == "SHL"
        scale = scale_by(factor, self._rounding("OFM"), clipped, output_zp=zero_point, wraps=wraps)
        if function in _BUILT_IN:
            steps = [
                self.scaling(dataclasses.replace(scale, dtype=DType.INT32, output_zp=0), by_records),
                self.step(_BUILT_IN[function](built_in_entries()), DType.INT16),
                self.scaling(dataclasses.replace(unscaled(clipped), output_zp=zero_point), False),
            ]
        else:
            steps = [self.scaling(scale, by_records)]
        if narrow:
            steps += self.clamping(clipped, clipped)
        if function.startswith("TABLE"):
            require(narrow, "a table cannot be indexed by 32 bits")
            table = Interpolation() if clipped.bits == 16 else Lookup(stored, clipped.range[0])
            first = self.registers.internal.size - TABLE_RAM_BYTES
            steps.append(self.lookup(table, first + _SLOT_BYTES * int(function[-1])))
        return steps
