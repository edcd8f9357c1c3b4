"""Chooses each tensor's quantisation parameters (type, scale, zero point) from the calibrated ranges.

It works backwards through the graph, so that a range covers only the values that its consumers distinguish.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.ir import DType, Graph, Node, Quantization, Tensor, ops
from npu_sim.quantizer.calibration import ActivationStatistics, Range
from npu_sim.quantizer.chains import Chain, Step, is_rounding
from npu_sim.quantizer.def_use import DefUse, is_node, only_selects
from npu_sim.quantizer.equalization import Equalization
from npu_sim.quantizer.error_feedback import Feedback
from npu_sim.quantizer.masks import Masks

_HEADROOM = 2
"""One of 16 bits goes to values that calibration did not see; 8-bit weights lose far more."""
_GRID = 4097
_MULTIPLYING = (ops.Weighted, ops.MatMul, ops.Pool, ops.Resize)


def params_covering(range_: Range, dtype: DType) -> QuantizedType:
    """The smallest scale that covers the range and 0. Only int8 may have a zero point in TOSA."""
    low, high = (min(range_.low, 0), max(range_.high, 0)) if range_.peak > 1e-30 else (-1.0, 1.0)
    if dtype is DType.INT8:
        scale = (high - low) / 255
        return QuantizedType(dtype, Quantization(scale, round(-low / scale) - 128))
    headroom = _HEADROOM if range_.needs_headroom else 1
    return QuantizedType(dtype, Quantization(max(-low, high) * headroom / 32767))


@dataclass(frozen=True)
class Precision:
    """The widths of a model's numbers: those of its scheme, and the exceptions that `auto` makes."""

    dtype: DType
    """Of the interface, and of the operands and results of convolutions and matrix products."""
    between: DType = DType.INT16
    """Of the tensors between elementwise steps."""
    weight_bits: int = 8
    packs_int4: bool = True
    """Whether 4-bit weights may have the type int4. Otherwise int8 holds them."""
    wide_tensors: frozenset[Tensor] = frozenset()
    """These are int16 whatever `dtype` is."""
    narrow_tables: frozenset[Tensor] = frozenset()
    """These are gathered from a constant, such as an embedding, that is int8 whatever `between` is."""
    wide_products: frozenset[Node] = frozenset()
    """These multiply int16 operands whatever `dtype` is."""
    equalizations: Mapping[Node, Equalization] = field(default_factory=dict)
    """How a convolution's operand is made from an int16 tensor."""
    feedback: Mapping[Node, Feedback] = field(default_factory=dict)
    """The convolutions whose weights are not simply rounded to nearest."""

    @property
    def is_mixed(self) -> bool:
        return bool(self.wide_tensors or self.equalizations)


class QuantizationPlan:
    """The parameters of every tensor, for one `Precision`."""

    def __init__(
        self, graph: Graph, steps: Sequence[Step], statistics: ActivationStatistics, precision: Precision
    ) -> None:
        self.precision = precision
        self.ranges, self.means = dict(statistics.ranges), statistics.means
        self.kept_int32: set[Tensor] = set()
        """Sums and squares that are not requantised, because their small values matter, as in a variance."""
        self.def_use = DefUse(graph, steps)
        self._narrow = {*graph.results, *graph.inputs, *(state.tensor for state in graph.states)}
        """The tensors that must have the scheme's type: the interface, and what reaches the MAC array."""
        self._narrow |= precision.narrow_tables
        self._level_steps: dict[Tensor, float] = {}
        """For each tensor that takes only discrete values, the step between them."""
        for tensor in self.ranges.keys() & graph.inputs:
            self.ranges[tensor] = self.ranges[tensor]._replace(needs_headroom=False)
        for state in graph.states:
            both = [self.ranges[tensor] for tensor in (state.tensor, state.update) if tensor in self.ranges]
            if both:
                self.ranges[state.tensor] = Range(min(r.low for r in both), max(r.high for r in both))
        self.masks = Masks(self.def_use, steps, self.ranges)
        self._level_steps |= dict.fromkeys(self.masks.flags, 1.0)
        for step in reversed(steps):
            for tensor in self.ranges.keys() & step.outputs:
                self._plan(step, tensor)
        for tensor in self.ranges.keys() & graph.inputs:
            self.ranges[tensor] = self.masks.useful_range(tensor) or self.ranges[tensor]
        self.masks.make_room_for_masked_rows(steps)

    def result_type(self, tensor: Tensor) -> DType:
        """The type of a tensor of the interface, or of one that the MAC array reads or writes."""
        return DType.INT16 if tensor in self.precision.wide_tensors else self.precision.dtype

    def operand_type(self, product: Node) -> DType:
        return DType.INT16 if product in self.precision.wide_products else self.precision.dtype

    def params(self, tensor: Tensor, dtype: DType | None = None) -> QuantizedType:
        """If the tensor is already discrete, its step is the scale, provided the type holds every level."""
        dtype = dtype or (self.result_type(tensor) if tensor in self._narrow else self.precision.between)
        range_, (least, greatest) = self.ranges[tensor], dtype.range
        if step := self._level_steps.get(tensor):
            low, high = min(round(range_.low / step), 0), max(round(range_.high / step), 0)
            if least <= low and high <= greatest:
                return QuantizedType(dtype, Quantization(step))
            if dtype is DType.INT8 and high - low <= greatest - least:
                return QuantizedType(dtype, Quantization(step, least - low))
        return params_covering(range_, dtype)

    def interface_params(self, tensor: Tensor) -> QuantizedType:
        """A float input, output or state has the scheme's type. Any other keeps its own."""
        if tensor.dtype.is_float:
            return self.params(tensor, self.result_type(tensor))
        return QuantizedType(tensor.dtype, tensor.quantization)

    def _plan(self, producer: Step, tensor: Tensor) -> None:
        consumers = self.def_use.consumers[tensor]
        self.ranges[tensor] = self._useful_range(tensor)
        if any(map(self._needs_narrow, consumers)):
            self._narrow.add(tensor)
        if tensor not in self.def_use.results and self._stays_int32(producer, consumers):
            self.kept_int32.add(tensor)
        if step := self._level_step(producer):
            self._level_steps[tensor] = step

    def _needs_narrow(self, consumer: Step) -> bool:
        propagates = not consumer.is_steep if isinstance(consumer, Chain) else only_selects(consumer)
        return is_node(consumer, *_MULTIPLYING) or (propagates and consumer.output in self._narrow)

    def _stays_int32(self, producer: Step, consumers: Sequence[Step]) -> bool:
        is_sum = is_node(producer, ops.ReduceSum)
        is_energy = is_node(producer, ops.Add) or (isinstance(producer, Chain) and producer.is_square)
        if not (is_sum or (is_energy and self.ranges[producer.output].low >= 0)):
            return False
        return all(
            (is_sum or consumer.is_steep)
            if isinstance(consumer, Chain)
            else is_node(consumer, ops.ReduceSum)
            or (is_node(consumer, ops.Add) and consumer.output in self.kept_int32)
            for consumer in consumers
        )

    def _useful_range(self, tensor: Tensor) -> Range:
        range_, consumer = self.ranges[tensor], self.def_use.sole_consumer(tensor)
        if without_masks := self.masks.useful_range(tensor):
            return without_masks
        if isinstance(consumer, Chain):
            wanted = self.ranges[consumer.output]
            if scaling := consumer.as_clamped_gain():
                return Range(wanted.low / scaling.gain, wanted.high / scaling.gain, wanted.needs_headroom)
            if consumer.is_steep:
                return range_
            return _trimmed(consumer, range_, wanted, self.params(consumer.output).scale)
        if consumer and only_selects(consumer) and consumer.output not in self.masks.masked:
            return self.ranges[consumer.output]
        return range_

    def _level_step(self, producer: Step) -> float | None:
        if isinstance(producer, Node):
            if isinstance(producer.operator, ops.Dequantize):
                return producer.operator.scale
            return 1.0 if isinstance(producer.operator, ops.Cast) else None
        if not any(map(is_rounding, producer.nodes)):
            return None
        root = self.ranges[producer.root]
        return _common_step(producer(np.linspace(root.low, root.high, 1 << 17)))


def _trimmed(chain: Chain, range_: Range, wanted: Range, step: float) -> Range:
    """Trim the ends of an input range over which the chain's output, at the scale `step`, is flat."""
    kept = range_
    while kept.width > 0:
        grid = np.linspace(kept.low, kept.high, _GRID)
        results = np.clip(np.nan_to_num(chain(grid)), wanted.low, wanted.high)
        from_low, from_high = (np.flatnonzero(np.abs(results - results[end]) > step / 4) for end in (0, -1))
        if not (from_low.size and from_high.size):
            break
        low, high = float(grid[from_low[0] - 1]), float(grid[from_high[-1] + 1])
        # A step function has its last jump exactly there, and a saturated input must lie beyond it.
        margin = (high - low) / 100
        before, kept = kept, Range(max(low - margin, range_.low), min(high + margin, range_.high))
        if kept.width > before.width / 16:  # Otherwise the grid was too coarse to place the ends well.
            break
    return kept._replace(needs_headroom=kept.low <= range_.low or range_.high <= kept.high)


def _common_step(values: np.ndarray) -> float | None:
    """The largest step of which all values are multiples, to within float32's precision."""
    levels = np.unique(np.append(values[np.isfinite(values)], 0))
    if len(levels) < 2:
        return None
    peak = float(np.abs(levels).max())
    for parts in range(1, 9):
        step = peak / round(peak * parts / np.diff(levels).min())
        if np.abs(levels / step - np.rint(levels / step)).max() < 0.01:
            return step
    return None
