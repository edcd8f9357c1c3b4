import csv
import importlib.metadata
import shutil
from dataclasses import replace

import pytest

import npu_sim
from npu_sim.explore.sweep import points, workers
from npu_sim.explore.sweep.space import DesignSpace
from npu_sim.files import CACHE_VARIABLE
from tests.cli.running import cli
from tests.ethosu import control_flow
from tests.graphs import target_with
from tests.support import MODELS, package, shared

MODEL = MODELS / "ds_cnn.tosa"
TFLITE = MODELS / "tiny_cnn_int8.tflite"
SMALL = MODELS / "tanh_int8.tosa"
TARGETS = ["ethos-u55-32", "ethos-u55-256"]
GRID = {"memory.sram.size_bytes": [8192, 20480, 65536], "memory.external.bytes_per_cycle": [0, 1]}


@pytest.fixture(scope="module")
def result():
    return npu_sim.run_sweep([MODEL], TARGETS, GRID, compiler="npu-sim", workers=2)


def test_each_point_is_the_estimate_or_its_reason(result):
    assert [row.status for row in result.rows[:6]] == [
        "failed",
        "does not fit",
        "failed",
        "ok",
        "failed",
        "ok",
    ]
    assert "bytes_per_cycle" in result.rows[0].reason
    assert "bytes of SRAM" in result.rows[1].reason
    for row in (row for row in result.rows if row.status == "ok"):
        alone = npu_sim.Emulator(
            npu_sim.load(MODEL), target_with(0, row.target, **row.settings), "npu-sim"
        ).estimate()
        assert (row.npu_cycles, row.sram_bytes) == (alone.npu_cycles, alone.sram_bytes)


def test_an_interrupted_sweep_resumes(result, tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    computed, estimate_batch = [], workers.estimate_batch

    def interrupting(batch):
        computed.append(batch)
        if len(computed) == 3:
            raise KeyboardInterrupt
        return estimate_batch(batch)

    monkeypatch.setattr(workers, "estimate_batch", interrupting)
    with pytest.raises(KeyboardInterrupt):
        npu_sim.run_sweep([MODEL], TARGETS, GRID, compiler="npu-sim", workers=1)
    assert npu_sim.run_sweep([MODEL], TARGETS, GRID, compiler="npu-sim", workers=1) == result
    assert len(computed) == 3 + 2
    assert not list(tmp_path.rglob("*.json"))


def test_a_dask_cluster_gives_the_same_table(result):
    package("distributed")
    from distributed import LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        assert (
            npu_sim.run_sweep([MODEL], TARGETS, GRID, compiler="npu-sim", scheduler=cluster.scheduler_address)
            == result
        )


def test_the_command_writes_a_table_in_which_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(MODELS / "tanh_int8.tosa", "=1+1.tosa")
    settings = ("--set", "npu.clock_mhz=100, 200", "--set", "npu.buffers.max_block=[8,8,16],[64,64,256]")
    done = cli("sweep", "=1+1.tosa", "missing.tosa", *settings, "--csv", "table.csv", "--workers", 1)
    with (tmp_path / "table.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert (done.code, "Pareto front" in done.out) == (0, True)
    assert [(row["model"], row["status"]) for row in rows] == [("'=1+1.tosa", "ok")] * 4 + [
        ("missing.tosa", "failed")
    ] * 4
    assert float(rows[0]["latency_ms"]) == 2 * float(rows[2]["latency_ms"])


def test_a_misspelt_field_is_bad_input():
    done = cli("sweep", MODEL, "--set", "memory.sram.size=1,2", "--workers", 1)
    assert (done.code, "size_bytes" in done.err) == (2, True)


def test_with_vela_each_point_is_the_plain_estimate():
    grid = {"memory.sram.size_bytes": [1 << 20, 64, 65536]}
    rows = npu_sim.run_sweep([TFLITE], ["ethos-u55-128"], grid, workers=1).rows
    assert [row.status for row in rows] == ["ok", "does not fit", "ok"]
    for row in rows[::2]:
        alone = npu_sim.Emulator(npu_sim.load(TFLITE), target_with(0, row.target, **row.settings)).estimate()
        assert (row.npu_cycles, row.sram_bytes) == (alone.npu_cycles, alone.sram_bytes)
        assert (row.compiler, row.vela_version) == ("vela", importlib.metadata.version("ethos-u-vela"))


def test_a_compiled_file_is_swept_on_its_own_target():
    compiled = shared("corpus/tflite/person_detect_vela.tflite")
    rows = cli("sweep", compiled, SMALL, "--workers", 1, "--json").json["rows"]
    alone = npu_sim.Emulator(npu_sim.load(compiled))
    assert [(row["target"], row["status"]) for row in rows] == [
        (alone.target.name, "ok"),
        ("reference", "ok"),
    ]
    assert rows[0]["npu_cycles"] == alone.estimate().npu_cycles


def test_points_of_another_compiler_or_vela_are_not_reused():
    source, target = points.ModelSource.of(str(TFLITE), {}, None), npu_sim.load_target("ethos-u55-128")
    (batch,) = points.batches_of([source], DesignSpace([target], {}), [0], "vela")
    older = replace(batch, vela_version="3.9.0")
    assert len({batch.key, older.key, replace(batch, compiler="npu-sim").key}) == 3
    with pytest.raises(npu_sim.UnavailableError, match=r"started with 3\.9\.0"):
        points.estimate_batch(older)


def test_points_are_kept_if_the_table_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    estimate_batch, table = workers.estimate_batch, tmp_path / "table.csv"
    monkeypatch.setattr(workers, "estimate_batch", lambda batch: table.mkdir() or estimate_batch(batch))
    done = cli("sweep", SMALL, "--csv", table)
    assert (done.code, "Pareto front" in done.out, "points are kept" in done.err) == (2, True, True)
    table.rmdir()
    monkeypatch.setattr(workers, "estimate_batch", lambda batch: pytest.fail("the point was not kept"))
    assert cli("sweep", SMALL, "--csv", table).code == 0
    assert len(table.read_text().splitlines()) == 2


def test_the_wait_for_a_cluster_whose_last_worker_died_is_reported_and_ends(tmp_path, monkeypatch):
    package("distributed")
    from distributed import LocalCluster

    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(workers, "_NO_WORKER_SECONDS", 1)
    grid = {"npu.clock_mhz": list(range(100, 200))}
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            processes=False,
            protocol="tcp",
        ) as cluster,
        pytest.warns(UserWarning, match="has no worker; waiting 1 s"),
        pytest.raises(npu_sim.UnavailableError, match=r"no worker for 1 s.*points are kept"),
    ):
        npu_sim.run_sweep(
            [MODEL],
            grid=grid,
            scheduler=cluster.scheduler_address,
            progress=lambda done: cluster.scale(0),
        )
    assert list(tmp_path.rglob("*.json"))


def test_a_placeholder_shape_gives_no_latency():
    model = shared("faults/dynamic_hw.tflite")
    (row,) = npu_sim.run_sweep([model], workers=1).rows
    assert (row.status, "--shape" in row.reason) == ("failed", True)


def test_a_loop_on_data_is_a_lower_bound_until_its_count_is_given(tmp_path):
    control_flow.model(control_flow.MODELS["on_data"]).save(model := tmp_path / "loop.tosa")
    (unknown,), (known,) = (cli("sweep", model, *n, "--json").json["rows"] for n in ((), ("--loop-count", 5)))
    assert ("lower bound" in unknown["reason"], known["reason"]) == (True, "")
    assert known["latency_ms"] > unknown["latency_ms"]
    for command in (["estimate"], ["run", "--output-dir", tmp_path]):
        assert cli(*command, model, "--loop-count", 5, "--json").json["latency_ms"] == known["latency_ms"]
