"""The C functions that a datapath has: each is one call of arithmetic.c, with the target's widths in it."""

from collections.abc import Iterator
from typing import NamedTuple

from npu_sim.fixedpoint.accumulator import Overflow
from npu_sim.fixedpoint.datapath import MAIN_ENGINE, Datapath
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.stages import PipelineStage, StageKind
from npu_sim.fixedpoint.tables import INT8_ENTRIES, INT16_ENTRIES

ENUMERATIONS = {
    "The rounding rules.": [str(each) for each in Rounding],
    "The functions of a stage.": ["add", "max", "min", "multiply", "prelu"],
    "The registers of a stage's table, as a LookupTable has them. END is the input of the last entry.": [
        *("start", "index_shift", "end", "below_scale", "below_shift", "above_scale", "above_shift"),
        *("logarithmic", "first_exponent", "table_registers"),
    ],
}
_TABLE_REGISTERS = 9


class Parameter(NamedTuple):
    name: str
    is_wide: bool = False
    """64 bits, not 32."""
    length: int | None = None


class CFunction(NamedTuple):
    """It returns 64 bits."""

    name: str
    summary: str
    parameters: list[Parameter]
    result: str


def constant(name: str) -> str:
    return f"NPU_{name.upper().replace('-', '_')}"


def _wide(*names: str) -> list[Parameter]:
    return [Parameter(name, is_wide=True) for name in names]


def _narrow(*names: str) -> list[Parameter]:
    return [Parameter(name) for name in names]


def functions_of(datapath: Datapath) -> Iterator[CFunction]:
    """An engine other than the main array has its name in those of its functions."""
    for engine in [each.name for each in datapath.engines] or [MAIN_ENGINE]:
        own, prefix = datapath.of_engine(engine), "" if engine == MAIN_ENGINE else f"{engine}_"
        kinds = {each.name: each.kind for each in datapath.engines}
        found = [*_sums(own)] if kinds.get(engine, "mac_array") == "mac_array" or not own.stages else []
        found += [] if datapath.has_stages else _tosa_pipeline(own)
        found += [each for stage in own.stages for each in _stage(stage)]
        yield from (each._replace(name=prefix + each.name) for each in found)


def _sums(datapath: Datapath) -> Iterator[CFunction]:
    bits, each_time = datapath.accumulator_bits, datapath.saturates_each_addition
    yield CFunction(
        "accumulate",
        f"Adds the products of {datapath.addition_channels} input channels at one tap, and saturates."
        if each_time
        else "Adds a product or a bias. The sum is exact until it is finished.",
        _wide("sum", "addend"),
        f"saturate(sum + addend, {bits})" if each_time else "sum + addend",
    )
    narrowing = "wrap" if datapath.overflow == Overflow.WRAP else "saturate"
    yield CFunction(
        "finish_sum",
        f"The finished sum, in {bits} bits or in those of its type: 32 for TOSA's int8 layers, or else 48.",
        [*_wide("sum"), *_narrow("type_bits")],
        f"{narrowing}(sum, (int)lesser(type_bits, {bits}))",
    )


def _tosa_pipeline(datapath: Datapath) -> Iterator[CFunction]:
    rule = "rounding" if datapath.rounding == "model" else constant(datapath.rounding)
    scaled = f"rescale(value, multiplier, shift, rounding, {rule}, {datapath.multiplier_bits})"
    yield CFunction(
        "rescale",
        "value * multiplier / 2**shift, rounded, plus the zero point, held between low and high.",
        [*_wide("value", "multiplier"), *_narrow("shift", "rounding", "zero_point", "low", "high")],
        f"clamp({scaled} + zero_point, low, high)",
    )
    yield CFunction(
        "table8",
        "The entry for an int8 value.",
        [*_wide("value"), Parameter("entries", length=INT8_ENTRIES)],
        "entries[value + 128]",
    )
    yield CFunction(
        "table16",
        f"Interpolates an int16 value in {datapath.table_entries} of the entries, with 7 fraction bits.",
        [*_wide("value"), Parameter("entries", length=INT16_ENTRIES)],
        f"interpolate(value, entries, {(INT16_ENTRIES - 1) // (datapath.table_entries - 1)})",
    )


def _stage(stage: PipelineStage) -> Iterator[CFunction]:
    def function(suffix: str, summary: str, parameters: list[Parameter], exact: str) -> CFunction:
        return CFunction(stage.name + suffix, summary, [*_wide("value"), *parameters], exact)

    def held(exact: str, bits: object = stage.bits) -> str:
        return f"saturate({exact}, {bits})"

    rule, kind = constant(stage.rounding), stage.kind
    converted, conversion = f"signed_scale(value - offset, factor, shift, {rule})", _wide("offset", "factor")
    operation = [*_narrow("function_code"), *_wide("operand"), *_narrow("shift")]
    if kind != StageKind.POOL:
        yield function("_bypass", "What a layer that does not use the stage gets.", [], held("value"))
    if stage.operand_converter:
        widened = held(converted, stage.widened_operand_bits)
        yield function(
            "_operand", "Converts an operand from memory.", [*conversion, *_narrow("shift")], widened
        )
    if kind == StageKind.SHIFT:
        unseen = f"(int)greater(shift - {stage.rounding_window_bits or 63}, 0)"
        exact = f"scale(right(value, {unseen}), 1, shift - {unseen}, {rule})"
        yield function("", "value / 2**shift.", _narrow("shift"), held(exact))
    elif kind == StageKind.ALU:
        other = f"saturating_left(operand, shift, {stage.widened_operand_bits})"
        exact = f"function_code == NPU_ADD ? value + {other}\n        : function_code == NPU_MAX"
        exact += f" ? greater(value, {other})\n        : lesser(value, {other})"
        yield function("", "The sum, maximum or minimum with operand * 2**shift.", operation, held(exact))
    elif kind == StageKind.MULTIPLY:
        passed = f"wrap(value, {stage.bits})" if stage.prelu_overflow == Overflow.WRAP else "value"
        exact = f"function_code == NPU_PRELU && value >= 0 ? {passed}\n        : "
        exact += f"signed_scale(value, operand, shift, {rule})"
        yield function("", "value * operand / 2**shift; for a PReLU, if negative.", operation, held(exact))
    elif kind == StageKind.RELU:
        yield function("", "The value, or 0 if it is negative.", [], held("greater(value, 0)"))
    elif kind == StageKind.CONVERT:
        parameters = [*conversion, *_narrow("shift", "type_bits")]
        exact = held(converted, f"(int)lesser(type_bits, {stage.bits})")
        yield function("", "(value - offset) * factor / 2**shift, saturated to its type.", parameters, exact)
    elif kind == StageKind.POOL:
        exact = f"scale(value, of_width, {stage.fraction_bits}, {rule})"
        exact = held(f"scale({exact}, of_height, {stage.fraction_bits}, {rule})", "type_bits")
        parameters = [*_wide("of_height", "of_width"), *_narrow("type_bits")]
        yield function("", "A window's average, from its sum and its sides' reciprocals.", parameters, exact)
    else:
        settings = f"{int(stage.interpolation == 'value')}, {rule}, {stage.bits}"
        tables, readings = list[Parameter](), []
        for at, count in enumerate(stage.entries):
            tables += [
                Parameter(f"entries{at}", length=count),
                Parameter(f"registers{at}", True, _TABLE_REGISTERS),
            ]
            readings.append(f"look_up(value, entries{at}, {count}, registers{at}, {settings})")
        yield function("", "Looks the value up in the first table.", tables[:2], held(f"{readings[0]}.value"))
        if len(readings) == 2:
            choices = "below_both", "above_both", "otherwise"
            exact = held("either(" + ",\n        ".join([*readings, ", ".join(choices)]) + ")")
            yield function("_both", "Looks the value up in both tables.", tables + _narrow(*choices), exact)
