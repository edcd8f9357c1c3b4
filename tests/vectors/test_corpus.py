"""Vectors and headroom for public models: floats, state, loops, host layers and compiled programs."""

import pytest

import npu_sim
from tests.support import shared, shared_names
from tests.vectors.support import cases, flip

NETWORKS = [
    "corpus/tflite/kws_ref_model.tflite",
    "corpus/tflite/ds_cnn_s_quantized_int16.tflite",
    "corpus/tflite/keyword_scrambled_8bit.tflite",
    "corpus/tflite/person_detect_vela.tflite",
    "corpus/tflite/pretrainedResnet_float.tflite",
]
OPERATORS = [
    *shared_names("corpus/mission/*/as_1_0.tosa"),
    *shared_names("corpus/tflite/operators-16x8/**/*.tflite")[::8],
]


@pytest.mark.long
@pytest.mark.parametrize(
    ("stimulus", "per"), [("ties", "tile"), ("saturation", "layer"), ("accumulator", "tile")]
)
@pytest.mark.parametrize("name", [*NETWORKS, *OPERATORS])
def test_vectors_pass_until_one_value_is_changed(tmp_path, name, stimulus, per):
    model = npu_sim.load(shared(name))
    target = "reference-fp16" if "float" in name else None
    written = npu_sim.write_vectors(
        model, tmp_path, stimulus=stimulus, per=per, formats=["hex"], target=target
    )
    if not written.layers:  # Nothing runs on the NPU, so nothing can be compared.
        with pytest.raises(npu_sim.InputError, match="nothing was compared"):
            npu_sim.check_dumps(model, tmp_path)
        return
    flip(tmp_path / cases(tmp_path)[-1]["folder"] / "output.hex", 0)
    result = npu_sim.check_dumps(model, tmp_path)
    assert [each.place.layer.index for each in result.wrong] == [written.layers[-1].index]
    reached_bits = {layer.index: layer.hits.accumulator_bits for layer in written.layers}
    for row in npu_sim.measure_headroom(model, samples=1, target=target).layers:
        if row.worst_case_bits:
            assert reached_bits[row.layer.index] <= row.worst_case_bits
