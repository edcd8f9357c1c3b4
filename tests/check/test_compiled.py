import numpy as np
import pytest

import npu_sim
from npu_sim.check.compiled import like_source
from tests.ethosu.models import Net, binary, reduce, softmax, write_model
from tests.ethosu.support import Golden, vela
from tests.support import shared


def compiled_and_golden(folder, build):
    net, path = Net("int16"), folder / "model.tflite"
    path.write_bytes(net.serialized(build(net)))
    return npu_sim.load(vela(path, folder).path), Golden(path)


def product(net, scale=0.77):
    return binary(net, "MUL", net.input(300, 300, scale=0.0537), net.input(300, 300, scale=0.0713), scale)


@pytest.mark.parametrize(
    ("build", "kind", "cause"),
    [
        (
            lambda net: reduce(net, "SUM", (1, 7, 9, 21), [3], 0.25),
            "SUM",
            "'single' rounding in place of 'double'",
        ),
        (product, "MUL", "multiplier in float32"),
        (lambda net: softmax(net, 3000, 4), "SOFTMAX", "table"),
    ],
)
def test_names_the_constant_that_vela_changed(tmp_path, build, kind, cause):
    compiled, golden = compiled_and_golden(tmp_path, build)
    assert golden.mismatches(compiled)
    (departure,) = golden.departures(compiled)
    assert departure.layer.kind == kind
    assert cause in str(departure)


def test_explains_every_difference_or_none(tmp_path):
    compiled, golden = compiled_and_golden(tmp_path, product)
    assert golden.departures(compiled)[0].count == golden.mismatches(compiled)
    other, _ = compiled_and_golden(tmp_path, lambda net: product(net, 0.770005))
    assert golden.mismatches(other)
    assert golden.departures(other) == []
    (name,) = npu_sim.evaluate(golden.model, golden.samples[0])
    golden.expected[0][name] = golden.expected[0][name] ^ np.int16(1)
    assert golden.departures(compiled) == []


def test_files_that_do_not_belong_together(tmp_path):
    compiled = npu_sim.load(shared("corpus/tflite/person_detect_vela.tflite"))
    source = npu_sim.load(write_model(tmp_path, "conv"))
    with pytest.raises(npu_sim.InputError, match=r"int8\[1, 96, 96, 1\].*int8\[1, 9, 10, 70\]"):
        like_source(compiled, source)
    with pytest.raises(npu_sim.InputError, match="no Ethos-U command stream"):
        like_source(source, compiled)
    with pytest.raises(npu_sim.InputError, match="is compiled"):
        like_source(compiled, compiled)
