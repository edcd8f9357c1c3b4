"""Decides which engine runs a fused operation, or that it falls back to the host CPU.

Each rule returns the target's limit that the operation breaks, if any.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from npu_sim.fixedpoint.accumulator import bits_needed
from npu_sim.ir import EngineKind, Node, Operator, Primitive, Tensor, WorkClass, access
from npu_sim.ir.passes.fusion import FusionGroup, steps_of
from npu_sim.target.array import Dataflow
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.schema import Target
from npu_sim.target.support import Support

Constants = Sequence[np.ndarray | None]
"""The value of each input of a unit that is known before the run."""


def is_view(operator: Operator) -> bool:
    """Whether the operator only changes how memory is addressed, and so needs no command."""
    return isinstance(operator, Primitive) and operator.work is WorkClass.VIEW


def _has_weights(operator: Operator) -> bool:
    return isinstance(operator, Primitive) and operator.work.has_weights


class Placement:
    """A target's engines and limits. `values` has the tensors that are known before the run."""

    def __init__(self, target: Target, values: Mapping[Tensor, np.ndarray]) -> None:
        self._support, self._values = target.support, values
        self._declared, self._engines = target.engine, target.engines
        # An array of stripes has no output stage, so it leaves all but its sums to the other engines.
        self._array_does_the_rest = not target.engine or target.npu.array.dataflow is not Dataflow.STRIPES

    @property
    def has_engines(self) -> bool:
        return bool(self._declared)

    def host_reason(self, unit: FusionGroup) -> str | None:
        """Why the unit cannot run on the NPU by itself, from memory to memory."""
        reason = self._operator_reason(unit) or self.type_reason([*self.stored_inputs(unit), *unit.outputs])
        return reason or self._limit_reason(unit)

    def can_compute(self, unit: FusionGroup) -> bool:
        """Whether an engine can run the unit, leaving aside the types that memory can hold."""
        return not (self._operator_reason(unit) or self._limit_reason(unit))

    def engine_of(self, unit: FusionGroup) -> str | None:
        """The first engine that has the unit's operator and all its steps."""
        steps = [node for node in steps_of(unit.nodes) if node is not unit.core]
        able = (name for name in self._engines_for(unit.core) if all(self._has_step(name, n) for n in steps))
        return next(able, None)

    def downstream(self, engine: str) -> list[str]:
        """The engines that its results can reach without memory. Those on the way pass them through."""
        path: list[str] = []
        while (following := self._engines[engine].streams_into) and following not in path:
            path.append(engine := following)
        return path

    def stages_of(self, unit: FusionGroup) -> tuple[str, ...]:
        return ()

    def follows_in_pipeline(self, first: FusionGroup, second: FusionGroup) -> bool:
        return False

    def stored_inputs(self, unit: FusionGroup) -> list[Tensor]:
        """The inputs that an engine reads as feature maps. A constant bias is in the scale records."""
        if _has_weights(unit.core.operator):
            return [*unit.inputs[:2], *(bias for bias in unit.inputs[2:] if bias not in self._values)]
        return list(unit.inputs)

    def type_reason(self, tensors: Sequence[Tensor]) -> str | None:
        for tensor in tensors:
            if str(tensor.dtype) not in self._support.types:
                return f"this target's NPU has no {tensor.dtype} tensors"
        return None

    def _engines_for(self, node: Node) -> list[str]:
        """An engine that lists its operators has just those, and any other has all of its kind."""
        operator = node.operator
        if not isinstance(operator, Primitive):
            return []
        kind = operator.work.engine
        if kind is EngineKind.MAC_ARRAY or kind is EngineKind.DMA:
            on_array = kind is EngineKind.MAC_ARRAY or self._array_does_the_rest
        else:
            on_array = self._array_does_the_rest and all(e.kind is not kind for e in self._declared.values())
        return [MAIN_ENGINE] * on_array + [
            name
            for name, engine in self._declared.items()
            if (engine.kind is kind if engine.operators == "all" else operator.name in engine.operators)
        ]

    def _has_step(self, engine: str, step: Node) -> bool:
        operators = self._engines[engine].operators
        return operators == "all" or step.operator.name in operators

    def _operator_reason(self, unit: FusionGroup) -> str | None:
        if (reason := _operators(unit, self._support)) or self.engine_of(unit):
            return reason
        names = dict.fromkeys(node.operator.name for node in steps_of(unit.nodes))
        return f"this target has no engine for {' with '.join(names)}"

    def _limit_reason(self, unit: FusionGroup) -> str | None:
        constants = [self._values.get(tensor) for tensor in unit.inputs]
        return _weights(unit, constants, self._support) or _window(unit, self._support)


def has_operator(support: Support, name: str) -> bool:
    return support.operators == "all" or name in support.operators


def _operators(unit: FusionGroup, support: Support) -> str | None:
    for node in steps_of(unit.nodes):
        if not (isinstance(node.operator, Primitive) and has_operator(support, node.operator.name)):
            return f"this target's NPU has no {node.operator.name}"
    return None


def _weights(unit: FusionGroup, constants: Constants, support: Support) -> str | None:
    if not _has_weights(unit.core.operator):
        return None
    _, weights, bias = constants
    if weights is None or bias is None:
        return None if support.variable_weights else "this target's NPU needs constant weights and bias"
    if bias.dtype.kind == "f":
        return None
    return _exceeds("the bias width", bits_needed(int(bias.min()), int(bias.max())), support.bias_bits)


def _window(unit: FusionGroup, support: Support) -> str | None:
    operator, result = unit.core.operator, unit.core.output.shape
    assert isinstance(operator, Primitive)
    shapes = [tensor.shape for tensor in unit.core.inputs]
    window = access.windowed_axes(operator.access_pattern(shapes)[0])
    # The limits are those of a sliding window. A transposed convolution, whose taps run backwards, has none.
    if not window or window[0].taps.step < 0:
        return None
    # The stride is never applied along an axis that has a single output position.
    strides = [each.step for each in window if each.axis is not None and result[each.axis] > 1]
    broken = _exceeds("stride", max(strides, default=1), support.max_stride)
    broken = broken or _exceeds("an extent of", max(*shapes[0], *result), support.max_extent)
    if broken or not operator.work.has_weights:
        return broken
    reach = [each.last - each.first + 1 for each in window]
    broken = _exceeds("kernel height", reach[-2], support.max_kernel_height)
    return broken or _exceeds("kernel area", math.prod(reach), support.max_kernel_elements)


def _exceeds(what: str, value: int, limit: int | None) -> str | None:
    return f"{what} {value} exceeds this target's limit of {limit}" if limit and value > limit else None
