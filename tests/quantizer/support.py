"""Small float models, and what every quantised model must satisfy."""

import numpy as np

import npu_sim
from npu_sim.check.oracles.tosa_ref import TosaReference
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.values import quantize_values
from npu_sim.ir import DType, GraphBuilder
from tests.formats.mil.programs import sqnr_db
from tests.support import package

SCHEMES = ("int8", "int16x8")


def model_of(function, *shapes, dtype=DType.FP32):
    builder = GraphBuilder()
    result = function(
        *(Expr(builder, builder.input(f"x{at}", shape, dtype)) for at, shape in enumerate(shapes))
    )
    builder.rename(result.tensor, "y")
    return npu_sim.Model(builder.finish([result.tensor]))


def gaussian(model, count, seed):
    rng = np.random.default_rng(seed)
    return {each.name: rng.standard_normal((count, *each.shape)).astype(each.dtype) for each in model.inputs}


def encoded(small, reals):
    return {
        t.name: quantize_values(reals[t.name], t, t.name) if t.quantization else reals[t.name]
        for t in small.graph.inputs
    }


def decoded(small, codes):
    return {
        each.name: codes[each.name]
        if each.scale is None
        else (codes[each.name].astype(float) - each.zero_point) * each.scale
        for each in small.outputs
    }


def run_each(model, samples):
    state = {}
    results = [
        npu_sim.evaluate(model, dict(zip(samples, one, strict=True)), state=state)
        for one in zip(*samples.values(), strict=True)
    ]
    return {name: np.stack([each[name] for each in results]) for name in results[0]}


def output_sqnr(model, small, samples):
    """Of the worst output, worked out apart from the quantiser's own report."""
    wanted = run_each(npu_sim.as_float32(model), samples)
    found = decoded(small, run_each(small, encoded(small, samples)))
    return min(sqnr_db(wanted[name], found[name]) for name in wanted)


def kinds(model):
    return [node.operator.name for node in model.graph.nodes]


def host_layers(emulator):
    return [(layer.name, layer.reason) for layer in emulator.estimate().layers if layer.runs_on != "npu"]


def assert_sound(small, samples, folder, target="reference"):
    """It is saved and read back, runs wholly on the NPU, and has the bits of Arm's reference model."""
    package("tosa_tools")
    small.save(folder / "small.tosa")
    saved = npu_sim.load(folder / "small.tosa")
    assert (saved.inputs, saved.outputs) == (small.inputs, small.outputs)
    assert not any(tensor.dtype.is_float for tensor in saved.graph.tensors())
    codes = {name: values[0] for name, values in encoded(small, samples).items()}
    emulator = npu_sim.Emulator(small, target, "npu-sim")
    assert host_layers(emulator) == []
    ours = emulator.run(codes)
    assert emulator.hazards == []
    with TosaReference(saved) as oracle:
        theirs = oracle.run(codes)
    np.testing.assert_equal(ours, {name: theirs[name] for name in ours})
    np.testing.assert_equal(npu_sim.Emulator(small, target).run(codes), ours)
