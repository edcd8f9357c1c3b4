"""Graphs with branches and loops. Every body takes an int32 counter and a feature map."""

import numpy as np

import npu_sim
from npu_sim.ir import DType, GraphBuilder, ops

SHAPE = (1, 4, 4, 8)


def graph(make):
    builder = GraphBuilder("body")
    return builder.finish(
        make(builder, builder.input("i", (1,), DType.INT32), builder.input("x", SHAPE, DType.INT8))
    )


def number(b, value):
    return b.constant([value], DType.INT32)


def work(b, x, kernel=1):
    """A convolution whose results neither die out nor saturate."""
    weights = np.random.default_rng(kernel).integers(-90, 91, (8, kernel, kernel, 8))
    operator = ops.Conv2d(pad=(kernel // 2,) * 4)
    sums = b.add(operator, x, b.constant(weights, DType.INT8), b.constant(np.arange(8) * 900, DType.INT32))
    return b.add(ops.Rescale(dtype=DType.INT8, multiplier=((1 << 30) // kernel,), shift=(37,)), sums)


def macs(kernel=1):
    return np.prod(SHAPE) * 8 * kernel**2


def loop(b, start, x, bound, step=lambda b, i, x: work(b, x), stride=1):
    """`for (i = start; i < bound; i += stride) x = step(i, x)`. Gives `i` and `x`."""
    condition = graph(lambda b, i, x: [b.add(ops.Greater(), number(b, bound), i)])
    body = graph(lambda b, i, x: [b.add(ops.Add(), i, number(b, stride)), step(b, i, x)])
    return b.add_node(ops.WhileLoop(condition, body), [start, x])


def branch(b, condition, i, x, then, otherwise):
    sides = [graph(lambda b, i, x, side=side: [side(b, i, x)]) for side in (then, otherwise)]
    return b.add_node(ops.CondIf(*sides), [condition, i, x])[0]


def counted(b, start, x, bound, **details):
    return loop(b, number(b, start), x, bound, **details)[1]


def on_sign(b, i, x, then, otherwise):
    return branch(b, b.add(ops.Greater(), i, number(b, 0)), i, x, then, otherwise)


# Each is a function of the builder and the inputs `i` and `x`.
MODELS = {
    "constant": lambda b, i, x: counted(b, 0, x, 7),
    "strided": lambda b, i, x: counted(b, -5, x, 6, stride=3),
    "never": lambda b, i, x: counted(b, 3, work(b, x), 3),
    "nested": lambda b, i, x: counted(b, 0, x, 4, step=lambda b, i, x: counted(b, 0, x, 3)),
    "triangular": lambda b, i, x: counted(b, 0, x, 4, step=lambda b, i, x: loop(b, i, x, 5)[1]),
    "continued": lambda b, i, x: loop(b, *loop(b, number(b, 0), x, 3), 8)[1],
    "first_turn_differs": lambda b, i, x: counted(
        b,
        0,
        x,
        4,
        step=lambda b, i, x: on_sign(
            b, i, x, lambda b, i, x: counted(b, 0, x, 2), lambda b, i, x: work(b, x)
        ),
    ),
    "on_data": lambda b, i, x: loop(b, i, x, 5)[1],
    "constant_in_data": lambda b, i, x: loop(b, i, x, 5, step=lambda b, i, x: counted(b, 0, x, 3))[1],
    "branch": lambda b, i, x: on_sign(b, i, x, lambda b, i, x: work(b, x, 3), lambda b, i, x: work(b, x)),
    "loop_in_branch": lambda b, i, x: on_sign(
        b, i, x, lambda b, i, x: work(b, x, 3), lambda b, i, x: counted(b, 0, x, 40)
    ),
}


def model(make):
    def main(b, i, x):
        # Vela drops an input that nothing reads.
        return [make(b, i, x), b.add(ops.Add(), i, number(b, 1))]

    return npu_sim.Model(graph(main))


def random_model(seed):
    """Loops and branches, nested up to three deep, whose counts follow from constants."""
    rng = np.random.default_rng(seed)

    def step(depth):
        kind, start, bound, kernel = (
            rng.integers(4 if depth else 2),
            *rng.integers(-1, 4, 2),
            rng.choice([1, 3]),
        )
        if kind == 0:
            return lambda b, i, x: work(b, x, int(kernel))
        if kind == 1 and not depth:
            return lambda b, i, x: b.add(ops.Reverse(1), work(b, x))
        first, second, from_outer = step(depth - 1), step(depth - 1), rng.integers(2)
        if kind == 1:
            return lambda b, i, x: second(b, i, first(b, i, x))
        if kind == 2:
            # A branch without a loop in it would be timed as its dearer side, whatever its condition.
            return lambda b, i, x: on_sign(b, i, x, first, lambda b, i, x: counted(b, 0, x, 1, step=second))
        return lambda b, i, x: loop(b, i if from_outer else number(b, start), x, bound, step=first)[1]

    inner = step(2)
    return model(lambda b, i, x: counted(b, -1, x, 3, step=inner))


def samples(*counters):
    rng = np.random.default_rng(0)
    return [{"i": np.array([i], np.int32), "x": rng.integers(-128, 128, SHAPE, np.int8)} for i in counters]
