"""Files that ExecuTorch exported, against Arm's reference model and ExecuTorch's own runtime."""

import numpy as np
import pytest

import npu_sim
from npu_sim.check.board.agent import model_hash
from npu_sim.ethosu.segment import segments_of
from tests.check.board.conftest import agent_library as agent_library
from tests.check.board.logs.samples import executorch_log
from tests.check.board.mocks import AgentFirmware, computing_as, serving
from tests.cli.running import cli
from tests.ethosu.support import assert_batch_equals_run
from tests.support import shared, shared_names

MISCOMPILED = "corpus/executorch/encoder_u55/model.pte"
PROGRAMS = [name for name in shared_names("corpus/executorch/*/*pte") if name != MISCOMPILED]


def arrays(tensors, folder):
    return {each.name: np.load(folder / f"{at}.npy") for at, each in enumerate(tensors)}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_bit_is_as_expected(name):
    model = npu_sim.load(path := shared(name))
    inputs, emulator = arrays(model.inputs, path.parent / "input-0"), npu_sim.Emulator(model)
    batch = emulator.run_batch({name: value[None] for name, value in inputs.items()})
    for outputs in (
        emulator.run(inputs),
        npu_sim.evaluate(model, inputs),
        {n: v[0] for n, v in batch.items()},
    ):
        for output, expected in arrays(model.outputs, path.parent / "expected-0").items():
            np.testing.assert_array_equal(outputs[output], expected, strict=True)
    assert emulator.estimate().latency_ms > 0
    if segments_of(model.graph):
        assert_batch_equals_run(emulator, [inputs])


@pytest.mark.parametrize("number", [0, 1])
def test_each_delegate_equals_its_source(number):
    folder = shared("corpus/executorch/fallback_u55")
    finished = cli(
        "check", folder / "model.pte", "--source", folder / f"delegate-{number}.tosa", "--samples", 1
    )
    assert finished.code == 0 and f"delegate_{number}" in finished.out


def test_the_layer_that_vela_miscompiled_is_named():
    path = shared(MISCOMPILED)
    source = npu_sim.load(path.with_name("delegate-0.tosa"))
    result = npu_sim.check_model(npu_sim.load(path), source=source, samples=1)
    assert not result.passed
    assert [each.layer.name for each in result.departures if each.is_miscompiled] == ["tosa_conv2d_default_4"]


def test_a_bundle_checks_itself():
    finished = cli("check", shared("corpus/executorch/cnn_u55/model.bpte"))
    assert finished.code == 0 and "bundled outputs" in finished.out and not finished.err


def test_the_fast_scratch_is_measured():
    model = npu_sim.load(shared("corpus/executorch/mobilenet_u85_dedicated/model.pte"))
    assert npu_sim.Emulator(model).estimate().sram_bytes == 149_952


def test_a_log_holds_a_channels_last_input_in_its_dim_order(tmp_path):
    model = npu_sim.load(path := shared("corpus/executorch/mobilenet_u55/model.pte"))
    assert model.inputs[0].scale and model.outputs[0].scale
    stored = np.load(path.parent / "input-0/0.npy").transpose(0, 2, 3, 1)
    outputs = arrays(model.outputs, path.parent / "expected-0")
    (log := tmp_path / "printed.log").write_text(executorch_log({"input_0": stored}, outputs))
    assert cli("board", "import", log, "--model", path, "--json").json["status"] == "match"
    (log := tmp_path / "silent.log").write_text(executorch_log({}, outputs))
    (raw := tmp_path / "input.bin").write_bytes(stored.tobytes())
    assert npu_sim.import_log(log, model, raw_inputs=[raw]).status == "match"


def test_a_board_is_sent_a_channels_last_input_in_its_dim_order(agent_library):
    """The board computes the delegate's TOSA, whose input is NHWC."""
    model = npu_sim.load(path := shared("corpus/executorch/mobilenet_u55/model.pte"))
    source = npu_sim.load(path.with_name("delegate-0.tosa"))
    with serving(
        AgentFirmware(agent_library, source, computing_as(source), sha256=model_hash(model))
    ) as port:
        assert npu_sim.check_board(model, port, samples=2).status == "match"


def test_the_last_vector_is_the_delegates_output(tmp_path):
    path = shared("corpus/executorch/cnn_a8w4_u85/model.pte")
    assert cli("vectors", path, "--input", path.parent / "input-0/0.npy", "--output-dir", tmp_path).code == 0
    last = np.load(max(tmp_path.rglob("output.npy")))
    np.testing.assert_array_equal(last.ravel(), np.load(path.parent / "delegate-0/expected-0/0.npy").ravel())


def test_inspect_disassembles_every_delegate():
    listing = cli("inspect", shared("corpus/executorch/fallback_u55/model.pte")).out
    assert listing.count("NPU_OP_STOP") == 2


def test_seeded_tokens_keep_to_the_table_of_a_compiled_embedding(tmp_path):
    assert cli("run", shared("corpus/executorch/embedding_u85/model.pte"), "--output-dir", tmp_path).code == 0
