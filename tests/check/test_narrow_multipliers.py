"""A narrow multiplier costs rounding error and nothing else, on every route."""

import math
from fractions import Fraction

import numpy as np
import pytest

import npu_sim
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.model import evaluate_layers
from tests.support import shared
from tests.vectors.support import CNN

pytestmark = pytest.mark.filterwarnings("ignore::npu_sim.HazardWarning")


def nearest(scale, bits):
    """Among the scales whose multiplier has `bits` bits, sign included."""
    unit = Fraction(2) ** (math.frexp(scale)[1] - bits + 1)
    return math.floor(scale / unit + Fraction(1, 2)) * unit


def results(operator, x, datapath):
    builder = GraphBuilder()
    y = builder.add(operator, builder.input("x", x.shape, DType.from_numpy(x.dtype)), name="y")
    model = npu_sim.Model(builder.finish([y]))
    emulator = npu_sim.Emulator(model, npu_sim.load_target("reference", {"datapath": datapath}), "npu-sim")
    return [
        evaluate_layers(model, {"x": x}, Datapath(**datapath))["y"],
        emulator.run({"x": x})["y"],
        emulator.run({"x": x}, observer=lambda executed: None)["y"],
        emulator.run_batch({"x": x[None]})["y"][0],
    ]


@pytest.mark.parametrize("bits", range(2, 32))
def test_every_route_gives_the_product_with_the_nearest_scale(bits):
    rng, shifts = np.random.default_rng(bits), range(2, 63)
    multipliers = [
        int(rng.choice([2**30, 2**31 - 1, rng.integers(1, 2**31), rng.integers(1, 99)])) for _ in shifts
    ]
    operator = ops.Rescale(dtype=DType.INT32, multiplier=tuple(multipliers), shift=tuple(shifts))
    # TOSA limits a value to half of 2**shift, and the result must fit int32 even after rounding up.
    reach = np.array([2 ** min(shift - 2, 30) for shift in shifts])
    x = rng.integers(-reach, reach, (8, len(shifts))).astype(np.int32)
    scales = [nearest(Fraction(m, 2**shift), bits) for m, shift in zip(multipliers, shifts, strict=True)]
    wanted = [
        [math.floor(int(v) * s + Fraction(1, 2)) for v, s in zip(row, scales, strict=True)] for row in x
    ]
    for found in results(operator, x, {"multiplier_bits": bits}):
        assert found.tolist() == wanted


@pytest.mark.parametrize("real", [1e-12, 3.3e-5, 0.37, 1234.5])
def test_a_float_rules_wide_multiplier_survives_an_integer_rule(real):
    fraction, exponent = math.frexp(real)
    factors = {"multiplier": (int(math.ldexp(fraction, 53)),), "shift": (53 - exponent,)}
    operator = ops.Rescale(dtype=DType.INT32, rounding=Rounding.FLOAT64_AWAY, **factors)
    x = np.random.default_rng(0).integers(-(2**19), 2**19, (4, 32)).astype(np.int32)
    for found in results(operator, x, {"rounding": Rounding.SINGLE}):
        assert np.abs(found - x * real).max() < 1


@pytest.mark.parametrize("compiler", ["npu-sim", "vela"])
@pytest.mark.parametrize("name", [None, "corpus/tflite/pretrainedResnet_quant.tflite"])
def test_a_residual_network_keeps_its_signal_on_16_bits(name, compiler):
    model = npu_sim.load(shared(name) if name else CNN)
    target = npu_sim.load_target("ethos-u55-128", {"datapath.multiplier_bits": 16})
    result = npu_sim.measure_headroom(model, samples=3, target=target, compiler=compiler)
    assert result.outputs[0].difference.sqnr_db > 25
    assert (result.compiler, bool(result.vela_version)) == (compiler, compiler == "vela")
