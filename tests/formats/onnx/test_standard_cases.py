"""The cases that the onnx package ships for each operator: each matches, or is refused as unsupported.

standard_cases.txt names those that match, so that an operator which stops loading fails the test.
"""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from npu_sim.errors import UnsupportedError
from npu_sim.model import evaluate, load

# The first expect a wrap where the standard saturates; the others are not what onnxruntime computes.
DISPUTED = (
    "D_int8_float",
    "resize_downsample_scales_linear_align_corners",
    "resize_downsample_scales_cubic_align_corners",
)
PINNED = Path(__file__).with_name("standard_cases.txt")


def outputs_of(case, inputs, path):
    """Only the first input stays one, since shapes and axes must be constants here."""
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    named = list(zip((value.name for value in proto.graph.input), inputs, strict=True))
    proto.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in named[1:])
    onnx.save(proto, path)
    return evaluate(load(path), dict(named[:1])).values()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::npu_sim.errors.HazardWarning")
def test_standard_cases(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases(None)
    matched = set()
    for case in cases:
        inputs, expected = case.data_sets[0]
        is_plain = all(isinstance(value, np.ndarray | np.generic) for value in (*inputs, *expected))
        if not is_plain or any(part in case.name for part in DISPUTED) or (inputs and not inputs[0].size):
            continue
        try:
            outputs = outputs_of(case, list(map(np.asarray, inputs)), tmp_path / "case.onnx")
        except UnsupportedError:
            continue
        for ours, theirs in zip(outputs, expected, strict=True):
            tolerance = {"rtol": 2e-3, "atol": 1e-5} if ours.dtype.kind == "f" else {"rtol": 0}
            assert ours.shape == theirs.shape, case.name
            np.testing.assert_allclose(
                ours.astype(float), theirs.astype(float), err_msg=case.name, **tolerance
            )
        matched.add(case.name)
    found = tmp_path / PINNED.name
    found.write_text("".join(f"{name}\n" for name in sorted(matched)))
    pinned = set(PINNED.read_text().split())
    # Another release of onnx may lack a pinned case, which is no loss of ours.
    shipped = pinned & {case.name for case in cases}
    assert len(shipped) > 0.9 * len(pinned), f"onnx {onnx.__version__} has renamed its cases; see {found}"
    assert sorted(shipped - matched) == [], "these cases matched before, and are now refused"
    if gained := sorted(matched - pinned):
        print(f"{len(gained)} more cases match; copy {found} to {PINNED} to pin them: {gained}")
