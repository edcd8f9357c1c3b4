"""The scheme `auto`, its remedies, int4 weights and targets."""

import functools

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.kit import activations, channels_first, normalization, recurrent
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.tosa.legalize import legalize
from npu_sim.formats.tosa.writer import to_binary
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.quantization import abilities_of
from npu_sim.quantizer.auto import Abilities, int16_share
from npu_sim.quantizer.evaluation import Evaluator
from npu_sim.quantizer.gradients import backward
from npu_sim.quantizer.preparation import prepare
from tests.quantizer.support import assert_sound, encoded, gaussian, host_layers, model_of, output_sqnr
from tests.quantizer.test_random_graphs import random_model
from tests.quantizer.test_recipes import IMAGE, LAYERS, conv, dense, seeded
from tests.quantizer.transformers import samples_for, transformer
from tests.support import package

KINDS = ("bert", "gpt", "vit")


@functools.cache
def quantized(kind, scheme="auto", **options):
    model = transformer(kind)
    return model, npu_sim.quantize(model, samples_for(model, 8, 0), scheme, **options)


def weight_types(model):
    return {node.inputs[1].dtype for node in model.graph.nodes if isinstance(node.operator, ops.Weighted)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_transformer_with_outlier_channels_keeps_its_signal(kind, tmp_path):
    (model, small), (_, plain) = quantized(kind), quantized(kind, "int8")
    tests = samples_for(model, 4, 1)
    assert output_sqnr(model, plain, tests) < 15
    measured = output_sqnr(model, small, tests)
    assert measured > 22
    assert int16_share(small.graph) == 0, "equalisation is enough here"
    reported = npu_sim.quantization_report(model, small, tests).outputs[0].sqnr_db
    assert reported == pytest.approx(measured, abs=0.1)
    assert_sound(small, tests, tmp_path)


def test_a_higher_floor_buys_int16_for_part_of_the_macs(tmp_path):
    model, small = quantized("gpt", min_sqnr_db=36)
    tests = samples_for(model, 4, 1)
    assert output_sqnr(model, small, tests) > 34
    assert 0 < int16_share(small.graph) < 1
    assert_sound(small, tests, tmp_path)


def test_a_floor_out_of_reach_gives_a_warning():
    model = model_of(*LAYERS["gelu"])
    with pytest.warns(npu_sim.AccuracyWarning, match="below the floor of 70 dB"):
        small = npu_sim.quantize(model, gaussian(model, 4, 0), min_sqnr_db=70)
    assert output_sqnr(model, small, gaussian(model, 4, 0)) > 38


@pytest.mark.parametrize("name", ["convolutions", "residual", "squeeze and excite", "depthwise", "max pool"])
def test_where_int8_is_enough_the_file_is_that_of_int8(name):
    model = model_of(*LAYERS[name])
    auto, plain = (npu_sim.quantize(model, gaussian(model, 4, 0), each) for each in ("auto", "int8"))
    assert to_binary(legalize(auto.graph)[0]) == to_binary(legalize(plain.graph)[0])


def test_a_cnn_with_one_loud_channel_is_equalised_despite_padding(tmp_path):
    def function(x):
        gains = x.constant(np.reshape([300, 1, 1, 1, 1, 1], (6, 1, 1)))
        weights = seeded(x, 4, 6, 3, 3) / gains.reshape(1, 6, 1, 1)
        features = activations.relu(conv(x) * gains)
        return channels_first.convolution(
            features, weights, None, channels_first.make_window(x, (3, 3), pad=(1,) * 4)
        )

    model = model_of(function, IMAGE)
    samples, tests = gaussian(model, 8, 0), gaussian(model, 2, 1)
    assert output_sqnr(model, npu_sim.quantize(model, samples, "int8"), tests) < 10
    small = npu_sim.quantize(model, samples)
    assert output_sqnr(model, small, tests) > 22
    assert_sound(small, tests, tmp_path)


def test_a_norm_serves_quiet_rows_beside_a_massive_activation(tmp_path):
    model = model_of(lambda x: normalization.standardize(x, [-1], 1e-5), (4, 384))
    samples = gaussian(model, 2, 0)
    samples["x0"][:, 0, 5] = 1000
    small = npu_sim.quantize(model, samples, "int16x8")
    assert output_sqnr(model, small, samples) > 33
    assert_sound(small, {"x0": 1000 * samples["x0"]}, tmp_path)


@pytest.mark.parametrize(
    "function", [activations.gelu, activations.elu, lambda x: x * activations.sigmoid(x)]
)
def test_an_activation_keeps_its_bend_beside_a_massive_input(function, tmp_path):
    model = model_of(function, (512,))
    tests = gaussian(model, 1, 0)
    small = npu_sim.quantize(model, {"x0": np.linspace(-20, 400, 512)[None]}, "int16x8")
    # The steps of the input and the output, both about 0.012, allow 42 dB.
    assert output_sqnr(model, small, tests) > 38
    assert output_sqnr(model, small, {"x0": 100 * np.clip(tests["x0"], -0.2, 4)}) > 70
    assert_sound(small, {"x0": 1000 * tests["x0"]}, tmp_path)


@pytest.mark.filterwarnings("ignore::npu_sim.AccuracyWarning", "error::RuntimeWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (at % 4 > 0)) for at, n in enumerate(LAYERS)]
)
def test_every_kind_of_layer_can_be_widened(name, tmp_path):
    model = model_of(*LAYERS[name])
    samples = gaussian(model, 4, 1)
    small = npu_sim.quantize(model, samples, min_sqnr_db=45)
    assert output_sqnr(model, small, samples) > 35
    assert_sound(small, {key: 1000 * values for key, values in samples.items()}, tmp_path)


@pytest.mark.filterwarnings("ignore::npu_sim.AccuracyWarning", "error::RuntimeWarning")
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.long) for n in range(6, 60))]
)
def test_a_random_graph_reaches_a_floor_that_int8_may_miss(seed):
    model = random_model(seed)
    samples = gaussian(model, 3, seed)
    small = npu_sim.quantize(model, samples, min_sqnr_db=30)
    legalize(small.graph)
    assert output_sqnr(model, small, samples) > 30


@pytest.mark.parametrize(
    "name",
    [
        "convolutions",
        "depthwise",
        "3-D",
        "attention",
        "added mask",
        "layer norm",
        "gelu",
        "concat and pad",
        "slices",
        "elementwise",
        "division",
        "power",
        "select",
        "lstm",
        "log softmax",
        "nearest",
    ],
)
def test_gradients_agree_with_finite_differences(name):
    model, rng = model_of(*LAYERS[name]), np.random.default_rng(0)
    graph = prepare(model.graph)
    point, direction = ({t: rng.standard_normal(t.shape, np.float32) for t in graph.inputs} for _ in range(2))
    seed = rng.standard_normal(graph.outputs[0].shape, np.float32)
    gradients = {graph.outputs[0]: seed}
    list(backward(graph, point, gradients, rng))

    def moved(step):
        (y,) = Evaluator(graph).run({t.name: point[t] + step * direction[t] for t in graph.inputs})
        return np.vdot(y.astype(float), seed)

    slope = sum(np.vdot(gradients[t], direction[t]) for t in graph.inputs)
    assert slope == pytest.approx((moved(2e-4) - moved(-2e-4)) / 4e-4, rel=0.02, abs=0.02)


@pytest.mark.filterwarnings("ignore::npu_sim.AccuracyWarning")
def test_a_state_is_widened_with_its_update(tmp_path):
    builder = GraphBuilder()
    x, total = builder.input("x", (1, 16), DType.FP32), builder.state("s", np.zeros((1, 16)), DType.FP32)
    update = Expr(builder, total) * 0.98 + dense(Expr(builder, x)) * 0.02
    builder.update_state(total, update.tensor)
    model = npu_sim.Model(builder.finish([dense(update, 8).tensor]))
    samples = {"x": gaussian(model, 32, 0)["x"] + 3}
    plain, small = (npu_sim.quantize(model, samples, each, min_sqnr_db=40) for each in ("int8", "auto"))
    assert small.graph.states[0].tensor.dtype is DType.INT16
    assert output_sqnr(model, small, samples) > output_sqnr(model, plain, samples) + 3
    assert_sound(small, samples, tmp_path)


def test_int4_weights_gain_from_correlated_inputs(tmp_path):
    """Rounding to nearest gives about 19 dB at 4 bits, whatever the input."""
    model, rng = model_of(lambda x: dense(x, 24), (64, 32)), np.random.default_rng(0)
    mixing = rng.standard_normal((4, 32))
    samples, tests = (
        {"x0": rng.standard_normal((8, 64, 4)) @ mixing + rng.normal(0, 0.1, (8, 64, 32))} for _ in range(2)
    )
    small = npu_sim.quantize(model, samples, weight_bits=4)
    assert weight_types(small) == {DType.INT4}
    assert output_sqnr(model, small, tests) > 24
    assert_sound(small, tests, tmp_path)


@pytest.mark.parametrize("name", ["depthwise", "transposed"])
@pytest.mark.parametrize(("scheme", "held_as"), [("int8", DType.INT4), ("int16x8", DType.INT8)])
def test_int4_weights_of_other_convolutions(name, scheme, held_as, tmp_path):
    model = model_of(*LAYERS[name])
    samples = gaussian(model, 4, 0)
    small = npu_sim.quantize(model, samples, scheme, weight_bits=4)
    (weights,) = [node.inputs[1] for node in small.graph.nodes if isinstance(node.operator, ops.Weighted)]
    assert (weights.dtype, np.abs(weights.data).max()) == (held_as, 7)
    assert output_sqnr(model, small, samples) > 17
    assert_sound(small, samples, tmp_path)


def test_each_target_is_asked_what_it_runs():
    assert abilities_of(npu_sim.load_target("reference")) == Abilities()
    assert abilities_of(npu_sim.load_target("nvdla-small")) == Abilities(False, False, False, False)
    u55 = abilities_of(npu_sim.load_target("ethos-u55-128"), "npu-sim")
    assert u55 == Abilities(int16_matmuls=False, int4_weights=False)


@pytest.mark.filterwarnings("ignore::npu_sim.AccuracyWarning")
def test_a_target_without_int16_or_int4_gets_neither():
    model = model_of(lambda x: recurrent.linear(activations.relu(dense(x)), seeded(x, 8, 16)), (6, 16))
    samples = gaussian(model, 4, 0)
    assert int16_share(npu_sim.quantize(model, samples, min_sqnr_db=45).graph) > 0
    small = npu_sim.quantize(model, samples, min_sqnr_db=45, weight_bits=4, target="nvdla-small")
    assert {tensor.dtype for tensor in small.graph.tensors()} == {DType.INT8, DType.INT32}
    assert host_layers(npu_sim.Emulator(small, "nvdla-small")) == []


def test_layers_that_the_target_cannot_run_are_named():
    with pytest.raises(npu_sim.UnsupportedError, match=r"'0/attention', '1/attention': .* no MATMUL"):
        quantized("vit", "int8", target="ethos-u55-128", compiler="npu-sim")


@pytest.mark.parametrize(
    "kind", ["bert", *(pytest.param(kind, marks=pytest.mark.long) for kind in KINDS[1:])]
)
def test_vela_runs_a_mixed_model_bit_for_bit(kind):
    package("ethosu.vela")
    model, small = quantized(kind, min_sqnr_db=36)
    assert int16_share(small.graph) > 0
    sample = {name: values[0] for name, values in encoded(small, samples_for(model, 1, 1)).items()}
    emulator = npu_sim.Emulator(small, "ethos-u85-256")
    assert (emulator.compiler, host_layers(emulator)) == ("vela", [])
    np.testing.assert_equal(emulator.run(sample), npu_sim.evaluate(small, sample))
