import random
from dataclasses import replace

import numpy as np
import pytest

import npu_sim
from npu_sim.explore.sweep import judging
from npu_sim.explore.sweep.results import Budgets, Design
from npu_sim.explore.sweep.space import DesignSpace
from tests.cli.running import cli
from tests.ethosu import control_flow
from tests.support import MODELS

DENSE, TANH = MODELS / "fully_connected.tosa", MODELS / "tanh_int8.tosa"
MACS, SRAM, PORT = "npu.macs_per_cycle", "memory.sram.size_bytes", "memory.sram.bytes_per_cycle"
GRID = {PORT: [2, 8, 32], SRAM: [65536, 8192]}
SUM_BITS = "datapath.accumulator_bits"


def sweep(models=(DENSE,), targets=None, grid=GRID, **options):
    return npu_sim.run_sweep(models, targets, grid, workers=1, **options)


def command(*arguments):
    return cli("sweep", *arguments, "--workers", 1)


@pytest.fixture(scope="module")
def alone():
    """Each design's latency, energy and area, without a sweep."""
    figures = {}
    for port in GRID[PORT]:
        for size in GRID[SRAM]:
            target = npu_sim.load_target("reference", {PORT: port, SRAM: size})
            both = [npu_sim.Emulator(npu_sim.load(model), target).estimate() for model in (DENSE, TANH)]
            figures[port, size] = tuple(
                max(getattr(each, name) for each in both) for name in ("latency_ms", "energy_uj", "area_mm2")
            )
    return figures


def test_the_best_design_is_the_smallest_within_the_budgets_on_every_model(alone):
    limit = alone[8, 8192][0]
    result = sweep([DENSE, TANH], max_latency_ms=limit)
    found = {tuple(d.settings.values()): (d.latency_ms, d.energy_uj, d.area_mm2) for d in result.designs}
    assert found == alone
    assert (result.best.settings, result.nearest) == ({PORT: 8, SRAM: 8192}, None)
    assert result.axes == ("latency_ms", "energy_uj", "area_mm2")


def test_the_written_target_gives_the_figures_of_the_winner(alone, tmp_path):
    settings = ("--set", f"{PORT}=2,8,32", "--set", f"{SRAM}=64KiB,8KiB")
    budget = ("--max-latency-ms", alone[8, 8192][0])
    done = command(DENSE, TANH, *settings, *budget, "--write-target", path := tmp_path / "chip.toml")
    assert (done.code, f"{PORT}=8, {SRAM}=8KiB" in done.out.splitlines()[0]) == (0, True)
    (design,) = sweep([DENSE, TANH], [path], {}).designs
    assert (design.latency_ms, design.energy_uj, design.area_mm2) == alone[8, 8192]


def test_a_miss_names_the_nearest_design_and_what_blocks_it_and_writes_no_target(alone, tmp_path):
    (path := tmp_path / "chip.toml").write_text("kept")
    latency, _, area = alone[8, 8192]
    budgets = ("--max-latency-ms", latency, "--max-area-mm2", area / 1.01)
    done = command(
        DENSE, TANH, "--set", f"{PORT}=2,8,32", "--set", f"{SRAM}=8KiB", *budgets, "--write-target", path
    )
    first, second = done.out.splitlines()[:2]
    assert (done.code, path.read_text()) == (1, "kept")
    assert "No design meets" in first
    assert f"{PORT}=8," in first
    assert second.startswith("Blocked by area")
    assert "1.0% over" in second


def test_a_design_on_which_one_model_does_not_fit_has_no_score():
    result = sweep(
        [TANH, MODELS / "ds_cnn.tosa"],
        ["ethos-u55-32"],
        {SRAM: [4096, 8192]},
        compiler="npu-sim",
        max_latency_ms=1e3,
    )
    assert [row.status for row in result.rows] == ["ok", "ok", "does not fit", "does not fit"]
    assert (result.best, result.front, result.nearest.settings) == (None, [], {SRAM: 8192})
    assert result.nearest.reason.startswith("ds_cnn.tosa")


def test_an_unbounded_latency_is_on_no_front_and_meets_no_budget(tmp_path):
    control_flow.model(control_flow.MODELS["on_data"]).save(model := tmp_path / "loop.tosa")
    result = sweep([model], grid={}, max_latency_ms=1e6)
    assert (result.best, result.front, result.pareto_front) == (None, [], [])
    assert "--loop-count" in result.nearest.reason
    assert sweep([model], grid={}, max_latency_ms=1e6, loop_count=3).best


def test_energy_that_leaves_out_the_host_meets_no_budget():
    grid = {"support.operators": [["CONV2D", "RESCALE"]], "energy.host_mw": ["none", 10]}
    partial, whole = sweep([MODELS / "tiny_cnn_int8.tflite"], grid=grid, max_energy_uj=1e6).designs
    assert partial.energy_uj < whole.energy_uj
    assert (partial.meets_budgets, partial.pareto, whole.meets_budgets) == (False, False, True)


def test_without_coefficients_the_cost_is_the_provisioned_macs_and_memory():
    targets, grid = ["ethos-u55-256", "ethos-u55-32"], {SRAM: [65536, 8192]}
    result = sweep(targets=targets, grid=grid, compiler="npu-sim", max_latency_ms=10)
    assert result.axes == ("latency_ms", "macs_per_cycle", "memory_bytes")
    assert (result.best.target, result.best.memory_bytes) == ("ethos-u55-32", 8192)
    assert {design.memory_bytes for design in result.front} == {8192}
    with pytest.raises(npu_sim.InputError, match=r"\[energy\] table.*ethos-u55-32"):
        sweep(targets=targets, max_energy_uj=10)


def test_a_target_that_cannot_meet_an_energy_budget_does_not_change_what_cheapest_means():
    result = sweep(targets=["ethos-u55-32", "reference"], grid={}, compiler="npu-sim", max_energy_uj=10)
    assert (result.best.target, result.axes[-1]) == ("reference", "area_mm2")
    assert [(miss.figure, miss.value) for miss in result.designs[0].misses] == [("energy_uj", None)]


def test_a_field_that_costs_nothing_is_named():
    result = sweep(grid={"memory.external.bytes_per_cycle": [1, 8], PORT: [8, 16]}, max_latency_ms=10)
    assert result.notes[-1] == "The cost takes no account of memory.external.bytes_per_cycle."


@pytest.mark.parametrize("seed", range(20))
def test_the_front_holds_each_undominated_score_once(seed):
    rng, base = random.Random(seed), npu_sim.load_target("reference")
    scores = [tuple(rng.randint(1, 4) for _ in range(4)) for _ in range(30)]
    axes = ("latency_ms", "energy_uj", "area_mm2", "accuracy_loss")
    designs = [Design(n, "", {}, base, **dict(zip(axes, each, strict=True))) for n, each in enumerate(scores)]
    designs.append(replace(designs[0], number=30, latency_ms=0, reason="unbounded"))
    front = judging.judged(DesignSpace([base], {}), designs, [], Budgets()).front
    unbeaten = {s for s in scores if not any(o != s and all(np.less_equal(o, s)) for o in scores)}
    assert sorted(scores[design.number] for design in front) == sorted(unbeaten)


def test_linked_fields_advance_together():
    settings = ("--set", f"{MACS}=64,128", "--set", f"{SRAM}=8192,16384", "--set", f"{PORT}=8,16")
    designs = command(TANH, *settings, "--link", f"{PORT}, {MACS}", "--json").json["designs"]
    assert [" ".join(design["settings"].values()) for design in designs] == [
        "64 8192 8",
        "64 16384 8",
        "128 8192 16",
        "128 16384 16",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ("--set", f"{MACS}=64,128", "--set", f"{PORT}=8", "--link", f"{MACS},{PORT}"),
            "same number of values",
        ),
        (("--set", f"{MACS}=64,128", "--link", f"{MACS},{PORT}"), "no values"),
        (("--set", f"{MACS}=64,128", "--link", MACS), "at least two"),
        (("--max-latency-ms", "nan"), "above 0"),
        (("--max-accuracy-loss", 5), "fraction"),
        (("--write-target", "chip.toml"), "needs a budget"),
        (("--labels", "labels.npy"), "needs --input"),
        (("--input", "a.npy", "--input", "b.npy"), "one for each"),
        (("--input", "missing.npy"), "missing.npy"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    done = command(TANH, *arguments)
    assert (done.code, message in done.err) == (2, True)


def test_the_winner_does_not_replace_the_target_that_it_came_from(tmp_path):
    (path := tmp_path / "mine.toml").write_text(text := 'extends = "reference"\n')
    done = command(TANH, "--target", path, "--max-latency-ms", 10, "--write-target", path)
    assert (done.code, path.read_text()) == (2, text)


def test_a_datapath_that_changes_results_wins_only_if_the_loss_is_allowed():
    grid = {SUM_BITS: [12, 24, 32]}
    result = sweep(grid=grid, max_latency_ms=10)
    assert result.axes[-1] == "accuracy_loss"
    assert [(d.accuracy == 1, d.pareto) for d in result.designs] == [
        (False, True),
        (True, True),
        (True, False),
    ]
    assert result.best.settings == {SUM_BITS: 24}
    assert sweep(grid=grid, max_area_mm2=result.designs[0].area_mm2).nearest.settings == {SUM_BITS: 24}
    assert sweep(grid=grid, max_accuracy_loss=1).best.settings == {SUM_BITS: 12}


@pytest.mark.filterwarnings("ignore::npu_sim.errors.HazardWarning")
def test_with_labels_the_accuracy_is_top_1(tmp_path):
    model = npu_sim.load(DENSE)
    (given,) = model.inputs
    samples = np.random.default_rng(0).integers(-128, 128, (20, *given.shape), np.int8)

    def classes(outputs):
        return np.array([next(iter(outputs({given.name: each}).values())).argmax() for each in samples])

    labels = classes(lambda sample: npu_sim.evaluate(model, sample))
    labels[:5] = labels[:5] == 0
    np.save(tmp_path / "x.npy", samples)
    np.save(tmp_path / "y.npy", labels)
    data = ("--input", tmp_path / "x.npy", "--labels", tmp_path / "y.npy")
    narrow, wide = command(DENSE, "--set", f"{SUM_BITS}=12,32", *data, "--json").json["designs"]
    emulator = npu_sim.Emulator(model, npu_sim.load_target("reference", {SUM_BITS: 12}))
    right = int(np.sum(classes(emulator.run) == labels))
    assert (wide["accuracy"], wide["accuracy_loss"]) == (0.75, 0)
    assert (narrow["accuracy"], narrow["accuracy_loss"]) == (right / 20, (15 - right) / 20)
