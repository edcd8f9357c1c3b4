"""Every public model gives the same bits on the kernels as by the plain operators."""

import dataclasses

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.values import random_inputs
from npu_sim.ir import Context
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.kernels import isa
from npu_sim.kernels.batch.runner import BatchRunner
from npu_sim.kernels.routine import Routine
from npu_sim.machine.executor import Machine
from tests.kernels.cases import FASTEST, agree, every_instruction_set
from tests.support import shared, shared_names

STANDARD = ("kws_ref_model", "pretrainedResnet_quant", "vww_96_int8", "ad01_int8")
PATTERNS = (
    "corpus/tflite/**/*.tflite",
    "corpus/onnx/*.onnx",
    "corpus/tosa/networks/*/test.tosa",
    "corpus/mission/*/as_1_0.tosa",
    "corpus/mission/*.mlmodelc",
)
CORPUS = [name for pattern in PATTERNS for name in shared_names(pattern)]


def samples_for(graph):
    random = np.random.default_rng(1)
    return [list(random_inputs(graph, random, spread).values()) for spread in (1, 0.3, 0.05)]


def with_every_layer_shown(graph):
    """A classifier's last layer hides most errors."""
    inner = [
        tensor for node in graph.nodes for tensor in node.outputs if tensor.origin and tensor.dtype.bits <= 16
    ]
    return dataclasses.replace(graph, outputs=graph.outputs + inner)


@every_instruction_set
@pytest.mark.parametrize("name", STANDARD)
def test_standard_models_run_wholly_on_the_kernels(name, instruction_set):
    graph = with_every_layer_shown(npu_sim.load(shared(f"corpus/tflite/{name}.tflite")).graph)
    runner, inputs = (
        BatchRunner(graph, None, 1, instruction_set),
        list(map(np.stack, zip(*samples_for(graph), strict=True))),
    )
    assert agree(runner, inputs) == []
    (partition,) = runner.partitions
    assert Routine(partition.builder).run(inputs, 3, Context()) is not None


@pytest.mark.parametrize("name", STANDARD)
def test_standard_models_equal_the_reference_model(name):
    folder = shared(f"corpus/tosa/networks/{name}")
    (given,), (expected,) = (
        list(map(np.load, (folder / part).iterdir())) for part in ("input-0", "expected-0")
    )
    runner = BatchRunner(npu_sim.load(folder / "test.tosa").graph, None, 1, FASTEST)
    np.testing.assert_array_equal(runner.run([given[None]], Context())[0][0], expected)


@pytest.mark.long
@pytest.mark.parametrize("name", CORPUS)
def test_the_whole_corpus(name):
    model = npu_sim.load(shared(name))
    samples, state = samples_for(model.graph), {}
    emulator = npu_sim.Emulator(model, None if "vela" in name else "reference-fp16")
    machine = Machine(emulator.program, FASTEST)
    for sample in samples:
        expected = run_graph(model.graph, sample, Context(), state)
        np.testing.assert_equal(machine.run(sample, Context()), expected)
    if not model.graph.states:
        inputs = list(map(np.stack, zip(*samples, strict=True)))
        agree(BatchRunner(model.graph, None, 2, FASTEST), inputs)
        for each in isa.supported():
            agree(BatchRunner(with_every_layer_shown(model.graph), None, 1, each.name), inputs)
