"""The figures of docs/energy.md. tools/compare_zigzag.py says how to install ZigZag."""

import runpy

import pytest

from tests.support import ROOT

PYTHON = ROOT / "build" / "zigzag" / "bin" / "python"
RESNET = ROOT.parent / "shared" / "corpus" / "tflite" / "pretrainedResnet_quant.tflite"
STRIDED_1X1 = (6, 10)


@pytest.mark.long
@pytest.mark.skipif(not (PYTHON.exists() and RESNET.exists()), reason="needs build/zigzag and ../shared")
def test_resnet_8_agrees_with_zigzag():
    counts = runpy.run_path(str(ROOT / "tools" / "compare_zigzag.py"))["compare"](str(PYTHON), RESNET)
    assert len(counts) == 9
    for index, (ours, theirs) in counts.items():
        for name in ("macs", "input_buffer read", "accumulators written"):
            assert ours[name] == theirs[name] > 0
        if index not in STRIDED_1X1:
            assert ours["picojoules"] == pytest.approx(theirs["picojoules"], rel=0.1)
    ours, theirs = (sum(pair[side]["picojoules"] for pair in counts.values()) for side in (0, 1))
    assert f"| Energy | {ours / theirs - 1:+.1%} |" in (ROOT / "docs" / "energy.md").read_text()
