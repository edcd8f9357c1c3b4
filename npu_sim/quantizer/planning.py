"""Chooses each tensor's quantisation parameters (type, scale, zero point) from the calibrated ranges.

It works backwards through the graph, so that a range covers only the values that its consumers distinguish.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.ir import DType, Graph, Node, Quantization, Tensor, ops
from npu_sim.quantizer.calibration import ActivationStatistics, Range
from npu_sim.quantizer.chains import Chain, Step, is_rounding

_HEADROOM = 2
"""One of 16 bits goes to values that calibration did not see; 8-bit weights lose far more."""
_GRID = 4097
_MULTIPLYING = (ops.Weighted, ops.MatMul, ops.Pool, ops.Resize)
_DISCARDING = (ops.MaxPool2d, ops.ReduceMax, ops.ReduceMin, ops.Slice, ops.Gather)


def params_covering(range_: Range, dtype: DType) -> QuantizedType:
    """The smallest scale that covers the range and 0. Only int8 may have a zero point in TOSA."""
    low, high = (min(range_.low, 0), max(range_.high, 0)) if range_.peak > 1e-30 else (-1.0, 1.0)
    if dtype is DType.INT8:
        scale = (high - low) / 255
        return QuantizedType(dtype, Quantization(scale, round(-low / scale) - 128))
    headroom = _HEADROOM if range_.needs_headroom else 1
    return QuantizedType(dtype, Quantization(max(-low, high) * headroom / 32767))


def only_selects(step: Step) -> bool:
    """Whether it only moves or selects values, so that its output can share its input's parameters."""
    if isinstance(step, Chain):
        return False
    is_nearest = isinstance(step.operator, ops.Resize) and not step.operator.bilinear
    return is_nearest or isinstance(step.operator, (ops.Movement, ops.Select, *_DISCARDING))


class DefUse:
    """The step that produces each tensor, and the steps that consume it."""

    def __init__(self, graph: Graph, steps: Sequence[Step]) -> None:
        self.results = set(graph.results)
        self.producers = {tensor: step for step in steps for tensor in step.outputs}
        self.consumers: dict[Tensor, list[Step]] = defaultdict(list)
        for step in steps:
            for tensor in dict.fromkeys(step.inputs):
                self.consumers[tensor].append(step)

    def sole_consumer(self, tensor: Tensor) -> Step | None:
        """The only consumer of an intermediate tensor, whose parameters can then suit that consumer."""
        is_intermediate = tensor in self.producers and tensor not in self.results
        return self.consumers[tensor][0] if is_intermediate and len(self.consumers[tensor]) == 1 else None

    def may_saturate(self, tensor: Tensor) -> bool:
        """Whether the plan clips the tensor on purpose, since its consumers ignore the clipped values."""
        consumer = self.sole_consumer(tensor)
        if isinstance(consumer, Chain):
            scaling = consumer.as_clamped_gain()
            if scaling is None or math.isfinite(scaling.low) or math.isfinite(scaling.high):
                return True
        elif not (consumer and only_selects(consumer)):
            return False
        return is_node(consumer, *_DISCARDING, ops.Select) or self.may_saturate(consumer.output)


def is_node(step: Step | None, *kinds: type) -> bool:
    return isinstance(step, Node) and isinstance(step.operator, kinds)


class QuantizationPlan:
    """`dtype` is the scheme's activation type. Tensors between elementwise steps are int16 in any scheme."""

    def __init__(
        self, graph: Graph, steps: Sequence[Step], statistics: ActivationStatistics, dtype: DType
    ) -> None:
        self.dtype = dtype
        self.ranges, self.means = dict(statistics.ranges), statistics.means
        self.kept_int32: set[Tensor] = set()
        """Sums and squares that are not requantised, because their small values matter, as in a variance."""
        self._def_use = DefUse(graph, steps)
        self._narrow = {*graph.results, *graph.inputs, *(state.tensor for state in graph.states)}
        """The tensors that must have the scheme's type: the interface, and what reaches the MAC array."""
        self._level_steps: dict[Tensor, float] = {}
        """For each tensor that takes only discrete values, the step between them."""
        for tensor in self.ranges.keys() & graph.inputs:
            self.ranges[tensor] = self.ranges[tensor]._replace(needs_headroom=False)
        for state in graph.states:
            both = [self.ranges[tensor] for tensor in (state.tensor, state.update) if tensor in self.ranges]
            if both:
                self.ranges[state.tensor] = Range(min(r.low for r in both), max(r.high for r in both))
        for step in reversed(steps):
            for tensor in self.ranges.keys() & step.outputs:
                self._plan(step, tensor)

    def params(self, tensor: Tensor, dtype: DType | None = None) -> QuantizedType:
        """If the tensor is already discrete, its step is the scale, provided the type holds every level."""
        dtype = dtype or (self.dtype if tensor in self._narrow else DType.INT16)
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
            return self.params(tensor, self.dtype)
        return QuantizedType(tensor.dtype, tensor.quantization)

    def _plan(self, producer: Step, tensor: Tensor) -> None:
        consumers = self._def_use.consumers[tensor]
        self.ranges[tensor] = self._useful_range(tensor)
        if any(map(self._needs_narrow, consumers)):
            self._narrow.add(tensor)
        if tensor not in self._def_use.results and self._stays_int32(producer, consumers):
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
        range_, consumer = self.ranges[tensor], self._def_use.sole_consumer(tensor)
        if isinstance(consumer, Chain):
            wanted = self.ranges[consumer.output]
            if scaling := consumer.as_clamped_gain():
                return Range(wanted.low / scaling.gain, wanted.high / scaling.gain, wanted.needs_headroom)
            if consumer.is_steep:
                return range_
            return _trimmed(consumer, range_, wanted, self.params(consumer.output).scale)
        if consumer and only_selects(consumer):
            return self.ranges[consumer.output]
        return self._without_masks(tensor, range_)

    def _without_masks(self, tensor: Tensor, range_: Range) -> Range:
        """Drop masked scores from a softmax's input range: any score far below its row's maximum gives 0."""
        consumers = self._def_use.consumers[tensor]
        if len(consumers) == 2 and tensor not in self._def_use.results:
            peak, difference = consumers
            if (
                is_node(peak, ops.ReduceMax)
                and is_node(difference, ops.Sub)
                and difference.inputs == (tensor, peak.output)
            ):
                low = self.ranges[peak.output].low + self.ranges[difference.output].low
                unmasked = range_._replace(low=low)
                return unmasked if unmasked.width < range_.width / 4 else range_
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
