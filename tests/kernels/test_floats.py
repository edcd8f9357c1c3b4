"""Float depthwise convolutions and elementwise arithmetic give the plain operators' bits and hazards."""

import itertools

import numpy as np
import pytest

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.floats import Ties
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.kernels.batch.runner import BatchRunner
from tests.kernels.cases import Case, agree, check_layers, completes, every_instruction_set
from tests.kernels.test_kernels import CHANNELS, operands, window

FLOATS = (DType.FP16, DType.FP32)
BINARY = (ops.Add(), ops.Sub(), ops.Mul(), ops.Divide(), ops.Maximum(), ops.Minimum(), ops.Maximum(True))


def depthwise(case):
    dtype, depth, multiplier = case.pick(*FLOATS), case.pick(*CHANNELS[:12]), case.pick(1, 1, 3)
    kernel, extents, attributes = window(case, 2)
    weights = case.constant((*kernel, depth, multiplier), dtype)
    bias = case.constant((case.pick(1, depth * multiplier),), dtype)
    data = case.input((case.pick(1, 2), *extents, depth), dtype)
    return case.add(ops.DepthwiseConv2d(**attributes), data, weights, bias)


def arithmetic(case):
    dtype = case.pick(*FLOATS)
    value, *others = operands(case, *[dtype] * case.number(2, 4))
    for other in others:
        value = case.add(case.pick(*BINARY), *case.pick((value, other), (other, value)))
    clamp = ops.Clamp(case.pick(0, -0.1, -np.inf, -1e30), case.pick(6, 0.3, np.inf, 1e30))
    return case.add(case.pick(clamp, ops.Cast(FLOATS[dtype is DType.FP16])), value)


@every_instruction_set
@pytest.mark.parametrize("layer", [depthwise, arithmetic])
@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(100, 700), marks=pytest.mark.long)])
def test_random_layers(layer, seeds, instruction_set):
    check_layers(layer, instruction_set, seeds)


def runner_of(operator, dtype, arity, length, instruction_set):
    builder = GraphBuilder()
    result = builder.add(operator, *(builder.input("x", (length,), dtype) for _ in range(arity)))
    return BatchRunner(builder.finish([result]), None, 1, instruction_set)


@every_instruction_set
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_pair_of_special_values(dtype, instruction_set):
    limits = np.finfo(dtype.numpy)
    sizes = 0, limits.smallest_subnormal, limits.tiny, 1, limits.max, np.inf, np.nan
    values = np.array([sign * size for size in sizes for sign in (1, -1)], dtype.numpy)
    for operator in BINARY:
        runner = runner_of(operator, dtype, 2, 1, instruction_set)
        for pair in itertools.product(values, repeat=2):
            agree(runner, [np.array([[each]]) for each in pair], f"{operator} of {pair}")


@every_instruction_set
@pytest.mark.parametrize("dtype", FLOATS)
def test_random_bits_round_once(dtype, instruction_set):
    """Subnormal operands and results are common among them."""
    size = dtype.numpy.itemsize
    a, b = np.random.default_rng(0).integers(0, 256, (2, 20_000 * size), np.uint8).view(dtype.numpy)
    for operator, function in zip(BINARY, (np.add, np.subtract, np.multiply, np.divide), strict=False):
        with np.errstate(all="ignore"):
            kept = np.isfinite(function(a, b))
        runner, inputs = (
            runner_of(operator, dtype, 2, kept.sum(), instruction_set),
            [a[None, kept], b[None, kept]],
        )
        assert agree(runner, inputs) == []
        assert completes(runner, inputs)


@every_instruction_set
def test_casts_of_every_float16_and_of_the_values_around_each_tie(instruction_set):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)]
    ordered = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = (ordered[1:] + ordered[:-1]) / 2
    around = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    singles = np.concatenate([halves.astype(np.float32), ties, *around, np.float32([65519.996, 1e-45])])
    for values, source, result in ((halves, *FLOATS), (singles, *FLOATS[::-1])):
        runner = runner_of(ops.Cast(result), source, 1, len(values), instruction_set)
        assert agree(runner, [values[None]]) == []
        assert completes(runner, [values[None]])
    for value in (65520, -3e38):
        singles[7] = value
        assert "overflowed" in agree(runner, [singles[None]])[0].rule


def test_ties_away_from_zero_are_left_to_the_plain_operators():
    case = Case(0)
    assert not case.check(arithmetic(case), datapath=Datapath(float_ties=Ties.AWAY))
