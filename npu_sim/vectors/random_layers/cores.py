"""Draws a layer's operator: its window, its shape and its operands."""

import math
from typing import Any, NamedTuple

from npu_sim.fixedpoint.accumulator import Overflow, signed_range
from npu_sim.ir import DType
from npu_sim.target.schema import Target
from npu_sim.vectors.coverage.bins import array_has_stages, has_int4_weights
from npu_sim.vectors.coverage.points import SIDES, channel_classes, lanes_of
from npu_sim.vectors.random_layers.constraints import LayerConstraints
from npu_sim.vectors.random_layers.dice import Dice, RejectedDrawError
from npu_sim.vectors.random_layers.spec import POOLS, WEIGHTED, Kind, LayerSpec, RescaleStep
from npu_sim.vectors.random_layers.values import Fill, Values

_KERNELS = ("1x1", "row", "column", "square", "square", "oblong")
_PARTIAL_SUM_DEPTH = 49
"""Enough input channels for the compiler to cut a sum into more than two parts."""


class Axis(NamedTuple):
    """A window along the rows or the columns."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def input_for(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + self.reach - self.before - self.after


def draw_core(dice: Dice, kind: Kind, dtype: DType, target: Target, limits: LayerConstraints) -> LayerSpec:
    if kind == "sum":
        return _draw_sum(dice, target, limits)
    fields = _draw_shape(dice, kind, target, limits)
    if dtype.is_float:
        data = {name: dice.fill(-256, 256, "mixed") for name in ("input", "weights", "bias")}
        return LayerSpec.model_validate(fields | data | {"dtype": str(dtype), "weight_dtype": str(dtype)})
    return LayerSpec.model_validate(fields | _draw_operands(dice, kind, dtype, target, limits))


def _draw_window(dice: Dice, kind: Kind, target: Target, limits: LayerConstraints) -> list[Axis]:
    support, aim = target.support, dice.aim
    shape, (some, other) = dice.pick("kernel", _KERNELS), dice.sample([2, 3, dice.choice([4, 5, 7])], 2)
    some = some if dice.chance(0.3) or shape == "oblong" else 3
    taps = {"1x1": [1, 1], "row": [1, some], "column": [some, 1], "square": [some, some]}.get(
        shape, [some, other]
    )
    longest = min(support.max_stride or limits.max_stride, limits.max_stride)
    pair = dice.sample([1, 2, 3], 2) if longest > 2 else dice.sample([1, 2], 2)
    choices = {"1": [1, 1], "2": [2, 2], "3 or more": [dice.randint(3, 5)] * 2, "unequal": pair}
    choices |= {"the limit": [support.max_stride or 1] * 2} if aim.get("stride") == "the limit" else {}
    strides = choices[dice.pick("stride", ["1", "1", *choices])]
    gaps = dice.pick("dilation", ["none"] * 4 + ["rows", "columns", "both"])
    side = dice.pick("padding", ["none", "none", "any", "any", "any", *SIDES, *[aim.get("padding", "any")]])
    axes = []
    for at, name in enumerate(("rows", "columns")):
        gap = dice.randint(2, 4) if kind in ("conv", "depthwise") and gaps in (name, "both") else 1
        needs_taps = (gap > 1 and "dilation" in aim) or (kind in POOLS and side in SIDES[2 * at : 2 * at + 2])
        count = min(max(taps[at], 1 + needs_taps), limits.max_kernel)
        axis = Axis(count, min(strides[at], longest), min(gap, limits.max_dilation))
        most = min(limits.max_pad, count - 1 if kind in POOLS else max(min(axis.reach - 1, 3), 1))
        pads = [
            min(max(dice.randint(0, most) * (side != "none"), side == each), most)
            for each in SIDES[2 * at : 2 * at + 2]
        ]
        if side == "a whole window" and kind not in POOLS and not at:
            pads[0] = min(axis.reach, limits.max_pad)
        if kind == "transposed":
            ends = {"cropped": (1 - count, 0), "extended": (1, 2), "any": (1 - count, 1), "none": (0, 0)}
            span = ends[dice.pick("edges", list(ends))]
            pads = [min(max(dice.randint(*span), -limits.max_pad), limits.max_pad) for _ in pads]
        axes.append(axis._replace(before=pads[0], after=pads[1]))
    return _within_support(axes, target) if kind in WEIGHTED else axes


def _within_support(axes: list[Axis], target: Target) -> list[Axis]:
    def shorter(axis: Axis) -> Axis:
        is_wide = axis.dilation > 2 or (axis.dilation == 2 and axis.taps <= 2)
        return axis._replace(dilation=axis.dilation - 1) if is_wide else axis._replace(taps=axis.taps - 1)

    support, (rows, columns) = target.support, axes
    while rows.reach > (support.max_kernel_height or math.inf):
        rows = shorter(rows)
    while rows.reach * columns.reach > (support.max_kernel_elements or math.inf):
        rows, columns = (shorter(rows), columns) if rows.reach > columns.reach else (rows, shorter(columns))
    return [rows, columns]


def _draw_channels(dice: Dice, point: str, lanes: int, most: int) -> int:
    classes = channel_classes(lanes)
    name = dice.pick(point, [*classes, "few", "few"])
    if name in ("few", "several"):
        return min(dice.randint(2, 6), most)
    if name == "part of a group":
        return min(dice.randint(2, lanes - 1), most)
    return min(classes[name] + lanes * (name != "1" and dice.chance(0.2)), most)


def _draw_shape(dice: Dice, kind: Kind, target: Target, limits: LayerConstraints) -> dict[str, Any]:
    """Sizes are drawn freely, and then those that the layer does not aim at shrink until it is small."""
    aim, has_window = dice.aim, kind in (*WEIGHTED, *POOLS)
    axes = _draw_window(dice, kind, target, limits) if has_window else [Axis(), Axis()]
    extent = target.support.max_extent or limits.max_channels + limits.max_size
    (taken, made), most = lanes_of(target), min(limits.max_channels, extent)
    is_dense = kind in ("conv", "transposed", "matmul")
    sizes = {
        "batch": min(dice.randint(2, 3), limits.max_batch) if dice.corner("batch", ["several"], 0.1) else 1,
        "rows": dice.randint(1, 6),
        "columns": dice.randint(1, 6),
        "input_channels": _draw_channels(dice, "input_channels", taken, most) if is_dense else 1,
        "output_channels": _draw_channels(dice, "output_channels", made, most),
    }
    least = {name: size if name in aim else 1 for name, size in sizes.items()}
    if "stride" in aim:
        least |= {"rows": 2, "columns": 2}
    for name in ("rows", "columns", "channels"):
        if f"tile_of_{name}" in aim or aim.get("cut") == name:
            key = "output_channels" if name == "channels" else name
            least[key] = min(dice.choice([5, 7, 9, 11, 13] if key == name else [11, 19, 35]), most)
            if name != "channels" and "output_channels" not in aim:
                sizes["output_channels"] = min(dice.randint(1, 3), most)
            if name == "columns":
                sizes["rows"] = 1
    if "partial_sums" in aim:
        least["input_channels"] = min(_PARTIAL_SUM_DEPTH + dice.randrange(16), most)
        sizes |= {"rows": 1, "columns": 1, "output_channels": min(dice.randint(1, 2), most)}
    for name, axis in zip(("rows", "columns"), axes, strict=True):
        longest = min(limits.max_size, extent)
        # A transposed layer's sizes are those of its input.
        fits = [n for n in range(1, 17) if 1 <= (n if kind == "transposed" else axis.input_for(n)) <= longest]
        if not fits:
            raise RejectedDrawError("no window fits max_size")
        least[name] = min(max(least[name], fits[0]), fits[-1])
        sizes[name] = min(sizes[name], fits[-1])
    sizes = {name: max(size, least[name]) for name, size in sizes.items()}
    terms = math.prod(axis.taps for axis in axes)

    def products() -> int:
        spread = math.prod(axis.stride for axis in axes) if kind == "transposed" else 1
        return math.prod(sizes.values()) * terms * spread

    while products() > limits.max_products:
        if not (loose := [name for name in sizes if sizes[name] > least[name]]):
            raise RejectedDrawError("no layer is within max_products")
        name = max(loose, key=lambda each: sizes[each] * dice.random())
        sizes[name] = max(least[name], sizes[name] * 2 // 3)
    batch, rows, columns, depth, channels = sizes.values()
    if kind != "transposed":
        rows, columns = axes[0].input_for(rows), axes[1].input_for(columns)
    if not is_dense:
        depth, channels = channels, 1
    if kind == "depthwise" and dice.pick("depth_multiplier", ["1", "1", "several"]) == "several":
        channels = next(each for each in (2, 3, 5, depth) if depth % each == 0)
        depth //= channels
    return {
        "kind": kind,
        "shape": (batch, rows, columns, depth),
        "channels": channels,
        "kernel": [axis.taps for axis in axes],
        "stride": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "pad": [each for axis in axes for each in (axis.before, axis.after)],
    }


def _zero_point(dice: Dice, point: str, dtype: DType, is_allowed: bool) -> int:
    low, high = dtype.range
    values = {"0": 0, "least": low, "greatest": high, "other": dice.randint(low + 1, high - 1)}
    return (
        values[dice.pick(point, ["0"] * (1 if point == "input_zp" else 5) + ["other", *values])] * is_allowed
    )


def _data(dice: Dice, dtype: DType, centre: int, is_quiet: bool) -> Fill:
    low, high = dtype.range
    if is_quiet:
        reach = dice.choice([1, 2, 3, 7])
        return dice.fill(max(centre - reach, low), min(centre + reach, high))
    return dice.fill(low, high, dice.choice(["mixed", "mixed", "mixed", "uniform", "spread", "ends"]))


def _draw_operands(
    dice: Dice, kind: Kind, dtype: DType, target: Target, limits: LayerConstraints
) -> dict[str, Any]:
    is_array = kind == "conv" and array_has_stages(target)
    weight_type = DType.INT8 if kind in WEIGHTED else dtype
    if is_array and dtype is DType.INT16 and dice.chance(0.7):
        weight_type = dtype
    elif kind in WEIGHTED and dtype is DType.INT8 and has_int4_weights(target):
        weight_type = dice.pick("weight_type", [DType.INT8] * 9 + [DType.INT4])
    # TOSA has zero points only for int8. An array's padding may have any value.
    has_zero_point = limits.zero_points and (dtype is DType.INT8 or is_array)
    input_zp = _zero_point(
        dice, "input_zp", dtype, has_zero_point and kind not in ("max_pool", "multiply", "steps")
    )
    has_weight_zp = has_zero_point and weight_type is DType.INT8 and not is_array
    weight_zp = _zero_point(
        dice, "weight_zp", weight_type, has_weight_zp and kind in (*WEIGHTED, "matmul", "add")
    )
    # Small values make ties likely, and leave them unsaturated.
    wants_ties = any(point.endswith((".tie", ".rounds_twice")) for point in dice.aim)
    is_quiet = dice.chance(0.5 if wants_ties else 0.2) and not {"input", "weight", "product"} & set(dice.aim)
    fields: dict[str, Any] = {
        "dtype": str(dtype),
        "weight_dtype": str(weight_type),
        "input": _data(dice, dtype, 0 if is_array else input_zp, is_quiet),
        "weights": _data(dice, weight_type, weight_zp, is_quiet),
        "input_zp": input_zp,
        "weight_zp": weight_zp,
    }
    if kind in WEIGHTED and not is_array:
        fields["bias"] = _draw_bias(dice, dtype, target, is_quiet)
    elif kind == "average_pool":
        fields["output_zp"] = _zero_point(dice, "output_zp", dtype, has_zero_point)
    elif kind == "add":
        fields["input_steps"] = [
            RescaleStep(
                dtype="int32",
                multiplier=(dice.randrange(1 << 30, 1 << 31),),
                shift=(dice.randint(dtype.bits + 4, 30),),
                input_zp=zero_point,
            )
            for zero_point in (input_zp, weight_zp)
        ]
    return fields


def _wide_values(dice: Dice, bits: int, widest: int, may_overflow: bool) -> tuple[int, int] | None:
    """The range in which a sum must lie for the wanted class, or for one at random. None for a usual sum."""
    classes = ["positive, every bit", "negative, every bit", "either, any", "either, any"]
    wanted = dice.corner("sum", classes + ["overflows up", "overflows down"] * may_overflow, 0.25)
    if wanted is None:
        return None
    width = (
        bits
        if "every" in wanted
        else bits + 1
        if "overflows" in wanted
        else dice.randint(min(12, bits), bits)
    )
    if ", over" in wanted:
        width = dice.randint(min(int(wanted.split()[2]) + 1, bits), bits)
    top = 1 << (min(width, widest, bits + may_overflow) - 1)
    low, high = top * 9 // 16, top * 15 // 16
    return (
        (-high, high)
        if "either" in wanted
        else (low, high)
        if wanted.endswith("up") or "positive" in wanted
        else (-high, -low)
    )


def _draw_bias(dice: Dice, dtype: DType, target: Target, is_quiet: bool) -> Values:
    datapath, own = target.datapath, 32 if dtype is DType.INT8 else 48
    bits, widest = min(own, datapath.accumulator_bits), min(own, target.support.bias_bits)
    may_overflow = bits < own or datapath.overflow == Overflow.SATURATE
    if may_overflow and bits == widest and dice.aim.get("sum", "").startswith("overflows"):
        return signed_range(widest)
    if span := _wide_values(dice, bits, widest, may_overflow):
        return dice.fill(*span)
    reach = 1 << max(min(4 if is_quiet else dtype.bits + 6, bits - 3), 0)
    return dice.fill(-reach, reach)


def _draw_sum(dice: Dice, target: Target, limits: LayerConstraints) -> LayerSpec:
    """Addends as wide as the accumulator, which no convolution of a size that can be simulated fills."""
    bits, count = target.datapath.accumulator_bits, min(dice.randint(2, 6), limits.max_channels)
    rows, columns = (min(dice.randint(2, 6), limits.max_size) for _ in range(2))
    if dice.aim.get("sum") == "saturates on the way":
        count, values = min(6, limits.max_channels), dice.fill(*signed_range(bits))
    elif span := _wide_values(dice, bits, bits + 1, True):
        values = dice.fill(span[0] // count, span[1] // count)
    else:
        values = dice.fill(*signed_range(dice.randint(min(6, bits), bits)), "spread")
    dtype = "int32" if values.low >= -(1 << 31) and values.high < 1 << 31 else "int48"
    return LayerSpec(kind="sum", dtype=dtype, shape=(1, rows, columns, count), input=values)  # type: ignore[arg-type]
