"""Random layers: legal, repeatable, within their constraints, and usable by the flow that models use."""

import json

import numpy as np
import pytest

import npu_sim
from npu_sim.machine.program import HostCall
from npu_sim.vectors.manifest import read_manifest
from npu_sim.vectors.random_layers.values import Fill
from tests.cli.running import cli
from tests.support import program
from tests.vectors.support import CNN, cases, dump_all, flip
from tools.rtl.simulate import simulate

ALU_ONLY = [{"name": "add", "kind": "alu", "bits": 20, "max_shift": 3, "granularity": ["channel"]}]
CHANGED_TARGETS = {
    "limited": (
        "reference",
        {
            "support.types": ["int8"],
            "support.operators": ["CONV2D", "TRANSPOSE_CONV2D", "MAX_POOL2D", "RESCALE", "TABLE"],
            "support.max_stride": 1,
            "support.max_kernel_height": 2,
            "support.max_kernel_elements": 4,
            "support.max_extent": 8,
            "support.kept_sums": 0,
        },
    ),
    "narrow": (
        "reference",
        {
            "datapath.accumulator_bits": 20,
            "datapath.overflow": "saturate",
            "datapath.multiplier_bits": 8,
            "datapath.rounding": "half-even",
            "datapath.table_entries": 33,
        },
    ),
    "floats": ("reference-fp16", {"support.types": ["fp16"]}),
    "no converter": ("reference", {"datapath.stages": ALU_ONLY, "support.types": ["int8"]}),
    "nvdla-full": ("nvdla-full", {}),
    "ethos-u55": ("ethos-u55-128", {}),
}


def write(folder, count, target="reference", **options):
    return npu_sim.write_random_vectors(count, folder, target, formats=["hex"], **options)


def layers_of(written):
    return written.manifest.recipe.described.layers


def assert_no_unreachable_bin_is_hit(coverage):
    assert [each.name for each in coverage.bins if each.hits and each.unreachable] == []


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 9))])
@pytest.mark.parametrize("target", ["reference", "nvdla-small"])
def test_200_layers_close_95_percent_of_the_reachable_bins(target, seed, tmp_path):
    coverage = write(tmp_path, 200, target, seed=seed).coverage
    assert coverage.reachable > 200
    assert coverage.percent >= 95
    assert_no_unreachable_bin_is_hit(coverage)


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", CHANGED_TARGETS)
def test_layers_run_on_the_npu_of_any_target_as_the_interpreter_computes_them(name, count, tmp_path):
    target = npu_sim.load_target(*CHANGED_TARGETS[name])
    written = write(tmp_path, count, target, seed=3)
    assert written.host_layers == []
    assert_no_unreachable_bin_is_hit(written.coverage)
    for spec in read_manifest(tmp_path).recipe.described.layers:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("npu_sim.model.warn_of", lambda hazards: None)
            patch.setattr("npu_sim.emulator.warn_of", lambda hazards: None)
            emulator = spec.emulator(target)
            expected = npu_sim.evaluate(emulator.model, spec.inputs(), target.datapath)
            np.testing.assert_array_equal(emulator.run(spec.inputs())["y"], expected["y"])
        assert all("accumulator overflowed" in each.rule for each in emulator.hazards)


def test_a_seed_gives_the_same_folder_and_a_stored_layer_the_same_files(tmp_path):
    first, again, other = (write(tmp_path / n, 6, seed=s) for n, s in (("a", 5), ("b", 5), ("c", 6)))
    assert first.manifest == again.manifest
    assert layers_of(first) != layers_of(other)
    stored = read_manifest(tmp_path / "a").recipe.described.layers
    rebuilt = npu_sim.write_layer_vectors(stored, tmp_path / "d", formats=["hex"])
    assert rebuilt.manifest.groups == first.manifest.groups


def test_constraints_hold(tmp_path):
    constraints = {"kinds": "conv,depthwise", "types": "int8", "steps": "", "zero_points": "false"}
    constraints |= {"max_size": 5, "max_channels": 3, "max_kernel": 2, "max_stride": 1, "max_pad": 0}
    written = write(tmp_path, 15, constraints=constraints | {"max_batch": 1, "max_tiles": 1})
    assert [layer.cases for layer in written.layers] == [1] * 15
    for spec in layers_of(written):
        assert spec.kind in ("conv", "depthwise")
        assert (spec.dtype, spec.stride, spec.pad, spec.input_zp, spec.weight_zp) == (
            "int8",
            (1, 1),
            (0,) * 4,
            0,
            0,
        )
        assert all(np.less_equal([*spec.shape, spec.channels, *spec.kernel], [1, 5, 5, 3, 3, 2, 2]))
        assert {step.step for step in spec.steps} <= {"rescale"}


def test_a_smaller_layer_holds_a_corner_of_the_same_values():
    spec = npu_sim.LayerSpec(
        kind="conv",
        shape=(1, 7, 7, 5),
        input=Fill(seed=1, low=-128, high=127, style="mixed"),
        weights=Fill(seed=2, low=-128, high=127),
        channels=4,
        kernel=(3, 3),
        stride=(2, 2),
    )
    small, target = spec.changed(shape=(1, 6, 4, 5), channels=2), npu_sim.load_target("reference")
    assert small.shape == (1, 5, 3, 5)
    whole, part = (npu_sim.evaluate(each.model(target), each.inputs())["y"] for each in (spec, small))
    np.testing.assert_array_equal(part, whole[:, :2, :1, :2])
    with pytest.raises(npu_sim.InputError, match="channels"):
        spec.changed(channels=0)


@pytest.mark.parametrize("target", ["reference", "nvdla-small"])
def test_check_needs_no_model_and_names_the_wrong_layer(target, tmp_path):
    assert cli("vectors", "--random-layers", 4, "--target", target, "--output-dir", tmp_path).code == 0
    dump_all(tmp_path)
    assert cli("check", "--against", tmp_path).code == 0
    flip(tmp_path / cases(tmp_path)[-1]["folder"] / "output.dut.hex", 0)
    done = cli("check", "--against", tmp_path)
    assert done.code == 1
    assert "First difference: layer 3 'layer3'" in done.out
    assert "leave out the model" in cli("check", CNN, "--against", tmp_path).err


def test_the_example_rtl_agrees_with_random_layers(tmp_path):
    program("iverilog")
    write(tmp_path, 12, constraints={"kinds": "conv,depthwise,steps", "max_products": 1500})
    assert simulate(tmp_path)[0] >= 10
    assert npu_sim.check_dumps(None, tmp_path).passed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a MODEL or --random-layers"),
        ([CNN, "--random-layers", 2], "either a MODEL or --random-layers"),
        ([CNN, "--constrain", "max_pad=0"], "need --random-layers"),
        (["--random-layers", 2, "--layer", 1], "no option about a model"),
        (["--random-layers", 2, "--compiler", "vela"], "own compiler"),
        (["--random-layers", 2, "--constrain", "colour=red"], "no constraint 'colour', only: kinds"),
        (["--random-layers", 2, "--constrain", "kinds=conv", "--constrain", "kinds=add"], "'kinds' twice"),
        (["--random-layers", 2, "--constrain", "max_kernel=0"], "constraint 'max_kernel' cannot be '0'"),
        (["--random-layers", 2, "--target", "nvdla-small", "--constrain", "types=int16"], "has only: int8"),
    ],
)
def test_what_cannot_be_done_is_refused_and_writes_nothing(arguments, message, tmp_path):
    done = cli("vectors", *arguments, "--output-dir", tmp_path / "v")
    assert (done.code, message in done.err, list(tmp_path.iterdir())) == (2, True, [])


def test_a_damaged_description_is_refused(tmp_path):
    write(tmp_path, 2)
    document = json.loads((tmp_path / "manifest.json").read_text())
    document["recipe"]["described"]["layers"].pop()
    (tmp_path / "manifest.json").write_text(json.dumps(document))
    with pytest.raises(npu_sim.InputError, match="one for each sample"):
        npu_sim.check_dumps(None, tmp_path)


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [
        ("max_stride", 2, "stride 3"),
        ("max_kernel_height", 3, "kernel height 4"),
        ("max_kernel_elements", 7, "kernel area 8"),
        ("max_extent", 6, "an extent of 7"),
    ],
)
def test_a_transposed_convolution_is_held_to_the_limits(limit, value, reason):
    spec = npu_sim.LayerSpec(kind="transposed", shape=(1, 2, 2, 1), input=(1,), kernel=(4, 2), stride=(3, 3))
    for most, expected in ((value, 1), (value + 1, 0)):
        commands = spec.emulator(
            npu_sim.load_target("reference", {f"support.{limit}": most})
        ).program.commands
        assert sum(reason in each.reason for each in commands if isinstance(each, HostCall)) == expected


@pytest.mark.parametrize("style", ["uniform", "mixed", "ends", "spread"])
def test_a_fill_stays_in_its_range_and_has_both_signs(style):
    values = Fill(seed=7, low=-100, high=90, style=style).array((9, 8, 7))
    assert -100 <= values.min() < 0 < values.max() <= 90
