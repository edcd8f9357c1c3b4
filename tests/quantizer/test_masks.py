"""Attention masks, in the forms that exporters write."""

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.kit import floats
from npu_sim.formats.kit.expression import Expr, select
from npu_sim.ir import DType, GraphBuilder, ops
from tests.quantizer.support import SCHEMES, assert_sound, decoded, encoded, output_sqnr, run_each
from tests.quantizer.transformers import CAUSAL, LOWEST, TOKENS, padding_masks
from tests.support import shared

# Two masks of the lowest value add up to minus infinity in the float model.
pytestmark = pytest.mark.filterwarnings("ignore:.*overflowed fp32 to infinity")

BIAS = np.random.default_rng(0).standard_normal((TOKENS, TOKENS))


def real(mask):
    return mask.cast(DType.FP32)


def causal(x, depth=LOWEST):
    return x.constant(np.where(CAUSAL, 0, depth), DType.FP32)


def filled(mask):
    """As the transformers library expands a mask."""
    inverted = 1 - real(mask).map(ops.Tile((TOKENS, 1)))
    return select(inverted.cast(DType.BOOL), LOWEST, inverted)


def unmasked_where_all_are(mask):
    is_lost = mask.map(ops.Equal(), LOWEST).reduce(ops.ReduceAll, [1])
    return mask * real(is_lost.map(ops.LogicalNot()))


def outer(mask):
    return real(mask) * real(mask).transpose(1, 0)


FORMS = {
    "integer, -1e4": (DType.INT32, lambda x, m: x + (1 - real(m)) * -1e4),
    "int64, -1e9": (DType.INT64, lambda x, m: x + (1 - real(m)) * -1e9),
    "float, lowest": (DType.FP32, lambda x, m: x + (1 - m) * LOWEST),
    "boolean, added": (DType.BOOL, lambda x, m: x + select(m, x.constant(0), -np.inf)),
    "boolean, selected": (DType.BOOL, lambda x, m: x.where(m, LOWEST)),
    "compared and selected": (DType.INT32, lambda x, m: select(m.map(ops.Equal(), 0), -1e9, x)),
    "subtracted": (DType.INT32, lambda x, m: x - (1 - real(m)) * 1e4),
    "gated": (DType.FP32, lambda x, m: x * m - (1 - m) * 1e4),
    "additive input": (None, lambda x, m: x + m),
    "scaled afterwards": (DType.INT32, lambda x, m: (x * 8 + (real(m) - 1) * 1e4) * 0.125),
    "clamped afterwards": (DType.INT32, lambda x, m: (x + filled(m) + causal(x)).maximum(LOWEST)),
    "expanded and filled": (DType.INT32, lambda x, m: x + filled(m)),
    "with a position bias": (DType.INT32, lambda x, m: x + (x.constant(BIAS) + (1 - real(m)) * LOWEST)),
    "causal select, padding added": (
        DType.INT32,
        lambda x, m: x.where(x.constant(CAUSAL, DType.BOOL), LOWEST) + (1 - real(m)) * LOWEST,
    ),
    "causal and padding summed": (DType.INT32, lambda x, m: x + (causal(x, -1e4) + (1 - real(m)) * -1e4)),
    "causal, filled where the sum is 0": (
        DType.INT32,
        lambda x, m: x + select((causal(x) + real(m)).map(ops.Equal(), 0), LOWEST, causal(x)),
    ),
    "whole rows, which -1e4 only shifts": (DType.INT32, lambda x, m: x + (1 - outer(m)) * -1e4),
    "whole rows, which -1e9 levels": (DType.INT32, lambda x, m: x + (1 - outer(m)) * -1e9),
    "whole rows, unmasked again": (
        DType.INT32,
        lambda x, m: x + unmasked_where_all_are((1 - outer(m)) * LOWEST),
    ),
}


def masked_softmax(name):
    (dtype, form), builder = FORMS[name], GraphBuilder()
    x = Expr(builder, builder.input("x", (TOKENS, TOKENS), DType.FP32))
    y = floats.softmax(form(x, Expr(builder, builder.input("mask", (1, TOKENS), dtype or DType.FP32))))
    builder.rename(y.tensor, "y")
    return npu_sim.Model(builder.finish([y.tensor]))


def samples_for(name, seed, is_padded=True):
    rng, dtype = np.random.default_rng(seed), FORMS[name][0]
    kept = (padding_masks(4, rng) | (not is_padded))[:, None]
    mask = kept.astype(dtype.numpy) if dtype else np.where(kept, 0, np.float32(LOWEST))
    return {"x": rng.normal(0, 1.5, (4, TOKENS, TOKENS)).astype(np.float32), "mask": mask}


@pytest.mark.parametrize(("scheme", "least_db"), [("int8", 33), ("int16x8", 50)])
@pytest.mark.parametrize("name", FORMS)
def test_a_mask_costs_no_accuracy(name, scheme, least_db):
    model, samples = masked_softmax(name), samples_for(name, 0)
    small = npu_sim.quantize(model, samples, scheme)
    assert output_sqnr(model, small, samples) > least_db
    report = npu_sim.quantization_report(model, small, samples)
    assert report.outputs[0].sqnr_db > least_db


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", [name for name in FORMS if "whole rows" not in name])
def test_padding_is_masked_though_calibration_had_none(name, scheme):
    model, tests = masked_softmax(name), samples_for(name, 1)
    small = npu_sim.quantize(model, samples_for(name, 0, is_padded=False), scheme)
    found, wanted = decoded(small, run_each(small, encoded(small, tests)))["y"], run_each(model, tests)["y"]
    assert (wanted == 0).any() and not found[wanted == 0].any()


@pytest.mark.parametrize("name", ["int64, -1e9", "causal select, padding added"])
def test_the_reference_model_agrees(name, tmp_path):
    samples = samples_for(name, 0)
    assert_sound(npu_sim.quantize(masked_softmax(name), samples), samples, tmp_path)


@pytest.mark.parametrize(("model", "data"), [("mask_1e4", "mask_cal"), ("maskf_fmin", "maskf_cal")])
def test_exported_masks(model, data):
    source, samples = (
        npu_sim.load(shared(f"faults/{model}.onnx")),
        dict(np.load(shared(f"faults/{data}.npz"))),
    )
    assert output_sqnr(source, npu_sim.quantize(source, samples), samples) > 38
