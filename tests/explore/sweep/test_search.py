import subprocess
import sys

import pytest

import npu_sim
from npu_sim.explore.sweep import workers
from npu_sim.files import CACHE_VARIABLE
from tests.cli.running import cli
from tests.support import MODELS, ROOT, package

MODEL = MODELS / "tanh_int8.tosa"
GRID = {"memory.sram.bytes_per_cycle": [1, 2, 4, 8], "memory.sram.size_bytes": [8192, 16384, 32768]}


def search(**options):
    package("optuna")
    return npu_sim.run_sweep([MODEL], None, GRID, **{"search": 5, "max_latency_ms": 1e-6} | options)


@pytest.fixture(scope="module")
def result():
    return search(workers=1)


def test_a_search_gives_some_of_the_full_sweeps_rows(result):
    full = search(search=None, workers=1)
    assert (len(result.designs), result.grid_size) == (5, 12)
    assert all(row.latency_ms == full.rows[row.design].latency_ms for row in result.rows)


def test_a_search_stops_when_no_cheaper_design_is_left():
    found = search(search=11, max_latency_ms=10, workers=1)
    assert list(found.best.settings.values()) == [1, 8192]
    assert len(found.designs) < 11


def test_an_interrupted_search_resumes(result, tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    computed, estimate_batch = [], workers.estimate_batch

    def interrupting(batch):
        computed.append(batch)
        if len(computed) == 4:
            raise KeyboardInterrupt
        return estimate_batch(batch)

    monkeypatch.setattr(workers, "estimate_batch", interrupting)
    with pytest.raises(KeyboardInterrupt):
        search(workers=1)
    assert search(workers=1) == result
    assert len(computed) == 5 + 1
    assert not list(tmp_path.rglob("*.json"))


def test_a_dask_cluster_gives_the_same_search(result):
    package("distributed")
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "protocol": "tcp"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        assert search(scheduler=cluster.scheduler_address) == result


def test_a_grid_too_large_to_list_is_searched_for_its_front():
    package("optuna")
    fields = ("npu.clock_mhz", "memory.sram.bytes_per_cycle", "memory.external.bytes_per_cycle")
    values = ",".join(map(str, range(1, 101)))
    arguments = ("sweep", MODEL, "--workers", 1, *(f"--set={field}={values}" for field in fields))
    refused, searched = cli(*arguments), cli(*arguments, "--search", 12)
    assert (refused.code, "--search" in refused.err) == (2, True)
    assert (searched.code, "12 designs searched of 1,000,000" in searched.out) == (0, True)


def test_a_misspelt_field_is_bad_input_to_a_search_too():
    package("optuna")
    done = cli("sweep", MODEL, "--set", "memory.sram.size=1,2,3", "--search", 2, "--workers", 1)
    assert (done.code, "size_bytes" in done.err) == (2, True)


@pytest.mark.long
def test_a_fifth_of_the_estimates_finds_the_best_design(tmp_path):
    package("optuna")
    command = [sys.executable, ROOT / "tools/search_benchmark.py", "--rows", tmp_path / "rows.json"]
    assert subprocess.run(command, check=False).returncode == 0
