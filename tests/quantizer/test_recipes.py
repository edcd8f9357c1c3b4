"""Each kind of float layer, in both schemes."""

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.kit import (
    activations,
    channels_first,
    floats,
    movement,
    normalization,
    recurrent,
    resizing,
    weighted,
)
from npu_sim.formats.kit.expression import concatenate
from npu_sim.ir import DType, ops
from tests.quantizer.support import (
    SCHEMES,
    assert_sound,
    decoded,
    encoded,
    gaussian,
    kinds,
    model_of,
    output_sqnr,
    run_each,
)

IMAGE, ROWS = (1, 4, 8, 8), (6, 16)


def seeded(x, *shape):
    return x.constant(np.random.default_rng(shape).standard_normal(shape) / np.sqrt(np.prod(shape[1:])))


def conv(x, made=6, groups=1, kernel=(3, 3)):
    window = channels_first.make_window(x, kernel, pad=(1, 1) * len(kernel))
    return channels_first.convolution(
        x, seeded(x, made, x.shape[1] // groups, *kernel), seeded(x, made), window
    )


def dense(x, made=16):
    return recurrent.linear(x, seeded(x, made, x.shape[-1]), seeded(x, made))


def pooled(pool):
    return lambda x: pool(x, channels_first.make_window(x, (3, 3), (2, 2), pad=(1, 1, 1, 1)))


def attention(mask):
    def function(x):
        scores = weighted.batch_matmul(x, dense(x).transpose(1, 0)) * 0.25
        return weighted.batch_matmul(floats.softmax(mask(scores)), x)

    return function


def lstm(x):
    zeros = x.constant(np.zeros((1, 8)))
    cell = recurrent.LstmCell(weights=seeded(x, 32, 8))
    return recurrent.unroll(cell, dense(x.reshape(6, 1, 16), 32), (zeros, zeros))[0]


def bilinear(x):
    return resizing.resize_bilinear(
        x, *(resizing.Sampling.between(n, 2 * n, half_pixel=True) for n in x.shape[1:3])
    )


def requantized(x):
    return dense(
        x.map(ops.Quantize(dtype=DType.INT8, scale=0.05)).transpose(1, 0).map(ops.Dequantize(scale=0.05))
    )


CAUSAL = np.tri(6, dtype=bool)
LAYERS = {
    "convolutions": (lambda x: conv(activations.relu(conv(x))).clamp(0, 6), IMAGE),
    "depthwise": (lambda x: conv(x, 8, groups=4), IMAGE),
    "grouped": (lambda x: conv(x, groups=2), IMAGE),
    "3-D": (lambda x: conv(x, kernel=(2, 2, 2)), (1, 3, 4, 4, 4)),
    "transposed": (
        lambda x: channels_first.transposed_convolution(
            x, seeded(x, 4, 3, 3, 3), None, channels_first.make_window(x, (3, 3), (2, 2))
        ),
        IMAGE,
    ),
    "batch norm": (lambda x: seeded(x, 6, 1, 1) - conv(x) * seeded(x, 6, 1, 1), IMAGE),
    "residual": (lambda x: activations.relu(conv(x, 4) + x), IMAGE),
    "max pool": (lambda x: pooled(channels_first.max_pool)(conv(x)), IMAGE),
    "average pool": (pooled(channels_first.average_pool), IMAGE),
    "global pool": (lambda x: channels_first.average_pool(x, channels_first.make_window(x, (8, 8))), IMAGE),
    "squeeze and excite": (lambda x: x * activations.sigmoid(conv(x.mean([2, 3]), 4)), IMAGE),
    "prelu": (lambda x: floats.leaky_relu(conv(x), seeded(x, 6, 1, 1)), IMAGE),
    "bilinear": (bilinear, IMAGE),
    "nearest": (lambda x: resizing.resize_nearest(x, [np.arange(8) // 2, np.arange(16) // 2]), IMAGE),
    "concat and pad": (
        lambda x, y: concatenate([dense(x), y * 3, seeded(x, 6, 2)], 1).pad(0, 1, 1, 7.5),
        ROWS,
        ROWS,
    ),
    "slices": (lambda x: movement.strided_slice(x, [slice(None, None, -2), slice(1, 9)]), ROWS),
    "elementwise": (
        lambda x, y: (x * y - y).map(ops.Maximum(), x).map(ops.Minimum(), seeded(x, 16) + 2),
        ROWS,
        ROWS,
    ),
    "division": (lambda x, y: x / (y.map(ops.Abs()) + 1), ROWS, ROWS),
    "power": (lambda x, y: (x.map(ops.Abs()) + 1).map(ops.Pow(), activations.tanh(y)), ROWS, ROWS),
    "select": (lambda x, y: x.where(x > y, y), ROWS, ROWS),
    "gelu": (lambda x: dense(activations.gelu(dense(x))), ROWS),
    "hard swish": (lambda x: floats.hard_swish(dense(x)), ROWS),
    "softmax": (floats.softmax, ROWS),
    "wide softmax": (floats.softmax, (4, 1000)),
    "log softmax": (lambda x: floats.log_softmax(dense(x)), ROWS),
    "layer norm": (lambda x: normalization.standardize(dense(x), [-1], 1e-5) * seeded(x, 16), ROWS),
    "magnitude": (lambda x, y: (x * x + y * y).map(ops.Sqrt()), ROWS, ROWS),
    "constant matrix": (lambda x: x.reshape(1, 6, 16).map(ops.MatMul(), seeded(x, 1, 16, 5)), ROWS),
    "variable weights": (lambda x, y: recurrent.linear(x, y), ROWS, ROWS),
    "attention": (attention(lambda scores: scores), ROWS),
    "added mask": (attention(lambda scores: scores + scores.constant(np.where(CAUSAL, 0, -3e38))), ROWS),
    "selected mask": (
        attention(lambda scores: scores.where(scores.constant(CAUSAL, DType.BOOL), -np.inf)),
        ROWS,
    ),
    "lstm": (lstm, ROWS),
    "quantised inside": (requantized, ROWS),
}
# int8 codes give about 39 dB on Gaussian values, and int8 weights about 42 dB; each step adds its own noise.
LEAST_DB = {"int8": 25, "int16x8": 35}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, scheme, tmp_path):
    model = model_of(*LAYERS[name])
    samples = gaussian(model, 8, seed=1)
    small = npu_sim.quantize(model, samples, scheme)
    assert {each.dtype.name for each in small.inputs + small.outputs} == {scheme.removesuffix("x8")}
    measured = output_sqnr(model, small, samples)
    assert measured > LEAST_DB[scheme]
    assert npu_sim.quantization_report(model, small, samples).outputs[0].sqnr_db == pytest.approx(
        measured, abs=0.1
    )
    # Far beyond what calibration saw, codes saturate and nothing overflows.
    assert_sound(small, {key: 1000 * values for key, values in samples.items()}, tmp_path)


@pytest.mark.parametrize("name", ["gelu", "hard swish"])
def test_a_chain_is_one_table_at_int8(name):
    model = model_of(*LAYERS[name])
    found = kinds(npu_sim.quantize(model, gaussian(model, 2, 0)))
    assert found.count("TABLE") == 1 and set(found) <= {"CONV2D", "RESCALE", "TABLE", "RESHAPE"}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["convolutions", "batch norm"])
def test_clamps_and_gains_cost_no_step_of_their_own(name, scheme):
    model = model_of(*LAYERS[name])
    found = kinds(npu_sim.quantize(model, gaussian(model, 2, 0), scheme))
    assert found.count("RESCALE") == found.count("CONV2D") and {"TABLE", "MUL", "SUB"}.isdisjoint(found)


STAIRCASES = {
    "round": lambda x: (activations.tanh(x) * 9).map(ops.Round()) * (1 / 9),
    "floor": lambda x: (activations.relu(x) * 3).map(ops.Floor()) * -0.3,
    "ceil": lambda x: activations.relu(x).map(ops.Ceil()),
    "halves": lambda x: x.map(ops.Floor()) + 0.5,
    "many levels": lambda x: (activations.sigmoid(x) * 200).map(ops.Round()),
    "fake quantisation": lambda x: x.map(ops.Quantize(dtype=DType.INT8, scale=0.25, zero_point=120)).map(
        ops.Dequantize(scale=0.25, zero_point=120)
    ),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", STAIRCASES)
def test_a_staircase_keeps_its_levels(name, scheme):
    """Every code gives exactly a level. Only an interpolated index next to an edge may give the neighbour."""
    model = model_of(STAIRCASES[name], (65536,))
    small = npu_sim.quantize(model, {"x0": np.linspace(-3.9, 3.9, 65536)[None]}, scheme)
    (x,) = small.inputs
    codes = np.linspace(np.iinfo(x.dtype).min + 1, np.iinfo(x.dtype).max, 65536).astype(x.dtype)[None]
    wanted = run_each(model, {"x0": (codes.astype(float) - x.zero_point) * x.scale})["y"]
    found = decoded(small, run_each(small, {"x0": codes}))["y"]
    assert np.abs(np.unique(found)[:, None] - np.unique(wanted)).min(axis=1).max() < 1e-5
    assert np.mean(np.abs(found - wanted) > 1e-5) <= (0 if scheme == "int8" else 0.005)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_jump_does_not_overflow_the_interpolation(scheme, tmp_path):
    model = model_of(lambda x: x.constant(1).where(x > 0, -1), (64,))
    small = npu_sim.quantize(model, gaussian(model, 4, 0), scheme)
    assert_sound(small, {"x0": np.linspace(-0.05, 0.05, 64)[None]}, tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_channels_of_very_different_sizes_keep_their_precision(scheme, tmp_path):
    def function(x):
        weights = seeded(x, 4, 16) * x.constant([[1], [1e-3], [0], [1e-20]])
        return recurrent.linear(x, weights, x.constant([0, 0, 2, -1]))

    model = model_of(function, ROWS)
    samples = gaussian(model, 8, 0)
    small = npu_sim.quantize(model, samples, scheme)
    weights = next(node.inputs[1].data for node in small.graph.nodes if node.operator.name == "CONV2D")
    assert np.abs(weights).max(axis=(1, 2, 3)).tolist() == [127, 127, 0, 0]
    found = decoded(small, run_each(small, encoded(small, samples)))["y"]
    np.testing.assert_allclose(
        found[..., 2:], np.broadcast_to([2, -1], (8, 6, 2)), atol=small.outputs[0].scale
    )
    assert_sound(small, samples, tmp_path)
