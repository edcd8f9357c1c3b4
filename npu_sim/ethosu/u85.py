"""Decodes the NPU_OP commands of the Ethos-U85."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim.ethosu.arithmetic import Combine, LeakyRelu, PassSums, Preloaded, Scale, ShiftRight, unscaled
from npu_sim.ethosu.encodings import EMPTY, WeightOrder, padded_taps
from npu_sim.ethosu.operation import UNARY_MODES, UNIT, OperationDecoder, ScaleFactor, scalar, scale_by
from npu_sim.ethosu.reordering import as_computed
from npu_sim.ethosu.tables import Interpolation, Lookup, SigmoidTable, TanhTable
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import DType, Primitive, WorkClass, require
from npu_sim.ir.ops import Accumulating, Reshape, Resize
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.memory import View
from npu_sim.machine.program import CommandStep, Compute, Operand
from npu_sim.machine.work import Work

_ROUNDINGS = {
    "DOUBLE_SYMMETRIC": Rounding.DOUBLE,
    "NATURAL": Rounding.SINGLE,
    "DOUBLE_ASYMMETRIC": Rounding.DOUBLE_UP,
    "SYMMETRIC": Rounding.HALF_AWAY,
    "TRUNCATE_TO_ZERO": Rounding.TRUNCATE,
    "TRUNCATE_TO_LOWER": Rounding.TRUNCATE,
}
# Each table, and the type of what it is indexed by.
_TABLES: dict[str, tuple[Lookup | Interpolation, DType]] = {
    "LUT_U8_U8": (Lookup(DType.UINT8, 0), DType.UINT8),
    "LUT_S8_S8": (Lookup(DType.INT8, -128), DType.INT8),
    "LUT_S8_S16": (Lookup(DType.INT16, -128), DType.INT8),
    "LUT_S8_S32": (Lookup(DType.INT32, -128), DType.INT8),
    "LUT_S16_S16": (Interpolation(), DType.INT16),
    "LUT_S16_S32": (Interpolation(), DType.INT16),
    "LUT_TANH": (TanhTable(), DType.INT32),
    "LUT_SIGMOID": (SigmoidTable(), DType.INT32),
}
_INDIVISIBLE = ("AVERAGE", "ARGMAX_X", "ARGMAX_Y")
_RESIZE_FRACTION_BITS = 16
_DEPTHWISE_ROUND = 10


class U85Decoder(OperationDecoder):
    def conv(self) -> Compute:
        operand = self.windowed_input(self.input_depth)
        if not self.fields["weights_ifm2"]:
            return self._weighted(operand, depthwise=False)
        # A matrix product: IFM2 holds a row of weights for each output channel.
        shape = self.weight_shape(depthwise=False)
        require(shape[1:3] == (1, 1), f"weights from IFM2 need a 1x1 kernel, not {list(shape[1:3])}")
        view = self.registers.feature_map("IFM2", (1, shape[0], shape[3]))
        operands = [operand, Operand(view, (self.step(Reshape(shape), view.dtype),))]
        operator = self.convolution(depthwise=False, weight_zp=self.registers.zero_point("IFM2"))
        return self._accumulating(operator, operands)

    def depthwise(self) -> Compute:
        return self._weighted(self.windowed_input(self.extents[2]), depthwise=True)

    def pool(self) -> Compute:
        mode = self.fields["pooling_mode"]
        if mode == "NONE":
            return self._accumulating(PassSums(), [])
        operand = self.pooled_input()
        return self._accumulating(self.pooling(mode), [operand])

    def elementwise(self) -> Compute:
        mode = self.fields["elementwise_mode"]
        names = ("IFM",) if mode in UNARY_MODES else ("IFM", "IFM2")
        scales = [self._scale(name) for name in names]
        operator: Primitive = Combine(mode)
        if mode == "LRELU":
            operator = LeakyRelu(self._scale("IFM"), self._scale("IFM2"))
            scales = [unscaled()]
        elif mode == "SHR":
            operator = ShiftRight(self._scale("OFM").rounding)
        elif mode == "LSR":
            operator = ShiftRight(Rounding.TRUNCATE, self.registers.dtype("IFM").bits)
        operands = [
            self.scaled_input(name, self._elementwise_input(name), scale)
            for name, scale in zip(names, scales, strict=True)
        ]
        return self.command(operator, operands, self._output_steps(), self._output())

    def resize(self) -> Compute:
        """The kernel registers hold the IFM's size."""
        registers = self.registers
        ratios, offsets = [], []
        for axis in "YX":
            numerator, step = registers.count(f"RESIZE_{axis}_SCALE_N"), registers[f"RESIZE_{axis}_STEP"]
            ratios += [numerator, step["one_step_int"] * numerator + step["one_step_mod"]]
            offsets.append(registers.value(f"RESIZE_{axis}_OFFSET"))
        bilinear = self.fields["resize_mode"] == "BILINEAR"
        operator = Resize(scale=tuple(ratios), offset=tuple(offsets), bilinear=bilinear)
        extents = registers.count("KERNEL_HEIGHT"), registers.count("KERNEL_WIDTH"), self.extents[2]
        widened = scale_by(ScaleFactor(1 << _RESIZE_FRACTION_BITS, 0), Rounding.SINGLE)
        operand = self.scaled_input("IFM", registers.feature_map("IFM", extents), widened)
        return self.command(operator, [operand], self._output_steps(), self._output())

    def work(self, work: WorkClass, steps: Sequence[CommandStep]) -> Work:
        precision = self.registers["OFM_PRECISION"]
        return dataclasses.replace(
            super().work(work, steps),
            micro_block=self._micro_block,
            fast_weights=work.has_weights and self._fast,
            sparse=work is WorkClass.CONVOLUTION and self._sparse,
            chained=precision["activation_storage"] == "CHAINED",
            reorders=(precision["activation_transpose"], precision["activation_reverse"]) != ("HWC", "NONE"),
        )

    @property
    def _fast(self) -> bool:
        return self.registers["WEIGHT_FORMAT"]["weight_format"] == "FWD"

    @property
    def _sparse(self) -> bool:
        return self.registers["WEIGHT_FORMAT"]["weight_sparsity"] != "NONE"

    @property
    def _micro_block(self) -> tuple[int, int, int]:
        """Each of its outputs takes 8 of the MACs."""
        configuration, name = self.registers.configuration, self.registers["ACC_FORMAT"]["microblock"]
        height, width = int(name[1]), int(name[3])
        depth = configuration.macs // (8 * height * width)
        require(depth >= 4 * configuration.cores, f"{configuration.name} has no micro-block {name}")
        return height, width, depth

    def _weighted(self, operand: Operand, *, depthwise: bool) -> Compute:
        streams = 1 if self._fast else self.registers.configuration.cores
        ranges = tuple(self.registers.byte_range("WEIGHT", stream) for stream in range(streams))
        weights = Encoded(ranges, self._weight_order(depthwise))
        return self._accumulating(self.convolution(depthwise), [operand], weights)

    def _accumulating(
        self, operator: Accumulating, operands: list[Operand], weights: Encoded[np.ndarray] | None = None
    ) -> Compute:
        fields, mode = self.registers["ACC_FORMAT"], self.fields.get("pooling_mode")
        keeps, resumes = fields["acc_output"] == "DISABLE", fields["acc_input"] == "KEEP"
        require(not (mode in _INDIVISIBLE and (keeps or resumes)), f"{mode} cannot be done in several parts")
        records = None
        if not keeps and (weights or not self.global_scale):
            records = self.records(1, bias_bytes=self.accumulator_bits // 8, shift_byte=8)
        elif operator.work is WorkClass.CONVOLUTION and not weights:
            operands = [*operands, Operand(scalar(0))]
        # A Program carries only partial sums, so a running maximum goes to the accumulators as a result.
        extreme = mode if mode in ("MAX", "MIN") else None
        if fields["acc_input"] == "IFM2" or (extreme and resumes):
            start = self._accumulators() if resumes else self.registers.feature_map("IFM2", self.extents)
            operator, operands = Preloaded(operator, extreme or "ADD"), [Operand(start), *operands]
        return self.command(
            operator,
            operands,
            [] if keeps else self._output_steps(by_records=not self.global_scale),
            self._accumulators() if keeps else self._output(),
            weights=weights,
            records=records,
            keeps=keeps and not extreme,
            resumes=resumes and not extreme,
        )

    def _accumulators(self) -> View:
        return self.registers.buffer("accumulators", (1, *self.extents), DType.INT64)

    def _weight_order(self, depthwise: bool) -> WeightOrder:
        configuration, lanes = self.registers.configuration, self._micro_block[2]
        wide, sparse = self.registers.dtype("IFM").bits == 16, self._sparse
        require(not (depthwise and self._fast), "the fast decoder does not serve depthwise convolutions")
        if depthwise:
            tap_multiple, input_block, one_pass = _DEPTHWISE_ROUND, 1, 1
        elif self.part_kernel:
            tap_multiple = 10 if wide or sparse else 5
            input_block = 16
            one_pass = 8 if wide and not sparse else 16
        else:
            halved = configuration.macs <= 256 and lanes == 16 and not sparse
            input_block = 32 if halved else 128 if sparse and not wide else 64
            tap_multiple, one_pass = 1, input_block
        sub_kernels = [
            padded_taps(self._taps(rows, columns, by_phase=tap_multiple > 1), tap_multiple)
            for columns, rows in itertools.product(self.sub_kernel_spans(1), self.sub_kernel_spans(0))
        ]
        if depthwise:
            gap = 0 if configuration.macs <= 256 and not wide else 2 if configuration.macs <= 512 else 6
            sub_kernels = [_with_gaps(taps, gap) for taps in sub_kernels]
        return WeightOrder(
            shape=self.weight_shape(depthwise),
            depthwise=depthwise,
            sub_kernels=tuple(sub_kernels),
            block_depth=self.registers.count("OFM_BLK_DEPTH"),
            micro_block_depth=lanes,
            input_block_depth=input_block,
            pass_depth=one_pass,
            group_depth=min(one_pass, 16 if sparse else 8),
            streams=configuration.cores,
            interleave=4,
            equal_streams=True,
            turns_back=True,
            fast_turn=lanes * one_pass * tap_multiple // configuration.cores if self._fast else 0,
            place=self.place,
        )

    def _taps(self, rows: range, columns: range, by_phase: bool) -> list[int]:
        """The taps in serpentine order. `by_phase` groups those a stride apart, which share inputs."""
        down, across = self.window.stride if by_phase else (1, 1)
        return [
            row * self.window.kernel[1] + column
            for first_row, first_column in itertools.product(range(down), range(across))
            for number, row in enumerate(rows[first_row::down])
            for column in columns[first_column::across][:: -1 if number % 2 else 1]
        ]

    def _elementwise_input(self, name: str) -> View | np.ndarray:
        mode = self.registers.value(f"{name}_BROADCAST")
        if mode != "SCALAR":
            return self.broadcast_input(name, "" if mode == "NONE" else mode)
        return scalar(self.registers.value("OP_SCALAR"))

    def _scale(self, name: str, dtype: DType = DType.INT64, **details: Any) -> Scale:
        fields = self.registers[f"{name}_SCALE"]
        mode = fields["round_mode"]
        details |= {"headroom": fields["dbl_rnd"], "on_magnitude": mode == "TRUNCATE_TO_ZERO"}
        # An average has the hardware's own divisor in place of the scale. This is inferred: for the same
        # layer Vela 4.3 and 4.4 leave the window's reciprocal in the register, and Vela 5 leaves 1.
        is_average = name == "OFM" and self.fields.get("pooling_mode") == "AVERAGE"
        return scale_by(UNIT if is_average else self.factor(name), _ROUNDINGS[mode], dtype, **details)

    def _output(self) -> View:
        precision = self.registers["OFM_PRECISION"]
        axes = tuple("HWC".index(axis) for axis in precision["activation_transpose"])
        stored = self.registers.feature_map("OFM", tuple(self.extents[axis] for axis in axes))
        return as_computed(stored, axes, "HWC".find(precision["activation_reverse"]))

    def _output_steps(self, by_records: bool = False) -> list[CommandStep]:
        """Scale, zero point, clamp, table."""
        activation = self.registers["ACTIVATION"]
        table, dtype = _TABLES.get(activation["activation_function"], (None, self.registers.dtype("OFM")))
        clips = activation["activation_clip_range"] == "B16"
        zero_point = self.registers.element("OFM_ZERO_POINT", dtype)
        # Without clipping a narrow result is a cast, and a logical shift drops its high bits.
        wraps = not clips and (dtype.bits < 32 or self.fields.get("elementwise_mode") in ("SHL", "LSR"))
        scale = self._scale("OFM", dtype, output_zp=zero_point, wraps=wraps)
        steps = [self.scaling(scale, by_records)]
        if isinstance(table, TanhTable | SigmoidTable):
            return [*steps, self.lookup(table, 0), *self.clamping(DType.INT16, DType.INT16)]
        if clips:
            steps += self.clamping(dtype, dtype)
        if table:
            steps.append(self.lookup(table, activation["table"] * table.nbytes))
        return steps


def _with_gaps(taps: tuple[int, ...], gap: int) -> tuple[int, ...]:
    rounds = (taps[first : first + _DEPTHWISE_ROUND] for first in range(0, len(taps), _DEPTHWISE_ROUND))
    return tuple(tap for one_round in rounds for tap in (*one_round, *[EMPTY] * gap))
