import json
import subprocess

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.datasets import seeded_dataset
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.vectors import writer
from tests.cli.running import cli
from tests.support import MODELS, package, program
from tests.vectors.support import CNN, DENSE, PRODUCTS, cases, dump_all, product, tensor

SMALL_SRAM = {"memory.sram.size_bytes": 2048}


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("compiler", ["npu-sim", "vela"])
def test_each_case_holds_what_the_emulator_computed(tmp_path, compiler):
    if compiler == "vela":
        package("ethosu")
    model, seen = npu_sim.load(CNN), []
    sample = next(iter(seeded_dataset(model.graph, 1)))
    emulator = npu_sim.Emulator(model, "ethos-u55-128", compiler)
    emulator.run(sample, observer=lambda executed: seen.append(executed.stages[-1][1].copy()))
    npu_sim.write_vectors(model, tmp_path, sample, formats=["npy"], target=emulator.target, compiler=compiler)
    for case, output in zip(cases(tmp_path), seen, strict=True):
        np.testing.assert_array_equal(tensor(tmp_path, case, "output"), output)
    dump_all(tmp_path)
    assert npu_sim.check_dumps(model, tmp_path).passed


def test_a_case_per_layer_holds_the_whole_tensor(tmp_path):
    model, target = npu_sim.load(CNN), npu_sim.load_target("reference", SMALL_SRAM)
    sample = next(iter(seeded_dataset(model.graph, 1)))
    npu_sim.write_vectors(model, tmp_path, sample, per="layer", layers=["stem", 3], target=target)
    inner = npu_sim.evaluate_layers(model, sample)
    for case, name in zip(cases(tmp_path), ["stem", "residual"], strict=True):
        assert len(case["operation"]["tiles"]) > 1
        np.testing.assert_array_equal(tensor(tmp_path, case, "output"), inner[name])


def test_the_last_memory_image_holds_the_output_at_its_address(tmp_path):
    npu_sim.write_vectors(npu_sim.load(DENSE), tmp_path)
    (case,) = cases(tmp_path)
    view = case["operation"]["tiles"][0]["output"]
    image = np.load(tmp_path / f"sample0/memory/{view['region']}_end.npy")
    assert image[view["address"] :][:16].tobytes() == tensor(tmp_path, case, "output").tobytes()


def test_split_sums_carry_from_tile_to_tile(tmp_path):
    target = npu_sim.load_target("reference", {"memory.sram.size_bytes": 256})
    model = npu_sim.load(CNN)
    npu_sim.write_vectors(model, tmp_path, layers=["logits"], formats=["npy"], target=target)
    first, second, *_ = cases(tmp_path)
    assert first["operation"]["keeps_sums"]
    np.testing.assert_array_equal(tensor(tmp_path, first, "accumulator"), tensor(tmp_path, second, "carried"))


@pytest.mark.parametrize("kind", PRODUCTS)
def test_each_stimulus_reaches_its_corner(tmp_path, kind):
    model = product(kind)
    hits = {
        stimulus: npu_sim.write_vectors(model, tmp_path / stimulus, stimulus=stimulus, formats=["npy"]).hits
        for stimulus in ("random", "ties", "saturation", "accumulator")
    }
    assert hits["ties"].ties >= max(8, 4 * hits["random"].ties)
    assert hits["saturation"].saturated > hits["random"].saturated
    (row,) = npu_sim.measure_headroom(model, samples=1).layers
    assert hits["accumulator"].accumulator_bits == row.worst_case_bits
    assert hits["accumulator"].extreme_sums > 0 == hits["random"].extreme_sums


def test_reported_ties_are_ties_in_plain_integers(tmp_path):
    written = npu_sim.write_vectors(npu_sim.load(DENSE), tmp_path, stimulus="ties")
    (case,) = cases(tmp_path)
    names = ("input0", "weights", "bias", "accumulator", "step0_multiplier", "step0_shift")
    x, weights, bias, sums, multipliers, shifts = (
        tensor(tmp_path, case, n).astype(int).squeeze() for n in names
    )
    np.testing.assert_array_equal(weights @ x + bias, sums)
    for value, multiplier, shift in zip(sums.tolist(), multipliers.tolist(), shifts.tolist(), strict=True):
        first_rounding = (value * multiplier + 2**30) >> 31
        assert first_rounding % 2 ** (shift - 31) == 2 ** (shift - 32)
    assert written.hits.ties == 16


@pytest.mark.parametrize("name", ["*/ #include <x>\n", "<script>alert(1)</script>", "=1+1", "../../up\\"])
def test_names_stay_text_and_headers_compile(tmp_path, name):
    folder, model = tmp_path / "deep" / "vectors", product("strided", name)
    npu_sim.write_vectors(model, folder)
    assert all(folder in path.parents for path in listing(tmp_path))
    assert cases(folder)[0]["operation"]["layer"]["name"] == name
    source = "".join(f'#include "{path}"\n' for path in folder.rglob("*.h"))
    subprocess.run(
        [program("cc"), "-fsyntax-only", "-Werror", "-xc", "-"], input=source, text=True, check=True
    )


def test_writing_again_replaces_the_vectors_and_keeps_other_files(tmp_path):
    model = npu_sim.load(DENSE)
    (tmp_path / "notes.txt").write_text("mine")
    npu_sim.write_vectors(model, tmp_path, samples=2)
    (tmp_path / "sample0/outputs/wave.vcd").write_text("mine")
    assert npu_sim.write_vectors(model, tmp_path, formats=["hex"]).other_files == 1
    assert not (tmp_path / "sample1").exists()
    assert not list(tmp_path.rglob("*.h"))
    assert (
        (tmp_path / "notes.txt").read_text() == (tmp_path / "sample0/outputs/wave.vcd").read_text() == "mine"
    )


def test_a_file_in_the_way_stops_it_before_anything_changes(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "something else"}')
    before = listing(tmp_path)
    with pytest.raises(npu_sim.OutputError, match=r"manifest\.json is in the way"):
        npu_sim.write_vectors(npu_sim.load(DENSE), tmp_path)
    assert listing(tmp_path) == before


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    model, folder = npu_sim.load(DENSE), tmp_path / "vectors"
    npu_sim.write_vectors(model, folder)
    (tmp_path / "mine").write_text("mine")
    document = json.loads((folder / "manifest.json").read_text())
    document["groups"][0]["tensors"]["x"]["files"] = {"../../../mine": 0}
    (folder / "manifest.json").write_text(json.dumps(document))
    with pytest.raises(npu_sim.InputError, match="must stay inside"):
        npu_sim.write_vectors(model, folder)
    assert (tmp_path / "mine").exists()


def test_a_failure_leaves_things_as_they_were(tmp_path, monkeypatch):
    model = npu_sim.load(DENSE)
    npu_sim.write_vectors(model, tmp_path / "old")
    before = listing(tmp_path)

    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "count_hits", full)
    for name in ("old", "new"):
        with pytest.raises(npu_sim.OutputError, match="No space left"):
            npu_sim.write_vectors(model, tmp_path / name, seed=1)
    assert listing(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_the_command_reports_hits_and_refuses_an_unknown_layer(tmp_path):
    done = cli("vectors", MODELS / "add_int16.tosa", "--output-dir", tmp_path, "--stimulus", "ties", "--json")
    assert (done.code, done.json["stimulus"], done.json["layers"][0]["name"]) == (0, "ties", "add")
    refused = cli("vectors", DENSE, "--output-dir", tmp_path, "--layer", "nothing")
    assert refused.code == 2
    assert "no layer 'nothing'" in refused.err


def test_a_tile_that_lies_wholly_in_the_padding_has_no_input(tmp_path):
    builder = GraphBuilder()
    x = builder.input("x", (1, 2, 16, 4), DType.INT8)
    constants = (
        builder.constant(np.ones((8, 1, 1, 4)), DType.INT8),
        builder.constant(np.arange(8), DType.INT32),
    )
    model = npu_sim.Model(builder.finish([builder.add(ops.Conv2d(pad=(20, 20, 0, 0)), x, *constants)]))
    target = npu_sim.load_target("reference", SMALL_SRAM)
    npu_sim.write_vectors(model, tmp_path, stimulus="accumulator", formats=["npy"], target=target)
    assert "input0" not in cases(tmp_path)[0]["tensors"]
    assert npu_sim.measure_headroom(model, samples=1, target=target).worst_case_bits == 11
