"""The audit of a Program's tiles and blocks: it passes our own, and refuses those that would mislead."""

import pytest

import npu_sim
from tests.formats.test_program_file import CNN, assert_round_trip, document_of, first, opened
from tests.formats.tflite import cases
from tests.formats.tflite.support import saved


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("kind", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
def test_a_tiled_resize_comes_back(kind, seed, tmp_path):
    model = npu_sim.load(saved(cases.drawn(kind, "int8", seed), tmp_path))
    target = npu_sim.load_target("reference", {"memory.sram.size_bytes": 192})
    assert_round_trip(npu_sim.Emulator(model, target), tmp_path / "p.json")


@pytest.mark.parametrize("start", [[0, 90, 0], [0, 13, 0, 0], [0, -1, 0, 0]])
def test_a_tile_must_lie_in_its_tensor(start, tmp_path):
    model, path = npu_sim.load(CNN), tmp_path / "p.json"
    document = document_of(model, path)
    first(document, "compute")["tile_of"]["start"] = start
    with pytest.raises(npu_sim.ProgramError, match=r"command \d+: tile_of puts the output"):
        opened(model, path, document)


def test_a_block_must_fit_the_accumulators_of_the_target_that_it_is_timed_on(tmp_path):
    model, path = npu_sim.load(CNN), tmp_path / "p.json"
    small = npu_sim.load_target("reference", {"npu.buffers.accumulator_bytes": 64})
    npu_sim.Emulator(model, "reference").save_program(path)
    with pytest.raises(npu_sim.ProgramError, match=r"command \d+: work.block has .* accumulators hold"):
        npu_sim.Emulator(model, small, program=path)
    (own := npu_sim.Emulator(model, small)).save_program(tmp_path / "own.json")
    again = npu_sim.Emulator(model, program=tmp_path / "own.json")
    assert again.estimate().npu_cycles == own.estimate().npu_cycles


def test_a_version_in_quotes_is_shown_in_quotes(tmp_path):
    model, path = npu_sim.load(CNN), tmp_path / "p.json"
    with pytest.raises(npu_sim.Error, match="has version '1'; this npu-sim reads version 1"):
        opened(model, path, document_of(model, path) | {"version": "1"})
