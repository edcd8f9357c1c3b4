"""The `cortex_m` kernels on random calls, against CMSIS-NN's arithmetic written out in plain integers."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from npu_sim.errors import UnsupportedError
from tests.formats.executorch.kernels import Stored, run_kernel


def requantized(values, multiplier, shift):
    """The doubling high multiply rounds ties up, and the shift that follows rounds them away from zero."""
    high = ((values << np.maximum(shift, 0)) * multiplier + (1 << 30)) >> 31
    right = np.maximum(-shift, 0)
    return np.sign(high) * ((np.abs(high) + ((1 << right) >> 1)) >> right)


def finished(sums, multiplier, shift, offset, low=-128, high=127):
    return np.clip(requantized(sums, multiplier, shift) + offset, low, high).astype(np.int8)


def codes(random, *shape):
    return random.integers(-128, 128, shape).astype(np.int8)


def offsets(random, count):
    return random.integers(-127, 128, count).tolist()


def factors(random, least, greatest, count=None):
    """A multiplier and a shift. A third of the multipliers are one half, which makes ties common."""
    multiplier = (1 << 30) + random.integers(0, 1 << 30, count) * (random.random(count) > 1 / 3)
    pair = multiplier, random.integers(least, greatest + 1, count)
    return [each.astype(np.int32) if count else int(each) for each in pair]


def windows(x, kernel, stride, padding, dilation, fill, extra=(0, 0)):
    pad = [(0, 0), (0, 0), *((edge, edge + more) for edge, more in zip(padding, extra, strict=True))]
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    view = sliding_window_view(np.pad(x, pad, constant_values=fill), reach, (2, 3))
    return view[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def geometry(random):
    kernel = random.integers(1, 4, 2)
    padding = random.integers(0, kernel // 2 + 1)
    return kernel.tolist(), random.integers(1, 4, 2).tolist(), padding.tolist()


def add(random):
    a, b = codes(random, 1, 8, 9, 7), codes(random, 1, 8, *[(9, 7), (1, 1)][random.integers(2)])
    a_zero, b_zero, zero = offsets(random, 3)
    first, second, last = factors(random, -4, 0), factors(random, -24, 0), factors(random, -20, -18)
    sums = requantized((a.astype(int) - a_zero) << 20, *first)
    sums = sums + requantized((b.astype(int) - b_zero) << 20, *second)
    arguments = [a, a_zero, *first, b, b_zero, *second, zero, *last, -120, 125]
    return "quantized_add", arguments, finished(sums, *last, zero, -120, 125)


def mul(random):
    a, b, last = codes(random, 5, 99), codes(random, 5, 99), factors(random, -9, 1)
    a_zero, b_zero, zero = offsets(random, 3)
    products = (a.astype(int) - a_zero) * (b.astype(int) - b_zero)
    return "quantized_mul", [a, a_zero, b, b_zero, zero, *last], finished(products, *last, zero)


def div(random):
    a, b, (a_zero, b_zero, zero) = codes(random, 999), codes(random, 999), offsets(random, 3)
    dividend, divisor = a.astype(np.float32) - a_zero, b.astype(np.float32) - b_zero
    steps = (dividend / np.where(divisor == 0, np.inf, divisor) * np.float32(7)).astype(float)
    expected = np.clip(np.trunc(steps + np.copysign(0.5, steps)) + zero, -128, 127).astype(np.int8)
    return "quantized_div", [a, a_zero, b, b_zero, zero, 7.0], expected


def linear(random):
    x, weights, last = codes(random, 2, 3, 19), codes(random, 11, 19), factors(random, -11, -7)
    bias, (input_offset, weight_offset, offset) = random.integers(-999, 999, 11), offsets(random, 3)
    moved = weights.astype(int) + weight_offset
    terms = [Stored(bias.astype(np.int32)), None]
    if random.integers(2):
        terms = [None, Stored((bias + input_offset * moved.sum(1)).astype(np.int32))]
    arguments = [x, Stored(weights), *terms, input_offset, weight_offset, offset, last[:1], last[1:], 99, -99]
    sums = (x.astype(int) + input_offset) @ moved.T + bias
    return "quantized_linear", arguments, finished(sums, *last, offset, -99, 99)


def batch_matmul(random):
    a, b, last = codes(random, 2, 5, 9), codes(random, 2, 7, 9), factors(random, -11, -7)
    a_offset, b_offset, offset = offsets(random, 3)
    sums = (a.astype(int) + a_offset) @ (b.astype(int) + b_offset).transpose(0, 2, 1)
    return "quantized_batch_matmul", [a, a_offset, b, b_offset, offset, *last], finished(sums, *last, offset)


def weighted(kind, random, x, weights, shape, input_offset, sums):
    """The rest of a convolution's call. `sums` is channels-last."""
    bias, last = random.integers(-999, 999, 8).astype(np.int32), factors(random, -10, -6, 8)
    (offset,) = offsets(random, 1)
    arguments = [
        x,
        Stored(weights),
        Stored(bias),
        *shape,
        input_offset,
        offset,
        *map(Stored, last),
        -110,
        127,
    ]
    return kind, arguments, finished(sums + bias, *last, offset, -110).transpose(0, 3, 1, 2)


def convolution(random):
    (kernel, stride, padding), dilation = geometry(random), random.integers(1, 3, 2).tolist()
    groups, (input_offset,) = random.choice([1, 1, 2]), offsets(random, 1)
    x, weights = codes(random, 1, 4, 9, 8), codes(random, 8, *kernel, 4 // groups)
    seen = windows(x.astype(int) + input_offset, kernel, stride, padding, dilation, 0)
    parts = zip(np.split(seen, groups, 1), np.split(weights, groups), strict=True)
    sums = np.concatenate([np.einsum("nchwij,oijc->nhwo", *part) for part in parts], -1)
    return weighted("quantized_conv2d", random, x, weights, [stride, padding, dilation], input_offset, sums)


def depthwise(random):
    (kernel, stride, padding), dilation = geometry(random), random.integers(1, 3, 2).tolist()
    copies, (input_offset,) = int(random.choice([1, 2, 8])), offsets(random, 1)
    x, weights = codes(random, 1, 8 // copies, 9, 8), codes(random, 1, *kernel, 8)
    seen = windows(x.astype(int) + input_offset, kernel, stride, padding, dilation, 0).repeat(copies, 1)
    shape, sums = [stride, padding, dilation, copies], np.einsum("nchwij,ijc->nhwc", seen, weights[0])
    return weighted("quantized_depthwise_conv2d", random, x, weights, shape, input_offset, sums)


def transposed(random):
    (kernel, stride, padding), (input_offset,) = geometry(random), offsets(random, 1)
    depth = random.choice([3, 20])
    x, weights = codes(random, 1, depth, 5, 5), codes(random, 8, *kernel, depth)
    sums = np.zeros((1, 4 * stride[0] + kernel[0], 4 * stride[1] + kernel[1], 8), int)
    for i, j in np.ndindex(*kernel):
        reached = sums[:, i :: stride[0], j :: stride[1]][:, :5, :5]
        reached += np.einsum("nchw,oc->nhwo", x.astype(int) + input_offset, weights[:, i, j])
    sums = sums[:, padding[0] : -padding[0] or None, padding[1] : -padding[1] or None]
    shape = [stride, padding, [0, 0], [1, 1]]
    return weighted("quantized_transpose_conv2d", random, x, weights, shape, input_offset, sums)


def average_pool(random):
    x, (kernel, stride, padding) = codes(random, 1, 5, 9, 8), geometry(random)
    ceil_mode = stride == [2, 2] and min(kernel) > 2
    seen = windows(x.astype(float), kernel, stride, padding, (1, 1), np.nan, (ceil_mode, ceil_mode))
    means = np.nanmean(seen, (4, 5))
    arguments = [x, kernel, stride, padding, ceil_mode, 17, 1 << 30, 1, Stored(np.zeros(0, np.uint8))]
    return "quantized_avg_pool2d", arguments, np.trunc(means + np.copysign(0.5, means)).astype(np.int8)


def max_pool(random):
    x, (kernel, stride, padding) = codes(random, 1, 5, 9, 8), geometry(random)
    expected = windows(x, kernel, stride, padding, (1, 1), -128).max((4, 5)).clip(-9, 120)
    return "quantized_max_pool2d", [x, kernel, stride, padding, [1, 1], False, 3, 3, -9, 120], expected


def activation(random):
    x, table = codes(random, 300), codes(random, 256)
    return "quantized_activation", [x, Stored(table)], table[x.astype(int) + 128]


def pad(random):
    x, before, after = codes(random, 1, 3, 4, 5), [0, 1, 2, 0], [0, 2, 3, 1]
    order = [0, 3, 1, 2] if random.integers(2) else range(4)
    expected = np.pad(x, [(before[axis], after[axis]) for axis in order], constant_values=-7)
    return "pad", [x, before, after, -7], expected


def maximum(random):
    a, b = codes(random, 4, 5), codes(random, 4, 1)
    return "maximum", [a, b], np.maximum(a, b)


CALLS = [add, mul, div, linear, batch_matmul, convolution, depthwise, transposed, average_pool, max_pool]
CALLS += [activation, pad, maximum]


@pytest.mark.parametrize("call", CALLS)
def test_a_kernel_gives_the_bits_of_cmsis_nn(call):
    for seed in range(20):
        name, arguments, expected = call(np.random.default_rng(seed))
        (found,) = run_kernel(f"cortex_m::{name}.out", arguments, [expected])
        np.testing.assert_array_equal(found, expected, f"seed {seed}", strict=True)


def test_softmax_is_the_real_one_to_within_a_step():
    x = codes(np.random.default_rng(0), 40, 10)
    # A multiplier of 0.75 with a shift of 22 takes codes at a scale of 3/64 to Q5.26.
    (found,) = run_kernel("cortex_m::softmax.out", [x, -1, 0, -128, 3 << 29, 22, -496], [x])
    powers = np.exp(x * (3 / 64))
    assert np.abs(found - np.minimum(256 * powers / powers.sum(1, keepdims=True) - 128, 127)).max() < 1


def test_softmax_with_another_cut_off_is_refused():
    x = np.zeros((1, 4), np.int8)
    with pytest.raises(UnsupportedError, match="diff_min must be -496"):
        run_kernel("cortex_m::softmax.out", [x, -1, 0, -128, 3 << 29, 22, -9], [x])
