"""A board whose datapath is not the target's is told which setting gives its outputs."""

import pytest

import npu_sim
from tests.check.board.logs.samples import kit_log
from tests.check.board.mocks import AgentFirmware, StockFirmware, serving
from tests.cli.running import cli
from tests.graphs import inputs_for
from tests.support import MODELS

pytestmark = pytest.mark.filterwarnings("ignore::npu_sim.HazardWarning")

NARROW = {"accumulator_bits": 16, "overflow": "wrap"}


def computing_on(model, settings):
    return lambda inputs: npu_sim.evaluate_layers(model, inputs, npu_sim.Datapath(**settings))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tiny_cnn_int8.tflite", NARROW),
        ("fully_connected.tosa", {"rounding": "truncate"}),
        ("fully_connected.tosa", {"multiplier_bits": 8}),
    ],
)
def test_the_datapath_is_named_and_its_options_end_the_mismatch(name, settings):
    path = MODELS / name
    model = npu_sim.load(path)
    options = [word for key, value in settings.items() for word in ("--set", f"datapath.{key}={value}")]

    def check(*flags):
        with serving(StockFirmware(model, computing_on(model, settings), digits=6)) as port:
            return cli("board", "check", path, "--port", port, *flags)

    wrong = check()
    assert wrong.code == 1
    assert f"Explained by {' '.join(options)}, which gives" in wrong.out
    assert check(*options).code == 0


def test_a_model_with_named_arithmetics_gets_the_datapaths_too(agent_library, classifier):
    firmware = AgentFirmware(agent_library, classifier, computing_on(classifier, NARROW))
    with serving(firmware) as port:
        report = npu_sim.check_board(classifier, port, samples=3)
    assert (report.matching_arithmetics, report.to_dict()["matching_datapaths"]) == ([], [NARROW])
    assert report.first_difference.tensor == "scores"


def test_a_log_of_a_vela_program_is_diagnosed(tmp_path):
    model = npu_sim.load(MODELS / "fully_connected.tosa")
    board = npu_sim.Emulator(model, npu_sim.load_target("ethos-u55-128", {"datapath": NARROW}))
    inputs = inputs_for(model, 0)
    (tmp_path / "log").write_text(kit_log(model, inputs, board.run(inputs)))
    report = npu_sim.import_log(tmp_path / "log", model, target="ethos-u55-128")
    assert (report.compiler, report.matching_datapaths) == ("vela", [NARROW])


def test_a_stuck_bit_in_a_boards_outputs_is_named():
    model = npu_sim.load(MODELS / "fully_connected.tosa")

    def stuck(inputs):
        return {name: values | 4 for name, values in npu_sim.evaluate(model, inputs).items()}

    with serving(StockFirmware(model, stuck, digits=6)) as port:
        report = npu_sim.check_board(model, port, samples=3)
    assert report.matching_datapaths == []
    assert [each.text for each in report.diagnosis.causes if each.is_certain] == [
        "bit 2 of 'logits' is stuck at 1"
    ]
