import itertools
import json

import pytest

import npu_sim
from tests.support import MODELS


@pytest.mark.parametrize("compiler", ["npu-sim", "vela"])
@pytest.mark.parametrize("clock_mhz", [400, 160, 333.3])
def test_slices_do_not_overlap_in_whole_nanoseconds(tmp_path, clock_mhz, compiler):
    target = npu_sim.load_target("ethos-u55-128", {"npu.clock_mhz": clock_mhz})
    estimate = npu_sim.Emulator(npu_sim.load(MODELS / "tiny_cnn_int8.tflite"), target, compiler).estimate()
    npu_sim.write_trace([estimate], tmp_path / "trace.json")
    events = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    slices = sorted((e["tid"], round(e["ts"] * 1000), round(e["dur"] * 1000)) for e in events)
    assert len(slices) > 3
    for (thread, start, length), (next_thread, next_start, _) in itertools.pairwise(slices):
        assert thread != next_thread or start + length <= next_start
    for event in events:
        # Each edge moves by at most half a nanosecond.
        assert abs(round(event["dur"] * 1000) - event["args"]["cycles"] * 1000 / clock_mhz) <= 1
