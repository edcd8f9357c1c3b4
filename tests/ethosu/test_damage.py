"""Compiled files that were damaged after Vela wrote them."""

import struct
import warnings

import numpy as np
import pytest

import npu_sim
from npu_sim.ethosu.segment import segments_of
from npu_sim.formats.tflite.container import parse
from tests.ethosu.models import write_model
from tests.ethosu.support import random_inputs, vela

HEADER_BYTES = 32


class Compiled:
    def __init__(self, folder, name, configuration):
        path = vela(write_model(folder, name), folder, configuration).path
        self.content, self.path = path.read_bytes(), folder / "damaged.tflite"
        self.stream, self.constants = (t.content for t in parse(self.content, "").subgraphs[0].tensors[:2])
        self.instructions = segments_of(npu_sim.load(path).graph)[0].compiled.stream.instructions

    def offset_of(self, name):
        return next(each.offset for each in self.instructions if each.opcode.name == name)

    def load_with(self, offset, patch):
        """`offset` counts from the first command."""
        return self.load_patched(self.content.index(self.stream) + HEADER_BYTES + offset, patch)

    def load_patched(self, position, patch):
        self.path.write_bytes(self.content[:position] + patch + self.content[position + len(patch) :])
        return npu_sim.load(self.path)


@pytest.fixture(scope="module", params=["u65-512", "u85-256"])
def compiled(request, tmp_path_factory):
    return Compiled(tmp_path_factory.mktemp("compiled"), "chain", request.param)


def test_an_unknown_command(compiled):
    offset = compiled.offset_of("NPU_OP_CONV")
    with pytest.raises(npu_sim.ProgramError, match=f"offset {offset:#08x}.*unknown command 0x00ff"):
        compiled.load_with(offset, b"\xff\x00")


@pytest.mark.parametrize("register", ["IFM_BASE0", "OFM_BASE0", "WEIGHT_BASE", "SCALE_BASE"])
def test_an_address_outside_its_region(compiled, register):
    offset = compiled.offset_of(f"NPU_SET_{register}")
    with pytest.raises(
        npu_sim.ProgramError, match=r"offset 0x0.*bytes 0x1000000 to .* outside region"
    ) as caught:
        compiled.load_with(offset + 4, struct.pack("<I", 1 << 24))
    assert f"NPU_SET_{register} at offset {offset:#08x}" in str(caught.value)


def test_a_region_that_does_not_exist(compiled):
    with pytest.raises(npu_sim.ProgramError, match="IFM is in region 6"):
        compiled.load_with(compiled.offset_of("NPU_SET_IFM_REGION") + 2, b"\x06")


def test_a_stream_that_is_shorter_than_its_header_says(compiled):
    length = len(compiled.stream) - HEADER_BYTES
    with pytest.raises(npu_sim.ProgramError, match=f"offset {length:#08x}.*truncated"):
        compiled.load_with(-2, struct.pack("<H", length // 4 + 1))


@pytest.mark.parametrize(("name", "words"), [("NPU_OP_STOP", 0), ("NPU_SET_IFM_BASE0", 1)])
def test_a_stream_that_ends_early(compiled, name, words):
    offset = compiled.offset_of(name)
    with pytest.raises(npu_sim.ProgramError, match=f"offset {offset:#08x}.*truncated"):
        compiled.load_with(-2, struct.pack("<H", offset // 4 + words))


@pytest.mark.parametrize(
    ("position", "patch", "message"),
    [(0, b"COP9", "COP1 or COP2"), (4, b"\x09", "unknown driver action 9"), (8, b"\x0f", "no known Ethos-U")],
)
def test_a_damaged_header(compiled, position, patch, message):
    with pytest.raises(npu_sim.ProgramError, match=message):
        compiled.load_with(position - HEADER_BYTES, patch)


def test_weights_that_end_early(compiled):
    model = compiled.load_with(compiled.offset_of("NPU_SET_WEIGHT_LENGTH") + 4, struct.pack("<I", 48))
    with pytest.raises(
        npu_sim.ProgramError, match=f"offset {compiled.offset_of('NPU_OP_CONV'):#08x}.*weight"
    ):
        npu_sim.evaluate(model, random_inputs(model, 1)[0])


def test_a_missing_wait_for_a_table(tmp_path):
    compiled = Compiled(tmp_path, "tanh", "u55-128")
    model = compiled.load_with(compiled.offset_of("NPU_OP_DMA_WAIT"), b"\x13")
    with pytest.raises(npu_sim.ProgramError, match="without waiting for the dma queue"):
        npu_sim.evaluate(model, random_inputs(model, 1)[0])


def test_any_flipped_bit_gives_a_result_or_an_error_of_ours(compiled):
    rng, start, refused = np.random.default_rng(0), compiled.content.index(compiled.stream), 0
    for position in start + rng.integers(len(compiled.stream), size=150):
        try:
            model = compiled.load_patched(
                position, bytes([compiled.content[position] ^ 1 << rng.integers(8)])
            )
            with warnings.catch_warnings(action="ignore", category=npu_sim.HazardWarning):
                npu_sim.evaluate(model, random_inputs(model, 1)[0])
        except npu_sim.Error:
            refused += 1
    assert 30 < refused < 150
