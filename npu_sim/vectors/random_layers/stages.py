"""Draws the registers of a staged datapath, one stage after another, to suit the values that reach each."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from npu_sim.errors import ModelError
from npu_sim.fixedpoint.accumulator import signed_range
from npu_sim.fixedpoint.datapath import MAIN_ENGINE
from npu_sim.fixedpoint.stages import Granularity, PipelineStage, StageKind
from npu_sim.ir import Context, ops
from npu_sim.ir.ops.interpreter import run_graph, run_node
from npu_sim.ir.stage_chain import engines_by_stage
from npu_sim.target.schema import Target
from npu_sim.vectors.coverage.stage_bins import stored_types
from npu_sim.vectors.coverage.step_points import pool_points, stage_points, stage_prefix
from npu_sim.vectors.random_layers.constraints import LayerConstraints
from npu_sim.vectors.random_layers.dice import Dice, RejectedDrawError
from npu_sim.vectors.random_layers.spec import LayerSpec, StageStep, StageTableSpec, StoreStep
from npu_sim.vectors.random_layers.steps import TRIES

Slot = tuple[str, PipelineStage]
"""A stage, with the name of its engine."""


def streams_of(target: Target, kind: str) -> list[list[Slot]]:
    """The runs of stages that a layer of this kind can pass."""
    engines = dict.fromkeys(engines_by_stage(target.datapath).values())
    starts = [each for each in engines if each != MAIN_ENGINE or len(engines) == 1]
    return [
        list(target.datapath.stream_from(each)) for each in (starts if kind == "steps" else [MAIN_ENGINE])
    ]


class StageDrawer:
    def __init__(self, dice: Dice, target: Target, limits: LayerConstraints, core: LayerSpec) -> None:
        self._dice, self._target, self._limits, self._core = dice, target, limits, core
        self._builder, self._values = core.in_stages(target), core.inputs()["x"]
        if core.kind != "steps":
            (self._values,) = run_graph(self._builder.model().graph, [self._values], Context(target.datapath))
        self._steps: list[StageStep | StoreStep] = []
        saturates = any(point.endswith(".saturation") for point in dice.aim)
        self._is_loud = dice.chance(0.7 if saturates else 0.15)
        """Whether values are left to grow until they fill the stages."""

    def draw(self) -> list[StageStep | StoreStep]:
        dice, target = self._dice, self._target

        def is_wanted(slot: Slot) -> bool:
            return dice.wants(stage_prefix(slot[0], slot[1].name))

        def takes(slot: Slot, share: float) -> bool:
            is_allowed = self._limits.steps is None or slot[1].name in self._limits.steps
            return is_allowed and (is_wanted(slot) or dice.chance(share))

        streams = streams_of(target, self._core.kind)
        stream = max(streams, key=lambda each: sum(map(is_wanted, each)) + dice.random())
        count = next((at for at, (_, each) in enumerate(stream) if each.kind == StageKind.POOL), len(stream))
        slots, pools = stream[:count], stream[count : count + 1]
        for at, slot in enumerate(slots):
            stage = slot[1]
            is_last = at == count - 1 and stage.kind == StageKind.CONVERT
            # These leave few of the values that the stages after them aim at.
            share = 0.12 if stage.kind in (StageKind.RELU, StageKind.TABLE) else 0.45
            if is_last or takes(slot, share):
                self._add(slot, partial(self._registers, slot, is_last))
        if slots and slots[-1][1].kind != StageKind.CONVERT:
            types = [name for name in ("int8", "int16", "int32") if name in target.support.types]
            step = StoreStep(dtype=dice.pick("store", types))
            step.add_to(self._builder)
            self._steps.append(step)
            graph = self._builder.model().graph
            (self._values,) = run_graph(graph, [self._core.inputs()["x"]], Context(target.datapath))
        for slot in pools:
            if takes(slot, 0.12 if slots else 1):
                self._add(slot, partial(self._pool, slot))
        if not self._steps:
            raise RejectedDrawError("no stage is left to use")
        return self._steps

    def _add(self, slot: Slot, draw: Callable[[], StageStep]) -> None:
        """Of several draws that the stage can hold, the first with the most wanted points."""
        prefix, found = stage_prefix(slot[0], slot[1].name), []
        done = len(self._builder.model().graph.nodes) if self._steps or self._core.kind != "steps" else 0
        for _ in range(TRIES):
            step, builder = draw(), copy.copy(self._builder)
            try:
                step.add_to(builder)
            except ModelError:
                continue
            made = self._values
            for node in builder.model().graph.nodes[done:]:
                operands = [made, *(each.data for each in node.inputs[1:] if each.data is not None)]
                (made,) = run_node(node, operands, Context(self._target.datapath))
            operator = node.operator
            assert isinstance(operator, ops.StagePool | ops.ElementwiseStage)
            if isinstance(operator, ops.StagePool):
                points = pool_points(operator, *operands)
            else:
                points = stage_points(operator, *operands)
            found.append((self._dice.missed(prefix, points), step, builder, made))
            if not found[-1][0]:
                break
        if found:
            _, step, self._builder, self._values = min(found, key=lambda each: each[0])
            self._steps.append(step)

    def _registers(self, slot: Slot, is_last: bool) -> StageStep:
        stage, at = slot[1], stage_prefix(slot[0], slot[1].name)
        if stage.kind == StageKind.SHIFT:
            settings = {"shift": self._shift(stage, at, self._width - self._result_width(stage, at))}
        elif stage.kind == StageKind.CONVERT:
            settings = self._converter(stage, at, is_last)
        elif stage.kind == StageKind.TABLE:
            return self._table(stage, at)
        elif stage.kind == StageKind.RELU:
            settings = {}
        else:
            return self._operand_stage(stage, at)
        return StageStep.model_validate({"name": stage.name, "settings": settings})

    @property
    def _width(self) -> int:
        return max(int(self._values.max()), -int(self._values.min())).bit_length() + 1

    def _any_value(self) -> int:
        return int(self._values.flat[self._dice.randrange(self._values.size)])

    def _result_width(self, stage: PipelineStage, at: str) -> int:
        if at + "saturation" in self._dice.aim or self._is_loud:
            return stage.bits + self._dice.randint(-2, 3)
        return self._dice.randint(min(8, stage.bits), min(20, stage.bits))

    def _shift(self, stage: PipelineStage, at: str, usual: int, factor: int = 1) -> int:
        """A product lies on a tie when the shift just drops its lowest set bit."""
        dice = self._dice
        if stage.kind != StageKind.ALU and (at + "tie" in dice.aim or dice.chance(0.2)):
            product = self._any_value() * factor
            lowest = (product & -product).bit_length()
            usual = lowest if usual <= lowest + 8 or at + "tie" in dice.aim else usual
        spans = {"0": (0, 0), "1 to 15": (1, 15), "16 or more": (16, 63), "longest": (63, 63)}
        low, high = spans.get(dice.aim.get(at + "shift", ""), (0, 63))
        return min(max(usual, low), high, stage.max_shift)

    def _operand_stage(self, stage: PipelineStage, at: str) -> StageStep:
        dice, is_alu = self._dice, stage.kind == StageKind.ALU
        offered = stage.offered_functions
        function = dice.pick(at + "function", [offered[0]] * 2 + list(offered))
        converts = stage.operand_converter and dice.corner(at + "converter", ["used"], 0.3)
        from_memory = [each for each in stage.granularity if each != Granularity.LAYER]
        source = dice.pick(at + "operand_for", (converts and from_memory) or stage.granularity)
        held = stage.operand_bits_for(source)
        if is_alu:
            reach = self._result_width(stage, at) if self._is_loud else self._width + dice.randint(-3, 0)
            bits = min(max(reach - dice.choice([0, 0, 3]), 2), held)
        else:
            bits = held if dice.chance(0.6) else dice.randint(2, held)
        bits = held if at + "operand" in dice.aim else bits
        settings: dict[str, Any] = {"function": function}
        operand, factor = None, 1
        if source == Granularity.LAYER:
            usual = dice.randint(*signed_range(bits))
            factor = settings["operand"] = dice.within(at + "operand", signed_range(held), usual)
            bits = abs(factor).bit_length() + 1
        else:
            operand = dice.fill(*signed_range(bits), "ends" if dice.chance(0.15) else "mixed")
            if converts:
                offset = dice.randint(*signed_range(min(bits, stage.offset_bits))) if stage.offset_bits else 0
                scale = dice.randint(*signed_range(stage.operand_bits))
                settings["conversion"] = offset, scale, max(stage.operand_bits - dice.randint(0, 8), 0)
        if is_alu:
            usual = reach - bits
        else:
            usual = (
                bits - 1 if function == "prelu" else self._width + bits - 1 - self._result_width(stage, at)
            )
        settings["shift"] = self._shift(stage, at, usual, factor)
        per = "element" if source == Granularity.ELEMENT else "channel"
        return StageStep(name=stage.name, settings=settings, operand=operand, operand_for=per)  # type: ignore[arg-type]

    def _converter(self, stage: PipelineStage, at: str, is_last: bool) -> dict[str, Any]:
        dice, values = self._dice, self._values
        widest = "int8" if stage.bits <= 8 else "int16" if stage.bits <= 16 else "int32"
        dtype = dice.pick(at + "type", stored_types(self._target, stage) if is_last else [widest])
        bits, seeks_ties = min(int(dtype[3:]), stage.bits), at + "tie" in dice.aim or dice.chance(0.3)
        low, high = int(values.min()), int(values.max())
        kept = dice.randint(2, min(4, stage.operand_bits)) if seeks_ties else stage.operand_bits
        scale = dice.randint(1 << (kept - 2), (1 << (kept - 1)) - 1) * dice.choice([1, 1, 1, -1])
        scale = dice.within(at + "scale", signed_range(stage.operand_bits), scale)
        saturates = at + "saturation" in dice.aim or dice.chance(0.25)
        spread = ((high - low) * abs(scale)).bit_length() - bits - saturates * dice.randint(1, 3)
        spans = {"0": (0, 0), "1 to 15": (1, 15), "16 or more": (16, 63), "longest": (63, 63)}
        least, most = spans.get(dice.aim.get(at + "shift", ""), (int(seeks_ties), 63))
        shift, offset = min(max(spread, least), most, stage.max_shift), (low + high) // 2
        if seeks_ties and shift >= (lowest := (scale & -scale).bit_length()):
            # The offset moves by less than one output step, and puts one value on a tie.
            step = 1 << (shift - lowest + 1)
            offset += (self._any_value() - offset - step // 2) % step
        if stage.offset_bits:
            offset = dice.within(at + "offset", signed_range(stage.offset_bits), offset, 0.01)
        return {"dtype": dtype, "offset": offset * bool(stage.offset_bits), "scale": scale, "shift": shift}

    def _table(self, stage: PipelineStage, at: str) -> StageStep:
        dice, tables = self._dice, []
        wants_log = dice.aim.get(at + "lookup", "").startswith("logarithmic")
        count = dice.pick(
            at + "tables", [len(stage.entries)] if wants_log else range(1, len(stage.entries) + 1)
        )
        longest = min(stage.max_shift, 32)
        for index, entries in enumerate(stage.entries[:count]):
            low, high = map(int, np.quantile(self._values, [dice.uniform(0, 0.3), dice.uniform(0.7, 1)]))
            width = (high - low).bit_length() - dice.randint(0, 1)
            settings: dict[str, Any] = {"start": min(max(low, -(1 << 31)), (1 << 31) - 1)}
            if any(stage.logarithmic[index : index + 1]) and (wants_log or dice.chance(0.5)):
                first = dice.choice([dice.randint(-2, 4), width - entries + 1])
                settings["first_exponent"] = min(max(first, -entries), 31)
            else:
                settings["index_shift"] = min(
                    max(width - (entries - 2).bit_length(), -min(longest, 3)), longest
                )
            for side in ("below", "above"):
                shift = self._width + stage.operand_bits - self._result_width(stage, at) - 3
                shift = min(max(shift, -stage.max_shift), stage.max_shift)
                settings[side] = dice.randint(*signed_range(stage.operand_bits)), shift
            values = dice.fill(*signed_range(stage.operand_bits), dice.choice(["uniform", "mixed"]))
            tables.append(StageTableSpec(entries=values, settings=settings))
        priorities: dict[str, Any] = {
            name: dice.randrange(count) for name in ("below_both", "above_both", "otherwise")
        }
        return StageStep(name=stage.name, settings=priorities, tables=tuple(tables))

    def _pool(self, slot: Slot) -> StageStep:
        dice, limits, stage = self._dice, self._limits, slot[1]
        longest = min(limits.max_stride, self._target.support.max_stride or 3, 3)
        kernel = [min(dice.randint(1, 4), limits.max_kernel) for _ in range(2)]
        is_padded = dice.chance(0.6)
        settings = {
            "function": dice.pick(stage_prefix(slot[0], stage.name) + "function", stage.offered_functions),
            "kernel": kernel,
            "stride": [dice.randint(1, longest) for _ in kernel],
            "pad": [
                min(dice.randrange(side), limits.max_pad) * is_padded for side in kernel for _ in range(2)
            ],
            "pad_value": dice.randint(-128, 127) * limits.zero_points,
        }
        return StageStep.model_validate({"name": stage.name, "settings": settings})
