"""Seeded random float graphs: whatever is wired to whatever, the result is sound and close."""

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.kit import activations, floats, normalization
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.tosa.legalize import legalize
from npu_sim.ir import DType, GraphBuilder, ops
from tests.quantizer.support import SCHEMES, encoded, gaussian, output_sqnr, run_each
from tests.quantizer.test_recipes import dense, seeded

STEPS = [
    lambda a, b: dense(a, 8),
    lambda a, b: a + b,
    lambda a, b: a - b * 0.3,
    lambda a, b: a * activations.sigmoid(b),
    lambda a, b: a * a,
    lambda a, b: a * -2 + 1,
    lambda a, b: a * 0.5,
    lambda a, b: a * seeded(a, 8) + seeded(a, 8),
    lambda a, b: a.map(ops.Maximum(), b),
    lambda a, b: a.clamp(-0.5, 3),
    lambda a, b: activations.tanh(a),
    lambda a, b: (a * a + 0.1).map(ops.Sqrt()),
    lambda a, b: a.transpose(1, 0),
    lambda a, b: a.reshape(4, 16).map(ops.Abs()).reshape(8, 8),
    lambda a, b: concatenate([a.narrow(0, 0, 3), b.narrow(0, 3, 5)], 0),
    lambda a, b: a + b.mean([0]),
    lambda a, b: a + b.reduce(ops.ReduceSum, [1]),
    lambda a, b: normalization.rms_normalize(a, [-1], 0.1),
    lambda a, b: floats.softmax(activations.tanh(a)) * 8,
]


def random_model(seed):
    rng, builder = np.random.default_rng(seed), GraphBuilder()
    dtype = (DType.FP32, DType.FP16)[seed % 2]
    made = [Expr(builder, builder.input(name, (8, 8), dtype)) for name in "ab"]
    for _ in range(6):
        made.append(STEPS[rng.integers(len(STEPS))](made[-1], made[rng.integers(len(made))]))
    outputs = dict.fromkeys([made[-1].tensor, made[rng.integers(len(made))].tensor])
    return npu_sim.Model(builder.finish(list(outputs)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.long) for n in range(10, 100))]
)
def test_random_graph(seed, scheme):
    model = random_model(seed)
    samples = gaussian(model, 3, seed)
    small = npu_sim.quantize(model, samples, scheme)
    legalize(small.graph)
    assert [(each.name, each.shape) for each in small.outputs] == [
        (each.name, each.shape) for each in model.outputs
    ]
    assert {each.dtype.name for each in small.outputs} == {scheme.removesuffix("x8")}
    assert output_sqnr(model, small, samples) > {"int8": 15, "int16x8": 30}[scheme]
    run_each(small, encoded(small, {name: 100 * values for name, values in samples.items()}))
