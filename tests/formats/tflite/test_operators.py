"""Every operator against the runtime whose arithmetic is claimed."""

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.tflite.reader import LOWERINGS
from tests.formats.tflite.cases import CASES, Draw, drawn
from tests.formats.tflite.support import KERNELS, assert_matches_runtime, runtime_for, saved

pytestmark = pytest.mark.filterwarnings("error::npu_sim.HazardWarning")

FORMS = [f"{case} {dtype}" for case, (_, dtypes) in CASES.items() for dtype in dtypes]
# What tflite-micro has no kernel for, besides uint8. Its int8 SPACE_TO_BATCH_ND pads with unset memory.
NOT_IN_MICRO = (
    *("FLOOR_DIV int32", "FLOOR_MOD int32", "RELU_", "GELU", "EXP int", "SQRT int8", "LOG int8", "TILE"),
    *("REDUCE_MAX int16", "REDUCE_MIN int16", "REDUCE_ANY", "REDUCE_PROD", "RESIZE_BILINEAR int16"),
    *("MIRROR_PAD int16", "GATHER int16", "GATHER_ND int16", "SPACE_TO_BATCH_ND int8"),
)
# The first has its own test: LiteRT computes it in float32, which can miss an exact tie.
INEXACT = "RESIZE_BILINEAR uint8"
NOT_TOSA = ("DEQUANTIZE", "CAST", "RESIZE_BILINEAR int16")
_WEIGHTED = (
    "CONV_2D int8",
    "CONV_2D uint8",
    "DEPTHWISE_CONV_2D int8",
    "TRANSPOSE_CONV int8",
    "FULLY_CONNECTED int8",
)
_PLAIN = (
    "ADD",
    "MUL",
    "MEAN",
    "AVERAGE_POOL_2D",
    "SOFTMAX",
    "LOGISTIC",
    "TANH",
    "HARD_SWISH",
    "RELU6",
    "PRELU",
)
IN_EVERY_RUNTIME = (
    *_WEIGHTED,
    *(
        f"{case} {dtype}"
        for case in (*_PLAIN, "SUB", "LEAKY_RELU", "QUANTIZE to int8")
        for dtype in ("int8", "uint8")
    ),
    *("FULLY_CONNECTED uint8", "CONV_2D int16", "CONV_2D int32 bias int16", "SOFTMAX int16", "RSQRT int16"),
)
# As docs/arithmetic.md lists them.
KNOWN_GAPS = {"litert-optimised": ("MEAN",), "xnnpack": ("MEAN", "TRANSPOSE_CONV")}
QUICK, THOROUGH = (
    pytest.param(range(3), id="quick"),
    pytest.param(range(3, 40), id="thorough", marks=pytest.mark.long),
)


def judge(form):
    return "litert-reference" if "uint8" in form or form.startswith(NOT_IN_MICRO) else "tflm"


@pytest.mark.parametrize("seeds", [QUICK, THOROUGH])
@pytest.mark.parametrize("form", [form for form in FORMS if form != INEXACT])
def test_an_operator_equals_the_reference_kernel(form, seeds, tmp_path):
    for seed in seeds:
        draw = drawn(*form.rsplit(" ", 1), seed)
        path = assert_matches_runtime(draw, tmp_path, judge(form), emulated=seed % 5 == 1).path
        if "float32" not in form and not form.startswith(NOT_TOSA):
            for node in npu_sim.load(path).graph.nodes:
                node.operator.check_tosa(node.input_types)


@pytest.mark.parametrize("seeds", [QUICK, THOROUGH])
@pytest.mark.parametrize(
    ("form", "arithmetic"),
    [
        (form, name)
        for name in KERNELS
        for form in IN_EVERY_RUNTIME
        if not form.startswith(KNOWN_GAPS.get(name, ()))
    ],
)
def test_an_arithmetic_equals_its_runtime(form, arithmetic, seeds, tmp_path):
    for seed in seeds:
        assert_matches_runtime(drawn(*form.rsplit(" ", 1), seed), tmp_path, arithmetic)


def test_uint8_bilinear_resizing_is_within_one_step_of_litert(tmp_path):
    for seed in range(10):
        draw = drawn(*INEXACT.split(), seed)
        model = npu_sim.load(saved(draw, tmp_path))
        image = draw.values(model.inputs[0].shape)
        (theirs,) = runtime_for("litert-reference", draw.to_bytes(), model).run(
            [image], draw.subgraph.outputs
        )
        (ours,) = npu_sim.evaluate(model, {"t0": image}).values()
        assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.parametrize(
    ("kind", "scale"), [(kind, s) for kind in ("LOGISTIC", "TANH") for s in (2**-12, 2**-11, 7e-4)]
)
def test_every_int16_code_of_the_sigmoids(kind, scale, tmp_path):
    draw, codes = Draw(0, "int16"), np.arange(-32768, 32768).astype(np.int16)
    draw.operator(kind, [draw.source(codes.shape, (scale, 0))], [draw.result(codes.shape, (2**-15, 0))])
    draw.values = lambda shape, dtype: codes
    assert_matches_runtime(draw, tmp_path)


@pytest.mark.parametrize(
    ("arithmetic", "expected"),
    [
        ("tflm", [-3, -2, -1, -1, 0, 1, 1, 2, 2, 3]),
        ("litert-reference", [-3, -2, -1, -1, 0, 0, 1, 1, 2, 3]),
        ("litert-optimised", [-2, -1, -1, 0, 0, 1, 1, 2, 2, 3]),
        ("xnnpack", [-2, -2, -1, 0, 0, 0, 0, 1, 2, 2]),
        ("onnxruntime", [-2, -2, -1, 0, 0, 0, 0, 1, 2, 2]),
        ("single-rounding", [-2, -1, -1, 0, 0, 0, 1, 1, 2, 3]),
    ],
)
def test_ten_values_at_a_quarter_tell_the_arithmetics_apart(arithmetic, expected, tmp_path):
    draw = Draw(0, "int8")
    inputs = [draw.source((10, 1), (1.0, 0)), draw.constant([[1]], "int8", 1.0), -1]
    draw.operator("FULLY_CONNECTED", inputs, [draw.result((10, 1), (4.0, 0))], "FullyConnected")
    model = npu_sim.load(saved(draw, tmp_path), arithmetic=arithmetic)
    (result,) = npu_sim.evaluate(model, {"t0": np.c_[[-10, -6, -5, -2, -1, 1, 2, 5, 6, 10]]}).values()
    assert result.ravel().tolist() == expected


def test_every_lowering_has_a_test():
    in_test_reader = {
        *(
            "IF",
            "WHILE",
            "CALL_ONCE",
            "VAR_HANDLE",
            "READ_VARIABLE",
            "ASSIGN_VARIABLE",
            "SHAPE",
            "RANK",
            "RANGE",
        ),
        *("FILL", "ZEROS_LIKE", "BROADCAST_ARGS", "EMBEDDING_LOOKUP", "POW", "SELECT"),
    }
    elsewhere = {"ethos-u", "CUMSUM", "DYNAMIC_UPDATE_SLICE", "DENSIFY"}
    custom = {"CIRCULAR_BUFFER", "TFLite_Detection_PostProcess"}
    assert set(LOWERINGS) == {case.split()[0] for case in CASES} | in_test_reader | elsewhere | custom
