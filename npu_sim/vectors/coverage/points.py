"""Coverpoints: what one case does, read from its operator, its tiles and its values.

Nothing here knows how a case was made, so a model's vectors count as a random layer's do.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from npu_sim.check.computation import Computation
from npu_sim.check.meter import Meter, MeterReading
from npu_sim.fixedpoint.accumulator import bits_needed, signed_range
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import DType, Primitive, Shape, TensorType, ops
from npu_sim.ir.fused import StepResult
from npu_sim.ir.ops.sums import widen
from npu_sim.machine.memory import View
from npu_sim.machine.program import Compute
from npu_sim.target.array import Dataflow
from npu_sim.target.schema import Target
from npu_sim.vectors.coverage.step_points import Point, ends_of, pool_points, step_points, those
from npu_sim.vectors.random_layers.spec import Kind
from npu_sim.vectors.recording import Case

SIDES = ("top", "bottom", "left", "right")
SUM_WIDTHS = (16, 24, 32, 40)

KINDS: dict[Kind, type[Primitive]] = {
    "conv": ops.Conv2d,
    "depthwise": ops.DepthwiseConv2d,
    "transposed": ops.TransposeConv2d,
    "matmul": ops.MatMul,
    "max_pool": ops.MaxPool2d,
    "average_pool": ops.AvgPool2d,
    "add": ops.Add,
    "multiply": ops.Mul,
    "sum": ops.ArraySum,
    "steps": ops.Identity,
}


def lanes_of(target: Target) -> tuple[int, int]:
    """The input channels and the output channels that the array takes at once."""
    npu, array = target.npu, target.npu.array
    if array.dataflow is not Dataflow.BLOCKS:
        return array.rows, array.columns
    block = array.micro_blocks[0]
    return npu.macs_per_cycle // (array.cores * math.prod(block)), block[2]


def channel_classes(lanes: int) -> dict[str, int]:
    """The ways in which channels can fill groups of `lanes`, each with the least count that does so."""
    if lanes < 3:
        return {"1": 1, "several": 2}
    short = {"part of a group": 2, "one short": lanes - 1}
    return {"1": 1, **short, "whole groups": lanes, "one over": lanes + 1, "over two groups": 2 * lanes + 1}


def classes_of_channels(count: int, lanes: int) -> list[str]:
    holds = {
        "1": count == 1,
        "several": count > 1,
        "part of a group": 1 < count < lanes,
        "one short": count % lanes == lanes - 1,
        "whole groups": count % lanes == 0,
        "one over": count > lanes and count % lanes == 1,
        "over two groups": count > 2 * lanes,
    }
    return [name for name in channel_classes(lanes) if holds[name]]


def points_of(case: Case, target: Target) -> list[set[Point]]:
    """Those of the operator and its tiles, and then each step's. A cross lies within one of these sets."""
    computation, datapath = case.computation, target.datapath
    operator, first = computation.operator, case.tiles[0].command
    results: list[StepResult] = []
    meter = Meter(datapath)
    computation.output(meter, results.append)
    results = [each for each in results if each.operand is None]
    points = {each for tile in case.tiles for each in tile_points(tile.command)}
    found = [points]
    for before, after in itertools.pairwise(results):
        step = after.step.operator
        own = datapath.of_engine(datapath.engine_for(step.name, step.work.engine))
        found.append(set(step_points(step, before.values, own)))
    if isinstance(operator, ops.StagePool):
        points.update(pool_points(operator, computation.inputs[0].values))
    kind = next((name for name, each in KINDS.items() if isinstance(operator, each)), None)
    if kind is None or not computation.inputs[0].values.size:
        return found
    points.add(("kind", kind))
    source = first.operands[0].source
    if kind != "sum" and isinstance(source, View) and source.region.memory in target.memories:
        points.add(("type", str(computation.inputs[0].dtype)))
    if isinstance(operator, ops.Weighted | ops.MaxPool2d | ops.AvgPool2d):
        points.update(_shape_points(computation, target))
    if computation.inputs[0].dtype.is_integer:
        points.update(_operand_points(computation, first.work.weight_bits == 4))
        is_staged = isinstance(operator, ops.Staged)
        own = datapath if is_staged else datapath.of_engine(datapath.engine_for(operator.name, "mac_array"))
        points.update(_sum_points(computation, meter.take(), results[0].values, own))
    return found


def tile_points(command: Compute) -> Iterator[Point]:
    if command.keeps or command.resumes:
        yield (
            "partial_sums",
            "both" if command.keeps and command.resumes else "kept" if command.keeps else "resumed",
        )
    if not (whole := command.tile_of) or len(whole.shape) != 4 or len(command.output.shape) != 4:
        return
    spans = zip(whole.start[1:], command.output.shape[1:], whole.shape[1:], strict=True)
    for axis, (start, size, extent) in zip(("rows", "columns", "channels"), spans, strict=True):
        if size < extent:
            yield "cut", axis
            yield f"tile_of_{axis}", "first" if not start else "last" if start + size == extent else "inner"
            if start and start + size == extent and start % size:
                yield f"tile_of_{axis}", "remainder"


def _shape_points(computation: Computation, target: Target) -> Iterator[Point]:
    operator, data, made = computation.operator, computation.inputs[0].values.shape, computation.shape
    assert isinstance(operator, ops.Convolution | ops.TransposeConv2d | ops.MaxPool2d | ops.AvgPool2d)
    is_weighted = isinstance(operator, ops.Weighted)
    kernel: Shape = operator.kernel(computation.inputs[1].values.shape) if is_weighted else operator.kernel  # type: ignore[operator, assignment]
    rows, columns = kernel
    shapes = {"1x1": rows == columns == 1, "row": rows == 1 < columns, "column": columns == 1 < rows}
    yield from those("kernel", shapes | {"square": rows == columns > 1, "oblong": 1 < rows != columns > 1})
    yield "batch", "1" if data[0] == 1 else "several"
    for point, count, lanes in zip(("input", "output"), (data[3], made[3]), lanes_of(target), strict=True):
        yield from ((f"{point}_channels", name) for name in classes_of_channels(count, lanes))
    # A stride shows only between two positions.
    positions = data if isinstance(operator, ops.TransposeConv2d) else made
    strides = [step for step, count in zip(operator.stride, positions[1:3], strict=True) if count > 1]
    for step in strides:
        yield "stride", str(step) if step < 3 else "3 or more"
        yield from those("stride", {"the limit": step == target.support.max_stride})
    yield from those("stride", {"unequal": len(set(strides)) == 2})
    if isinstance(operator, ops.TransposeConv2d):
        yield from those(
            "edges", {"cropped": min(operator.out_pad) < 0, "extended": max(operator.out_pad) > 0}
        )
        return
    yield from those(
        "padding", {"none": not any(operator.pad), **dict(zip(SIDES, operator.pad, strict=True))}
    )
    if isinstance(operator, ops.Convolution):
        reach = operator.window(computation.inputs[1].values.shape).reach
        down, across = (span > taps for span, taps in zip(reach, kernel, strict=True))
        yield "dilation", ("none", "rows", "columns", "both")[down + 2 * across]
        if any(pad >= span for pad, span in zip(operator.pad[::2], reach, strict=True)):
            yield "padding", "a whole window"
    if isinstance(operator, ops.DepthwiseConv2d):
        yield "depth_multiplier", "1" if made[3] == data[3] else "several"


def _operand_points(computation: Computation, has_int4: bool) -> Iterator[Point]:
    operator, (data, *others) = computation.operator, computation.inputs
    yield from ends_of("input", data.values, data.dtype.range)
    if isinstance(operator, ops.AvgPool2d):
        yield "input_zp", _zero_point(operator.input_zp, data.dtype)
    if not isinstance(operator, ops.Weighted | ops.MatMul):
        return
    weights = others[0]
    dtype = DType.INT4 if has_int4 else weights.dtype
    yield "weight_type", str(dtype)
    yield from ends_of("weight", weights.values, dtype.range)
    if isinstance(operator, ops.MatMul):
        zero_point, bare = operator.a_zp, ops.MatMul()
    else:
        zero_point = operator.pad_value if isinstance(operator, ops.ArrayConv2d) else operator.input_zp
        cleared = {name: 0 for name in ("input_zp", "weight_zp", "pad_value") if hasattr(operator, name)}
        bare = dataclasses.replace(operator, **cleared)  # type: ignore[assignment]
    yield "input_zp", _zero_point(zero_point, data.dtype)
    yield "weight_zp", _zero_point(operator.weight_zp, dtype)
    # The operator itself, on masks, counts the products in which the two values meet.
    result = TensorType(computation.shape, computation.operation.core.dtype)
    for name, end in (("least x least", 0), ("greatest x least", 1)):
        masks = [data.values == data.dtype.range[end], weights.values == dtype.range[0]]
        if all(mask.any() for mask in masks) and bare.accumulate(masks, result).any():
            yield "product", name


def _zero_point(value: int, dtype: DType) -> str:
    return {dtype.range[0]: "least", dtype.range[1]: "greatest", 0: "0"}.get(value, "other")


def _sum_points(
    computation: Computation, reading: MeterReading, held: np.ndarray, datapath: Datapath
) -> Iterator[Point]:
    operator = computation.operator
    if not reading.sums or not isinstance(operator, ops.Weighted | ops.ArraySum):
        return
    bits = min(datapath.accumulator_bits, computation.operation.core.dtype.bits)
    low, high = signed_range(bits)
    ends: Sequence[int] = int(held.min(initial=0)), int(held.max(initial=0))
    for sign, end in zip(("negative", "positive"), ends, strict=True):
        width = bits_needed(min(end, 0), max(end, 0))
        yield from those("sum", {f"{sign}, over {each} bits": width > each for each in SUM_WIDTHS})
        yield from those("sum", {f"{sign}, every bit": width == bits})
    yield from those("sum", {"overflows down": reading.lowest < low, "overflows up": reading.highest > high})
    if isinstance(operator, ops.ArraySum):
        exact = widen(computation.inputs[0].values).sum(-1, keepdims=True)
        yield from those("sum", {"saturates on the way": (held != np.clip(exact, low, high)).any()})
