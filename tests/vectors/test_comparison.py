import shutil

import numpy as np
import pytest

import npu_sim
from npu_sim.check.computation import TypedArray
from npu_sim.check.dump_files import read_dump
from npu_sim.ir import DType
from npu_sim.vectors.encodings import FORMATS
from tests.cli.running import cli
from tests.support import package
from tests.vectors.support import CNN, DENSE, cases, flip, product, tensor


@pytest.fixture
def dense(tmp_path):
    npu_sim.write_vectors(npu_sim.load(DENSE), tmp_path, stimulus="ties")
    return tmp_path / cases(tmp_path)[0]["folder"]


def check(case, *options):
    return cli("check", DENSE, "--against", case.parent.parent, *options)


@pytest.mark.parametrize("options", [(), ("--set", "datapath.multiplier_bits=31")])
@pytest.mark.parametrize("stray", [None, "dut_output.hex", "../../output.dut.hex", "input0.dut.hex"])
def test_a_folder_without_a_dumped_result_does_not_pass(dense, stray, options):
    if stray:
        shutil.copy(dense / ("input0.hex" if "input" in stray else "output.hex"), dense / stray)
    done = check(dense, *options)
    assert done.code == 2
    assert "nothing was compared" in done.err
    assert "accumulator.dut.hex or output.dut.hex" in done.err
    assert ("dut_output.hex" in done.err) == (stray == "dut_output.hex")
    assert ("Named after no tensor" in done.err) == ("output" in (stray or ""))


def test_other_line_endings_do_not_make_a_dump(dense):
    for path in dense.parent.rglob("*.hex"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert check(dense).code == 2


@pytest.mark.parametrize(("text", "message"), [("", "but has 0"), ("xx\n" * 16, "every word of every dump")])
def test_a_dump_without_a_value_compares_nothing(dense, text, message):
    (dense / "output.dut.hex").write_text(text)
    done = check(dense)
    assert done.code == 2
    assert message in done.err


def test_partial_coverage_is_stated(tmp_path):
    npu_sim.write_vectors(npu_sim.load(CNN), tmp_path, layers=["stem", "residual"], formats=["hex"])
    first, *others = (case["folder"] for case in cases(tmp_path))
    shutil.copy(tmp_path / first / "output.hex", tmp_path / first / "output.dut.hex")
    done = cli("check", CNN, "--against", tmp_path)
    assert done.code == 0
    assert f"for only 1 of {len(others) + 1} cases" in " ".join(done.out.split())
    assert npu_sim.check_dumps(npu_sim.load(CNN), tmp_path).undumped == others


def test_a_setting_changes_the_vectors_own_datapath(tmp_path):
    narrow, truncating = ("--set", "datapath.multiplier_bits=4"), ("--set", "datapath.rounding=truncate")
    cli("vectors", DENSE, "--output-dir", tmp_path / "ours", *narrow)
    cli("vectors", DENSE, "--output-dir", tmp_path / "theirs", *narrow, *truncating)
    case = cases(tmp_path / "ours")[0]["folder"]
    shutil.copy(tmp_path / "theirs" / case / "output.hex", tmp_path / "ours" / case / "output.dut.hex")
    assert cli("check", DENSE, "--against", tmp_path / "ours").code == 1
    assert cli("check", DENSE, "--against", tmp_path / "ours", *truncating).code == 0


def test_vectors_do_not_replace_their_own_input(dense):
    root = dense.parent.parent
    before = (root / "manifest.json").read_bytes()
    done = cli("vectors", DENSE, "--output-dir", root, "--input", root / "sample0/inputs/x.npy")
    assert done.code == 2
    assert "would overwrite the input" in done.err
    assert (root / "manifest.json").read_bytes() == before


@pytest.mark.parametrize("suffix", [".hex", ".npy", ".h"])
@pytest.mark.parametrize("per", ["tile", "layer"])
def test_one_changed_value_is_located(tmp_path, suffix, per):
    options = ["--layer", "stem", "--per", per, "--set", "memory.sram.size_bytes=4096"]
    assert cli("vectors", CNN, "--output-dir", tmp_path, *options).code == 0
    case = cases(tmp_path)[-1]
    flip(tmp_path / case["folder"] / f"output{suffix}", -1)
    done = cli("check", CNN, "--against", tmp_path)
    tile = case["operation"]["tiles"][-1]
    view = tile["output"]
    address = view["address"] + int(np.dot(np.subtract(view["shape"], 1), view["strides"]))
    assert done.code == 1
    assert tile["number"] > 0
    assert (
        f"'stem' (CONV_2D), tile {tile['number']}, coordinate [0, 15, 15, 15], address {address:#x}"
        in done.out
    )


@pytest.mark.parametrize("compiler", ["npu-sim", "vela"])
def test_a_wrong_model_output_is_traced_to_its_tile(tmp_path, compiler):
    if compiler == "vela":
        package("ethosu")
    model = npu_sim.load(CNN)
    npu_sim.write_vectors(model, tmp_path, layers=[5], target="ethos-u55-128", compiler=compiler)
    flip(tmp_path / "sample0/outputs/scores.npy", 4)
    place = npu_sim.check_dumps(model, tmp_path).first_difference.place
    assert (place.layer.name, place.coordinate) == ("scores", [0, 4])
    assert place.tile > 0
    assert place.address is not None


def test_a_wrong_byte_of_memory_is_traced_to_its_writer(dense):
    view = cases(dense.parent.parent)[0]["operation"]["tiles"][0]["output"]
    flip(dense.parent / "memory" / f"{view['region']}_end.hex", view["address"] + 5)
    first = check(dense, "--json").json["first_difference"]
    assert (first["layer"]["name"], first["tile"], first["coordinate"]) == ("fc", 0, [0, 0, 0, 5])


def test_the_earliest_stage_is_named_first(dense):
    for name in ("output", "accumulator"):
        shutil.copy(dense / f"{name}.hex", dense / f"{name}_rtl.hex")
        flip(dense / f"{name}_rtl.hex", 2)
    assert [each["tensor"] for each in check(dense, "--json").json["wrong"]] == ["accumulator", "output"]


@pytest.mark.parametrize(
    "style",
    [
        lambda words: "\ufeff// dump\r\n" + "\r\n".join(words).upper(),
        lambda words: "/* a\nb */" + " ".join(f"{word[:4]}_{word[4:]}" for word in words) + " // end",
        lambda words: "\n".join(f"@{0x400 + at:x} {word}" for at, word in reversed(list(enumerate(words)))),
        lambda words: "\n".join(word.lstrip("0") or "0" for word in words),
        lambda words: "\n".join(word[0] * 4 + word for word in words),
        lambda words: "\n".join(word[2:] for word in words),
    ],
    ids=["windows", "comments", "addresses", "unpadded", "wider", "narrower"],
)
def test_simulators_styles_of_hex_are_read(dense, style):
    words = (dense / "accumulator.hex").read_text().splitlines()[1:]
    (dense / "accumulator.dut.hex").write_text(style(words), encoding="utf-8", newline="")
    found = check(dense, "--json").json
    assert (found["passed"], found["dumped_cases"]) == (True, 1)


@pytest.mark.parametrize(
    ("last", "code", "message"),
    [("xx", 1, "is x or z"), ("0Z", 1, "is x or z"), ("", 2, "but has 15"), ("oops", 2, "line 17: 'oops'")],
)
def test_unknown_bits_are_a_mismatch_and_damage_is_not(dense, last, code, message):
    lines = (dense / "output.hex").read_text().splitlines()
    (dense / "output.hex").write_text("\n".join([*lines[:-1], last]))
    done = check(dense)
    assert done.code == code
    assert message in done.out + done.err


@pytest.mark.parametrize("dtype", DType)
def test_every_type_is_read_back_from_every_format(tmp_path, dtype):
    values = np.array([-0.1, np.inf, 3] if dtype.is_float else [*dtype.range, 1], dtype.numpy)
    for suffix, encode in FORMATS.values():
        (tmp_path / f"t{suffix}").write_bytes(encode("t", TypedArray(values, dtype)))
        np.testing.assert_array_equal(read_dump(tmp_path / f"t{suffix}", dtype, 3).values, values)


@pytest.mark.parametrize(
    "settings",
    [{"rounding": "truncate"}, {"multiplier_bits": 8}, {"accumulator_bits": 16, "overflow": "wrap"}],
)
def test_another_datapath_is_named_and_then_passes(tmp_path, settings):
    model, target = product("conv"), npu_sim.load_target("reference", {"datapath": settings})
    npu_sim.write_vectors(model, tmp_path / "ours")
    npu_sim.write_vectors(model, tmp_path / "theirs", target=target)
    for case in cases(tmp_path / "ours"):
        np.save(
            tmp_path / "ours" / case["folder"] / "output.dut.npy", tensor(tmp_path / "theirs", case, "output")
        )
    assert settings in [cause.settings for cause in npu_sim.check_dumps(model, tmp_path / "ours").causes]
    assert npu_sim.check_dumps(model, tmp_path / "ours", target=target).passed


def test_a_misnamed_dump_is_pointed_out(dense):
    shutil.copy(dense / "output.hex", dense / "result.hex")
    shutil.copy(dense / "accumulator.hex", dense / "accumulator.dut.hex")
    assert "named after no tensor" in check(dense).out


def test_no_results_or_another_model_is_an_error(dense):
    root = dense.parent.parent
    with pytest.raises(npu_sim.InputError, match="made from fully_connected"):
        npu_sim.check_dumps(npu_sim.load(CNN), root)
    for pattern in ("output.*", "accumulator.*", "logits.*", "*_end.*"):
        for path in root.rglob(pattern):
            path.unlink()
    assert "nothing was compared" in check(dense).err
    flip(dense.parent / "inputs/x.npy", 0)
    assert "does not give the values" in check(dense).err
