"""Named engines and memories: how they are given, and what is refused."""

import pytest

import npu_sim
from npu_sim.target.validation import fingerprint
from npu_sim.target.writer import save_target, setting_lines
from tests.cli.running import cli
from tests.support import MODELS

EXAMPLE = "multicore-example"
L2 = {"size_bytes": "1MiB", "bytes_per_cycle": 16}
STAGES = [{"name": "bias", "kind": "alu"}, {"name": "narrow", "kind": "convert", "bits": 8}]
STAGED = {"npu.streams_into": "out", "engine.out": {"kind": "vector", "datapath": {"stages": STAGES}}}


def test_a_target_without_tables_has_an_array_and_a_dma_engine():
    target = npu_sim.load_target("reference")
    assert {name: engine.kind for name, engine in target.engines.items()} == {
        "npu": "mac_array",
        "dma": "dma",
    }
    assert (target.reach("npu"), target.reach("dma")) == (("sram",), ("sram", "external"))
    assert target.datapath.engines == ()


def test_an_engine_takes_the_arrays_reach_and_sums_unless_it_has_its_own():
    target = npu_sim.load_target(EXAMPLE, {"engine.pool.kind": "pooling", "engine.mover.kind": "dma"})
    assert list(target.engines) == ["npu", "vector", "pool", "mover"]
    assert (target.reach("pool"), target.reach("vector")) == (("sram", "weights"), ("sram",))
    bits = [target.datapath.of_engine(name).accumulator_bits for name in ("npu", "vector", "pool")]
    assert bits == [40, 48, 40]


def test_a_file_removes_inherited_tables_and_is_saved_without_them(tmp_path):
    (tmp_path / "mine.toml").write_text(
        f'extends = "{EXAMPLE}"\nengine.vector = "none"\nmemory.weights = "none"\n'
        'memory.sram.holds = ["inputs", "weights", "results"]\n'
        '[npu]\nstreams_into = "none"\nmemories = "none"\n'
    )
    target = npu_sim.load_target(tmp_path / "mine.toml")
    assert (list(target.engines), list(target.memories)) == (["npu", "dma"], ["sram", "l2", "external"])
    save_target(target, tmp_path / "mine.toml", EXAMPLE)
    assert npu_sim.load_target(tmp_path / "mine.toml") == target


def test_a_stage_is_changed_added_and_removed_by_its_name(tmp_path):
    changes = {"narrow.bits": "16", "bias": "none", "last.kind": "relu"}
    target = npu_sim.load_target(
        npu_sim.load_target("reference", STAGED), {"engine.out.datapath.stages": changes}
    )
    stages = target.datapath.of_engine("out").stages
    assert [(stage.name, stage.bits) for stage in stages] == [("narrow", 16), ("last", 32)]
    (tmp_path / "listed.toml").write_text("\n".join(setting_lines(target)))
    assert npu_sim.load_target(tmp_path / "listed.toml") == target


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"npu.streams_into": "vectr"}, "npu.streams_into is 'vectr', and the engines are npu, vector, dma"),
        ({"engine.vector.memories": ["l3"]}, "engine.vector.memories has 'l3', and the memories are sram,"),
        ({"engine.vectr.count": 2}, "kind is missing; did you mean 'engine.vector.count'"),
        ({"engine.vector.cont": 2}, "no field 'engine.vector.cont'; did you mean 'engine.vector.count'"),
        ({"engine.vector.streams_into": "vector"}, "circle: vector -> vector"),
        (
            {
                "engine.vector.streams_into": "pool",
                "engine.pool": {"kind": "pooling", "streams_into": "vector"},
            },
            "circle: pool -> vector -> pool$",
        ),
        ({"engine.vector.streams_into": "dma"}, "only a vector, pooling or table engine takes a stream"),
        ({"memory.spare": L2}, "memory.spare is out of reach"),
        ({"npu.memories": ["sram"]}, "npu reaches no memory that holds weights; it reaches sram"),
        ({"engine.vector.memories": ["weights"]}, "engine.vector reaches no memory that holds results"),
        (
            {"engine.dma": {"kind": "dma", "memories": ["l2", "external"]}},
            "sram is filled from l2, but no DMA",
        ),
        ({"engine.host.kind": "vector"}, "engine.host: the names .* are reserved"),
        ({"engine.dma.kind": "vector"}, "reserved for a DMA engine"),
        ({"memory.table": L2}, "memory.table: the names .* are reserved"),
        ({"engine.<b>.kind": "vector"}, "a name is a letter"),
        ({"engine.vector": 3}, "engine.vector is 3"),
        (
            {"engine.vector.datapath.accumulator_bits": 1},
            "engine.vector.datapath.accumulator_bits must be from",
        ),
        ({"engine.pool": {"kind": "pooling", "datapath.rounding": "single"}}, "does not name RESCALE"),
        ({"engine.vector.slow_stages": [{"name": "lut"}]}, "slow_stages has 'lut', and its stages are none"),
        ({"datapath.stages": STAGES, "engine.vector.datapath.stages": STAGES}, "'bias', and so has datapath"),
        ({"datapath.engines": [{"name": "x"}]}, "no field 'engines'"),
        (
            {"engine.dma": {"kind": "dma", "streams_into": "vector"}},
            "no effect: a DMA engine only moves bytes",
        ),
        ({"memory.sram.keeps_weights": True}, "no effect: memory.sram.holds has no weights"),
        ({"memory.l2": {"banks": 4, "input_banks": 2}}, "input_banks is 2, which would have no effect"),
        ({"memory.l2.prefetch_layers": 2}, "no effect: weights are prefetched only into"),
        ({"memory.external.direct_access": True}, "no effect: npu.memories"),
        ({"npu.array.stripe_pixels": 8}, "stripe_pixels is 8, which would have no effect"),
    ],
)
def test_a_fault_is_named(overrides, message):
    with pytest.raises(npu_sim.TargetError, match=message):
        npu_sim.load_target(EXAMPLE, overrides)


@pytest.mark.parametrize(
    "settings",
    [
        ["npu.array.rows=4", "memory.sram.prefetch_layers=3", "npu.bus.gather_cycles=2"],
        ["npu.count=0", "engine.vector.kind=scalar", "memory.l2.prots=2"],
        ["npu.streams_into=x", "npu.memories=['y']", "engine.vector.streams_into=z"],
    ],
)
def test_each_fault_has_a_line_of_its_own(settings):
    done = cli("targets", EXAMPLE, *(word for each in settings for word in ("--set", each)))
    named = [[each for each in settings if each.partition("=")[0] in line] for line in done.err.splitlines()]
    assert (done.code, sorted(named)) == (2, sorted([each] for each in settings))


@pytest.mark.parametrize(
    ("key", "is_timing"),
    [
        ("memory.l2.size_bytes", False),
        ("engine.vector.datapath.accumulator_bits", False),
        ("memory.l2.bytes_per_cycle", True),
        ("engine.vector.elements_per_cycle", True),
        ("npu.clock_mhz", True),  # The DRAM has a clock of its own.
    ],
)
def test_the_fingerprint_covers_what_changes_cycles(key, is_timing):
    before, after = npu_sim.load_target(EXAMPLE), npu_sim.load_target(EXAMPLE, {key: 40})
    assert (fingerprint(before) != fingerprint(after)) == is_timing


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"engine.v.kind": "vector"}, "engine.v"),
        ({"memory.l2": L2}, "memory.l2"),
        ({"npu.count": 2}, "npu.count"),
    ],
)
def test_vela_compiles_for_no_other_engines_or_memories(overrides, name):
    model, target = (
        npu_sim.load(MODELS / "tiny_cnn_int8.tflite"),
        npu_sim.load_target("ethos-u55-128", overrides),
    )
    with pytest.raises(npu_sim.TargetError, match=f"changes {name}, .* --compiler npu-sim"):
        npu_sim.Emulator(model, target)
