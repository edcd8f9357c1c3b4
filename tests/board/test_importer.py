import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import npu_sim
from npu_sim.board.importer import import_log
from npu_sim.report import boards
from tests.board.logs.samples import dequantised, executorch_log, kit_log, one_run

WRITERS = {
    "kit": kit_log,
    "executorch": lambda model, inputs, outputs: executorch_log(
        dequantised(model.inputs, inputs), dequantised(model.outputs, outputs)
    ),
}
INSERTS = st.sampled_from([b"", b"\n", b"nan", b"-inf", b"9" * 70, b"e99", b"[", b".", b"\xff", b"0"])


@pytest.mark.parametrize("writer", WRITERS)
@given(edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), INSERTS), min_size=1, max_size=4))
def test_any_damage_gives_a_report_or_an_error_of_ours(small, tmp_path, writer, edits):
    log = WRITERS[writer](small, *one_run(small)).encode()
    for place, length, insert in edits:
        at = int(place * len(log))
        log = log[:at] + insert + log[at + length :]
    (tmp_path / "log").write_bytes(log)
    with contextlib.suppress(npu_sim.InputError):
        report = import_log(tmp_path / "log", small)
        assert report.status in ("match", "mismatch", "not compared")
        assert boards.comparison(report)
