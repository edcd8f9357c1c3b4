"""On an Ethos-U the plain call answers for the file that Vela compiles by hand."""

import csv
import dataclasses
import warnings

import numpy as np
import pytest

import npu_sim
from npu_sim.compiler.vela import run_vela, vela_version
from npu_sim.compiler.vela.settings import SETTINGS_FILE, settings_for
from npu_sim.ethosu.interface import with_interface
from tests.cli.running import cli
from tests.ethosu import models
from tests.ethosu.random_graphs import write_random_graph
from tests.ethosu.support import random_inputs
from tests.graphs import assert_same
from tests.support import MODELS, shared, shared_names

U55, U65, U85 = FAMILIES = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"
TINY_CNN = MODELS / "tiny_cnn_int8.tflite"
QUANTISED_CORPUS = [
    name for name in shared_names("corpus/tflite/**/*.tflite") if "float" not in name and "vela" not in name
]


def by_hand(path, folder, target):
    """Vela's file for the target's settings, and the SRAM in its own summary."""
    settings = settings_for(npu_sim.load_target(target))
    (folder / SETTINGS_FILE).write_text(settings.ini)
    compiled = run_vela(path, folder / target, settings.arguments, cwd=folder).path
    (summary,) = compiled.parent.glob("*_summary_*.csv")
    (row,) = csv.DictReader(summary.read_text().splitlines())
    return npu_sim.load(compiled), round(1024 * float(row["sram_memory_used"]))


def assert_as_by_hand(path, folder, target):
    model = npu_sim.load(path)
    plain = npu_sim.Emulator(model, target)
    try:
        compiled, vela_sram = by_hand(path, folder, target)
    except npu_sim.UnsupportedError:
        assert "fails on this file" in plain.estimate().notes[0]
        (sample,) = random_inputs(model, 1)
        assert_same(plain.run(sample), npu_sim.evaluate(model, sample))
        return
    flashed = npu_sim.Emulator(
        dataclasses.replace(compiled, graph=with_interface(compiled.graph, model.graph)), target
    )
    with warnings.catch_warnings(action="ignore", category=npu_sim.HazardWarning):
        for sample in random_inputs(model, 1 + bool(model.graph.states)):
            assert_same(plain.run(sample), flashed.run(sample))
    ours, theirs = plain.estimate(), flashed.estimate()
    assert (ours.npu_cycles, ours.sram_bytes) == (theirs.npu_cycles, theirs.sram_bytes)
    assert ours.sram_bytes >= vela_sram
    assert on_host(ours) == on_host(theirs)
    assert {row.layer for row in ours.layers} <= {node.layer for node in model.graph.all_nodes()}
    assert (ours.compiler, ours.vela_version) == ("vela", vela_version())


def on_host(estimate):
    return sorted((row.kind, row.host_ms) for row in estimate.layers if row.host_ms)


@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 100))]
)
def test_a_random_graph(tmp_path, seed, target):
    assert_as_by_hand(write_random_graph(tmp_path, seed), tmp_path, target)


@pytest.mark.long
@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.parametrize("name", QUANTISED_CORPUS)
def test_a_published_model(tmp_path, name, target):
    assert_as_by_hand(shared(name), tmp_path, target)


def test_each_compiler_says_what_it_timed():
    vela, own, cpu = (
        cli("estimate", TINY_CNN, "--target", U55, "--json", *option).json
        for option in ([], ["--compiler", "npu-sim"], ["--compiler", "cpu"])
    )
    assert (vela["compiler"], vela["vela_version"], vela["host_ms"]) == ("vela", vela_version(), 0)
    assert vela["validation"].startswith("validated against")
    assert (own["compiler"], own["vela_version"]) == ("npu-sim", None)
    assert own["validation"].startswith("not validated: this is a what-if plan")
    assert (cpu["npu_cycles"], {row["runs_on"] for row in cpu["layers"]}) == (0, {"host"})
    assert cpu["validation"].startswith("not validated")


def test_the_cpu_gives_the_models_own_bits():
    model = npu_sim.load(TINY_CNN)
    (sample,) = random_inputs(model, 1)
    assert_same(npu_sim.Emulator(model, U55, "cpu").run(sample), npu_sim.evaluate(model, sample))


def test_a_target_file_can_name_our_compiler(tmp_path):
    (path := tmp_path / "mine.toml").write_text(f'extends = "{U55}"\ncompiler = "npu-sim"\n')
    assert npu_sim.Emulator(npu_sim.load(TINY_CNN), path).compiler == "npu-sim"


@pytest.mark.parametrize("setting", ["support.max_stride=1", "datapath.table_entries=65"])
def test_a_field_that_vela_cannot_follow_is_refused(setting):
    done = cli("estimate", TINY_CNN, "--target", U55, "--set", setting)
    assert done.code == 2
    assert setting.split("=")[0] in done.err
    assert "--compiler npu-sim" in done.err


def test_an_arithmetic_that_vela_cannot_follow_is_refused():
    with pytest.raises(npu_sim.UnsupportedError, match="cannot follow the arithmetic 'xnnpack'"):
        npu_sim.Emulator(npu_sim.load(TINY_CNN, arithmetic="xnnpack"), U55)


def test_a_layer_of_many_operations_is_one_row(tmp_path):
    n = models.Net("int8")
    result = models.conv(n, models.transpose(n, n.input(1, 3, 40, 40), [0, 2, 3, 1]), 8)
    (path := tmp_path / "planar.tflite").write_bytes(n.serialized(result))
    estimate = npu_sim.Emulator(npu_sim.load(path), U55).estimate()
    assert [row.kind for row in estimate.layers] == ["TRANSPOSE", "CONV_2D"]


def test_an_indexed_dma_has_the_row_of_its_gather(tmp_path):
    n = models.Net("int8")
    table, indices = n.constant(50, 16), n.input(7, dtype=np.int32, scale=None)
    result = n.add("GATHER", [table, indices], n.like(table, [7, 16]), "Gather")
    (path := tmp_path / "embedding.tflite").write_bytes(n.serialized(result))
    model = npu_sim.load(path)
    rows = npu_sim.Emulator(model, U85).estimate().layers
    assert [(row.layer, row.runs_on) for row in rows] == [(model.graph.layers[0], "npu")]


def test_host_layers_keep_their_identity_in_a_file_without_names(tmp_path):
    n = models.Net("int8")
    result = models.around_the_cpu(n)
    for tensor in n.graph.tensors:
        tensor.name = ""
    (path := tmp_path / "nameless.tflite").write_bytes(n.serialized(result))
    model = npu_sim.load(path)
    assert [row.layer for row in npu_sim.Emulator(model, U55).estimate().layers] == model.graph.layers


def test_the_first_run_names_a_miscompiled_layer(tmp_path):
    n = models.Net("int8")
    x, edges = models.conv(n, n.input(1, 5, 6, 7), 8), [[0, 0], [0, 0], [0, 0], [2, 2]]
    padded = n.add("MIRROR_PAD", [x, n.integers(edges)], n.like(x, [1, 5, 6, 12]), "MirrorPad")
    (path := tmp_path / "mirror.tflite").write_bytes(n.serialized(models.conv(n, padded, 4)))
    model = npu_sim.load(path)
    (sample,) = random_inputs(model, 1)
    batch = {name: value[None] for name, value in sample.items()}
    for method, inputs in (("run", sample), ("run_batch", batch)):
        emulator = npu_sim.Emulator(model, U55)
        with pytest.warns(npu_sim.MiscompilationWarning, match=r"layer 1 .*MIRROR_PAD"):
            getattr(emulator, method)(inputs)
        assert [each.layer for each in emulator.departures] == [model.graph.layers[1]]
        with warnings.catch_warnings(action="error"):
            getattr(emulator, method)(inputs)


def test_the_chosen_shape_is_compiled_as_tflite(tmp_path):
    def write(name, side, signature):
        n = models.Net("int8")
        result = models.pool(
            n, "MAX", models.conv(n, n.input(1, side, side, 3), 8), (2, 2), (2, 2), models.SAME
        )
        for tensor in n.graph.tensors:
            tensor.shapeSignature = [1, -1, -1, tensor.shape[3]] if signature and not tensor.buffer else None
        (tmp_path / name).write_bytes(n.serialized(result))
        return tmp_path / name

    chosen = npu_sim.load(write("free.tflite", 1, True), shapes={"t0": (1, 24, 24, 3)})
    fixed = npu_sim.load(write("fixed.tflite", 24, False))
    assert npu_sim.Emulator(chosen, U55).estimate() == npu_sim.Emulator(fixed, U55).estimate()


def test_a_hybrid_layer_is_refused_where_tflite_micro_is_the_runtime(tmp_path):
    n = models.Net("int8")
    x, weights = n.input(1, 8, dtype=np.float32, scale=None), n.constant(4, 8, zero_point=0)
    result = n.add("FULLY_CONNECTED", [x, weights, -1], n.like(x, [1, 4]), "FullyConnected")
    (path := tmp_path / "hybrid.tflite").write_bytes(n.serialized(result))
    done = cli("estimate", path, "--target", U55)
    assert (done.code, "tflite-micro refuses" in done.err) == (2, True)
    assert cli("estimate", path, "--target", "nxp-imx93").code == 0


@pytest.mark.parametrize(
    ("name", "figure", "expected"),
    [
        ("depthwise_mult2", "latency_ms", 7.120),
        ("shuffle", "npu_cycles", 521_083),
        ("channels17", "sram_bytes", 1.01 * 2**20),
        ("bilinear_4x", "npu_cycles", 0),
    ],
)
def test_models_on_which_our_own_plan_is_far_from_velas(name, figure, expected):
    estimate = npu_sim.Emulator(npu_sim.load(shared(f"faults/{name}.tflite")), U55).estimate()
    assert getattr(estimate, figure) == pytest.approx(expected, rel=0.005)


def test_a_model_fits_only_if_velas_program_does():
    arguments = ["estimate", shared("corpus/tflite/vww_96_int8.tflite"), "--target", U55, "--json", "--set"]
    done = cli(*arguments, "memory.sram.size_bytes=42KiB")
    assert (done.code, done.json["needed_bytes"]) == (1, 49_152 + done.json["tensors"]["runtime"])


def test_a_dropped_output_is_velas_fault():
    done = cli("estimate", shared("faults/dropped_output.tflite"), "--target", U85)
    assert (done.code, "dropped an output" in done.err, "'t9'" in done.err) == (2, True, True)


def test_a_file_on_which_vela_fails_is_partitioned():
    estimate = npu_sim.Emulator(npu_sim.load(shared("faults/loop1000.tflite")), U55).estimate()
    assert "gives no file to flash" in estimate.notes[0]
    assert {row.kind: row.runs_on for row in estimate.layers}["CONV_2D"] == "npu"
