import json
import re

import pytest

import npu_sim
from npu_sim.ethosu.configuration import CONFIGURATIONS
from npu_sim.ethosu.disassembly import disassemble
from tests.ethosu.models import write_model
from tests.ethosu.support import vela
from tests.support import shared


def commands(listing):
    return [line.split() for line in listing.splitlines() if re.match(r"0x[0-9a-f]{6}:", line)]


def assert_agrees_with_vela(source, folder, configuration):
    result = vela(source, folder, configuration.removeprefix("ethos-"), "--verbose-register-command-stream")
    ours = disassemble(npu_sim.load(result.path).graph)
    assert {listing.configuration for listing in ours.segments} == {configuration}
    # Vela prints a negative OP_SCALAR as unsigned, and one too low.
    text = re.sub(r"(?<=scalar = )-\d+", lambda number: str(int(number[0]) + 2**32 - 1), str(ours))
    assert commands(text) == commands(result.log) != []


@pytest.mark.parametrize("configuration", ["ethos-u55-64", "ethos-u65-512", "ethos-u85-1024"])
def test_agrees_with_velas_listing(tmp_path, configuration):
    assert_agrees_with_vela(write_model(tmp_path, "chain"), tmp_path, configuration)


@pytest.mark.long
@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_agrees_with_velas_listing_on_every_configuration(tmp_path, configuration):
    for name in ("kws_ref_model", "rnnoise_INT8", "yolo-fastest_192_face_v4"):
        assert_agrees_with_vela(shared(f"corpus/tflite/{name}.tflite"), tmp_path, configuration)
    for name in ("bilinear", "mirror_pad", "matmul", "arg_max"):
        assert_agrees_with_vela(write_model(tmp_path, name), tmp_path, configuration)


def test_the_document_is_json_with_named_fields():
    graph = npu_sim.load(shared("corpus/tflite/person_detect_vela.tflite")).graph
    (segment,) = json.loads(json.dumps(disassemble(graph).to_dict()))["segments"]
    assert segment["region_bytes"] == {"region 0 (constants)": 260480, "region 1 (scratch)": 74464}
    last = segment["commands"][-1]
    assert (last["offset"], last["name"], last["fields"]) == (8132, "NPU_OP_STOP", {"mask": "65535"})


def test_an_ordinary_model_has_none(tmp_path):
    with pytest.raises(npu_sim.InputError, match="no Ethos-U command stream"):
        disassemble(npu_sim.load(write_model(tmp_path, "add")).graph)
