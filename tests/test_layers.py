"""Layers stated by hand give one result on every route, and what a stage cannot hold is refused."""

import numpy as np
import pytest

import npu_sim
from npu_sim import Emulator, InputError, LayerBuilder, LookupTable, ModelError, TargetError, evaluate
from npu_sim.ir import DType, GraphBuilder, ops

pytestmark = pytest.mark.filterwarnings("ignore::npu_sim.HazardWarning")

SHAPE = (1, 4, 4, 8)
TABLE = LookupTable(range(257))


def random_inputs(model, rng, *batch):
    return {each.name: rng.integers(-128, 128, (*batch, *each.shape), each.dtype) for each in model.inputs}


def assert_all_routes_agree(model, target, rng):
    batch, emulator = random_inputs(model, rng, 2), Emulator(model, target)
    samples = [{name: values[at] for name, values in batch.items()} for at in range(2)]
    expected = [evaluate(model, sample, target.datapath)["y"] for sample in samples]
    np.testing.assert_array_equal([emulator.run(sample)["y"] for sample in samples], expected)
    np.testing.assert_array_equal(emulator.run_batch(batch)["y"], expected)
    assert {layer.runs_on for layer in emulator.estimate().layers} == {"npu"}
    assert len(np.unique(expected)) > 2


def test_a_layer_worked_by_hand():
    layer = LayerBuilder("nvdla-small", (1, 1, 2, 1), "int8")
    layer.convolve([[[[3], [5]]], [[[-1], [2]]]], pad=(0, 0, 1, 0), pad_value=10)  # 35, -8; -7, -5
    layer.stage("acc", shift=1)  # 18, -4; -4, -3
    layer.stage("bs_alu", operand=[1, -1], shift=2)  # 22, -8; 0, -7
    layer.stage("bn_mul", function="prelu", operand=3, shift=2)  # 22, -6; 0, -5
    layer.stage("cvt", dtype="int8", offset=-1, scale=6)
    y = Emulator(layer.model(), "nvdla-small").run({"x": np.int8([1, -2]).reshape(1, 1, 2, 1)})["y"]
    assert y.tolist() == [[[[127, -30], [6, -24]]]]


def test_a_bypassed_stage_still_saturates():
    layer = LayerBuilder("nvdla-full", (1, 1, 1, 1), "int16").stage("bs_alu", operand=32767, shift=17)
    layer.stage("cvt", dtype="int16", offset=2**31 - 1)
    assert evaluate(layer.model(), {"x": np.full((1, 1, 1, 1), 5, np.int16)})["y"].item() == 0


@pytest.mark.parametrize("seed", range(12))
def test_a_layer_too_large_for_the_buffer_keeps_its_bits(seed):
    """An accumulator of 17 bits saturates often, so a sum that was split or reordered would show."""
    rng = np.random.default_rng(seed)
    settings = {"memory.sram.size_bytes": 4096, "datapath.accumulator_bits": (17, 34)[seed % 2]}
    target = npu_sim.load_target("nvdla-small", settings)
    height, width, channels, kernels = rng.integers((12, 9, 17, 9), (20, 14, 25, 30))
    layer = LayerBuilder(target, (1, height, width, channels), "int8")
    layer.convolve(
        rng.integers(-128, 128, (kernels, 3, 2, channels)),
        stride=rng.integers(1, 3, 2),
        pad=rng.integers(0, 2, 4),
        pad_value=rng.integers(-128, 128),
    )
    layer.stage("acc", shift=2).stage("bs_alu", operand=rng.integers(-999, 999, kernels))
    layer.stage("bs_mul", operand=rng.integers(-128, 128, layer.shape[seed % 3 and 3 :]), shift=10)
    layer.stage("bn_alu", operand=("residual", "int8"), shift=3).stage("cvt", dtype="int8", shift=5)
    if function := (None, "average", "max", "min")[seed % 4]:
        layer.stage("pool", function=function, kernel=(3, 2), stride=(2, 2), pad=(1, 1, 0, 1), pad_value=-5)
    assert_all_routes_agree(layer.model(), target, rng)


def test_an_operator_has_the_accumulator_of_its_own_engine():
    settings = {
        "datapath.accumulator_bits": 9,
        "datapath.overflow": "saturate",
        "engine.pool.kind": "pooling",
        "engine.pool.datapath.accumulator_bits": 32,
    }
    target, builder = npu_sim.load_target("reference", settings), GraphBuilder()
    pooled = builder.add(ops.AvgPool2d(kernel=(4, 4)), builder.input("x", (1, 8, 8, 8), DType.INT8), name="y")
    model, rng = npu_sim.Model(builder.finish([pooled])), np.random.default_rng(0)
    assert_all_routes_agree(model, target, rng)
    inputs = random_inputs(model, rng)
    np.testing.assert_array_equal(Emulator(model, target).run(inputs)["y"], evaluate(model, inputs)["y"])


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("acc", {"shift": 32}, "stage 'acc' holds a shift from 0 to 31, not 32"),
        ("acc", {"shift": 1.5}, "shift must be whole"),
        ("acc", {"shift": [1, 2]}, "shift must be whole"),
        ("acc", {"scale": 2}, "stage 'acc' has no setting 'scale', only: shift"),
        ("bs_alu", {"operand": 32768}, "stage 'bs_alu' holds an operand from -32768 to 32767"),
        ("bs_alu", {"operand": [40000] * 8}, "bs_alu_operand must be from -32768 to 32767, not 40000"),
        ("bs_alu", {"operand": [0.5] * 8}, "bs_alu_operand must be integers"),
        ("bs_alu", {"operand": [1] * 7}, "stage 'bs_alu' needs an operand for each channel or element"),
        ("bs_alu", {"operand": ("r", "int32")}, "stage 'bs_alu' holds operands of 16 bits"),
        ("bs_alu", {"function": "prelu"}, "stage 'bs_alu' has no function 'prelu'"),
        ("bs_mul", {"operand": [1] * 8, "conversion": (0, 1, 0)}, "stage 'bs_mul' has no converter"),
        ("cvt", {}, "stage 'cvt' needs 'dtype'"),
        ("cvt", {"dtype": "int16"}, "stage 'cvt' cannot give int16"),
        ("cvt", {"dtype": "int8", "scale": 1 << 15}, "stage 'cvt' holds a scale from"),
        ("lut", {"tables": [LookupTable(range(9))]}, "stage 'lut' needs 257 entries, not 9"),
        ("lut", {"tables": [TABLE, TABLE]}, "stage 'lut' holds a number of tables from 1 to 1"),
        ("lut", {"tables": TABLE}, "tables must be a list of LookupTables"),
        ("lut", {"tables": [LookupTable(range(257), first_exponent=0)]}, "by the exponent"),
        ("pool", {"kernel": 2}, "kernel must be a list of whole numbers"),
        ("pool", {"kernel": (2, 2), "pad_value": 128}, "pad_value 128 does not fit int8"),
        ("pool", {"kernel": (2, 2), "reciprocals": (1, 1 << 17)}, "stage 'pool' holds a reciprocal from"),
    ],
)
def test_what_a_stage_cannot_hold_is_refused_by_name(name, settings, message):
    with pytest.raises(ModelError, match=message):
        LayerBuilder("nvdla-small", SHAPE, "int8").stage(name, **settings)


def test_stages_come_in_their_order_and_a_refusal_changes_nothing():
    layer = LayerBuilder("nvdla-small", SHAPE, "int8").stage("bn_mul", operand=2)
    model = layer.model()
    with pytest.raises(ModelError, match="no stage 'bs_alu' lies ahead, only: bn_relu, cvt, pool"):
        layer.stage("bs_alu", operand=1)
    with pytest.raises(InputError, match="has no stage 'bias'"):
        layer.stage("bias")
    with pytest.raises(InputError, match="must be a layer's first step"):
        layer.convolve(np.ones((1, 1, 1, 8), int))
    assert layer.model() is model
    assert [stage.name for stage in layer.stages] == ["bn_relu", "cvt", "pool"]


def test_a_type_that_the_target_lacks_is_refused():
    with pytest.raises(InputError, match="nvdla-small reads int8, not int16"):
        LayerBuilder("nvdla-small", SHAPE, "int16").stage("bs_relu")


def test_a_target_without_stages_is_refused():
    with pytest.raises(TargetError, match=r"lists no datapath\.stages"):
        LayerBuilder("reference", SHAPE, "int8")
