"""The executor on the tuned kernels: the same bits and hazards, still through the memories."""

import numpy as np
import pytest

import npu_sim
from npu_sim.errors import UnpredictableError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.formats.values import random_inputs
from npu_sim.ir import Context, DType, Layer, ops
from npu_sim.machine.encodings import Encoded, PackedRecords, PackedWeights
from npu_sim.machine.executor import Machine
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.operation import BoundCompute
from npu_sim.machine.program import Compute, Operand, Program
from npu_sim.machine.segment import Segment
from npu_sim.machine.work import Work, WorkKind
from npu_sim.model import Model
from tests.kernels.cases import FASTEST, Case
from tests.kernels.test_kernels import LAYERS
from tests.support import package, shared


@pytest.fixture
def on_kernels(monkeypatch):
    """For each operation in turn, whether the kernels did it."""
    outcomes, run = [], BoundCompute.run_tuned
    monkeypatch.setattr(
        BoundCompute, "run_tuned", lambda *arguments: outcomes.append(run(*arguments)) or outcomes[-1]
    )
    return outcomes


def assert_same_as_plain(program, inputs, datapath=None):
    """An observer keeps a run on the plain operators. Scratch memories must end up alike too."""
    tuned, plain = Machine(program, FASTEST), Machine(program)
    fast, slow = Context(datapath), Context(datapath)
    try:
        expected = plain.run(inputs, slow, lambda executed: None)
    except UnpredictableError:
        with pytest.raises(UnpredictableError):
            tuned.run(inputs, fast)
        return
    np.testing.assert_equal(tuned.run(inputs, fast), expected)
    assert set(fast.hazards) == set(slow.hazards)
    for region in program.regions:
        np.testing.assert_array_equal(tuned.storage.arrays[region], plain.storage.arrays[region])


def drawn(model):
    return list(random_inputs(model.graph, np.random.default_rng(0), 0.3).values())


@pytest.mark.parametrize("name", LAYERS)
def test_random_layers(name):
    for seed in range(3):
        case = Case(seed)
        made = LAYERS[name](case)
        model = Model(case.builder.finish(made if isinstance(made, list) else [made]))
        inputs = [case.values(tensor.shape, tensor.dtype) for tensor in model.graph.inputs]
        datapath = Datapath(accumulator_bits=case.pick(16, 48))
        assert_same_as_plain(npu_sim.Emulator(model, "reference-fp16").program, inputs, datapath)


@pytest.mark.parametrize(
    ("target", "sram"),
    [pytest.param("reference", 16 << 10, marks=pytest.mark.long), ("ethos-u55-128", 2 << 20)],
)
def test_a_tiled_network(target, sram, on_kernels):
    model = npu_sim.load(shared("corpus/tflite/vww_96_int8.tflite"))
    emulator = npu_sim.Emulator(
        model, npu_sim.load_target(target, {"memory.sram.size_bytes": sram}), compiler="npu-sim"
    )
    assert_same_as_plain(emulator.program, drawn(model))
    assert np.mean(on_kernels) > 0.9


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("pretrainedResnet_quant", "ethos-u55-128"),
        ("kws_ref_model", "ethos-u85-256"),
        ("ds_cnn_s_quantized_int16", "ethos-u65-512"),
    ],
)
def test_a_program_from_vela(name, target, on_kernels):
    package("ethosu")
    model = npu_sim.load(shared(f"corpus/tflite/{name}.tflite"))
    nodes = npu_sim.Emulator(model, target, compiler="vela").graph.nodes
    (program,) = (node.operator.program for node in nodes if isinstance(node.operator, Segment))
    assert_same_as_plain(program, [drawn(model)[0].reshape(program.inputs[0].shape)])
    assert np.mean(on_kernels) > 0.6


def test_weights_are_read_when_the_operation_runs(on_kernels):
    scratch, layer = Region("sram", Memory.SRAM, 64), Layer(0, "dense", "CONV2D")
    data, weights = View.dense(scratch, 0, (1, 1, 1, 4), DType.INT8), View.of_bytes(scratch, 16, 4)
    bias, output = View.of_bytes(scratch, 32, 4), View.dense(scratch, 48, (1, 1, 1, 1), DType.INT32)
    command = Compute(
        *(layer, ops.Conv2d(), (Operand(data),), DType.INT32, (), output),
        Work(WorkKind.CONVOLUTION, (1, 1, 1), 4, (1, 1, 1)),
        Encoded((weights,), PackedWeights((1, 1, 1, 4), DType.INT8)),
        Encoded((bias,), PackedRecords(DType.INT32, 4, scaled=False)),
    )
    machine = Machine(Program((scratch,), (command,), (data, weights, bias), (output,)), FASTEST)

    def run(*inputs):
        return machine.run(list(map(np.array, ([[[[1, 2, 3, 4]]]], *inputs))), Context())[0].item()

    assert run([1, 1, 1, 1], [0, 0, 0, 0]) == 10
    assert run([1, 1, 1, 2], [0, 0, 0, 0]) == 14
    assert run([1, 1, 1, 2], [0, 1, 0, 0]) == 270
    assert on_kernels == [True] * 3
