"""The layers that Vela is known to miscompile, each recognised in the source and confirmed in the stream."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from npu_sim.ethosu.arithmetic import Combine, ShiftRight
from npu_sim.ethosu.configuration import Family
from npu_sim.ethosu.departures.trace import as_signed, value_of
from npu_sim.ethosu.tables import Interpolation, Lookup
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import DType, Node, Operator, Shape, Tensor, ops
from npu_sim.ir.ops.convolution import Weighted
from npu_sim.machine.program import Compute

Kind = TypeVar("Kind", bound=Operator)

LOST_STATE = (
    "the command stream never stores the state, so every run starts afresh; "
    "Vela 5.0.0 does this with Dedicated_Sram, and 5.2.0 does not"
)


@dataclass(frozen=True)
class Suspect:
    """A layer whose result is wrong."""

    nodes: Sequence[Node]
    result: Tensor
    producers: Mapping[Tensor, Node]
    family: Family | None
    operations: Mapping[Compute, Sequence[Operator]]
    """Those of the stream that may be the layer's, in order and with their stages."""
    first_reads: Mapping[Compute, np.ndarray]
    """The channels at the first position that each of those reads."""
    values: Mapping[Tensor, np.ndarray]
    """The source's tensors, as the stream has them."""
    expected: np.ndarray
    actual: np.ndarray | None
    """Its result in the stream, if that was read."""

    @property
    def kind(self) -> str:
        return self.nodes[0].layer.kind

    @property
    def input(self) -> Tensor:
        return self.nodes[0].inputs[0]

    @property
    def operand(self) -> np.ndarray:
        return value_of(self.input, self.values)

    def in_source(self, kind: type[Kind]) -> Iterator[tuple[Kind, Node]]:
        return ((node.operator, node) for node in self.nodes if isinstance(node.operator, kind))

    def in_stream(self, kind: type[Kind]) -> Iterator[Kind]:
        return (stage for stages in self.operations.values() for stage in stages if isinstance(stage, kind))

    def convolutions(self, node: Node) -> list[tuple[Compute, Sequence[int]]]:
        """The stream's convolutions that may be this one, each with its top, bottom, left and right pads."""
        return [
            (command, command.operator.pad)
            for command in self.operations
            if isinstance(command.operator, ops.Conv2d | ops.DepthwiseConv2d)
            and has_same_zero_point(command.operator, node.operator)
        ]


def known_cause(suspect: Suspect) -> str | None:
    return next((cause for recognise in _CAUSES if (cause := recognise(suspect))), None)


def has_same_zero_point(theirs: Operator, ours: Operator) -> bool:
    """A uint8 model's zero point is 128 higher in the stream."""
    if not (isinstance(theirs, Weighted) and isinstance(ours, Weighted)):
        return False
    return theirs.input_zp - ours.input_zp in (0, 128)


def kernel_of(convolution: Node) -> Shape:
    weights = convolution.inputs[1].shape
    return weights[:2] if isinstance(convolution.operator, ops.DepthwiseConv2d) else weights[1:3]


def _mirror_pad_of_last_axis(suspect: Suspect) -> str | None:
    if suspect.kind != "MIRROR_PAD" or suspect.input.shape[-1] == suspect.result.shape[-1]:
        return None
    return (
        "Vela reads only the height and width pads of a MIRROR_PAD, so along the last axis it copies "
        "the input unshifted and mirrors nothing"
    )


def _grouped_convolution_of_a_batch(suspect: Suspect) -> str | None:
    groups = list(suspect.in_source(ops.Conv2d))
    if len(groups) < 2 or suspect.result.shape[0] == 1:
        return None
    convolution, node = groups[0]
    wrong = _other_padding(suspect, node, convolution.pad)
    return wrong and f"Vela misplaces the padding of a grouped convolution with a batch above 1: {wrong}"


def _convolution_of_a_slice(suspect: Suspect) -> str | None:
    maker = suspect.producers.get(suspect.input)
    while maker and isinstance(maker.operator, ops.Reshape | ops.Identity):
        maker = suspect.producers.get(maker.inputs[0])
    if not (maker and isinstance(maker.operator, ops.Slice)):
        return None
    for node in suspect.nodes:
        if (pad := _leading_padding(node)) and _loses_offset(suspect, node, maker):
            return f"Vela loses the offset of the {maker.layer.kind} that this convolution reads"
        if pad and (wrong := _other_padding(suspect, node, pad)):
            return f"Vela misplaces the padding of a convolution that reads a {maker.layer.kind}: {wrong}"
    return None


def _rsqrt_table(suspect: Suspect) -> str | None:
    if suspect.kind != "RSQRT" or suspect.result.dtype is not DType.INT16:
        return None
    if not any(suspect.in_stream(Interpolation)):
        return None
    return "Vela interpolates an int16 RSQRT in a table of 512 segments, which is far off for small inputs"


def _truncated_multiplier(suspect: Suspect) -> str | None:
    """The stream has 15-bit multipliers with the shifts that go with 31-bit ones."""
    rescales = [rescale for rescale, _ in suspect.in_source(ops.Rescale)]
    is_weighted = any(isinstance(node.operator, Weighted) for node in suspect.nodes)
    if (
        suspect.family is not Family.U85
        or suspect.input.dtype is not DType.INT16
        or not (is_weighted and rescales)
    ):
        return None
    factors = zip(rescales[-1].multiplier, rescales[-1].shift, strict=True)
    long_shifts = {shift + 31 - multiplier.bit_length() for multiplier, shift in factors if multiplier}
    stored = {
        shift
        for scale in suspect.in_stream(ops.Rescale)
        for multiplier, shift in zip(scale.multiplier, scale.shift, strict=True)
        if multiplier.bit_length() <= 15
    }
    if not (long_shifts and long_shifts <= stored):
        return None
    return (
        "for int16 with an int32 bias on a U85, Vela stores only the low 15 bits of each 31-bit multiplier; "
        "an int64 bias avoids it"
    )


def _division_of_raw_values(suspect: Suspect) -> str | None:
    if suspect.kind != "DIV" or suspect.result.quantization is None:
        return None
    if not any(stage.mode == "DIV" for stage in suspect.in_stream(Combine)):
        return None
    return "on a U85, Vela divides the quantised values of a DIV as they are, without zero points or scales"


def _forced_half_pixel_centres(suspect: Suspect) -> str | None:
    if suspect.family is not Family.U85 or suspect.kind != "RESIZE_NEAREST_NEIGHBOR":
        return None
    if suspect.actual is not None:
        sampled = suspect.operand
        for axis in (1, 2):
            old, new = sampled.shape[axis], suspect.result.shape[axis]
            sampled = sampled.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
        if not np.array_equal(sampled, suspect.actual):
            return None
    return (
        "on a U85, Vela gives a nearest-neighbour resize half-pixel centres, which this layer does not have"
    )


def _reshaped_convolution_with_table(suspect: Suspect) -> str | None:
    if not any(kernel_of(node) == (1, 1) for _, node in suspect.in_source(ops.Conv2d)):
        return None
    for command, stages in suspect.operations.items():
        convolution = command.operator
        has_table = any(isinstance(stage, Lookup | Interpolation) for stage in stages)
        is_pointwise = isinstance(convolution, ops.Conv2d) and command.work.kernel == (1, 1)
        if has_table and is_pointwise and command.work.stride == (1, 1):
            read, made = command.feature_maps[0].shape[1:3], command.output.shape[1:3]
            if read != made and made[0] * made[1] <= suspect.result.type.size // suspect.result.shape[-1]:
                return (
                    "Vela 5.1.0 gives a 1x1 convolution that is fused with a table an input and an output of "
                    f"different shapes: it reads {read[0]}x{read[1]} positions for {made[0]}x{made[1]}; "
                    "Vela 5.2.0 compiles it rightly"
                )
    return None


def _saturating_cast(suspect: Suspect) -> str | None:
    if suspect.family is Family.U85 or suspect.actual is None:
        return None
    if len(suspect.nodes) != 1 or not any(suspect.in_source(ops.Cast)) or suspect.result.dtype.is_float:
        return None
    if not np.array_equal(np.clip(suspect.operand, *suspect.result.dtype.range), suspect.actual):
        return None
    return (
        "a U55 or U65 cannot switch its clamp off, so Vela's narrowing CAST saturates where the model wraps"
    )


def _rounded_shift(suspect: Suspect) -> str | None:
    shifts = [shift for shift, _ in suspect.in_source(ops.ArithmeticRightShift) if not shift.round]
    if suspect.family is Family.U85 or not shifts or suspect.actual is None:
        return None
    rounds = any(stage.rounding is not Rounding.TRUNCATE for stage in suspect.in_stream(ShiftRight))
    if not (rounds and np.isin(suspect.actual - suspect.expected, (0, 1)).all()):
        return None
    return "on a U55 or U65, Vela rounds a right shift that should truncate"


def _leading_padding(node: Node) -> tuple[int, ...] | None:
    """The padding of the convolution that the NPU runs for a node, of which only top and left count."""
    operator = node.operator
    if isinstance(operator, ops.TransposeConv2d):
        height, width = kernel_of(node)
        return height - 1 + operator.out_pad[0], 0, width - 1 + operator.out_pad[2], 0
    return operator.pad if isinstance(operator, ops.Conv2d | ops.DepthwiseConv2d) else None


def _other_padding(suspect: Suspect, node: Node, pad: Sequence[int]) -> str | None:
    """The first stripe has the layer's own padding at the top and left, as has a part of a split kernel."""
    made = suspect.convolutions(node)
    whole = [padding for command, padding in made if command.work.kernel == kernel_of(node)]
    if whole:
        top, _, left, _ = whole[0]
    else:
        top, left = (pad[side] if any(padding[side] for _, padding in made) else 0 for side in (0, 2))
    if not made or (top, left) == (pad[0], pad[2]):
        return None
    return f"top {top} and left {left}, in place of {pad[0]} and {pad[2]}"


def _loses_offset(suspect: Suspect, node: Node, cut: Node) -> bool:
    """Whether the convolution starts at the corner of the whole tensor, and not at that of its slice."""
    made = suspect.convolutions(node)
    if not made or (read := suspect.first_reads.get(made[0][0])) is None:
        return False
    whole, part = (
        as_signed(value_of(t, suspect.values)).ravel()[: len(read)] for t in (cut.inputs[0], cut.output)
    )
    return np.array_equal(read, whole) and not np.array_equal(read, part)


_CAUSES: tuple[Callable[[Suspect], str | None], ...] = (
    _mirror_pad_of_last_axis,
    _grouped_convolution_of_a_batch,
    _convolution_of_a_slice,
    _rsqrt_table,
    _truncated_multiplier,
    _division_of_raw_values,
    _forced_half_pixel_centres,
    _reshaped_convolution_with_table,
    _saturating_cast,
    _rounded_shift,
)
