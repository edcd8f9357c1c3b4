import pytest

from npu_sim.fixedpoint.arithmetic import ARITHMETICS, Kind, Rule


@pytest.mark.parametrize(
    ("name", "layer", "bits", "words"),
    [
        ("tflm", "CONV_2D", 8, "'double' rounding"),
        ("tflm", "CONV_2D", 16, "a 16-bit multiplier"),
        ("litert-reference", "FULLY_CONNECTED", 8, "'f64-away'"),
        ("litert-optimised", "DEPTHWISE_CONV_2D", 8, "last whole vector of 8"),
        ("xnnpack", "ADD", 8, "21-bit multipliers"),
        ("single-rounding", "MUL", 8, "'single' rounding"),
        ("onnxruntime", "QLinearConv", 8, "'f32-even'"),
    ],
)
def test_an_arithmetic_says_its_rule(name, layer, bits, words):
    assert words in ARITHMETICS[name].describe(layer, bits)


@pytest.mark.parametrize("kind", Kind)
def test_xnnpack_hands_every_int16_layer_back(kind):
    assert ARITHMETICS["xnnpack"].rule(kind, 16) == ARITHMETICS["litert-optimised"].rule(kind, 16)


def test_a_16_bit_multiplier_is_the_rounded_upper_half():
    assert Rule(multiplier_bits=16).factors(1 - 2**-20) == (32767, 15)
    assert Rule(multiplier_bits=16).factors(0.3) == (19661, 16)


def test_a_tiny_scale_is_zero():
    assert Rule().factors(2**-33)[0] == 0
