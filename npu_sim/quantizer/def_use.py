"""Which step produces each tensor and which consume it, and the kinds of step that planning tells apart."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from npu_sim.ir import Graph, Node, Tensor, ops
from npu_sim.quantizer.chains import Chain, Step

_DISCARDING = (ops.MaxPool2d, ops.ReduceMax, ops.ReduceMin, ops.Slice, ops.Gather)


class Softmax(NamedTuple):
    """The first tensors of a softmax: `shifted` is `scores` less `peak`, the maximum of each row."""

    scores: Tensor
    peak: Tensor
    shifted: Tensor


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

    @cached_property
    def softmaxes(self) -> dict[Tensor, Softmax]:
        """By their scores, which nothing else reads."""
        found = {}
        for tensor, consumers in self.consumers.items():
            if len(consumers) == 2 and tensor not in self.results:
                peak, shift = consumers
                is_shift = is_node(shift, ops.Sub) and shift.inputs == (tensor, peak.outputs[0])
                if is_shift and is_node(peak, ops.ReduceMax):
                    found[tensor] = Softmax(tensor, peak.output, shift.output)
        return found

    @cached_property
    def maskable(self) -> set[Tensor]:
        """Where a mask may lie: on the way to a softmax, if that way has a sum or a select.

        The way leads back through elementwise steps and movement, as far as a product or an input.
        """
        found: set[Tensor] = set()
        for scores in self.softmaxes:
            way, pending = set(), [scores]
            while pending:
                step = self.producers.get(tensor := pending.pop())
                is_passed = isinstance(step, Chain) or is_node(step, ops.Elementwise, ops.Movement)
                if tensor not in way and not tensor.is_constant and (is_passed or step is None):
                    way.add(tensor)
                    pending += step.inputs if step else ()
            if any(is_node(self.producers.get(t), ops.Add, ops.Sub, ops.Select, ops.Minimum) for t in way):
                found |= way - self.results
        return found

    def may_saturate(self, tensor: Tensor) -> bool:
        """Whether the plan clips the tensor on purpose, since its consumers ignore the clipped values."""
        if tensor in self.maskable:
            return True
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
