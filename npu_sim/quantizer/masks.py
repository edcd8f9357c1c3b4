"""Attention masks: values such as -1e4 or -1e9 that only stand for "so low that the softmax gives 0".

A range that covered them would leave the scores no resolution. So each tensor that holds such values is cut
to the depth that its consumers can tell apart, and the rest saturates. This follows the data flow and not
a pattern, so it does not matter how an exporter spells the mask.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from npu_sim.ir import DType, Node, Tensor, TensorType, ops
from npu_sim.ir.ops.arithmetic import Extremum
from npu_sim.quantizer.calibration import MASKED, Range
from npu_sim.quantizer.chains import Chain, Step
from npu_sim.quantizer.def_use import DefUse, Softmax, is_node, only_selects
from npu_sim.quantizer.preparation import is_uniform

_DEEP = 200.0
"""A value beyond this may be a mask. The usual ones start at 1e4, or an eighth of that once scaled."""
_ABSORBING = -1e7
"""In float32, a score that is added to a mask below this is lost in the rounding."""
_FLAG = Range(0.0, 1.0, needs_headroom=False)


def _is_deep(low: float, high: float) -> bool:
    return low < -max(_DEEP, 8 * high)


class Masks:
    """Finds the tensors that hold masks, and changes `ranges` to suit them.

    Calibration samples may have no padding at all, so a mask's depth is worked out from the graph too.
    """

    def __init__(self, def_use: DefUse, steps: Sequence[Step], ranges: dict[Tensor, Range]) -> None:
        self._def_use, self._ranges = def_use, ranges
        self.masked: dict[Tensor, Range] = {}
        """The tensors that hold masks, with their uncut ranges. A mask that is subtracted is positive."""
        self.flags: set[Tensor] = set()
        """The float tensors of zeros and ones from which masks are made."""
        self._binary: set[Tensor] = set()
        self._unmasked_lows: dict[Tensor, float] = {}
        tensors = def_use.maskable & ranges.keys()
        for tensor in tensors - def_use.producers.keys():
            self._add_input(tensor)
        for step in steps:
            if step.outputs and step.output in tensors:
                self._add_result(step)
        ranges.update(self.masked | dict.fromkeys(self.flags, _FLAG))
        for softmax in def_use.softmaxes.values():
            if softmax.scores in self.masked:
                ranges[softmax.shifted] = Range(MASKED, 0.0)

    def useful_range(self, tensor: Tensor) -> Range | None:
        """None unless it holds a mask. The ranges of its consumers' results must be final."""
        if tensor not in self.masked:
            return None
        low, high, _ = self.masked[tensor]
        if softmax := self._def_use.softmaxes.get(tensor):
            return Range(self._lowest_score(softmax), high)
        depth = max(self._depth_for(consumer, tensor) for consumer in self._def_use.consumers[tensor])
        if math.isinf(depth):
            return None
        depth = max(depth, 2 * min(-low, high), 1.0)
        return Range(max(low, -depth), min(high, depth), needs_headroom=False)

    def make_room_for_masked_rows(self, steps: Sequence[Step]) -> None:
        """A shallow mask on a whole row only shifts it, which a softmax ignores, so it must not saturate."""
        for step in steps:
            if is_node(step, ops.Add, ops.Sub) and step.output in self._def_use.softmaxes:
                uncut = self.masked.get(step.output)
                if uncut and uncut.low > _ABSORBING and not any(t.is_constant for t in step.inputs):
                    range_ = self._ranges[step.output]
                    self._ranges[step.output] = range_._replace(low=min(self._reach(step)[0], range_.low))

    def restated(self, node: Node) -> Node:
        """A comparison with a mask's own value, which saturation loses, asks if a value is masked."""
        if not isinstance(node.operator, ops.Comparison):
            return node
        for mask, other in (node.inputs, node.inputs[::-1]):
            if mask in self.masked and other.data is not None and is_uniform(other):
                low = self._ranges[mask].low
                if other.data.flat[0] < low:
                    data = np.full(other.shape, low / 2, np.float32)
                    middle = Tensor(other.name, TensorType(other.shape, DType.FP32), data)
                    is_above = mask is node.inputs[0] and not isinstance(node.operator, ops.Equal)
                    inputs = (mask, middle) if is_above else (middle, mask)
                    return dataclasses.replace(node, operator=ops.Greater(), inputs=inputs)
        return node

    def _add_input(self, tensor: Tensor) -> None:
        low, high, _ = self._ranges[tensor]
        if high == 1 and low in (0, 1):
            self._binary.add(tensor)
        elif low == high == 0:  # An additive mask, in samples without padding.
            self.masked[tensor] = Range(MASKED, 0.0)
        elif _is_deep(low, high):
            self.masked[tensor] = Range(low, high)

    def _add_result(self, step: Step) -> None:
        seen, reals = self._ranges[step.output], [t for t in step.inputs if t.dtype.is_float]
        low, high = self._reach(step)
        if is_node(step, ops.Cast) and not reals:
            # Calibration has added a margin to the range.
            is_binary = step.inputs[0].dtype is DType.BOOL or (seen.low >= 0 and seen.high < 2)
        else:
            keeps_levels = isinstance(step, Chain) or is_node(step, ops.Mul, ops.Movement, Extremum)
            is_binary = keeps_levels and {low, high} <= {0, 1} and all(map(self._is_binary, reals))
        if is_binary:
            self._binary.add(step.output)
        elif _is_deep(low, high) or _is_deep(-high, -low):
            # The other end keeps its calibrated value, which interval arithmetic would overstate.
            ends = (min(low, seen.low), seen.high) if -low > high else (seen.low, max(high, seen.high))
            self.masked[step.output] = Range(*ends)
            lows = [self._unmasked_low(tensor) for tensor in reals]
            is_sum = is_node(step, ops.Add, ops.Sub)
            self._unmasked_lows[step.output] = sum(lows) if is_sum else min(lows, default=0)
            self._mark_flags(step)
        if step.output in self.masked:
            self._ranges[step.output] = self.masked[step.output]

    def _mark_flags(self, step: Step) -> None:
        if not is_node(step, ops.Add, ops.Sub, ops.Select) or all(map(self._is_binary_or_fixed, step.inputs)):
            for tensor in self._binary.intersection(step.inputs) - self.flags:
                self.flags.add(tensor)
                if producer := self._def_use.producers.get(tensor):
                    self._mark_flags(producer)

    def _is_binary_or_fixed(self, tensor: Tensor) -> bool:
        return tensor.is_constant or tensor in self._binary

    def _is_binary(self, tensor: Tensor) -> bool:
        return tensor in self._binary if tensor.data is None else bool(np.isin(tensor.data, (0, 1)).all())

    def _ends(self, tensor: Tensor) -> tuple[float, float]:
        if tensor.data is not None:
            values = np.nan_to_num(tensor.data)
            return float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
        range_ = _FLAG if tensor in self._binary else self._ranges[tensor]
        return range_.low, range_.high

    def _reach(self, step: Step) -> tuple[float, float]:
        """The least and greatest result by interval arithmetic, or else as calibrated."""
        ends = [self._ends(tensor) for tensor in step.inputs if tensor.dtype.is_float]
        corners = list(itertools.product(*ends))
        results: Sequence[float] = self._ends(step.output)
        if isinstance(step, Chain):
            if step.root in self._binary or step.root in self.masked:
                results = np.nan_to_num(step(np.array(ends[0])).astype(np.float32)).tolist()
        elif isinstance(step.operator, ops.Add):
            results = [a + b for a, b in corners]
        elif isinstance(step.operator, ops.Sub):
            results = [a - b for a, b in corners]
        elif isinstance(step.operator, ops.Mul) and any(map(self._is_binary, step.inputs)):
            results = [a * b for a, b in corners]
        elif isinstance(step.operator, Extremum):
            results = list(map(max if isinstance(step.operator, ops.Maximum) else min, corners))
        elif only_selects(step):
            padding = [step.operator.value] if isinstance(step.operator, ops.Pad) else []
            results = [*itertools.chain(*ends), *padding]
        return min(results), max(results)

    def _unmasked_low(self, tensor: Tensor) -> float:
        if tensor.data is not None:
            return float(tensor.data[tensor.data > -_DEEP].min(initial=0))
        return self._unmasked_lows.get(tensor, 0.0) if tensor in self.masked else self._ends(tensor)[0]

    def _lowest_score(self, softmax: Softmax) -> float:
        """A score this far below the least maximum of a row gives 0."""
        least_peak = min(self._ranges[softmax.peak].low, 0)
        if least_peak < -_DEEP:  # Some row is masked entirely.
            least_peak = min(self._unmasked_low(softmax.scores), 0)
        return least_peak + self._ranges[softmax.shifted].low

    def _depth_for(self, consumer: Step, mask: Tensor) -> float:
        """How deep a mask must be to saturate the consumer's result. Infinite if it must not be cut."""
        others = [self._ends(t) for t in consumer.inputs if t is not mask and t.dtype.is_float]
        if is_node(consumer, ops.Comparison):
            return 2 * max((abs(end) for ends in others for end in ends if abs(end) < _DEEP), default=0)
        wanted = self._ranges.get(consumer.output)
        if wanted is None or consumer.output not in self.masked:
            return 0 if wanted is None and is_node(consumer, ops.Cast) else math.inf
        depth = wanted.peak * (2 if wanted.needs_headroom else 1)
        if isinstance(consumer, Chain):
            scaling = consumer.as_clamped_gain()
            return depth / scaling.gain if scaling else math.inf
        if isinstance(consumer.operator, ops.Add | ops.Sub) and others:
            is_subtracted = isinstance(consumer.operator, ops.Sub) and mask is consumer.inputs[0]
            return depth + 2 * max(-others[0][0] if is_subtracted else others[0][1], 0)
        is_gate = is_node(consumer, ops.Mul) and any(map(self._is_binary, consumer.inputs))
        return depth if is_gate or only_selects(consumer) or is_node(consumer, Extremum) else math.inf
