"""What a method's values mean: constants, layouts, views, state and branches."""

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.executorch.program import PteFile
from tests.cli.running import cli
from tests.formats.executorch.programs import (
    CHANNELS_LAST,
    RAMP,
    SHAPE,
    PteWriter,
    accumulating,
    adding,
    branching,
    bundle,
    member,
)


def run(path, *inputs):
    emulator = npu_sim.Emulator(model := npu_sim.load(path))
    return list(
        emulator.run({each.name: value for each, value in zip(model.inputs, inputs, strict=True)}).values()
    )


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("order", [None, CHANNELS_LAST])
def test_constants_and_the_interface_are_in_logical_layout(tmp_path, inline, order):
    (path := tmp_path / "add.pte").write_bytes(adding(inline=inline, order=order))
    np.testing.assert_array_equal(run(path, 100 * RAMP)[0], 101 * RAMP)


def test_a_float64_constant_is_narrowed(tmp_path):
    (path := tmp_path / "add.pte").write_bytes(adding(RAMP.astype(np.float64) / 3))
    np.testing.assert_array_equal(run(path, RAMP)[0], RAMP + RAMP / np.float32(3), strict=True)


def test_a_zero_keeps_its_type():
    writer = PteWriter()
    indices = [writer.scalar(zero) for zero in (0, 0.0, False)]
    method = PteFile(writer.content([], indices), "zeros").method(None)
    assert [type(method.value(index)) for index in indices] == [int, float, bool]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_elided", [True, False])
def test_a_view_sees_the_bytes_of_its_base(tmp_path, seed, is_elided):
    rng, writer = np.random.default_rng(seed), PteWriter()
    order, view_order = tuple(rng.permutation(4).tolist()), tuple(rng.permutation(2).tolist())
    given = writer.tensor(SHAPE, order=order)
    view = writer.tensor((4, 6), order=view_order, view_of=given if is_elided else None, planned=False)
    if not is_elided:
        writer.call("executorch_prim::et_view.default", given, writer.add("IntList", value=[]), view)
    expected = RAMP.transpose(order).ravel().reshape((4, 6), order="C" if view_order == (0, 1) else "F")
    np.testing.assert_array_equal(run(writer.save(tmp_path, [given], [view]), RAMP)[0], expected)


@pytest.mark.parametrize("first", [None, [5, 7]])
def test_a_buffer_that_is_written_back_is_a_state(tmp_path, first):
    (path := tmp_path / "sum.pte").write_bytes(accumulating(first))
    emulator = npu_sim.Emulator(npu_sim.load(path))
    step, start = np.array([1, 2], np.float32), np.array([first or [0, 0]])
    for count in (1, 2, 3):
        np.testing.assert_array_equal(emulator.run({"input_0": step})["output_0"], start + count * step)
    emulator.reset()
    np.testing.assert_array_equal(emulator.run({"input_0": step})["output_0"], start + step)


def test_cond_runs_the_branch_that_its_input_picks(tmp_path):
    (path := tmp_path / "cond.pte").write_bytes(branching())
    np.testing.assert_array_equal(run(path, [True], RAMP, 10 * RAMP)[0], 3 * RAMP)
    np.testing.assert_array_equal(run(path, [False], RAMP, 10 * RAMP)[0], 12 * RAMP)


def test_numbers_are_no_inputs_and_a_tensor_may_be_returned_twice(tmp_path):
    writer = PteWriter()
    given = writer.tensor(SHAPE)
    total = writer.sum(given, given, SHAPE)
    path = writer.save(tmp_path, [writer.scalar(3), given], [total, writer.scalar(None), given, total])
    model = npu_sim.load(path)
    assert [each.name for each in model.inputs + model.outputs] == [
        "input_1",
        "output_0",
        "output_2",
        "output_3",
    ]
    np.testing.assert_array_equal(run(path, RAMP), [2 * RAMP, RAMP, 2 * RAMP])


def test_everything_unsupported_is_listed_at_once(tmp_path):
    writer = PteWriter()
    given, result = writer.tensor(SHAPE), writer.tensor(SHAPE)
    writer.call("vendor::magic.out", given, result, result)
    writer.delegate("XnnpackBackend", b"XN01", [given, result])
    with pytest.raises(npu_sim.UnsupportedError, match=r"(?s)vendor::magic.out.*XnnpackBackend"):
        npu_sim.load(writer.save(tmp_path, [given], [result]))


def test_a_loop_is_refused(tmp_path):
    writer = PteWriter()
    flag = writer.tensor((1,), "bool")
    writer.instructions.append(member("JumpFalseCall", condition=flag, destination=0))
    with pytest.raises(npu_sim.UnsupportedError, match=r"only torch\.cond"):
        npu_sim.load(writer.save(tmp_path, [flag], [flag]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: whole[:-40], "truncated"),
        (lambda whole: whole[:60], "truncated"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda whole: b"", "must be ET12"),
        (lambda whole: whole.replace(b"ET12", b"ET13"), "has the format ET13"),
    ],
)
def test_a_damaged_file_names_the_cause(tmp_path, change, message):
    (path := tmp_path / "add.pte").write_bytes(change(adding()))
    with pytest.raises(npu_sim.ModelError, match=message):
        npu_sim.load(path)


def test_an_unknown_method_lists_the_others(tmp_path):
    (path := tmp_path / "add.pte").write_bytes(adding())
    with pytest.raises(npu_sim.InputError, match=r"no method 'encode'; it has \['forward'\]"):
        npu_sim.load(path, function="encode")


@pytest.mark.parametrize("error", [0, 1])
def test_a_bundle_is_checked_against_every_case(tmp_path, error):
    cases = [([gain * RAMP], [(gain + 1) * RAMP + error * (gain == 11)]) for gain in range(12)]
    (path := tmp_path / "add.bpte").write_bytes(bundle(adding(), cases))
    finished = cli("check", path, "--json")
    assert (finished.code, finished.json["samples"]) == (error, 12)
    assert npu_sim.check_model(npu_sim.load(path)).passed == (not error)
