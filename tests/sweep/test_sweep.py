import csv
import shutil

import pytest

import npu_sim
from npu_sim.files import CACHE_VARIABLE
from npu_sim.sweep import runner
from tests.cli.running import cli
from tests.graphs import target_with
from tests.support import MODELS, package

MODEL = MODELS / "ds_cnn.tosa"
TARGETS = ["ethos-u55-32", "ethos-u55-256"]
GRID = {"memory.sram.size_bytes": [8192, 20480, 65536], "memory.external.bytes_per_cycle": [0, 1]}


@pytest.fixture(scope="module")
def result():
    return npu_sim.run_sweep([MODEL], TARGETS, GRID, workers=2)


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
        alone = npu_sim.Emulator(npu_sim.load(MODEL), target_with(0, row.target, **row.settings)).estimate()
        assert (row.npu_cycles, row.sram_bytes) == (alone.npu_cycles, alone.sram_bytes)


def test_the_front_is_exactly_the_points_that_nothing_beats():
    grid = {"memory.sram.size_bytes": [20480, 65536], "npu.clock_mhz": [100, 400]}
    rows = npu_sim.run_sweep([MODEL], TARGETS, grid, workers=1).rows
    costs = [(row.latency_ms, row.macs_per_cycle, row.sram_bytes) for row in rows]
    beaten = [any(o != c and all(map(lambda a, b: a <= b, o, c)) for o in costs) for c in costs]
    assert [not row.pareto for row in rows] == beaten
    assert 0 < sum(beaten) < len(rows)


def test_an_interrupted_sweep_resumes(result, tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    computed, estimate_batch = [], runner.estimate_batch

    def interrupting(batch):
        computed.append(batch)
        if len(computed) == 3:
            raise KeyboardInterrupt
        return estimate_batch(batch)

    monkeypatch.setattr(runner, "estimate_batch", interrupting)
    with pytest.raises(KeyboardInterrupt):
        npu_sim.run_sweep([MODEL], TARGETS, GRID, workers=1)
    assert npu_sim.run_sweep([MODEL], TARGETS, GRID, workers=1) == result
    assert len(computed) == 3 + 2
    assert not list(tmp_path.rglob("*.json"))


def test_a_dask_cluster_gives_the_same_table(result):
    package("distributed")
    from distributed import LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        assert npu_sim.run_sweep([MODEL], TARGETS, GRID, scheduler=cluster.scheduler_address) == result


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
