"""Causes and patterns, on dumps that are damaged here in ways that the diagnosis is not told."""

import json
import shutil

import numpy as np
import pytest

import npu_sim
from npu_sim.ir import DType, GraphBuilder, ops
from tests.cli.running import cli
from tests.support import MODELS
from tests.vectors.support import CNN, cases, product, tensor


def dump(folder, change, name="output"):
    """`change` takes a copy of a case's values and the case, and alters the copy or returns another."""
    for case in cases(folder):
        if name in case["tensors"]:
            values = tensor(folder, case, name).copy()
            changed = change(values, case)
            np.save(folder / case["folder"] / f"{name}.dut.npy", values if changed is None else changed)


def said(result):
    found = json.loads(json.dumps(result.to_dict()))["diagnosis"]
    certain = [each["text"] for each in found["causes"] if each["is_certain"]]
    return certain, [each["text"] for each in found["patterns"]]


def scramble(values, where, seed=0):
    noise = np.random.default_rng(seed).integers(1, 100, values.shape).astype(values.dtype)
    values[where] ^= noise[where]


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiled")
    fill = {"seed": 1, "low": -128, "high": 127}
    layer = npu_sim.LayerSpec(
        kind="conv",
        shape=(1, 12, 12, 4),
        input=fill,
        weights=fill | {"seed": 2},
        channels=6,
        kernel=(3, 3),
        pad=(1, 1, 1, 1),
        steps=[{"step": "rescale", "dtype": "int8", "multiplier": [1518500250], "shift": [40]}],
        sram_bytes=1800,
    )
    npu_sim.write_layer_vectors([layer], folder, formats=["npy"])
    assert len(cases(folder)) > 2
    return folder


def tile_of(case):
    return case["operation"]["tiles"][0]["number"]


def hold(values, _):
    flat = values.reshape(-1)
    places = np.flatnonzero(np.random.default_rng(0).random(flat.size - 1) < 0.1) + 1
    for at in places:
        flat[at] = flat[at - 1]


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda v, _: scramble(v, np.s_[..., -1]), "only the last channel"),
        (lambda v, case: scramble(v, np.s_[...] if tile_of(case) == 1 else []), "only one tile, number 1"),
        (lambda v, _: scramble(v, np.s_[:, :, [0, -1]]), "only borders that read padding"),
        (lambda v, _: scramble(v.reshape(-1), np.s_[3::4]), "only values 3 modulo 4 of a dump"),
        (hold, "stale data: every wrong value is the last right one before it"),
    ],
)
def test_a_pattern_is_named_and_no_cause(tiled, change, pattern):
    dump(tiled, change)
    causes, patterns = said(npu_sim.check_dumps(None, tiled))
    assert not causes
    assert pattern in patterns


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda v, _: v | 32, "bit 5 of 'output' is stuck at 1"),
        (lambda v, _: v.reshape(-1, 2)[:, ::-1].copy(), "each 2 bytes of 'output' are swapped end for end"),
        (lambda v, _: np.roll(v, 1), "the values of 'output' come 1 place late, so each is stale"),
        (lambda v, _: v.transpose(0, 3, 1, 2).copy(), "'output' is written with its channels first"),
    ],
)
def test_damage_on_the_way_out_is_named(tiled, change, cause):
    dump(tiled, change)
    assert cause in said(npu_sim.check_dumps(None, tiled))[0]


def test_a_fault_that_right_dumps_contradict_is_not_named(tiled):
    dump(tiled, lambda v, case: v | 32 if tile_of(case) == 1 else v)
    result = npu_sim.check_dumps(None, tiled)
    assert not result.diagnosis.causes
    assert {"only one tile, number 1", "only bit 5, which is stuck at 1 there"} <= set(said(result)[1])


@pytest.fixture(scope="module", params=["reference", "nvdla-small"])
def mixed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    npu_sim.write_random_vectors(6, folder, request.param, seed=5, formats=["npy"])
    return folder


def corrupt(folder, seed):
    """Random values, errors of 1 or flipped bits, from a single one to half of all, in some of the files."""
    rng = np.random.default_rng(seed)
    share, files = rng.choice([0, 0.01, 0.1, 0.5]), rng.choice([0.2, 1])

    def change(values, _):
        if values.dtype.kind != "i" or rng.random() > files:
            return
        flat, limits = values.reshape(-1), np.iinfo(np.int32 if values.itemsize == 8 else values.dtype)
        places = rng.choice(flat.size, max(1, int(share * flat.size)), replace=False)
        flat[places] = [
            rng.integers(limits.min, limits.max, places.size),
            flat[places] + rng.choice([-1, 1], places.size),
            flat[places] ^ 1 << rng.integers(0, 7, places.size),
        ][seed % 3]

    dump(folder, change)


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 90), marks=pytest.mark.long)])
def test_random_corruption_has_no_cause_and_no_pattern(mixed, seeds):
    mismatches = 0
    for seed in seeds:
        corrupt(mixed, seed)
        if not (result := npu_sim.check_dumps(None, mixed)).passed:
            mismatches += 1
            causes, patterns = said(result)
            # Noise in a single tile of a tiled layer truly is in only that tile.
            assert (causes, [each for each in patterns if "tile" not in each]) == ([], []), seed
    assert mismatches > len(seeds) // 3


def test_one_wrong_value_is_too_little_to_be_sure(tmp_path):
    steps = [{"step": "rescale", "dtype": "int8", "multiplier": [1 << 30], "shift": [31]}]
    layer = npu_sim.LayerSpec(kind="steps", dtype="int16", shape=(1, 1, 1, 2), input=(8, 5), steps=steps)
    npu_sim.write_layer_vectors([layer], tmp_path)
    dump(tmp_path, lambda *_: np.array([4, 2], np.int8))
    out = cli("check", "--against", tmp_path).out
    assert "Possibly --set datapath.rounding=truncate" in out
    assert "Explained" not in out


WIDTHS = [{"multiplier_bits": 6}, {"accumulator_bits": 15, "overflow": "saturate"}]


@pytest.mark.filterwarnings("ignore::npu_sim.HazardWarning")
@pytest.mark.parametrize("settings", WIDTHS, ids=str)
def test_any_width_is_solved_for_from_outputs_alone(tmp_path, settings):
    model, ours, theirs = product("conv"), tmp_path / "ours", tmp_path / "theirs"
    npu_sim.write_vectors(model, ours)
    npu_sim.write_vectors(model, theirs, target=npu_sim.load_target("reference", {"datapath": settings}))
    dump(ours, lambda _, case: tensor(theirs, case, "output"))
    assert settings in [each.settings for each in npu_sim.check_dumps(model, ours).causes]


def save_tensors(folder, model, compute):
    inputs = {
        each.name: np.random.default_rng(0).integers(-128, 128, each.shape, np.int8) for each in model.inputs
    }
    np.savez(folder / "tensors.npz", **compute(inputs))
    return npu_sim.check_dumps(model, folder, inputs)


@pytest.mark.filterwarnings("ignore::npu_sim.HazardWarning")
@pytest.mark.parametrize("settings", WIDTHS, ids=str)
def test_any_width_is_solved_for_in_saved_tensors(tmp_path, settings):
    model, datapath = npu_sim.load(MODELS / "ds_cnn.tosa"), npu_sim.Datapath(**settings)
    result = save_tensors(tmp_path, model, lambda inputs: npu_sim.evaluate_layers(model, inputs, datapath))
    name = " ".join(f"datapath.{key}={value}" for key, value in settings.items())
    assert name in [each.name for each in result.first_difference.explanations if each.explains_all]


def test_saved_tensors_get_causes_and_patterns(tmp_path):
    model = npu_sim.load(CNN)

    def first_layer(change):
        def compute(inputs):
            layers = npu_sim.evaluate_layers(model, inputs)
            name = next(name for name, values in layers.items() if name not in inputs and values.ndim == 4)
            return {name: change(layers[name].copy())}

        return save_tensors(tmp_path, model, compute)

    assert "bit 2 of 'output' is stuck at 1" in said(first_layer(lambda v: v | 4))[0]
    result = first_layer(lambda v: scramble(v, np.s_[..., -1]) or v)
    assert said(result) == ([], ["only the last channel"])
    npu_sim.write_check_page(result, tmp_path / "page.html")
    assert '"type": "heatmap"' in (tmp_path / "page.html").read_text()


def test_a_stage_that_wraps_is_named(tmp_path):
    npu_sim.write_random_vectors(12, tmp_path, "nvdla-small", formats=["npy"], constraints={"kinds": "conv"})

    def wrapped(values, case):
        if not case["operation"]["steps"]:
            return values
        *earlier, (last, step) = case["operation"]["steps"].items()
        if step["name"] != "STAGE_CONVERT":
            return values
        before = tensor(tmp_path, case, earlier[-1][0] if earlier else "accumulator").astype(np.int64)
        product, shift = (
            (before - step["offset"]) * step["scale"],
            tensor(tmp_path, case, f"{last}_shift").item(),
        )
        half = 1 << shift >> 1
        return (np.sign(product) * (np.abs(product) + half >> shift)).astype(values.dtype)

    dump(tmp_path, wrapped)
    assert "a converter wraps in place of saturating" in said(npu_sim.check_dumps(None, tmp_path))[0]


def test_the_page_maps_the_errors(tiled, tmp_path):
    dump(tiled, lambda v, _: scramble(v, np.s_[..., -1]))
    assert cli("check", "--against", tiled, "--html", tmp_path / "page.html").code == 1
    page = (tmp_path / "page.html").read_text()
    charts = [json.loads(part.partition("</script>")[0]) for part in page.split('"application/json">')[1:]]
    by_channel = next(
        each for each in charts if each["layout"]["xaxis"].get("title", {}).get("text") == "Channel"
    )
    assert {tuple(row) for row in by_channel["data"][0]["z"]} == {(0, 0, 0, 0, 0, 1)}
    assert "Pattern: only the last channel." in page


@pytest.mark.parametrize(
    ("target", "count"), [("reference", 6), pytest.param("nvdla-small", 14, marks=pytest.mark.long)]
)
def test_a_slice_gives_the_value_that_was_wrong(tmp_path, target, count):
    vectors, small, rng = tmp_path / "v", tmp_path / "small", np.random.default_rng(0)
    npu_sim.write_random_vectors(count, vectors, target, seed=1, formats=["npy"])
    single = 0
    last = {case["sample"]: case for case in cases(vectors)}.values()
    for case in last:
        values, path = tensor(vectors, case, "output").copy(), vectors / case["folder"] / "output.dut.npy"
        values.reshape(-1)[rng.integers(values.size)] ^= 1
        np.save(path, values)
        result = npu_sim.check_dumps(None, vectors)
        path.unlink()
        shutil.rmtree(small, ignore_errors=True)
        assert not npu_sim.shrink_case(result, small).is_simulated
        made = np.load(small / "sample0/outputs/y.npy")
        assert result.first_difference.expected in made
        single += made.size == 1
    assert single >= count // 2  # The others read only padding, or end in a pooling stage.


@pytest.mark.parametrize("target", ["reference", "ethos-u55-128"])
def test_a_models_slice_says_that_it_was_not_simulated(tmp_path, target):
    cli("vectors", CNN, "--target", target, "--format", "npy", "--output-dir", tmp_path / "v")
    dump(tmp_path / "v", lambda v, _: scramble(v, np.s_[..., -1]))
    done = cli("check", CNN, "--against", tmp_path / "v", "--shrink", tmp_path / "small")
    assert (done.code, "not simulated" in " ".join(done.out.split())) == (1, True)
    assert np.load(tmp_path / "small/sample0/outputs/y.npy").size == 1
    again = cli("check", CNN, "--against", tmp_path / "v", "--shrink", tmp_path / "small", "--json").json
    assert (again["shrunk"]["is_simulated"], again["shrunk"]["layer"]["kind"]) == (False, "conv")
    refused = cli("check", CNN, "--against", tmp_path / "v", "--shrink", tmp_path / "v")
    assert (refused.code, "First difference" in refused.out) == (2, True)


@pytest.mark.parametrize("shape", [(), (1, 4, 4, 8)])
def test_floats_are_read_as_their_bits(tmp_path, shape):
    builder = GraphBuilder()
    x = builder.input("x", shape, DType.FP16)
    model = npu_sim.Model(builder.finish([builder.add(ops.Add(), x, x)]))
    npu_sim.write_vectors(model, tmp_path, formats=["npy"], target="reference-fp16")
    dump(tmp_path, lambda v, _: np.array((v.view(np.int16) ^ 256).astype(np.int16)).view(np.float16))
    assert said(npu_sim.check_dumps(model, tmp_path))[0] == ["bit 8 of 'output' is inverted"] * bool(shape)
