"""The crosses for each stage of a staged datapath."""

from collections.abc import Iterator, Mapping, Sequence

from npu_sim.fixedpoint.datapath import MAIN_ENGINE
from npu_sim.fixedpoint.stages import Granularity, PipelineStage, StageKind
from npu_sim.ir.ops.staged import operand_type
from npu_sim.target.schema import Target
from npu_sim.vectors.coverage.step_points import stage_prefix
from npu_sim.vectors.random_layers.spec import dtype_named

Values = Sequence[str] | Mapping[str, str | None]
"""A coverpoint's values. A mapping gives each the reason why it cannot be reached, or None."""

_ENDS, _SIGNS = ("least", "greatest"), ("negative", "positive")
_WIDEST_VALUE = 48


def stage_crosses(target: Target) -> Iterator[tuple[str, dict[str, Values]]]:
    for engine in target.engines:
        own = target.datapath.of_engine(engine) if _has_datapath(target, engine) else None
        for stage, bits in zip(own.stages if own else (), _input_widths(target, engine), strict=False):
            prefix = stage_prefix(engine, stage.name)
            for points in _crosses(stage, bits, target):
                yield f"stage {stage.name}", {prefix + name: values for name, values in points.items()}


def stored_types(target: Target, stage: PipelineStage) -> list[str]:
    """The types in memory that a converter can give."""
    widest = operand_type(min(stage.bits, 32)).bits
    names = (name for name in ("int8", "int16", "int32") if name in target.support.types)
    return [name for name in names if dtype_named(name).bits <= widest]


def _has_datapath(target: Target, engine: str) -> bool:
    return engine == MAIN_ENGINE or any(each.name == engine for each in target.datapath.engines)


def _input_widths(target: Target, engine: str) -> list[int]:
    """A bound on the signed width of what enters each stage, and last of what leaves the engine.

    A value comes from memory, from the accumulators or from upstream. Every stage that it passes, used or
    not, holds it to the stage's width, and only a shift, a ReLU and a pool never widen it.
    """
    datapath = target.datapath.of_engine(engine)
    types = (dtype_named(name) for name in target.support.types)
    stored = max((each.bits + each.is_unsigned for each in types if each.is_integer), default=0)
    sources = [stored, datapath.accumulator_bits if engine == MAIN_ENGINE else 0]
    for name, each in target.engines.items():
        if each.streams_into == engine:
            has_stages = target.datapath.of_engine(name).stages
            sources.append(_input_widths(target, name)[-1] if has_stages else _WIDEST_VALUE)
    widths = [max(sources)]
    for stage in datapath.stages:
        keeps = stage.kind in (StageKind.SHIFT, StageKind.RELU, StageKind.POOL)
        widths.append(max(stored, min(widths[-1], stage.bits) if keeps else stage.bits))
    return widths


def _crosses(stage: PipelineStage, bits: int, target: Target) -> Iterator[dict[str, Values]]:
    """`bits` bounds the width of the stage's input."""
    kind, no_shift = stage.kind, f"its max_shift is {stage.max_shift}"
    every = PipelineStage("", kind, entries=stage.entries).offered_functions
    functions = {f: None if f in stage.offered_functions else f"its functions lack {f}" for f in every}
    if kind == StageKind.RELU:
        yield {"input": _SIGNS}
        return
    if kind == StageKind.POOL:
        strided = "support.max_stride is 1" if target.support.max_stride == 1 else None
        windows = dict.fromkeys(["padded", "oblong", "overlapping"]) | {"strided": strided}
        yield {"function": functions, "window": windows}
        yield {"function": {"average": functions["average"]}, "tie": _SIGNS}
        return
    saturation = dict.fromkeys(["low", "high"], _never_saturates(stage, bits))
    if kind == StageKind.CONVERT and len(types := stored_types(target, stage)) > 1:
        yield {"type": types, "saturation": saturation}
    else:
        yield {"saturation": saturation}
    if kind == StageKind.TABLE:
        yield {"tables": [str(count + 1) for count in range(len(stage.entries))]}
        indices = ["linear", *["logarithmic"] * any(stage.logarithmic)]
        yield {"lookup": [f"{index}, {place}" for index in indices for place in ("below", "inside", "above")]}
        return
    least = {"0": 0, "1 to 15": 1, "16 or more": 16, "longest": 1}
    yield {"shift": {name: no_shift if each > stage.max_shift else None for name, each in least.items()}}
    if kind != StageKind.ALU:
        yield {"tie": dict.fromkeys(_SIGNS, None if stage.max_shift else no_shift)}
    if kind == StageKind.CONVERT:
        yield {"scale": _ENDS}
        yield {"offset": dict.fromkeys(_ENDS, None if stage.offset_bits else "its offset_bits is 0")}
    elif kind != StageKind.SHIFT:
        sources = {
            str(g): None if g in stage.granularity else f"its granularity lacks {g}" for g in Granularity
        }
        yield {"function": functions, "operand_for": sources}
        yield {"operand_for": sources, "operand": _ENDS}
        if stage.operand_converter:
            from_memory = set(stage.granularity) - {Granularity.LAYER}
            yield {"converter": {"used": None if from_memory else "no operand comes from memory"}}


def _never_saturates(stage: PipelineStage, bits: int) -> str | None:
    operand = max(stage.operand_bits, stage.layer_operand_bits or 0)
    if stage.kind == StageKind.SHIFT:
        widest, what = bits, f"an input of {bits} bits"
    elif stage.kind == StageKind.ALU:
        operand = stage.widened_operand_bits if stage.operand_converter else operand + stage.max_shift
        operand = min(operand, stage.widened_operand_bits)
        widest = max(bits, operand) + ("add" in stage.offered_functions)
        what = f"any result of a {bits}-bit input and a {operand}-bit operand"
    elif stage.kind == StageKind.MULTIPLY:
        operand = max(operand, stage.widened_operand_bits) if stage.operand_converter else operand
        widest, what = bits + operand, f"any product of {bits} and {operand} bits"
    else:
        return None
    return f"its {stage.bits} bits hold {what}" if widest <= stage.bits else None
