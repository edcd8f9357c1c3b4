"""Chooses each tensor's integer type, scale and zero point, working back from what its readers need."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from npu_sim.formats.kit.rescaling import Codes
from npu_sim.ir import DType, Graph, Node, Quantization, Tensor, ops
from npu_sim.quantizer.calibration import Findings, Span
from npu_sim.quantizer.chains import Chain, Step, is_rounding

_HEADROOM = 2
"""One of 16 bits goes to values that calibration did not see; 8-bit weights lose far more."""
_GRID = 4097
_MULTIPLYING = (ops.Weighted, ops.MatMul, ops.Pool, ops.Resize)
_DISCARDING = (ops.MaxPool2d, ops.ReduceMax, ops.ReduceMin, ops.Slice, ops.Gather)


def fitted(span: Span, dtype: DType) -> Codes:
    """The finest codes that cover a span and 0. Only int8 may have a zero point in TOSA."""
    low, high = (min(span.low, 0), max(span.high, 0)) if span.peak > 1e-30 else (-1.0, 1.0)
    if dtype is DType.INT8:
        scale = (high - low) / 255
        return Codes(dtype, Quantization(scale, round(-low / scale) - 128))
    return Codes(dtype, Quantization(max(-low, high) * (1 if span.is_firm else _HEADROOM) / 32767))


def keeps_order(step: Step) -> bool:
    """Whether it only picks among its inputs' values, so that it works on any codes."""
    if isinstance(step, Chain):
        return False
    is_nearest = isinstance(step.operator, ops.Resize) and not step.operator.bilinear
    return is_nearest or isinstance(step.operator, (ops.Movement, ops.Select, *_DISCARDING))


class Wiring:
    """Who makes and who reads each tensor, among the steps."""

    def __init__(self, graph: Graph, steps: Sequence[Step]) -> None:
        self.results = set(graph.results)
        self.makers = {tensor: step for step in steps for tensor in step.outputs}
        self.readers: dict[Tensor, list[Step]] = defaultdict(list)
        for step in steps:
            for tensor in dict.fromkeys(step.inputs):
                self.readers[tensor].append(step)

    def sole_reader(self, tensor: Tensor) -> Step | None:
        """The one step that the tensor is made for. Its codes can then suit that step."""
        is_private = tensor in self.makers and tensor not in self.results and len(self.readers[tensor]) == 1
        return self.readers[tensor][0] if is_private else None

    def may_saturate(self, tensor: Tensor) -> bool:
        """Whether the plan leaves out, on purpose, values of the tensor that make no difference."""
        reader = self.sole_reader(tensor)
        if isinstance(reader, Chain):
            scaling = reader.as_scaling()
            if scaling is None or math.isfinite(scaling.low) or math.isfinite(scaling.high):
                return True
        elif not (reader and keeps_order(reader)):
            return False
        return is_node(reader, *_DISCARDING, ops.Select) or self.may_saturate(reader.output)


def is_node(step: Step | None, *kinds: type) -> bool:
    return isinstance(step, Node) and isinstance(step.operator, kinds)


class Plan:
    """`dtype` is the scheme's. With int8, what only passes between elementwise steps is int16 still."""

    def __init__(self, graph: Graph, steps: Sequence[Step], findings: Findings, dtype: DType) -> None:
        self.dtype = dtype
        self.spans, self.means = dict(findings.spans), findings.means
        self.exact: set[Tensor] = set()
        """Sums and squares that stay whole int32 results, because their small values matter."""
        self._wiring = Wiring(graph, steps)
        self._narrow = {*graph.results, *graph.inputs, *(state.tensor for state in graph.states)}
        self._level_steps: dict[Tensor, float] = {}
        for tensor in self.spans.keys() & graph.inputs:
            self.spans[tensor] = self.spans[tensor]._replace(is_firm=True)
        for state in graph.states:
            both = [self.spans[tensor] for tensor in (state.tensor, state.update) if tensor in self.spans]
            if both:
                self.spans[state.tensor] = Span(
                    min(span.low for span in both), max(span.high for span in both)
                )
        for step in reversed(steps):
            for tensor in self.spans.keys() & step.outputs:
                self._plan(step, tensor)

    def codes(self, tensor: Tensor, dtype: DType | None = None) -> Codes:
        """A staircase keeps its levels, one a code, if the type has enough."""
        dtype = dtype or (self.dtype if tensor in self._narrow else DType.INT16)
        span, (least, greatest) = self.spans[tensor], dtype.range
        if step := self._level_steps.get(tensor):
            low, high = min(round(span.low / step), 0), max(round(span.high / step), 0)
            if least <= low and high <= greatest:
                return Codes(dtype, Quantization(step))
            if dtype is DType.INT8 and high - low <= greatest - least:
                return Codes(dtype, Quantization(step, least - low))
        return fitted(span, dtype)

    def _plan(self, maker: Step, tensor: Tensor) -> None:
        readers = self._wiring.readers[tensor]
        self.spans[tensor] = self._useful_span(tensor)
        if any(map(self._needs_narrow, readers)):
            self._narrow.add(tensor)
        if tensor not in self._wiring.results and self._stays_exact(maker, readers):
            self.exact.add(tensor)
        if step := self._level_step(maker):
            self._level_steps[tensor] = step

    def _needs_narrow(self, reader: Step) -> bool:
        hands_on = not reader.is_steep if isinstance(reader, Chain) else keeps_order(reader)
        return is_node(reader, *_MULTIPLYING) or (hands_on and reader.output in self._narrow)

    def _stays_exact(self, maker: Step, readers: Sequence[Step]) -> bool:
        is_sum = is_node(maker, ops.ReduceSum)
        is_energy = is_node(maker, ops.Add) or (isinstance(maker, Chain) and maker.is_square)
        if not (is_sum or (is_energy and self.spans[maker.output].low >= 0)):
            return False
        return all(
            (is_sum or reader.is_steep)
            if isinstance(reader, Chain)
            else is_node(reader, ops.ReduceSum) or (is_node(reader, ops.Add) and reader.output in self.exact)
            for reader in readers
        )

    def _useful_span(self, tensor: Tensor) -> Span:
        span, reader = self.spans[tensor], self._wiring.sole_reader(tensor)
        if isinstance(reader, Chain):
            wanted = self.spans[reader.output]
            if scaling := reader.as_scaling():
                return Span(wanted.low / scaling.gain, wanted.high / scaling.gain, wanted.is_firm)
            return (
                span if reader.is_steep else _trimmed(reader, span, wanted, self.codes(reader.output).scale)
            )
        if reader and keeps_order(reader):
            return self.spans[reader.output]
        return self._without_masks(tensor, span)

    def _without_masks(self, tensor: Tensor, span: Span) -> Span:
        """A softmax cannot tell a masked score from one that is merely far below its row's largest."""
        readers = self._wiring.readers[tensor]
        if len(readers) == 2 and tensor not in self._wiring.results:
            peak, difference = readers
            if (
                is_node(peak, ops.ReduceMax)
                and is_node(difference, ops.Sub)
                and difference.inputs == (tensor, peak.output)
            ):
                unmasked = span._replace(low=self.spans[peak.output].low + self.spans[difference.output].low)
                return unmasked if unmasked.width < span.width / 4 else span
        return span

    def _level_step(self, maker: Step) -> float | None:
        if isinstance(maker, Node):
            if isinstance(maker.operator, ops.Dequantize):
                return maker.operator.scale
            return 1.0 if isinstance(maker.operator, ops.Cast) else None
        if not any(map(is_rounding, maker.nodes)):
            return None
        root = self.spans[maker.root]
        return _common_step(maker(np.linspace(root.low, root.high, 1 << 17)))


def _trimmed(chain: Chain, span: Span, wanted: Span, step: float) -> Span:
    """Without the ends on which the chain's result, in steps of `step`, stays the same."""
    kept = span
    while kept.width > 0:
        grid = np.linspace(kept.low, kept.high, _GRID)
        results = np.clip(np.nan_to_num(chain(grid)), wanted.low, wanted.high)
        from_low, from_high = (np.flatnonzero(np.abs(results - results[end]) > step / 4) for end in (0, -1))
        if not (from_low.size and from_high.size):
            break
        low, high = float(grid[from_low[0] - 1]), float(grid[from_high[-1] + 1])
        # A staircase has its last edge just there, and a saturated code must lie beyond it.
        margin = (high - low) / 100
        before, kept = kept, Span(max(low - margin, span.low), min(high + margin, span.high))
        if kept.width > before.width / 16:  # Otherwise the grid was too coarse to place the ends well.
            break
    return kept._replace(is_firm=span.low < kept.low and kept.high < span.high)


def _common_step(values: np.ndarray) -> float | None:
    """The largest step of which all values are multiples, as nearly as float32 can say."""
    levels = np.unique(np.append(values[np.isfinite(values)], 0))
    if len(levels) < 2:
        return None
    peak = float(np.abs(levels).max())
    for parts in range(1, 9):
        step = peak / round(peak * parts / np.diff(levels).min())
        if np.abs(levels / step - np.rint(levels / step)).max() < 0.01:
            return step
    return None
