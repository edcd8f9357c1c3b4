import numpy as np
import pytest

import npu_sim
from npu_sim import Scoreboard, ScoreboardError, Transaction
from tests.graphs import inputs_for
from tests.support import MODELS, package

WORK = Transaction(
    [10, -20], [3, 4], bias=5, input_zp=2, multiplier=1 << 30, shift=31, output_zp=1, clamp=(-20, 99)
)


def test_each_stage_is_predicted_in_order():
    # 8 * 3 - 22 * 4 + 5 = -59, whose half is a tie, which goes up.
    stages = {"accumulator": -59, "rescale": -28, "clamp": -20, "output": -20}
    assert list(Scoreboard().predict(WORK).items()) == list(stages.items())


def test_the_targets_datapath_applies():
    narrow = npu_sim.load_target(
        "reference", {"datapath.accumulator_bits": 6, "datapath.rounding": "truncate"}
    )
    assert list(Scoreboard(narrow).predict(WORK).values()) == [5, 3, 3, 3]


def test_a_staged_target_takes_its_registers():
    board = Scoreboard("nvdla-small")
    work = Transaction(
        [10, -20], [3, 4], stages={"cvt": {"dtype": "int8", "offset": 2, "scale": 3, "shift": 1}}
    )
    stages = board.predict(work)
    assert (stages["accumulator"], stages["cvt"], stages["output"]) == (-50, -78, -78)
    with pytest.raises(npu_sim.InputError, match="bias belongs in a stage's settings"):
        board.predict(WORK)


@pytest.mark.parametrize("target", ["reference", "nvdla-small"])
def test_a_whole_model_is_a_transaction_too(target):
    model, board = npu_sim.load(MODELS / "tiny_cnn_int8.tflite"), Scoreboard(target)
    inputs = inputs_for(model)
    stages, (output,) = board.expect(model, inputs), npu_sim.Emulator(model, target).run(inputs).values()
    board.observe(output=output)
    board.expect(model, inputs)
    wrong = stages["stem/accumulator"].copy()
    wrong[0, 1, 2, 3] += 1
    with pytest.raises(ScoreboardError, match=r"transaction 1: 'stem/accumulator' is .* at \[0, 1, 2, 3\]"):
        board.observe({"output": output + 1, "stem/accumulator": wrong})


def test_a_signal_is_read_as_signed_and_an_unknown_bit_is_a_mismatch():
    package("cocotb")
    from cocotb.types import LogicArray

    board = Scoreboard()
    for _ in range(2):
        board.expect(WORK)
    board.observe(output=LogicArray.from_signed(-20, 8), accumulator=np.int32(-59))
    with pytest.raises(ScoreboardError, match="'output' is 1110110X, expected -20"):
        board.observe(output=LogicArray("1110110X"))
    with pytest.raises(ScoreboardError, match="1 of 2 transactions were wrong"):
        board.finish()


def test_nothing_passes_without_being_compared():
    board = Scoreboard()
    with pytest.raises(ScoreboardError, match="no transaction was compared"):
        board.finish()
    with pytest.raises(ScoreboardError, match="no transaction asked for"):
        board.observe(output=0)
    board.expect(WORK)
    for given in ({}, {"sum": -59}):
        with pytest.raises(npu_sim.InputError, match="has the stages accumulator, rescale"):
            board.observe(given)
    with pytest.raises(ScoreboardError, match="transaction 0 and all after it got no result"):
        board.finish()


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (Transaction([200], [1]), "values must fit int8, as 200 does not"),
        (Transaction([1.5], [1]), "whole numbers"),
        (Transaction([1, 2], [1]), "one value for each weight"),
        (Transaction([1]), "needs weights, a multiplier"),
        (Transaction([1], multiplier=1, rounding="up"), "rounding must be one of"),
        (Transaction([1], [1], stages={"x": {}}), "lists no datapath.stages"),
        (Transaction([1], [1], shift=5), "shift needs a multiplier"),
        (Transaction([1], [1], output_zp=3), "output_zp needs a multiplier"),
        (Transaction([1], multiplier=1, weight_zp=3), "weight_zp needs weights"),
        (Transaction([1], clamp=(0, 9), input_zp=3), "input_zp needs weights or a multiplier"),
        (Transaction([1], [1], multiplier=0.5), "multiplier must be a whole number"),
        (Transaction([1], clamp=(5,)), "the least and the greatest"),
        (Transaction([1], table=[0, 1]), "needs 256 entries"),
    ],
)
def test_a_transaction_that_means_nothing_is_refused(work, message):
    with pytest.raises(npu_sim.Error, match=message):
        Scoreboard().predict(work)
