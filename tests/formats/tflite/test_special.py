"""Detection, ring buffers, scans, slice updates and sparse weights, against the runtimes."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import npu_sim
from npu_sim.check.oracles.choice import choose_oracle
from tests.formats.tflite import special_cases as special
from tests.formats.tflite.cases import drawn
from tests.formats.tflite.support import assert_matches_runtime, runtime_for, saved
from tests.support import package


@pytest.mark.parametrize(
    ("build", "dtype", "arithmetic"),
    [
        (special.cumulative_sum, "int8", "tflm"),
        (special.cumulative_sum, "float32", "tflm"),
        (special.cumulative_sum, "int32", "litert-reference"),
        (special.update_slice, "int8", "litert-reference"),
        (special.update_slice, "float32", "litert-reference"),
        (special.densify, "int8", "litert-reference"),
        (special.densify, "float32", "litert-reference"),
    ],
)
def test_an_operator_equals_its_kernel(build, dtype, arithmetic, tmp_path):
    for seed in range(20):
        assert_matches_runtime(build(seed, dtype), tmp_path, arithmetic, emulated=seed == 1)


def test_a_circular_buffer_equals_tflite_micro_step_after_step(tmp_path):
    for seed in range(8):
        assert assert_matches_runtime(special.circular_buffer(seed), tmp_path, emulated=seed < 2).graph.states


@pytest.mark.parametrize(("dtype", "arithmetic"), [("int8", "tflm"), ("uint8", "litert-reference")])
def test_detections_equal_the_kernels_bit_for_bit(dtype, arithmetic, tmp_path):
    counts = set()
    for seed in range(60):
        draw = special.detection(seed, dtype)
        model = npu_sim.load(saved(draw, tmp_path))
        inputs = {info.name: draw.values(info.shape) for info in model.inputs}
        runtime = runtime_for(arithmetic, draw.to_bytes(), model)
        *expected, count = runtime.run(list(inputs.values()), draw.subgraph.outputs)
        results = npu_sim.Emulator(model).run(inputs) if seed < 2 else npu_sim.evaluate(model, inputs)
        *tables, ours = results.values()
        assert ours == count
        counts.add(found := int(count[0]))
        for table, theirs in zip(tables, expected, strict=True):
            np.testing.assert_array_equal(table[:, :found], theirs[:, :found], err_msg=f"seed {seed}")
            assert not table[:, found:].any()
    assert 0 in counts and len(counts) > 8


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_the_oracle_shows_no_detections_of_an_earlier_sample(dtype, tmp_path):
    package("tflite_micro")
    draw = special.detection(0, dtype, nms_score_threshold=0.25)
    choice = choose_oracle(npu_sim.load(saved(draw, tmp_path)))
    with choice.open() as oracle:
        for gain in (1, 0):
            inputs = {info.name: draw.values(info.shape) * gain for info in choice.model.inputs}
            shown = oracle.run(inputs)
            for name, value in npu_sim.evaluate(choice.model, inputs).items():
                np.testing.assert_array_equal(value, shown[name])
                assert gain or not value.any()


def test_sparse_weights_are_checked_against_litert(tmp_path):
    with choose_oracle(npu_sim.load(saved(special.densify(0), tmp_path))).open() as oracle:
        assert oracle.info.name == "LiteRT"


def with_weights(change):
    draw = drawn("FULLY_CONNECTED", "int8", 1)
    change(draw.subgraph.tensors[draw.subgraph.operators[0].inputs[1]])
    return draw


def blockwise(tensor):
    tensor.quantization = schema.QuantizationParametersT(
        detailsType=2, details=schema.BlockwiseQuantizationT()
    )


def external(tensor):
    tensor.buffer, tensor.externalBuffer = 0, 1


@pytest.mark.parametrize(
    ("build", "feature"),
    [
        (lambda: with_weights(blockwise), "blockwise quantisation"),
        (lambda: with_weights(external), "external buffer"),
        (lambda: special.circular_buffer(1, period=2), "stride in time"),
        (lambda: special.detection(0, max_classes_per_detection=2), "max_classes_per_detection"),
    ],
)
def test_a_missing_feature_is_refused_by_its_name(build, feature, tmp_path):
    with pytest.raises(npu_sim.UnsupportedError, match=feature):
        npu_sim.load(saved(build(), tmp_path))
