"""Loading written models, and running them in a runtime inside this process, which is quick."""

import numpy as np

import npu_sim
from npu_sim.check.oracles.tflite_worker import Lite, Micro
from tests.support import package

KERNELS = {"litert-reference": "reference", "litert-optimised": "optimised", "xnnpack": "xnnpack"}


def saved(writer, folder):
    path = folder / "model.tflite"
    path.write_bytes(writer.to_bytes())
    return path


def runtime_for(arithmetic, content, model):
    if arithmetic in KERNELS:
        return Lite(
            content, "ai_edge_litert", KERNELS[arithmetic], [list(info.shape) for info in model.inputs]
        )
    package("tflite_micro")
    return Micro(content, 1 << 21)


def assert_same(ours, theirs):
    """Integers exactly. Floats to float32's precision, since we round a sum once and the runtimes often."""
    assert ours.dtype == theirs.dtype
    if ours.dtype.kind == "f":
        np.testing.assert_allclose(ours, theirs.reshape(ours.shape), rtol=1e-4, atol=2e-5)
    else:
        np.testing.assert_array_equal(ours, theirs.reshape(ours.shape))


def assert_matches_runtime(draw, folder, arithmetic="tflm", *, emulated=False, shapes=None):
    """Over several steps if the model has state. Returns the model."""
    model = npu_sim.load(saved(draw, folder), shapes, arithmetic)
    runtime, state = runtime_for(arithmetic, draw.to_bytes(), model), {}
    emulator = emulated and npu_sim.Emulator(model, "reference")
    for _ in range(4 if model.graph.states else 1):
        inputs = {info.name: draw.values(info.shape, info.dtype) for info in model.inputs}
        expected = runtime.run(list(inputs.values()), draw.model.subgraphs[0].outputs)
        results = emulator.run(inputs) if emulator else npu_sim.evaluate(model, inputs, state=state)
        for ours, theirs in zip(results.values(), expected, strict=True):
            assert_same(ours, theirs)
    return model
