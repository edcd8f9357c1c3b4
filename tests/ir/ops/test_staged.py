"""Each stage, with random widths and registers, against Python's unbounded integers."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from npu_sim import Datapath, LookupTable, TargetError
from npu_sim.fixedpoint.accumulator import Accumulator, Overflow
from npu_sim.fixedpoint.interpolation import Slope
from npu_sim.fixedpoint.stages import PipelineStage
from npu_sim.ir import Context, DType, TensorType, ops
from npu_sim.ir.ops.staged import Conversion

ROUNDINGS = ["single", "truncate", "half-away", "half-even"]
HALF = Fraction(1, 2)
SEEDS = range(12)


def rounded(value, shift, rule):
    exact = Fraction(value) / Fraction(2) ** shift
    if rule == "half-away":
        return math.floor(abs(exact) + HALF) * (-1 if exact < 0 else 1)
    return {"single": math.floor(exact + HALF), "truncate": math.floor(exact), "half-even": round(exact)}[
        rule
    ]


def sat(value, bits):
    return max(-(2 ** (bits - 1)), min(value, 2 ** (bits - 1) - 1))


def wrapped(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def draw(rng, bits, shape=()):
    """Values of every size, with many extremes and many that end in zeros, which make ties."""
    values = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape) >> rng.integers(0, bits, shape)
    zeros = rng.integers(0, bits, shape) * rng.integers(0, 2, shape)
    extreme = np.where(rng.integers(0, 2, shape), 2 ** (bits - 1) - 1, -(2 ** (bits - 1)))
    return np.where(rng.random(shape) < 0.1, extreme, values >> zeros << zeros)


def between(rng, least, greatest):
    return int(rng.integers(least, greatest + 1))


def run(operator, *inputs, context=None):
    """Each input is its values and their type."""
    types = operator.output_types([TensorType(values.shape, dtype) for values, dtype in inputs])
    arrays = [values.astype(dtype.numpy) for values, dtype in inputs]
    return operator.execute(context or Context(), arrays, types)[0]


@pytest.fixture(params=itertools.product(ROUNDINGS, SEEDS), ids=str)
def trial(request):
    rule, seed = request.param
    return rule, np.random.default_rng([ROUNDINGS.index(rule), seed])


def test_shift(trial):
    rule, rng = trial
    bits, shift, window = between(rng, 8, 48), between(rng, 0, 40), between(rng, 1, 24)
    stage = PipelineStage("s", "shift", bits, rule, rounding_window_bits=window)
    values, unseen = draw(rng, 48, 300), max(shift - window, 0)
    expected = [sat(rounded(v >> unseen, shift - unseen, rule), bits) for v in values.tolist()]
    assert (
        run(ops.StageShift(engine="e", stage=stage, shift=shift), (values, DType.INT48)).tolist() == expected
    )


def test_a_rounder_with_a_window_takes_a_near_tie_for_a_tie():
    stage = PipelineStage("s", "shift", rounding="half-away", rounding_window_bits=16)
    values = np.array([-524_273, -524_272, 524_287])
    assert run(ops.StageShift(engine="e", stage=stage, shift=20), (values, DType.INT32)).tolist() == [
        -1,
        0,
        0,
    ]


@pytest.mark.parametrize("function", ["add", "max", "min", "multiply", "prelu"])
def test_stages_with_an_operand(trial, function):
    rule, rng = trial
    is_alu, wraps = function in ("add", "max", "min"), function == "prelu" and rng.integers(2)
    bits, widened, shift = between(rng, 16, 48), between(rng, 16, 48 if is_alu else 32), between(rng, 0, 63)
    stage = PipelineStage(
        *("s", "alu" if is_alu else "multiply", bits, rule),
        layer_operand_bits=32,
        widened_operand_bits=widened,
        operand_converter=True,
        prelu_overflow="wrap" if wraps else "saturate",
    )
    kind = ops.StageAlu if is_alu else ops.StageMultiply
    values = draw(rng, 48, (8, 6))
    conversion = Conversion(int(draw(rng, 32)), int(draw(rng, 16)), between(rng, 0, 20))

    def expected(value, operand, convert):
        if convert:
            operand = sat(rounded((operand - convert.offset) * convert.scale, convert.shift, rule), widened)
        if is_alu:
            return sat(
                {"add": sum, "max": max, "min": min}[function]([value, sat(operand << shift, widened)]), bits
            )
        if function == "prelu" and value >= 0:
            return wrapped(value, bits) if wraps else sat(value, bits)
        return sat(rounded(value * operand, shift, rule), bits)

    for shape, convert in [((), None), ((1, 6), None), ((8, 6), None), ((8, 6), conversion)]:
        operand = draw(rng, 16 if shape else 32, shape)
        held = {"conversion": convert} if shape else {"operand": int(operand)}
        operator = kind(engine="e", stage=stage, function=function, shift=shift, **held)
        result = run(operator, (values, DType.INT48), *([(operand, DType.INT16)] if shape else []))
        pairs = zip(values.ravel().tolist(), np.broadcast_to(operand, (8, 6)).ravel().tolist(), strict=True)
        assert result.ravel().tolist() == [expected(*pair, convert) for pair in pairs]


def test_converter(trial):
    rule, rng = trial
    bits, dtype = between(rng, 9, 32), (DType.INT8, DType.INT16)[rng.integers(2)]
    offset, scale, shift = int(draw(rng, 32)), int(draw(rng, 32)), between(rng, 0, 63)
    stage, values = PipelineStage("s", "convert", bits, rule, operand_bits=32), draw(rng, 48, 300)
    operator = ops.StageConvert(engine="e", stage=stage, dtype=dtype, offset=offset, scale=scale, shift=shift)
    expected = [
        sat(rounded((v - offset) * scale, shift, rule), min(bits, dtype.bits)) for v in values.tolist()
    ]
    assert run(operator, (values, DType.INT48)).tolist() == expected


def look_up(table, value, rule, interpolation):
    """The result, and -1, 0 or 1 for a value below, within or above the table."""
    distance, entries, exponent = value - table.start, table.entries, table.first_exponent
    if exponent is None:
        shift = table.index_shift
        index = math.floor(distance / Fraction(2) ** shift)
    else:
        shift = max(distance, 1).bit_length() - 1
        index = shift - exponent
    if distance <= 0 or index < 0:
        distance -= 2**exponent if exponent is not None and exponent >= 0 else 0
        return entries[0] + sat(rounded(distance * table.below.scale, table.below.shift, rule), 32), -1
    if index >= len(entries) - 1:
        return entries[-1] + sat(
            rounded((value - table.end) * table.above.scale, table.above.shift, rule), 32
        ), 1
    base, shift = entries[index], max(shift, 0)
    increment = (entries[index + 1] - base) * (distance % 2**shift)
    if interpolation == "value":
        return rounded(base * 2**shift + increment, shift, rule), 0
    return base + rounded(increment, shift, rule), 0


@pytest.mark.parametrize("interpolation", ["increment", "value"])
def test_tables(trial, interpolation):
    rule, rng = trial
    sizes, width = (between(rng, 2, 300), between(rng, 6, 20)), between(rng, 10, 32)
    stage = PipelineStage(
        "s", "table", 32, rule, entries=sizes, logarithmic=(False, True), interpolation=interpolation
    )
    tables = [
        LookupTable(
            tuple(draw(rng, 16, size).tolist()),
            int(draw(rng, width - 2)),
            width - size.bit_length() - between(rng, 2, 5),
            *(Slope(int(draw(rng, 16)), between(rng, -16, 15)) for _ in range(2)),
            end=int(draw(rng, width)),
            first_exponent=between(rng, -3, 6) if at and rng.integers(2) else None,
        )
        for at, size in enumerate(sizes)
    ]
    choices = dict(
        zip(("below_both", "above_both", "otherwise"), rng.integers(0, 2, 3).tolist(), strict=True)
    )
    values = np.concatenate([draw(rng, width, 200), *(table.start + np.arange(-2, 9) for table in tables)])

    def expected(value):
        results, sides = zip(*(look_up(table, value, rule, interpolation) for table in tables), strict=True)
        case = {(-1, -1): "below_both", (1, 1): "above_both"}.get(sides, "otherwise")
        return sat(results[sides.index(0) if sides.count(0) == 1 else choices[case]], 32)

    operator = ops.StageTable(engine="e", stage=stage, tables=tuple(tables), **choices)
    assert run(operator, (values, DType.INT32)).tolist() == list(map(expected, values.tolist()))


def windows(padded, kernel, stride, dilation=(1, 1)):
    """For each output pixel, the [row, column, channel] block under the kernel."""
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    for y in range(0, padded.shape[0] - reach[0] + 1, stride[0]):
        for x in range(0, padded.shape[1] - reach[1] + 1, stride[1]):
            yield padded[y : y + reach[0] : dilation[0], x : x + reach[1] : dilation[1]]


def bordered(data, pad, value):
    return np.pad(data[0], (pad[:2], pad[2:], (0, 0)), constant_values=value)


@pytest.mark.parametrize("function", ["average", "max", "min"])
def test_pools(trial, function):
    rule, rng = trial
    fraction, data, pad_value = between(rng, 6, 20), draw(rng, 8, (1, 7, 6, 2)), int(draw(rng, 8))
    kernel, stride = (tuple(rng.integers(1, 5, 2).tolist()) for _ in range(2))
    pad = tuple(between(rng, 0, kernel[edge // 2] - 1) for edge in range(4))
    stage = PipelineStage("s", "pool", rounding=rule, fraction_bits=fraction)
    operator = ops.StagePool(
        engine="e", stage=stage, function=function, kernel=kernel, stride=stride, pad=pad, pad_value=pad_value
    )

    def expected(block):
        if function != "average":
            return getattr(block, function)()
        by_width = rounded(int(block.sum()) * round(2**fraction / kernel[1]), fraction, rule)
        return sat(rounded(by_width * round(2**fraction / kernel[0]), fraction, rule), 8)

    padded = bordered(data, pad, {"max": -999, "min": 999}.get(function, pad_value))
    wanted = [
        expected(block[..., channel]) for block in windows(padded, kernel, stride) for channel in (0, 1)
    ]
    assert run(operator, (data, DType.INT8)).ravel().tolist() == wanted


@pytest.mark.parametrize("order", list(itertools.permutations(["channels", "rows", "columns"])), ids="-".join)
@pytest.mark.parametrize("seed", range(4))
def test_an_accumulator_saturates_at_each_addition_in_its_order(order, seed):
    rng = np.random.default_rng(seed)
    bits, group, pad_value = between(rng, 13, 15), between(rng, 1, 4), int(draw(rng, 8))
    data, weights = rng.integers(-128, 128, (1, 6, 5, 7)), rng.integers(-128, 128, (2, 2, 3, 7))
    window = {"stride": (2, 1), "dilation": (between(rng, 1, 2), 1), "pad": (1, 0, 2, 1)}
    loops = {"channels": range(0, 7, group), "rows": range(2), "columns": range(3)}

    def expected(block, kernel):
        total = 0
        for indices in itertools.product(*map(loops.get, order)):
            first, row, column = (indices[order.index(name)] for name in loops)
            total = sat(total + int((block * kernel)[row, column, first : first + group].sum()), bits)
        return total

    blocks = list(windows(bordered(data, window["pad"], pad_value), (2, 3), (2, 1), window["dilation"]))
    inputs, context = [(data, DType.INT8), (weights, DType.INT8)], Context()
    accumulator = Accumulator(bits, Overflow.SATURATE, True, group, order)
    operator = ops.ArrayConv2d(engine="e", accumulator=accumulator, pad_value=pad_value, **window)
    result = run(operator, *inputs, context=context).ravel().tolist()
    assert result == [expected(block, kernel) for block in blocks for kernel in weights]
    assert [hazard.rule for hazard in context.hazards] == [
        f"the {bits}-bit accumulator overflowed and saturated"
    ]

    exact = [int((block * kernel).sum()) for block in blocks for kernel in weights]
    assert result != [sat(each, bits) for each in exact]
    for overflow, narrowed in ((Overflow.SATURATE, sat), (Overflow.WRAP, wrapped)):
        once = ops.ArrayConv2d(
            engine="e", accumulator=Accumulator(bits, overflow), pad_value=pad_value, **window
        )
        assert run(once, *inputs).ravel().tolist() == [narrowed(each, bits) for each in exact]


def test_a_sum_is_split_only_where_no_addition_can_saturate():
    def can_split(channels, accumulator):
        types = [TensorType((1, 1, 1, channels), DType.INT16)] * 2
        return ops.ArrayConv2d(engine="e", accumulator=accumulator).can_split(types)

    saturating = Accumulator(48, Overflow.SATURATE, saturates_each_addition=True)
    assert can_split(2**17 - 1, saturating)
    assert not can_split(2**17, saturating)
    assert can_split(2**17, Accumulator(48, Overflow.SATURATE))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "relu", "rounding": "truncate"}, "rounding does not apply to kind 'relu'"),
        ({"kind": "shift", "rounding": "double"}, "rounding must be one of"),
        ({"kind": "alu", "functions": ("prelu",)}, "functions must be among add, max, min"),
        ({"kind": "alu", "bits": 49}, "bits must be from 2 to 48"),
        ({"kind": "table"}, "entries must be one or two sizes"),
        ({"kind": "divide"}, "kind must be one of"),
    ],
)
def test_a_stage_refuses_fields_without_a_meaning(fields, message):
    with pytest.raises(TargetError, match=f"stage 's': {message}"):
        PipelineStage("s", **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"saturates_each_addition": True}, "overflow must be saturate"),
        ({"addition_channels": 8}, "need saturates_each_addition"),
        ({"addition_order": ("rows", "rows", "columns")}, "an order of"),
        ({"stages": (PipelineStage("s", "relu"),) * 2}, "two stages named 's'"),
    ],
)
def test_a_datapath_refuses_contradictions(fields, message):
    with pytest.raises(TargetError, match=message):
        Datapath(**fields)
