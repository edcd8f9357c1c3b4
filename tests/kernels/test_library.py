"""The cache of compiled kernels, and when a job waits for the compiler."""

import os
import shutil
import subprocess
import sys

import pytest

import npu_sim
from npu_sim import files
from npu_sim.kernels import isa, library
from npu_sim.kernels.policy import Policy

JOB = """
import sys
import numpy as np
from npu_sim.ir import ops
from npu_sim.kernels.batch.runner import BatchRunner
from npu_sim.ir import Context, DType, GraphBuilder

builder = GraphBuilder()
weights = builder.constant(np.ones((1, 256, 256)), DType.INT8)
graph = builder.finish([builder.add(ops.MatMul(), builder.input("x", (1, 64, 256), DType.INT8), weights)])
runner = BatchRunner(graph)
(sums,) = runner.run([np.ones((int(sys.argv[1]), 1, 64, 256), np.int8)], Context())
assert (sums == 256).all()
print("kernels" if runner.partitions[0].builder else "plain", "numba" if "numba" in sys.modules else "")
"""


def job(samples, cache):
    environment = os.environ | {files.CACHE_VARIABLE: str(cache)}
    done = subprocess.run(
        [sys.executable, "-c", JOB, str(samples)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def warm_cache(tmp_path):
    library.load(isa.choose())
    if not library.is_cached(isa.choose()):
        pytest.skip("needs a cache folder that can be written")
    return shutil.copytree(files.cache_folder(), tmp_path / "cache")


def test_a_small_job_neither_compiles_nor_imports_numba(tmp_path):
    assert job(8, tmp_path) == ["plain"]
    assert not list(tmp_path.iterdir())


def test_a_warm_cache_serves_a_small_job_without_numba(warm_cache):
    assert job(8, warm_cache) == ["kernels"]


def test_a_big_job_replaces_a_damaged_file(warm_cache):
    for path in warm_cache.glob("transfer-*"):
        path.write_bytes(path.read_bytes()[:-100])
    assert job(1000, warm_cache) == ["kernels", "numba"]
    assert job(8, warm_cache) == ["kernels"]


@pytest.mark.long
def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert job(1000, tmp_path / "file" / "cache") == ["kernels", "numba"]


@pytest.fixture
def cold(monkeypatch):
    monkeypatch.setattr(library, "is_compiled", lambda isa: False)


def test_a_repeated_job_gets_the_kernels(cold):
    jobs = Policy(0.01)
    assert [jobs.kernels_for(1) for _ in range(4)] == [None, None, isa.choose(), isa.choose()]


def test_small_jobs_of_one_model_add_up(cold):
    jobs = Policy(0.6)
    assert [jobs.kernels_for(1) for _ in range(2)] == [None, isa.choose()]


def test_small_jobs_of_different_models_never_wait(cold):
    assert not any(Policy(0.6).kernels_for(1) for _ in range(10))


def test_repeating_a_trivial_job_does_not_compile(cold):
    jobs = Policy(0.001)
    assert not any(jobs.kernels_for(1) for _ in range(100))


def test_an_instruction_set_that_the_processor_lacks():
    with pytest.raises(npu_sim.Error, match=r"no 'sve9' kernels; it can run: .*portable"):
        Policy(1, "sve9")
