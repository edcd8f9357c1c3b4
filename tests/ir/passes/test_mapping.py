"""The mapping of models onto stages. The model's own arithmetic is the reference throughout."""

from dataclasses import replace

import numpy as np
import pytest

import npu_sim
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.difference import Difference
from npu_sim.fixedpoint.stages import PipelineStage as Stage
from npu_sim.formats.datasets import dataset_for
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.ir.passes.mapping.mapper import map_to_stages
from npu_sim.model import Model, evaluate_layers
from npu_sim.target.loader import load_target
from tests.support import shared

SMALL, FULL = (load_target(name).datapath for name in ("nvdla-small", "nvdla-full"))
RESNET = "corpus/tflite/pretrainedResnet_quant.tflite"


def rescale(builder, value, scales, dtype, **zero_points):
    bits = 15 if value.dtype is DType.INT48 else 31
    fractions, exponents = np.frexp(np.atleast_1d(scales))
    multiplier, shift = (fractions * 2**bits).astype(int).tolist(), (bits - exponents).tolist()
    operator = ops.Rescale(
        dtype=dtype, multiplier=tuple(multiplier), shift=tuple(shift), scale32=bits == 31, **zero_points
    )
    return builder.add(operator, value)


def convolve(builder, x, rng, *, depthwise=False, output_zp=5, spread=8.0, dead=False):
    """Its results have a deviation of at most a sixth of their range, and so seldom saturate."""
    is_wide, channels = x.dtype is DType.INT16, x.shape[-1]
    weights = rng.integers(-127, 128, (3, 3, channels, 1) if depthwise else (channels, 3, 3, channels))
    scales = 0.25 / (74 * 3 * (1 if depthwise else channels**0.5)) / spread ** rng.random(channels)
    bias = rng.uniform(-0.1, 0.1, channels) * x.dtype.range[1] / scales
    if dead:
        scales[0], bias[0] = 2e-8 / 64, 2**30
    kind = ops.DepthwiseConv2d if depthwise else ops.Conv2d
    with builder.layer("conv", "CONV"):
        sums = builder.add(
            kind(pad=(1, 1, 1, 1), input_zp=0 if is_wide else -9),
            x,
            builder.constant(weights, DType.INT8),
            builder.constant(bias, DType.INT48 if is_wide else DType.INT32),
        )
        return rescale(builder, sums, scales, x.dtype, output_zp=0 if is_wide else output_zp)


def combine(builder, operator, first, second, zero_points=(5, -9)):
    is_product, is_wide = isinstance(operator, ops.Mul), first.dtype is DType.INT16
    with builder.layer("combine", operator.name):
        gains = (1, 1) if is_product else (700.0, 311.0)
        wide = [
            rescale(builder, each, gain, DType.INT32, input_zp=0 if is_wide else zero_point)
            for each, gain, zero_point in zip((first, second), gains, zero_points, strict=True)
        ]
        scale = 0.9 / first.dtype.range[1] if is_product else 1 / 1000
        return rescale(
            builder, builder.add(operator, *wide), scale, first.dtype, output_zp=0 if is_wide else 3
        )


def tanh(builder, x):
    limit = x.dtype.range[1]
    codes = np.linspace(-1, 1, 256 if x.dtype is DType.INT8 else 513)
    found = builder.add(ops.Table(tuple(np.rint(np.tanh(3 * codes) * limit).astype(int).tolist())), x)
    return found if x.dtype is DType.INT8 else rescale(builder, found, 1 / 128, x.dtype)


def mean(builder, x):
    total = builder.add(ops.ReduceSum(2), builder.add(ops.ReduceSum(1), rescale(builder, x, 1, DType.INT32)))
    return rescale(builder, total, 0.9 / 36, x.dtype)


def matmul(builder, x, rng):
    rows, weights = builder.add(ops.Reshape((1, 36, 8)), x), rng.integers(*x.dtype.range, (1, 8, 5))
    sums = builder.add(ops.MatMul(a_zp=7), rows, builder.constant(weights, x.dtype))
    return rescale(builder, sums, 0.25 / x.dtype.range[1], x.dtype, output_zp=-20)


LAYERS = {
    "convolution": lambda b, x, y, rng: convolve(b, x, rng),
    "depthwise": lambda b, x, y, rng: convolve(b, x, rng, depthwise=True),
    "dead channel": lambda b, x, y, rng: convolve(b, x, rng, dead=True),
    "clamped": lambda b, x, y, rng: b.add(ops.Clamp(-7, 20), convolve(b, x, rng)),
    "residual": lambda b, x, y, rng: combine(b, ops.Add(), convolve(b, x, rng), y),
    "residual after a ReLU": lambda b, x, y, rng: combine(
        b, ops.Add(), convolve(b, x, rng, output_zp=-128), y, (-128, -9)
    ),
    "clamped residual": lambda b, x, y, rng: b.add(
        ops.Clamp(3, 60), combine(b, ops.Add(), convolve(b, x, rng), y)
    ),
    "gate": lambda b, x, y, rng: combine(b, ops.Mul(), convolve(b, x, rng), y, (5, 0)),
    "add": lambda b, x, y, rng: combine(b, ops.Add(), x, y),
    "add a constant": lambda b, x, y, rng: combine(
        b, ops.Add(), x, b.constant(rng.integers(-99, 99, x.shape), x.dtype)
    ),
    "subtract": lambda b, x, y, rng: combine(b, ops.Sub(), x, y),
    "multiply": lambda b, x, y, rng: combine(b, ops.Mul(), x, y, (5, -128)),
    "requantise": lambda b, x, y, rng: rescale(b, x, 0.37, x.dtype),
    "table": lambda b, x, y, rng: tanh(b, x),
    "average": lambda b, x, y, rng: b.add(ops.AvgPool2d(kernel=(3, 3), stride=(3, 3)), x),
    "maximum": lambda b, x, y, rng: b.add(ops.MaxPool2d(kernel=(3, 3), pad=(1, 1, 1, 1)), x),
    "mean": lambda b, x, y, rng: mean(b, x),
    "matmul": lambda b, x, y, rng: matmul(b, x, rng),
}


def model_of(layer, dtype=DType.INT8, seed=0):
    builder = GraphBuilder()
    x, y = (builder.input(name, (1, 6, 6, 8), dtype) for name in "xy")
    build = LAYERS.get(layer, layer)
    return Model(builder.finish([build(builder, x, y, np.random.default_rng(seed))]))


def sample_for(model, seed=0):
    return next(iter(dataset_for(model.graph, None, 1, seed)))


def errors_of(model, datapath):
    (ours,), (own,) = (npu_sim.evaluate(model, sample_for(model), each).values() for each in (datapath, None))
    return ours.astype(int) - own


def host_reasons(model, datapath):
    return {node.host_reason for node in map_to_stages(model.graph, datapath).graph.nodes} - {None}


def writes(model, datapath):
    nodes = map_to_stages(model.graph, datapath).graph.nodes
    return sum(isinstance(node.operator, ops.StageConvert) for node in nodes)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("target", ["nvdla-small", "nvdla-full"])
def test_an_int8_layer_is_within_one_lsb_and_every_route_gives_its_bits(layer, target):
    model = model_of(layer)
    emulator, sample = npu_sim.Emulator(model, target), sample_for(model)
    assert not host_reasons(model, emulator.target.datapath)
    assert np.abs(errors_of(model, emulator.target.datapath)).max() <= 1
    ((name, wanted),) = npu_sim.evaluate(model, sample, emulator.target.datapath).items()
    np.testing.assert_array_equal(emulator.run(sample)[name], wanted)
    batch = {key: np.stack([value, value]) for key, value in sample.items()}
    np.testing.assert_array_equal(emulator.run_batch(batch)[name][1], wanted)


@pytest.mark.parametrize(
    "layer", ["convolution", "residual", "add", "subtract", "multiply", "table", "mean", "matmul"]
)
def test_an_int16_layer_is_within_two_lsb_or_on_the_host_where_the_stages_are_narrow(layer):
    model = model_of(layer, DType.INT16)
    assert not host_reasons(model, FULL)
    assert np.abs(errors_of(model, FULL)).max() <= 2
    assert host_reasons(model, SMALL)
    assert not errors_of(model, SMALL).any()


def random_datapath(rng):
    def stage(at, kind):
        options = {"bits": int(rng.choice([20, 24, 32, 40]))}
        if kind != "relu":
            options["max_shift"] = int(rng.choice([0, 15, 31, 63], p=[0.1, 0.2, 0.4, 0.3]))
            options["rounding"] = str(rng.choice(["single", "truncate", "half-away", "half-even"]))
        if kind in ("alu", "multiply", "convert"):
            options["operand_bits"] = int(rng.choice([8, 12, 16, 32]))
        if kind in ("alu", "multiply") and rng.random() < 0.3:
            options["granularity"] = [("layer",), ("channel",), ("layer", "channel")][rng.integers(3)]
        if kind == "convert":
            options["offset_bits"] = int(rng.choice([0, 16, 32]))
        if kind == "table":
            options["entries"] = (int(rng.choice([33, 256, 257])),)
        return Stage(f"s{at}", kind, **options)

    kinds = ["shift", "alu", "alu", "alu", "multiply", "multiply", "multiply", "relu", "convert", "table"]
    chosen = rng.choice(kinds, rng.integers(1, 8))
    return Datapath(stages=tuple(stage(at, str(kind)) for at, kind in enumerate(chosen)))


@pytest.mark.parametrize("seed", range(12))
def test_any_list_of_stages_gives_a_close_result_or_leaves_the_layer_to_the_host(seed):
    rng = np.random.default_rng(seed)
    datapath = random_datapath(rng)
    for layer in rng.choice(list(LAYERS), 4, replace=False):
        errors = errors_of(model_of(layer, seed=seed), datapath)
        assert np.sqrt(np.mean(errors**2)) < 2, layer


@pytest.mark.parametrize(
    "stages",
    [
        [Stage("bias", "alu", operand_bits=32), Stage("scale", "multiply"), Stage("zero", "alu", bits=8)],
        [Stage("scale", "multiply"), Stage("bias", "alu", operand_bits=32), Stage("round", "shift")],
        [Stage("bias", "alu"), Stage("scale", "multiply"), Stage("out", "convert", rounding="truncate")],
        [
            Stage("drop", "shift", bits=16),
            Stage("bias", "alu", bits=16),
            Stage("scale", "multiply"),
            Stage("zero", "alu"),
        ],
    ],
)
def test_usual_pipelines_round_nearly_every_result_as_the_model_does(stages):
    model, datapath = model_of("convolution"), Datapath(stages=tuple(stages))
    errors = errors_of(model, datapath)
    assert not host_reasons(model, datapath)
    assert np.abs(errors).max() <= 1
    assert np.count_nonzero(errors) < 0.04 * errors.size


def test_scales_go_into_the_weights_if_no_stage_multiplies_each_channel():
    model, datapath = (
        model_of("convolution"),
        Datapath(stages=(Stage("bias", "alu"), Stage("out", "convert"))),
    )
    (losses,) = map_to_stages(model.graph, datapath).losses.values()
    assert "no stage has a multiplier for each channel" in losses["weights"]
    assert np.abs(errors_of(model, datapath)).max() <= 1


def test_two_narrow_multipliers_share_scales_that_one_cannot_hold():
    def build(builder, x, y, rng):
        return convolve(builder, x, rng, spread=200)

    bias, out, model = Stage("bias", "alu", operand_bits=32), Stage("out", "convert"), model_of(build)
    first = Stage("first", "multiply", operand_bits=6)
    one, two = (Datapath(stages=(bias, first, *more, out)) for more in ((), (replace(first, name="second"),)))
    assert not host_reasons(model, two)
    assert np.abs(errors_of(model, two)).max() <= 1
    assert host_reasons(model, one) or np.abs(errors_of(model, one)).max() > 1


def test_a_residual_fuses_unless_the_convolution_has_an_activation():
    assert [writes(model_of(layer), SMALL) for layer in ("residual", "gate", "residual after a ReLU")] == [
        1,
        1,
        2,
    ]


def test_a_requantisation_keeps_the_models_ties():
    assert not errors_of(model_of(lambda b, x, y, rng: rescale(b, x, 0.5, x.dtype)), SMALL).any()


def test_a_reciprocal_cancels_the_second_rounding_of_an_average():
    model = model_of(lambda b, x, y, rng: b.add(ops.AvgPool2d(kernel=(2, 2)), x))
    assert not host_reasons(model, SMALL)
    assert not errors_of(model, SMALL).any()


def test_a_padded_average_goes_to_the_host_and_keeps_its_bits():
    model = model_of(lambda b, x, y, rng: b.add(ops.AvgPool2d(kernel=(3, 3), pad=(1, 1, 1, 1)), x))
    assert "border" in host_reasons(model, SMALL).pop()
    assert not errors_of(model, SMALL).any()


def test_a_layer_on_the_host_ignores_the_arrays_accumulator():
    model = model_of("convolution")
    datapath = Datapath(accumulator_bits=8, stages=(Stage("relu", "relu"),))
    assert host_reasons(model, datapath)
    assert not errors_of(model, datapath).any()


def test_the_estimate_says_that_a_dense_depthwise_layer_is_not_validated():
    notes = npu_sim.Emulator(model_of("depthwise"), "nvdla-small").estimate().notes
    assert any("dense convolutions" in note and "not validated" in note for note in notes)


@pytest.mark.parametrize("target", ["nvdla-small", "nvdla-small-256"])
def test_resnet_keeps_its_logits(target):
    model = npu_sim.load(shared(RESNET))
    emulator, difference = npu_sim.Emulator(model, target), Difference()
    logits = next(node for node in model.graph.nodes if node.layer.kind == "SOFTMAX").inputs[0]
    for sample in dataset_for(model.graph, None, 6, 0):
        ours, own = (evaluate_layers(model, sample, each) for each in (emulator.target.datapath, None))
        difference.add(ours[logits.origin.name], own[logits.origin.name], logits.quantization.zero_point)
    assert difference.sqnr_db >= 25
    ((name, output),) = emulator.run(sample).items()
    np.testing.assert_array_equal(output, ours[name])
    assert writes(model, emulator.target.datapath) == 10  # And one pool, which makes 11 operations.


@pytest.mark.parametrize(("scheme", "target"), [("int8", "nvdla-small"), ("int16x8", "nvdla-full")])
def test_the_projection_is_within_1_db_of_the_reference_and_writes_vectors(scheme, target, tmp_path):
    source = npu_sim.load(shared("corpus/mission/projection.mlmodelc"), {"x": (1, 1024, 1, 8)})
    model = npu_sim.quantize(source, dataset_for(source.graph, None, 8, 0), scheme)
    x = np.random.default_rng(1).standard_normal((1, 1024, 1, 8)).astype(np.float32)
    wanted = npu_sim.evaluate(npu_sim.as_float32(source), {"x": x})["output"]
    (given,), (result,) = model.inputs, model.outputs
    limits = np.iinfo(given.dtype)
    codes = np.clip(np.rint(x / given.scale) + given.zero_point, limits.min, limits.max).astype(given.dtype)

    def sqnr_on(name):
        found = npu_sim.Emulator(model, name).run({"x": codes})["output"].astype(float)
        return Difference.between((found - result.zero_point) * result.scale, wanted).sqnr_db

    assert sqnr_on(target) > sqnr_on("reference") - 1 > 20
    assert not host_reasons(model, load_target(target).datapath)
    written = npu_sim.write_vectors(model, tmp_path / "vectors", {"x": codes}, target=target, formats=["npy"])
    assert len(written.layers) >= 3


def test_an_error_is_judged_against_the_range_of_the_results_and_not_of_their_type():
    """A ReLU is no floor of -50, though 50 is little of an int16."""
    stages = (Stage("alu", "alu", functions=("min",)), Stage("relu", "relu"))
    builder = GraphBuilder()
    graph = builder.finish(
        [builder.add(ops.Clamp(low=-50, high=50), builder.input("x", (1, 4), DType.INT16))]
    )
    mapped = Model(map_to_stages(graph, Datapath(stages=stages)).graph)
    (result,) = npu_sim.evaluate(mapped, {"x": np.array([[-99, -7, 7, 99]], np.int16)}).values()
    assert result.tolist() == [[-50, -7, 7, 50]]
