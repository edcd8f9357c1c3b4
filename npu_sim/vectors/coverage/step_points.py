"""The coverpoints of one output step or stage, given the values that enter it."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.check.computation import BoundStage
from npu_sim.fixedpoint.accumulator import signed_range
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.rounding import Rounding, scale
from npu_sim.fixedpoint.stages import Granularity, StageKind
from npu_sim.ir import DType, Primitive, TensorType, ops
from npu_sim.ir.ops.sums import widen

Point = tuple[str, str]
"""A coverpoint's name, and a value that it took."""


def those(point: str, holds: Mapping[str, object]) -> Iterator[Point]:
    return ((point, value) for value, is_so in holds.items() if is_so)


def ends_of(point: str, values: ArrayLike, span: tuple[int, int]) -> Iterator[Point]:
    found = np.asarray(values)
    return those(point, {"least": (found == span[0]).any(), "greatest": (found == span[1]).any()})


def step_points(operator: Primitive, values: np.ndarray, datapath: Datapath) -> Iterator[Point]:
    if values.dtype.kind not in "iu" or not values.size:
        return
    if isinstance(operator, ops.Rescale):
        yield from _rescale_points(operator, values, datapath)
    elif isinstance(operator, ops.Clamp):
        inside = (values > operator.low) & (values < operator.high)
        limited = {"low": (values < operator.low).any(), "high": (values > operator.high).any()}
        yield from those("clamp", limited | {"passes": inside.any()})
    elif isinstance(operator, ops.Table):
        yield from _table_points(operator, values, datapath)
    elif isinstance(operator, BoundStage):
        yield from stage_points(operator.operator, values, operator.operand.values)
    elif isinstance(operator, ops.ElementwiseStage):
        yield from stage_points(operator, values)


def _ties(
    point: str, values: np.ndarray, factor: ArrayLike, shift: ArrayLike, seen: ArrayLike
) -> Iterator[Point]:
    """Products that lie exactly halfway, where `seen`. Only their low bits matter, so they may wrap."""
    factors, shifts = np.asarray(factor, np.int64), np.asarray(shift).astype(np.uint64)
    product, unit = values.astype(np.uint64) * factors.astype(np.uint64), np.uint64(1) << shifts
    is_tie = (shifts > 0) & (product & (unit - np.uint64(1)) == unit >> np.uint64(1)) & np.asarray(seen)
    signs = np.sign(values) * np.sign(factors)
    return those(point, {"negative": (is_tie & (signs < 0)).any(), "positive": (is_tie & (signs > 0)).any()})


def _rescale_points(operator: ops.Rescale, codes: np.ndarray, datapath: Datapath) -> Iterator[Point]:
    codes = codes.astype(f"uint{8 * codes.itemsize}") if operator.input_unsigned else codes
    values, rounding = widen(codes, operator.input_zp), datapath.rounding_for(operator.rounding)
    multipliers, shifts = operator.factors_on(datapath)
    dtype = operator.meant_types(DType.INT32)[1]
    (low, high), made = dtype.range, scale(values, multipliers, shifts, rounding) + operator.output_zp
    seen = (made > low) & (made < high)
    yield "rescale.type", str(dtype)
    yield "rescale.rounding", str(rounding)
    yield "rescale.factors", "for each channel" if operator.per_channel else "one"
    yield "rescale.output_zp", {low: "least", high: "greatest", 0: "0"}.get(operator.output_zp, "other")
    yield from those("rescale.input_zp", {"other": operator.input_zp})
    edges = {"one below": (made == low - 1).any(), "one above": (made == high + 1).any()}
    yield from those("rescale.saturation", {"low": made.min() < low, "high": made.max() > high} | edges)
    yield from _ties("rescale.tie", values, multipliers, shifts, seen)
    if rounding in (Rounding.DOUBLE, Rounding.DOUBLE_UP):
        moved = seen & (made != scale(values, multipliers, shifts, Rounding.SINGLE) + operator.output_zp)
        signs = {"negative": (moved & (values < 0)).any(), "positive": (moved & (values > 0)).any()}
        yield from those("rescale.rounds_twice", signs)
    held, by = datapath.factors_for(*operator.factors, operator.rounding)
    largest = (1 << (min(datapath.multiplier_bits, 32 if operator.scale32 else 16) - 1)) - 1
    classes = {"0": held == 0, "power of two": (held > 0) & (held & (held - 1) == 0), "odd": held & 1}
    classes["largest"] = held == largest
    yield from those("rescale.multiplier", {name: each.any() for name, each in classes.items()})
    classes = {"left": by < 0, "under 16": (by >= 0) & (by < 16), "31": by == 31, "32": by == 32}
    classes |= {"over 47": by > 47, "62": by == 62}
    yield from those("rescale.shift", {name: each.any() for name, each in classes.items()})


def _table_points(operator: ops.Table, values: np.ndarray, datapath: Datapath) -> Iterator[Point]:
    dtype, entries = DType.from_numpy(values.dtype), widen(operator.array_on(datapath))
    yield "table.type", str(dtype)
    step = 1 if dtype is DType.INT8 else 65536 // (len(entries) - 1)
    index, fraction = np.divmod(widen(values, dtype.range[0]), step)
    last = ((1 << dtype.bits) - 1) // step
    yield from those("table.index", {"first": (index == 0).any(), "last": (index == last).any()})
    if step > 1:
        slope = (entries[index + 1] - entries[index]) * fraction
        holds = {"on an entry": (fraction == 0).any(), "rising": slope.max() > 0, "falling": slope.min() < 0}
        yield from those("table.interpolation", holds)


def stage_prefix(engine: str, name: str) -> str:
    return f"{engine}.{name}."


def stage_points(
    operator: ops.ElementwiseStage, codes: np.ndarray, operand: np.ndarray | None = None
) -> Iterator[Point]:
    stage, values = operator.stage, widen(codes)
    if isinstance(operator, ops.StageShift) and stage.kind != StageKind.SHIFT:
        return  # The stage is bypassed.
    at, operands = stage_prefix(operator.engine, stage.name), [] if operand is None else [widen(operand)]
    bits = min(stage.bits, operator.dtype.bits) if isinstance(operator, ops.StageConvert) else stage.bits
    (low, high), made = signed_range(bits), operator.exact(values, *operands)
    seen = (made > low) & (made < high)
    yield from those(at + "saturation", {"low": made.min() < low, "high": made.max() > high})
    if isinstance(operator, ops.StageShift | ops.StageConvert | ops.OperandStage):
        shift = operator.shift
        yield at + "shift", "0" if not shift else "1 to 15" if shift < 16 else "16 or more"
        yield from those(at + "shift", {"longest": 0 < shift == stage.max_shift})
    if isinstance(operator, ops.StageShift):
        yield from _ties(at + "tie", values, 1, operator.shift, seen)
    elif isinstance(operator, ops.StageRelu):
        yield from those(at + "input", {"negative": values.min() < 0, "positive": values.max() > 0})
    elif isinstance(operator, ops.StageConvert):
        yield at + "type", str(operator.dtype)
        yield from _ties(at + "tie", values - operator.offset, operator.scale, operator.shift, seen)
        yield from ends_of(at + "scale", operator.scale, signed_range(stage.operand_bits))
        if stage.offset_bits:
            yield from ends_of(at + "offset", operator.offset, signed_range(stage.offset_bits))
    elif isinstance(operator, ops.OperandStage):
        yield from _operand_stage_points(operator, values, operands, seen)
    elif isinstance(operator, ops.StageTable):
        yield at + "tables", str(len(operator.tables))
        for table in operator.tables:
            index = "linear" if table.first_exponent is None else "logarithmic"
            found = table.look_up(values, stage)
            places = {"below": found.below, "above": found.above, "inside": ~(found.below | found.above)}
            yield from those(at + "lookup", {f"{index}, {name}": each.any() for name, each in places.items()})


def _operand_stage_points(
    operator: ops.OperandStage, values: np.ndarray, operands: list[np.ndarray], seen: np.ndarray
) -> Iterator[Point]:
    stage, at = operator.stage, stage_prefix(operator.engine, operator.stage.name)
    granularity = Granularity.LAYER
    if operands:
        is_row = operands[0].shape[-1:] == (operands[0].size,) and Granularity.CHANNEL in stage.granularity
        granularity = Granularity.CHANNEL if is_row else Granularity.ELEMENT
    yield at + "function", operator.function
    if operator.function == "multiply" or operator.function == "prelu":
        scaled = seen & ((values < 0) | (operator.function == "multiply"))
        yield from _ties(at + "tie", values, operator.operand_of(operands), operator.shift, scaled)
    if operator.function == "multiply" and operator.operand == 1:
        return  # The multiplier is bypassed, and only its shift is used.
    yield at + "operand_for", str(granularity)
    given = operands[0] if operands else operator.operand or 0
    yield from ends_of(at + "operand", given, signed_range(stage.operand_bits_for(granularity)))
    yield from those(at + "converter", {"used": operator.conversion is not None})


def pool_points(operator: ops.StagePool, values: np.ndarray) -> Iterator[Point]:
    if not values.size:
        return
    at, (stride, kernel) = (
        stage_prefix(operator.engine, operator.stage.name),
        (operator.stride, operator.kernel),
    )
    result = operator.infer([TensorType(values.shape, DType.from_numpy(values.dtype))])
    steps = [(s, k) for s, k, count in zip(stride, kernel, result.shape[1:3], strict=True) if count > 1]
    yield at + "function", operator.function
    holds = {"padded": any(operator.pad), "oblong": kernel[0] != kernel[1]}
    holds |= {"overlapping": any(s < k for s, k in steps), "strided": any(s > 1 for s, _ in steps)}
    yield from those(at + "window", holds)
    if operator.function == "average":
        sums = operator.fold(np.add, 0, widen(values, operator.pad_value), result)
        sums += operator.pad_value * operator.window.size
        yield from _ties(at + "tie", sums, operator.factors[1], operator.stage.fraction_bits, True)
