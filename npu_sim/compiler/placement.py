"""Decides which engine runs a fused operation, or that it falls back to the host CPU.

Each rule returns the target's limit that the operation breaks, if any.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from npu_sim.fixedpoint.accumulator import bits_needed
from npu_sim.ir import DType, EngineKind, Node, Operator, Primitive, Tensor, WorkClass, access, ops
from npu_sim.ir.passes.fusion import FusionGroup, steps_of
from npu_sim.target.array import Dataflow
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.memory import Role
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
        self._target, self._support, self._values = target, target.support, values
        self._engines = target.engines
        self._downstream = {name: target.downstream(name) for name in self._engines}
        self._stages = {name: target.datapath.of_engine(name).stages for name in self._engines}
        self._roles = {
            name: {role for role in Role for memory in target.reach(name) if target.may_hold(memory, role)}
            for name in self._engines
        }
        self.can_stream = bool(target.engine) or target.datapath.has_stages
        """Without that, each fused operation is a job by itself."""

    def host_reason(self, unit: FusionGroup) -> str | None:
        """Why the unit cannot run on the NPU by itself, from memory to memory."""
        reason = self._operator_reason(unit) or self.reading_reason(unit) or self.type_reason(unit.outputs)
        return reason or self._limit_reason(unit)

    def can_compute(self, unit: FusionGroup) -> bool:
        """Whether an engine can run the unit, leaving aside what it reads from memory and writes there."""
        return not (self._operator_reason(unit) or self._limit_reason(unit))

    def reading_reason(self, unit: FusionGroup, passed_on: int | None = None) -> str | None:
        """Why the unit's engine cannot read its inputs from memory, besides one that is passed on to it."""
        operator, engine = unit.core.operator, self.engine_of(unit)
        stored = {at: tensor for at, tensor in enumerate(unit.inputs) if at != passed_on}
        in_memory = (each for each in stored.values() if each.type.size > 1 or each not in self._values)
        if engine and Role.INPUTS not in self._roles[engine] and any(in_memory):
            return f"engine '{engine}' reaches no memory that holds inputs"
        # A stage's operand, bare addends, a constant bias and packed weights have widths of their own.
        if isinstance(operator, ops.OperandStage):
            stored.pop(1, None)
        elif isinstance(operator, ops.ArraySum):
            stored.clear()
        elif _has_weights(operator):
            if stored.get(2) in self._values:
                del stored[2]
            if (
                stored[1].dtype is DType.INT4
                and stored[1] in self._values
                and self._target.npu.array.int4_speedup > 1
            ):
                del stored[1]
        return self.type_reason(list(stored.values()))

    def type_reason(self, tensors: Sequence[Tensor]) -> str | None:
        for tensor in tensors:
            if str(tensor.dtype) not in self._support.types:
                return f"this target's NPU has no {tensor.dtype} tensors"
        return None

    def engine_of(self, unit: FusionGroup) -> str | None:
        """The first engine that has the unit's operator and all its steps."""
        steps = [node for node in steps_of(unit.nodes) if node is not unit.core]
        able = (name for name in self._engines_for(unit.core) if all(self._has_step(name, n) for n in steps))
        return next(able, None)

    def has_first_choice(self, unit: FusionGroup) -> bool:
        """Whether the engine that suits the unit's operator best also has its steps."""
        return self.engine_of(unit) in self._engines_for(unit.core)[:1]

    def streams_on(self, first: FusionGroup, second: FusionGroup) -> bool:
        """Whether the first unit's result can reach the second without memory."""
        source, sink = self.engine_of(first), self.engine_of(second)
        assert source is not None
        if source != sink:
            return sink in self._downstream[source]
        earlier, later = first.core.operator, second.core.operator
        if not (isinstance(earlier, ops.Staged) and isinstance(later, ops.StageOperator)):
            return False
        return self._position(earlier) < self._position(later)

    def writer_for(self, engine: str) -> str:
        """The engine itself or, if it cannot write memory, the first down its stream that can."""
        path = self._downstream[engine]
        return next((name for name in path if Role.RESULTS in self._roles[name]), engine)

    def _position(self, operator: ops.Staged) -> int:
        """Its place in its engine's pipeline: the sums come first, and the narrowing for memory last."""
        if not isinstance(operator, ops.StageOperator):
            return -1
        stages = self._stages[operator.engine]
        return stages.index(operator.stage) if operator.stage in stages else len(stages)

    def _engines_for(self, node: Node) -> list[str]:
        """Those that name the operator, then those of its kind, and the main array for what is left.

        An engine with stages runs only what is stated in them, and the operators that it names.
        """
        operator, declared = node.operator, self._target.engine
        if isinstance(operator, ops.Staged):
            return [operator.engine] if self._has_stage(operator) else []
        if not isinstance(operator, Primitive):
            return []
        kind = operator.work.engine
        named = [
            name for name, e in declared.items() if e.operators != "all" and operator.name in e.operators
        ]
        alike = [
            name
            for name, e in declared.items()
            if e.operators == "all" and e.kind is kind and not self._stages[name]
        ]
        array = [MAIN_ENGINE] if self._array_has(kind) else []
        return named + (array + alike if kind in (EngineKind.MAC_ARRAY, EngineKind.DMA) else alike + array)

    def _has_stage(self, operator: ops.Staged) -> bool:
        """Any engine can saturate its result to the type in memory, with or without a converter."""
        if operator.engine not in self._stages:
            return False
        if isinstance(operator, ops.StageConvert) and operator.conversion == (0, 1, 0):
            return True
        return not isinstance(operator, ops.StageOperator) or operator.stage in self._stages[operator.engine]

    def _array_has(self, kind: EngineKind) -> bool:
        """Whether the main array does this kind of work in the model's own arithmetic.

        An array of stripes has no output stage of its own, so among other engines it only makes sums.
        """
        if any(self._stages[name] for name in self._downstream[MAIN_ENGINE]):
            return False
        is_bare = self._target.engine and self._target.npu.array.dataflow is Dataflow.STRIPES
        return kind is EngineKind.MAC_ARRAY or not is_bare

    def _has_step(self, engine: str, step: Node) -> bool:
        operators = self._engines[engine].operators
        return operators == "all" or step.operator.name in operators

    def _operator_reason(self, unit: FusionGroup) -> str | None:
        if unit.core.host_reason:
            return unit.core.host_reason
        is_staged = isinstance(unit.core.operator, ops.Staged)
        if reason := None if is_staged else _operators(unit, self._support):
            return reason
        if self.engine_of(unit):
            return None
        names = " with ".join(dict.fromkeys(node.operator.name for node in steps_of(unit.nodes)))
        if self._target.datapath.has_stages and not (
            is_staged or isinstance(unit.core.operator, ops.Movement)
        ):
            return f"this target's stages cannot state this {names}"
        return f"this target has no engine for {names}"

    def _limit_reason(self, unit: FusionGroup) -> str | None:
        constants = [self._values.get(tensor) for tensor in unit.inputs]
        return _weights(unit, constants, self._support) or _window(unit, self._support)


def has_operator(support: Support, name: str) -> bool:
    """Sorting and non-maximum suppression branch on data, which the timing model has no engine for."""
    if name in (ops.ArgSort.name, ops.DetectionPostProcess.name):
        return False
    return support.operators == "all" or name in support.operators


def _operators(unit: FusionGroup, support: Support) -> str | None:
    for node in steps_of(unit.nodes):
        if not (isinstance(node.operator, Primitive) and has_operator(support, node.operator.name)):
            return f"this target's NPU has no {node.operator.name}"
    return None


def _weights(unit: FusionGroup, constants: Constants, support: Support) -> str | None:
    if not _has_weights(unit.core.operator):
        return None
    if any(each is None for each in constants[1:]):
        return None if support.variable_weights else "this target's NPU needs constant weights and bias"
    bias = constants[2] if len(constants) > 2 else None
    if bias is None or bias.dtype.kind == "f":
        return None
    return _exceeds("the bias width", bits_needed(int(bias.min()), int(bias.max())), support.bias_bits)


def _window(unit: FusionGroup, support: Support) -> str | None:
    operator, result = unit.core.operator, unit.core.output.shape
    assert isinstance(operator, Primitive)
    shapes = [tensor.shape for tensor in unit.core.inputs]
    window = access.windowed_axes(operator.access_pattern(shapes)[0])
    if not window:
        return None
    # The stride is never applied along an axis that has a single output position. That of a transposed
    # convolution is a divisor, and lies between the positions of its input.
    strides = [each.step for each in window if each.axis is not None and result[each.axis] > 1]
    strides += [each.divisor for each in window if each.extent > 1]
    broken = _exceeds("stride", max(strides, default=1), support.max_stride)
    broken = broken or _exceeds("an extent of", max(*shapes[0], *result), support.max_extent)
    if broken or not operator.work.has_weights:
        return broken
    reach = [abs(each.taps[-1] - each.taps[0]) + 1 for each in window]
    broken = _exceeds("kernel height", reach[-2], support.max_kernel_height)
    return broken or _exceeds("kernel area", math.prod(reach), support.max_kernel_elements)


def _exceeds(what: str, value: int, limit: int | None) -> str | None:
    return f"{what} {value} exceeds this target's limit of {limit}" if limit and value > limit else None
