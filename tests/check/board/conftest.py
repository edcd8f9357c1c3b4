import ctypes
import subprocess

import pytest

import npu_sim
from tests.support import MODELS, ROOT, program


@pytest.fixture(scope="session")
def classifier():
    return npu_sim.load(MODELS / "tiny_cnn_int8.tflite")


@pytest.fixture(scope="session")
def small():
    return npu_sim.load(MODELS / "fully_connected.tosa")


@pytest.fixture(scope="session")
def agent_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("agent") / "agent.so"
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror"]
    source = ROOT / "tools/firmware/agent/npu_agent.c"
    subprocess.run([program("gcc"), *strict, "-shared", "-fPIC", source, "-o", path], check=True)
    return ctypes.CDLL(str(path))
