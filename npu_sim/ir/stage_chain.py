"""Builds one pass of a value through a datapath's stages."""

from collections.abc import Sequence
from typing import Any

from npu_sim.fixedpoint.datapath import MAIN_ENGINE, Datapath
from npu_sim.fixedpoint.stages import PipelineStage, StageKind
from npu_sim.ir import GraphBuilder, Tensor, ops, require

_OPERATORS: dict[StageKind, type[ops.StageOperator]] = {
    StageKind.SHIFT: ops.StageShift,
    StageKind.ALU: ops.StageAlu,
    StageKind.MULTIPLY: ops.StageMultiply,
    StageKind.RELU: ops.StageRelu,
    StageKind.CONVERT: ops.StageConvert,
    StageKind.TABLE: ops.StageTable,
    StageKind.POOL: ops.StagePool,
}


class StageChain:
    """A value that enters `engine` from memory and moves down its stream. Each call adds nodes to `builder`.

    Stages are used in their order. One that is passed over still saturates the value to its width.
    """

    def __init__(self, builder: GraphBuilder, datapath: Datapath, engine: str, value: Tensor) -> None:
        self._builder, self._datapath, self._engine = builder, datapath, engine
        self.value = value
        self.ahead: list[tuple[str, PipelineStage]] = list(datapath.stream_from(engine))
        """The stages still to come, each with its engine."""
        self._bits = value.dtype.bits

    def convolve(self, weights: Tensor, **attributes: Any) -> Tensor:
        """Start with the array's sums. `attributes` are those of `ArrayConv2d`."""
        accumulator = self._datapath.of_engine(self._engine).accumulator
        operator = ops.ArrayConv2d(engine=self._engine, accumulator=accumulator, **attributes)
        return self._add(operator, [weights], accumulator.bits)

    def add_up(self) -> Tensor:
        """Start with the accumulator's sum along the last axis."""
        accumulator = self._datapath.of_engine(self._engine).accumulator
        return self._add(ops.ArraySum(engine=self._engine, accumulator=accumulator), [], accumulator.bits)

    def stage_named(self, name: str) -> PipelineStage:
        ahead = {stage.name: stage for _, stage in self.ahead}
        require(name in ahead, f"no stage '{name}' lies ahead, only: {', '.join(ahead) or 'none'}")
        return ahead[name]

    def use(self, name: str, *operand: Tensor, **settings: Any) -> Tensor:
        """Pass the next stage of this name. `settings` are the attributes of its kind's operator."""
        count = [stage for _, stage in self.ahead].index(self.stage_named(name)) + 1
        *bypassed, (engine, stage) = self.ahead[:count]
        del self.ahead[:count]
        for owner, each in bypassed:
            if each.bits < self._bits:
                self._add(ops.StageShift(engine=owner, stage=each), [], each.bits)
        return self._add(operator_of(stage)(engine=engine, stage=stage, **settings), operand, stage.bits)

    def _add(self, operator: ops.Staged, operands: Sequence[Tensor], bits: int) -> Tensor:
        self.value = self._builder.add(operator, self.value, *operands)
        self._bits = min(bits, self.value.dtype.bits)
        return self.value


def operator_of(stage: PipelineStage) -> type[ops.StageOperator]:
    return _OPERATORS[stage.kind]


def engines_by_stage(datapath: Datapath) -> dict[str, str]:
    """The engine of each stage, by the stage's name."""
    names = [each.name for each in datapath.engines] or [MAIN_ENGINE]
    return {stage.name: name for name in reversed(names) for stage in datapath.of_engine(name).stages}
